"""Reading and changing accounts: their budgets, limits and backlog."""

from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any

from pydantic import TypeAdapter, ValidationError

from sluiceway.config.sections import Allowance, Dollars, Limit, Weight
from sluiceway.errors import InvalidRequest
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
from sluiceway.queue import overrides, queries, roster
from sluiceway.queue.overrides import LIMITS, Override
from sluiceway.queue.queries import JobFilter
from sluiceway.queue.services import Services
from sluiceway.schemas import Budget, FrozenModel, Name, Usd
from sluiceway.units import to_nano, to_usd

_COUNT = (Limit, 'a whole number, 1 or more, or "unlimited"')
# For each value that an operator can give: its type, and that type in words.
_VALUES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(SPANS, (Allowance, 'dollars, 0 or more, or "unlimited"')),
    "weight": (Weight, "a number from 0.001 to 1,000,000"),
    "max_concurrency": _COUNT,
    "max_depth": _COUNT,
    **dict.fromkeys(Payer._fields, (Name, "text of 1 to 255 characters")),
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


def checked_account(account: Any) -> str:
    if account == "*":
        raise InvalidRequest('account: "*" works only in the settings; name one account')
    return str(_checked("account", account))


def set_budget(services: Services, scope: str, caps: Mapping[str, Any]) -> None:
    """Store a scope's caps, such as `daily_usd`, and wake the jobs that wait for them."""
    _store(
        services, scope, [Override(scope, span, str(_checked(span, caps[span]))) for span in caps]
    )


def configure(services: Services, account: str, values: Mapping[str, Any]) -> None:
    """Store any of an account's caps and limits. If one of them is bad, store none."""
    scope = account_scope(checked_account(account))
    texts = {name: str(_checked(name, value)) for name, value in values.items()}
    given = [
        Override(name, account, text) if name in LIMITS else Override(scope, name, text)
        for name, text in texts.items()
    ]
    _store(services, scope, given)


def reset(services: Services, account: str) -> None:
    """Drop an account's stored caps and limits, so that the file's apply. A pause stays."""
    scope, db = account_scope(checked_account(account)), services.db
    with db.transaction() as connection:
        overrides.remove(connection, [scope], SPANS)
        overrides.remove(connection, LIMITS, [account])
        counters.update_caps(
            connection, periods_of(scope, services.today()), services.settings.budget
        )
    _announce(services)


def set_paused(services: Services, account: str, paused: bool) -> None:
    name = checked_account(account)
    overrides.set_pause(services.db, overrides.PAUSED_ACCOUNT, name, "yes" if paused else None)
    _announce(services)


def settle(
    services: Services, among: JobFilter, usd: Any, provider: str | None
) -> uncertain.Corrected:
    """Record `usd` in place of these jobs' uncertain spend, and wake the jobs that now fit."""
    settled = uncertain.settle(services.db, among, provider, to_nano(_checked("usd", usd)))
    if not settled.calls:
        raise InvalidRequest(
            "No job that matches has ended with uncertain spend, so nothing was recorded"
        )
    _announce(services)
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
            *controls.paused_accounts,
            *controls.stored_limits,
            *({*settings.accounts, *settings.budget.accounts} - {"*"}),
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
        )
        for name, day, week, month in zip(
            names, states[::3], states[1::3], states[2::3], strict=True
        )
    ]
    return sorted(found, key=lambda each: (-each.waiting, -each.month_usd, each.account))


def read_budgets(services: Services, keys: Collection[BudgetKey]) -> list[BudgetState]:
    # A process with no providers does not share the workers' file, so it cannot know its caps.
    settings = services.settings
    return counters.read(services.db, keys, settings.budget, as_last_held=not settings.providers)


def _store(services: Services, scope: str, given: list[Override]) -> None:
    spans = {each.name for each in given if each.subject == scope}
    keys = [key for key in periods_of(scope, services.today()) if key.span in spans]
    with services.db.transaction() as connection:
        overrides.write(connection, given)
        counters.update_caps(connection, keys, services.settings.budget)
    _announce(services)


def _announce(services: Services) -> None:
    """Have the workers read the controls again, and look for jobs that now fit their budget."""
    if services.has_redis:
        roster.tell(services.redis, roster.CONTROLS_CHANNEL, [""])


def _checked(name: str, value: Any) -> Any:
    kind, in_words = _VALUES[name]
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError:
        raise InvalidRequest(f"{name}: must be {in_words}") from None


def _usd(nano: int | None) -> Decimal | None:
    return None if nano is None else to_usd(nano)
