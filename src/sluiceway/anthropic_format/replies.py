"""Our replies and errors in the forms of the Messages API."""

from collections.abc import Iterator
from contextlib import suppress

from pydantic_core import from_json

from sluiceway.anthropic_format import state
from sluiceway.openai_format.common import refusal_of, text_of, vendor_members
from sluiceway.openai_format.errors import ApiError
from sluiceway.schemas import Json, Reply

STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
# Anthropic's schema requires these members, and lets them be null.
UNKNOWN_USAGE = (
    *("cache_creation_input_tokens", "cache_read_input_tokens", "cache_creation"),
    *("output_tokens_details", "server_tool_use", "service_tier", "inference_geo"),
)
THINKING_BLOCKS = ("thinking", "redacted_thinking")


def shows_thinking(params: Json) -> bool:
    """Whether the caller asked for thinking. Other callers expect the text to come first."""
    thinking = params.get("thinking")
    return isinstance(thinking, dict) and thinking.get("type") != "disabled"


def message(reply: Reply, with_thinking: bool) -> Json:
    content = [thinking_block(reply.reasoning)] if with_thinking and reply.reasoning else []
    if text := text_of(reply) or refusal_of(reply):
        content.append(text_block(text))
    content += closing_blocks(reply, with_thinking)
    model = reply.model or reply.source
    return empty_message(reply.job_id, model) | {"content": content, **ending(reply)}


def empty_message(job_id: str, model: str) -> Json:
    return {
        "id": f"msg_{job_id}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "stop_details": None,
        "container": None,
        "usage": {"input_tokens": 0, "output_tokens": 0} | dict.fromkeys(UNKNOWN_USAGE),
    }


def text_block(text: str) -> Json:
    """Anthropic's schema requires `citations`, and Vercel's AI SDK refuses a null there."""
    return {"type": "text", "text": text, "citations": []}


def thinking_block(text: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": state.SIGNATURE}


def closing_blocks(reply: Reply, with_thinking: bool) -> Iterator[Json]:
    """The tool calls, after what their vendor needs back with their results."""
    if not reply.tool_calls:
        return
    members, by_call = vendor_members(reply.message)
    match members:
        case {"extra_content": {"anthropic": {"content": list(blocks)}}}:
            yield from (block for block in blocks if block.get("type") in THINKING_BLOCKS)
        case _ if with_thinking and not by_call and members.keys() == {"reasoning_content"}:
            pass  # The thinking block has it.
        case _ if members or by_call:
            yield {"type": "redacted_thinking", "data": state.write_state(members, by_call)}
    for call in reply.tool_calls:
        tool, call_id = call[call["type"]], state.tool_use_id(call["id"], reply.job_id)
        arguments = _as_input(tool.get("arguments", ""))
        block = {"type": "tool_use", "id": call_id, "name": tool["name"], "input": arguments}
        yield block | {"caller": {"type": "direct"}}


def ending(reply: Reply) -> Json:
    """The members of a message that are known only at its end."""
    reason = "refusal" if refusal_of(reply) else STOP_REASONS.get(reply.finish_reason or "")
    usage = dict.fromkeys(UNKNOWN_USAGE) | {
        "input_tokens": max(0, reply.input_tokens - reply.cached_tokens - reply.cache_write_tokens),
        "cache_creation_input_tokens": reply.cache_write_tokens,
        "cache_read_input_tokens": reply.cached_tokens,
        "output_tokens": reply.output_tokens,
        "output_tokens_details": {"thinking_tokens": reply.reasoning_tokens},
    }
    reason = reason or ("tool_use" if reply.tool_calls else "end_turn")
    return {"stop_reason": reason, "stop_sequence": None, "stop_details": None, "usage": usage}


def error_body(error: ApiError) -> Json:
    if error.original is not None:
        return error.original
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    text = error.message
    if error.code == "context_length_exceeded":  # At these words, Claude Code shortens its history.
        text = f"prompt is too long: {text}"
    details = {"type": ERROR_TYPES.get(error.status, usual), "message": text, "code": error.code}
    return {"type": "error", "error": details}


def _as_input(arguments: str) -> Json:
    """An input must be an object. Of one that was cut off, this gives the whole members."""
    with suppress(ValueError):
        if isinstance(parsed := from_json(arguments or "{}", allow_partial=True), dict):
            return parsed
    return {"arguments": arguments}
