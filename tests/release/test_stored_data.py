"""Databases that each release left behind migrate, read the same, and carry on."""

import json
import shutil
from decimal import Decimal
from pathlib import Path

import psycopg
import pytest

from sluiceway import InvalidRequest, JobFailed
from tests.release import COMMITS, fixtures_of, public
from tests.release.public import EVERY_FIELD, command
from tests.support.host import Host
from tests.support.stack import Stack
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.on_both_databases, pytest.mark.slow]


@pytest.fixture(params=COMMITS)
def upgraded(request, tmp_path, redis_server, database_url, monkeypatch):
    """A stack on the migrated fixture, and what the release read from it."""
    monkeypatch.chdir(tmp_path)
    fixtures = fixtures_of(request.param)
    name = "sqlite" if database_url.startswith("sqlite") else "postgres"
    if name == "sqlite":
        shutil.copy(fixtures / "sqlite.db", database_url.removeprefix("sqlite:///"))
    else:
        with psycopg.connect(database_url.replace("+psycopg", "")) as connection:
            connection.execute((fixtures / "postgres.sql").read_text())
    with Stack(tmp_path, redis_server.url, database_url) as stack:
        command("migrate")
        yield stack, json.loads((fixtures / f"{name}.json").read_text())


def without_additions(now, then):
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: without_additions(now[key], then[key]) for key in now if key in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(without_additions, now, then))
    return now


def test_everything_reads_the_same(upgraded):
    stack, then = upgraded
    stack.configure(providers={})

    now = without_additions(public.contents(stack.client, then["ids"]), then)

    for label, job in then["jobs"].items():
        assert now["jobs"][label] == job, label
    assert now == {key: then[key] for key in then.keys() - {"ids", "next step"}}


def test_the_work_goes_on(upgraded):
    stack, then = upgraded
    ids, host = then["ids"], Host(stack)
    providers = {name: stack.provider() for name in ("main", "spare", "once", "slow")}
    client = stack.start(providers=providers, routes={"default": ["main"]}, worker={"lease": 2})

    unfinished_jobs_end(stack, ids, then["next step"])
    for label in ("running", "countdown", "callback unsent"):
        assert host.wait_for(label)[0]["job_id"] == ids[label]
    assert host.wait_for("expired") == [ids["expired"]]
    the_books_add_up(stack, then["usage"])
    keys_runs_and_history_are_known(stack, ids)
    with pytest.raises(JobFailed, match="budget"):
        client.submit("Under a stored budget", account="frozen").result(30)
    assert "Traceback" not in stack.logs


def unfinished_jobs_end(stack, ids, next_step):
    def text(label):
        return stack.client.job(ids[label]).result(60).text.removeprefix("Simulated answer to: ")

    prompts = {
        "queued": "Queued",
        "running": "Hang",
        "follower": "Hang",
        "backlog": "Behind",
        "backoff": "Flaky",
        "countdown": "Soon",
        "over budget": "Too dear",
        "chain": "First step",
    }
    assert {label: text(label) for label in prompts} == prompts
    wait_until(lambda: next_step in [job.id for job in stack.client.jobs(state="succeeded")])
    with pytest.raises(JobFailed, match="deadline"):
        text("expired")
    waiting = [stack.client.job(ids[label]).info().waiting.reason for label in ("eta", "paused")]
    assert waiting == ["countdown", "paused"]
    command("resume spare")
    assert text("paused") == "Paused"
    assert stack.client.job(ids["running"]).attempts()[0].billing == "uncertain"


def the_books_add_up(stack, before):
    usage, calls = stack.client.usage(), stack.sim.totals.calls
    assert (usage.calls, usage.held_usd) == (before["calls"] + calls, 0)
    assert usage.cost_usd == Decimal(before["cost_usd"]) + calls * Decimal("0.000011")
    assert usage.uncertain_usd == Decimal(before["uncertain_usd"]) + Decimal(before["held_usd"])
    assert stack.sql("SELECT max(held), min(held) FROM sluiceway_budgets") == [(0, 0)]
    assert "Untold" not in [each.prompt for each in stack.sim.requests]


def keys_runs_and_history_are_known(stack, ids):
    client, calls = stack.client, stack.sim.totals.calls
    assert client.submit("Triage", **EVERY_FIELD).id == ids["every field"]
    with pytest.raises(InvalidRequest, match="different request"):
        client.submit("Another", **EVERY_FIELD)
    Path("in.jsonl").write_text('{"key": "a", "prompt": "Row a"}\n{"prompt": "Row b"}\n')
    assert len(command("run in.jsonl --run monday").splitlines()) == 2
    replayed = command("run in.jsonl --replay monday").splitlines()
    assert [json.loads(row)["source"] for row in replayed] == ["replay", "replay"]
    assert stack.sim.totals.calls == calls

    client.submit("And now?", entity="chat:1", history=5).result(30)
    sent = [each["content"] for each in stack.sim.requests[-1].body["messages"]]
    assert sent[::2] == ["I am Ada", "Who am I?", "And now?"]
