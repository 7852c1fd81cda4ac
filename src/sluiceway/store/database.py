"""Connections, transactions and the clock, on PostgreSQL or SQLite."""

import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, func, inspect, select, text
from sqlalchemy import exc as sql_errors

from sluiceway.errors import ConfigError, Unavailable
from sluiceway.models import REVISION, VERSION_TABLE
from sluiceway.store.engines import open_engine
from sluiceway.store.prepared import BEGIN, together

EMBEDDED_FOLDER = Path(".sluiceway")
CLOCK_SYNC_S = 10


class Database:
    def __init__(self, url: str | None, clock: Callable[[], float] | None = None) -> None:
        self.is_embedded = url is None
        self._file = (EMBEDDED_FOLDER / "sluiceway.db").absolute()
        self._engine = open_engine(url or f"sqlite:///{self._file}")
        self.is_sqlite = self._engine.dialect.name == "sqlite"
        # SQLite makes a second writer sleep and try again. A lock hands over at once.
        self._one_writer: AbstractContextManager[object] = (
            threading.Lock() if self.is_sqlite else nullcontext()
        )
        self._clock = clock
        self._offset = 0.0
        self._synced_at: float | None = None

    def now(self) -> float:
        """The database's time, so that machines whose clocks differ agree. It asks only once."""
        if self._synced_at is None:
            with self.connect():
                pass
        return self._clock() if self._clock else time.monotonic() + self._offset

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        """A connection on which each statement commits by itself."""
        if self._synced_at is None and self.is_embedded and not self._file.exists():
            raise ConfigError(
                "No database is set. Run `sluiceway dev` in this folder, "
                "or set DATABASE_URL and REDIS_URL."
            )
        with self._connection() as connection:
            if self._synced_at is None:
                _check_schema(connection)
            if self._synced_at is None or time.monotonic() - self._synced_at > CLOCK_SYNC_S:
                self._sync_clock(connection)
            yield connection

    @contextmanager
    def statement(self) -> Iterator[Connection]:
        """For a write that needs no transaction, or sends BEGIN and COMMIT with its statements.

        What is left uncommitted is rolled back as the connection returns to the pool.
        """
        with self._one_writer, self.connect() as connection:
            yield connection

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        with self.statement() as connection:
            _begin(connection)
            yield connection
            connection.commit()

    @contextmanager
    def long_transaction(self) -> Iterator[Connection]:
        with self.transaction() as connection:
            if not self.is_sqlite:
                _lift_limits(connection)
            yield connection

    @contextmanager
    def report(self) -> Iterator[Connection]:
        """For reading much of a table, which may take long and wants the planner's free hand."""
        with self.connect() as connection:
            if not self.is_sqlite:
                _begin(connection)
                _lift_limits(connection)
            yield connection

    @contextmanager
    def migration(self) -> Iterator[Connection]:
        """A transaction on a schema of any age. A second migration waits for it."""
        if self.is_embedded:
            self._file.parent.mkdir(mode=0o700, exist_ok=True)
            (self._file.parent / ".gitignore").write_text("*\n")
        with self._connection() as connection:
            _begin(connection)
            if not self.is_sqlite:
                _lift_limits(connection)
            self.lock(connection, "migrate")
            yield connection
            connection.commit()

    def migrate(self) -> None:
        from sluiceway.alembic import upgrade  # A web app never loads Alembic.

        with self.migration() as connection:
            upgrade(connection)

    def lock(self, connection: Connection, name: str) -> None:
        """Keep others with this name out until the transaction ends, as SQLite always does."""
        if not self.is_sqlite:
            key = zlib.crc32(f"sluiceway:{name}".encode())
            connection.execute(select(func.pg_advisory_xact_lock(key)))

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _connection(self) -> Iterator[Connection]:
        try:
            with self._engine.connect() as connection:
                yield connection
        except sql_errors.TimeoutError:
            raise Unavailable("The database is not answering: no connection came free") from None
        except sql_errors.DBAPIError as error:
            if error.connection_invalidated or isinstance(error, sql_errors.OperationalError):
                cause = str(error.orig).strip().partition("\n")[0]
                raise Unavailable(f"The database is unavailable: {cause}") from None
            raise

    def _sync_clock(self, connection: Connection) -> None:
        asked_at = time.monotonic()
        query = text("SELECT CAST(extract(epoch FROM clock_timestamp()) AS float)")
        # SQLite's machine is this one.
        now = time.time() if self.is_sqlite else connection.execute(query).scalar_one()
        answered_at = time.monotonic()
        offset = now - (asked_at + answered_at) / 2
        # Within the round trip the difference is noise, and following it would reorder jobs.
        if abs(offset - self._offset) > answered_at - asked_at + 0.005:
            self._offset = offset
        self._synced_at = answered_at


def _begin(connection: Connection) -> None:
    if not connection.in_transaction():
        connection.begin()  # It sends nothing, but without it neither would `commit`.
    together(connection, BEGIN)


def _lift_limits(connection: Connection) -> None:
    driver: Any = connection.connection.driver_connection
    driver.patience = None
    connection.exec_driver_sql(
        "SET LOCAL enable_seqscan = on; SET LOCAL enable_bitmapscan = on; "
        "SET LOCAL idle_in_transaction_session_timeout = 0"
    )


def _check_schema(connection: Connection) -> None:
    found = None
    if inspect(connection).has_table(VERSION_TABLE):
        found = connection.execute(text(f"SELECT version_num FROM {VERSION_TABLE}")).scalar()
    if (found or "") < REVISION:
        state = "is too old" if found else "has none of Sluiceway's tables"
        raise ConfigError(f"The database {state}: run `sluiceway migrate`")
