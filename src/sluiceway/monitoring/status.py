"""One snapshot of the whole system, for `status`, `doctor`, the dashboard and the metrics.

Its fields are the keys of `sluiceway status --json`.
"""

import threading
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from typing import Any, Literal, TypeVar

from pydantic import computed_field

from sluiceway.calls.concurrency import Source
from sluiceway.errors import Kind
from sluiceway.features.batches.listing import BatchInfo
from sluiceway.limits.limiter import LimiterState
from sluiceway.money.budgets import BudgetState
from sluiceway.monitoring import diagnosis
from sluiceway.monitoring.reading import Reading, read
from sluiceway.monitoring.stats import Traffic
from sluiceway.queue.backlog import Backlog
from sluiceway.queue.gate import Explanation
from sluiceway.queue.services import Services
from sluiceway.queue.unfinished import JobGroup
from sluiceway.redis.cache import Statistics
from sluiceway.schemas import PRIORITIES, FrozenModel, Priority, Reason, Usd
from sluiceway.units import to_usd

Value = TypeVar("Value")

LOOK_AGAIN_S = 0.5
FRESH_S = 1.5
REST_FACTOR = 4  # A slow read is kept this many times as long as it took, to spare the database.
MAX_KEPT = 100


class WorkerStatus(FrozenModel):
    name: str
    queues: list[str]
    slots: int
    running: int
    problem: str | None  # Why it takes no jobs.


class QueueStatus(FrozenModel):
    depth: int
    running: int
    oldest_seconds: float | None


@dataclass(slots=True)  # There may be thousands, and a model takes far longer to build.
class AccountBacklog:
    """An account's waiting jobs. The reason and `seconds` to go are those of most of them."""

    account: str
    waiting: int
    oldest_seconds: float
    reason: Reason
    why: str
    seconds: float | None


_CONCURRENCY_SOURCES = {
    "start": " (to begin with)",
    "gauges": " (learned from its gauges)",
    "timing": " (learned from its calls' timing)",
    "refusals": " (learned from its refusals)",
    "timeouts": " (learned from timeouts)",
}


class ProviderStatus(FrozenModel):
    state: Literal["up", "throttled", "down", "paused", "unknown"]
    cause: str | None
    paused: bool
    failover: bool  # It is paused, and routes skip it.
    next_models: list[str] | None  # Where its jobs go on failover. None if no route is known.
    pause_effect: str | None  # While it is paused, a sentence on what its jobs do.
    breaker: Literal["open", "closed"] | None
    next_try_seconds: float | None
    rpm: float | None
    tpm: float | None
    input_tpm: float | None
    output_tpm: float | None
    max_concurrency: int | None
    concurrency_source: Literal["settings", Source] | None
    in_flight: int | None
    last_minute: Traffic | None
    quota_used: float | None  # Of its scarcest limit.
    waiting: int

    @property
    def limits(self) -> str:
        units = {"rpm": self.rpm, "tpm": self.tpm, "input tpm": self.input_tpm}
        at_once = f"at once{_CONCURRENCY_SOURCES.get(self.concurrency_source or '', '')}"
        units |= {"output tpm": self.output_tpm, at_once: self.max_concurrency}
        return ", ".join(f"{limit:,.10g} {unit}" for unit, limit in units.items() if limit)


class BudgetStatus(FrozenModel):
    scope: str
    period: str
    limit_usd: Usd | None
    cost_usd: Usd
    uncertain_usd: Usd
    held_usd: Usd


class CacheStatus(FrozenModel):
    entries: int
    hits: int
    misses: int
    hit_rate: float | None


class Status(FrozenModel):
    """A part is None or empty if the server that knows it is unavailable."""

    problems: list[str]  # Why work is stuck, each with its fix.
    warnings: list[diagnosis.Notice]
    workers: list[WorkerStatus] | None
    embedded_runs: dict[str, int]  # With their running jobs.
    queues: dict[Priority, QueueStatus] | None
    failed_jobs: dict[Kind, int]  # Of the last ten minutes, the commonest cause first.
    accounts: list[AccountBacklog]  # The longest backlog first.
    providers: dict[str, ProviderStatus]
    batches: list[BatchInfo]  # The open ones.
    budgets: list[BudgetStatus] | None
    cache: CacheStatus | None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        return not self.problems


@dataclass
class _Kept:
    lock: threading.Lock = field(default_factory=threading.Lock)
    until: float = 0
    value: Any = None


class Memo:
    """Shares one read among all who ask at about the same time."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, _Kept] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, read: Callable[[], Value], seconds: float = FRESH_S) -> Value:
        with self._lock:
            kept = self._kept[key] = self._kept.pop(key, _Kept())  # Now the last to be dropped.
            if len(self._kept) > MAX_KEPT:
                del self._kept[next(iter(self._kept))]
        with kept.lock:
            if (started := time.monotonic()) >= kept.until:
                kept.value, ended = read(), time.monotonic()
                kept.until = ended + max(seconds, min(30, REST_FACTOR * (ended - started)))
            value: Value = kept.value
            return value

    def clear(self) -> None:
        with self._lock:
            self._kept.clear()


class Monitor:
    """Takes snapshots. It takes two, some seconds apart, to show that work does not move."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._stalls = diagnosis.StallDetector()

    def look(self) -> tuple[Status, Reading]:
        reading = read(self._services)
        return _status(reading, self._stalls.stalled(reading)), reading

    def diagnose(self) -> Status:
        """Read the status. If jobs could be running and are not, watch a few seconds more."""
        status, first = self.look()
        while status.ok and self._stalls.suspected_since == first.now:
            time.sleep(LOOK_AGAIN_S)
            status, _ = self.look()
        return status


def _status(reading: Reading, stalled: list[JobGroup]) -> Status:
    has_sql = not reading.sql_error
    return Status(
        problems=diagnosis.problems(reading, stalled),
        warnings=list(diagnosis.warnings(reading)),
        workers=None if reading.redis_error else _workers(reading),
        embedded_runs=reading.embedded_runs,
        queues=_queues(reading) if has_sql else None,
        failed_jobs=reading.failures.by_cause,
        accounts=_accounts(reading),
        providers={name: _provider(reading, name) for name in reading.providers},
        batches=reading.batches,
        budgets=[_budget(each) for each in reading.budgets] if has_sql else None,
        cache=reading.cache and _cache(reading.cache),
    )


def _workers(reading: Reading) -> list[WorkerStatus]:
    return [
        WorkerStatus(
            name=worker.name,
            queues=[queue.removeprefix("sluiceway.") for queue in worker.queues],
            slots=worker.slots,
            running=worker.running,
            problem=worker.problem,
        )
        for worker in reading.fleet.workers
    ]


def _queues(reading: Reading) -> dict[Priority, QueueStatus]:
    queues = {}
    for rank, priority in enumerate(PRIORITIES):
        groups = [group for group in reading.groups if group.priority == rank]
        waiting = [group for group in groups if not group.is_running]
        queues[priority] = QueueStatus(
            depth=sum(group.jobs for group in waiting),
            running=sum(group.jobs for group in groups if group.is_running),
            oldest_seconds=_age(reading, waiting) if waiting else None,
        )
    return queues


def _accounts(reading: Reading) -> list[AccountBacklog]:
    by_account = defaultdict(list)
    for group in reading.waits:
        by_account[group.account].append(group)
    seconds_for, found = _Forecast(reading).seconds_for, []
    for account, groups in by_account.items():
        largest = max(groups, key=lambda group: group.jobs)
        wait = reading.waits[largest]
        found.append(
            AccountBacklog(
                account=account,
                waiting=sum(group.jobs for group in groups),
                oldest_seconds=_age(reading, groups),
                reason=wait.reason,
                why=wait.words,
                seconds=seconds_for(largest, wait),
            )
        )
    return sorted(found, key=lambda each: (-each.waiting, each.account))


class _Forecast:
    """When an account's last waiting job will start, if accounts share evenly and no more come."""

    def __init__(self, reading: Reading) -> None:
        self._counts: defaultdict[tuple[Backlog, int], Counter[str]] = defaultdict(Counter)
        for group, wait in reading.waits.items():
            if wait.seconds is None and wait.reason != "paused":
                self._counts[group.backlog, group.priority][group.account] += group.jobs
        self._sizes = {key: sorted(counts.values()) for key, counts in self._counts.items()}
        self._sums = {key: [0, *accumulate(sizes)] for key, sizes in self._sizes.items()}
        calls = Counter({name: traffic.calls for name, traffic in reading.traffic.items()})
        self._recent_rates = {
            backlog: sum(calls[name] for name in reading.snapshot.pool_of(backlog)) / 60
            for backlog, _ in self._counts
        }

    def seconds_for(self, group: JobGroup, wait: Explanation) -> float | None:
        if wait.seconds is not None:
            return round(wait.seconds, 1)
        key = (group.backlog, group.priority)
        rate = self._recent_rates[group.backlog] if wait.reason == "turn" else wait.jobs_a_second
        if not rate:
            return None
        # Shorter backlogs end first. Of the longer ones, as many jobs go as of this one.
        own, sizes = self._counts[key][group.account], self._sizes[key]
        shorter = bisect_left(sizes, own)
        ahead = self._sums[key][shorter] + own * (len(sizes) - shorter)
        ahead += sum(
            self._sums.get((group.backlog, rank), [0])[-1] for rank in range(group.priority)
        )
        return round(ahead / rate, 1)


def _provider(reading: Reading, name: str) -> ProviderStatus:
    settings, is_known = reading.providers[name], name in reading.limiters
    limiter = reading.limiters.get(name, LimiterState(pause=0))
    is_paused = name in reading.controls.paused_providers
    is_down = reading.down_cause(name) or reading.is_unwell(name)
    state = "down" if is_down else "throttled" if limiter.pause else "up"
    limits = {
        limit: round(60 * limiter.buckets[limit].rate, 1)
        if limit in limiter.buckets
        else settings and getattr(settings, limit)
        for limit in ("rpm", "tpm", "input_tpm", "output_tpm")
    }
    # Without the database no call starts, and we cannot tell whether the provider is paused.
    is_state_known = is_known and not reading.sql_error
    max_concurrency = limiter.max_concurrency or (settings and settings.max_concurrency)
    return ProviderStatus(
        state="paused" if is_paused else state if is_state_known else "unknown",
        cause=limiter.open_cause or reading.last_errors.get(name),
        paused=is_paused,
        failover=name in reading.controls.failover_providers,
        next_models=reading.next_models(name),
        pause_effect=diagnosis.pause_effect(reading, name) if is_paused else None,
        breaker=("closed" if limiter.probe_in is None else "open") if is_known else None,
        next_try_seconds=round(limiter.probe_in or limiter.pause, 1) or None,
        **limits,
        max_concurrency=max_concurrency,
        concurrency_source=limiter.learned_from or ("settings" if max_concurrency else None),
        in_flight=limiter.in_flight,
        last_minute=None if reading.sql_error else reading.traffic.get(name, Traffic()),
        quota_used=_quota_used(reading, name),
        waiting=reading.waiting_for(name),
    )


def _quota_used(reading: Reading, name: str) -> float | None:
    """Return the share of the provider's scarcest limit that the last minute's calls took.

    While jobs wait for its quota, that is all of it.
    """
    if name not in reading.limiters or not (buckets := reading.limiters[name].buckets):
        return None
    paced = {
        group.backlog
        for group, wait in reading.waits.items()
        if wait.jobs_a_second and wait.holds_back
    }
    is_awaited = any(name in reading.snapshot.pool_of(backlog) for backlog in paced)
    if is_awaited and not reading.down_cause(name):
        return 1
    traffic = reading.traffic.get(name, Traffic())
    used = {"rpm": traffic.calls, "tpm": traffic.tokens}
    shares = [
        used[limit] / (60 * bucket.rate) if limit in used else 1 - bucket.level / bucket.capacity
        for limit, bucket in buckets.items()
    ]
    return round(min(1, max(shares)), 3)


def _age(reading: Reading, groups: list[JobGroup]) -> float:
    return round(max(0, reading.now - min(group.oldest for group in groups)), 1)


def _cache(cache: Statistics) -> CacheStatus:
    lookups = cache.hits + cache.misses
    return CacheStatus(
        **asdict(cache), hit_rate=round(cache.hits / lookups, 4) if lookups else None
    )


def _budget(budget: BudgetState) -> BudgetStatus:
    return BudgetStatus(
        scope=budget.scope,
        period=budget.period,
        limit_usd=None if budget.cap is None else to_usd(budget.cap),
        cost_usd=to_usd(budget.spent),
        uncertain_usd=to_usd(budget.uncertain),
        held_usd=to_usd(budget.held),
    )
