"""Accounts and providers share slots and quota fairly, and jobs that cannot run cost nothing."""

from collections import Counter

import pytest

from tests.support.backlog import count, multiply, submit_many
from tests.support.operator import sluiceway
from tests.support.stack import PENNY
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process


def callers(sim):
    return [request.prompt.split()[0] for request in sim.requests if request.prompt]


@pytest.mark.on_both_databases
@pytest.mark.parametrize("route", ["main", "idle"])
def test_another_account_gets_the_next_free_slot(stack, route):
    stack.sim.configure(latency=1.5)
    stack.configure(providers={"main": stack.provider(), "idle": stack.provider()})
    stack.worker(concurrency=8)
    submit_many(stack.client, 300, "flood", account="a")
    wait_until(lambda: stack.sim.totals.in_flight == 8)

    job = stack.client.submit("single", account="b", route=route)
    started_before = stack.sim.totals.calls
    job.result(30)

    assert callers(stack.sim).index("single") < started_before + 8
    assert count(stack, "state = 'queued'") <= 8


@pytest.mark.slow
def test_tokens_are_shared_by_weight_whatever_the_jobs_sizes(stack):
    # The bucket holds little more than one large job, so the order of calls is that of release.
    limits = {"tpm": 36_000, "tpm_counts": "sum", "burst": 2}
    stack.configure(limits, accounts={"small": {"weight": 2}})
    stack.client.set_limits("large", weight=1)
    sluiceway("pause", "main")
    stack.worker()
    submit_many(stack.client, 30, "large", account="large", max_tokens=1000)
    submit_many(stack.client, 600, "small", account="small", max_tokens=48)
    wait_until(lambda: count(stack, "state = 'waiting'") == 630)

    sluiceway("resume", "main")
    # At this rate some job is always under way, so `advance_until` would never take a step.
    wait_until(lambda: callers(stack.sim).count("large") >= 8 or stack.advance(0.5), 60)

    order = callers(stack.sim)
    large = [index for index, name in enumerate(order) if name == "large"]
    small_calls = order[large[2] : large[7]].count("small")
    assert small_calls * 51 / (5 * 1002) == pytest.approx(2, rel=0.25)


@pytest.mark.on_both_databases
def test_an_accounts_max_concurrency_holds_over_all_workers_and_changes_live(stack):
    stack.sim.on("limited", "timeout")
    client = stack.start(accounts={"*": {"max_concurrency": 3}})
    stack.worker()
    jobs = [client.submit(f"limited {n}", account="a") for n in range(12)]
    wait_until(lambda: stack.sim.totals.in_flight == 3 and count(stack, "state = 'waiting'") == 9)

    assert client.submit("other", account="b").result(20).source == "provider"
    assert callers(stack.sim).count("limited") == 3
    waiting = next(job for job in jobs if job.status() == "waiting").info().waiting
    assert waiting.reason == "max_concurrency" and "account a" in waiting.message

    client.set_limits("a", max_concurrency=5)
    wait_until(lambda: stack.sim.totals.in_flight == 5 and count(stack, "state = 'waiting'") == 7)
    assert callers(stack.sim).count("limited") == 5


def test_a_paused_accounts_jobs_wait_and_none_fails(stack):
    sluiceway("pause", "--account", "a")
    held = [stack.client.submit(f"held {n}", account="a") for n in range(30)]
    stack.worker()

    assert stack.client.submit("other", account="b").result(20).source == "provider"
    wait_until(lambda: count(stack, "state = 'waiting'") == 30)
    assert callers(stack.sim) == ["other"]
    assert held[0].info().waiting.reason == "paused"

    sluiceway("resume", "--account", "a")
    assert [job.result(20).attempts for job in held] == [1] * 30


def test_a_pause_with_failover_sends_jobs_to_the_routes_next_model(stack):
    second = stack.simulator()
    client = stack.start(providers={"main": stack.provider(), "second": stack.provider(second)})
    sluiceway("pause", "main")
    wait_until(lambda: (job := client.submit("probe", cache=False)) and job.status() == "waiting")
    only_main = client.submit("stays", route="main")
    waiting = [client.submit(f"moves {n}") for n in range(5)]
    wait_until(lambda: {job.status() for job in (only_main, *waiting)} == {"waiting"})

    sluiceway("pause", "main", "--failover")

    replies = [job.result(20) for job in (*waiting, client.submit("new"))]
    assert {(reply.provider, reply.degraded) for reply in replies} == {("second", True)}
    assert only_main.status() == "waiting"
    sluiceway("resume", "main")
    assert only_main.result(20).provider == "main"


def test_jobs_wait_out_an_outage_without_passing_through_workers(stack):
    other = stack.simulator()
    providers = {"main": stack.provider(), "other": stack.provider(other)}
    client = stack.start(providers=providers, routes={"default": ["main"]})
    client.submit("It has answered").result(20)
    stack.sim.configure(outage=True)
    submit_many(client, 10)
    wait_until(lambda: count(stack, "waiting_for = 'outage' AND state = 'waiting'") == 10)

    multiply(stack, client.submit("waits", cache=False), 5000, line="'quota:main'", progress="NULL")
    with_fallback = client.submit("takes its fallback", fallback="later")

    assert client.submit("fine", route="other").result(20).provider == "other"
    assert with_fallback.result(30).text == "later"
    wait_until(lambda: count(stack, "line = 'outage:main' AND state = 'waiting'") == 5011, 60)
    assert count(stack, "id LIKE '%-%-%-%-%-%' AND progress LIKE '%cause%'") < 500


def test_a_backlog_fails_over_to_the_next_model_in_bulk(stack):
    second = stack.simulator()
    providers = {"main": stack.provider(), "second": stack.provider(second, rpm=600)}
    stack.sim.configure(outage=True)
    client = stack.start(providers=providers)
    client.map({n: f"opens the breaker {n}" for n in range(5)}, timeout=20)

    submit_many(client, 1000)

    wait_until(lambda: count(stack, "line = 'quota:second' AND state = 'waiting'") > 800)
    assert count(stack, "passes > 0 AND state = 'waiting'") < 250
    assert client.submit("urgent", priority="high").result(20).cause == "server"


@pytest.mark.slow
def test_jobs_of_a_spent_account_take_no_quota_from_others(stack):
    client = stack.start(PENNY | {"rpm": 300}, budget={"accounts": {"spent": {"daily_usd": 0}}})
    submit_many(client, 300, "spent", account="spent", priority="high")
    healthy = client.map({n: f"healthy {n}" for n in range(10)}, account="healthy", timeout=30)

    assert {getattr(reply, "source", reply) for reply in healthy.values()} == {"provider"}
    first = "(SELECT min(finished_at) FROM sluiceway_jobs WHERE account = 'healthy')"
    assert count(stack, f"account = 'spent' AND finished_at < {first}") < 300
    wait_until(lambda: count(stack, "error = 'budget'") == 300, 120)
    assert Counter(callers(stack.sim)) == {"healthy": 10}


@pytest.mark.slow
def test_accounts_that_wait_for_their_holds_send_no_more_jobs_through_the_workers(stack):
    stack.sim.on("holds", "timeout")
    budget = {"accounts": {"*": {"daily_usd": "0.015"}, "healthy": {}}}
    client = stack.start(PENNY | {"rpm": 120, "burst": 10}, budget=budget)
    for account in range(10):
        submit_many(client, 100, "holds", account=str(account))
    waiting = "SELECT count(DISTINCT line) FROM sluiceway_jobs WHERE line LIKE 'budget:%'"
    wait_until(lambda: stack.sql(waiting) == [(10,)] or stack.advance(1))

    submit_many(client, 40, "healthy", account="healthy")

    wait_until(lambda: count(stack, "source = 'provider'") == 40 or stack.advance(1))
    assert count(stack, "account <> 'healthy' AND passes > 0") < 200


def test_a_thousand_waiting_accounts_are_all_found_without_being_announced(stack):
    stack.configure(providers={"idle": stack.provider(), "main": stack.provider()})
    sluiceway("pause", "idle")
    stuck, seed = (stack.client.submit("Hello", route=route) for route in ("idle", "main"))
    multiply(stack, stuck, 1000, account="'account-' || copy")
    multiply(stack, seed, 3, id="id || '+' || copy", account="'zebra-' || copy")
    stack.worker()

    wait_until(lambda: count(stack, "state = 'succeeded'") == 4)
    assert count(stack, f"passes > 0 AND id <> '{stuck.id}'") == 4


@pytest.mark.real_workers
def test_a_worker_for_low_jobs_takes_the_quota_that_medium_ones_cannot_use(stack):
    stack.sim.on("medium", "timeout")
    stack.configure({"rpm": 600})
    stack.worker("--queues", "high,medium", "--concurrency", 2)
    stack.worker("--queues", "low")
    submit_many(stack.client, 300, "medium")
    wait_until(lambda: stack.sim.totals.in_flight == 2)

    low = stack.client.map({n: f"low {n}" for n in range(15)}, priority="low", timeout=30)

    assert {reply.source for reply in low.values()} == {"provider"}


@pytest.mark.real_workers
def test_a_provider_that_hangs_does_not_shut_out_another(stack):
    stack.sim.configure(default="timeout")
    other = stack.simulator()
    stack.configure(providers={"hangs": stack.provider(), "other": stack.provider(other)})
    stack.worker("--concurrency", 8)
    submit_many(stack.client, 50, route="hangs")
    wait_until(lambda: stack.sim.totals.in_flight == 8)

    replies = stack.client.map({n: f"fine {n}" for n in range(5)}, route="other", timeout=30)

    assert {reply.provider for reply in replies.values()} == {"other"}
