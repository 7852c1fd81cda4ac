"""Charts for the usage page, the dashboard and comparisons. templates/charts.html draws them.

Positions are in percent, so a chart fits any width with no script.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from itertools import groupby
from math import ceil, floor
from typing import NamedTuple

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from sluiceway.formatting import dollars, visible
from sluiceway.money.budgets import TOTAL, BudgetState
from sluiceway.schemas import Usage
from sluiceway.units import to_usd

MAX_DAYS = 366
MIN_COLUMNS = 7  # Or one day's bar would fill the chart.
MAX_LABELS = 3
COLOURS = 5
FAR_ABOVE = 20  # A limit this many times the highest bar would flatten the bars, so it is left out.

Amounts = Sequence[Decimal | None]  # One for each column. None leaves a gap in a line.


@dataclass(frozen=True)
class Column:
    label: str
    is_labelled: bool
    left: float
    width: float
    tooltip: str
    bars: dict[str, tuple[float, float]]  # By colour: the top edge and the height.


@dataclass(frozen=True)
class Chart:
    colours: dict[str, str]  # Each series' CSS class.
    columns: list[Column]
    lines: dict[str, str]  # By colour: an SVG path.
    ticks: dict[str, float]  # Each label's distance from the top, as is `limit`.
    limit: float | None


class Estimate(NamedTuple):
    """A share from 0 to 1 with its interval, and the amount that it is plotted against."""

    name: str
    amount: Decimal
    share: float
    low: float
    high: float


@dataclass(frozen=True)
class Point:
    colour: str
    tooltip: str
    left: float
    top: float
    interval: tuple[float, float]  # The distance of each end from the top.


@dataclass(frozen=True)
class Scatter:
    colours: dict[str, str]
    points: list[Point]
    ticks: dict[str, float]  # Each share's distance from the top.
    amount_ticks: dict[str, float]  # Each amount's distance from the left.


@dataclass(frozen=True)
class BudgetBar:
    name: str
    period: str
    used: Decimal
    uncertain: Decimal  # The part of `used` that is not known cost.
    cap: Decimal | None
    percent: int | None
    segments: dict[str, tuple[float, float]]  # Each part's left edge and width.


def environment(*packages: str) -> Environment:
    """Load our templates and those of `packages`. Whatever a user wrote is shown as text."""
    loaders = [PackageLoader(name) for name in (*packages, __package__)]
    jinja = Environment(
        loader=ChoiceLoader(loaders),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: visible(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    jinja.filters.update(dollars=dollars, number="{:,}".format)
    return jinja


def chart(
    labels: Sequence[str],
    series: Mapping[str, Amounts],
    show: Callable[[Decimal], str],
    *,
    colours: Mapping[str, str] | None = None,
    as_lines: bool = False,
    limit: Decimal | None = None,
    tick_steps: Sequence[float] = (),
) -> Chart:
    """Stack the series as bars, or draw them as lines. `show` formats an amount.

    The axis takes the first of `tick_steps` that is large enough, or else a round decimal one.
    """
    colours = {
        name: (colours or {}).get(name, f"series{index % COLOURS}")
        for index, name in enumerate(series)
    }
    stacks = [
        {name: amount for name, amounts in series.items() if (amount := amounts[index])}
        for index in range(len(labels))
    ]
    heights = [max(s.values(), default=0) if as_lines else sum(s.values()) for s in stacks]
    highest = Decimal(max(heights, default=0))
    if limit is not None and 0 < highest * FAR_ABOVE < limit:
        limit = None
    ticks = _ticks(max(highest, limit or highest), tick_steps)
    width, every = 100 / max(len(labels), MIN_COLUMNS), ceil(len(labels) / MAX_LABELS)

    def depth(amount: Decimal) -> float:
        return round(100 - _percent(amount, ticks[-1]), 3)

    def column(index: int, label: str) -> Column:
        bars, below = {}, Decimal(0)
        for name, amount in () if as_lines else stacks[index].items():
            below += amount
            bars[colours[name]] = (depth(below), _percent(amount, ticks[-1]))
        parts = ", ".join(f"{name} {show(amount)}" for name, amount in stacks[index].items())
        is_labelled = index % every == every // 2
        tooltip = f"{label}: {parts or 'none'}"
        return Column(label, is_labelled, round(width * index, 3), round(width, 3), tooltip, bars)

    def line(amounts: Amounts) -> str:
        points = [
            None if amount is None else f"{width * (index + 0.5):.2f} {depth(amount)}"
            for index, amount in enumerate(amounts)
        ]
        stretches = [list(filter(None, stretch)) for _, stretch in groupby(points, bool)]
        # "h0" makes a lone point show as a dot.
        return "".join(f"M{'L'.join(stretch)}h0" for stretch in stretches if stretch)

    return Chart(
        colours=colours,
        columns=[column(index, label) for index, label in enumerate(labels)],
        lines={colours[name]: line(series[name]) for name in series if as_lines},
        ticks={show(tick): depth(tick) for tick in ticks},
        limit=None if limit is None else depth(limit),
    )


def scatter(estimates: Sequence[Estimate], show: Callable[[Decimal], str]) -> Scatter:
    """Plot shares against amounts. The shares' axis runs from below every interval up to 100%."""
    colours = {each.name: f"series{index % COLOURS}" for index, each in enumerate(estimates)}
    amounts = _ticks(max(each.amount for each in estimates), ())
    below_whole = 100 - floor(100 * min(each.low for each in estimates))
    step = next(each for each in (1, 2, 5, 10, 25) if below_whole <= 4 * each)
    span = step * ceil(below_whole / step)

    def depth(share: float) -> float:
        return round(100 * (100 - 100 * share) / span, 3)

    def point(each: Estimate) -> Point:
        figures = f"{each.share:.1%} ({each.low:.1%} to {each.high:.1%}), {show(each.amount)}"
        left, ends = _percent(each.amount, amounts[-1]), (depth(each.high), depth(each.low))
        return Point(colours[each.name], f"{each.name}: {figures}", left, depth(each.share), ends)

    return Scatter(
        colours=colours,
        points=list(map(point, estimates)),
        ticks={f"{100 - less}%": _percent(less, span) for less in range(0, span + 1, step)},
        amount_ticks={show(tick): _percent(tick, amounts[-1]) for tick in amounts},
    )


def spend_chart(
    labels: Sequence[str], cost: Amounts, uncertain: Amounts, limit: Decimal | None = None
) -> Chart:
    series = {"Cost": cost, "Uncertain": uncertain}
    colours = {name: name.lower() for name in series}
    return chart(labels, series, dollars, colours=colours, limit=limit)


def daily_chart(days: Mapping[str | None, Usage], daily_budget: Decimal | None) -> Chart | None:
    """Chart the spend of each day from the first to the last, or of the last year of them."""
    usages = {date.fromisoformat(day): usage for day, usage in days.items() if day}
    if not usages:
        return None
    count = min((max(usages) - min(usages)).days + 1, MAX_DAYS)
    shown = [max(usages) - timedelta(days=ago) for ago in reversed(range(count))]
    found = [usages.get(day, Usage()) for day in shown]
    return spend_chart(
        [f"{day.day} {day:%b}" for day in shown],
        [usage.cost_usd for usage in found],
        [usage.uncertain_usd for usage in found],
        daily_budget,
    )


def budget_bar(budget: BudgetState) -> BudgetBar:
    kind, _, name = budget.scope.partition(":")
    segments, left = {}, 0.0
    if budget.cap is not None:
        whole = max(budget.cap, budget.used + budget.held, 1)
        parts = {"cost": budget.spent, "uncertain": budget.uncertain, "held": budget.held}
        for part, nano in parts.items():
            segments[part] = (round(left, 3), width := _percent(nano, whole))
            left += width
    return BudgetBar(
        name=f"{kind.capitalize()} {name}".strip(),
        period="whole run" if budget.period == TOTAL else budget.period,
        used=to_usd(budget.used),
        uncertain=to_usd(budget.uncertain),
        cap=None if budget.cap is None else to_usd(budget.cap),
        percent=100 * budget.used // budget.cap if budget.cap else None,
        segments=segments,
    )


def _ticks(highest: Decimal, preferred: Sequence[float]) -> list[Decimal]:
    """Round amounts from zero to just above `highest`."""
    if not highest:
        return [Decimal(0), Decimal(1)]
    unit = Decimal(10) ** (highest.adjusted() - 1)
    steps = [*(Decimal(str(each)) for each in preferred), *(unit * n for n in (5, 10, 20, 50))]
    step = next(each for each in steps if highest < 4 * each)
    return [step * index for index in range(int(highest // step) + 2)]


def _percent(part: Decimal | int, whole: Decimal | int) -> float:
    return round(float(100 * part / whole), 3)
