"""No job waits for ever on a batch, and `status --check` says why it waits meanwhile."""

import json
import tempfile

import pytest

from tests.support.batches import (
    TIMEOUT,
    await_batches,
    both_vendors,
    check_books,
    queue_up,
    replies,
    start,
    submit,
    time_out_the_creation,
)
from tests.support.operator import report, sluiceway
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process

HOUR = 3600
MAX_OUTAGE = 600
BRISK = {"poll": 0.05}


def newest(state):
    """Wait until the newest batch is in this state, and return it."""
    return wait_until(lambda: [b for b in report("batches")[:1] if b["state"] == state])[0]


def await_more(stack, operation, count=2):
    goal = stack.sim.batch_operations.count(operation) + count
    wait_until(lambda: stack.sim.batch_operations.count(operation) >= goal, 30, operation)


def running_batch(stack, kind="openai", **settings):
    stack.sim.configure(batch_share=0)
    worker = start(stack, kind, BRISK, **settings)
    jobs = queue_up(stack, lambda: submit(stack, 2))
    return worker, jobs, newest("running")


def check_given_up(stack, jobs, batch):
    assert [each.batched for each in replies(jobs)] == [False] * len(jobs)
    usage = stack.client.usage()
    assert usage.held_usd == 0
    assert float(usage.uncertain_usd) == float(batch["held_usd"]) > 0
    assert report("status", "--check")["ok"]
    assert newest("lost")["id"] == batch["id"]


@pytest.mark.parametrize(
    ("kind", "failures"),
    [
        ("openai", ["server", "network"]),
        pytest.param("anthropic", ["auth"], marks=pytest.mark.slow),
    ],
)
def test_a_batch_that_cannot_be_read_is_given_up_once_it_must_have_expired(stack, kind, failures):
    _, jobs, batch = running_batch(stack, kind)
    stack.sim.script_batch("retrieve", *failures * 5000)
    await_more(stack, "retrieve", 3)
    stack.advance(23 * HOUR)
    await_more(stack, "retrieve", 22)

    (problem,) = report("status", "--check", exit_code=1)["problems"]
    assert "cannot be read" in problem and f"--abandon {batch['id']}" in problem
    assert {job.status() for job in jobs} == {"waiting"}
    stack.advance(3 * HOUR)
    check_given_up(stack, jobs, batch)


def test_a_few_failures_days_later_do_not_throw_paid_results_away(stack):
    worker, jobs, _ = running_batch(stack)
    stack.sim.configure(outage=True)
    await_more(stack, "retrieve")
    worker.close()
    stack.advance(72 * HOUR)
    stack.sim.script_batch("retrieve", *["unavailable"] * 3)
    stack.sim.configure(outage=False, batch_share=1)
    stack.worker()
    assert all(each.batched for each in replies(jobs))
    check_books(stack)


@pytest.mark.slow
def test_an_overdue_batch_that_never_ends_is_given_up(stack):
    stack.sim.configure(batch_cancel_latency=100 * HOUR)
    _, jobs, batch = running_batch(stack, provider={"max_outage": 0})
    stack.advance(26 * HOUR)
    newest("withdrawing")
    stack.advance(2 * HOUR)
    check_given_up(stack, jobs, batch)


@pytest.mark.slow
def test_a_batch_whose_provider_no_worker_has_is_given_up(stack):
    worker, jobs, batch = running_batch(stack)
    worker.close()
    start(stack, providers={"renamed": stack.provider(batch=False)})
    assert not report("status", "--check", exit_code=1)["ok"]
    stack.advance_until(lambda: jobs[0].status() != "waiting", 6 * HOUR)
    check_given_up(stack, jobs, batch)
    await_batches(stack)


@pytest.mark.parametrize("kind", ["openai", pytest.param("anthropic", marks=pytest.mark.slow)])
def test_abandoning_frees_the_holds_with_no_worker_and_a_worker_then_cleans_up(stack, kind):
    worker, jobs, batch = running_batch(stack, kind)
    worker.close()
    assert "not the id of an open" in sluiceway("batches", "--abandon", "x", exit_code=2).stderr
    assert stack.client.usage().held_usd > 0

    for _ in range(2):
        assert "an operator abandoned it" in sluiceway("batches", "--abandon", batch["id"]).stdout
        assert stack.client.usage().held_usd == 0
    stack.worker()
    check_given_up(stack, jobs, batch)
    await_batches(stack)
    assert (stack.sim.batches[0].status, stack.sim.stored) == ("cancelled", [])


@pytest.mark.slow
def test_abandoning_a_batch_that_was_never_created_costs_nothing(stack):
    stack.sim.script_batch("create", *["rate_limit"] * 1000)
    start(stack)
    jobs = submit(stack, 1)
    await_more(stack, "create")
    stack.workers[0].close()  # Or it might be asking again just as the batch is abandoned.
    sluiceway("batches", "--abandon", newest("packing")["id"])
    stack.worker()
    assert not replies(jobs)[0].batched
    check_books(stack)


def test_jobs_go_live_when_uploads_fail_but_not_while_the_whole_provider_is_down(stack):
    stack.sim.configure(outage=True)
    stack.sim.script_batch("upload", *["server", "network"] * 1000)
    start(stack)
    jobs = submit(stack, 1)
    await_more(stack, "upload")
    stack.advance(MAX_OUTAGE)
    await_more(stack, "upload", 3)
    assert jobs[0].info().attempts == 1

    stack.sim.configure(outage=False)
    assert not replies(jobs)[0].batched
    check_books(stack)


@pytest.mark.slow
@both_vendors
def test_jobs_go_live_when_each_creation_fails_in_doubt(stack, kind):
    stack.sim.script_batch("create", *["server"] * 1000)
    start(stack, kind, provider={"max_outage": 1.5 * TIMEOUT})
    jobs = submit(stack, 1)
    time_out_the_creation(stack, 1)
    time_out_the_creation(stack, 2)
    assert [(each.batched, each.attempts) for each in replies(jobs)] == [(False, 3)]
    check_books(stack)


def test_jobs_go_live_when_a_creation_cannot_be_looked_for_and_their_lines_stay_open(stack):
    stack.sim.script_batch("create", "server")
    stack.sim.script_batch("list", *["server"] * 5000)
    start(stack, "anthropic")
    jobs = submit(stack, 1)
    await_more(stack, "list")
    stack.advance(MAX_OUTAGE)
    assert not replies(jobs)[0].batched
    assert stack.client.usage().held_usd > 0

    stack.sim.reset()
    await_batches(stack)
    assert [each.billing for each in jobs[0].attempts()] == ["unsent", "billed"]


@pytest.mark.slow
def test_status_names_a_manager_that_cannot_pack(stack, monkeypatch):
    def problems():
        return json.loads(sluiceway("status", "--json").stdout)["problems"]

    start(stack)
    with monkeypatch.context() as broken:
        broken.setattr(tempfile, "tempdir", str(stack.folder / "missing"))
        jobs = submit(stack, 1)
        wait_until(lambda: "FileNotFoundError" in stack.logs)
        stack.advance(60)
        (problem,) = wait_until(problems, 60)
    assert "The batch manager of main has stopped" in problem
    assert replies(jobs)[0].batched


def test_erase_with_no_worker_says_that_the_provider_still_has_the_texts(stack):
    worker, _, _ = running_batch(stack)
    worker.close()
    assert "The provider still has erased texts" in sluiceway("erase", "--all").stderr
    assert stack.sim.stored
