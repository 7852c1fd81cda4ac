"""Named steps: one for each kind of error, and the other ways in which providers go wrong."""

from collections.abc import Mapping

from .steps import Answer, Raw, Step, ToolCall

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
