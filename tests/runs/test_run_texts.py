"""A run's stored cells and template last no longer than its jobs' own texts."""

import asyncio

import pytest

from sluiceway import AsyncClient
from sluiceway.runs import store
from sluiceway.tasks import app
from tests.jobs.test_erasure import SECRET
from tests.jobs.test_keep_texts import LEGAL, holders
from tests.support.operator import report
from tests.support.waiting import wait_until

pytestmark = [
    pytest.mark.in_process,
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning"),
]

ROWS = [{"text": text, "email": f"{SECRET} {text}"} for text in ("one", "two")]
OPTIONS = {"name": "labels", "prompt": "{# " + SECRET + " #}{{ text }}"}
DAY_S = 86_400


def figures(client):
    return store.figures(client._base.services.open().db, ["labels"]).get("labels")


@pytest.mark.on_both_databases
def test_erasing_a_job_erases_its_row_and_the_last_takes_the_template(stack):
    stack.sim.on("two", "bad_request")
    client = stack.start()
    first, _ = client.run(ROWS, **OPTIONS)
    assert holders(stack) == {"sluiceway_run_inputs", "sluiceway_run_rows"}

    report("erase", first["job_id"])

    assert f"{SECRET} one" not in str(stack.sql("SELECT content FROM sluiceway_run_rows"))
    assert [row["email"] for row in client.results("labels")] == [f"{SECRET} two"]
    report("erase", "--run", "labels")
    assert (holders(stack), client.results("labels")) == (set(), [])
    assert figures(client) == (2, 1, 1, 0, 0, 0)
    assert client.run(ROWS[:1], **OPTIONS) == client.results("labels")
    assert figures(client) == (1, 1, 0, 0, 0, 0)


@pytest.mark.on_both_databases
@pytest.mark.parametrize("setting", ["retention_days", "delete_after_days"])
def test_old_rows_go_with_their_jobs(stack, setting):
    client = stack.start(**{setting: 1})
    client.run(ROWS, **OPTIONS)
    stack.advance(2 * DAY_S)

    app.tasks["sluiceway.prune"].run()

    assert holders(stack) == set()
    assert (figures(client) is None) == (setting == "delete_after_days")


def test_a_run_that_waits_for_room_knows_its_total_and_stores_only_what_it_submitted(stack):
    stack.configure(accounts={"default": {"max_depth": 1}})  # With no worker.

    async def start_and_stop():
        async with AsyncClient() as client:
            run = asyncio.create_task(client.run(ROWS, **OPTIONS))
            await asyncio.to_thread(wait_until, lambda: figures(stack.client))
            with pytest.warns(UserWarning, match="2 more rows with no result"):
                assert await client.results("labels") == []
            run.cancel()
            await asyncio.gather(run, return_exceptions=True)

    asyncio.run(start_and_stop())

    assert figures(stack.client) == (2, 0, 0, 1, 0, 1)
    report("erase", "--run", "labels")
    assert holders(stack) == set()


def test_an_account_that_keeps_no_texts_keeps_no_cells(stack):
    out = stack.start(accounts=LEGAL).run(ROWS, account="legal", **OPTIONS)

    assert [row["state"] for row in out] == ["succeeded"] * 2
    assert holders(stack) == set()
