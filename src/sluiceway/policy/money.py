"""Money is whole nano-dollars inside and `Decimal` dollars outside."""

from decimal import Decimal

NANO = 1_000_000_000


def to_nano(usd: Decimal) -> int:
    return int(usd * NANO)


def to_usd(nano: int) -> Decimal:
    return Decimal(nano) / NANO
