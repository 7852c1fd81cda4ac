"""Each provider's buckets, concurrency and breakers, shared by all workers."""

import json
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from pydantic_core import to_json
from redis import RedisError

from sluiceway.calls.call import NO_OVERRUN, BucketName, Overrun, Response, Tokens
from sluiceway.calls.concurrency import (
    FIRST_LIMIT,
    EndedCall,
    Ending,
    Source,
    Use,
    is_learned,
    work_of,
)
from sluiceway.calls.quota import Amounts, Bucket, amounts, amounts_used
from sluiceway.calls.recovery import DEAD_KEY, STOPPED_BY_US, TRANSIENT, blame
from sluiceway.calls.tokens import MAX_TOKENS_A_SECOND
from sluiceway.config import Settings
from sluiceway.config.sections import ProviderSettings
from sluiceway.errors import Kind
from sluiceway.queue.fleet import ProviderProfile
from sluiceway.queue.services import Services
from sluiceway.redis.client import Command, GroupScript, RedisClient, Script
from sluiceway.schemas import Json, Reason

OPEN_FOR_S = 30
MAX_ENDED_CALLS = 2_000  # Redis keeps this many for the worker that learns a concurrency.

_LIMITS = (*get_args(BucketName), "burst", "max_concurrency", "max_outage")
_ADMIT = GroupScript(__package__, "each_call", "provider", "breakers", "learn", "admit")
_REPORT = GroupScript(__package__, "each_call", "provider", "breakers", "report", "judge")
_PEEK = GroupScript(__package__, "each_call", "provider", "breakers", "peek")
_RENEW_PERMITS = Script(__package__, "renew_permits")
_TAKE_USE = GroupScript(__package__, "each_call", "provider", "take_use")
_SET_CONCURRENCY = GroupScript(__package__, "each_call", "provider", "set_concurrency")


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
    probe: bool  # A breaker is open, and this call finds out whether the provider is back.
    ticket: Json = field(default_factory=dict)  # What the breakers need to know the call by.
    # The worst of the last day, which the call's hold must allow for.
    overrun: Overrun = NO_OVERRUN
    # If the concurrency is learned: the limit, and the calls in flight with this one.
    crowd: Sequence[int] = ()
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
    """A breaker stops this call, or there have been nothing but 429s for `max_outage`."""

    provider: str
    cause: Kind
    has_answered: bool
    down_for: float = 0  # Seconds since the breaker opened.
    probing: bool = False  # A call is finding out whether the provider is back.


@dataclass(frozen=True, slots=True)
class BreakerUpdate:
    """What a call's report did to the breakers."""

    opened: bool = False  # This very report opened one.
    account: str | None = None  # Set if the one that it opened stops only this account.
    probe_failed: bool = False  # The call was a probe, and the breaker stays open.
    throttled_too_long: bool = False  # There have been nothing but 429s for `max_outage`.
    is_key_dead: bool = False  # This key's own breaker is open.


@dataclass(frozen=True, slots=True)
class AccountBreaker:
    """An open breaker that stops one account's calls."""

    cause: Kind
    probe_in: float  # 0 once a probe may go.
    are_others_answered: bool  # Since it opened. If none is, the provider may well be down.


@dataclass(frozen=True, slots=True)
class LimiterState:
    pause: float  # Seconds left of the pause that a 429 asked for.
    buckets: dict[BucketName, Bucket] = field(default_factory=dict)  # Those set or learned.
    typical_output: float | None = None  # The average tokens of recent answers.
    chosen_cap: int | None = None  # The tight cap of the latest call whose cap we chose.
    open_cause: Kind | None = None  # Set while calls get `CircuitOpen`.
    probe_in: float | None = None  # Set until the breaker closes; 0 once a probe may go.
    has_answered: bool = False
    max_concurrency: int | None = None  # As it is set or learned.
    learned_from: Source | None = None  # Set if it is learned.
    in_flight: int | None = None  # Counted only under a `max_concurrency`.
    overrun: Overrun = NO_OVERRUN
    accounts: dict[str, AccountBreaker] = field(default_factory=dict)

    def seen_by(self, account: str | None) -> "LimiterState":
        """The state that this account's calls meet, with its own breaker if it has one."""
        if account is None or self.open_cause or not (own := self.accounts.get(account)):
            return self
        return replace(self, open_cause=own.cause if own.probe_in else None, probe_in=own.probe_in)


class Limiter:
    """The rate limiter and circuit breakers. Their state is in Redis, changed by Lua scripts."""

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
            account=demand.account,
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
        self, permit: Permit, response: Response, overrun: Overrun = NO_OVERRUN, seconds: float = 0
    ) -> BreakerUpdate:
        """Tell all workers how a call went. Only a failure's report is waited for."""
        fault, result = response.fault, _result(response)
        if permit.crowd:
            self._record_ended_call(permit, response, seconds)
        command = self._report(
            permit,
            result=result,
            cause=fault and fault.kind,
            blame=blame(response),
            denied=fault and fault.kind in DEAD_KEY,
            retry_after=fault and fault.retry_after,
            used=permit.taken if result == "throttled" else self._used(permit, response),
            output=response.tokens.output if response.billing == "billed" else None,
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

    def mark_full(self, providers: Collection[str], seconds: float) -> None:
        """Note that the learned concurrency of these providers holds jobs back."""
        ms = int(1000 * seconds)
        self._redis.run(*(("SET", _learning_keys(name)[1], 1, "PX", ms) for name in providers))

    def take_use(self, provider: str) -> tuple[int, Source, Use]:
        """Return a learned concurrency, its source, and its use since the last time."""
        given = self._limits[provider]
        (answer,) = self._redis.run(self._script(_TAKE_USE, provider, given, is_learning=True))
        limit, source, in_flight, is_full, *ended = answer
        calls = [EndedCall(*json.loads(each)) for each in ended]
        return limit, source.decode(), Use(calls, in_flight, bool(is_full))

    def set_concurrency(self, provider: str, limit: int, source: Source) -> None:
        self._redis.run(self._command(_SET_CONCURRENCY, provider, limit=limit, source=source))

    def renew_permits(self, provider: str, job_ids: Collection[str]) -> None:
        """Keep calls in flight counted against `max_concurrency` for another lease."""
        limits = self._limits.get(provider)  # None if a reload removed it during these calls.
        if limits is None or limits["max_concurrency"] or limits["first_concurrency"]:
            self._redis.send(_RENEW_PERMITS(_keys(provider)[1:2], self._lease, *job_ids))

    def _record_ended_call(self, permit: Permit, response: Response, seconds: float) -> None:
        """Leave an answer's timing, a timeout or a full server's refusal for `take_use`."""
        ending: Ending = "answered"
        if fault := response.fault:
            if not (fault.is_server_full or fault.kind == "timeout"):
                return
            ending = "refused" if fault.is_server_full else "timed out"
        guess = Tokens(permit.demand.input_tokens, len(response.text) // 4)
        tokens = response.tokens if response.billing == "billed" else guess
        call = (ending, *permit.crowd, seconds, work_of(tokens))
        key = _learning_keys(permit.provider)[0]
        self._redis.send(("RPUSH", key, to_json(call)))
        self._redis.send(("LTRIM", key, -MAX_ENDED_CALLS, -1))

    def _used(self, permit: Permit, response: Response) -> Amounts:
        """What a call really took from each bucket.

        A call that never ran takes no tokens, or one huge cap would be every account's debt.
        """
        settings, demand = self._providers[permit.provider], permit.demand
        match response.billing:
            case "billed":
                return amounts_used(settings, response.tokens, demand.max_tokens)
            case "unsent":
                return {}
            case "rejected":
                return {"rpm": 1}
        now = self._clock() if self._clock else permit.now()
        tokens = Tokens(demand.input_tokens, round(MAX_TOKENS_A_SECOND * max(0, now - permit.at)))
        most = amounts_used(settings, tokens, demand.max_tokens)
        return {name: min(taken, most[name]) for name, taken in permit.taken.items()}

    def _report(self, permit: Permit, **given: Any) -> Command:
        return self._command(
            _REPORT,
            permit.provider,
            job=permit.demand.job_id,
            amounts=permit.taken,
            at=permit.at,
            ticket=permit.ticket,
            account=permit.demand.account,
            **given,
        )

    def _command(self, script: GroupScript, provider: str, **given: Any) -> Command:
        return self._script(script, provider, given | self._limits[provider])

    def _limits_of(self, provider: ProviderSettings, key_id: str) -> Json:
        limits = {name: getattr(provider, name) for name in _LIMITS}
        limits["first_concurrency"] = FIRST_LIMIT if is_learned(provider) else None
        return limits | {"open_for": self._open_for, "key": key_id}

    def _script(
        self, script: GroupScript, provider: str, given: Json, is_learning: bool = False
    ) -> Command:
        if self._clock:
            given = given | {"now": self._clock()}
        keys = _keys(provider) + _learning_keys(provider) if is_learning else _keys(provider)
        # Lua reads JSON's null as a true value.
        return script(keys, to_json({k: v for k, v in given.items() if v is not None}))


def _state(answer: bytes) -> LimiterState:
    state = json.loads(answer)
    buckets = {name: Bucket(**each) for name, each in (state.pop("buckets") or {}).items()}
    accounts = {name: AccountBreaker(**its) for name, its in (state.pop("accounts") or {}).items()}
    overrun = Overrun(**state.pop("overrun") or {})
    return LimiterState(buckets=buckets, overrun=overrun, accounts=accounts, **state)


def _keys(provider: str) -> list[str]:
    """The keys of its state, its permits and its backlog."""
    return [f"sluiceway:{part}:{provider}" for part in ("provider", "permits", "backlog")]


def _learning_keys(provider: str) -> list[str]:
    """The keys of its ended calls, and of the mark that its concurrency holds jobs back."""
    return [f"sluiceway:{part}:{provider}" for part in ("ended", "full")]


def _result(response: Response) -> Literal["served", "rejected", "failed", "throttled", "unused"]:
    """Classify a response by what it shows about the provider."""
    if not (fault := response.fault):
        return "served"
    if blame(response) != "request":
        return "throttled" if fault.kind == "rate_limit" else "failed"
    if fault.kind in STOPPED_BY_US | TRANSIENT | DEAD_KEY | {"rate_limit"}:
        return "unused"
    return "served" if response.billing == "billed" else "rejected"
