"""Who gets the room in a budget. An output token costs $0.00001, and input is free."""

import pytest
from sqlalchemy import func, select

from sluiceway import JobFailed
from sluiceway.models import jobs
from sluiceway.testing.simulator import Answer, Usage
from tests.support import batches
from tests.support.faults import HANG
from tests.support.stack import PENNY
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process


@pytest.mark.on_both_databases
@pytest.mark.parametrize(("pennies", "too_dear"), [(2, 9), (8, 3)])
def test_a_request_too_dear_for_what_is_left_fails_alone(stack, pennies, too_dear):
    stack.sim.configure(use_whole_cap=True)
    client = stack.start(PENNY, budget={"daily_usd": 0.1})
    client.map({n: f"job {n}" for n in range(pennies)}, timeout=20)

    words = rf"budget overall .* leaves \$0.0{10 - pennies}, .* could cost \$0.0{too_dear}"
    with pytest.raises(JobFailed, match=words):
        client.submit("Dear", max_tokens=1000 * too_dear).result(20)

    assert client.submit("Hello").result(20).source == "provider"
    assert "Budget spent" not in stack.logs


def test_jobs_that_still_fit_a_spent_budget_wait_for_quota_in_their_backlog(stack):
    stack.sim.configure(use_whole_cap=True)
    client = stack.start(PENNY | {"rpm": 90}, budget={"daily_usd": 0.015})
    client.submit("First").result(20)
    with pytest.raises(JobFailed, match="budget"):
        client.submit("Second").result(20)
    wait_until(lambda: "Budget spent" in stack.logs)

    replies = client.map({n: f"job {n}" for n in range(4)}, max_tokens=10, timeout=30)

    assert {reply.source for reply in replies.values()} == {"provider"}
    # Under any budget a job is overtaken at the limiter now and then. One that bounces returns in
    # every round of the dispatcher, twenty times a second.
    assert stack.sql(str(select(func.max(jobs.c.executions))))[0][0] < 10


@pytest.mark.slow
@pytest.mark.parametrize("large", [{"priority": "high"}, {"priority": "low", "account": "other"}])
def test_a_stream_of_small_holds_does_not_starve_a_large_one(stack, large):
    stack.sim.configure(usage=Usage(10, 1))
    stack.sim.script(*(Answer(delay=0.1 + 0.03 * (n % 7)) for n in range(120)))
    stack.configure(PENNY, budget={"daily_usd": 0.1})
    client = stack.client
    for n in range(120):
        client.submit(f"job {n}", priority="low")
    stack.worker(concurrency=6)
    wait_until(lambda: stack.sim.totals.calls >= 6)

    job = client.submit("Large", max_tokens=9000, **large)
    job.result(60)

    began = "(SELECT started_at FROM sluiceway_attempts WHERE job_id = j.id)"
    ((overtook,),) = stack.sql(
        "SELECT count(*) FROM sluiceway_attempts a, sluiceway_jobs j"
        f" WHERE j.id = :id AND a.started_at BETWEEN j.created_at AND {began}",
        id=job.id,
    )
    assert overtook < 60


def test_a_job_that_waits_for_a_batchs_holds_keeps_no_room_from_others(stack):
    stack.sim.configure(batch_latency=3600)
    batches.start(stack, provider=PENNY, budget={"daily_usd": 0.1})
    batches.submit(stack, 1)
    wait_until(lambda: stack.sim.batches)
    large = stack.client.submit("Large", max_tokens=9900, priority="high")
    wait_until(lambda: (waiting := large.info().waiting) and waiting.reason == "holds")

    for n in range(5):
        assert stack.client.submit(f"job {n}").result(20).source == "provider"
    assert large.status() == "waiting"


def test_an_account_that_has_most_of_the_holds_keeps_no_room_from_others(stack):
    stack.sim.on("Large", HANG)
    client = stack.start(PENNY, budget={"daily_usd": 0.1})
    wait_until(client.submit("Large", max_tokens=6000, account="big").attempts)
    second = client.submit("Large too", max_tokens=6000, account="big")
    wait_until(lambda: (waiting := second.info().waiting) and waiting.reason == "holds")

    for n in range(5):
        stack.tick()
        assert client.submit(f"job {n}", account="small").result(20).source == "provider"
    assert second.status() == "waiting"
