"""A call that we stop costs the budget its true price, or no more than it could have reached."""

from decimal import Decimal

import pytest

from sluiceway import JobFailed
from sluiceway.testing.simulator import Answer, Usage
from tests.support.stack import PENNY
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process

LONG = {"max_tokens": 90_000}  # A hold of $0.90.
STORY = Answer(text="word " * 2000, chunk_delay=0.02)


def is_settled(stack):
    leased = stack.sql("SELECT id FROM sluiceway_jobs WHERE lease IS NOT NULL")
    return not leased and not stack.client.usage().held_usd


@pytest.mark.on_both_databases
def test_jobs_end_at_their_deadline_and_their_calls_are_followed_to_the_true_cost(stack):
    stack.sim.configure(usage=Usage(10, 20), held=True)
    client = stack.start(PENNY)
    jobs = [client.submit(f"job {n}", deadline=2, **LONG) for n in range(10)]
    spare = client.submit("Hurry", deadline=2, fallback="later", **LONG)

    for job in jobs:
        with pytest.raises(JobFailed, match="deadline"):
            job.result(20)
    assert (spare.result(20).text, spare.result(20).cause) == ("later", "deadline")
    assert client.usage().held_usd == Decimal("9.9")

    stack.sim.configure(held=False)
    wait_until(lambda: is_settled(stack))
    assert (client.usage().cost_usd, client.usage().uncertain_usd) == (Decimal("0.0022"), 0)
    assert jobs[0].info().cost_usd == Decimal("0.0002")
    assert spare.result(20).text == "later"
    assert client.submit("Hello", account="other", **LONG).result(20).source == "provider"
    assert stack.sim.totals.calls == 12


@pytest.mark.parametrize("ends_by", ["grace", "shutdown"])
def test_a_call_that_the_provider_may_have_gone_on_with_keeps_its_whole_hold(stack, ends_by):
    stack.sim.configure(held=True)
    client = stack.start(PENNY, worker={"cancel_grace": 0.2 if ends_by == "grace" else 600})
    job = client.submit("Hello", deadline=1, **LONG)
    with pytest.raises(JobFailed, match="deadline"):
        job.result(20)
    if ends_by == "shutdown":
        stack.workers[0].close()

    wait_until(lambda: is_settled(stack))
    assert client.usage().uncertain_usd == Decimal("0.9")


@pytest.mark.parametrize(
    ("provider", "most"),
    [({}, "0.2"), ({"kind": "anthropic"}, "0.2"), ({"kind": "compatible"}, None)],
)
def test_a_stream_that_we_close_counts_as_what_it_could_have_produced(stack, provider, most):
    stack.sim.script(STORY)
    client = stack.start(PENNY | provider, worker={"cancel_grace": 0.1})
    job = client.submit("Tell a story", stream=True, **LONG)
    next(iter(job.stream(20)))
    job.cancel()

    wait_until(lambda: is_settled(stack))
    uncertain, billed = client.usage().uncertain_usd, stack.sim.requests[0].usage.output_tokens
    if most:
        assert billed * Decimal("0.00001") <= uncertain < Decimal(most)
    else:  # Nothing says that an unknown server stops when its reader has gone.
        assert uncertain == Decimal("0.9")
    assert client.budgets()[0].left_usd == 10 - uncertain
