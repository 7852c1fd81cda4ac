"""Redis stops, freezes, or comes back empty."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from kombu.transport import redis as stock

from sluiceway.tasks import generate
from sluiceway.tasks._compat import transport
from tests.support.faults import HANG, OUTAGES, stopped
from tests.support.waiting import wait_until


def use_the_stock_transport():
    transport.Transport = stock.Transport


def restart_redis_during_a_call(stack, redis_server):
    stack.sim.configure(held=True)
    job = stack.client.submit("Hello")
    wait_until(lambda: stack.sim.requests)
    with stopped(redis_server):  # It must still be down when the worker closes its channel.
        wait_until(lambda: "Cannot connect" in stack.logs or "Unrecoverable" in stack.logs)
    stack.sim.configure(held=False)
    return job


def test_a_worker_and_its_call_outlive_a_restart(stack, redis_server):
    client = stack.start()

    job = restart_redis_during_a_call(stack, redis_server)

    assert job.result(30).attempts == 1
    assert client.submit("And now?").result(30).attempts == 1
    assert stack.processes[0].stop() == 0


@pytest.mark.slow
def test_on_kombus_own_transport_the_worker_would_die(stack, redis_server):
    """When this fails, kombu has been fixed and that part of our transport can go."""
    worker = stack.worker(alter=use_the_stock_transport)

    restart_redis_during_a_call(stack, redis_server)

    wait_until(lambda: "Unrecoverable error: AttributeError" in worker.log, 30, "the crash")


@pytest.mark.parametrize("outage", OUTAGES)
def test_without_redis_jobs_are_accepted_and_no_call_starts(stack, redis_server, outage):
    stack.sim.configure(held=True)
    client = stack.start()
    early = generate.delay("early")
    wait_until(lambda: stack.sim.requests)

    with outage(redis_server):
        stack.sim.configure(held=False)
        late = [generate.delay("late"), generate.delay("later")]
        assert early.get(timeout=40)["attempts"] == 1
        assert stack.sim.totals.calls == 1
        assert [client.job(each.id).status() for each in late] == ["waiting", "waiting"]

    assert [each.get(timeout=40)["attempts"] for each in late] == [1, 1]
    assert stack.sim.totals.calls == 3


def test_messages_lost_with_redis_are_published_again_and_readers_hear(stack, redis_server):
    results = [generate.delay(f"{p} {n}", priority=p) for n in range(5) for p in ("high", "low")]

    with ThreadPoolExecutor(len(results)) as readers:
        replies = [readers.submit(result.get, timeout=60) for result in results]
        wait_until(lambda: len(stack.redis.pubsub_channels("celery-task-meta-*")) == len(results))
        redis_server.restart()
        stack.worker()

    assert [reply.result()["job_id"] for reply in replies] == [result.id for result in results]
    assert stack.sim.totals.calls == len(results)


def test_a_job_stored_but_never_published_runs(stack):
    client = stack.start()
    stack.redis.execute_command("ACL", "SETUSER", "default", "-lpush")
    try:
        job = client.submit("Hello")
        assert (job.status(), stack.redis.llen("sluiceway.medium")) == ("queued", 0)
    finally:
        stack.redis.execute_command("ACL", "SETUSER", "default", "+lpush")

    assert job.result(30).attempts == 1


@pytest.mark.slow
def test_a_message_that_merely_waits_in_its_queue_is_not_published_again(stack):
    stack.client.submit("Nobody serves this queue", priority="low")
    lost = stack.client.submit("This one is lost", priority="medium")
    stack.redis.delete("sluiceway.medium")
    stack.worker("--queues", "high")

    wait_until(lambda: stack.redis.llen("sluiceway.medium"))

    assert lost.id in stack.redis.lindex("sluiceway.medium", 0).decode()
    assert stack.redis.llen("sluiceway.low") == 1


@pytest.mark.slow
def test_an_emptied_redis_allows_at_most_one_extra_burst(stack, redis_server):
    per_second, burst = 5, 10
    client = stack.start({"rpm": 60 * per_second, "burst": burst / per_second})
    began = time.time()
    jobs = [client.submit(f"Job {n}") for n in range(35)]
    wait_until(lambda: stack.sim.totals.calls > burst)

    redis_server.flush()

    assert {job.result(60).attempts for job in jobs} == {1}
    for count, request in enumerate(stack.sim.requests, start=1):
        assert count <= 2 * burst + per_second * (request.arrived_at - began) + 1


def test_a_worker_started_before_redis_waits_for_it(stack, redis_server):
    with stopped(redis_server):
        worker = stack.spawn("worker")
        job = stack.client.submit("Hello")
        wait_until(lambda: "Cannot connect" in worker.log, 40)

    assert job.result(40).attempts == 1


@pytest.mark.slow
def test_sigterm_ends_a_worker_that_has_no_redis(stack, redis_server):
    stack.sim.script(HANG)
    job = stack.start().submit("Hello")
    worker = stack.processes[0]
    wait_until(lambda: stack.sim.requests)

    with stopped(redis_server):
        wait_until(lambda: "Cannot connect" in worker.log)
        assert worker.stop() == 0

    assert job.status() == "queued"
