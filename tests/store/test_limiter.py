"""The Lua buckets, pauses and breaker, on a real Redis and a clock that is passed in."""

import asyncio
import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sluiceway import Settings
from sluiceway.calls.call import NO_OVERRUN, Fault, Overrun, Response, Tokens
from sluiceway.limits.limiter import CircuitOpen, Demand, Limiter, Permit, Throttled
from sluiceway.redis.client import RedisClient
from tests.support.clock import Clock

GOOD = Response("billed", text="fine")


def failure(kind, **more):
    return Response("rejected", Fault(kind, "no", **more))


class Provider:
    def __init__(self, runner, redis, **limits):
        self.clock, self._run, self._redis = Clock(), runner.run, redis
        configured = Settings(providers={"p": {"kind": "openai", "model": "m", **limits}})
        self.quota = Limiter(redis, configured, self.clock)

    def admit(self, tokens=1, job="job", input_tokens=0, **more):
        return self._run(self.quota.admit("p", Demand(job, input_tokens, tokens, **more)))

    def report(self, permit, *outcome):
        return self._run(self.quota.report(permit, *outcome))

    def call(self, response):
        return self.report(self.admit(), response)

    def admitted(self, count):
        return sum(isinstance(self.admit(), Permit) for _ in range(count))

    def levels(self):
        self._run(self._flush())
        return {name: each.level for name, each in self.quota.peek(["p"])["p"].buckets.items()}

    async def _flush(self):
        await self._redis.call(("PING",))  # Reports go ahead of it, in order.

    def wait(self, seconds):
        self.clock.now += seconds


@pytest.fixture
def provider(redis_server):
    redis = RedisClient.from_url(redis_server.url)

    def make(**limits):
        redis.client.flushall()
        return Provider(runner, redis, **limits)

    with asyncio.Runner() as runner:
        yield make
    redis.close()


def test_a_bucket_saves_up_its_burst_and_no_more(provider):
    p = provider(rpm=60, burst=60)
    assert p.admitted(60) == 60
    assert p.admit() == Throttled("rpm", 1)
    p.wait(1)
    assert p.admitted(2) == 1
    p.wait(86_400)
    assert p.admitted(100) == 60


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(0, 400), st.integers(1, 100)), min_size=1, max_size=40))
def test_no_stretch_of_time_gets_more_than_its_rate_and_one_burst(provider, arrivals):
    p, sent = provider(rpm=300, tpm=6000), []
    for gap_ms, tokens in arrivals:
        p.wait(gap_ms / 1000)
        if isinstance(answer := p.admit(tokens), Throttled):
            p.wait(answer.wait + 1e-3)  # The wait that it names is enough.
            assert isinstance(p.admit(tokens), Permit)
        sent.append((p.clock.now, tokens))

    for first, (since, _) in enumerate(sent):
        for last, (until, _) in enumerate(sent[first:], first):
            seconds = until - since + 1 + 0.01
            assert last - first + 1 <= 5 * seconds
            assert sum(tokens for _, tokens in sent[first : last + 1]) <= 100 * seconds


def test_a_request_larger_than_the_bucket_leaves_a_debt(provider):
    p = provider(tpm=60_000)
    assert isinstance(p.admit(5000), Permit)
    assert p.admit(70_000) == Throttled("tpm", 5)


@pytest.mark.parametrize(
    "response",
    [
        *map(failure, ("too_large", "bad_request", "server", "auth")),
        failure("rate_limit", blame="request"),
        Response("unsent", Fault("network", "no")),
        Response("unsent", Fault("deadline", "no")),
    ],
)
def test_a_call_that_never_ran_takes_no_tokens(provider, response):
    p = provider(tpm=60_000, output_tpm=60_000)
    p.report(p.admit(128_000), response)
    assert p.levels() == {"tpm": 1000, "output_tpm": 1000}


def test_a_call_that_broke_off_takes_no_more_output_than_it_had_time_for(provider):
    p = provider(output_tpm=60_000)
    permit = p.admit(128_000)
    p.wait(0.25)
    p.report(permit, Response("uncertain", Fault("deadline", "no")))
    assert p.levels() == {"output_tpm": 1000 + 250 - 500}


def test_the_estimate_is_corrected_from_reported_usage(provider):
    p = provider(tpm=60_000, tpm_counts="sum")
    p.report(p.admit(100, input_tokens=100), Response("billed", tokens=Tokens(input=900)))
    assert p.admit(500) == Throttled("tpm", 0.5)


def test_a_call_takes_the_sum_or_the_larger_of_its_input_and_its_cap(provider):
    for counts, left in (("sum", 300), ("larger", 600)):
        p = provider(tpm=60_000, tpm_counts=counts)
        p.report(p.admit(400, input_tokens=300), Response("billed", tokens=Tokens(300, 5)))
        assert p.levels() == {"tpm": left}


def test_output_that_counts_as_produced_takes_its_cap_at_first_and_then_the_average(provider):
    p = provider(tpm=60_000, tpm_counts="used", input_tpm=60_000, output_tpm=60_000)
    permit = p.admit(800, input_tokens=100)
    assert p.levels() == {"tpm": 100, "input_tpm": 900, "output_tpm": 200}
    p.report(permit, Response("billed", tokens=Tokens(input=150, output=50, cached=120)))
    assert p.levels() == {"tpm": 800, "input_tpm": 970, "output_tpm": 950}

    assert p.admit(800, input_tokens=990).reason == "tpm"

    for _ in range(80):
        p.clock.now += 1
        p.report(p.admit(800, input_tokens=100), Response("billed", tokens=Tokens(100, 50)))
    p.clock.now += 1
    p.admit(800, input_tokens=100)
    assert p.levels() == {"tpm": 850, "input_tpm": 900, "output_tpm": 950}


def test_quota_that_was_not_used_comes_back(provider):
    p = provider(rpm=60, tpm=60_000)
    p.quota.give_back(p.admit(1000))
    assert isinstance(p.admit(1000), Permit)


def test_a_high_job_takes_quota_ahead_of_sleepers(provider):
    p = provider(rpm=240)
    p.admitted(4)
    assert p.admit() == Throttled("rpm", 0.25)
    assert p.admit(priority=0, reserve=0.5).wait == 0.25
    assert p.admit() == Throttled("rpm", 0.5)


def test_a_burst_of_small_requests_leaves_headroom_but_keeps_the_rate(provider):
    p = provider(rpm=1200)
    assert p.admitted(20) == 11
    p.wait(0.5)
    assert p.admitted(20) == 10


def test_a_newcomer_joins_a_backlog_unless_it_is_higher(provider):
    p = provider()
    p.quota.mark_backlogs({"p": 1})
    assert p.admit(priority=1) == p.admit(priority=2, released=True) == Throttled("turn")
    assert isinstance(p.admit(priority=1, released=True), Permit)
    assert isinstance(p.admit(priority=0), Permit)


def test_permits_come_back_when_calls_end_or_their_lease_does(provider):
    p = provider(max_concurrency=2)
    first, _ = p.admit(job="a"), p.admit(job="b")
    assert p.admit(job="c") == Throttled("max_concurrency")
    p.report(first, failure("timeout"))
    assert isinstance(p.admit(job="c"), Permit)
    p.wait(16)
    assert all(isinstance(p.admit(job=job), Permit) for job in "de")


def test_stated_limits_are_used_unless_some_are_set(provider):
    for configured, expected in (({}, 2), ({"rpm": 240}, 3)):
        p = provider(**configured)
        p.call(Response("billed", limits={"rpm": 120}))
        p.admit()
        p.wait(10)
        assert p.admitted(10) == expected


def test_a_lone_429_only_pauses(provider):
    p = provider()
    p.call(failure("rate_limit", retry_after=7))
    assert p.admit() == Throttled("rate_limit", 7)
    p.wait(7)
    assert p.admitted(100) == 100


def test_429s_with_no_delay_pause_ever_longer_and_then_end_the_wait(provider):
    p, pauses = provider(max_outage=20), []
    while not p.call(failure("rate_limit")).throttled_too_long:
        pauses.append(p.admit().wait)
        p.wait(pauses[-1])

    assert pauses == [0.25, 0.25, 0.5, 1, 2, 4, 8, 16]
    assert p.admit() == CircuitOpen("p", "rate_limit", has_answered=False)


def test_a_rate_is_learned_from_429s_and_later_forgotten(provider):
    p, level, results = provider(), 20.0, []
    for _ in range(60 * 40):  # A minute of asking 40 times a second for what allows 20.
        p.wait(0.025)
        level = min(20, level + 0.5)
        if isinstance(permit := p.admit(), Permit):
            results.append(is_served := level >= 1)
            level -= is_served
            p.report(permit, GOOD if is_served else failure("rate_limit", retry_after=0.02))

    late = results[-900:]
    assert late.count(False) < 0.02 * len(late)
    assert results.count(True) > 0.9 * 20 * 60
    p.wait(121)
    assert p.admitted(100) == 100


def test_stray_429s_teach_no_rate(provider):
    p = provider()
    for number in range(400):
        p.wait(0.05)
        p.call(failure("rate_limit", retry_after=0.01) if number % 20 == 0 else GOOD)
    assert p.admitted(100) == 100


def test_five_failures_in_a_row_open_the_breaker_and_one_call_probes(provider):
    p = provider()
    for response in [failure("server")] * 4 + [GOOD] + [failure("server")] * 4:
        assert not p.call(response).opened
    assert p.call(failure("timeout")).opened
    assert p.admit() == CircuitOpen("p", "timeout", has_answered=True)

    for probe_result in (failure("server"), GOOD):
        p.wait(29)
        assert isinstance(p.admit(), CircuitOpen)
        p.wait(1)
        probe = p.admit()
        assert probe.probe and isinstance(p.admit(), CircuitOpen)
        assert not p.report(probe, probe_result).opened
    assert p.admitted(10) == 10


def test_a_worker_remembers_that_a_provider_answered_when_redis_does_not(provider, redis_server):
    p = provider()
    p.call(GOOD)
    p.call(failure("bad_request"))
    redis_server.flush()
    for _ in range(5):
        p.call(failure("server"))
    assert p.admit() == CircuitOpen("p", "server", has_answered=True)


@pytest.mark.parametrize(
    ("kind", "began_first", "stays_open"),
    [("server", True, True), ("server", False, False), ("quota", False, True)],
)
def test_a_late_answer_closes_the_breaker_if_its_call_began_after_the_failures(
    provider, kind, began_first, stays_open
):
    p = provider()
    permits = [p.admit() for _ in range(6)]
    slow = permits.pop(0 if began_first else -1)
    assert sum(p.report(each, failure(kind)).opened for each in permits) == 1
    p.report(slow, GOOD)
    assert isinstance(p.admit(), CircuitOpen) == stays_open


def test_a_few_failures_that_come_back_before_the_answers_open_nothing(provider):
    p, chance = provider(), random.Random(1)
    for _ in range(10):
        permits = [p.admit() for _ in range(100)]
        failing = chance.sample(permits, 10)
        assert not any(p.report(each, failure("server")).opened for each in failing)
        for each in permits:
            if each not in failing:
                p.report(each, GOOD)


@pytest.mark.parametrize("accounts", [1, 2, 100])
def test_an_outage_is_seen_while_long_calls_are_still_in_flight(provider, accounts):
    p = provider()
    for _ in range(200):
        p.admit()
    for number in range(20):
        if isinstance(permit := p.admit(account=str(number % accounts)), Permit):
            p.report(permit, failure("server"))
    assert isinstance(p.admit(account="0"), CircuitOpen)
    assert isinstance(p.admit(account="another"), CircuitOpen) == (accounts > 1)


def test_timeouts_open_the_breaker_although_new_calls_take_their_slots(provider):
    p = provider()
    for permit in [p.admit() for _ in range(100)][:15]:
        p.admit()
        update = p.report(permit, Response("uncertain", Fault("timeout", "no")))
    assert update.opened


def test_permits_that_were_given_back_do_not_hide_an_outage(provider):
    p = provider()
    for _ in range(15):
        if p.call(failure("server")).opened:
            break
        for _ in range(3):
            p.quota.give_back(p.admit())
    assert isinstance(p.admit(), CircuitOpen)


def test_an_account_that_always_fails_is_stopped_among_others_that_never_do(provider):
    p, stopped = provider(), 0
    for _ in range(20):
        p.wait(10)
        for _ in range(5):
            p.report(p.admit(account="quiet"), GOOD)
        if isinstance(permit := p.admit(account="noisy"), Permit):
            p.report(permit, failure("server"))
        stopped += isinstance(permit, CircuitOpen)
    assert stopped >= 8


def test_a_provider_that_cannot_be_reached_is_closed_to_all(provider):
    p = provider()
    for _ in range(5):
        p.report(p.admit(account="one"), Response("unsent", Fault("network", "no")))
    assert p.admit(account="another").cause == "network"


def test_an_open_breaker_says_how_long_this_outage_has_lasted(provider):
    p = provider()
    for _ in range(2):
        for _ in range(5):
            p.call(failure("server"))
        p.wait(30)
        probe = p.admit()
        assert (p.admit().down_for, p.admit().probing) == (30, True)
        p.report(probe, failure("server"))
        p.wait(10)
        assert (p.admit().down_for, p.admit().probing) == (40, False)
        p.wait(20)
        p.call(GOOD)


def test_a_dead_key_is_news_once_also_during_an_outage(provider):
    p, news = provider(), []
    for _ in range(5):
        p.call(failure("server"))
    for _ in range(2):
        p.wait(30)
        news.append(p.call(failure("auth")).opened)
    assert (news, p.admit().cause) == ([True, False], "auth")


def test_the_worst_overrun_is_shared_for_a_day_after_its_like_was_last_seen(provider):
    p = provider()
    for seen in (Overrun(percent=3000), Overrun(percent=2000), Overrun(percent=110)):
        p.wait(50_000)
        p.report(p.admit(), GOOD, seen)
        assert p.admit().overrun == Overrun(percent=3000)
    p.wait(50_000)
    assert p.admit().overrun == NO_OVERRUN


@pytest.mark.parametrize(("accounts", "count"), [("a", 25), ("ab", 6), ("abcde", 5)])
def test_denials_close_a_key_to_all_only_if_several_accounts_get_them(provider, accounts, count):
    p, denied = provider(), failure("auth", blame="account")
    p.call(GOOD)
    for opens in (False, True):
        turns = (accounts * count)[: count - 1 + opens]
        opened = [p.report(p.admit(account=each), denied).opened for each in turns]
        assert opened == [False] * (count - 1) + [True] * opens
        for each in accounts * (not opens):
            p.report(p.admit(account=each), GOOD)
    assert p.admit(account="a").cause == "auth"
    assert isinstance(p.admit(account="another"), CircuitOpen) == (len(accounts) > 1)
