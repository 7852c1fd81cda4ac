"""The jobs that have failed lately, by cause, and the budgets that are refusing jobs.

The ledger cannot show these. A job that a budget refuses, or that finds its provider's breaker
open, fails without making a call.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sqlalchemy import func, literal_column, select, union_all

from sluiceway.errors import Kind
from sluiceway.features.accounts.manage import read_budgets
from sluiceway.models import attempts, jobs
from sluiceway.money.budgets import BudgetKey, BudgetState, Payer, blocker
from sluiceway.queue.queries import JobFilter
from sluiceway.queue.services import Services
from sluiceway.schemas import FALLBACK_SOURCES
from sluiceway.sql.database import Database

RECENT_S = 600
ANSWERS_PER_FAILURE = 20  # With this many answers for each failed job, the failures are only a few.
MAX_PAYERS = 50  # The budgets of those with the most refused jobs are read.


@dataclass(frozen=True)
class Failures:
    """What has gone wrong for jobs since a time."""

    since: int = 0  # A whole second, so that a link can name it exactly.
    by_cause: dict[Kind, int] = field(default_factory=dict)
    fallbacks: int = 0  # The jobs submitted since then that got an answer from no model.
    are_many: bool = False  # Of both together, beside the calls that were answered.
    refusing: list[BudgetState] = field(default_factory=list)


def read(services: Services, now: float) -> Failures:
    db, since = services.db, int(now - RECENT_S)
    causes = count_by_cause(db, since)
    fallbacks = _count_fallbacks(db, since)
    needed = ANSWERS_PER_FAILURE * (sum(causes.values()) + fallbacks)
    are_many = needed > 0 and _count_answers(db, since, needed) < needed
    return Failures(since, causes, fallbacks, are_many, refusing_budgets(services, since))


def count_by_cause(db: Database, since: float) -> dict[Kind, int]:
    """Count the jobs that have failed since this time. The commonest cause comes first."""
    failed = JobFilter(state="failed", ended_since=since).conditions()
    query = select(jobs.c.error, func.count()).where(*failed).group_by(jobs.c.error)
    return dict(db.report(query.order_by(func.count().desc(), jobs.c.error)))


def by_cause(counts: Mapping[Kind, int]) -> str:
    return ", ".join(f"{count:,} {cause}" for cause, count in counts.items())


def refusing_budgets(services: Services, since: float) -> list[BudgetState]:
    """Find the budgets that have refused a hold lately, and would refuse it again now.

    So a budget stops being named as soon as it is raised, or its next period begins. The budgets
    of keys and end users are left out, as they are from all of `status`.
    """
    payer = jobs.c["account", "run"]
    have_failed = JobFilter(state="failed", error="budget", ended_since=since).conditions()
    are_asleep = [jobs.c.due_at > since, jobs.c.waiting_for == "budget"]
    by_payer = (
        select(*payer, func.min(jobs.c.hold_needed), func.count().label("refused"))
        .where(*among)
        .group_by(*payer)
        for among in (have_failed, are_asleep)
    )
    query = union_all(*by_payer).order_by(literal_column("refused").desc()).limit(MAX_PAYERS)
    today = services.today()

    def shared_budgets(payer: Payer) -> list[BudgetKey]:
        return [key for key in payer.budgets(today) if not key.scope.startswith("user:")]

    refused = [
        (shared_budgets(Payer(*names)), hold) for *names, hold, _ in services.db.report(query)
    ]
    if not (keys := list({key for its_keys, _ in refused for key in its_keys})):
        return []
    budgets = dict(zip(keys, read_budgets(services, keys), strict=True))
    found: dict[BudgetKey, BudgetState] = {}
    for its_keys, hold in refused:
        full = blocker((budgets[key] for key in its_keys), hold)
        if full and not full.could_fit(hold):
            found[BudgetKey(full.scope, full.period)] = full
    return list(found.values())


def _count_fallbacks(db: Database, since: float) -> int:
    degraded = JobFilter(degraded=True, since=since).conditions()
    query = select(func.count()).where(*degraded, jobs.c.source.in_(FALLBACK_SOURCES))
    return int(db.report(query)[0][0])


def _count_answers(db: Database, since: float, at_most: int) -> int:
    answers = select(attempts.c.number).where(
        attempts.c.started_at >= since, attempts.c.billing != "held", attempts.c.error.is_(None)
    )
    return int(db.report(select(func.count()).select_from(answers.limit(at_most).subquery()))[0][0])
