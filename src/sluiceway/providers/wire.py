"""The protocol that each wire format follows, and the helpers that they share.

A new wire format is a class that follows `WireFormat`. A new `kind` of provider also needs its
paths, headers and batch API in endpoints.py. All kinds share the code for connections,
credentials, event streams, errors and redaction.
"""

import json
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from sluiceway.calls.call import Call, Fault, Tokens, Unsupported
from sluiceway.providers.lenient import as_object, as_objects, as_text
from sluiceway.providers.redaction import well_formed
from sluiceway.schemas import Event, Json


@dataclass(slots=True)
class ParsedReply:
    """What a reply says, in the words of Chat Completions, before it is checked or redacted."""

    text: str = ""
    tool_calls: list[Json] = field(default_factory=list)
    members: Json = field(default_factory=dict)  # What the vendor needs back with this turn.
    logprobs: Json | None = None
    annotations: list[Json] = field(default_factory=list)
    vectors: list[bytes] = field(default_factory=list)
    finish_reason: str = ""
    tokens: Tokens | None = None
    refusal: str = ""
    error: Any = None  # As the provider reported it.
    fault: Fault | None = None  # One that it did not report.


class StreamParser(Protocol):
    """Gathers a stream's events into the reply that the same call would give unstreamed."""

    finished: bool  # The model has ended its answer, or the server has given up.

    def add(self, event: Json) -> Iterable[Event]:
        """Take one of the provider's events, and yield the pieces that it adds to the answer."""

    def reply(self) -> Json: ...


class WireFormat(Protocol):
    """One API's request and reply bodies. It does no I/O."""

    path: str

    def request(self, call: Call) -> Json:
        """Build the body. If the call has a schema, it goes in the API's own field for one."""

    def left_out(self, params: Json) -> set[str]:
        """The hints that this provider does not take. `request` is called without them."""

    def takes_schema(self, schema: Json) -> bool: ...

    def schema_of(self, request: Json) -> Json | None: ...

    def stream_parser(self) -> StreamParser: ...

    def read(self, reply: Json, request: Json) -> ParsedReply: ...


def tools_in(params: Json) -> list[Json]:
    if (tools := as_objects(params["tools"])) != params["tools"]:
        raise Unsupported("`tools` must be a list of dicts")
    return tools


def new_call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


def tool_call(call_id: Any, name: Any, arguments: Any, kind: str = "function") -> Json:
    """Build a tool call in chat form. Some servers give no id, or arguments already parsed."""
    if not isinstance(arguments, str):
        arguments = json.dumps({} if arguments is None else arguments, ensure_ascii=False)
    return {
        "id": well_formed(as_text(call_id)) or new_call_id(),
        "type": kind,
        kind: {
            "name": well_formed(as_text(name)),
            "input" if kind == "custom" else "arguments": well_formed(arguments),
        },
    }


def error_in(reply: Json) -> Any:
    """The error inside a reply with a good status, if there is one."""
    if reply.get("error"):
        return reply["error"]
    return reply if "error" in (reply.get("object"), reply.get("type")) else None


def in_original_order(
    message: Json, text: str, vendor: str, member: str
) -> Iterator[tuple[Json, str | Json | None]]:
    """Take an assistant's message apart again, into the blocks that this vendor's reply had.

    Messages and Responses want their reasoning back in place among the text and the tool calls.
    So `extra_content[vendor][member]` keeps the reply's blocks, where a text is only its
    `text_length` and a call only its `tool_call_id`. This yields each block with its text, its
    call, or None. What has no block, as in another vendor's turn, comes last with an empty one.
    """
    blocks = as_objects(as_object(as_object(message.get("extra_content")).get(vendor)).get(member))
    calls = as_objects(message.get("tool_calls"))
    last_text = next((each for each in reversed(blocks) if "text_length" in each), None)
    for block in blocks:
        if isinstance(length := block.get("text_length"), int):
            cut = len(text) if block is last_text else length  # The caller may have edited it.
            piece, text = text[:cut], text[cut:]
            if piece:
                yield block, piece
        elif "tool_call_id" in block:
            if call := next((c for c in calls if c.get("id") == block["tool_call_id"]), None):
                calls.remove(call)
                yield block, call
        else:
            yield block, None
    if text:
        yield {}, text
    for call in calls:
        yield {}, call
