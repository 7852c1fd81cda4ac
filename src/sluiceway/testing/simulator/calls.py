"""Reads a request of either API into one shape."""

from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Call:
    model: str
    texts: list[str]
    prompt: str
    cap: int | None
    schema: Json | None
    tool: Json | None  # The function that a made-up answer calls.
    stream: bool
    wants_usage: bool
    service_tier: str

    @property
    def prompt_tokens(self) -> int:
        return count_tokens(*self.texts)


def count_tokens(*texts: str) -> int:
    return (sum(len(text.encode(errors="replace")) for text in texts) + 3) // 4


def read_chat(body: Json) -> Call:
    format_ = body.get("response_format") or {}
    return _read(
        body,
        messages=body["messages"],
        cap=body.get("max_completion_tokens") or body.get("max_tokens"),
        schema=_schema({**format_, **format_.get("json_schema", {})}),
        streams_usage=bool((body.get("stream_options") or {}).get("include_usage")),
    )


def read_responses(body: Json) -> Call:
    given = body["input"]
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    return _read(
        body,
        messages=[{"role": "system", "content": body.get("instructions")}, *items],
        cap=body.get("max_output_tokens"),
        schema=_schema((body.get("text") or {}).get("format") or {}),
        streams_usage=True,
    )


def _read(
    body: Json, *, messages: list[Json], cap: int | None, schema: Json | None, streams_usage: bool
) -> Call:
    texts = [_text(message) for message in messages]
    asked = [text for text, m in zip(texts, messages, strict=True) if m.get("role") == "user"]
    tier = body.get("service_tier")
    return Call(
        model=body["model"],
        texts=texts,
        prompt=asked[-1] if asked else "",
        cap=None if cap is None else int(cap),
        schema=schema,
        tool=_tool(body, last=messages[-1]),
        stream=bool(body.get("stream")),
        wants_usage=streams_usage or not body.get("stream"),
        service_tier="default" if tier is None or tier == "auto" else tier,
    )


def _text(message: Json) -> str:
    content = message.get("content") or message.get("output") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def _schema(format_: Json) -> Json | None:
    if format_.get("type") in ("json_schema", "json_object"):
        return format_.get("schema") or {"type": "object"}
    return None


def _tool(body: Json, *, last: Json) -> Json | None:
    """The function chosen by name, else the first one, unless a tool has just answered."""
    choice = body.get("tool_choice") or "auto"
    tools: list[Json] = [
        tool.get("function", tool) for tool in body.get("tools") or () if tool["type"] == "function"
    ]
    if isinstance(choice, dict):
        name = choice.get("function", choice).get("name")
        return next((tool for tool in tools if tool["name"] == name), None)
    answered = last.get("role") == "tool" or last.get("type") == "function_call_output"
    if not tools or choice == "none" or (answered and choice != "required"):
        return None
    return tools[0]
