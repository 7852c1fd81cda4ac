"""PostgreSQL connections that send many statements at once, and soon notice a silent server."""

import select
import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import psycopg
from psycopg import abc, generators, pq
from psycopg.adapt import Transformer
from psycopg.pq.abc import PGconn, PGresult
from sqlalchemy import URL, Engine, create_engine, event
from sqlalchemy.exc import DisconnectionError

from sluiceway.store.prepared import Meanwhile, Query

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
    patience: float | None = PATIENCE_S
    _planned_at = 0.0

    def run_together(self, queries: Sequence[Query], meanwhile: Meanwhile) -> list[list[Any]]:
        """Straight on libpq: psycopg's own cursors and pipeline would double the time."""
        if time.monotonic() - self._planned_at > PLAN_LIFE_S:
            self.execute("DISCARD PLANS")
            self._planned_at = time.monotonic()
        send = self.pgconn.send_query_prepared
        commands = [partial(send, self._name(q.sql), [*map(_text, q.values)]) for q in queries]
        results = self._round_trip(commands, meanwhile)
        return [self._rows(result, query) for result, query in zip(results, queries, strict=True)]

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        """A frozen server still acknowledges packets, so only the client can time it out."""
        try:
            return super().wait(gen, interval, timeout or self.patience)
        except psycopg.errors._WaitTimeout:
            self.pgconn.finish()
            raise psycopg.OperationalError(f"no answer in {self.patience} s") from None

    @cached_property
    def _names(self) -> dict[str, bytes]:
        return {}

    @cached_property
    def _loader(self) -> abc.Transformer:
        return Transformer(self)

    def _name(self, sql: str) -> bytes:
        if sql not in self._names:
            name = b"sluiceway_%d" % len(self._names)
            self._round_trip([partial(self.pgconn.send_prepare, name, sql.encode())])
            self._names[sql] = name
        return self._names[sql]

    def _round_trip(
        self, commands: Sequence[Callable[[], None]], meanwhile: Meanwhile = None
    ) -> list[PGresult]:
        link = self.pgconn
        try:
            link.enter_pipeline_mode()
            for command in commands:
                command()
                link.pipeline_sync()  # Only after one does the server time out a frozen client.
            self.wait(generators.send(link))
            if meanwhile:
                meanwhile()
            results: list[PGresult] = self.wait(_receive(link, len(commands)))
            link.exit_pipeline_mode()
        except BaseException:
            self.pgconn.finish()  # Its next user would read our results.
            raise
        for result in results:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result)
        return results

    def _rows(self, result: PGresult, query: Query) -> list[Any]:
        self._loader.set_pgresult(result)
        rows = self._loader.load_rows(0, result.ntuples, query.make_row)
        result.clear()  # The loader would keep it, however large, until the next one.
        return rows


def _receive(link: PGconn, count: int) -> abc.PQGen[list[PGresult]]:
    results: list[PGresult] = []
    for _ in range(count):  # Up to each sync: a commit that fails there adds a result of its own.
        while (some := (yield from generators.fetch_many(link))) and not _is_sync(some[0]):
            results += some
    return results


def _is_sync(result: PGresult) -> bool:
    return result.status == pq.ExecStatus.PIPELINE_SYNC


def _text(value: object) -> bytes | None:
    return None if value is None else str(value).encode()


def open_postgres(url: URL, **pool: Any) -> Engine:
    engine = create_engine(url.set(query=DEFAULTS | dict(url.query)), pool_timeout=2.5, **pool)

    @event.listens_for(engine, "do_connect")
    def connect(dialect: Any, record: Any, args: Any, options: Any) -> Connection:
        # If psycopg prepared statements too, it would drop ours with its own at each rollback.
        options |= {"prepare_threshold": None, "client_encoding": "utf8"}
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
