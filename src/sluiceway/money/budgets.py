"""Which budgets a call counts against, and whether it fits them."""

from calendar import monthrange
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any, Literal, NamedTuple, Self, get_args
from urllib.parse import unquote

from sluiceway.config.sections import Allowance, Allowances, BudgetSettings
from sluiceway.formatting import dollars, visible
from sluiceway.units import day_start, to_nano, to_usd

OVERALL = "overall"
TOTAL = "total"  # The one period of a run's budget.
HOLD_TOO_LARGE = "its hold is too large"

Span = Literal["daily_usd", "weekly_usd", "monthly_usd", "total_usd"]
SPANS: tuple[Span, ...] = get_args(Span)  # From the shortest to the longest.
# The caps that `set_budget` and `--max-usd` stored: scope -> span -> dollars, or "unlimited".
Overrides = Mapping[str, Mapping[str, str]]


class BudgetKey(NamedTuple):
    scope: str  # "overall", "account:NAME", "api_key:ID", "user:ACCOUNT/NAME" or "run:NAME".
    period: str  # A day "2030-01-31", a week "2030-W05", a month "2030-01", or "total".

    @property
    def span(self) -> Span:
        return _span(self.period)


@dataclass(frozen=True, slots=True)
class BudgetState:
    """One budget's cap and counters in one period."""

    scope: str
    period: str
    cap: int | None  # Nano-dollars, as are the rest. None is unlimited.
    spent: int = 0
    uncertain: int = 0
    held: int = 0

    @property
    def span(self) -> Span:
        return _span(self.period)

    @property
    def used(self) -> int:
        return self.spent + self.uncertain

    @property
    def left(self) -> int | None:
        return None if self.cap is None else max(0, self.cap - self.used - self.held)

    def fits(self, hold: int) -> bool:
        return self.cap is None or self.used + self.held + hold <= self.cap

    def can_spare(self, hold: int) -> bool:
        """Whether there is room for a hold that is larger than its call is likely to need.

        One such hold may take a tenth of what is unspent, and less as other holds mount. Together
        they leave more than half of it free, so that short calls still run side by side.
        """
        return self.cap is None or 10 * hold <= self.cap - self.used - 2 * self.held

    def could_fit(self, hold: int) -> bool:
        """Whether the hold would fit if the calls in flight turned out to cost nothing."""
        return self.cap is None or self.used + hold <= self.cap

    def is_too_small(self, hold: int) -> bool:
        """Whether the hold is larger than the whole cap. A cap of 0 counts as spent instead."""
        return 0 < (self.cap or 0) < hold

    def is_spent_for(self, hold: int, usual_hold: Callable[[], float]) -> bool:
        """Whether refusing this hold means that the budget is spent, and not that the call is dear.

        It does if most of the budget is used, and the hold is much like those that it has granted.
        """
        if self.cap is None or self.could_fit(hold):
            return False
        return self.used >= self.cap or (2 * self.used >= self.cap and hold <= 2 * usual_hold())

    def refusal(self, hold: int) -> str:
        """Explain why this hold does not fit."""
        most, cap = dollars(to_usd(hold)), dollars(to_usd(self.cap or 0))
        if not self.is_too_small(hold):
            left = dollars(to_usd(max(0, (self.cap or 0) - self.used)))
            return f"{self}, which leaves {left}, and this call could cost {most}"
        return (
            f"{HOLD_TOO_LARGE}: this call could cost {most}, and the whole budget {self._name} "
            f"is {cap}. Lower `max_tokens`, send less, or raise the budget."
        )

    def __str__(self) -> str:
        cap = "no limit" if self.cap is None else dollars(to_usd(self.cap))
        used = dollars(to_usd(self.used))
        return f"the budget {self._name} has used {used} of {cap}"

    @property
    def _name(self) -> str:
        """A caller chooses a user's name, which must not be able to forge a line of the log."""
        return f"{visible(self.scope)} ({self.period})"


class Alert(NamedTuple):
    event: Literal["budget_warning", "budget_spent"]
    budget: BudgetState


def account_scope(account: str) -> str:
    return f"account:{account}"


def key_scope(key_id: str) -> str:
    return f"api_key:{key_id}"


def user_scope(account: str, user: str) -> str:
    """An end user's scope. With "" for the user, that of the account's requests that name none.

    A slash in the account is escaped, so that no two pairs of names give the same scope.
    """
    return f"user:{account.replace('%', '%25').replace('/', '%2F')}/{user}"


def run_scope(run: str) -> str:
    return f"run:{run}"


def names_in(scope: str) -> dict[str, str]:
    """The fields of `Payer` that a scope fixes, and their values."""
    kind, _, name = scope.partition(":")
    if kind == "user":
        account, _, user = name.partition("/")
        return {"account": unquote(account), "user": user}
    return {kind: name} if name else {}


@lru_cache(maxsize=16)
def periods_on(day: str) -> tuple[str, str, str]:
    """A day, its week and its month. Weeks begin on Monday, and are numbered as in ISO 8601."""
    return day, f"{date.fromisoformat(day):%G-W%V}", day[:7]


def periods_of(scope: str, day: str) -> list[BudgetKey]:
    periods = (TOTAL,) if scope.startswith("run:") else periods_on(day)
    return [BudgetKey(scope, period) for period in periods]


class Payer(NamedTuple):
    """The names that decide which budgets pay for a job. Jobs and attempts have these columns."""

    account: str
    run: str = ""
    api_key: str = ""
    user: str = ""

    @classmethod
    def of(cls, named: Any) -> Self:
        """Read the names from a request, or from the row of a job or an attempt."""
        return cls(*(getattr(named, name) or "" for name in cls._fields))

    @property
    def scopes(self) -> list[str]:
        """The scopes of all the budgets that its calls count against."""
        return [
            OVERALL,
            account_scope(self.account),
            *([key_scope(self.api_key)] if self.api_key else []),
            user_scope(self.account, self.user),
            *([run_scope(self.run)] if self.run else []),
        ]

    def budgets(self, day: str) -> list[BudgetKey]:
        return [key for scope in self.scopes for key in periods_of(scope, day)]


def days_in(period: str) -> list[date]:
    """The days of a day, a week or a month."""
    if (span := _span(period)) == "monthly_usd":
        first = date.fromisoformat(f"{period}-01")
        count = monthrange(first.year, first.month)[1]
    else:
        first, count = date.fromisoformat(period), 7 if span == "weekly_usd" else 1
    return [first + timedelta(days=number) for number in range(count)]


def period_end(period: str, timezone: str) -> float | None:
    """Return the local midnight that ends the period. A day may have 23 or 25 hours."""
    if period == TOTAL:
        return None
    return day_start(str(days_in(period)[-1] + timedelta(days=1)), timezone)


def cap_of(key: BudgetKey, settings: BudgetSettings, overrides: Overrides) -> int | None:
    """Return a budget's cap in nano-dollars, or None. A stored cap overrides the file's."""
    span = _span(key.period)
    allowance: Allowance | str = overrides.get(key.scope, {}).get(span) or getattr(
        _configured(key.scope, settings), span, "unlimited"
    )
    return None if allowance == "unlimited" else to_nano(Decimal(allowance))


def blocker(budgets: Iterable[BudgetState], hold: int) -> BudgetState | None:
    """Return the budget that the hold does not fit, if any.

    Of several, prefer one that is spent to one that is full of holds, then the longest period.
    """
    if not hold:
        return None
    full = [budget for budget in budgets if not budget.fits(hold)]
    return min(
        full, key=lambda budget: (budget.could_fit(hold), _longest_first(budget)), default=None
    )


def _longest_first(budget: BudgetState) -> int:
    return -SPANS.index(budget.span)


def _span(period: str) -> Span:
    if period == TOTAL:
        return "total_usd"
    if "W" in period:
        return "weekly_usd"
    return "daily_usd" if period.count("-") == 2 else "monthly_usd"


def _configured(scope: str, settings: BudgetSettings) -> Allowances | None:
    if scope == OVERALL:
        return settings
    if not settings.accounts or "account" not in (names := names_in(scope)):
        return None
    account = settings.accounts.get(names["account"], settings.accounts.get("*"))
    return account.each_user if account and "user" in names else account
