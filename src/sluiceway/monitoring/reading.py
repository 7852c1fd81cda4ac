"""One reading of both servers, and why each group of unfinished jobs waits."""

import time
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import dropwhile
from typing import cast

from redis import RedisError

from sluiceway.config.sections import Pool, ProviderSettings
from sluiceway.errors import Kind, Unavailable
from sluiceway.features.accounts.manage import read_budgets
from sluiceway.features.batches import store as batches
from sluiceway.features.batches.listing import BatchInfo, list_batches
from sluiceway.features.batches.store import Batch
from sluiceway.limits.gate import ProviderStates
from sluiceway.limits.limiter import LimiterState
from sluiceway.money.budgets import OVERALL, BudgetKey, BudgetState, periods_of
from sluiceway.monitoring import failures, health, stats
from sluiceway.monitoring.failures import Failures
from sluiceway.monitoring.health import Failing, Hanging
from sluiceway.monitoring.stats import Traffic
from sluiceway.queue import overrides, roster, unfinished
from sluiceway.queue.broker import QUEUES
from sluiceway.queue.controls import Controls
from sluiceway.queue.fleet import Fleet
from sluiceway.queue.gate import Explanation, Gates, Snapshot
from sluiceway.queue.services import Services
from sluiceway.queue.unfinished import JobGroup
from sluiceway.redis.cache import Statistics
from sluiceway.wiring import GATES

MAX_BUDGETS = 12
LATE_CALL_S = 30  # A call this long past its timeout is not under way: its worker is frozen.


@dataclass
class Reading:
    """What the servers said. A server that was unavailable has its error and no readings."""

    services: Services
    now: float = field(default_factory=time.time)
    sql_error: str | None = None
    groups: list[JobGroup] = field(default_factory=list)
    controls: Controls = field(default_factory=Controls)
    budgets: list[BudgetState] = field(default_factory=list)
    batches: list[BatchInfo] = field(default_factory=list)  # The open ones.
    stranded: list[Batch] = field(default_factory=list)  # No live worker has their provider.
    unreadable: list[Batch] = field(default_factory=list)  # Their provider keeps failing for them.
    traffic: dict[str, Traffic] = field(default_factory=dict)
    failures: Failures = field(default_factory=Failures)
    last_errors: dict[str, str | None] = field(default_factory=dict)
    last_call_at: float = 0
    embedded_runs: dict[str, int] = field(default_factory=dict)
    cut_off_workers: dict[str, str] = field(default_factory=dict)  # Each with its error.
    redis_error: str | None = None
    fleet: Fleet = field(default_factory=lambda: Fleet([]))
    limiters: dict[str, LimiterState] = field(default_factory=dict)
    partly_down: list[str] = field(default_factory=list)  # For only some of the workers' keys.
    unwell: dict[str, Hanging | Failing] = field(default_factory=dict)  # By provider.
    cache: Statistics | None = None
    waits: dict[JobGroup, Explanation] = field(default_factory=dict)  # Of those not running.

    @property
    def providers(self) -> dict[str, ProviderSettings | None]:
        """The workers' settings if any is running, else ours, else only the names that SQL has."""
        in_use = {name: profile.settings for name, profile in self.fleet.providers.items()}
        known = in_use or self.services.settings.providers
        seen = {
            *self.controls.paused_providers,
            *self.traffic,
            *(batch.provider for batch in self.batches),
            *(() if known else self.last_errors),
        }
        return {**known, **dict.fromkeys(sorted(seen - known.keys()))}

    @cached_property
    def ours(self) -> list[JobGroup]:
        """The groups that our workers run. An embedded run's jobs have a worker of their own."""
        return [group for group in self.groups if group.namespace == self.services.namespace]

    @cached_property
    def snapshot(self) -> Snapshot:
        return Snapshot(
            self.services,
            self.now,
            self.fleet,
            self.controls,
            {group.backlog for group in self.ours if group.stage == "backlog"},
            groups=self.ours,
            last_call_at=self.last_call_at,
            has_redis=bool(self.limiters),
        )

    @cached_property
    def served(self) -> set[int]:
        """The priorities that some worker takes, healthy or not."""
        return {QUEUES.index(queue) for worker in self.fleet.workers for queue in worker.queues}

    @cached_property
    def routes(self) -> list[list[Pool]]:
        """The workers' routes if any is running, else ours."""
        settings = self.services.settings
        ours = (settings.route(name) for name in ("default", *settings.routes))
        return [*self.fleet.routes.values()] or [*filter(None, ours)]

    def pool_mates(self, provider: str) -> list[str]:
        """The providers that share a pool with this one, and are not paused."""
        pools = (pool for route in self.routes for pool in route if provider in pool)
        names = {name for pool in pools for name in pool}
        return sorted(names - self.controls.paused_providers - {provider})

    def next_models(self, provider: str) -> list[str] | None:
        """The providers that would get this one's jobs on failover. None if no route is known."""
        if not self.routes:
            return None
        skipped, found = self.controls.failover_providers | {provider}, set[str]()
        for route in self.routes:
            later = [*dropwhile(lambda pool: provider not in pool, route)][1:]
            found.update(next(filter(None, (set(pool) - skipped for pool in later)), ()))
        return sorted(found)

    def down_cause(self, provider: str) -> Kind | None:
        """Why the provider's breaker is open, also while a call probes it."""
        limiter = self.limiters.get(provider, LimiterState(pause=0))
        if limiter.probe_in is None:
            return limiter.open_cause
        return limiter.open_cause or cast(Kind, self.last_errors.get(provider) or "unknown")

    def is_unwell(self, provider: str) -> bool:
        """Whether the provider fails every call, or hangs beyond doubt."""
        verdict = self.unwell.get(provider)
        return verdict.is_certain if isinstance(verdict, Hanging) else verdict is not None

    def waiting_for(self, provider: str) -> int:
        """Count the jobs in the backlogs of this provider."""
        waiting = (group for group in self.ours if group.stage in ("backlog", "queued"))
        return sum(each.jobs for each in waiting if provider in self.snapshot.pool_of(each.backlog))

    @property
    def calls_since(self) -> float:
        """A call that began before this time is not under way, whatever the ledger says."""
        timeouts = [settings.timeout for settings in self.providers.values() if settings]
        return self.now - max(timeouts, default=self.now) - LATE_CALL_S

    @cached_property
    def running(self) -> Counter[str]:
        """Each account's running jobs, in embedded runs too."""
        return replace(self.snapshot, groups=self.groups).running


def read(services: Services) -> Reading:
    """Read both servers. If one is unavailable, the other still answers."""
    reading = Reading(services)
    try:
        reading.now = services.db.now()
    except Unavailable as error:
        reading.sql_error = str(error)
    for step in (_read_roster, _read_sql, _read_limiters, _read_health, _explain):
        try:
            step(reading)
        except Unavailable as error:
            reading.sql_error = str(error)
        except RedisError as error:
            reading.redis_error = f"Redis is unavailable: {error}"
    return reading


def fullest_budgets(services: Services) -> list[BudgetState]:
    """The overall budgets, and those of the accounts nearest to their limit."""
    today = services.today()
    fullest = stats.fullest_budgets(services.db, today, MAX_BUDGETS)
    keys = [BudgetKey(each.scope, each.period) for each in fullest if each.scope != OVERALL]
    found = read_budgets(services, periods_of(OVERALL, today) + keys)
    always = {(OVERALL, "daily_usd"), (OVERALL, "monthly_usd")}
    return [each for each in found if each.cap is not None or (each.scope, each.span) in always]


def _read_roster(reading: Reading) -> None:
    if (services := reading.services).has_redis:
        reading.fleet = Fleet(roster.alive(services.redis, reading.now))
        reading.cache = services.cache.statistics(reading.now)


def _read_sql(reading: Reading) -> None:
    if reading.sql_error:
        return
    services, db, now = reading.services, reading.services.db, reading.now
    # The quick read is first, so that a locked table gives `Unavailable` and not a long wait.
    running = unfinished.running_groups(db, reading.calls_since)
    reading.groups = running + unfinished.waiting_groups(db)
    reading.controls = overrides.controls(db)
    reading.traffic = stats.traffic(db, now - 60)
    reading.failures = failures.read(services, now)
    reading.last_errors = stats.last_errors(db)
    reading.last_call_at = stats.last_call_at(db)
    reading.budgets = fullest_budgets(services)
    reading.batches = list_batches(db)
    ours = batches.open_in(db, services.namespace) if reading.batches else []
    for batch in (each for each in ours if each.ending != "lost"):
        if not reading.fleet.can_collect(batch.provider):
            reading.stranded.append(batch)
        elif batch.is_unreadable(now, services.settings.batches.poll):
            reading.unreadable.append(batch)
    reading.cut_off_workers = overrides.cut_off_workers(db)
    if len(reading.ours) < len(reading.groups):
        reading.embedded_runs = stats.embedded_runs(db, services.namespace)


def _read_limiters(reading: Reading) -> None:
    if reading.redis_error or not (services := reading.services).has_redis:
        return
    # Breakers and learned limits are in Redis, so they show without a provider's settings too.
    states = ProviderStates(services, reading.fleet, reading.providers)
    for name, state in states.best.items():
        # Until some other account is answered, one account's outage is all that is known.
        alone = (each for each, its in state.accounts.items() if not its.are_others_answered)
        reading.limiters[name] = states.seen_by(name, next(alone, None))
    for name, by_key in states.by_key.items():
        if len({state.probe_in is None for state in by_key.values()}) > 1:
            reading.partly_down.append(name)


def _read_health(reading: Reading) -> None:
    if reading.sql_error:
        return
    # A provider that is down or throttled is called so seldom that `last_errors` may lack it.
    throttled = {name for name, limiter in reading.limiters.items() if limiter.pause}
    suspects = [
        name
        for name in reading.providers
        if name not in reading.controls.paused_providers
        and (reading.last_errors.get(name) or reading.down_cause(name) or name in throttled)
    ]
    awaited = [name for name in suspects if reading.waiting_for(name)]
    reading.unwell = health.find(reading.services.db, suspects, awaited, reading.calls_since)


def _explain(reading: Reading) -> None:
    gates = Gates(GATES, reading.snapshot)
    reading.waits = {each: gates.explain(each) for each in reading.groups if not each.is_running}
