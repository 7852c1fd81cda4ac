"""PostgreSQL: its engine, and the time limits of a transaction on both sides of the connection.

No setting or prepared statement outlives a transaction, so a pooler may lend the session to
someone else afterwards. Each transaction therefore begins by setting its own options.
"""

import logging
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

from sqlalchemy import URL, Connection, CursorResult, Engine, Executable, create_engine, event
from sqlalchemy.exc import DBAPIError

from sluiceway.errors import ConfigError, Unavailable
from sluiceway.extras import how_to_install

log = logging.getLogger(__name__)

BEGIN_S = 2.0
LOCK_S = 4
WRITE_WHILE_READ_ONLY = "25006"  # An SQLSTATE.
GRACE_S = 1.0  # The server's limit ends first, which frees its process and keeps the connection.
MIN_BYTES_PER_S = 500_000

DEFAULTS = {
    "application_name": "sluiceway",
    "connect_timeout": "2",
    "keepalives_idle": "30",
    "keepalives_interval": "10",
    "keepalives_count": "3",
}
# Hosting platforms add these to their URLs for Prisma. libpq would refuse them.
FOREIGN_OPTIONS = ("pgbouncer", "connection_limit", "pool_timeout", "supa")

# The backlog goes from empty to millions of rows faster than statistics follow. Plain index scans
# are right at any size, and unlike bitmap scans they clear dead entries as they pass.
# Starting a parallel worker takes a hundred times as long as such a scan.
BY_INDEX = {
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "max_parallel_workers_per_gather": 0,
}
FOR_REPORTS = {"work_mem": "32MB"}  # So that grouping a large backlog stays off the disk.
# The server's own timeouts do not run while it is in the middle of reading or sending a large
# value. These free our locks if this machine is lost just then.
LOST_CLIENT = {"tcp_keepalives_idle": 5, "tcp_keepalives_interval": 5, "tcp_user_timeout": 15_000}


class Mode(NamedTuple):
    """How one transaction runs."""

    statement_s: float  # The limit on each statement.
    idle_s: float  # The limit on each pause between two of them.
    read_only: bool = False
    bulk: bool = False
    durable: bool = True


class Watchdog:
    """Cuts off connections that are past their deadline, so that their callers get an error.

    libpq has no read timeout, and keepalives do not help: a frozen server's kernel answers them.
    """

    TICK_S = 0.25
    LINGER_S = 30

    def __init__(self) -> None:
        self._deadlines: dict[Any, float] = {}
        self._lock = threading.Lock()
        self._is_running = False
        self._used_at = 0.0

    def watch(self, driver: Any, seconds: float) -> None:
        with self._lock:
            self._used_at = time.monotonic()
            self._deadlines[driver] = self._used_at + seconds
            if not self._is_running:
                threading.Thread(target=self._run, name="sluiceway-watchdog", daemon=True).start()
                self._is_running = True

    def forget(self, driver: Any) -> None:
        with self._lock:
            self._deadlines.pop(driver, None)

    def _run(self) -> None:
        while True:
            wake_at = time.monotonic() + self.TICK_S
            time.sleep(self.TICK_S)
            with self._lock:
                now = time.monotonic()
                # If this process was stalled, an answer may have come that it could not yet read.
                if (stalled_for := now - wake_at) > self.TICK_S:
                    self._deadlines = {
                        each: at + stalled_for for each, at in self._deadlines.items()
                    }
                for driver in [each for each, at in self._deadlines.items() if at < now]:
                    del self._deadlines[driver]
                    _cut_off(driver)
                if not self._deadlines and now - self._used_at > self.LINGER_S:
                    self._is_running = False
                    return


class Postgres:
    def __init__(self, url: URL, **pool: Any) -> None:
        self._watchdog = Watchdog()
        self.engine = _engine(url, pool)
        event.listen(self.engine, "connect", self._on_connect, insert=True)
        event.listen(self.engine, "checkin", self._on_checkin)
        event.listen(self.engine, "before_cursor_execute", self._before_statement)
        event.listen(self.engine, "do_execute", _execute_after_prelude)

    def begin(self, connection: Connection, mode: Mode) -> None:
        """Begin a transaction in one round trip. Only a report may run on a read-only server."""
        connection.info["seconds"] = BEGIN_S - GRACE_S
        prelude = {"prelude": "BEGIN ISOLATION LEVEL READ COMMITTED"}
        options = connection.exec_driver_sql(_set_options(mode), execution_options=prelude)
        connection.info["seconds"] = mode.statement_s
        if options.scalar() == "on" and not (mode.read_only and mode.bulk):
            _refuse_read_only(connection)

    def execute_alone(
        self, connection: Connection, mode: Mode, statement: Executable, given: Mapping[str, Any]
    ) -> CursorResult[Any]:
        """Send a statement and its options in one message, which commits as one transaction.

        Nothing has shown that the connection is alive, so we wait only as long as for a lock.
        """
        connection.info["seconds"] = LOCK_S
        prelude = {"prelude": _set_options(mode)}
        try:
            return connection.execute(statement, given, execution_options=prelude)
        except DBAPIError as error:
            if sqlstate(error) == WRITE_WHILE_READ_ONLY:
                _refuse_read_only(connection)
            raise

    def _on_connect(self, driver: Any, record: Any) -> None:
        self._watchdog.watch(driver, BEGIN_S)  # SQLAlchemy now asks the server about itself.

    def _on_checkin(self, driver: Any, record: Any) -> None:
        self._watchdog.forget(driver)

    def _before_statement(
        self, connection: Connection, cursor: Any, sql: str, parameters: Any, *unused: Any
    ) -> None:
        """Give the statement its time, and more if it has much to send."""
        size = sum(
            len(value) * (1 if isinstance(value, bytes) or value.isascii() else 3)
            for row in ([parameters] if isinstance(parameters, dict) else parameters)
            for value in row.values()
            if isinstance(value, str | bytes)
        )
        extra = size // MIN_BYTES_PER_S
        seconds = connection.info.get("seconds", BEGIN_S) + extra
        self._watchdog.watch(cursor.connection, seconds + GRACE_S)
        if extra:
            connection.info["seconds"] = seconds
            connection.exec_driver_sql(f"SET LOCAL statement_timeout = {int(seconds * 1000)}")


def sqlstate(error: Exception) -> str:
    """Return the code that PostgreSQL gave this error, or "" if it did not come from the server."""
    return getattr(getattr(error, "orig", None), "sqlstate", None) or ""


def _refuse_read_only(connection: Connection) -> NoReturn:
    connection.invalidate()  # After a failover, a new connection may reach the new primary.
    raise Unavailable("The database is unavailable: it is read-only")


@lru_cache(maxsize=64)
def _set_options(mode: Mode) -> str:
    """The statement that sets a transaction's options, and tells whether it is read-only."""
    options = {
        "statement_timeout": int(mode.statement_s * 1000),
        "idle_in_transaction_session_timeout": int(mode.idle_s * 1000),
        "jit": "off",
        **LOST_CLIENT,
        **(FOR_REPORTS if mode.bulk else BY_INDEX | {"lock_timeout": LOCK_S * 1000}),
        **({} if mode.durable else {"synchronous_commit": "off"}),
    }
    calls = " || ".join(f"set_config('{name}', '{value}', true)" for name, value in options.items())
    return f"SELECT current_setting('transaction_read_only'), {calls}"


def _execute_after_prelude(cursor: Any, sql: str, parameters: Any, context: Any) -> bool:
    """Send a statement in one message with its `prelude`, and skip the prelude's result.

    Such a message cannot carry parameters apart from the SQL, so the driver writes them into it.
    """
    if not (prelude := context.execution_options.get("prelude")):
        return False
    import psycopg

    cursor.execute(f"{prelude}; {psycopg.ClientCursor(cursor.connection).mogrify(sql, parameters)}")
    cursor.nextset()
    return True


def _engine(url: URL, pool: dict[str, Any]) -> Engine:
    try:
        import psycopg
    except ImportError:
        raise ConfigError(f"PostgreSQL needs {how_to_install('postgres')}") from None
    url = url.difference_update_query(FOREIGN_OPTIONS)
    for name in url.query:
        try:
            psycopg.conninfo.make_conninfo("", **{name: ""})
        except psycopg.ProgrammingError:
            raise ConfigError(f"database_url: PostgreSQL has no option {name!r}") from None
    return create_engine(
        url.set(query=DEFAULTS | dict(url.query)),
        connect_args={"prepare_threshold": None, "client_encoding": "utf8"},
        use_native_hstore=False,
        pool_timeout=2.5,
        **pool,
    )


def _cut_off(driver: Any) -> None:
    import psycopg

    with (
        suppress(psycopg.OperationalError, OSError),  # It is closed already.
        socket.fromfd(driver.fileno(), socket.AF_INET, socket.SOCK_STREAM) as duplicate,
    ):
        if not driver.closed:  # Else the descriptor may have become another file's just now.
            log.warning("PostgreSQL did not answer in time, so its connection is closed")
            duplicate.shutdown(socket.SHUT_RDWR)
