"""Steps, which say how the simulator treats one request, and the presets that name them."""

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
    "stream_error",  # An error object, after some text if the reply is streamed.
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
    cache_write_1h_tokens: int = 0  # The part of `cache_write_tokens` that is kept for an hour.
    cache_write_12h_tokens: int = 0
    audio_input_tokens: int = 0
    web_searches: int = 0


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
    refusal_category: str | None = None  # Messages only: the refusal comes before any output.
    finish_reason: str | None = None  # In Chat Completions' words, for every API.
    usage: Usage | None = None  # Reported as given, even above the request's cap.
    report_usage: bool = True
    reasoning_uses_cap: bool = False
    service_tier: str | None = None
    model: str | None = None
    delay: float | None = None  # In place of the simulator's latency.
    chunk_delay: float | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    damage: Damage | None = None
    reasoning: str | None = None  # Shown in the vendor's own way, if it shows reasoning at all.
    commentary: str | None = None  # Responses only: a message ahead of the final answer.
    citations: tuple[str, ...] = ()  # Addresses, sent as OpenAI's annotations.
    cost_usd: float | None = None  # For the vendors that report a cost.
    length: int | None = None  # It writes this many tokens of text, unless the cap cuts it off.


@dataclass(frozen=True)
class Raw:
    """A reply sent as given. `$API_KEY` in it becomes the caller's key."""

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
        param: str | None = None,
    ) -> Self:
        """An error in OpenAI's shape."""
        error = {"message": message, "type": type, "param": param, "code": code}
        return cls(status, {"error": error}, headers or {})

    @classmethod
    def redirect(cls, location: str, status: int = 307) -> Self:
        return cls(status, headers={"location": location})


# A string is the name of a preset.
Step = Answer | Raw | str


class Refused(Exception):
    """A request breaks one of the vendor's rules, and gets this reply."""

    def __init__(self, reply: Raw) -> None:
        self.reply = reply


def invalid(message: str, *, param: str | None = None, code: str | None = None) -> Refused:
    return Refused(Raw.error(400, message, param=param, code=code))


_NO_CREDIT = "You exceeded your current quota, please check your plan and billing details."


def throttled(headers: Mapping[str, str], limit: str = "requests") -> Raw:
    message = f"Rate limit reached on {limit} per min. Please try again later."
    return Raw.error(429, message, code="rate_limit_exceeded", type=limit, headers=headers)


_BY_ERROR_KIND: dict[str, Answer | Raw] = {
    "rate_limit": throttled({"retry-after-ms": "100"}),
    "network": Answer(damage="drop"),
    "timeout": Answer(damage="hang"),
    "server": Raw.error(500, "The server had an error with your request.", type="server_error"),
    "unknown": Raw(200, ["Nothing that any vendor sends."]),
    "invalid_response": Answer(text=""),
    "auth": Raw.error(401, "Incorrect API key provided.", code="invalid_api_key"),
    "quota": Raw.error(429, _NO_CREDIT, code="insufficient_quota", type="insufficient_quota"),
    "too_large": Raw.error(
        400, "This model's maximum context length is 8192 tokens.", code="context_length_exceeded"
    ),
    "bad_request": Raw.error(400, "Unsupported parameter.", code="unsupported_parameter"),
    "refusal": Answer(refusal="I cannot help with that."),
    "incomplete": Answer(reasoning_uses_cap=True),
}

PRESETS: Mapping[str, Answer | Raw] = _BY_ERROR_KIND | {
    "ok": Answer(),
    "no_usage": Answer(report_usage=False),
    "tool_call": Answer(tool_calls=(ToolCall("lookup", '{"query": "weather"}'),)),
    "length": Answer(finish_reason="length"),
    "content_filter": Answer(text="", finish_reason="content_filter"),
    "drip": Answer(damage="drip"),
    "cut": Answer(damage="cut"),
    "no_finish": Answer(damage="no_finish"),
    "broken_json": Answer(damage="broken_json"),
    "odd_chunks": Answer(damage="odd_chunks"),
    "stream_error": Answer(damage="stream_error"),
    "oversized": Answer(damage="oversized"),
    "error_in_200": Raw.error(200, "The upstream provider failed.", type="server_error"),
    "null_choices": Raw(200, {"id": "chatcmpl-0", "object": "chat.completion", "choices": None}),
    "html": Raw(200, "<html><body>Please sign in</body></html>", {"content-type": "text/html"}),
    "request_timeout": Raw.error(408, "Request timed out.", type="server_error"),
    "bad_gateway": Raw(502, "<html><body>Bad Gateway</body></html>", {"content-type": "text/html"}),
    "gateway_timeout": Raw(504, "<html><body>Timeout</body></html>", {"content-type": "text/html"}),
    "unavailable": Raw.error(503, "The service is unavailable.", type="server_error"),
    "overloaded": Raw.error(529, "Overloaded", type="overloaded_error"),
    "rate_limit_no_delay": throttled({}),
    "rate_limit_100_hours": throttled({"retry-after": "360000"}),
    "request_too_large": Raw.error(
        429,
        "Request too large on tokens per min (TPM). The input or output tokens must be reduced.",
        code="rate_limit_exceeded",
        type="tokens",
    ),
    "auth_repeats_key": Raw.error(
        401, "Incorrect API key provided: $API_KEY.", code="invalid_api_key"
    ),
    "forbidden": Raw.error(403, "You do not have access to this model.", code="model_not_found"),
    "quota_402": Raw.error(402, "Insufficient credits.", type="payment_required"),
    "quota_400": Raw.error(400, "You have reached your specified API usage limits."),
    "not_found": Raw.error(404, "There is nothing at this address.", code="unknown_url"),
}


def resolve(step: Step) -> Answer | Raw:
    if not isinstance(step, str):
        return step
    if step not in PRESETS:
        raise ValueError(
            f"No preset is named {step!r}. For a text, write Answer({step!r}). "
            f"The presets are: {', '.join(PRESETS)}."
        )
    return PRESETS[step]
