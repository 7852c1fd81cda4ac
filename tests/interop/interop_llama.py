"""The three wire formats against a real llama.cpp, through a real worker."""

from typing import Literal

import anthropic
import pytest
from pydantic import BaseModel

from sluiceway import JobFailed
from tests.interop import models
from tests.support.api import Server

FORMATS = {
    "chat": {"kind": "compatible"},
    "responses": {"kind": "compatible", "api": "responses"},
    "messages": {"kind": "anthropic"},
}
CAPITAL = "What is the capital of France?"
TIMEOUT_S = 300

each_format = pytest.mark.parametrize("route", FORMATS)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Mood(BaseModel):
    mood: Literal["happy", "sad"]


@pytest.fixture(scope="module")
def ask(shared_stack, llama_server, downloads):
    url = llama_server(models.smol(downloads), "--ctx-size", "1024")
    price = {"input": 1, "output": 1}
    usual = {"base_url": url, "model": "smol", "vendor": "llamacpp", "price": price}
    client = shared_stack.start(providers={name: usual | own for name, own in FORMATS.items()})

    def submit(prompt=None, **fields):
        return client.submit(
            prompt, **{"temperature": 0, "max_tokens": 32, "cache": False} | fields
        )

    return submit


@each_format
@both_ways
def test_an_answer_and_its_bill(ask, route, stream):
    job = ask(CAPITAL, route=route, stream=stream, system="Answer in one short sentence.")
    pieces, reply = list(job.stream(TIMEOUT_S)), job.result(TIMEOUT_S)

    assert ("Paris" in reply.text, reply.finish_reason) == (True, "stop")
    assert "".join(pieces) == reply.text == reply.message["content"]
    assert (len(pieces) > 1) == stream
    (attempt,) = job.attempts()
    assert (attempt.billing, attempt.request_id) == ("billed", reply.request_id)
    assert 20 < reply.input_tokens < 60  # Whether or not the server had the prompt cached.
    assert reply.cost_usd * 10**6 <= reply.input_tokens * 2 + reply.output_tokens
    assert reply.output_tokens > 0


@pytest.fixture(scope="module")
def api(shared_stack, ask):
    return Server(shared_stack)


@each_format
def test_anthropics_sdk_gets_an_answer_whole_and_streamed(api, route):
    asked = {"model": route, "max_tokens": 32, "messages": [{"role": "user", "content": CAPITAL}]}
    asked["extra_body"] = {"temperature": 0}  # The SDK has no such argument any more.
    asked["extra_headers"] = {"X-Sluiceway-Cache": "false"}
    with anthropic.Anthropic(base_url=api.url.removesuffix("/v1"), api_key=api.key) as client:
        whole = client.messages.create(**asked)
        with client.messages.stream(**asked) as stream:
            pieces, streamed = list(stream.text_stream), stream.get_final_message()

    assert "Paris" in whole.content[0].text and whole.usage.output_tokens > 0
    assert "Paris" in "".join(pieces) == streamed.content[0].text and len(pieces) > 1


@each_format
def test_a_reply_goes_back_as_the_next_turn(ask, route):
    messages = [{"role": "user", "content": CAPITAL}]
    first = ask(messages=messages, route="chat").result(TIMEOUT_S)
    messages += [first.message, {"role": "user", "content": "And what is the capital of Italy?"}]
    assert "Rome" in ask(messages=messages, route=route).result(TIMEOUT_S).text


@each_format
def test_a_tool_call_and_its_result_are_accepted(ask, route):
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    messages = [
        {"role": "user", "content": "What is the weather in Oslo?"},
        {
            "role": "assistant",
            "tool_calls": [{"id": "c1", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "c1", "content": "It is snowing."},
    ]
    tools = [{"type": "function", "function": {"name": "weather"}}]
    reply = ask(messages=messages, route=route, params={"tools": tools}).result(TIMEOUT_S)
    assert reply.text or reply.tool_calls


@each_format
@both_ways
def test_an_answer_that_meets_its_cap_says_so(ask, route, stream):
    reply = ask("Tell a long story.", route=route, stream=stream, max_tokens=5).result(TIMEOUT_S)
    assert (reply.finish_reason, reply.output_tokens) == ("length", 5)


@each_format
def test_a_prompt_beyond_the_context_is_too_large(ask, route):
    with pytest.raises(JobFailed) as failed:
        ask("river " * 3000, route=route).result(TIMEOUT_S)
    assert failed.value.kind == "too_large"


@both_ways
def test_schemas_and_logprobs_on_chat(ask, stream):
    typed = ask("I won! Give my mood as JSON.", schema=Mood, route="chat", stream=stream)
    assert isinstance(typed.result(TIMEOUT_S).data, Mood)

    colours = {"type": "array", "items": {"enum": ["red", "blue"]}, "minItems": 2, "maxItems": 2}
    listed = ask("Name two colours.", schema=colours, route="chat", stream=stream, max_tokens=99)
    assert "".join(listed.stream(TIMEOUT_S)).startswith("[")
    assert len(listed.result(TIMEOUT_S).data) == 2

    reply = ask(CAPITAL, route="chat", stream=stream, params={"logprobs": True}).result(TIMEOUT_S)
    assert "".join(each["token"] for each in reply.logprobs["content"]).startswith(reply.text)
