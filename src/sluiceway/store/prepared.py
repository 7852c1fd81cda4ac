"""The statements that every job runs: compiled once, and sent straight to the driver.

SQLAlchemy's own execution costs more than these statements do, and so does a round trip. Those
that need none of each other's rows therefore go `together`.
"""

from collections import namedtuple
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from sqlalchemy import Connection, Dialect, TextClause, text
from sqlalchemy.dialects.postgresql.asyncpg import PGDialect_asyncpg
from sqlalchemy.exc import DBAPIError
from sqlalchemy.sql.expression import ReturnsRows

Statement = ReturnsRows | TextClause
Meanwhile = Callable[[], object] | None


class Query(NamedTuple):
    sql: str
    values: list[Any]
    make_row: Any


class _Compiled(NamedTuple):
    sql: str
    constants: dict[str, Any]
    positions: list[str]
    make_row: Any


class Prepared:
    """Takes a statement, or a function that builds it for a dialect's name."""

    def __init__(self, statement: Statement | Callable[[str], Statement]) -> None:
        self._statement = statement
        self._by_dialect: dict[str, _Compiled] = {}

    def __call__(self, connection: Connection, parameters: Mapping[str, Any]) -> list[Any]:
        return together(connection, self.given(parameters))[0]

    def given(self, parameters: Mapping[str, Any]) -> "Step":
        return Step(self, parameters)

    def query(self, dialect: Dialect, parameters: Mapping[str, Any]) -> Query:
        compiled = self._by_dialect.get(dialect.name) or self._compile(dialect)
        values = {**compiled.constants, **parameters}
        return Query(compiled.sql, [values[name] for name in compiled.positions], compiled.make_row)

    def _compile(self, dialect: Dialect) -> _Compiled:
        given = self._statement
        statement = given if isinstance(given, Statement) else given(dialect.name)
        if dialect.name == "postgresql":  # This one writes parameters as the server reads them.
            dialect = PGDialect_asyncpg()  # type: ignore[no-untyped-call]
        compiled: Any = statement.compile(dialect=dialect)
        names = statement.exported_columns.keys() if isinstance(statement, ReturnsRows) else ()
        make_row = namedtuple("Row", names, rename=True)._make  # type: ignore[attr-defined]
        ready = _Compiled(compiled.string, compiled.params, compiled.positiontup, make_row)
        return self._by_dialect.setdefault(dialect.name, ready)


class Step(NamedTuple):
    statement: Prepared
    parameters: Mapping[str, Any]


BEGIN = Prepared(
    lambda dialect: text(
        "BEGIN IMMEDIATE" if dialect == "sqlite" else "BEGIN ISOLATION LEVEL READ COMMITTED"
    )
).given({})
COMMIT = Prepared(text("COMMIT")).given({})


def together(connection: Connection, *steps: Step, meanwhile: Meanwhile = None) -> list[list[Any]]:
    """Run these in order, up to any error, and return the rows of each. Small ones share a trip.

    `meanwhile` is called while a server works on them, and so never on SQLite.
    """
    dialect = connection.dialect
    queries = [statement.query(dialect, parameters) for statement, parameters in steps]
    driver: Any = connection.connection.driver_connection
    try:
        if dialect.name == "sqlite":
            return [[*map(make, driver.execute(sql, values))] for sql, values, make in queries]
        return list(driver.run_together(queries, meanwhile))
    except BaseException as error:
        if is_lost := dialect.name != "sqlite" and driver.closed:
            connection.invalidate()
        if not isinstance(error, base := dialect.loaded_dbapi.Error):
            raise
        sql = "; ".join(query.sql for query in queries)
        raise DBAPIError.instance(sql, None, error, base, True, is_lost, dialect) from None
