"""`run`'s options and `results`, on one worker that the tests share."""

import json
import os
import sys
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from sluiceway import InvalidRequest
from sluiceway.cli import main
from sluiceway.runs.options import RunOptions
from sluiceway.testing.simulator import Answer
from tests.support.analyst import parsed, save, sluiceway
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process


@pytest.fixture(scope="module")
def _started(shared_stack):
    main = shared_stack.provider()
    shared_stack.start(
        providers={"main": main, "warm": main | {"params": {"temperature": 1}}},
        routes={"default": ["main"]},
    )


def test_a_few_rows_first_then_an_estimate_from_them_then_the_rest(sim):
    command = ["run", save("in.jsonl", *(f"Trial {n}" for n in range(10))), "--run", "trial"]
    command += ["--system", "Be brief", "--max-tokens", 500, "--temperature", 0]

    assert len(parsed(sluiceway(*command, "--limit", 3).stdout)) == 3
    estimate = json.loads(sluiceway(*command, "--dry-run", "--json").stdout)
    summary = json.loads(sluiceway(*command, "-o", "out.parquet", "--json").stdout)

    assert (estimate["to_ask"], estimate["input_tokens"]) == (7, 70)
    assert (estimate["likely_output_tokens"], estimate["most_output_tokens"]) == (140, 3500)
    assert "3 answered rows" in estimate["likely_basis"]
    assert estimate["likely_usd"] == summary["this_time"]["cost_usd"]
    assert Decimal(estimate["most_usd"]) > 20 * Decimal(estimate["likely_usd"])
    assert pq.read_table("out.parquet").num_rows == sim.totals.calls == 10
    body = sim.requests[0].body
    assert body["messages"][0] == {"role": "system", "content": "Be brief"}
    assert (body["max_completion_tokens"], body["temperature"]) == (500, 0)


def test_samples_are_a_call_each_and_more_can_be_added(sim):
    command = ["run", save("in.jsonl", {"key": "k", "prompt": "Toss"}, "Roll"), "--run", "dice"]
    sluiceway(*command, "--samples", 2)
    rows = parsed(sluiceway(*command, "--samples", 3).stdout)

    expected = [(key, sample) for key in ("k", None) for sample in (1, 2, 3)]
    assert [(row["key"], row["sample"]) for row in rows] == expected
    assert ({row["source"] for row in rows}, sim.totals.calls) == ({"provider"}, 6)
    stored = parsed(sluiceway("results", "dice").stdout)
    assert {(row["key"], row["sample"]) for row in stored} == set(expected)


@pytest.mark.parametrize(
    ("row", "calls"),
    [
        ({"prompt": "Same", "route": "warm"}, 3),
        ({"prompt": "Same", "route": "warm", "temperature": 0}, 1),
        ({"body": {"messages": [{"role": "user", "content": "Same"}]}}, 3),
        ({"body": {"messages": [{"role": "user", "content": "Same"}], "temperature": 0}}, 1),
    ],
)
def test_identical_rows_share_a_call_only_if_their_answers_would_not_vary(sim, row, calls):
    rows = [row | ({"custom_id": key} if "body" in row else {}) for key in "abc"]
    assert sluiceway("run", save("in.jsonl", *rows)).exit_code == 0
    assert sim.totals.calls == calls


def test_logprobs_and_annotations_are_in_every_output(sim):
    sim.script(Answer("Yes", citations=("https://example.com/source",)))
    row = {"prompt": "Sure?", "params": {"logprobs": True}}
    command = ["run", save("in.jsonl", row), "--run", "sure"]

    [line] = parsed(sluiceway(*command).stdout)
    [batch_line] = parsed(sluiceway(*command, "--format", "openai").stdout)
    for name in ("out.csv", "out.parquet", "out.xlsx"):
        sluiceway(*command, "-o", name)

    logprobs, annotations = line["logprobs"], line["annotations"]
    assert logprobs["content"][0]["token"] == "Yes"
    assert annotations[0]["url_citation"]["url"] == "https://example.com/source"
    [choice] = batch_line["response"]["body"]["choices"]
    assert (choice["logprobs"], choice["message"]["annotations"]) == (logprobs, annotations)
    for table in pd.read_csv("out.csv"), pd.read_parquet("out.parquet"), pd.read_excel("out.xlsx"):
        cells = table.loc[0, ["logprobs", "annotations"]]
        assert list(map(json.loads, cells)) == [logprobs, annotations]


def test_standard_input(sim):
    result = CliRunner().invoke(
        main, ["run", "-", "--format", "csv"], input="prompt,n\nPiped,007\n"
    )
    assert result.stdout.splitlines()[1].startswith("Piped,007,Simulated answer to: Piped,")


def test_results_while_a_run_waits_and_a_deadline_that_ends_it(sim, shared_stack):
    sim.on("Stuck", "timeout")
    path = Path(save("in.jsonl", {"key": "a", "prompt": "Quick"}, "Stuck")).absolute()
    before = time.time()
    run = shared_stack.spawn("run", path, "--run", "partly", "--deadline", "1h")
    wait_until(lambda: "1 result, and 1 more" in sluiceway("results", "partly").stderr, 60)

    assert sluiceway("results", "partly", "-o", "so-far.csv").exit_code == 0
    _, line = Path("so-far.csv").read_text().splitlines()
    assert line.startswith("a,Quick,Simulated answer to: Quick,succeeded")
    query = "SELECT deadline_at FROM sluiceway_jobs WHERE run = 'partly' AND finished_at IS NULL"
    assert before - 1 < shared_stack.sql(query)[0][0] - 3600 < time.time() + 1
    run.kill()


def test_resuming_gives_waiting_rows_the_new_deadline(sim, shared_stack):
    path = Path(save("in.jsonl", {"prompt": "Late", "route": "warm"})).absolute()
    sluiceway("pause", "warm")
    try:
        run = shared_stack.spawn("run", path, "--run", "late", "--deadline", "1h")
        wait_until(lambda: shared_stack.client.jobs(run="late", state="waiting"), 60)
        run.kill()
        result = sluiceway("run", path, "--run", "late", "--deadline", "1s")
    finally:
        sluiceway("resume", "warm")
    assert [row["error"]["kind"] for row in parsed(result.stdout)] == ["deadline"]
    assert "--deadline 1s" in result.stderr


def test_results_of_no_run(sim):
    result = sluiceway("results", "never")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "No run named 'never'" in result.stderr


@pytest.mark.parametrize("arguments", [["in.parquet"], ["in.jsonl", "-o", "out.xlsx"]])
def test_a_missing_extra_is_named_before_anything_is_paid_for(sim, monkeypatch, arguments):
    save("in.jsonl", "Hello")
    os.link("in.jsonl", "in.parquet")
    for library in ("pyarrow", "openpyxl"):
        monkeypatch.setitem(sys.modules, library, None)
    result = sluiceway("run", *arguments)
    assert (result.exit_code, sim.totals.calls) == (2, 0)
    assert "`tables` extra: pip install 'openpyxl>=3.1' 'pyarrow>=18'\n" in result.stderr


def deadline_at(deadline):
    return RunOptions(run="r", deadline=deadline).deadline_at("Asia/Tokyo")


def test_a_deadline_is_a_span_or_a_time():
    later = datetime.now(UTC).replace(second=0, microsecond=0) + timedelta(hours=23)
    in_tokyo = later + timedelta(hours=9)
    times = (later, later.isoformat(), f"{in_tokyo:%Y-%m-%d %H:%M}", f"{in_tokyo:%H:%M}")
    assert set(map(deadline_at, times)) == {later.timestamp()}
    for span in ("23h", "22h 60m", 23 * 3600, timedelta(hours=23)):
        assert time.time() - 0.001 < deadline_at(span) - 23 * 3600 < time.time() + 0.001


@pytest.mark.parametrize("deadline", ["soon", "25:00", "0s", "2001-01-01", "9" * 30, float("nan")])
def test_a_bad_deadline(deadline):
    with pytest.raises(InvalidRequest, match="deadline: "):
        deadline_at(deadline)
