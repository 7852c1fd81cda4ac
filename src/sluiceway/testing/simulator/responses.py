"""Replies in the form of the Responses API."""

import time
from collections.abc import Iterator

from .calls import Json
from .completions import Completion, Frame

_INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}


def body(completion: Completion) -> Json:
    reason = _INCOMPLETE_REASONS.get(completion.finish_reason)
    return _envelope(completion) | {
        "status": "incomplete" if reason else "completed",
        "incomplete_details": {"reason": reason} if reason else None,
        "output": _output(completion, "incomplete" if reason else "completed"),
        "usage": _usage(completion) if completion.reports_usage else None,
    }


def failed_body(completion: Completion) -> Json:
    error = {"code": "server_error", "message": "The server had an error."}
    return _envelope(completion) | {"status": "failed", "error": error}


def frames(completion: Completion) -> Iterator[Frame]:
    for number, (event, fields) in enumerate(_events(completion)):
        data = {"type": event, "sequence_number": number, **fields}
        if event in ("response.completed", "response.incomplete"):
            yield Frame("usage" if completion.reports_usage else "closing", data, event)
        else:
            yield Frame("text" if event.endswith(".delta") else "opening", data, event)


def odd_frames(completion: Completion) -> list[Frame]:
    return [Frame("opening", {"type": "keepalive", "sequence_number": 0}, "keepalive")]


def error_frame(completion: Completion) -> Frame:
    data = {"type": "response.failed", "sequence_number": 0, "response": failed_body(completion)}
    return Frame("closing", data, "response.failed")


def _events(completion: Completion) -> Iterator[tuple[str, Json]]:
    final = body(completion)
    yield "response.created", {"response": _envelope(completion)}
    yield "response.in_progress", {"response": _envelope(completion)}
    for index, item in enumerate(final["output"]):
        where = {"item_id": item["id"], "output_index": index}
        blanks: Json = {"content": [], "arguments": "", "status": "in_progress"}
        begun = {key: blanks.get(key, value) for key, value in item.items()}
        yield "response.output_item.added", {"output_index": index, "item": begun}
        if item["type"] == "message":
            yield from _message_events(completion, item["content"][0], where | {"content_index": 0})
        elif item["type"] == "function_call":
            yield "response.function_call_arguments.delta", where | {"delta": item["arguments"]}
            yield "response.function_call_arguments.done", where | {"arguments": item["arguments"]}
        yield "response.output_item.done", {"output_index": index, "item": item}
    yield f"response.{final['status']}", {"response": final}


def _message_events(completion: Completion, part: Json, where: Json) -> Iterator[tuple[str, Json]]:
    if completion.refusal:
        yield "response.content_part.added", where | {"part": part | {"refusal": ""}}
        yield "response.refusal.delta", where | {"delta": completion.refusal}
        yield "response.refusal.done", where | {"refusal": completion.refusal}
    else:
        yield "response.content_part.added", where | {"part": part | {"text": ""}}
        for piece in completion.pieces():
            yield "response.output_text.delta", where | {"delta": piece, "logprobs": []}
        yield "response.output_text.done", where | {"text": completion.text, "logprobs": []}
    yield "response.content_part.done", where | {"part": part}


def _envelope(completion: Completion) -> Json:
    return {
        "id": f"resp_{completion.id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": completion.model,
        "service_tier": completion.service_tier,
        "status": "in_progress",
        "error": None,
        "output": [],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }


def _output(completion: Completion, status: str) -> list[Json]:
    items: list[Json] = []
    if completion.usage.reasoning_tokens:
        items.append({"type": "reasoning", "id": f"rs_{completion.id}", "summary": []})
    message = {"type": "message", "id": f"msg_{completion.id}", "role": "assistant"}
    if completion.refusal or completion.text:
        refusal: Json = {"type": "refusal", "refusal": completion.refusal}
        text: Json = {"type": "output_text", "text": completion.text, "annotations": []}
        content = [refusal if completion.refusal else text]
        items.append({**message, "status": status, "content": content})
    items.extend(
        {
            "type": "function_call",
            "id": f"fc_{index}",
            "call_id": f"call_{index}",
            "name": call.name,
            "arguments": call.arguments,
            "status": status,
        }
        for index, call in enumerate(completion.tool_calls)
    )
    return items


def _usage(completion: Completion) -> Json:
    usage = completion.usage
    return {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        },
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
