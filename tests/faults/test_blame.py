"""A fault stops only whoever it belongs to: the request, the account, the key or the provider."""

import pytest

from sluiceway import JobFailed
from sluiceway.testing.simulator import Raw
from tests.support.alerts import alert_inbox
from tests.support.backlog import count, multiply, submit_many
from tests.support.operator import report
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process

BREAKER_S = 30
IN_OUTAGE = "waiting_for = 'outage' AND state = 'waiting'"
LATER = {"retry-after": "100"}
OWN_429S = {
    "flex": Raw.error(429, "No capacity.", code="resource_unavailable", headers=LATER),
    "schema": Raw(
        429,
        {
            "error": {
                "type": "rate_limit_error",
                "message": "Try later.",
                "details": {"error_code": "schema_compilation_rate_limit_exceeded"},
            }
        },
        LATER,
    ),
}


def start_with_a_spare(stack, **settings):
    providers = {"main": stack.provider(), "spare": stack.provider(stack.simulator())}
    client = stack.start(providers=providers, **settings)
    client.submit("It has answered before").result(20)
    return client


@pytest.mark.parametrize("about", OWN_429S)
def test_a_429_that_is_about_one_request_delays_only_that_request(stack, about):
    stack.sim.on("unlucky", *[OWN_429S[about]] * 4, "ok")
    client = start_with_a_spare(stack)
    unlucky = client.submit("unlucky")
    wait_until(lambda: unlucky.attempts() and unlucky.status() == "waiting")

    assert client.submit("Another").result(20).provider == "main"

    stack.advance_until(lambda: unlucky.info().finished_at, step=50)
    reply = unlucky.result(0)
    assert (reply.provider, reply.attempts) == ("main", 5)  # More than `max_attempts`.
    first, *_, last = (each.started_at.timestamp() for each in unlucky.attempts())
    assert last - first >= 400


def test_a_request_that_gets_only_its_own_429s_moves_on_at_max_outage(stack):
    stack.sim.on("unlucky", OWN_429S["flex"])
    job = start_with_a_spare(stack).submit("unlucky")

    stack.advance_until(lambda: job.info().finished_at, step=50)

    assert (job.result(0).provider, job.result(0).cause) == ("spare", "rate_limit")
    assert 2 < len(job.attempts()) <= 7


@pytest.mark.parametrize(("fault", "kind"), [("forbidden", "auth"), ("server", "server")])
def test_one_accounts_failures_close_the_provider_to_that_account_alone(stack, fault, kind):
    url, alerts = stack.enter_context(alert_inbox())
    stack.sim.on("poison", fault)
    client = start_with_a_spare(stack, alerts_url=url)
    submit_many(client, 30, "poison", account="noisy")
    wait_until(lambda: count(stack, "state = 'succeeded'") == 31)

    assert client.submit("Harmless", account="noisy").result(20).provider == "spare"
    assert client.submit("Hello", account="quiet").result(20).provider == "main"

    assert [(each["account"], each["kind"]) for each in wait_until(lambda: alerts)] == [
        ("noisy", kind)
    ]
    status = report("status", "--check")
    assert status["providers"]["main"]["state"] == "up"
    assert "the account 'noisy'" in status["warnings"][0]["message"]
    stack.advance(BREAKER_S)
    assert client.submit("Harmless again", account="noisy").result(20).provider == "main"


def test_a_stopped_accounts_backlog_waits_in_sql_while_others_go_on(stack):
    stack.sim.on("poison", "server")
    client = stack.start({"max_attempts": 10})
    client.submit("It has answered before").result(20)
    submit_many(client, 6, "poison", account="noisy")
    wait_until(lambda: count(stack, IN_OUTAGE) == 6)

    job = client.submit("poison", account="noisy", cache=False)
    multiply(stack, job, 1000, line="'quota:main'", progress="NULL", passes="0", lease="NULL")
    submit_many(client, 20, account="quiet")

    wait_until(lambda: count(stack, "account = 'quiet' AND state = 'succeeded'") == 20)
    wait_until(lambda: count(stack, IN_OUTAGE) == 1007, 60)
    assert count(stack, "account = 'noisy' AND passes > 0") < 300
    assert job.info().waiting.reason == "outage"


def test_a_job_does_not_spend_its_attempts_on_probes(stack):
    client = stack.start({"max_attempts": 6})
    client.submit("It has answered before").result(20)
    stack.sim.configure(outage=True)
    job = client.submit("The only job")  # Its fifth failure opens the breaker.

    stack.advance_until(lambda: len(job.attempts()) == 8 or job.info().finished_at, step=15)
    stack.sim.configure(outage=False)
    stack.advance_until(lambda: job.info().finished_at, step=15)

    assert job.result(0).source == "provider"


def test_a_request_that_fails_every_probe_does_not_keep_the_breaker_open(stack):
    stack.sim.on("poison", "server")
    client = stack.start({"max_attempts": 7})
    client.submit("It has answered before").result(20)
    poison = client.submit("poison")
    wait_until(lambda: count(stack, IN_OUTAGE) == 1)
    behind = client.submit("Hello")
    wait_until(lambda: count(stack, IN_OUTAGE) == 2)

    stack.advance(BREAKER_S)
    wait_until(lambda: len(poison.attempts()) == 6 and count(stack, IN_OUTAGE) == 2)
    stack.advance(BREAKER_S)

    assert behind.result(20).source == "provider"
    with pytest.raises(JobFailed, match="server"):
        poison.result(20)
