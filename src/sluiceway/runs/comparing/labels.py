"""The known labels of a comparison, and whether an answer agrees with them."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from sluiceway.errors import InvalidRequest
from sluiceway.runs.cells import as_text, is_empty, normalized
from sluiceway.schemas import Json

Truth = dict[str, str]  # For a property of the answers, the column that has its known labels.

WHOLE_ANSWER = "answer"  # Stands for a property where the answers have none.
BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def checked_truth(given: Any, columns: Sequence[str]) -> Truth:
    """Return `truth` with each column spelt as the rows spell it."""
    is_mapping = isinstance(given, Mapping)
    if not is_mapping or not all(isinstance(name, str) for pair in given.items() for name in pair):
        raise InvalidRequest("truth: give each property its column, as {'team': 'known_team'}")
    spelt = {normalized(name): name for name in columns}
    truth = {}
    for field, column in given.items():
        if normalized(column) not in spelt:
            found = ", ".join(repr(name[:40]) for name in columns[:20]) or "none"
            raise InvalidRequest(f"truth: the rows have no column {column!r}. They have: {found}")
        truth[field] = column if column in columns else spelt[normalized(column)]
    return truth


def check_properties(truth: Truth, variant: str, properties: Collection[str]) -> None:
    """Refuse a label for a property that this variant's answers do not have."""
    properties = properties or [WHOLE_ANSWER]
    if missing := [field for field in truth if field not in properties]:
        raise InvalidRequest(
            f"truth: the answers of {variant!r} have no property {missing[0]!r}. "
            f"They have: {', '.join(map(repr, properties))}"
        )


def known_labels(truth: Truth, rows: Sequence[Json]) -> list[Json]:
    """Return each row's labels by property. An empty cell is no label."""
    known = [
        {field: row[column] for field, column in truth.items() if not is_empty(row.get(column))}
        for row in rows
    ]
    for field, column in truth.items():
        if not any(field in labels for labels in known):
            raise InvalidRequest(f"truth: the column {column!r} is empty in every row")
    return known


def agrees(answer: Json | None, labels: Json) -> bool:
    """Whether there is an answer, and it has every one of these labels."""
    return answer is not None and all(is_same(answer.get(n), each) for n, each in labels.items())


def is_same(value: Any, label: Any) -> bool:
    """Whether a value is this label, whatever its letter case and the spaces around it.

    A file may hold the label as text, and a frame may have turned 3 into 3.0, so the label is read
    as the value's type.
    """
    if value is None or label is None:
        return value is label
    if isinstance(value, list | dict) and isinstance(label, str):
        with suppress(ValueError, RecursionError):
            label = json.loads(label)
    if isinstance(value, list):
        is_as_long = isinstance(label, list | tuple) and len(label) == len(value)
        return is_as_long and all(map(is_same, value, label))
    if isinstance(value, dict):
        return isinstance(label, dict) and agrees(value, dict.fromkeys(value) | label)
    text = as_text(label).strip().casefold()
    if isinstance(value, bool):
        return BOOLEANS.get(text) is value
    if isinstance(value, int | float):
        with suppress(ValueError):
            return value == (int(text) if text.lstrip("-").isdecimal() else float(text))
    return as_text(value).strip().casefold() == text
