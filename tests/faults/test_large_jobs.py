"""A large request, or a large number of them, harms no other job."""

import pytest

from sluiceway import JobFailed
from sluiceway.tasks import generate
from tests.support.backlog import count, multiply
from tests.support.operator import sluiceway
from tests.support.relay import Relay
from tests.support.waiting import wait_until

MB = 1_000_000
FREE = {"price": "free"}


@pytest.mark.slow
def test_small_jobs_pass_a_large_one_on_a_slow_link(stack):
    stack.sim.configure(keep_bodies=False)
    stack.configure(FREE)
    link = stack.enter_context(Relay(stack.database_url))
    stack.worker(SLUICEWAY_DATABASE_URL=link.url)
    link.slow(bytes_per_second=4 * MB)

    large = stack.client.submit("word " * 3_980_000)
    wait_until(lambda: large.status() == "running")
    passed = 0
    while large.status() == "running" and not stack.sim.totals.in_flight:
        stack.client.submit(f"small {passed}").result(20)
        passed += 1

    assert large.result(60).attempts == 1
    assert passed > 10
    assert "takes no jobs" not in stack.logs


@pytest.mark.in_process
@pytest.mark.slow
@pytest.mark.on_both_databases
def test_a_history_past_the_limit_fails_before_it_is_loaded(stack):
    stack.sim.configure(keep_bodies=False)
    client = stack.start(FREE)
    for turn in range(11):
        client.submit(f"turn {turn}", entity="chat").result(20)
    request = '{"messages":[{"role":"user","content":"%s"}]}' % ("x" * 2 * MB)
    stack.sql("UPDATE sluiceway_jobs SET request = :request", request=request)

    with pytest.raises(JobFailed, match=r"too_large: .*history") as caught:
        client.submit("And now?", entity="chat", history=120).result(20)

    assert client.job(caught.value.job_id).attempts() == []
    assert client.submit("And now?", entity="chat", history=2).result(20).source == "provider"


@pytest.mark.in_process
def test_a_worker_holds_only_so_many_bytes_of_large_requests(stack):
    stack.sim.on("large", "timeout")
    client = stack.start(FREE, worker={"max_bytes": MB})
    large = [client.submit(f"large {n} " + "x" * 300_000, priority="low") for n in range(12)]
    wait_until(lambda: stack.sim.totals.in_flight == 3 and count(stack, "state = 'running'") == 12)

    assert client.submit("small", priority="low").result(20).source == "provider"
    assert client.submit("urgent " + "x" * 300_000, priority="high").result(20).attempts == 1
    assert stack.sim.totals.calls == 5

    stack.sim.reset()
    for job in large:
        if job.attempts():
            job.cancel()
    wait_until(lambda: stack.sim.totals.calls >= 3)


@pytest.mark.in_process
def test_a_row_that_cannot_be_written_holds_up_no_other(stack):
    stack.sql(
        "CREATE FUNCTION refuse() RETURNS trigger AS $$ BEGIN RAISE disk_full; END $$ "
        "LANGUAGE plpgsql"
    )
    stack.sql(
        "CREATE TRIGGER refuse BEFORE INSERT ON sluiceway_attempts FOR EACH ROW "
        "WHEN (NEW.account = 'stuck') EXECUTE FUNCTION refuse()"
    )
    client = stack.start()
    stuck = client.submit("Hello", account="stuck")
    wait_until(lambda: stuck.status() == "running")

    replies = client.map({n: f"job {n}" for n in range(30)}, timeout=30)

    assert {reply.source for reply in replies.values()} == {"provider"}
    stack.sql("DROP TRIGGER refuse ON sluiceway_attempts")
    assert stuck.result(20).attempts == 1


@pytest.mark.in_process
@pytest.mark.slow
@pytest.mark.parametrize("how", ["cancel", "erase", "deadline"])
def test_ending_a_large_backlog_sends_no_message_for_each_job(stack, how):
    client = stack.start(providers={"main": stack.provider(rpm=1), "other": stack.provider()})
    seed = generate.apply_async(("Hello",), {"account": "many", "route": "main"}, countdown=3600)
    deadline = "created_at" if how == "deadline" else "NULL"
    multiply(stack, seed, 5000, deadline_at=deadline)
    last = client.job(f"{seed.id}-5000")

    if how != "deadline":
        sluiceway(how, "--account", "many")

    assert client.submit("Other work", route="other").result(20).provider == "other"
    with pytest.raises(JobFailed):
        last.result(30)
    wait_until(lambda: count(stack, "account = 'many' AND finished_at IS NOT NULL") >= 5000)
    wait_until(lambda: count(stack, "published_at IS NOT NULL") == 0)
    assert count(stack, "passes > 0") < 600
    assert stack.redis.dbsize() < 700


@pytest.mark.slow
def test_callbacks_of_jobs_that_are_cancelled_in_bulk_are_sent_a_few_at_a_time(stack):
    on_error = generate.si("errback", account="callbacks", cache=False)
    seed = generate.apply_async(("Hi",), {"account": "many"}, countdown=3600, link_error=on_error)
    multiply(stack, seed, 149, turn="NULL", due_at="due_at")

    sluiceway("cancel", "--account", "many")

    assert stack.redis.llen("sluiceway.medium") == 0
    stack.worker()
    wait_until(lambda: count(stack, "account = 'many' AND canvas IS NULL") == 150, 120)
    assert count(stack, "account = 'callbacks'") == 150
