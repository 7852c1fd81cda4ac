"""One execution of a claimed job, and all the executions under way in this worker."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from sluiceway.calls.call import Fault
from sluiceway.calls.recovery import MAX_CRASHES, SUSPECT_CRASHES
from sluiceway.errors import JobFailed
from sluiceway.limits.limiter import Permit
from sluiceway.money.ledger import AttemptRecord
from sluiceway.queue.job import ClaimedJob, Lease
from sluiceway.queue.outcomes import Failed
from sluiceway.schemas import Json
from sluiceway.worker.counts import Prompt
from sluiceway.worker.routes import Model

DEADLINE_PASSED = Fault("deadline", "its deadline passed")
KILLS_WORKERS = Fault("worker_lost", f"{MAX_CRASHES} workers died or froze while running it")


class CallPlan:
    """A feature's say in an execution's calls. This base class has none."""

    preferred: str | None = None  # The member of a pool to ask first.
    patience: float = 0  # How many seconds to wait for that member, if its concurrency is used up.

    def rewrite(self, model: Model, body: Json) -> Json:
        """Return the body to send in place of this one. It must not need a larger hold."""
        return body

    def reply_began(self, model: Model) -> None:
        """Learn that the provider has read the prompt of the call under way."""


@dataclass(slots=True, eq=False)
class Execution:
    """A job from its claim until it ends or waits again, with what it holds meanwhile."""

    job: ClaimedJob
    history: list[Json] = field(default_factory=list)
    is_leader: bool = False  # Identical requests wait for this one's answer.
    permit: Permit | None = None  # Of the call under way. The heartbeat renews it.
    timer: asyncio.Timeout | None = None  # Of the call under way.
    is_paid: bool = False  # Whether the call under way holds any money.
    unsettled: AttemptRecord | None = None  # The latest attempt. It is stored with the outcome.
    is_settling: bool = False  # Its outcome is being stored, which ends its lease.
    interruption: Fault | None = None
    reserved_bytes: int = 0
    plan: CallPlan = field(default_factory=CallPlan)
    # What providers have said of a prompt's tokens, by the provider and the attempt's number.
    counts: dict[tuple[str, int], int | None] = field(default_factory=dict)
    prompt: Prompt | None = None  # Of the latest call, if it is long enough to keep its count.
    # A paid call is followed past the job's deadline, since only its end tells its true cost.
    outlasted: asyncio.Future[None] | None = None  # Done once the deadline has passed in a call.
    late_call: asyncio.Task[object] | None = None  # The work that then goes on without the job.

    def messages(self, corrected: bool = True) -> list[Json]:
        """The request's messages, with the history before them and any repair messages after."""
        own = self.job.request.messages
        first_turn = next(
            (i for i, each in enumerate(own) if each.get("role") not in ("system", "developer")), 0
        )
        return [
            *own[:first_turn],
            *self.history,
            *own[first_turn:],
            *(self.job.retry_state.correction if corrected else ()),
        ]

    def must_stop(self, now: float) -> bool:
        """Whether the job is past its deadline or keeps crashing workers. The fault is recorded."""
        if self.job.deadline_at and now >= self.job.deadline_at:
            self.record_fault(DEADLINE_PASSED)
        elif self.job.crashes >= MAX_CRASHES:
            self.record_fault(KILLS_WORKERS)
        else:
            return False
        return True

    def record_fault(self, fault: Fault, provider: str | None = None) -> None:
        self.job.retry_state = self.job.retry_state.leaving(fault, provider)

    def failure(self, fault: Fault | None = None) -> Failed:
        """The job's failure, with this fault or else the latest that was recorded."""
        if fault:
            self.record_fault(fault)
        state = self.job.retry_state
        message = f"{state.provider}: {state.message}" if state.provider else state.message
        return Failed(JobFailed(message, state.cause or "unknown", self.job.id, state.provider))

    def interrupt(self, fault: Fault, grace: float = 0) -> None:
        """Start no other call, and cut off the one under way.

        A paid call first gets `grace` seconds to end, since only then is its true cost known.
        """
        self.interruption = self.interruption or fault
        if self.timer and not self.timer.expired():
            cut_off_at = asyncio.get_running_loop().time() + (grace if self.is_paid else 0)
            self.timer.reschedule(min(cut_off_at, self.timer.when() or cut_off_at))

    def pass_deadline(self, provider: str) -> None:
        """Let the job end now, while its call to this provider runs on."""
        if self.outlasted and not self.interruption:
            self.interruption = DEADLINE_PASSED
            self.record_fault(DEADLINE_PASSED, provider)
            self.outlasted.set_result(None)


class Executions:
    """The executions under way, and the memory that they take. Changed only on the event loop."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._bytes = max_bytes, 0
        self._bytes_freed = asyncio.Event()
        self._reserve_locks = {True: asyncio.Lock(), False: asyncio.Lock()}  # High jobs; others.
        self._by_lease: dict[Lease, Execution] = {}
        self._shutdown: Fault | None = None

    @contextmanager
    def begin(self, job: ClaimedJob) -> Iterator[Execution]:
        lease = Lease(job.id, job.lease)
        execution = self._by_lease[lease] = Execution(job, interruption=self._shutdown)
        try:
            yield execution
        finally:
            del self._by_lease[lease]
            if execution.reserved_bytes:
                self._bytes -= execution.reserved_bytes
                self._bytes_freed.set()

    @asynccontextmanager
    async def room_for(self, execution: Execution, size: int) -> AsyncIterator[None]:
        """Wait until the worker has room for this many more bytes. `count` them in the block.

        The next job waits for the block to end, since a request may take many times its stored size
        once it is parsed. High jobs may go to twice the limit. A job that has some bytes already
        never waits, or two such jobs could wait for each other.
        """
        if not size or execution.reserved_bytes:
            yield
            return
        is_high = execution.job.request.priority == "high"
        async with self._reserve_locks[is_high]:
            while self._bytes and self._bytes + size > self._max_bytes * (1 + is_high):
                self._bytes_freed.clear()
                await self._bytes_freed.wait()
            yield

    def count(self, execution: Execution, size: int) -> None:
        """Count this much memory until the execution ends."""
        execution.reserved_bytes += size
        self._bytes += size

    def has_other_suspect(self, execution: Execution) -> bool:
        """Whether a job that began earlier is also suspected of killing workers."""
        first = next(
            each for each in self._by_lease.values() if each.job.crashes >= SUSPECT_CRASHES
        )
        return first is not execution

    def snapshot(self) -> dict[Lease, Execution]:
        """A copy, which any thread may take."""
        return self._by_lease.copy()

    def interrupt_all(self, fault: Fault) -> None:
        """Interrupt every execution, and any that begins later."""
        self._shutdown = fault
        for execution in self._by_lease.values():
            execution.interrupt(fault)
