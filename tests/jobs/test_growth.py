"""Each text is stored once, and `delete_after_days` deletes jobs but keeps their sums."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from sluiceway import JobFailed, JobNotFound
from sluiceway.tasks import embed, generate, periodic
from sluiceway.testing.simulator import Answer
from tests.support import batches
from tests.support.operator import await_state, report
from tests.support.stack import PENNY
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.in_process, pytest.mark.on_both_databases]

QUESTION = 'Question with "quotes", a \\, a \0 and a 🌊.\n' + "Why so long? " * 20
ANSWER = 'Answer with "quotes".\n' + "It just is. " * 20
ZONE = "Asia/Kathmandu"
A_MOMENT = 1e-6  # Of a day.


def copies(stack, text):
    tables = ("sluiceway_jobs", "sluiceway_attempts")
    rows = [row for table in tables for row in stack.sql(f"SELECT * FROM {table}")]
    return sum(str(value).count(text) for row in rows for value in row)


def count(stack, table):
    return stack.sql(f"SELECT count(*) FROM sluiceway_{table}")[0][0]


def prune(stack, until_left):
    """Send beat's task again and again, so that some overlap, until so many jobs are left."""

    def is_done():
        periodic.prune.delay()
        return count(stack, "jobs") <= until_left

    wait_until(is_done, 30, "the jobs to be deleted")


def test_a_text_is_stored_once_and_attempts_give_what_was_sent(stack):
    kinds = {"chat": {}, "responses": {"api": "responses"}, "anthropic": {"kind": "anthropic"}}
    providers = {name: stack.provider(**more) for name, more in kinds.items()}
    client = stack.start(providers=providers | {"vectors": stack.provider(api="embeddings")})
    stack.sim.configure(default=Answer(ANSWER), usage=None)
    stack.sim.on("Again", "server", Answer(ANSWER))

    jobs = []
    for route, prompt in (*((name, QUESTION) for name in kinds), ("chat", f"Again {QUESTION}")):
        jobs.append(client.submit(prompt, route=route))
        assert jobs[-1].result(30).text == ANSWER
    embedding = embed.delay([QUESTION, "Short"])
    embedding.get(timeout=30)

    attempts = [each for job in (*jobs, client.job(embedding.id)) for each in job.attempts()]
    assert [each.request for each in attempts] == [each.body for each in stack.sim.requests]
    chat, responses, anthropic = (each.response for each in attempts[:3])
    assert chat["choices"][0]["message"]["content"] == ANSWER
    assert responses["output"][-1]["content"][0]["text"] == ANSWER
    assert anthropic["content"][0]["text"] == ANSWER
    assert (copies(stack, "Question with"), copies(stack, "Answer with")) == (5, 4)

    assert report("erase", "--all") == {"erased": 5}
    assert (copies(stack, "Question with"), copies(stack, "Answer with")) == (0, 0)
    assert {(each.request, each.response) for each in jobs[3].attempts()} == {(None, None)}


def test_usage_is_the_same_after_old_jobs_are_deleted(stack):
    client = stack.start(delete_after_days=2, budget={"timezone": ZONE})
    stack.sim.on("Flaky", Answer(damage="drop"), "ok")
    stack.sim.on("Refused", "refusal")
    days = []
    for day in range(3):
        days.append([])
        for prompt, names in (
            ("Plain", {}),
            ("Plain", {}),  # From the cache, which is a saving.
            ("Flaky", {"account": "acme", "run": "night", "prompt_version": "2"}),
            ("Refused", {"account": "acme", "entity": "ada", "key": f"key {day}"}),
        ):
            days[day].append(client.submit(f"{prompt} {day}", **names))
            await_state(days[day][-1], "succeeded", "failed")
    unfinished = generate.apply_async(["Later"], countdown=3600)
    today = datetime.now(ZoneInfo(ZONE)).date()
    noon = datetime.fromisoformat(f"{today} 12:00").replace(tzinfo=ZoneInfo(ZONE)).timestamp()
    for age, jobs in ((40, [*days[0], unfinished]), (5, days[1])):
        for job in jobs:
            then = {"id": job.id, "at": noon - age * 86_400}
            stack.sql(
                "UPDATE sluiceway_jobs SET created_at = :at, finished_at = finished_at * 0 + :at"
                " WHERE id = :id",
                **then,
            )
            stack.sql(
                "UPDATE sluiceway_attempts SET started_at = :at, day = :day WHERE job_id = :id",
                day=str(today - timedelta(age)),
                **then,
            )

    def sums():
        surviving = ("day", "account", "run", "provider", "model", "prompt_version")
        ages = ((41, 40), (40, 39), (39, 5), (5, 4), (5, -1))
        spans = [[today - timedelta(age) for age in span] for span in ages]
        return (
            [client.usage(by=by) for by in (None, surviving, *surviving)],
            [client.usage(*span, by="account") for span in spans],
            [client.usage(account="acme"), client.usage(run="night")],
        )

    before, total = sums(), client.usage()
    assert min(total.cost_usd, total.uncertain_usd, total.saved_usd) > 0

    prune(stack, until_left=5)

    assert sums() == before
    assert {job.id for job in client.jobs()} == {job.id for job in (*days[2], unfinished)}
    assert count(stack, "attempts") == sum(len(job.attempts()) for job in days[2])
    by_entity = client.usage(by="entity")
    assert (by_entity["ada"].calls, by_entity[None].calls) == (1, total.calls - 1)
    with pytest.raises(JobNotFound):
        client.job(days[0][0].id)
    assert not stack.redis.keys(f"*{days[0][0].id}*")
    assert "Traceback" not in stack.logs


def test_no_budget_gets_money_back(stack):
    caps = {"daily_usd": "0.02", "monthly_usd": "0.02"}
    stack.sim.configure(use_whole_cap=True, usage=None)
    client = stack.start(PENNY, delete_after_days=A_MOMENT, budget=caps)
    for prompt in ("One", "Two"):  # Apart, so that the second is added to a total that exists.
        generate.delay(prompt, run="night")
        prune(stack, until_left=0)
    right = stack.sql("SELECT period, scope, spent FROM sluiceway_budgets ORDER BY 1, 2")
    stack.sql("UPDATE sluiceway_budgets SET spent = 7 WHERE scope = 'overall'")

    periodic.reset_budgets.delay()

    wait_until(lambda: stack.logs.count("Corrected the budget") >= 2)
    assert stack.sql("SELECT period, scope, spent FROM sluiceway_budgets ORDER BY 1, 2") == right
    assert {spent for *_, spent in right} == {20_000_000}
    assert (client.usage().calls, count(stack, "totals")) == (2, 1)


def test_a_cancelled_job_stays_until_its_batch_is_booked(stack):
    stack.sim.configure(batch_latency=3600)
    batches.start(stack, delete_after_days=A_MOMENT)
    cancelled, waiting = batches.queue_up(stack, lambda: batches.submit(stack, 2, QUESTION))
    wait_until(lambda: stack.sim.batches)
    assert cancelled.cancel()
    with pytest.raises(JobFailed, match="cancelled"):
        cancelled.result(30)
    stack.client.submit("Live").result(30)

    prune(stack, until_left=2)

    assert {job.id for job in stack.client.jobs()} == {cancelled.id, waiting.id}
    stack.sim.advance(3600)
    prune(stack, until_left=0)
    batches.check_books(stack)
    assert stack.client.usage().batched_calls == 2
    wait_until(lambda: periodic.prune.delay() and count(stack, "batches") == 0)


def _stop_after_each_batch():
    periodic.PRUNE_S = 0


@pytest.mark.real_workers
def test_one_beat_deletes_more_than_its_task_has_time_for(stack):
    stack.configure(delete_after_days=A_MOMENT)
    stack.sql(
        "INSERT INTO sluiceway_jobs (id, state, scope, priority, account, run, route, fingerprint,"
        " line, created_at, finished_at, input_estimate, source)"
        " WITH RECURSIVE numbers(n) AS (SELECT 1 UNION SELECT n + 1 FROM numbers WHERE n < 1100)"
        " SELECT n, 'succeeded', '', 1, 'old', '', '', '', '', n, n, 0, 'provider' FROM numbers"
    )
    stack.worker(alter=_stop_after_each_batch)

    periodic.prune.delay()

    wait_until(lambda: "Deleted 100 jobs" in stack.logs and stack.logs.count("Deleted 500") == 2)
    assert count(stack, "jobs") == 0
