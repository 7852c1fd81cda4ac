"""Translating a call in chat form into a body for Anthropic's Messages API."""

import re
from base64 import b64decode
from collections.abc import Iterator
from typing import Any

from sluiceway.calls.call import Call, Unsupported
from sluiceway.calls.stops import listed
from sluiceway.calls.tools import TAKES_MAX_USES, most_uses, name_of
from sluiceway.providers import hints, history
from sluiceway.providers.lenient import as_object, as_objects, as_text, parse, text_of
from sluiceway.providers.tools import fitted
from sluiceway.providers.wire import in_original_order, tools_in
from sluiceway.requests.strict import ANTHROPIC, strict_form, strict_size
from sluiceway.schemas import Json

# Parameters with no counterpart. Anthropic would refuse them, but its imitators ignore them.
# The hints can be left out. The others would change the form of the answer, so they are refused.
HINTS = frozenset(
    {"seed", "min_p", "repetition_penalty", "prediction", "verbosity", "store"}
    | hints.PENALTIES
    | hints.OPENAI_CACHE
)
SAMPLING = frozenset({"temperature", "top_p", "top_k"})  # The current API version refuses these.
REFUSED = frozenset(
    {"logprobs", "top_logprobs", "logit_bias", "modalities", "audio", "web_search_options"}
    | {"system", "functions", "function_call"}
)
TOOL_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
SERVICE_TIERS = {"default": "standard_only"}
OPENAI_TIERS = ("flex", "scale", "priority", "fast")
VENDOR_BLOCK = re.compile(r"(redacted_)?thinking|\w+_tool_(use|result)")
DATA_URL = re.compile(r"data:([\w/+.-]+)[^,]*?;base64,")
CALL_ID = re.compile(r"[\w-]+", re.ASCII)
PERSONAL_ID = re.compile(r".*@.*|\+[\d ()-]+|.{257,}", re.DOTALL)  # Refused as a `user_id`.
MAX_MARKS = 4
MAX_STRICT_TOOLS = 20
# A conversation must begin with a turn of the user's, and no turn may be blank.
OPENING = {"type": "text", "text": "Go ahead."}
BLANK = {"type": "text", "text": "(empty message)"}


def left_out(params: Json, takes_sampling: bool) -> set[str]:
    """The hints among `params` that Anthropic would refuse."""
    names = set(params.keys() & (HINTS if takes_sampling else HINTS | SAMPLING))
    if isinstance(temperature := params.get("temperature"), int | float) and temperature > 1:
        names.add("temperature")  # OpenAI's scale goes up to 2.
    if params.get("service_tier") in OPENAI_TIERS:
        names.add("service_tier")
    if hints.is_json_mode(params):
        names.add("response_format")
    if as_object(params.get("thinking")).get("type") == "enabled" and _forces_a_tool(params):
        names.add("thinking")
    tools = as_objects(params.get("tools"))
    if len(_enforced(tools)) < len(list(filter(_is_strict, tools))):
        names.add("strict")
    return names


def build(model: str, call: Call, vendor_name: str) -> Json:
    call = fitted(call, takes_all=False)
    body: Json = {"model": model, "max_tokens": call.max_tokens}
    system, body["messages"] = _conversation(call.messages, vendor_name)
    if system:
        is_plain = len(system) == 1 and system[0].keys() == {"type", "text"}
        body["system"] = system[0]["text"] if is_plain else system
    params = {name: value for name, value in call.params.items() if value is not None}
    if params.get("modalities") == ["text"]:
        del params["modalities"]
    # A value such as `logprobs=False` asks for what happens anyway.
    if names := sorted(name for name in REFUSED.intersection(params) if params.pop(name)):
        raise Unsupported(f"Anthropic's Messages API takes no `{'`, `'.join(names)}`")
    body |= _params(params, call.schema)
    _drop_early_marks(body, system)
    return body | {"stream": True} if call.stream else body


def _forces_a_tool(params: Json) -> bool:
    match params.get("tool_choice"):
        case "required" | {"type": "function" | "custom" | "any" | "tool"}:
            return True
        case {"allowed_tools": {"mode": "required"}}:
            return True
    return False


def _drop_early_marks(body: Json, system: list[Json]) -> None:
    """Keep the last cache marks that Anthropic allows. They cover the longest prefixes."""
    blocks = [block for turn in body["messages"] for block in turn["content"]]
    marked = [
        each
        for block in (*body.get("tools", ()), *system, *blocks)
        for each in (*as_objects(block.get("content")), block)
        if "cache_control" in each
    ]
    for block in marked[: bool(body.get("cache_control")) - MAX_MARKS]:
        del block["cache_control"]


def _params(params: Json, schema: Json | None) -> Json:
    """Move the parameters that have another place here. Anthropic's own go as they are."""
    if "tools" in params:
        enforced = _enforced(tools := tools_in(params))
        params["tools"] = [_tool(tool, params, at in enforced) for at, tool in enumerate(tools)]
    if not params.get("tools") and not _forces_a_tool(params):
        params.pop("tool_choice", None)
    if "tool_choice" in params:
        params["tool_choice"] = _tool_choice(params["tool_choice"])
    if params.pop("parallel_tool_calls", True) is False and params.get("tools"):
        choice = params.setdefault("tool_choice", {"type": "auto"})
        if choice["type"] != "none":
            choice["disable_parallel_tool_use"] = True
    # Whitespace is refused. The worker cuts the answer at the stops that are not sent.
    if stops := [stop for stop in listed(params.pop("stop", None)) if stop.strip()]:
        params["stop_sequences"] = stops
    for name in ("user", "safety_identifier"):
        if name in params:
            user = str(params.pop(name))
            user = hints.opaque(user) if PERSONAL_ID.fullmatch(user) else user
            params["metadata"] = as_object(params.get("metadata")) | {"user_id": user}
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


def _is_strict(tool: Json) -> bool:
    return bool(as_object(tool.get("function")).get("strict"))


def _input_schema(function: Json) -> Json:
    return {"type": "object", "properties": {}} | as_object(function.get("parameters"))


def _enforced(tools: list[Json]) -> list[int]:
    """The positions of the first strict tools, as many as Anthropic's limits on a request allow."""
    positions: list[int] = []
    optional = unions = 0
    for position, tool in enumerate(tools):
        if _is_strict(tool):
            size = strict_size(_input_schema(tool["function"]), ANTHROPIC)
            optional, unions = optional + size.optional, unions + size.unions
            if optional > ANTHROPIC.max_optional or unions > ANTHROPIC.max_unions:
                break
            positions.append(position)
    return positions[:MAX_STRICT_TOOLS]


def _tool(tool: Json, params: Json, is_enforced: bool) -> Json:
    if name_of(tool) in TAKES_MAX_USES:  # The hold covers only so many uses.
        return tool | {"max_uses": most_uses(tool, params)}
    if "function" not in tool:
        return dict(tool)  # One of Anthropic's own.
    given, moved = as_object(tool["function"]), ("parameters", "strict")
    function = {key: each for key, each in given.items() if each is not None and key not in moved}
    schema = _input_schema(given)
    if is_enforced:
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
    instructions, rest = history.split_instructions(messages)
    system = [block for each in instructions for block in _message_blocks(each, vendor_name)]
    turns: list[Json] = []
    for message in history.with_results_in_place(rest, CALL_ID):
        side = "assistant" if message.get("role") == "assistant" else "user"
        blocks = _message_blocks(message, vendor_name)
        if turns and turns[-1]["role"] == side:
            turns[-1]["content"] += blocks
        elif blocks or side == "user":
            turns.append({"role": side, "content": blocks})
    if not turns or turns[0]["role"] != "user":
        turns.insert(0, {"role": "user", "content": [OPENING]})
    for turn in turns:
        turn["content"] = turn["content"] or [BLANK]
    if turns[-1]["role"] == "assistant" and "text" in (last := turns[-1]["content"][-1]):
        last["text"] = last["text"].rstrip()  # A turn to be continued may not end in whitespace.
    return system, turns


def _message_blocks(message: Json, vendor_name: str) -> list[Json]:
    if message.get("role") == "assistant":
        blocks = list(_assistant_blocks(message, vendor_name))
    elif message.get("role") == "tool":
        blocks = [_tool_result(message)]
    else:
        blocks = _blocks(message.get("content"))
    if blocks and not as_text(blocks[-1].get("type")).endswith("thinking"):
        blocks[-1] = blocks[-1] | _cache_control(message)
    return blocks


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
        elif value is None and VENDOR_BLOCK.fullmatch(as_text(block.get("type"))):
            yield dict(block)
        elif value and (block or value.strip()):
            yield {"type": "text", "text": value}
    yield from parts


def _tool_use(call: Json) -> Json:
    function = as_object(call.get("function"))
    given = function.get("arguments") or {}
    arguments = parse(given) if isinstance(given, str) else given
    return {
        "type": "tool_use",
        "id": call.get("id"),
        "name": function.get("name"),
        # It must be an object, whatever another vendor's model wrote.
        "input": arguments if isinstance(arguments, dict) else {"arguments": given},
    } | _cache_control(call)


def _tool_result(message: Json) -> Json:
    content = message.get("content")
    return {
        "type": "tool_result",
        "tool_use_id": message.get("tool_call_id"),
        "content": _blocks(content) if isinstance(content, list) else content or "",
    } | ({"is_error": True} if message.get("is_error") else {})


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
