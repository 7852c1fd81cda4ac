"""A provider's account of a batch may be late, short or wrong. The ledger still bounds the bill."""

import asyncio
import json
import uuid
from collections import Counter

import pytest

from sluiceway import JobFailed
from sluiceway.providers.openai.batches import OpenAIBatches
from sluiceway.testing.simulator import vector_for
from sluiceway.testing.simulator.batches import Batches
from tests.support.batches import (
    BATCH_USD,
    LIVE_USD,
    TIMEOUT,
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

pytestmark = pytest.mark.in_process

DAY = 24 * 3600


@pytest.fixture(scope="module")
def stack(shared_stack):
    """A hasty provider gives up on missing lines at its second look."""
    providers = {"vectors": shared_stack.provider(api="embeddings")}
    for kind in ("openai", "anthropic"):
        providers[kind] = shared_stack.provider(kind=kind, timeout=TIMEOUT)
        providers[f"hasty-{kind}"] = shared_stack.provider(kind=kind, max_outage=0)
    start(shared_stack, providers=providers, cache={"enabled": False})
    return shared_stack


@pytest.fixture(autouse=True)
def account(stack):
    """The test's own, so that its spend is all that the simulator has billed since its reset."""
    stack.sim.reset()
    stack.sim.configure(batch_share=1, dimensions=8)
    yield uuid.uuid4().hex
    await_batches(stack)


class Misreport:
    """Changes what the simulator says of its batches, though not what it runs and bills."""

    def __init__(self):
        self.lines = lambda lines: lines
        self.batch = {}  # Members that replace those of each batch object.
        self.is_stalled, self.downloads = False, 0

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
            misreport.downloads += operation == "results"
            while operation == "results" and misreport.is_stalled:  # noqa: ASYNC110 - Two threads.
                await asyncio.sleep(0.01)
            return misreport.apply(await handler(*given))

        return play(self, request, operation, handle, arguments)

    monkeypatch.setattr(Batches, "_play", play_wrongly)
    return misreport


def in_one_batch(stack, count, route, account):
    return queue_up(stack, lambda: submit(stack, count, route=route, account=account), [route])


def check_uncertain(stack, account, jobs, count):
    """This many lines are uncertain, and their jobs went live instead of into another batch."""
    assert Counter(each.batched for each in replies(jobs)) == Counter(
        {True: len(jobs) - count, False: count}
    )
    await_batches(stack)
    assert len(stack.sim.batches) == 1
    assert sum(job.attempts()[0].billing == "uncertain" for job in jobs) == count
    bill = sum(BATCH_USD if each.batch else LIVE_USD for each in stack.sim.requests if each.usage)
    usage = stack.client.usage(account=account)
    assert usage.cost_usd < bill <= usage.cost_usd + usage.uncertain_usd


@both_vendors
def test_lines_that_come_twice_do_not_stand_in_for_missing_ones(stack, account, misreport, kind):
    misreport.lines = lambda lines: lines[:5] * 2
    check_uncertain(stack, account, in_one_batch(stack, 10, f"hasty-{kind}", account), 5)


@pytest.mark.parametrize(
    ("kind", "counts"),
    [("anthropic", None), ("openai", None), ("openai", {"total": 3, "completed": 2, "failed": 0})],
)
def test_a_short_output_is_uncertain(stack, account, misreport, kind, counts):
    misreport.lines, misreport.batch = lambda lines: lines[1:], {"request_counts": counts}
    check_uncertain(stack, account, in_one_batch(stack, 3, f"hasty-{kind}", account), 1)


@both_vendors
def test_a_line_that_does_not_say_how_it_ended_is_uncertain(stack, account, misreport, kind):
    misreport.lines = lambda lines: [*lines[1:], {"custom_id": lines[0]["custom_id"]}]
    misreport.batch = {"request_counts": None}
    check_uncertain(stack, account, in_one_batch(stack, 2, f"hasty-{kind}", account), 1)


@both_vendors
def test_a_late_output_with_no_counts_is_waited_for(stack, account, misreport, kind):
    misreport.lines, misreport.batch = lambda lines: [], {"request_counts": None}
    jobs = in_one_batch(stack, 3, kind, account)
    wait_until(lambda: stack.sim.batch_operations.count("results") >= 2)
    misreport.lines = lambda lines: lines
    assert [(each.attempts, each.batched) for each in replies(jobs)] == [(1, True)] * 3
    check_books(stack, account)


def test_a_batch_that_failed_after_it_began_is_read(stack, account, misreport):
    stack.sim.configure(batch_share=0)
    jobs = in_one_batch(stack, 2, "openai", account)
    wait_until(lambda: stack.sim.batches)
    misreport.batch = {"status": "failed", "request_counts": None, "in_progress_at": 1}
    wait_until(
        lambda: stack.sql("SELECT id FROM sluiceway_batches WHERE error LIKE '%lack 2 of its 2%'")
    )
    stack.sim.configure(batch_share=1)
    assert [(each.attempts, each.batched) for each in replies(jobs)] == [(1, True)] * 2
    check_books(stack, account)


@both_vendors
@pytest.mark.parametrize("said_by", ["naming", "counting"])
def test_a_line_is_unsent_if_the_provider_says_that_it_never_ran(
    stack, account, misreport, kind, said_by
):
    if said_by == "naming":
        misreport.batch = {"request_counts": None}
    else:
        misreport.lines = lambda lines: [each for each in lines if "expired" not in str(each)]
    stack.sim.configure(batch_share=0.5)
    jobs = in_one_batch(stack, 4, kind, account)
    wait_for_lines(stack, 2)
    stack.sim.advance(DAY)
    wait_until(lambda: stack.sim.batches[0].status == "expired")
    stack.sim.configure(batch_share=1)
    assert all(each.batched for each in replies(jobs))
    assert Counter(job.attempts()[0].billing for job in jobs) == {"billed": 2, "unsent": 2}
    check_books(stack, account)


@both_vendors
def test_lines_that_are_not_ours_and_wild_counts_are_ignored(stack, account, misreport, kind):
    def with_strays(lines):
        name = lines[0]["custom_id"].partition("-")[0]
        ends = ["9" * 20, "9" * 5000, "7", "00", "\N{ARABIC-INDIC DIGIT ONE}", "-1", ""]
        ids = [*(f"{name}-{end}" for end in ends), "9" * 20, int("9" * 20), None]
        return [*lines, *(line | {"custom_id": each} for each in ids for line in lines), [], 1]

    misreport.lines = with_strays
    misreport.batch = {"request_counts": {"completed": 10**20, "succeeded": 10**20}}
    jobs = in_one_batch(stack, 3, kind, account)
    assert [each.text for each in replies(jobs)] == [
        f"Simulated answer to: Ticket {n}." for n in range(3)
    ]
    check_books(stack, account)


def test_an_answer_counts_though_its_line_is_also_listed_as_failed_or_expired(
    stack, account, misreport
):
    def contradicted(lines):
        errors = [{"code": "batch_expired"}, {"code": "server_error"}]
        others = [line | {"response": None, "error": error} for line in lines for error in errors]
        return [*others, *lines, *others]

    misreport.lines = contradicted
    assert [
        each.attempts for each in replies(submit(stack, 1, route="openai", account=account))
    ] == [1]
    check_books(stack, account)


@both_vendors
def test_a_batch_whose_reply_was_lost_is_found_with_no_metadata_or_counts(
    stack, account, misreport, kind
):
    misreport.lines = lambda lines: []
    misreport.batch = {"metadata": None, "request_counts": None}
    stack.sim.script_batch("create", "network")
    jobs = submit(stack, 1, route=kind, account=account)
    wait_until(lambda: misreport.downloads or stack.sim.batch_operations.count("list") > 2)
    stack.advance(TIMEOUT + 1)
    before = misreport.downloads
    wait_until(lambda: misreport.downloads >= before + 3)
    misreport.lines = lambda lines: [lines[0] | {"custom_id": "9" * 20}, *lines]
    assert [each.attempts for each in replies(jobs)] == [1]
    check_books(stack, account)


def test_a_text_whose_vector_is_not_finite_fails_alone(stack, misreport):
    def overflow(lines):
        for line in lines:
            line["response"]["body"]["data"][0]["embedding"] = [float("nan")] * 8
        return lines

    misreport.lines = overflow
    some, alone = (stack.client.submit(texts=each, batch=True) for each in (["a", "b"], ["c"]))

    reply = some.result(60)
    assert (reply.vectors, reply.batched) == ([None, vector_for("b", 8)], True)
    assert (reply.degraded, reply.cause) == (True, "invalid_response")
    with pytest.raises(JobFailed, match="not finite"):
        alone.result(60)
    assert len(stack.sim.requests) == 2


@pytest.mark.slow
def test_batches_that_end_together_are_downloaded_four_at_a_time(
    stack, account, misreport, monkeypatch
):
    def await_answers_in(count):
        query = "SELECT count(*) FROM sluiceway_batches WHERE done > 0 AND ended_at IS NULL"
        wait_until(lambda: stack.sql(query) == [(count,)], 30, f"{count} batches to be seen ended")

    monkeypatch.setattr(OpenAIBatches, "max_lines", 1)
    misreport.is_stalled = True
    jobs = submit(stack, 5, route="openai", account=account)
    await_answers_in(5)
    # While one more is packed, sent and polled, the fifth has had time to begin its download.
    jobs += submit(stack, 1, "Later", route="openai", account=account)
    await_answers_in(6)

    assert misreport.downloads == 4
    misreport.is_stalled = False
    assert all(reply.batched for reply in replies(jobs))
    check_books(stack, account)
