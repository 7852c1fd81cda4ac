"""Every field of the vendors' SDKs that could be billed is classed. A new one fails here.

When one does, read its description. Then price it, refuse it, or list it here as costing nothing.
"""

import typing
from decimal import Decimal

import anthropic.types
import anthropic.types.beta as beta
import openai.types
import openai.types.chat as chat
import openai.types.responses as responses
import pytest
from pydantic import BaseModel
from typing_extensions import is_typeddict

from sluiceway.calls import tokens, tools
from sluiceway.calls.call import Call, Unsupported
from sluiceway.config.sections import RESERVED_PARAMS, ProviderSettings
from sluiceway.money.pricing import price_list
from sluiceway.providers import usage
from sluiceway.providers.adapter import Adapter

USAGE_TYPES = (
    *(openai.types.CompletionUsage, responses.ResponseUsage, responses.response.ToolUsage),
    *(openai.types.create_embedding_response.Usage, anthropic.types.Usage, beta.BetaUsage),
)
OTHER_USAGE = {
    "fees": "web_search_requests web_fetch_requests num_requests",
    "choose the rates": "service_tier speed inference_geo type model",
    "a discount, for a parameter of the refused `fallbacks`": "reason remove_to_redeem",
    "of the refused tool `image_generation`": "cached_image_tokens cached_text_tokens",
}
PARAMS = {
    "held": """messages input instructions system tools functions response_format text prediction
        output_config max_tool_calls mcp_servers web_search_options context_management compaction
        service_tier speed inference_geo cache_control prompt_cache_options modalities audio""",
    "refused, always or for some values": "fallbacks thread reasoning",
    "change only tokens that the prompt's size and the cap bound": """frequency_penalty
        presence_penalty logit_bias seed stop stop_sequences temperature top_p verbosity thinking
        reasoning_effort tool_choice function_call parallel_tool_calls truncation image container
        resumption fallback_credit_token prompt_cache_key prompt_cache_retention""",
    "cost nothing": """logprobs top_logprobs metadata moderation safety_identifier store user
        include access_programs background_options storage_routing billing_policy diagnostics betas
        server_timeout_minutes user_profile_id workspace_id""",
}
HOSTED_TOOLS = """web_search web_search_preview web_fetch file_search mcp mcp_toolset tool_search
    tool_search_tool code_execution code_interpreter shell programmatic_tool_calling clock
    video_read image_generation advisor"""
TEXT_PARTS = """text input_text search_result thinking redacted_thinking tool_use tool_result
    server_tool_use mcp_tool_use mcp_tool_listing container_upload compaction tool_addition
    tool_removal fallback"""


def words(classes):
    return set(" ".join(classes.values()).split())


def members(annotation):
    """The classes and the literal values in an annotation, through its unions and lists."""
    inner = typing.get_args(annotation)
    return [each for part in inner for each in members(part)] if inner else [annotation]


def leaves(model):
    """The names of a model's fields that hold values, at any depth."""
    for name, field in model.model_fields.items():
        nested = [m for m in members(field.annotation) if isinstance(m, type)]
        nested = [each for each in nested if issubclass(each, BaseModel)]
        yield from (leaf for each in nested for leaf in leaves(each)) if nested else [name]


def values_of(field, *unions):
    """The literal values that `field` can have in any member of these unions."""
    kinds = [each for union in unions for each in members(union) if is_typeddict(each)]
    hints = map(typing.get_type_hints, kinds)
    return {value for each in hints for value in members(each.get(field)) if isinstance(value, str)}


def provider(**fields):
    basics = {"kind": "openai", "model": "m", "api_key": "k", "price": {"input": 2, "output": 8}}
    return ProviderSettings(**basics | fields)


def test_every_usage_field_is_classed():
    found = {leaf for each in USAGE_TYPES for leaf in leaves(each)}
    assert {"ttl_12h_tokens", "web_search_requests", "num_requests"} <= found
    assert found - usage.READ_COUNTS - usage.INCLUDED_COUNTS - words(OTHER_USAGE) == set()


def test_every_category_of_refusal_is_classed():
    category = beta.BetaRefusalStopDetails.model_fields["category"].annotation
    named = {each for each in members(category) if isinstance(each, str)}
    assert named | {""} == usage.IS_REFUSAL_BILLED.keys()


def test_every_parameter_is_classed():
    requests = (
        chat.completion_create_params.CompletionCreateParamsBase,
        responses.response_create_params.ResponseCreateParamsBase,
        beta.message_create_params.MessageCreateParamsBase,
    )
    found = {name for each in requests for name in each.__annotations__}
    assert found - RESERVED_PARAMS == words(PARAMS) - RESERVED_PARAMS


def test_every_tool_is_classed():
    kinds = values_of("type", responses.ToolParam, beta.BetaToolUnionParam)
    hosted = {tools.name_of({"type": kind}) for kind in kinds if tools.is_hosted({"type": kind})}
    assert hosted == set(HOSTED_TOOLS.split())


def test_every_kind_of_content_is_classed():
    unions = (chat.ChatCompletionContentPartParam, responses.ResponseInputContentParam)
    kinds = values_of("type", *unions, beta.BetaContentBlockParam)
    results = {kind for kind in kinds if kind.endswith("_tool_result")}  # Media in them is found.
    assert kinds - results - tokens.MEDIA.keys() == set(TEXT_PARTS.split())


def test_every_tier_is_priced_or_refused():
    prices, refused = price_list("main", provider()), set()
    for name in (each for each in members(responses.ServiceTier) if isinstance(each, str)):
        try:
            prices.check(Call([], 1, {"service_tier": name}))
        except Unsupported:
            refused.add(name)
    assert refused == {"ultrafast"}


TOTALS = {"prompt_tokens": 10, "completion_tokens": 20}


@pytest.mark.parametrize(
    ("reported", "missing"),
    [
        ({"queue_time": 0.1, "total_tokens_per_sec": 900, "cost_in_usd_ticks": 5}, []),
        ({"num_sources_used": 0, "is_byok": True, "prompt_cache_miss_tokens": 10}, []),
        ({"prompt_tokens_details": {"image_tokens": 4, "text_tokens": 6}}, []),
        ({"num_sources_used": 3}, ["per_1000_calls.num_sources_used"]),
        ({"prompt_tokens_details": {"smell_tokens": 4}}, ["per_1000_calls.smell_tokens"]),
        ({"prompt_tokens_details": {"audio_tokens": 4}}, ["audio_input"]),
        (
            {"completion_tokens_details": {"image_tokens": 4}},
            ["per_1000_calls.output_image_tokens"],
        ),
        ({"iterations": [{"type": "fallback_message"}]}, ["per_1000_calls.fallback_message"]),
        ({"speed": "ludicrous"}, ["tiers.ludicrous"]),
        ({"inference_geo": "moon"}, ["per_1000_calls.inference_in_moon"]),
    ],
)
def test_a_count_that_is_new_to_us_is_never_free(reported, missing):
    body = {"choices": [{"message": {"content": "Hi"}}], "usage": TOTALS | reported}
    response = Adapter(provider()).read({}, 200, body, {})
    assert price_list("main", provider()).unpriced(response) == missing


def test_any_count_can_be_given_a_price():
    settings = provider(price={"input": 0, "output": 0, "per_1000_calls": {"num_sources_used": 25}})
    body = {"choices": [{"message": {"content": "Hi"}}], "usage": TOTALS | {"num_sources_used": 3}}
    response, prices = Adapter(settings).read({}, 200, body, {}), price_list("main", settings)
    assert (prices.unpriced(response), prices.bill(response)[0]) == ([], Decimal("0.075") * 10**9)
