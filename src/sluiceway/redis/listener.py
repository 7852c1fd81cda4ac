"""Any number of subscriptions on one connection and one thread."""

import logging
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from redis import RedisError
from redis.client import PubSub

from sluiceway.redis.client import RedisClient

log = logging.getLogger(__name__)

# A callback gets each message. It also gets None whenever its subscription has begun or begun
# again, since any message before that moment was missed.
Callback = Callable[[bytes | None], object]

RECONNECT_S = 0.5
# Changes sent before their confirmations are read. Redis hangs up on a reader that is far behind.
AT_ONCE = 1000
QUIET_S = 4.0  # A connection that stays quiet for twice as long is given up.


class Listener:
    """A connection is not safe to share, so the listener's thread does all the subscribing.

    Other threads note what they want, and wake it with a message on a channel of its own.
    """

    def __init__(self, redis: RedisClient) -> None:
        self._redis = redis
        self._callbacks: defaultdict[str, list[Callback]] = defaultdict(list)
        self._changed: set[str] = set()
        self._own_channel = f"sluiceway:listener:{uuid.uuid4().hex}"
        self._is_woken = False  # Since the changes were last applied.
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._work, name="sluiceway-listener", daemon=True)
        self._thread.start()

    def add(self, channel: str, callback: Callback) -> None:
        with self._lock:
            self._callbacks[channel].append(callback)
            self._changed.add(channel)
            was_woken, self._is_woken = self._is_woken, True
        if not was_woken:
            self._wake()

    def remove(self, channel: str, callback: Callback) -> None:
        """Stop calling back. The channel is unsubscribed within a second."""
        with self._lock:
            self._callbacks[channel].remove(callback)
            if not self._callbacks[channel]:
                del self._callbacks[channel]
                self._changed.add(channel)

    @contextmanager
    def listening(self, channel: str, callback: Callback) -> Iterator[None]:
        self.add(channel, callback)
        try:
            yield
        finally:
            self.remove(channel, callback)

    def close(self) -> None:
        self._closed.set()
        self._wake()
        self._thread.join(3)

    def _wake(self) -> None:
        self._redis.send(("PUBLISH", self._own_channel, ""))

    def _work(self) -> None:
        while not self._closed.is_set():
            with self._lock:
                self._changed = set(self._callbacks)
            try:
                with self._redis.client.pubsub() as pubsub:
                    pubsub.subscribe(self._own_channel)
                    self._listen(pubsub)
            except RedisError:
                self._closed.wait(RECONNECT_S)

    def _listen(self, pubsub: PubSub) -> None:
        heard_at, unconfirmed = time.monotonic(), 1
        while not self._closed.is_set():
            unconfirmed = unconfirmed or self._apply_changes(pubsub)
            if message := pubsub.get_message(timeout=1):
                heard_at = time.monotonic()
                unconfirmed -= message["type"] in ("subscribe", "unsubscribe")
                if message["type"] in ("message", "subscribe"):
                    data = message["data"] if message["type"] == "message" else None
                    self._dispatch(message["channel"].decode(), data)
            elif time.monotonic() - heard_at > 2 * QUIET_S:
                return
            elif time.monotonic() - heard_at > QUIET_S:
                self._wake()  # Unlike a ping, this also shows that both use the same server.

    def _apply_changes(self, pubsub: PubSub) -> int:
        with self._lock:
            changed = {self._changed.pop() for _ in range(min(len(self._changed), AT_ONCE))}
            self._is_woken = False
            wanted = {channel for channel in changed if channel in self._callbacks}
        if wanted:
            pubsub.subscribe(*wanted)
        if changed - wanted:
            pubsub.unsubscribe(*(changed - wanted))  # type: ignore[no-untyped-call]
        return len(changed)

    def _dispatch(self, channel: str, data: bytes | None) -> None:
        with self._lock:
            callbacks = list(self._callbacks.get(channel, ()))
        for callback in callbacks:
            try:
                callback(data)
            except Exception:  # Every other wait and stream in this process needs the thread.
                log.exception("Ignored a message on %s", channel)
