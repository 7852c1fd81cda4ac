"""What a call may cost and what it did cost, in nano-dollars rounded up once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from math import ceil
from typing import Self

from sluiceway.calls.call import NO_OVERRUN, Call, Overrun, Response, Tokens, Unsupported
from sluiceway.calls.tokens import (
    LARGEST_CONTEXT,
    Bound,
    caches_for_long,
    has_audio,
    most_output,
    most_tokens,
)
from sluiceway.calls.tools import hosted_uses
from sluiceway.config.sections import Price, Rates
from sluiceway.config.vendors import REGIONAL_SURCHARGE, Vendor
from sluiceway.schemas import Json
from sluiceway.units import NANO

DEFAULT_TIER = "default"
# The tier whose rates apply to a name that has none of its own. OpenAI has two names for its fast
# tier. Scale is paid for in advance, and a vendor that lists no rate for flex gives no discount.
SAME_TIER = {"fast": "priority", "priority": "fast"} | dict.fromkeys(
    ["auto", "standard", "standard_only", "on_demand", "scale", "flex", "batch"], DEFAULT_TIER
)
UNKNOWN_TIER_PERCENT = 600  # What holds allow for a tier with no rate: the dearest one published.
BATCH_DISCOUNT = Decimal("0.5")
LONG_CACHE_FACTOR = Decimal(2)  # On the input rate, for Anthropic's hour and OpenAI's 12 hours.
OTHER_MODELS_TOOLS = ("advisor", "image_generation")  # Billed by another model's tokens.
AUDIO_PARTS = ("audio_input", "audio_output")
NANO_PER_TOKEN = NANO // 1_000_000  # At one dollar a million.


@dataclass(frozen=True)
class PriceStep:
    """USD per million tokens, for the whole of a call whose input is `start` tokens or more."""

    start: int
    input: Decimal
    cached_input: Decimal
    cache_write: Decimal
    output: Decimal
    reasoning: Decimal
    audio_input: Decimal | None = None  # None: the rate is not known.
    audio_output: Decimal | None = None

    @classmethod
    def of(cls, rates: Rates, start: int = 0, **audio: Decimal | None) -> Self:
        return cls(
            start=start,
            input=rates.input,
            cached_input=rates.input if rates.cached_input is None else rates.cached_input,
            cache_write=rates.input if rates.cache_write is None else rates.cache_write,
            output=rates.output,
            reasoning=rates.output if rates.reasoning is None else rates.reasoning,
            **audio,
        )

    @cached_property
    def rates(self) -> dict[str, Decimal]:
        """The rates that are known, by their names in the settings."""
        rates = {part: getattr(self, part) for part in (*Rates.model_fields, *AUDIO_PARTS)}
        return {part: rate for part, rate in rates.items() if rate is not None}

    @cached_property
    def written(self) -> dict[str, str]:
        return {part: _as_text(rate) for part, rate in self.rates.items()}

    def times(self, factor: Decimal) -> Self:
        return type(self)(self.start, **{part: rate * factor for part, rate in self.rates.items()})

    def long_write(self, factor: Decimal) -> Decimal:
        """The rate for a cache write that costs `factor` times the input."""
        return max(factor * self.input, self.cache_write)

    def most(self, bound: Bound, cache_factor: Decimal, speaks: bool) -> Decimal:
        """Each of the bound's tokens at the dearest rate that it could have."""
        text_in = max(self.input, self.cached_input, self.long_write(cache_factor))
        audio_in = max(text_in, self.audio_input or 0)
        output = max(self.output, self.reasoning, (speaks and self.audio_output) or 0)
        text_tokens = bound.input - bound.audio_input
        return text_tokens * text_in + bound.audio_input * audio_in + bound.output * output

    def cost(self, tokens: Tokens, long_cache_factor: Decimal) -> Decimal:
        cached = min(tokens.cached, tokens.input)
        cache_write = min(tokens.cache_write, tokens.input - cached)
        cache_write_long = min(tokens.cache_write_long, cache_write)
        audio_input = min(tokens.audio_input, tokens.input - cached - cache_write)
        reasoning = min(tokens.reasoning, tokens.output)
        audio_output = min(tokens.audio_output, tokens.output - reasoning)
        return (
            (tokens.input - cached - cache_write - audio_input) * self.input
            + cached * self.cached_input
            + (cache_write - cache_write_long) * self.cache_write
            + cache_write_long * self.long_write(long_cache_factor)
            + audio_input * (self.audio_input or 0)
            + (tokens.output - reasoning - audio_output) * self.output
            + reasoning * self.reasoning
            + audio_output * (self.audio_output or 0)
        )


Tiers = Mapping[str, Sequence[PriceStep]]  # For each tier, its steps from the shortest context up.


@dataclass(frozen=True)
class PriceList:
    """One model's rates and fees. An open batch stores it as JSON, so new fields need defaults."""

    tiers: Tiers
    reasoning_allowance: int = 0
    low_detail_tokens: int = Vendor.low_detail_tokens
    per_1000_calls: Mapping[str, Decimal] = field(default_factory=dict)  # USD, by a count's name.
    long_cache_factor: Decimal = LONG_CACHE_FACTOR
    model: str = ""  # Some models search the web in every call.
    peak: Tiers | None = None  # The day's dearest rates, for holds, if the price varies by hour.
    context_window: int = LARGEST_CONTEXT

    @classmethod
    def of(cls, price: Price) -> Self:
        audio = {part: getattr(price, part) for part in AUDIO_PARTS}
        steps = [PriceStep.of(price, **audio)]
        if price.long_context:
            steps.append(PriceStep.of(price.long_context, price.long_context.above + 1, **audio))
        factors = {"batch": BATCH_DISCOUNT} | price.tiers
        tiers = {name: [step.times(by) for step in steps] for name, by in factors.items()}
        return cls(
            {DEFAULT_TIER: steps} | tiers,
            per_1000_calls=price.per_1000_calls,
            context_window=price.context_window or LARGEST_CONTEXT,
        )

    @classmethod
    def nothing(cls) -> Self:
        return cls({DEFAULT_TIER: [PriceStep.of(Rates(input=Decimal(0), output=Decimal(0)))]})

    @cached_property
    def free(self) -> bool:
        steps = (step for each in self.tiers.values() for step in each)
        return not any(self.per_1000_calls.values()) and not any(
            any(step.rates.values()) for step in steps
        )

    def check(self, call: Call) -> None:
        """Raise `Unsupported` if the call can be billed for something that has no price here."""
        if self.free:
            return
        hosted = hosted_uses(call.params, self.model)
        if what := _beyond_any_hold(call.params, hosted):
            raise Unsupported(f"No budget could hold {what}, since the request does not bound it")
        missing = [f"tiers.{name}" for name in _asked_tiers(call) if not self._tier(name)]
        missing += [f"per_1000_calls.{name}" for name in hosted if name not in self.per_1000_calls]
        step = self.tiers[DEFAULT_TIER][0]
        if step.audio_input is None and has_audio(call):
            missing.append("audio_input")
        if step.audio_output is None and "audio" in _modalities(call.params):
            missing.append("audio_output")
        if missing:
            raise Unsupported(
                "A part of this request has no known price, so no budget could hold it. Set"
                f" `{missing[0][:100]}` in the provider's `price`"
            )

    def hold(self, call: Call, overrun: Overrun = NO_OVERRUN, tier: str | None = None) -> int:
        """The most that the call can cost, at `tier` if that is certain, as a batch's is.

        A tier that the call only asks for is not: a provider may serve it at the default one.
        """
        if self.free:
            return 0
        hosted = hosted_uses(call.params, self.model)
        bound = most_tokens(call, hosted, self.low_detail_tokens, self.context_window)
        bound = bound._replace(output=bound.output + max(self.reasoning_allowance, overrun.tokens))
        cache_factor = self.long_cache_factor if caches_for_long(call) else Decimal(1)
        speaks, asked = "audio" in _modalities(call.params), _asked_tiers(call)
        most = max(
            step.most(bound, cache_factor, speaks)
            for name in ([tier] if tier else [DEFAULT_TIER, *asked])
            for step in (self.peak or self.tiers)[self._tier(name) or DEFAULT_TIER]
            if step.start <= bound.input
        )
        if not tier and not asked:  # The provider's account may have a dearer tier as its default.
            most = most * overrun.tier_percent / 100
        surcharge = REGIONAL_SURCHARGE if call.params.get("inference_geo") == "us" else 1
        return _nano(most * max(surcharge, Decimal(overrun.percent) / 100)) + self._fees(hosted)

    def cap_within(
        self, amount: int, call: Call, overrun: Overrun = NO_OVERRUN, tier: str | None = None
    ) -> int:
        """The largest cap, up to the call's own, with which its hold is at most `amount`."""
        if (most := self.hold(call, overrun, tier)) <= amount:
            return call.max_tokens
        least = self.hold(replace(call, max_tokens=0), overrun, tier)
        return call.max_tokens * (amount - least) // (most - least) if amount > least else 0

    def charge(
        self, tokens: Tokens, service_tier: str | None, surcharge: Decimal = Decimal(1)
    ) -> tuple[int, Json]:
        """The cost of these tokens at the tier that the reply named, and the rates behind it."""
        tier = self._tier(service_tier) or DEFAULT_TIER
        step = next(step for step in reversed(self.tiers[tier]) if step.start <= tokens.input)
        step = step if surcharge == 1 else step.times(surcharge)
        rates = {"tier": tier, **step.written}
        if tokens.cache_write_long:
            rates["cache_write_long"] = _as_text(step.long_write(self.long_cache_factor))
        return _nano(step.cost(tokens, self.long_cache_factor)), rates

    def bill(self, response: Response) -> tuple[int, Json]:
        """The whole cost of a response. One that the provider reports beats what we work out."""
        if response.cost is not None and not self.free:
            return response.cost, {"reported": True}
        tier, surcharge = response.service_tier, response.surcharge
        cost, rates = self.charge(response.tokens, tier, surcharge)
        cost += sum(self.charge(each, tier, surcharge)[0] for each in response.compactions)
        if used := sorted(response.counts.keys() & self.per_1000_calls):
            rates["per_1000_calls"] = {name: _as_text(self.per_1000_calls[name]) for name in used}
        return cost + self._fees(response.counts), rates

    def prompt_cache_saving(
        self, tokens: Tokens, service_tier: str | None, surcharge: Decimal = Decimal(1)
    ) -> int:
        """What these tokens would have cost more with no prompt cache. Writes count against it."""
        if not tokens.cached and not tokens.cache_write:
            return 0
        uncached = replace(tokens, cached=0, cache_write=0, cache_write_long=0)
        without, paid = (self.charge(t, service_tier, surcharge)[0] for t in (uncached, tokens))
        return without - paid

    def unpriced(self, response: Response) -> list[str]:
        """The keys that `price` lacks for what this response counted. `bill` leaves those out."""
        if self.free or response.cost is not None:
            return []
        keys = [f"per_1000_calls.{n}" for n in response.counts if n not in self.per_1000_calls]
        if not self._tier(response.service_tier):
            keys.append(f"tiers.{response.service_tier}")
        known = self.tiers[DEFAULT_TIER][0].rates
        return keys + [p for p in AUDIO_PARTS if getattr(response.tokens, p) and p not in known]

    def overrun(self, call: Call, response: Response) -> Overrun:
        """How far this call's bill went beyond its cap, these rates and the default tier."""
        hosted, tier = hosted_uses(call.params, self.model), response.service_tier
        overrun = Overrun(tokens=max(0, response.tokens.output - most_output(call, hosted)))
        if self._tier(tier) != DEFAULT_TIER and not self.free and not _asked_tiers(call):
            served, usual = (self.charge(response.tokens, each)[0] for each in (tier, None))
            percent = _percent(served, usual) if self._tier(tier) else UNKNOWN_TIER_PERCENT
            overrun = overrun._replace(tier_percent=percent)
        # A reported cost with a tool's fee in it says nothing about the rates, and would swell
        # every other job's hold.
        if hosted or (response.cost is None and response.surcharge == 1):
            return overrun
        listed, _ = self.bill(replace(response, cost=None, surcharge=Decimal(1)))
        return overrun._replace(percent=_percent(self.bill(response)[0], listed))

    def _tier(self, name: str | None) -> str | None:
        """The listed tier that a request or a reply means by this name, if there is one."""
        name = name or DEFAULT_TIER
        return next((each for each in (name, SAME_TIER.get(name)) if each in self.tiers), None)

    def _fees(self, counts: Mapping[str, int]) -> int:
        fees = (count * self.per_1000_calls.get(name, 0) for name, count in counts.items())
        return ceil(sum(fees) * (NANO // 1000))


def _asked_tiers(call: Call) -> list[str]:
    asked = (call.params.get("service_tier"), call.params.get("speed"))
    return [str(name) for name in asked if name and name != "auto"]


def _modalities(params: Json) -> list[object]:
    return given if isinstance(given := params.get("modalities"), list) else []


def _beyond_any_hold(params: Json, hosted: Mapping[str, int]) -> str | None:
    """Name a part of the request that runs other models, or whose input is stored elsewhere."""
    for name in hosted.keys() & OTHER_MODELS_TOOLS:
        return f"the tool `{name}`"
    if any(each not in ("text", "audio") for each in _modalities(params)):
        return "`modalities` other than text and audio"
    match params:
        case {"fallbacks": models} if models:
            return "`fallbacks`"
        case {"thread": {"type": "continue"}}:
            return "the earlier turns of a `thread`"
        case {"reasoning": {"mode": str(mode)}} if mode != "standard":
            return "this `reasoning.mode`"
    return None


def _percent(cost: int, of: int) -> int:
    return max(100, -(-100 * cost // of)) if of else 100


def _as_text(rate: Decimal) -> str:
    return f"{rate.normalize():f}"


def _nano(tokens_times_rates: Decimal) -> int:
    return ceil(tokens_times_rates * NANO_PER_TOKEN)
