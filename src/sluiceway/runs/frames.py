"""Rows that are in memory: a list of dicts, or a pandas, Polars or Arrow table."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from importlib import import_module
from typing import Any

import narwhals.stable.v2 as nw
from narwhals.exceptions import DuplicateError

from sluiceway.config import Settings
from sluiceway.errors import InvalidRequest
from sluiceway.runs.answers import AnswerTable, Column
from sluiceway.runs.objects import Objects
from sluiceway.runs.rows import BadLine, Entry, Layout, Wanted
from sluiceway.runs.tables import Records, Table

# Without these, a column with no value in it would have no type in Polars or Arrow.
DTYPES: dict[Any, Any] = {
    str: nw.String(),
    bool: nw.Boolean(),
    int: nw.Int64(),
    float: nw.Float64(),
    Decimal: nw.Decimal(28, 9),
    list[str]: nw.List(nw.String()),
    array: nw.List(nw.Float32()),
}
VECTORS_AT_ONCE = 1000
ROWS_AT_ONCE = 256


def open_rows(rows: Any, wanted: Wanted, settings: Settings) -> "Dicts | Frame":
    try:
        frame = nw.from_native(rows, eager_only=True, pass_through=True)
    except DuplicateError:
        raise InvalidRequest("two columns have the same name") from None
    if isinstance(frame, nw.DataFrame):
        return Frame(frame, wanted)
    if isinstance(rows, list | tuple | Iterator):
        return Dicts(rows, wanted, settings)
    raise InvalidRequest(
        f"give a list of dicts, or a pandas, Polars or Arrow table, not a {type(rows).__name__}"
    )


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
        return [
            {
                **{
                    name: cell
                    for name, cell in self._rows[position].items()
                    if name not in replaced
                },
                **{
                    column.name: _native(value)
                    for column, value in zip(table.columns, values, strict=True)
                    if not column.is_input
                },
            }
            for position, values in zip(positions, table, strict=True)
        ]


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
        columns = zip(table.columns, zip(*table, strict=True), strict=True)
        added = [self._series(column, cells) for column, cells in columns if not column.is_input]
        frame = (
            self._frame if positions == list(range(len(self._frame))) else self._frame[positions]
        )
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
        used = {at: _values(self._frame.get_column(names[at])) for at in self.used_positions()}
        for position in range(len(self._frame)):
            yield position, [used[at][position] if at in used else None for at in range(len(names))]

    def _series(self, column: Column, cells: Sequence[Any]) -> nw.Series[Any]:
        backend = self._frame.implementation
        dtype = None if backend.is_pandas_like() else DTYPES[column.type]

        def series(values: Iterable[Any]) -> nw.Series[Any]:
            return nw.new_series(column.name, list(values), dtype, backend=backend)

        if column.type is not array:
            return series(map(column.typed, cells))
        # As lists of Python's floats, all the vectors at once would take eight times the memory.
        if backend.is_pandas_like():
            return series(cell and import_module("numpy").asarray(cell) for cell in cells)
        parts = (cells[at : at + VECTORS_AT_ONCE] for at in range(0, len(cells), VECTORS_AT_ONCE))
        frame: nw.DataFrame[Any] = nw.concat(series(map(column.typed, p)).to_frame() for p in parts)
        return frame.get_column(column.name)


def _without_cells(entry: Entry | BadLine) -> Entry | BadLine:
    """The caller's values stay where they are, since they may be of any class."""
    return entry._replace(cells=()) if isinstance(entry, Entry) else entry


def _values(column: nw.Series[Any]) -> list[Any]:
    cells = zip(column.to_list(), column.is_null().to_list(), strict=True)
    # pandas holds a list as a NumPy array, and has several kinds of missing value.
    return [None if is_null else _native(cell) for cell, is_null in cells]


def _native(cell: Any) -> Any:
    return cell.tolist() if hasattr(cell, "tolist") else cell
