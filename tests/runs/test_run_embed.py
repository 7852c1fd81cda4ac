"""`run --embed`, and batch lines for embeddings."""

import base64
import csv
import json
from array import array
from decimal import Decimal
from pathlib import Path

import narwhals as nw
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sluiceway import Client, InvalidRequest, Settings
from sluiceway.testing.simulator import vector_for
from tests.support.analyst import parsed, save, sluiceway
from tests.support.batches import QUICK
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process

SIZE = 8


@pytest.fixture(scope="module")
def _started(shared_stack):
    shared_stack.sim.configure(usage=None, dimensions=SIZE)
    vectors = shared_stack.provider(api="embeddings", model="mini", price={"input": 1})
    shared_stack.start(providers={"vectors": vectors}, batches=QUICK)


@pytest.fixture
def sent(shared_stack, _started, monkeypatch, tmp_path):
    """Return the texts that were billed since it was last called."""
    monkeypatch.chdir(tmp_path)

    def sent():
        billed = [each for each in shared_stack.sim.requests if each.usage]
        shared_stack.sim.reset()
        return [text for each in billed for text in each.body["input"]]

    sent()
    return sent


def table(texts):
    pq.write_table(pa.table({"id": range(len(texts)), "Text": texts}), "in.parquet")
    return "in.parquet"


def expected(texts):
    return [vector_for(text, SIZE) for text in texts]


def test_texts_share_calls_and_resuming_pays_only_for_new_ones(sent, shared_stack):
    texts = [f"Passage {number}" for number in range(300)]
    options = ["--embed", "text", "--run", "passages"]

    assert sluiceway("run", table([*texts, texts[0]]), *options, "-o", "out.parquet").exit_code == 0

    out = pq.read_table("out.parquet")
    assert out.column_names == ["id", "Text", "vector", "state", "error", "model", "job_id"]
    assert out["vector"].type.value_type == pa.float32()
    assert out["vector"].to_pylist() == expected([*texts, texts[0]])
    assert (shared_stack.sim.totals.calls, sorted(sent())) == (2, sorted(texts))

    edited = ["New", *reversed(texts[1:])]
    estimate = json.loads(sluiceway("run", table(edited), *options, "--dry-run", "--json").stdout)
    again = parsed(sluiceway("run", "in.parquet", *options).stdout)
    replayed = parsed(sluiceway("run", "in.parquet", *options, "--replay", "passages").stdout)
    stored = {row["text"]: row["vector"] for row in parsed(sluiceway("results", "passages").stdout)}

    assert (estimate["rows"], estimate["to_ask"], estimate["likely_output_tokens"]) == (300, 1, 0)
    assert (
        [row["vector"] for row in again] == [row["vector"] for row in replayed] == expected(edited)
    )
    assert [stored[text] for text in edited] == expected(edited)
    assert sent() == ["New"]


def test_a_refused_text_fails_alone_and_is_asked_for_again(sent, shared_stack):
    shared_stack.sim.on("Poison", "bad_request")
    command = ["run", table(["Good", "Poison", "Fine"]), "--embed", "text", "--run", "some"]

    assert sluiceway(*command, "-o", "out.csv").exit_code == 1

    with Path("out.csv").open(encoding="utf-8-sig") as file:
        good, bad, _ = csv.DictReader(file)
    assert [json.loads(good["vector"])] == expected(["Good"])
    assert (bad["vector"], bad["state"], bad["error"][:11]) == ("", "failed", "bad_request")
    assert sorted(sent()) == ["Fine", "Good"]
    assert [row["vector"] for row in parsed(sluiceway(*command).stdout)][1:2] == expected(
        ["Poison"]
    )
    assert sent() == ["Poison"]


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, pa.Table.from_pylist, list])
def test_a_frame_gets_a_column_of_vectors(sent, shared_stack, kind):
    out = shared_stack.client.run(kind([{"text": "a"}, {"text": "b"}]), embed="text")
    rows = out if kind is list else nw.from_native(out).rows(named=True)
    assert [list(row["vector"]) for row in rows] == expected("ab")


def test_a_run_never_mixes_two_models_vectors(sent, shared_stack):
    rows = [{"text": "a"}, {"text": "b"}]
    shared_stack.client.run(rows[:1], embed="text", name="mixed")
    other = shared_stack.provider(api="embeddings", model="maxi")
    with Client(Settings(providers={"vectors": other})) as client:
        with pytest.raises(InvalidRequest, match=r"two models.* mini.* maxi"):
            client.run(rows, embed="text", name="mixed")
        assert sent() == ["a"]
        client.run(rows, embed="text", name="mixed", redo=True)
    assert sorted(sent()) == ["a", "b"]


@pytest.mark.parametrize(
    ("texts", "options", "words"),
    [
        ([" ", None], [], "'text', which the prompt uses, is empty or missing in every row"),
        (["a"], ["--samples", 2], "--samples"),
        (["a"], ["--system", "Be brief"], "system"),
        (["a"], ["-o", "out.xlsx"], ".parquet"),
        (["a"], ["--format", "openai"], ".parquet"),
    ],
)
def test_bad_input_sends_nothing(sent, texts, options, words):
    result = sluiceway("run", table(texts), "--embed", "text", *options)
    assert (result.exit_code, sent()) == (2, [])
    assert words in result.stderr


def test_batch_lines_for_embeddings(sent):
    body = {"model": "mini", "input": ["a", "b"]}
    line = {"custom_id": "pair", "method": "POST", "url": "/v1/embeddings", "body": body}
    command = ["run", save("in.jsonl", line), "--run", "lines"]

    [as_openai] = parsed(sluiceway(*command, "--format", "openai").stdout)
    [as_json] = parsed(sluiceway(*command).stdout)
    [as_csv] = csv.DictReader(sluiceway(*command, "--format", "csv").stdout.splitlines())

    assert [each["embedding"] for each in as_openai["response"]["body"]["data"]] == expected("ab")
    assert as_json["vectors"] == json.loads(as_csv["vectors"]) == expected("ab")
    assert sent() == ["a", "b"]


def test_a_batch_line_in_base64_and_one_with_a_refused_text(sent, shared_stack):
    shared_stack.sim.on("Bane", "bad_request")
    bodies = [{"input": "a", "encoding_format": "base64"}, {"input": ["b", "Bane"]}]
    lines = [
        {"custom_id": str(n), "url": "/v1/embeddings", "body": b} for n, b in enumerate(bodies)
    ]

    good, bad = parsed(sluiceway("run", save("in.jsonl", *lines), "--format", "openai").stdout)

    [item] = good["response"]["body"]["data"]
    assert [array("f", base64.b64decode(item["embedding"])).tolist()] == expected("a")
    assert bad["response"] is None and "input.1" in bad["error"]["message"]


def test_the_client_and_the_command_share_a_runs_vectors(sent, shared_stack):
    shared_stack.client.embed(["a", "b"], run="both", dimensions=4)
    options = ["--embed", "text", "--run", "both", "--dimensions", 4]
    rows = parsed(sluiceway("run", table(["b", "c"]), *options).stdout)
    assert [row["vector"] for row in rows] == [vector_for(text, 4) for text in "bc"]
    assert shared_stack.client.embed(["c", "a"], run="both", dimensions=4).cost_usd == 0
    assert sent() == ["a", "b", "c"]


def test_texts_go_through_a_batch_at_half_price(sent, shared_stack):
    texts = [f"Overnight {number}" for number in range(300)]
    options = ["--embed", "text", "--batch", "--run", "overnight", "-o", "out.parquet", "--json"]

    summary = json.loads(sluiceway("run", table(texts), *options).stdout)

    assert pq.read_table("out.parquet")["vector"].to_pylist() == expected(texts)
    lines = shared_stack.sim.requests
    assert [bool(each.batch) for each in lines] == [True] * summary["batched_calls"] == [True] * 2
    half = Decimal(shared_stack.client.usage(run="overnight").input_tokens) / 10**6 / 2
    assert Decimal(summary["cost_usd"]) == Decimal(summary["batch_saved_usd"]) == half > 0
    query = "SELECT id FROM sluiceway_batches WHERE ended_at IS NULL"
    wait_until(lambda: not shared_stack.sql(query))  # Before the simulator forgets the batch.
    assert sorted(sent()) == sorted(texts)
