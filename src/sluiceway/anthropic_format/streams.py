"""A job's events as the server-sent events of the Messages API."""

from collections.abc import Iterable, Iterator

from pydantic_core import to_json

from sluiceway.anthropic_format import replies, state
from sluiceway.openai_format.common import origin, refusal_of
from sluiceway.openai_format.errors import ApiError
from sluiceway.openai_format.streams import Stream
from sluiceway.schemas import Event, Json, Reply

ENDING = ("stop_reason", "stop_sequence", "stop_details")  # The members of the last delta.


class MessageStream(Stream):
    """Tool calls are written whole, at the end.

    Only one block can be open at a time here, and other APIs interleave the pieces of their calls.
    """

    def __init__(self, job_id: str, fields: Json) -> None:
        super().__init__({"schema": fields.get("schema"), "params": {}})
        self._with_thinking = replies.shows_thinking(fields["params"])
        self._blocks = 0
        self._open: str | None = None  # The type of the last block, until that is stopped.
        begun = replies.empty_message(job_id, fields["route"])
        self.opening = _written([{"type": "message_start", "message": begun}])

    def fail(self, error: ApiError) -> bytes:
        return _written([replies.error_body(error) | {"type": "error"}])

    def _text(self, piece: str) -> bytes:
        return _written(self._add_to(replies.text_block(""), piece))

    def _reasoning(self, piece: str) -> bytes:
        if not self._with_thinking:
            return b""
        return _written(self._add_to({"type": "thinking", "thinking": "", "signature": ""}, piece))

    def _tool_call(self, event: Event, kind: str, is_new: bool) -> bytes:
        return b""

    def _closing(self, reply: Reply) -> bytes:
        events: list[Json] = []
        if not reply.text and (refusal := refusal_of(reply)):
            events += self._add_to(replies.text_block(""), refusal)
        events += self._stop()
        for index, block in enumerate(replies.closing_blocks(reply, self._with_thinking)):
            events += block_events(self._blocks + index, block)
        ending = replies.ending(reply)
        usage = ending.pop("usage")
        events.append({"type": "message_delta", "delta": ending, "usage": usage})
        return _written([*events, {"type": "message_stop", "sluiceway": origin(reply)}])

    def _add_to(self, empty: Json, piece: str) -> Iterator[Json]:
        """Add a piece to the open block, or to a new one like `empty` if that has another type."""
        if not piece:
            return
        if (kind := empty["type"]) != self._open:
            yield from self._stop()
            yield {"type": "content_block_start", "index": self._blocks, "content_block": empty}
            self._blocks, self._open = self._blocks + 1, kind
        yield _delta(self._blocks - 1, f"{kind}_delta", {kind: piece})

    def _stop(self) -> Iterator[Json]:
        if self._open == "thinking":
            yield _delta(self._blocks - 1, "signature_delta", {"signature": state.SIGNATURE})
        if self._open:
            yield {"type": "content_block_stop", "index": self._blocks - 1}
        self._open = None


def block_events(index: int, block: Json) -> Iterator[Json]:
    """A whole block's events. Clients read these members only from deltas."""
    empty: Json = {}
    deltas: dict[str, Json] = {}
    match block:
        case {"type": "text", "text": text}:
            empty, deltas = {"text": ""}, {"text": {"text": text}}
        case {"type": "thinking", "thinking": thinking, "signature": signature}:
            empty = {"thinking": "", "signature": ""}
            deltas = {"thinking": {"thinking": thinking}, "signature": {"signature": signature}}
        case {"input": given}:
            empty, deltas = {"input": {}}, {"input_json": {"partial_json": to_json(given).decode()}}
    yield {"type": "content_block_start", "index": index, "content_block": block | empty}
    yield from (_delta(index, f"{kind}_delta", members) for kind, members in deltas.items())
    yield {"type": "content_block_stop", "index": index}


def _delta(index: int, kind: str, members: Json) -> Json:
    return {"type": "content_block_delta", "index": index, "delta": {"type": kind, **members}}


def _written(events: Iterable[Json]) -> bytes:
    return b"".join(b"event: %b\ndata: %b\n\n" % (e["type"].encode(), to_json(e)) for e in events)
