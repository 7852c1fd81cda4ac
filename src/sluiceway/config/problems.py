"""Pydantic's validation errors, as messages that name the field and never repeat its value."""

from collections.abc import Iterable
from difflib import get_close_matches

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from sluiceway.config.file import REFERENCE


def describe(error: ValidationError, known: Iterable[str], noun: str) -> str:
    problems: dict[str, str] = {}
    # A misspelt key also makes the right one missing, so the misspelling is told first.
    for details in sorted(error.errors(), key=lambda each: each["type"] != "extra_forbidden"):
        # The branches of a union add their type's name to the path.
        path = [str(part) for part in details["loc"] if not _is_branch(str(part))]
        problems.setdefault(".".join(path), _problem(details, known, noun))
    return "; ".join(f"{path}: {text}" if path else text for path, text in problems.items())


def unknown(name: str, known: Iterable[str], noun: str) -> str:
    close = get_close_matches(name.strip().lower(), sorted(known), n=1)
    return f"unknown {noun}" + (f", did you mean `{close[0]}`?" if close else "")


def _is_branch(part: str) -> bool:
    return part in ("Price", "decimal") or part.endswith("]")


def _problem(details: ErrorDetails, known: Iterable[str], noun: str) -> str:
    value = details["input"]
    if details["type"] == "extra_forbidden":
        name = str(details["loc"][-1])
        return unknown(name, set(known) - {name}, noun)
    if noun == "setting" and isinstance(value, str) and (unset := REFERENCE.search(value)):
        return f"set the environment variable {unset[1]}"
    if details["type"] == "string_pattern_mismatch":
        return "holds a character that a name may not have"
    return details["msg"].removeprefix("Value error, ")
