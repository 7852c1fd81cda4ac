"""Messages for Pydantic's validation errors. They name the field, but never show its value."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from sluiceway.config.file import REFERENCE
from sluiceway.errors import InvalidRequest

Model = TypeVar("Model", bound=BaseModel)


class BadValues(InvalidRequest):
    """Some of an operator's values are wrong. A form shows each problem beside its field."""

    def __init__(self, problems: Mapping[str, str]) -> None:
        super().__init__(problems)
        self.problems = problems  # By the field's name. "" is for the values as a whole.

    def __str__(self) -> str:
        return _as_line(self.problems)


def checked(model: type[Model], options: Mapping[str, Any]) -> Model:
    """Read an operator's options, or raise `BadValues` with the names of the bad ones."""
    try:
        return model.model_validate(options)
    except ValidationError as error:
        raise BadValues(_by_field(error, model.model_fields, "option")) from None


def describe(error: ValidationError, known: Iterable[str], noun: str) -> str:
    """Format the errors as one line. `known` holds the valid names of a `noun`, for suggestions."""
    return _as_line(_by_field(error, known, noun))


def _by_field(error: ValidationError, known: Iterable[str], noun: str) -> dict[str, str]:
    problems: dict[str, str] = {}
    # A misspelt key also makes the right one missing, so report the misspelling first.
    for details in sorted(error.errors(), key=lambda each: each["type"] != "extra_forbidden"):
        # Pydantic adds the name of a union's member to the path. Leave it out.
        path = [str(part) for part in details["loc"] if not _is_union_member(str(part))]
        problems.setdefault(".".join(path), _problem(details, known, noun))
    return problems


def _as_line(problems: Mapping[str, str]) -> str:
    return "; ".join(f"{path}: {text}" if path else text for path, text in problems.items())


def unknown(name: str, known: Iterable[str], noun: str) -> str:
    """Say that a name is unknown, and suggest the closest known one."""
    close = get_close_matches(name.strip().lower(), sorted(known), n=1)
    return f"unknown {noun}" + (f", did you mean `{close[0]}`?" if close else "")


def _is_union_member(part: str) -> bool:
    return part in ("Price", "TokenCommand", "decimal") or part.endswith("]")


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
