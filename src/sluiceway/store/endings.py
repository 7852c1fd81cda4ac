"""Ending jobs from outside the pipeline, reading how jobs ended, and erasing their texts."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import ColumnElement, Connection, Row, case, select, update

from sluiceway.errors import JobFailed
from sluiceway.models import attempts, jobs
from sluiceway.policy.line import Notice
from sluiceway.schemas import Reply
from sluiceway.store.batch import batch, ids
from sluiceway.store.database import Database

Ending = Reply | JobFailed
ENDING = (jobs.c.id, jobs.c.reply, jobs.c.error, jobs.c.error_message, jobs.c.provider)
ERASED = "its texts have been erased"

_ids = batch(jobs.c.id)
_ENDINGS = select(*ENDING).join(_ids, jobs.c.id == _ids.c.id).where(jobs.c.finished_at.is_not(None))


@dataclass(frozen=True)
class Ended:
    count: int
    notices: list[Notice]  # Only the task tells Celery, so an ended job is published once more.
    running: list[str]  # Their workers publish them, after booking the call.


def end(
    connection: Connection,
    among: ColumnElement[bool],
    now: float,
    kind: Literal["cancelled", "shed"],
    message: str,
) -> Ended:
    ended = connection.execute(
        update(jobs)
        .where(among, jobs.c.finished_at.is_(None))
        .values(
            state="cancelled" if kind == "cancelled" else "failed",
            finished_at=now,
            error=kind,
            error_message=message,
            published_at=case((jobs.c.lease.is_(None), now)),
            **dict.fromkeys(("turn", "due_at", "deadline_at", "released_at", "progress")),
        )
        .returning(jobs.c.id, jobs.c.priority, jobs.c.lease)
    ).all()
    return Ended(
        len(ended),
        [Notice(job.id, job.priority, now) for job in ended if not job.lease],
        [job.id for job in ended if job.lease],
    )


def cancel(db: Database, job_ids: list[str]) -> Ended:
    with db.statement() as connection:
        return end(connection, jobs.c.id.in_(job_ids), db.now(), "cancelled", "it was cancelled")


def give_up_keys(db: Database, job_ids: list[str]) -> None:
    """So that the same keys make new jobs."""
    with db.statement() as connection:
        connection.execute(update(jobs).where(jobs.c.id.in_(job_ids)).values(live_key=None))


def read(db: Database, job_ids: Iterable[str]) -> dict[str, Ending]:
    """The endings of those of these jobs that have ended."""
    with db.connect() as connection:
        return {row.id: ending_of(row) for row in connection.execute(_ENDINGS, ids(job_ids))}


def ending_of(row: Row[*tuple[Any, ...]]) -> Ending:
    if row.reply:
        return Reply.model_validate_json(row.reply)
    return JobFailed(row.error_message or ERASED, row.error or "erased", row.id, row.provider)


def erase_texts(db: Database, job_ids: list[str]) -> None:
    """Of jobs that have ended. Their names, tokens and costs stay."""
    texts = ("request", "canvas", "progress", "reply", "error_message", "live_key", "cache_key")
    with db.transaction() as connection:
        connection.execute(update(jobs).where(jobs.c.id.in_(job_ids)).values(dict.fromkeys(texts)))
        connection.execute(
            update(attempts)
            .where(attempts.c.job_id.in_(job_ids))
            .values(request=None, response=None, error_message=None)
        )
