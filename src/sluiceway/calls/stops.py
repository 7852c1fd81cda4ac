"""Ending an answer at the stop sequences that its provider could not be given.

The Responses API takes none, Chat Completions four, and Anthropic none that is only whitespace.
The model then writes on, and all that it writes is billed, but the caller gets the same answer.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sluiceway.calls.call import Response
from sluiceway.schemas import Event, Json


def listed(stop: Any) -> list[str]:
    given = stop if isinstance(stop, list) else [stop]
    return [each for each in given if each and isinstance(each, str)]


def _stops_in(members: Json) -> list[str]:
    return listed(members.get("stop") or members.get("stop_sequences"))


class Stops:
    """The stop sequences that a call's `params` have and its request's `body` lacks."""

    def __init__(self, params: Json, body: Json) -> None:
        sent = set(_stops_in(body))
        self._stops = [stop for stop in _stops_in(params) if stop not in sent]
        self._held = ""  # Streamed text that may turn out to be the start of a stop sequence.
        self._has_stopped = False

    def applied(self, response: Response) -> Response:
        if (end := self._find(response.text)) is None or response.fault:
            return response
        return replace(response, text=response.text[:end], tool_calls=[], finish_reason="stop")

    def passed(self, event: Event) -> Iterator[Event]:
        """Yield as much of a streamed piece as is known to come before any stop sequence."""
        if self._has_stopped:
            return
        if not self._stops or event.type != "text":
            yield event
            return
        text = self._held + event.text
        end = self._find(text)
        self._has_stopped = end is not None
        if end is None:
            end = max(len(text) - max(map(len, self._stops)) + 1, 0)
        self._held = "" if self._has_stopped else text[end:]
        if end:
            yield Event("text", text[:end])

    def held_back(self) -> list[Event]:
        """The rest of the text, once the stream has ended."""
        return [Event("text", self._held)] if self._held else []

    def _find(self, text: str) -> int | None:
        return min((at for stop in self._stops if (at := text.find(stop)) >= 0), default=None)
