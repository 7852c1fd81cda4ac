"""A job's answer as a response object, whole or streamed. Its id always names the job."""

import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Self

from sluiceway.dialects.history import with_job
from sluiceway.dialects.table import ECHOED
from sluiceway.openai_format import responses
from sluiceway.openai_format.errors import ApiError
from sluiceway.openai_format.streams import ResponseStream
from sluiceway.providers.lenient import as_object, as_objects, as_text
from sluiceway.schemas import USER_PARAMS, Event, Json, Reply
from sluiceway.server.events import COMMENT, Events, Piece, pieces_in


@dataclass(frozen=True, slots=True)
class Writer:
    """Writes one job's response, from the provider's own if the request passed through."""

    translation: responses.Response
    is_stored: bool  # Whether the caller may refer to the response's items by their ids.
    echoed: Json  # The members of the request that a stored reply leaves out.

    @classmethod
    def of(
        cls, job_id: str, fields: Json, chat_form: Json, created_at: float, background: bool
    ) -> Self:
        translation = responses.Response(
            job_id, responses.echoed(chat_form), created_at, background
        )
        params = fields.get("params", {})
        echoed = {name: params.get(name) for name in (*ECHOED, *USER_PARAMS)}
        return cls(translation, params.get("store") is not False, echoed)

    def whole(self, reply: Reply, completed_at: float | None = None) -> Json:
        if reply.original is None:
            return self.translation.answered(reply, completed_at or time.time())
        return self.response(reply.original)

    def response(self, theirs: Json) -> Json:
        ours: Json = {"id": responses.ID_PREFIX + self.translation.job_id}
        ours |= {name: given for name, given in self.echoed.items() if theirs.get(name) is True}
        # An answer from the cache may have been made for another user.
        ours |= {name: self.echoed[name] for name in USER_PARAMS if name in theirs}
        if "output" in theirs:
            ours["output"] = [self.item(each) for each in as_objects(theirs["output"])]
        return theirs | ours | ({"background": True} if self.translation.background else {})

    def item(self, theirs: Json, member: str = "id") -> Json:
        if self.is_stored and (item_id := as_text(theirs.get(member))):
            return theirs | {member: with_job(item_id, self.translation.job_id)}
        return theirs


class ResponseEvents(Events):
    def __init__(self, writer: Writer) -> None:
        self._writer, self._stream = writer, ResponseStream(writer.translation)
        super().__init__(self._stream)
        self._has_output = False

    def add(self, event: Event) -> bytes:
        self._has_output |= bool(events := super().add(event))
        return events

    def fail(self, error: ApiError) -> bytes:
        return self._opening() + super().fail(error)

    def keep_alive(self) -> bytes:
        """Codex counts only events. But in mid-answer, this one makes some clients start again."""
        if self._has_output:
            return COMMENT
        return self._opening() or self._stream.waiting()

    def _events_of(self, original: Json) -> Iterator[Json]:
        begun: Json = original | {"status": "in_progress", "output": [], "usage": None}
        yield {"type": "response.created", "response": begun}
        for position, item in enumerate(as_objects(original.get("output"))):
            for name, members in _item_events(item):
                yield {"type": f"response.{name}", "output_index": position, **members}
        yield {"type": f"response.{original.get('status', 'completed')}", "response": original}

    def _texts_in(self, event: Json) -> Iterator[Piece]:
        return pieces_in(self._step_of(event), event, "delta")

    def _step_of(self, event: Json) -> Hashable:
        kind = str(event.get("type")).replace(".delta", ".done")
        return kind, str(event.get("output_index")), str(event.get("content_index"))

    def _amended(self, event: Json) -> Json | None:
        """Our own events for a waiting caller have come first, so these are numbered after them."""
        if not self._is_open:
            self._is_open, self._stream.numbers = True, count()  # Our opening is not needed.
        elif event.get("type") == "response.created":
            return None
        event = self._writer.item(event, "item_id")
        for member, amend in (("response", self._writer.response), ("item", self._writer.item)):
            if as_object(event.get(member)):
                event[member] = amend(event[member])
        return event | {"sequence_number": next(self._stream.numbers)}


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    """A whole item's events. Many clients read its text and its arguments only from deltas."""
    of_item = {"item_id": item.get("id")}
    match item:
        case {"type": "message", "content": parts}:
            yield "output_item.added", {"item": item | {"content": []}}
            for index, part in enumerate(as_objects(parts)):
                of_part = of_item | {"content_index": index}
                if text := part.get("text"):
                    yield "content_part.added", of_part | {"part": part | {"text": ""}}
                    yield "output_text.delta", of_part | {"delta": text, "logprobs": []}
                    yield "output_text.done", of_part | {"text": text, "logprobs": []}
                else:
                    yield "content_part.added", of_part | {"part": part}
                yield "content_part.done", of_part | {"part": part}
        case {"type": "function_call", "name": name, "arguments": arguments}:
            yield "output_item.added", {"item": item | {"arguments": ""}}
            yield "function_call_arguments.delta", of_item | {"delta": arguments}
            yield "function_call_arguments.done", of_item | {"name": name, "arguments": arguments}
        case _:
            yield "output_item.added", {"item": item}
    yield "output_item.done", {"item": item}
