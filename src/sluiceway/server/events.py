"""The server-sent events of one answer: the provider's own, or our translation of its pieces."""

import json
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from copy import deepcopy
from typing import Any, NamedTuple

from sluiceway.errors import StreamRestarted
from sluiceway.openai_format.common import origin
from sluiceway.openai_format.errors import ApiError
from sluiceway.openai_format.streams import Stream
from sluiceway.providers.lenient import as_object, parse
from sluiceway.redis.streams import LAST_RAW
from sluiceway.schemas import Event, Json, Reply

COMMENT = b": waiting\n\n"


class Piece(NamedTuple):
    """Where an event has a piece of some text, such as the arguments of the second tool call."""

    name: Hashable  # Of the whole text.
    holder: Json
    member: str


def pieces_in(name: Hashable, holder: Any, *members: str) -> Iterator[Piece]:
    for member in members:
        if isinstance(as_object(holder).get(member), str):
            yield Piece((name, member), holder, member)


class Events(ABC):
    """Writes one answer: `add` for each of the job's events, and then `finish` or `fail`.

    Which provider will answer is not known beforehand, so nothing is written until it is needed.
    """

    def __init__(self, translation: Stream) -> None:
        self._translation = translation
        self._is_open = False
        self._closing = ""
        # What has gone out of the provider's own events.
        self._sent_steps: set[Hashable] = set()
        self._sent_texts: defaultdict[Hashable, list[str]] = defaultdict(list)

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
        return self._written(list(self._rest_of(deepcopy(reply.original))), reply)

    def fail(self, error: ApiError) -> bytes:
        return self._translation.fail(error)

    def keep_alive(self) -> bytes:
        """What to send while there is nothing to say. It must be something that clients count."""
        return COMMENT

    @abstractmethod
    def _events_of(self, original: Json) -> Iterable[Json | str]:
        """The events that would stream this reply of a provider, each text in one piece."""

    @abstractmethod
    def _texts_in(self, event: Json) -> Iterable[Piece]:
        """The pieces of text that one of the provider's events adds to the answer."""

    def _step_of(self, event: Json) -> Hashable:
        """A name for an event that comes once, such as a block's start. None if it has no name.

        For an event with pieces of text, it names the step after which no more of them come.
        """
        return None

    @abstractmethod
    def _amended(self, event: Json) -> Json | None:
        """One of the provider's events as the caller gets it, or None to leave it out."""

    def _rest_of(self, original: Json) -> Iterator[Json | str]:
        """The reply's events, less what has gone out. That is all of them after a cache hit.

        It is some of them if Redis has lost the others. Raises `StreamRestarted` if the stored
        reply cannot continue a text, as when a tool's input was written with other spacing.
        """
        for event in self._events_of(original):
            if isinstance(event, str):
                yield event
            elif self._step_of(event) not in self._sent_steps:
                pieces = list(self._texts_in(event))
                for name, holder, member in pieces:
                    if not holder[member].startswith(sent := "".join(self._sent_texts[name])):
                        raise StreamRestarted("The stored reply does not continue the stream.")
                    holder[member] = holder[member][len(sent) :]
                    if sent and not holder[member]:
                        del holder[member]
                if not pieces or any(member in holder for _, holder, member in pieces):
                    yield event

    def _note(self, event: Json) -> None:
        pieces = list(self._texts_in(event))
        for name, holder, member in pieces:
            self._sent_texts[name].append(holder[member])
        if not pieces and (step := self._step_of(event)) is not None:
            self._sent_steps.add(step)

    def _opening(self) -> bytes:
        was_open, self._is_open = self._is_open, True
        return b"" if was_open else self._translation.opening

    def _passed(self, frames: str, reply: Reply | None = None) -> bytes:
        for event in (events := list(_parsed(frames))):
            if isinstance(event, dict):
                self._note(event)
        return self._written(events, reply)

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
