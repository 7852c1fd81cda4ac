"""A private Redis and one worker on it, over the database of the settings."""

import signal
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import redis

from sluiceway.cli.embedded.redis_server import embedded_redis
from sluiceway.cli.embedded.worker import EmbeddedWorker, Orders
from sluiceway.cli.session import open_services
from sluiceway.config import Settings
from sluiceway.errors import Unavailable
from sluiceway.gates import queues, workers
from sluiceway.jobs.services import Services
from sluiceway.store import leases, runs

POLL_S = 0.05


@contextmanager
def private_services(
    settings: Settings, scope: str, reuse: str | None = None
) -> Iterator[Services]:
    """Call this as the scope's sole owner: whatever an earlier stack had in hand is taken back."""
    with (
        embedded_redis(reuse) as url,
        closing(open_services(settings.model_copy(update={"redis_url": url}), scope)) as services,
    ):
        # A database that is named may also be served from elsewhere, in the common scope.
        if scope or services.db.is_embedded:
            _take_back_calls(services)
        yield services


@contextmanager
def working(worker: EmbeddedWorker, services: Services, orders: Orders) -> Iterator[None]:
    """The worker takes jobs from the start of the block, and is drained at its end."""
    _publish_again(services)
    worker.start(orders)
    try:
        while not check(worker, services):
            time.sleep(POLL_S)
        yield
    finally:
        worker.drain()


def check(worker: EmbeddedWorker, services: Services) -> bool:
    """Raise if a part of the stack has died, and return whether the worker has checked in."""
    worker.check()
    try:
        return bool(workers.alive(services.redis, services.db.now()))
    except redis.TimeoutError:
        return False
    except redis.ConnectionError:
        raise Unavailable("The embedded Redis has stopped") from None


def stop_on_sigterm() -> None:
    """In the same orderly way as on Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def _take_back_calls(services: Services) -> None:
    """A worker would do this too, but only after waiting out a lease."""
    db, scope = services.db, services.scope
    runs.expire_leases(db, scope)
    while leases.recover_expired(db, scope, services.settings.budget.warn_at)[0]:
        pass


def _publish_again(services: Services) -> None:
    """The earlier stack's messages went with its Redis."""
    before = [services.db.now()] * len(queues.QUEUES)
    while lost := leases.restamp_lost(services.db, services.scope, before):
        queues.publish(services.redis, lost)
