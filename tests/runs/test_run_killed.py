"""A run that is killed, and resumed. Set KILLED_RUN_ROWS for a larger one."""

import json
import os
from collections import Counter
from pathlib import Path

import pytest

from tests.support.analyst import Analyst, parsed, save, sluiceway
from tests.support.stack import PENNY

pytestmark = pytest.mark.slow

ROWS = int(os.environ.get("KILLED_RUN_ROWS", 150))
SLOTS = max(20, ROWS // 50)


@pytest.fixture
def analyst(tmp_path):
    with Analyst(tmp_path) as analyst:
        # No test would outlast this lease, so a resumed run cannot be waiting for it.
        analyst.configure(worker={"lease": 3600})
        yield analyst


@pytest.mark.timeout(180 + ROWS // 5)
def test_killed_twice_it_writes_every_row_once_and_repeats_only_calls_in_flight(analyst):
    sim, prompts = analyst.sim, [f"Row {number}." for number in range(ROWS)]
    save("in.jsonl", *({"key": prompt, "prompt": prompt} for prompt in prompts))
    command = ["run", "in.jsonl", "-o", "out.jsonl", "--run", "big", "--concurrency", SLOTS]
    sim.configure(latency=0.05)

    for place in (ROWS // 3, 2 * ROWS // 3):
        stuck = prompts[place]
        sim.on(stuck, "timeout", "ok")  # So that the run cannot end before it is killed.
        run = analyst.start(*command)
        for calls in range(0, place, 100):  # In steps, so that the timeout need not grow.
            run.wait_for(lambda calls=calls: sim.totals.calls >= calls)
        run.wait_for(lambda stuck=stuck: any(each.prompt == stuck for each in sim.requests))
        assert len(run.kill_and_await_the_rest()) == 3  # The worker, Redis and its supervisor.
        assert not Path("out.jsonl").exists()
    summary = json.loads(sluiceway(*command, "--json").stdout)

    rows = parsed(Path("out.jsonl").read_text())
    assert [(row["key"], row["text"]) for row in rows] == [
        (prompt, f"Simulated answer to: {prompt}") for prompt in prompts
    ]
    sent = Counter(each.prompt for each in sim.requests)
    cut_off = sum(row["attempts"] - 1 for row in rows)
    print(f"{ROWS} rows, {sent.total()} requests, {cut_off} attempts cut off: {summary}")
    assert all(sent[row["key"]] <= row["attempts"] for row in rows)
    assert 2 <= sent.total() - ROWS <= cut_off <= 2 * SLOTS
    assert (summary["calls"], summary["output_tokens"]) == (ROWS + cut_off, 20 * ROWS)
    assert summary["held_usd"] == "0"


def test_rows_that_were_removed_or_edited_meanwhile_are_not_asked_for(analyst):
    analyst.sim.configure(default="timeout")
    save("in.jsonl", "removed", {"key": "k", "prompt": "old"}, "kept", "removed too")
    run = analyst.start("run", "in.jsonl", "--run", "r", "--concurrency", 1)
    run.wait_for(lambda: analyst.sim.totals.in_flight)
    run.kill_and_await_the_rest()
    analyst.sim.configure(default="ok")
    analyst.sim.reset()

    result = sluiceway("run", save("in.jsonl", {"key": "k", "prompt": "new"}, "kept"), "--run", "r")

    assert result.exit_code == 0
    assert "Cancelled 3 jobs" in result.stderr
    assert sorted(each.prompt for each in analyst.sim.requests) == ["kept", "new"]


def test_the_holds_of_a_run_that_is_never_resumed_do_not_block_the_next(analyst):
    analyst.configure(PENNY, budget={"daily_usd": "0.01"}, worker={"lease": 1})
    analyst.sim.configure(default="timeout")
    run = analyst.start("run", save("in.jsonl", "Hello"))
    run.wait_for(lambda: analyst.sim.totals.in_flight)
    run.kill_and_await_the_rest()

    result = sluiceway("run", "in.jsonl")

    assert [row["error"]["kind"] for row in parsed(result.stdout)] == ["budget"]
    assert "A budget is spent" in result.stderr
