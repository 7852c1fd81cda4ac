"""Reading a reply that comes as server-sent events, and relaying its pieces as they arrive."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import suppress

import aiohttp
import httpx2

from sluiceway.calls.call import Response
from sluiceway.providers.base import OnEvent
from sluiceway.providers.http import transport
from sluiceway.providers.lenient import as_object, parse
from sluiceway.providers.redaction import well_formed
from sluiceway.providers.tools import Rewritten
from sluiceway.providers.wire import StreamParser
from sluiceway.redis.streams import LAST_RAW
from sluiceway.schemas import Event

DONE = "[DONE]"
LINGER_S = 10  # How long a stream may stay open once its answer has ended.
PIECE_BYTES = 32  # About what it takes to keep one piece, besides its text.
MEASURE_EVERY = 2**20  # The fewest bytes of events between two measurements of an answer.
MAX_RAW = 64 * 2**20  # Of the provider's own events, which Redis keeps for their readers.
CONTENT_EVENTS = ("delta", "_stop", ".done")  # How the names of events with content end.


class Relay:
    """Passes a stream's pieces on, in whole characters."""

    def __init__(self, on_event: OnEvent, holds_text: bool, tools: Rewritten) -> None:
        self._on_event, self._holds_text, self._tools = on_event, holds_text, tools
        self._text: list[str] = []
        self._half = ""  # A server may cut between the two escapes of one emoji.
        self.has_output = False
        self.size = 0  # Of all pieces so far, which Redis keeps for the readers.

    def add(self, event: Event) -> None:
        self.has_output = self.has_output or bool(event.text)
        self.size += PIECE_BYTES + len(event.text) + len(event.name or "") + len(event.id or "")
        text, self._half = self._half + event.text, ""
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self._half = text[:-1], text[-1]
        if event.type == "tool_call":
            labels = (well_formed(event.id or ""), well_formed(event.name or ""))
            piece = Event(event.type, well_formed(text), event.index, *labels)
            self._on_event(self._tools.event(piece))
        elif text and not (event.type == "text" and self._holds_text):
            self._on_event(event := Event(event.type, well_formed(text)))
            self._text += [event.text] if event.type == "text" else []

    def add_raw(self, message: httpx2.ServerSentEvent, is_closing: bool) -> None:
        """Take the provider's event that the latest pieces came from."""

    def complete(self, response: Response) -> None:
        """Pass on whatever the whole answer has beyond the pieces."""
        whole, sent = response.text, "".join(self._text)
        if not response.fault and whole.startswith(sent) and whole != sent:
            self._on_event(Event("text", whole[len(sent) :]))
        for event in self._tools.last_events(response.tool_calls):
            self._on_event(event)


class RawRelay(Relay):
    """Passes the provider's own events on, in place of their pieces.

    Those before the first content are held back, so that until then another call can take over
    unnoticed. The closing ones go as one event, and only if the provider has reported no error.
    """

    def __init__(self, on_event: OnEvent) -> None:
        super().__init__(lambda piece: None, holds_text=False, tools=Rewritten({}))
        self._on_raw = on_event
        self._held: list[str] = []
        self._ready: list[str] = []
        self._raw_size = 0
        self._has_content = False

    def add_raw(self, message: httpx2.ServerSentEvent, is_closing: bool) -> None:
        self._raw_size += len(message.data)
        if self._raw_size > MAX_RAW:
            return  # Readers get the rest from the reply.
        name = "" if message.event == "message" else f"event: {message.event}\n"
        self._held.append(name + "data: " + message.data.replace("\n", " ") + "\n\n")
        self._has_content |= self.has_output or message.event.endswith(CONTENT_EVENTS)
        if self._has_content and not is_closing:
            if not self._ready:  # Events that arrive together go to Redis in one command.
                asyncio.get_running_loop().call_soon(self._flush)
            self._ready += self._held
            self._held.clear()

    def complete(self, response: Response) -> None:
        self._flush()
        if response.original is not None and self._held and self._raw_size <= MAX_RAW:
            self._on_raw(Event("raw", "".join(self._held), name=LAST_RAW))

    def _flush(self) -> None:
        if self._ready:
            self._on_raw(Event("raw", "".join(self._ready)))
            self._ready.clear()


def is_stream(content_type: str, asked_for_one: bool) -> bool:
    """A server may answer a streamed request whole, or mislabel its stream as plain text."""
    label = content_type.lower()
    return "event-stream" in label or (asked_for_one and not ("json" in label or "html" in label))


async def follow(reply: aiohttp.ClientResponse, parser: StreamParser, relay: Relay) -> str | None:
    """Feed the stream to the parser. Return why it broke off, if it did.

    Reading goes on past the end of the answer, because the usage comes after it. Raises
    `ReplyTooLarge` if the answer would be too large unstreamed. The events' framing, which is often
    fifty times the answer, does not count.
    """
    problem = "it closed with no finish reason"
    room = transport.MAX_REPLY  # The answer cannot pass the limit before this much more arrives.
    with suppress(TimeoutError):
        async with asyncio.timeout(None) as timeout:
            try:
                async for message in _events(reply):
                    data = message.data.strip()
                    if (event := parse(data)) is None and data not in (DONE, "null", ""):
                        problem = "an event is not JSON"
                        break
                    for piece in parser.add(as_object(event)):
                        relay.add(piece)
                    relay.add_raw(message, is_closing=parser.finished)
                    if (room := room - len(data)) < 0 or relay.size > transport.MAX_REPLY:
                        room = _room_left(parser, relay)
                    if (parser.finished or data == DONE) and timeout.when() is None:
                        timeout.reschedule(asyncio.get_running_loop().time() + LINGER_S)
            except httpx2.SSEError:  # One event is over `max_event_size`.
                raise transport.ReplyTooLarge from None
            except transport.TRANSPORT_ERRORS as error:
                problem = transport.describe(error)
    return None if parser.finished else problem


def _room_left(parser: StreamParser, relay: Relay) -> int:
    """Measure the answer so far, which is slow, and return how much may arrive unmeasured."""
    size = max(relay.size, len(json.dumps(parser.reply(), ensure_ascii=False)))
    if size > transport.MAX_REPLY:
        raise transport.ReplyTooLarge
    return max(transport.MAX_REPLY - size, MEASURE_EVERY)


def _events(reply: aiohttp.ClientResponse) -> httpx2.EventSource:
    async def body() -> AsyncIterator[bytes]:
        async for chunk in reply.content.iter_any():
            yield chunk
        yield b"\n\n"  # Some servers leave out the blank line that ends the last event.

    headers = {"content-type": "text/event-stream; charset=utf-8-sig"}
    response = httpx2.Response(200, headers=headers, content=body(), request=httpx2.Request("", ""))
    return httpx2.EventSource(response, max_event_size=transport.MAX_REPLY)
