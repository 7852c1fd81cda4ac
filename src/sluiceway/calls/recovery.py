"""Whom each kind of failure belongs to, and what the job that met it does next."""

import math
import random
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from sluiceway.calls.call import Blame, Fault, Response
from sluiceway.config.sections import RetrySettings
from sluiceway.errors import Kind
from sluiceway.schemas import Json, Priority

MAX_CRASHES = 3
# After this many workers have crashed while running a job, we suspect the job. No two suspects run
# on one worker, so that an innocent job never reaches MAX_CRASHES along with the culprit.
SUSPECT_CRASHES = MAX_CRASHES - 1
_BATCH_API = "batch:"  # Before a name in `dropped`.
COMPLAINT = "That answer cannot be used:"
TRANSIENT: frozenset[Kind] = frozenset({"network", "timeout", "server", "unknown"})
DEAD_KEY: frozenset[Kind] = frozenset({"auth", "quota"})
STOPPED_BY_US: frozenset[Kind] = frozenset({"deadline", "cancelled", "worker_lost"})
# The message of a job that passed over a provider because its breaker was open.
NOT_CALLED = "not called, since its latest calls failed ({cause})"
NO_FALLBACK: frozenset[Kind] = frozenset({"shed", "cancelled", "replay_miss", "replay_mismatch"})


class RetryAction(Enum):
    WAIT = auto()  # Go back to the backlog, with no attempt used up.
    BACK_OFF = auto()
    GO_ON = auto()  # Ask, at once, the first provider that has not been dropped.
    GIVE_UP = auto()  # Only a fallback can answer now.


@dataclass(frozen=True, slots=True)
class RetryState:
    """What a job remembers from one execution to the next. It is stored as JSON, by these names."""

    failures: dict[str, int] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)
    correction: list[Json] = field(default_factory=list)  # Repair messages for the next call.
    detour: Kind | None = None  # The fallback cause: why it last left a provider for another.
    cause: Kind | None = None  # Its latest failure, with the next two.
    message: str = ""
    provider: str | None = None
    outage_since: float | None = None
    probed_at: float | None = None  # When it last probed an open breaker in vain.
    own_429s: int = 0  # Those that concerned this request alone.
    own_429s_since: float | None = None
    parts: Json | None = None  # Of an embedding job that is being done in parts.
    next_cap: int | None = None  # Set once a cap that we chose has cut its answer off.
    cap_limits: dict[str, dict[str, int]] = field(default_factory=dict)  # From providers' refusals.

    def after(self, fault: Fault, provider: str | None = None) -> "RetryState":
        """Record this fault as the latest."""
        return replace(self, cause=fault.kind, message=fault.message, provider=provider)

    def leaving(self, fault: Fault, provider: str | None = None) -> "RetryState":
        """Record this fault as the latest, and as the fallback cause."""
        return replace(self.after(fault, provider), detour=fault.kind)

    def without(self, *providers: str) -> "RetryState":
        """Stop trying these providers, because of the latest failure."""
        afresh = replace(self, correction=[], own_429s=0, own_429s_since=None)
        return replace(afresh, dropped=[*self.dropped, *providers], detour=self.cause)

    def going_live(self, provider: str) -> "RetryState":
        """Stop trying this provider's batch API, though not the provider."""
        return replace(self, dropped=[*self.dropped, _BATCH_API + provider])

    def has_gone_live(self, provider: str) -> bool:
        return _BATCH_API + provider in self.dropped

    def batching_again(self) -> "RetryState":
        return replace(self, dropped=[n for n in self.dropped if not n.startswith(_BATCH_API)])


NEW = RetryState()


def blame(response: Response) -> Blame | None:
    """Say whom a failed call's fault belongs to. Only that one waits.

    request   The job backs off or moves on, and no other job notices.
    key       The calls with this key stop: for a 429's pause, or until a probe finds it alive.
    account   The account's requests may have caused it, as a prompt can cause a 500 or a 403. Its
              own breaker counts the failure. The provider's does only if other accounts fail too.
    provider  The request never got there, so it cannot be the cause.
    """
    if not (fault := response.fault):
        return None
    if fault.blame:
        return fault.blame
    if fault.kind in DEAD_KEY or fault.kind == "rate_limit":
        return "key"
    if fault.kind in TRANSIENT:
        return "provider" if response.billing == "unsent" else "account"
    return "request"


def recover(
    state: RetryState,
    fault: Fault,
    *,
    provider: str,
    pool: tuple[str, ...],
    max_attempts: int,
    max_outage: float = math.inf,
    text: str = "",
    throttled_too_long: bool = False,
) -> tuple[RetryAction, RetryState]:
    """Decide what to do after `provider`, a member of `pool`, failed and answered `text`."""
    if fault.kind == "rate_limit" and not throttled_too_long:
        if fault.blame == "request":  # The limiter has not paused, so the job must.
            return RetryAction.BACK_OFF, replace(state, own_429s=state.own_429s + 1)
        return RetryAction.WAIT, state
    if fault.resend:
        return RetryAction.GO_ON, state
    state = state.after(fault, provider)
    if fault.is_final:
        return RetryAction.GIVE_UP, state
    if fault.kind in DEAD_KEY or fault.kind == "rate_limit":
        return RetryAction.GO_ON, state.without(provider)
    if fault.kind in ("too_large", "bad_request"):  # The rest of the pool would refuse it too.
        return RetryAction.GO_ON, state.without(*pool)
    if fault.kind not in TRANSIENT and fault.kind != "invalid_response":
        return RetryAction.GIVE_UP, state

    failures = state.failures.get(provider, 0) + 1
    state = replace(state, failures=state.failures | {provider: failures})
    if failures >= max_attempts or (fault.retry_after or 0) > max_outage:
        return RetryAction.GO_ON, state.without(provider)
    if fault.kind == "invalid_response":
        return RetryAction.GO_ON, replace(state, correction=_correction(text, fault.message))
    return RetryAction.BACK_OFF, state


def backoff(job_id: str, failures: int, settings: RetrySettings) -> float:
    """A wait that doubles with each failure, with a jitter that is the same on every worker."""
    ceiling = min(settings.base * 2.0 ** min(failures, 64), settings.cap)
    return random.Random(f"{job_id}:{failures}").uniform(ceiling / 2, ceiling)


def outage_may_pass(cause: Kind, has_answered: bool, is_low: bool) -> bool:
    """Whether a job should wait for a provider whose breaker is open.

    A dead key, or an address that never worked, needs a person, and waiting would hide that. Only
    low jobs, which nobody is waiting for, wait for a new key.
    """
    return has_answered and (cause in TRANSIENT or (is_low and cause in DEAD_KEY))


def waits_out_outage(priority: Priority, has_fallback: bool) -> bool:
    return priority == "low" or not has_fallback


def _correction(text: str, problem: str) -> list[Json]:
    # Some chat templates refuse an empty turn, and others two user turns in a row.
    return [
        {"role": "assistant", "content": text or "(no answer)"},
        {"role": "user", "content": f"{COMPLAINT} {problem}. Answer again."},
    ]
