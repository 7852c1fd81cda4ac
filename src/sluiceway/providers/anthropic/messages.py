"""The wire format of Anthropic's Messages API. Callers write and read chat form all the same."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from sluiceway.calls.call import Call, Fault
from sluiceway.providers.anthropic import requests
from sluiceway.providers.lenient import as_object, as_objects, as_text, parse
from sluiceway.providers.usage import read_usage
from sluiceway.providers.wire import ParsedReply, error_in, tool_call
from sluiceway.requests.strict import ANTHROPIC, strict_form
from sluiceway.schemas import Event, Json

VERSION = "2026-10-21"
FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
}
UNFINISHED = ("pause_turn", "server_timeout", "compaction")
DELTA_MEMBERS = ("text", "thinking", "signature", "partial_json")


@dataclass
class Messages:
    model: str
    vendor_name: str
    takes_sampling: bool
    path: str = "messages"

    def request(self, call: Call) -> Json:
        return requests.build(self.model, call, self.vendor_name)

    def left_out(self, params: Json) -> set[str]:
        return requests.left_out(params, self.takes_sampling)

    def takes_schema(self, schema: Json) -> bool:
        return strict_form(schema, ANTHROPIC) is not None

    def schema_of(self, request: Json) -> Json | None:
        form = as_object(as_object(request.get("output_config")).get("format"))
        return as_object(form.get("schema")) if form else None

    def stream_parser(self) -> "MessagesStream":
        return MessagesStream()

    def read(self, reply: Json, request: Json) -> ParsedReply:
        reason, usage = as_text(reply.get("stop_reason")), as_object(reply.get("usage"))
        parsed = ParsedReply(
            finish_reason=FINISH_REASONS.get(reason, reason),
            tokens=read_usage(usage, cache_is_apart=True),
            error=error_in(reply),
        )
        texts, blocks = [], []
        for block in as_objects(reply.get("content")):
            if block.get("type") == "text":
                texts.append(as_text(block.get("text")))
                parsed.annotations += as_objects(block.get("citations"))
                blocks.append({"text_length": len(texts[-1])})
            elif block.get("type") == "tool_use":
                parsed.tool_calls.append(call := _tool_call(block))
                blocks.append({"tool_call_id": call["id"]})
                if not isinstance(block.get("input"), dict):
                    parsed.fault = Fault("invalid_response", "A tool call's input is not JSON")
            else:
                blocks.append(block)
        parsed.text = "".join(texts)
        if any("type" in block for block in blocks):
            parsed.members = {"extra_content": {self.vendor_name: {"content": blocks}}}
        if reason == "refusal":
            explanation = as_text(as_object(reply.get("stop_details")).get("explanation"))
            parsed.refusal = explanation or parsed.text or "it gave no reason"
        elif reason == "schema_enforcement_failed":
            parsed.fault = Fault("invalid_response", "The provider could not enforce the schema")
        elif reason in UNFINISHED:
            message = f"The provider stopped the turn before its answer, with `{reason}`"
            parsed.fault = Fault("incomplete", message)
        return parsed


class MessagesStream:
    def __init__(self) -> None:
        self.finished = False
        self._message: Json = {}
        self._usage: Json = {}
        self._blocks: dict[str, Json] = {}  # By index.
        self._pieces: defaultdict[str, defaultdict[str, list[str]]]
        self._pieces = defaultdict(lambda: defaultdict(list))
        self._calls = 0
        self._thinking_at: str | None = None

    def add(self, event: Json) -> Iterator[Event]:
        index, delta = str(event.get("index")), as_object(event.get("delta"))
        match event.get("type"):
            case "message_start":
                self._message = dict(as_object(event.get("message")))
                # This counts no output yet, so it is not the bill of a stream that is cut.
                self._usage = as_object(self._message.pop("usage", None))
            case "content_block_start":
                block = self._blocks[index] = dict(as_object(event.get("content_block")))
                yield from self._add_delta(index, block)
            case "content_block_delta" if index in self._blocks:
                yield from self._add_delta(index, delta)
            case "content_block_stop" if self._blocks.get(index, {}).get("type") == "tool_use":
                # In one piece, so that its spacing is that of an answer that was not streamed.
                call = _tool_call(self._block(index))
                self._blocks[index]["id"], function = call["id"], call["function"]
                yield Event(
                    "tool_call", function["arguments"], self._calls, call["id"], function["name"]
                )
                self._calls += 1
            case "message_delta":
                counts = as_object(event.get("usage"))
                self._usage |= {name: count for name, count in counts.items() if count is not None}
                self._message |= delta
                if delta.get("stop_reason"):
                    self._message["usage"] = self._usage if counts else None
                    self.finished = True
            case _ if error := error_in(event):
                self._message["error"], self.finished = error, True

    def reply(self) -> Json:
        return self._message | {"content": [self._block(index) for index in self._blocks]}

    def _add_delta(self, index: str, delta: Json) -> Iterator[Event]:
        for name in DELTA_MEMBERS:
            if piece := as_text(delta.get(name)):
                self._pieces[index][name].append(piece)
        if citation := as_object(delta.get("citation")):
            block = self._blocks[index]
            block["citations"] = [*as_objects(block.get("citations")), citation]
        if text := as_text(delta.get("text")):
            yield Event("text", text)
        if thinking := as_text(delta.get("thinking")):
            gap = "" if self._thinking_at in (None, index) else "\n\n"
            self._thinking_at = index
            yield Event("reasoning", gap + thinking)

    def _block(self, index: str) -> Json:
        joined: Json = {name: "".join(pieces) for name, pieces in self._pieces[index].items()}
        if "partial_json" in joined:
            joined["input"] = parse(joined.pop("partial_json"))
        return self._blocks[index] | joined


def _tool_call(block: Json) -> Json:
    return tool_call(block.get("id"), block.get("name"), block.get("input"))
