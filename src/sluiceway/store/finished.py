"""Ending jobs from outside the pipeline, reading how jobs ended, and erasing their texts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import ColumnElement, Connection, Row, and_, bindparam, case, func, select, update

from sluiceway.errors import JobFailed
from sluiceway.models import attempts, batches, jobs
from sluiceway.policy.backlog import Message
from sluiceway.schemas import Reply
from sluiceway.store.batch import batch, ids
from sluiceway.store.database import LARGE, Database

JobResult = Reply | JobFailed
RESULT_COLUMNS = tuple(jobs.c["id", "reply", "vectors", "error", "error_message", "provider"])
# Up to this many jobs that are ended together each get a message at once, so that a task tells
# Celery. Of more, only those with callbacks get one, a few at a time; readers ask SQL anyway.
FEW = 100
PUBLISH_LATER = 0.0  # As `published_at`.
CANCELLED = "it was cancelled"
ERASED = "its texts have been erased"

_ids = batch(jobs.c.id)
_RESULTS = (
    select(*RESULT_COLUMNS)
    .join(_ids, jobs.c.id == _ids.c.id)
    .where(jobs.c.finished_at.is_not(None))
)
_VECTORS = update(jobs).where(jobs.c.id == bindparam("job")).values(vectors=bindparam("float32"))


@dataclass(frozen=True)
class Ended:
    count: int
    messages: list[Message]  # Only the task tells Celery, so an ended job is published once more.
    running: list[str]  # Their workers publish them, after booking the call.


def end(
    connection: Connection,
    among: ColumnElement[bool],
    now: float,
    kind: Literal["cancelled", "shed", "deadline"],
    message: str,
    in_bulk: bool = False,
) -> Ended:
    """Fail or cancel the unfinished jobs that match `among`."""
    publish_at = case((jobs.c.canvas.is_not(None), PUBLISH_LATER)) if in_bulk else now
    ended = connection.execute(
        update(jobs)
        .where(among, jobs.c.finished_at.is_(None))
        .values(
            state="cancelled" if kind == "cancelled" else "failed",
            finished_at=now,
            error=kind,
            error_message=message,
            published_at=case((jobs.c.lease.is_(None), publish_at)),
            **dict.fromkeys(("turn", "due_at", "deadline_at", "released_at", "progress")),
        )
        .returning(jobs.c.id, jobs.c.priority, jobs.c.lease)
    ).all()
    return Ended(
        len(ended),
        [Message(job.id, job.priority, now) for job in ended if not (job.lease or in_bulk)],
        [job.id for job in ended if job.lease],
    )


def cancel(db: Database, job_ids: list[str]) -> Ended:
    with db.transaction() as connection:
        among = jobs.c.id.in_(_possible(job_ids))
        return end(connection, among, db.now(), "cancelled", CANCELLED, len(job_ids) > FEW)


def time_out(db: Database, job_ids: Sequence[str], routes: Sequence[str]) -> int:
    """Fail those of these overdue jobs that have done nothing yet, and can get no fallback."""
    among = and_(
        jobs.c.id.in_(job_ids),
        jobs.c.route.in_(routes),
        jobs.c.has_fallback.is_(False),
        jobs.c.lease.is_(None),
        jobs.c.attempts == 0,
    )
    with db.transaction() as connection:
        return end(connection, among, db.now(), "deadline", "its deadline passed", True).count


def reject(db: Database, job_id: str, problem: str) -> None:
    """Fail a succeeded job whose answer the submitter's own validator has refused.

    The reply stays in the row, since the job's attempts refer to its text.
    """
    among = (jobs.c.id == job_id, jobs.c.state == "succeeded", jobs.c.reply.is_not(None))
    failure = {"state": "failed", "error": "invalid_response", "error_message": problem}
    with db.transaction() as connection:
        connection.execute(
            update(jobs).where(*among).values(**failure, source=None, degraded=False)
        )


def read(db: Database, job_ids: Iterable[str]) -> dict[str, JobResult]:
    """The results of those of these jobs that have ended."""
    with db.transaction(read_only=True, size=LARGE) as connection:
        found = connection.execute(_RESULTS, ids(_possible(job_ids)))
        return {row.id: result_of(row) for row in found}


def _possible(job_ids: Iterable[str]) -> list[str]:
    """Drop ids with a NUL, which a caller may send and which would fail the whole statement."""
    return [each for each in map(str, job_ids) if "\x00" not in each]


def result_of(row: Row[*tuple[Any, ...]]) -> JobResult:
    """The reply or the error that a finished job's row holds."""
    if row.error or not row.reply:
        return JobFailed(row.error_message or ERASED, row.error or "erased", row.id, row.provider)
    reply = Reply.model_validate_json(row.reply)
    if reply.embedding:
        embedding = reply.embedding.model_copy(update={"float32": row.vectors})
        return reply.model_copy(update={"embedding": embedding})
    return reply


def store_vectors(connection: Connection, replies: Iterable[Reply]) -> None:
    """Write these replies' vectors to their jobs' rows. A batch in JSON could not carry bytes."""
    for reply in replies:
        if reply.embedding:
            connection.execute(_VECTORS, {"job": reply.job_id, "float32": reply.embedding.float32})


def erase_texts(db: Database, job_ids: list[str]) -> None:
    """Erase the texts of finished jobs. Their names, tokens and costs stay."""
    texts = ("request", "canvas", "progress", "reply", "error_message", "live_key", "cache_key")
    with db.transaction() as connection:
        _withdraw_batches(connection, attempts.c.job_id.in_(job_ids), db.now())
        connection.execute(
            update(jobs).where(jobs.c.id.in_(job_ids)).values(dict.fromkeys((*texts, "vectors")))
        )
        connection.execute(
            update(attempts)
            .where(attempts.c.job_id.in_(job_ids))
            .values(request=None, response=None, error_message=None)
        )


def erase_from_histories(db: Database, job_ids: list[str]) -> None:
    """Drop the bodies of later calls that may have carried these jobs' exchanges as history."""
    firsts = (
        select(jobs.c.conversation, func.min(jobs.c.created_at).label("created_at"))
        .where(jobs.c.id.in_(job_ids), jobs.c.reply.is_not(None))
        .group_by(jobs.c.conversation)
        .subquery()
    )
    later = select(jobs.c.id).where(
        jobs.c.conversation == firsts.c.conversation,
        jobs.c.created_at > firsts.c.created_at,
        jobs.c.request.contains('"history":'),
    )
    # JSON's null. SQL's would tell a call under way that its own job had been erased.
    sent = update(attempts).where(attempts.c.job_id.in_(later), attempts.c.request != "null")
    with db.transaction(bulk=True) as connection:
        _withdraw_batches(connection, attempts.c.job_id.in_(later), db.now())
        connection.execute(sent.values(request="null"))


def _withdraw_batches(connection: Connection, among: ColumnElement[bool], now: float) -> None:
    """Have the workers cancel the open batches with these attempts, and delete their files.

    Call it first in a transaction: workers lock a batch before its jobs.
    """
    holding = batches.c.id.in_(select(attempts.c.batch).where(among))
    running = (batches.c.ended_at.is_(None), batches.c.withdrawn_at.is_(None))
    marking = update(batches).where(holding, *running)
    connection.execute(marking.values(withdrawn_at=now, withdrawn_for="erased"))
