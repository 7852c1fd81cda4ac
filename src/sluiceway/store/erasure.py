"""Erasing jobs' texts from SQL: from their rows, their attempts, and later calls' histories."""

from sqlalchemy import ColumnElement, Connection, func, select, update

from sluiceway.models import attempts, batches, jobs
from sluiceway.store import edits
from sluiceway.store.database import Database


def erase_texts(db: Database, job_ids: list[str]) -> None:
    """Erase the texts of finished jobs. Their names, tokens and costs stay."""
    with db.transaction() as connection:
        _withdraw_batches(connection, attempts.c.job_id.in_(job_ids), db.now())
        edits.erase_texts(connection, job_ids)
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
