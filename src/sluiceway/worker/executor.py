"""The pipeline: from a claimed job to a stored outcome. Nothing here knows of Celery."""

import asyncio
import logging
import traceback
from collections.abc import Awaitable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, TypeVar

from redis import RedisError

from sluiceway.calls.call import Fault
from sluiceway.calls.recovery import SUSPECT_CRASHES
from sluiceway.errors import Unavailable
from sluiceway.money.settling import Settlement
from sluiceway.queue import queries
from sluiceway.queue.backlog import ISOLATION, Backlog, first_backlog
from sluiceway.queue.job import SMALL_BYTES, ClaimedJob
from sluiceway.queue.outcomes import Done, Failed, Outcome, Requeue, Wait
from sluiceway.queue.transitions import Notify
from sluiceway.redis.streams import LAST_EVENTS_S, stream_keys
from sluiceway.requests.bounds import MAX_REQUEST_BYTES
from sluiceway.requests.identity import cache_key, may_share
from sluiceway.worker import fallback
from sluiceway.worker.execution import Execution, Executions
from sluiceway.worker.feature import Feature, Parts
from sluiceway.worker.funds import Funds
from sluiceway.worker.router import Router, Unanswered
from sluiceway.worker.routes import Route

log = logging.getLogger(__name__)

Result = TypeVar("Result")

UNREADABLE = Fault("bad_request", "its stored request is not valid for this release")


class Executor:
    """Takes a claimed job through the pipeline, and settles it."""

    def __init__(self, parts: Parts, executions: Executions, features: Sequence[Feature]) -> None:
        self._services, self._presence = parts.services, parts.presence
        self._executions, self._writer, self._observer = executions, parts.writer, parts.observer
        self._features, self._funds = features, Funds(parts)
        self._following: set[asyncio.Task[None]] = set()
        self.use(parts)

    def use(self, parts: Parts) -> None:
        """Route jobs by these parts from now on. A job that has its route keeps the old ones."""
        self._routes, self._router = parts.routes, Router(parts, self._features, self._funds)

    async def run(self, job: ClaimedJob, notify: Notify = Notify.BY_THIS_TASK) -> Outcome | None:
        """Execute the job and store the outcome. None if it was cancelled or lost its lease."""
        with ExitStack() as running:
            execution = running.enter_context(self._executions.begin(job))
            outcome = await self._guarded(execution, self._execute(execution))
            settlement = Settlement(job, execution.unsettled, outcome, notify)
            if execution.late_call:
                settlement = replace(settlement, record=None, call_runs_on=True)
            execution.is_settling = True
            is_stored = await self._writer.settle(settlement)
            if execution.late_call:
                last = replace(settlement, call_runs_on=False, is_late=is_stored)
                following = self._follow(execution, execution.late_call, last, running.pop_all())
                self._following.add(task := asyncio.create_task(following))
                task.add_done_callback(self._following.discard)

        for feature in self._features:
            feature.ended(execution, outcome if is_stored else None)
        if is_stored and isinstance(outcome, Done | Failed):
            self._observer.job_ended(job, outcome)
            is_translated = isinstance(outcome, Done) and outcome.reply.original is None
            if job.request.stream and job.request.dialect and not is_translated:
                # The server gets time to read the provider's own last events.
                for key in stream_keys(job.id):
                    self._services.redis.send(("EXPIRE", key, LAST_EVENTS_S))
            elif job.request.stream:
                self._services.redis.send(("DEL", *stream_keys(job.id)))
        return outcome if is_stored else None

    async def finish_following(self) -> None:
        """Wait until every call that outlasted its job's deadline has been recorded."""
        await asyncio.gather(*self._following)

    async def _follow(
        self, execution: Execution, call: Awaitable[object], last: Settlement, running: ExitStack
    ) -> None:
        """Record a call that outlasted its job's deadline.

        The job keeps its lease until then, so that the call is settled even if this worker dies.
        """
        with running, suppress(Unavailable):
            await self._guarded(execution, call)
            await self._writer.settle(replace(last, record=execution.unsettled))

    async def _guarded(self, execution: Execution, work: Awaitable[Result]) -> Result | Outcome:
        """Do this work for the job, and turn an exception into the job's outcome."""
        try:
            return await work
        except RedisError:  # With no Redis there is no rate limit, so no call may start.
            return Wait("turn", first_backlog(execution.job.request, self._services.settings))
        except Unavailable:  # Only at shutdown: until then, the writer waits for SQL.
            raise
        except Exception as error:  # noqa: BLE001 - A retry would only meet the bug again.
            return execution.failure(log_bug(execution.job, error))

    async def _execute(self, execution: Execution) -> Outcome:
        """Load the job, let each feature look at it, and try its models and then a fallback."""
        services, job = self._services, execution.job
        if outcome := self._isolate(execution) or await self._load_request(execution):
            return outcome
        request = job.request
        if (
            job.backlog.kind == "batch"
        ):  # That batch may be over, and nothing would release the job.
            job.backlog = first_backlog(request, services.settings)
        for feature in self._features:
            if outcome := await feature.check(execution):
                return outcome
        # Taken together, since a reload may replace both while the history loads.
        route, router = self._routes.get(request.route), self._router
        if not route:
            return await self._leave_to_other_worker(execution)
        if problem := services.settings.wrong_kind(request):
            return execution.failure(Fault("bad_request", problem))
        if too_large := await self._load_history(execution):
            return await fallback.decide(services, execution, route, too_large)

        job.cache_key = None
        if route.pools and not job.is_transient and may_share(request, route.params):
            job.cache_key = cache_key(job.fingerprint, request, execution.history, route.identity)
        result = await self._route_until_deadline(execution, route, router)
        if isinstance(result, Unanswered):
            return await fallback.decide(services, execution, route, result)
        return result

    async def _route_until_deadline(
        self, execution: Execution, route: Route, router: Router
    ) -> Outcome | Unanswered:
        """Route the job. If its deadline passes during a paid call, leave that call running."""
        if not execution.job.deadline_at:
            return await router.route(execution, route)
        execution.outlasted = asyncio.get_running_loop().create_future()
        routing = asyncio.create_task(router.route(execution, route))
        either: list[asyncio.Future[Any]] = [routing, execution.outlasted]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not execution.outlasted.done():
            return routing.result()
        execution.late_call = routing
        return Unanswered()

    def _must_stop(self, execution: Execution) -> bool:
        return execution.must_stop(self._services.db.now())

    def _isolate(self, execution: Execution) -> Wait | None:
        """Hold back a job that is suspected of crashing workers, if this worker runs another."""
        if execution.job.crashes < SUSPECT_CRASHES or self._must_stop(execution):
            return None
        return Wait("turn", ISOLATION) if self._executions.has_other_suspect(execution) else None

    async def _load_request(self, execution: Execution) -> Outcome | None:
        """Load a request too large to come with its claim. Return an outcome if it cannot run."""
        job = execution.job
        if job.unloaded_bytes:
            # A job that must stop ends at once, so it waits for no room.
            size = 0 if self._must_stop(execution) else job.unloaded_bytes
            async with self._executions.room_for(execution, size):
                if execution.interruption:
                    return Requeue()
                self._executions.count(execution, await self._writer.load(job))
        return None if job.is_readable else execution.failure(UNREADABLE)

    async def _load_history(self, execution: Execution) -> Unanswered | None:
        """Load the conversation's earlier exchanges. `Unanswered` if they are too large."""
        db, job = self._services.db, execution.job
        if not job.request.history:
            return None
        asked = (db, job.request, job.created_at)
        size = await self._writer.in_thread(lambda: queries.history_bytes(*asked))
        if size > MAX_REQUEST_BYTES:
            problem = f"its history is {size:,} bytes, over the limit of 20 MB: lower `history`"
            execution.record_fault(Fault("too_large", problem))
            return Unanswered()
        if size > SMALL_BYTES and not self._must_stop(execution):
            async with self._executions.room_for(execution, size):
                self._executions.count(execution, size)
        execution.history = await self._writer.in_thread(lambda: queries.history(*asked))
        return None

    async def _leave_to_other_worker(self, execution: Execution) -> Wait | Failed:
        """Leave a job whose route this worker lacks to one that has it, if any does."""
        route = execution.job.request.route
        if self._must_stop(execution):
            return execution.failure()
        if route in (await asyncio.to_thread(self._presence.fleet)).routes:
            return Wait("turn", Backlog("route", route))
        return execution.failure(Fault("bad_request", f"the workers have no route {route!r}"))


def log_bug(job: ClaimedJob, error: Exception) -> Fault:
    """Log the traceback without the error's message, which may quote a prompt or a key."""
    name, frames = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    log.error("Unexpected %s\n%s", name, frames, extra={"job_id": job.id})
    return Fault("unknown", f"the worker met an unexpected {name}; its log has the place")
