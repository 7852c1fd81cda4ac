"""Anthropic's Messages API: its rules for a request, its replies, errors and prompt cache."""

import json
import re
from collections.abc import Iterator
from typing import Any

from . import schemas
from .model import (
    Call,
    Completion,
    Frame,
    choose_schema,
    choose_tool,
    count_media,
    count_searches,
    halves,
    pieces,
    text_of,
)
from .options import Options
from .steps import Raw, invalid
from .vendors import Json, sign

_SAMPLING = {"temperature", "top_p", "top_k"}
_FIRST_VERSION_WITHOUT_SAMPLING = "2026-10-21"
_PARAMETERS = {
    *("model", "max_tokens", "messages", "system", "stream", "stop_sequences", "metadata"),
    *("tools", "tool_choice", "thinking", "output_config", "cache_control", "service_tier"),
    *("container", "diagnostics", "inference_geo", "speed", "context_management", *_SAMPLING),
    *("compaction", "mcp_servers"),
}
# For each type of block: the members that it must have, and those that it may have.
_BLOCKS: dict[str, tuple[set[str], set[str]]] = {
    "text": ({"text"}, {"cache_control", "citations"}),
    "image": ({"source"}, {"cache_control"}),
    "document": ({"source"}, {"cache_control", "citations", "context", "title"}),
    "tool_use": ({"id", "name", "input"}, {"cache_control", "caller", "toolset_name"}),
    "tool_result": ({"tool_use_id"}, {"cache_control", "content", "is_error"}),
    "thinking": ({"thinking", "signature"}, set()),
    "redacted_thinking": ({"data"}, set()),
    "server_tool_use": ({"id", "name", "input"}, {"cache_control", "caller"}),
    "web_search_tool_result": ({"tool_use_id", "content"}, {"cache_control", "caller"}),
    "mcp_tool_use": ({"id", "name", "server_name", "input"}, {"cache_control"}),
    "mcp_tool_result": ({"tool_use_id"}, {"cache_control", "content", "is_error"}),
    "tool_reference": ({"tool_name"}, {"cache_control"}),
    "web_search_result": ({"url", "title", "encrypted_content"}, {"page_age"}),
}
_SOURCES = {"base64": {"media_type", "data"}, "text": {"media_type", "data"}, "url": {"url"}}
_TOOL_MEMBERS = {
    *("type", "description", "strict", "cache_control", "input_examples"),
    *("defer_loading", "eager_input_streaming", "allowed_callers"),
}
_MAX_STRICT_TOOLS, _MAX_OPTIONAL, _MAX_UNIONS = 20, 24, 16  # In one request.
_MODELS_WITHOUT_PREFILL = ("claude-opus-5", "claude-fable")
_SEARCH_MEMBERS = {"max_uses", "allowed_domains", "blocked_domains", "user_location"}
_BOUNDS = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "maxItems"),
}
_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}
# The id of a tool call says whether thinking came with it, which then has to come back.
_AFTER_THINKING = "toolu_thought_"
_FINAL_USAGE = ("output_tokens", "output_tokens_details", "server_tool_use")  # Of a stream.


def check_version(version: str | None, body: Json) -> None:
    if version is None:
        raise invalid("anthropic-version: header is required")
    if version >= _FIRST_VERSION_WITHOUT_SAMPLING and (given := sorted(body.keys() & _SAMPLING)):
        raise invalid(f"{given[0]}: Extra inputs are not permitted")


def read(body: Json, options: Options) -> Call:
    _check_shape(body, {"model", "max_tokens", "messages"}, _PARAMETERS, "")
    turns = [(message["role"], _blocks(message["content"])) for message in body["messages"]]
    _check_messages(body)
    _check_last_turn(body)
    _check_tool_results([turn for turn in turns if turn[0] != "system"])
    _check_thinking(body, options)
    _check_parameters(body)
    _check_hints(body)
    _check_strict_tools([tool for tool in body.get("tools", ()) if tool.get("strict")])
    texts = [_text(_blocks(body.get("system", []))), *(_text(blocks) for _, blocks in turns)]
    asked = [
        index
        for index, (role, blocks) in enumerate(turns)
        if role == "user" and not _of_type(blocks, "tool_result")
    ] or [0]
    tools, choice = body.get("tools", []), body.get("tool_choice", {"type": "auto"})
    format_ = body.get("output_config", {}).get("format") or {}
    return Call(
        body,
        texts,
        prompt=texts[asked[-1] + 1],
        cap=int(body["max_tokens"]),
        schema=choose_schema(format_, texts, reads_prompt=True),
        tool=choose_tool(
            [
                {**tool, "parameters": tool["input_schema"]}
                for tool in tools
                if "input_schema" in tool
            ],
            {"auto": "auto", "none": "none", "any": "required", "tool": choice}[choice["type"]],
            sum(bool(_of_type(blocks, "tool_use")) for _, blocks in turns[asked[-1] :]),
            options,
        ),
        earlier_tool_calls=sum(len(_of_type(blocks, "tool_use")) for _, blocks in turns),
        wants_reasoning=body.get("thinking", {}).get("type", "disabled") != "disabled",
        media=count_media(body["messages"]),
        searches=count_searches(tools, None, options),
    )


def _blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _of_type(blocks: list[Json], type_: str) -> list[Json]:
    return [block for block in blocks if block["type"] == type_]


def _text(blocks: list[Json]) -> str:
    return "".join(block.get("text") or text_of(block.get("content")) for block in blocks)


def _check_shape(value: Json, required: set[str], optional: set[str], where: str) -> None:
    if missing := sorted(required - value.keys()):
        raise invalid(f"{where}{missing[0]}: Field required")
    if extra := sorted(value.keys() - required - optional):
        raise invalid(f"{where}{extra[0]}: Extra inputs are not permitted")


def _check_messages(body: Json) -> None:
    if not body["messages"]:
        raise invalid("messages: at least one message is required")
    _check_blocks(_blocks(body.get("system") or []), "system.")
    roles = [*(message["role"] for message in body["messages"]), None]
    for index, message in enumerate(body["messages"]):
        where = f"messages.{index}."
        is_system = message["role"] == "system"
        _check_shape(message, {"role", "content"}, {"output_config"} if is_system else set(), where)
        if message["role"] not in ("user", "assistant", "system"):
            raise invalid(f"{where}role: Input should be 'user', 'assistant' or 'system'")
        if is_system and (roles[index - 1] != "user" or roles[index + 1] == "user"):
            raise invalid(f"{where}role: 'system' must follow a user turn, and not precede one")
        if not message["content"]:
            raise invalid(f"{where}content: all messages must have non-empty content")
        _check_blocks(_blocks(message["content"]), f"{where}content.")


def _check_last_turn(body: Json) -> None:
    last = body["messages"][-1]
    if last["role"] != "assistant":
        return
    if body["model"].startswith(_MODELS_WITHOUT_PREFILL):
        raise invalid(
            "This model does not support assistant message prefill. "
            "The conversation must end with a user message."
        )
    if _blocks(last["content"])[-1].get("text", "")[-1:].isspace():
        raise invalid("messages: final assistant content cannot end with trailing whitespace")


def _check_blocks(blocks: list[Json], where: str) -> None:
    for block in blocks:
        if block["type"] not in _BLOCKS:
            raise invalid(f"{where}type: '{block['type']}' does not match any of the expected tags")
        required, optional = _BLOCKS[block["type"]]
        _check_shape(block, {"type", *required}, optional, where)
        if block["type"] == "text" and not block["text"].strip():
            raise invalid(f"{where}text: text content blocks must contain non-whitespace text")
        if block["type"] == "tool_use" and not isinstance(block["input"], dict):
            raise invalid(f"{where}input: Input should be a valid dictionary")
        if block["type"] == "tool_use" and not re.fullmatch(r"[\w-]+", block["id"], re.ASCII):
            raise invalid(f"{where}id: String should match pattern '^[a-zA-Z0-9_-]+$'")
        if source := block.get("source"):
            members = _SOURCES.get(source["type"], {"file_id"})
            _check_shape(source, {"type", *members}, set(), f"{where}source.")
        if isinstance(block.get("content"), list):
            _check_blocks(block["content"], f"{where}content.")


def _check_tool_results(turns: list[tuple[str, list[Json]]]) -> None:
    """Every call is answered, and only calls are, at the very start of the next message."""
    seen: list[str] = []
    called: list[str] = []
    for index, (_, blocks) in enumerate([*turns, ("user", [])]):
        results = _of_type(blocks, "tool_result")
        answered = [block["tool_use_id"] for block in results]
        if sorted(answered) != sorted(called) or blocks[: len(results)] != results:
            raise invalid(
                f"messages.{index}: each `tool_use` block must have its `tool_result` block at "
                f"the start of the next message. Called: {called}. Answered: {answered}."
            )
        called = [block["id"] for block in _of_type(blocks, "tool_use")]
        seen += called
    if len(set(seen)) < len(seen):
        raise invalid("messages: `tool_use` ids must be unique")


def _check_thinking(body: Json, options: Options) -> None:
    for index, message in enumerate(body["messages"]):
        blocks = _blocks(message["content"])
        for block in _of_type(blocks, "thinking"):
            if block["signature"] != _signature(block["thinking"], body, index):
                raise invalid(
                    f"messages.{index}: Invalid `signature` in `thinking` block. "
                    "The block is bound to a different conversation."
                )
        calls = _of_type(blocks, "tool_use") if options.demands_thinking else []
        if calls and calls[0]["id"].startswith(_AFTER_THINKING) and blocks[0]["type"] != "thinking":
            raise invalid(f"messages.{index}: Expected `thinking`, but found `{blocks[0]['type']}`")


def _signature(thinking: str, body: Json, position: int) -> str:
    """Binds a thinking block to the system prompt, the tools and the messages before it."""
    earlier = [_text(_blocks(message["content"])) for message in body["messages"][:position]]
    tools = [tool["name"] for tool in body.get("tools", ())]
    return sign(thinking, _text(_blocks(body.get("system", []))), tools, earlier)


def _check_parameters(body: Json) -> None:
    for index, tool in enumerate(body.get("tools", ())):
        if tool.get("type", "").startswith("web_search_"):
            _check_shape(tool, {"name"}, _TOOL_MEMBERS | _SEARCH_MEMBERS, f"tools.{index}.")
            continue
        _check_shape(tool, {"name", "input_schema"}, _TOOL_MEMBERS, f"tools.{index}.")
        if not re.fullmatch(r"[\w-]{1,128}", tool["name"], re.ASCII):
            raise invalid(f"tools.{index}.name: String should match '^[a-zA-Z0-9_-]{{1,128}}$'")
        if tool["input_schema"].get("type") != "object":
            raise invalid(f"tools.{index}.input_schema.type: Input should be 'object'")
        if tool.get("strict"):
            _check_schema(tool["input_schema"], f"tools.{index}.input_schema")
    if format_ := body.get("output_config", {}).get("format"):
        _check_shape(format_, {"type", "schema"}, set(), "output_config.format.")
        _check_schema(format_["schema"], "output_config.format.schema")
    thinking = body.get("thinking", {})
    if thinking.get("type") == "enabled":
        if not 1024 <= thinking["budget_tokens"] < body["max_tokens"]:
            raise invalid("thinking.budget_tokens: must be from 1024 and less than `max_tokens`")
        if body.get("tool_choice", {}).get("type") in ("any", "tool"):
            raise invalid("Thinking may not be enabled when tool_choice forces tool use.")
    if sum(bool(block.get("cache_control")) for block in _cacheable(body)) > 4:
        raise invalid("A maximum of 4 blocks with cache_control may be provided.")


def _check_hints(body: Json) -> None:
    if any(not stop.strip() for stop in body.get("stop_sequences", ())):
        raise invalid("stop_sequences: each stop sequence must contain non-whitespace")
    _check_shape(metadata := body.get("metadata", {}), set(), {"user_id"}, "metadata.")
    if re.fullmatch(r"\S+@\S+\.\w+", metadata.get("user_id") or ""):
        raise invalid("user_id appears to contain an email address. Send a uuid or a hash instead.")
    if not 0 <= body.get("temperature", 0) <= 1:
        raise invalid("temperature: range: 0..1")
    if body.get("service_tier", "auto") not in ("auto", "standard_only"):
        raise invalid("service_tier: Input should be 'auto' or 'standard_only'")
    if "tool_choice" in body and not body.get("tools"):
        raise invalid("`tool_choice` may only be specified while providing tools")


def _check_strict_tools(tools: list[Json]) -> None:
    parts = [part for tool in tools for part in schemas.walk(tool["input_schema"])]
    optional = sum(len(set(p.get("properties", ())) - set(p.get("required", ()))) for p in parts)
    unions = sum("anyOf" in part or isinstance(part.get("type"), list) for part in parts)
    if len(tools) > _MAX_STRICT_TOOLS:
        raise invalid(f"Too many strict tools ({len(tools)}). The limit is {_MAX_STRICT_TOOLS}.")
    if optional > _MAX_OPTIONAL or unions > _MAX_UNIONS:
        raise invalid("Schemas contain too many optional parameters or union types.")


def _check_schema(schema: Json, where: str) -> None:
    for part in schemas.walk(schema):
        if bounds := sorted(part.keys() & _BOUNDS):
            raise invalid(f"{where}: the property '{bounds[0]}' is not supported")
        if part.get("minItems", 0) > 1:
            raise invalid(f"{where}: 'minItems' values other than 0 or 1 are not supported")
        if part.get("type") == "object" and part.get("additionalProperties") is not False:
            raise invalid(f"{where}: 'additionalProperties' must be explicitly set to false")

    def follow(part: Json, path: tuple[str, ...]) -> None:
        for each in schemas.walk({**part, "$defs": {}}):
            if reference := each.get("$ref"):
                if reference in path:
                    raise invalid(f"{where}: recursive schemas are not supported")
                follow(schema["$defs"][reference.rpartition("/")[2]], (*path, reference))

    follow(schema, ("#",))


def _cacheable(body: Json) -> list[Json]:
    """The request's blocks, in the order in which a cached prefix covers them."""
    contents = [body.get("system", []), *(message["content"] for message in body["messages"])]
    return [*body.get("tools", ()), *(block for each in contents for block in _blocks(each))]


def is_billed(completion: Completion) -> bool:
    """A refusal before any output is billed in some categories only."""
    category = completion.answer.refusal_category
    return category in (None, "bio", "frontier_llm", "reasoning_extraction")


def translate(reply: Raw) -> Raw:
    """Put an error that has OpenAI's shape into Anthropic's shape and words."""
    if not isinstance(reply.body, dict) or "error" not in reply.body:
        return reply
    status, given = reply.status, reply.body["error"]
    usual_type = "invalid_request_error" if 400 <= status < 500 else "api_error"
    error = {"type": _ERROR_TYPES.get(status, usual_type), "message": given["message"]}
    if given.get("code") == "context_length_exceeded":
        error["message"] = "prompt is too long: 200001 tokens > 200000 maximum"
    elif given.get("code") == "insufficient_quota":
        error["message"] = "You have reached your monthly spend limit."
        error["details"] = {"error_code": "enforced_spend_limit_reached"}
    headers = dict(reply.headers)
    if milliseconds := headers.pop("retry-after-ms", None):
        headers["retry-after"] = str(-(-int(milliseconds) // 1000))
    return Raw(status, {"type": "error", "error": error, "request_id": "req_0"}, headers)


def body(completion: Completion) -> Json:
    stop_reason = _STOP_REASONS.get(completion.finish_reason, completion.finish_reason)
    reply: Json = {
        "id": f"msg_{completion.id}",
        "type": "message",
        "role": "assistant",
        "model": completion.model,
        "content": list(_content(completion)),
        "stop_reason": "refusal" if completion.answer.refusal else stop_reason,
        "stop_sequence": None,
        "stop_details": None,
        "container": None,
    }
    if completion.answer.refusal:
        reply["stop_details"] = {
            "type": "refusal",
            "category": completion.answer.refusal_category,
            "explanation": completion.answer.refusal,
        }
    return reply | {"usage": _usage(completion)} if completion.reports_usage else reply


def failed_body(completion: Completion) -> Json:
    return {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}


def frames(completion: Completion) -> Iterator[Frame]:
    def frame(part: Any, event: str, **fields: Any) -> Frame:
        return Frame(part, {"type": event, **fields}, event)

    final = body(completion)
    stop = {key: final.pop(key, None) for key in ("stop_reason", "stop_sequence", "stop_details")}
    begun: Json = final | {"content": [], "stop_reason": None, "stop_sequence": None}
    if completion.reports_usage:
        begun["usage"] = final["usage"] | dict.fromkeys(_FINAL_USAGE) | {"output_tokens": 1}
    yield frame("opening", "message_start", message=begun)
    yield frame("opening", "ping")
    blanks: Json = {"text": "", "thinking": "", "signature": "", "input": {}}
    for index, block in enumerate(final["content"]):
        blank = {key: blanks.get(key, value) for key, value in block.items()}
        yield frame("opening", "content_block_start", index=index, content_block=blank)
        part = "opening" if block["type"] == "thinking" else "text"
        for delta in _deltas(block):
            yield frame(part, "content_block_delta", index=index, delta=delta)
        yield frame("opening", "content_block_stop", index=index)
    if completion.reports_usage:
        usage = {key: final["usage"][key] for key in _FINAL_USAGE}
        yield frame("usage", "message_delta", delta=stop, usage=usage)
    else:
        yield frame("closing", "message_delta", delta=stop)
    yield frame("closing", "message_stop")


def odd_frames(completion: Completion) -> list[Frame]:
    return [Frame("opening", {"type": event}, event) for event in ("ping", "not_yet_invented")]


def error_frame(completion: Completion) -> Frame:
    return Frame("closing", failed_body(completion), "error")


def _content(completion: Completion) -> Iterator[Json]:
    request = completion.call.body
    if completion.reasoning:
        is_omitted = request.get("thinking", {}).get("display") == "omitted"
        thinking = "" if is_omitted else completion.reasoning
        signature = _signature(thinking, request, len(request["messages"]))
        yield {"type": "thinking", "thinking": thinking, "signature": signature}
    for number in range(completion.usage.web_searches):
        id_, query = f"srvtoolu_{completion.id}{number}", {"query": completion.call.prompt[:80]}
        page = {"url": "https://example.com/", "title": "A page", "encrypted_content": sign(id_)}
        found = [{"type": "web_search_result", **page}]
        yield {"type": "server_tool_use", "id": id_, "name": "web_search", "input": query}
        yield {"type": "web_search_tool_result", "tool_use_id": id_, "content": found}
    if completion.text:
        yield {"type": "text", "text": completion.text, "citations": []}
    for number, call in completion.numbered_tool_calls():
        id_ = f"{_AFTER_THINKING if completion.reasoning else 'toolu_'}{number}"
        yield {
            "type": "tool_use",
            "id": id_,
            "name": call.name,
            "input": json.loads(call.arguments),
            "caller": {"type": "direct"},
        }


def _deltas(block: Json) -> Iterator[Json]:
    if block["type"] == "text":
        yield from ({"type": "text_delta", "text": piece} for piece in pieces(block["text"]))
    elif block["type"] == "thinking":
        for piece in pieces(block["thinking"]):
            yield {"type": "thinking_delta", "thinking": piece}
        yield {"type": "signature_delta", "signature": block["signature"]}
    elif "input" in block:
        # A call with no arguments streams nothing but the empty piece.
        for piece in ("", *(halves(json.dumps(block["input"])) if block["input"] else ())):
            yield {"type": "input_json_delta", "partial_json": piece}


def _usage(completion: Completion) -> Json:
    usage, request = completion.usage, completion.call.body
    return {
        "input_tokens": usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
        "cache_creation": {
            "ephemeral_5m_input_tokens": usage.cache_write_tokens - usage.cache_write_1h_tokens,
            "ephemeral_1h_input_tokens": usage.cache_write_1h_tokens,
        },
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        "service_tier": completion.answer.service_tier or "standard",
        "speed": request.get("speed", "standard"),
        "inference_geo": request.get("inference_geo", "global"),
        "server_tool_use": {"web_search_requests": usage.web_searches, "web_fetch_requests": 0},
    }
