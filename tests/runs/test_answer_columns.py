"""The answer columns: an earlier run's are replaced, and the user's own are never shadowed."""

import json
from pathlib import Path

import narwhals as nw
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pydantic import BaseModel

from sluiceway import InvalidRequest
from sluiceway.testing.simulator import Answer
from tests.support.analyst import parsed, sluiceway

pytestmark = pytest.mark.in_process

SCHEMA = {"type": "object", "properties": {"team": {"type": "string"}}}
KINDS = [list, pd.DataFrame, pl.DataFrame, pa.Table.from_pylist]
STATUS = ["state", "error", "source", "degraded", "model", "finish_reason", "cost_usd", "job_id"]
READERS = {"csv": pd.read_csv, "xlsx": pd.read_excel, "parquet": pd.read_parquet}


@pytest.fixture(scope="module")
def _started(shared_stack):
    vectors = shared_stack.provider(api="embeddings", price={"input": 1})
    providers = {"main": shared_stack.provider(), "vectors": vectors}
    shared_stack.start(providers=providers, cache={"enabled": False})


@pytest.fixture
def sim(sim):
    Path("team.json").write_text(json.dumps(SCHEMA))
    sim.configure(default=Answer(data={"team": "post"}))
    return sim


def records(rows):
    return rows if isinstance(rows, list) else nw.from_native(rows).rows(named=True)


@pytest.mark.parametrize("column", ["team", "Team", "state", "answer", "reasoning"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_column_of_the_users_own_is_refused(client, sim, kind, column):
    rows = kind([{"prompt": "Late", column: "known"}])
    for dry_run in (True, False):
        with pytest.raises(InvalidRequest, match=f"named '{column}'. Rename .* prefix='ai_'"):
            client.run(rows, schema=SCHEMA, dry_run=dry_run)
    assert sim.totals.calls == 0


def test_a_prefix_is_the_way_out(client):
    frame = pd.DataFrame({"prompt": ["Late"], "team": ["billing"], "state": ["TX"]})

    out = client.run(frame, schema=SCHEMA, prefix="ai_")

    assert list(out) == [*frame, *(f"ai_{name}" for name in ("answer", "team", *STATUS))]
    assert list(out.loc[0, ["team", "ai_team", "state"]]) == ["billing", "post", "TX"]
    assert list(client.run(out, schema=SCHEMA, prefix="ai_")) == list(out)


@pytest.mark.parametrize("kind", KINDS)
def test_an_earlier_runs_answers_are_replaced(client, sim, kind):
    sim.script(Answer(data={"team": "billing"}, reasoning="Hmm"))
    first = client.run(kind([{"prompt": "Late"}]), schema=SCHEMA)

    [row] = records(client.run(first, schema=SCHEMA))

    assert list(row) == ["prompt", "answer", "team", *STATUS]
    assert (records(first)[0]["reasoning"], records(first)[0]["team"]) == ("Hmm", "billing")
    assert row["team"] == "post"


def test_labels_beside_an_earlier_runs_answers_are_still_the_users_own(client):
    first = client.run(pd.DataFrame({"prompt": ["Late"], "team": ["billing"]}))
    relabelled = first.drop(columns="answer").assign(answer="known")
    of_an_old_release = first.assign(reply_answer="made")

    for frame in (first, first[sorted(first)]):
        with pytest.raises(InvalidRequest, match="'team'"):
            client.run(frame, schema=SCHEMA)
    for frame in (relabelled, of_an_old_release):
        with pytest.raises(InvalidRequest, match="'answer'"):
            client.run(frame)


def test_vectors_replace_only_an_earlier_runs(client, sim):
    sim.configure(default="ok")
    first = client.run(pl.DataFrame({"text": ["a"]}), embed="text")
    assert client.run(first, embed="text").columns == first.columns
    with pytest.raises(InvalidRequest, match="named 'vector'"):
        client.run(first.select("text", "vector"), embed="text")


@pytest.mark.parametrize("ending", READERS)
def test_a_file_is_refused_or_has_its_answers_replaced(sim, ending):
    Path("in.csv").write_text("prompt,team\nLate,billing\n")
    options = ["--schema", "team.json", "-o", f"first.{ending}"]
    for dry_run in (["--dry-run"], []):
        refused = sluiceway("run", "in.csv", *options, *dry_run)
        assert (refused.exit_code, sim.totals.calls) == (2, 0)
        assert "--prefix ai_" in refused.stderr

    sim.script(Answer(data={"team": "legal"}))
    sluiceway("run", "in.csv", *options, "--prefix", "ai_")
    sluiceway("run", f"first.{ending}", *options[:3], f"second.{ending}", "--prefix", "ai_")

    first, second = (READERS[ending](f"{name}.{ending}") for name in ("first", "second"))
    assert list(first) == list(second)
    assert [*first["ai_team"], *second["ai_team"], *second["team"]] == ["legal", "post", "billing"]


def test_a_replaced_column_of_a_parquet_file_may_change_its_type(client, sim):
    sim.script(Answer(data={"team": 7}))
    first = client.run(pd.DataFrame({"prompt": ["Late"]}), schema={"properties": {"team": {}}})
    first.astype({"team": "Int64"}).assign(note="kept").to_parquet("in.parquet")

    sluiceway("run", "in.parquet", "--schema", "team.json", "-o", "out.parquet")

    assert list(pd.read_parquet("out.parquet").loc[0, ["note", "team"]]) == ["kept", "post"]


def test_json_lines_keep_the_answer_apart_and_need_no_prefix(sim):
    Path("in.csv").write_text("prompt,team,state\nLate,billing,TX\n")
    [row] = parsed(sluiceway("run", "in.csv", "--schema", "team.json").stdout)
    assert (row["team"], row["data"]) == ("billing", {"team": "post"})
    assert (row["input_state"], row["state"]) == ("TX", "succeeded")


class Task(BaseModel):
    hours: int
    steps: list["Task"]


def test_a_recursive_model_has_its_columns_too(client, sim):
    """Pydantic makes the root of its schema a `$ref`."""
    sim.script(Answer(data={"hours": 2, "steps": []}))

    out = client.run(pl.DataFrame({"prompt": ["Plan"]}), schema=Task)

    assert out.select("hours", "steps").rows() == [(2, [])]
