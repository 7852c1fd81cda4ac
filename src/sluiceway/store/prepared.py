"""The statements that every job runs: compiled once, and sent straight to the driver.

SQLAlchemy's own execution costs more than these statements do, and planning them more again.
"""

from collections import namedtuple
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from sqlalchemy import Connection, Dialect
from sqlalchemy.exc import DBAPIError
from sqlalchemy.sql.expression import ReturnsRows


class _Compiled(NamedTuple):
    sql: str
    constants: dict[str, Any]
    positions: list[str] | None  # SQLite takes its parameters by position.
    row: Any


class Prepared:
    """Takes a statement, or a function that builds it for a dialect's name."""

    def __init__(self, statement: ReturnsRows | Callable[[str], ReturnsRows]) -> None:
        self._statement = statement
        self._by_dialect: dict[str, _Compiled] = {}

    def __call__(self, connection: Connection, parameters: Mapping[str, Any]) -> list[Any]:
        dialect = connection.dialect
        compiled = self._by_dialect.get(dialect.name) or self._compile(dialect)
        sql, constants, positions, row = compiled
        values = {**constants, **parameters}
        driver: Any = connection.connection.driver_connection
        try:
            if positions is None:
                driver.refresh_plans()
                cursor = driver.execute(sql, values, prepare=True)
            else:
                cursor = driver.execute(sql, [values[name] for name in positions])
            return list(map(row._make, cursor.fetchall())) if row else []
        except dialect.loaded_dbapi.Error as error:
            if is_lost := dialect.is_disconnect(error, driver, None):
                connection.invalidate()
            base = dialect.loaded_dbapi.Error
            raise DBAPIError.instance(sql, None, error, base, True, is_lost, dialect) from None

    def _compile(self, dialect: Dialect) -> _Compiled:
        given = self._statement
        statement = given if isinstance(given, ReturnsRows) else given(dialect.name)
        compiled: Any = statement.compile(dialect=dialect)
        names = statement.exported_columns.keys()
        row = namedtuple("Row", names, rename=True) if names else None
        return self._by_dialect.setdefault(
            dialect.name, _Compiled(compiled.string, compiled.params, compiled.positiontup, row)
        )
