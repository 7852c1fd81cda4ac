"""From a body of the Responses API to a job's fields, which keep it in that form."""

from contextlib import suppress
from typing import Any

from sluiceway.dialects.calls import leave_out_hosted_tools
from sluiceway.errors import InvalidRequest
from sluiceway.openai_format import responses
from sluiceway.openai_format.common import an_object, schema_fields, without_nulls
from sluiceway.schemas import LEFT_OUT, Json
from sluiceway.server import denials

DENIED = {
    **dict.fromkeys(("conversation", "prompt", "previous_response_id"), denials.STORED),
    **dict.fromkeys(("access_programs", "background_options", "storage_routing"), denials.PRICE),
    "moderation": denials.OTHER_MODEL,
}
NOT_PARAMS = ("model", "stream", "stream_options", "background", LEFT_OUT)


def fields(body: Json) -> Json:
    params = {name: value for name, value in without_nulls(body).items() if name not in NOT_PARAMS}
    items = _items(params.pop("input", None))
    if not isinstance(params.get("instructions", ""), str):
        raise InvalidRequest("instructions: must be text")
    if an_object("prompt_cache_options", params.get("prompt_cache_options", {})).get(
        "comparison_response_id"
    ):
        raise InvalidRequest(f"prompt_cache_options.comparison_response_id: {denials.STORED}")
    _check_reasoning("reasoning", params.get("reasoning"))
    denials.check_params(params, DENIED, tiers=("default", "flex"))
    denials.check_conversation("input", items)
    found = {
        "dialect": "responses",
        "body_order": list(body),
        "messages": items,
        "max_tokens": params.pop("max_output_tokens", None),
        "metadata": an_object("metadata", params.get("metadata", {})),
        "params": params,
    }
    match an_object("text", params.get("text", {})).get("format"):
        case {"type": "json_schema", **members}:
            json_schema = {str(name): value for name, value in members.items()}
            return found | schema_fields("text.format", json_schema)
    return found


def in_chat_form(fields: Json) -> Json:
    """The fields as a provider of another dialect gets them, and as a translated reply echoes them.

    If they have no such form, only a fallback's reply will be translated, and that needs none.
    """
    params = dict(fields.get("params", {}))
    with suppress(InvalidRequest):
        items = leave_out_hosted_tools(params, fields["messages"], allowed=(), left_out=[])
        translated = responses.fields(params | {"input": items})
        return fields | translated | {"max_tokens": fields.get("max_tokens")}
    return fields | {"messages": [], "params": {}}


def _items(given: Any) -> list[Json]:
    if not given or not isinstance(given, str | list):
        raise InvalidRequest("input: must be text or a list of at least one item")
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    for index, item in enumerate(denials.objects("input", given)):
        name = f"input.{index}"
        if item.get("type") is None and "role" not in item and "id" in item:  # A reference.
            raise InvalidRequest(f"{name}: {denials.STORED}")
        if item.get("type") == "configuration_update":
            _check_reasoning(f"{name}.reasoning", item.get("reasoning"))
    return given


def _check_reasoning(name: str, given: Any) -> None:
    reasoning = an_object(name, given or {})
    if reasoning.get("mode", "standard") != "standard":
        raise InvalidRequest(f"{name}.mode: {denials.PRICE}")
    if reasoning.get("experimental"):
        raise InvalidRequest(f"{name}.experimental: {denials.PRICE}")
