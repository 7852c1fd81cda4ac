"""`run` with a Redis configured, where it only submits and waits."""

import csv
import json
import shlex
import signal
from pathlib import Path

import pytest

from sluiceway.testing.simulator import Answer, Raw
from tests.support.analyst import TIMEOUT_S, parsed, save, sluiceway
from tests.support.stack import PENNY
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process


@pytest.fixture(autouse=True)
def _in_its_own_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def prompts_sent(stack):
    sent = sorted(each.prompt for each in stack.sim.requests)
    stack.sim.reset()
    return sent


@pytest.mark.on_both_databases
def test_the_same_run_pays_only_for_what_is_missing(stack):
    stack.start(cache={"enabled": False})
    stack.sim.on("fails", "bad_request")
    stack.sim.on("stands in", "bad_request")
    others = ["fails", {"prompt": "stands in", "fallback": "later"}]
    save("in.jsonl", "kept", {"key": "k", "prompt": "old"}, "keyless", *others)
    command = ["run", "in.jsonl", "-o", "out.jsonl", "--run", "nightly", "--json"]

    first = sluiceway(*command)

    summary = json.loads(first.stdout)
    assert first.exit_code == 1
    assert summary["sources"] == {"provider": 3, "fallback": 1}
    assert (summary["failures"], summary["degraded"]) == ({"bad_request": 1}, 1)
    assert "only the 2 rows" in first.stderr
    assert len(prompts_sent(stack)) == 5

    save("in.jsonl", "added", "kept", {"key": "k", "prompt": "new"}, "keyless, edited", *others)
    assert json.loads(sluiceway(*command, "--dry-run").stdout)["to_ask"] == 5
    second = sluiceway(*command)

    summary = json.loads(second.stdout)
    assert second.exit_code == 0
    assert prompts_sent(stack) == ["added", "fails", "keyless, edited", "new", "stands in"]
    assert (summary["cost_usd"], summary["this_time"]["cost_usd"]) == ("0.000088", "0.000055")
    assert [row["state"] for row in parsed(Path("out.jsonl").read_text())] == ["succeeded"] * 6


def test_each_row_has_its_line_whatever_it_holds(stack):
    stack.start()
    large = "x" * 200_000
    stack.sim.on("sum", Answer("=1+1"))
    Path("in.csv").write_text(f"prompt,account\nsum,@ops\nsum,@ops\n{large},\n")

    as_json = sluiceway("run", "in.csv", "--run", "r")
    as_table = sluiceway("run", "in.csv", "--run", "r", "--format", "csv")

    assert [row["text"] for row in parsed(as_json.stdout)][:2] == ["=1+1", "=1+1"]
    rows = list(csv.DictReader(as_table.stdout.splitlines()))
    assert [(row["account"], row["answer"]) for row in rows[:2]] == [("'@ops", "'=1+1")] * 2
    assert rows[2]["prompt"] == large
    assert prompts_sent(stack) == ["sum", large]
    assert stack.sql("SELECT DISTINCT priority FROM sluiceway_jobs") == [(2,)]


def test_a_spent_budget_stays_until_it_is_raised(stack):
    stack.start(PENNY)
    stack.sim.configure(usage=None, use_whole_cap=True)
    save("in.jsonl", *"abcde")

    first = sluiceway("run", "in.jsonl", "--run", "r", "--max-usd", "0.02")
    again = sluiceway("run", "in.jsonl", "--run", "r")

    assert (first.exit_code, again.exit_code, stack.sim.totals.calls) == (1, 1, 2)
    assert "Its budget is $0.02, of which $0.02 is used" in again.stderr
    advice = first.stderr.splitlines()[-1].replace("DOLLARS", "0.05")
    assert sluiceway(*shlex.split(advice)[1:]).exit_code == 0
    assert stack.sim.totals.calls == 5


def test_a_file_larger_than_the_queue_goes_in_as_there_is_room(stack):
    stack.start(queues={"low": {"max_depth": 3}})
    result = sluiceway("run", save("in.jsonl", *map(str, range(20))))
    assert result.exit_code == 0
    assert prompts_sent(stack) == sorted(map(str, range(20)))


def test_a_providers_words_stay_text(stack):
    stack.start()
    stack.sim.configure(default=Raw.error(400, "[/bold] \x1b]0;title\x07 :smile:"))
    result = sluiceway("run", save("in.jsonl", "Hello"), "--run", "[red]\x1b[2J", COLUMNS="200")
    assert result.exit_code == 1
    assert all(words in result.stderr for words in ("[/bold]", ":smile:", "[red]"))
    assert "\x1b" not in result.stderr


def test_with_no_worker_it_says_so_and_ctrl_c_says_how_to_cancel(stack):
    run = stack.spawn("run", save("in.jsonl", "a", "b"), "--run", "night run")
    wait_until(lambda: "No worker is running" in run.log, TIMEOUT_S)

    run.signal(signal.SIGTERM)

    assert wait_until(lambda: run.exit_code, TIMEOUT_S) == 130
    assert sluiceway(*shlex.split(run.log.splitlines()[-1])[1:]).exit_code == 0
    assert stack.sql("SELECT state FROM sluiceway_jobs") == [("cancelled",)] * 2


@pytest.mark.slow
@pytest.mark.real_workers
def test_it_waits_out_an_absent_redis_database_and_worker(stack, redis_server, postgres_server):
    run = stack.spawn("run", save("in.jsonl", "a", "b"), "-o", "out.jsonl")
    wait_until(lambda: "No worker is running" in run.log, TIMEOUT_S)
    for server, words in ((redis_server, "Redis is not"), (postgres_server, "database is")):
        server.stop()
        try:
            wait_until(lambda words=words: words in run.log, TIMEOUT_S)
        finally:
            server.start()

    stack.worker()

    wait_until(lambda: run.exit_code is not None, TIMEOUT_S)
    assert run.exit_code == 0
    assert [row["state"] for row in parsed(Path("out.jsonl").read_text())] == ["succeeded"] * 2


@pytest.mark.slow
def test_an_embedded_run_adopts_the_jobs_that_no_worker_took(stack):
    run = stack.spawn("run", save("in.jsonl", "a", "b"), "--run", "r")
    wait_until(lambda: "No worker is running" in run.log, TIMEOUT_S)
    run.kill()
    submitted = {job.id for job in stack.client.jobs(run="r")}
    bystander = stack.client.submit("Not a row of the file", run="r")
    stack.configure(redis_url=None)

    result = sluiceway("run", "in.jsonl", "--run", "r")

    assert {row["job_id"] for row in parsed(result.stdout)} == submitted
    assert prompts_sent(stack) == ["a", "b"]
    assert stack.sql("SELECT id FROM sluiceway_jobs WHERE state = 'queued'") == [(bystander.id,)]
