"""`status --check` names a provider that hangs or fails every call, and no other."""

import pytest

from tests.support.backlog import count, submit_many
from tests.support.faults import HANG
from tests.support.operator import report
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process


def age_the_calls(stack, seconds):
    stack.sql("UPDATE sluiceway_attempts SET started_at = started_at - :seconds", seconds=seconds)


def hang(stack, calls):
    stack.sim.on("hang", HANG)
    client = stack.start()
    client.submit("It has answered before").result(20)
    submit_many(client, calls, "hang")
    wait_until(lambda: stack.sim.totals.in_flight == calls)
    return client


def the_problem():
    status = report("status", "--check", exit_code=1)
    assert status["providers"]["main"]["state"] == "down"
    (problem,) = status["problems"]
    return problem


@pytest.mark.on_both_databases
def test_a_provider_that_never_answers_is_named_within_a_minute(stack):
    client = hang(stack, 3)
    assert report("status", "--check")["ok"]

    age_the_calls(stack, 50)

    assert the_problem().startswith("The provider main has given no answer for")
    client.submit("It answers this one").result(20)
    assert report("status", "--check")["ok"]


def test_a_slow_provider_is_judged_against_its_usual_latency(stack):
    hang(stack, 3)
    stack.sql(
        "UPDATE sluiceway_attempts SET latency_ms = 100000, started_at = started_at - 100 "
        "WHERE billing = 'billed'"
    )
    age_the_calls(stack, 200)
    assert report("status", "--check")["ok"]
    age_the_calls(stack, 110)
    assert "3 calls overdue" in the_problem()


def test_one_long_call_is_at_first_only_a_warning(stack):
    hang(stack, 1)
    age_the_calls(stack, 50)
    (warning,) = report("status", "--check")["warnings"]
    assert "1 call overdue" in warning["message"]
    age_the_calls(stack, 140)
    assert "1 call overdue" in the_problem()


@pytest.mark.on_both_databases
def test_a_provider_that_answers_404_to_everything_is_named_while_that_is_news(stack):
    client = stack.start()
    client.submit("It has answered before").result(20)
    stack.sim.configure(default="not_found")
    submit_many(client, 5)
    wait_until(lambda: count(stack, "state = 'failed'") == 5)
    assert report("status", "--check")["ok"]  # Those five may have been bad requests.

    age_the_calls(stack, 40)

    assert "main has failed all of its last 5 calls (bad_request)" in the_problem()
    age_the_calls(stack, 100)
    assert report("status", "--check")["ok"]


def test_a_provider_that_answers_429_to_everything_is_named(stack):
    stack.sim.configure(default="rate_limit")
    job = stack.start().submit("Hello")
    wait_until(lambda: stack.sim.totals.calls > 2)

    age_the_calls(stack, 40)
    calls = stack.sim.totals.calls
    wait_until(lambda: stack.sim.totals.calls > calls + 2)

    assert f"(rate_limit): `sluiceway show {job.id} --texts`" in the_problem()
