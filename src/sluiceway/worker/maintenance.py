"""Maintenance: the work that one elected worker does for all, in one repeated tick.

A tick asks SQL once what is due, does those chores, and runs a round of the dispatcher. The chores
are the transitions that no job's own worker makes: `wake`, ending overdue jobs, `republish` and
`rescue`. Each takes a bounded number of rows, and what could take longer runs beside the tick.
"""

import asyncio
import logging
import math
import threading
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import Future, wait

from sluiceway.money import settling
from sluiceway.money.gate import wake_funded
from sluiceway.queue import broker, finished, roster, transitions, unfinished
from sluiceway.queue.deliveries import keeps_no_texts
from sluiceway.queue.dispatcher import Dispatcher
from sluiceway.queue.gate import Gate, Snapshot
from sluiceway.queue.transitions import Notify
from sluiceway.worker.executor import Executor
from sluiceway.worker.feature import Feature, Parts
from sluiceway.worker.periodic import LeaderTask, PeriodicTask

log = logging.getLogger(__name__)

BUSY_CHORES_S, IDLE_CHORES_S = 0.5, 1.0  # Between two looks at what is due.
STOP_GRACE_S = 5
LOST_AFTER_S = 3.0  # Allows for a message on its way into a queue, or from there to its claim.
MAX_CALLBACKS = 50  # At one look, for the jobs that were ended in bulk.


class Maintenance:
    def __init__(
        self,
        parts: Parts,
        executor: Executor,
        gates: Sequence[type[Gate]],
        features: Sequence[Feature],
    ) -> None:
        self._services, self._presence = services, presence = parts.services, parts.presence
        self._db, self._redis, self._namespace = services.db, services.redis, services.namespace
        self._loop, self._executor, self._observer = parts.loop, executor, parts.observer
        self._dispatcher = Dispatcher(services, gates)
        self._features = features
        self._chores_at = 0.0
        self._ending: list[Future[object]] = []  # Overdue jobs that are taking their fallbacks.
        self._ticking = threading.Lock()
        self._leader = LeaderTask(roster.MAINTENANCE, self._tick, self._redis, presence)
        self._funding = PeriodicTask("funding", self._wake_funded)
        self._changes, self._changes_seen = 0, -1  # Of the controls: announced, and acted on.

    def start(self) -> None:
        self._services.listener.add(broker.ARRIVALS, self._on_arrival)
        self._services.listener.add(roster.CONTROLS_CHANNEL, self._on_controls_changed)
        self._leader.start()
        self._funding.start()

    def stop(self) -> None:
        self._funding.stop()
        self._leader.stop()
        wait(self._ending, timeout=STOP_GRACE_S)

    def tick_now(self) -> None:
        """Do all that is due in the calling thread, whether or not this worker is the leader."""
        wake_funded(self._services)
        self._tick(has_stepped=True)

    def _on_arrival(self, message: bytes | None) -> None:
        if self._leader.is_leader:
            self._leader.wake()

    def _on_controls_changed(self, message: bytes | None) -> None:
        self._changes += 1
        self._funding.wake()

    def _tick(self, has_stepped: bool = False) -> float:
        """Do the chores if it is time, and dispatch. Return the seconds until the next tick."""
        with self._ticking:
            is_idle = (has_stepped or time.monotonic() >= self._chores_at) and self._do_chores()
            is_busy = self._dispatcher.run_round(self._read_snapshot, is_idle)
        return 0 if is_busy else max(0, self._chores_at - time.monotonic())

    def _read_snapshot(self) -> Snapshot:
        presence = self._presence
        fleet, controls, spent = presence.fleet(), presence.controls, presence.spent_budgets
        return Snapshot(self._services, self._db.now(), fleet, controls, (), spent_budgets=spent)

    def _do_chores(self) -> bool:
        """Do the chores that are due. Return whether no job waits, is queued or runs."""
        began, agenda, now = (
            time.monotonic(),
            unfinished.agenda(self._db, self._namespace),
            self._db.now(),
        )
        has_woken = agenda.due_at <= now and self._wake()
        has_ended = agenda.deadline_at <= now and self._end_overdue()
        if agenda.published_at < now - LOST_AFTER_S:
            self._republish()
        if agenda.lease_until < now and self._presence.can_judge_leases():
            self._rescue()
        unfinished_chores = [each for each in self._features if each.do_chores(agenda)]

        is_idle = (
            not has_woken
            and min(agenda.published_at, agenda.lease_until, agenda.position) == math.inf
        )
        pauses = [IDLE_CHORES_S if is_idle else BUSY_CHORES_S]
        pauses += [at - now for at in (agenda.due_at, agenda.deadline_at) if at > now]
        if (
            has_woken or has_ended or unfinished_chores
        ):  # There may be a million more, so leave most time to dispatching.
            pauses.append(2 * (time.monotonic() - began))
        self._chores_at = time.monotonic() + min(pauses)
        return is_idle

    def _wake(self) -> bool:
        woken = transitions.wake(self._db, self._namespace)
        broker.publish(self._redis, waiting=woken)
        return bool(woken)

    def _end_overdue(self) -> bool:
        """End waiting jobs that are past their deadline, and return whether there were any."""
        self._ending = [future for future in self._ending if not future.done()]
        if self._ending:
            return True
        if not (overdue := unfinished.overdue(self._db, self._namespace)):
            return False
        settings, is_bulk = self._services.settings, len(overdue) > finished.FEW
        if is_bulk:
            fleet = self._presence.fleet()
            routes = [name for name in fleet.routes if not fleet.has_fallback(name, settings.cache)]
            if count := transitions.time_out(self._db, overdue, routes):
                log.warning("%d waiting jobs failed: deadline", count)
                return True

        # These may get a fallback answer. They make no call, so they need no slot and end on time.
        notify = Notify.IF_CALLBACKS if is_bulk else Notify.BY_MESSAGE
        token, lease_s = uuid.uuid4().hex, settings.worker.lease
        for job in transitions.claim_overdue(
            self._db, overdue[:200], token, lease_s, keeps_no_texts(settings)
        ):
            ending = self._executor.run(job, notify)
            self._ending.append(asyncio.run_coroutine_threadsafe(ending, self._loop))
        return True

    def _republish(self) -> None:
        queued = broker.read(self._redis, self._db.now())
        before = [each - LOST_AFTER_S for each in queued.consumed_until]
        room = max(0, MAX_CALLBACKS - queued.depth // 20)
        broker.publish(self._redis, transitions.republish(self._db, self._namespace, before, room))

    def _rescue(self) -> None:
        settled = settling.rescue(self._db, self._namespace, self._services.settings.budget.warn_at)
        if settled.stored:
            log.warning("Took %d jobs back from a worker that went silent", len(settled.stored))
        broker.publish(self._redis, settled.messages, settled.waiting)
        self._observer.budget_alerts(settled.alerts)

    def _wake_funded(self) -> float:
        """Wake jobs whose budget has gained room. It reads them all, so it has its own thread.

        Unless the settings let jobs wait for a budget, only earlier settings can have left any, so
        it looks only when this worker starts leading and when an operator has changed something.
        """
        began, may_wait = time.monotonic(), self._services.settings.budget.when_spent == "wait"
        if self._leader.is_leader and (may_wait or self._changes_seen != self._changes):
            changes = self._changes
            wake_funded(self._services)
            self._changes_seen = changes
        return max(IDLE_CHORES_S, 20 * (time.monotonic() - began))
