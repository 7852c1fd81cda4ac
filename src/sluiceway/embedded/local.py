"""`sluiceway.local()`: a client with an embedded stack of its own."""

import os
import sys
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial, wraps
from itertools import count
from typing import Any

from sluiceway.client import Client
from sluiceway.config import Settings
from sluiceway.embedded import simulation
from sluiceway.embedded.stack import (
    EmbeddedStack,
    NamespaceInUse,
    load_worker,
    namespace_lock,
    open_stack,
    run_lock,
)
from sluiceway.embedded.worker import WorkerConfig
from sluiceway.errors import ConfigError, InvalidRequest
from sluiceway.queue.services import Services, run_namespace
from sluiceway.runs import store as runs
from sluiceway.tasks.celery_app import DEFAULT_SLOTS


def local(
    settings: Settings | None = None, *, simulate: bool = False, concurrency: int = DEFAULT_SLOTS
) -> Client:
    """Start a private Redis and a worker, and return a client for them.

    They stop when the client is closed or collected, or this process ends in any way. Jobs and the
    ledger stay in the settings' database, or else under `.sluiceway/` in the working folder. With
    `simulate`, answers are made up and nothing is kept.
    """
    if not isinstance(settings, Settings | None):
        raise ConfigError("local() takes its settings as local(Settings(...))")
    if not isinstance(concurrency, int) or not 1 <= concurrency <= 10_000:
        raise InvalidRequest("concurrency: must be a whole number from 1 to 10,000")
    settings = simulation.detached_settings(settings) if simulate else settings or Settings()
    if settings.redis_url:
        warnings.warn(
            "local() does not use the Redis that is set, nor share its workers' rate limits. "
            "Client() does.",
            stacklevel=2,
        )
    with ExitStack() as resources:
        enter = resources.enter_context
        worker, settings = enter(load_worker(settings, partial(print, file=sys.stderr), simulate))
        namespace = "local:1" if simulate else _lock_a_free_namespace(resources)
        stack = enter(open_stack(worker, WorkerConfig(settings, namespace, concurrency)))
        # A run that was killed goes on only when it is resumed, as the command's does.
        for run in runs.unfinished_runs(stack.services.db, namespace):
            runs.adopt(stack.services.db, run, run_namespace(run))
        enter(stack.working())
        return LocalClient(LocalStack(stack, resources.pop_all(), simulate))


def _lock_a_free_namespace(resources: ExitStack) -> str:
    """Taking the lowest number, a new client finishes the jobs that the last one left."""
    numbers = count(1)
    while True:
        namespace = f"local:{next(numbers)}"
        with suppress(NamespaceInUse):
            resources.enter_context(namespace_lock(namespace, "in use"))
            return namespace


class LocalStack:
    """A stack that is up for as long as this object is in use, and serves any number of runs."""

    def __init__(self, stack: EmbeddedStack, resources: ExitStack, is_simulated: bool) -> None:
        self._stack, self._is_simulated, self._pid = stack, is_simulated, os.getpid()
        self.services = stack.services
        self.close = weakref.finalize(self, _close, resources, self._pid)

    def open_services(self) -> Services:
        if not self.close.alive:
            raise ConfigError("This client is closed, and its worker gone: call local() again")
        return Services(self.services.settings, self.services.namespace)

    @contextmanager
    def reserve(self, run: str) -> Iterator[None]:
        """Take the run over from any stack that was killed, and keep others out of it."""
        with nullcontext() if self._is_simulated else run_lock(run):
            self._stack.recover_now(run_namespace(run))
            yield

    def working(self) -> AbstractContextManager[None]:
        self._stack.republish()
        return nullcontext()

    def problem(self) -> str | None:
        return self._stack.problem()


def _close(resources: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must leave its parent's stack alone.
        resources.close()


class LocalClient(Client):
    def __init__(self, stack: LocalStack) -> None:
        super().__init__(stack.services.settings)
        self._stack = stack
        self._base.services.make = stack.open_services  # Its jobs keep the stack up too.

    @wraps(Client.run)
    def run(self, rows: Any, **options: Any) -> Any:
        from sluiceway.client.running import run_rows

        self._base.services.open()  # Raises if the client is closed.
        return run_rows(self._stack, rows, None, self._stack.reserve, **options)

    @wraps(Client.compare)
    def compare(self, rows: Any, variants: Mapping[str, Mapping[str, Any]], **options: Any) -> Any:
        from sluiceway.client.comparing import compare_rows

        self._base.services.open()
        stack = self._stack
        return compare_rows(stack, rows, None, stack.reserve, variants=variants, **options)

    def close(self) -> None:
        """Let the calls under way end, and stop the worker and Redis."""
        super().close()
        self._stack.close()
