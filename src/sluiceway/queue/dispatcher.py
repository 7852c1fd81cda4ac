"""The dispatcher takes jobs from `waiting` to `queued`, as slots and capacity come free.

Each round reads how the system stands, asks the gates how many jobs may go and the scheduler which,
and publishes those. It releases no more than can start, so the order is decided as late as it can
be. What it knows is a moment old, so a worker may still have to send a job back.
"""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from sluiceway.queue import broker, transitions
from sluiceway.queue import unfinished as waiting
from sluiceway.queue.backlog import Backlog, Message, Partition
from sluiceway.queue.controls import Controls
from sluiceway.queue.fleet import WorkerInfo
from sluiceway.queue.gate import Gate, Gates, Snapshot
from sluiceway.queue.scheduler import (
    Plan,
    Resources,
    Scheduler,
    Slots,
    WorkerSlots,
    look_ahead,
)
from sluiceway.queue.services import Services
from sluiceway.queue.unfinished import SlotUsage

ROUND_S = 0.05  # The least time from one round's start to the next.
SCAN_EVERY_S = 0.4  # Or less often, where round trips are slow.
ABSENCE_S = 2  # After this long with no round, another worker may have been dispatching.


class Dispatcher:
    def __init__(self, services: Services, gates: Sequence[type[Gate]]) -> None:
        self._db, self._redis, self._namespace = services.db, services.redis, services.namespace
        self._gate_classes = gates
        self._not_ours = {kind for gate in gates if not gate.is_dispatched for kind in gate.kinds}
        self._scheduler = Scheduler()
        self._controls = Controls()
        self._scan_position, self._scan_at, self._has_scanned_all = waiting.SCAN_START, 0.0, False
        self._redirect_at: dict[Backlog, float] = {}
        self._recent_releases = deque([0], maxlen=4)
        self._began_at = self._ended_at = 0.0
        self._recent_rounds: deque[float] = deque(maxlen=5)  # The seconds of those that released.
        self._look_ahead = look_ahead([0])

    def run_round(self, read_snapshot: Callable[[], Snapshot], is_idle: bool = False) -> bool:
        """Release what can start now, and return whether another round should follow at once.

        `is_idle` says that no job was waiting, queued or running just now, which saves two reads.
        """
        time.sleep(max(0, self._began_at + ROUND_S - time.monotonic()))
        self._began_at, snapshot = time.monotonic(), read_snapshot()
        found = self._find_partitions(snapshot.controls, is_idle)
        self._scheduler.add(each for each in found if each.backlog.kind not in self._not_ours)
        backlogs = self._scheduler.next_backlogs()
        # Slots are read before the gates read quota, so that a job which takes its quota in
        # between is counted twice rather than not at all.
        usage, in_transit = (
            ([], [])
            if is_idle and not backlogs
            else waiting.read_slot_usage(self._db, self._namespace, self._look_ahead)
        )
        snapshot = replace(snapshot, backlogs=backlogs, look_ahead=self._look_ahead)
        resources = Resources(
            snapshot.now,
            self._free_slots(snapshot.fleet.workers, usage),
            capacities={},
            in_transit=in_transit,
            pool_of=snapshot.pool_of,
            will_fail=lambda job: (job.deadline_at or math.inf) <= snapshot.now,
        )
        for partition, _, slots in usage:
            snapshot.slots_held[partition.backlog] += slots
            resources.held_by_account[partition.account] += slots
            resources.held_by_pool[snapshot.pool_of(partition.backlog)] += slots

        gates = Gates(self._gate_classes, snapshot)
        not_ours = {each.backlog for each in found if each.backlog.kind in self._not_ours}
        for backlog in (*not_ours, *backlogs):
            self._redirect(gates, backlog)
        resources.capacities = {each: gates.of(each).capacity(each) for each in backlogs}
        for gate in gates.all:
            gate.restrict(resources)
        plan = self._scheduler.plan(resources, partial(waiting.heads, self._db, self._namespace))
        for gate in gates.all:
            gate.note_held_back(plan.held_back)
        self._publish(plan)
        self._offer_slots(resources)
        self._ended_at = time.monotonic()
        if plan.releases:
            self._recent_rounds.append(self._ended_at - self._began_at)
            self._look_ahead = look_ahead(self._recent_rounds)
        return bool(backlogs) or not self._has_scanned_all

    def _find_partitions(self, controls: Controls, is_idle: bool) -> list[Partition]:
        """Take the arrivals that were announced in Redis. A slow scan of SQL finds any others."""
        now, found = time.monotonic(), broker.arrivals(self._redis)
        # The scheduler forgets a paused account's partitions, so new controls need a new scan.
        if now - self._ended_at > ABSENCE_S or controls != self._controls:
            self._controls = controls
            self._scan_position, self._has_scanned_all = waiting.SCAN_START, False
        if is_idle:
            self._has_scanned_all = True
        elif now >= self._scan_at or not self._has_scanned_all:
            scanned, self._scan_position = waiting.scan(
                self._db, self._namespace, self._scan_position
            )
            self._has_scanned_all |= self._scan_position == waiting.SCAN_START
            self._scan_at = now + max(SCAN_EVERY_S, 2 * self._look_ahead)
            found += scanned
        return found

    def _redirect(self, gates: Gates, backlog: Backlog) -> None:
        """Move the jobs that the gate sends elsewhere."""
        if time.monotonic() < self._redirect_at.get(backlog, 0):
            return
        moves = gates.of(backlog).redirect(backlog)
        if moves == []:
            self._redirect_at[backlog] = time.monotonic() + SCAN_EVERY_S
        for move in moves or ():
            self._scheduler.add(transitions.move(self._db, *move))

    def _publish(self, plan: Plan) -> None:
        self._recent_releases.append(len(plan.releases))
        if plan.releases:
            now = self._db.now()
            released = transitions.release(self._db, (each.job.id for each in plan.releases), now)
            messages = (Message(job.id, queue, now, worker) for job, queue, worker in plan.releases)
            broker.publish(self._redis, (each for each in messages if each.job_id in released))

    def _offer_slots(self, resources: Resources) -> None:
        """Tell submitters which slots are left, so that their jobs can skip the backlog."""
        at_limit = [
            account
            for account, slots in resources.held_by_account.items()
            if slots >= resources.max_concurrency_of(account)
        ]
        free, ahead = self._scheduler.free_slots(resources), self._scheduler.waiting()
        broker.offer_slots(self._redis, free, ahead, [*at_limit, *self._controls.paused_accounts])

    def _free_slots(self, workers: Sequence[WorkerInfo], usage: list[SlotUsage]) -> Slots:
        """Count each worker's free slots, plus a margin so that none waits for the next round.

        The margin is a tenth of the slots or, where calls are very short, two rounds' jobs.
        """
        healthy = [worker for worker in workers if not worker.problem]
        extra = max(0.1, 2 * min(self._recent_releases) / max(1, sum(w.slots for w in healthy)))
        running: Counter[str] = Counter()
        known = {worker.id for worker in workers}
        for _, worker_id, count in usage:
            if worker_id is not None:
                running[worker_id if worker_id in known else ""] += count
        slots = Slots(
            [
                WorkerSlots(
                    worker.id,
                    [broker.QUEUES.index(queue) for queue in worker.queues],
                    worker.slots,
                    free=int(worker.slots * (1 + extra)) - running.pop(worker.id, 0),
                )
                for worker in healthy
            ]
        )
        for partition, worker_id, count in usage:
            for _ in range(count if worker_id is None else 0):
                if taker := slots.find(partition.priority):
                    taker.free -= 1
        return slots
