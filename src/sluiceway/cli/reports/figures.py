"""Usage as lines of figures, and figures and names as people read them."""

import re
from collections.abc import Iterable, Mapping
from decimal import Decimal

from sluiceway.schemas import Grouping, Usage

Groups = Mapping[str | None, Usage]

HEADINGS = {
    "calls": "Calls",
    "input_tokens": "Tokens in",
    "output_tokens": "Tokens out",
    "cost_usd": "Cost",
    "uncertain_usd": "Uncertain",
    "held_usd": "Held",
    "saved_usd": "Saved",
}
UNNAMED = "(none)"
# Control characters, line separators, marks that reverse the text, and halves of characters.
UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def total(usages: Iterable[Usage]) -> Usage:
    usages = list(usages)
    return Usage(**{name: sum(getattr(each, name) for each in usages) for name in HEADINGS})


def ordered(groups: Groups, by: Grouping | None) -> list[tuple[str | None, Usage]]:
    """Days in order; anything else with the biggest spender first."""
    by_name = sorted(groups.items(), key=lambda group: group[0] or "")
    return by_name if by == "day" else sorted(by_name, key=lambda group: -spend(group[1]))


def spend(usage: Usage) -> Decimal:
    """What counts against a budget."""
    return usage.cost_usd + usage.uncertain_usd


def heading(by: Grouping | None) -> str:
    return (by or "").replace("_", " ").capitalize()


def label(name: str | None) -> str:
    return visible(name) if name else UNNAMED


def visible(text: str) -> str:
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def places_for(amounts: Iterable[Decimal]) -> int:
    """Enough decimal places to show the smallest of these amounts to two digits."""
    return min(9, max([2, *(1 - amount.adjusted() for amount in amounts if amount)]))


def dollars(amount: Decimal, places: int | None = None) -> str:
    if places is None:
        places = min(places_for([amount]), max(2, len(f"{amount.normalize():f}".partition(".")[2])))
    return f"${amount:,.{places}f}"


def columns(usages: Iterable[Usage]) -> list[list[str]]:
    """For each usage, its figures under `HEADINGS`, with the decimal points in line."""
    usages = list(usages)
    by_column = [_column([getattr(each, name) for each in usages], name) for name in HEADINGS]
    return [list(figures) for figures in zip(*by_column, strict=True)]


def _column(values: list[Decimal], name: str) -> list[str]:
    if not name.endswith("_usd"):
        return [f"{value:,}" for value in values]
    places = places_for(values)
    return [dollars(value, places) for value in values]
