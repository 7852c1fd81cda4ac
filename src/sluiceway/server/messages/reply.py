"""A job's answer as a message of Anthropic's API, whole or streamed."""

from collections.abc import Hashable, Iterator

from sluiceway.anthropic_format import replies, streams
from sluiceway.providers.lenient import as_object, as_objects
from sluiceway.schemas import Json, Reply
from sluiceway.server.events import Events, Piece, frame, pieces_in


def whole(reply: Reply, with_thinking: bool) -> Json:
    return replies.message(reply, with_thinking) if reply.original is None else reply.original


class MessageEvents(Events):
    def __init__(self, job_id: str, fields: Json) -> None:
        super().__init__(streams.MessageStream(job_id, fields))

    def keep_alive(self) -> bytes:
        return frame({"type": "ping"})

    def _events_of(self, original: Json) -> Iterator[Json]:
        ending = {name: original[name] for name in streams.ENDING if name in original}
        begun: Json = original | dict.fromkeys(ending) | {"content": []}
        yield {"type": "message_start", "message": begun}
        for index, block in enumerate(as_objects(original.get("content"))):
            yield from streams.block_events(index, block)
        yield {"type": "message_delta", "delta": ending, "usage": as_object(original.get("usage"))}
        yield {"type": "message_stop"}

    def _texts_in(self, event: Json) -> Iterator[Piece]:
        members = ("text", "thinking", "signature", "partial_json")
        return pieces_in(str(event.get("index")), event.get("delta"), *members)

    def _step_of(self, event: Json) -> Hashable:
        kind = "content_block_stop" if any(self._texts_in(event)) else event.get("type")
        return str(kind), str(event.get("index"))

    def _amended(self, event: Json) -> Json:
        return event
