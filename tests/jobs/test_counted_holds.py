"""The provider's free count makes a hold tight, and a file's hold a true ceiling."""

from decimal import Decimal

import pytest

from sluiceway import JobFailed
from sluiceway.testing.simulator import Answer, Usage

pytestmark = pytest.mark.in_process

# A thousand input tokens cost $0.001.
PRICE = {"input": 1, "cache_write": 1, "output": 1}
TEXT = "word " * 20_000  # 100,000 bytes, and 25,000 tokens to the simulator.
PDF = {"type": "file", "file": {"file_data": "data:application/pdf;base64,AA"}}
COUNTING = [{}, {"api": "responses"}, {"kind": "anthropic"}]


def start(stack, provider, daily_usd, **price):
    stack.sim.configure(usage=None)
    provider = {"price": PRICE | price, "max_output_tokens": 100} | provider
    return stack.start(provider, budget={"daily_usd": daily_usd})


def ask_about_the_file(client):
    return client.submit(messages=[{"role": "user", "content": [PDF]}], cache=False)


@pytest.mark.parametrize("provider", COUNTING)
def test_a_request_is_counted_before_it_is_refused(stack, provider):
    client = start(stack, provider, 0.06)

    for n in range(2):
        job = client.submit(f"{n} {TEXT}")
        assert job.result(20).cost_usd < job.attempts()[0].hold_usd < Decimal("0.027")
    with pytest.raises(JobFailed, match=r"leaves \$0.0099.* could cost \$0.0266"):
        client.submit(TEXT).result(20)
    assert stack.sim.totals.calls == 2


def test_a_count_that_fails_leaves_the_hold_as_it_was(stack):
    stack.sim.configure(outage=True)
    with pytest.raises(JobFailed, match=r"budget: .* could cost \$0.10"):
        start(stack, {}, 0.06).submit(TEXT).result(20)


@pytest.mark.parametrize("provider", COUNTING)
def test_a_file_is_held_at_its_count(stack, provider):
    job = ask_about_the_file(start(stack, provider, 10))
    cost = job.result(20).cost_usd
    assert cost < job.attempts()[0].hold_usd < cost * Decimal("1.2")


@pytest.mark.parametrize("price", [{}, {"context_window": 900_000}])
def test_a_file_that_cannot_be_counted_is_held_at_the_whole_context(stack, price):
    stack.sim.configure(default=Answer(usage=Usage(900_000, 10)))
    client = start(stack, {"kind": "compatible"}, 2.5 if not price else 1, **price)

    assert ask_about_the_file(client).result(20).cost_usd == Decimal("0.90001")
    with pytest.raises(JobFailed, match="budget"):
        ask_about_the_file(client).result(20)
