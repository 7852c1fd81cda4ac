"""Reading and changing accounts: their budgets, limits and backlog."""

from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any

from pydantic import StrictBool, TypeAdapter, ValidationError
from sqlalchemy import Connection, exists, func, or_, select, union

from sluiceway.config.problems import BadValues, unknown
from sluiceway.config.sections import Allowance, Dollars, Limit, Weight
from sluiceway.errors import InvalidRequest
from sluiceway.features.accounts.key_options import ALLOWANCE_IN_WORDS, SECRET, plain_number
from sluiceway.models import tables
from sluiceway.money import counters, uncertain
from sluiceway.money.budgets import (
    SPANS,
    BudgetKey,
    BudgetState,
    Payer,
    account_scope,
    periods_of,
    user_scope,
)
from sluiceway.queue import changes, overrides, queries, roster
from sluiceway.queue.changes import Actor
from sluiceway.queue.overrides import LIMITS, Override
from sluiceway.queue.queries import JobFilter
from sluiceway.queue.services import Services
from sluiceway.schemas import Budget, FrozenModel, Name, Usd
from sluiceway.units import to_nano, to_usd

_COUNT = (Limit, 'a whole number, 1 or more, or "unlimited"')
# For each value that an operator can give: its type, and that type in words.
_VALUES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(SPANS, (Allowance, ALLOWANCE_IN_WORDS)),
    "weight": (Weight, "a number from 0.001 to 1,000,000"),
    "max_concurrency": _COUNT,
    "max_depth": _COUNT,
    **dict.fromkeys(Payer._fields, (Name, "text of 1 to 255 characters")),
    "paused": (StrictBool, "true or false"),
    "usd": (Dollars, "dollars, 0 or more"),
}


class AccountInfo(FrozenModel):
    """One account's jobs, limits and spend. A limit of None is unlimited."""

    account: str
    waiting: int
    running: int
    paused: bool
    weight: float
    max_concurrency: int | None
    max_depth: int | None
    today_usd: Usd  # Cost and uncertain spend, as the budgets count them.
    daily_usd: Usd | None
    week_usd: Usd
    weekly_usd: Usd | None
    month_usd: Usd
    monthly_usd: Usd | None
    today_uncertain_usd: Usd  # The part of `today_usd` that is not known cost.
    month_uncertain_usd: Usd


class AccountDetails(AccountInfo):
    """An account, and the budgets with a limit that its jobs count against."""

    budgets: list[Budget]


class AccountUpdate(FrozenModel, extra="forbid"):
    """What can be set for an account. What is left out, or is null, stays as it is."""

    daily_usd: Allowance | None = None
    weekly_usd: Allowance | None = None
    monthly_usd: Allowance | None = None
    weight: Weight | None = None
    max_concurrency: Limit | None = None
    max_depth: Limit | None = None
    paused: bool | None = None


def checked_account(account: Any) -> str:
    if account == "*":
        raise BadValues({"account": '"*" works only in the settings; name one account'})
    if SECRET.search(name := str(_checked("account", account))):
        raise BadValues({"account": "this is a key, and not an account's name"})
    return name


def set_budget(services: Services, scope: str, caps: Mapping[str, Any], by: Actor) -> None:
    """Store a scope's caps, such as `daily_usd`, and wake the jobs that wait for them."""
    values = _all_checked(caps)
    with services.db.transaction() as connection:
        store_caps(services, connection, scope, values)
        changes.record(services.db, connection, by, "update", scope, values)
    announce(services)


def configure(services: Services, account: str, given: Mapping[str, Any], by: Actor) -> None:
    """Store any of the fields of `AccountUpdate`. If one of them is bad, store none."""
    db, scope = services.db, account_scope(checked_account(account))
    if strays := given.keys() - (known := AccountUpdate.model_fields):
        raise InvalidRequest(f"{min(strays)}: {unknown(min(strays), known, 'option')}")
    values = _all_checked({name: value for name, value in given.items() if value is not None})
    if not values:
        raise InvalidRequest(f"Give at least one of {', '.join(known)}")
    paused = values.pop("paused", None)
    with db.transaction() as connection:
        if paused is not None:
            how = "yes" if paused else None
            overrides.set_pause(connection, overrides.PAUSED_ACCOUNT, account, how)
            changes.record(db, connection, by, changes.pause_or_resume(paused), scope)
        if limits := [Override(n, account, str(values[n])) for n in LIMITS if n in values]:
            overrides.write(connection, limits)
        store_caps(services, connection, scope, {s: values[s] for s in SPANS if s in values})
        if values:
            changes.record(db, connection, by, "update", scope, values)
    announce(services)


def reset(services: Services, account: str, by: Actor) -> None:
    """Drop an account's stored caps and limits, so that the file's apply. A pause stays."""
    scope, db = account_scope(checked_account(account)), services.db
    with db.transaction() as connection:
        overrides.remove(connection, LIMITS, [account])
        overrides.remove(connection, [scope], SPANS)
        counters.update_caps(
            connection, periods_of(scope, services.today()), services.settings.budget
        )
        changes.record(db, connection, by, "reset", scope)
    announce(services)


def set_paused(services: Services, account: str, paused: bool, by: Actor) -> None:
    configure(services, account, {"paused": paused}, by)


def is_new_and_unlimited(services: Services, account: str) -> bool:
    """Whether an account has no budget, not even one for all accounts, and is not known."""
    budgets = read_budgets(services, periods_of(account_scope(account), services.today()))
    return all(each.cap is None for each in budgets) and not is_known(services, account)


def is_known(services: Services, account: str) -> bool:
    """Whether anything but a revoked key has ever named this account."""
    settings, scope = services.settings, account_scope(account)
    if account in {*settings.accounts, *settings.budget.accounts}:
        return True
    if "\x00" in account:
        return False
    stored = tables.overrides.c
    traces = (
        tables.jobs.c.account == account,
        tables.budgets.c.scope == scope,
        tables.totals.c.account == account,
        (tables.api_keys.c.account == account) & tables.api_keys.c.revoked_at.is_(None),
        stored.subject == scope,
        stored.subject.in_([*LIMITS, overrides.PAUSED_ACCOUNT]) & (stored.name == account),
    )
    with services.db.transaction(read_only=True) as connection:
        return bool(connection.scalar(select(or_(*(exists().where(each) for each in traces)))))


def configured_accounts(services: Services) -> set[str]:
    """Return the accounts that have a budget, a limit, a pause or a key that is not revoked."""
    settings, stored, keys = services.settings, tables.overrides.c, tables.api_keys.c
    prefix = account_scope("")
    query = union(
        select(func.substr(stored.subject, len(prefix) + 1)).where(
            stored.subject.like(f"{prefix}%")
        ),
        select(stored.name).where(stored.subject.in_([*LIMITS, overrides.PAUSED_ACCOUNT])),
        select(keys.account).where(keys.revoked_at.is_(None), ~keys.admin),
    )
    in_the_file = {*settings.accounts, *settings.budget.accounts} - {"*"}
    return in_the_file | {name for (name,) in services.db.report(query)}


def settle(
    services: Services, among: JobFilter, usd: Any, provider: str | None
) -> uncertain.Corrected:
    """Record `usd` in place of these jobs' uncertain spend, and wake the jobs that now fit."""
    settled = uncertain.settle(services.db, among, provider, to_nano(_checked("usd", usd)))
    if not settled.calls:
        raise InvalidRequest(
            "No job that matches has ended with uncertain spend, so nothing was recorded"
        )
    announce(services)
    return settled


def budgets_for(
    services: Services,
    account: str | None = None,
    run: str | None = None,
    unlimited: bool = False,
    *,
    api_key: str | None = None,
    user: str | None = None,
) -> list[Budget]:
    """List the overall budgets, then the account's, key's, user's and run's, shortest first.

    Those with no cap are left out, unless `unlimited` is set.
    """
    if user is not None and account is None:
        raise InvalidRequest("user: name the user's `account` too")
    given = {"run": run, "api_key": api_key, "user": user}
    names = {field: _checked(field, name) for field, name in given.items() if name is not None}
    payer = Payer("" if account is None else checked_account(account), **names)
    nobody = (account_scope(""), user_scope("", ""))
    keys = [key for key in payer.budgets(services.today()) if key.scope not in nobody]
    found = read_budgets(services, keys)
    return [
        Budget(
            scope=each.scope,
            period=each.period,
            limit_usd=_usd(each.cap),
            cost_usd=to_usd(each.spent),
            uncertain_usd=to_usd(each.uncertain),
            held_usd=to_usd(each.held),
            left_usd=_usd(each.left),
        )
        for each in found
        if unlimited or each.cap is not None
    ]


def overview(services: Services, only: str | None = None) -> list[AccountInfo]:
    """List the accounts that have jobs, spend this month or settings: longest backlog first."""
    db, settings, today = services.db, services.settings, services.today()
    controls = overrides.controls(db)
    waiting, running = queries.counts_by_account(
        db, None if only is None else checked_account(only)
    )
    names = (
        {only}
        if only is not None
        else {
            *waiting,
            *running,
            *(
                s.partition(":")[2]
                for s, _ in counters.in_use(db, today)
                if s.startswith("account:")
            ),
            *configured_accounts(services),
        }
    )
    states = read_budgets(
        services, [k for name in names for k in periods_of(account_scope(name), today)]
    )
    found = [
        AccountInfo(
            account=name,
            waiting=waiting[name],
            running=running[name],
            paused=name in controls.paused_accounts,
            **controls.limits(name, settings)._asdict(),
            today_usd=to_usd(day.used),
            daily_usd=_usd(day.cap),
            week_usd=to_usd(week.used),
            weekly_usd=_usd(week.cap),
            month_usd=to_usd(month.used),
            monthly_usd=_usd(month.cap),
            today_uncertain_usd=to_usd(day.uncertain),
            month_uncertain_usd=to_usd(month.uncertain),
        )
        for name, day, week, month in zip(
            names, states[::3], states[1::3], states[2::3], strict=True
        )
    ]
    return sorted(found, key=lambda each: (-each.waiting, -each.month_usd, each.account))


def details(services: Services, account: str) -> AccountDetails:
    (info,) = overview(services, account)
    return AccountDetails(**dict(info), budgets=budgets_for(services, account))


def read_budgets(services: Services, keys: Collection[BudgetKey]) -> list[BudgetState]:
    # A process with no providers does not share the workers' file, so it cannot know its caps.
    settings = services.settings
    return counters.read(services.db, keys, settings.budget, as_last_held=not settings.providers)


def store_caps(
    services: Services, connection: Connection, scope: str, caps: Mapping[str, Any]
) -> None:
    """Write caps that have been checked. Call `announce` once the transaction has committed."""
    if caps:
        overrides.write(connection, [Override(scope, span, str(caps[span])) for span in caps])
        keys = [key for key in periods_of(scope, services.today()) if key.span in caps]
        counters.update_caps(connection, keys, services.settings.budget)


def announce(services: Services) -> None:
    """Have the workers read the controls again, and look for jobs that now fit their budget."""
    if services.has_redis:
        roster.tell(services.redis, roster.CONTROLS_CHANNEL, [""])


def _checked(name: str, value: Any) -> Any:
    return _all_checked({name: value})[name]


def _all_checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """Read an operator's values, or raise `BadValues` with every one that is wrong."""
    values, problems = {}, {}
    for name, value in given.items():
        kind, in_words = _VALUES[name]
        try:
            plain = value if name in Payer._fields else plain_number(value)
            values[name] = TypeAdapter(kind).validate_python(plain)
        except ValidationError:
            problems[name] = f"must be {in_words}"
    if problems:
        raise BadValues(problems)
    return values


def _usd(nano: int | None) -> Decimal | None:
    return None if nano is None else to_usd(nano)
