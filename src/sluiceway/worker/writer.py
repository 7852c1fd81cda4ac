"""The worker's writes to SQL, by group commit. Each job waits for the commit of its own change."""

import asyncio
import time
from bisect import bisect
from collections import deque
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, TypeVar

from sluiceway.coalescing import Coalescer, Operation
from sluiceway.errors import Unavailable
from sluiceway.money import ledger, settling
from sluiceway.money.budgets import Alert, BudgetState
from sluiceway.money.ledger import Hold, Reservation
from sluiceway.money.settling import Settlement
from sluiceway.queue import broker, roster, transitions, unfinished
from sluiceway.queue.deliveries import keeps_no_texts
from sluiceway.queue.job import (
    SMALL_BYTES,
    ClaimedJob,
    Lease,
    PendingCallbacks,
    load_request,
)
from sluiceway.queue.services import Services
from sluiceway.schemas import Request
from sluiceway.worker.observer import Observer
from sluiceway.worker.presence import Presence

Item = TypeVar("Item")
Result = TypeVar("Result")
RETRY_S = 0.25
FEW_JOBS, MANY_JOBS, MAX_LINGER_S = 10, 110, 0.2
# All workers' transactions take turns at the overall budget's rows. Far from PostgreSQL the turns
# are few, so each must be able to carry all the holds and settlements that have waited for it.
MAX_WRITES = 600


class Writer:
    """Every write can be repeated safely, so in an outage of SQL it is tried until it commits.

    Four threads write, so that no kind of write holds up another:

    - One lingers on a busy worker, to gather many jobs' writes in each transaction.
    - One writes at once, for the jobs that an HTTP caller waits for. Only a new job's message says
      whether one does, so this thread also claims the jobs that have waited in a backlog.
    - One has the high jobs.
    - One has large items and those that have failed once, which may be slow or impossible to write.
    """

    def __init__(
        self, services: Services, presence: Presence, observer: Observer, running: Callable[[], int]
    ) -> None:
        self._services, self._db = services, services.db
        self._presence, self._observer = presence, observer
        self._lease_s = services.settings.worker.lease
        self._running = running
        self._claimed_at: deque[float] = deque(maxlen=MANY_JOBS)
        self._lingering = Coalescer("sluiceway-writer", self.linger, MAX_WRITES)
        self._immediate = Coalescer("sluiceway-immediate-writer")
        self._high = Coalescer("sluiceway-high-writer")
        self._slow = Coalescer("sluiceway-slow-writer")
        self._claims = count()
        self.give_up_at = float("inf")  # Set at shutdown, which must end even in an outage.

    async def claim(
        self, job_id: str, is_high: bool, may_linger: bool
    ) -> ClaimedJob | PendingCallbacks | None:
        lease = Lease(job_id, f"{self._presence.id}{next(self._claims)}")
        self._claimed_at.append(time.monotonic())
        return await self._run(self._claim, lease, self._thread(is_high, may_linger))

    async def load(self, job: ClaimedJob) -> int:
        """Read a request that was too large to come with its claim. Return its size in memory."""
        return await self._run(self._load, job, self._immediate, job.unloaded_bytes)

    async def count_running(self, account: str) -> int:
        return await self._run(self._count_running, account, self._immediate)

    async def hold(self, hold: Hold) -> Reservation | BudgetState:
        return await self._run(self._hold, hold, self._thread_for(hold.request), hold.size)

    async def settle(self, settlement: Settlement) -> bool:
        thread = self._thread_for(settlement.job.request)
        return await self._run(self._settle, settlement, thread, settlement.size)

    def acknowledge(self, lease: Lease) -> None:
        """Give up the lease once the callbacks are sent. If this fails, they are sent again."""
        self._lingering.send(self._acknowledge, lease)

    async def in_thread(self, query: Callable[[], Result]) -> Result:
        return await asyncio.to_thread(self.until_available, query)

    def until_available(
        self,
        work: Callable[[], Result],
        on_error: Callable[[Unavailable], None] = lambda error: None,
    ) -> Result:
        """Run this in the calling thread, until SQL answers."""
        while True:
            try:
                return self._unless_unavailable(work)
            except Unavailable as error:
                self._raise_if_giving_up()
                on_error(error)
                time.sleep(RETRY_S)

    def linger(self) -> float:
        """How long to gather writes, since a transaction costs as much CPU as the rest of a job.

        Waiting pays only if many jobs start each second, and many are running to be gathered.
        """
        in_last_second = len(self._claimed_at) - bisect(self._claimed_at, time.monotonic() - 1)
        jobs = min(in_last_second, self._running())
        return MAX_LINGER_S * max(0, jobs - FEW_JOBS) / (MANY_JOBS - FEW_JOBS)

    def close(self) -> None:
        for coalescer in (self._lingering, self._immediate, self._high, self._slow):
            coalescer.close()

    def _thread_for(self, request: Request) -> Coalescer:
        return self._thread(request.priority == "high", may_linger=not request.http_digest)

    def _thread(self, is_high: bool, may_linger: bool) -> Coalescer:
        if is_high:
            return self._high
        return self._lingering if may_linger else self._immediate

    async def _run(
        self, operation: Operation[Item, Result], item: Item, coalescer: Coalescer, size: int = 0
    ) -> Result:
        if size > SMALL_BYTES:
            coalescer = self._slow
        while True:
            try:
                if not self._presence.sql_problem:
                    return await coalescer.call(operation, item, size)
            except Unavailable:
                coalescer = self._slow
            self._raise_if_giving_up()
            await asyncio.sleep(RETRY_S)

    def _raise_if_giving_up(self) -> None:
        if time.monotonic() > self.give_up_at:
            raise Unavailable("The database is still unavailable, and the worker is shutting down")

    def _unless_unavailable(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Fail at once while the heartbeat finds SQL unavailable, and not row by row."""
        if problem := self._presence.sql_problem:
            raise Unavailable(problem)
        try:
            return work(*arguments)
        except Unavailable:
            self._presence.check_now()
            raise

    def _claim(self, wanted: list[Lease]) -> Sequence[ClaimedJob | PendingCallbacks | None]:
        transient = keeps_no_texts(self._services.settings)
        return self._unless_unavailable(
            transitions.claim, self._db, wanted, self._lease_s, transient
        )

    def _load(self, jobs: list[ClaimedJob]) -> Sequence[int]:
        return [self._unless_unavailable(load_request, self._db, job) for job in jobs]

    def _count_running(self, accounts: list[str]) -> Sequence[int]:
        counts = self._unless_unavailable(
            unfinished.count_running, self._db, self._services.namespace
        )
        return [counts.get(account, 0) for account in accounts]

    def _hold(self, holds: list[Hold]) -> Sequence[Reservation | BudgetState]:
        budget = self._services.settings.budget
        reservations, alerts = self._unless_unavailable(ledger.hold, self._db, holds, budget)
        self._alert(alerts)
        return reservations

    def _settle(self, settlements: list[Settlement]) -> Sequence[bool]:
        more = (self._lease_s, self._services.settings.budget.warn_at)
        settled = self._unless_unavailable(settling.settle, self._db, settlements, *more)
        broker.publish(self._services.redis, settled.messages, settled.waiting)
        self._alert(settled.alerts)
        return settled.stored

    def _acknowledge(self, acknowledged: list[Lease]) -> Sequence[None]:
        self._unless_unavailable(transitions.acknowledge, self._db, acknowledged)
        return [None] * len(acknowledged)

    def _alert(self, alerts: list[Alert]) -> None:
        self._observer.budget_alerts(alerts)
        if any(alert.event == "budget_spent" for alert in alerts):
            roster.tell(self._services.redis, roster.CONTROLS_CHANNEL, [""])
