"""Checking the budgets' counters against the ledger."""

from collections.abc import Collection
from datetime import date, timedelta

from sqlalchemy import BigInteger, Subquery, Text, cast, func, literal, or_, select, union_all

from sluiceway.models import budgets
from sluiceway.money.budgets import OVERALL, BudgetKey, days_in, periods_on
from sluiceway.money.counters import Delta, apply, reopen
from sluiceway.money.usage import LEDGER, TOTALS, Query
from sluiceway.sql.database import Database

_LOOK_BACK_S = 76 * 3600  # Yesterday began within this, also if the time zone has been changed.
_SUMS = ("spent", "uncertain", "held")


def reconcile(db: Database, day: str) -> dict[BudgetKey, Delta]:
    """Fix the current counters where they differ from the ledger, and return the differences.

    Only today and yesterday are added up again. The other days of the week and the month were
    checked in their time, so their counters stand for them.
    """
    yesterday = str(date.fromisoformat(day) - timedelta(days=1))
    days_of = {period: set(map(str, days_in(period))) for period in periods_on(day)}
    days = set[str]().union(*days_of.values())
    recent = days & {yesterday, day}
    days_of |= {each: {each} for each in recent}

    other_days = select(*budgets.c["scope", "period", *_SUMS])
    other_days = other_days.where(budgets.c.period.in_(days - recent))
    by_day = union_all(other_days, *_recorded(recent, db.now() - _LOOK_BACK_S)).cte()
    expected = [
        select(by_day.c.scope, literal(period), *by_day.c[_SUMS]).where(
            by_day.c.period.in_(its_days)
        )
        for period, its_days in days_of.items()
    ]
    counted = select(budgets.c.scope, budgets.c.period, *(-each for each in budgets.c[_SUMS]))
    counted = counted.where(budgets.c.period.in_(days_of))
    with db.transaction(bulk=True) as connection:
        db.lock(connection, "reconcile")
        # One statement sees them all at one instant, so no worker has to stop for it.
        found = connection.execute(_unbalanced(union_all(*expected, counted).subquery()))
        wrong = {BudgetKey(*row[:2]): Delta(*row[2:]) for row in found}
        apply(connection, wrong)
        reopen(connection, wrong)
    return wrong


def _recorded(days: Collection[str], since: float) -> list[Query]:
    """The ledger's sums for these days, in the form of counters. Runs are left out.

    The scopes are spelt in SQL as `Payer` spells them, so that only the differences are fetched.
    """
    parts = (
        source.grouped(("account", "api_key", "user", "day"), ("cost", "uncertain", "held")).where(
            source.time > since, source.names["day"].in_(days)
        )
        for source in (LEDGER, TOTALS)
    )
    account, api_key, user, *day_and_money = union_all(*parts).cte().c
    escaped = func.replace(func.replace(account, "%", "%25"), "/", "%2F", type_=Text)
    return [
        select(literal(OVERALL), *day_and_money),
        select("account:" + account, *day_and_money),
        select("api_key:" + api_key, *day_and_money).where(api_key != ""),
        select("user:" + escaped + "/" + func.coalesce(user, ""), *day_and_money),
    ]


def _unbalanced(entries: Subquery) -> Query:
    """Add up each budget's entries, and keep the budgets for which they do not cancel out."""
    scope, period, *money = entries.c
    sums = [cast(func.sum(each), BigInteger) for each in money]
    query = select(scope, period, *sums).group_by(scope, period)
    return query.having(or_(*(each != 0 for each in sums)))
