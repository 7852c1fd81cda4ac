"""Gates. Each reason why a job can wait has one, which is kept with its feature.

A gate answers the dispatcher's question of how many jobs may go, and the question of why the others
wait, for `job.info()`, `status` and the dashboard alike. The dispatcher's answer is only an
estimate: the test that counts is made by the worker, when it takes the call's permit and hold or
runs a feature's `check`.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple, cast

from sluiceway.config.sections import Pool
from sluiceway.queue.backlog import ISOLATION, Backlog
from sluiceway.queue.broker import QUEUES
from sluiceway.queue.controls import Controls
from sluiceway.queue.fleet import Fleet, WorkerInfo
from sluiceway.queue.scheduler import MIN_LOOK_AHEAD_S, Capacity, Resources
from sluiceway.queue.services import Services
from sluiceway.queue.unfinished import JobGroup
from sluiceway.schemas import Reason

QUIET_S = 10  # With no call for this long, busy slots no longer explain a wait.
ASLEEP = {
    "countdown": "a countdown",
    "backoff": "a retry",
    "budget": "the budget's next period",
    "caller": "a caller who has gone to send the request again",
}


@dataclass
class Snapshot:
    """The system at one moment, as the dispatcher or an observer has read it."""

    services: Services
    now: float
    fleet: Fleet
    controls: Controls
    backlogs: Collection[Backlog]  # Those that the gates will be asked about.
    # The dispatcher fills these in.
    slots_held: Counter[Backlog] = field(default_factory=Counter)
    spent_budgets: frozenset[str] = frozenset()  # Their scopes.
    look_ahead: float = MIN_LOOK_AHEAD_S
    # An observer fills these in.
    groups: Sequence[JobGroup] = ()  # The unfinished jobs that these workers run.
    last_call_at: float = 0
    has_redis: bool = True
    _pools: dict[Backlog, Pool] = field(default_factory=dict)

    def pool_of(self, backlog: Backlog) -> Pool:
        """Return a backlog's providers, as the workers know them or else as our settings do."""
        if backlog not in self._pools:  # It is asked for once for each of thousands of accounts.
            fleet, settings = self.fleet, self.services.settings
            in_use = backlog.pool(fleet.routes.get, fleet.providers)
            is_known = in_use or fleet.workers
            self._pools[backlog] = (
                in_use if is_known else backlog.pool(settings.route, settings.providers)
            )
        return self._pools[backlog]

    def workers_for(self, priority: int, route: str) -> list[WorkerInfo]:
        """Return the healthy workers that can run such a job."""
        healthy = (worker for worker in self.fleet.workers if not worker.problem)
        return [
            each for each in healthy if QUEUES[priority] in each.queues and route in each.routes
        ]

    @cached_property
    def has_calls_under_way(self) -> bool:
        return any(group.stage == "calling" for group in self.groups)

    @cached_property
    def running(self) -> Counter[str]:
        """Each account's running jobs."""
        running: Counter[str] = Counter()
        for group in self.groups:
            running[group.account] += group.jobs if group.is_running else 0
        return running


class Explanation(NamedTuple):
    """What some jobs wait for, and how fast or when that lets them go, if it is known."""

    reason: Reason
    words: str  # They follow "waiting for".
    holds_back: bool = True  # If not, the first of the jobs could run now, and may be stuck.
    jobs_a_second: float | None = None
    seconds: float | None = None
    in_full: str | None = None  # Longer words, for one job shown apart from its account or batch.


ITS_TURN = Explanation("turn", "its turn", holds_back=False)
NO_WORKER = Explanation("turn", "a worker", holds_back=False)


class Move(NamedTuple):
    """Jobs to put in another backlog: with `until`, to wait out an outage there."""

    job_ids: list[str]
    to: Backlog
    until: float | None = None


class Gate:
    """The gate of some kinds of backlog. One is made for each snapshot, so it may cache its reads.

    This base class lets every job go.
    """

    kinds: ClassVar[Collection[str]] = ()
    is_dispatched: ClassVar[bool] = True  # If not, its feature takes the jobs out of the backlog.

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self.services = snapshot, snapshot.services

    @cached_property
    def backlogs(self) -> list[Backlog]:
        """Those of the snapshot's backlogs that are this gate's, so it can read for all at once."""
        return [backlog for backlog in self.snapshot.backlogs if backlog.kind in self.kinds]

    def capacity(self, backlog: Backlog) -> Sequence[Capacity]:
        """Say how many of its backlog's jobs may go. A job needs any one of the capacities."""
        return [Capacity()]

    def explain(self, group: JobGroup) -> Explanation | None:
        """Say why these jobs, of any backlog, wait. None if this gate has no part in it."""
        return None

    def restrict(self, resources: Resources) -> None:
        """Give the scheduler the rules that reach beyond this gate's own backlogs."""

    def redirect(self, backlog: Backlog) -> list[Move] | None:
        """Find jobs that should wait elsewhere. None if there was no cause to look for any."""
        return None

    def note_held_back(self, held_back: Mapping[Backlog, int]) -> None:
        """Learn which backlogs ran out of capacity, and the highest priority left in each."""


class IsolationGate(Gate):
    """Lets jobs that are suspected of crashing workers run one to a worker."""

    kinds = (ISOLATION.kind,)

    def capacity(self, backlog: Backlog) -> Sequence[Capacity]:
        return [Capacity(len(self.snapshot.fleet.workers) - self.snapshot.slots_held[backlog])]

    def explain(self, group: JobGroup) -> Explanation | None:
        if group.backlog != ISOLATION:
            return None
        return Explanation("turn", "a worker to itself", self.snapshot.has_calls_under_way)


class Gates:
    """All the gates, for one snapshot."""

    def __init__(self, classes: Sequence[type[Gate]], snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.all = [each(snapshot) for each in classes]
        self._by_kind = {kind: gate for gate in self.all for kind in gate.kinds}
        self._for_slots: dict[tuple[int, str], Explanation | None] = {}

    def of(self, backlog: Backlog) -> Gate:
        return self._by_kind.get(backlog.kind) or Gate(self._snapshot)

    def explain(self, group: JobGroup) -> Explanation:
        """Say why these jobs, which are not running, wait.

        A gate that is shut comes first, then the want of any worker, then a gate that lets jobs
        through slowly, and then busy slots.
        """
        snapshot = self._snapshot
        if group.stage in ASLEEP:
            is_early = (group.first_due or 0) > snapshot.now
            left = max(0, (group.last_due or 0) - snapshot.now)
            return Explanation(cast(Reason, group.stage), ASLEEP[group.stage], is_early, None, left)
        if group.namespace != snapshot.services.namespace:
            return Explanation("turn", "its embedded run")
        gates = self.all if group.stage == "backlog" else ()
        found = [explanation for gate in gates if (explanation := gate.explain(group))]
        holding = [each for each in found if each.holds_back]
        if shut := next((each for each in holding if each.jobs_a_second is None), None):
            return shut
        if (key := (group.priority, group.route)) not in self._for_slots:
            self._for_slots[key] = self._explain_slots(*key)
        slots = self._for_slots[key]
        return next(
            filter(None, [slots if slots is NO_WORKER else None, *holding, slots, *found]), ITS_TURN
        )

    def _explain_slots(self, priority: int, route: str) -> Explanation | None:
        snapshot = self._snapshot
        if not (able := snapshot.workers_for(priority, route)):
            return NO_WORKER
        # Over half counts as full: the dispatcher keeps up to a quarter free, and heartbeats lag.
        if 2 * sum(each.running for each in able) <= sum(each.slots for each in able):
            return None
        is_working = snapshot.has_calls_under_way or snapshot.now - snapshot.last_call_at < QUIET_S
        return Explanation("turn", "a free slot", is_working)
