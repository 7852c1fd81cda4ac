"""Reading and writing Parquet, a few rows at a time. This needs the `tables` extra."""

import json
from array import array
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from sluiceway.errors import InvalidRequest
from sluiceway.runs.answers import AnswerTable, Column
from sluiceway.runs.cells import encodable
from sluiceway.runs.column_types import ColumnType, LargeInt, ListOf, Struct, ZonedDatetime
from sluiceway.runs.frames import PANDAS_TYPES
from sluiceway.runs.rows import Layout, Wanted
from sluiceway.runs.tables import Records, Table

ROWS_AT_ONCE = 256
BUFFER_BYTES = 1 << 20
ROW_GROUP_BYTES = 8 << 20
ARROW_TYPES = {
    bool: pa.bool_(),
    int: pa.int64(),
    LargeInt: pa.int64(),
    float: pa.float64(),
    Decimal: pa.decimal128(28, 9),
    date: pa.date32(),
    datetime: pa.timestamp("us"),
    ZonedDatetime: pa.timestamp("us", "UTC"),
    time: pa.time64("us"),
    timedelta: pa.duration("us"),
    array: pa.list_(pa.float32()),
}
# Arrow raises OSError for a damaged page, and Python's errors for a value that Python cannot hold.
READ_ERRORS = (pa.ArrowException, OSError, ValueError, OverflowError)


def read_parquet(file: IO[bytes], wanted: Wanted) -> Table:
    try:
        # By default Arrow reads a whole row group ahead, which may be the whole file.
        parquet = pq.ParquetFile(file, buffer_size=BUFFER_BYTES, pre_buffer=False)
    except READ_ERRORS as error:
        raise InvalidRequest(f"it cannot be read as Parquet: {error}") from None
    schema = parquet.schema_arrow
    return Table(Layout(schema.names, unit="row", arrow_schema=schema), _records(parquet), wanted)


def _records(parquet: Any) -> Records:
    done = 0
    try:
        for batch in parquet.iter_batches(ROWS_AT_ONCE, use_threads=False):
            columns = [column.to_pylist() for column in batch.columns]
            yield from enumerate(zip(*columns, strict=True), done + 1)
            done += batch.num_rows
    except READ_ERRORS as error:
        raise InvalidRequest(f"it cannot be read as Parquet after row {done}: {error}") from None


def write_parquet(file: IO[bytes], table: AnswerTable) -> None:
    """A Parquet input's columns keep their types, and its pandas index stays an index."""
    given = table.layout.arrow_schema
    kept = [given is not None and column.is_input for column in table.columns]
    fields = [
        given.field(column.place[1])
        if kept[at]
        else pa.field(_name(column, at), _arrow_type(column.type))
        for at, column in enumerate(table.columns)
    ]
    schema = pa.schema(fields, metadata=_pandas_metadata(table))
    with pq.ParquetWriter(file, schema) as writer:
        group: list[Any] = []
        for rows in _chunks(table):
            columns = zip(table.columns, kept, zip(*rows, strict=True), strict=True)
            arrays = [cells if keep else list(map(c.typed, cells)) for c, keep, cells in columns]
            group.append(pa.record_batch(arrays, schema=schema))
            if sum(batch.nbytes for batch in group) > ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group = []
        if group:
            writer.write_table(pa.Table.from_batches(group))


def _name(column: Column, at: int) -> str:
    return encodable(column.name.strip()) or f"column_{at + 1}"


def _arrow_type(kind: ColumnType) -> Any:
    match kind:
        case ListOf(item):
            return pa.list_(_arrow_type(item))
        case Struct(members):
            return pa.struct({name: _arrow_type(each) for name, each in members.items()})
    return ARROW_TYPES.get(kind, pa.string())


def _pandas_metadata(table: AnswerTable) -> dict[str, str]:
    """Keep pandas' index and its types for the input's columns, and add those for the answers.

    Without them, pandas would read booleans with a gap as objects, and whole numbers as floats.
    Other metadata, such as a data set's list of features, would not fit the new columns.
    """
    given = table.layout.arrow_schema
    pandas = (given and given.pandas_metadata) or {"index_columns": [], "columns": []}
    gone = {given.names[at] for at in table.replaced} if given else ()
    columns = [column for column in pandas["columns"] if column["name"] not in gone]
    for at, column in enumerate(table.columns):
        if not column.is_input and column.type in (bool, int, LargeInt):
            names = dict.fromkeys(("name", "field_name"), _name(column, at))
            types = {"pandas_type": "bool" if column.type is bool else "int64", "metadata": None}
            columns.append(names | types | {"numpy_type": PANDAS_TYPES[column.type]})
    return {"pandas": json.dumps(pandas | {"columns": columns})}


def _chunks(table: AnswerTable) -> Iterator[list[list[Any]]]:
    rows = iter(table)
    while chunk := list(islice(rows, ROWS_AT_ONCE)):
        yield chunk
