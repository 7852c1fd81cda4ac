"""Rows that are in memory: a list of dicts, or a pandas, Polars, Arrow or Hugging Face table."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any, cast

import narwhals.stable.v2 as nw
from narwhals.exceptions import DuplicateError

from sluiceway.config import Settings
from sluiceway.errors import InvalidRequest
from sluiceway.runs import datasets
from sluiceway.runs.answers import AnswerTable, Column
from sluiceway.runs.column_types import (
    ColumnType,
    LargeInt,
    ListOf,
    Struct,
    ZonedDatetime,
    converted,
)
from sluiceway.runs.documents import Documents
from sluiceway.runs.objects import Objects
from sluiceway.runs.options import RunOptions
from sluiceway.runs.rows import BadLine, Entry, Layout, Wanted
from sluiceway.runs.tables import Records, Table

LIBRARIES = {"pandas": "pandas", "polars": "polars", "arrow": "pyarrow", "datasets": "datasets"}
# pandas' plain booleans and whole numbers cannot hold the gap that a failed row leaves.
PANDAS_TYPES = {bool: "boolean", int: "Int64", LargeInt: "Int64", float: "float64"}
DTYPES: dict[ColumnType, Any] = {
    bool: nw.Boolean(),
    int: nw.Int64(),
    LargeInt: nw.Int64(),
    float: nw.Float64(),
    Decimal: nw.Decimal(28, 9),
    date: nw.Date(),
    datetime: nw.Datetime(),
    ZonedDatetime: nw.Datetime(time_zone="UTC"),
    time: nw.Time(),
    timedelta: nw.Duration(),
    array: nw.List(nw.Float32()),
}
VECTORS_AT_ONCE = 1000
ROWS_AT_ONCE = 256


def open_rows(rows: Any, wanted: Wanted, settings: Settings, options: RunOptions) -> "Rows":
    if isinstance(rows, str | PathLike):
        return Folder(Path(rows), wanted, settings, options)
    if datasets.is_dataset(rows):
        return Dataset(rows, wanted)
    try:
        frame = nw.from_native(rows, eager_only=True, pass_through=True)
    except DuplicateError:
        raise InvalidRequest("two columns have the same name") from None
    if isinstance(frame, nw.DataFrame):
        return Frame(frame, wanted)
    if isinstance(rows, list | tuple | Iterator):
        return Dicts(rows, wanted, settings)
    raise InvalidRequest(
        "give a list of dicts, a pandas, Polars or Arrow table, a Hugging Face Dataset or the "
        f"path of a folder, not a {type(rows).__name__}"
    )


def new_frame(table: AnswerTable, into: str | None) -> Any:
    """Return the whole table as a list of dicts, or as a table of the library that `into` names."""
    names = _distinct_names(table.columns)
    if into is None:
        return [dict(zip(names, map(_native, values), strict=True)) for values in table]
    if into not in LIBRARIES:
        raise InvalidRequest(f"into: give one of {', '.join(map(repr, LIBRARIES))}")
    try:
        library = import_module(LIBRARIES[into])
    except ImportError:
        raise InvalidRequest(f"into: {into!r} needs `pip install {LIBRARIES[into]}`") from None
    if into == "datasets":
        return datasets.as_dataset(new_frame(table, "arrow"))
    backend: Any = nw.Implementation.from_native_namespace(library)
    columns = zip(names, _by_column(table), strict=True)
    parts = [_series(c._replace(name=n), cells, backend).to_frame() for n, (c, cells) in columns]
    return nw.concat(parts, how="horizontal").to_native()


class Dicts(Objects):
    def __init__(self, rows: Iterable[Any], wanted: Wanted, settings: Settings) -> None:
        self._rows = list(rows)
        super().__init__(enumerate(self._rows), "row", wanted, settings)
        self.layout.record_at = lambda at: {str(n): cell for n, cell in self._rows[at].items()}

    def __iter__(self) -> Iterator[Entry | BadLine]:
        return map(_without_cells, super().__iter__())

    def own_schema(self, position: int) -> Any:
        """The `schema` that this row sets for itself. Under a template, that name is only data."""
        return None if self._wanted.is_data else self._rows[position].get("schema")

    def answer_layout(self) -> Layout:
        names = {str(n): None for row in self._rows if isinstance(row, Mapping) for n in row}
        return replace(self.layout, columns=list(names), shows_request=False)

    def with_answers(self, table: AnswerTable, positions: list[int]) -> list[dict[Any, Any]]:
        replaced = {table.layout.columns[at] for at in table.replaced}
        rows = []
        for position, values in zip(positions, table, strict=True):
            own = {n: cell for n, cell in self._rows[position].items() if n not in replaced}
            cells = zip(table.columns, values, strict=True)
            rows.append(own | {c.name: _native(value) for c, value in cells if not c.is_input})
        return rows


class Frame(Table):
    def __init__(self, frame: nw.DataFrame[Any], wanted: Wanted) -> None:
        self._frame = frame
        self._block: tuple[int, list[list[Any]]] = (-1, [])  # Its first position, and its columns.
        layout = Layout(list(map(str, frame.columns)), unit="row", record_at=self._record)
        super().__init__(layout, self._used_cells(), wanted)

    def __iter__(self) -> Iterator[Entry | BadLine]:
        return map(_without_cells, super().__iter__())

    def own_schema(self, position: int) -> None:
        """A table's rows cannot set a schema."""

    def answer_layout(self) -> Layout:
        return self.layout

    def with_answers(self, table: AnswerTable, positions: list[int]) -> Any:
        backend = self._frame.implementation
        added = [_series(c, cells, backend) for c, cells in _by_column(table) if not c.is_input]
        is_whole = positions == list(range(len(self._frame)))
        frame = self._frame if is_whole else self._frame[positions]
        replaced = [frame.columns[at] for at in table.replaced]
        return frame.drop(replaced).with_columns(added).to_native()

    def _record(self, position: int) -> dict[str, Any]:
        """Return all of a row's cells. The rows are converted a block at a time."""
        if (first := position - position % ROWS_AT_ONCE) != self._block[0]:
            rows = self._frame[first : first + ROWS_AT_ONCE]
            self._block = first, [_values(rows.get_column(name)) for name in rows.columns]
        cells = (column[position - first] for column in self._block[1])
        return dict(zip(self.layout.columns, cells, strict=True))

    def _used_cells(self) -> Records:
        """Only the columns that requests are made from are converted to Python's values."""
        names = self._frame.columns
        for first in range(0, len(self._frame), ROWS_AT_ONCE):  # A cell may hold a whole image.
            rows = self._frame[first : first + ROWS_AT_ONCE]
            used = {at: _values(rows.get_column(names[at])) for at in self.used_positions()}
            for n in range(len(rows)):
                yield first + n, [used[at][n] if at in used else None for at in range(len(names))]


class Dataset(Frame):
    def __init__(self, dataset: Any, wanted: Wanted) -> None:
        self._dataset = dataset
        super().__init__(nw.from_native(datasets.arrow_table(dataset), eager_only=True), wanted)

    def with_answers(self, table: AnswerTable, positions: list[int]) -> Any:
        own = tuple(column.name for column in table.columns if column.is_input)
        return datasets.as_dataset(super().with_answers(table, positions), self._dataset, own)


class Folder(Documents):
    """Documents whose answers go back to Python, as a list of dicts."""

    def own_schema(self, position: int) -> None:
        """A document cannot set a schema."""

    def answer_layout(self) -> Layout:
        return self.layout

    def with_answers(self, table: AnswerTable, positions: list[int]) -> Any:
        return new_frame(table, None)


Rows = Dicts | Frame | Folder


def _distinct_names(columns: Sequence[Column]) -> list[str]:
    """A sheet may have columns with no name, and a frame cannot have two of one name."""
    return [column.name or f"column_{at + 1}" for at, column in enumerate(columns)]


def _by_column(table: AnswerTable) -> Iterator[tuple[Column, Sequence[Any]]]:
    cells = zip(*table, strict=True) if table else [()] * len(table.columns)
    return zip(table.columns, cells, strict=True)


def _series(column: Column, cells: Sequence[Any], backend: Any) -> nw.Series[Any]:
    if backend.is_pandas_like():
        native = _pandas_series(column, cells, backend.to_native_namespace())
        return cast(nw.Series[Any], nw.from_native(native, series_only=True))

    def series(part: Sequence[Any]) -> nw.Series[Any]:
        values = list(map(column.typed, part))
        return nw.new_series(column.name, values, _dtype(column.type), backend=backend)

    if column.type is not array or not cells:
        return series(cells)
    # As lists of Python's floats, all the vectors at once would take eight times the memory.
    parts = (cells[at : at + VECTORS_AT_ONCE] for at in range(0, len(cells), VECTORS_AT_ONCE))
    frame: nw.DataFrame[Any] = nw.concat(series(part).to_frame() for part in parts)
    return frame.get_column(column.name)


def _pandas_series(column: Column, cells: Sequence[Any], pandas: Any) -> Any:
    kind = column.type
    if kind is array:
        values = [cell and import_module("numpy").asarray(cell) for cell in cells]
    else:
        values = [converted(kind, cell, holds_dicts=True) for cell in cells]
    if kind is str:
        dtype = pandas.Series([""]).dtype  # It depends on pandas' version.
    elif kind in (datetime, ZonedDatetime, timedelta):
        dtype = None  # pandas finds their unit and time zone.
    else:
        dtype = PANDAS_TYPES.get(kind, object)
    return pandas.Series(values, dtype=dtype, name=column.name)


def _dtype(kind: ColumnType) -> Any:
    match kind:
        case ListOf(item):
            return nw.List(_dtype(item))
        case Struct(members):
            return nw.Struct({name: _dtype(each) for name, each in members.items()})
    return DTYPES.get(kind, nw.String())


def _without_cells(entry: Entry | BadLine) -> Entry | BadLine:
    """The caller's values stay where they are, since they may be of any class."""
    return entry._replace(cells=()) if isinstance(entry, Entry) else entry


def _values(column: nw.Series[Any]) -> list[Any]:
    cells = zip(column.to_list(), column.is_null().to_list(), strict=True)
    # pandas holds a list as a NumPy array, and has several kinds of missing value.
    return [None if is_null else _native(cell) for cell, is_null in cells]


def _native(cell: Any) -> Any:
    return cell.tolist() if hasattr(cell, "tolist") else cell
