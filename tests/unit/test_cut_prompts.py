"""Telling from a reply's usage whether the server read the whole prompt."""

import pytest

from sluiceway.calls.call import Call, Response, Tokens
from sluiceway.calls.cut_prompts import cut_prompt

WORDS = "word " * 3000


def is_cut(messages, read, texts=(), **params):
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    call = Call(messages, 100, params, texts=list(texts))
    return cut_prompt(call, Response("billed", tokens=Tokens(read, 10))) is not None


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        pytest.param("internationalization " * 3000, 3001, id="long words"),
        pytest.param((" " * 64 + "pass\n") * 1000, 3000, id="deep indents"),
        pytest.param(("=" * 80 + "\n") * 1000, 1000, id="rules"),
        pytest.param("中华人民共和国" * 1000, 2000, id="Chinese"),
        pytest.param("здравствуйте " * 3000, 3001, id="Russian"),
        pytest.param("123456789 " * 1000, 3001, id="numbers"),
    ],
)
def test_text_with_many_bytes_a_token_raises_no_alarm(text, tokens):
    assert not is_cut(text, tokens)
    assert is_cut(text, tokens // 4)


def test_what_a_template_may_leave_out_is_not_counted():
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "1A" * 9000}}
    thinking = {"type": "thinking", "thinking": WORDS}
    messages = [
        {"role": "user", "content": [picture, {"type": "text", "text": "What is it?"}]},
        {"role": "assistant", "content": f"<think>{WORDS}</think>A cat.", "reasoning": WORDS},
        {"role": "assistant", "content": [thinking]},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": WORDS}]},
    ]
    tool = {"function": {"name": "f", "parameters": {"examples": [WORDS]}}}
    assert not is_cut(messages, 50, tools=[tool])


def test_earlier_turns_that_were_dropped_whole_are_noticed_in_every_dialect():
    question = {"role": "user", "content": "So?"}
    for earlier in (
        {"role": "tool", "content": WORDS},
        {"role": "user", "content": [{"type": "tool_result", "content": WORDS}]},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": WORDS}]},
        {"type": "function_call_output", "output": WORDS},
    ):
        assert is_cut([earlier, question], 20)
    assert is_cut([question], 20, system=WORDS)
    assert is_cut([question], 20, tools=[{"function": {"description": WORDS}}])
    assert is_cut([], 256, texts=[WORDS])


def test_code_is_known_by_the_size_that_it_was_cut_to():
    code = "self.items[index].append(value)\n" * 600  # One word, and about eight tokens, a line.
    assert [is_cut(code, read) for read in (2050, 2048, 2047, 2100)] == [True, True, True, False]
    assert not is_cut("word " * 2040, 2050)  # It merely has that size.


def test_a_reply_without_usage_shows_nothing():
    assert not is_cut(WORDS, 0)
