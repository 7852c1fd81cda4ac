"""The work that one elected worker does for all: dispatching, sweeping and recovering."""

import asyncio
import logging
import time
import uuid

from sluiceway.jobs.services import Services
from sluiceway.observability.observer import Observer
from sluiceway.redis import queues
from sluiceway.store import backlog, finished, leases, periods
from sluiceway.store.settling import Notify
from sluiceway.worker import batches
from sluiceway.worker.dispatcher import Dispatcher
from sluiceway.worker.executor import Executor
from sluiceway.worker.periodic import LeaderTask
from sluiceway.worker.presence import Presence
from sluiceway.worker.routes import Routes

log = logging.getLogger(__name__)

SWEEP_S = 0.5
RECOVER_S = 1.0
LOST_AFTER_S = 3.0  # Allows for a message on its way into a queue, or from there to its claim.
CALLBACKS_A_SECOND = 100  # For jobs that were ended in bulk.


class Maintenance:
    def __init__(
        self,
        services: Services,
        presence: Presence,
        loop: asyncio.AbstractEventLoop,
        routes: Routes,
        executor: Executor,
        observer: Observer,
    ) -> None:
        self._services, self._presence = services, presence
        self._db, self._redis, self._scope = services.db, services.redis, services.scope
        self._loop, self._executor, self._observer = loop, executor, observer
        dispatcher = Dispatcher(services, presence)
        # Workers of every release share these roles' names.
        self._dispatching = LeaderTask("line", dispatcher.run_round, self._redis, presence)
        self._tasks = [
            self._dispatching,
            LeaderTask("sweep", self._sweep, self._redis, presence),
            LeaderTask("recovery", self._recover, self._redis, presence),
            *batches.leader_tasks(services, routes, presence, observer, loop),
        ]

    def start(self) -> None:
        self._services.listener.add(queues.ARRIVALS, self._on_arrival)
        for task in self._tasks:
            task.start()

    def stop(self) -> None:
        for task in self._tasks:
            task.stop()

    def tick(self) -> None:
        self._sweep()
        self._recover()
        self._dispatching.wake()

    def _on_arrival(self, message: bytes | None) -> None:
        if self._dispatching.is_leader:
            self._dispatching.wake()

    def _sweep(self) -> float:
        """Wake the jobs that are due, and end those whose deadline passed while they waited."""
        began = time.monotonic()
        woken = backlog.wake_due(self._db, self._scope)
        queues.publish(self._redis, waiting=woken)
        if self._end_overdue() or woken:
            # There may be a million more, so rest for longer than this round took.
            return min(SWEEP_S, 2 * (time.monotonic() - began))
        return SWEEP_S

    def _end_overdue(self) -> bool:
        """End waiting jobs that are past their deadline, and return whether there were any."""
        if not (overdue := leases.overdue(self._db, self._scope)):
            return False
        is_bulk = len(overdue) > finished.FEW
        if is_bulk:
            fleet = self._presence.fleet()
            routes = [name for name in fleet.routes if not self._presence.has_fallback(fleet, name)]
            if count := finished.time_out(self._db, overdue, routes):
                log.warning("%d waiting jobs failed: deadline", count)
                return True

        # These may get a fallback answer. They make no call, so they need no slot and end on time.
        lease_s = self._services.settings.worker.lease
        notify = Notify.IF_CALLBACKS if is_bulk else Notify.BY_MESSAGE
        jobs = leases.claim_overdue(self._db, overdue[:200], uuid.uuid4().hex, lease_s)
        runs = [self._executor.run(job, notify) for job in jobs]
        for future in [asyncio.run_coroutine_threadsafe(run, self._loop) for run in runs]:
            future.result()
        return True

    def _recover(self) -> float:
        """Publish lost messages again, and take jobs back from workers that went silent."""
        db, redis, scope = self._db, self._redis, self._scope
        periods.reopen_raised(db, self._services.settings.budget)
        queued = queues.read(redis, db.now())
        before = [each - LOST_AFTER_S for each in queued.consumed_until]
        room = max(0, CALLBACKS_A_SECOND - queued.depth // 10)
        queues.publish(redis, leases.restamp(db, scope, before, most_callbacks=room))

        if self._presence.can_judge_leases():
            warn_at = self._services.settings.budget.warn_at
            messages, alerts = leases.recover_expired(db, scope, warn_at)
            if messages:
                log.warning("Took %d jobs back from a worker that went silent", len(messages))
            queues.publish(redis, messages)
            self._observer.budget_alerts(alerts)
        return RECOVER_S
