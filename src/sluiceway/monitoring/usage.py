"""The usage report: its figures in order and in columns, as CSV, as JSON and as one HTML page.

Each function takes one `Usage`, or groups of them together with `by`, the field or the tuple of
fields that they are grouped by.
"""

import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from sluiceway.formatting import dollars, escape_formula, places_for, visible
from sluiceway.money.budgets import BudgetState
from sluiceway.money.usage import By, fields_of
from sluiceway.monitoring.charts import budget_bar, daily_chart, environment
from sluiceway.schemas import Json, Usage

Groups = Mapping[Any, Usage]  # A key is a name or None, or a tuple of those.

HEADINGS = {
    "calls": "Calls",
    "input_tokens": "Tokens in",
    "output_tokens": "Tokens out",
    "cost_usd": "Cost",
    "uncertain_usd": "Uncertain",
    "held_usd": "Held",
    "saved_usd": "Saved",
}
# CSV and JSON have more than a table has room for. New columns go last, for readers by position.
EXACT = (
    *(*HEADINGS, "cached_tokens", "reasoning_tokens", "batched_calls", "batch_saved_usd"),
    *("cache_write_tokens", "prompt_cache_saved_usd"),
)


def usage_csv(usage: Usage | Groups, by: By = None) -> str:
    """Write CSV with no line of totals, which would double the sum of a column."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    if isinstance(usage, Usage):
        writer.writerows([EXACT, _exact(usage).values()])
    else:
        writer.writerow([*fields_of(by), *EXACT])
        for key, group in ordered(usage, by).items():
            cells = [escape_formula(visible(name or "")) for name in names(key)]
            writer.writerow([*cells, *_exact(group).values()])
    return text.getvalue()


def usage_json(usage: Usage | Groups, by: By = None) -> str:
    """Write one object, or a list with one for each group. Money is an exact decimal string."""
    if isinstance(usage, Usage):
        return json.dumps(_exact(usage), indent=2)
    groups = [
        dict(zip(fields_of(by), names(key), strict=True)) | _exact(group)
        for key, group in ordered(usage, by).items()
    ]
    return json.dumps(groups, indent=2)


def usage_page(
    usage: Usage | Groups,
    by: By = None,
    *,
    days: Groups,
    daily_budget: Decimal | None = None,
    budgets: Sequence[BudgetState] = (),
    caption: str = "",
) -> str:
    """Write an HTML page that needs no script and no network. `days` is the same usage by day."""
    if isinstance(usage, Usage):
        overall, by, groups = usage, "day", ordered(days, "day")
    else:
        overall, groups = total(usage.values()), ordered(usage, by)
    *lines, totals = columns([*groups.values(), overall])
    page = (
        environment()
        .get_template("usage.html")
        .render(
            caption=caption,
            total=overall,
            daily_budget=daily_budget,
            chart=daily_chart(days, daily_budget),
            budgets=[budget_bar(budget) for budget in budgets],
            grouping=heading(by),
            headings=HEADINGS.values(),
            lines=list(zip(map(label, groups), lines, strict=True)),
            totals=totals,
        )
    )
    # As ASCII, the page survives a shell that redirects it in another encoding.
    return page.encode("ascii", "xmlcharrefreplace").decode()


def total(usages: Iterable[Usage]) -> Usage:
    usages = list(usages)
    return Usage(**{name: sum(getattr(each, name) for each in usages) for name in EXACT})


def ordered(groups: Groups, by: By) -> Groups:
    """Sort days by date, and anything else with the biggest spender first."""
    by_name = sorted(groups.items(), key=lambda group: [name or "" for name in names(group[0])])
    by_day = fields_of(by)[:1] == ("day",)
    return dict(by_name if by_day else sorted(by_name, key=lambda group: -_spend(group[1])))


def names(key: Any) -> tuple[str | None, ...]:
    return key if isinstance(key, tuple) else (key,)


def heading(by: By) -> str:
    return " / ".join(fields_of(by)).replace("_", " ").capitalize()


def label(key: Any) -> str:
    return " / ".join(visible(name) if name else "(none)" for name in names(key))


def columns(usages: Iterable[Usage], fields: Iterable[str] = HEADINGS) -> list[list[str]]:
    """Format these fields of each usage, with a column's decimal points in line."""
    usages = list(usages)
    by_column = [_column([getattr(each, name) for each in usages], name) for name in fields]
    return [list(figures) for figures in zip(*by_column, strict=True)]


def _spend(usage: Usage) -> Decimal:
    return usage.cost_usd + usage.uncertain_usd


def _column(values: list[Decimal], name: str) -> list[str]:
    if not name.endswith("_usd"):
        return [f"{value:,}" for value in values]
    places = places_for(values)
    return [dollars(value, places) for value in values]


def _exact(usage: Usage) -> Json:
    figures = usage.model_dump(mode="json")
    return {name: figures[name] for name in EXACT}
