"""One set of settings and the connections that go with it. Each is opened at first use."""

import os
import threading
from collections.abc import Callable
from functools import cached_property

from sluiceway.config import Settings
from sluiceway.errors import ConfigError
from sluiceway.queue.watcher import Watcher
from sluiceway.redis.address import Address
from sluiceway.redis.cache import Cache
from sluiceway.redis.client import RedisClient
from sluiceway.redis.listener import Listener
from sluiceway.requests.templates import Templates
from sluiceway.sql.database import EMBEDDED_FOLDER, Database
from sluiceway.units import day_of

DEV_ADDRESS_FILE = EMBEDDED_FOLDER / "redis-url"  # Where `sluiceway dev` says where its Redis is.


def run_namespace(run: str) -> str:
    """Return the namespace of the jobs that `sluiceway run` works on with a worker of its own."""
    return f"run:{run}"


class Services:
    """The settings, database and Redis that one process works with.

    `namespace` keeps an embedded run's jobs and workers to themselves in a shared database.
    A reload replaces `settings`, so read it at each use rather than keep a part of it.
    `clock` takes the place of both servers' clocks, so that a test can step the time.
    """

    def __init__(
        self,
        settings: Settings,
        namespace: str = "",
        redis: RedisClient | None = None,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self.settings = settings
        self.namespace = namespace
        self.clock = clock
        self.db = Database(settings.database_url, clock)
        self.templates = Templates(settings.templates)
        self.replaying_runs: dict[tuple[str, str | None], str] = {}
        self.lock = threading.RLock()
        self._redis = redis
        self._listener: Listener | None = None
        self._watcher: Watcher | None = None
        if settings.redis_url:
            self.redis_address = Address(settings.redis_url)  # Refuses a bad URL at once.

    @property
    def has_redis(self) -> bool:
        return bool(self._redis or self.settings.redis_url or DEV_ADDRESS_FILE.exists())

    @cached_property
    def redis_url(self) -> str:
        if not self.has_redis:
            raise ConfigError(
                "No Redis is set. Run `sluiceway dev` in this folder, or set REDIS_URL."
            )
        return self.settings.redis_url or DEV_ADDRESS_FILE.read_text().strip()

    @cached_property
    def redis_address(self) -> Address:
        return Address(self.redis_url)

    @property
    def redis(self) -> RedisClient:
        if self._redis is None:
            with self.lock:
                self._redis = self._redis or RedisClient.from_url(self.redis_url)
        return self._redis

    @property
    def listener(self) -> Listener:
        with self.lock:
            self._listener = self._listener or Listener(self.redis)
            return self._listener

    @property
    def watcher(self) -> Watcher:
        with self.lock:
            self._watcher = self._watcher or Watcher(self.db, self.redis, self.listener)
            return self._watcher

    @cached_property
    def cache(self) -> Cache:
        return Cache(self.redis, self.settings, self.db.now)

    def use(self, settings: Settings) -> None:
        """Go by these settings from now on. The connections stay as they are."""
        self.settings, self.templates = settings, Templates(settings.templates)
        if "cache" in vars(self):
            self.cache = Cache(self.redis, settings, self.db.now)

    def today(self) -> str:
        """The budgets' day, by the database's clock."""
        return day_of(self.db.now(), self.settings.budget.timezone)

    def close(self) -> None:
        for opened in (self._watcher, self._listener, self._redis, self.db):
            if opened:
                opened.close()


class PerProcess:
    """Keeps one `Services` for each process, since threads and sockets do not survive a fork."""

    def __init__(self, make: Callable[[], Services]) -> None:
        self.make = make
        # A parent's are kept: collecting them in the child would close what the parent still uses.
        self._by_process: dict[int, Services] = {}

    def open(self) -> Services:
        pid = os.getpid()
        return self._by_process.get(pid) or self._by_process.setdefault(pid, self.make())

    def close(self) -> None:
        if services := self._by_process.pop(os.getpid(), None):
            services.close()
