"""The program that checks JSON against schemas: one line of JSON in, and one line out.

It runs as a script and imports nothing of Sluiceway's, so that it starts quickly and stays small.
Its one argument is the folder that holds jsonschema-rs.
"""

import json
import os
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, time
from fractions import Fraction
from functools import lru_cache, reduce
from operator import getitem
from typing import Any

sys.path += sys.argv[1:]

import jsonschema_rs
from jsonschema_rs import ValidationError, Validator

IDLE_S = 60
DRAFTS: dict[str, type[Validator]] = {
    "draft-04": jsonschema_rs.Draft4Validator,
    "draft-06": jsonschema_rs.Draft6Validator,
    "draft-07": jsonschema_rs.Draft7Validator,
    "2019-09": jsonschema_rs.Draft201909Validator,
}
# Bytes for each pattern: compiled, and for the states that matching it remembers.
PATTERNS = jsonschema_rs.FancyRegexOptions(size_limit=10_000_000, dfa_size_limit=250_000)


class MultipleOf:
    """Checks as Pydantic does, to within 1e-9: a model may well write 0.30000000000000004."""

    def __init__(self, parent: Any, step: float, path: Any) -> None:
        self._step, self._unit = step, Fraction(str(step))

    def validate(self, value: Any) -> None:
        if type(value) in (int, float):
            exact, unit = Fraction(str(value)), self._unit
            if abs(exact - round(exact / unit) * unit) > min(Fraction(1, 10**9), unit / 1000):
                raise ValueError(f"{value} is not a multiple of {self._step}")


def _iso_format(parse: Callable[[str], object]) -> Callable[[str], bool]:
    """A check of a time that, like Pydantic's and unlike JSON Schema's, needs no time zone."""

    def check(text: str) -> bool:
        with suppress(ValueError):
            return bool(parse(text)) and ":" in text
        return False

    return check


# Other formats only describe a value. Pydantic accepts much that their strict forms would refuse.
CHECKED_FORMATS = ("date", "email", "ipv4", "ipv6", "uuid")
FORMATS: dict[str, Callable[[str], bool]] = {
    name: lambda text: True
    for name in jsonschema_rs.known_formats(jsonschema_rs.Draft202012)
    if name not in CHECKED_FORMATS
} | {"date-time": _iso_format(datetime.fromisoformat), "time": _iso_format(time.fromisoformat)}


def first_fit(validator: Validator, texts: list[str]) -> int | None:
    return next((n for n, text in enumerate(texts) if validator.is_valid(json.loads(text))), None)


def explain(validator: Validator, texts: list[str]) -> str | None:
    try:
        validator.validate(json.loads(texts[0]))
    except ValidationError as error:
        return _describe(error)
    return None


@lru_cache(maxsize=64)
def _compile(text: str) -> Validator:
    schema = json.loads(text)
    if not isinstance(uri := schema.get("$schema", ""), str):
        raise ValueError("not a JSON Schema: `$schema` must be a string")
    if "draft-03" in uri:
        raise ValueError("draft 3 of JSON Schema is too old: use draft 4 or later")
    if _is_circular(schema):
        raise ValueError("the schema is its own definition")
    draft = next((DRAFTS[n] for n in DRAFTS if n in uri), jsonschema_rs.Draft202012Validator)
    schema.pop("$schema", None)  # An unknown one would switch off the keywords that it might lack.
    try:
        return draft(
            schema,
            offline=True,  # By default it would fetch a `$ref` from the network or from a file.
            pattern_options=PATTERNS,
            validate_formats=True,
            formats=FORMATS,
            keywords={"multipleOf": MultipleOf},
        )
    except ValidationError as error:
        if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Referencing):
            problem = f"a $ref is not local, or points to nothing: {error.message[:300]}"
        else:
            problem = f"not a JSON Schema: {_describe(error)}"
        raise ValueError(problem) from None


def _is_circular(schema: dict[str, Any]) -> bool:
    """Whether the root's `$ref` only leads back to itself. Any answer would fit such a schema."""
    node, seen = schema, set()
    with suppress(LookupError, TypeError, AttributeError):  # The references came to an end.
        while (reference := node["$ref"]) not in seen:
            seen.add(reference)
            first, *path = reference.split("/")
            node = reduce(getitem, path, {"#": schema}[first])
        return True
    return False


def _describe(error: ValidationError) -> str:
    """Say where the error is and what it is, in words short enough to show to a model."""
    while causes := _likely_causes(error):
        error = max(causes, key=lambda cause: len(cause.instance_path))
    path = "".join(f"[{n}]" if isinstance(n, int) else f".{n}" for n in error.instance_path)
    # The message opens with the whole of the wrong value, and what matters comes after it.
    value = json.dumps(error.instance, ensure_ascii=False, separators=(",", ":"), default=str)
    message = error.message.replace(value, value if len(value) <= 80 else f"{value[:77]}...", 1)
    if len(message) > 300:
        message = f"{message[:150]}...{message[-150:]}"
    return f"at ${repr(path)[1:-1][:100]}: {message}"


def _likely_causes(error: ValidationError) -> list[ValidationError]:
    """Why the branches of a union failed, less those that were for another type of value."""
    return [
        cause
        for branch in getattr(error.kind, "context", ())
        for cause in branch
        if cause.kind.name != "type" or cause.instance_path != error.instance_path
    ]


def _answer(question: str, schema: str, texts: list[str], seconds: float, memory: int) -> Any:
    """Answer within the limits. Past either of them, a signal ends this process."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    with suppress(ValueError, OSError):  # A lower limit applies already, or this is macOS.
        resource.setrlimit(resource.RLIMIT_DATA, (memory, INHERITED_MEMORY[1]))
    try:
        return {"answer": QUESTIONS[question](_compile(schema), texts)}
    except MemoryError:
        os.abort()  # As jsonschema-rs does when it runs out.
    except BaseException as error:  # noqa: BLE001 - A panic in Rust is not an Exception.
        return {"error": str(error)}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, INHERITED_MEMORY)


QUESTIONS = {"first_fit": first_fit, "explain": explain}
INHERITED_MEMORY = resource.getrlimit(resource.RLIMIT_DATA)


def main() -> None:
    """Answer questions until the parent ends, or has asked none for a while."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for timer in (signal.SIGPROF, signal.SIGALRM):  # The parent may have blocked or ignored them.
        signal.signal(timer, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [timer])
    for line in sys.stdin.buffer:
        signal.alarm(0)
        print(json.dumps(_answer(*json.loads(line))), flush=True)
        signal.alarm(IDLE_S)


if __name__ == "__main__":
    main()
