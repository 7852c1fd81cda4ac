"""From a body of Chat Completions to a job's fields."""

from collections.abc import Collection, Iterator
from typing import Any

from sluiceway.errors import InvalidRequest
from sluiceway.openai_format import chat
from sluiceway.openai_format.common import a_list, an_object, reasoning_params
from sluiceway.schemas import Json
from sluiceway.server import denials
from sluiceway.server.responses import request as responses_request

# Those of Responses count too, since some of OpenAI's models get a chat request in that form.
DENIED = responses_request.DENIED | {
    **dict.fromkeys(("audio", "modalities", "web_search_options"), denials.PRICE),
    **dict.fromkeys(("functions", "function_call"), "is not supported; use `tools`"),
}
# Clients send replies back, with these members of a reply or of their own.
OUTPUT_ONLY = ("annotations", "parsed", "parsed_arguments", "index", "provider_specific_fields")
# The types of a tool, a call or a part whose member of that name is an object, or a text.
OBJECT_TYPES = ("function", "custom", "image_url", "input_audio", "file")
TEXT_TYPES = ("text", "refusal")


def fields(body: Json) -> Json:
    """The checked fields, less the members that mean nothing to a provider."""
    found = chat.fields(body)
    params = found["params"]
    params |= reasoning_params(params.pop("reasoning", {}))
    metadata = params.pop("metadata", None)
    params.pop("store", None)  # The job is stored here, not under the operator's account there.
    if params.get("modalities") == ["text"]:
        del params["modalities"]
    if params.get("response_format") not in (None, {"type": "text"}, {"type": "json_object"}):
        raise InvalidRequest("response_format: must be text, json_object or json_schema")
    if tools := a_list("tools", params.pop("tools", [])):
        params["tools"] = [_tagged(name, tool) for name, tool in _each("tools", tools)]
    if "tool_choice" in params:
        _check_tool_choice(params["tool_choice"])
    _only(("name", "description", "strict"), "schema", found.get("schema_options") or {})
    denials.check_params(params, DENIED, tiers=("default", "flex"))
    messages = [_message(name, each) for name, each in _each("messages", found["messages"])]
    denials.check_conversation("messages", messages)
    ours = {"dialect": "chat", "messages": messages, "body_order": _order(body, "schema" in found)}
    return found | ours | {"metadata": metadata}


def _order(body: Json, has_schema: bool) -> list[str]:
    """A job keeps a schema apart from its `response_format`, so the order there is noted too."""
    if not has_schema:
        return list(body)
    form = body["response_format"]
    inner = [*form, *(f"json_schema.{name}" for name in form["json_schema"])]
    return [*body, *(f"response_format.{name}" for name in inner)]


def _check_tool_choice(choice: Any) -> None:
    match choice:
        case {"type": "allowed_tools", "allowed_tools": {"tools": tools} as allowed}:
            _only(("mode", "tools"), "tool_choice.allowed_tools", allowed)
            for name, tool in _each("tool_choice.allowed_tools.tools", tools):
                _own_tool(name, tool)
        case _ if choice not in ("auto", "none", "required"):
            _own_tool("tool_choice", choice)


def _message(name: str, given: Any) -> Json:
    sent = _sent(name, given)
    message = {key: sent.get(key) for key in given if key in sent or key == "content"}
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [_own_tool(*call) for call in _each(f"{name}.tool_calls", calls)]
    else:
        message.pop("tool_calls", None)
    if message.get("content") is None:
        message["content"] = None if calls else ""
    elif isinstance(content := message["content"], list):
        message["content"] = [_tagged(*part) for part in _each(f"{name}.content", content)]
    if "extra_content" in message:
        an_object(f"{name}.extra_content", message["extra_content"])
    return message


def _own_tool(name: str, given: Any) -> Json:
    """Check a call or a choice of one of the caller's own tools."""
    if (tagged := _tagged(name, given))["type"] not in ("function", "custom"):
        raise InvalidRequest(f"{name}.type: must be function or custom")
    return tagged


def _tagged(name: str, given: Any) -> Json:
    """Check a `{"type": "x", "x": ...}`. A type that we do not know is its vendor's to judge."""
    tagged = _sent(name, given)
    if not isinstance(kind := tagged.get("type"), str):
        raise InvalidRequest(f"{name}.type: must be given, as text")
    if kind in OBJECT_TYPES:
        tagged[kind] = _sent(f"{name}.{kind}", tagged.get(kind))
        if "type" in tagged[kind]:  # In Responses' form, it would replace the type that we checked.
            raise InvalidRequest(f"{name}.{kind}.type: is not supported")
    elif kind in TEXT_TYPES and not isinstance(tagged.get(kind), str):
        raise InvalidRequest(f"{name}.{kind}: must be text")
    return tagged


def _sent(name: str, given: Any) -> Json:
    return {key: value for key, value in an_object(name, given).items() if key not in OUTPUT_ONLY}


def _each(name: str, items: Any) -> Iterator[tuple[str, Any]]:
    return ((f"{name}.{index}", item) for index, item in enumerate(a_list(name, items)))


def _only(allowed: Collection[str], name: str, members: Json) -> None:
    for member in members.keys() - allowed:
        raise InvalidRequest(f"{name}.{member[:60]}: is not supported")
