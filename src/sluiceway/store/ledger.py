"""Writing the ledger. Money moves in the transaction that writes the attempt."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum, auto

from sqlalchemy import Connection, case, delete, func, tuple_, update

from sluiceway.config.sections import BudgetSettings
from sluiceway.models import attempts, jobs
from sluiceway.policy.budgets import Alert, BudgetKey, BudgetState, budgets_of, day_of
from sluiceway.policy.calls import Response
from sluiceway.schemas import Json, Request
from sluiceway.store import budgets
from sluiceway.store.batch import batch, insert_batch, json_text, rows
from sluiceway.store.database import Database
from sluiceway.store.prepared import Prepared


@dataclass(frozen=True, slots=True)
class Hold:
    """A call about to be made, and the most that it can cost."""

    job_id: str
    lease: str
    number: int
    request: Request
    provider: str
    model: str
    body: str  # JSON.
    amount: int


class Verdict(Enum):
    GRANTED = auto()
    NOT_OURS = auto()  # The job was cancelled, or given to another worker.


@dataclass(frozen=True, slots=True)
class Booking:
    job_id: str
    number: int
    response: Response
    cost: int = 0
    price: Json | None = None
    latency_ms: int | None = None


_leases = batch(jobs.c.id, jobs.c.lease)
_FENCE = Prepared(
    update(jobs)
    .where(jobs.c.id == _leases.c.id, jobs.c.lease == _leases.c.lease, jobs.c.finished_at.is_(None))
    .values(released_at=None)
    .returning(jobs.c.id, jobs.c.lease)
)
_OPENED = (
    *("job_id", "number", "started_at", "day", "account", "run", "entity", "prompt_version"),
    *("provider", "model", "billing", "hold", "request"),
)
_OPEN = Prepared(
    lambda dialect: (
        insert_batch(dialect, attempts, _OPENED)
        .on_conflict_do_nothing()
        .returning(attempts.c.job_id)
    )
)
_CLOSED = (
    *("billing", "cost", "price", "latency_ms", "error", "input_tokens", "cached_tokens"),
    *("cache_write_tokens", "output_tokens", "reasoning_tokens"),
)
_TEXTS = ("response", "error_message")
_closing = batch(*(attempts.c[name] for name in ("job_id", "number", "model", *_CLOSED, *_TEXTS)))
_is_kept = attempts.c.request.is_not(None)  # The job may have been erased during the call.
_CLOSE = Prepared(
    update(attempts)
    .where(
        attempts.c.job_id == _closing.c.job_id,
        attempts.c.number == _closing.c.number,
        attempts.c.billing == "held",
    )
    .values({name: _closing.c[name] for name in _CLOSED})
    .values({name: case((_is_kept, _closing.c[name])) for name in _TEXTS})
    .values(model=func.coalesce(_closing.c.model, attempts.c.model))
    .returning(*attempts.c["account", "run", "day", "billing", "hold", "cost"])
)


def hold(
    db: Database, holds: Sequence[Hold], settings: BudgetSettings
) -> tuple[list[Verdict | BudgetState], list[Alert]]:
    """Write each attempt and set its money aside, or give the budget that it does not fit."""
    with db.transaction() as connection:
        now = db.now()
        day = day_of(now, settings.timezone)
        leases = sorted((each.job_id, each.lease) for each in holds)
        fenced = _FENCE(connection, rows({"id": i, "lease": lease} for i, lease in leases))
        ours = {(row.id, row.lease) for row in fenced}
        valid = [each for each in holds if (each.job_id, each.lease) in ours]
        # One that is there already was granted by a commit whose answer was lost.
        opening = rows(_opened(each, now, day) for each in valid)
        written = {row.job_id for row in _OPEN(connection, opening)}
        paid = [each for each in valid if each.job_id in written and each.amount]
        wanted = [(_budgets(each.request, day), each.amount) for each in paid]
        blockers, alerts = budgets.set_aside(connection, wanted, settings)
        refused = {each.job_id: full for each, full in zip(paid, blockers, strict=True) if full}
        if refused:
            unmade = [(each.job_id, each.number) for each in paid if each.job_id in refused]
            among = tuple_(attempts.c.job_id, attempts.c.number).in_(unmade)
            connection.execute(delete(attempts).where(attempts.c.job_id.in_(refused), among))
    verdicts = [
        refused.get(each.job_id, Verdict.GRANTED)
        if (each.job_id, each.lease) in ours
        else Verdict.NOT_OURS
        for each in holds
    ]
    return verdicts, alerts


def book(connection: Connection, bookings: Sequence[Booking], warn_at: Decimal) -> list[Alert]:
    """Close attempts and turn their holds into spend. One that is closed already is left alone."""
    if not bookings:
        return []
    moves: defaultdict[BudgetKey, budgets.Move] = defaultdict(budgets.Move)
    for closed in _CLOSE(connection, rows(map(_closed, bookings))):
        if closed.hold or closed.cost:
            for key in budgets_of(closed.account, closed.run, closed.day):
                moves[key].held -= closed.hold
                moves[key].spent += closed.cost
                moves[key].uncertain += closed.hold if closed.billing == "uncertain" else 0
    return budgets.apply(connection, moves, warn_at)


def _budgets(request: Request, day: str) -> list[BudgetKey]:
    return budgets_of(request.account, request.run or "", day)


def _opened(hold: Hold, now: float, day: str) -> Json:
    return {
        "job_id": hold.job_id,
        "number": hold.number,
        "started_at": now,
        "day": day,
        "account": hold.request.account,
        "run": hold.request.run or "",
        "entity": hold.request.entity,
        "prompt_version": hold.request.prompt_version,
        "provider": hold.provider,
        "model": hold.model,
        "billing": "held",
        "hold": hold.amount,
        "request": hold.body,
    }


def _closed(booking: Booking) -> Json:
    response, fault = booking.response, booking.response.fault
    return {
        "job_id": booking.job_id,
        "number": booking.number,
        "model": response.model,
        "billing": response.billing,
        "cost": booking.cost,
        "price": json_text(booking.price),
        "latency_ms": booking.latency_ms,
        "error": fault and fault.kind,
        "error_message": fault and fault.message,
        "response": json_text(response.body),
        "input_tokens": response.tokens.input,
        "cached_tokens": response.tokens.cached,
        "cache_write_tokens": response.tokens.cache_write,
        "output_tokens": response.tokens.output,
        "reasoning_tokens": response.tokens.reasoning,
    }
