"""A long conversation is stored once, and every reader still gets each request as it was."""

import random
import string
from concurrent.futures import ThreadPoolExecutor

import pytest

from sluiceway.tasks import periodic
from sluiceway.testing.simulator import Answer, Raw
from tests.support import batches
from tests.support.api import ServerThread
from tests.support.operator import await_state, report, sluiceway
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process

TABLES = ("jobs", "attempts", "prefixes", "prefix_uses")
WAITING = "SELECT 1 FROM pg_locks WHERE NOT granted"


def text(name, size=9000):
    letters = "".join(random.Random(name).choices(string.ascii_letters, k=size))
    return f'<{name}> "\\ \0 🌊 {letters}'


def turn(*names, size=9000):
    """Messages that ask each of these in turn, with a cache mark on the last, as agents send."""
    messages = []
    for name in names:
        part = {"type": "text", "text": text(name, size)}
        messages += [{"role": "user", "content": [part]}, {"role": "assistant", "content": "Done"}]
    part["cache_control"] = {"type": "ephemeral"}
    return messages[:-1]


def answered(client, *names, **fields):
    job = client.submit(messages=turn(*names), **fields)
    job.result(30)
    return job


def stored(stack, *tables):
    rows = [
        row for name in tables or TABLES for row in stack.sql(f"SELECT * FROM sluiceway_{name}")
    ]
    return " ".join(str(value) for row in rows for value in row)


def request_of(job):
    return report("show", job.id, "--texts")["request"]


@pytest.mark.parametrize("kind", [pytest.param("openai", marks=pytest.mark.slow), "anthropic"])
def test_forty_turns_are_stored_once_and_attempts_give_what_was_sent(stack, kind):
    stack.sim.configure(default=Answer("Done"))
    client = stack.start({"kind": kind})
    tool = {"type": "function", "function": {"name": "look", "description": text("tool", 4000)}}
    turns = [turn(*range(count + 1), size=2500) for count in range(40)]

    jobs = [client.submit(messages=each, params={"tools": [tool]}) for each in turns[:-1]]
    assert all(job.result(30) for job in jobs)
    (last := client.submit(messages=turns[-1], params={"tools": [tool]})).result(30)

    assert len(stored(stack)) < 3 * len(str(turns[-1]))
    assert stored(stack).count("<20>") == 1
    sent = [str(record.body) for record in stack.sim.requests]
    assert str(last.attempts()[0].request) == sent[-1]
    assert str(jobs[20].attempts()[0].request) in sent
    assert str(request_of(jobs[20])["messages"]) == str(turns[20])


@pytest.mark.on_both_databases
def test_erasing_leaves_the_other_jobs_whole_and_no_text_that_only_it_had(stack):
    stack.sim.configure(default=Answer("Done"))
    client = stack.start()
    paths = ["ab", "abc", "abcd", "abx"]
    jobs = {path: answered(client, *path) for path in paths}
    jobs["other"] = answered(client, "a", "b", account="other")
    assert stored(stack).count("<a>") == 2
    sent = {path: record.body for path, record in zip(jobs, stack.sim.requests, strict=True)}

    left = {"abc": "abcdx", "abcd": "abx", "ab": "abx", "other": "abx", "abx": ""}
    for path, texts in left.items():
        assert report("erase", jobs.pop(path).id) == {"erased": 1}

        assert "".join(name for name in "abcdx" if f"<{name}>" in stored(stack)) == texts
        assert all(job.attempts()[0].request == sent[name] for name, job in jobs.items())
    assert stored(stack, "prefixes", "prefix_uses") == ""


@pytest.mark.parametrize("setting", ["retention_days", "delete_after_days"])
def test_old_turns_go_and_the_conversation_goes_with_its_last(stack, setting):
    stack.sim.configure(default=Answer("Done"))
    client = stack.start(**{setting: 2})
    answered(client, "a", "b", "old")
    stack.advance(86_400)
    recent = answered(client, "a", "b", "new")

    stack.advance(86_400 + 60)
    wait_until(lambda: periodic.prune.delay() and "<old>" not in stored(stack))
    assert recent.attempts()[0].request == stack.sim.requests[-1].body

    stack.advance(86_400)
    wait_until(lambda: periodic.prune.delay() and not stored(stack, "prefixes", "prefix_uses"))


@pytest.mark.on_both_databases
def test_retry_replay_export_and_history_read_whole_requests(stack):
    stack.sim.on("<b>", Raw.error(400, "No"), Answer("Done"))
    client = stack.start()
    asked = {"messages": turn("a", "b"), "entity": "ann", "key": "k"}
    await_state(failed := client.submit(**asked, run="r"), "failed")

    assert report("retry", failed.id)["retried"] == 1
    assert client.submit(**asked, run="r").result(30).text == "Done"
    assert stack.sim.requests[0].body == stack.sim.requests[1].body

    (file := stack.folder / "r.jsonl").write_bytes(sluiceway("replay", "export", "r").stdout_bytes)
    sluiceway("replay", "import", file, "--run", "copy")
    assert text("a")[-100:] in file.read_text()
    for run in ("r", "copy"):
        assert client.submit(**asked, replay=run).result(30).source == "replay"

    client.submit("And then?", entity="ann", run="r", history=1).result(30)
    assert stack.sim.requests[-1].body["messages"][0]["content"][0]["text"] == text("b")


@pytest.mark.on_both_databases
def test_erasing_reaches_a_long_history_that_a_later_call_carried(stack):
    stack.sim.configure(default=Answer("Done"))
    client = stack.start()
    first = client.submit(text("secret", 20_000), entity="ann")
    first.result(30)
    later = answered(client, "a", "b", entity="ann", history=1)
    assert later.attempts()[0].request == stack.sim.requests[-1].body

    report("erase", first.id)

    assert "<secret>" not in stored(stack)
    assert request_of(later)["messages"] == turn("a", "b")


def test_a_batch_sends_and_records_long_requests_whole(stack):
    batches.start(stack)
    turns = [turn(*range(count), size=500) for count in (40, 41)]
    jobs = [stack.client.submit(messages=each, batch=True) for each in turns]

    assert all(reply.batched for reply in batches.replies(jobs))

    sent = sorted((each.body for each in stack.sim.requests), key=lambda b: len(b["messages"]))
    assert [job.attempts()[0].request for job in jobs] == sent
    assert stored(stack).count("<20>") == 1


@pytest.mark.parametrize("first", ["submit", "erase"])
def test_a_turn_that_arrives_while_the_last_is_erased_stays_whole(stack, first):
    old = stack.client.submit(messages=turn("a", "b"))
    # Whichever comes first has looked at the prefixes, and stops where it writes them.
    stack.sql(
        "CREATE FUNCTION pause() RETURNS trigger LANGUAGE plpgsql AS "
        "'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NULL; END'"
    )
    writing = "INSERT" if first == "submit" else "DELETE"
    stack.sql(
        f"CREATE TRIGGER pause AFTER {writing} ON sluiceway_prefixes EXECUTE FUNCTION pause()"
    )
    steps = {
        "submit": lambda: stack.client.submit(messages=turn("a", "b", "c")),
        "erase": lambda: report("erase", old.id),
    }
    with ThreadPoolExecutor(2) as pool, stack.connect() as pause:
        pause.execute("SELECT pg_advisory_xact_lock(1)")
        running = {first: pool.submit(steps.pop(first))}
        wait_until(lambda: stack.sql(WAITING))
        ((second, step),) = steps.items()
        running[second] = pool.submit(step)
        wait_until(lambda: running[second].done() or len(stack.sql(WAITING)) == 2)

    assert running["erase"].result() == {"erased": 1}
    assert request_of(running["submit"].result())["messages"] == turn("a", "b", "c")


@pytest.mark.parametrize("dialect", ["messages", "responses"])
def test_an_agents_own_body_is_stored_once_and_sent_as_it_came(stack, dialect):
    is_messages = dialect == "messages"
    stack.sim.configure(default=Answer("Done"))
    stack.start({"kind": "anthropic"} if is_messages else {"api": "responses"})
    api, member = ServerThread(stack), "messages" if is_messages else "input"
    for count in (2, 3, 4):
        messages = turn(*range(count))
        body = {"max_tokens": 99, member: messages, "system": text("system")}
        if not is_messages:
            items = [{"role": "user", "content": text(number)} for number in range(count)]
            body = {member: items, "instructions": text("system"), "store": False}
        assert api.call(f"/v1/{dialect}", body | {"model": "default"})[0] == 200

    assert [stored(stack).count(f"<{name}>") for name in ("system", 0, 2, 3)] == [1, 1, 1, 1]
    assert stack.sim.requests[-1].body[member] == body[member]
    (attempt,) = stack.client.job(stack.client.jobs(limit=1)[0].id).attempts()
    assert str(attempt.request) == str(stack.sim.requests[-1].body)
