"""Counts of what the system is doing now, and has done lately."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Double,
    case,
    cast,
    func,
    literal_column,
    select,
    text,
)

from sluiceway.calls.recovery import STOPPED_BY_US
from sluiceway.models import attempts, budgets, jobs
from sluiceway.models.tables import TROUBLED, UNSTARTED
from sluiceway.money.budgets import OVERALL, BudgetState, periods_on
from sluiceway.money.counters import IS_SHARED
from sluiceway.money.usage import WAS_SENT
from sluiceway.queue.queries import HAS_RUN, IS_CURRENT
from sluiceway.queue.unfinished import IS_RUNNING
from sluiceway.sql.database import Database

LATEST_CALLS = 1000  # How many calls `last_errors` reads.

# A call whose connection was refused costs nothing, but it counts in a provider's health.
_WAS_TRIED = WAS_SENT | (attempts.c.error == "network")
# A batch's lines all begin at once, take no live quota and no slot, and stay open for hours.
IS_LIVE = attempts.c.batch.is_(None)
_UNCERTAIN = case((attempts.c.billing == "uncertain", attempts.c.hold), else_=0)
_FIRST_COLUMN = literal_column("1", BigInteger)  # To group by an expression that has parameters.

_LOCK_HOLDER = text(r"""
    SELECT pid, relname, extract(epoch FROM now() - xact_start)::float
    FROM pg_locks JOIN pg_class ON pg_class.oid = relation JOIN pg_stat_activity USING (pid)
    WHERE datname = current_database() AND relname LIKE 'sluiceway\_%' AND relkind = 'r'
        AND granted AND mode NOT IN ('AccessShareLock', 'ShareUpdateExclusiveLock')
        AND xact_start < now() - interval '5 seconds'
    ORDER BY xact_start LIMIT 1
""")


@dataclass(frozen=True)
class Traffic:
    calls: int = 0
    failures: int = 0  # Not the calls that we cut off ourselves, as for a cancelled job.
    tokens: int = 0


class CallCounts(NamedTuple):
    step: int
    provider: str
    error: str | None
    calls: int
    cost: int
    uncertain: int


class MeanWait(NamedTuple):
    step: int
    priority: int
    seconds: float


class RecentRun(NamedTuple):
    name: str
    jobs: int
    last_at: float


class LockHolder(NamedTuple):
    pid: int
    table: str
    seconds: float


def traffic(db: Database, since: float) -> dict[str, Traffic]:
    query = select(
        attempts.c.provider,
        func.count(),
        func.count().filter(attempts.c.error.not_in(STOPPED_BY_US)),
        _sum(attempts.c.input_tokens + attempts.c.output_tokens),
    ).where(attempts.c.started_at >= since, _WAS_TRIED, IS_LIVE)
    with db.transaction(read_only=True) as connection:
        found = connection.execute(query.group_by(attempts.c.provider))
        return {provider: Traffic(*counts) for provider, *counts in found}


def last_errors(db: Database) -> dict[str, str | None]:
    """The error of each recently called provider's last finished call, or None if it succeeded."""
    query = select(attempts.c.provider, attempts.c.error).where(
        attempts.c.billing != "held", _WAS_TRIED, IS_LIVE
    )
    with db.transaction(read_only=True) as connection:
        found = connection.execute(query.order_by(attempts.c.started_at.desc()).limit(LATEST_CALLS))
        return {row.provider: row.error for row in reversed(found.all())}


def first_call_at(db: Database) -> float:
    return db.execute(select(func.min(attempts.c.started_at)))[0][0] or 0


def last_call_at(db: Database) -> float:
    return db.execute(select(func.max(attempts.c.started_at)))[0][0] or 0


def count_abandoned(db: Database, namespace: str, expired_before: float) -> int:
    query = select(func.count()).where(
        jobs.c.lease_until < expired_before, jobs.c.namespace == namespace
    )
    return int(db.execute(query)[0][0])


def embedded_runs(db: Database, namespace: str) -> dict[str, int]:
    """Count the running jobs of each run that a worker of its own is working on."""
    query = select(jobs.c.run, func.count()).where(
        jobs.c.lease_until > db.now(),
        jobs.c.finished_at.is_(None),
        jobs.c.namespace.not_in(("", namespace)),
    )
    return {row.run: row[1] for row in db.execute(query.group_by(jobs.c.run))}


def lock_holder(db: Database) -> LockHolder | None:
    """The oldest transaction that has long held locks on our tables or their rows."""
    if db.is_sqlite:
        return None
    return next((LockHolder(*row) for row in db.report(_LOCK_HOLDER)), None)


def fullest_budgets(db: Database, day: str, limit: int) -> list[BudgetState]:
    """The overall budgets and then the fullest accounts', capped as at the last hold."""
    used = cast(budgets.c.spent + budgets.c.uncertain, Double)
    share = case((budgets.c.cap == 0, 1), else_=func.coalesce(used / budgets.c.cap, 0))
    query = (
        select(*budgets.c["scope", "period", "cap", "spent", "uncertain", "held"])
        .where(IS_SHARED, budgets.c.period.in_(periods_on(day)))
        .order_by(budgets.c.scope != OVERALL, share.desc(), used.desc(), budgets.c.period.desc())
    )
    return [BudgetState(*row) for row in db.report(query.limit(limit))]


def spend_by_account(db: Database, period: str) -> dict[str, int]:
    """What each account has used in a day or a month, from the budgets' running sums."""
    query = select(budgets.c.scope, budgets.c.spent + budgets.c.uncertain).where(
        IS_SHARED, budgets.c.period == period, budgets.c.scope.startswith("account:")
    )
    return {scope.removeprefix("account:"): used for scope, used in db.report(query)}


def recent_spend(db: Database, since: float) -> tuple[dict[str, int], float]:
    """What each account has spent since then, and when the first of those calls began."""
    amount = attempts.c.cost + _UNCERTAIN
    query = select(attempts.c.account, _sum(amount), func.min(attempts.c.started_at))
    found = db.report(query.where(attempts.c.started_at >= since).group_by(attempts.c.account))
    return {account: nano for account, nano, _ in found}, min((r[2] for r in found), default=since)


def calls_by_step(db: Database, step_s: int, first: int, last: int) -> list[CallCounts]:
    """Count the live calls and all spend in these steps of time, numbered from the epoch."""
    step, is_within = _steps(step_s, first, last)
    kinds = attempts.c["provider", "error"]
    calls = func.count().filter(IS_LIVE)
    query = select(step, *kinds, calls, _sum(attempts.c.cost), _sum(_UNCERTAIN))
    query = query.where(is_within, _WAS_TRIED).group_by(_FIRST_COLUMN, *kinds)
    return [CallCounts(*row) for row in db.report(query)]


def waits_by_step(db: Database, step_s: int, first: int, last: int) -> list[MeanWait]:
    """Average the time from submission to the first call, for the calls of these steps."""
    step, is_within = _steps(step_s, first, last)
    query = (
        select(step, jobs.c.priority, func.avg(attempts.c.started_at - jobs.c.created_at))
        .join_from(attempts, jobs, jobs.c.id == attempts.c.job_id)
        .where(is_within, attempts.c.number == 1, IS_LIVE)
        .group_by(_FIRST_COLUMN, jobs.c.priority)
    )
    return [MeanWait(*row) for row in db.report(query)]


def latest_runs(db: Database, limit: int) -> list[RecentRun]:
    """The runs last submitted to, the latest first."""
    last_at = func.max(jobs.c.created_at)
    query = select(jobs.c.run, func.count(), last_at).where(HAS_RUN).group_by(jobs.c.run)
    return [RecentRun(*row) for row in db.report(query.order_by(last_at.desc()).limit(limit))]


def unanswered(db: Database, runs: Sequence[str]) -> Counter[tuple[str, str]]:
    """Count these runs' jobs that are "unfinished", "failed", "cancelled" or "replaced".

    Each of these is in a small index, while counting the answered jobs would read the whole table.
    """
    # `coalesce` keeps the planner from using the index of all of a run's jobs.
    is_chosen = func.coalesce(jobs.c.run, "").in_(runs)
    counts = Counter[tuple[str, str]]()
    for among in (text(UNSTARTED), IS_RUNNING):
        query = select(jobs.c.run, func.count()).where(among, is_chosen).group_by(jobs.c.run)
        counts.update({(run, "unfinished"): count for run, count in db.report(query)})
    state = case((IS_CURRENT, jobs.c.state), else_="replaced")
    troubled = select(state, jobs.c.run, func.count()).where(text(TROUBLED), is_chosen)
    found = db.report(troubled.group_by(_FIRST_COLUMN, jobs.c.run))
    return counts + Counter({(run, each): count for each, run, count in found})


def _steps(step_s: int, first: int, last: int) -> tuple[ColumnElement[int], ColumnElement[bool]]:
    at = attempts.c.started_at
    is_within = (at >= first * step_s) & (at < (last + 1) * step_s)
    return cast(func.floor(at / step_s), BigInteger), is_within


def _sum(amount: ColumnElement[Any]) -> ColumnElement[int]:
    return cast(func.sum(amount), BigInteger)
