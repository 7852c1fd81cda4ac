"""Where a provider's prices come from."""

import time
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from typing import TypeVar

from sluiceway.calls.tools import SEARCHING_MODEL
from sluiceway.config.sections import Price, ProviderSettings, Rates
from sluiceway.config.vendors import Vendor
from sluiceway.errors import ConfigError
from sluiceway.money.prices import LONG_CACHE_FACTOR, PriceList
from sluiceway.providers.redaction import configured_secrets
from sluiceway.providers.registry import check_address

HALF_HOUR_S = 1_800
CACHE_WRITE_FACTOR = Decimal("1.25")  # On the input rate, at the vendors that count cache writes.
LONG_CACHE_FACTORS = {"gpt-6.1-terra": Decimal("2.5")}  # Where the usual factor does not apply.

SomeRates = TypeVar("SomeRates", bound=Rates)


class CurrentPrices:
    """A provider's prices, looked up each half hour: published ones change by date and by hour."""

    def __init__(
        self, name: str, settings: ProviderSettings, clock: Callable[[], float] = time.time
    ) -> None:
        self._name, self._settings, self._clock = name, settings, clock
        self._look_up(clock())

    def now(self) -> PriceList:
        if (now := self._clock()) // HALF_HOUR_S != self._period:
            self._look_up(now)
        return self._prices

    def _look_up(self, now: float) -> None:
        self._prices = price_list(self._name, self._settings, datetime.fromtimestamp(now, UTC))
        self._period = now // HALF_HOUR_S


def price_list(name: str, settings: ProviderSettings, when: datetime | None = None) -> PriceList:
    prices, vendor = _rates(name, settings, when or datetime.now(UTC)), settings.vendor_rules
    if prices.free:
        return prices
    fees = {tool: Decimal(fee) for tool, fee in vendor.per_1000_calls.items()}
    if SEARCHING_MODEL.search(settings.model) and not vendor.cost_member:
        fees = {}  # Such a model's search has a fee of its own.
    factors = (by for model, by in LONG_CACHE_FACTORS.items() if model in settings.model)
    return replace(
        prices,
        reasoning_allowance=settings.reasoning_allowance,
        low_detail_tokens=vendor.low_detail_tokens,
        per_1000_calls=fees | dict(prices.per_1000_calls),
        long_cache_factor=next(factors, LONG_CACHE_FACTOR),
        model=settings.model,
    )


def _rates(name: str, settings: ProviderSettings, when: datetime) -> PriceList:
    if isinstance(price := settings.price, Price):
        vendor = settings.vendor_rules
        long_context = price.long_context and _with_cache_rates(price.long_context, vendor)
        price = _with_cache_rates(price, vendor).model_copy(update={"long_context": long_context})
        return PriceList.of(price)
    if price == "free" or settings.kind == "offline":
        return PriceList.nothing()
    check_address(name, settings)
    names_a_payer = settings.credential or configured_secrets(settings)
    if settings.kind != "openai" and settings.base_url and not names_a_payer:
        return PriceList.nothing()

    # The catalogue takes most of a second to load.
    from sluiceway.money.catalogue import look_up

    if prices := look_up(settings, when):
        return prices
    raise ConfigError(
        f"No price is known for the model {settings.model!r}, so no budget could hold it. Under"
        f" [providers.{name}] set `price = {{ input = ..., output = ... }}` in USD per million"
        ' tokens, or `price = "free"`'
    )


def _with_cache_rates(rates: SomeRates, vendor: Vendor) -> SomeRates:
    """Fill in the prompt cache's unset rates, as multiples of the input's."""
    factors = {"cached_input": vendor.cache_read_factor, "cache_write": CACHE_WRITE_FACTOR}
    unset = {part: by for part, by in factors.items() if getattr(rates, part) is None}
    return rates.model_copy(update={part: rates.input * by for part, by in unset.items()})
