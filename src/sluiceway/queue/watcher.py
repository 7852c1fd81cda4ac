"""Waiting for jobs to end: Redis says so at once, and SQL is asked too in case it cannot."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from redis import RedisError

from sluiceway.errors import Unavailable
from sluiceway.queue import finished
from sluiceway.queue.deliveries import Deliveries
from sluiceway.queue.finished import JobResult
from sluiceway.redis import results
from sluiceway.redis.client import RedisClient
from sluiceway.redis.listener import Listener
from sluiceway.sql.database import Database

log = logging.getLogger(__name__)

TICK_S = 0.1
ASK_EVERY_S = 2.0

OnOver = Callable[["Watch"], object]


@dataclass(slots=True, eq=False)
class Watch:
    """One caller's wait for one job."""

    job_id: str
    watcher: "Watcher"
    on_over: OnOver  # Called once, from any thread.
    is_over: bool = False  # The job has ended, or the watcher was closed.
    outcome: bytes | JobResult | None = None  # From Redis, or from SQL.
    is_transient: bool = False

    def note_delivered(self) -> None:
        """Say that the caller has the result, so that a transient job's texts can be erased."""
        if self.is_transient:
            self.watcher.note_delivered(self.job_id)

    def notify(self, result: bytes | None) -> None:
        """Handle a message on the result's channel. None means that the subscription began."""
        if result is None:
            self.watcher.catch_up(self)
        elif results.is_final(result):
            self.watcher.finish(self, result)
        else:
            self.watcher.ask_soon(self)


class Watcher:
    """Waits for jobs' results on behalf of all callers in this process.

    It subscribes to each result in Redis, and one thread polls SQL for any that Redis misses.
    """

    def __init__(self, db: Database, redis: RedisClient, listener: Listener) -> None:
        self._db, self._redis, self._listener = db, redis, listener
        self._next_ask: dict[Watch, float] = {}
        self._ticked_at = 0.0
        self._subscribed: set[Watch] = set()
        self._changed = threading.Condition()
        self._closed = False
        self._deliveries = Deliveries(db)
        threading.Thread(target=self._work, name="sluiceway-watcher", daemon=True).start()

    def watch(self, job_ids: Collection[str], on_over: OnOver) -> list[Watch]:
        """Start waiting for these jobs. The caller must `forget` the watches."""
        watches = [Watch(job_id, self, on_over) for job_id in job_ids]
        with self._changed:
            if not self._next_ask:  # Else the thread is ticking already.
                self._changed.notify()
            self._next_ask.update(dict.fromkeys(watches, time.monotonic() + TICK_S))
        for watch in watches:
            self._listener.add(results.result_key(watch.job_id), watch.notify)
            if self._closed:
                self.finish(watch, None)
        return watches

    def forget(self, watches: Collection[Watch]) -> None:
        with self._changed:
            for watch in watches:
                del self._next_ask[watch]
        for watch in watches:
            self._listener.remove(results.result_key(watch.job_id), watch.notify)

    @contextmanager
    def watching(self, job_ids: Collection[str], on_over: OnOver) -> Iterator[list[Watch]]:
        watches = self.watch(job_ids, on_over)
        try:
            yield watches
        finally:
            self.forget(watches)

    def catch_up(self, watch: Watch) -> None:
        """Look for a result that was stored before the watch's subscription began."""
        with self._changed:
            self._subscribed.add(watch)
            self._changed.notify()

    def ask_soon(self, watch: Watch) -> None:
        """Ask SQL at the next tick: the result may be too large for Redis."""
        with self._changed:
            if watch in self._next_ask:
                self._next_ask[watch] = 0

    def finish(self, watch: Watch, result: bytes | JobResult | None) -> None:
        with self._changed:
            if watch.is_over:
                return
            watch.outcome, watch.is_over = result, True
        watch.on_over(watch)

    def ask_sql(self, watches: Collection[Watch]) -> None:
        """Finish those of these watches whose jobs have ended in SQL."""
        if pending := [watch for watch in watches if not watch.is_over]:
            with suppress(Unavailable):
                rows = finished.read_rows(self._db, {watch.job_id for watch in pending})
                ended = {row.id: (finished.result_of(row), bool(row.is_transient)) for row in rows}
                for watch in pending:
                    if watch.job_id in ended:
                        result, watch.is_transient = ended[watch.job_id]
                        self.finish(watch, result)

    def note_delivered(self, job_id: str) -> None:
        """Have the thread record that a transient job's result has reached its caller."""
        with self._changed:
            self._deliveries.add(job_id)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
            abandoned = list(self._next_ask)
        for watch in abandoned:
            self.finish(watch, None)
        self._deliveries.close()

    def _work(self) -> None:
        while not self._closed:
            with self._changed:
                if not self._subscribed and not self._closed:
                    has_work = self._next_ask or self._deliveries.pending
                    self._changed.wait(TICK_S if has_work else None)
                subscribed, self._subscribed = self._subscribed, set()
                due = self._take_due()
            try:
                self._ask_redis(subscribed)
                self.ask_sql(due)
                self._deliveries.record()
            except Exception:  # Every later wait in this process needs the thread.
                log.exception("Could not read the results of jobs")

    def _take_due(self) -> list[Watch]:
        """Return the watches to poll SQL for now. They are gathered, at most once a tick."""
        now = time.monotonic()
        if now - self._ticked_at < TICK_S:
            return []
        self._ticked_at = now
        due = [watch for watch, at in self._next_ask.items() if at <= now]
        self._next_ask.update(dict.fromkeys(due, now // ASK_EVERY_S * ASK_EVERY_S + ASK_EVERY_S))
        return due

    def _ask_redis(self, watches: Collection[Watch]) -> None:
        if pending := [watch for watch in watches if not watch.is_over]:
            with suppress(RedisError):
                job_ids = list({watch.job_id for watch in pending})  # Many may wait for one job.
                (found,) = self._redis.run(("MGET", *map(results.result_key, job_ids)))
                by_id = dict(zip(job_ids, found, strict=True))
                for watch in pending:
                    if result := by_id[watch.job_id]:
                        watch.notify(result)
