"""Each provider's buckets, concurrency and breaker, shared by all workers."""

import json
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from pydantic_core import to_json
from redis import RedisError

from sluiceway.calls.call import NO_OVERRUN, BucketName, Overrun, Response
from sluiceway.calls.quota import Amounts, Bucket, amounts, amounts_used
from sluiceway.calls.recovery import DEAD_KEY, TRANSIENT
from sluiceway.config import Settings
from sluiceway.config.sections import ProviderSettings
from sluiceway.errors import Kind
from sluiceway.queue.fleet import ProviderProfile
from sluiceway.queue.services import Services
from sluiceway.redis.client import Command, RedisClient, Script
from sluiceway.schemas import Json, Reason

MAX_FAILURES = 5
MAX_DENIALS = 25  # In a row, of one account's requests, by a provider that has answered before.
OPEN_FOR_S = 30

_LIMITS = (*get_args(BucketName), "burst", "max_concurrency", "max_outage")
_ADMIT = Script(__package__, "provider", "learn", "admit")
_REPORT = Script(__package__, "provider", "report")
_PEEK = Script(__package__, "provider", "peek")
_RENEW_PERMITS = Script(__package__, "renew_permits")


@dataclass(frozen=True, slots=True)
class Demand:
    """A job's request for one call's quota."""

    job_id: str
    input_tokens: int
    max_tokens: int
    priority: int = 1
    released: bool = False  # It has already waited in the backlog.
    reserve: float = 0  # It may take quota this many seconds ahead, and sleep until then.
    account: str = ""
    generous_cap: int | None = None  # If we chose `max_tokens`: the cap for when quota is ample.
    may_owe: bool = False  # It gets that cap whenever no job waits, though that leaves a debt.


@dataclass(frozen=True, slots=True)
class Permit:
    """Quota taken for one call, which may start in `wait` seconds."""

    provider: str
    demand: Demand
    taken: Amounts
    at: float
    wait: float
    probe: bool  # The breaker is open, and this call finds out whether the provider is back.
    # The worst of the last day, which the call's hold must allow for.
    overrun: Overrun = NO_OVERRUN
    _received_at: float = field(default_factory=time.monotonic, compare=False)

    def now(self) -> float:
        """The time by Redis's clock, without asking it again. It is late by half a round trip."""
        return round(self.at + time.monotonic() - self._received_at, 3)


@dataclass(frozen=True, slots=True)
class Throttled:
    """No quota now. `wait` is how many seconds until there is, if that is known."""

    reason: Reason
    wait: float | None = None
    pace: float = field(default=0, compare=False)  # How many seconds of quota the call would take.


@dataclass(frozen=True, slots=True)
class CircuitOpen:
    """The breaker is open, or there have been nothing but 429s for `max_outage`."""

    provider: str
    cause: Kind
    has_answered: bool
    down_for: float = 0  # Seconds since the breaker opened.
    probing: bool = False  # A call is finding out whether the provider is back.


@dataclass(frozen=True, slots=True)
class BreakerUpdate:
    opened: bool = False  # This very report opened the breaker, or found its key to be dead.
    throttled_too_long: bool = False  # There have been nothing but 429s for `max_outage`.
    is_key_dead: bool = False  # This key's own breaker is open.


@dataclass(frozen=True, slots=True)
class LimiterState:
    pause: float  # Seconds left of the pause that a 429 asked for.
    buckets: dict[BucketName, Bucket] = field(default_factory=dict)  # Those set or learned.
    typical_output: float | None = None  # The average tokens of recent answers.
    chosen_cap: int | None = None  # The tight cap of the latest call whose cap we chose.
    open_cause: Kind | None = None  # Set while calls get `CircuitOpen`.
    probe_in: float | None = None  # Set until the breaker closes; 0 once a probe may go.
    has_answered: bool = False
    in_flight: int | None = None  # Counted only under a `max_concurrency`.
    overrun: Overrun = NO_OVERRUN


class Limiter:
    """The rate limiter and circuit breaker. Their state is in Redis, changed by Lua scripts."""

    def __init__(
        self,
        redis: RedisClient,
        settings: Settings,
        clock: Callable[[], float] | None = None,
        open_for: float = OPEN_FOR_S,
    ) -> None:
        self._redis = redis
        self._lease = settings.worker.lease
        self._clock = clock
        self._answered: set[str] = set()  # Redis knows too, until it comes back empty.
        self._typical_output: dict[str, float | None] = {}  # The latest from Redis.
        self._providers = settings.providers
        self._open_for = open_for
        self._limits = {
            name: self._limits_of(each, each.key_id) for name, each in settings.providers.items()
        }

    @classmethod
    def of(cls, services: Services) -> "Limiter":
        return cls(services.redis, services.settings, services.clock)

    async def admit(self, provider: str, demand: Demand) -> Permit | Throttled | CircuitOpen:
        """Take the quota for one call, or say why it cannot go now."""
        typical = self._typical_output.get(provider)
        taken, generous = (
            amounts(self._providers[provider], demand.input_tokens, cap, typical)
            for cap in (demand.max_tokens, demand.generous_cap or demand.max_tokens)
        )
        command = self._command(
            _ADMIT,
            provider,
            job=demand.job_id,
            amounts=taken,
            generous=generous if demand.generous_cap else None,
            chosen_cap=demand.max_tokens if demand.generous_cap and not demand.may_owe else None,
            may_owe=demand.may_owe,
            priority=demand.priority,
            released=demand.released,
            reserve=demand.reserve,
            lease=self._lease,
        )
        answer = json.loads(await self._redis.call(command))
        self._typical_output[provider] = answer.pop("typical_output", None)
        if "open" in answer:
            has_answered = answer.pop("answered") or provider in self._answered
            return CircuitOpen(provider, answer.pop("open"), has_answered, **answer)
        if "throttled" in answer:
            reason = answer.pop("throttled")
            return Throttled("tpm" if reason.endswith("_tpm") else reason, **answer)
        overrun = Overrun(**answer.pop("overrun") or {})
        if answer.pop("is_generous", False) and demand.generous_cap:
            demand, taken = replace(demand, max_tokens=demand.generous_cap), generous
        return Permit(provider, demand, taken, overrun=overrun, **answer)

    async def report(
        self, permit: Permit, response: Response, overrun: Overrun = NO_OVERRUN
    ) -> BreakerUpdate:
        """Tell all workers how a call went. Only a failure's report is waited for."""
        fault, used, output = response.fault, permit.taken, None
        if response.billing == "billed":
            settings, output = self._providers[permit.provider], response.tokens.output
            used = amounts_used(settings, response.tokens, permit.demand.max_tokens)
        command = self._report(
            permit,
            result=_result(response),
            cause=fault and fault.kind,
            retry_after=fault and fault.retry_after,
            used=used,
            output=output,
            cap=permit.demand.max_tokens,
            stated=response.limits,
            overrun=None if overrun == NO_OVERRUN else overrun._asdict(),
            now=None if fault else permit.now(),  # A pause must not end early.
        )
        if not fault:
            self._answered.add(permit.provider)
            self._redis.send(command)
            return BreakerUpdate()
        try:
            return BreakerUpdate(**json.loads(await self._redis.call(command)))
        except RedisError:  # The call must still be recorded.
            return BreakerUpdate()

    def give_back(self, permit: Permit) -> None:
        """Return the quota of a call that was never sent."""
        self._redis.send(self._report(permit, result="unused", unsent=True, used={}, stated={}))

    def peek(self, providers: Collection[str]) -> dict[str, LimiterState]:
        """Each provider's state now. It changes nothing."""
        answers = self._redis.run(*(self._command(_PEEK, name) for name in providers))
        return {name: _state(answer) for name, answer in zip(providers, answers, strict=True)}

    def peek_as(self, providers: Sequence[tuple[str, ProviderProfile]]) -> list[LimiterState]:
        """Each provider's state as another worker sees it, with that worker's limits and key."""
        commands = [
            self._script(_PEEK, name, self._limits_of(each.settings, each.key_id))
            for name, each in providers
        ]
        return [_state(answer) for answer in self._redis.run(*commands)]

    def mark_backlogs(self, priorities: Mapping[str, int | None], seconds: float = 1) -> None:
        """Note the highest priority that waits for each provider, so new jobs queue behind it."""
        ms = int(1000 * seconds)
        self._redis.run(
            *(
                ("DEL", key) if priority is None else ("SET", key, priority, "PX", ms)
                for name, priority in priorities.items()
                for key in [_keys(name)[2]]
            )
        )

    def renew_permits(self, provider: str, job_ids: Collection[str]) -> None:
        """Keep calls in flight counted against `max_concurrency` for another lease."""
        if self._limits[provider]["max_concurrency"]:
            self._redis.send(_RENEW_PERMITS(_keys(provider)[1:2], self._lease, *job_ids))

    def _report(self, permit: Permit, **given: Any) -> Command:
        return self._command(
            _REPORT,
            permit.provider,
            job=permit.demand.job_id,
            amounts=permit.taken,
            at=permit.at,
            probe=permit.probe,
            account=permit.demand.account,
            max_failures=MAX_FAILURES,
            max_denials=MAX_DENIALS,
            **given,
        )

    def _command(self, script: Script, provider: str, **given: Any) -> Command:
        return self._script(script, provider, given | self._limits[provider])

    def _limits_of(self, provider: ProviderSettings, key_id: str) -> Json:
        limits = {name: getattr(provider, name) for name in _LIMITS}
        return limits | {"open_for": self._open_for, "key": key_id}

    def _script(self, script: Script, provider: str, given: Json) -> Command:
        if self._clock:
            given |= {"now": self._clock()}
        # Lua reads JSON's null as a true value.
        return script(_keys(provider), to_json({k: v for k, v in given.items() if v is not None}))


def _state(answer: bytes) -> LimiterState:
    state = json.loads(answer)
    buckets = {name: Bucket(**each) for name, each in (state.pop("buckets") or {}).items()}
    return LimiterState(buckets=buckets, overrun=Overrun(**state.pop("overrun") or {}), **state)


def _keys(provider: str) -> list[str]:
    """The keys of its state, its permits and its backlog."""
    return [f"sluiceway:{part}:{provider}" for part in ("provider", "permits", "backlog")]


def _result(
    response: Response,
) -> Literal["served", "rejected", "failed", "dead_key", "denied", "throttled", "unused"]:
    """Classify a response for the breaker."""
    if response.fault is None:
        return "served"
    kind = response.fault.kind
    if kind == "rate_limit":
        return "throttled"
    if kind in TRANSIENT:
        return "failed"
    if kind in DEAD_KEY:
        return "denied" if response.fault.suspected else "dead_key"
    if kind in ("deadline", "cancelled", "worker_lost"):  # We ended the call ourselves.
        return "unused"
    return "served" if response.billing == "billed" else "rejected"
