"""Jobs that go through a provider's batch API."""

import json
from collections import Counter
from decimal import Decimal

import pytest
from pydantic import BaseModel

from sluiceway import InvalidRequest, JobFailed
from sluiceway.features.batches import packing
from sluiceway.testing.simulator import Answer, Raw, Usage, vector_for
from tests.support.api import Server, says
from tests.support.batches import (
    BATCH_USD,
    LIVE_USD,
    both_vendors,
    check_books,
    queue_up,
    replies,
    start,
    submit,
    submit_due,
    wait_for_batch,
    wait_for_lines,
)
from tests.support.operator import await_state, report, sluiceway
from tests.support.stack import PENNY
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process

DAY = 24 * 3600
DEADLINE, MARGIN = 600, 300  # The tests skip the clock, and so never race these.


class Label(BaseModel):
    spam: bool


def listed(stack):
    return json.loads(sluiceway("batches", "--json").stdout)


def withdraw_for_the_deadline(stack):
    stack.advance(DEADLINE - MARGIN)
    wait_until(lambda: "cancel" in stack.sim.batch_operations, 30, "the batch to be withdrawn")


def await_a_round_of_packing(stack, provider="main"):
    """Wait until the packer has looked at every job that now waits for this provider.

    It comes to a low job last. This one is too dear for a batch, so it goes live and fails there.
    """
    dear = {"priority": "low", "account": "probe", "max_tokens": 10_000, "route": provider}
    (probe,) = queue_up(stack, lambda: submit(stack, 1, "Probe", **dear), [provider])
    await_state(probe, "failed")


@pytest.mark.on_both_databases
def test_jobs_of_two_accounts_share_a_batch_at_half_price(stack):
    stack.sim.configure(batch_latency=DAY / 2)
    start(stack)
    jobs = queue_up(stack, lambda: submit(stack, 3, account="a") + submit(stack, 3, account="b"))
    wait_until(lambda: stack.sim.batches)

    (batch,) = wait_until(lambda: [each for each in listed(stack) if each["state"] == "running"])
    assert (batch["provider_id"], batch["lines"]) == (stack.sim.batches[0].id, 6)
    assert Decimal(batch["held_usd"]) == stack.client.usage().held_usd > 0
    info = jobs[0].info()
    assert (info.state, info.waiting.reason) == ("waiting", "batch")
    assert stack.sql("SELECT id FROM sluiceway_jobs WHERE lease IS NOT NULL") == []

    stack.sim.advance(DAY / 2)
    for number, reply in enumerate(replies(jobs)):
        assert reply.text.endswith(f"Ticket {number % 3}.")
        assert (reply.batched, reply.source, reply.cost_usd) == (True, "provider", BATCH_USD)
    (attempt,) = jobs[0].attempts()
    assert (attempt.batch, attempt.price["tier"]) == (batch["id"], "batch")
    check_books(stack)
    assert "$0.000033" in sluiceway("batches").stdout
    assert batch["id"] in (shown := sluiceway("show", jobs[0].id).stdout) and "batched" in shown
    usage = json.loads(sluiceway("usage", "--json").stdout)
    assert (usage["batched_calls"], Decimal(usage["batch_saved_usd"])) == (6, 6 * BATCH_USD)
    assert "6 calls went through batches, which saved $0.000033" in sluiceway("usage").output


def test_a_deadline_that_no_date_can_hold_does_not_break_the_listing(stack):
    start(stack)
    (reply,) = replies(submit(stack, 1, deadline=1e12))
    assert reply.batched
    assert [each["lines"] for each in listed(stack)] == [1]


def test_the_responses_api_is_batched_too(stack):
    start(stack, provider={"api": "responses"})
    assert replies(submit(stack, 1, schema=Label))[0].batched
    assert stack.sim.batches[0].endpoint == "/v1/responses"
    check_books(stack)


def test_embeddings_are_batched_and_a_refused_text_is_found_live(stack):
    stack.sim.configure(usage=None, dimensions=8)
    stack.sim.on("REFUSED", "bad_request")
    start(stack, provider={"api": "embeddings", "price": {"input": 1}})
    texts = [f"Text {number}" for number in range(300)]

    embedded = stack.client.embed(texts, batch=True, timeout=60)

    assert embedded.vectors == [vector_for(text, 8) for text in texts]
    assert all(each.batch for each in stack.sim.requests)
    assert embedded.cost_usd == Decimal(embedded.input_tokens) / 10**6 / 2 > 0
    with pytest.raises(JobFailed) as caught:
        stack.client.embed(["a", "REFUSED", "c"], batch=True, timeout=60)
    assert caught.value.vectors == [vector_for("a", 8), None, vector_for("c", 8)]
    assert sum(each.size for each in stack.sim.batches) == 3


def test_identical_jobs_buy_one_line_and_the_cache_and_a_replay_answer_first(stack):
    start(stack)
    same = queue_up(stack, lambda: [stack.client.submit("Hi", batch=True, run="r") for _ in "abc"])
    assert Counter(reply.source for reply in replies(same)) == {"provider": 1, "shared": 2}
    assert stack.client.submit("Hi", batch=True).result(20).source == "cache"
    assert stack.client.submit("Hi", batch=True, replay="r").result(20).source == "replay"
    assert len(stack.sim.requests) == 1
    check_books(stack)


def test_a_job_goes_live_with_no_batch_api_or_no_time_and_cannot_stream(stack):
    providers = {"main": stack.provider(), "plain": stack.provider(kind="compatible")}
    start(stack, batches={"margin": 900}, providers=providers)
    jobs = submit(stack, 1, route="plain") + submit(stack, 1, route="main", deadline=600)
    assert [(each.batched, each.cost_usd) for each in replies(jobs)] == [(False, LIVE_USD)] * 2
    with pytest.raises(InvalidRequest, match="stream"):
        stack.client.submit("Hi", batch=True, stream=True)


@both_vendors
def test_a_line_that_fails_goes_through_the_usual_recovery(stack, kind):
    stack.sim.on("flaky", "server", "ok")
    stack.sim.on("sloppy", Answer("not JSON"), Answer(data={"spam": True}))
    stack.sim.on("rude", "refusal")
    stack.sim.on("wrong", "bad_request")
    start(stack, kind)
    flaky, sloppy, rude, wrong = (
        stack.client.submit(prompt, batch=True, **fields)
        for prompt, fields in {
            "flaky": {},
            "sloppy": {"schema": Label},
            "rude": {"fallback": "Sorry"},
            "wrong": {},
        }.items()
    )
    assert [(each.attempts, each.batched) for each in replies([flaky, sloppy])] == [(2, True)] * 2
    assert "cannot be used" in json.dumps(sloppy.attempts()[1].request)
    reply = rude.result(20)
    assert (reply.text, reply.cause, reply.cost_usd) == ("Sorry", "refusal", BATCH_USD)
    with pytest.raises(JobFailed) as caught:
        wrong.result(20)
    assert (caught.value.kind, len(wrong.attempts())) == ("bad_request", 1)
    check_books(stack)


@both_vendors
def test_an_expired_batch_keeps_what_it_finished(stack, kind):
    stack.sim.configure(batch_share=0.6)
    start(stack, kind)
    jobs = queue_up(stack, lambda: submit(stack, 10))
    wait_for_lines(stack, 6)
    stack.sim.advance(DAY)
    wait_until(lambda: stack.sim.batches[0].status == "expired")
    stack.sim.configure(batch_share=1)
    assert Counter(each.attempts for each in replies(jobs)) == {1: 6, 2: 4}
    assert stack.client.usage().cost_usd == 10 * BATCH_USD
    check_books(stack)


@both_vendors
def test_a_deadline_withdraws_its_own_batch_and_no_other(stack, kind):
    stack.sim.configure(batch_share=0.6)
    start(stack, kind, batches={"margin": MARGIN})
    jobs = queue_up(stack, lambda: submit_due(stack, 10, DEADLINE) + submit(stack, 5, "Later"))
    wait_for_lines(stack, 9)
    withdraw_for_the_deadline(stack)
    assert Counter(each.batched for each in replies(jobs[:10])) == {True: 6, False: 4}
    assert sorted((each.size, each.status) for each in stack.sim.batches) == [
        (5, "in_progress"),
        (10, "cancelled"),
    ]
    stack.sim.configure(batch_share=1)
    assert all(each.batched for each in replies(jobs[10:]))
    assert stack.sim.totals.billed_calls == 15
    check_books(stack)


def test_when_the_provider_is_slow_to_withdraw_the_deadline_is_met_and_both_are_recorded(stack):
    stack.sim.configure(batch_share=0.6, batch_cancel_latency=600)
    start(stack, batches={"margin": MARGIN})
    jobs = queue_up(stack, lambda: submit_due(stack, 5, DEADLINE))
    wait_for_lines(stack, 3)
    withdraw_for_the_deadline(stack)
    stack.advance(MARGIN * 2 / 3)
    assert not any(each.batched for each in replies(jobs))
    assert stack.client.usage().held_usd > 0
    stack.sim.advance(600)
    check_books(stack)
    costs = Counter(job.info().cost_usd for job in jobs)
    assert costs == {LIVE_USD + BATCH_USD: 3, LIVE_USD: 2}


def test_a_line_that_is_recorded_during_its_jobs_live_call_counts_in_the_jobs_cost(stack):
    stack.sim.configure(batch_share=0.5, batch_cancel_latency=600, latency=1.5)
    start(stack, batches={"margin": MARGIN})
    jobs = queue_up(stack, lambda: submit_due(stack, 2, DEADLINE))
    wait_for_lines(stack, 1)
    withdraw_for_the_deadline(stack)
    stack.advance(MARGIN * 2 / 3)
    wait_until(lambda: stack.sim.totals.in_flight == 2, 30, "the live calls")
    stack.sim.advance(600)
    replies(jobs)
    check_books(stack)
    assert sorted(job.info().cost_usd for job in jobs) == [LIVE_USD, LIVE_USD + BATCH_USD]


def test_cancelled_jobs_withdraw_their_batch_and_what_ran_is_recorded(stack):
    stack.sim.configure(batch_share=0.5)
    start(stack)
    jobs = queue_up(stack, lambda: submit(stack, 4))
    wait_for_lines(stack, 2)
    assert all(job.cancel() for job in jobs)
    check_books(stack)
    assert (stack.sim.batches[0].status, stack.sim.totals.billed_calls) == ("cancelled", 2)


def test_erase_reaches_the_providers_files_and_the_others_keep_their_discount(stack):
    stack.sim.configure(batch_share=0, batch_cancel_latency=600)
    start(stack)
    jobs = queue_up(stack, lambda: submit(stack, 1, "Secret", account="gone") + submit(stack, 2))
    wait_until(lambda: stack.sim.batches)
    (kept_at_first,) = stack.sim.stored
    assert "still has erased texts in 1" in sluiceway("erase", "--account", "gone").stderr
    wait_until(lambda: stack.sim.batches[0].status == "cancelling")
    stack.sim.advance(600)
    wait_until(lambda: kept_at_first not in stack.sim.stored)
    stack.sim.configure(batch_share=1)
    assert all(each.batched for each in replies(jobs[1:]))
    check_books(stack)
    assert "Secret" not in str(stack.sql("SELECT * FROM sluiceway_attempts"))


def test_holds_stay_within_the_share_in_fair_order_while_live_jobs_go_on(stack):
    stack.sim.configure(batch_share=0, usage=Usage(0, 1))
    start(stack, provider=PENNY, budget={"daily_usd": "0.04"})  # A line holds half a cent.
    jobs = queue_up(stack, lambda: submit(stack, 8, account="a") + submit(stack, 2, account="b"))
    wait_until(lambda: stack.sim.batches)
    assert not stack.client.submit("Live").result(20).batched
    await_a_round_of_packing(stack)
    held = {name: each.held_usd for name, each in stack.client.usage(by="account").items()}
    assert held == {"a": Decimal("0.01"), "b": Decimal("0.01"), "default": 0}
    stack.sim.configure(batch_share=1)
    assert all(each.batched for each in replies(jobs))
    assert max(each.size for each in stack.sim.batches) == 4


def test_an_account_that_has_used_its_share_does_not_hide_the_jobs_behind_it(stack, monkeypatch):
    monkeypatch.setattr(packing, "READ_AT_ONCE", 3)
    stack.sim.configure(batch_share=0)
    start(stack, provider=PENNY, budget={"accounts": {"a": {"daily_usd": "0.02"}}})

    def both():
        return submit(stack, 8, account="a") + submit(stack, 1, account="b", priority="low")

    queue_up(stack, both)
    wait_until(lambda: sum(each.size for each in stack.sim.batches) == 3)
    held = {name: each.held_usd for name, each in stack.client.usage(by="account").items()}
    assert held == {"a": Decimal("0.01"), "b": Decimal("0.005")}


def test_the_batches_of_two_providers_keep_to_one_share(stack):
    stack.sim.configure(batch_share=0)
    providers = {name: stack.provider(**PENNY) for name in ("main", "other")}
    start(stack, providers=providers, budget={"daily_usd": "0.04"})

    def on_both():
        return [job for name in providers for job in submit(stack, 6, name, route=name)]

    queue_up(stack, on_both, providers)
    wait_until(lambda: stack.sim.batches)
    for name in providers:
        await_a_round_of_packing(stack, name)
    assert stack.client.usage().held_usd == Decimal("0.02")


def test_jobs_leave_a_provider_that_fails_over_or_has_lost_its_batch_api(stack):
    providers = {"main": stack.provider(), "spare": stack.provider(kind="compatible")}
    settings = {"providers": providers, "routes": {"default": ["main", "spare"]}}
    worker = start(stack, **settings)
    sluiceway("pause", "main")
    (moved,) = wait_for_batch(stack, submit(stack, 1))
    sluiceway("pause", "main", "--failover")
    assert moved.result(20).provider == "spare"

    sluiceway("pause", "main")
    (left,) = wait_for_batch(stack, submit(stack, 1, "Left"))
    worker.close()
    providers["main"]["batch"] = False
    start(stack, **settings)
    sluiceway("resume", "main")
    assert (left.result(20).provider, stack.sim.batches) == ("main", [])


@pytest.mark.slow
def test_a_pause_does_not_strand_a_job_that_was_taken_out_of_its_batch(stack):
    start(stack, worker={"lease": 2})
    sluiceway("pause", "--account", "a")
    (job,) = submit(stack, 1, account="a")
    await_state(job, "waiting")
    # As if a worker had died while it looked at the job's deadline.
    died = "line = 'batch:main+over', turn = NULL, state = 'running', lease = 'x', lease_until = 1"
    stack.sql(f"UPDATE sluiceway_jobs SET {died}, published_at = NULL")
    await_state(job, "waiting")
    sluiceway("resume", "--account", "a")
    assert job.result(20).batched


def test_jobs_that_keep_falling_due_do_not_stop_the_packing_of_others(stack):
    start(stack, batches={"margin": MARGIN})
    sluiceway("pause", "main")
    due, other = wait_for_batch(stack, submit(stack, 2))
    # The database ignores each attempt to send this job live, so it is due in every tick.
    stack.sql("CREATE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'")
    stack.sql(
        "CREATE TRIGGER skip BEFORE UPDATE ON sluiceway_jobs FOR EACH ROW "
        "WHEN (OLD.deadline_at IS NOT NULL) EXECUTE FUNCTION skip()"
    )
    deadline = stack.now() + MARGIN
    stack.sql("UPDATE sluiceway_jobs SET deadline_at = :at WHERE id = :id", at=deadline, id=due.id)
    sluiceway("resume", "main")

    assert other.result(60).batched
    assert due.status() == "waiting"


def test_a_spent_budget_fails_the_rest_and_is_never_passed(stack):
    stack.sim.configure(usage=Usage(0, 1000))
    start(stack, provider=PENNY, budget={"daily_usd": "0.022"})
    jobs = submit(stack, 6)
    wait_until(lambda: all(job.info().finished_at for job in jobs), 30)
    assert Counter(job.info().error for job in jobs) == {None: 4, "budget": 2}
    assert stack.client.usage().cost_usd == Decimal("0.02")


@pytest.mark.parametrize(
    ("kind", "limit"),
    [("openai", {"batch_enqueued_tokens": 40}), ("anthropic", {"batch_max_bytes": 500})],
)
@pytest.mark.slow
def test_a_batch_that_is_too_large_is_split(stack, kind, limit):
    stack.sim.configure(**limit)
    start(stack, kind)
    assert all(each.batched for each in replies(queue_up(stack, lambda: submit(stack, 8))))
    assert "refused" in {each["state"] for each in listed(stack)}
    check_books(stack)


def test_batches_keep_to_the_enqueued_tokens_that_are_set(stack):
    start(stack, provider={"batch_tokens": 250})
    jobs = queue_up(stack, lambda: submit(stack, 4, "word " * 80))
    assert all(each.attempts == 1 for each in replies(jobs))
    assert [each.size for each in stack.sim.batches] == [2, 2]


def test_a_refusal_that_may_pass_is_waited_out_and_one_that_lasts_sends_jobs_live(stack):
    stack.sim.script_batch("upload", "unavailable")
    stack.sim.script_batch("create", "rate_limit", "rate_limit")
    start(stack, provider={"max_outage": 0})
    (reply,) = replies(submit(stack, 1))
    assert (reply.batched, reply.attempts) == (True, 1)
    stack.sim.script_batch("create", *[Raw.error(404, "No batches here")] * 100)
    assert not replies(submit(stack, 1, "Other"))[0].batched
    check_books(stack)
    assert "No batches here" in sluiceway("batches").stdout


def test_an_open_batch_is_read_and_priced_as_it_was_packed(stack):
    def providers(chat, vectors):
        vectors = stack.provider(api="embeddings", **vectors)
        return {"main": stack.provider(**chat), "vectors": vectors}

    stack.sim.configure(batch_share=0, dimensions=8)
    worker = start(stack, providers=providers({}, {"model": "old"}))
    jobs = [*submit(stack, 1), stack.client.submit(texts=["Text"], batch=True)]
    wait_until(lambda: [each["state"] for each in listed(stack)] == ["running"] * 2)
    worker.close()
    dearer = {"model": "new", "price": {"input": 50, "output": 50}}
    start(stack, providers=providers(dearer | {"api": "responses"}, dearer))
    stack.sim.configure(batch_share=1)

    chat, embedded = replies(jobs)
    assert (chat.text, chat.cost_usd) == ("Simulated answer to: Ticket 0.", BATCH_USD)
    assert (embedded.model, embedded.vectors) == ("old", [vector_for("Text", 8)])
    assert embedded.cost_usd == embedded.input_tokens * Decimal("0.05") / 10**6 > 0
    assert len(stack.sim.requests) == 2


def test_status_names_a_batch_whose_provider_is_gone_and_one_with_batch_off_collects_it(stack):
    stack.sim.configure(batch_share=0)
    worker = start(stack)
    kept, cancelled, late = queue_up(stack, lambda: submit(stack, 3))
    (batch,) = wait_until(lambda: [each for each in listed(stack) if each["state"] == "running"])
    worker.close()

    worker = start(stack, providers={"renamed": stack.provider()})
    (problem,) = report("status", "--check", exit_code=1)["problems"]
    assert batch["id"] in problem and "the provider main" in problem
    assert cancelled.cancel()
    stack.sql("UPDATE sluiceway_jobs SET deadline_at = 1 WHERE id = :id", id=late.id)
    await_state(late, "failed")
    assert (late.info().error, cancelled.status()) == ("deadline", "cancelled")
    worker.close()

    start(stack, provider={"batch": False})
    assert report("status", "--check")["ok"]
    stack.sim.configure(batch_share=1)
    assert [each.batched for each in replies([kept, *submit(stack, 1, "New")])] == [True, False]
    check_books(stack)


@pytest.mark.slow
def test_a_batch_that_waits_out_a_refusal_is_not_bought_after_a_cancel_or_a_pause(stack):
    def await_refusal(lines):
        def is_refused():
            newest = listed(stack)[:1]
            return any(b["lines"] == lines and b["problem"] for b in newest)

        wait_until(is_refused, 30, f"a batch of {lines} to be refused")

    def await_withdrawal():
        wait_until(lambda: {each["state"] for each in listed(stack)} == {"withdrawn"})

    stack.sim.script_batch("create", *["rate_limit"] * 1000)
    start(stack)
    jobs = queue_up(stack, lambda: submit(stack, 2) + submit(stack, 1, "Other", account="a"))
    await_refusal(3)
    jobs[0].cancel()
    await_refusal(2)
    sluiceway("pause", "--account", "a")
    await_refusal(1)
    sluiceway("pause", "main")
    await_withdrawal()
    assert stack.client.usage().held_usd == 0

    stack.sim.reset()
    sluiceway("resume", "--account", "a")
    sluiceway("resume", "main")
    assert all(each.batched for each in replies(jobs[1:]))
    assert sorted(each.prompt for each in stack.sim.requests) == ["Other 0.", "Ticket 1."]
    check_books(stack)


@pytest.mark.slow
def test_an_http_caller_asks_for_a_batch_by_a_header(stack):
    start(stack)

    status, _ = Server(stack).call(
        "/v1/chat/completions", says("No hurry"), headers={"X-Sluiceway-Batch": "true"}
    )

    assert (status, stack.client.usage().cost_usd) == (200, BATCH_USD)
