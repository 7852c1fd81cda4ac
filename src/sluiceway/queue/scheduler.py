"""Which waiting jobs start next. These are pure decisions; the dispatcher does the I/O.

A job is released only when a slot and its provider's quota are free for it, so the order is decided
as late as it can be:

1. Higher priority first.
2. Among providers, the one that holds the fewest slots.
3. Among accounts, while slots are what is scarce, the one that holds the fewest for its weight.
   While quota is, the one that has used the least for its weight (start-time fair queueing).
4. Within an account, in order of arrival.

A round looks at a number of accounts and backlogs that does not grow with how many are waiting.
"""

import math
from bisect import bisect_left, insort
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from typing import NamedTuple

from sluiceway.config.sections import Pool
from sluiceway.queue.backlog import Backlog, Partition
from sluiceway.schemas import PRIORITIES

HIGH = PRIORITIES.index("high")
HIGH_ONLY_SLOTS = 4  # Each worker has these beyond its concurrency.

# A round releases jobs for the quota that will have built up by the time that the next round's jobs
# reach their slots. A job that arrives before its quota sleeps in its slot.
MIN_LOOK_AHEAD_S, MAX_LOOK_AHEAD_S = 0.15, 5.0
LOOK_AHEAD_ROUNDS = 4  # A job's way to its call takes about three rounds' worth of round trips.
NOMINAL_COST_S = 0.01  # What a job counts as where no rate limit gives it a size.
RATE_LIMITED_FOR_S = 5  # Quota counts as scarce for this long after it last held a job back.
ACTIVE_FOR_S = 60  # Slots are kept for a provider for this long after it last had a job.
MAX_CHARGED_JOBS = 2000  # A fair queue remembers this many, so as not to charge one twice.

# The most that one round takes on.
MAX_ACCOUNTS = 100  # Of one backlog and priority.
MAX_OTHER_BACKLOGS = 20  # Of the backlogs that are not for providers. They take turns.
MAX_FAILING = 10  # Jobs under way that will make no call, and only need a worker to end them.


def look_ahead(recent_rounds: Iterable[float]) -> float:
    """How far ahead to release, from the seconds that recent rounds took.

    It goes by the quickest round, since distance slows every round and a burst of work only some.
    """
    return min(max(LOOK_AHEAD_ROUNDS * min(recent_rounds), MIN_LOOK_AHEAD_S), MAX_LOOK_AHEAD_S)


class WaitingJob(NamedTuple):
    id: str
    backlog: Backlog
    priority: int
    account: str
    run: str
    route: str
    input_estimate: int
    max_tokens: int | None
    hold_needed: int
    deadline_at: float | None
    attempts: int = 0
    executions: int = 0


@dataclass
class Capacity:
    """How much of what a backlog's jobs wait for is free in this round. A gate provides it."""

    permits: float = math.inf  # How many more jobs may run at once.
    is_reserved: bool = False  # A job did not fit, so smaller jobs may not take what it needs.

    def fits(self, job: WaitingJob) -> bool:
        return self.permits >= 1 and not self.is_reserved

    def take(self, job: WaitingJob) -> float:
        """Use up what the job needs, and return that in seconds of quota."""
        self.permits -= 1
        return NOMINAL_COST_S

    def is_worth_reserving(self, job: WaitingJob) -> bool:
        """Whether a job that does not fit soon would, if others took nothing meanwhile."""
        return True


@dataclass
class WorkerSlots:
    id: str
    priorities: Collection[int]  # Those whose queues it takes from.
    size: int
    free: int  # Below zero once high jobs are in its extra slots.

    def free_for(self, priority: int) -> int:
        extra = HIGH_ONLY_SLOTS if priority == HIGH else 0
        return max(0, self.free + extra) if priority in self.priorities else 0


@dataclass
class Slots:
    workers: Sequence[WorkerSlots]

    def free_for(self, priority: int) -> int:
        return sum(worker.free_for(priority) for worker in self.workers)

    def find(self, priority: int, among: Collection[str] | None = None) -> WorkerSlots | None:
        """The worker with the most room for a job of this priority, if any has room."""
        eligible = (each for each in self.workers if among is None or each.id in among)
        best = max(eligible, key=lambda each: each.free_for(priority), default=None)
        return best if best and best.free_for(priority) else None


@dataclass
class Resources:
    """The system as one round finds it, and the rules that the gates add.

    The round uses up `slots` and `capacities`.
    """

    now: float
    slots: Slots
    capacities: Mapping[Backlog, Sequence[Capacity]]  # By backlog. A job needs any one of them.
    held_by_account: Counter[str] = field(default_factory=Counter)  # Slots, running or queued.
    held_by_pool: Counter[Pool] = field(default_factory=Counter)
    in_transit: Sequence[WaitingJob] = ()  # Released earlier, and yet to take their quota.
    pool_of: Callable[[Backlog], Pool] = lambda backlog: ()
    # An account's jobs in a backlog stay there while it has jobs in this other one, if any, which
    # they would only join.
    next_backlog_of: Callable[[Backlog, str], Backlog | None] = lambda backlog, account: None
    weight_of: Callable[[str], float] = lambda account: 1
    max_concurrency_of: Callable[[str], float] = lambda account: math.inf  # 0 while it is paused.
    # Whether the job will make no call, as when it is past its deadline or its budget is spent.
    will_fail: Callable[[WaitingJob], bool] = lambda job: False
    workers_for: Callable[[WaitingJob], Collection[str] | None] = lambda job: None  # None: any.


class Release(NamedTuple):
    job: WaitingJob
    queue: int  # The priority whose queue it goes to.
    worker: str | None  # Set if only some workers can run it.


@dataclass
class Plan:
    releases: list[Release] = field(default_factory=list)
    # The backlogs whose own capacity ran out, each with the highest priority that is left in it.
    held_back: dict[Backlog, int] = field(default_factory=dict)


class FairQueue:
    """The accounts that wait in one backlog at one priority, least served first.

    Each has a tag: the virtual time at which its next job is due. A job moves its account's tag on
    by its cost over the account's weight. An account that was idle starts at the clock, so it can
    save up nothing.
    """

    def __init__(self, backlog: Backlog, priority: int) -> None:
        self.backlog, self.priority = backlog, priority
        self.served_at = 0  # Breaks ties between backlogs.
        self.rate_limited_until = -math.inf
        # How many jobs it released in each recent round. That bounds how many the next one reads.
        self.released = deque([0], maxlen=2 * LOOK_AHEAD_ROUNDS)
        self._clock = 0.0
        self._tags: dict[str, tuple[float, int, str]] = {}
        self._order: list[tuple[float, int, str]] = []
        self._gone: dict[str, float] = {}  # The tags of accounts whose last job has just left.
        self._charged: dict[str, int] = {}  # Each job's number of attempts when last charged.
        self._arrivals = count()

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[str]:
        return (account for *_, account in self._order)

    def tag(self, account: str) -> tuple[float, int, str]:
        return self._tags[account]

    def add(self, account: str) -> None:
        if account not in self._tags:
            self._insert(account, max(self._clock, self._gone.pop(account, 0)))

    def charge(self, job: WaitingJob, cost: float) -> None:
        """Add the cost to the tag of the job's account, once for each attempt.

        A large job that smaller ones overtake at the limiter returns to the backlog without having
        called the provider. Charging it again would cost its account a turn.
        """
        if self._charged.get(job.id) == job.attempts:
            return
        self._charged[job.id] = job.attempts
        if len(self._charged) > MAX_CHARGED_JOBS:
            del self._charged[next(iter(self._charged))]
        self._clock = max(self._clock, self._delete(job.account))
        self._insert(job.account, self._clock + cost)

    def remove(self, account: str) -> None:
        self._gone[account] = self._delete(account)
        if len(self._gone) > 10 * MAX_ACCOUNTS:
            del self._gone[next(iter(self._gone))]

    def _insert(self, account: str, time: float) -> None:
        self._tags[account] = (time, next(self._arrivals), account)
        insort(self._order, self._tags[account])

    def _delete(self, account: str) -> float:
        tag = self._tags.pop(account)
        del self._order[bisect_left(self._order, tag)]
        return tag[0]


ReadHeads = Callable[[Mapping[Partition, int]], Mapping[Partition, Sequence[WaitingJob]]]


class Scheduler:
    """Remembers who waits, and how much each account has been served.

    None of it is stored. A new dispatcher finds the partitions in SQL, and gives them equal tags.
    """

    def __init__(self) -> None:
        # By backlog and priority. There are few backlogs for providers, but any number of others.
        self._for_providers: dict[Backlog, dict[int, FairQueue]] = {}
        self._others: dict[Backlog, dict[int, FairQueue]] = {}
        self._active_at: dict[Pool, float] = {}
        self._sequence = count(1)

    def add(self, partitions: Iterable[Partition]) -> None:
        for backlog, priority, account in partitions:
            queues = self._backlogs_like(backlog).setdefault(backlog, {})
            if priority not in queues:
                queues[priority] = FairQueue(backlog, priority)
            queues[priority].add(account)

    def next_backlogs(self) -> list[Backlog]:
        """The backlogs for this round: all those of providers, and the next few of the others."""
        others = list(islice(self._others, MAX_OTHER_BACKLOGS))
        for backlog in others:
            self._others[backlog] = self._others.pop(backlog)
        return [*self._for_providers, *others]

    def waiting(self) -> dict[Backlog, int]:
        """The highest priority that waits in each backlog of a provider."""
        return {backlog: min(queues) for backlog, queues in self._for_providers.items()}

    def free_slots(self, resources: Resources) -> list[int]:
        """For each priority, the slots that new jobs may take without waiting their turn."""
        kept = self._kept_slots(resources, None) if len(self._active_at) > 1 else 0
        return [
            max(0, resources.slots.free_for(priority) - (0 if priority == HIGH else kept))
            for priority in range(len(PRIORITIES))
        ]

    def plan(self, resources: Resources, read_heads: ReadHeads) -> Plan:
        """Choose the jobs to release from the backlogs that `resources` has capacities for.

        `read_heads` gives the first so many jobs of each partition.
        """
        self._note_active_pools(resources)
        queues = [
            queue
            for backlog in resources.capacities
            for queue in self._backlogs_like(backlog).get(backlog, {}).values()
        ]
        wanted = {key: n for queue in queues for key, n in self._candidates(queue, resources)}
        current = _Round(resources, wanted, read_heads(wanted) if wanted else {})

        for priority in range(len(PRIORITIES)):
            # A job in transit counts only against its own priority and lower ones, so that low
            # jobs stuck in a queue never hold up a high one.
            for job in resources.in_transit:
                options = resources.capacities.get(job.backlog)
                if options and job.priority == priority and not resources.will_fail(job):
                    (_first_fit(options, job) or options[0]).take(job)
            self._serve([queue for queue in queues if queue.priority == priority], current)

        for queue in queues:
            if not queue:
                backlogs = self._backlogs_like(queue.backlog)
                del backlogs[queue.backlog][queue.priority]
                if not backlogs[queue.backlog]:
                    del backlogs[queue.backlog]
        return current.plan

    def _serve(self, queues: list[FairQueue], current: "_Round") -> None:
        resources = current.resources
        for queue in queues:
            queue.released.append(0)
            current.drop_emptied(queue)
        while queues:
            queue = min(queues, key=lambda each: (current.slots_held(each.backlog), each.served_at))
            kept = self._kept_slots(resources, resources.pool_of(queue.backlog))
            if current.advance(queue, kept):
                queue.served_at = next(self._sequence)
            else:
                queues.remove(queue)

    def _candidates(self, queue: FairQueue, resources: Resources) -> list[tuple[Partition, int]]:
        """The partitions that could be served in this round, and how many jobs to read of each."""
        permits = sum(max(0, each.permits) for each in resources.capacities[queue.backlog])
        if not permits and queue.backlog in self._others:
            return []
        # One extra job is read, to learn whether any is left waiting.
        most = int(min(resources.slots.free_for(queue.priority), permits)) + 1
        if resources.now < queue.rate_limited_until or queue.backlog in self._others:
            most = enough = min(most, 2 * max(queue.released) + 4)
        else:  # An account with no slot goes first, and may stand behind all those that hold some.
            enough = most + len(resources.held_by_account)

        accounts, blocked = [], []
        for account in queue:
            limit = resources.max_concurrency_of(account)
            if not limit or self._would_only_wait_again(queue, account, resources):
                blocked.append(account)
            elif resources.held_by_account[account] < limit:
                accounts.append(account)
            if len(accounts) >= min(enough, MAX_ACCOUNTS) or len(blocked) > 10 * MAX_ACCOUNTS:
                break
        for account in blocked:  # The dispatcher's scan finds them again.
            queue.remove(account)
        each = min(most, max(2, 4 * most // (len(accounts) or 1)))
        return [(Partition(queue.backlog, queue.priority, account), each) for account in accounts]

    def _would_only_wait_again(self, queue: FairQueue, account: str, resources: Resources) -> bool:
        following = resources.next_backlog_of(queue.backlog, account) if self._others else None
        waiting = self._others.get(following) if following else None
        return waiting is not None and min(waiting) <= queue.priority

    def _note_active_pools(self, resources: Resources) -> None:
        pools = [*resources.held_by_pool, *map(resources.pool_of, self._for_providers)]
        self._active_at |= dict.fromkeys(filter(None, pools), resources.now)
        long_ago = resources.now - ACTIVE_FOR_S
        self._active_at = {pool: at for pool, at in self._active_at.items() if at > long_ago}

    def _kept_slots(self, resources: Resources, taker: Pool | None) -> int:
        """The free slots that are kept for pools other than `taker`: a quarter of all, at most.

        A provider that hangs would otherwise take each slot that a quick one leaves free.
        """
        if not (others := [pool for pool in self._active_at if pool != taker]) or taker == ():
            return 0
        share = sum(each.size for each in resources.slots.workers) // 4 // len(others)
        return sum(max(0, share - resources.held_by_pool[pool]) for pool in others)

    def _backlogs_like(self, backlog: Backlog) -> dict[Backlog, dict[int, FairQueue]]:
        return self._for_providers if backlog.is_for_providers else self._others


class _Round:
    """The jobs that one round has read, and its plan so far."""

    def __init__(
        self,
        resources: Resources,
        wanted: Mapping[Partition, int],
        heads: Mapping[Partition, Sequence[WaitingJob]],
    ) -> None:
        self.resources, self.plan = resources, Plan()
        self._failing = sum(map(resources.will_fail, resources.in_transit))
        self._jobs: dict[tuple[Backlog, int], dict[str, deque[WaitingJob]]] = {}
        self._has_more = {key for key, n in wanted.items() if len(heads.get(key, ())) == n}
        for key in wanted:
            self._jobs.setdefault(key[:2], {})[key.account] = deque(heads.get(key, ()))

    def slots_held(self, backlog: Backlog) -> int:
        return self.resources.held_by_pool[self.resources.pool_of(backlog)]

    def drop_emptied(self, queue: FairQueue) -> None:
        """Forget the accounts whose jobs have all been cancelled or moved."""
        jobs = self._jobs.get((queue.backlog, queue.priority), {})
        for account in [account for account in jobs if not jobs[account]]:
            queue.remove(account)
            del jobs[account]

    def advance(self, queue: FairQueue, kept_slots: int) -> bool:
        """Release the queue's next job, or pass over its account. False if nothing more can go."""
        resources, jobs = self.resources, self._jobs.get((queue.backlog, queue.priority))
        if not jobs or (target := self._queue_with_room(queue, kept_slots)) is None:
            return False
        account = min(jobs, key=lambda each: self._precedence(queue, each))
        if not jobs[account]:  # Its next job was not read. Stop, so that none overtakes it.
            return False

        job = jobs[account][0]
        among, will_fail = resources.workers_for(job), resources.will_fail(job)
        worker = resources.slots.find(target, among)
        is_at_limit = resources.held_by_account[account] >= resources.max_concurrency_of(account)
        if not worker or is_at_limit or (will_fail and self._failing >= MAX_FAILING):
            del jobs[account]
            return True
        options = resources.capacities[queue.backlog]
        if will_fail:
            self._failing += 1
        elif capacity := _first_fit(options, job):
            queue.charge(job, capacity.take(job) / resources.weight_of(account))
        elif any(each.is_worth_reserving(job) for each in options):
            self._hold_back(queue)
            return False
        else:
            del jobs[account]
            return True

        self.plan.releases.append(Release(job, target, None if among is None else worker.id))
        worker.free -= 1
        queue.released[-1] += 1
        resources.held_by_account[account] += 1
        resources.held_by_pool[resources.pool_of(queue.backlog)] += 1
        jobs[account].popleft()
        if not jobs[account] and (queue.backlog, queue.priority, account) not in self._has_more:
            queue.remove(account)
            del jobs[account]
        return True

    def _precedence(self, queue: FairQueue, account: str) -> tuple[float, tuple[float, int, str]]:
        if self.resources.now < queue.rate_limited_until:
            return 0, queue.tag(account)
        share = self.resources.held_by_account[account] / self.resources.weight_of(account)
        return share, queue.tag(account)

    def _queue_with_room(self, queue: FairQueue, kept_slots: int) -> int | None:
        """The priority whose Celery queue has a slot for this queue's next job."""
        slots, held = self.resources.slots, self.resources.held_by_pool
        if slots.free_for(queue.priority) > (0 if queue.priority == HIGH else kept_slots):
            return queue.priority
        # A provider that others have shut out of every slot borrows one of those for high jobs.
        pool = self.resources.pool_of(queue.backlog)
        is_shut_out = pool and not held[pool] and any(n for other, n in held.items() if other)
        takers = [each for each in slots.workers if queue.priority in each.priorities]
        can_spare = any(each.free_for(HIGH) > HIGH_ONLY_SLOTS // 2 for each in takers)
        return HIGH if is_shut_out and can_spare else None

    def _hold_back(self, queue: FairQueue) -> None:
        self.plan.held_back.setdefault(queue.backlog, queue.priority)
        for capacity in self.resources.capacities[queue.backlog]:
            capacity.is_reserved = True
            if capacity.permits >= 1:
                queue.rate_limited_until = self.resources.now + RATE_LIMITED_FOR_S


def _first_fit(options: Sequence[Capacity], job: WaitingJob) -> Capacity | None:
    return next((each for each in options if each.fits(job)), None)
