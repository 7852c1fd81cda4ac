"""The store's statements on both databases, with a clock that is passed in."""

from datetime import datetime
from decimal import Decimal

import pytest
from sqlalchemy import text
from sqlalchemy.exc import IntegrityError

from sluiceway import QueueFull, Settings
from sluiceway.calls.call import Response
from sluiceway.calls.recovery import RetryState
from sluiceway.config.sections import BudgetSettings, QueuesSettings
from sluiceway.features.batches import store as batches
from sluiceway.money import counters, ledger, reconciling, settling, usage
from sluiceway.money.budgets import BudgetKey, BudgetState
from sluiceway.money.ledger import AttemptRecord, Hold, Reservation
from sluiceway.money.settling import Settlement
from sluiceway.queue import actions, enqueue, queries, transitions, unfinished
from sluiceway.queue.backlog import Backlog, Partition
from sluiceway.queue.job import (
    SMALL_BYTES,
    Lease,
)
from sluiceway.queue.outcomes import Done, Requeue, Wait
from sluiceway.queue.queries import JobFilter
from sluiceway.queue.services import Services
from sluiceway.queue.submit import NewJob, job_rows
from sluiceway.schemas import Reply, Request, Vectors
from sluiceway.units import to_nano
from tests.support.clock import Clock

pytestmark = pytest.mark.on_both_databases

PENNY = to_nano(Decimal("0.01"))


class Store:
    def __init__(self, url):
        self.clock, self.budget, self.alerts = Clock(), BudgetSettings(), []
        self.services = Services(Settings(database_url=url), clock=self.clock)
        self.db = self.services.db
        self.db.migrate()

    def add(self, count=1, space=10_000, **fields):
        request = Request(messages=[{"role": "user", "content": "Hello"}], **fields)
        rows = list(job_rows(self.services, [NewJob(request)] * count))
        self.clock.now += 0.01
        return enqueue.add(self.db, rows, {enqueue.partition_of(rows[0]): space}).job_ids

    def claim(self, job_ids, token):
        wanted = [Lease(job_id, f"{token} {n}") for n, job_id in enumerate(job_ids)]
        return transitions.claim(self.db, wanted, 15)

    def running(self, count=1, **fields):
        return self.claim(self.add(count, **fields), "first")

    def hold(self, jobs, amount=PENNY):
        holds = [Hold(job.id, job.lease, 1, job.request, "p", "m", {}, amount) for job in jobs]
        reservations, alerts = ledger.hold(self.db, holds, self.budget)
        self.alerts += alerts
        return reservations

    def finish(self, jobs, cost=PENNY):
        return self.settle(
            Settlement(
                job,
                AttemptRecord(job.id, 1, Response("billed"), cost),
                Done(Reply(job_id=job.id, text="", source="provider")),
            )
            for job in jobs
        )

    def settle(self, settlements):
        settled = settling.settle(self.db, list(settlements), 15, self.budget.warn_at)
        self.alerts += settled.alerts
        return settled.stored

    def overall(self, period):
        return counters.read(self.db, [BudgetKey("overall", period)], self.budget)[0]

    def set_time(self, moment):
        self.clock.now = datetime.fromisoformat(moment).timestamp()


@pytest.fixture
def store(database_url):
    yield (store := Store(database_url))
    store.db.close()


def test_five_thousand_calls_fit_with_one_warning_at_the_four_thousandth(store):
    amount = to_nano(Decimal("0.002"))
    for count, events in (
        *[(1000, [])] * 3,
        (999, []),
        (1, ["budget_warning"]),
        (1000, ["budget_warning", "budget_spent"]),
    ):
        jobs = store.running(count)
        assert set(store.hold(jobs, amount)) == {Reservation.GRANTED}
        store.finish(jobs, amount)
        assert [alert.event for alert in store.alerts] == events

    (refused,) = store.hold(store.running(), amount)
    assert (refused.spent, refused.held, len(store.alerts)) == (10 * 10**9, 0, 2)
    assert usage.add_up(store.db, JobFilter(), None, "UTC")[None].calls == 5000


def test_one_call_larger_than_the_whole_budget_raises_no_alert(store):
    (refused,) = store.hold(store.running(), 11 * 10**9)
    assert (refused.scope, store.alerts) == ("overall", [])


def test_a_batch_gets_just_the_holds_that_fit(store):
    store.budget = BudgetSettings(daily_usd="0.05", accounts={"poor": {"daily_usd": "0.015"}})
    jobs = store.running(3, account="poor") + store.running(6)

    reservations = store.hold(jobs)

    scopes = [getattr(each, "scope", None) for each in reservations]
    assert scopes == [None, *["account:poor"] * 2, *[None] * 4, *["overall"] * 2]
    assert store.overall("2030-03-17").held == 5 * PENNY
    assert [bool(usage.attempts_of(store.db, job.id)) for job in jobs] == [not s for s in scopes]


def test_a_call_across_midnight_counts_once_in_the_day_of_its_hold(store):
    store.budget = BudgetSettings(daily_usd="0.01", timezone="Europe/Berlin")
    store.set_time("2030-03-31T23:59:59+02:00")  # The end of a month, and of a day of 23 hours.
    late = store.running()
    store.hold(late)
    assert isinstance(store.hold(store.running())[0], BudgetState)

    store.set_time("2030-04-01T00:00:01+02:00")
    store.finish(late)

    spent = {period: store.overall(period).spent for period in ("2030-03-31", "2030-03", "2030-04")}
    assert spent == {"2030-03-31": PENNY, "2030-03": PENNY, "2030-04": 0}
    assert store.hold(store.running()) == [Reservation.GRANTED]  # With no beat to open the day.
    assert list(usage.add_up(store.db, JobFilter(), "day", "UTC")) == ["2030-03-31", "2030-04-01"]
    assert reconciling.reconcile(store.db, "2030-04-01") == {}


def test_a_batchs_line_counts_in_the_day_of_its_hold(store):
    db, settings = store.db, store.services.settings
    store.set_time("2030-03-31T23:59:59Z")
    (job,) = store.running(batch=True)
    store.settle([Settlement(job, None, Wait("batch", Backlog("batch", "p")))])
    (job,) = batches.read_jobs(db, [job.id], Backlog("batch", "p"), "packing")
    batches.create(db, "b", "", "p", "m", b"{}")
    hold = Hold(job.id, job.lease, 1, job.request, "p", "m", {}, 2 * PENNY, batch="b")
    assert batches.add_lines(db, "b", [(0, job, hold)], 100, settings)[0] == ["yes"]

    store.set_time("2030-04-01T12:00:00Z")
    assert reconciling.reconcile(db, "2030-04-01") == {}
    assert (store.overall("2030-03-31").held, store.overall("2030-04-01").held) == (2 * PENNY, 0)
    (line,) = batches.read_lines(db, "b", [0], "reading")
    record = AttemptRecord(job.id, 1, Response("billed"), PENNY, batch="b")
    done = Done(Reply(job_id=job.id, text="", source="provider"))
    batches.settle(db, [Settlement(line.job, record, done)], settings.budget.warn_at, "b", [0])

    found = map(store.overall, ("2030-03-31", "2030-03", "2030-04-01", "2030-04"))
    assert [(each.spent, each.held) for each in found] == [(PENNY, 0)] * 2 + [(0, 0)] * 2
    assert reconciling.reconcile(db, "2030-04-01") == {}


def test_a_months_counter_is_rebuilt_from_two_days_of_the_ledger_and_the_other_days_counters(store):
    for day in ("02", "09", "10"):
        store.set_time(f"2030-05-{day}T12:00:00Z")
        store.hold(calls := store.running())
        store.finish(calls)
    assert reconciling.reconcile(store.db, "2030-05-10") == {}
    with store.db.transaction() as connection:
        connection.exec_driver_sql(
            "UPDATE sluiceway_budgets SET spent = 0 WHERE period <> '2030-05-02'"
        )

    reconciling.reconcile(store.db, "2030-05-10")

    spent = [store.overall(f"2030-05{day}").spent for day in ("-02", "-09", "-10", "")]
    assert spent == [PENNY, PENNY, PENNY, 3 * PENNY]


def test_every_write_can_be_repeated(store):
    (job,) = store.running()
    assert store.claim([job.id], "first")[0].id == job.id
    (job,) = store.claim([job.id], "first")
    assert store.hold([job]) == store.hold([job]) == [Reservation.GRANTED]
    assert store.overall("2030-03-17").held == PENNY

    assert (store.finish([job], 7), store.finish([job], 7)) == ([True], [True])
    assert store.overall("2030-03-17") == BudgetState("overall", "2030-03-17", 10**10, spent=7)


def test_a_duplicate_message_claims_nothing(store):
    (job_id,) = store.add()
    claimed = store.claim([job_id, job_id, "unknown"], "first")
    assert [job.id for job in claimed if job] == [job_id]
    assert store.claim([job_id], "second") == [None]


def test_a_lost_lease_changes_nothing(store):
    (zombie,) = store.running()
    store.hold([zombie])
    store.clock.now += 16
    settling.rescue(store.db, "", store.budget.warn_at)
    (heir,) = store.claim([zombie.id], "second")

    assert store.hold([zombie]) == [Reservation.NOT_OURS]
    assert store.finish([zombie, heir]) == [False, True]
    budget = store.overall("2030-03-17")
    assert (budget.spent, budget.uncertain, budget.held) == (0, PENNY, 0)
    assert (heir.attempts, heir.crashes) == (1, 1)


def heads(store, count, *partitions):
    found = unfinished.heads(store.db, "", dict.fromkeys(partitions, count))
    return [[job.id for job in found.get(each, ())] for each in partitions]


def test_a_partitions_jobs_are_read_in_order_of_arrival(store):
    a = store.add(3, space=0, account="a")
    b = store.add(2, space=0, account="b")
    high = store.add(1, space=0, account="a", priority="high")
    published = store.add(1, account="c")

    partitions = [
        Partition.parse("route:default", *each) for each in ((0, "a"), (1, "a"), (1, "b"))
    ]
    assert unfinished.scan(store.db, "", unfinished.SCAN_START) == (
        partitions,
        unfinished.SCAN_START,
    )
    assert unfinished.scan(store.db, "other", unfinished.SCAN_START)[0] == []
    assert heads(store, 2, *partitions) == [high, a[:2], b]
    assert heads(store, 9, *partitions, Partition.parse("route:default", 0, "b")) == [
        high,
        a,
        b,
        [],
    ]
    assert (
        unfinished.count_ahead(store.db, "", partitions[2], queries.one(store.db, b[1]).position)
        == 4
    )
    assert store.claim([a[0], *published], "first")[0] is None


def test_a_scan_goes_on_from_where_it_stopped(store):
    request = Request(messages=[{"role": "user"}])
    new = [NewJob(request.model_copy(update={"account": f"{n // 2:03}"})) for n in range(500)]
    enqueue.add(store.db, list(job_rows(store.services, new)), {})

    first, position = unfinished.scan(store.db, "", unfinished.SCAN_START)
    rest, position = unfinished.scan(store.db, "", position)

    assert [each.account for each in first + rest] == [f"{n:03}" for n in range(250)]
    assert (len(first), position) == (unfinished.SCAN_SIZE, unfinished.SCAN_START)


def test_a_job_that_goes_back_to_its_backlog_keeps_its_place(store):
    (job,) = store.running()
    later = store.add(space=0)
    store.settle([Settlement(job, None, Wait("rate_limit", job.backlog))])

    assert heads(store, 2, Partition(job.backlog, 1, "default")) == [[job.id, *later]]


def test_a_job_that_waits_for_a_new_period_wakes_without_beat(store):
    (job,) = store.running()
    store.settle([Settlement(job, None, Wait("budget", until=store.clock.now + 100))])

    assert transitions.wake(store.db, "") == set()
    store.clock.now += 100
    assert heads(store, 1, *transitions.wake(store.db, "")) == [[job.id]]


@pytest.mark.parametrize(
    "change",
    ["state = 'succeeded'", "state = 'running'", "state = 'waiting'", "turn = 1", "state = 'lost'"],
)
def test_the_schema_refuses_impossible_rows(store, change):
    store.add()
    with pytest.raises(IntegrityError), store.db.transaction() as connection:
        connection.exec_driver_sql(f"UPDATE sluiceway_jobs SET {change}")


def test_a_hold_whose_answer_was_lost_is_freed_if_the_job_is_cancelled(store):
    (job,) = store.running()
    store.hold([job])
    actions.cancel_by_id(store.services, [job.id])
    assert store.hold([job]) == [Reservation.NOT_OURS]

    store.settle([Settlement(job, None, Requeue())])

    assert store.overall("2030-03-17") == BudgetState("overall", "2030-03-17", 10**10)


def test_a_stopped_embedded_run_takes_no_room_from_another(store):
    request, limits = Request(messages=[{"role": "user"}]), QueuesSettings(max_total=1)

    def add(scope):
        (row,) = job_rows(store.services, [NewJob(request)])
        return enqueue.add(
            store.db, [row | {"namespace": scope}], {}, Settings(queues=limits)
        ).job_ids

    assert add("run:one") and add("run:two")
    with pytest.raises(QueueFull):
        add("run:two")


def test_a_failure_in_a_transaction_commits_none_of_it(store):
    store.add()
    with pytest.raises(IntegrityError), store.db.transaction() as connection:
        for change in ("account = 'changed'", "state = 'lost'"):
            connection.execute(text(f"UPDATE sluiceway_jobs SET {change}"))

    with store.db.transaction(read_only=True) as connection:
        assert connection.scalar(text("SELECT account FROM sluiceway_jobs")) == "default"
    assert store.hold(store.running()) == [Reservation.GRANTED]


def test_a_settlement_is_large_also_when_its_bytes_come_from_no_call(store):
    (job,), many = store.running(), 2 * SMALL_BYTES
    vectors = Vectors(dimensions=1, float32=bytes(many))

    def size_with(**fields):
        reply = Reply(**{"job_id": job.id, "text": "", "source": "cache"} | fields)
        return Settlement(job, None, Done(reply)).size

    assert size_with(text="Hi") == 2
    assert size_with(embedding=vectors) == size_with(text="x" * many) == many
    assert size_with(tool_calls=[{"function": {"arguments": "x" * many}}]) > many
    job.retry_state = RetryState(parts={"size": 1, "vectors": vectors.model_dump(mode="json")})
    assert Settlement(job, None, None).size > many
