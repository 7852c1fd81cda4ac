"""The Responses API: its requests as our chat form, and our replies as its output items.

What a vendor needs back on the next turn (signatures, thinking blocks) has no place in those items.
So it travels as a reasoning item's `encrypted_content`, which clients return untouched.
"""

import base64
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json, to_json

from sluiceway.errors import InvalidRequest
from sluiceway.openai_format.common import (
    CALL_MEMBERS,
    PLAIN_MEMBERS,
    a_list,
    an_object,
    cache_usage,
    refusal_of,
    schema_fields,
    text_of,
    vendor_members,
    without_nulls,
)
from sluiceway.schemas import LEFT_OUT, Json, Reply

ID_PREFIX = "resp_"
STATE_PREFIX = "sluiceway:"
STORED_STATE = "is not supported: send the whole conversation as `input`"
UNSUPPORTED = dict.fromkeys(("previous_response_id", "conversation"), STORED_STATE) | {
    "prompt": "stored prompts are not supported"
}
# Chat form has no place for these, and an answer does not need them.
HINTS = ("client_metadata", "context_management", "max_tool_calls", "truncation")
HOSTED_ITEM = re.compile(r"(web|file)_search_call|tool_search_(call|output)|mcp_list_tools")
OWN_TOOLS = ("function", "custom", "namespace")
TOOL_MEMBERS = ("type", "name", "description", "parameters", "strict", "format")
NAMESPACE_SEPARATOR = "__"
LOGPROBS = "message.output_text.logprobs"
INCLUDES = (LOGPROBS, "reasoning.encrypted_content")
CALL_ITEMS = {"function": "function_call", "custom": "custom_tool_call"}
CALL_TYPES = {item: kind for kind, item in CALL_ITEMS.items()}
# By chat's `finish_reason`: why a response is incomplete.
INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
ECHOED_DEFAULTS: Json = {
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "top_p": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "top_logprobs": 0,
    "service_tier": "default",
    "safety_identifier": None,
    "prompt_cache_key": None,
}

# The vendor's members of tool calls, by their turn's position and then by id. Some models use the
# same ids again in each turn.
CallStates = defaultdict[int, Json]


def fields(body: Json) -> Json:
    """Our fields for a request's body, less `route` and `stream`, which are the caller's to set.

    What has no place in chat form and is only a hint is named in `params["left_out"]`.
    """
    params = without_nulls(body)
    for name in ("model", "stream", "stream_options", "background", "store", LEFT_OUT):
        params.pop(name, None)
    for name in params.keys() & UNSUPPORTED:
        raise InvalidRequest(f"{name}: {UNSUPPORTED[name]}")
    left_out = {name for name in HINTS if params.pop(name, "disabled") != "disabled"}
    items = _input(params.pop("input", None))
    found: Json = {
        "messages": _messages(params.pop("instructions", None), items),
        "max_tokens": params.pop("max_output_tokens", None),
        "temperature": params.pop("temperature", None),
        "metadata": an_object("metadata", params.pop("metadata", {})),
    }
    left_out |= _move_tools(params, items) | _move_options(params)
    if (form := params.get("response_format", {})).get("type") == "json_schema":
        found |= schema_fields("text.format", _nested(form)["json_schema"])
        del params["response_format"]
    return found | {"params": params | ({LEFT_OUT: sorted(left_out)} if left_out else {})}


def _input(items: Any) -> list[Json]:
    if not items or not isinstance(items, str | list):
        raise InvalidRequest("input: must be text or a list of at least one item")
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    return [an_object(f"input.{index}", item) for index, item in enumerate(items)]


def own_tools(params: Json, items: list[Json]) -> list[Json]:
    """The functions and custom tools of a request, in chat form. Of namesakes, the last counts."""
    own = [(name, tool) for name, tool in _offered(params, items) if tool.get("type") in OWN_TOOLS]
    tools = [tool for name, given in own for tool in _tools(name, given)]
    return list({str(tool[tool["type"]].get("name")): tool for tool in tools}.values())


def _offered(params: Json, items: list[Json]) -> Iterator[tuple[str, Json]]:
    """Each tool with its place in the body, which may be an item of the input."""
    yield from _each("tools", params.get("tools", []))
    for index, item in enumerate(items):
        if item.get("type") in ("additional_tools", "tool_search_output"):
            yield from _each(f"input.{index}.tools", item.get("tools", []))


def _move_tools(params: Json, items: list[Json]) -> set[str]:
    """Give the tools and the choice among them their chat form, and return what has none."""
    left_out = set()
    for name, tool in _offered(params, items):
        if tool.get("type") == "tool_search":  # Every tool is offered at once instead.
            left_out.add("tool_search")
        elif tool.get("type") not in OWN_TOOLS:
            raise _not_your_own(name, tool)
    tools = own_tools(params, items)
    params.pop("tools", None)
    params |= {"tools": tools} if tools else {}
    match params.get("tool_choice"):
        case {"type": "allowed_tools", "tools": allowed}:
            chosen = _each("tool_choice.tools", allowed)
            allowed = [_chosen(name, tool, tools) for name, tool in chosen]
            params["tool_choice"] = _nested(params["tool_choice"] | {"tools": allowed})
        case dict(choice):
            params["tool_choice"] = _chosen("tool_choice", choice, tools)
    return left_out


def _tools(name: str, tool: Json) -> Iterator[Json]:
    """Chat has no namespaces, so a namespace becomes a part of each of its tools' names."""
    if tool.get("type") != "namespace":
        yield _tool(name, tool)
        return
    namespace = str(tool.get("name"))
    for inner, each in _each(f"{name}.tools", tool.get("tools")):
        texts = [str(one["description"]) for one in (tool, each) if one.get("description")]
        members = {
            "name": _full_name(namespace, each.get("name")),
            "description": "\n\n".join(texts),
        }
        yield _tool(inner, each | members) | {"namespace": namespace}


def _tool(name: str, tool: Json) -> Json:
    if tool.get("type") not in ("function", "custom"):
        raise _not_your_own(name, tool)
    members = {member: tool[member] for member in tool if member in TOOL_MEMBERS}
    if an_object(f"{name}.format", members.get("format", {})).get("type") == "grammar":
        members["format"] = _nested(members["format"])
    return _nested(members)


def _not_your_own(name: str, tool: Json) -> InvalidRequest:
    return InvalidRequest(f"{name}: {_type_of(tool)} is not supported, only your own tools")


def _chosen(name: str, choice: Json, tools: list[Json]) -> Json:
    """Name the chosen tool in full. A choice may leave out the tool's namespace."""
    wanted = _full_name(choice.get("namespace"), choice.get("name", ""))
    namespaces = {str(tool[tool["type"]].get("name")): tool.get("namespace") for tool in tools}
    if str(wanted) not in namespaces:
        fitting = (full for full, its in namespaces.items() if full == _full_name(its, wanted))
        wanted = next(fitting, wanted)
    return _tool(name, choice | {"name": wanted})


def _full_name(namespace: Any, name: Any) -> Any:
    return f"{namespace}{NAMESPACE_SEPARATOR}{name}" if namespace else name


def _each(name: str, given: Any) -> Iterator[tuple[str, Json]]:
    for index, each in enumerate(a_list(name, given)):
        yield f"{name}.{index}", an_object(f"{name}.{index}", each)


def _move_options(params: Json) -> set[str]:
    """Give `text`, `reasoning` and `include` their names in chat, and return what has none."""
    left_out = set()
    for name, value in an_object("reasoning", params.pop("reasoning", {})).items():
        if name in ("effort", "summary"):
            params[f"reasoning_{name}"] = value
        else:
            left_out.add(f"reasoning.{name[:60]}")
    for name, value in an_object("text", params.pop("text", {})).items():
        if name not in ("format", "verbosity"):
            raise InvalidRequest(f"text.{name[:60]}: is not supported")
        params["response_format" if name == "format" else name] = value
    if an_object("text.format", params.get("response_format", {})).get("type") == "text":
        del params["response_format"]
    for wanted in a_list("include", params.pop("include", [])):
        if wanted == LOGPROBS:
            params["logprobs"] = True
        elif wanted not in INCLUDES:  # The rest ask for details of the vendor's own tools.
            left_out.add("include")
    if params.get("top_logprobs"):
        params["logprobs"] = True
    else:
        params.pop("top_logprobs", None)
    return left_out


def _messages(instructions: Any, items: list[Json]) -> list[Json]:
    if not isinstance(instructions, str | None):
        raise InvalidRequest("instructions: must be text")
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    call_states: CallStates = defaultdict(dict)
    for index, item in enumerate(items):
        _add_item(messages, call_states, f"input.{index}", item)
    for position, by_id in call_states.items():
        for call in messages[position].get("tool_calls", ()):
            call |= an_object("input", by_id.get(call["id"], {})) | call
    return messages


def _add_item(messages: list[Json], call_states: CallStates, name: str, item: Json) -> None:
    """A turn of the assistant is several items here, and one message in chat."""
    match item.get("type", "message"), item:
        case "message", {"role": "assistant", "content": content}:
            if messages and messages[-1]["content"]:
                messages.append({"role": "assistant", "content": ""})
            _turn(messages)["content"] = _assistant_text(name, content)
        case "message", {"role": role, "content": content}:
            messages.append({"role": role, "content": _content(f"{name}.content", content)})
        case "function_call" | "custom_tool_call" as item_type, {"call_id": str(call_id)}:
            kind, turn = CALL_TYPES[item_type], _turn(messages)
            called = {"name": _full_name(item.get("namespace"), item.get("name", ""))}
            called[CALL_MEMBERS[kind]] = item.get(CALL_MEMBERS[kind], "")
            turn.setdefault("tool_calls", []).append({"id": call_id, "type": kind, kind: called})
            turn["content"] = turn["content"] or None
        case "function_call_output" | "custom_tool_call_output", {"call_id": call_id}:
            content = _content(f"{name}.output", item.get("output", ""))
            messages.append({"role": "tool", "tool_call_id": call_id, "content": content})
        case "reasoning", _:
            # Another server's reasoning means nothing to our providers, so it is left out.
            if state := _read_state(name, item.get("encrypted_content")):
                _turn(messages).update(state[0])
                call_states[len(messages) - 1] |= state[1]
        case str(item_type), _ if item_type == "additional_tools" or HOSTED_ITEM.fullmatch(
            item_type
        ):
            pass  # Tools go in `tools`, and what a search found is in the answer that followed.
        case "message", _:
            raise InvalidRequest(f"{name}: a message needs `role` and `content`")
        case str(item_type), _ if item_type.removesuffix("_output") in CALL_TYPES:
            raise InvalidRequest(f"{name}.call_id: must be given, as text")
        case "item_reference", _:
            raise InvalidRequest(f"{name}: an item_reference {STORED_STATE}")
        case _:
            raise InvalidRequest(f"{name}: {_type_of(item)} is not supported")


def _turn(messages: list[Json]) -> Json:
    """The assistant's turn that the next item belongs to."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _assistant_text(name: str, content: Any) -> str:
    if isinstance(parts := _content(f"{name}.content", content), str):
        return parts
    if not all(part["type"] == "text" for part in parts):
        raise InvalidRequest(f"{name}.content: the assistant's content must be text")
    return "".join(part["text"] for part in parts)


def _content(name: str, content: Any) -> str | list[Json]:
    if isinstance(content, str):
        return content
    parts = enumerate(a_list(name, content))
    return [_part(f"{name}.{index}", an_object(f"{name}.{index}", part)) for index, part in parts]


def _part(name: str, part: Json) -> Json:
    match part:
        case {"type": "input_text", "text": str()}:
            return part | {"type": "text"}
        case {"type": "output_text" | "text", "text": str(text)} | {"refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": url}:
            image = {"url": url, "detail": part.get("detail")}
            return {"type": "image_url", "image_url": without_nulls(image)}
        case {"type": "input_image"}:
            raise InvalidRequest(f"{name}.image_url: must be given")
        case {"type": "input_file"}:
            return _nested(part | {"type": "file"})
        case {"type": "input_audio"}:
            return part
    raise InvalidRequest(f"{name}: {_type_of(part)} is not supported, or lacks its content")


def write_state(message: Json) -> str | None:
    members, by_call = vendor_members(message)
    if not members and not by_call:
        return None
    return STATE_PREFIX + base64.b64encode(to_json([members, by_call])).decode()


def _read_state(name: str, content: Any) -> tuple[Json, Json] | None:
    """The members of the message, and those of each tool call by its id. Neither is a secret."""
    if not isinstance(content, str) or not content.startswith(STATE_PREFIX):
        return None
    with suppress(ValueError):
        match from_json(base64.b64decode(content.removeprefix(STATE_PREFIX))):
            case [dict(members), dict(by_call)] if not members.keys() & PLAIN_MEMBERS:
                return members, by_call
    raise InvalidRequest(f"{name}.encrypted_content: is damaged; send it back as it came")


def _nested(flat: Json) -> Json:
    """`{"type": "x", ...}` here is `{"type": "x", "x": {...}}` in chat."""
    kind = flat["type"]
    return {"type": kind, kind: {name: value for name, value in flat.items() if name != "type"}}


def _flat(nested: Any) -> Any:
    match nested:
        case {"type": str(kind)} if isinstance(members := nested.get(kind), dict):
            tools = members.get("tools")
            inner: Json = {"tools": list(map(_flat, tools))} if isinstance(tools, list) else {}
            inner |= {"format": _flat(members["format"])} if "format" in members else {}
            return members | inner | {"type": kind}
    return nested


def _type_of(tagged: Json) -> str:
    return f"the type {str(tagged.get('type'))[:40]!r}"


def echoed(fields: Json) -> Json:
    """The fields that a response repeats. Of the messages, that is only the instructions."""
    instructions = [first for first in fields["messages"][:1] if first["role"] == "system"]
    return fields | {"messages": instructions}


@dataclass(frozen=True, slots=True)
class Response:
    """Writes one job's response object. It repeats the request, which is given as our `fields`."""

    job_id: str
    fields: Json
    created_at: float
    background: bool = False

    def unanswered(self, status: str, error: Json | None = None) -> Json:
        """For a job that is `queued` or `in_progress`, or has `failed` or been `cancelled`."""
        return {
            "id": ID_PREFIX + self.job_id,
            "object": "response",
            "created_at": int(self.created_at),
            "completed_at": None,
            "status": status,
            "error": error,
            "incomplete_details": None,
            "model": self.fields.get("route", "default"),
            "output": [],
            "usage": None,
            "background": self.background,
            **self._request(),
        }

    def answered(self, reply: Reply, completed_at: float) -> Json:
        reason = INCOMPLETE.get(reply.finish_reason or "")
        return self.unanswered("incomplete" if reason else "completed") | {
            "completed_at": None if reason else int(completed_at),
            "incomplete_details": {"reason": reason} if reason else None,
            "model": reply.model or reply.source,
            "output": list(self.items(reply)),
            "usage": _usage(reply),
        }

    def items(self, reply: Reply) -> Iterator[Json]:
        state = write_state(reply.message)
        if reply.reasoning or state:
            yield self.reasoning(reply.reasoning) | without_nulls({"encrypted_content": state})
        status = "incomplete" if reply.finish_reason in INCOMPLETE else "completed"
        if parts := list(_answer_parts(reply)):
            yield self.message(status, parts)
        for index, call in enumerate(reply.tool_calls):
            is_last = index == len(reply.tool_calls) - 1  # Only that one can have been cut off.
            yield self.tool_call(index, call, status if is_last else "completed")

    def reasoning(self, text: str | None) -> Json:
        summary = [summary_part(text)] if text else []
        return {"type": "reasoning", "id": self._item_id("rs"), "summary": summary}

    def message(self, status: str, content: list[Json]) -> Json:
        item = {"type": "message", "id": self._item_id("msg"), "role": "assistant"}
        return item | {"status": status, "content": content}

    def tool_call(self, index: int, call: Json, status: str) -> Json:
        item_type = CALL_ITEMS[call["type"]]
        item = {"type": item_type, "id": f"{self._item_id('fc')}{index}", "call_id": call["id"]}
        return {**item, **self._in_namespace(call[call["type"]]), "status": status}

    def _in_namespace(self, called: Json) -> Json:
        """Split a tool's name in chat form into the namespace and the name that the caller gave."""
        for tool in self.fields.get("params", {}).get("tools", ()):
            if (namespace := tool.get("namespace")) and _flat(tool).get("name") == called["name"]:
                name = called["name"].removeprefix(_full_name(namespace, ""))
                return called | {"name": name, "namespace": namespace}
        return called

    def _item_id(self, prefix: str) -> str:
        return f"{prefix}_{self.job_id.replace('-', '')}"

    def _request(self) -> Json:
        params, instructions = self.fields.get("params", {}), None
        match self.fields["messages"]:
            case [{"role": "system", "content": str(text)}, *_]:
                instructions = text
        temperature = self.fields.get("temperature")
        form = params.get("response_format", {"type": "text"})
        if (schema := self.fields.get("schema")) is not None:
            options = self.fields.get("schema_options") or {"name": "answer"}
            form = {"type": "json_schema", **options, "schema": schema}
        nulls = dict.fromkeys(("description", "parameters", "strict"))
        return {name: _flat(params.get(name, each)) for name, each in ECHOED_DEFAULTS.items()} | {
            "instructions": instructions,
            "tools": [nulls | _flat(tool) for tool in params.get("tools", ())],
            "text": without_nulls({"format": form, "verbosity": params.get("verbosity")}),
            "reasoning": {n: params.get(f"reasoning_{n}") for n in ("effort", "summary")},
            "temperature": 1 if temperature is None else temperature,
            "max_output_tokens": self.fields.get("max_tokens"),
            "metadata": self.fields.get("metadata") or {},
            "max_tool_calls": None,
            "previous_response_id": None,
            "truncation": "disabled",
            "store": True,
        }


def text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def summary_part(text: str) -> Json:
    return {"type": "summary_text", "text": text}


def _answer_parts(reply: Reply) -> Iterator[Json]:
    refusal = refusal_of(reply)
    if (text := text_of(reply)) or not (reply.tool_calls or refusal):
        yield text_part(text) | {
            "annotations": list(map(_flat, reply.annotations)),
            "logprobs": list(map(_logprob, (reply.logprobs or {}).get("content") or ())),
        }
    if refusal:
        yield {"type": "refusal", "refusal": refusal}


def _logprob(entry: Json) -> Json:
    """Chat's `bytes` may be null, and here it may not."""
    others = [top | {"bytes": top.get("bytes") or []} for top in entry.get("top_logprobs") or ()]
    return entry | {"bytes": entry.get("bytes") or [], "top_logprobs": others}


def _usage(reply: Reply) -> Json:
    return {
        "input_tokens": reply.input_tokens,
        "input_tokens_details": cache_usage(reply),
        "output_tokens": reply.output_tokens,
        "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
        "total_tokens": reply.input_tokens + reply.output_tokens,
    }
