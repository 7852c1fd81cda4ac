"""The shared cache: its rules on a clock that is passed in, and then through workers."""

import asyncio

import pytest

from sluiceway import Reply, Settings
from sluiceway.redis.cache import Cache
from sluiceway.redis.client import RedisClient
from tests.support.clock import Clock

pytestmark = pytest.mark.in_process


class Shelf:
    def __init__(self, runner, redis, **cache):
        self.clock, self._run, self._redis = Clock(), runner.run, redis
        self._cache = Cache(redis, Settings(cache=cache), self.clock)

    def put(self, key):
        self._cache.complete(key, "job", Reply(job_id="job", text=key, source="provider"))

    def has(self, key):
        return not isinstance(self._run(self._cache.look_up(key, "job")), str)

    def hit(self, key, times):
        assert all(self.has(key) for _ in range(times))


@pytest.fixture
def shelf(redis_server):
    redis = RedisClient.from_url(redis_server.url)
    with asyncio.Runner() as runner:
        yield lambda **cache: Shelf(runner, redis, **cache)
    redis.close()


@pytest.mark.parametrize("later", [0, 90])
def test_the_lowest_score_goes_first_whenever_it_is_asked(shelf, later):
    cache = shelf(ttl=300, max_entries=3)
    start = cache.clock.now
    for key, age, hits in (("B", 200, 0), ("A", 50, 5), ("C", 5, 50)):
        cache.clock.now = start - age
        cache.put(key)
        cache.hit(key, hits)
    cache.clock.now = start + later

    cache.put("D")
    assert [cache.has(key) for key in "ABC"] == [True, False, True]
    cache.put("E")
    assert [cache.has(key) for key in "AC"] == [False, True]


def test_hits_outweigh_a_little_age(shelf):
    cache = shelf(ttl=300, max_entries=2)
    cache.put("old")
    cache.hit("old", 30)  # Worth 0.12, or a minute.
    cache.clock.now += 50
    cache.put("young")
    cache.put("new")
    assert (cache.has("old"), cache.has("young")) == (True, False)


def test_an_entry_lapses_and_then_keeps_no_place(shelf):
    cache = shelf(ttl=300, max_entries=2)
    cache.put("popular")
    cache.hit("popular", 100)
    cache.clock.now += 150
    cache.put("live")
    cache.clock.now += 149
    assert cache.has("popular")
    cache.clock.now += 2
    assert not cache.has("popular")
    cache.put("new")
    assert cache.has("live")


def test_what_is_answered_from_the_cache(stack):
    client = stack.start()

    def source(prompt, **fields):
        return client.submit(prompt, **fields).result(20).source

    assert source("Polish") == "provider"
    hit = client.submit("Polish", priority="low").result(20)
    assert (hit.source, hit.cost_usd, hit.attempts, hit.degraded) == ("cache", 0, 0, False)
    assert client.usage().saved_usd == client.usage().cost_usd > 0
    assert sum(each.saved_usd for each in client.usage(by="day").values()) > 0

    assert source("polish") == "provider"
    for different in ({"account": "other"}, {"cache": False}, {"entity": "e"}, {"temperature": 1}):
        assert source("Polish", **different) == "provider"
    assert stack.sim.totals.calls == 6


def test_a_change_of_model_is_a_miss(stack):
    stack.start().submit("Hello").result(20)
    stack.workers[0].close()
    assert stack.start({"model": "another"}).submit("Hello").result(20).source == "provider"
