"""A job's answer as a message of Anthropic's API, whole or streamed."""

from collections.abc import Iterator

from sluiceway.anthropic_format import replies, streams
from sluiceway.providers.lenient import as_object, as_objects
from sluiceway.schemas import Json, Reply
from sluiceway.server.events import Events, frame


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

    def _amended(self, event: Json) -> Json:
        return event
