"""Odd texts, races on one job, and results that outlive Redis."""

import time
from decimal import Decimal

import pytest

from sluiceway import Client, JobFailed, Settings
from sluiceway.tasks import app, generate
from sluiceway.testing.simulator import Answer
from tests.support.host import Host, note
from tests.support.stack import FORKS, PENNY
from tests.support.waiting import wait_until


def submit_with_the_others(urls, barrier, job_ids):
    client = Client(Settings(**urls))
    client.jobs()  # Connects, so that the submissions really race.
    barrier.wait(90)
    job_ids.put(client.submit("Hello", key="the one", cache=False).id)


@pytest.mark.slow
def test_a_long_countdown_with_a_link_outlives_every_worker(stack):
    host = Host(stack)
    stack.start(worker={"lease": 2})
    began = time.time()
    result = generate.apply_async(["Hello"], countdown=4, link=note("link"))

    stack.processes[0].kill()
    stack.worker()

    reply = result.get(timeout=40)
    assert [request.arrived_at > began + 3.95 for request in stack.sim.requests] == [True]
    host.wait_for("link")
    still_due = "SELECT 1 FROM sluiceway_jobs WHERE canvas IS NOT NULL"
    wait_until(lambda: not stack.sql(still_due))
    assert host.notes("link") == [reply]


@pytest.mark.in_process
@pytest.mark.on_both_databases
def test_nul_in_any_text_is_kept_and_spoils_no_batch(stack):
    prompts = ["a NUL \0 here", "one in the reply", r"six: \u0000", *(f"#{n}" for n in range(9))]
    stack.sim.on(prompts[1], Answer("before \0 after"))
    jobs = [stack.client.submit(prompt, metadata={"of": prompt}) for prompt in prompts]

    stack.worker()

    heard = [job.result(30) for job in jobs]
    stack.redis.flushall()
    assert [job.result(30) for job in jobs] == heard
    assert heard[1].text == "before \0 after"
    assert {request.prompt for request in stack.sim.requests} == set(prompts)
    for job, prompt, reply in zip(jobs, prompts, heard, strict=True):
        (attempt,) = job.attempts()
        assert attempt.request["messages"][0]["content"] == job.info().metadata["of"] == prompt
        assert attempt.response["choices"][0]["message"]["content"] == reply.text


@pytest.mark.slow
@pytest.mark.on_both_databases
def test_one_key_from_ten_processes_is_one_job(stack):
    stack.start()
    urls = {"redis_url": stack.redis_url, "database_url": stack.database_url}
    arguments = (urls, FORKS.Barrier(10), job_ids := FORKS.Queue())
    for _ in range(10):
        process = FORKS.Process(target=submit_with_the_others, args=arguments)
        process.start()
        stack.callback(process.join)
        stack.callback(process.kill)

    (job_id,) = {job_ids.get(timeout=120) for _ in range(10)}

    assert stack.client.job(job_id).result(30).attempts == 1
    assert stack.sim.totals.calls == len(stack.client.jobs()) == 1


@pytest.mark.in_process
def test_results_are_read_from_sql_once_redis_has_forgotten_them(stack):
    stack.sim.on("Bad", "bad_request")
    stack.start()
    good, bad = generate.delay("Good"), generate.delay("Bad")
    reply, error = good.get(timeout=30), bad.get(timeout=30, propagate=False)
    stack.workers[0].close()
    assert 0 < stack.redis.ttl(f"celery-task-meta-{good.id}") <= 3600

    stack.redis.flushall()

    assert app.AsyncResult(good.id).ready()
    assert [app.AsyncResult(each.id).state for each in (good, bad)] == ["SUCCESS", "FAILURE"]
    assert app.AsyncResult(good.id).get(timeout=10) == reply
    assert app.AsyncResult(bad.id).get(timeout=10, propagate=False).args == error.args


@pytest.mark.in_process
@pytest.mark.on_both_databases
def test_a_cancel_that_races_the_reply_gives_one_outcome_and_books_the_call(stack):
    stack.sim.configure(usage=None, use_whole_cap=True)
    client = stack.start(PENNY)

    for number in range(30):
        stack.sim.configure(latency=number * 0.002)
        job = client.submit(f"Job {number}")
        wait_until(lambda n=number: stack.sim.totals.calls > n)
        if job.cancel():
            with pytest.raises(JobFailed, match="cancelled"):
                job.result(30)
            assert job.status() == "cancelled"
        else:
            assert (job.result(30).attempts, job.status()) == (1, "succeeded")

    wait_until(lambda: client.usage().held_usd == 0)
    usage = client.usage()
    assert (usage.calls, usage.cost_usd + usage.uncertain_usd) == (30, Decimal("0.30"))
