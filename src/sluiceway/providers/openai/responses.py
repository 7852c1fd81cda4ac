"""The wire format of the Responses API. Callers write and read chat form all the same."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from sluiceway.calls.call import Call, Unsupported
from sluiceway.calls.tools import is_hosted, most_uses, offered
from sluiceway.providers import hints, history
from sluiceway.providers.lenient import as_object, as_objects, as_text, text_of
from sluiceway.providers.openai.chat import response_format
from sluiceway.providers.tools import fitted
from sluiceway.providers.usage import read_usage
from sluiceway.providers.wire import ParsedReply, error_in, in_original_order, tool_call, tools_in
from sluiceway.schemas import Event, Json

LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
REASONING_DELTAS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
CALL_DELTAS = ("response.function_call_arguments.delta", "response.custom_tool_call_input.delta")
CALLS = {"function_call": ("function", "arguments"), "custom_tool_call": ("custom", "input")}
CALL_ID = re.compile(r".{1,64}", re.DOTALL)
LOGPROBS = "message.output_text.logprobs"


@dataclass
class Responses:
    model: str
    vendor_name: str  # Only that vendor can decrypt the reasoning in its replies.
    is_openai: bool  # Other servers know no `developer` role, and no tools but functions.
    path: str = "responses"

    def request(self, call: Call) -> Json:
        call = fitted(call, takes_all=self.is_openai)
        params = hints.for_openai(call.params)
        params.pop("stop", None)  # This API has none, so the worker cuts the answer.
        messages = history.with_results_in_place(call.messages, CALL_ID if self.is_openai else None)
        if call.schema is not None:
            params["response_format"] = response_format(call.schema, call.schema_options)
        body = {"model": self.model, "input": list(self._items(messages)), "store": False}
        body |= _params(params) | {"max_output_tokens": call.max_tokens}
        return body | {"stream": True} if call.stream else body

    def left_out(self, params: Json) -> set[str]:
        names = {"seed", "prediction", "cache_control"}
        if self.vendor_name in ("openai", "azure"):
            names |= hints.NOT_OPENAIS | hints.PENALTIES
        return params.keys() & names | hints.only_anthropics(params)

    def takes_schema(self, schema: Json) -> bool:
        return True

    def schema_of(self, request: Json) -> Json | None:
        form = as_object(as_object(request.get("text")).get("format"))
        return as_object(form.get("schema")) if form.get("type") == "json_schema" else None

    def stream_parser(self) -> "ResponsesStream":
        return ResponsesStream()

    def read(self, reply: Json, request: Json) -> ParsedReply:
        parsed = ParsedReply(tokens=read_usage(reply.get("usage")), error=error_in(reply))
        items = as_objects(reply.get("output"))
        # With no final answer, the commentary is what the model said as it called its tools.
        has_answer = any(_is_message(item) and not _is_commentary(item) for item in items)
        blocks = []
        for item in items:
            kept = {key: item[key] for key in ("id", "phase") if item.get(key)}
            if _is_call(item):
                kind, member = CALLS[item["type"]]
                call = tool_call(_call_id(item), item["name"], item.get(member), kind)
                parsed.tool_calls.append(call)
                blocks.append(kept | {"tool_call_id": call["id"]})
            elif not _is_message(item):
                blocks.append(item)
            elif has_answer and _is_commentary(item):
                blocks.append(kept | {"type": "message", "content": text_of(item.get("content"))})
            else:
                blocks.append(kept | {"text_length": _add_message(parsed, item)})
        parsed.text = parsed.text or as_text(reply.get("output_text"))
        if any("type" in block or "phase" in block for block in blocks):
            parsed.members = {"extra_content": {self.vendor_name: {"output": blocks}}}

        match reply.get("status"):
            case "incomplete":
                reason = as_object(reply.get("incomplete_details")).get("reason")
                parsed.finish_reason = reason if reason == "content_filter" else "length"
            case "failed" | "cancelled" | "queued" | "in_progress" as status:
                parsed.error = parsed.error or f"The response's status is `{status}`"
            case _:
                # llama.cpp calls every answer completed, and has no field to say otherwise.
                at_cap = parsed.tokens and parsed.tokens.output >= request["max_output_tokens"]
                cut_off = at_cap and "incomplete_details" not in reply
                parsed.finish_reason = "length" if cut_off else "stop"
        return parsed

    def _items(self, messages: list[Json]) -> Iterator[Json]:
        custom_calls: set[str] = set()
        for message in messages:
            role, content = message.get("role"), message.get("content")
            if role == "assistant":
                calls = as_objects(message.get("tool_calls"))
                custom_calls.update(as_text(call.get("id")) for call in calls if "custom" in call)
                yield from self._assistant_items(message)
            elif role == "tool":
                call_id = as_text(message.get("tool_call_id"))
                kind = "custom_tool_call" if call_id in custom_calls else "function_call"
                yield {"type": f"{kind}_output", "call_id": call_id, "output": _content(content)}
            else:
                role = "system" if role == "developer" and not self.is_openai else role
                yield {"type": "message", "role": role, "content": _content(content)}

    def _assistant_items(self, message: Json) -> Iterator[Json]:
        text = text_of(message.get("content")) or as_text(message.get("refusal"))
        blocks = list(in_original_order(message, text, self.vendor_name, "output"))
        # An id ties an item to the reasoning before it. Nothing is stored at the provider, so
        # unless that reasoning comes back encrypted, the id would name an item that is not found.
        keeps_ids = any(block.get("encrypted_content") for block, _ in blocks)
        for block, value in blocks:
            kept = {"id": block["id"]} if keeps_ids and "id" in block else {}
            kind = as_text(block.get("type"))
            if isinstance(value, dict):
                yield kept | _call_item(value)
            elif said := value or (kind == "message" and as_text(block.get("content"))):
                item: Json = {"type": "message", "role": "assistant", "content": said}
                if kept:
                    part = {"type": "output_text", "text": said, "annotations": []}
                    item |= kept | {"status": "completed", "content": [part]}
                yield item | ({"phase": block["phase"]} if "phase" in block else {})
            elif block.get("encrypted_content") or (keeps_ids and kind.endswith("_call")):
                if kind == "reasoning" or kind.endswith("_call"):
                    yield block
            elif kind == "reasoning" and block.get("content"):  # An open model's is plain text.
                yield {key: block[key] for key in block if key != "id"}


class ResponsesStream:
    def __init__(self) -> None:
        self.finished = False
        self._reply: Json = {}
        self._items: list[Json] = []
        self._text: list[str] = []
        self._in_commentary = False
        self._calls: dict[str, Event] = {}  # By the item's id.
        self._reasoning_part: tuple[Any, ...] | None = None

    def add(self, event: Json) -> Iterator[Event]:
        kind, delta = as_text(event.get("type")), as_text(event.get("delta"))
        item = as_object(event.get("item"))
        if kind == "response.output_text.delta":
            if not self._in_commentary:
                self._text.append(delta)
                yield Event("text", delta)
        elif kind in REASONING_DELTAS and delta:
            part = tuple(map(event.get, ("item_id", "summary_index", "content_index")))
            gap = "" if self._reasoning_part in (None, part) else "\n\n"
            self._reasoning_part = part
            yield Event("reasoning", gap + delta)
        elif kind in CALL_DELTAS:
            if call := self._calls.get(as_text(event.get("item_id"))):
                yield replace(call, text=delta)
        elif kind == "response.output_item.added":
            self._in_commentary = _is_commentary(item)
            if _is_call(item):
                call = Event("tool_call", "", len(self._calls), _call_id(item), item["name"])
                self._calls[as_text(item.get("id")) or _call_id(item)] = call
                yield call
        elif kind == "response.output_item.done":
            self._items.append(item)
        elif kind in LAST_EVENTS:
            status = kind.removeprefix("response.")
            self._reply = self._reply | {"status": status} | as_object(event.get("response"))
            self.finished = True
        elif error := error_in(event):
            self._reply["error"], self.finished = error, True

    def reply(self) -> Json:
        # Some servers do not repeat the output in their last event.
        output = as_objects(self._reply.get("output")) or self._items
        rest = {} if any(map(_is_message, output)) else {"output_text": "".join(self._text)}
        return self._reply | {"output": output} | rest


def _is_message(item: Json) -> bool:
    return bool(item.get("type", "message") == "message")


def _is_commentary(item: Json) -> bool:
    return item.get("phase") == "commentary"


def _is_call(item: Json) -> bool:
    return as_text(item.get("type")) in CALLS and bool(as_text(item.get("name")))


def _call_id(item: Json) -> str:
    return as_text(item.get("call_id") or item.get("id"))


def _add_message(parsed: ParsedReply, item: Json) -> int:
    """Add a message item to the answer, and return the length of its text."""
    parsed.text += (text := text_of(item.get("content")))
    for part in as_objects(item.get("content")):
        parsed.refusal = parsed.refusal or as_text(part.get("refusal"))
        parsed.annotations += as_objects(part.get("annotations"))
        if logprobs := as_objects(part.get("logprobs")):
            parsed.logprobs = parsed.logprobs or {"content": []}
            parsed.logprobs["content"] += logprobs
    return len(text)


def _params(params: Json) -> Json:
    """Move the parameters that have another place here. The rest go as they are."""
    if params.get("tools"):
        params["tools"] = [_tool(tool) for tool in tools_in(params)]
    # The hold covers only so many uses. One limit applies to all hosted tools together.
    if uses := [most_uses(tool, params) for tool in offered(params) if is_hosted(tool)]:
        params["max_tool_calls"] = min(uses)
    if isinstance(params.get("tool_choice"), dict):
        params["tool_choice"] = choice = _flat(params["tool_choice"])
        if "tools" in choice:
            choice["tools"] = [_flat(tool) for tool in as_objects(choice["tools"])]
    if form := as_object(params.pop("response_format", None)):
        params["text"] = as_object(params.get("text")) | {"format": _flat(form)}
    if verbosity := params.pop("verbosity", None):
        params["text"] = as_object(params.get("text")) | {"verbosity": verbosity}
    for name in ("effort", "summary"):
        if value := params.pop(f"reasoning_{name}", None):
            params["reasoning"] = as_object(params.get("reasoning")) | {name: value}
    if params.pop("logprobs", None):
        included = params.get("include")
        params["include"] = [*included, LOGPROBS] if isinstance(included, list) else [LOGPROBS]
    return params


def _flat(tagged: Json) -> Json:
    """Chat's `{"type": "x", "x": {...}}` is `{"type": "x", ...}` here."""
    kind = as_text(tagged.get("type"))
    outer = {key: tagged[key] for key in tagged if key not in (kind, "cache_control")}
    return outer | as_object(tagged.get(kind))


def _tool(tool: Json) -> Json:
    if "function" not in tool:
        flat = _flat(tool)
        return flat | {"format": _flat(as_object(flat["format"]))} if "format" in flat else flat
    # Left unsaid, `strict` is off in chat but on here.
    return {"strict": False, "parameters": {"type": "object", "properties": {}}} | _flat(tool)


def _call_item(call: Json) -> Json:
    member, kind = (
        ("custom", "custom_tool_call") if "custom" in call else ("function", "function_call")
    )
    return {**as_object(call.get(member)), "type": kind, "call_id": as_text(call.get("id"))}


def _content(content: Any) -> Any:
    return ([_part(part) for part in content] if isinstance(content, list) else content) or ""


def _part(part: Any) -> Any:
    match part:
        case {"type": "text"}:
            return {key: part[key] for key in part if key != "cache_control"} | {
                "type": "input_text"
            }
        case {"type": "image_url", "image_url": image}:
            image = image if isinstance(image, dict) else {"url": image}
            detail = image.get("detail", "auto")
            return {"type": "input_image", "image_url": image.get("url"), "detail": detail}
        case {"type": "file"}:
            return {**_flat(part), "type": "input_file"}
        case {"type": "input_audio"}:
            raise Unsupported('The Responses API takes no `input_audio`: set `api = "chat"`')
    return part
