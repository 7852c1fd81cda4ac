"""Replacing uncertain spend with what the provider's bill showed."""

from collections import Counter, defaultdict
from typing import NamedTuple

from sqlalchemy import select, update

from sluiceway.models import attempts, jobs
from sluiceway.policy.budgets import BudgetKey, Payer
from sluiceway.policy.money import apportion
from sluiceway.store import budgets, edits
from sluiceway.store.batch import batch, rows
from sluiceway.store.database import Database
from sluiceway.store.queries import JobFilter

_shares = batch(attempts.c.job_id, attempts.c.number, attempts.c.cost)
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
        select(*attempts.c["job_id", "number", *Payer._fields, "day", "hold"])
        .join(jobs, jobs.c.id == attempts.c.job_id)
        .where(*among.conditions(), jobs.c.finished_at.is_not(None), jobs.c.lease.is_(None))
        .where(attempts.c.billing == "uncertain", attempts.c.hold > 0)
        .where(*([attempts.c.provider == provider] if provider else []))
        .order_by(attempts.c.job_id, attempts.c.number)
    )
    with db.transaction(bulk=True) as connection:
        db.lock(connection, "settle")
        if not (calls := connection.execute(query).all()):
            return Corrected(0, 0, 0)
        shares = list(zip(calls, apportion(amount, [call.hold for call in calls]), strict=True))
        by_job = Counter[str]()
        moves: defaultdict[BudgetKey, budgets.Delta] = defaultdict(budgets.Delta)
        for call, cost in shares:
            by_job[call.job_id] += cost
            for key in Payer.of(call).budgets(call.day):
                moves[key].spent += cost
                moves[key].uncertain -= call.hold
        edits.add_costs(connection, by_job)
        billed = rows(call._asdict() | {"cost": cost} for call, cost in shares)
        connection.execute(_BILL.values(settled_at=db.now()), billed)
        # The budget rows come last, since every worker waits while they are locked.
        budgets.apply(connection, moves)
        budgets.reopen(connection, moves)
    return Corrected(len(calls), sum(call.hold for call in calls), amount)
