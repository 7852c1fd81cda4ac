"""A report gives the same sums whether it reads the ledger or the summaries of past days."""

import random
from contextlib import closing
from datetime import UTC, datetime
from itertools import product

import pytest
from sqlalchemy import Engine, event

from sluiceway import Settings
from sluiceway.features.retention.erasure import prune
from sluiceway.money import summaries
from sluiceway.queue.services import Services
from sluiceway.testing.simulator import Answer
from tests.support.operator import report
from tests.support.stack import PENNY
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process

DAY_S = 86_400
GROUPINGS = (None, "day", "account", "run", ("api_key", "user"), ("run", "user"), ("day", "model"))


@pytest.fixture
def services(stack):
    """Thirty jobs, some uncertain, on five of the last seven days. No worker is left running."""
    stack.configure(PENNY, budget={"timezone": "Asia/Kathmandu"}, delete_after_days=5)
    stack.sim.on("unreported", *[Answer(report_usage=False)] * 10)
    chance = random.Random(7)
    with closing(stack.worker()):
        for number in range(30):
            names = {name: f"{name} {chance.randrange(3)}" for name in ("account", "run", "user")}
            text = f"{'reported' if number % 3 else 'unreported'} {number}"
            job = stack.client.submit(text, **names)
            job.result(30)
            move_back(stack, job.id, (chance.choice((0, 2, 3, 4, 6)) + chance.random()) * DAY_S)
    return stack.enter_context(closing(Services(Settings())))


def move_back(stack, job_id, seconds):
    stack.sql(
        "UPDATE sluiceway_jobs SET created_at = created_at - :s, finished_at = finished_at - :s "
        "WHERE id = :id",
        id=job_id,
        s=seconds,
    )
    stack.sql(
        "UPDATE sluiceway_attempts SET started_at = started_at - :s, day = to_char("
        "to_timestamp(started_at - :s) AT TIME ZONE 'Asia/Kathmandu', 'YYYY-MM-DD') "
        "WHERE job_id = :id",
        id=job_id,
        s=seconds,
    )


def summed_days(stack):
    return {day for (day,) in stack.sql("SELECT utc_day FROM sluiceway_summaries")}


def test_the_leader_sums_up_past_days_and_reports_do_not_change(stack, services):
    def ago(days):
        return datetime.fromtimestamp(now - days * DAY_S, UTC)

    def reports():
        spans = ((None, None), (ago(4.5), None), (ago(6.5), ago(2.5)))
        return [
            stack.client.usage(*span, by, account)
            for span, by, account in product(spans, GROUPINGS, (None, "account 1"))
        ]

    now = stack.now()
    from_the_ledger = reports()
    stack.worker()
    stack.tick()
    stack.advance(61)
    past = "SELECT DISTINCT floor(started_at / 86400) FROM sluiceway_attempts WHERE started_at < :t"
    days = {day for (day,) in stack.sql(past, t=(now - 3600) // DAY_S * DAY_S)}
    wait_until(lambda: summed_days(stack) >= days, 30)
    assert reports() == from_the_ledger

    stack.sql("UPDATE sluiceway_summaries SET calls = 0")  # To show that they are what was read.
    assert stack.client.usage(by="account") != from_the_ledger[4]


@pytest.mark.slow
def test_settling_deleting_and_closing_an_old_call_show_in_reports(stack, services):
    before = stack.client.usage()
    oldest = "started_at = (SELECT min(started_at) FROM sluiceway_attempts WHERE cost > 0)"
    ((job_id, cost),) = stack.sql(f"SELECT job_id, cost FROM sluiceway_attempts WHERE {oldest}")
    change = "UPDATE sluiceway_attempts SET billing = :billing, cost = :cost WHERE job_id = :id"
    stack.sql(change, billing="held", cost=0, id=job_id)  # As a batch's line may be for a day.
    assert list(summaries.catch_up(services.db))
    stack.sql(change, billing="billed", cost=cost, id=job_id)
    assert stack.client.usage() == before

    report("settle", "--all", "--usd", "1")
    settled = stack.client.usage()
    assert (settled.cost_usd, settled.uncertain_usd) == (before.cost_usd + 1, 0)

    assert list(summaries.catch_up(services.db))
    assert sum(count for done, count in prune(services) if done == "deleted")
    assert stack.client.usage() == settled


@pytest.mark.slow
def test_a_summary_that_is_dropped_during_a_report_is_not_missed(stack, services):
    before, dropped = stack.client.usage(), []
    assert list(summaries.catch_up(services.db))

    def drop_first(connection, cursor, statement, *others):
        if "UNION ALL" in statement and not dropped:
            dropped.extend(stack.sql("DELETE FROM sluiceway_summaries RETURNING 1"))

    event.listen(Engine, "before_cursor_execute", drop_first)
    stack.callback(event.remove, Engine, "before_cursor_execute", drop_first)
    assert stack.client.usage() == before
    assert dropped
