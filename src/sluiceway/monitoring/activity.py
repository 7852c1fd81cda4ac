"""What has happened lately: calls, waits, failures and spend over time, and who is spending."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import NamedTuple
from zoneinfo import ZoneInfo

from sluiceway.errors import Kind
from sluiceway.features.accounts.manage import read_budgets
from sluiceway.formatting import brief_duration
from sluiceway.money.budgets import (
    OVERALL,
    BudgetKey,
    BudgetState,
    account_scope,
    period_end,
    periods_of,
)
from sluiceway.monitoring import failures, stats
from sluiceway.monitoring.charts import Amounts, Chart, chart, daily_chart, spend_chart
from sluiceway.monitoring.stats import CallCounts, MeanWait
from sluiceway.monitoring.status import Memo
from sluiceway.queue.services import Services
from sluiceway.schemas import PRIORITIES, Usage
from sluiceway.units import to_usd

STEPS = 60
MAX_SERIES = 4  # With more, the smallest are added up as "all others".
RATE_WINDOW_S, MIN_RATE_WINDOW_S, RATE_FRESH_S = 600, 60, 10
DAYS = 30
NEW_FOR_S = 900
WAIT_STEPS = (0.02, 0.1, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 21_600)


class Range(NamedTuple):
    name: str
    step_s: int
    step_name: str
    time_format: str = "%H:%M"


RANGES = {
    "5m": Range("5 minutes", 5, "5 seconds", "%H:%M:%S"),
    "1h": Range("1 hour", 60, "minute"),
    "6h": Range("6 hours", 360, "6 minutes"),
}


@dataclass(frozen=True)
class Spender:
    """An account's budgets, or the overall ones, and whether they will last."""

    account: str | None
    today: BudgetState
    week: BudgetState
    month: BudgetState
    hourly: int  # Nano-dollars, at the rate of the last ten minutes.
    seconds_left: float | None  # Set if at that rate a budget runs out before its period ends.
    is_refusing: bool  # One of these budgets has refused a job lately, and would do so again.

    @property
    def has_limit(self) -> bool:
        return any(each.cap is not None for each in (self.today, self.week, self.month))

    @property
    def is_spent(self) -> bool:
        return any(
            each.cap is not None and each.used >= each.cap
            for each in (self.today, self.week, self.month)
        )


class Activity:
    def __init__(self, services: Services, memo: Memo) -> None:
        self._services, self._db, self._memo = services, services.db, memo
        self._timezone = services.settings.budget.timezone

    def default_range(self) -> str:
        """An hour, unless the first call ever is so recent that the charts would be nearly bare."""
        return "5m" if stats.first_call_at(self._db) > self._db.now() - NEW_FOR_S else "1h"

    def charts(self, span: Range) -> dict[str, Chart | None]:
        """Chart the calls, waits, failures and spend. A chart with nothing to show is None."""
        last = int(self._db.now() // span.step_s)
        steps = range(last - STEPS + 1, last + 1)
        # Only the last two steps are read each time. The rest are read again once in each step.
        older = self._memo.get((span, last), lambda: self._read(span, steps[:-2]), span.step_s)
        latest = self._read(span, steps[-2:])
        calls, waits = older[0] + latest[0], older[1] + latest[1]

        zone = ZoneInfo(self._timezone)
        labels = [
            f"{datetime.fromtimestamp(step * span.step_s, zone):{span.time_format}}"
            for step in steps
        ]
        made = _series(steps, ((each.provider, each.step, each.calls) for each in calls))
        made = {
            name: made[name] for name in (*self._services.settings.providers, *made) if name in made
        }
        failed = _series(steps, ((c.error, c.step, c.calls) for c in calls if c.error))
        means = {
            (each.priority, each.step): Decimal(f"{max(0, each.seconds):.3f}") for each in waits
        }
        waited: dict[str, Amounts] = {
            PRIORITIES[rank]: [means.get((rank, step)) for step in steps]
            for rank in sorted({each.priority for each in waits})
        }
        cost, uncertain = (
            _sums(steps, ((each.step, to_usd(getattr(each, part))) for each in calls))
            for part in ("cost", "uncertain")
        )
        count = "{:,.0f}".format
        errors = {name: f"error{index}" for index, name in enumerate(failed)}
        charts = {
            "Calls": chart(labels, made, count, tick_steps=(1, 2)),
            "Mean wait for the first call": chart(
                labels,
                waited,
                lambda seconds: brief_duration(float(seconds)),
                colours={name: name for name in PRIORITIES},
                as_lines=True,
                tick_steps=WAIT_STEPS,
            ),
            "Failed calls": chart(labels, failed, count, colours=errors, tick_steps=(1, 2)),
            "Spend": spend_chart(labels, cost, uncertain),
        }
        has_data = (made, waited, failed, any(cost) or any(uncertain))
        return {
            name: charts[name] if has else None for name, has in zip(charts, has_data, strict=True)
        }

    def failed_jobs(self, span: Range) -> tuple[int, dict[Kind, int]]:
        """When the charts of this range begin, and the jobs that have failed since, by cause."""
        since = (int(self._db.now() // span.step_s) - STEPS + 1) * span.step_s
        return since, failures.count_by_cause(self._db, since)

    def spend_by_account(self, whole_month: bool = False) -> dict[str, int]:
        today = self._services.today()
        period = today[:7] if whole_month else today
        return self._memo.get(period, lambda: stats.spend_by_account(self._db, period))

    def biggest_spenders(self, count: int) -> list[Spender]:
        today = {account: used for account, used in self.spend_by_account().items() if used}
        return self.spenders(heapq.nlargest(count, today, key=today.__getitem__))

    def spenders(self, accounts: Sequence[str | None]) -> list[Spender]:
        """Read these accounts' budgets and rates. None stands for all accounts together."""
        now, today = self._db.now(), self._services.today()
        rates = self._memo.get("rates", self._hourly_rates, RATE_FRESH_S)
        refusing = {budget.scope for budget in self._memo.get("refusing", self._refusing)}
        keys = [key for account in accounts for key in periods_of(_scope(account), today)]
        budgets, found = read_budgets(self._services, keys), []
        for number, account in enumerate(accounts):
            day, week, month = budgets[3 * number : 3 * number + 3]
            hourly = sum(rates.values()) if account is None else rates.get(account, 0)
            lasts = (self._runs_out_in(budget, hourly, now) for budget in (day, week, month))
            left = min((seconds for seconds in lasts if seconds is not None), default=None)
            found.append(Spender(account, day, week, month, hourly, left, day.scope in refusing))
        return found

    def daily_chart(self, account: str | None) -> Chart | None:
        """Chart the last 30 days from the budgets' running sums, and not from the ledger."""
        today = date.fromisoformat(self._services.today())
        keys = [BudgetKey(_scope(account), str(today - timedelta(ago))) for ago in range(DAYS)]
        budgets = read_budgets(self._services, keys)
        if not any(budget.used for budget in budgets):
            return None
        days: dict[str | None, Usage] = {
            each.period: Usage(cost_usd=to_usd(each.spent), uncertain_usd=to_usd(each.uncertain))
            for each in budgets
        }
        return daily_chart(days, None if budgets[0].cap is None else to_usd(budgets[0].cap))

    def _runs_out_in(self, budget: BudgetState, hourly: int, now: float) -> float | None:
        """Return the seconds that the budget lasts at this rate, or None if it lasts its period."""
        if not hourly or budget.cap is None:
            return None
        seconds = 3600 * max(0, budget.cap - budget.used) / hourly
        return seconds if now + seconds < (period_end(budget.period, self._timezone) or 0) else None

    def _read(self, span: Range, steps: range) -> tuple[list[CallCounts], list[MeanWait]]:
        between = (self._db, span.step_s, steps[0], steps[-1])
        return stats.calls_by_step(*between), stats.waits_by_step(*between)

    def _refusing(self) -> list[BudgetState]:
        return failures.refusing_budgets(self._services, self._db.now() - failures.RECENT_S)

    def _hourly_rates(self) -> dict[str, int]:
        now = self._db.now()
        spent, first_at = stats.recent_spend(self._db, now - RATE_WINDOW_S)
        seconds = round(max(now - first_at, MIN_RATE_WINDOW_S))
        return {account: nano * 3600 // seconds for account, nano in spent.items()}


def _scope(account: str | None) -> str:
    return OVERALL if account is None else account_scope(account)


def _series(steps: range, counts: Iterable[tuple[str, int, int]]) -> dict[str, Amounts]:
    """Sum counts by name and step. The names are sorted, so that each keeps its colour."""
    by_name = defaultdict(list)
    for name, step, count in counts:
        if count:
            by_name[name].append((step, Decimal(count)))
    names = sorted(by_name, key=lambda name: -sum(count for _, count in by_name[name]))
    shown = names if len(names) <= MAX_SERIES else names[: MAX_SERIES - 1]
    series = {name: _sums(steps, by_name[name]) for name in sorted(shown)}
    if rest := [each for name in names[len(shown) :] for each in by_name[name]]:
        series["all others"] = _sums(steps, rest)
    return series


def _sums(steps: range, amounts: Iterable[tuple[int, Decimal]]) -> Amounts:
    sums = dict.fromkeys(steps, Decimal(0))
    for step, amount in amounts:
        sums[step] += amount
    return list(sums.values())
