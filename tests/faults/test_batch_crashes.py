"""A crash or a lost reply at any step of a batch buys nothing twice and loses nothing."""

from collections import Counter

import anthropic
import pytest

from sluiceway.testing.simulator import Raw
from tests.support.batches import (
    await_batches,
    both_vendors,
    check_books,
    queue_up,
    replies,
    start,
    submit,
    time_out_the_creation,
    wait_for_lines,
)
from tests.support.operator import sluiceway
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process


def bought_once_each(stack, count):
    assert list(Counter(each.prompt for each in stack.sim.requests).values()) == [1] * count


@pytest.mark.slow
@pytest.mark.real_workers
@both_vendors
def test_a_worker_is_killed_after_each_step(stack, kind):
    steps = ["upload"] * (kind == "openai") + ["create", "retrieve", "delete"]
    for step in steps:
        stack.sim.script_batch(step, "timeout")  # It is done, and the worker gets no reply.
    worker = start(stack, kind, worker={"lease": 2})
    jobs = queue_up(stack, lambda: submit(stack, 5))
    for step in steps:
        wait_until(lambda step=step: step in stack.sim.batch_operations, 30, step)
        worker.kill()
        worker = stack.worker()
    assert all(each.batched for each in replies(jobs))
    check_books(stack)
    bought_once_each(stack, 5)


@both_vendors
def test_a_batch_whose_reply_was_lost_is_found_and_one_that_never_came_is_sent_again(stack, kind):
    stack.sim.configure(batch_list_lag=600)
    stack.sim.script_batch("create", "network", "bad_gateway")
    start(stack, kind)
    found = submit(stack, 1)
    wait_until(lambda: stack.sim.batch_operations.count("list") >= 4)  # It is not listed yet.
    stack.sim.advance(600)
    assert [each.attempts for each in replies(found)] == [1]
    await_batches(stack)

    stack.sim.configure(batch_list_lag=0)
    sent_again = submit(stack, 1, "Other")
    time_out_the_creation(stack, 2)
    assert [each.attempts for each in replies(sent_again)] == [2]
    check_books(stack)
    bought_once_each(stack, 2)


def test_another_programs_batch_of_the_same_size_is_left_alone(stack):
    params = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "Theirs"}]}
    with anthropic.Anthropic(base_url=stack.sim.root, api_key="k") as other:
        theirs = other.messages.batches.create(requests=[{"custom_id": "x-0", "params": params}])
    stack.sim.script_batch("create", "bad_gateway")
    start(stack, "anthropic")
    jobs = submit(stack, 1)
    time_out_the_creation(stack, 2)  # The first was theirs.
    assert replies(jobs)[0].text.endswith("Ticket 0.")
    wait_until(lambda: stack.sim.stored == [theirs.id])


@pytest.mark.slow
def test_reading_resumes_in_the_middle_and_waiters_are_notified_of_a_large_batch(stack):
    stack.sim.script_batch("results", "cut", *["unavailable"] * 10)
    start(stack)
    jobs = queue_up(stack, lambda: submit(stack, 450))
    query = "SELECT count(*) FROM sluiceway_jobs WHERE finished_at IS NOT NULL"
    wait_until(lambda: stack.sql(query) == [(200,)], 30, "the first half to be kept")
    assert all(each.attempts == 1 for each in replies(jobs))
    check_books(stack)
    bought_once_each(stack, 450)
    assert stack.redis.exists(*(f"celery-task-meta-{job.id}" for job in jobs)) == 450


def test_a_batch_that_has_vanished_is_recorded_as_uncertain_and_that_is_said(stack):
    stack.sim.configure(batch_share=0.5)
    start(stack, provider={"max_outage": 0})
    jobs = queue_up(stack, lambda: submit(stack, 2))
    wait_for_lines(stack, 1)
    held = stack.client.usage().held_usd
    stack.sim.script_batch("results", *[Raw.error(404, "No such thing")] * 20)
    stack.sim.configure(batch_share=1)
    assert [(each.attempts, each.batched) for each in replies(jobs)] == [(2, False)] * 2
    assert stack.client.usage().uncertain_usd == held > 0
    assert " as uncertain" in sluiceway("batches").stdout
    assert "cannot be accounted for" in stack.logs
