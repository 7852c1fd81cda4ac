"""Replies in the form of the Chat Completions API."""

import time
from collections.abc import Iterator

from .calls import Json
from .completions import Completion, Frame

ERROR = {"error": {"message": "The server had an error.", "type": "server_error", "code": None}}


def body(completion: Completion) -> Json:
    no_content = completion.refusal or (completion.tool_calls and not completion.text)
    message: Json = {
        "role": "assistant",
        "content": None if no_content else completion.text,
        "refusal": completion.refusal,
    }
    if completion.tool_calls:
        message["tool_calls"] = _tool_calls(completion)
    choice = {"index": 0, "message": message, "finish_reason": completion.finish_reason}
    reply = _envelope(completion, "chat.completion") | {"choices": [choice]}
    return reply | {"usage": _usage(completion)} if completion.reports_usage else reply


def failed_body(completion: Completion) -> Json:
    return ERROR


def frames(completion: Completion) -> Iterator[Frame]:
    envelope = _envelope(completion, "chat.completion.chunk")

    def chunk(delta: Json, finish_reason: str | None = None) -> Json:
        return envelope | {
            "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
        }

    yield Frame("opening", chunk({"role": "assistant", "content": ""}))
    for piece in completion.pieces():
        yield Frame("text", chunk({"content": piece}))
    if completion.refusal:
        yield Frame("text", chunk({"refusal": completion.refusal}))
    for index, call in enumerate(_tool_calls(completion)):
        arguments = call["function"]["arguments"]
        named = call | {"index": index, "function": call["function"] | {"arguments": ""}}
        yield Frame("opening", chunk({"tool_calls": [named]}))
        for half in (arguments[: len(arguments) // 2], arguments[len(arguments) // 2 :]):
            more = {"index": index, "function": {"arguments": half}}
            yield Frame("text", chunk({"tool_calls": [more]}))
    yield Frame("closing", chunk({}, completion.finish_reason))
    if completion.reports_usage:
        yield Frame("usage", envelope | {"choices": [], "usage": _usage(completion)})
    yield Frame("closing", "[DONE]")


def odd_frames(completion: Completion) -> list[Frame]:
    envelope = _envelope(completion, "chat.completion.chunk")
    choices: list[list[Json] | None] = [[], None, [{"index": 0}], [{"index": 0, "delta": None}]]
    return [Frame("opening", envelope | {"choices": each}) for each in choices]


def error_frame(completion: Completion) -> Frame:
    return Frame("closing", ERROR)


def _envelope(completion: Completion, object_: str) -> Json:
    return {
        "id": f"chatcmpl-{completion.id}",
        "object": object_,
        "created": int(time.time()),
        "model": completion.model,
        "service_tier": completion.service_tier,
    }


def _tool_calls(completion: Completion) -> list[Json]:
    return [
        {
            "id": f"call_{index}",
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        for index, call in enumerate(completion.tool_calls)
    ]


def _usage(completion: Completion) -> Json:
    usage = completion.usage
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        },
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
