"""A request of the Messages API, in chat form.

Anthropic's own hints, such as `thinking` and `cache_control`, stay in it. Each wire format
translates those or leaves them out.
"""

import json
from collections.abc import Iterator
from typing import Any

from sluiceway.anthropic_format import state
from sluiceway.errors import InvalidRequest
from sluiceway.openai_format.common import a_list, an_object, without_nulls
from sluiceway.schemas import Json

TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required"}
NO_COUNTERPART = ("compaction", "inference_geo")  # To ignore one would change what was asked for.
# Claude Code begins its system prompt with a note for Anthropic's billing. It changes from one
# request to the next, and so would cost another server its prompt cache.
BILLING_NOTE = "x-anthropic-billing-header:"


def fields(body: Json) -> Json:
    """The `messages`, `params` and `temperature` of a body. Its schema is left to `schema_in`."""
    params = without_nulls(body)
    for name in params.keys() & NO_COUNTERPART:
        raise InvalidRequest(f"{name}: only a model on Anthropic's Messages API takes it")
    tools = [*_each("tools", params.pop("tools", []))]
    messages = [*_system(params.pop("system", ""))]
    for name, turn in _each("messages", params.pop("messages")):
        blocks = _blocks(f"{name}.content", turn.get("content"))
        if turn.get("role") == "assistant":
            messages.append(_assistant(blocks))
        else:
            messages += _others(turn.get("role"), _without_tool_changes(blocks, tools))
    choice = params.pop("tool_choice", None)
    if tools:
        params["tools"] = [_tool(*each) for each in tools]
        params |= _tool_choice(an_object("tool_choice", choice)) if choice else {}
    if stop := params.pop("stop_sequences", None):
        params["stop"] = stop
    output = an_object("output_config", params.pop("output_config", {}))
    if output := {name: value for name, value in output.items() if name != "format"}:
        params["output_config"] = output
    if params.get("service_tier") == "standard_only":
        params["service_tier"] = "default"
    return {"messages": messages, "temperature": params.pop("temperature", None), "params": params}


def schema_in(body: Json) -> Json | None:
    match body.get("output_config"):
        case {"format": {"type": "json_schema", "schema": dict(schema)}}:
            return schema
        case {"format": {"type": "json_schema"}}:
            raise InvalidRequest("output_config.format.schema: must be an object")
    return None


Named = tuple[str, Json]  # A block or a tool, after its place in the body for error messages.


def _each(name: str, items: Any) -> Iterator[Named]:
    for index, item in enumerate(a_list(name, items)):
        yield f"{name}.{index}", an_object(f"{name}.{index}", item)


def _blocks(name: str, content: Any) -> list[Named]:
    if isinstance(content, str):
        return [(name, {"type": "text", "text": content})] if content else []
    return list(_each(name, content))


def _system(system: Any) -> Iterator[Json]:
    blocks = _blocks("system", system)
    if blocks and str(blocks[0][1].get("text")).startswith(BILLING_NOTE):
        del blocks[0]
    if blocks:
        yield {"role": "system", "content": _content(blocks)}


def _without_tool_changes(blocks: list[Named], tools: list[Named]) -> list[Named]:
    """Take out the blocks that add or remove a tool. A definition joins `tools`, in place.

    Chat form cannot offer a tool for only a part of the conversation, so each is always offered.
    """
    for name, block in blocks:
        match block:
            case {"type": "tool_addition", "tool": {"definition": dict(tool)}}:
                tools[:] = [each for each in tools if each[1].get("name") != tool.get("name")]
                tools.append((f"{name}.tool.definition", tool))
    changes = ("tool_addition", "tool_removal")
    return [(name, block) for name, block in blocks if block.get("type") not in changes]


def _others(role: Any, blocks: list[Named]) -> Iterator[Json]:
    """A turn of the user or the system. In chat form, each tool's result is a message before it."""
    rest = []
    for name, block in blocks:
        if block.get("type") != "tool_result":
            rest.append((name, block))
            continue
        content = _content(_blocks(f"{name}.content", block.get("content", "")))
        message = {"role": "tool", "tool_call_id": _id(name, block, "tool_use_id")}
        is_error = {"is_error": True} if block.get("is_error") else {}
        yield message | {"content": content} | is_error | _mark(block)
    if rest or (role == "user" and not blocks):
        yield {"role": role, "content": _content(rest)}


def _assistant(blocks: list[Named]) -> Json:
    """Anthropic's own thinking is kept as `providers.wire.in_original_order` reads it."""
    message: Json = {"role": "assistant"}
    texts, thoughts, calls, layout = [], [], [], list[Json]()
    members: Json = {}
    by_call: Json = {}
    for name, block in blocks:
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
                layout.append({"text_length": len(text)})
            case {"type": "tool_use"}:
                calls.append(call := _tool_call(name, block))
                layout.append({"tool_call_id": call["id"]})
            case {"type": "redacted_thinking", "data": data} if state.is_ours(data):
                members, by_call = state.read_state(name, data)
            case {"type": "thinking"} if state.is_ours(block.get("signature") or state.SIGNATURE):
                thoughts.append(str(block.get("thinking", "")))
            case {"type": "thinking" | "redacted_thinking"}:
                layout.append(block)
            case {"type": "compaction", "content": str(summary)}:
                texts.append(summary)
                layout.append({"text_length": len(summary)})
            case {"type": str(kind)} if kind.endswith(("_tool_use", "_tool_result")):
                pass  # A hosted tool's work. The text that follows has what came of it.
            case _:
                raise _no_counterpart(name, block)
        message |= _mark(block)
    message["content"] = "".join(texts) or (None if calls else "")
    if calls:
        message["tool_calls"] = [call | by_call.get(call["id"], {}) | call for call in calls]
        if thoughts and not members:  # Some models need their reasoning back within a tool loop.
            members = {"reasoning_content": "".join(thoughts)}
    if any("type" in each for each in layout):
        message["extra_content"] = {"anthropic": {"content": layout}}
    return message | members


def _tool_call(name: str, block: Json) -> Json:
    arguments = json.dumps(block.get("input", {}), ensure_ascii=False)
    function = {"name": block.get("name"), "arguments": arguments}
    return {"id": _id(name, block, "id"), "type": "function", "function": function}


def _id(name: str, block: Json, member: str) -> str:
    if not isinstance(given := block.get(member), str):
        raise InvalidRequest(f"{name}.{member}: must be given, as text")
    return state.call_id(given)


def _content(blocks: list[Named]) -> str | list[Json]:
    """Parts, or a plain text where that says the same. Some servers take no parts from a tool."""
    parts = [part for name, block in blocks for part in _parts(name, block)]
    if len(parts) == 1 and parts[0].keys() == {"type", "text"}:
        return str(parts[0]["text"])
    return parts or ""


def _parts(name: str, block: Json) -> Iterator[Json]:
    part: Json
    match block:
        case {"type": "text", "text": str(text)}:
            part = {"type": "text", "text": text}
        case {"type": "tool_reference", "tool_name": str(tool)}:
            part = {"type": "text", "text": f"The tool `{tool}` is available."}
        case {"type": "image", "source": {"type": "url", "url": url}}:
            part = {"type": "image_url", "image_url": {"url": url}}
        case {"type": "image", "source": {"type": "base64"} as source}:
            part = {"type": "image_url", "image_url": {"url": _data_url(source)}}
        case {"type": "document", "source": {"type": "base64"} as source}:
            file = {"filename": block.get("title", "document.pdf"), "file_data": _data_url(source)}
            part = {"type": "file", "file": file}
        case {"type": "document", "source": {"data": content} | {"content": content}} | {
            "type": "search_result",
            "content": content,
        }:
            labels = [block.get(member) for member in ("title", "source", "context")]
            if heading := "\n".join(each for each in labels if isinstance(each, str)):
                yield {"type": "text", "text": heading}
            for inner in _blocks(f"{name}.content", content):
                yield from _parts(*inner)
            return
        case _:
            raise _no_counterpart(name, block)
    yield part | _mark(block)


def _data_url(source: Json) -> str:
    return f"data:{source.get('media_type')};base64,{source.get('data')}"


def _tool(name: str, tool: Json) -> Json:
    if tool.get("type", "custom") != "custom":  # Only Anthropic has its definition.
        raise _no_counterpart(name, tool)
    function: Json = {key: tool[key] for key in ("name", "description", "strict") if key in tool}
    function["parameters"] = an_object(f"{name}.input_schema", tool.get("input_schema"))
    return {"type": "function", "function": function} | _mark(tool)


def _tool_choice(choice: Json) -> Json:
    params: Json = {"parallel_tool_calls": False} if choice.get("disable_parallel_tool_use") else {}
    match choice:
        case {"type": "tool", "name": name}:
            return params | {"tool_choice": {"type": "function", "function": {"name": name}}}
        case {"type": str(kind)} if kind in TOOL_CHOICES:
            return params | {"tool_choice": TOOL_CHOICES[kind]}
    raise InvalidRequest("tool_choice.type: must be auto, any, tool or none")


def _mark(block: Json) -> Json:
    return {"cache_control": block["cache_control"]} if block.get("cache_control") else {}


def _no_counterpart(name: str, block: Json) -> InvalidRequest:
    kind = str(block.get("type"))[:40]
    return InvalidRequest(
        f"{name}: the type {kind!r} lacks its content, or needs a model on Anthropic's Messages API"
    )
