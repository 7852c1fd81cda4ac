"""Deciding when to pack and when to withdraw. For each provider, one elected worker does it."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from redis import RedisError

from sluiceway.calls.quota import amounts
from sluiceway.errors import Unavailable
from sluiceway.features.batches import heartbeat, store
from sluiceway.features.batches.abandoning import StrandedBatches
from sluiceway.features.batches.context import Context
from sluiceway.features.batches.packing import Draft, Packer
from sluiceway.features.batches.rules import (
    Cohort,
    batch_backlog,
    give_up_at,
    has_time,
    may_batch,
    merge_cohorts,
)
from sluiceway.features.batches.store import Batch
from sluiceway.features.batches.tracking import Tracker
from sluiceway.queue import overrides, roster
from sluiceway.queue.outcomes import Wait
from sluiceway.worker.execution import Execution
from sluiceway.worker.feature import Feature, Parts
from sluiceway.worker.periodic import STAND_BY_S, LeaderTask, PeriodicTask
from sluiceway.worker.presence import Presence
from sluiceway.worker.routes import Model

log = logging.getLogger(__name__)

STOP_GRACE_S = 3
ASSUMED_CALL_S = 5  # For a provider that has had no live call in the last day.
CALL_TIME_KEPT_S = 60
STOPPED_AFTER_S = 60  # A manager that has not finished a tick for this long counts as stopped.


class Batches(Feature):
    """Leaves jobs for a batch where they ask for one, and stands for each provider's manager."""

    async def check_call(self, execution: Execution, models: Sequence[Model]) -> Wait | None:
        """Leave the job for a batch, if one of these models has that API and there is time."""
        job, skipped = execution.job, self.parts.presence.controls.failover_providers
        if not job.request.batch:
            return None
        seconds_left = job.deadline_at and job.deadline_at - self.services.db.now()
        names = [
            model.name
            for model in models
            if model.batches and model.name not in skipped
            if may_batch(job.request, job.retry_state, model.name, model.settings)
        ]
        if not names or not has_time(seconds_left, self.services.settings.batches):
            return None
        return Wait("batch", batch_backlog(random.choice(names)))

    def start(self) -> None:
        """Each provider has an election of its own, since the leader of maintenance may lack it."""
        parts, thread = self.parts, ThreadPoolExecutor(1, "sluiceway-batches")
        contexts = [
            Context(
                parts.services,
                parts.routes,
                parts.observer,
                parts.limiter,
                model,
                model.batches,
                thread,
            )
            for model in parts.routes.models.values()
            if model.batches
        ]
        self._tasks = [
            *(_Leader(context, parts.presence, parts.loop) for context in contexts),
            PeriodicTask("stranded-batches", StrandedBatches(parts).give_up_overdue),
        ]
        for task in self._tasks:
            task.start()

    def use(self, parts: Parts) -> None:
        """Hand the batches over to new managers, as if another worker had been elected."""
        self.stop()
        super().use(parts)
        self.start()

    def stop(self) -> None:
        for task in self._tasks:
            task.stop()


class _Leader(LeaderTask):
    """Keeps a `Manager` running on the event loop while this worker leads and there is work."""

    def __init__(
        self, context: Context, presence: Presence, loop: asyncio.AbstractEventLoop
    ) -> None:
        super().__init__(
            f"batches:{context.provider}", self._lead, context.services.redis, presence
        )
        self._context, self._loop = context, loop
        self._manager = Manager(context)
        self._managing: Future[None] | None = None
        self._looked_at = self._beat_at = -math.inf

    def stop(self) -> None:
        super().stop()
        self.is_leader = False
        if self._managing:
            with suppress(TimeoutError):
                self._managing.result(2 * STAND_BY_S + STOP_GRACE_S)
            self._managing.cancel()

    def _lead(self) -> float:
        context, services, now = self._context, self._context.services, time.monotonic()
        is_idle = not self._managing or self._managing.done()
        if is_idle and now - self._looked_at >= context.tick:
            self._looked_at = now
            if store.has_work(services.db, services.namespace, context.provider):
                self._manager = Manager(context)
                managing = self._manager.run(lambda: self.is_leader)
                self._managing = asyncio.run_coroutine_threadsafe(managing, self._loop)
        if now - self._beat_at >= heartbeat.EVERY_S:
            self._beat_at = now
            heartbeat.send(services.redis, context.provider, is_idle or self._manager.is_working)
        return min(context.tick, 1)


class Manager:
    """Packs one provider's batches, keeps a `Tracker` on each, and watches the deadlines."""

    def __init__(self, context: Context) -> None:
        self._context, self._db, self._namespace = (
            context,
            context.services.db,
            context.services.namespace,
        )
        self._settings = context.services.settings.batches
        self._tasks: dict[str, asyncio.Task[None]] = {}  # By a batch's id, and "packing".
        self._trackers: dict[str, Tracker] = {}
        self._drafts: dict[str, Draft] = {}
        self._waiting_since: float | None = None
        self._call_s, self._call_s_until = 0.0, -math.inf
        self._has_work = True
        self._ticked_at = time.monotonic()
        self._can_pack = True

    @property
    def is_working(self) -> bool:
        """False if its ticks hang or keep failing, or if its latest try at packing failed."""
        return self._can_pack and time.monotonic() - self._ticked_at < STOPPED_AFTER_S

    async def run(self, is_leader: Callable[[], bool]) -> None:
        """Work until there is nothing to do, or another worker is to take over."""
        tick, ticked_at = self._context.tick, -math.inf
        try:
            while is_leader() and self._has_work:
                if time.monotonic() - ticked_at >= tick:
                    ticked_at = time.monotonic()
                    await _logged(self._tick())
                await asyncio.sleep(min(tick, STAND_BY_S))
            # A successor would have to search for a batch that is cut off as it is created, and
            # a run that has its last answer would leave files behind.
            if busy := [self._tasks[name] for name, t in self._trackers.items() if t.is_busy]:
                await asyncio.wait(busy, timeout=STOP_GRACE_S)
        finally:
            for task in self._tasks.values():
                task.cancel()

    async def _tick(self) -> None:
        context = self._context
        self._tasks = {name: task for name, task in self._tasks.items() if not task.done()}
        self._trackers = {
            name: each for name, each in self._trackers.items() if name in self._tasks
        }
        open_ = await context.run(store.open_batches, self._db, self._namespace, context.provider)
        for batch in open_:
            if batch.id not in self._tasks and batch.id not in self._drafts:
                self._track(batch.id)

        cohorts = await context.run(self._cohorts)
        self._has_work = bool(self._tasks or cohorts)
        due = await self._keep_deadlines(open_, cohorts)
        self._ticked_at = time.monotonic()
        if "packing" in self._tasks:
            return
        if not cohorts:
            self._waiting_since, self._can_pack = None, True
        if not (cohorts := [each for each in cohorts if each not in due]):
            return
        if self._waiting_since is None:
            self._waiting_since = time.monotonic()
        if time.monotonic() - self._waiting_since >= self._settings.linger:
            self._waiting_since = None
            self._start("packing", self._pack(cohorts))
        elif full := [each for each in cohorts if each.jobs >= context.api.max_lines]:
            self._start("packing", self._pack(full))

    def _track(self, batch_id: str, draft: Draft | None = None) -> None:
        tracker = self._trackers[batch_id] = Tracker(self._context, batch_id)
        self._start(batch_id, tracker.run(draft))

    def _start(self, name: str, work: Coroutine[Any, Any, None]) -> None:
        self._tasks[name] = asyncio.create_task(_logged(work))

    def _cohorts(self) -> list[Cohort]:
        context, settings = self._context, self._settings
        grain, cap = settings.margin / 10, context.default_cap
        groups = store.waiting(self._db, self._namespace, context.provider, grain, cap)
        return merge_cohorts(groups, self._db.now(), settings)

    async def _pack(self, cohorts: Sequence[Cohort]) -> None:
        context = self._context
        controls = await context.run(overrides.controls, self._db)
        if context.provider in controls.failover_providers:
            await context.move(context.backlog, context.send_back)
        if context.provider in controls.paused_providers:
            return
        if not context.model.settings.has_batches:  # Workers with other settings sent them here.
            await context.move(context.backlog, context.send_live)
            return
        for cohort in cohorts:
            packer = Packer(context, self._drafts)
            try:
                await packer.pack(cohort)
                self._can_pack = True
                for draft in self._drafts.values():
                    self._track(draft.id, draft)
            except Exception as error:
                self._can_pack = isinstance(error, Unavailable | RedisError)  # That will pass.
                raise
            finally:  # After a failure, a draft's file may lack lines. Then it is never sent.
                self._drafts = {}
            if packer.is_full:
                self._waiting_since = -math.inf

    async def _keep_deadlines(
        self, open_: Sequence[Batch], cohorts: Sequence[Cohort]
    ) -> list[Cohort]:
        """Send live whatever would otherwise be late. Return the cohorts that lost jobs to that.

        Work with an earlier deadline may need the live quota first, so its time counts too.
        """
        context, now = self._context, self._db.now()
        work: list[tuple[Cohort, Batch | None]] = [(each, None) for each in cohorts]
        work += [(_unanswered(each), each) for each in open_ if each.lines and not each.ending]
        work = sorted((each for each in work if each[0].first < math.inf), key=lambda each: each[0])
        needed = await context.run(self._live_seconds, [cohort for cohort, _ in work])
        seconds, due = 0.0, []
        for (cohort, batch), own_seconds in zip(work, needed, strict=True):
            seconds += own_seconds
            live_by = cohort.first - seconds
            if now < live_by - self._settings.margin:
                continue
            if not batch:
                due_by = now + seconds + self._settings.margin
                await context.move(context.backlog, context.send_live, due_by)
                due.append(cohort)
            elif batch.withdrawn_for != "deadline":
                await context.run(store.withdraw, self._db, batch.id, "deadline")
            elif now >= give_up_at(batch.withdrawn_at or now, live_by):
                await context.move(batch.backlog, context.send_live)
        return due

    def _live_seconds(self, cohorts: Sequence[Cohort]) -> list[float]:
        """How long each cohort would take live, with the quota and the slots to itself."""
        if not cohorts:
            return []
        context, services = self._context, self._context.services
        provider = context.model.settings
        if time.monotonic() > self._call_s_until:
            measured = store.call_seconds(self._db, context.provider)
            self._call_s = ASSUMED_CALL_S if measured is None else measured
            self._call_s_until = time.monotonic() + CALL_TIME_KEPT_S
        state = context.limiter.peek([context.provider])[context.provider]
        slots = sum(worker.slots for worker in roster.alive(services.redis, self._db.now())) or 1
        per_slot = self._call_s / min(slots, provider.max_concurrency or slots)

        def seconds(cohort: Cohort) -> float:
            jobs = cohort.jobs or 1
            sizes = (cohort.input_tokens // jobs, cohort.output_tokens // jobs)
            taken = amounts(provider, *sizes, state.typical_output)
            paces = [taken[name] / bucket.rate for name, bucket in state.buckets.items()]
            return cohort.jobs * max([per_slot, *paces])

        return [seconds(cohort) for cohort in cohorts]


def _unanswered(batch: Batch) -> Cohort:
    """The part of a batch that would have to go live if it were withdrawn now."""
    left, deadline = max(batch.lines - batch.done, 0), batch.deadline_at or math.inf
    tokens = (each * left // batch.lines for each in (batch.input_tokens, batch.output_tokens))
    return Cohort(deadline, deadline, left, *tokens)


async def _logged(work: Coroutine[Any, Any, None]) -> None:
    """Do the work. Whatever stops it, a later tick starts it again from what is stored."""
    try:
        await work
    except (Unavailable, RedisError) as error:
        log.info("A step of a batch has to wait: %s", error)
    except Exception:  # A bug in one batch must not stop the others.
        log.exception("A step of a batch failed")
        await asyncio.sleep(5)
