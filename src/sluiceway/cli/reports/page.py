"""Usage as one HTML page that needs no script and no network."""

from collections.abc import Sequence
from decimal import Decimal

from jinja2 import Environment, PackageLoader, StrictUndefined

from sluiceway.cli.reports import figures
from sluiceway.cli.reports.charts import budget_bar, daily_chart
from sluiceway.cli.reports.figures import Groups
from sluiceway.policy.budgets import BudgetState
from sluiceway.schemas import Grouping, Usage


def usage_page(
    usage: Usage | Groups,
    by: Grouping | None = None,
    *,
    days: Groups,
    daily_budget: Decimal | None = None,
    budgets: Sequence[BudgetState] = (),
    caption: str = "",
) -> str:
    """`days` is the same usage by day, and `caption` says what it covers."""
    if isinstance(usage, Usage):
        total, by, groups = usage, "day", dict(figures.ordered(days, "day"))
    else:
        total, groups = figures.total(usage.values()), dict(figures.ordered(usage, by))
    *lines, totals = figures.columns([*groups.values(), total])
    jinja = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    jinja.filters["dollars"] = figures.dollars
    page = jinja.get_template("usage.html").render(
        caption=figures.visible(caption),
        total=total,
        daily_budget=daily_budget,
        chart=daily_chart(days, daily_budget),
        budgets=[budget_bar(budget) for budget in budgets],
        grouping=figures.heading(by),
        headings=figures.HEADINGS.values(),
        lines=list(zip(map(figures.label, groups), lines, strict=True)),
        totals=totals,
    )
    # As ASCII, the page survives a shell that redirects it in another encoding.
    return page.encode("ascii", "xmlcharrefreplace").decode()
