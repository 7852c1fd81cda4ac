"""The Chat Completions API, with each vendor's additions to it."""

import time
from collections.abc import Iterator

from .model import (
    Call,
    Completion,
    Frame,
    choose_schema,
    choose_tool,
    count_media,
    halves,
    pieces,
    text_of,
)
from .options import Options
from .steps import Raw, Refused, invalid
from .vendors import (
    VENDORS,
    Json,
    Vendor,
    check_format,
    check_members,
    check_openai_parameters,
    check_tool_name,
    sign,
)

_ERROR = {"error": {"message": "The server had an error.", "type": "server_error", "code": None}}
_MESSAGE_MEMBERS = {
    *("role", "content", "name", "refusal", "annotations", "audio"),
    *("tool_calls", "tool_call_id", "function_call"),
}
_PARAMETERS = {
    *("messages", "max_tokens", "max_completion_tokens", "n", "stop", "seed", "response_format"),
    *("frequency_penalty", "presence_penalty", "logit_bias", "logprobs", "prediction", "verbosity"),
    *("reasoning_effort", "modalities", "audio", "functions", "function_call"),
    "web_search_options",
}
# What Gemini accepts on a tool call that another model made.
_PLACEHOLDER_SIGNATURES = (
    "skip_thought_signature_validator",
    "context_engineering_is_the_way_to_go",
)


def read(body: Json, options: Options) -> Call:
    vendor, messages = VENDORS[options.vendor], body["messages"]
    texts = [text_of(message.get("content")) for message in messages]
    asked = [index for index, message in enumerate(messages) if message.get("role") == "user"]
    this_turn = messages[asked[-1] + 1 :] if asked else messages
    format_ = body.get("response_format") or {}
    format_ = {**format_, **format_.get("json_schema", {})}
    thinking = (body.get("thinking") or {}).get("type") != "disabled"
    if vendor.name:
        _check_messages(messages, vendor)
        _check_tools(body, vendor)
        _check_parameters(body, vendor)
        check_format(format_, texts, vendor)
        for message in this_turn if thinking else ():
            if message.get("tool_calls"):
                _check_reasoning_came_back(message, vendor)
    choice = body.get("tool_choice") or "auto"
    cap = body.get("max_completion_tokens") or body.get("max_tokens")
    return Call(
        body,
        texts,
        prompt=texts[asked[-1]] if asked else "",
        cap=None if cap is None else int(cap),
        schema=choose_schema(format_, texts, reads_prompt=bool(vendor.name)),
        tool=choose_tool(
            [tool["function"] for tool in body.get("tools") or () if tool["type"] == "function"],
            choice.get("function", choice) if isinstance(choice, dict) else choice,
            sum(bool(message.get("tool_calls")) for message in this_turn),
            options,
        ),
        earlier_tool_calls=sum(len(message.get("tool_calls") or ()) for message in messages),
        wants_reasoning=(vendor.reasons and thinking) or bool(body.get("reasoning")),
        wants_usage=not body.get("stream")
        or vendor.name == "openrouter"
        or bool((body.get("stream_options") or {}).get("include_usage")),
        media=count_media(messages),
    )


def _check_messages(messages: list[Json], vendor: Vendor) -> None:
    unanswered: set[str] = set()
    for index, message in enumerate(messages):
        check_members(message, {*_MESSAGE_MEMBERS, *vendor.members}, f"messages[{index}]")
        _check_content(message, vendor, f"messages[{index}]")
        if message["role"] == "tool":
            if message["tool_call_id"] not in unanswered:
                raise invalid("A message with role 'tool' must answer a preceding tool call.")
            unanswered.remove(message["tool_call_id"])
            continue
        if unanswered:
            break
        for call in message.get("tool_calls") or ():
            known = {"id", "type", call["type"], "index", *vendor.members}
            check_members(call, known, f"messages[{index}].tool_calls")
            if vendor.is_openai and len(call["id"]) > 40:
                raise invalid(f"Invalid 'messages[{index}].tool_calls.id': string too long.")
            _check_tool(call, vendor)
            unanswered.add(call["id"])
    if unanswered:
        raise invalid(f"These tool calls have no response message: {', '.join(unanswered)}")


def _check_content(message: Json, vendor: Vendor, where: str) -> None:
    content = message.get("content")
    if message["role"] == "developer" and vendor.name == "deepseek":
        raise invalid(f"{where}.role: unknown variant `developer`")
    if [] in (content, message.get("tool_calls")):
        raise invalid(f"Invalid '{where}': empty array.", code="empty_array")
    if content is None and not message.get("tool_calls"):
        raise invalid(f"Invalid value for '{where}.content': expected a string, got null.")
    for part in content if isinstance(content, list) else ():
        if vendor.is_openai:
            check_members(part, {"type", part["type"], "prompt_cache_breakpoint"}, where)
        if part["type"] not in ("text", "refusal") and message["role"] != "user":
            raise invalid(f"Invalid '{where}'. Only the role 'user' may have images and files.")


def _check_tools(body: Json, vendor: Vendor) -> None:
    for name in () if body.get("tools") else body.keys() & {"tool_choice", "parallel_tool_calls"}:
        raise invalid(f"'{name}' is only allowed when 'tools' are specified.", param=name)
    choice = body.get("tool_choice")
    if isinstance(choice, dict) and choice["type"] != "function" and not vendor.is_openai:
        raise invalid(f"tool_choice: unknown variant `{choice['type']}`")
    for index, tool in enumerate(body.get("tools") or ()):
        _check_tool(tool, vendor)
        if vendor.is_openai:
            check_members(tool, {"type", tool["type"]}, f"tools[{index}]")
        if (format_ := tool.get("custom", {}).get("format", {})).get("type") == "grammar":
            check_members(format_, {"type", "grammar"}, f"tools[{index}].custom.format")


def _check_tool(tagged: Json, vendor: Vendor) -> None:
    """Check a tool, or a call of one."""
    if tagged["type"] != "function" and not vendor.is_openai:
        raise invalid(f"tools: unknown variant `{tagged['type']}`, expected `function`")
    check_tool_name(tagged[tagged["type"]]["name"])


def _check_parameters(body: Json, vendor: Vendor) -> None:
    if vendor.is_openai:
        check_openai_parameters(body, _PARAMETERS, body.get("reasoning_effort"))
        if isinstance(body.get("stop"), list) and len(body["stop"]) > 4:
            raise invalid("Invalid 'stop': array too long. The maximum is 4.", param="stop")
        if body.get("metadata") and not body.get("store"):
            raise invalid("The 'metadata' parameter is only allowed when 'store' is enabled.")
    if vendor.name != "openai" or not body["model"].startswith("gpt-6"):
        return
    if "max_tokens" in body:
        message = "'max_tokens' is not supported with this model. Use 'max_completion_tokens'."
        raise invalid(message, param="max_tokens", code="unsupported_parameter")
    if body.get("tools") and body.get("reasoning_effort") != "none":
        raise invalid(
            f"Function tools with reasoning_effort are not supported for {body['model']} in "
            "/v1/chat/completions. To use function tools, use /v1/responses or set "
            "reasoning_effort to 'none'.",
            param="reasoning_effort",
        )


def _check_reasoning_came_back(message: Json, vendor: Vendor) -> None:
    first = message["tool_calls"][0]
    is_own = first["id"].startswith(f"call_{vendor.name}_")
    if vendor.name == "deepseek":
        reasoning = message.get("reasoning_content")
        if reasoning is None or (is_own and not reasoning.strip()):
            raise invalid(
                "The `reasoning_content` in the thinking mode must be passed back to the API.",
                code="invalid_request_error",
            )
    elif vendor.name == "gemini":
        signature = first.get("extra_content", {}).get("google", {}).get("thought_signature")
        if signature not in ((sign(first["id"]),) if is_own else _PLACEHOLDER_SIGNATURES):
            text = "Function call is missing a thought_signature in functionCall parts."
            error = {"code": 400, "message": text, "status": "INVALID_ARGUMENT"}
            raise Refused(Raw(400, [{"error": error}]))


def body(completion: Completion) -> Json:
    refusal = completion.answer.refusal
    no_content = refusal or (completion.tool_calls and not completion.text)
    message: Json = {
        "role": "assistant",
        "content": None if no_content else completion.text,
        "refusal": refusal,
        **_reasoning(completion, completion.reasoning, signed=True),
        **_annotations(completion),
    }
    if completion.tool_calls:
        message["tool_calls"] = _tool_calls(completion)
    choice = {
        "index": 0,
        "message": message,
        "finish_reason": completion.finish_reason,
        **_logprobs(completion, pieces(completion.text)),
    }
    reply = _envelope(completion, "chat.completion") | {"choices": [choice]}
    return reply | {"usage": _usage(completion)} if completion.reports_usage else reply


def failed_body(completion: Completion) -> Json:
    return _ERROR


def frames(completion: Completion) -> Iterator[Frame]:
    envelope = _envelope(completion, "chat.completion.chunk")

    def chunk(delta: Json, finish_reason: str | None = None, **more: Json) -> Json:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason, **more}
        return envelope | {"choices": [choice]}

    yield Frame("opening", chunk({"role": "assistant", "content": ""}))
    thoughts = pieces(completion.reasoning)
    for number, piece in enumerate(thoughts, 1):
        if delta := _reasoning(completion, piece, signed=number == len(thoughts)):
            yield Frame("opening", chunk(delta))
    for piece in pieces(completion.text):
        yield Frame("text", chunk({"content": piece}, None, **_logprobs(completion, [piece])))
    if completion.answer.refusal:
        yield Frame("text", chunk({"refusal": completion.answer.refusal}))
    if annotations := _annotations(completion):
        yield Frame("opening", chunk(annotations))
    finish_reason = completion.finish_reason
    for index, call in enumerate(_tool_calls(completion)):
        if completion.vendor.name == "gemini":
            # It streams each call whole and with no index, and then ends as if with text.
            yield Frame("text", chunk({"tool_calls": [call]}))
            finish_reason = "stop"
            continue
        named = call | {"index": index, "function": call["function"] | {"arguments": ""}}
        yield Frame("opening", chunk({"tool_calls": [named]}))
        for half in halves(call["function"]["arguments"]):
            more = {"index": index, "function": {"arguments": half}}
            yield Frame("text", chunk({"tool_calls": [more]}))
    yield Frame("closing", chunk({}, finish_reason))
    if completion.reports_usage:
        yield Frame("usage", envelope | {"choices": [], "usage": _usage(completion)})
    yield Frame("closing", "[DONE]")


def odd_frames(completion: Completion) -> list[Frame]:
    envelope = _envelope(completion, "chat.completion.chunk")
    choices: list[list[Json] | None] = [[], None, [{"index": 0}], [{"index": 0, "delta": None}]]
    return [Frame("opening", envelope | {"choices": each}) for each in choices]


def error_frame(completion: Completion) -> Frame:
    return Frame("closing", _ERROR)


def _envelope(completion: Completion, object_: str) -> Json:
    return {
        "id": f"chatcmpl-{completion.id}",
        "object": object_,
        "created": int(time.time()),
        "model": completion.model,
        "service_tier": completion.service_tier,
    }


def _reasoning(completion: Completion, text: str, *, signed: bool) -> Json:
    if not text or completion.vendor.name in ("openai", "azure", "gemini"):
        return {}
    if completion.vendor.name != "openrouter":
        return {"reasoning_content": text}
    detail: Json = {"type": "reasoning.text", "text": text, "index": 0}
    if signed:
        detail["signature"] = sign(completion.reasoning)
    return {"reasoning": text, "reasoning_details": [detail]}


def _annotations(completion: Completion) -> Json:
    span = {"start_index": 0, "end_index": len(completion.text), "title": "A source"}
    cited = [
        {"type": "url_citation", "url_citation": {"url": url, **span}}
        for url in completion.answer.citations
    ]
    return {"annotations": cited} if cited else {}


def _logprobs(completion: Completion, tokens: list[str]) -> Json:
    if not completion.call.body.get("logprobs"):
        return {}
    content: list[Json] = [
        {"token": token, "logprob": -0.25, "bytes": None, "top_logprobs": []} for token in tokens
    ]
    return {"logprobs": {"content": content, "refusal": None}}


def _tool_calls(completion: Completion) -> list[Json]:
    vendor = completion.vendor.name
    calls: list[Json] = [
        {
            "id": f"call_{vendor}_{number}" if vendor else f"call_{number}",
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        for number, call in completion.numbered_tool_calls()
    ]
    if calls and vendor == "gemini":
        calls[0]["extra_content"] = {"google": {"thought_signature": sign(calls[0]["id"])}}
    return calls


def _usage(completion: Completion) -> Json:
    usage = completion.usage
    reported: Json = {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
            "audio_tokens": usage.audio_input_tokens,
        },
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
    match completion.vendor.name:
        case "openrouter":
            reported["cost"] = float(completion.cost_usd)
        case "deepseek":
            reported["prompt_cache_hit_tokens"] = usage.cached_tokens
            reported["prompt_cache_miss_tokens"] = usage.input_tokens - usage.cached_tokens
        case "xai":
            reported["completion_tokens"] -= usage.reasoning_tokens
            reported["cost_in_usd_ticks"] = int(completion.cost_usd * 10**10)
        case "gemini":  # Its reasoning shows only in the total.
            reported["completion_tokens"] -= usage.reasoning_tokens
            del reported["completion_tokens_details"]
    return reported
