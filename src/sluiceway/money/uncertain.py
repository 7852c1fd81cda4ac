"""Replacing uncertain spend with what the provider's bill showed."""

from collections import Counter, defaultdict
from typing import NamedTuple

from sqlalchemy import select, update

from sluiceway.models import attempts, jobs
from sluiceway.money import counters, summaries
from sluiceway.money.budgets import BudgetKey, Payer
from sluiceway.queue import edits
from sluiceway.queue.queries import JobFilter
from sluiceway.sql.database import LARGE, Database
from sluiceway.sql.rows import given_rows, rows
from sluiceway.units import apportion

_shares = given_rows(attempts.c.job_id, attempts.c.number, attempts.c.cost)
_BILL = (
    update(attempts)
    .where(attempts.c.job_id == _shares.c.job_id, attempts.c.number == _shares.c.number)
    .values(billing="billed", cost=_shares.c.cost)
)


class Corrected(NamedTuple):
    calls: int
    uncertain: int  # What they counted as before, in nano-dollars.
    cost: int


def settle(db: Database, among: JobFilter, provider: str | None, amount: int) -> Corrected:
    """Share `amount` among these jobs' uncertain calls, in proportion to their holds.

    Each call keeps its `hold`, so the ledger has both figures. A job that a worker still has is
    left out, because that worker would overwrite its cost.
    """
    query = (
        select(*attempts.c["job_id", "number", *Payer._fields, "day", "hold", "started_at"])
        .join(jobs, jobs.c.id == attempts.c.job_id)
        .where(*among.conditions(), jobs.c.finished_at.is_not(None), jobs.c.lease.is_(None))
        .where(attempts.c.billing == "uncertain", attempts.c.hold > 0)
        .where(*([attempts.c.provider == provider] if provider else []))
        .order_by(attempts.c.job_id, attempts.c.number)
    )
    with db.transaction(bulk=True, size=LARGE) as connection:
        db.lock(connection, "settle")
        if not (calls := connection.execute(query).all()):
            return Corrected(0, 0, 0)
        shares = list(zip(calls, apportion(amount, [call.hold for call in calls]), strict=True))
        by_job = Counter[str]()
        moves: defaultdict[BudgetKey, counters.Delta] = defaultdict(counters.Delta)
        for call, cost in shares:
            by_job[call.job_id] += cost
            for key in Payer.of(call).budgets(call.day):
                moves[key].spent += cost
                moves[key].uncertain -= call.hold
        summaries.drop(connection, (call.started_at for call in calls))
        edits.add_costs(connection, by_job)
        billed = rows(call._asdict() | {"cost": cost} for call, cost in shares)
        connection.execute(_BILL.values(settled_at=db.now()), billed)
        # The budget rows come last, since every worker waits while they are locked.
        counters.apply(connection, moves)
        counters.reopen(connection, moves)
    return Corrected(len(calls), sum(call.hold for call in calls), amount)
