"""A run's results as a table: the input's columns, with the answers beside them."""

import pickle
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

from sluiceway.errors import JobFailed
from sluiceway.queue.finished import JobResult
from sluiceway.runs.cells import as_text, normalized
from sluiceway.runs.column_types import (
    ColumnType,
    common_type,
    converted,
    property_types,
    type_of,
    widened,
)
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
from sluiceway.schemas import Json
from sluiceway.units import to_usd

Results = Iterable[tuple[Row, JobResult]]

# The other columns of a reply, and those of a request, are text.
FIXED_TYPES = {"sample": int, "vector": array, **STATUS_TYPES}


class Column(NamedTuple):
    name: str
    place: Place
    type: ColumnType

    @property
    def is_input(self) -> bool:
        return self.place[0] in ("request", "input")

    def typed(self, value: Any) -> Any:
        """Return the value as a column of one type can hold it."""
        return converted(self.type, value)


class AnswerTable:
    """The columns depend on every row, so the rows wait in a file until all have been seen."""

    def __init__(self, layout: Layout, results: Results, file: IO[bytes]) -> None:
        self.layout, self._file, self._length = layout, file, 0
        self._types: dict[Place, ColumnType] = {}
        self._schema: Json | None = None
        self._repeated = self._like_named_inputs()
        for row, outcome in results:
            cells = _cells(layout, row, outcome)
            self._add_schema(row.request.json_schema)
            self._add_values(cells)
            self._repeated = {
                place: other
                for place, other in self._repeated.items()
                if as_text(cells.get(place)) == as_text(cells.get(other))
            }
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

    def _like_named_inputs(self) -> dict[Place, Place]:
        """Map each request column to the input's column of that name, which it may only repeat."""
        names = enumerate(map(normalized, self.layout.columns))
        return {("request", name): ("input", at) for at, name in names if name in self._shown()}

    def _shown(self) -> tuple[str, ...]:
        if not self.layout.shows_request:
            return ()
        return ("text",) if self.layout.embeds else ("key", "prompt")

    def _add_schema(self, schema: Json | None) -> None:
        """Give the properties' columns their types. Each row may have a schema of its own."""
        if schema and schema != self._schema:
            self._schema = schema
            for name, kind in property_types(schema).items():
                self._types["data", name] = common_type(self._types.get(("data", name)), kind)

    def _add_values(self, cells: dict[Place, Any]) -> None:
        for place, value in cells.items():
            if value is None:
                continue
            if place[0] == "input":
                self._types[place] = common_type(self._types.get(place), type_of(value))
            elif place[0] == "data":
                self._types[place] = widened(self._types.get(place), value)
            elif place not in self._types:
                self._types[place] = _fixed_type(place)

    def _columns(self) -> list[Column]:
        layout, answers = self.layout, answer_names(self.layout)
        taken = set(map(normalized, [*layout.columns, *answers.values()]))
        names: dict[Place, str] = {
            ("request", name): unused_name(name, "request", taken)
            for name in self._shown()
            if ("request", name) not in self._repeated
        }
        needed = set(map(normalized, answers.values()))
        for at, name in enumerate(layout.columns):
            if at not in self.replaced:
                clashes = normalized(name) in needed
                names["input", at] = unused_name(name, "input", taken) if clashes else name
        absent = {("reply", name) for name in OPTIONAL} - self._types.keys()
        names |= {place: name for place, name in answers.items() if place not in absent}
        return [Column(name, place, self._type(place)) for place, name in names.items()]

    def _type(self, place: Place) -> ColumnType:
        return self._types.get(place) or _fixed_type(place)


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
        reply |= {"error": str(outcome), "cost_usd": to_usd(row.cost) if row.cost else None}
    elif layout.embeds and outcome.embedding:
        reply |= {"vector": array("f", outcome.embedding.float32), "model": outcome.model}
    else:
        reply["answer"] = outcome.text or outcome.tool_calls or None
        reply |= {name: getattr(outcome, name) for name in (*REPLY_TYPES, "cost_usd")}
        reply |= {name: getattr(outcome, name) or None for name in OPTIONAL}
        if isinstance(outcome.data, dict):
            cells |= {("data", name): outcome.data.get(name) for name in layout.data_fields}
    return cells | {("reply", name): value for name, value in reply.items()}


def _fixed_type(place: Place) -> ColumnType:
    return FIXED_TYPES.get(str(place[1]), str) if place[0] == "reply" else str
