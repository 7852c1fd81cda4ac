"""The shared cache, and the calls in flight that identical requests can share."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

from pydantic_core import from_json

from sluiceway.config import Settings
from sluiceway.redis.client import CACHE_KEYS, RESULTS_KEY, Command, RedisClient, Script
from sluiceway.schemas import Reply

CallState = Literal["under_way", "answered", "leaderless"]

_LOOK_UP = Script(__package__, "cache_entries", "cache", "look_up")
_COMPLETE = Script(__package__, "results", "cache_entries", "cache", "complete")
_, _LAPSES, _DETAILS = CACHE_KEYS


@dataclass(frozen=True, slots=True)
class Found:
    source: Literal["cache", "shared"]
    reply: Reply


@dataclass(frozen=True, slots=True)
class Statistics:
    entries: int
    hits: int
    misses: int


class Cache:
    def __init__(self, redis: RedisClient, settings: Settings, clock: Callable[[], float]) -> None:
        self._redis = redis
        self._settings = settings.cache
        self._limits = (
            settings.cache.max_entries,
            settings.cache.max_bytes,
            settings.results.max_bytes,
        )
        self._lease_ms = int(settings.worker.lease * 1000)
        self._clock = clock

    async def look_up(
        self, key: str, job_id: str, is_follower: bool = False
    ) -> Found | Literal["lead", "follow"]:
        """Find an answer, or say whether the job leads the call or follows an identical one."""
        command = self._command(_LOOK_UP, key, job_id, int(is_follower), self._lease_ms)
        status, *reply = await self._redis.call(command)
        if not reply:
            return "lead" if status == b"lead" else "follow"
        return Found(status.decode(), Reply.model_validate_json(reply[0]))

    def complete(self, key: str, job_id: str, reply: Reply | None, is_whole: bool = True) -> None:
        """End a leader's call, and give its reply, if any, to the followers and the cache."""
        settings = self._settings
        may_cache = settings.enabled and reply and is_whole and not reply.degraded
        keep_ms = int((settings.ttl + settings.stale_ttl) * 1000) if may_cache else 0
        text = reply.stored_json() if reply else ""
        self._redis.send(self._command(_COMPLETE, key, job_id, text, keep_ms, *self._limits))

    async def stale(self, key: str) -> Reply | None:
        if not (self._settings.enabled and self._settings.stale_ttl):
            return None
        text = await self._redis.call(("GET", _key("cache", key)))
        return Reply.model_validate_json(text) if text else None

    def renew_leaders(self, keys: Collection[str]) -> None:
        for key in keys:
            self._redis.send(("PEXPIRE", _key("leader", key), self._lease_ms))

    def call_states(self, keys: Collection[str]) -> dict[str, CallState]:
        asked = [("EXISTS", _key(part, key)) for key in keys for part in ("leader", "shared")]
        found = self._redis.run(*asked)
        return {
            key: "under_way" if led else "answered" if answered else "leaderless"
            for key, led, answered in zip(keys, found[::2], found[1::2], strict=True)
        }

    def forget(self, keys: Collection[str]) -> None:
        if entries := [_key("cache", key) for key in keys]:
            self._redis.run(
                ("DEL", *entries, *(_key("shared", key) for key in keys)),
                # Marked as lapsed, they are the first to leave the indexes.
                ("ZADD", _LAPSES, "XX", *(part for entry in entries for part in (0, entry))),
            )

    def statistics(self, now: float) -> Statistics:
        """The caller gives the time, so that this also works while the database is unavailable."""
        entries, stored = self._redis.run(
            ("ZCOUNT", _LAPSES, now, "+inf"), ("HGET", _DETAILS, "totals")
        )
        totals = from_json(stored or "{}")
        return Statistics(entries, totals.get("hits", 0), totals.get("misses", 0))

    def _command(self, script: Script, key: str, job_id: str, *more: str | int) -> Command:
        own = [_key(part, key) for part in ("cache", "leader", "wanted", "shared")]
        ttl = self._settings.ttl if self._settings.enabled else 0
        return script([*CACHE_KEYS, *own, RESULTS_KEY], job_id, ttl, self._clock(), *more)


def _key(part: str, key: str) -> str:
    return f"sluiceway:{part}:{key}"
