"""Translating a call in chat form into a body for Anthropic's Messages API."""

import hashlib
import re
from base64 import b64decode
from collections.abc import Iterator
from typing import Any

from sluiceway.calls.call import Call, Unsupported
from sluiceway.calls.tools import TAKES_MAX_USES, most_uses, name_of
from sluiceway.providers.lenient import as_object, as_objects, as_text, parse, text_of
from sluiceway.providers.wire import in_original_order, tools_in
from sluiceway.requests.strict import ANTHROPIC, strict_form
from sluiceway.schemas import Json

# Parameters with no counterpart. Anthropic would refuse them, but its imitators ignore them.
REFUSED = frozenset(
    {"seed", "logprobs", "top_logprobs", "logit_bias", "presence_penalty", "frequency_penalty"}
    | {"prediction", "modalities", "audio", "verbosity", "web_search_options", "store", "system"}
    | {"functions", "function_call", "prompt_cache_key", "prompt_cache_retention"}
)
TOOL_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
SERVICE_TIERS = {"default": "standard_only"}
REASONING_BLOCK = re.compile(r"(redacted_)?thinking|server_tool_use|\w+_tool_result")
DATA_URL = re.compile(r"data:([\w/+.-]+)[^,]*?;base64,")
CALL_ID = re.compile(r"[\w-]+", re.ASCII)


def build(model: str, call: Call, vendor_name: str, refused: frozenset[str]) -> Json:
    body: Json = {"model": model, "max_tokens": call.max_tokens}
    system, body["messages"] = _conversation(call.messages, vendor_name)
    if system:
        is_plain = len(system) == 1 and system[0].keys() == {"type", "text"}
        body["system"] = system[0]["text"] if is_plain else system
    params = {name: value for name, value in call.params.items() if value is not None}
    # These have no counterpart either, but they ask for what happens anyway.
    idle = {name for name in REFUSED - {"seed"} if name in params and not params[name]}
    if names := sorted(refused.intersection(params) - idle):
        raise Unsupported(f"Anthropic's Messages API takes no `{'`, `'.join(names)}`")
    body |= _params({name: params[name] for name in params if name not in idle}, call.schema)
    return body | {"stream": True} if call.stream else body


def _params(params: Json, schema: Json | None) -> Json:
    """Move the parameters that have another place here. Anthropic's own go as they are."""
    if "tools" in params:
        params["tools"] = [_tool(tool, params) for tool in tools_in(params)]
    if "tool_choice" in params:
        params["tool_choice"] = _tool_choice(params["tool_choice"])
    if params.pop("parallel_tool_calls", True) is False and params.get("tools"):
        choice = params.setdefault("tool_choice", {"type": "auto"})
        if choice["type"] != "none":
            choice["disable_parallel_tool_use"] = True
    if stop := params.pop("stop", None):
        params["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    for name in ("user", "safety_identifier"):
        if name in params:
            params["metadata"] = as_object(params.get("metadata")) | {"user_id": params.pop(name)}
    if tier := SERVICE_TIERS.get(as_text(params.get("service_tier"))):
        params["service_tier"] = tier

    params.pop("reasoning_summary", None)  # Only Responses has to be asked to show reasoning.
    output = dict(as_object(params.get("output_config")))
    if (effort := params.pop("reasoning_effort", None)) == "none":
        params["thinking"] = {"type": "disabled"}
    elif effort:
        output["effort"] = "low" if effort == "minimal" else effort
    form = as_object(params.pop("response_format", None))
    if schema is None and form.get("type", "text") != "text":
        schema = as_object(as_object(form.get("json_schema")).get("schema"))
    if schema is not None:
        output["format"] = {"type": "json_schema", "schema": _strict(schema, "`response_format`")}
    return params | {"output_config": output} if output else params


def _strict(schema: Json, what: str) -> Json:
    if strict := strict_form(schema, ANTHROPIC):
        return strict
    raise Unsupported(f"Anthropic's Messages API cannot enforce {what}: it needs a plainer schema")


def _tool(tool: Json, params: Json) -> Json:
    if "custom" in tool:
        raise Unsupported("Anthropic's Messages API takes no `tools` of the type `custom`")
    if name_of(tool) in TAKES_MAX_USES:  # The hold covers only so many uses.
        return tool | {"max_uses": most_uses(tool, params)}
    if "function" not in tool:
        return tool  # One of Anthropic's own.
    function = {key: each for key, each in as_object(tool["function"]).items() if each is not None}
    schema = {"type": "object", "properties": {}} | as_object(function.pop("parameters", None))
    if function.pop("strict", False):
        closed = {"additionalProperties": False} | schema
        schema, function["strict"] = _strict(closed, "`strict` in `tools`"), True
    return function | {"input_schema": schema} | _cache_control(tool)


def _tool_choice(choice: Any) -> Json:
    match choice:
        case str() if choice in TOOL_CHOICES:
            return {"type": TOOL_CHOICES[choice]}
        case {"type": "function", "function": {"name": name}}:
            return {"type": "tool", "name": name}
        case {"type": "auto" | "any" | "tool" | "none"}:
            return dict(choice)
    raise Unsupported("Anthropic's Messages API has no such `tool_choice`")


def _conversation(messages: list[Json], vendor_name: str) -> tuple[list[Json], list[Json]]:
    """The system blocks and the turns. Neighbours with one role become one turn."""
    system: list[Json] = []
    turns: list[Json] = []
    for message in messages:
        role = message.get("role")
        if role == "assistant":
            blocks = list(_assistant_blocks(message, vendor_name))
        else:
            blocks = [_tool_result(message)] if role == "tool" else _blocks(message.get("content"))
        if blocks:
            blocks[-1] = blocks[-1] | _cache_control(message)
        side = "assistant" if role == "assistant" else "user"
        if role in ("system", "developer"):
            system += blocks
        elif turns and turns[-1]["role"] == side:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": side, "content": blocks})
    for turn in turns:  # Results must come first in their turn.
        turn["content"].sort(key=lambda block: block.get("type") != "tool_result")
    return system, turns


def _assistant_blocks(message: Json, vendor_name: str) -> Iterator[Json]:
    content = message.get("content")
    if isinstance(content, list):  # Each part may have a `cache_control` of its own.
        text, parts = "", _blocks(content)
    else:
        text, parts = text_of(content or "") or as_text(message.get("refusal")), []
    for block, value in in_original_order(message, text, vendor_name, "content"):
        if isinstance(value, dict):
            yield from parts
            parts = []
            yield _tool_use(value)
        elif value is None and REASONING_BLOCK.fullmatch(as_text(block.get("type"))):
            yield block
        elif value and (block or value.strip()):
            yield {"type": "text", "text": value}
    yield from parts


def _tool_use(call: Json) -> Json:
    if "function" not in call:
        raise Unsupported("Anthropic's Messages API takes no `tool_calls` of the type `custom`")
    function = as_object(call["function"])
    given = function.get("arguments") or {}
    arguments = parse(given) if isinstance(given, str) else given
    return {
        "type": "tool_use",
        "id": _call_id(call.get("id")),
        "name": function.get("name"),
        # It must be an object, whatever another vendor's model wrote.
        "input": arguments if isinstance(arguments, dict) else {"arguments": given},
    } | _cache_control(call)


def _tool_result(message: Json) -> Json:
    content = message.get("content")
    return {
        "type": "tool_result",
        "tool_use_id": _call_id(message.get("tool_call_id")),
        "content": _blocks(content) if isinstance(content, list) else content or "",
    }


def _call_id(given: Any) -> str:
    """Other vendors' ids may hold characters that Anthropic refuses."""
    if CALL_ID.fullmatch(text := as_text(given)):
        return text
    return f"call_{hashlib.blake2b(text.encode(errors='replace'), digest_size=12).hexdigest()}"


def _blocks(content: Any) -> list[Json]:
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else as_objects(content)
    # A blank text block is refused.
    parts = [part for part in parts if part.get("type") != "text" or text_of(part).strip()]
    return [_block(part) | _cache_control(part) for part in parts]


def _block(part: Json) -> Json:
    match part:
        case {"type": "text", "text": text} | {"type": "refusal", "refusal": text}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return {"type": "image", "source": _source(url)}
        case {"type": "file", "file": {"file_data": str(data)} as file}:
            is_url = data.startswith(("data:", "http://", "https://"))
            source = _source(data if is_url else f"data:application/pdf;base64,{data}")
            title = {"title": file["filename"]} if file.get("filename") else {}
            return {"type": "document", "source": source} | title
        case {"type": "file", "file": {"file_id": file_id}}:
            return {"type": "document", "source": {"type": "file", "file_id": file_id}}
        case {"type": "input_audio" | "audio_url" | "video_url" as kind}:
            raise Unsupported(f"Anthropic's Messages API takes no `{kind}`")
    return part  # One of Anthropic's own blocks.


def _source(url: str) -> Json:
    if not (found := DATA_URL.match(url)):
        return {"type": "url", "url": url}
    media_type, data = found[1].replace("image/jpg", "image/jpeg"), url[found.end() :]
    if not media_type.startswith("text/"):
        return {"type": "base64", "media_type": media_type, "data": data}
    try:
        return {"type": "text", "media_type": "text/plain", "data": b64decode(data).decode()}
    except ValueError:
        raise Unsupported("The `file_data` of a text file must be UTF-8 in base64") from None


def _cache_control(given: Json) -> Json:
    return {"cache_control": given["cache_control"]} if given.get("cache_control") else {}
