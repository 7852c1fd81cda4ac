"""PostgreSQL stops, freezes and comes back."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sluiceway import Client, Unavailable
from sluiceway.tasks import generate
from sluiceway.testing.simulator import Answer
from tests.support.faults import HANG, OUTAGES, stopped
from tests.support.waiting import wait_until

WAITS = "This worker takes no jobs until it is back"


@pytest.mark.parametrize("outage", OUTAGES)
def test_submitting_fails_and_then_works_again(stack, postgres_server, outage):
    generate.delay("This opens a connection")

    with outage(postgres_server), Client() as new, ThreadPoolExecutor(13) as threads:
        tries = [threads.submit(submit, "Hello") for submit in (new.submit, *[generate.delay] * 12)]
        errors = [each.exception() for each in tries]

    assert all(isinstance(each, Unavailable) for each in errors)
    assert stack.client.job(generate.delay("Hello").id).status() == "queued"


def test_a_restart_between_two_submissions_goes_unnoticed(stack, postgres_server):
    stack.client.submit("Before")

    postgres_server.restart()

    assert stack.client.submit("After").status() == "queued"


def test_no_call_starts_while_the_database_is_away(stack, postgres_server):
    stack.client.submit("Warm", priority="high")
    job = stack.client.submit("Hello")
    message = stack.redis.rpop("sluiceway.medium")
    worker = stack.worker()

    with stopped(postgres_server):
        stack.redis.lpush("sluiceway.medium", message)
        wait_until(lambda: WAITS in worker.log)
        back_at = time.time()

    assert job.result(30).attempts == 1
    assert [r.arrived_at > back_at for r in stack.sim.requests if r.prompt == "Hello"] == [True]


@pytest.mark.parametrize("outage", OUTAGES)
def test_an_outage_loses_no_paid_answer_and_expires_no_lease(stack, postgres_server, outage):
    lease = 3
    stack.sim.configure(held=True)
    stack.sim.on("paid", Answer("Kept"))
    stack.sim.on("timer", Answer(delay=lease + 2))
    stack.sim.on("slow", Answer(delay=lease + 5))
    stack.configure(worker={"lease": lease})
    stack.worker("--queues", "high")  # It leads the sweeps, and would take the jobs.
    stack.worker()
    jobs = [stack.client.submit(prompt) for prompt in ("slow", "timer", "paid")]
    wait_until(lambda: stack.sim.totals.calls == 3)

    with outage(postgres_server):
        stack.sim.configure(held=False)
        wait_until(lambda: stack.sim.totals.in_flight <= 1)

    assert [job.result(40).attempts for job in jobs] == [1, 1, 1]
    assert (jobs[2].result().text, stack.sim.totals.calls) == ("Kept", 3)
    usage = stack.client.usage()
    assert (usage.output_tokens, usage.uncertain_usd, usage.held_usd) == (60, 0, 0)


def test_a_worker_started_before_the_database_waits_for_it(stack, postgres_server):
    job = stack.client.submit("Hello")

    with stopped(postgres_server):
        worker = stack.spawn("worker")
        wait_until(lambda: WAITS in worker.log, 40)

    assert job.result(40).attempts == 1


@pytest.mark.slow
def test_sigterm_ends_a_worker_that_has_no_database(stack, postgres_server):
    stack.sim.script(HANG)
    job = stack.start(worker={"lease": 2}).submit("Hello")
    wait_until(lambda: stack.sim.requests)

    with stopped(postgres_server):
        assert stack.processes[0].stop() == 0
    stack.worker()

    assert job.result(40).attempts == 2
    assert stack.client.usage().held_usd == 0
