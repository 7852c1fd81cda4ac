"""From a body of the Messages API to a job's fields, which keep it in that form."""

from typing import Any

from sluiceway.anthropic_format.requests import schema_in
from sluiceway.calls.tokens import estimate_input
from sluiceway.errors import InvalidRequest
from sluiceway.openai_format.common import without_nulls
from sluiceway.schemas import LEFT_OUT, Json
from sluiceway.server import denials

DENIED = {
    **dict.fromkeys(("container", "thread", "user_profile_id", "workspace_id"), denials.STORED),
    **dict.fromkeys(("speed", "billing_policy", "mcp_servers", "resumption"), denials.PRICE),
    **dict.fromkeys(("fallbacks", "fallback_credit_token"), denials.OTHER_MODEL),
}
NOT_PARAMS = ("model", "stream", LEFT_OUT)
ROLES = ("user", "assistant", "system")


def fields(body: Json) -> Json:
    params = {name: value for name, value in without_nulls(body).items() if name not in NOT_PARAMS}
    if "max_tokens" not in params:
        raise InvalidRequest("max_tokens: must be given")
    if params.get("speed") == "standard":
        del params["speed"]
    denials.check_params(params, DENIED, tiers=("standard_only",))
    denials.check_conversation("system", _content("system", params.get("system", "")))
    denials.check_conversation("messages", messages := _turns(params.pop("messages", None)))
    return {
        "dialect": "messages",
        "body_order": list(body),
        "messages": messages,
        "max_tokens": params.pop("max_tokens"),
        "schema": schema_in(params),
        "params": params,
    }


def count_tokens(body: Json) -> Json:
    """Estimate a body's input. A server has no provider's key, and any model may answer it."""
    tokens = estimate_input(_turns(body.get("messages")), body, schema_in(body))
    return {"input_tokens": max(1, tokens)}


def _turns(given: Any) -> list[Json]:
    if not given:
        raise InvalidRequest("messages: must be a list of at least one message")
    for index, turn in enumerate(turns := denials.objects("messages", given)):
        if turn.get("role") not in ROLES:
            raise InvalidRequest(f"messages.{index}.role: must be one of {', '.join(ROLES)}")
        _content(f"messages.{index}.content", turn.get("content"))
    return turns


def _content(name: str, given: Any) -> str | list[Json]:
    return given if isinstance(given, str) else denials.objects(name, given)
