"""Finding the providers that hang or fail every call, from the ledger.

A breaker cannot say so. It learns of a call only when that ends, which takes a hung call its whole
`timeout`, and it takes a 404 or a 429 as a sign of life.
"""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Double, cast, exists, func, select

from sluiceway.calls.recovery import STOPPED_BY_US
from sluiceway.errors import Kind
from sluiceway.models import attempts, jobs
from sluiceway.monitoring.stats import IS_LIVE
from sluiceway.queue.unfinished import IS_RUNNING
from sluiceway.sql.database import Database

HISTORY_S, HISTORY_CALLS = 3600, 100  # The answers that show a provider's usual latency.
# A call is overdue after this long, or after so many times the slowest of those answers.
OVERDUE_S, OVERDUE_FACTOR = 45, 3
# With fewer overdue calls than this, they may only be long answers, and get so many times as long.
MANY_CALLS, FEW_CALLS_FACTOR = 3, 4
# A provider is failing if it has given no answer for this long, and failed this many calls since.
FAILING_AFTER_S, MANY_FAILURES = 30, 5
RECENT_S = 120  # Its latest failure must be this recent, unless jobs wait for the provider.
THROTTLED_FOR_S = 10  # 429s that all come at once are only a quota running out.

_LATENCY = cast(attempts.c.latency_ms, Double) / 1000
# A refusal or a broken answer shows that the model is there, as a good answer does.
_WAS_ANSWERED = (attempts.c.billing == "billed") | (
    (attempts.c.billing == "uncertain") & attempts.c.error.is_(None)
)


class Hanging(NamedTuple):
    """A provider that has calls open for far longer than usual, and has answered none meanwhile."""

    calls: int
    seconds: float
    usual: float | None  # The slowest of its recent answers, if it has given any.
    is_certain: bool


class Failing(NamedTuple):
    """A provider whose calls have all failed since its last answer."""

    calls: int
    kind: Kind  # Of the latest failure.
    job_id: str  # Whose call that was.


def find(
    db: Database, suspects: Collection[str], awaited: Collection[str], calls_since: float
) -> dict[str, Hanging | Failing]:
    """Judge the providers that have old calls open, and the `suspects`, whose last call failed.

    Jobs wait for the `awaited` providers. A call that began before `calls_since` is not open: its
    worker is frozen.
    """
    now, found = db.now(), dict[str, Hanging | Failing]()
    open_calls = _old_open_calls(db, calls_since, now - OVERDUE_S)
    for name in {*open_calls, *suspects}:
        answered_at, usual = _last_answers(db, name, now)
        began = open_calls.get(name, [])
        verdict: Hanging | Failing | None = _hanging(began, answered_at, usual, now)
        if not verdict and name in suspects and now - answered_at >= FAILING_AFTER_S:
            verdict = _failing(db, name, answered_at, now, name in awaited)
        if verdict:
            found[name] = verdict
    return found


def _old_open_calls(db: Database, since: float, before: float) -> dict[str, list[float]]:
    """When each provider's open calls began."""
    query = (
        select(attempts.c.provider, attempts.c.started_at)
        .join_from(jobs, attempts, attempts.c.job_id == jobs.c.id)
        .where(IS_RUNNING, IS_LIVE, attempts.c.billing == "held")
        .where(attempts.c.started_at.between(since, before))
    )
    found: dict[str, list[float]] = {}
    for provider, started_at in db.execute(query):
        found.setdefault(provider, []).append(started_at)
    return found


def _last_answers(db: Database, provider: str, now: float) -> tuple[float, float | None]:
    """When the provider last answered, or 0, and the seconds that its slowest answer took."""
    query = select(attempts.c.started_at, _LATENCY).where(
        attempts.c.started_at > now - HISTORY_S,
        attempts.c.provider == provider,
        attempts.c.latency_ms.is_not(None),
        _WAS_ANSWERED,
        IS_LIVE,
    )
    answers = db.report(query.order_by(attempts.c.started_at.desc()).limit(HISTORY_CALLS))
    ended_at = max((started_at + seconds for started_at, seconds in answers), default=0)
    return ended_at, max((seconds for _, seconds in answers), default=None)


def _hanging(
    began: list[float], answered_at: float, usual: float | None, now: float
) -> Hanging | None:
    patience = max(OVERDUE_S, OVERDUE_FACTOR * (usual or 0))
    overdue = [moment for moment in began if now - moment >= patience]
    if not overdue or now - answered_at < patience:
        return None
    seconds = now - max(answered_at, min(overdue))
    is_certain = len(overdue) >= MANY_CALLS or seconds >= FEW_CALLS_FACTOR * patience
    return Hanging(len(overdue), seconds, usual, is_certain)


def _failing(
    db: Database, provider: str, answered_at: float, now: float, is_awaited: bool
) -> Failing | None:
    started_at = attempts.c.started_at
    # A call whose token had expired is sent again with a new one. Only that call's end tells.
    again = attempts.alias()
    is_resent = (attempts.c.error == "auth") & exists().where(
        again.c.job_id == attempts.c.job_id, again.c.provider == provider, again.c.billing == "held"
    )
    failed = (
        started_at + _LATENCY > answered_at,
        started_at > now - HISTORY_S,
        attempts.c.provider == provider,
        attempts.c.error.not_in([*STOPPED_BY_US, "too_large"]),  # These say nothing of a provider.
        ~_WAS_ANSWERED,
        ~is_resent,
        IS_LIVE,
    )
    spans = select(func.count(), func.min(started_at), func.max(started_at + _LATENCY))
    ((calls, first_at, last_at),) = db.report(spans.where(*failed))
    if not calls or (now - last_at > RECENT_S and not is_awaited):
        return None
    latest = select(attempts.c.error, attempts.c.job_id).where(*failed)
    for kind, job_id in db.report(latest.order_by(started_at.desc()).limit(1)):
        has_lasted = calls > 1 and last_at - first_at >= THROTTLED_FOR_S
        is_failing = has_lasted if kind == "rate_limit" else calls >= MANY_FAILURES
        if is_failing:
            return Failing(calls, kind, job_id)
    return None
