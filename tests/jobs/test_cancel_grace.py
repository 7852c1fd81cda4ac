"""A cancelled job ends at once, and its paid call runs on so that its true cost is recorded."""

from decimal import Decimal

import pytest

from sluiceway import JobFailed
from sluiceway.testing.simulator import Answer, Usage
from tests.support.operator import sluiceway
from tests.support.stack import PENNY
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process

LONG_GRACE = {"cancel_grace": 600}  # Far longer than any test waits.


@pytest.fixture(autouse=True)
def _replies(stack):
    stack.sim.on("story", Answer(text="word " * 20, chunk_delay=0.05, usage=Usage(10, 20)))
    stack.sim.on("stuck", "timeout")


def stuck(stack, prompt, **fields):
    job = stack.client.submit(prompt, **fields)
    wait_until(lambda: any(each.prompt == prompt for each in stack.sim.requests))
    return job


def recorded(job):
    return wait_until(lambda: next((a for a in job.attempts() if a.billing != "held"), None))


def test_six_stopped_streams_cost_what_they_were_billed(stack):
    stack.start(PENNY, worker=LONG_GRACE).set_budget("reader", daily_usd="0.25")
    fields = {"account": "reader", "max_tokens": 4150, "stream": True}
    jobs = [stack.client.submit(f"A story, number {n}", **fields) for n in range(6)]

    for job in jobs:
        next(job.stream(20))
        assert job.cancel()

    assert [(recorded(job).billing, job.status()) for job in jobs] == [("billed", "cancelled")] * 6
    usage = stack.client.usage(account="reader")
    assert (usage.cost_usd, usage.uncertain_usd) == (6 * Decimal("0.0002"), 0)
    assert jobs[0].info().cost_usd == Decimal("0.0002")
    assert stack.client.submit("Hello", **fields).result(20).source == "provider"


def test_the_job_ends_at_once_and_its_call_runs_on(stack):
    stack.start(PENNY, worker=LONG_GRACE)
    stack.sim.script("timeout")
    job = stuck(stack, "The same question")
    follower = stack.client.submit("The same question")

    job.cancel()

    with pytest.raises(JobFailed, match="cancelled"):
        job.result(20)
    assert follower.result(20).source == "provider"
    assert job.attempts()[0].billing == "held"


def test_the_call_is_cut_off_after_the_grace(stack):
    stack.start(PENNY, worker={"cancel_grace": 2, "lease": 3})
    job = stuck(stack, "stuck")

    job.cancel()

    attempt = recorded(job)  # Although several heartbeats repeat the cancel meanwhile.
    assert (attempt.billing, attempt.uncertain_usd) == ("uncertain", Decimal("0.01"))
    assert attempt.latency_ms >= 2000


def test_a_free_call_gets_no_grace(stack):
    stack.start({"price": "free"}, worker=LONG_GRACE)
    job = stuck(stack, "stuck for free")
    job.cancel()
    assert recorded(job).error == "cancelled"


def test_an_erased_job_gets_no_grace(stack):
    stack.start(PENNY, worker=LONG_GRACE)
    job = stuck(stack, "stuck with a secret")
    sluiceway("erase", job.id)
    assert recorded(job).error == "cancelled"
