"""Judging whether work is stuck, and naming the likely cause.

Work is stuck if it could run and does not move. That needs no list of causes, so it also catches
those that nobody has thought of. Jobs that wait for something that a gate can name, such
as quota, a pause or a countdown, are not stuck, however long they wait.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from redis import ResponseError

from sluiceway.calls.recovery import DEAD_KEY
from sluiceway.features.batches.gate import STOPPED_MANAGER
from sluiceway.formatting import counted, duration
from sluiceway.limits.limiter import AccountBreaker
from sluiceway.money.budgets import TOTAL, BudgetState
from sluiceway.monitoring import stats
from sluiceway.monitoring.failures import RECENT_S, by_cause
from sluiceway.monitoring.health import Failing
from sluiceway.monitoring.reading import Reading
from sluiceway.queue import roster
from sluiceway.queue.backlog import Backlog
from sluiceway.queue.gate import QUIET_S
from sluiceway.queue.unfinished import JobGroup
from sluiceway.schemas import PRIORITIES, Json

CONFIRM_S = 5  # How long ready jobs are watched. It is longer than a heartbeat and an election.
ABANDONED_AFTER_LEASES = 4  # A live worker recovers a job within two.
REDIS_NEARLY_FULL = 0.9
MANY_FAILED_CALLS = 0.25  # Of a provider's calls in the last minute.
MAX_NAMED = 3  # Of the budgets or accounts in warnings of one kind.


@dataclass(frozen=True)
class Notice:
    subject: str
    message: str


class _Suspicion(NamedTuple):
    since: float
    heads: frozenset[tuple[str, float]]  # Each account, and the time that marks its first job.


class StallDetector:
    """Compares each reading with the earlier ones, to find the jobs that could run and do not."""

    def __init__(self) -> None:
        self._suspicions: dict[tuple[Backlog, int], _Suspicion] = {}  # By backlog and priority.

    @property
    def suspected_since(self) -> float | None:
        return min((each.since for each in self._suspicions.values()), default=None)

    def stalled(self, reading: Reading) -> list[JobGroup]:
        ready = defaultdict(list)
        for group in _ready(reading):
            ready[group.backlog, group.priority].append(group)
        earlier, self._suspicions, stalled = self._suspicions, {}, []
        for key, groups in ready.items():
            firsts: dict[str, float] = {}
            for group in sorted(groups, key=_ready_since, reverse=True):
                firsts[group.account] = _ready_since(group)
            suspicion = _Suspicion(reading.now, frozenset(firsts.items()))
            if key in earlier and earlier[key].heads <= suspicion.heads:
                suspicion = earlier[key]
            self._suspicions[key] = suspicion
            if reading.now - suspicion.since >= CONFIRM_S:
                stalled += groups
        return stalled


def problems(reading: Reading, stalled: list[JobGroup]) -> list[str]:
    """Why work is stuck, each with its fix."""
    if errors := [error for error in (reading.sql_error, reading.redis_error) if error]:
        return errors
    services, found = reading.services, []
    start = "start `sluiceway worker`" if services.settings.redis_url else "start `sluiceway dev`"
    for name in reading.providers:
        if reading.down_cause(name) in DEAD_KEY and (count := reading.waiting_for(name)):
            found.append(_dead_key(reading, name, f", and {counted(count, 'job')} must wait"))
        elif reading.is_unwell(name):
            found.append(_unwell(reading, name))

    waiting = {group.priority for group in reading.ours if group in reading.waits}
    unserved = sorted(waiting - reading.served)
    fix = f". {next(_sick_workers(reading))}" if reading.cut_off_workers else f": {start}"
    found += [f"The {PRIORITIES[each]} queue has jobs and no worker{fix}" for each in unserved]

    long_ago = reading.now - ABANDONED_AFTER_LEASES * services.settings.worker.lease
    if count := stats.count_abandoned(services.db, services.namespace, long_ago):
        fix = "read the workers' logs" if reading.fleet.workers else start
        found.append(f"Silent workers still hold {count:,} of the jobs: {fix}")

    found += [
        f"No worker can collect the batch {batch.id}: {start} with the provider {batch.provider} "
        f"in its settings, or give it up with `sluiceway batches --abandon {batch.id}`"
        for batch in reading.stranded
    ]
    found += [
        f"A batch of {batch.provider} cannot be read ({batch.error_kind}): `sluiceway batches` "
        f"shows the error, and `sluiceway batches --abandon {batch.id}` gives it up"
        for batch in reading.unreadable
    ]

    if stalled:
        count, cause = sum(group.jobs for group in stalled), _likely_cause(reading, stalled)
        found.append(f"{counted(count, 'job')} could run, and none has moved. {cause}")
    return found


def warnings(reading: Reading) -> Iterator[Notice]:
    """What an operator should know of, although it has not stopped the pool."""
    yield from (Notice("workers", message) for message in _sick_workers(reading))
    for name in reading.providers:
        if message := _provider_warning(reading, name):
            yield Notice(f"provider {name}", message)
        for account, breaker in _stopped_accounts(reading, name):
            yield Notice(
                f"provider {name}",
                f"The provider {name} fails the calls of the account {account!r} "
                f"({breaker.cause}) and answers others: only that account's breaker is open",
            )
    yield from (Notice("budget", message) for message in _budget_warnings(reading))
    yield from (Notice("jobs", message) for message in _job_warnings(reading))


def pause_effect(reading: Reading, name: str) -> str:
    """Say what the jobs of a paused provider do."""
    if mates := reading.pool_mates(name):
        return f"Its jobs go to {' or '.join(mates)}, where their route has a pool of both."
    if name not in reading.controls.failover_providers:
        return "Its jobs wait."
    if (next_models := reading.next_models(name)) is None:
        return "Its jobs go on to their route's next model, if it has one."
    if not next_models:
        return "Its jobs wait, since no route has a model to fail over to."
    return f"Its jobs go on to {' or '.join(next_models)}, unless their route has no next model."


def _job_warnings(reading: Reading) -> Iterator[str]:
    failures, lately = reading.failures, f"in the last {duration(RECENT_S)}"
    if failures.are_many and failures.by_cause:
        yield (
            f"{counted(sum(failures.by_cause.values()), 'job')} failed {lately} "
            f"({by_cause(failures.by_cause)}): see `sluiceway jobs --state failed`"
        )
    if failures.are_many and failures.fallbacks:
        yield (
            f"{counted(failures.fallbacks, 'job')} got a fallback {lately}, since no model "
            "answered: see `sluiceway jobs --degraded`"
        )
    paused = reading.controls.paused_accounts
    if held_up := sorted(paused.intersection(group.account for group in reading.waits)):
        names = ", ".join(map(repr, held_up[:MAX_NAMED])) + (", ..." if held_up[MAX_NAMED:] else "")
        yield (
            f"Jobs wait in {counted(len(held_up), 'paused account')} ({names}): "
            "`sluiceway resume --account NAME` ends a pause"
        )


def _budget_warnings(reading: Reading) -> Iterator[str]:
    refusing, warn_at = reading.failures.refusing, reading.services.settings.budget.warn_at
    for budget in refusing[:MAX_NAMED]:
        fix = "raise it" if budget.period == TOTAL else "raise it, or wait for its next period"
        yield f"{_capitalized(budget)}, and is refusing jobs: {fix}"
    if others := len(refusing[MAX_NAMED:]):
        yield f"Jobs are also refused by {counted(others, 'other budget')}"
    named = {(each.scope, each.period) for each in refusing}
    for budget in reading.budgets:
        is_named = (budget.scope, budget.period) in named
        if budget.cap is not None and budget.used >= warn_at * budget.cap and not is_named:
            yield f"{_capitalized(budget)}: raise it, or wait for its next period"


def _capitalized(budget: BudgetState) -> str:
    """Describe a budget to open a sentence. `str.capitalize` would change an account's name."""
    text = str(budget)
    return text[0].upper() + text[1:]


def _stopped_accounts(reading: Reading, name: str) -> list[tuple[str, AccountBreaker]]:
    accounts = reading.limiters[name].accounts if name in reading.limiters else {}
    return [(account, its) for account, its in sorted(accounts.items()) if its.are_others_answered]


def _provider_warning(reading: Reading, name: str) -> str | None:
    cause, count = reading.down_cause(name), reading.waiting_for(name)
    waiting = f", with {counted(count, 'job')} waiting" if count else ""
    if name in reading.controls.paused_providers:
        effect, fix = pause_effect(reading, name), f"To end the pause: `sluiceway resume {name}`"
        return f"The provider {name} is paused{waiting}. {effect} {fix}"
    if reading.is_unwell(name):
        return None  # It is a problem.
    if cause in DEAD_KEY:
        return None if count else _dead_key(reading, name, "")  # With jobs, it is a problem.
    if cause:
        return f"The provider {name} is down ({cause}){waiting}"
    if name in reading.unwell:
        return _unwell(reading, name)
    if name in reading.partly_down:
        return f"The provider {name} refuses some workers' key: replace those workers"
    # The provider's own words are left out, since they may quote a prompt.
    if any(batch.problem for batch in reading.batches if batch.provider == name):
        return f"The provider {name} gives errors for an open batch: `sluiceway batches` shows them"
    # Where one account's calls fail and others' do not, a warning of its own says so.
    traffic = None if _stopped_accounts(reading, name) else reading.traffic.get(name)
    if traffic and traffic.failures >= MANY_FAILED_CALLS * traffic.calls:
        calls = counted(traffic.calls, "call")
        return f"The provider {name} failed {traffic.failures:,} of {calls} in the last minute"
    return None


def _unwell(reading: Reading, name: str) -> str:
    verdict = reading.unwell[name]
    fix = f"`sluiceway pause {name} --failover` sends its jobs to the next model"
    if reading.next_models(name) == []:
        fix = f"`sluiceway pause {name}` stops its calls, though no route has a next model"
    if isinstance(verdict, Failing):
        # The provider's own words are left out, since they may quote a prompt.
        return (
            f"The provider {name} has failed all of its last {verdict.calls:,} calls "
            f"({verdict.kind}): `sluiceway show {verdict.job_id} --texts` says why, and {fix}"
        )
    usual = "none in the last hour"
    if verdict.usual is not None:
        usual = f"its recent answers took up to {duration(verdict.usual)}"
    return (
        f"The provider {name} has given no answer for {duration(verdict.seconds)} ({usual}), "
        f"with {counted(verdict.calls, 'call')} overdue: {fix}"
    )


def memory_share(info: Json) -> float:
    """The share of its `maxmemory` that Redis uses, from its answer to INFO."""
    return float(info["used_memory"] / info["maxmemory"]) if info.get("maxmemory") else 0


def _ready(reading: Reading) -> list[JobGroup]:
    """The groups whose first job has been waiting for a while, and could run now."""
    if reading.sql_error or reading.redis_error:
        return []
    ready = [
        group
        for group in reading.ours
        if group in reading.waits and not reading.waits[group].holds_back
    ]
    # While calls are under way, a running job may rightly be waiting for the memory that they use.
    if not reading.snapshot.has_calls_under_way:
        ready += [group for group in reading.ours if group.stage == "running"]
    ready = [group for group in ready if group.priority in reading.served]
    # Higher jobs that need no call, such as cache hits, may be rightly keeping the lower ones out.
    best = min((group.priority for group in ready), default=0)
    return [g for g in ready if g.priority == best and reading.now - _ready_since(g) > QUIET_S]


def _ready_since(group: JobGroup) -> float:
    is_asleep = group.stage not in ("backlog", "queued", "running")
    return group.first_due if is_asleep and group.first_due else group.oldest


def _likely_cause(reading: Reading, stalled: list[JobGroup]) -> str:
    services, stages = reading.services, {group.stage for group in stalled}
    if holder := stats.lock_holder(services.db):
        return (
            f"PostgreSQL's process {holder.pid} has held a lock on {holder.table} for "
            f"{duration(holder.seconds)}: end its transaction"
        )
    with suppress(ResponseError):  # Not every Redis answers INFO.
        if memory_share(services.redis.client.info("memory")) >= REDIS_NEARLY_FULL:
            return "Redis is full: raise its `maxmemory`"
    if sick := next(_sick_workers(reading), None):
        return sick
    for group in stalled:
        if reading.waits.get(group) == STOPPED_MANAGER:
            return (
                f"The batch manager of {group.backlog.subjects[0]} has stopped: read the workers' "
                "logs, then restart the workers"
            )
        if not reading.snapshot.workers_for(group.priority, group.route):
            return f"No worker on their queue has the route {group.route}: add it to the settings"
    if "running" in stages:
        cause = "Workers have taken them, but make no calls"
    elif "queued" in stages:
        cause = "They are in Redis's queues, but workers do not take them"
    elif not roster.has_leader(services.redis, roster.MAINTENANCE):
        cause = "No worker is dispatching"
    else:
        cause = "The dispatching worker does not release them"
    return f"{cause}: read the workers' logs, then restart the workers"


def _sick_workers(reading: Reading) -> Iterator[str]:
    sick = {worker.name: worker.problem for worker in reading.fleet.workers if worker.problem}
    for name, problem in (sick | reading.cut_off_workers).items():
        yield f"The worker {name} takes no jobs. {problem}"


def _dead_key(reading: Reading, name: str, effect: str) -> str:
    if reading.down_cause(name) == "quota":
        return f"The provider {name} has no credit left{effect}: add credit, or change its key"
    fix = "give the workers a new `api_key`, or check their `credential`"
    return f"The provider {name} refuses its key{effect}: {fix}"
