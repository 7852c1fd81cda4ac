"""PostgreSQL connections that send many statements at once, and soon notice a silent server."""

import select
import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import psycopg
from psycopg import abc, generators, pq
from psycopg.adapt import Transformer
from psycopg.pq.abc import PGconn, PGresult
from sqlalchemy import URL, Engine, create_engine, event
from sqlalchemy.exc import DisconnectionError

from sluiceway.store.prepared import Meanwhile, Query

PATIENCE_S = 4.0
# A plan made while a table was empty reads all of it, so plans go with age and after a slow trip.
PLAN_LIFE_S = 5.0
SLOW_S = 0.05
# The server times out a frozen client only between trips. So one that libpq would write in pieces
# must not take locks and then wait for the rest.
ONE_WRITE = 7000
DEFAULTS = {"application_name": "sluiceway", "connect_timeout": "2"}
SESSION = (
    # A worker that freezes in a transaction would keep the budget rows locked for everyone.
    "SET idle_in_transaction_session_timeout = '3s'; "
    # The line goes from empty to millions of rows faster than statistics follow. Plain index
    # scans are right at any size, and unlike bitmap scans they clear dead entries as they pass.
    "SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off"
)


class _Command(NamedTuple):
    name: bytes
    values: list[bytes | None]


class Connection(psycopg.Connection[Any]):
    patience: float | None = PATIENCE_S
    _replan_at = 0.0

    def run_together(self, queries: Sequence[Query], meanwhile: Meanwhile) -> list[list[Any]]:
        """Straight on libpq: psycopg's own cursors and pipeline would double the time."""
        if time.monotonic() > self._replan_at:
            self.execute("DISCARD PLANS")
            self._replan_at = time.monotonic() + PLAN_LIFE_S
        commands = [_Command(self._name(q.sql), [*map(_text, q.values)]) for q in queries]
        is_small = sum(len(value or b"") for each in commands for value in each.values) < ONE_WRITE
        started, results = time.monotonic(), []
        for trip in [commands] if is_small else [[each] for each in commands]:
            sends = [partial(self.pgconn.send_query_prepared, *each) for each in trip]
            results += self._round_trip(sends, meanwhile)
        if not meanwhile and time.monotonic() - started > SLOW_S:
            self._replan_at = 0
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
        self, sends: Sequence[Callable[[], None]], meanwhile: Meanwhile = None
    ) -> list[PGresult]:
        """With one sync for all, the server skips whatever follows an error."""
        link = self.pgconn
        results: list[PGresult] = []
        try:
            link.enter_pipeline_mode()
            for send in sends:
                send()
            link.pipeline_sync()
            self.wait(generators.send(link))
            if meanwhile:
                meanwhile()
            self.wait(_receive(link, results))
            link.exit_pipeline_mode()
        except BaseException as error:
            link.finish()  # Its next user would read our results.
            if isinstance(error, psycopg.Error):
                _raise_any_error(results)  # The server may have said why it hung up.
            raise
        _raise_any_error(results)
        return results

    def _rows(self, result: PGresult, query: Query) -> list[Any]:
        self._loader.set_pgresult(result)
        rows = self._loader.load_rows(0, result.ntuples, query.make_row)
        result.clear()  # The loader would keep it, however large, until the next one.
        return rows


def _receive(link: PGconn, results: list[PGresult]) -> abc.PQGen[None]:
    while some := (yield from generators.fetch_many(link)):
        if some[0].status == pq.ExecStatus.PIPELINE_SYNC:
            return
        results += some


def _raise_any_error(results: list[PGresult]) -> None:
    for result in results:
        if result.status == pq.ExecStatus.FATAL_ERROR:
            raise psycopg.errors.error_from_result(result)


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
