"""Published prices, from the data that ships with genai-prices, as our own rates."""

import re
from datetime import datetime
from decimal import Decimal
from urllib.parse import urlsplit

from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, ModelPrice, TieredPrices

from sluiceway.calls.tokens import LARGEST_CONTEXT
from sluiceway.config.sections import ProviderSettings, Rates
from sluiceway.config.vendors import REGIONAL_SURCHARGE, matches
from sluiceway.money.prices import (
    AUDIO_PARTS,
    BATCH_DISCOUNT,
    DEFAULT_TIER,
    PriceList,
    PriceStep,
    Tiers,
)

PARTS = {
    "input": "input_mtok",
    "cached_input": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "output": "output_mtok",
    "reasoning": "output_reasoning_mtok",
    "audio_input": "input_audio_mtok",
    "audio_output": "output_audio_mtok",
}
FEES = {"web_search": "web_searches_kcount", "file_search": "storage_searches_kcount"}
# A model with one of these prices is billed for more than a hold can bound.
UNBOUNDED = ("requests_kcount", "output_citation_mtok", "output_image_mtok", "output_video_mtok")
AUDIO_MODEL = re.compile("audio|voxtral")
# What the catalogue's id for a model has beyond its name at bedrock-mantle.
BEDROCK_AFFIXES = re.compile(r"^regional\.|(-\d{8})?-v?\d+:\d+$")
TIERS = ("service_tier", "processing", "speed")  # As in "flex", "batch" and "fast".
UNLISTED_PRIORITY = Decimal(2)  # An unlisted surcharge is assumed. Of discounts, only a batch's is.


def look_up(settings: ProviderSettings, when: datetime) -> PriceList | None:
    model = _find_model(settings)
    if model is None:
        return None
    if not (tiers := _tiers(model, settings, [when])):
        return None
    peak = _tiers(model, settings, [when, *(when.replace(hour=hour) for hour in range(24))])
    listed = model.get_prices(when)
    fees = {tool: fee for tool, key in FEES.items() if (fee := getattr(listed, key))}
    return PriceList(
        tiers,
        per_1000_calls=fees,
        peak=None if peak == tiers else peak,
        context_window=model.context_window or LARGEST_CONTEXT,
    )


def _tiers(model: ModelInfo, settings: ProviderSettings, times: list[datetime]) -> Tiers:
    """Each tier's dearest rates at any of these times. Some vendors charge less at night."""
    conditions = {DEFAULT_TIER: {"service_tier": DEFAULT_TIER}}
    for variant in model.price_variants or []:
        if len(variant.when) == 1 and (
            name := next(filter(None, map(variant.when.get, TIERS)), None)
        ):
            conditions[name] = dict(variant.when)
    tiers = {}
    for name, condition in conditions.items():
        prices = (_steps(model.get_prices(when, condition), settings) for when in times)
        if dearest := max(prices, key=lambda steps: [(step.output, step.input) for step in steps]):
            tiers[name] = dearest
    if DEFAULT_TIER not in tiers:
        return {}
    if tiers.keys().isdisjoint({"priority", "fast"}):
        tiers["priority"] = [step.times(UNLISTED_PRIORITY) for step in tiers[DEFAULT_TIER]]
    tiers.setdefault("batch", [step.times(BATCH_DISCOUNT) for step in tiers[DEFAULT_TIER]])
    if matches(urlsplit(settings.url).hostname or "", settings.vendor_rules.regional_hosts):
        tiers = {name: [step.times(REGIONAL_SURCHARGE) for step in tiers[name]] for name in tiers}
    return tiers


def _find_model(settings: ProviderSettings) -> ModelInfo | None:
    """Find the vendor by its URL or name, never by the model's: anyone can serve a LLaMA."""
    vendors = get_snapshot().providers
    named = settings.vendor_rules.catalogue or settings.kind
    found = [each for each in vendors if re.match(each.api_pattern, settings.url)]
    found = found or [each for each in vendors if each.id == named]
    if not found:
        return None
    vendor, name = found[0], settings.model.lower()
    if settings.vendor == "vertex":  # Vertex wants a publisher before the name.
        name = name.removeprefix("google/")
    model = vendor.find_model(name, all_providers=vendors)
    if model is None and settings.vendor == "bedrock":
        return next((m for m in vendor.models if BEDROCK_AFFIXES.sub("", m.id) == name), None)
    return model


def _steps(price: ModelPrice, settings: ProviderSettings) -> list[PriceStep]:
    """The rates for each context size, or none if the price depends on more than tokens."""
    listed = {part: getattr(price, key) for part, key in PARTS.items()}
    rates = {part: rate for part, rate in listed.items() if rate is not None}
    if settings.api == "embeddings":  # For any other model, no output rate means an unknown price.
        rates.setdefault("output", Decimal(0))
    if "input" not in rates or "output" not in rates or any(getattr(price, k) for k in UNBOUNDED):
        return []
    # A general model lists a rate for audio only if it differs from that for text.
    if not AUDIO_MODEL.search(settings.model):
        rates.setdefault("audio_input", rates["input"])
    stepped = [rate for rate in rates.values() if isinstance(rate, TieredPrices)]
    steps = []
    for start in sorted({0, *(tier.start + 1 for rate in stepped for tier in rate.tiers)}):
        text = {part: _rate_at(start, rate) for part, rate in rates.items()}
        audio = {part: text.pop(part, None) for part in AUDIO_PARTS}
        steps.append(PriceStep.of(Rates(**text), start, **audio))
    return steps


def _rate_at(input_tokens: int, rate: Decimal | TieredPrices) -> Decimal:
    if isinstance(rate, Decimal):
        return rate
    passed = [tier.price for tier in rate.tiers if input_tokens > tier.start]
    return passed[-1] if passed else rate.base
