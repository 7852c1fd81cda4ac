"""The Responses API."""

import time
from collections.abc import Iterator

from .model import (
    Call,
    Completion,
    Frame,
    choose_schema,
    choose_tool,
    count_media,
    count_searches,
    pieces,
    text_of,
)
from .options import Options
from .steps import Raw, Refused, invalid
from .vendors import (
    VENDORS,
    Json,
    check_format,
    check_members,
    check_openai_parameters,
    check_tool_name,
    sign,
)

_INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}
_ITEM_MEMBERS = {
    "message": {"role", "content", "phase"},
    "function_call": {"call_id", "name", "namespace", "arguments"},
    "custom_tool_call": {"call_id", "name", "namespace", "input"},
    "custom_tool_call_output": {"call_id", "output"},
    "additional_tools": {"role", "tools"},
    "function_call_output": {"call_id", "output"},
    "reasoning": {"summary", "content", "encrypted_content"},
}
_PARAMETERS = {
    *("input", "instructions", "include", "max_output_tokens", "max_tool_calls", "reasoning"),
    *("text", "truncation", "background", "context_management", "client_metadata"),
}
_CALLS = {"function_call": "arguments", "custom_tool_call": "input"}  # With what holds the input.


def read(body: Json, options: Options) -> Call:
    vendor, given = VENDORS[options.vendor], body["input"]
    if not vendor.has_responses:
        raise Refused(Raw.error(404, "Unknown address."))
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    texts = [text_of(item.get("content") or item.get("output")) for item in items]
    asked = [index for index, item in enumerate(items) if item.get("role") == "user"]
    prompt = texts[asked[-1]] if asked else ""
    texts.insert(0, body.get("instructions") or "")
    format_ = (body.get("text") or {}).get("format") or {}
    if vendor.name:
        _check_items(items, is_stored=body.get("store") is not False)
        check_format(format_, texts, vendor)
    if vendor.is_openai:
        check_openai_parameters(body, _PARAMETERS, (body.get("reasoning") or {}).get("effort"))
        _check_tools(body)
    kinds = [item.get("type") for item in items]
    this_turn = kinds[asked[-1] :] if asked else kinds
    cap = body.get("max_output_tokens")
    return Call(
        body,
        texts,
        prompt,
        cap=None if cap is None else int(cap),
        schema=choose_schema(format_, texts, reads_prompt=bool(vendor.name)),
        tool=choose_tool(
            [tool for tool in _tools(body) if tool["type"] == "function"],
            body.get("tool_choice") or "auto",
            sum(f"{kind}".endswith("_call_output") for kind in this_turn),
            options,
        ),
        earlier_tool_calls=sum(kind in _CALLS for kind in kinds),
        wants_reasoning=vendor.reasons
        or (vendor.name == "openai" and body["model"].startswith("gpt-6"))
        or (body.get("reasoning") or {}).get("effort", "none") != "none",
        media=count_media(items),
        searches=count_searches(body.get("tools") or [], body.get("max_tool_calls"), options),
    )


def _tools(body: Json) -> Iterator[Json]:
    """Every tool on offer, also in the input. One in a namespace gets that as a member."""
    items = body["input"] if isinstance(body["input"], list) else []
    for tool in (tool for holder in (body, *items) for tool in holder.get("tools") or ()):
        if tool["type"] == "namespace":
            yield from (inner | {"namespace": tool["name"]} for inner in tool["tools"])
        else:
            yield tool


def _check_tools(body: Json) -> None:
    for tool in _tools(body):
        if tool["type"] in ("function", "custom"):
            check_tool_name(tool["name"])
            check_members(tool.get("format", {}), {"type", "syntax", "definition"}, "tools.format")


def _check_items(items: list[Json], *, is_stored: bool) -> None:
    unanswered: set[str] = set()
    for index, item in enumerate(items):
        kind = item.get("type", "message")
        check_members(item, {"type", "id", "status", *_ITEM_MEMBERS[kind]}, f"input[{index}]")
        if kind in _CALLS:
            if len(item["call_id"]) > 64:
                raise invalid(f"Invalid 'input[{index}].call_id': string too long.")
            unanswered.add(item["call_id"])
        elif kind.removesuffix("_output") in _CALLS:
            if item["call_id"] not in unanswered:
                raise invalid(f"No tool call found for the output with call_id {item['call_id']}.")
            unanswered.remove(item["call_id"])
        elif kind == "reasoning":
            if "summary" not in item:
                raise invalid(f"Missing required parameter: 'input[{index}].summary'.")
            if not item.get("encrypted_content") and not is_stored:
                message = f"Item '{item['id']}' not found. Items are not kept if `store` is false."
                raise Refused(Raw.error(404, message))
            if item.get("encrypted_content") not in (None, sign(item["id"])):
                message = "The encrypted content could not be verified."
                raise invalid(message, code="invalid_encrypted_content")
    if unanswered:
        raise invalid(f"No tool output found for function call {unanswered.pop()}.")


def body(completion: Completion) -> Json:
    reason = _INCOMPLETE_REASONS.get(completion.finish_reason)
    return _envelope(completion) | {
        "status": "incomplete" if reason else "completed",
        "incomplete_details": {"reason": reason} if reason else None,
        "output": list(_output(completion, "incomplete" if reason else "completed")),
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
            is_text = event.endswith(".delta") and "reasoning" not in event
            yield Frame("text" if is_text else "opening", data, event)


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
        blanks: Json = {"content": [], "summary": [], "status": "in_progress"}
        blanks |= dict.fromkeys(_CALLS.values(), "")
        begun = {key: blanks.get(key, value) for key, value in item.items()}
        yield "response.output_item.added", {"output_index": index, "item": begun}
        if item["type"] == "message":
            yield from _message_events(item["content"][0], where | {"content_index": 0})
        elif member := _CALLS.get(item["type"]):
            yield f"response.{item['type']}_{member}.delta", where | {"delta": item[member]}
            yield f"response.{item['type']}_{member}.done", where | {member: item[member]}
        elif item.get("summary"):
            yield from _summary_events(item["summary"][0], where | {"summary_index": 0})
        yield "response.output_item.done", {"output_index": index, "item": item}
    yield f"response.{final['status']}", {"response": final}


def _message_events(part: Json, where: Json) -> Iterator[tuple[str, Json]]:
    if part["type"] == "refusal":
        yield "response.content_part.added", where | {"part": part | {"refusal": ""}}
        yield "response.refusal.delta", where | {"delta": part["refusal"]}
        yield "response.refusal.done", where | {"refusal": part["refusal"]}
    else:
        blank: Json = {"type": "output_text", "text": "", "annotations": []}
        yield "response.content_part.added", where | {"part": blank}
        for piece in pieces(part["text"]):
            yield "response.output_text.delta", where | {"delta": piece, "logprobs": []}
        yield "response.output_text.done", where | {"text": part["text"], "logprobs": []}
    yield "response.content_part.done", where | {"part": part}


def _summary_events(part: Json, where: Json) -> Iterator[tuple[str, Json]]:
    yield "response.reasoning_summary_part.added", where | {"part": part | {"text": ""}}
    for piece in pieces(part["text"]):
        yield "response.reasoning_summary_text.delta", where | {"delta": piece}
    yield "response.reasoning_summary_text.done", where | {"text": part["text"]}
    yield "response.reasoning_summary_part.done", where | {"part": part}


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


def _output(completion: Completion, status: str) -> Iterator[Json]:
    answer = completion.answer
    if completion.usage.reasoning_tokens or completion.reasoning:
        yield _reasoning_item(completion)
    for number in range(completion.usage.web_searches):
        search = {"type": "web_search_call", "id": f"ws_{number}", "status": "completed"}
        yield search | {"action": {"type": "search", "query": completion.call.prompt[:80]}}
    message = {"type": "message", "role": "assistant", "status": status}
    if answer.commentary:
        part: Json = {"type": "output_text", "text": answer.commentary, "annotations": []}
        yield {**message, "id": f"msg_0{completion.id}", "phase": "commentary", "content": [part]}
        message["phase"] = "final_answer"
    if answer.refusal or completion.text:
        refusal = {"type": "refusal", "refusal": answer.refusal}
        content = [refusal if answer.refusal else _text_part(completion)]
        yield {**message, "id": f"msg_{completion.id}", "content": content}
    tools = {tool.get("name"): tool for tool in _tools(completion.call.body)}
    for number, call in completion.numbered_tool_calls():
        tool = tools.get(call.name, {})
        kind = "custom_tool_call" if tool.get("type") == "custom" else "function_call"
        yield {
            "type": kind,
            "id": f"fc_{number}",
            "call_id": f"call_{number}",
            "name": call.name,
            **({"namespace": tool["namespace"]} if "namespace" in tool else {}),
            _CALLS[kind]: call.arguments,
            "status": status,
        }


def _reasoning_item(completion: Completion) -> Json:
    request = completion.call.body
    item: Json = {"type": "reasoning", "id": f"rs_{completion.id}", "summary": []}
    if completion.answer.reasoning or (request.get("reasoning") or {}).get("summary"):
        item["summary"] = [{"type": "summary_text", "text": completion.reasoning}]
    if "reasoning.encrypted_content" in request.get("include", ()) or request.get("store") is False:
        item["encrypted_content"] = sign(item["id"])
    return item


def _text_part(completion: Completion) -> Json:
    span = {"start_index": 0, "end_index": len(completion.text), "title": "A source"}
    cited = [{"type": "url_citation", "url": url, **span} for url in completion.answer.citations]
    part: Json = {"type": "output_text", "text": completion.text, "annotations": cited}
    if "message.output_text.logprobs" in completion.call.body.get("include", ()):
        part["logprobs"] = [
            {"token": token, "logprob": -0.25, "bytes": [], "top_logprobs": []}
            for token in pieces(completion.text)
        ]
    return part


def _usage(completion: Completion) -> Json:
    usage = completion.usage
    return {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
            "cache_write_tokens_details": {
                "ttl_30m_tokens": usage.cache_write_tokens - usage.cache_write_12h_tokens,
                "ttl_12h_tokens": usage.cache_write_12h_tokens,
            },
        },
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
