"""Redis is there but unwell: silent, slow, a replica, full, or failing over."""

import asyncio
import pickle
from contextlib import ExitStack, closing, contextmanager
from itertools import count

import pytest
from redis import Redis, RedisError

from sluiceway.redis.client import RedisClient
from sluiceway.tasks import app, generate
from sluiceway.testing.simulator import Answer
from tests.support.relay import Relay
from tests.support.sentinel import SentinelServer
from tests.support.servers import RedisServer
from tests.support.stack import Stack
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

ANSWER = "x" * 8000


def result_key(job_id):
    return f"celery-task-meta-{job_id}"


@contextmanager
def a_replica(stack):
    with RedisServer() as away:
        away.stop()  # It keeps its port.
        stack.redis.replicaof("127.0.0.1", away.port)
        try:
            yield
        finally:
            stack.redis.replicaof("NO", "ONE")


@contextmanager
def room_for(stack, size):
    stack.redis.config_set("maxmemory", stack.redis.info("memory")["used_memory"] + size)
    try:
        yield
    finally:
        stack.redis.config_set("maxmemory", 0)


def bytes_of(stack, pattern):
    return sum(stack.redis.memory_usage(key) for key in stack.redis.keys(pattern))


def ask_many(client, count):
    jobs = [client.submit(f"Question {number}") for number in range(count)]
    assert {job.result(90).text for job in jobs} == {ANSWER}
    return jobs


def test_a_worker_replaces_connections_that_went_silent(stack):
    with Relay(stack.redis_url) as link:
        worker = stack.worker(SLUICEWAY_REDIS_URL=link.url)
        stack.client.submit("Before").result(30)
        subscribers = stack.redis.pubsub_numsub("sluiceway:cancelled")[0][1]

        link.silence_open()

        assert stack.client.submit("After").result(60).attempts == 1
        assert "stale connection" in worker.log or "Timeout" in worker.log
        wait_until(lambda: stack.redis.pubsub_numsub("sluiceway:cancelled")[0][1] > subscribers)
        wait_until(lambda: app.control.ping(timeout=1, limit=1), 30)
        assert worker.stop() == 0


def test_sigterm_ends_a_worker_whose_redis_is_silent(stack):
    with Relay(stack.redis_url) as link:
        worker = stack.worker(SLUICEWAY_REDIS_URL=link.url)
        link.silence()
        wait_until(lambda: "Timeout" in worker.log, 30)

        assert worker.stop(40) == 0


def test_a_replica_counts_as_away_and_everyone_reconnects(stack):
    stack.sim.configure(held=True)
    client = stack.start({"rpm": 6000})
    early = client.submit("early")
    wait_until(lambda: stack.sim.requests)
    connections = {each["id"] for each in stack.redis.client_list() if each["cmd"] != "client|list"}

    with a_replica(stack):
        stack.sim.configure(held=False)
        late = client.submit("late")
        assert early.result(30).attempts == 1
        wait_until(lambda: "read-only replica" in stack.logs)
        assert stack.sim.totals.calls == 1

    assert late.result(30).attempts == 1
    dropped = connections - {each["id"] for each in stack.redis.client_list()}
    assert len(dropped) >= 2  # The submitter's, and each of the worker's that tried to write.
    assert stack.processes[0].stop() == 0


@pytest.mark.parametrize("cause", ["crash", "switchover"])
def test_work_goes_on_through_a_sentinel_failover(tmp_path, database_url, cause):
    with ExitStack() as opened:
        primary, replica, dead = (opened.enter_context(RedisServer()) for _ in range(3))
        dead.stop()
        Redis.from_url(primary.url).config_set("repl-diskless-sync-delay", 0)
        follower = opened.enter_context(Redis.from_url(replica.url))
        follower.replicaof("127.0.0.1", primary.port)
        wait_until(lambda: follower.info("replication")["master_link_status"] == "up")
        sentinel = opened.enter_context(SentinelServer(primary, "pool"))
        stack = opened.enter_context(Stack(tmp_path, replica.url, database_url))
        stack.migrate()
        hosts = ";".join(f"sentinel://127.0.0.1:{each.port}" for each in (dead, sentinel))
        stack.sim.configure(held=True)
        client = stack.start(redis_url=f"{hosts}/0?master=pool")
        early = generate.delay("early")
        wait_until(lambda: stack.sim.requests)

        if cause == "crash":
            primary.stop()
        else:
            Redis.from_url(sentinel.url).execute_command("SENTINEL", "FAILOVER", "pool")
        stack.sim.configure(held=False)
        during = client.submit("during")

        assert [early.get(timeout=60)["attempts"], during.result(60).attempts] == [1, 1]
        wait_until(lambda: follower.info("replication")["role"] == "master")
        numbers = count()

        def is_served_through_the_new_primary():
            job = client.submit(f"after {next(numbers)}")
            return job.result(60) and follower.exists(result_key(job.id))

        wait_until(is_served_through_the_new_primary, 60)
        assert stack.sim.totals.calls == 2 + next(numbers)
        assert stack.processes[0].stop() == 0


@pytest.mark.in_process
def test_results_and_the_cache_stay_within_their_bytes(stack):
    stack.sim.on("Question", Answer(ANSWER))
    client = stack.start(results={"max_bytes": 100_000, "ttl": 77}, cache={"max_bytes": 200_000})

    jobs = ask_many(client, 60)

    last = client.submit("Question 60")
    last.result(30)
    wait_until(lambda: 0 < stack.redis.ttl(result_key(last.id)) <= 77)
    # Redis rounds each allocation up, by at most a quarter.
    assert 70_000 < bytes_of(stack, "celery-task-meta-*") < 125_000
    assert 140_000 < bytes_of(stack, "sluiceway:cache:*") < 250_000
    assert not stack.redis.exists(result_key(jobs[0].id))
    assert generate.AsyncResult(jobs[0].id).get(timeout=10)["text"] == ANSWER
    assert client.submit("Question 60").result(30).source == "cache"


@pytest.mark.in_process
def test_an_answer_larger_than_the_bounds_comes_from_sql(stack):
    stack.sim.on("Question", Answer(ANSWER, delay=0.3))
    client = stack.start(results={"max_bytes": 5000}, cache={"max_bytes": 5000})

    assert client.submit("Question").result(30).text == ANSWER
    assert stack.redis.keys("celery-task-meta-*") == stack.redis.keys("sluiceway:cache:*") == []


def test_a_full_redis_sheds_and_work_goes_on(stack):
    stack.sim.on("Question", Answer(ANSWER))
    client = stack.start()
    client.submit("Warm").result(30)

    with room_for(stack, 2_000_000):
        ask_many(client, 300)

        doctor = stack.command("doctor").stdout
    assert "Redis is full" in stack.logs and "max_bytes" in doctor
    assert stack.sim.totals.calls == 301


def test_a_worker_outlives_a_redis_that_others_have_filled(stack):
    worker = stack.worker()

    with room_for(stack, -500_000):
        stack.redis.client_kill_filter(_type="normal", skipme=True)
        job = stack.client.submit("Hello")
        wait_until(lambda: "maxmemory" in worker.log, 30)

    assert job.result(40).attempts == 1


def test_a_large_value_gets_time_on_a_slow_link(stack):
    with Relay(stack.redis_url) as link:
        stack.configure(redis_url=f"{link.url}?socket_timeout=1")
        link.slow(bytes_per_second=12_000_000)

        assert app.services.open().redis.run(("APPEND", "large", b"x" * 30_000_000)) == [30_000_000]


@pytest.mark.parametrize("foreign", [pickle.dumps({"status": "SUCCESS"}), b"[]", b"{}"])
def test_a_result_that_is_not_ours_is_ignored(stack, foreign, caplog):
    key = result_key("the-hosts")
    with app.services.open().watcher.watching(["the-hosts"], lambda watch: None) as (watch,):
        wait_until(lambda: stack.redis.publish(key, foreign))
        heard = []
        with app.services.open().listener.listening("later", heard.append):
            wait_until(lambda: stack.redis.publish("later", "word") and b"word" in heard)

    assert not watch.is_over and not caplog.records


def test_commands_do_not_queue_up_behind_a_silent_redis(stack):
    """Streams send thousands a second, and a failed call's report waits in the same queue."""

    async def one_more(redis):
        await asyncio.wait_for(redis.call(("PING",)), 15)

    with Relay(stack.redis_url) as link, closing(RedisClient.from_url(link.url)) as redis:
        link.silence()
        for _ in range(5000):
            redis.send(("PUBLISH", "stream", "text"))

        with pytest.raises(RedisError):
            asyncio.run(one_more(redis))


def test_a_great_many_waits_do_not_overrun_the_subscription(stack):
    setting, channels, begun = "client-output-buffer-limit", 20_000, []
    before = stack.redis.config_get(setting)[setting]
    stack.redis.config_set(setting, "pubsub 300000 0 0")  # A hundredth of the default.
    stack.callback(stack.redis.config_set, setting, before)
    listener = app.services.open().listener

    for number in range(channels):
        listener.add(result_key(f"{number:036}"), begun.append)

    wait_until(lambda: len(stack.redis.pubsub_channels("celery-*")) == channels == len(begun))
