"""A run's results as a table: the input's columns, with the answers beside them."""

import pickle
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import date, datetime
from decimal import Decimal
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

from sluiceway.errors import JobFailed
from sluiceway.queue.finished import JobResult
from sluiceway.runs.cells import EXACT_FLOATS, as_text, encodable, normalized
from sluiceway.runs.columns import (
    OPTIONAL,
    REPLY_TYPES,
    STATUS_TYPES,
    Place,
    answer_names,
    replaced_columns,
    unused_name,
)
from sluiceway.runs.rows import Layout, Row, state_of

Results = Iterable[tuple[Row, JobResult]]

USUAL_TYPES = {"sample": int, "vector": array, **STATUS_TYPES}  # Of a column with no value in it.


class LargeInt:
    """The type of a whole number that a float cannot hold, but 64 bits can."""


class Column(NamedTuple):
    name: str
    place: Place
    type: Any  # The one type that all its values have, or `str` if they must be written as text.

    @property
    def is_input(self) -> bool:
        return self.place[0] in ("request", "input")

    def typed(self, value: Any) -> Any:
        """Return the value as a column of one type can hold it."""
        if value is None:
            return None
        if self.type is array:
            return value.tolist()
        if self.type == list[str]:
            return list(map(encodable, value))
        if self.type is str:
            return encodable(as_text(value))
        return float(value) if self.type is float else value


class AnswerTable:
    """The columns depend on every row, so the rows wait in a file until all have been seen."""

    def __init__(self, layout: Layout, results: Results, file: IO[bytes]) -> None:
        self.layout, self._file, self._length = layout, file, 0
        self._types: defaultdict[Place, set[Any]] = defaultdict(set)
        for row, outcome in results:
            cells = _cells(layout, row, outcome)
            for place, value in cells.items():
                if value is not None:
                    self._types[place].add(_type_of(value))
            pickle.dump(cells, file)
            self._length += 1
        self.replaced = replaced_columns(layout)
        self.columns = self._columns()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[list[Any]]:
        self._file.seek(0)
        for _ in range(self._length):
            cells = pickle.load(self._file)
            yield [cells.get(column.place) for column in self.columns]

    def _columns(self) -> list[Column]:
        layout, answers = self.layout, answer_names(self.layout)
        taken = set(map(normalized, [*layout.columns, *answers.values()]))
        shown = ("text",) if layout.embeds else ("key", "prompt")
        names: dict[Place, str] = {
            ("request", name): unused_name(name, "request", taken)
            for name in shown
            if layout.shows_request
        }
        kept = (at for at in range(len(layout.columns)) if at not in self.replaced)
        names |= {("input", at): layout.columns[at] for at in kept}
        absent = {("reply", name) for name in OPTIONAL} - self._types.keys()
        names |= {place: name for place, name in answers.items() if place not in absent}
        return [Column(name, place, self._type(place)) for place, name in names.items()]

    def _type(self, place: Place) -> Any:
        usual = USUAL_TYPES.get(str(place[1]), str) if place[0] == "reply" else str
        types = self._types.get(place) or {usual}
        if types <= {int, LargeInt}:
            return int
        if types <= {int, float}:
            return float
        return next(iter(types)) if len(types) == 1 else str


@contextmanager
def answer_table(layout: Layout, results: Results) -> Iterator[AnswerTable]:
    with TemporaryFile() as file:
        yield AnswerTable(layout, results, file)


def _cells(layout: Layout, row: Row, outcome: JobResult) -> dict[Place, Any]:
    cells: dict[Place, Any] = {("input", at): cell for at, cell in enumerate(row.cells)}
    if layout.shows_request:
        cells["request", "key"] = row.key
        asked = row.request.texts or row.request.messages[-1].get("content")
        cells["request", "prompt"] = as_text(asked)
        cells["request", "text"] = asked[0] if layout.embeds and asked else None
    reply: dict[str, Any] = {
        "sample": row.sample,
        "state": state_of(outcome),
        "job_id": outcome.job_id,
    }
    if isinstance(outcome, JobFailed):
        reply["error"] = str(outcome)
    elif layout.embeds and outcome.embedding:
        reply |= {"vector": array("f", outcome.embedding.float32), "model": outcome.model}
    else:
        reply["answer"] = outcome.text or outcome.tool_calls or None
        reply |= {name: getattr(outcome, name) for name in (*REPLY_TYPES, "cost_usd")}
        reply |= {name: getattr(outcome, name) or None for name in OPTIONAL}
        if isinstance(outcome.data, dict):
            cells |= {("data", name): outcome.data.get(name) for name in layout.data_fields}
    return cells | {("reply", name): value for name, value in reply.items()}


def _type_of(value: Any) -> Any:
    kind = type(value)
    if kind is int and abs(value) > EXACT_FLOATS:
        return LargeInt if abs(value) < 2**63 else str
    if kind is list and all(isinstance(each, str) for each in value):
        return list[str]
    return kind if kind in (bool, int, float, Decimal, date, datetime, array) else str
