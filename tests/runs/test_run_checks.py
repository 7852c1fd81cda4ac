"""What `run` says before anything is submitted: refusals, and the dry run."""

import json
from pathlib import Path

import pytest

from tests.support.analyst import Analyst, save, sluiceway
from tests.support.stack import PENNY

ASSUMPTION = "assuming answers of 200 tokens; run a few rows with --limit to find out"


@pytest.fixture
def analyst(tmp_path):
    with Analyst(tmp_path) as analyst:
        yield analyst


def batch_line(key, url="/v1/chat/completions"):
    body = {"model": "sim", "messages": [{"role": "user", "content": "Hello"}]}
    return json.dumps({"custom_id": key, "method": "POST", "url": url, "body": body}) + "\n"


@pytest.mark.parametrize(
    ("name", "content", "options", "words"),
    [
        ("a.jsonl", "".join(map(batch_line, "aba")), [], ["'a'", "line 1", "line 3"]),
        ("a.jsonl", batch_line("a", "/v1/moderations"), [], ["line 1", "/v1/chat/completions"]),
        ("a.csv", "prompt,id\nfine,1\nbad,2,3\n", [], ["line 3", "3 cells"]),
        ("a.csv", "prompt,id,id\na,1,2\n", [], ["two columns are named 'id'"]),
        ("a.csv", "", [], ["empty"]),
        ("a.csv", "prompt\n", [], ["no rows"]),
        ("a.csv", "prompt\na\n", ["-o", "a.csv"], ["is an input"]),
        ("a.csv", "prompt\na\n", ["--max-usd", "-1"], ["--max-usd", "dollars"]),
        ("a.csv", "prompt\na\n", ["--max-usd", "nan"], ["--max-usd", "dollars"]),
        ("a.csv", "prompt\na\n", ["--route", "mian"], ["did you mean `main`"]),
        ("a.csv", "prompt\na\n", ["--run", ""], ["run"]),
        ("a.csv", "prompt\na\n", ["--simulate", "--replay", "x"], ["--simulate"]),
    ],
)
def test_bad_input_stores_and_sends_nothing(analyst, name, content, options, words):
    Path(name).write_text(content)
    result = sluiceway("run", name, *options)
    assert (result.exit_code, result.stdout) == (2, "")
    assert [word for word in words if word not in result.stderr] == []
    assert not Path(".sluiceway").exists()
    assert Path(name).read_text() == content
    assert analyst.sim.totals.calls == 0


@pytest.mark.parametrize("command", [["run", "in.jsonl"], ["dev"]])
def test_a_key_alone_turns_nothing_on(analyst, command):
    save("in.jsonl", "Hello")
    result = sluiceway(*command, SLUICEWAY_CONFIG=None, OPENAI_API_KEY="sk-unused")
    assert result.exit_code == 2
    assert "SLUICEWAY_MODEL" in result.stderr


def test_an_unknown_recording_is_refused(analyst):
    result = sluiceway("run", save("in.jsonl", "Hello"), "--replay", "nightly")
    assert result.exit_code == 2
    assert "No run named 'nightly'" in result.stderr


@pytest.mark.parametrize(
    ("limits", "seconds"),
    [({}, None), ({"rpm": 60}, 100), ({"rpm": 60, "tpm": 1001}, 6000)],
)
def test_a_dry_run_gives_count_cost_and_time(analyst, limits, seconds):
    analyst.configure(PENNY | limits)
    save("in.jsonl", *(f"{number:4}" for number in range(100)))  # One token in, by the estimate.
    result = sluiceway("run", "in.jsonl", "--dry-run", "--json", "--run", "new", "-o", "out.csv")
    assert json.loads(result.stdout) == {
        "rows": 100,
        "to_ask": 100,
        "refused": 0,
        "calls": 100,
        "input_tokens": 100,
        "likely_output_tokens": 20_000,
        "most_output_tokens": 100_000,
        "likely_usd": "0.2",
        "likely_basis": ASSUMPTION,
        "most_usd": "1",
        "most_with_retries_usd": "3",
        "seconds": seconds,
        "batched": 0,
        "batch_saved_usd": "0",
        "likely_cached_tokens": 0,
        "prompt_cache_saved_usd": "0",
        "warnings": [],
    }
    assert {path.name for path in analyst.folder.iterdir()} == {"in.jsonl", "settings.json"}
    assert analyst.sim.totals.calls == 0


def test_a_dry_run_in_words(analyst):
    analyst.configure(PENNY | {"rpm": 1})
    save("in.jsonl", *map(str, range(90)))
    assert sluiceway("run", "in.jsonl", "--dry-run").stdout.splitlines() == [
        "Rows    90",
        "Tokens  about 90 in; likely 18,000 out and at most 90,000",
        f"Cost    likely $0.18, {ASSUMPTION}",
        "        at most $0.90 for 90 calls, or $2.70 if every retry were used and billed",
        "Time    about 1 hour and 30 minutes at the limits that are set",
    ]
    assert "unknown" in sluiceway("run", "in.jsonl", "--dry-run", SLUICEWAY_CONFIG=None).stdout


def test_a_dry_run_names_the_budget_that_may_not_last(analyst):
    analyst.configure(PENNY, budget={"daily_usd": "0.01"})
    result = sluiceway("run", save("in.jsonl", "a", "b"), "--dry-run", "--max-usd", "0.02")
    assert "The daily budget is $0.01" in result.stderr
    assert "--max-usd" not in result.stderr
