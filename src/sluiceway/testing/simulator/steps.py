"""What the simulator can be told to do with one request."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

Damage = Literal[
    "hang",  # Nothing is ever sent.
    "drip",  # One byte every half second, for ever.
    "drop",  # The connection closes before the status line.
    "cut",  # The connection closes halfway through the reply.
    "no_finish",  # A stream ends cleanly with no finish reason; a plain reply is cut.
    "broken_json",
    "odd_chunks",  # A whole stream, mixed with chunks that carry nothing.
    "stream_error",  # An error object, after some text if the reply is streamed. Not billed.
    "oversized",  # 64 MB of text.
]


@dataclass(frozen=True)
class Usage:
    """Cached and cache-write tokens are part of the input, reasoning is part of the output."""

    input_tokens: int
    output_tokens: int
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str = "{}"


@dataclass(frozen=True)
class Answer:
    """A call that is accepted and billed. Whatever is unset is made up from the request."""

    text: str | None = None
    data: Any = None  # Sent as JSON text.
    tool_calls: tuple[ToolCall, ...] = ()
    refusal: str | None = None
    finish_reason: str | None = None  # In Chat Completions' words, for both APIs.
    usage: Usage | None = None  # Reported as given, even above the request's cap.
    report_usage: bool = True
    reasoning_uses_cap: bool = False
    service_tier: str | None = None
    model: str | None = None
    delay: float | None = None  # In place of the simulator's latency.
    chunk_delay: float | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    damage: Damage | None = None


@dataclass(frozen=True)
class Raw:
    """A reply sent as given and never billed. `$API_KEY` in it becomes the caller's key."""

    status: int
    body: Any = ""  # Text, or a value to send as JSON.
    headers: Mapping[str, str] = field(default_factory=dict)
    delay: float = 0.0

    @classmethod
    def error(
        cls,
        status: int,
        message: str,
        *,
        code: str | None = None,
        type: str = "invalid_request_error",
        headers: Mapping[str, str] | None = None,
    ) -> Self:
        """An error in OpenAI's shape."""
        error = {"message": message, "type": type, "param": None, "code": code}
        return cls(status, {"error": error}, headers or {})

    @classmethod
    def redirect(cls, location: str, status: int = 307) -> Self:
        return cls(status, headers={"location": location})


# A string is the name of a preset.
Step = Answer | Raw | str
