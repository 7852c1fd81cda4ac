"""Money, time, counts and users' text, as people read them."""

import re
from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import humanize

# Control characters, line separators, marks that reverse the text, and lone surrogates.
UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
FORMULA_MARKS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def dollars(usd: Decimal, places: int | None = None) -> str:
    """Show cents, or up to three significant digits of an amount below a dollar."""
    if usd < 0:
        return f"-{dollars(-usd, places)}"
    if places is not None:
        return f"${usd:,.{places}f}"
    whole, fraction = f"{usd:,.{max(2, 2 - usd.adjusted())}f}".split(".")
    return f"${whole}.{fraction.rstrip('0').ljust(2, '0')}"


def places_for(amounts: Iterable[Decimal]) -> int:
    """The decimal places that show the smallest amount of a column to two digits."""
    return min(9, max([2, *(1 - amount.adjusted() for amount in amounts if amount)]))


def duration(seconds: float) -> str:
    """Show a span in its two largest units, such as "2 hours and 5 minutes"."""
    unit = "seconds" if seconds < 3600 else "minutes" if seconds < 86_400 else "hours"
    return humanize.precisedelta(round(seconds), unit, ["months", "years"], "%0.0f")


def brief_duration(seconds: float) -> str:
    """Show a span in the room of a table's cell, such as "2h 5m" or "0.25s"."""
    if round(seconds, 1) < 10:
        return f"{round(max(0, seconds), 3):.2g}s"
    minutes, rest = divmod(round(seconds), 60)
    parts = {"d": minutes // 1440, "h": minutes // 60 % 24, "m": minutes % 60, "s": rest}
    first = next(index for index, amount in enumerate(parts.values()) if amount)
    return " ".join(f"{n}{unit}" for unit, n in list(parts.items())[first : first + 2] if n)


def local_time(moment: datetime, timezone: str) -> str:
    return f"{moment.astimezone(ZoneInfo(timezone)):%Y-%m-%d %H:%M:%S}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def visible(text: str) -> str:
    """Escape the characters that a terminal would obey or hide."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def escape_formula(cell: str) -> str:
    """Put an apostrophe before a CSV cell that a spreadsheet could run as a formula."""
    runs = cell.startswith(("\t", "\r")) or cell.lstrip().lstrip("\0").startswith(FORMULA_MARKS)
    return f"'{cell}" if runs else cell
