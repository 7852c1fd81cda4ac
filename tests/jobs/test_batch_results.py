"""A provider's account of a batch may be late, short or wrong. The ledger still bounds the bill."""

import json
from collections import Counter

import pytest

from sluiceway.testing.simulator.batches import Batches
from tests.support.batches import (
    BATCH_USD,
    LIVE_USD,
    await_batches,
    both_vendors,
    check_books,
    queue_up,
    replies,
    start,
    submit,
    wait_for_lines,
)
from tests.support.waiting import wait_until

DAY = 24 * 3600


class Misreport:
    """Changes what the simulator says of its batches, though not what it runs and bills."""

    def __init__(self):
        self.lines = lambda lines: lines
        self.batch = {}  # Members that replace those of each batch object.

    def apply(self, reply):
        if isinstance(reply, str):
            lines = self.lines([json.loads(line) for line in reply.splitlines()])
            return "".join(json.dumps(line) + "\n" for line in lines)
        if "data" in reply:
            return reply | {"data": [self.apply(each) for each in reply["data"]]}
        return reply | self.batch if "request_counts" in reply else reply


@pytest.fixture
def misreport(monkeypatch):
    misreport, play = Misreport(), Batches._play

    def play_wrongly(self, request, operation, handler, arguments):
        async def handle(*given):
            return misreport.apply(await handler(*given))

        return play(self, request, operation, handle, arguments)

    monkeypatch.setattr(Batches, "_play", play_wrongly)
    return misreport


def check_uncertain(stack, jobs, count):
    """This many lines are uncertain, and their jobs went live instead of into another batch."""
    assert Counter(each.batched for each in replies(jobs)) == Counter(
        {True: len(jobs) - count, False: count}
    )
    await_batches(stack)
    assert len(stack.sim.batches) == 1
    assert sum(job.attempts()[0].billing == "uncertain" for job in jobs) == count
    bill = sum(BATCH_USD if each.batch else LIVE_USD for each in stack.sim.requests if each.usage)
    usage = stack.client.usage()
    assert usage.cost_usd < bill <= usage.cost_usd + usage.uncertain_usd


@both_vendors
def test_lines_that_come_twice_do_not_stand_in_for_missing_ones(stack, misreport, kind):
    misreport.lines = lambda lines: lines[:5] * 2
    start(stack, kind, provider={"max_outage": 0})
    check_uncertain(stack, queue_up(stack, lambda: submit(stack, 10)), 5)


@both_vendors
@pytest.mark.parametrize("counts", [None, {"total": 0, "completed": 0, "failed": 0}])
def test_a_short_output_with_no_counts_is_uncertain(stack, misreport, kind, counts):
    misreport.lines, misreport.batch = lambda lines: lines[1:], {"request_counts": counts}
    start(stack, kind, provider={"max_outage": 0})
    check_uncertain(stack, queue_up(stack, lambda: submit(stack, 3)), 1)


@both_vendors
def test_a_line_that_does_not_say_how_it_ended_is_uncertain(stack, misreport, kind):
    misreport.lines = lambda lines: [*lines[1:], {"custom_id": lines[0]["custom_id"]}]
    misreport.batch = {"request_counts": None}
    start(stack, kind, provider={"max_outage": 0})
    check_uncertain(stack, queue_up(stack, lambda: submit(stack, 2)), 1)


@both_vendors
def test_a_late_output_with_no_counts_is_waited_for(stack, misreport, kind):
    misreport.lines, misreport.batch = lambda lines: [], {"request_counts": None}
    start(stack, kind)
    jobs = queue_up(stack, lambda: submit(stack, 3))
    wait_until(lambda: stack.sim.batch_operations.count("results") >= 2)
    misreport.lines = lambda lines: lines
    assert [(each.attempts, each.batched) for each in replies(jobs)] == [(1, True)] * 3
    check_books(stack)


def test_a_batch_that_failed_after_it_began_is_read(stack, misreport):
    stack.sim.configure(batch_share=0)
    start(stack)
    jobs = queue_up(stack, lambda: submit(stack, 2))
    wait_until(lambda: stack.sim.batches)
    misreport.batch = {"status": "failed", "request_counts": None, "in_progress_at": 1}
    wait_until(lambda: stack.sql("SELECT error FROM sluiceway_batches") != [(None,)])
    stack.sim.configure(batch_share=1)
    assert [(each.attempts, each.batched) for each in replies(jobs)] == [(1, True)] * 2
    check_books(stack)


@both_vendors
@pytest.mark.parametrize("said_by", ["naming", "counting"])
def test_a_line_is_unsent_if_the_provider_says_that_it_never_ran(stack, misreport, kind, said_by):
    if said_by == "naming":
        misreport.batch = {"request_counts": None}
    else:
        misreport.lines = lambda lines: [each for each in lines if "expired" not in str(each)]
    stack.sim.configure(batch_share=0.5)
    start(stack, kind)
    jobs = queue_up(stack, lambda: submit(stack, 4))
    wait_for_lines(stack, 2)
    stack.sim.advance(DAY)
    wait_until(lambda: stack.sim.batches[0].status == "expired")
    stack.sim.configure(batch_share=1)
    assert all(each.batched for each in replies(jobs))
    assert Counter(job.attempts()[0].billing for job in jobs) == {"billed": 2, "unsent": 2}
    check_books(stack)


@both_vendors
def test_lines_that_are_not_ours_and_wild_counts_are_ignored(stack, misreport, kind):
    def with_strays(lines):
        name = lines[0]["custom_id"].partition("-")[0]
        ends = ["9" * 20, "9" * 5000, "7", "00", "\N{ARABIC-INDIC DIGIT ONE}", "-1", ""]
        ids = [*(f"{name}-{end}" for end in ends), "9" * 20, int("9" * 20), None]
        return [*lines, *(line | {"custom_id": each} for each in ids for line in lines), [], 1]

    misreport.lines = with_strays
    misreport.batch = {"request_counts": {"completed": 10**20, "succeeded": 10**20}}
    start(stack, kind)
    jobs = queue_up(stack, lambda: submit(stack, 3))
    assert [each.text for each in replies(jobs)] == [
        f"Simulated answer to: Ticket {n}." for n in range(3)
    ]
    check_books(stack)


def test_an_answer_counts_though_its_line_is_also_listed_as_failed_or_expired(stack, misreport):
    def contradicted(lines):
        errors = [{"code": "batch_expired"}, {"code": "server_error"}]
        others = [line | {"response": None, "error": error} for line in lines for error in errors]
        return [*others, *lines, *others]

    misreport.lines = contradicted
    start(stack)
    assert [each.attempts for each in replies(submit(stack, 1))] == [1]
    check_books(stack)


@both_vendors
def test_a_batch_whose_reply_was_lost_is_found_with_no_metadata_or_counts(stack, misreport, kind):
    misreport.lines = lambda lines: []
    misreport.batch = {"metadata": None, "request_counts": None}
    stack.sim.script_batch("create", "network")
    start(stack, kind, provider={"timeout": 0.5})
    jobs = submit(stack, 1)
    wait_until(lambda: stack.sim.batch_operations.count("results") >= 2)
    misreport.lines = lambda lines: [lines[0] | {"custom_id": "9" * 20}, *lines]
    assert [each.attempts for each in replies(jobs)] == [1]
    check_books(stack)
