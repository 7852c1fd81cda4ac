"""Money and days. Money is whole nano-dollars inside, and `Decimal` dollars outside."""

from collections.abc import Sequence
from datetime import date, datetime, time
from decimal import Decimal
from itertools import accumulate, pairwise
from zoneinfo import ZoneInfo

NANO = 1_000_000_000


def to_nano(usd: Decimal) -> int:
    return int(usd * NANO)


def to_usd(nano: int) -> Decimal:
    return Decimal(nano) / NANO


def apportion(amount: int, weights: Sequence[int]) -> list[int]:
    """Split an amount in proportion to the weights, into whole parts that add up to it."""
    total = sum(weights)
    bounds = [amount * so_far // total for so_far in accumulate(weights, initial=0)]
    return [upper - lower for lower, upper in pairwise(bounds)]


def day_of(moment: float, timezone: str) -> str:
    return datetime.fromtimestamp(moment, ZoneInfo(timezone)).date().isoformat()


def day_start(day: str, timezone: str) -> float:
    return datetime.combine(date.fromisoformat(day), time(), ZoneInfo(timezone)).timestamp()
