"""PostgreSQL connections that notice, within seconds, a server that has gone or frozen."""

import select
import sys
import time
from typing import Any

import psycopg
from sqlalchemy import URL, Engine, create_engine, event
from sqlalchemy.exc import DisconnectionError

PATIENCE_S = 4.0
PLAN_LIFE_S = 5.0  # A plan made while a table was empty must not outlive that by long.
DEFAULTS = {"application_name": "sluiceway", "connect_timeout": "2"}
SESSION = (
    # A worker that freezes in a transaction would keep the budget rows locked for everyone.
    "SET idle_in_transaction_session_timeout = '3s'; "
    # The line goes from empty to millions of rows faster than statistics follow. Plain index
    # scans are right at any size, and unlike bitmap scans they clear dead entries as they pass.
    "SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off"
)


class Connection(psycopg.Connection[Any]):
    """A frozen server still acknowledges packets, so only the client can time it out."""

    patience: float | None = PATIENCE_S
    planned_at = 0.0

    def refresh_plans(self) -> None:
        if time.monotonic() - self.planned_at > PLAN_LIFE_S:
            self.execute("DISCARD PLANS")
            self.planned_at = time.monotonic()

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        try:
            return super().wait(gen, interval, timeout or self.patience)
        except psycopg.errors._WaitTimeout:
            self.pgconn.finish()
            raise psycopg.OperationalError(f"no answer in {self.patience} s") from None


def open_postgres(url: URL, **pool: Any) -> Engine:
    engine = create_engine(url.set(query=DEFAULTS | dict(url.query)), pool_timeout=2.5, **pool)

    @event.listens_for(engine, "do_connect")
    def connect(dialect: Any, record: Any, args: Any, options: Any) -> Connection:
        options["prepare_threshold"] = sys.maxsize  # Only the statements that ask are prepared.
        connection = Connection.connect(*args, autocommit=True, **options)
        connection.execute(SESSION)
        return connection

    @event.listens_for(engine, "checkout")
    def check(connection: Connection, record: Any, proxy: Any) -> None:
        connection.patience = PATIENCE_S
        # An idle connection has nothing to read unless the server has said goodbye. Looking
        # costs no round trip, as `pool_pre_ping` would.
        watcher = select.poll()
        watcher.register(connection.fileno(), select.POLLIN)
        if watcher.poll(0):
            raise DisconnectionError

    return engine
