"""Chat Completions. Our messages and parameters are in this form already, so little moves."""

from sluiceway.errors import InvalidRequest
from sluiceway.openai_format.common import (
    cache_usage,
    refusal_of,
    schema_fields,
    text_of,
    without_nulls,
)
from sluiceway.schemas import LEFT_OUT, Json, Reply

FINISH_REASONS = ("stop", "length", "tool_calls", "content_filter")


def fields(body: Json) -> Json:
    """Our fields for a request's body, less `route` and `stream`, which are the caller's to set."""
    params = without_nulls(body)
    for name in ("model", "stream", "stream_options", LEFT_OUT):
        params.pop(name, None)
    if params.pop("n", 1) != 1:
        raise InvalidRequest("n: a request has one answer; repeat the request instead")
    if not params.get("messages"):
        raise InvalidRequest("messages: must be a list of at least one message")
    found = {
        "messages": params.pop("messages"),
        "max_tokens": params.pop("max_completion_tokens", params.pop("max_tokens", None)),
        "temperature": params.pop("temperature", None),
    }
    match params.get("response_format"):
        case {"type": "json_schema", "json_schema": dict(json_schema)}:
            del params["response_format"]
            found |= schema_fields("response_format.json_schema", json_schema)
        case {"type": "json_schema"}:
            raise InvalidRequest("response_format.json_schema: must be an object")
    return found | {"params": params}


def completion(reply: Reply, created: float) -> Json:
    choice = {
        "index": 0,
        "message": message(reply),
        "logprobs": reply.logprobs,
        "finish_reason": finish_reason(reply),
    }
    return {
        "id": completion_id(reply.job_id),
        "object": "chat.completion",
        "created": int(created),
        "model": reply.model or reply.source,
        "choices": [choice],
        "usage": usage(reply),
    }


def completion_id(job_id: str) -> str:
    return f"chatcmpl-{job_id}"


def message(reply: Reply) -> Json:
    """The assistant's turn, with whatever its vendor needs back on the next one."""
    text, refusal = text_of(reply), refusal_of(reply)
    turn = reply.message | {"content": text or (None if reply.tool_calls or refusal else "")}
    if reply.reasoning:
        turn.setdefault("reasoning_content", reply.reasoning)
    return turn | {"refusal": refusal, "annotations": reply.annotations}


def finish_reason(reply: Reply) -> str:
    """One of OpenAI's reasons, since strict clients refuse a vendor's own."""
    if reply.finish_reason in FINISH_REASONS:
        return reply.finish_reason
    return "tool_calls" if reply.tool_calls else "stop"


def usage(reply: Reply) -> Json:
    return {
        "prompt_tokens": reply.input_tokens,
        "completion_tokens": reply.output_tokens,
        "total_tokens": reply.input_tokens + reply.output_tokens,
        "prompt_tokens_details": cache_usage(reply),
        "completion_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
    }
