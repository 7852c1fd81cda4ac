"""Many rows as one JSON parameter, so that one statement reads or writes them all.

    changes = given_rows(jobs.c.id, jobs.c.state)
    statement = update(jobs).where(jobs.c.id == changes.c.id).values(state=changes.c.state)
    connection.execute(statement, rows([{"id": "a", "state": "queued"}, ...]))

The statement's text does not depend on the number of rows, so it is compiled once. A key that
a row lacks is NULL.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic_core import to_json
from sqlalchemy import (
    Column,
    FunctionElement,
    Integer,
    Subquery,
    Table,
    TextClause,
    column,
    select,
    text,
    true,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

LARGE_BYTES = 4_000_000


class _Unpacking(TextClause):
    inherit_cache = True
    on_sqlite: TextClause


@compiles(_Unpacking, "sqlite")
def _compile_for_sqlite(element: _Unpacking, compiler: SQLCompiler, **options: Any) -> str:
    return compiler.process(element.on_sqlite, **options)


class byte_length(FunctionElement[int]):
    """The size of a text, which PostgreSQL knows without reading a large one."""

    type = Integer()
    inherit_cache = True


@compiles(byte_length)
def _compile_byte_length(element: byte_length, compiler: SQLCompiler, **options: Any) -> str:
    value = compiler.process(element.clauses, **options)
    is_sqlite = compiler.dialect.name == "sqlite"
    return f"length(CAST({value} AS BLOB))" if is_sqlite else f"octet_length({value})"


def given_rows(*columns: Column[Any]) -> Subquery:
    """Return a subquery with these columns, filled from the parameter that `rows` builds."""
    dialect = postgresql.dialect()  # type: ignore[no-untyped-call]
    typed = ", ".join(f'"{each.key}" {each.type.compile(dialect)}' for each in columns)
    picked = ", ".join(f"json_extract(value, '$.{c.key}') AS \"{c.key}\"" for c in columns)
    # A planner hint. PostgreSQL expects 100 rows from the function, and would scan a small table
    # to join them. This always-true filter makes it expect one row, so it uses the table's index.
    rarely = f'num_nulls("{columns[0].key}") IN (0, 1)'
    unpacking = _Unpacking(
        f"SELECT * FROM json_to_recordset(CAST(:rows AS json)) AS r({typed}) WHERE {rarely}"
    )
    # The LIMIT keeps SQLite from merging this into the outer query and scanning that table first.
    unpacking.on_sqlite = text(f"SELECT {picked} FROM json_each(:rows) LIMIT -1")
    return unpacking.columns(*(column(each.key, each.type) for each in columns)).subquery("given")


def insert_rows(
    dialect: str, table: Table, names: Sequence[str]
) -> sqlite.Insert | postgresql.Insert:
    # SQLite needs a WHERE before ON CONFLICT, or it reads ON as a join's.
    given = select(given_rows(*(table.c[name] for name in names))).where(true())
    return insert(dialect, table).from_select(names, given)


def insert(dialect: str, table: Table) -> sqlite.Insert | postgresql.Insert:
    """An INSERT of the dialect's own class, which has ON CONFLICT."""
    return sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)


def rows(values: Iterable[Mapping[str, Any]], **parameters: Any) -> dict[str, Any]:
    """Return the parameters for a statement that uses `given_rows`."""
    listed = list(values)
    encoded = to_json(listed)
    # With one emoji in it, Python would keep the whole text at four bytes a character.
    if len(encoded) > LARGE_BYTES and b"\xf0" in encoded:
        encoded = to_json(listed, ensure_ascii=True)
    return {"rows": encoded.decode(), **parameters}


def ids(job_ids: Iterable[str], **parameters: Any) -> dict[str, Any]:
    """Return `rows` for these ids, sorted so that jobs are always locked in one order."""
    return rows(({"id": job_id} for job_id in sorted(job_ids)), **parameters)


def json_text(value: Any) -> str | None:
    return None if value is None else to_json(value).decode()
