"""Starting and stopping a worker's parts: event loop, executor, heartbeat and maintenance."""

import asyncio
import os
import sys
import threading
import time
from collections.abc import Coroutine, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import uvloop
from redis import RedisError

from sluiceway.calls.call import Fault
from sluiceway.config import Settings
from sluiceway.errors import JobFailed
from sluiceway.limits.limiter import Limiter
from sluiceway.providers.registry import open_provider
from sluiceway.queue import finished, roster
from sluiceway.queue.gate import Gate
from sluiceway.queue.job import ClaimedJob, Lease, PendingCallbacks
from sluiceway.queue.outcomes import Done, ExecutionResult, Failed
from sluiceway.queue.services import Services, run_namespace
from sluiceway.queue.submit import NewJob, store_delivered
from sluiceway.redis import results
from sluiceway.worker.execution import Executions
from sluiceway.worker.executor import Executor
from sluiceway.worker.feature import Feature, Parts
from sluiceway.worker.maintenance import Maintenance
from sluiceway.worker.observer import Observer
from sluiceway.worker.presence import Presence
from sluiceway.worker.routes import Model, OpenProvider, Routes, require_providers
from sluiceway.worker.writer import Writer

Result = TypeVar("Result")

SHUTTING_DOWN = Fault("worker_lost", "the worker shut down during the call")
LAST_WRITES_S = 4  # After the grace, for recording the calls that were cut off.
STORE_RESULT_TIMEOUT_S = 0.1
HIGH_SWITCH_INTERVAL_S = 0.0005
RAISE_EVERY_S = 0.002
RETIRED_POLL_S = 1


class Engine:
    """Runs jobs for the Celery task, whose threads block while the event loop does the work."""

    def __init__(
        self, services: Services, observer: Observer, name: str, queues: list[str], slots: int
    ) -> None:
        self._services = services
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="sluiceway-calls", daemon=True
        )
        self.observer = observer
        self._running = {True: 0, False: 0}  # High jobs; others.
        self._switch_interval_s = sys.getswitchinterval()
        self._raising = asyncio.Lock()
        self._executions = Executions(services.settings.worker.max_bytes)
        self._queues, self._slots = queues, slots
        self._retiring: list[Future[None]] = []  # Each closes models that a reload has replaced.
        self._presence = Presence(services, self._loop, self._executions, f"{name}:{os.getpid()}")
        self._writer = Writer(services, self._presence, self.observer, lambda: self._running[False])

    def start(
        self,
        gates: Sequence[type[Gate]],
        feature_classes: Sequence[type[Feature]],
        open_provider: OpenProvider = open_provider,
        limiter: Limiter | None = None,
    ) -> None:
        services, presence, writer = self._services, self._presence, self._writer
        self._thread.start()
        self._open_provider = open_provider
        routes = Routes(services.settings, open_provider)
        self._parts = parts = Parts(
            services,
            self._loop,
            routes,
            limiter or Limiter.of(services),
            presence,
            writer,
            self.observer,
        )
        self._features = features = [feature(parts) for feature in feature_classes]
        self._executor = Executor(parts, self._executions, features)
        self._maintenance = Maintenance(parts, self._executor, gates, features)
        starting = partial(presence.start, self._queues, self._slots, parts, features)
        writer.until_available(starting, presence.log_problem)
        self._maintenance.start()
        for feature in features:
            feature.start()

    @property
    def id(self) -> str:
        return self._presence.id

    @property
    def takes_jobs(self) -> bool:
        return not self._presence.problem

    def use(self, settings: Settings) -> None:
        """Run new jobs with these settings. Running jobs end with the providers that they have.

        Raises `ConfigError`, and changes nothing, if a worker could not start with them.
        """
        require_providers(settings)
        services, earlier = self._services, self._parts.routes.models.values()
        routes = Routes(settings, self._open_provider, earlier)
        limiter = Limiter(services.redis, settings, services.clock)
        self._parts = parts = replace(self._parts, routes=routes, limiter=limiter)
        self._on_loop(self._switch(settings, parts))
        self._presence.use(parts)
        for feature in self._features:
            feature.use(parts)
        self._retire([model for model in earlier if routes.models.get(model.name) is not model])
        # Jobs that sleep for a budget may fit now.
        roster.tell(services.redis, roster.CONTROLS_CHANNEL, [""])

    def tick(self) -> None:
        """Run one pass of maintenance now, for a test that has stepped the clock."""
        self._presence.beat_now()
        self._maintenance.tick_now()

    def linger(self) -> float:
        """Return the seconds for which writes are being gathered: 0 unless the worker is busy."""
        return self._writer.linger()

    def run(self, job_id: str, is_high: bool, may_linger: bool) -> ExecutionResult | None:
        """Claim the job and execute it. The calling thread is its slot."""
        return self._on_loop(self._run(job_id, is_high, may_linger))

    def store(self, job: NewJob) -> str:
        """Store a job that came as a message with arguments, and return its id."""
        return self._writer.until_available(lambda: store_delivered(self._services, job))

    def read_result(self, job_id: str) -> finished.JobResult | None:
        """The job's reply or error from SQL, or None if it has not ended."""
        return self._writer.until_available(lambda: finished.read(self._services.db, [job_id])).get(
            job_id
        )

    def acknowledge(self, job_id: str, lease: str) -> None:
        """Record that a finished job's callbacks were sent, by releasing its lease."""
        self._writer.acknowledge(Lease(job_id, lease))

    def note_delivered(self, job_id: str) -> None:
        """Record that a transient job's result has been passed to a callback."""
        self._services.watcher.note_delivered(job_id)

    def drain(self, grace: float | None = None) -> None:
        """Let calls run on for the grace, then cut them off and requeue their jobs."""
        grace = self._services.settings.worker.shutdown_grace if grace is None else grace
        self._writer.give_up_at = time.monotonic() + grace + LAST_WRITES_S
        cut_off = partial(self._executions.interrupt_all, SHUTTING_DOWN)
        self._loop.call_soon_threadsafe(self._loop.call_later, grace, cut_off)

    def stop(self) -> None:
        """Close everything. Call this once no slot is in use."""
        self._maintenance.stop()
        self._on_loop(self._executor.finish_following())
        for feature in self._features:
            feature.stop()
        self._presence.stop()
        self._writer.close()
        self.observer.close()
        self._retire(list(self._parts.routes.models.values()))
        wait(self._retiring, LAST_WRITES_S)
        self._services.close()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @contextmanager
    def _counting(self, is_high: bool) -> Iterator[None]:
        """Count a running job, and have threads take turns quickly while a high one runs.

        After each read or write, a job waits one switch interval for a busy thread to give up the
        GIL. A short interval all the time would cost a fifth more CPU.
        """
        self._running[is_high] += 1
        if is_high:
            sys.setswitchinterval(HIGH_SWITCH_INTERVAL_S)
        try:
            yield
        finally:
            self._running[is_high] -= 1
            if is_high and not self._running[is_high]:
                sys.setswitchinterval(self._switch_interval_s)

    async def _run(self, job_id: str, is_high: bool, may_linger: bool) -> ExecutionResult | None:
        with self._counting(is_high):
            job = await self._writer.claim(job_id, is_high, may_linger)
            if isinstance(job, PendingCallbacks):
                ran = _resend_callbacks(job)
            elif job and (outcome := await self._executor.run(job)):
                lease = job.lease if job.canvas else None
                ran = ExecutionResult(outcome, job.canvas, lease, job.trace, job.is_transient)
            else:
                return None
            # `sluiceway run` reads SQL alone, and its private Redis would grow with the file.
            is_awaited = not self._services.namespace.startswith(run_namespace(""))
            if isinstance(ran.outcome, Done | Failed) and is_awaited:
                await self._store_result(job, ran.outcome)
            if not is_high and not isinstance(ran.outcome, Done):
                await self._take_turn()
            return ran

    async def _take_turn(self) -> None:
        """Let tasks that will raise end one at a time.

        Celery holds the GIL while it formats each traceback. A commit that ended a hundred
        such tasks at once would put them all ahead of a high job's next step.
        """
        async with self._raising:
            await asyncio.sleep(RAISE_EVERY_S)

    async def _store_result(
        self, job: ClaimedJob | PendingCallbacks, outcome: Done | Failed
    ) -> None:
        """Store Celery's result now, before the slot's thread takes the GIL to finish the task."""
        result = outcome.reply if isinstance(outcome, Done) else outcome.error
        with suppress(RedisError, TimeoutError):  # Readers ask SQL too.
            async with asyncio.timeout(STORE_RESULT_TIMEOUT_S):
                limits = self._services.settings.results
                storing = results.storing(
                    job.id,
                    result,
                    limits,
                    has_canvas=bool(job.canvas),
                    is_transient=job.is_transient,
                )
                await self._services.redis.call(storing)

    async def _switch(self, settings: Settings, parts: Parts) -> None:
        """Change the settings and the routes in one step of the loop, so that no job sees half."""
        self._services.use(settings)
        self._executor.use(parts)

    async def _close_when_unused(self, models: list[Model]) -> None:
        """Close these models' connections once every job that could be calling them has ended."""
        running = set(self._executions.snapshot())
        while running := running & self._executions.snapshot().keys():  # noqa: ASYNC110
            await asyncio.sleep(RETIRED_POLL_S)
        for model in models:
            await model.provider.close()

    def _retire(self, models: list[Model]) -> None:
        self._retiring = [each for each in self._retiring if not each.done()]
        closing = self._close_when_unused(models)
        self._retiring.append(asyncio.run_coroutine_threadsafe(closing, self._loop))

    def _on_loop(self, work: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


def _resend_callbacks(job: PendingCallbacks) -> ExecutionResult:
    """Give the task a finished job's stored outcome, so that Celery sends its callbacks."""
    outcome = Failed(job.result) if isinstance(job.result, JobFailed) else Done(job.result)
    return ExecutionResult(outcome, job.canvas, job.lease, job.trace, job.is_transient)
