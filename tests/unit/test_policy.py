"""The pure rules: backoff, recovery, identity and budget periods."""

from datetime import datetime
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sluiceway.calls.call import Fault
from sluiceway.calls.recovery import RetryAction, RetryState, backoff, recover
from sluiceway.config.sections import BudgetSettings, RetrySettings
from sluiceway.money.budgets import BudgetKey, BudgetState, blocker, cap_of, period_end
from sluiceway.requests.identity import fingerprint, may_share
from sluiceway.schemas import Request
from sluiceway.units import day_of


def request(text="Hello", **fields):
    return Request(messages=[{"role": "user", "content": text}], **fields)


def after(kind, progress=None, **more):
    fault = Fault(kind, "what went wrong")
    return recover(progress or RetryState(), fault, provider="a", pool=("a", "b"), **more)


@given(st.uuids().map(str), st.integers(1, 5000))
def test_backoff_doubles_up_to_its_cap(job_id, failures):
    low, high = {1: (1, 2), 2: (2, 4), 3: (4, 8), 4: (8, 16)}.get(failures, (15, 30))
    delay = backoff(job_id, failures, RetrySettings())

    assert low <= delay <= high
    assert delay == backoff(job_id, failures, RetrySettings())


def test_jobs_that_fail_together_come_back_apart():
    assert len({backoff(str(job), 1, RetrySettings()) for job in range(50)}) == 50


@pytest.mark.parametrize(
    ("kinds", "move", "dropped"),
    [
        (["rate_limit"], RetryAction.WAIT, []),
        (["network", "timeout", "server", "unknown"], RetryAction.BACK_OFF, []),
        (["invalid_response"], RetryAction.GO_ON, []),
        (["auth", "quota"], RetryAction.GO_ON, ["a"]),
        (["too_large", "bad_request"], RetryAction.GO_ON, ["a", "b"]),
        (["refusal", "incomplete", "deadline"], RetryAction.GIVE_UP, []),
    ],
)
def test_each_kind_has_its_move(kinds, move, dropped):
    for kind in kinds:
        decided, progress = after(kind, max_attempts=3)
        assert (decided, progress.dropped) == (move, dropped)


@given(
    st.lists(st.sampled_from(["rate_limit", "server", "timeout", "invalid_response"])),
    st.integers(1, 5),
)
def test_a_provider_is_dropped_at_max_attempts_with_no_wait(kinds, max_attempts):
    progress, counted = RetryState(), 0
    for kind in kinds:
        move, progress = after(kind, progress, max_attempts=max_attempts)
        counted += kind != "rate_limit"
        assert ("a" in progress.dropped) == (counted == max_attempts)
        if progress.dropped:
            assert (move, progress.detour) == (RetryAction.GO_ON, kind)
            break


def test_what_makes_two_requests_the_same():
    plain = fingerprint(request(params={"a": 1, "b": 2}))
    same = request(params={"b": 2, "a": 1}, priority="low", account="x", metadata={"k": 1})
    others = [
        request("hello"),
        request("Hello "),
        request(route="bulk"),
        request(max_tokens=5),
        request(temperature=0.0),
        request(prompt_version="2"),
        request(schema={"type": "string"}),
        request(),
    ]

    assert fingerprint(same) == plain
    assert len({plain, *map(fingerprint, others)}) == 1 + len(others)


def test_when_an_answer_may_be_shared():
    assert may_share(request()) and may_share(request(temperature=0.0))
    assert may_share(request(entity="guard", cache=True))
    assert not may_share(request(cache=False))
    assert not may_share(request(entity="guard"))
    assert not may_share(request(temperature=0.7))
    assert not may_share(request(params={"temperature": 0.7}))


@given(
    st.floats(1.5e9, 2.5e9),
    st.sampled_from(["UTC", "Europe/Berlin", "America/Santiago", "Australia/Lord_Howe"]),
)
def test_a_period_ends_just_where_the_next_begins(moment, zone):
    day = day_of(moment, zone)
    for length in (len("2030-01-31"), len("2030-01")):
        end = period_end(day[:length], zone)
        assert day_of(end - 1, zone)[:length] == day[:length] < day_of(end, zone)[:length]


def test_a_day_may_have_23_or_25_hours():
    days = ["2030-03-30", "2030-03-31", "2030-10-26", "2030-10-27"]
    ends = [period_end(day, "Europe/Berlin") for day in days]

    assert [(b - a) / 3600 for a, b in pairwise(ends)][::2] == [23, 25]
    assert ends[0] == datetime(2030, 3, 31, tzinfo=ZoneInfo("Europe/Berlin")).timestamp()


def test_whose_cap_applies():
    settings = BudgetSettings(accounts={"*": {"daily_usd": 1}, "acme": {"monthly_usd": 5}})

    def cap(scope, period, overrides=None):
        return cap_of(BudgetKey(scope, period), settings, overrides or {})

    assert cap("overall", "2030-01-01") == 10 * 10**9
    assert cap("account:new", "2030-01-01") == 10**9
    assert (cap("account:acme", "2030-01-01"), cap("account:acme", "2030-01")) == (None, 5 * 10**9)
    assert cap("account:new", "2030-01-01", {"account:new": {"daily_usd": "0"}}) == 0
    assert cap("overall", "2030-01-01", {"overall": {"daily_usd": "unlimited"}}) is None


def test_the_blocker_is_the_spent_budget_that_lasts_longest():
    busy = BudgetState("overall", "2030-01", cap=10, held=10)
    day = BudgetState("account:a", "2030-01-01", cap=10, spent=10)
    month = BudgetState("account:a", "2030-01", cap=10, uncertain=10)

    assert blocker([busy, day], 1) is day
    assert blocker([busy, day, month], 1) is month
    assert blocker([busy], 1) is busy
    assert blocker([BudgetState("overall", "2030-01", cap=10, spent=4, held=5)], 1) is None
