"""Jobs that a worker cannot handle as it does others. They end, and harm no other."""

from decimal import Decimal
from functools import partial
from unittest import mock

import pytest

from sluiceway import JobFailed
from sluiceway.providers.http.provider import HttpProvider
from sluiceway.testing.simulator import Answer
from sluiceway.worker import attempt
from tests.support.backlog import count
from tests.support.faults import HANG
from tests.support.stack import PENNY
from tests.support.waiting import wait_until


def calls_for(stack, prompt):
    return sum(each.prompt == prompt for each in stack.sim.requests)


@pytest.mark.slow
def test_a_job_that_kills_workers_takes_no_neighbour_along(stack):
    stack.sim.on("poison", HANG)
    for neighbour in ("first", "last"):
        stack.sim.on(neighbour, HANG, HANG, Answer(delay=1))
    stack.configure(worker={"lease": 2})
    first, poison, last = [stack.client.submit(text) for text in ("first", "poison", "last")]

    for deaths in (1, 2):
        worker = stack.worker()
        wait_until(lambda deaths=deaths: stack.sim.totals.calls == 3 * deaths)
        worker.kill()
    worker = stack.worker()
    wait_until(lambda: calls_for(stack, "poison") == 3)
    worker.kill()
    # A claim alone would have counted against it, had the crash come at that moment.
    assert count(stack, f"id = '{last.id}' AND passes = 2") == 1
    stack.worker()

    with pytest.raises(JobFailed, match="worker_lost"):
        poison.result(30)
    assert [job.result(30).source for job in (first, last)] == ["provider"] * 2


def plant_a_bug(owner, name):
    def bug(*arguments, **options):
        raise KeyError(str(arguments))

    mock.patch.object({"adapter": HttpProvider, "attempt": attempt}[owner], name, bug).start()


@pytest.mark.parametrize(
    ("place", "cost", "uncertain"),
    [(("adapter", "send"), "0", "0.01"), (("attempt", "validate"), "0.0002", "0")],
)
def test_a_bug_in_the_worker_ends_the_job_with_its_call_booked(stack, place, cost, uncertain):
    stack.configure(PENNY)
    worker = stack.worker(alter=partial(plant_a_bug, *place))

    with pytest.raises(JobFailed, match=r"unknown: .* unexpected KeyError"):
        stack.client.submit("My secret", schema={"type": "object"}).result(30)

    usage = stack.client.usage()
    assert (usage.cost_usd, usage.uncertain_usd) == (Decimal(cost), Decimal(uncertain))
    assert "in bug" in worker.log
    assert "My secret" not in worker.log


@pytest.mark.in_process
@pytest.mark.parametrize("error", ["query_canceled", "data_exception"])
def test_a_group_commit_that_the_database_refuses_goes_row_by_row(stack, error):
    """The first of these errors is that of a statement that has run out of time."""
    stack.sql(
        "CREATE SEQUENCE refusals;"  # It is not rolled back.
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
        "IF (SELECT count(*) FROM added) > 1 THEN "
        f"PERFORM nextval('refusals'); RAISE {error}; END IF; RETURN NULL; END $$;"
        "CREATE TRIGGER refuse AFTER INSERT ON sluiceway_attempts REFERENCING NEW TABLE AS added "
        "FOR EACH STATEMENT EXECUTE FUNCTION refuse()"
    )
    client = stack.start()

    def some_were_refused_together():
        replies = client.map(dict.fromkeys(range(10), "Hello"), timeout=30)
        assert [getattr(each, "attempts", each) for each in replies.values()] == [1] * 10
        return stack.sql("SELECT last_value FROM refusals WHERE is_called")

    [(refusals,)] = wait_until(some_were_refused_together)

    assert stack.logs.count("row by row") == refusals
