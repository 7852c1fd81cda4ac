"""Turns an `Answer` step into the content and usage of a reply, for either API."""

import json
import random
import re
import uuid
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from . import made_up
from .calls import Call, Json, count_tokens
from .options import Options
from .steps import Answer, ToolCall, Usage

# An oversized reply repeats this on the wire, so that it is never whole in memory.
FILLER = "x" * 65_536
_CAP_WHEN_UNSET = 4096


@dataclass(frozen=True)
class Completion:
    id: str
    model: str
    service_tier: str
    text: str
    refusal: str | None
    tool_calls: tuple[ToolCall, ...]
    finish_reason: str
    usage: Usage
    reports_usage: bool

    def pieces(self) -> list[str]:
        """The text as it is streamed: word by word, or in about 50 parts when it is long."""
        if len(self.text) <= 1000:
            return re.findall(r"\s*\S+|\s+", self.text)
        size = max(len(self.text) // 50, len(FILLER) if self.text is FILLER else 0)
        return [self.text[start : start + size] for start in range(0, len(self.text), size)]


class Frame(NamedTuple):
    """One event of a stream. `part` tells a fault where to break it."""

    part: Literal["opening", "text", "closing", "usage"]
    data: Json | str
    event: str | None = None


def complete(answer: Answer, call: Call, options: Options, dice: random.Random) -> Completion:
    text, tool_calls, cut_off = _content(answer, call, options, dice)
    finish_reason = "length" if cut_off else "tool_calls" if tool_calls else "stop"
    written = count_tokens(text, answer.refusal or "", *(tool.arguments for tool in tool_calls))
    return Completion(
        id=uuid.uuid4().hex,
        model=answer.model or call.model,
        service_tier=answer.service_tier or call.service_tier,
        text=text,
        refusal=answer.refusal,
        tool_calls=tool_calls,
        finish_reason=answer.finish_reason or finish_reason,
        usage=answer.usage or _usage(answer, call, options, written),
        reports_usage=answer.report_usage and call.wants_usage,
    )


def _content(
    answer: Answer, call: Call, options: Options, dice: random.Random
) -> tuple[str, tuple[ToolCall, ...], bool]:
    """The text, the tool calls, and whether the cap cut them off. Scripted text is never cut."""
    if answer.damage == "oversized":
        return FILLER, (), False
    if answer.reasoning_uses_cap:
        return "", (), True
    if answer.data is not None:
        return json.dumps(answer.data, ensure_ascii=False), answer.tool_calls, False
    if answer.text is not None or answer.tool_calls or answer.refusal:
        return answer.text or "", answer.tool_calls, False
    if call.tool:
        arguments = _json_for(
            call.tool.get("parameters") or {"type": "object"}, call, options, dice
        )
        return "", (ToolCall(call.tool["name"], arguments),), False
    if call.schema:
        text = _json_for(call.schema, call, options, dice)
    elif options.random_answers:
        text = made_up.words(dice, dice.randint(3, 12))
    else:
        text = f"Simulated answer to: {call.prompt[:80]}"
    if call.cap and count_tokens(text) > call.cap:
        return text.encode(errors="replace")[: call.cap * 4].decode(errors="ignore"), (), True
    return text, (), False


def _json_for(schema: Json, call: Call, options: Options, dice: random.Random) -> str:
    if not options.random_answers:
        dice = random.Random(call.prompt[:1000].encode(errors="replace"))
    return json.dumps(made_up.data_for(schema, dice), ensure_ascii=False)


def _usage(answer: Answer, call: Call, options: Options, written: int) -> Usage:
    usage = options.usage or Usage(call.prompt_tokens, written)
    whole_cap = call.cap or _CAP_WHEN_UNSET
    if answer.reasoning_uses_cap:
        return replace(usage, output_tokens=whole_cap, reasoning_tokens=whole_cap)
    if options.use_whole_cap or (call.cap and usage.output_tokens > call.cap):
        reasoning = min(usage.reasoning_tokens, whole_cap)
        return replace(usage, output_tokens=whole_cap, reasoning_tokens=reasoning)
    return usage
