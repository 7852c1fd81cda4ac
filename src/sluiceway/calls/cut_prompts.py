"""Noticing that a server dropped part of a prompt, from the tokens that it says it read.

Our usual estimate, four bytes a token, can be several times too high, as for indented code, so it
proves nothing alone. There is a lower bound, though: a tokenizer first splits text into words and
numbers, and each of those pieces is at least one token.
"""

import re
from collections.abc import Iterator
from typing import Any

from sluiceway.calls.call import Call, Fault, Response

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese and Chinese.
_PIECE = re.compile(
    rf"""
      [{_UNSPACED}]{{1,4}}
    | \d{{1,3}}
    | [^\s\d{_UNSPACED}]+  # A word with the marks around it, which may be in the same token.
    """,
    re.VERBOSE,
)
# Chat templates leave the reasoning of earlier turns out.
_REASONING = re.compile(r".*</think>", re.DOTALL)
_TEXT_PARTS = (None, "text", "input_text", "output_text", "message", "tool_result")
MARGIN = 0.9  # Some tokenizers have a few tokens of several words.
# Ollama cuts a prompt to half of its context and two tokens. Older versions cut it to the whole
# context, or one token less. Half of a context is almost always a multiple of this.
CONTEXT_STEP, CUT_SIZES = 1024, (-1, 0, 2)
BYTES_A_TOKEN = 5.2  # Ordinary text has fewer than this.


def cut_prompt(call: Call, response: Response) -> Fault | None:
    """Return a fault if the server has read too few tokens for this call's prompt.

    The count that it reports includes the tokens that it took from its prompt cache.
    """
    prompts = [call.params.get("system"), call.params.get("instructions")]
    texts = [*_texts([*prompts, *call.messages, *call.texts]), *_descriptions(call)]
    read, fewest = response.tokens.input, MARGIN * sum(_PIECE.subn("", text)[1] for text in texts)
    # Code and data have many tokens a word, so the bound is far too low for them.
    is_size_of_a_cut = read > 2 and any((read - size) % CONTEXT_STEP == 0 for size in CUT_SIZES)
    looks_longer = (
        is_size_of_a_cut
        and sum(len(t.encode(errors="replace")) for t in texts) > BYTES_A_TOKEN * read
    )
    if not (0 < read < fewest or looks_longer):
        return None
    return Fault(
        "too_large",
        f"The server read only {read:,} tokens of the prompt, and dropped the rest. Give the model "
        "a longer context: for Ollama, set OLLAMA_CONTEXT_LENGTH",
    )


def _texts(value: Any, is_answer: bool = False) -> Iterator[str]:
    """The texts of messages in any dialect, without their media, reasoning and tool calls."""
    match value:
        case str():
            yield _REASONING.sub("", value, count=1) if is_answer and "</think>" in value else value
        case list():
            for each in value:
                yield from _texts(each, is_answer)
        case {"type": "function_call_output", "output": output}:
            yield from _texts(output)
        case dict() if value.get("type") in _TEXT_PARTS:
            is_answer |= value.get("role") == "assistant"
            yield from _texts(value.get("content") or value.get("text"), is_answer)


def _descriptions(call: Call) -> Iterator[str]:
    """The tools' descriptions. A template may write their parameters in a shorter form."""
    tools = call.params.get("tools") if call.params.get("tool_choice") != "none" else None
    for tool in tools if isinstance(tools, list) else ():
        match tool:
            case {"function": {"description": str(text)}} | {"description": str(text)}:
                yield text
