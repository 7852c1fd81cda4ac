"""How many tokens a request may take, without a tokenizer."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from sluiceway.calls import tools
from sluiceway.calls.call import Call
from sluiceway.schemas import Json, Text


class MediaTokens(NamedTuple):
    likely: int
    most: int
    is_audio: bool = False
    is_unbounded: bool = False  # Only the model's context limits it.


class Bound(NamedTuple):
    """The most tokens that a call can be billed for."""

    input: int
    output: int
    audio_input: int = 0  # A part of `input`.


# A picture or a document is billed by its pixels or pages, of which its bytes say nothing.
IMAGE = MediaTokens(likely=1_000, most=50_000)
LOW_DETAIL = MediaTokens(likely=100, most=0)  # The bound depends on the vendor.
FILE = MediaTokens(likely=2_000, most=0, is_unbounded=True)
AUDIO = MediaTokens(likely=1_000, most=100_000, is_audio=True)  # An earlier spoken answer.
AUDIO_FILE = AUDIO._replace(is_unbounded=True)  # Given by its address.
MEDIA = {
    **dict.fromkeys(["image_url", "input_image", "image", "computer_screenshot"], IMAGE),
    **dict.fromkeys(["file", "input_file", "document", "video_url", "input_video"], FILE),
    **dict.fromkeys(["input_audio", "audio_url"], AUDIO_FILE),
}
# Audio that is sent inline is bounded by its size: at most 32 tokens a second, and at least 8,000
# bytes a second for WAV or 1,000 for the compressed formats. The floor covers thinner encodings.
BASE64_PER_WAV_TOKEN, BASE64_PER_AUDIO_TOKEN, AUDIO_FLOOR = 333, 41, 16_000

# What one use of a hosted tool may add to the context. A search for tools finds only the
# request's own, which are counted already.
TOOL_RESULT = 20_000
TOOL_RESULTS = {"tool_search": 0, "tool_search_tool": 0, "clock": 0}

# What a server adds: role markers, a system prompt of its own, and how to use tools or a schema.
MESSAGE_FRAMING = 16
CALL_FRAMING = 256
TEXT_FRAMING = 4  # The marks around a text to embed.
TOOL_FRAMING = 1_024
VENDOR_TOOL_FRAMING = 8_192  # The definition of one of the vendor's own tools.

MAX_TOKENS_A_SECOND = 2_000  # A call that broke off is taken to have produced no more.
LARGEST_CONTEXT = 2_000_000  # What a model may take if we do not know its context.
COUNT_MARGIN = 20  # A provider's count is an estimate, so one token in this many is added.

DEFINITIONS = ("tools", "functions", "response_format")
SYSTEM_PROMPTS = ("system", "instructions")  # Where Messages and Responses have theirs.
BESIDE_CONTENT = ("tool_calls", "arguments", "input", "tools")  # Of a message, or of an item.
IN_CONTENTS = {"role", "content", "output"}  # What `_contents` and the framing cover.
MORE_MEDIA = ("extra_content", "output", "audio")  # Where a message has media besides its content.
NESTING = ("content", "source", "output", "tool_calls", "function")  # Members that hold parts.

_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


def estimate_input(messages: list[Json], params: Json, schema: Json | None) -> int:
    """Estimate the input tokens, for the rate limit. Reported usage corrects it later."""
    size, media = _contents(messages)
    beside = [schema, *map(params.get, (*DEFINITIONS, *SYSTEM_PROMPTS))]
    beside += [each[key] for each in messages for key in each.keys() & BESIDE_CONTENT]
    size += sum(map(_size, filter(None, beside)))
    return (size + 3) // 4 + sum(part.likely for part in media)


def estimate_texts(texts: Iterable[Text]) -> int:
    return sum((_size(text) + 3) // 4 if isinstance(text, str) else len(text) for text in texts)


def most_tokens(
    call: Call, hosted: Mapping[str, int], low_detail_tokens: int, context_window: int
) -> Bound:
    """An upper bound for a hold, given the most uses of each hosted tool.

    After each use the model is run again: it reads the prompt, its own output and the results so
    far, and may write up to its cap once more.
    """
    prompt, audio = _most_prompt(call, low_detail_tokens, context_window)
    uses, output = sum(hosted.values()), _most_output_of_run(call)
    result = max((_most_result(name, call.params) for name in hosted), default=0)
    runs, read_again = uses + 1, uses * (uses + 1) // 2 * (output + result)
    if _may_compact(call.params):  # Before each run, another may read it all and write a summary.
        runs, read_again = 2 * runs, 2 * read_again + runs * output
    return Bound(runs * prompt + read_again, runs * output, runs * audio)


def most_output(call: Call, hosted: Mapping[str, int]) -> int:
    """The most output tokens that a reply should report. Summaries are reported apart."""
    return (sum(hosted.values()) + 1) * _most_output_of_run(call)


def has_audio(call: Call) -> bool:
    return any(part.is_audio for message in call.messages for part in _media_of(message))


def has_media(message: Json) -> bool:
    return bool(_media_of(message))


def has_file(call: Call) -> bool:
    """Whether the prompt has a part of whose size the request says nothing."""
    return any(part.is_unbounded for message in call.messages for part in _media_of(message))


def caches_for_long(call: Call) -> bool:
    """Whether the call asks for the longer, dearer lifetime anywhere in the prompt cache."""
    parts = _parts([call.params, *map(call.params.get, ("tools", "system")), call.messages])
    marks = [call.params.get("prompt_cache_options"), *(p.get("cache_control") for p in parts)]
    lifetimes = (mark.get("ttl") for mark in marks if isinstance(mark, dict))
    return any(each not in (None, "5m", "30m") for each in lifetimes)


def _most_prompt(call: Call, low_detail_tokens: int, context_window: int) -> tuple[int, int]:
    """The most tokens in the prompt, and of those the audio. A token covers at least one byte."""
    if call.texts:
        sizes = (_size(text) if isinstance(text, str) else len(text) for text in call.texts)
        return sum(TEXT_FRAMING + size for size in sizes), 0
    if call.counted is not None:
        media = [part for message in call.messages for part in _media_of(message)]
        size = call.counted + call.counted // COUNT_MARGIN
    else:
        size, media = _contents(call.messages)
        beside = (each[key] for each in call.messages for key in each.keys() - IN_CONTENTS)
        # Any parameter may be one that its vendor writes into the prompt.
        size += sum(map(_size, [*beside, call.params, call.schema]))
        size += sum(part.most or low_detail_tokens for part in media)
        if any(part.is_unbounded for part in media):
            size = max(size, context_window)
    size += CALL_FRAMING + MESSAGE_FRAMING * len(call.messages)
    has_tools = any("tools" in item for item in call.messages)  # Responses can list them there.
    if call.schema is not None or has_tools or any(name in call.params for name in DEFINITIONS):
        size += TOOL_FRAMING + VENDOR_TOOL_FRAMING * len(tools.offered(call.params))
    audio = sum(size if part.is_unbounded else part.most for part in media if part.is_audio)
    return size, min(audio, size)


def _most_output_of_run(call: Call) -> int:
    """The cap, and a prediction, whose rejected tokens are billed on top of it."""
    return call.max_tokens + _size(call.params.get("prediction"))


def _most_result(name: str, params: Json) -> int:
    limits = [tool.get("max_content_tokens") for tool in tools.offered(params)]
    return max([TOOL_RESULTS.get(name, TOOL_RESULT), *(n for n in limits if type(n) is int)])


def _may_compact(params: Json) -> bool:
    given = params.get("context_management")
    edits = given.get("edits") if isinstance(given, dict) else given
    return any(tools.name_of(edit).startswith("compact") for edit in _parts(edits))


def _contents(messages: Iterable[Json]) -> tuple[int, list[MediaTokens]]:
    """The bytes of the text, and the media beside it."""
    size, media = 0, []
    for message in messages:
        size += _text_size(message.get("content")) + _text_size(message.get("output"))
        media += _media_of(message)
    return size, media


def _text_size(content: Any) -> int:
    """The bytes of a message's content, less the data of the media in it."""
    match content:
        case list():
            return sum(map(_text_size, content))
        case {"type": "text", "text": str(text)} if "citations" not in content:
            return _size(text)
        case dict() if _as_media(content):
            return _size(content.get("title")) + _size(content.get("context"))
        case dict():
            flat = {key: value for key, value in content.items() if key not in NESTING}
            return _size(flat) + sum(_text_size(content.get(key)) for key in NESTING)
    return _size(content)


def _media_of(message: Json) -> list[MediaTokens]:
    """The media at any depth: also in a tool's result, and in the blocks of a vendor's turn."""
    if message.keys().isdisjoint(MORE_MEDIA) and _is_text(message.get("content")):  # As is usual.
        return []
    extra = message.get("extra_content")
    vendors = extra.values() if isinstance(extra, dict) else ()
    parts = _parts([message.get("content"), message.get("output"), *vendors])
    media = [found for part in parts if (found := _as_media(part))]
    return [*media, AUDIO] if message.get("audio") else media


def _is_text(content: Any) -> bool:
    match content:
        case None | str() | [{"type": "text", "text": str()}]:
            return True
    return False


def _as_media(part: Json) -> MediaTokens | None:
    match part:
        case {"type": "text"} if len(part) == 2 and "text" in part:  # The usual case.
            return None
        case {"image_url": {"detail": "low"}} | {"type": "input_image", "detail": "low"}:
            return LOW_DETAIL
        case {"type": "document", "source": {"type": "text" | "content"}}:
            return None
        case {"input_audio": {"data": str(data)} as audio} if not data.startswith("http"):
            is_wav = audio.get("format") == "wav"
            tokens = len(data) // (BASE64_PER_WAV_TOKEN if is_wav else BASE64_PER_AUDIO_TOKEN)
            return AUDIO._replace(most=max(tokens, AUDIO_FLOOR))
        case {"type": str(kind)}:
            return MEDIA.get(kind)
    return None


def _parts(value: Any) -> list[Json]:
    """Each dict in a part or a list of parts, and in the parts that those hold."""
    parts, values = [], [value]
    for each in values:  # It grows meanwhile.
        if isinstance(each, dict):
            parts.append(each)
            values += map(each.get, each.keys() & NESTING)
        elif isinstance(each, list):
            values += each
    return parts


def _size(value: Any) -> int:
    if not value:
        return 0
    if not isinstance(value, str):
        value = _ENCODER.encode(value)
    return len(value) if value.isascii() else len(value.encode(errors="surrogatepass"))
