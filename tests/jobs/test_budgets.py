"""A budget is a ceiling. A penny job holds and costs $0.01."""

import socket
from collections import Counter
from decimal import Decimal

import pytest

from sluiceway import InvalidRequest, JobFailed
from sluiceway.tasks import app
from sluiceway.testing.simulator import Answer, Usage
from tests.support.alerts import alert_inbox
from tests.support.stack import PENNY
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process


@pytest.fixture(autouse=True)
def _pennies(stack):
    stack.sim.configure(usage=Usage(10, 1000), latency=0.2)


def race(client, count, **fields):
    entries = client.map({n: f"job {n}" for n in range(count)}, timeout=60, **fields).values()
    return Counter(getattr(entry, "kind", None) or entry.source for entry in entries)


@pytest.mark.on_both_databases
def test_racing_workers_stop_at_an_accounts_budget_and_alert_once(stack):
    url, alerts = stack.enter_context(alert_inbox())
    budget = {"accounts": {"*": {"daily_usd": 0.035}, "rich": {"daily_usd": 5}}}
    client = stack.start(PENNY, budget=budget, alerts_url=url)
    stack.worker()

    assert race(client, 20, account="new") == {"provider": 3, "budget": 17}
    assert stack.sim.totals.calls == client.usage().calls == 3
    assert race(client, 20, account="rich") == {"provider": 20}

    wait_until(lambda: len(alerts) == 2)
    assert sorted((a["event"], a["scope"], a["limit_usd"]) for a in alerts) == [
        ("budget_spent", "account:new", "0.035"),
        ("budget_warning", "account:new", "0.035"),
    ]
    assert stack.logs.count("Budget warning") == stack.logs.count("Budget spent") == 1


@pytest.mark.on_both_databases
def test_jobs_wait_for_holds_that_come_back(stack):
    stack.sim.configure(usage=Usage(10, 100))
    client = stack.start(PENNY, budget={"daily_usd": 0.05})

    assert race(client, 20) == {"provider": 20}
    assert stack.sim.totals.peak_concurrency <= 5
    assert (client.usage().cost_usd, client.usage().held_usd) == (Decimal("0.02"), 0)


def test_a_spent_budget_goes_on_to_a_free_model_and_no_paid_one(stack):
    paid, local = stack.simulator(), stack.simulator()
    providers = {
        "a": stack.provider(),
        "b": stack.provider(paid),
        "local": {"kind": "compatible", "model": "llama", "base_url": local.url},
    }
    client = stack.start(providers=providers, budget={"daily_usd": 0})

    reply = client.submit("Hello").result(20)
    assert (reply.provider, reply.degraded, reply.cause, reply.cost_usd) == (
        "local",
        True,
        "budget",
        0,
    )
    with pytest.raises(JobFailed, match=r"budget overall .* has used \$0.00 of \$0.00"):
        client.submit("Hello", route="b").result(20)
    assert stack.sim.totals.calls == paid.totals.calls == 0


def test_a_job_may_wait_for_a_budget_and_set_budget_frees_it(stack):
    client = stack.start(PENNY, budget={"when_spent": "wait"})
    client.set_budget("acme", monthly_usd=0)
    job = client.submit("Hello", account="acme")
    wait_until(lambda: job.status() == "waiting")
    assert job.info().waiting.reason == "budget"
    assert client.submit("Hello", account="acme", fallback="later").result(20).cause == "budget"

    client.set_budget("acme", monthly_usd="unlimited")

    assert job.result(20).degraded is False
    for wrong in ({}, {"daily_usd": -1}, {"daily_usd": "lots"}, {"daily_usd": float("nan")}):
        with pytest.raises(InvalidRequest, match="daily_usd"):
            client.set_budget("acme", **wrong)


def test_a_budget_set_late_counts_what_was_spent_before(stack):
    client = stack.start(PENNY)
    race(client, 3, account="acme")
    client.set_budget("acme", daily_usd=0.04)
    assert race(client, 3, account="acme") == {"provider": 1, "budget": 2}


def test_a_reply_with_no_usage_is_an_answer_and_uncertain_spend(stack):
    stack.sim.configure(default="no_usage")
    client = stack.start(PENNY, budget={"daily_usd": 0.02})

    assert race(client, 5) == {"provider": 2, "budget": 3}
    assert (client.usage().cost_usd, client.usage().uncertain_usd) == (0, Decimal("0.02"))


def test_a_provider_that_ignores_the_cap_is_booked_at_its_true_cost(stack):
    stack.sim.script(Answer(usage=Usage(10, 5000)))
    assert stack.start(PENNY).submit("Hello").result(20).cost_usd == Decimal("0.05")
    assert "more than the $0.01 that was held" in stack.logs


def test_the_flex_tier_halves_a_bill(stack):
    client = stack.start(PENNY)
    job = client.submit("Hello", params={"service_tier": "flex"})
    assert job.result(20).cost_usd == Decimal("0.005")
    assert Decimal(job.attempts()[0].price["output"]) == 5


def test_an_alert_address_that_hangs_delays_no_job(stack):
    stack.sim.configure(latency=0)
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/secret-path"
        budget = {"accounts": {"*": {"daily_usd": 0.01}}}
        client = stack.start(PENNY, budget=budget, alerts_url=url)
        # Twenty alerts, each of which waits five seconds for an answer.
        assert all(client.submit("Hello", account=f"a{n}").result(30) for n in range(10))
        assert stack.logs.count("Could not post an alert") < 9  # No job waited for the one before.
    wait_until(lambda: "Could not post an alert" in stack.logs)
    assert "secret-path" not in stack.logs


def test_the_budget_reset_job_fixes_the_counters_also_when_doubled(stack):
    client = stack.start(PENNY)
    race(client, 3)
    right = stack.sql("SELECT * FROM sluiceway_budgets ORDER BY scope, period")
    stack.sql("UPDATE sluiceway_budgets SET spent = 7, held = 5")

    for _ in range(2):
        app.tasks["sluiceway.reset_budgets"].delay()

    wait_until(lambda: stack.logs.count("Corrected the budget") == 9)
    assert stack.sql("SELECT * FROM sluiceway_budgets ORDER BY scope, period") == right


def test_a_call_that_no_period_could_pay_for_does_not_wait(stack):
    client = stack.start(PENNY, budget={"daily_usd": 0.005, "when_spent": "wait"})

    with pytest.raises(JobFailed, match=r"budget: .* could cost \$0.01"):
        client.submit("Hello").result(20)
