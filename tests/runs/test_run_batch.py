"""`run --batch` with no server: it is stopped while the provider works, and collects later."""

import json
import sqlite3
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import pytest

from tests.support.analyst import Analyst, parsed, save, sluiceway
from tests.support.batches import BATCH_USD, QUICK
from tests.support.waiting import wait_until

PROMPTS = [f"Row {number}." for number in range(5)]


@pytest.fixture
def analyst(tmp_path):
    with Analyst(tmp_path) as analyst:
        analyst.configure(batches=QUICK)
        save("in.jsonl", *PROMPTS)
        yield analyst


@pytest.mark.slow
def test_a_killed_run_collects_its_batch_even_after_its_deadline(analyst):
    sim, command = analyst.sim, ["run", "in.jsonl", "--batch", "--run", "night", "-o", "out.jsonl"]
    sim.configure(batch_share=0)
    run = analyst.start(*command, "--deadline", "8h")
    run.wait_for(lambda: "You may stop now" in run.log)
    run.kill_and_await_the_rest()
    sim.configure(batch_share=1)
    wait_until(lambda: all(each.status == "completed" for each in sim.batches))
    with closing(sqlite3.connect(next(Path(".sluiceway").glob("*.db")))) as db, db:
        for table in ("sluiceway_jobs", "sluiceway_batches"):
            db.execute(f"UPDATE {table} SET deadline_at = deadline_at - 9 * 3600")

    provider = json.loads(Path("settings.json").read_text())["providers"]["main"]
    analyst.configure(providers={"renamed": provider}, batches=QUICK)
    run = analyst.start(*command)
    run.wait_for("cannot be collected")
    run.kill_and_await_the_rest()
    analyst.configure(batches=QUICK)

    summary = json.loads(sluiceway(*command, "--json").stdout)

    texts = [row["text"] for row in parsed(Path("out.jsonl").read_text())]
    assert texts == [f"Simulated answer to: {prompt}" for prompt in PROMPTS]
    assert sorted(each.prompt for each in sim.requests) == PROMPTS
    assert (summary["batched_calls"], summary["held_usd"]) == (5, "0")
    assert Decimal(summary["cost_usd"]) == Decimal(summary["batch_saved_usd"]) == 5 * BATCH_USD
    assert summary["this_time"]["cost_usd"] == summary["cost_usd"]
    assert sim.stored == []
    assert json.loads(sluiceway(*command, "--json").stdout)["this_time"]["calls"] == 0


def test_a_dry_run_gives_the_batch_price_unless_there_is_no_time(analyst):
    def estimate(*flags):
        return json.loads(sluiceway("run", "in.jsonl", "--dry-run", "--json", *flags).stdout)

    live, batched = estimate(), estimate("--batch")

    assert Decimal(batched["likely_usd"]) == Decimal(live["likely_usd"]) / 2 > 0
    assert Decimal(batched["most_usd"]) == Decimal(live["most_usd"]) / 2
    assert batched["batch_saved_usd"] == batched["likely_usd"]
    assert estimate("--batch", "--deadline", "2s") == live
    with_deadline = estimate("--batch", "--deadline", "8h")
    assert with_deadline["likely_usd"] == batched["likely_usd"]
    assert with_deadline["most_usd"] == live["most_usd"]
