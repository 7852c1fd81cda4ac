"""Checking the budgets' counters against the ledger."""

from collections import defaultdict
from datetime import date, timedelta

from sqlalchemy import BigInteger, Executable, cast, func, literal, select, union_all

from sluiceway.models import budgets
from sluiceway.money.budgets import BudgetKey, Payer
from sluiceway.money.counters import Delta, apply, reopen
from sluiceway.money.usage import LEDGER, TOTALS
from sluiceway.sql.database import Database

_LOOK_BACK_S = 76 * 3600  # Yesterday began within this, also if the time zone has been changed.


def reconcile(db: Database, day: str) -> dict[BudgetKey, Delta]:
    """Fix this month's counters where they differ from the ledger, and return the differences.

    Only today and yesterday are added up again. The month's other days were checked in their time,
    so their counters stand for them.
    """
    month, yesterday = day[:7], str(date.fromisoformat(day) - timedelta(days=1))
    days = {f"{month}-{number:02}" for number in range(1, 32)}
    recent = days & {yesterday, day}
    since = db.now() - _LOOK_BACK_S
    recorded = [
        source.grouped(("account", "day"), ("cost", "uncertain", "held"))
        .where(source.time > since, source.names["day"].in_(recent))
        .add_columns(literal("ledger"))
        for source in (LEDGER, TOTALS)
    ]
    money = budgets.c["spent", "uncertain", "held"]
    sums = (cast(func.sum(each), BigInteger) for each in money)
    other_days = select(budgets.c.scope, literal(month), *sums, literal("other days"))
    other_days = other_days.where(budgets.c.period.in_(days - recent)).group_by(budgets.c.scope)
    counted = select(*budgets.c["scope", "period"], *money, literal("counter"))
    counted = counted.where(budgets.c.period.in_([month, *recent]))
    moves: defaultdict[BudgetKey, Delta] = defaultdict(Delta)
    with db.transaction(bulk=True) as connection:
        db.lock(connection, "reconcile")
        # One statement sees them all at one instant, so no worker has to stop for it.
        query: Executable = union_all(*recorded, other_days, counted)
        for name, period, spent, uncertain, held, side in connection.execute(query).all():
            sign = -1 if side == "counter" else 1
            for key in (
                Payer(name).budgets(period) if side == "ledger" else [BudgetKey(name, period)]
            ):
                moves[key].spent += sign * spent
                moves[key].uncertain += sign * uncertain
                moves[key].held += sign * held
        wrong = {key: move for key, move in moves.items() if move != Delta()}
        apply(connection, wrong)
        reopen(connection, wrong)
    return wrong
