"""`fake`: the real pipeline, with no server and no key."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

from fakeredis import FakeRedis, FakeServer

from sluiceway.client import Client
from sluiceway.config import Settings
from sluiceway.config.sections import ProviderSettings, RetrySettings
from sluiceway.config.vendors import VENDORS
from sluiceway.limits.limiter import Limiter
from sluiceway.providers.base import Provider
from sluiceway.providers.offline import Offline
from sluiceway.queue.services import PerProcess, Services
from sluiceway.redis.client import RedisClient
from sluiceway.tasks import app, generate
from sluiceway.tasks.in_process import InProcessWorker, in_memory_broker
from sluiceway.testing.scripted import Asked, Scripted, check_answers

NO_REDIS = "redis://sluiceway-fake.invalid"
SLOTS = 16


@dataclass(frozen=True)
class Fake:
    client: Client
    requests: list[Asked]


@contextmanager
def fake(answers: Mapping[str, Any], settings: Settings | None = None) -> Iterator[Fake]:
    """Answer every job in this process from `answers`, until the block ends.

    Each key is a piece of a prompt, and the first that matches wins; "" matches all. Its value
    is text, data for a schema, or the name of an error kind such as "timeout". `generate` and
    every `Client`, also one made before the block, use an empty store that is thrown away after.
    """
    check_answers(answers)
    requests: list[Asked] = []

    def open_provider(name: str, provider: ProviderSettings) -> Provider:
        return Offline(provider) if provider.kind == "offline" else Scripted(answers, requests)

    with ExitStack() as stack:
        folder, redis = stack.enter_context(TemporaryDirectory()), FakeServer()
        database_url = f"sqlite:///{folder}/fake.db"
        # Settings that are read inside the block then need none of the real servers' variables.
        servers = {"SLUICEWAY_DATABASE_URL": database_url, "SLUICEWAY_REDIS_URL": NO_REDIS}
        stack.enter_context(mock.patch.dict(os.environ, servers))
        changes = _harmless(settings := settings or Settings(), database_url)

        def services_for(own: Settings) -> Services:
            client = RedisClient(FakeRedis(server=redis, protocol=2))
            return Services(own.model_copy(update=changes), redis=client)

        @cache
        def open_services(owner: PerProcess) -> Services:
            stack.callback((services := services_for(owner.make().settings)).close)
            return services

        worker = services_for(settings)
        worker.db.migrate()
        # An error that one prompt is told to give must not open the breaker on the others.
        limiter = Limiter(worker.redis, worker.settings, open_for=0)
        stack.enter_context(mock.patch.object(PerProcess, "open", lambda self: open_services(self)))
        nowhere = stack.enter_context(in_memory_broker())  # For the host's own callbacks.
        producer = mock.patch.object(app, "producer_or_acquire", lambda _=None: nowhere.Producer())
        stack.enter_context(producer)
        in_process = InProcessWorker(worker, "fake", SLOTS, open_provider, limiter)
        with mock.patch.object(generate, "runner", in_process.engine), in_process:
            yield Fake(Client(settings), requests)


def _harmless(settings: Settings, database_url: str) -> dict[str, Any]:
    """The same routes, with no address, key, limit or wait. A price stays only if it is set."""

    def without_limits(real: ProviderSettings) -> ProviderSettings:
        limits: dict[str, int | None] = dict.fromkeys(("rpm", "tpm", "input_tpm", "output_tpm"))
        # For a server of one's own, an unset limit would be learned.
        limits["max_concurrency"] = 2 * SLOTS if VENDORS[real.vendor].own_server else None
        return real.model_copy(update=limits | {"max_outage": 0, "price": real.price or "free"})

    providers = settings.providers or {
        "fake": ProviderSettings(kind="openai", model="fake"),
        "embeddings": ProviderSettings(kind="openai", model="fake", api="embeddings"),
    }
    return {
        "database_url": database_url,
        "redis_url": None,
        "alerts_url": None,
        "providers": {name: without_limits(provider) for name, provider in providers.items()},
        "routes": settings.routes,
        "retry": RetrySettings(base=0.001, cap=0.01),
    }
