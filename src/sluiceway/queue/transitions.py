"""Every change of a job's state. Each function here is one edge of this diagram.

              insert                     insert
                │                          │
                ▼         release          ▼          claim                finish
     ┌─────▶ waiting ─────────────────▶ queued ─────────────────▶ running ────────▶ succeeded
     │       │  │  ▲                    ▲  │  ▲                    │  │             or failed
     └───────┘  │  │                    └──┘  └── requeue, rescue ─┘  │
     wake, move │  │                 republish                        │
                │  └───────────────────── wait, back_off ─────────────┘
                └── claim (after a backoff), claim_overdue ──▶ running

    `end` cancels or fails a job in any of the three open states, and `reject` fails one
    whose answer its submitter has refused. `rescue` sends a job to `waiting` once it is
    suspected of crashing workers.

A waiting job is in a backlog, is asleep until a time, or both. A queued job has a message in one of
Celery's queues. A running job has a lease, which its worker renews. Each change is conditional on
the state or the lease, so a duplicate message, a second leader or a worker that has woken from a
freeze changes nothing.

Rows are locked in the order of their ids, so two transactions never wait for each other.
Maintenance skips locked rows, so one row that somebody holds cannot stop the other jobs.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any, Literal

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Double,
    Executable,
    Select,
    Text,
    Update,
    and_,
    bindparam,
    case,
    cast,
    exists,
    func,
    or_,
    select,
    update,
)

from sluiceway.calls.recovery import SUSPECT_CRASHES
from sluiceway.models import attempts, jobs
from sluiceway.queue.backlog import ISOLATION, Backlog, Message, Partition, arrival_position
from sluiceway.queue.finished import RESULT_COLUMNS, result_of
from sluiceway.queue.job import CLAIMED_COLUMNS, ClaimedJob, Lease, PendingCallbacks, job_of
from sluiceway.queue.outcomes import Done, Failed, Wait
from sluiceway.schemas import Json
from sluiceway.sql.database import LARGE, AnyRow, Database
from sluiceway.sql.rows import given_rows, ids, insert_rows, json_text, rows

EARLY_S = 0.1  # Celery times a retry by the worker's clock, which may be a little ahead.
BACKOFF_GRACE_S = 2.0  # A job that backs off is woken only if its Celery retry is this late.
MAX_ROWS = 1000  # For one statement of maintenance.
# As `published_at`: the job ended in bulk, and `republish` sends its callbacks when there is room.
PUBLISH_LATER = 0.0

_now, _until = bindparam("now", type_=Double), bindparam("until", type_=Double)
_ours = jobs.c.namespace == bindparam("in_namespace", type_=Text)
_unfinished = jobs.c.finished_at.is_(None)
_partition = jobs.c[Partition._fields]
_leases = given_rows(jobs.c.id, jobs.c.lease)
_is_held = (jobs.c.id == _leases.c.id) & (jobs.c.lease == _leases.c.lease)
# A planner hint: `position IS NOT NULL` could make PostgreSQL read a backlog's index, not the id's.
_in_backlog = func.coalesce(jobs.c.position, -1) >= 0


def _unlocked(chosen: Select[str]) -> ColumnElement[bool]:
    """Match, and lock, those of the chosen jobs that nobody else has locked."""
    return jobs.c.id.in_(chosen.with_for_update(of=jobs, skip_locked=True).correlate(None))


_given_jobs = select(jobs.c.id).where(jobs.c.id == given_rows(jobs.c.id).c.id)


# New jobs


def insert(connection: Connection, columns: tuple[str, ...], new: Iterable[Json]) -> set[str]:
    """Store new jobs, and return the ids of those whose id and key were both free."""
    return set(connection.scalars(_insertion(connection.dialect.name, columns), rows(new)))


@cache
def _insertion(dialect: str, columns: tuple[str, ...]) -> Executable:
    return insert_rows(dialect, jobs, columns).on_conflict_do_nothing().returning(jobs.c.id)


def first_state(row: Json, has_slot: bool, now: float) -> Json:
    """Return a new job's state: asleep for its countdown, queued, or in its backlog."""
    is_queued = has_slot and not row["due_at"]
    position = arrival_position(row["turn_at"] or row["created_at"])
    return {
        "state": "queued" if is_queued else "waiting",
        "published_at": now if is_queued else None,
        "position": None if is_queued or row["due_at"] else position,
        "waiting_for": None if is_queued else "countdown" if row["due_at"] else "turn",
    }


# From waiting

_RELEASE = (
    update(jobs)
    .where(_unlocked(_given_jobs), _in_backlog)
    .values(state="queued", position=None, due_at=None, released_at=_now, published_at=_now)
    .returning(jobs.c.id)
)


def release(db: Database, job_ids: Iterable[str], now: float) -> set[str]:
    """Take these jobs from their backlogs to `queued`. The caller publishes those returned."""
    return {job.id for job in db.execute(_RELEASE, ids(job_ids, now=now))}


_is_due = (jobs.c.due_at <= _now) & (
    (jobs.c.waiting_for != "backoff") | (jobs.c.due_at <= _now - BACKOFF_GRACE_S)
)
_arrived_at = func.coalesce(jobs.c.turn_at, jobs.c.created_at)
_arrival_position = cast(func.round(_arrived_at * 1_000_000), BigInteger)
_OUTAGE, _QUOTA = str(Backlog("outage")), str(Backlog("quota"))
_WAKE = (
    update(jobs)
    .where(
        _unlocked(select(jobs.c.id).where(_is_due, _ours).order_by(jobs.c.due_at).limit(MAX_ROWS))
    )
    .values(
        backlog=case(
            (
                jobs.c.backlog.startswith(_OUTAGE),
                _QUOTA + func.substr(jobs.c.backlog, len(_OUTAGE) + 1, type_=Text),
            ),
            else_=jobs.c.backlog,
        ),
        position=_arrival_position,
        due_at=None,
        waiting_for="turn",
    )
    .returning(*_partition)
)


def wake(db: Database, namespace: str) -> set[Partition]:
    """Put the jobs whose time has come in their backlogs, and return their partitions.

    A job that has waited out an outage in vain joins the same providers' quota backlog, from where
    it reaches a worker that decides what becomes of it.
    """
    return _partitions(db.execute(_WAKE, {"in_namespace": namespace, "now": db.now()}))


def move(db: Database, job_ids: list[str], to: Backlog, until: float | None) -> set[Partition]:
    """Move waiting jobs to another backlog: with `until`, to wait out an outage there."""
    moving = update(jobs).where(_unlocked(_given_jobs), _in_backlog).values(backlog=str(to))
    if until:
        retry_state = json_text({"outage_since": db.now()})
        moving = moving.values(waiting_for="outage", due_at=until, retry_state=retry_state)
    return _partitions(db.execute(moving.returning(*_partition), ids(job_ids)))


def _partitions(found: Iterable[AnyRow]) -> set[Partition]:
    return {Partition.parse(*row) for row in found}


# To running

_take = (
    update(jobs)
    .values(
        state=case((_unfinished, "running"), else_=jobs.c.state),
        lease_until=_until,
        executions=jobs.c.executions + 1,
        **dict.fromkeys(("published_at", "position", "due_at")),
    )
    .returning(*RESULT_COLUMNS[1:], *CLAIMED_COLUMNS)
)
_expects_a_message = or_(
    jobs.c.published_at.is_not(None),
    and_(jobs.c.waiting_for == "backoff", jobs.c.due_at <= _now + EARLY_S),
)
# A worker may claim what it holds already, so a claim whose answer was lost can be sent again.
_is_free = or_(and_(jobs.c.lease.is_(None), _expects_a_message), jobs.c.lease == _leases.c.lease)
_CLAIM = _take.values(lease=_leases.c.lease).where(jobs.c.id == _leases.c.id, _is_free)


def _marking(claiming: Update, transient: ColumnElement[bool] | None) -> Update:
    """Have a claim also mark the jobs that match as transient, in case their submitter did not."""
    if transient is None:
        return claiming
    return claiming.values(is_transient=or_(jobs.c.is_transient, transient))


def claim(
    db: Database,
    wanted: Sequence[Lease],
    seconds: float,
    transient: ColumnElement[bool] | None = None,
) -> list[ClaimedJob | PendingCallbacks | None]:
    """Lease the jobs that these messages name. None stands for a duplicate, or an unknown id.

    A finished job stays finished, and is leased so that its callbacks can be sent. The commit does
    not wait for the disk: if a crash of the server undoes it, the job's hold is refused and the job
    is published again.
    """
    now = db.now()
    given = _lease_rows(wanted, now=now, until=now + seconds)
    claimed = db.execute(_marking(_CLAIM, transient), given, size=LARGE, durable=False)
    found = {Lease(row.id, row.lease): row for row in claimed}
    return [_claimed(row) if (row := found.get(lease)) else None for lease in wanted]


def _claimed(row: AnyRow) -> ClaimedJob | PendingCallbacks:
    if not row.finished_at:
        return job_of(row)
    return PendingCallbacks(
        row.id, row.lease, row.canvas, result_of(row), row.trace, bool(row.is_transient)
    )


def claim_overdue(
    db: Database,
    job_ids: Sequence[str],
    token: str,
    seconds: float,
    transient: ColumnElement[bool] | None = None,
) -> list[ClaimedJob]:
    """Lease jobs whose deadline passed while they waited, so that they can take a fallback."""
    claiming = (
        _marking(_take, transient)
        .values(lease=token)
        .where(_unlocked(_given_jobs), jobs.c.lease.is_(None), _unfinished)
    )
    with db.transaction(size=LARGE) as connection:
        return list(
            map(job_of, connection.execute(claiming, ids(job_ids, until=db.now() + seconds)))
        )


_seen = given_rows(*jobs.c["id", "lease", "executions", "attempts", "backlog"])
_BORROW = (
    update(jobs)
    .where(jobs.c.id == _seen.c.id, jobs.c.lease.is_(None), _unfinished)
    .where(jobs.c.executions == _seen.c.executions, jobs.c.attempts == _seen.c.attempts)
    .where(jobs.c.backlog + "" == _seen.c.backlog)  # A planner hint: use the id's index.
    .values(lease=_seen.c.lease)
    .returning(jobs.c.id)
)
_GIVE_BACK = (
    update(jobs)
    .where(jobs.c.id == _seen.c.id)
    .values(lease=None, backlog=_seen.c.backlog, attempts=_seen.c.attempts)
)


def borrow(connection: Connection, wanted: Iterable[ClaimedJob]) -> set[str]:
    """Lease those of these waiting jobs that are still as they were read, and return their ids.

    The caller must `store` an outcome for each, or `give_back`, in the same transaction.
    """
    return set(connection.scalars(_BORROW, _seen_rows(wanted)))


def give_back(connection: Connection, borrowed: Iterable[ClaimedJob]) -> None:
    """Let borrowed jobs wait on, with the backlog and the count of attempts that they now have."""
    connection.execute(_GIVE_BACK, _seen_rows(borrowed))


def _seen_rows(seen: Iterable[ClaimedJob]) -> Json:
    return rows(
        {"id": job.id, "lease": job.lease, "executions": job.executions, "attempts": job.attempts}
        | {"backlog": str(job.backlog)}
        for job in sorted(seen, key=lambda job: job.id)
    )


# While running

_RENEW = (
    update(jobs)
    .where(_unlocked(select(jobs.c.id).where(_is_held)))
    .values(lease_until=_until)
    .returning(jobs.c.id)
)
_HELD = select(jobs.c.id, jobs.c.lease).where(_is_held)
_LOCK_HELD = _HELD.where(_unfinished).with_for_update(of=jobs)


def renew(db: Database, leases: Collection[Lease], seconds: float) -> set[Lease]:
    """Extend these leases, and return those whose job should keep running.

    A row that is locked just then is being written by its own worker, and misses this renewal.
    """
    db.execute(_RENEW, _lease_rows(leases, until=db.now() + seconds))
    kept = db.execute(_HELD.where(jobs.c.error.is_(None)), _lease_rows(leases)) if leases else ()
    return {Lease(*row) for row in kept}


def lock_held(connection: Connection, leases: Iterable[Lease]) -> set[Lease]:
    """Lock the unfinished jobs that are still under these leases, and return those leases."""
    return {Lease(*row) for row in connection.execute(_LOCK_HELD, _lease_rows(leases))}


def _lease_rows(leases: Iterable[Lease], **parameters: Any) -> Json:
    return rows((each._asdict() for each in sorted(leases)), **parameters)


# From running. A worker commits many jobs' changes together, so the first five functions return
# the columns that change, and `store` writes them.


class Notify(Enum):
    """How Celery is notified that a job has ended. Only a task can notify it."""

    BY_THIS_TASK = auto()
    BY_MESSAGE = auto()
    IF_CALLBACKS = auto()  # By a message sent later, as for all jobs that end in bulk.


def finish(
    job: ClaimedJob, outcome: Done | Failed, notify: Notify, now: float, lease_s: float
) -> Json:
    """The job gets its answer or its error. It keeps its lease while its callbacks are sent."""
    row = _counts(job) | _result(outcome) | {"finished_at": now}
    if notify is Notify.BY_MESSAGE:
        return row | {"published_at": now}
    if job.canvas and notify is Notify.IF_CALLBACKS:
        return row | {"published_at": PUBLISH_LATER}
    return row | {"lease_until": now + lease_s} if job.canvas else row


def wait(job: ClaimedJob, outcome: Wait) -> Json:
    """The job gives up its slot, and waits in a backlog at its place of arrival, or sleeps."""
    row = _open(job, "waiting", waiting_for=outcome.reason, due_at=outcome.until)
    if outcome.backlog:
        # A failed probe goes to the back, since that very request may be what the provider fails.
        probed_at = job.retry_state.probed_at if outcome.reason == "outage" else None
        position = arrival_position(probed_at or job.arrived_at)
        row.update(backlog=str(outcome.backlog), position=position)
    return row | {"hold_needed": outcome.hold_needed, "max_tokens": job.chosen_cap}


def back_off(job: ClaimedJob, until: float) -> Json:
    """The job sleeps after a failed call. Celery's retry brings it back, or else `wake`."""
    return _open(job, "waiting", waiting_for="backoff", due_at=until)


def requeue(job: ClaimedJob, now: float) -> Json:
    """The job goes back to its queue, for any worker to start at once."""
    return _open(job, "queued", published_at=now)


def keep_running(job: ClaimedJob, lease_until: float) -> Json:
    """The job goes on to another call, and what it has done so far is saved."""
    return _open(job, "running", lease_until=lease_until)


def _open(job: ClaimedJob, state: str, **columns: Any) -> Json:
    kept = {"deadline_at": job.deadline_at, "retry_state": json_text(job.retry_state)}
    return _counts(job) | kept | {"state": state, **columns}


def _counts(job: ClaimedJob) -> Json:
    return {
        "id": job.id,
        "lease": job.lease,
        "backlog": str(job.backlog),
        "attempts": job.attempts,
        "cost": job.cost,
        "cache_key": job.cache_key,
        "input_estimate": job.input_estimate,
        "hold_needed": 0,
        "degraded": False,
        "saved": 0,
    }


def _result(outcome: Done | Failed) -> Json:
    if isinstance(outcome, Failed):
        error = outcome.error
        return {
            "state": "cancelled" if error.kind == "cancelled" else "failed",  # As a replay may be.
            "provider": error.provider,
            "error": error.kind,
            "error_message": error.message.replace("\x00", ""),
            "hold_needed": outcome.hold_needed,
        }
    reply = outcome.reply
    return {
        "state": "succeeded",
        "reply": reply.row_json(),
        "provider": reply.provider,
        "model": reply.model,
        "source": reply.source,
        "degraded": reply.degraded,
        "saved": outcome.saved,
    }


_CHANGED = (
    *("state", "backlog", "position", "due_at", "waiting_for", "hold_needed", "published_at"),
    *("lease_until", "attempts", "cost", "retry_state", "cache_key", "deadline_at", "finished_at"),
    *("reply", "provider", "model", "source", "degraded", "saved", "error", "error_message"),
    "input_estimate",
)
_given = given_rows(*jobs.c["id", "lease", "max_tokens", *_CHANGED])
_under_lease = update(jobs).where(jobs.c.id == _given.c.id, jobs.c.lease == _given.c.lease)
_STORE = (
    _under_lease.where(_unfinished)
    .values({name: _given.c[name] for name in _CHANGED})
    .values(max_tokens=func.coalesce(_given.c.max_tokens, jobs.c.max_tokens))  # For the dispatcher.
    .values(lease=case((_given.c.lease_until.is_not(None), jobs.c.lease)), released_at=None)
    .returning(jobs.c.id, jobs.c.executions)
)
_LET_GO = _under_lease.values(
    lease=None, lease_until=None, published_at=_now, attempts=_given.c.attempts, cost=_given.c.cost
).returning(jobs.c.id, jobs.c.priority, jobs.c.attempts)


def store(connection: Connection, changes: Iterable[Json]) -> set[tuple[str, int]]:
    """Write these changes to the jobs that are unfinished and still under their leases.

    A column of `_CHANGED` that a change leaves out is cleared. Return each written job's id with
    the number of its execution, since one worker can have a job twice: under a lease that it has
    lost, and under a new one.
    """
    changed = connection.execute(_STORE, rows(sorted(changes, key=lambda row: row["id"])))
    return {(row.id, row.executions) for row in changed}


def has_succeeded(connection: Connection, job: ClaimedJob) -> bool:
    """Whether this very execution of the job has stored an answer."""
    is_its_own = (jobs.c.id == job.id) & (jobs.c.executions == job.executions)
    return bool(connection.scalar(select(exists().where(is_its_own, jobs.c.state == "succeeded"))))


def let_go(connection: Connection, refused: Sequence[Json], now: float) -> Sequence[AnyRow]:
    """End the leases of jobs that were cancelled while they ran. The caller publishes them."""
    return connection.execute(_LET_GO, rows(refused, now=now)).all() if refused else ()


def _lease_if(is_kept: ColumnElement[bool]) -> Json:
    return {name: case((is_kept, jobs.c[name])) for name in ("lease", "lease_until")}


_CLOSE_LATE = _under_lease.values(cost=_given.c.cost, **_lease_if(jobs.c.canvas.is_not(None)))


def close_late_calls(connection: Connection, changes: Sequence[Json]) -> None:
    """Store the costs of jobs that ended before their calls did, and end their leases.

    A job whose callbacks are still unsent keeps its lease until `acknowledge`.
    """
    if changes:
        connection.execute(_CLOSE_LATE, rows(changes))


def rescue(connection: Connection, namespace: str, now: float) -> Sequence[AnyRow]:
    """Queue the jobs whose lease has run out, and return them to be published.

    Their worker may be dead or only frozen, and the provider may have answered its call. So the
    caller must record each job's latest attempt as uncertain, in the same transaction.

    A job that this crash makes a suspect waits in the isolation backlog, and is not published. If
    suspects were queued together, the culprit could crash a worker that had just claimed the rest.
    """
    expired = select(jobs.c.id).where(jobs.c.lease_until < now, jobs.c.namespace == namespace)
    is_suspect = _unfinished & (jobs.c.crashes + 1 == SUSPECT_CRASHES)
    return connection.execute(
        update(jobs)
        .where(_unlocked(expired.limit(MAX_ROWS // 2)))
        .values(
            state=case((is_suspect, "waiting"), (_unfinished, "queued"), else_=jobs.c.state),
            backlog=case((is_suspect, str(ISOLATION)), else_=jobs.c.backlog),
            position=case((is_suspect, _arrival_position)),
            waiting_for=case((is_suspect, "turn"), else_=jobs.c.waiting_for),
            published_at=case((~is_suspect, now)),
            crashes=jobs.c.crashes + 1,
            attempts=select(func.count()).where(attempts.c.job_id == jobs.c.id).scalar_subquery(),
            **dict.fromkeys(("lease", "lease_until", "released_at")),
        )
        .returning(*jobs.c["id", "attempts", "published_at"], *_partition)
    ).all()


# From any open state, and after the end


@dataclass(frozen=True)
class Ended:
    count: int
    messages: list[Message]  # Only a task notifies Celery, so an ended job is published once more.
    running: list[str]  # Their workers publish them, after recording the call.


# A transient job that is cancelled can be erased at once. But an empty canvas marks another app's
# job, and that app learns how it ended only from the result in Redis.
_has_nothing_to_deliver = jobs.c.is_transient & jobs.c.canvas.is_distinct_from("{}")


def end(
    connection: Connection,
    among: ColumnElement[bool],
    now: float,
    kind: Literal["cancelled", "shed", "deadline"],
    message: str,
    in_bulk: bool = False,
) -> Ended:
    """Cancel or fail the unfinished jobs that match `among`. A running job keeps its lease.

    `in_bulk`, only the jobs that have callbacks get a message, and that from `republish`.
    """
    publish_at = case((jobs.c.canvas.is_not(None), PUBLISH_LATER)) if in_bulk else now
    ended = connection.execute(
        update(jobs)
        .where(among, _unfinished)
        .values(
            state="cancelled" if kind == "cancelled" else "failed",
            finished_at=now,
            error=kind,
            error_message=message,
            delivered_at=case((_has_nothing_to_deliver, now)) if kind == "cancelled" else None,
            published_at=case((jobs.c.lease.is_(None), publish_at)),
            **dict.fromkeys(("position", "due_at", "deadline_at", "released_at", "retry_state")),
        )
        .returning(jobs.c.id, jobs.c.priority, jobs.c.lease)
    ).all()
    return Ended(
        len(ended),
        [Message(job.id, job.priority, now) for job in ended if not (job.lease or in_bulk)],
        [job.id for job in ended if job.lease],
    )


def time_out(db: Database, job_ids: Sequence[str], routes: Sequence[str]) -> int:
    """Fail, in bulk, those of these overdue jobs that have made no call and have no fallback."""
    is_untouched = jobs.c.lease.is_(None) & (jobs.c.attempts == 0) & ~jobs.c.has_fallback
    chosen = select(jobs.c.id).where(jobs.c.id.in_(job_ids), jobs.c.route.in_(routes), is_untouched)
    with db.transaction() as connection:
        return end(
            connection, _unlocked(chosen), db.now(), "deadline", "its deadline passed", True
        ).count


def reject(db: Database, job_id: str, problem: str) -> None:
    """Fail a succeeded job whose answer the submitter's own validator has refused.

    No worker can run that validator. The reply stays in the row, since the attempts refer to its
    text.
    """
    among = (jobs.c.id == job_id, jobs.c.state == "succeeded", jobs.c.reply.is_not(None))
    failure = {"state": "failed", "error": "invalid_response", "error_message": problem}
    with db.transaction() as connection:
        connection.execute(
            update(jobs).where(*among).values(**failure, source=None, degraded=False)
        )


def republish(
    db: Database, namespace: str, lost_before: Sequence[float], most_callbacks: int
) -> list[Message]:
    """Find queued jobs whose message was lost, and finished jobs whose callbacks are unsent.

    Return a new message for each. A message is lost if it was published before its priority's time
    in `lost_before`, since workers have taken everything up to then from that queue.
    """
    now, published_at = db.now(), jobs.c.published_at
    limit = case(dict(enumerate(lost_before)), value=jobs.c.priority)
    is_lost = and_(
        published_at > PUBLISH_LATER, published_at < max(lost_before), published_at < limit
    )
    oldest = select(jobs.c.id).where(jobs.c.namespace == namespace).order_by(published_at)
    stamping = update(jobs).values(published_at=now).returning(jobs.c.id, jobs.c.priority)
    return [
        Message(job.id, job.priority, now)
        for among, most in ((is_lost, MAX_ROWS), (published_at == PUBLISH_LATER, most_callbacks))
        for job in db.execute(stamping.where(_unlocked(oldest.where(among).limit(most))))
    ]


_has_open_call = exists().where(
    attempts.c.job_id == jobs.c.id, attempts.c.billing == "held", attempts.c.batch.is_(None)
)
_ACKNOWLEDGE = update(jobs).where(_is_held).values(canvas=None, **_lease_if(_has_open_call))


def acknowledge(db: Database, leases: Sequence[Lease]) -> None:
    """End the leases of finished jobs whose callbacks have been sent, unless a call runs on."""
    db.execute(_ACKNOWLEDGE.returning(jobs.c.id), _lease_rows(leases))
