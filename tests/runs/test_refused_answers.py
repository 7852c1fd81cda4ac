"""An answer that the caller's own Pydantic validator refuses is a failure, wherever it is read."""

import asyncio

import pandas as pd
import pytest
from pydantic import BaseModel, field_validator

from sluiceway import AsyncClient, JobFailed
from sluiceway.testing.simulator import Answer
from tests.support.analyst import parsed, sluiceway

pytestmark = pytest.mark.in_process

ODD, EVEN = Answer(data={"number": 3}), Answer(data={"number": 4})


class Even(BaseModel):
    number: int

    @field_validator("number")
    @classmethod
    def _is_even(cls, number):
        if number % 2:
            raise ValueError("must be even\x00")
        return number


@pytest.fixture(scope="module")
def _started(shared_stack):
    shared_stack.start()


@pytest.fixture
def sim(sim):
    sim.configure(default=EVEN)
    return sim


def test_the_row_fails_everywhere_and_resuming_asks_the_model_again(client, sim, capsys):
    sim.on("Second", ODD, EVEN)
    frame, options = pd.DataFrame({"prompt": ["First", "Second"]}), {"name": "r", "schema": Even}

    with pytest.warns(UserWarning, match="No model answered 1 row"):
        out = client.run(frame, **options)

    assert list(out["state"]) == ["succeeded", "failed"]
    assert out.loc[1, ["answer", "number"]].isna().all()
    assert "invalid_response: the answer is not a valid Even: number: must be" in out["error"][1]
    assert "invalid_response, as on row 1" in capsys.readouterr().err
    assert [row["state"] for row in parsed(sluiceway("results", "r").stdout)] == list(out["state"])
    assert client.job(out["job_id"][1]).attempts()[0].billing == "billed"
    assert client.run(frame, dry_run=True, **options)["to_ask"] == 1

    again = client.run(frame, **options)

    assert (list(again["number"]), list(again["source"])) == ([4, 4], ["provider"] * 2)
    assert sim.totals.calls == 3


def test_a_rows_own_schema_and_fallback_apply(client, sim):
    sim.configure(default=ODD)
    rows = [
        {"prompt": "Own class", "schema": Even},
        {"prompt": "Own fallback", "schema": Even, "fallback": {"number": 0}},
    ]
    with pytest.warns(UserWarning, match="No model answered 2 rows"):
        failed, stood_in = client.run(rows)
    [lenient] = client.run([{"prompt": "Any", "schema": Even.model_json_schema()}], schema=Even)

    assert (failed["state"], lenient["number"]) == ("failed", 3)
    assert (stood_in["number"], stood_in["source"], stood_in["degraded"]) == (0, "fallback", True)


def test_a_refused_answer_frees_its_key_and_stays_out_of_the_history(client, sim):
    sim.script(ODD)
    fields = {"schema": Even, "key": "k", "entity": "ann", "history": 5}
    refused = client.submit("Pick", **fields)
    with pytest.raises(JobFailed, match="must be even"):
        refused.result(30)

    assert refused.status() == "failed"
    assert client.submit("Pick", **fields).result(30).data == Even(number=4)
    assert len(sim.requests[1].body["messages"]) == 1


def test_the_fallback_is_given_each_time_that_the_result_is_read(client, sim):
    sim.script(ODD)

    async def main():
        async with AsyncClient() as own:
            job = await own.submit("Twice", schema=Even, fallback={"number": 0})
            return [(await job.result(30)).data.number for _ in range(2)], await job.status()

    assert asyncio.run(main()) == ([0, 0], "failed")


def test_another_readers_class_does_not_fail_the_job(client, sim):
    sim.script(ODD)
    job = client.submit("Lenient", schema=Even.model_json_schema())
    with pytest.raises(JobFailed, match="must be even"):
        client.job(job.id, schema=Even).result(30)
    assert (job.status(), job.result(30).data) == ("succeeded", {"number": 3})
