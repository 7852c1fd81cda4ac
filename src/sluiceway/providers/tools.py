"""Offering tools to a provider that does not take them as they are, and reading their calls back.

A tool that we rewrite says so in the request's body. So a reply can be read with nothing but its
request, also when it comes from a batch a day later.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sluiceway.calls.call import Call
from sluiceway.providers.hints import opaque
from sluiceway.providers.lenient import as_object, as_objects, as_text, parse
from sluiceway.providers.wire import tools_in
from sluiceway.schemas import Event, Json

MAX_NAME = 64
FULL_NAME = "Full name: "  # Starts the description of a tool whose name was shortened.
RAW_INPUT = "The tool's whole input, as plain text."
RAW_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": RAW_INPUT}},
    "required": ["input"],
}


def fitted(call: Call, takes_all: bool) -> Call:
    """Rewrite a call's tools, its choice among them, and the tool calls in its history.

    Only OpenAI takes all the kinds of tool and of choice. Others get plain functions.
    """
    params = dict(call.params)
    if not takes_all:
        params |= _allowed_tools(params)

    def fit(tagged: Json, as_function: Callable[[Json], Json]) -> Json:
        if "custom" in tagged and not takes_all:
            outer = {key: tagged[key] for key in tagged if key != "custom"}
            inner = as_function(as_object(tagged["custom"]))
            tagged = outer | {"type": "function", "function": inner}
        return _with_short_name(tagged)

    if params.get("tools"):
        tools = [_described(tool) for tool in tools_in(params)]
        params["tools"] = [fit(tool, _function_tool) for tool in tools]
    choice = params.get("tool_choice")
    if allowed := as_object(as_object(choice).get("allowed_tools")):
        named = [fit(tool, dict) for tool in as_objects(allowed.get("tools"))]
        params["tool_choice"] = as_object(choice) | {"allowed_tools": allowed | {"tools": named}}
    elif isinstance(choice, dict):
        params["tool_choice"] = fit(choice, dict)
    messages = [
        message | {"tool_calls": [fit(each, _function_call) for each in calls]}
        if (calls := as_objects(message.get("tool_calls")))
        else message
        for message in call.messages
    ]
    return replace(call, messages=messages, params=params)


def _allowed_tools(params: Json) -> Json:
    """Offer only the tools that `tool_choice` allows, with its mode as the choice."""
    match params.get("tool_choice"):
        case {"type": "allowed_tools", "allowed_tools": {"tools": allowed} as choice}:
            names = {_name(tool) for tool in as_objects(allowed)}
            tools = [tool for tool in as_objects(params.get("tools")) if _name(tool) in names]
            return {"tools": tools, "tool_choice": choice.get("mode", "auto")}
    return {}


def _function_tool(custom: Json) -> Json:
    """A custom tool takes plain text, so its function takes one string. The grammar is advice."""
    description = as_text(custom.get("description"))
    if grammar := as_object(as_object(custom.get("format")).get("grammar")):
        syntax, definition = grammar.get("syntax"), grammar.get("definition")
        description += f"\n\n`input` must match this {syntax} grammar:\n{definition}"
    return {"name": custom.get("name"), "description": description, "parameters": RAW_PARAMETERS}


def _function_call(custom: Json) -> Json:
    arguments = json.dumps({"input": custom.get("input", "")}, ensure_ascii=False)
    return {"name": custom.get("name"), "arguments": arguments}


def _kind(tagged: Json) -> str:
    return "custom" if "custom" in tagged else "function"


def _name(tagged: Json) -> str:
    return as_text(as_object(tagged.get(_kind(tagged))).get("name"))


def _described(tool: Json) -> Json:
    """Drop a tool's namespace, which is in its name too, and record a name that is too long."""
    tool = {key: tool[key] for key in tool if key != "namespace"}
    if len(name := _name(tool)) > MAX_NAME:
        inner = tool[_kind(tool)]
        description = f"{FULL_NAME}{name}\n{as_text(inner.get('description'))}"
        tool[_kind(tool)] = inner | {"description": description}
    return tool


def _with_short_name(tagged: Json) -> Json:
    if len(name := _name(tagged)) <= MAX_NAME:
        return tagged
    return tagged | {_kind(tagged): tagged[_kind(tagged)] | {"name": _short(name)}}


def _short(name: str) -> str:
    return f"{name[: MAX_NAME - 9]}_{opaque(name)[:8]}"


class Rewritten:
    """The tools that `fitted` rewrote for one request. It gives their calls the caller's form."""

    def __init__(self, request: Json) -> None:
        self._full_names: dict[str, str] = {}
        self._custom: set[str] = set()  # By their full names.
        for tool in as_objects(request.get("tools")):
            sent = as_object(tool.get(_kind(tool))) or tool
            name, description = as_text(sent.get("name")), as_text(sent.get("description"))
            if description.startswith(FULL_NAME):
                full_name = description.removeprefix(FULL_NAME).partition("\n")[0]
                if _short(full_name) == name:
                    self._full_names[name] = full_name
            if RAW_PARAMETERS in (sent.get("parameters"), sent.get("input_schema")):
                self._custom.add(self._full_name(name))

    def call(self, call: Json) -> Json:
        name, kind = self._full_name(_name(call)), _kind(call)
        if name not in self._custom or kind == "custom":
            return call | {kind: call[kind] | {"name": name}}
        outer = {key: call[key] for key in call if key != "function"}
        text = _raw_input(call["function"]["arguments"])
        return outer | {"type": "custom", "custom": {"name": name, "input": text}}

    def event(self, event: Event) -> Event:
        """A custom tool's input streams inside JSON, so it is held back for `last_events`."""
        if event.type != "tool_call":
            return event
        name = self._full_name(event.name or "")
        return replace(event, name=name, text="" if name in self._custom else event.text)

    def last_events(self, calls: list[Json]) -> list[Event]:
        return [
            Event("tool_call", call["custom"]["input"], index, call["id"], _name(call))
            for index, call in enumerate(calls)
            if "custom" in call and _name(call) in self._custom
        ]

    def _full_name(self, name: str) -> str:
        return self._full_names.get(name, name)


def _raw_input(arguments: str) -> Any:
    """Arguments of another shape go to the tool as they are, and its error tells the model."""
    text = as_object(parse(arguments)).get("input")
    return text if isinstance(text, str) else arguments
