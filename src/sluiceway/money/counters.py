"""The budget counters. Their rows are locked in the order of their keys, after any job's.

`warned` and `exhausted` say that an alert has been raised, and `exhausted` also that the budget
is refusing jobs. Both are cleared when its cap rises or its spend falls.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache, partial
from typing import Any

from sqlalchemy import Connection, Executable, select, text, update

from sluiceway.config.sections import BudgetSettings
from sluiceway.models import budgets
from sluiceway.models.tables import FLAGGED, SHARED
from sluiceway.money.budgets import (
    TOTAL,
    Alert,
    BudgetKey,
    BudgetState,
    blocker,
    cap_of,
    periods_on,
)
from sluiceway.queue import overrides
from sluiceway.sql.database import Database
from sluiceway.sql.rows import given_rows, insert_rows, rows

_STATE = budgets.c["scope", "period", "cap", "spent", "uncertain", "held"]
_SUMS = ("spent", "uncertain", "held")
_keys = given_rows(budgets.c.scope, budgets.c.period)
_is_given = (budgets.c.scope == _keys.c.scope, budgets.c.period == _keys.c.period)
_is_flagged = text(FLAGGED)  # Spelt as its partial index is.
IS_SHARED = text(SHARED)  # The same.
_READ = select(*_STATE).where(*_is_given)
_REOPEN = update(budgets).where(*_is_given, _is_flagged).values(warned=False, exhausted=False)


@dataclass(slots=True)
class Delta:
    spent: int = 0
    uncertain: int = 0
    held: int = 0


def set_aside(
    connection: Connection,
    wanted: Sequence[tuple[list[BudgetKey], int, bool]],
    cap: Callable[[BudgetKey], int | None],
    usual_hold: Callable[[str], float],
) -> tuple[list[BudgetState | None], list[Alert]]:
    """Hold each amount against all of its budgets. An optional one needs room to spare.

    Return for each None or the budget that refused it, and any alerts to raise. `usual_hold`
    gives the size of a scope's recent holds.
    """
    if not wanted:
        return [], []
    asked: Counter[BudgetKey] = Counter()
    for keys, amount, _ in wanted:
        asked.update(dict.fromkeys(keys, amount))

    # Nearly always everything fits. So one statement adds it all and locks the rows, and what
    # turns out not to fit is taken off again before the commit.
    added = [key._asdict() | {"cap": cap(key), "held": asked[key]} for key in sorted(asked)]
    locked = connection.execute(_hold(connection.dialect.name), rows(added))
    after = {BudgetKey(*row[:2]): BudgetState(*row) for row in locked}
    optional = ((after[k], n) for keys, n, is_optional in wanted if is_optional for k in keys)
    if all(b.fits(0) for b in after.values()) and all(b.can_spare(n) for b, n in optional):
        return [None] * len(wanted), []

    held = {key: budget.held - asked[key] for key, budget in after.items()}
    blockers, spent = [], {}
    for keys, amount, is_optional in wanted:
        own = [replace(after[key], held=held[key]) for key in keys]
        scarce = next((each for each in own if is_optional and not each.can_spare(amount)), None)
        blockers.append(full := scarce or blocker(own, amount))
        if full is None:
            held.update({key: held[key] + amount for key in keys})
        elif not scarce and full.is_spent_for(amount, partial(usual_hold, full.scope)):
            spent[full.scope, full.period] = full
    apply(connection, {key: Delta(held=held[key] - after[key].held) for key in after})
    alerts = [Alert("budget_spent", budget) for budget in spent.values()]
    return blockers, [alert for alert in alerts if _is_first(connection, alert)]


def apply(connection: Connection, moves: Mapping[BudgetKey, Delta]) -> Sequence[Sequence[Any]]:
    """Add these amounts to the counters, and return the rows as they then stand."""
    given = [
        key._asdict() | {"spent": move.spent, "uncertain": move.uncertain, "held": move.held}
        for key, move in sorted(moves.items())
    ]
    return connection.execute(_move(connection.dialect.name), rows(given)).all() if given else []


def spend(
    connection: Connection, moves: Mapping[BudgetKey, Delta], warn_at: Decimal
) -> list[Alert]:
    """Apply these moves, and return the alerts that nobody has raised yet."""
    alerts = []
    for *state, warned, exhausted in apply(connection, moves):
        budget = BudgetState(*state)
        if warn_at and budget.cap:
            if not warned and budget.used >= warn_at * budget.cap:
                alerts.append(Alert("budget_warning", budget))
            if not exhausted and budget.used >= budget.cap:
                alerts.append(Alert("budget_spent", budget))
    return [alert for alert in alerts if _is_first(connection, alert)]


def update_caps(
    connection: Connection, keys: Collection[BudgetKey], settings: BudgetSettings
) -> None:
    """Write the caps now in force to these budgets' rows, as their next hold would."""
    if keys:
        stored = overrides.read(connection, {key.scope for key in keys})
        caps = (k._asdict() | {"cap": cap_of(k, settings, stored), "held": 0} for k in sorted(keys))
        connection.execute(_hold(connection.dialect.name), rows(caps))


def reopen(connection: Connection, moves: Mapping[BudgetKey, Delta]) -> None:
    """Clear the flags of the budgets whose spend these moves lowered."""
    lowered = (key._asdict() for key, move in moves.items() if move.spent + move.uncertain < 0)
    connection.execute(_REOPEN, rows(lowered))


def read(
    db: Database, keys: Collection[BudgetKey], settings: BudgetSettings, as_last_held: bool = False
) -> list[BudgetState]:
    """Read these budgets with their current caps, whether or not anything was spent from them.

    With `as_last_held`, the cap that a worker last applied takes the place of the settings'.
    """
    with db.transaction(read_only=True) as connection:
        return read_in(connection, keys, settings, as_last_held)


def read_in(
    connection: Connection,
    keys: Collection[BudgetKey],
    settings: BudgetSettings,
    as_last_held: bool = False,
) -> list[BudgetState]:
    stored = overrides.read(connection, {key.scope for key in keys})
    found = connection.execute(_READ, rows(key._asdict() for key in keys))
    known = {BudgetKey(*row[:2]): BudgetState(*row) for row in found}

    def current(key: BudgetKey) -> BudgetState:
        if as_last_held and key in known and key.span not in stored[key.scope]:
            return known[key]
        return replace(known.get(key, BudgetState(*key, None)), cap=cap_of(key, settings, stored))

    return [current(key) for key in keys]


def in_use(db: Database, day: str) -> list[BudgetKey]:
    """The overall and accounts' budgets of this day, its week and its month that have a row."""
    query = select(budgets.c.scope, budgets.c.period)
    query = query.where(IS_SHARED, budgets.c.period.in_(periods_on(day)))
    with db.transaction(read_only=True) as connection:
        return sorted(BudgetKey(*row) for row in connection.execute(query))


def _is_first(connection: Connection, alert: Alert) -> bool:
    """Flag the alert on its budget, and return whether this worker was the first to do so."""
    flag = budgets.c.warned if alert.event == "budget_warning" else budgets.c.exhausted
    same = (budgets.c.scope == alert.budget.scope, budgets.c.period == alert.budget.period)
    return connection.execute(update(budgets).where(*same, ~flag).values({flag: True})).rowcount > 0


@cache
def _hold(dialect: str) -> Executable:
    insertion = insert_rows(dialect, budgets, ("scope", "period", "cap", "held"))
    new = insertion.excluded
    is_not_raised = budgets.c.cap.is_(None) | (new.cap.is_not(None) & (new.cap <= budgets.c.cap))
    changes = {"cap": new.cap, "held": budgets.c.held + new.held}
    changes |= {flag: budgets.c[flag] & is_not_raised for flag in ("warned", "exhausted")}
    upsert = insertion.on_conflict_do_update(index_elements=budgets.primary_key, set_=changes)
    return upsert.returning(*_STATE)


@cache
def _move(dialect: str) -> Executable:
    # An upsert locks rows in the order given, which an UPDATE does not promise.
    insertion = insert_rows(dialect, budgets, ("scope", "period", *_SUMS))
    changes = {name: budgets.c[name] + insertion.excluded[name] for name in _SUMS}
    upsert = insertion.on_conflict_do_update(index_elements=budgets.primary_key, set_=changes)
    return upsert.returning(*_STATE, budgets.c.warned, budgets.c.exhausted)


def spent_scopes(db: Database, day: str) -> frozenset[str]:
    """The scopes that have a budget which is spent, in its current period.

    Keys and end users are left out, since every worker reads this at each heartbeat.
    """
    is_spent = (IS_SHARED, _is_flagged, budgets.c.exhausted)
    query = select(budgets.c.scope).where(
        budgets.c.period.in_([*periods_on(day), TOTAL]), *is_spent
    )
    return frozenset(row.scope for row in db.execute(query))
