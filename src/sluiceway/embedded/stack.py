"""The embedded stack: a private Redis and one worker on it, over the settings' database."""

import fcntl
import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    suppress,
)
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory

import redis

from sluiceway.config import Settings
from sluiceway.embedded import simulation
from sluiceway.embedded.redis_server import embedded_redis
from sluiceway.embedded.worker import EmbeddedWorker, WorkerConfig
from sluiceway.errors import ConfigError, SluicewayError, Unavailable
from sluiceway.money import settling
from sluiceway.queue import broker, edits, roster, transitions
from sluiceway.queue.services import Services, run_namespace
from sluiceway.queue.session import open_services
from sluiceway.runs import store as runs
from sluiceway.sql.database import EMBEDDED_FOLDER

POLL_S = 0.05
LOCKS = EMBEDDED_FOLDER / "scopes"


class NamespaceInUse(SluicewayError):
    """Another embedded stack in this folder has the namespace."""


@contextmanager
def namespace_lock(namespace: str, refusal: str) -> Iterator[None]:
    """Keep a second stack in this folder out of the namespace, until the block or process ends.

    Unlike a POSIX lock, `flock` also keeps out a second stack of the same process.
    """
    name = hashlib.blake2b(os.fsencode(namespace), digest_size=16).hexdigest()
    try:
        EMBEDDED_FOLDER.mkdir(mode=0o700, exist_ok=True)
        (EMBEDDED_FOLDER / ".gitignore").write_text("*\n")
        LOCKS.mkdir(exist_ok=True)
        lock = (LOCKS / name).open("ab")
    except OSError as error:
        raise ConfigError(f"Cannot write in {EMBEDDED_FOLDER}: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise NamespaceInUse(refusal) from None
        try:
            yield
        finally:
            fcntl.flock(
                lock, fcntl.LOCK_UN
            )  # Closing would not do, if a forked child has the file.


def run_lock(run: str) -> AbstractContextManager[None]:
    return namespace_lock(
        run_namespace(run), f"The run {run!r} is under way in this folder already."
    )


@contextmanager
def load_worker(
    settings: Settings, log: Callable[[str], object], simulate: bool
) -> Iterator[tuple[EmbeddedWorker, Settings]]:
    """Start loading a worker, and yield it with its settings, which `simulate` replaces."""
    with ExitStack() as resources:
        enter = resources.enter_context
        folder = Path(enter(TemporaryDirectory(prefix="sluiceway-"))) if simulate else None
        worker = enter(EmbeddedWorker(log, leftover=folder))
        from sluiceway.worker.routes import require_providers  # Now, while the worker loads too.

        if folder:
            settings = enter(simulation.simulated(settings, folder))
        require_providers(settings)
        yield worker, settings


@contextmanager
def open_stack(
    worker: EmbeddedWorker, config: WorkerConfig, reuse: str | None = None
) -> Iterator["EmbeddedStack"]:
    """Start Redis, and rescue what an earlier stack left running. Lock the namespace first."""
    with embedded_redis(reuse) as url:
        settings = config.settings.model_copy(update={"redis_url": url})
        with closing(open_services(settings, config.namespace)) as services:
            stack = EmbeddedStack(worker, replace(config, settings=settings), services)
            stack.recover_now(config.namespace)
            yield stack


@dataclass
class EmbeddedStack:
    worker: EmbeddedWorker
    config: WorkerConfig
    services: Services

    @contextmanager
    def working(self) -> Iterator[None]:
        """Start the worker, and drain it when the block ends."""
        self.republish()
        self.worker.start(self.config)
        try:
            while self.problem():
                time.sleep(POLL_S)
            yield
        finally:
            try:
                self.worker.drain()
            finally:
                with suppress(Unavailable):
                    self.recover_now(self.services.namespace)

    def problem(self) -> str | None:
        """Raise if the worker or Redis has died, since nothing would restart it."""
        self.worker.check()
        with suppress(Unavailable):
            self._recover_abandoned_runs()
        try:
            found = roster.alive(self.services.redis, self.services.db.now())
        except redis.TimeoutError:
            return "The embedded Redis is slow to answer."
        except redis.ConnectionError:
            raise Unavailable("The embedded Redis has stopped") from None
        return None if found else "The embedded worker is slow to answer."

    def republish(self) -> None:
        """Publish the namespace's queued jobs again. Their messages went with an earlier Redis."""
        services = self.services
        before = [services.db.now()] * len(broker.QUEUES)
        while lost := transitions.republish(
            services.db, services.namespace, before, most_callbacks=0
        ):
            broker.publish(services.redis, lost)

    def recover_now(self, namespace: str) -> None:
        """Rescue the running jobs of a namespace with no worker, without waiting out leases."""
        if self._is_embedded(namespace):
            edits.expire_leases(self.services.db, namespace)
            self._recover_expired(namespace)

    def _recover_abandoned_runs(self) -> None:
        """Release the budget holds of killed runs, which may never be resumed."""
        for namespace in runs.namespaces_gone_silent(self.services.db):
            if namespace != self.services.namespace and self._is_embedded(namespace):
                self._recover_expired(namespace)

    def _recover_expired(self, namespace: str) -> None:
        warn_at = self.services.settings.budget.warn_at
        while settling.rescue(self.services.db, namespace, warn_at).stored:
            pass

    def _is_embedded(self, namespace: str) -> bool:
        """Whether only embedded workers serve it. A configured database may have others."""
        return bool(namespace) or self.services.db.is_embedded


def write_secret(path: Path, text: str) -> None:
    """Write a file atomically, readable by its owner alone."""
    with NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
        draft.write(text)
    Path(draft.name).replace(path)
