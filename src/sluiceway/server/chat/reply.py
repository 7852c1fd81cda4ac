"""A job's answer as a chat completion, whole or streamed. Its id always names the job."""

from collections.abc import Iterator

from sluiceway.openai_format import chat
from sluiceway.openai_format.streams import ChatStream
from sluiceway.providers.lenient import as_object, as_objects
from sluiceway.schemas import Json, Reply
from sluiceway.server.events import Events, Piece, pieces_in


def whole(reply: Reply, created: float) -> Json:
    if reply.original is None:
        return chat.completion(reply, created)
    return reply.original | {"id": chat.completion_id(reply.job_id)}


class ChatEvents(Events):
    def __init__(self, job_id: str, fields: Json, include_usage: bool) -> None:
        super().__init__(ChatStream(job_id, fields, include_usage))
        self._id, self._include_usage = chat.completion_id(job_id), include_usage

    def _events_of(self, original: Json) -> Iterator[Json | str]:
        head = {name: value for name, value in original.items() if name != "usage"}
        head["object"] = "chat.completion.chunk"
        for choice in as_objects(original.get("choices")):
            delta = dict(as_object(choice.get("message")))
            if calls := as_objects(delta.get("tool_calls")):
                delta["tool_calls"] = [{"index": n} | call for n, call in enumerate(calls)]
            ending = {name: value for name, value in choice.items() if name != "message"}
            yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
            yield head | {"choices": [ending | {"delta": {}}]}
        yield head | {"choices": [], "usage": original.get("usage")}
        yield "[DONE]"

    def _texts_in(self, event: Json) -> Iterator[Piece]:
        """Clients join every text of a delta to the one before, even a role or an id."""
        for choice in as_objects(event.get("choices")):
            yield from pieces_in(None, delta := choice.get("delta"), "role", "content", "refusal")
            for call in as_objects(as_object(delta).get("tool_calls")):
                index, tool = str(call.get("index")), call.get("function") or call.get("custom")
                yield from pieces_in(index, call, "id")
                yield from pieces_in(index, tool, "name", "arguments", "input")

    def _amended(self, event: Json) -> Json | None:
        """We always ask for the usage, and a caller who did not would stumble on its chunk."""
        if not self._include_usage and event.pop("usage", None) and not event.get("choices"):
            return None
        return event | {"id": self._id}
