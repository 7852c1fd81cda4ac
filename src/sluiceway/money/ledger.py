"""Writing the ledger. Money moves in the transaction that writes the attempt."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from enum import Enum, auto
from functools import cache, partial
from statistics import median_high
from typing import Any, NamedTuple, Self

from sqlalchemy import (
    ColumnElement,
    Connection,
    Executable,
    case,
    delete,
    func,
    select,
    tuple_,
    update,
)

from sluiceway.calls.call import Call, Response
from sluiceway.config.sections import BudgetSettings
from sluiceway.models import attempts, jobs
from sluiceway.money import counters, texts
from sluiceway.money.budgets import Alert, BudgetKey, BudgetState, Payer, cap_of, names_in
from sluiceway.queue import edits, overrides, prefixes, transitions
from sluiceway.queue.job import Lease
from sluiceway.queue.queries import JobFilter
from sluiceway.schemas import Json, Request
from sluiceway.sql.database import Database
from sluiceway.sql.rows import given_rows, insert, json_text, rows
from sluiceway.units import day_of


class Quote(NamedTuple):
    """A call, and the function that gives the most it can cost."""

    call: Call
    price: Callable[[Call], int]


@dataclass(frozen=True, slots=True)
class Hold:
    """A call about to be made, and the most that it can cost."""

    job_id: str
    lease: str
    number: int
    request: Request
    provider: str
    model: str
    body: Json
    amount: int
    size: int = 0  # Roughly that of the body, in bytes.
    batch: str | None = None
    is_released: bool = False  # The dispatcher counts it as yet to take its quota.
    is_optional: bool = False  # It is for a generous cap, and granted only from room to spare.
    quote: Quote | None = None  # What gave the amount.

    def with_call(self, **changes: Any) -> Self:
        """Price the hold again, now that more is known about these fields of its call."""
        if not self.quote:
            return self
        quote = self.quote._replace(call=replace(self.quote.call, **changes))
        return replace(self, quote=quote, amount=quote.price(quote.call))

    def unreached(self, most_output: int | None) -> int:
        """The part of the amount that a call with no more output than this cannot have cost."""
        if most_output is None:
            return 0
        return max(0, self.amount - self.with_call(max_tokens=most_output).amount)


class Reservation(Enum):
    GRANTED = auto()
    NOT_OURS = auto()  # The job was cancelled, or given to another worker.


@dataclass(frozen=True, slots=True)
class AttemptRecord:
    job_id: str
    number: int
    response: Response
    cost: int = 0
    price: Json | None = None
    latency_ms: int | None = None
    batch: str | None = None
    discount: int = 0
    prompt_cache_saved: int = 0
    unreached: int = 0  # The part of its hold that an uncertain call is known not to have cost.


_OPENED = (
    *("job_id", "number", "started_at", "day", *Payer._fields, "entity", "prompt_version"),
    *("provider", "model", "billing", "hold", "request", "batch"),
)
_opening = given_rows(*attempts.c[_OPENED], jobs.c.lease)
_still_ours = (
    select(*_opening.c[_OPENED])
    .where(jobs.c.id == _opening.c.job_id, jobs.c.lease == _opening.c.lease)
    .where(jobs.c.finished_at.is_(None))
    .with_for_update(of=jobs)
)
_CLOSED = (
    *("billing", "cost", "price", "latency_ms", "error", "input_tokens", "cached_tokens"),
    *("cache_write_tokens", "output_tokens", "reasoning_tokens", "request_id", "discount"),
    "prompt_cache_saved",
)
_TEXTS = ("response", "error_message")
_closing = given_rows(*attempts.c["job_id", "number", "batch", "model", "hold", *_CLOSED, *_TEXTS])
_is_kept = attempts.c.request.is_not(None)  # The job may have been erased during the call.
_CLOSE = (
    update(attempts)
    .where(
        attempts.c.job_id == _closing.c.job_id,
        attempts.c.number == _closing.c.number,
        attempts.c.billing == "held",
        # A batch's line stays open whatever becomes of its job or of that job's worker.
        attempts.c.batch.is_not_distinct_from(_closing.c.batch),
    )
    .values({name: _closing.c[name] for name in _CLOSED})
    .values({name: case((_is_kept, _closing.c[name])) for name in _TEXTS})
    .values(model=func.coalesce(_closing.c.model, attempts.c.model))
    .values(hold=attempts.c.hold + _closing.c.hold)
    .returning(*attempts.c["job_id", "number", *Payer._fields, "day", "billing", "hold", "cost"])
)


def hold(
    db: Database, holds: Sequence[Hold], settings: BudgetSettings
) -> tuple[list[Reservation | BudgetState], list[Alert]]:
    """Write each attempt and reserve its cost. A refusal is the budget that it does not fit."""
    with db.transaction() as connection:
        return hold_in(connection, db.now(), holds, settings)


def hold_in(
    connection: Connection, now: float, holds: Sequence[Hold], settings: BudgetSettings
) -> tuple[list[Reservation | BudgetState], list[Alert]]:
    """`hold`, inside a transaction that the caller has begun."""
    day = day_of(now, settings.timezone)
    keys = {each.job_id: Payer.of(each.request).budgets(day) for each in holds}
    bodies = {each.job_id: texts.shorten_call(each.body, each.request) for each in holds}
    # Sorted, as in every statement that locks jobs, so that two never wait for each other.
    in_order = sorted(holds, key=lambda each: each.job_id)
    opened = rows(_opened(each, bodies[each.job_id].rest, now, day) for each in in_order)
    written = set(connection.scalars(_open(connection.dialect.name), opened))
    ours = {Lease(each.job_id, each.lease) for each in holds}
    if len(written) < len(holds):
        # Either the job is no longer ours, or a commit whose answer was lost has granted its hold.
        ours = transitions.lock_held(connection, ours)
    uses = (prefixes.Use(h.job_id, h.request.account, bodies[h.job_id].chains, True) for h in holds)
    prefixes.store(connection, (use for use in uses if use.job_id in written))
    stored = overrides.read(connection, {key.scope for own in keys.values() for key in own})
    paid = [h for h in holds if h.amount and h.job_id in written and (h.job_id, h.lease) in ours]
    if released := [each.job_id for each in holds if each.is_released and each.job_id in written]:
        edits.note_quota_taken(connection, released)
    wanted = [(keys[each.job_id], each.amount, each.is_optional) for each in paid]
    caps = partial(cap_of, settings=settings, overrides=stored)
    usual_hold = cache(partial(_usual_hold, connection))
    blockers, alerts = counters.set_aside(connection, wanted, caps, usual_hold)
    refused = {each.job_id: full for each, full in zip(paid, blockers, strict=True) if full}
    if refused:
        unmade = [(each.job_id, each.number) for each in paid if each.job_id in refused]
        among = tuple_(attempts.c.job_id, attempts.c.number).in_(unmade)
        connection.execute(delete(attempts).where(attempts.c.job_id.in_(refused), among))
    reservations = [
        refused.get(each.job_id, Reservation.GRANTED)
        if (each.job_id, each.lease) in ours
        else Reservation.NOT_OURS
        for each in holds
    ]
    return reservations, alerts


def close(
    connection: Connection,
    records: Sequence[AttemptRecord],
    warn_at: Decimal,
    replies: Mapping[str, str] | None = None,
) -> list[Alert]:
    """Record how these attempts ended, and turn their holds into spend. Closed ones are skipped.

    `replies` has the reply that each job's row holds, whose texts are not stored again.
    Call it last in a transaction: it locks budget rows, which every worker needs.
    """
    if not records:
        return []
    moves: defaultdict[BudgetKey, counters.Delta] = defaultdict(counters.Delta)
    closed = rows(_closed(each, (replies or {}).get(each.job_id)) for each in records)
    unreached = {(each.job_id, each.number): each.unreached for each in records}
    for attempt in connection.execute(_CLOSE, closed).all():
        if attempt.hold or attempt.cost:
            for key in Payer.of(attempt).budgets(attempt.day):
                moves[key].held -= attempt.hold + unreached[attempt.job_id, attempt.number]
                moves[key].spent += attempt.cost
                moves[key].uncertain += attempt.hold if attempt.billing == "uncertain" else 0
    return counters.spend(connection, moves, warn_at)


def paid_by(scope: str) -> list[ColumnElement[bool]]:
    """Match the attempts that count against this scope's budgets."""
    return [attempts.c[field] == name for field, name in names_in(scope).items()]


def _usual_hold(connection: Connection, scope: str) -> float:
    """The median hold of the scope's latest paid calls that have ended. With none, infinity."""
    # No index finds the calls that name no user, so all of their account's calls stand for them.
    names: Json = {field: name for field, name in names_in(scope).items() if name}
    query = select(attempts.c.hold).where(attempts.c.billing != "held", attempts.c.hold > 0)
    query = query.where(*JobFilter(**names).payer_conditions(attempts.c))
    latest = query.order_by(attempts.c.started_at.desc()).limit(21)
    holds: Sequence[float] = connection.scalars(latest).all()
    return median_high(holds or [math.inf])


@cache
def _open(dialect: str) -> Executable:
    insertion = insert(dialect, attempts).from_select(_OPENED, _still_ours)
    return insertion.on_conflict_do_nothing().returning(attempts.c.job_id)


def _opened(hold: Hold, body: bytes, now: float, day: str) -> Json:
    return {
        "job_id": hold.job_id,
        "lease": hold.lease,
        "number": hold.number,
        "started_at": now,
        "day": day,
        **Payer.of(hold.request)._asdict(),
        "entity": hold.request.entity,
        "prompt_version": hold.request.prompt_version,
        "provider": hold.provider,
        "model": hold.model,
        "billing": "held",
        "hold": hold.amount,
        "request": body,
        "batch": hold.batch,
    }


def _closed(record: AttemptRecord, reply: str | None) -> Json:
    response, fault = record.response, record.response.fault
    body = None if response.body is None else texts.shorten(response.body, reply or "null")
    return {
        "job_id": record.job_id,
        "number": record.number,
        "model": response.model,
        "request_id": response.request_id,
        "billing": response.billing,
        "hold": -record.unreached,  # It is added to the stored one.
        "cost": record.cost,
        "batch": record.batch,
        "discount": record.discount,
        "prompt_cache_saved": record.prompt_cache_saved,
        "price": json_text(record.price),
        "latency_ms": record.latency_ms,
        "error": fault and fault.kind,
        "error_message": fault and fault.message,
        "response": body,
        "input_tokens": response.tokens.input,
        "cached_tokens": response.tokens.cached,
        "cache_write_tokens": response.tokens.cache_write,
        "output_tokens": response.tokens.output,
        "reasoning_tokens": response.tokens.reasoning,
    }
