"""A job and `status` give the same reason for a wait, and a sleeping job needs no notification."""

import pytest

from tests.support.faults import HANG
from tests.support.operator import await_state, report, sluiceway
from tests.support.stack import PENNY
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process


def test_a_job_and_the_status_agree_on_every_reason(stack):
    providers = {name: stack.provider(**PENNY) for name in ("open", "paused")}
    providers |= {"scarce": stack.provider(rpm=0.1), "narrow": stack.provider(max_concurrency=1)}
    budgets = {"budget": {"daily_usd": 0}, "holds": {"daily_usd": "0.015"}}
    client = stack.start(providers=providers, budget={"when_spent": "wait", "accounts": budgets})
    stack.sim.on("hang", HANG)
    sluiceway("pause", "paused")
    client.submit("Takes the quota", route="scarce").result(30)
    for account, route in (("twin", "open"), ("holds", "open"), ("max_concurrency", "narrow")):
        wait_until(client.submit("hang", account=account, route=route).attempts)

    routes = {"rpm": "scarce", "paused": "paused", "max_concurrency": "narrow"}
    jobs = {
        reason: client.submit(
            "hang" if reason == "twin" else "Hello",
            account=reason,
            route=routes.get(reason, "open"),
        )
        for reason in (*routes, "twin", "holds", "budget")
    }
    for job in jobs.values():
        await_state(job, "waiting")

    def reasons():
        by_status = {each["account"]: each["reason"] for each in report("status")["accounts"]}
        by_job = {name: (w := job.info().waiting) and w.reason for name, job in jobs.items()}
        return by_status, by_job

    expected = {reason: reason for reason in jobs}
    wait_until(lambda: reasons() == (expected, expected))


def test_a_budget_raised_behind_the_workers_back_wakes_just_the_jobs_that_fit(stack):
    budget = {"when_spent": "wait", "accounts": {"shop": {"daily_usd": 0}}}
    client = stack.start(PENNY, budget=budget)
    small, large = (client.submit("Hi", account="shop", max_tokens=cap) for cap in (1000, 9000))
    wait_until(lambda: all(job.status() == "waiting" for job in (small, large)))
    wait_until(lambda: {job.info().waiting.reason for job in (small, large)} == {"budget"})

    stack.sql("INSERT INTO sluiceway_overrides VALUES ('account:shop', 'daily_usd', '0.05')")
    stack.tick()

    assert small.result(30).attempts == 1
    stack.tick()
    assert stack.sql(
        "SELECT passes, waiting_for FROM sluiceway_jobs WHERE id = :id", id=large.id
    ) == [(1, "budget")]
