"""What happens when providers fail."""

from decimal import Decimal

import pytest

from sluiceway import JobFailed
from sluiceway.testing.simulator import Answer, Simulator, ToolCall
from tests.support.alerts import alert_inbox
from tests.support.backlog import count, submit_many
from tests.support.operator import report
from tests.support.stack import KEY, PENNY
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process

BREAKER_S = 30  # For which an open breaker lets no call through.
RULES = {
    "kind": "offline",
    "rules": [
        {"keywords": ["refund", "invoice"], "text": "Billing will write to you."},
        {"keywords": ["invoice"], "text": "Never chosen."},
    ],
}


@pytest.fixture
def second(stack):
    return stack.simulator()


def start(stack, second, first=None, **settings):
    providers = {"a": stack.provider(**first or {}), "b": stack.provider(second)}
    return stack.start(providers=providers, **settings)


def outcome(job):
    try:
        return job.result(60)
    except JobFailed as error:
        return error


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_the_table_of_errors(stack, second, api):
    moves_on = {
        "network": ("network", 2),
        "timeout": ("timeout", 2),
        "server": ("server", 2),
        "html": ("unknown", 2),
        "error_in_200": ("server", 2),
        "null_choices": ("invalid_response", 2),
        "auth": ("auth", 1),
        "quota": ("quota", 1),
        "rate_limit_100_hours": ("quota", 1),
        "too_large": ("too_large", 1),
        "request_too_large": ("too_large", 1),
        "bad_request": ("bad_request", 1),
    }
    # Each fault meets a provider of its own, since some of them open its breaker.
    first = {name: stack.provider(api=api, max_attempts=2) for name in ("a", *moves_on)}
    first["timeout"]["timeout"] = 1
    routes = {f"via_{name}": [name, "b"] for name in first}
    client = stack.start(providers=first | {"b": stack.provider(second)}, routes=routes)

    for fault, (cause, requests) in moves_on.items():
        stack.sim.configure(default=fault)
        reply = client.submit("Hello", route=f"via_{fault}").result(30)
        assert (reply.provider, reply.degraded, reply.cause) == ("b", True, cause), fault
        assert reply.attempts == requests + 1, fault
    assert report("status")["cache"]["entries"] == 0

    for kind in ("refusal", "incomplete"):
        stack.sim.configure(default=kind)
        job = client.submit("Hello", route="via_a")
        assert outcome(job).kind == kind
        assert [(each.provider, each.cost_usd > 0) for each in job.attempts()] == [("a", True)]
    assert client.usage().calls == stack.sim.totals.calls + second.totals.calls
    assert stack.logs.count("Degraded answer") == len(moves_on)


def test_cut_off_text_and_tool_calls_are_answers(stack):
    stack.sim.script("length", Answer(text="", tool_calls=(ToolCall("look", '{"at": 1}'),)))
    client = stack.start()

    assert client.submit("One").result(20).finish_reason == "length"
    (call,) = client.submit("Two").result(20).tool_calls
    assert call["function"] == {"name": "look", "arguments": '{"at": 1}'}


def test_retries_back_off_and_the_last_one_is_not_waited_after(stack):
    stack.sim.configure(default="server")
    job = stack.start(retry={"base": 100, "cap": 3000}).submit("Hello")

    stack.advance_until(lambda: stack.sim.totals.calls == 3, step=25)

    assert outcome(job).kind == "server"  # One more wait would be 400 to 800 s.
    first, second, third = (each.started_at.timestamp() for each in job.attempts())
    assert second - first >= 100 and third - second >= 200


@pytest.mark.parametrize(("fault", "calls"), [("quota", 1), ("quota_402", 1), ("quota_400", 5)])
def test_a_provider_out_of_credit_is_left_alone_with_one_alert(stack, second, fault, calls):
    """A code is believed at once, and mere words when five replies in a row say them."""
    url, alerts = stack.enter_context(alert_inbox())
    stack.sim.configure(default=fault)
    client = start(stack, second, alerts_url=url)

    replies = [client.submit(f"job {n}").result(20) for n in range(7)]

    assert {(r.provider, r.degraded, r.cause) for r in replies} == {("b", True, "quota")}
    assert stack.sim.totals.calls == calls
    assert [(a["event"], a["provider"]) for a in wait_until(lambda: alerts)] == [("dead_key", "a")]


def test_two_bad_keys_fail_at_once_and_the_key_is_nowhere(stack, second):
    for sim in (stack.sim, second):
        sim.configure(default="auth_repeats_key")
    client = start(stack, second)

    error = outcome(client.submit("Hello"))
    reply = client.submit("Hello", fallback="later", priority="low").result(20)

    assert (error.kind, error.provider) == ("auth", "b")
    assert (reply.text, reply.source, reply.degraded, reply.cause) == (
        "later",
        "fallback",
        True,
        "auth",
    )
    assert stack.sim.totals.calls == second.totals.calls == 1
    rows = [stack.sql(f"SELECT * FROM sluiceway_{table}") for table in ("jobs", "attempts")]
    assert KEY not in f"{error} {rows} {stack.logs}"


def test_offline_rules_answer_when_the_models_are_down(stack, second):
    stack.sim.configure(outage=True)
    second.configure(outage=True)
    providers = {"openai": stack.provider(), "local": stack.provider(second), "offline": RULES}
    client = stack.start(providers=providers)

    reply = client.submit("Where is my INVOICE?").result(20)

    assert (reply.text, reply.source) == ("Billing will write to you.", "offline")
    assert (reply.degraded, reply.cause, reply.cost_usd) == (True, "server", 0)
    assert stack.redis.keys("sluiceway:cache:*") == []
    # Neither model has ever answered, so nothing waits for them.
    assert outcome(client.submit("No rule has this", priority="low")).kind == "server"
    assert outcome(client.submit("invoice", schema={"type": "object"})).kind == "server"
    assert client.submit("refund", route="offline").result(20).source == "offline"
    assert outcome(client.submit("No rule has this", route="offline")).provider == "offline"


def test_a_process_that_knows_no_providers_leaves_the_route_to_the_worker(stack):
    stack.start()
    stack.configure(providers={})

    failure = outcome(stack.client.submit("Hello", route="nowhere"))

    assert failure.kind == "bad_request"
    assert "no route 'nowhere'" in failure.message


def test_a_stale_entry_stands_in_before_rules_and_fallback(stack):
    providers = {"main": stack.provider(), "offline": RULES}
    client = stack.start(providers=providers, cache={"ttl": 0.001, "stale_ttl": 600})
    good = client.submit("My invoice").result(20)
    stack.sim.configure(outage=True)

    reply = client.submit("My invoice", fallback="later").result(20)

    assert (reply.text, reply.source, reply.degraded) == (good.text, "stale", True)
    assert (reply.cause, reply.cost_usd) == ("server", 0)


@pytest.mark.parametrize("fault", ["drip", "no_finish"])
def test_a_call_that_brings_back_nothing_is_uncertain(stack, fault):
    stack.sim.configure(default=fault)
    client = stack.start(PENNY | {"timeout": 1.2 if fault == "drip" else 60, "max_attempts": 1})
    job = client.submit("Hello", stream=fault == "no_finish")

    assert outcome(job).kind == {"drip": "timeout", "no_finish": "network"}[fault]
    (attempt,) = job.attempts()
    assert (attempt.billing, attempt.uncertain_usd) == ("uncertain", Decimal("0.01"))
    assert fault != "drip" or attempt.latency_ms >= 1200


def test_a_call_that_never_left_costs_nothing(stack):
    with Simulator() as gone:
        provider = stack.provider(gone)
    job = stack.start(providers={"gone": provider}).submit("Hello")

    assert outcome(job).kind == "network"
    assert [attempt.billing for attempt in job.attempts()] == ["unsent"] * 3
    assert stack.client.usage().model_dump(exclude_defaults=True) == {}


def open_the_breaker(stack, **limits):
    client = stack.start({"max_attempts": 5} | limits)
    client.submit("It has answered before").result(20)
    stack.sim.configure(outage=True)
    assert outcome(client.submit("Five failures")).kind == "server"
    return client


def test_jobs_sit_out_an_outage_unless_they_are_urgent_and_have_a_fallback(stack):
    client = open_the_breaker(stack)
    patient = [client.submit(f"job {n}", priority="low", fallback="later") for n in range(20)]
    patient.append(client.submit("No stand-in", priority="high"))

    assert client.submit("Urgent", priority="high", fallback="later").result(20).cause == "server"
    wait_until(lambda: all(job.status() == "waiting" for job in patient))
    assert patient[0].info().waiting.reason == "outage"
    assert stack.sim.totals.calls == 6

    stack.sim.configure(outage=False)
    stack.advance(BREAKER_S)
    assert not any(job.result(60).degraded for job in patient)
    assert stack.sim.totals.calls == 6 + len(patient)


def test_the_wait_for_a_provider_ends_at_max_outage(stack):
    job = open_the_breaker(stack, max_outage=10).submit("Hello", priority="low", fallback="later")

    stack.advance_until(lambda: job.info().finished_at, step=2)

    assert (job.result(20).cause, job.attempts()) == ("server", [])
    assert (job.info().finished_at - job.info().created_at).total_seconds() >= 10


@pytest.mark.slow
def test_nothing_but_429s_for_max_outage_ends_the_wait(stack, second):
    stack.sim.configure(default="rate_limit")
    job = start(stack, second, {"max_outage": 60}).submit("Hello")
    wait_until(lambda: stack.sim.totals.calls > 1)

    stack.advance_until(lambda: job.info().finished_at, step=5)

    reply = job.result(0)
    assert (reply.provider, reply.cause) == ("b", "rate_limit")
    assert (job.info().finished_at - job.info().created_at).total_seconds() >= 60


def test_an_earlier_outage_does_not_shorten_the_wait_in_this_one(stack):
    client = open_the_breaker(stack)
    job = client.submit("It met an outage long ago")
    wait_until(lambda: job.status() == "waiting")

    stack.sql(
        "UPDATE sluiceway_jobs SET progress = :progress, due_at = 1 WHERE id = :id",
        progress='{"outage_since": 1}',
        id=job.id,
    )

    passes = "SELECT 1 FROM sluiceway_jobs WHERE id = :id AND passes = 2 AND lease IS NULL"
    wait_until(lambda: stack.sql(passes, id=job.id))
    assert job.info().waiting.reason == "outage"


@pytest.mark.parametrize("is_fixed", [True, False])
def test_jobs_wait_for_the_probe_of_a_dead_key(stack, is_fixed):
    client = stack.start()
    stack.sim.script("quota")
    assert outcome(client.submit("No credit")).kind == "quota"
    stack.sim.configure(held=True, **{} if is_fixed else {"default": "quota"})
    stack.advance(BREAKER_S)

    submit_many(client, 20, run="later")
    wait_until(lambda: count(stack, "state = 'waiting'") == 19 and stack.sim.totals.in_flight)
    stack.sim.configure(held=False)

    got = map(outcome, client.jobs(run="later"))
    outcomes = {each.kind if isinstance(each, JobFailed) else each.source for each in got}
    assert outcomes == {"provider" if is_fixed else "quota"}
    assert stack.sim.totals.calls == (21 if is_fixed else 2)
