"""The limit on a reply's size is on what it says, and passing it is final."""

import json

import pytest

from sluiceway import JobFailed
from sluiceway.testing.simulator import Raw

pytestmark = pytest.mark.in_process

MB = 2**20
END = {"choices": [{"delta": {}, "finish_reason": "stop"}]}
USAGE = {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 30}}


@pytest.fixture(scope="module")
def stack(shared_stack):
    providers = {
        "main": shared_stack.provider(),
        "responses": shared_stack.provider(api="responses"),
    }
    routes = {"default": ["main", "responses"]}
    shared_stack.start(providers=providers, routes=routes)
    yield shared_stack
    shared_stack.sim.reset()


def stream_of(*events):
    body = "".join(f"data: {json.dumps(each)}\n\n" for each in events)
    return Raw(200, body, {"content-type": "text/event-stream"})


def chunk(**delta):
    return {"choices": [{"delta": delta}]}


def test_a_streams_framing_does_not_count(stack):
    padded = chunk(content="word ") | {"obfuscation": "x" * MB}
    stack.sim.script(stream_of(*[padded] * 30, END, USAGE))
    reply = stack.client.submit("Write at length.", stream=True).result(60)
    assert (reply.text, reply.attempts, reply.output_tokens) == ("word " * 30, 1, 30)


TOO_LARGE = {
    "whole": lambda: Raw(200, {"choices": [{"message": {"content": "x" * 21 * MB}}]}),
    "one event": lambda: stream_of(chunk(content="x" * 21 * MB), END),
    "text": lambda: stream_of(*[chunk(content="x" * MB)] * 21, END),
    "not relayed": lambda: stream_of(*[chunk(refusal="x" * MB)] * 22, END),
    "only relayed": lambda: stream_of(
        *[{"type": "response.reasoning_summary_text.delta", "delta": "x" * MB}] * 21
    ),
}


@pytest.mark.parametrize("case", TOO_LARGE)
def test_a_reply_that_is_too_large_is_not_bought_again_from_any_provider(stack, case):
    stack.sim.script(TOO_LARGE[case]())
    route = "responses" if case == "only relayed" else "default"
    job = stack.client.submit(case, stream=True, route=route)
    with pytest.raises(JobFailed, match="over 20 MB"):
        job.result(60)
    assert [each.billing for each in job.attempts()] == ["uncertain"]
