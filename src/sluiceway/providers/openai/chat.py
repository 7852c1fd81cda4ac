"""The wire format of Chat Completions."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from sluiceway.calls.call import Call, Fault
from sluiceway.calls.stops import listed
from sluiceway.config.vendors import MEMBERS, VENDORS, Vendor
from sluiceway.providers import hints, history
from sluiceway.providers.lenient import as_object, as_objects, as_text, parse, text_of
from sluiceway.providers.tools import fitted
from sluiceway.providers.usage import read_usage
from sluiceway.providers.wire import ParsedReply, error_in, new_call_id, tool_call
from sluiceway.requests.strict import strict_form
from sluiceway.schemas import Event, Json, reasoning_in

FINISH_REASONS = {
    **dict.fromkeys(["end_turn", "stop_sequence", "eos", "eos_token"], "stop"),
    **dict.fromkeys(["max_tokens", "model_length", "model_context_window_exceeded"], "length"),
    "repetition": "length",  # vLLM cut off a model that was going in circles.
    **dict.fromkeys(["function_call", "tool_use"], "tool_calls"),
    **dict.fromkeys(["refusal", "safety", "recitation", "sensitive"], "content_filter"),
    **dict.fromkeys(["abort", "insufficient_system_resource", "network_error"], "error"),
}
REPLY_FIELDS = ("id", "created", "model", "service_tier", "system_fingerprint", "usage")
CALL_FIELDS = ("index", "id", "type", "function", "custom")
CALL_ID = re.compile(r".{1,40}", re.DOTALL)
MAX_STOPS = 4
BROKEN_CALL = Fault("invalid_response", "A tool call has no name, or its arguments are not JSON")


@dataclass
class Chat:
    model: str
    vendor: Vendor
    cap_name: str
    is_openai: bool  # Other servers know no `developer` role, and no tools but functions.
    path: str = "chat/completions"

    def request(self, call: Call) -> Json:
        may_rewrite = call.origin is None  # A reply that passes through cannot be put right again.
        call = fitted(call, takes_all=self.is_openai) if may_rewrite else call
        in_place = history.with_results_in_place(call.messages, CALL_ID if self.is_openai else None)
        arranged = history.with_media_after_results(in_place)
        messages = [self._message(each, may_rewrite) for each in arranged]
        body = {"model": self.model, "messages": messages, **hints.for_openai(call.params)}
        body[self.cap_name] = call.max_tokens
        body.pop("reasoning_summary", None)  # Only Responses has to be asked to show reasoning.
        if self.is_openai and may_rewrite and len(stops := listed(body.get("stop"))) > MAX_STOPS:
            body["stop"] = stops[:MAX_STOPS]  # The worker cuts the answer at the others.
        if isinstance(body.get("tools"), list):
            body["tools"] = [self._understood(tool) for tool in body["tools"]]
        if call.schema is not None:
            body["response_format"] = response_format(call.schema, call.schema_options)
        if call.stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        return body

    def left_out(self, params: Json) -> set[str]:
        names = {"cache_control"}.difference(self.vendor.members)
        if self.vendor in (VENDORS["openai"], VENDORS["azure"]):
            names |= hints.NOT_OPENAIS
        return params.keys() & names | hints.only_anthropics(params)

    def takes_schema(self, schema: Json) -> bool:
        return True

    def schema_of(self, request: Json) -> Json | None:
        form = as_object(as_object(request.get("response_format")).get("json_schema"))
        return as_object(form.get("schema")) if form else None

    def stream_parser(self) -> "ChatStream":
        return ChatStream()

    def read(self, reply: Json, request: Json) -> ParsedReply:
        choice = _first_choice(reply)
        message = as_object(choice.get("message"))
        reason = as_text(choice.get("finish_reason")).lower()
        parsed = ParsedReply(
            text=_text(message, choice),
            tool_calls=_with_distinct_ids([_tool_call(call) for call in _calls(message)]),
            members={name: message[name] for name in MEMBERS if message.get(name)},
            logprobs={
                name: each for name, each in as_object(choice.get("logprobs")).items() if each
            }
            or None,
            annotations=as_objects(message.get("annotations")),
            finish_reason=FINISH_REASONS.get(reason, reason),
            tokens=read_usage(reply.get("usage")),
            refusal=as_text(message.get("refusal")) or _refused_parts(message),
            error=error_in(reply) or choice.get("error") or None,
        )
        if parsed.tool_calls and message.get("reasoning_content") == "":
            parsed.members["reasoning_content"] = ""  # DeepSeek wants even that back.
        if parsed.finish_reason == "error" and parsed.error is None:
            parsed.error = f"The server ended the answer with `{reason}`"
        if not all(_is_whole(call, bool(request.get("stream"))) for call in parsed.tool_calls):
            parsed.fault = BROKEN_CALL
        return parsed

    def _message(self, message: Json, may_rewrite: bool) -> Json:
        sent: Json = self._understood(message)
        sent.pop("is_error", None)  # Only Anthropic marks a result so. Its text says as much.
        if sent.get("role") == "developer" and not self.is_openai:
            sent["role"] = "system"
        if isinstance(sent.get("content"), list):
            sent["content"] = [self._understood(part) for part in sent["content"]] or ""
        copy_call = self._call if may_rewrite else self._understood
        if calls := [copy_call(call) for call in as_objects(sent.get("tool_calls"))]:
            calls[0] |= _missing(self.vendor.call_defaults, calls[0])
            sent |= _missing(self.vendor.turn_defaults, sent) | {"tool_calls": calls}
        else:
            sent.pop("tool_calls", None)  # An empty list is refused.
            sent["content"] = sent.get("content") or ""
        return sent

    def _call(self, call: Json) -> Json:
        if self.vendor is VENDORS["generic"]:
            return dict(call)
        return {key: call[key] for key in call if key in (*CALL_FIELDS, *self.vendor.members)}

    def _understood(self, given: Any) -> Any:
        """A copy of a message, a part or a tool, less the members that are for other vendors."""
        if not isinstance(given, dict):
            return given
        kept = {k: v for k, v in given.items() if k not in MEMBERS or k in self.vendor.members}
        # Under a vendor's name are the blocks of another wire format.
        extra = as_object(kept.pop("extra_content", None))
        extra = {name: each for name, each in extra.items() if name not in VENDORS}
        return kept | {"extra_content": extra} if extra else kept


def response_format(schema: Json, options: Json | None) -> Json:
    """The schema in strict form if it has one. With `options`, it goes as the caller wrote it."""
    if options is None:
        strict = strict_form(schema)
        schema, options = strict or schema, {"strict": strict is not None}
    return {"type": "json_schema", "json_schema": {"name": "answer", **options, "schema": schema}}


@dataclass(slots=True)
class _PartialCall:
    position: int
    index: int | None  # As the server numbered it, and the id that the server gave.
    given_id: str
    kind: str
    id: str = ""  # Set with the name, since from then on readers see it.
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    relayed: int = 0
    members: Json = field(default_factory=dict)

    def is_ended_by(self, call_id: str, name: str, arguments: str) -> bool:
        """Whether a piece with this call's index is really the start of another call.

        Some servers give every call the index 0, or none. Others repeat the name, or make up a
        new id, in each piece of one call.
        """
        if not name or not self.name:
            return False
        has_new_id = bool(call_id and self.given_id and call_id != self.given_id)
        if name != self.name:
            return True
        if not arguments.lstrip().startswith("{"):
            return has_new_id and not (arguments and self.arguments)
        return has_new_id or (not call_id and _is_object("".join(self.arguments)))

    def whole(self) -> Json:
        arguments = "".join(self.arguments) or (None if self.kind == "function" else "")
        return tool_call(self.id, self.name, arguments, self.kind) | self.members


class ChatStream:
    def __init__(self) -> None:
        self.finished = False
        self._fields: Json = {}
        self._texts: defaultdict[str, list[str]] = defaultdict(list, content=[])
        self._lists: defaultdict[str, list[Json]] = defaultdict(list)
        self._extra: Json = {}
        self._logprobs: defaultdict[str, list[Json]] = defaultdict(list)
        self._calls: list[_PartialCall] = []
        self._call_at: dict[int | None, _PartialCall] = {}
        self._call_by_id: dict[str, _PartialCall] = {}
        self._finish_reason: str | None = None

    def add(self, event: Json) -> Iterator[Event]:
        choice = _first_choice(event)
        delta = as_object(choice.get("delta"))
        self._fields |= {name: event[name] for name in REPLY_FIELDS if event.get(name)}
        if usage := as_object(event.get("x_groq")).get("usage"):
            self._fields["usage"] = usage
        if error := error_in(event) or choice.get("error"):
            self._fields["error"], self.finished = error, True
        if reason := as_text(choice.get("finish_reason")):
            self._finish_reason, self.finished = reason, True
        if choice and not self.finished:
            # Usage before the end is a running count, which would understate a cut stream's bill.
            self._fields.pop("usage", None)
        if choice.get("logprobs") or delta.keys() - {"role", "content"}:
            yield from self._add_members(delta, as_object(choice.get("logprobs")))
        if text := _text(delta, choice):
            self._texts["content"].append(text)
            yield Event("text", text)
        for piece in _calls(delta):
            yield from self._add_to_call(piece)

    def reply(self) -> Json:
        message: Json = {name: "".join(pieces) for name, pieces in self._texts.items()}
        message |= {"role": "assistant", **self._lists}
        if "reasoning_details" in message:
            message["reasoning_details"] = _joined_details(message["reasoning_details"])
        if self._extra:
            message["extra_content"] = self._extra
        if self._calls:
            message["tool_calls"] = [call.whole() for call in self._calls]
        choice = {"index": 0, "message": message, "finish_reason": self._finish_reason}
        if self._logprobs:
            choice["logprobs"] = dict(self._logprobs)
        return {"object": "chat.completion", **self._fields, "choices": [choice]}

    def _add_members(self, delta: Json, logprobs: Json) -> Iterator[Event]:
        for name in ("refusal", "reasoning_content", "reasoning"):
            if isinstance(delta.get(name), str):
                self._texts[name].append(delta[name])
        for name in ("annotations", "reasoning_details"):
            if found := as_objects(delta.get(name)):
                self._lists[name] += found
        for name, tokens in logprobs.items():
            self._logprobs[name] += as_objects(tokens)
        self._extra |= as_object(delta.get("extra_content"))
        if reasoning := reasoning_in(delta):
            yield Event("reasoning", reasoning)

    def _add_to_call(self, piece: Json) -> Iterator[Event]:
        index = piece["index"] if isinstance(piece.get("index"), int) else None
        call_id, name, arguments = as_text(piece.get("id")), _name(piece), _arguments(piece)
        if arguments is not None and not isinstance(arguments, str):
            arguments = tool_call("", "", arguments)["function"]["arguments"]
        call = self._call_by_id.get(call_id)
        if call is None or index not in (None, call.index):
            call = self._call_at.get(index)
        if call is None or call.is_ended_by(call_id, name, arguments or ""):
            if call and not call.arguments and call_id in ("", call.given_id):
                call.name = ""  # A name in two pieces, or two calls: there is no telling.
            self._calls.append(call := _PartialCall(len(self._calls), index, call_id, _kind(piece)))
        self._call_at[index] = self._call_at[None] = call
        call.members |= _members(piece)
        call.arguments += [arguments] if arguments else []
        call.given_id = call.given_id or call_id
        if is_new := bool(name and not call.id):
            is_unique = call.given_id and self._call_by_id.get(call.given_id, call) is call
            call.id, call.name = call.given_id if is_unique else new_call_id(), name
        if call.given_id:
            self._call_by_id[call.given_id] = call
        if call.id and (is_new or arguments):
            new, call.relayed = "".join(call.arguments[call.relayed :]), len(call.arguments)
            yield Event("tool_call", new, call.position, call.id, call.name)


def _joined_details(pieces: list[Json]) -> list[Json]:
    """OpenRouter streams each of its `reasoning_details` in pieces, and signs the last one."""
    groups: list[list[Json]] = []
    for piece in pieces:
        last = groups[-1][-1] if groups else {}
        is_same = all(piece.get(key) == last.get(key) for key in ("type", "index"))
        if last and is_same and not last.get("signature") and "data" not in piece:
            groups[-1].append(piece)
        else:
            groups.append([piece])
    details = []
    for group in groups:
        detail = group[0] | {key: value for each in group for key, value in each.items() if value}
        for key in detail.keys() & {"text", "summary"}:
            detail[key] = "".join(as_text(each.get(key)) for each in group)
        details.append(detail)
    return details


def _missing(defaults: Json, given: Json) -> Json:
    return {key: value for key, value in defaults.items() if not given.get(key)}


def _first_choice(reply: Json) -> Json:
    choices = as_objects(reply.get("choices"))
    return choices[0] if choices else {}


def _text(message: Json, choice: Json) -> str:
    return (
        text_of(message.get("content") or "")
        or as_text(choice.get("text"))
        or as_text(as_object(message.get("audio")).get("transcript"))
    )


def _refused_parts(message: Json) -> str:
    return "".join(as_text(part.get("refusal")) for part in as_objects(message.get("content")))


def _calls(message: Json) -> list[Json]:
    older = [{"function": message["function_call"]}] if message.get("function_call") else []
    calls = as_objects(message.get("tool_calls")) or older
    return [
        call
        for call in calls
        if call.get("id") or _name(call) or _arguments(call) or _members(call)
    ]


def _tool_call(call: Json) -> Json:
    return tool_call(call.get("id"), _name(call), _arguments(call), _kind(call)) | _members(call)


def _with_distinct_ids(calls: list[Json]) -> list[Json]:
    seen = set()
    for call in calls:
        if call["id"] in seen:
            call["id"] = new_call_id()
        seen.add(call["id"])
    return calls


def _is_whole(call: Json, was_streamed: bool) -> bool:
    """In a stream, arguments that are not JSON may be two calls glued together, or half of one."""
    is_checked = was_streamed and call["type"] == "function"
    return bool(_name(call)) and (not is_checked or _is_object(_arguments(call)))


def _is_object(text: str) -> bool:
    return text.rstrip().endswith("}") and isinstance(parse(text), dict)


def _members(call: Json) -> Json:
    return {key: value for key, value in call.items() if key not in CALL_FIELDS and value}


def _kind(call: Json) -> str:
    return "custom" if call.get("custom") else "function"


def _name(call: Json) -> str:
    return as_text(as_object(call.get(_kind(call))).get("name"))


def _arguments(call: Json) -> Any:
    kind = _kind(call)
    return as_object(call.get(kind)).get("input" if kind == "custom" else "arguments")
