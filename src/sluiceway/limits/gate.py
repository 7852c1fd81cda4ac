"""The gate of the backlogs that wait for providers: their quota, a pause, or an outage's end."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache, cached_property

from redis import RedisError
from sqlalchemy import ColumnElement

from sluiceway.calls.call import BucketName
from sluiceway.calls.quota import Bucket, amounts
from sluiceway.calls.recovery import outage_may_pass
from sluiceway.config.sections import Pool, ProviderSettings
from sluiceway.limits.limiter import Limiter, LimiterState
from sluiceway.models import jobs
from sluiceway.queue.backlog import Backlog
from sluiceway.queue.fleet import Fleet, ProviderProfile, WorkerInfo
from sluiceway.queue.gate import Explanation, Gate, Move, Snapshot
from sluiceway.queue.scheduler import MIN_LOOK_AHEAD_S, Capacity, Resources, WaitingJob
from sluiceway.queue.services import Services
from sluiceway.queue.unfinished import JobGroup, first_in
from sluiceway.schemas import PRIORITIES, Reason

# In an outage, fewer jobs than this go through the workers, where the cache may answer them.
MIN_JOBS_TO_REDIRECT = 100


class Movable(Enum):
    """Which of a backlog's jobs can be moved without a worker looking at each."""

    ALL = auto()
    LOW = auto()
    LOW_OR_NO_FALLBACK = auto()


@dataclass(kw_only=True)
class QuotaCapacity(Capacity):
    """What one provider's buckets will hold when this round's jobs reach it."""

    provider: ProviderSettings
    buckets: Mapping[BucketName, Bucket]
    typical_output: float | None = None
    chosen_cap: int | None = None
    look_ahead: float = MIN_LOOK_AHEAD_S
    taken: Counter[BucketName] = field(default_factory=Counter)

    def fits(self, job: WaitingJob) -> bool:
        wanted = self._amounts(job)
        return super().fits(job) and all(
            each.level + each.rate * self.look_ahead - self.taken[name] >= each.needed(wanted[name])
            for name, each in self.buckets.items()
        )

    def take(self, job: WaitingJob) -> float:
        self.taken.update(wanted := self._amounts(job))
        seconds = [wanted[name] / bucket.rate for name, bucket in self.buckets.items()]
        return max(seconds, default=super().take(job))

    def _amounts(self, job: WaitingJob) -> Mapping[BucketName, int]:
        return amounts(
            self.provider, job.input_estimate, job.max_tokens, self.typical_output, self.chosen_cap
        )


class ProviderStates:
    """The state of some providers' limits and breakers, under each key that a worker has."""

    def __init__(self, services: Services, fleet: Fleet, names: Iterable[str]) -> None:
        def our_own(name: str) -> ProviderProfile:
            settings = services.settings.providers.get(name)
            limits, key_id = (vars(settings), settings.key_id) if settings else ({}, "")
            return ProviderProfile(limits=limits, key_id=key_id, is_free=False)

        keys = [(name, key) for name in names for key in fleet.keys_of(name) or [our_own(name)]]
        self.settings = {name: key.settings for name, key in reversed(keys)}
        self.by_key: defaultdict[str, dict[str, LimiterState]] = defaultdict(dict)
        for (name, key), state in zip(
            keys, Limiter.of(services).peek_as(keys) if keys else (), strict=True
        ):
            self.by_key[name][key.key_id] = state
        # A provider is as well as it is for the workers that have its best key.
        self.best = {name: min(each.values(), key=_illness) for name, each in self.by_key.items()}
        # The accounts that have an open breaker of their own, at any of these providers.
        self.stopped_accounts = {
            account
            for by_key in self.by_key.values()
            for state in by_key.values()
            for account in state.accounts
        }

    def seen_by(self, name: str, account: str | None) -> LimiterState:
        """The provider's state for this account, or with None, for one that has no breaker."""
        if account not in self.stopped_accounts:
            return self.best[name]
        return min((state.seen_by(account) for state in self.by_key[name].values()), key=_illness)

    def is_down(self, pool: Pool, account: str | None = None) -> bool:
        return bool(pool) and all(self.seen_by(name, account).open_cause for name in pool)


def _illness(state: LimiterState) -> tuple[bool, bool]:
    return state.open_cause is not None, state.probe_in is not None


class QuotaGate(Gate):
    kinds = ("quota", "route", "outage")

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot)
        self._emptying: set[Backlog] = set()  # Those that this round moves in bulk, for everyone.

    @cached_property
    def _providers(self) -> ProviderStates:
        names = {name for backlog in self.backlogs for name in self.snapshot.pool_of(backlog)}
        return ProviderStates(self.services, self.snapshot.fleet, names)

    # For the dispatcher

    def capacity(self, backlog: Backlog) -> Sequence[Capacity]:
        if backlog in self._emptying:  # The next round moves more, so none need visit a worker.
            return [Capacity(0)]
        pool = self.snapshot.pool_of(backlog)
        if usable := [self._capacities[name] for name in pool if name in self._capacities]:
            return usable
        # With every provider down, a job goes to a worker, which decides what becomes of it.
        return [Capacity(0 if pool and backlog.kind == "outage" else math.inf)]

    @cached_property
    def _capacities(self) -> dict[str, Capacity]:
        """Each provider's capacity, which all its backlogs share. One that is down has none."""
        look_ahead, found = self.snapshot.look_ahead, dict[str, Capacity]()
        for name, state in self._providers.best.items():
            settings = self._providers.settings[name]
            permits = (state.max_concurrency or math.inf) - (state.in_flight or 0)
            if state.probe_in is not None:
                permits = min(permits, 1)
            if name in self.snapshot.controls.paused_providers:
                found[name] = Capacity(0)
            elif not state.open_cause:
                found[name] = QuotaCapacity(
                    0 if state.pause > look_ahead else permits,
                    provider=settings,
                    buckets=state.buckets,
                    typical_output=state.typical_output,
                    chosen_cap=state.chosen_cap,
                    look_ahead=look_ahead,
                )
        return found

    def restrict(self, resources: Resources) -> None:
        providers, will_fail = self._providers, resources.will_fail
        workers_for, probes = cache(self._workers_for), set[tuple[Backlog, str]]()

        def workers_for_job(job: WaitingJob) -> list[str] | None:
            if job.account not in providers.stopped_accounts:
                return workers_for(job.backlog, job.route, None)
            if job.backlog.kind == "outage":
                # The account's jobs stay until its breaker may be probed, and then one job goes.
                pool = self.snapshot.pool_of(job.backlog)
                states = [providers.seen_by(name, job.account) for name in pool]
                if states and all(state.probe_in is not None for state in states):
                    if providers.is_down(pool, job.account) or (job.backlog, job.account) in probes:
                        return []
                    probes.add((job.backlog, job.account))
            return workers_for(job.backlog, job.route, job.account)

        def is_stopped(job: WaitingJob) -> bool:
            """Whether its account's breakers will turn it away, so that it needs no quota."""
            if job.account not in providers.stopped_accounts:
                return False
            pool = self.snapshot.pool_of(job.backlog)
            is_paused = not self.snapshot.controls.paused_providers.isdisjoint(pool)
            return providers.is_down(pool, job.account) and not is_paused

        resources.workers_for = workers_for_job
        resources.will_fail = lambda job: will_fail(job) or is_stopped(job)

    def _workers_for(self, backlog: Backlog, route: str, account: str | None) -> list[str] | None:
        """Return the ids of the workers that can run such a job, or None if all can, or none."""
        pool, providers = self.snapshot.pool_of(backlog), self._providers
        workers = self.snapshot.fleet.workers

        def has_usable_key(worker: WorkerInfo) -> bool:
            states = (
                providers.by_key[name][worker.providers[name].key_id]
                for name in pool
                if name in worker.providers
            )
            return any(not state.seen_by(account).open_cause for state in states)

        needs_key = bool(pool) and not providers.is_down(pool, account)
        able = [w.id for w in workers if route in w.routes and (not needs_key or has_usable_key(w))]
        return able if 0 < len(able) < len(workers) else None

    def note_held_back(self, held_back: Mapping[Backlog, int]) -> None:
        """Tell the limiter who waits for each provider, so that new jobs queue behind them."""
        waiting: dict[str, int | None] = dict.fromkeys(self._providers.best)
        for backlog, priority in sorted(held_back.items(), key=lambda each: -each[1]):
            if backlog.kind != "outage":
                waiting |= dict.fromkeys(self.snapshot.pool_of(backlog), priority)
        if not waiting:
            return
        limiter, seconds = Limiter.of(self.services), max(1, self.snapshot.look_ahead)
        limiter.mark_backlogs(waiting, seconds)
        awaited = (name for name, priority in waiting.items() if priority is not None)
        if full := list(filter(self._is_full, awaited)):
            limiter.mark_full(full, seconds)

    def _is_full(self, name: str) -> bool:
        """Whether the provider's learned concurrency, and nothing else, left it with no permit."""
        state, capacity = self._providers.best[name], self._capacities.get(name)
        if not state.learned_from or state.pause or state.probe_in is not None:
            return False
        return isinstance(capacity, QuotaCapacity) and capacity.permits < 1

    def redirect(self, backlog: Backlog) -> list[Move] | None:
        """Send jobs whose providers are out to where a worker would send them, but in bulk."""
        if backlog.kind == "outage":
            return None
        pool, controls = self.snapshot.pool_of(backlog), self.snapshot.controls
        fails_over = bool(pool) and controls.failover_providers.issuperset(pool)
        providers, is_paused = self._providers, not controls.paused_providers.isdisjoint(pool)
        if fails_over or (providers.is_down(pool) and not is_paused):
            if moves := self._moves(backlog, None, fails_over):
                self._emptying.add(backlog)
            return moves
        accounts = [each for each in providers.stopped_accounts if providers.is_down(pool, each)]
        if is_paused or not accounts:
            return None
        return [move for account in accounts for move in self._moves(backlog, account)]

    def _moves(self, backlog: Backlog, account: str | None, fails_over: bool = False) -> list[Move]:
        """Find where a backlog's jobs should go: one account's, or with None, all."""
        pool, moves = self.snapshot.pool_of(backlog), []
        destinations = self._destinations(pool, account, is_down=not fails_over)
        for (target, movable, wait), routes in destinations.items():
            job_ids = self._find_movable(backlog, account, routes, movable)
            if len(job_ids) >= (1 if fails_over else MIN_JOBS_TO_REDIRECT):
                moves.append(Move(job_ids, target, self.snapshot.now + wait if wait else None))
        return moves

    @cached_property
    def _all_providers(self) -> ProviderStates:
        return ProviderStates(self.services, self.snapshot.fleet, self.snapshot.fleet.providers)

    def _destinations(
        self, pool: Pool, account: str | None, is_down: bool
    ) -> dict[tuple[Backlog, Movable, float], list[str]]:
        """Group this pool's routes by (target backlog, movable jobs, seconds to wait)."""
        fleet, providers, found = self.snapshot.fleet, self._all_providers, defaultdict(list)
        for route, pools in fleet.routes.items():
            called = [each for each in pools if not fleet.is_offline(each)]
            if pool not in called:
                continue
            rest = called[called.index(pool) :]
            if up := next(
                (each for each in rest[1:] if not providers.is_down(each, account)), None
            ):
                found[Backlog.of("quota", *up), Movable.ALL, 0.0].append(route)
            elif is_down and (outage := self._outage(route, rest, account)):
                found[outage].append(route)
        return found

    def _outage(
        self, route: str, pools: list[Pool], account: str | None
    ) -> tuple[Backlog, Movable, float] | None:
        """Return where and how long a route's jobs wait for these pools to come back, if at all."""
        providers = self._all_providers
        states = {name: providers.seen_by(name, account) for pool in pools for name in pool}

        def awaited(is_low: bool) -> list[str]:
            return [
                name
                for name, each in states.items()
                if each.open_cause and outage_may_pass(each.open_cause, each.has_answered, is_low)
            ]

        names = awaited(is_low=True)
        if not (wait := max((providers.settings[name].max_outage for name in names), default=0)):
            return None
        has_fallback = self.snapshot.fleet.has_fallback(route, self.services.settings.cache)
        only_low = awaited(is_low=False) != names or has_fallback
        movable = Movable.LOW if only_low else Movable.LOW_OR_NO_FALLBACK
        return Backlog.of("outage", *names), movable, wait

    def _find_movable(
        self, backlog: Backlog, account: str | None, routes: list[str], movable: Movable
    ) -> list[str]:
        would_wait = jobs.c.priority == PRIORITIES.index("low")
        if movable is Movable.LOW_OR_NO_FALLBACK:
            would_wait |= ~jobs.c.has_fallback
        conditions: list[ColumnElement[bool]] = [jobs.c.route.in_(routes)]
        if movable is not Movable.ALL:
            conditions += [would_wait, jobs.c.retry_state.is_(None)]
        if account is not None:
            conditions.append(jobs.c.account == account)
        return first_in(self.services.db, self.services.namespace, backlog, *conditions)

    # For observers

    def explain(self, group: JobGroup) -> Explanation | None:
        return self._explanations.get((group.backlog, self._stopped_account(group)))

    def _stopped_account(self, group: JobGroup) -> str | None:
        """The group's account if it has a breaker of its own. All others wait for the same."""
        has_breaker = self._is_readable and group.account in self._providers.stopped_accounts
        return group.account if has_breaker else None

    @cached_property
    def _explanations(self) -> dict[tuple[Backlog, str | None], Explanation | None]:
        waiting = defaultdict(list)
        for group in self.snapshot.groups:
            if group.stage == "backlog" and group.backlog.kind in self.kinds:
                waiting[group.backlog, self._stopped_account(group)].append(group)
        return {key: self._explain_pool(key[0], groups) for key, groups in waiting.items()}

    def _explain_pool(self, backlog: Backlog, groups: list[JobGroup]) -> Explanation | None:
        """Jobs wait for a pool only if each of its providers is a cause. The paces add up."""
        # With no worker and no settings, the backlog's name is all that is known of its providers.
        pool = self.snapshot.pool_of(backlog) or backlog.subjects
        causes = [each for name in pool if (each := self._explain_provider(name, groups))]
        if not causes or len(causes) < len(pool):
            return None
        return max(causes, key=lambda each: each.jobs_a_second or 0)._replace(
            holds_back=all(each.holds_back for each in causes),
            jobs_a_second=sum(each.jobs_a_second or 0 for each in causes) or None,
        )

    def _explain_provider(self, name: str, groups: list[JobGroup]) -> Explanation | None:
        if name in self.snapshot.controls.paused_providers:
            return Explanation("paused", f"{name} to be resumed")
        if not self._is_readable or name not in self._providers.best:
            return None
        state = self._providers.seen_by(name, groups[0].account)
        settings = self._providers.settings[name]
        if state.open_cause or state.probe_in is not None:
            is_shut = bool(state.open_cause) or self.snapshot.has_calls_under_way
            return Explanation("outage", f"{name} to come back", is_shut)
        if state.pause:
            return Explanation(
                "rate_limit", f"the end of a 429's pause at {name}", seconds=state.pause
            )
        if (state.in_flight or 0) >= (state.max_concurrency or math.inf):
            limit = "learned concurrency" if state.learned_from else "max_concurrency"
            return Explanation("max_concurrency", f"the {limit} of {name}")
        return _explain_buckets(name, settings, state, groups)

    @cached_property
    def _is_readable(self) -> bool:
        """Whether Redis has given the providers' states."""
        with suppress(RedisError):
            return self.snapshot.has_redis and bool(self._providers.best)
        return False


def _explain_buckets(
    name: str, settings: ProviderSettings, state: LimiterState, groups: list[JobGroup]
) -> Explanation | None:
    """Name the slowest of the buckets that are low now, or that these jobs would empty."""
    count = sum(group.jobs for group in groups)
    cap = max(settings.cap_for(group.max_tokens, state.chosen_cap) for group in groups)
    mean = sum(group.mean_input * group.jobs for group in groups) / count
    typical = amounts(settings, round(mean), cap, state.typical_output)
    largest = amounts(settings, max(g.most_input for g in groups), cap, state.typical_output)
    low = {
        limit
        for limit, bucket in state.buckets.items()
        if bucket.level < bucket.needed(max(largest[limit], bucket.capacity / 2))
    }
    paces = {
        limit: bucket.rate / (typical[limit] or 1)
        for limit, bucket in state.buckets.items()
        if limit in low or bucket.level < count * typical[limit]
    }
    if not paces:
        return None
    slowest = min(paces, key=paces.__getitem__)
    reason: Reason = "rpm" if slowest == "rpm" else "tpm"
    words = f"the {'request' if slowest == 'rpm' else 'token'} quota of {name}"
    return Explanation(reason, words, bool(low), paces[slowest])
