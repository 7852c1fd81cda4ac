"""Transactions and the clock, on PostgreSQL or SQLite."""

import re
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from sqlalchemy import (
    URL,
    Connection,
    Engine,
    Executable,
    Row,
    create_engine,
    event,
    func,
    inspect,
    select,
    text,
)
from sqlalchemy import exc as sql_errors
from sqlalchemy.engine import make_url

from sluiceway.errors import ConfigError, Unavailable
from sluiceway.models import REVISION, VERSION_TABLE
from sluiceway.sql.postgres import MIN_BYTES_PER_S, Mode, Postgres, sqlstate

AnyRow = Row[*tuple[Any, ...]]

EMBEDDED_FOLDER = Path(".sluiceway")
CLOCK_SYNC_S = 10

# The longest that a statement may take, and the longest pause between two. The second limit ends
# the transaction of a frozen worker, which would keep the budget rows locked for everyone.
STATEMENT_S, IDLE_S = 4, 3
DRAIN_S = 7  # The server counts as a pause the time that its last bytes are still on their way.
BULK_STATEMENT_S, LONG_IDLE_S = 600, 60
BUSY_PAUSE_S, BUSY_WAIT_S = 2, 30
MIGRATION_S = 86_400
SERIALIZATION_FAILURE = "40001"
LARGE = 20_000_000  # The `size` of a transaction that reads prompts or answers of unknown length.

POOL: dict[str, Any] = {
    "isolation_level": "AUTOCOMMIT",  # So that the driver leaves BEGIN to `Database._begin`.
    "hide_parameters": True,  # They hold prompts.
    "pool_size": 5,
    "max_overflow": 0,
    "pool_use_lifo": True,
}


class Database:
    def __init__(self, url: str | None, clock: Callable[[], float] | None = None) -> None:
        self.is_embedded = url is None
        self._file = (EMBEDDED_FOLDER / "sluiceway.db").absolute()
        parsed = _parse(url or f"sqlite:///{self._file}")
        self.is_sqlite = parsed.get_backend_name() == "sqlite"
        self._postgres = None if self.is_sqlite else Postgres(parsed, **POOL)
        self._engine = self._postgres.engine if self._postgres else _sqlite_engine(parsed)
        # SQLite makes a second writer sleep and try again. A lock hands over at once.
        self._one_writer: AbstractContextManager[object] = (
            threading.Lock() if self.is_sqlite else nullcontext()
        )
        self._clock = clock
        self._offset = self._committed_at = 0.0
        self._synced_at: float | None = None

    def now(self) -> float:
        """The database's time, so that machines whose clocks differ agree.

        Only the first call asks the server. Transactions keep the offset up to date.
        """
        if self._synced_at is None:
            with self.transaction(read_only=True, bulk=True):
                pass
        return self._clock() if self._clock else time.monotonic() + self._offset

    @contextmanager
    def transaction(
        self,
        *,
        read_only: bool = False,
        bulk: bool = False,
        size: int = 0,
        durable: bool = True,
        may_pause: bool = False,
    ) -> Iterator[Connection]:
        """Commit the block's statements, or roll them back if it raises.

        A statement gets a few seconds, and more for the bytes that it sends and for the `size`
        in bytes that it may read. A `bulk` transaction gets minutes, and may scan tables. One that
        is not `durable` does not wait for the disk, and is safe there once a later one is.

        The server ends a transaction that pauses for a few seconds between statements, since its
        process may be frozen with locks that all workers need. Only a report, and one that
        `may_pause` because it takes no such lock, can pause for a minute.

        Raises `Unavailable` if the server is unreachable, late or read-only. Only a report, which
        is `read_only` and `bulk`, runs on a read-only server.
        """
        if self._synced_at is None and self.is_embedded and not self._file.exists():
            raise ConfigError(
                "No database is set. Run `sluiceway dev` in this folder, "
                "or set DATABASE_URL and REDIS_URL."
            )
        mode = _quick(size)
        if bulk:
            mode = mode._replace(statement_s=BULK_STATEMENT_S, bulk=True)
        if may_pause or (bulk and read_only):
            mode = mode._replace(idle_s=LONG_IDLE_S)
        with self._transaction(mode._replace(read_only=read_only, durable=durable)) as connection:
            if self._synced_at is None:
                _check_schema(connection)
            if self._needs_clock_sync():
                self._sync_clock(connection)
            yield connection

    def execute(
        self,
        statement: Executable,
        given: Mapping[str, Any] | None = None,
        *,
        size: int = 0,
        durable: bool = True,
    ) -> Sequence[AnyRow]:
        """Run one quick statement as a transaction of its own, and return its rows.

        On PostgreSQL that takes one round trip. The statement must be safe to repeat, since it runs
        again if its connection is lost. Its parameters must hold none of users' texts, since the
        server may log them.
        """
        if self._postgres and not self._needs_clock_sync():
            mode = _quick(size)._replace(durable=durable)
            with _as_unavailable(), self._connect() as connection:
                try:
                    result = self._postgres.execute_alone(connection, mode, statement, given or {})
                    self._committed_at = time.monotonic()
                    return result.all()
                except (sql_errors.DBAPIError, Unavailable) as error:
                    # Alone, it runs at the database's own isolation level, which may be stricter.
                    has_lost_race = sqlstate(error) == SERIALIZATION_FAILURE
                    if not (connection.invalidated or has_lost_race):
                        raise
        read_only = not getattr(statement, "is_dml", False)
        with self.transaction(read_only=read_only, size=size, durable=durable) as connection:
            return connection.execute(statement, given).all()

    def report(self, query: Executable, given: Mapping[str, Any] | None = None) -> Sequence[Any]:
        """Run one query that may scan tables and take minutes, and return its rows."""
        with self.transaction(read_only=True, bulk=True) as connection:
            return connection.execute(query, given).all()

    @contextmanager
    def migration(self) -> Iterator[Connection]:
        """A transaction on a schema of any age. A second migration waits for it."""
        if self.is_embedded:
            self._file.parent.mkdir(mode=0o700, exist_ok=True)
            (self._file.parent / ".gitignore").write_text("*\n")
        with self._transaction(Mode(MIGRATION_S, LONG_IDLE_S, bulk=True)) as connection:
            self.lock(connection, "migrate")
            yield connection

    @contextmanager
    def outside_transaction(self) -> Iterator[Connection]:
        """A connection for long statements that PostgreSQL refuses to run in a transaction."""
        with _as_unavailable(), self._engine.connect() as connection:
            connection.info["seconds"] = MIGRATION_S
            yield connection

    def migrate(self, report: Callable[[str], None] = lambda message: None) -> None:
        """Bring the schema up to date. `report` is told of each step that may take long."""
        from sluiceway.alembic import upgrade  # A web app never loads Alembic.

        upgrade(self, report)

    def lock(self, connection: Connection, name: str) -> None:
        """Take the lock of this name until the transaction ends. SQLite has one writer anyway."""
        if not self.is_sqlite:
            key = zlib.crc32(f"sluiceway:{name}".encode())
            connection.execute(select(func.pg_advisory_xact_lock(key)))

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _transaction(self, mode: Mode) -> Iterator[Connection]:
        one_writer = nullcontext() if mode.read_only else self._one_writer
        with _as_unavailable(), one_writer, self._connect() as connection:
            try:
                self._begin(connection, mode)
            except (sql_errors.DBAPIError, Unavailable):
                if not connection.invalidated:
                    raise
                # It went bad while in the pool. Nothing has run yet, so try a new one.
                connection.rollback()
                self._begin(connection, mode)
            yield connection
            connection.commit()
            self._committed_at = time.monotonic()

    def _connect(self) -> Connection:
        """Wait for a connection. While others commit, the server is well, so wait for longer."""
        began = time.monotonic()
        while True:
            try:
                return self._engine.connect()
            except sql_errors.TimeoutError:
                now = time.monotonic()
                if now - self._committed_at > BUSY_PAUSE_S or now - began > BUSY_WAIT_S:
                    raise

    def _begin(self, connection: Connection, mode: Mode) -> None:
        if self._postgres:
            self._postgres.begin(connection, mode)
        else:
            connection.exec_driver_sql("BEGIN" if mode.read_only else "BEGIN IMMEDIATE")

    def _needs_clock_sync(self) -> bool:
        return self._synced_at is None or time.monotonic() - self._synced_at > CLOCK_SYNC_S

    def _sync_clock(self, connection: Connection) -> None:
        asked_at = time.monotonic()
        query = text("SELECT CAST(extract(epoch FROM clock_timestamp()) AS float)")
        # SQLite runs on this machine.
        now = time.time() if self.is_sqlite else connection.execute(query).scalar_one()
        answered_at = time.monotonic()
        offset = now - (asked_at + answered_at) / 2
        # Within the round trip the difference is noise, and following it would reorder jobs.
        if abs(offset - self._offset) > answered_at - asked_at + 0.005:
            self._offset = offset
        self._synced_at = answered_at


def _quick(size: int) -> Mode:
    """The mode of an ordinary transaction that may read this many bytes."""
    extra = size // MIN_BYTES_PER_S
    return Mode(STATEMENT_S + extra, IDLE_S + min(extra, DRAIN_S))


@contextmanager
def _as_unavailable() -> Iterator[None]:
    try:
        yield
    except sql_errors.TimeoutError:
        raise Unavailable("The database is unavailable: no connection came free") from None
    except sql_errors.DBAPIError as error:
        # SQLSTATE class 54 is a value past one of PostgreSQL's limits, which no wait will cure.
        is_too_large = sqlstate(error).startswith("54")
        is_outage = isinstance(error, sql_errors.OperationalError) and not is_too_large
        if error.connection_invalidated or is_outage:
            cause = str(error.orig).strip().partition("\n")[0]
            raise Unavailable(f"The database is unavailable: {cause}") from None
        raise


def _parse(url: str) -> URL:
    # The rest of such a password would be taken for the host, and shown in errors.
    if re.match(r"[^/]*//[^:/]*:[^@]*@[^=]*@", url):
        raise ConfigError("database_url is not a valid URL: write an @ in the password as %40")
    try:
        return make_url(url)
    except (sql_errors.ArgumentError, ValueError):
        raise ConfigError("database_url is not a valid URL") from None


def _sqlite_engine(url: URL) -> Engine:
    if url.database in (None, "", ":memory:"):
        raise ConfigError("database_url must name a file, which the workers open too")
    engine = create_engine(url, connect_args={"timeout": STATEMENT_S}, **POOL)

    @event.listens_for(engine, "connect")
    def configure(connection: Any, record: Any) -> None:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA secure_delete = ON")

    return engine


def _check_schema(connection: Connection) -> None:
    found = None
    if inspect(connection).has_table(VERSION_TABLE):
        found = connection.execute(text(f"SELECT version_num FROM {VERSION_TABLE}")).scalar()
    if (found or "") < REVISION:
        state = "is too old" if found else "has none of Sluiceway's tables"
        raise ConfigError(f"The database {state}: run `sluiceway migrate`")
