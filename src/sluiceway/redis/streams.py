"""A call's answer while it is written. The stored reply is the truth; this only comes sooner.

The text is in one key. Reasoning and tool calls are in a second, as lines of JSON that each say how
much text came before them.
"""

from dataclasses import dataclass

from pydantic_core import from_json, to_json

from sluiceway.redis.client import Command, RedisClient, Script
from sluiceway.schemas import Event

_APPEND = Script(__package__, "append")
_READ = Script(__package__, "read_stream")
_LABEL_BYTES = 8  # Each key begins with the number of the attempt that writes it.
LAST_RAW = "last"  # The name of the raw event that ends an answer.
LAST_EVENTS_S = 60  # How long raw events are kept once their job has ended.


def channel(job_id: str) -> str:
    """Where readers are notified that there is more. The text's key has the same name."""
    return f"sluiceway:stream:{job_id}"


def stream_keys(*job_ids: str) -> list[str]:
    return [key for each in job_ids for key in (channel(each), f"sluiceway:events:{each}")]


class StreamWriter:
    def __init__(self, redis: RedisClient, job_id: str, attempt: int) -> None:
        self._redis = redis
        self._text_key, self._events_key = keys = stream_keys(job_id)
        self._label = str(attempt).zfill(_LABEL_BYTES)
        self._written = dict.fromkeys(keys, 0)

    def __call__(self, event: Event) -> None:
        if event.type == "text":
            self._append(self._text_key, event.text.encode())
        else:
            fields = [event.type, event.text, event.index, event.id, event.name]
            self._append(
                self._events_key, to_json([self._written[self._text_key], *fields]) + b"\n"
            )

    def _append(self, key: str, piece: bytes) -> None:
        if piece:
            before, self._written[key] = self._written[key], self._written[key] + len(piece)
            self._redis.send(_APPEND([key], self._label, before, piece, self._text_key))


@dataclass
class StreamReader:
    """One reader's place in a job's stream. Run `command`, and give its result to `take`."""

    job_id: str
    attempt: int | None = None
    _text_read: int = 0
    _events_read: int = 0

    def command(self) -> Command:
        offsets = (self._text_read, self._events_read)
        return _READ(stream_keys(self.job_id), _LABEL_BYTES, self.attempt or 0, *offsets)

    def take(self, result: tuple[int, bytes, bytes]) -> list[Event]:
        """The new events, in order. If `attempt` has changed, they are from that one's start."""
        attempt, text, lines = result
        if attempt != (self.attempt or 0):
            self.attempt, self._text_read, self._events_read = attempt, 0, 0
        events, done = [], 0
        for line in lines.splitlines():
            text_before, *fields = from_json(line)
            if piece := text[done : max(0, text_before - self._text_read)]:
                events.append(Event("text", piece.decode()))
                done += len(piece)
            events.append(Event(*fields))
        self._text_read += len(text)
        self._events_read += len(lines)
        return [*events, Event("text", text[done:].decode())] if text[done:] else events
