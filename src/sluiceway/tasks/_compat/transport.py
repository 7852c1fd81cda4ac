"""Kombu's Redis transport, changed so that a worker outlives Redis and keeps room for high jobs.

Redis keeps no copy of a delivered message here. The stock acknowledgement writes to Redis, and
ends the worker when a task has outlasted its connection; ours only frees a slot in memory. What a
worker held when it died comes back from SQL instead.
"""

import logging
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

from kombu.transport import redis
from kombu.utils.json import loads
from redis import RedisError

from sluiceway.queue.broker import QUEUES, own_queue, take_messages
from sluiceway.queue.scheduler import HIGH_ONLY_SLOTS
from sluiceway.tasks.celery_app import app
from sluiceway.tasks.generation import generate

log = logging.getLogger(__name__)

# At each lost connection, Celery warns that running tasks will be delivered again. Ours are not.
warnings.filterwarnings("ignore", r"\s*In Celery 5.1 we introduced an optional breaking change")

LOOK_EVERY_S = 0.05
MAX_TAKEN = 100  # Messages in one round trip.
_tags = count()


class Channel(redis.Channel):  # type: ignore[misc]
    ack_emulation = False
    priority_steps = (0,)
    keyprefix_fanout: str
    _look_at = 0.0
    _polled: Sequence[str] = ()  # The queues of the latest BRPOP, if it was for an ordinary slot.

    def basic_reject(self, delivery_tag: str, requeue: bool = False) -> None:
        super().basic_reject(delivery_tag, requeue=requeue and not self.closed)

    def close(self) -> None:
        """The stock method stops at its first error, and leaves the channel half open."""
        if self.closed:
            return
        try:
            if self.qos._delivered:
                with self.conn_or_acquire() as client:
                    client.ping()
            super().close()
        except self.connection_errors:
            self.do_restore = False
            self.auto_delete_queues.clear()
            with suppress(*self.connection_errors):
                super().close()  # Raises once more if a BRPOP was pending.
            super().close()

    def _get_pool(self, asynchronous: bool = False) -> Any:
        """Connect as our own client does, with the same TLS, timeouts and keepalives."""
        address = app.services.open().redis_address
        self.connection_class = address.options["connection_class"]
        stock = self._connparams(asynchronous)  # It subclasses that, to hear of disconnections.
        self.keyprefix_fanout = self.keyprefix_fanout.format(db=stock["db"])
        kept = ("connection_class", "max_connections", "health_check_interval")
        return address.pool(**{name: stock[name] for name in kept}, retry=None)

    def _brpop_start(self, timeout: float | None = None) -> None:
        active = self.active_queues
        queues = [queue for queue in QUEUES if queue in active]
        if not queues:
            super()._brpop_start(timeout)  # A channel for control messages or events.
            return
        worker = generate.runner
        if worker is None or not worker.takes_jobs:
            return
        keys = [key for queue in queues for key in (own_queue(queue, worker.id), queue)]
        self._polled = keys if self._free_slots() else ()
        if not self._polled:
            # A BRPOP cannot be called back, so one that blocked on the high queue alone would
            # leave ordinary slots idle when they came free. Ask only for what is there.
            if queues[0] != QUEUES[0] or not self._has_high_job(keys[:2]):
                return
            keys, timeout = keys[:2], LOOK_EVERY_S
        self._in_poll = self.client.connection
        self._brpop_sent_at = time.monotonic()
        self.client.connection.send_command("BRPOP", *keys, timeout or self.brpop_timeout)

    def _brpop_read(self, **options: Any) -> None:
        """Deliver the message and, on a busy worker, those that join it in the next moment.

        Each delivery wakes three threads, which costs more CPU than what they then do.
        """
        is_consuming = self._polled and self.active_queues and not self._closing
        linger = generate.runner.linger() / 4 if generate.runner and is_consuming else 0
        if linger:
            time.sleep(linger)
        with _dropping_if_not_json():
            super()._brpop_read(**options)
        if linger and (free := self._free_slots()):
            for queue, message in take_messages(app.services.open().redis, self._polled, free):
                with _dropping_if_not_json():
                    self.connection._deliver(loads(message), queue)

    def _free_slots(self) -> int:
        """How many more jobs of any priority this worker may take now."""
        free = self.qos.can_consume_max_estimate()
        return MAX_TAKEN if free is None else int(min(max(0, free - HIGH_ONLY_SLOTS), MAX_TAKEN))

    def _has_high_job(self, keys: list[str]) -> bool:
        if time.monotonic() < self._look_at:
            return False
        with self.conn_or_acquire() as client:
            found = bool(client.exists(*keys))
        self._look_at = 0 if found else time.monotonic() + LOOK_EVERY_S
        return found


class Transport(redis.Transport):  # type: ignore[misc]
    Channel = Channel
    # Any other error ends the worker, such as those of a Redis that is a replica, or full.
    connection_errors = (*redis.Transport.connection_errors, RedisError)
    _tick: Any = None

    def establish_connection(self) -> Any:
        """Fail on a Redis that takes no writes, so that Celery pauses between its tries."""
        super().establish_connection()
        try:
            self.channels[0].client.set("sluiceway:writable", 1, px=1)
        except RedisError:
            self.close_connection(self)
            raise
        return self

    def register_with_event_loop(self, connection: Any, loop: Any) -> None:
        super().register_with_event_loop(connection, loop)
        if self._tick is None:  # So that a full worker looks for high jobs.
            self._tick = loop.call_repeatedly(3 * LOOK_EVERY_S, lambda: None)

    def _deliver(self, message: Any, queue: str) -> None:
        if (shared := queue.partition("@")[0]) not in QUEUES:
            super()._deliver(message, queue)
            return
        # Slots are counted by tag, and a duplicate message repeats its tag.
        tag = message["properties"]["delivery_tag"] = str(next(_tags))
        try:
            super()._deliver(message, shared)
        except self.connection_errors:
            raise
        except Exception as error:  # noqa: BLE001 - No message may end the worker.
            log.warning("Dropped a broken message (%s)", type(error).__name__)
            for channel in self.channels:
                if tag in channel.qos._delivered:
                    channel.qos.ack(tag)


@contextmanager
def _dropping_if_not_json() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        log.warning("Dropped a message that is not Celery's JSON (%s)", type(error).__name__)
