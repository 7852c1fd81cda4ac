"""What a worker finds in its queues: duplicates, strangers, wrecks, and earlier releases' jobs."""

import json

import pytest

from sluiceway.tasks import generate
from sluiceway.testing.simulator import Answer
from tests.support import FIXTURES
from tests.support.backlog import count, submit_many
from tests.support.waiting import wait_until

QUEUE = "sluiceway.medium"
# A deploy finds such messages in the queues. Add one when the format changes, and remove none.
RELEASED = sorted(FIXTURES.glob("queued_message_*.json"))


def wrecks(good):
    def changed(**parts):
        return json.dumps(good | parts).encode()

    def with_headers(**headers):
        return changed(headers=good["headers"] | headers)

    yield from (b"", b"not JSON", b"\xff\xfe", b"[]", b"null", b"7", b"{}", b"[" * 100_000)
    yield from (changed(body=body) for body in ("{", "7", "[]", "[1,2,3]", "[[],[],{}]", None))
    yield from (changed(properties=p) for p in (None, {}, [], {"body_encoding": "unknown"}))
    yield from (changed(headers=headers) for headers in (None, {}, [], {"task": "x"}))
    yield changed(**{"content-type": "application/x-python-serialize"})
    yield from (with_headers(id=job_id) for job_id in ("unknown", "", None, 7, [], "a\0b"))
    yield from (with_headers(task=task) for task in ("host.task", None, []))
    yield from (with_headers(**{name: "soon"}) for name in ("eta", "expires", "timelimit"))
    yield with_headers(compression="unknown")


@pytest.mark.parametrize("fixture", RELEASED, ids=lambda path: path.stem)
def test_a_message_queued_by_an_earlier_release_runs(stack, fixture):
    message = fixture.read_bytes()
    result = generate.apply_async(["Hello"], task_id=json.loads(message)["headers"]["id"])
    stack.redis.lset(QUEUE, 0, message)
    stack.sql("UPDATE sluiceway_jobs SET published_at = 1e12")  # So that no other is sent.

    stack.worker()

    assert result.get(timeout=30)["attempts"] == 1


def test_a_message_holds_no_text(stack):
    generate.delay("A secret", system="Another secret")

    assert b"secret" not in stack.redis.lindex(QUEUE, 0)


@pytest.mark.in_process
@pytest.mark.on_both_databases
def test_duplicates_before_during_and_after_the_call_change_nothing(stack):
    stack.sim.script(Answer(delay=1))
    job = stack.client.submit("Hello", cache=False)
    message = stack.redis.lindex(QUEUE, 0)
    stack.redis.lpush(QUEUE, *[message] * 10)
    stack.worker(concurrency=3)

    wait_until(lambda: stack.sim.requests)
    stack.redis.lpush(QUEUE, *[message] * 10)
    reply = job.result(30)
    stack.redis.lpush(QUEUE, *[message] * 10)
    wait_until(lambda: stack.logs.count(f"Dropped a message for {job.id}") >= 30)

    assert (job.result(), stack.sim.totals.calls) == (reply, 1)


def test_foreign_and_broken_messages_are_dropped_and_cost_no_slot(stack):
    good = json.loads(RELEASED[-1].read_bytes())
    worker = stack.worker("--concurrency", 1)

    for wreck in wrecks(good):
        logged = len(worker.log)
        stack.redis.lpush(QUEUE, wreck)
        wait_until(lambda n=logged: len(worker.log) > n, what=f"a word on {wreck[:400]}")

    assert stack.client.submit("Hello").result(30).attempts == 1
    assert "Connection to broker lost" not in worker.log
    assert (worker.stop(), stack.redis.llen(QUEUE)) == (0, 0)


@pytest.mark.slow
def test_a_busy_worker_takes_many_messages_at_once_and_drops_only_the_broken(stack):
    stack.sim.configure(latency=1)
    worker = stack.worker("--concurrency", 200)
    submit_many(stack.client, 600)

    wait_until(lambda: "cmdstat_ltrim" in stack.redis.info("commandstats"), 30)
    stack.redis.lpush(QUEUE, *wrecks(json.loads(RELEASED[-1].read_bytes())))

    wait_until(lambda: count(stack, "state = 'succeeded'") == 600, 90)
    assert stack.sim.totals.calls == 600
    assert "Connection to broker lost" not in worker.log
