"""`client.run` and `client.map` on lists and data frames, on one worker that the tests share."""

import asyncio
from decimal import Decimal
from pathlib import Path

import narwhals as nw
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pydantic import BaseModel

from sluiceway import AsyncClient, InvalidRequest
from sluiceway.testing.simulator import Answer
from tests.support.analyst import sluiceway
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process

TICKETS = {"Ticket ID": ["007", "008", "009"], "text": ["Late", None, "Rude"], "stars": [1, 2, 3]}
KINDS = {
    "dicts": lambda columns: pd.DataFrame(columns).to_dict("records"),  # With NaN for None.
    "pandas": pd.DataFrame,
    "nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "polars": pl.DataFrame,
    "arrow": pa.table,
}


class Label(BaseModel):
    team: str
    tags: list[str]


@pytest.fixture
def sim(sim):
    Path("ask.j2").write_text("Classify {{ text }}.")
    sim.configure(default="ok")
    return sim


def records(rows):
    return rows if isinstance(rows, list) else nw.from_native(rows).rows(named=True)


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_type_comes_back_and_a_rerun_pays_only_for_what_failed(client, sim, kind):
    sim.configure(default=(answer := Answer(data={"team": "post", "tags": ["a"]})))
    sim.on("Rude", "bad_request", answer)
    rows = KINDS[kind](TICKETS)
    options = {"name": kind, "template": "ask.j2", "schema": Label, "max_usd": 5}

    with pytest.warns(UserWarning) as warned:
        out = client.run(rows, **options)

    assert type(out) is type(rows)
    assert list(records(rows)[0]) == list(TICKETS)
    good, _, failed = records(out)
    assert list(good)[:7] == [*TICKETS, "answer", "team", "tags", "state"]
    assert (good["Ticket ID"], good["team"], list(good["tags"])) == ("007", "post", ["a"])
    cost = Decimal("0.000011") if kind == "dicts" else 0.000011
    assert (good["cost_usd"], failed["state"]) == (cost, "failed")
    assert pd.isna(failed["team"])
    assert sorted(r.prompt for r in sim.requests) == [
        "Classify .",
        "Classify Late.",
        "Classify Rude.",
    ]
    gap, failure = (str(each.message) for each in warned)
    assert gap.endswith("row 1.")
    assert f"name={kind!r}" in failure

    with pytest.warns(UserWarning, match="is empty"):
        assert client.run(rows, dry_run=True, **options)["to_ask"] == 1
        again = client.run(rows, **options)
    assert ([row["team"] for row in records(again)], sim.totals.calls) == (["post"] * 3, 4)


def test_the_index_is_kept_through_limit_and_samples(client):
    index = pd.MultiIndex.from_tuples([("b", 9), ("b", 9), ("a", 1)], names=["shop", "day"])
    frame = pd.DataFrame({"prompt": ["x", "y", "z"], 0: [object()] * 3}, index=index)

    whole = client.run(frame.iloc[::-1])
    some = client.run(frame.iloc[::-1], limit=2, samples=2)

    pd.testing.assert_frame_equal(whole[["prompt", 0]], frame.iloc[::-1])
    assert list(whole["answer"].str[-1]) == ["z", "y", "x"]
    assert list(some.index) == [("a", 1), ("a", 1), ("b", 9), ("b", 9)]
    assert list(zip(some["answer"].str[-1], some["sample"], strict=True)) == [
        ("z", 1),
        ("z", 2),
        ("y", 1),
        ("y", 2),
    ]


def test_a_frame_resumes_the_run_that_the_command_began(client, sim):
    Path("in.csv").write_text("text,id\n1,a\n2,b\n")
    sluiceway("run", "in.csv", "--template", "ask.j2", "--run", "both")
    client.run(pd.DataFrame({"text": [1.0, 2.0, 2.5]}), template="ask.j2", name="both")
    assert sim.totals.calls == 3


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (pd.DataFrame({"text": [float("nan"), None]}), {"template": "ask.j2"}, "in every row"),
        (pl.DataFrame({"text": [float("nan")]}), {"template": "ask.j2"}, "in every row"),
        (pd.DataFrame({"prompt": ["a", None]}), {}, "row 1: its prompt is empty"),
        (pd.DataFrame({"text": ["a"]}), {}, "no column 'prompt'"),
        (pd.DataFrame([["a", "b"]], columns=["prompt"] * 2), {}, "same name"),
        (pd.DataFrame({"prompt": []}), {}, "no rows"),
        (pl.LazyFrame({"prompt": ["a"]}), {}, "not a LazyFrame"),
        ("tickets.csv", {}, "read it into a frame"),
        (["a"], {}, "row 0"),
        ([{"prompt": "a", "key": "k"}] * 2, {}, "row 1: .* on row 0"),
        ([{"prompt": "a"}], {"max_used": 1}, "did you mean `max_usd`"),
        ([{"prompt": "a"}], {"max_usd": -1}, "max_usd"),
        ([{"prompt": "a"}], {"samples": 0}, "samples"),
        ([{"prompt": "a"}], {"run": "r"}, "`name`"),
    ],
)
def test_bad_rows_or_options_send_nothing(client, sim, rows, options, message):
    with pytest.raises(InvalidRequest, match=message):
        client.run(rows, **options)
    assert sim.totals.calls == 0


def test_map_takes_a_series(client):
    replies = client.map(pd.Series(["x", "y"], index=["a", 7]))
    assert {name: reply.text[-1] for name, reply in replies.items()} == {"a": "x", 7: "y"}
    assert list(client.map(pl.Series(["x", "y"]))) == [0, 1]
    with pytest.raises(InvalidRequest, match="repeats a label"):
        client.map(pd.Series(["x", "y"], index=[1, 1]))
    with pytest.raises(InvalidRequest, match="use `run`"):
        client.map(pd.DataFrame({"prompt": ["x"]}))


def test_cancelling_an_async_run_stops_it_and_the_same_name_goes_on(client, sim):
    rows = [{"prompt": f"Row {number}"} for number in range(5)]

    async def main():
        async with AsyncClient() as own:
            sluiceway("pause", "main")
            task = asyncio.create_task(own.run(rows, name="async"))
            await asyncio.to_thread(
                wait_until, lambda: len(client.jobs(run="async", state="waiting")) == 5
            )
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert len(await own.jobs(run="async", state="cancelled")) == 5
            sluiceway("resume", "main")
            return await own.run(rows, name="async", progress=False)

    assert [row["answer"][-5:] for row in asyncio.run(main())] == [row["prompt"] for row in rows]
    assert sim.totals.calls == 5
