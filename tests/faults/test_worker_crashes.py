"""Workers that die, freeze, shut down or disagree about the time."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import partial

import pytest

from sluiceway import JobFailed
from sluiceway.tasks import generate
from sluiceway.testing.simulator import Answer
from tests.support.faults import HANG, frozen
from tests.support.stack import PENNY
from tests.support.waiting import wait_until

SHORT = {"lease": 2}
HOUR = 3600


def wait_for_calls(stack, count):
    wait_until(lambda: stack.sim.totals.calls >= count, 40, f"{count} calls")


def billings(job):
    return [attempt.billing for attempt in job.attempts()]


def shift_clock(seconds):
    true_time = time.time
    time.time = lambda: true_time() + seconds


@pytest.mark.on_both_databases
def test_a_killed_workers_job_runs_again_and_its_call_is_uncertain(stack):
    stack.sim.script(HANG)
    job = stack.start(PENNY, worker=SHORT).submit("Hello")
    wait_for_calls(stack, 1)
    stack.worker()

    stack.processes[0].kill()

    assert job.result(40).attempts == stack.sim.totals.calls == 2
    assert billings(job) == ["uncertain", "billed"]
    assert job.attempts()[0].error == "worker_lost"
    usage = stack.client.usage()
    assert (usage.uncertain_usd, usage.held_usd) == (Decimal("0.01"), 0)


@pytest.mark.slow
def test_a_slow_call_outlasts_its_lease_on_workers_whose_clocks_differ(stack):
    stack.sim.script(Answer(delay=7))
    stack.configure(worker={"lease": 3})
    stack.worker("--queues", "low", alter=partial(shift_clock, HOUR))  # It leads the sweeps.
    stack.worker("--queues", "medium", alter=partial(shift_clock, -HOUR))

    job = stack.client.submit("Hello", deadline=600)

    assert job.result(40).attempts == stack.sim.totals.calls == 1
    assert abs(job.attempts()[0].started_at.timestamp() - time.time()) < HOUR / 2


@pytest.mark.parametrize("shift", [-HOUR, HOUR])
def test_the_submitters_clock_moves_no_countdown_and_no_deadline(stack, monkeypatch, shift):
    stack.start()
    true_time, began = time.time, time.time()

    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: true_time() + shift)
        result = generate.apply_async(["Hello"], countdown=1, expires=60)

    assert result.get(timeout=30)["attempts"] == 1
    assert stack.sim.requests[0].arrived_at > began + 0.95


def test_a_worker_that_wakes_from_a_freeze_changes_nothing(stack):
    stack.sim.configure(held=True)
    stack.sim.script(Answer("Too late"), Answer("In time"))
    job = stack.start(PENNY, worker=SHORT).submit("Hello")
    sleeper = stack.processes[0]
    wait_for_calls(stack, 1)

    with frozen(sleeper):
        stack.sim.configure(held=False)
        other = stack.worker()
        assert job.result(40).text == "In time"
        books = stack.client.usage()
    wait_until(lambda: f"Dropped a message for {job.id}" in sleeper.log)

    assert job.result().text == "In time"
    stack.redis.flushall()
    assert job.result().text == "In time"
    assert (stack.client.usage(), billings(job)) == (books, ["uncertain", "billed"])
    other.stop()
    assert stack.client.submit("Still there?").result(30).source == "provider"


@pytest.mark.slow
def test_a_worker_frozen_inside_a_transaction_holds_nobody_up(stack):
    stack.configure(worker={"lease": 5})
    # A hold, with its budget's row locked, waits for as long as this test has the advisory lock.
    stack.sql(
        "CREATE FUNCTION pause() RETURNS trigger LANGUAGE plpgsql AS "
        "'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NEW; END';"
        "CREATE TRIGGER pause AFTER INSERT OR UPDATE ON sluiceway_budgets FOR EACH ROW "
        "WHEN (NEW.held > 0) EXECUTE FUNCTION pause()"
    )
    sleeper, other = stack.worker("--queues", "low"), stack.worker("--queues", "medium")
    with stack.connect() as holder:
        holder.execute("SELECT pg_advisory_xact_lock(1)")
        stuck = stack.client.submit("First", priority="low")
        wait_until(lambda: stack.sql("SELECT 1 FROM pg_locks WHERE objid = 1 AND NOT granted"))
        sleeper.signal(signal.SIGSTOP)

    assert stack.client.submit("Second").result(30).attempts == 1

    sleeper.signal(signal.SIGCONT)
    assert stuck.result(30).attempts == 1
    assert [request.prompt for request in stack.sim.requests] == ["Second", "First"]
    assert stack.client.usage().held_usd == 0
    assert sleeper.exit_code is other.exit_code is None


@pytest.mark.slow
def test_a_job_that_kills_three_workers_ends_as_worker_lost(stack):
    stack.sim.configure(default=HANG)
    stack.configure(worker=SHORT)
    job = stack.client.submit("Poison")

    for deaths in (1, 2, 3):
        worker = stack.worker()
        wait_for_calls(stack, deaths)
        worker.kill()
    stack.worker()

    with pytest.raises(JobFailed) as caught:
        job.result(40)
    assert caught.value.kind == "worker_lost"
    assert billings(job) == ["uncertain"] * 3
    assert stack.sim.totals.calls == 3


def test_sigterm_finishes_what_it_can_and_hands_back_the_rest(stack):
    stack.sim.configure(held=True)
    stack.sim.on("slow", HANG, "ok")
    client = stack.start(worker={"shutdown_grace": 3, "lease": 600})
    quick, slow = client.submit("quick"), client.submit("slow")
    wait_for_calls(stack, 2)
    worker = stack.processes[0]

    worker.signal(signal.SIGTERM)
    wait_until(lambda: "Warm shutdown" in worker.log)
    stack.sim.configure(held=False)

    assert worker.wait(30) == 0
    assert (quick.status(), billings(quick)) == ("succeeded", ["billed"])
    assert (slow.status(), billings(slow)) == ("queued", ["uncertain"])
    stack.worker()
    assert slow.result(30).attempts == 2  # Long before the lease would have run out.


def test_sigterm_ends_the_wait_once_no_call_is_left(stack):
    stack.start(worker={"shutdown_grace": 600}).submit("Hello").result(30)

    assert stack.processes[0].stop() == 0


@pytest.mark.parametrize("first", [None, signal.SIGTERM], ids=["at_once", "during_the_grace"])
def test_sigquit_books_the_calls_and_hands_their_jobs_back(stack, first):
    stack.sim.script(HANG)
    job = stack.start(worker={"shutdown_grace": 600}).submit("Hello")
    worker = stack.processes[0]
    wait_for_calls(stack, 1)
    if first:
        worker.signal(first)
        wait_until(lambda: "Warm shutdown" in worker.log)

    worker.signal(signal.SIGQUIT)

    wait_until(lambda: worker.exit_code is not None, 30)
    assert (job.status(), billings(job)) == ("queued", ["uncertain"])
    assert "Traceback" not in worker.log


@pytest.mark.slow
def test_a_job_handed_back_again_and_again_does_not_fail(stack):
    stack.sim.script(*[HANG] * 4)
    job = stack.client.submit("Hello")

    for calls in (1, 2, 3, 4):
        worker = stack.worker()
        wait_for_calls(stack, calls)
        worker.stop()
    stack.worker()

    assert job.result(30).attempts == 5


@pytest.mark.slow
def test_a_rolling_restart_under_load_fails_no_job_and_repeats_no_call(stack):
    stack.sim.configure(latency=0.3)
    stack.configure(worker={"shutdown_grace": 25})
    old = [stack.worker("--concurrency", 5) for _ in range(2)]
    prompts = {n: f"Question {n}" for n in range(120)}

    with ThreadPoolExecutor(1) as reader:
        replies = reader.submit(stack.client.map, prompts, timeout=90)
        for number, worker in enumerate(old, start=1):
            wait_for_calls(stack, 15 * number)
            assert worker.stop() == 0
            stack.worker("--concurrency", 10)

    assert {reply.attempts for reply in replies.result().values()} == {1}
    assert stack.sim.totals.calls == stack.client.usage().calls == 120
