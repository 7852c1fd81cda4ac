"""The simulated model: from a request and an `Answer` step to content and usage, for any API."""

import json
import random
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from . import schemas
from .options import Options
from .steps import Answer, ToolCall, Usage
from .vendors import VENDORS, Json, Vendor

# An oversized reply repeats this on the wire, so that it is never whole in memory.
FILLER = "x" * 65_536
_CAP_WHEN_UNSET = 4096
_USUAL_REASONING_TOKENS = 8
_SEARCH_RESULT_TOKENS = 6_000
_NO_MEDIA = Usage(0, 0)
# By the type of a part. Every picture is a large one, and every document a PDF of 15 pages.
_MEDIA_TOKENS = dict.fromkeys(["image", "image_url", "input_image"], 1_600)
_MEDIA_TOKENS |= dict.fromkeys(["document", "file", "input_file"], 30_000)
_AUDIO_TOKENS_PER_SECOND = 10
_AUDIO_BYTES_PER_SECOND = {"wav": 32_000, "mp3": 4_000}
_USD_PER_INPUT_TOKEN, _USD_PER_OUTPUT_TOKEN = Decimal("0.10e-6"), Decimal("0.50e-6")


@dataclass(frozen=True)
class Call:
    """A request to any of the APIs, in one shape."""

    body: Json
    texts: list[str]
    prompt: str
    cap: int | None = None
    schema: Json | None = None
    tool: Json | None = None  # The function that a made-up answer calls.
    earlier_tool_calls: int = 0  # New calls are numbered on from here, so that ids are unique.
    wants_reasoning: bool = False
    wants_usage: bool = True
    media: Usage = _NO_MEDIA  # What its pictures, documents and audio count as.
    searches: int = 0

    @property
    def stream(self) -> bool:
        return bool(self.body.get("stream"))

    @property
    def prompt_tokens(self) -> int:
        return count_tokens(*self.texts) + self.media.input_tokens


@dataclass(frozen=True)
class Completion:
    id: str
    call: Call
    answer: Answer
    vendor: Vendor
    usage: Usage
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    finish_reason: str = "stop"
    default_tier: str = "default"
    write_to_cache: Callable[[], None] = lambda: None

    @property
    def model(self) -> str:
        return self.answer.model or str(self.call.body["model"])

    @property
    def service_tier(self) -> str:
        tier = self.answer.service_tier or self.call.body.get("service_tier") or "auto"
        return self.default_tier if tier == "auto" else tier

    @property
    def reports_usage(self) -> bool:
        return self.answer.report_usage and self.call.wants_usage

    @property
    def cost_usd(self) -> Decimal:
        if self.answer.cost_usd is not None:
            return Decimal(str(self.answer.cost_usd))
        return (
            self.usage.input_tokens * _USD_PER_INPUT_TOKEN
            + self.usage.output_tokens * _USD_PER_OUTPUT_TOKEN
        )

    def numbered_tool_calls(self) -> list[tuple[int, ToolCall]]:
        return list(enumerate(self.tool_calls, self.call.earlier_tool_calls))


class Frame(NamedTuple):
    """One event of a stream. `part` tells a fault where to break it."""

    part: Literal["opening", "text", "closing", "usage"]
    data: Json | str
    event: str | None = None


def count_tokens(*texts: str) -> int:
    return (sum(len(text.encode(errors="replace")) for text in texts) + 3) // 4


def count_media(messages: list[Json]) -> Usage:
    """The tokens of the pictures, documents and audio, in messages or in a tool's result."""
    tokens = audio = 0
    parts: list[Any] = list(messages)
    for part in parts:
        if isinstance(inner := part.get("content") or part.get("output"), list):
            parts += inner
        elif clip := part.get("input_audio"):
            seconds = len(clip["data"]) * 3 / 4 / _AUDIO_BYTES_PER_SECOND[clip["format"]]
            audio += round(seconds * _AUDIO_TOKENS_PER_SECOND)
        else:
            tokens += _MEDIA_TOKENS.get(part.get("type"), 0)
    return Usage(tokens + audio, 0, audio_input_tokens=audio)


def count_searches(tools: list[Json], limit: int | None, options: Options) -> int:
    """How often the model searches, if it has the vendor's tool for that."""
    tool = next((each for each in tools if each.get("type", "").startswith("web_search")), None)
    return min(options.searches, tool.get("max_uses") or limit or options.searches) if tool else 0


def pieces(text: str) -> list[str]:
    """A text as it is streamed: word by word, or in about 50 parts when it is long."""
    if len(text) <= 1000:
        return re.findall(r"\s*\S+|\s+", text)
    size = max(len(text) // 50, len(FILLER) if text is FILLER else 0)
    return [text[start : start + size] for start in range(0, len(text), size)]


def halves(text: str) -> tuple[str, str]:
    return text[: len(text) // 2], text[len(text) // 2 :]


def text_of(content: str | list[Json] | None) -> str:
    return (
        content if isinstance(content, str) else "".join(p.get("text", "") for p in content or ())
    )


def choose_tool(tools: list[Json], choice: Json | str, turns: int, options: Options) -> Json | None:
    """The function chosen by name, else the next in turn until `tool_turns` have been taken."""
    if isinstance(choice, dict):
        return next((tool for tool in tools if tool["name"] == choice.get("name")), None)
    if not tools or choice == "none" or (turns >= options.tool_turns and choice != "required"):
        return None
    return tools[turns % len(tools)]


def choose_schema(format_: Json, texts: list[str], *, reads_prompt: bool) -> Json | None:
    """The schema that the answer follows: the request's own, else one that the prompt shows."""
    shown = (schemas.find_in(text) for text in texts if reads_prompt)
    schema = format_.get("schema") or next(filter(None, shown), None)
    is_json = format_.get("type") in ("json_schema", "json_object")
    return schema or ({"type": "object"} if is_json else None)


def complete(answer: Answer, call: Call, options: Options, rng: random.Random) -> Completion:
    vendor = VENDORS[options.vendor]
    text, tool_calls, cut_off = _content(answer, call, options, rng)
    reasoning, reasoning_tokens = _reasoning(answer, call, options)
    written = count_tokens(text, answer.refusal or "", *(tool.arguments for tool in tool_calls))
    finish_reason = "length" if cut_off else "tool_calls" if tool_calls else "stop"
    return Completion(
        id=uuid.uuid4().hex,
        call=call,
        answer=answer,
        vendor=vendor,
        usage=answer.usage or _usage(answer, call, options, written, reasoning_tokens),
        text=text,
        reasoning=reasoning,
        tool_calls=tool_calls,
        finish_reason=answer.finish_reason or finish_reason,
        default_tier=options.default_tier,
    )


def _content(
    answer: Answer, call: Call, options: Options, rng: random.Random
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
        arguments = _json_for(call.tool.get("parameters") or {"type": "object"}, call, options, rng)
        return "", (ToolCall(call.tool["name"], arguments),), False
    if call.schema:
        text = _json_for(call.schema, call, options, rng)
    elif answer.length:
        text = "and " * answer.length
    elif options.answer_lengths:
        text = "and " * rng.randint(*options.answer_lengths)
    elif options.random_answers:
        text = schemas.words(rng, rng.randint(3, 12))
    else:
        text = f"Simulated answer to: {call.prompt[:80]}"
    if call.cap and count_tokens(text) > call.cap:
        return text.encode(errors="replace")[: call.cap * 4].decode(errors="ignore"), (), True
    return text, (), False


def _json_for(schema: Json, call: Call, options: Options, rng: random.Random) -> str:
    if not options.random_answers:
        rng = random.Random(call.prompt[:1000].encode(errors="replace"))
    return json.dumps(schemas.data_for(schema, rng), ensure_ascii=False)


def _reasoning(answer: Answer, call: Call, options: Options) -> tuple[str, int]:
    """The reasoning that may be shown, and the tokens that it took."""
    if answer.reasoning is not None:
        return answer.reasoning, options.reasoning_tokens or count_tokens(answer.reasoning)
    if options.reasoning_tokens or call.wants_reasoning:
        text = f"Simulated reasoning about: {call.prompt[:80]}"
        return text, options.reasoning_tokens or _USUAL_REASONING_TOKENS
    return "", 0


def _measured_usage(call: Call, written: int) -> Usage:
    """After each search the model reads the prompt again, with all the results so far."""
    reads = [call.prompt_tokens + done * _SEARCH_RESULT_TOKENS for done in range(call.searches + 1)]
    return replace(
        call.media, input_tokens=sum(reads), output_tokens=written, web_searches=call.searches
    )


def _usage(answer: Answer, call: Call, options: Options, written: int, reasoning: int) -> Usage:
    usage = options.usage or _measured_usage(call, written)
    if options.usage and not options.reasoning_tokens:
        reasoning = 0  # A test that fixes the usage gets it as it is.
    if answer.refusal_category:
        return replace(usage, output_tokens=0)
    whole_cap = call.cap or _CAP_WHEN_UNSET
    if answer.reasoning_uses_cap:
        return replace(usage, output_tokens=whole_cap, reasoning_tokens=whole_cap)
    beyond_cap = reasoning if VENDORS[options.vendor].reasons_beyond_cap else 0
    output = usage.output_tokens + reasoning - beyond_cap
    if options.use_whole_cap or (call.cap and output > call.cap):
        output = whole_cap
    output += beyond_cap
    reasoning = min(usage.reasoning_tokens + reasoning, output)
    return replace(usage, output_tokens=output, reasoning_tokens=reasoning)
