"""The server-sent events of one answer: the provider's own, or our translation of its pieces."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

from sluiceway.openai_format.common import origin
from sluiceway.openai_format.errors import ApiError
from sluiceway.openai_format.streams import Stream
from sluiceway.providers.lenient import parse
from sluiceway.redis.streams import LAST_RAW
from sluiceway.schemas import Event, Json, Reply

COMMENT = b": waiting\n\n"


class Events(ABC):
    """Writes one answer: `add` for each of the job's events, and then `finish` or `fail`.

    Which provider will answer is not known beforehand, so nothing is written until it is needed.
    """

    def __init__(self, translation: Stream) -> None:
        self._translation = translation
        self._is_open = False
        self._closing = ""

    def begin_answer(self) -> None:
        """Forget what was held back, if another call's answer takes its place."""
        self._translation.begin_answer()
        self._closing = ""

    def add(self, event: Event) -> bytes:
        if event.type != "raw":
            events = self._translation.add(event)
            return events and self._opening() + events
        if event.name != LAST_RAW:
            return self._passed(event.text)
        # A client sends its next turn once it sees the end, so that waits until the job is stored.
        self._closing = event.text
        return b""

    def finish(self, reply: Reply) -> bytes:
        if reply.original is None:
            return self._opening() + self._translation.finish(reply)
        if self._closing:
            return self._passed(self._closing, reply)
        return self._written(list(self._events_of(reply.original)), reply)

    def fail(self, error: ApiError) -> bytes:
        return self._translation.fail(error)

    def keep_alive(self) -> bytes:
        """What to send while there is nothing to say. It must be something that clients count."""
        return COMMENT

    @abstractmethod
    def _events_of(self, original: Json) -> Iterable[Json | str]:
        """The events of a provider's reply that did not come as a stream, as from the cache."""

    @abstractmethod
    def _amended(self, event: Json) -> Json | None:
        """One of the provider's events as the caller gets it, or None to leave it out."""

    def _opening(self) -> bytes:
        was_open, self._is_open = self._is_open, True
        return b"" if was_open else self._translation.opening

    def _passed(self, frames: str, reply: Reply | None = None) -> bytes:
        return self._written(list(_parsed(frames)), reply)

    def _written(self, events: list[Json | str], reply: Reply | None) -> bytes:
        """With the job's reply, the last event also says where the answer came from."""
        amended = [self._amended(each) if isinstance(each, dict) else each for each in events]
        objects = [each for each in amended if isinstance(each, dict)]
        if reply and objects:
            objects[-1]["sluiceway"] = origin(reply)
        self._is_open = True
        return b"".join(frame(each) for each in amended if each is not None)


def frame(event: Json | str) -> bytes:
    """One server-sent event. If its data has a `type`, that is also its name."""
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    kind = event.get("type")
    name = f"event: {kind}\n" if isinstance(kind, str) and kind.isprintable() else ""
    data = json.dumps(event, ensure_ascii=False, separators=(",", ":"))
    # A server may cut between the halves of an emoji. A half's backslash form is its JSON escape.
    return f"{name}data: {data}\n\n".encode(errors="backslashreplace")


def _parsed(frames: str) -> Iterator[Json | str]:
    for line in frames.split("\n"):
        if line.startswith("data: ") and (data := line.removeprefix("data: ").strip()):
            yield event if isinstance(event := parse(data), dict) else data
