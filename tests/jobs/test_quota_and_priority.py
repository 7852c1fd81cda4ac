"""Quota, priority and fair share, by the simulator's books."""

import pytest

from sluiceway import JobFailed, QueueFull
from sluiceway.testing.simulator import Answer, Raw
from tests.support.backlog import count, submit_many
from tests.support.stack import PENNY
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process


def submit(client, count, name="job", **fields):
    return [client.submit(f"{name} {number}", **fields) for number in range(count)]


def failure_of(job):
    with pytest.raises(JobFailed) as caught:
        job.result(30)
    return caught.value


def started_at(job):
    return job.attempts()[-1].started_at.timestamp()


def prompts(sim):
    return [request.prompt for request in sim.requests if request.prompt]


@pytest.mark.on_both_databases
def test_high_goes_first_and_accounts_share_the_rest(stack):
    stack.sim.configure(rpm=600)
    client = stack.start({"rpm": 600})
    client.map({n: f"batch {n}" for n in range(1000)}, priority="low", account="night", timeout=0)
    wait_until(lambda: count(stack, "state IN ('queued', 'running')") < 10, 60)

    submit_many(client, 10, "other", priority="low", account="day")
    urgent = client.submit("urgent", priority="high")
    sent_before = stack.sim.totals.calls
    for job in (*client.jobs(account="day"), urgent):
        job.result(30)

    order = prompts(stack.sim)
    assert order.index("urgent") <= sent_before + 15
    turns = [index for index, prompt in enumerate(order) if prompt.startswith("other")]
    assert 12 <= turns[-1] - turns[0] <= 35  # About every second call.
    assert count(stack, "state = 'waiting' AND attempts > 0") <= stack.sim.totals.rate_limited


@pytest.mark.real_workers
@pytest.mark.on_both_databases
def test_queued_jobs_start_in_strict_priority(stack):
    for priority in ("low", "medium", "high"):
        jobs = submit(stack.client, 3, priority, priority=priority)
    stack.worker("--concurrency", 1)
    wait_until(lambda: count(stack, "state = 'succeeded'") == 9)

    assert [prompt.split()[0] for prompt in prompts(stack.sim)] == (
        ["high"] * 3 + ["medium"] * 3 + ["low"] * 3
    )
    assert jobs[0].info().priority == "high"


@pytest.mark.real_workers
def test_a_high_job_starts_while_slow_calls_fill_every_slot(stack):
    stack.sim.on("slow", "timeout")
    stack.worker("--concurrency", 5)
    submit(stack.client, 20, "slow", priority="low")
    wait_until(lambda: stack.sim.totals.in_flight == 5)

    assert stack.client.submit("urgent", priority="high").result(20).source == "provider"
    assert stack.sim.totals.calls == 6


def test_three_workers_share_one_token_bucket(stack):
    stack.sim.configure(use_whole_cap=True, usage=None)
    client = stack.start(PENNY | {"tpm": 2000})  # A job takes 30 s of it.
    stack.worker()
    stack.worker()
    submit_many(client, 100)

    stack.advance_until(lambda: count(stack, "state = 'succeeded'") >= 7, step=10)

    first, *_, seventh = sorted(map(started_at, client.jobs(state="succeeded")))[:7]
    assert 4 * 30 < seventh - first < 12 * 30  # One in 30 s, and not three.
    assert count(stack, "state = 'failed'") == 0
    waiting = client.jobs()[0].info().waiting
    assert waiting.reason == "tpm" and "main" in waiting.message
    assert 70 < waiting.ahead < waiting.seconds / 30 < 110


def test_a_request_over_the_bucket_goes_and_one_over_the_limit_fails(stack):
    stack.sim.configure(tpm=6000)
    client = stack.start({"tpm": 6000})
    first = client.submit("A", max_tokens=5000)
    first.result(20)
    second = client.submit("B", max_tokens=7000)

    stack.advance_until(lambda: second.info().finished_at, step=5)

    assert failure_of(second).kind == "too_large"
    assert 30 < started_at(second) - started_at(first) < 100


def test_jobs_past_their_deadline_fail_and_use_no_quota(stack):
    client = stack.start({"rpm": 0.1})
    submit_many(client, 30, deadline=300)
    wait_until(lambda: count(stack, "state = 'waiting'") == 29 and count(stack, "source <> ''"))

    stack.advance(300)  # Half of the way to the next call.

    wait_until(lambda: count(stack, "error = 'deadline'") == 29)
    assert stack.sim.totals.calls == count(stack, "attempts > 0") == 1
    stack.advance(300)
    assert client.submit("late").result(20).source == "provider"


def test_a_queues_deadline_stops_a_call_under_way(stack):
    stack.sim.configure(default="timeout")
    client = stack.start(queues={"high": {"deadline": 1.5}}, worker={"cancel_grace": 0})
    job = client.submit("Hello", priority="high", fallback="later")

    reply = job.result(20)
    assert (reply.text, reply.cause) == ("later", "deadline")
    assert [attempt.billing for attempt in job.attempts()] == ["uncertain"]


def test_a_provider_at_its_limit_holds_up_no_other(stack):
    free = stack.simulator()
    stack.configure(providers={"slow": stack.provider(rpm=6), "free": stack.provider(free)})
    stack.worker(concurrency=3)
    submit(stack.client, 250, route="slow")

    assert stack.client.submit("Hello", route="free").result(30).provider == "free"
    assert stack.sim.totals.calls < 5


def test_a_bulk_submit_publishes_no_more_than_the_quota_takes_at_once(stack):
    for limits, published in (({"rpm": 600}, 10), ({"tpm": 180_000}, 3), ({}, 20)):
        stack.redis.flushall()
        stack.configure(PENNY | limits)
        stack.client.map(dict.fromkeys(range(300), "Hi"), account=str(published), timeout=0)

        assert stack.redis.llen("sluiceway.medium") == published


def test_what_stands_in_the_queues_is_in_proportion_to_the_free_slots(stack):
    stack.sim.configure(default="timeout")
    stack.worker(concurrency=30)
    wait_until(lambda: stack.redis.exists("sluiceway:offer"))

    for account in range(5):
        submit(stack.client, 20, f"account {account}", account=str(account))

    wait_until(lambda: stack.sim.totals.in_flight == 30 and count(stack, "state = 'queued'") >= 3)
    assert stack.redis.llen("sluiceway.medium") <= 10


def test_a_submitter_with_no_providers_gets_the_same_backlog(stack):
    stack.start({"rpm": 600})
    stack.configure(providers={})
    jobs = submit(stack.client, 40)
    assert all(job.result(30).source == "provider" for job in jobs)
    assert stack.sql("SELECT DISTINCT line FROM sluiceway_jobs") == [("route:default",)]


def test_a_pool_adds_up_its_quotas_and_outlives_a_member(stack):
    other, dead = stack.simulator(), stack.simulator(default="auth")
    members = {"a": stack.sim, "b": other, "dead": dead}
    providers = {name: stack.provider(sim, rpm=6, burst=50) for name, sim in members.items()}
    client = stack.start(providers=providers, routes={"default": [list(members)]})

    replies = [job.result(20) for job in submit(client, 10)]

    assert sorted(reply.provider for reply in replies) == ["a"] * 5 + ["b"] * 5
    assert not any(reply.degraded for reply in replies)


@pytest.mark.slow
@pytest.mark.parametrize("headers", [True, False])
def test_an_unset_limit_fails_no_job(stack, headers):
    # A quick first answer could tell the limit before it was met.
    stack.sim.configure(rpm=1200, limit_headers=headers, latency=3)
    client = stack.start({"max_attempts": 1})

    replies = client.map({n: f"job {n}" for n in range(150)}, timeout=90)

    assert {reply.source for reply in replies.values()} == {"provider"}
    assert client.usage().calls == stack.sim.totals.calls > 150


def test_a_429_pauses_every_worker_for_the_stated_time(stack):
    stack.sim.script(Raw.error(429, "Slow down", headers={"retry-after": "50"}))
    client = stack.start()
    stack.worker()
    first = client.submit("first")
    wait_until(lambda: first.attempts() and first.status() == "waiting")

    assert first.info().waiting.reason == "rate_limit"
    refused_at, jobs = started_at(first), [first, *submit(client, 10)]
    stack.advance_until(lambda: count(stack, "state = 'succeeded'") == 11, step=5)
    assert min(map(started_at, jobs)) - refused_at >= 50


def test_nonsense_in_limit_headers_teaches_nothing(stack):
    nonsense = {"x-ratelimit-limit-requests": "-1", "x-ratelimit-limit-tokens": "0"}
    stack.sim.configure(default=Answer(headers=nonsense))
    stack.sim.script(Raw.error(429, "Slow down", headers=nonsense | {"retry-after": "soon"}))
    client = stack.start()

    assert client.submit("first").result(20).attempts == 2
    assert all(job.result(20) for job in submit(client, 30))


@pytest.mark.slow
@pytest.mark.real_workers
def test_permits_come_back_after_timeouts_and_a_killed_worker(stack):
    stack.sim.on("stuck", "timeout")
    limits = {"max_concurrency": 5, "timeout": 1, "max_attempts": 1}
    client = stack.start(limits, worker={"lease": 3})
    assert {failure_of(job).kind for job in submit(client, 4, "stuck")} == {"timeout"}
    client.submit("fine").result(20)

    stack.sim.configure(latency=0.7)
    jobs = submit(client, 15)
    wait_until(lambda: stack.sim.totals.in_flight == 5)
    stack.processes[0].kill()
    stack.start({"max_concurrency": 5}, worker={"lease": 3})

    assert all(job.result(40).source == "provider" for job in jobs)
    assert stack.sim.totals.peak_concurrency == 5


@pytest.mark.on_both_databases
def test_full_queues_shed_the_oldest_low_job_for_a_higher_one(stack):
    stack.configure(queues={"max_total": 3, "medium": {"max_depth": 1}})
    client = stack.client
    oldest, second, _ = submit(client, 3, priority="low", fallback="never used")

    client.submit("urgent", priority="high")
    assert failure_of(oldest).kind == "shed"
    with pytest.raises(QueueFull, match="max_total"):
        client.submit("one more", priority="low")
    assert second.status() == "queued"

    client.submit("medium")
    with pytest.raises(QueueFull, match="max_depth"):
        client.submit("another medium")
    assert (count(stack, "state = 'queued'"), count(stack, "error = 'shed'")) == (3, 2)


@pytest.mark.on_both_databases
def test_cancel_stops_a_waiting_job_and_a_call_under_way(stack):
    stack.sim.configure(default="timeout")
    client = stack.start({"rpm": 1}, worker={"lease": 600, "cancel_grace": 0})
    running = client.submit("running", fallback="never used")
    wait_until(lambda: stack.sim.totals.in_flight)
    waiting = client.submit("waiting")
    wait_until(lambda: waiting.status() == "waiting")

    assert running.cancel() and waiting.cancel() and not waiting.cancel()

    assert failure_of(running).kind == failure_of(waiting).kind == "cancelled"
    wait_until(lambda: not stack.sim.totals.in_flight, what="the connection to close")
    wait_until(lambda: running.attempts()[0].billing == "uncertain")
    assert (running.status(), waiting.attempts(), client.usage().held_usd) == ("cancelled", [], 0)


@pytest.mark.slow
def test_history_is_charged_to_the_token_bucket_before_the_call(stack):
    stack.sim.configure(usage=None)
    client = stack.start({"max_output_tokens": 20, "tpm": 600_000})
    client.map(dict.fromkeys(range(12), "word " * 1600), timeout=60)
    stack.sim.configure(tpm=720_000, latency=0.5)

    got = client.map(dict.fromkeys(range(12), "And?"), timeout=60, history=1)

    assert all(reply.input_tokens > 1500 and reply.attempts == 1 for reply in got.values())
