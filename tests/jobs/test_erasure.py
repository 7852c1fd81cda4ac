"""`erase` and `retention_days` remove texts everywhere, and leave the books whole."""

import pytest

from sluiceway import JobFailed
from sluiceway.tasks import app, generate
from sluiceway.testing.simulator import Answer, Raw
from tests.support.operator import await_state, report
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.in_process, pytest.mark.on_both_databases]

SECRET = "Rumpelstiltskin"
READERS = {
    b"string": ("GET",),
    b"hash": ("HGETALL",),
    b"list": ("LRANGE", 0, -1),
    b"set": ("SMEMBERS",),
    b"zset": ("ZRANGE", 0, -1),
}


def places(stack, text=SECRET):
    """The tables, and the kinds of Redis key, that hold this text."""
    found = {
        table
        for table in ("jobs", "attempts")
        if text in str([tuple(row) for row in stack.sql(f"SELECT * FROM sluiceway_{table}")])
    }
    for key in stack.redis.scan_iter():
        command, *more = READERS.get(stack.redis.type(key), ("EXISTS",))
        if text in str(stack.redis.execute_command(command, key, *more)):
            found.add("result" if key.startswith(b"celery") else key.split(b":")[1].decode())
    return found


def books(stack):
    return report("usage"), stack.sql("SELECT * FROM sluiceway_budgets ORDER BY 1, 2")


def test_erase_removes_answers_copies_and_errors(stack):
    stack.sim.on("wrong", Raw.error(400, f"Cannot parse {SECRET}"))
    client = stack.start()
    twins = [client.submit(SECRET, account="gone", metadata={"who": SECRET}) for _ in range(3)]
    failed = client.submit(f"wrong {SECRET}", account="gone")
    kept = client.submit("Somebody else's")
    for job in (*twins, failed, kept):
        await_state(job, "succeeded", "failed")
    wait_until(lambda: places(stack) >= {"jobs", "attempts", "cache", "result"})
    before = books(stack)

    assert report("erase", "--account", "gone") == {"erased": 4}

    assert places(stack) == set()
    assert books(stack) == before
    assert "Somebody" in kept.result().text
    with pytest.raises(JobFailed, match="erased"):
        generate.AsyncResult(twins[0].id).get(timeout=30)
    assert report("show", failed.id)["error"] == "bad_request"
    assert report("retry", "--account", "gone")["retried"] == 0


def test_erase_in_mid_call(stack):
    stack.sim.configure(default=Answer(f"{SECRET} " * 2000, chunk_delay=0.2))
    job = stack.start().submit(SECRET, stream=True)
    wait_until(lambda: "stream" in places(stack, SECRET[:3]))

    assert report("erase", "--state", "running") == {"erased": 1}

    wait_until(lambda: job.attempts()[0].billing == "uncertain")
    assert places(stack, SECRET[:3]) == set()
    usage = report("usage")
    assert (job.status(), usage["calls"], usage["held_usd"]) == ("cancelled", 1, "0")


def test_erase_reaches_the_history_that_later_calls_carried(stack):
    stack.sim.configure(default=Answer("Noted"))
    client = stack.start()
    jobs = []
    for prompt in (f"My name is {SECRET}", "What is my name?"):
        jobs.append(client.submit(prompt, entity="guard", history=5))
        jobs[-1].result(30)
    assert SECRET in str(jobs[1].attempts()[0].request)

    report("erase", jobs[0].id)

    assert places(stack) == set()
    assert jobs[1].result().text == "Noted"
    client.submit("And now?", entity="guard", history=5).result(30)
    sent = str(stack.sim.requests[-1].body)
    assert "What is my name?" in sent
    assert SECRET not in sent


def test_the_beat_task_erases_what_is_past_retention_days(stack):
    client = stack.start(retention_days=30)
    old, recent = client.submit(SECRET), client.submit("Recent")
    assert old.result(30) and recent.result(30)
    wait_until(lambda: places(stack) == {"jobs", "attempts", "cache", "result"})
    for job, days in ((old, 31), (recent, 29)):
        stack.sql(
            "UPDATE sluiceway_jobs SET created_at = created_at - :s, finished_at = finished_at - :s"
            " WHERE id = :id",
            s=days * 86_400,
            id=job.id,
        )
    before = books(stack)

    app.send_task(app.conf.beat_schedule["prune"]["task"])

    wait_until(lambda: "Erased the texts of 1 jobs" in stack.logs)
    assert places(stack) == set()
    assert {"jobs", "attempts"} <= places(stack, "Recent")
    assert books(stack) == before
