"""What a reply says that it is billed for, in whichever way its vendor reports that."""

import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from math import ceil
from typing import Any

from sluiceway.calls import tools
from sluiceway.calls.call import Tokens
from sluiceway.config.vendors import REGIONAL_SURCHARGE, Vendor
from sluiceway.providers.lenient import as_object, as_objects, as_text
from sluiceway.schemas import Json
from sluiceway.units import NANO

MAX_TOKENS = 1_000_000_000
MAX_COST_USD = 1_000_000
MAX_COUNTS = 20

# The counts in a reply's usage that need no fee. Any other that is above zero must have one.
READ_COUNTS = frozenset(
    {"prompt_tokens", "input_tokens", "completion_tokens", "output_tokens", "total_tokens"}
    | {"cached_tokens", "prompt_cache_hit_tokens", "cache_read_input_tokens"}
    | {"cache_write_tokens", "cache_creation_input_tokens"}
    | {"ephemeral_1h_input_tokens", "ttl_12h_tokens"}
    | {"reasoning_tokens", "thinking_tokens", "audio_tokens"}
)
# These are parts of the counts above, at the same rates.
INCLUDED_COUNTS = frozenset(
    {"text_tokens", "image_tokens", "video_tokens", "multimodal_tokens", "num_cached_tokens"}
    | {"accepted_prediction_tokens", "rejected_prediction_tokens", "prompt_cache_miss_tokens"}
    | {"ephemeral_5m_input_tokens", "ttl_30m_tokens", "created_cache_tokens"}
    | {"cache_creation_tokens"}
)
# Servers also put timings, speeds and their own figures for the cost there.
NOT_A_COUNT = re.compile(r"(^|_)(time|latency|duration|ms|per|rate|cost)(_|$)")
WRITE_DETAILS = ("cache_creation", "cache_write_tokens_details", "cache_creation_token_details")
USUAL_REGIONS = ("", "global", "not_available", "us")
# Whether Anthropic bills a refusal that comes before any output, by its category.
IS_REFUSAL_BILLED = {
    **dict.fromkeys(["bio", "frontier_llm", "reasoning_extraction"], True),
    **dict.fromkeys(["cyber", "cryptanalysis", "general_harms", ""], False),
}


def read_usage(reported: Any, cache_is_apart: bool = False) -> Tokens | None:
    """Read a reply's usage. None unless both totals are valid: one alone understates the bill."""
    usage = as_object(reported)
    input_tokens = _count(usage, "prompt_tokens", "input_tokens")
    output_tokens = _count(usage, "completion_tokens", "output_tokens")
    if input_tokens is None or output_tokens is None:
        return None

    inputs = as_object(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    outputs = as_object(
        usage.get("completion_tokens_details") or usage.get("output_tokens_details")
    )
    counts = usage | inputs | outputs
    cached = _count(counts, "cached_tokens", "prompt_cache_hit_tokens", "cache_read_input_tokens")
    cache_write = _count(counts, "cache_write_tokens", "cache_creation_input_tokens")
    cached, cache_write = cached or 0, cache_write or 0
    reasoning = _count(counts, "reasoning_tokens", "thinking_tokens") or 0

    # Anthropic counts the cache beside the input, not in it.
    beside = "cache_read_input_tokens" in usage and "prompt_tokens" not in usage and not inputs
    if cache_is_apart or beside or cached + cache_write > input_tokens:
        input_tokens += cached + cache_write
    # Gemini and xAI leave reasoning out of the output, so that it shows only in the total.
    unlisted = (_count(usage, "total_tokens") or 0) - input_tokens - output_tokens
    if unlisted > 0:
        output_tokens, reasoning = output_tokens + unlisted, max(reasoning, unlisted)
    elif reasoning > output_tokens:
        output_tokens += reasoning

    if not 0 < max(input_tokens, output_tokens) <= MAX_TOKENS:
        return None
    lifetimes = as_object(next(filter(None, map(counts.get, WRITE_DETAILS)), None))
    return Tokens(
        *(input_tokens, output_tokens, cached, cache_write, reasoning),
        cache_write_long=_count(lifetimes, "ephemeral_1h_input_tokens", "ttl_12h_tokens") or 0,
        audio_input=_count(inputs, "audio_tokens") or 0,
        audio_output=_count(outputs, "audio_tokens") or 0,
    )


def read_compactions(reply: Json) -> tuple[Tokens, ...]:
    """The runs that summarised the context. Anthropic leaves them out of the reply's totals."""
    runs = [each for each in _iterations(reply) if each.get("type") == "compaction"]
    return tuple(filter(None, (read_usage(each, cache_is_apart=True) for each in runs)))


def read_tier(reply: Json) -> str:
    """The tier that served the call. Anthropic's `priority` is capacity at its usual rates."""
    usage = as_object(reply.get("usage"))
    if (tier := as_text(usage.get("service_tier"))) not in ("", "standard", "priority", "batch"):
        return tier
    return as_text(usage.get("speed") or reply.get("service_tier"))


def read_surcharge(reply: Json) -> Decimal:
    is_regional = as_object(reply.get("usage")).get("inference_geo") == "us"
    return REGIONAL_SURCHARGE if is_regional else Decimal(1)


def read_counts(reply: Json, request: Json) -> dict[str, int]:
    """Count all that needs a fee: uses of hosted tools, and whatever in the usage is new to us."""
    usage = as_object(reply.get("usage"))
    counts = _tool_uses(reply, request)
    for name, count in _other_counts(usage):
        counts[name.removesuffix("_requests")] = count  # As Anthropic counts its tools.
    for run in _iterations(reply):
        if (kind := as_text(run.get("type"))) not in ("message", "compaction"):
            counts[kind] += 1  # Another model ran, at its own rates.
        counts |= Counter(dict(_other_counts(run)))
    if (region := as_text(usage.get("inference_geo"))) not in USUAL_REGIONS:
        counts[f"inference_in_{region}"] = 1
    if (category := _early_refusal(reply)) is not None and category not in IS_REFUSAL_BILLED:
        counts[f"refusal_{category}"] = 1
    return dict((+counts).most_common(MAX_COUNTS))


def read_cost(reply: Json, vendor: Vendor) -> int | None:
    """What the vendor says that the call cost, in nano-dollars."""
    category = _early_refusal(reply) if vendor.waives_refusals else None
    if category is not None and IS_REFUSAL_BILLED.get(category) is False:
        return 0
    usage = as_object(reply.get("usage"))
    parts: list[Any] = [usage.get(vendor.cost_member or "")]
    if usage.get("is_byok"):  # With your own key, OpenRouter's `cost` is only its fee.
        parts.append(as_object(usage.get("cost_details")).get("upstream_inference_cost"))
    if not all(type(part) in (int, float) and 0 <= part <= MAX_COST_USD for part in parts):
        return None
    return ceil(sum(Decimal(str(part)) for part in parts) * NANO)


def _tool_uses(reply: Json, request: Json) -> Counter[str]:
    """Count the uses of the request's hosted tools by what they left in the reply."""
    uses = Counter(tools.used_once(request, as_text(request.get("model") or reply.get("model"))))
    hosted = {tools.name_of(tool) for tool in filter(tools.is_hosted, tools.offered(request))}
    if "choices" in reply:  # Chat Completions leaves no trace of them.
        uses.update(f"{name}_uncounted" for name in hosted)
    for block in as_objects(reply.get("content")):
        # Anthropic counts its web tools in the usage, where one that failed is free.
        if block.get("type") == "server_tool_use":
            ran = as_text(block.get("name"))
            uses.update(name for name in hosted - tools.TAKES_MAX_USES if name in ran)
    search = "web_search_preview" if "web_search_preview" in hosted else "web_search"
    for item in as_objects(reply.get("output")):
        name = as_text(item.get("type")).removesuffix("_call")
        if name == "web_search":  # Opening a page, or looking in one, is free.
            uses[search] += as_object(item.get("action")).get("type", "search") == "search"
        elif name in hosted or name == "file_search":
            uses[name] += 1
    for name, stated in as_object(reply.get("tool_usage")).items():
        if (count := _count(as_object(stated), "num_requests")) is not None:
            uses[search if name == "web_search" else name] = count
        elif _count(as_object(stated), "total_tokens") or any(_other_counts(as_object(stated))):
            uses[name] = 1
    return uses


def _other_counts(usage: Json, depth: int = 3) -> Iterator[tuple[str, int]]:
    """The counts above zero in a usage, or nested in it, that `read_usage` does not cover."""
    for name, value in usage.items():
        if name in READ_COUNTS or name in INCLUDED_COUNTS or not value or NOT_A_COUNT.search(name):
            continue
        if isinstance(value, dict):
            yield from _other_counts(value, depth - 1) if depth else ()
        elif type(value) in (int, float) and value > 0:
            yield name, ceil(min(value, MAX_TOKENS))
    for name in ("completion_tokens_details", "output_tokens_details"):
        for kind in ("image_tokens", "video_tokens"):  # Only as input do these cost the same.
            if count := _count(as_object(usage.get(name)), kind):
                yield f"output_{kind}", count


def _iterations(reply: Json) -> list[Json]:
    return as_objects(as_object(reply.get("usage")).get("iterations"))


def _early_refusal(reply: Json) -> str | None:
    """The category of Anthropic's refusal if it came before any output: "" if it names none."""
    if reply.get("stop_reason") != "refusal" or reply.get("content"):
        return None
    if as_object(reply.get("usage")).get("output_tokens") != 0 or read_compactions(reply):
        return None
    return as_text(as_object(reply.get("stop_details")).get("category"))


def _count(counts: Json, *names: str) -> int | None:
    for name in names:
        value = counts.get(name)
        if isinstance(value, str) and value.isdecimal() and len(value) < 10:
            return int(value)
        if isinstance(value, int | float) and not isinstance(value, bool):
            return int(value) if 0 <= value <= MAX_TOKENS else None
    return None
