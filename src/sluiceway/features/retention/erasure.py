"""Erasing jobs' texts from SQL and Redis, at an operator's word or when they are old."""

import time
from collections.abc import Iterator
from typing import Literal

from sqlalchemy import ColumnElement, Connection, func, select, update

from sluiceway.features.retention import deletion
from sluiceway.models import attempts, batches, jobs
from sluiceway.models.tables import prefix_uses
from sluiceway.queue import edits, finished, prefixes, queries, roster, run_rows
from sluiceway.queue.actions import cancel_by_id, forget
from sluiceway.queue.queries import JobFilter, JobRow
from sluiceway.queue.services import Services
from sluiceway.sql.database import Database

WORKERS_FINISH_S = 5
DAY_S = 86_400


def erase(services: Services, among: JobFilter) -> int:
    """Remove these jobs' texts everywhere, cancelling those that have not ended."""
    erased = 0
    for page in queries.pages(services.db, *_is_chosen(among)):
        job_ids = [job.id for job in page]
        cancel_by_id(services, job_ids)
        _let_workers_finish(services, job_ids)
        _erase_from_histories(services.db, job_ids)
        erased += _erase_ended(services, queries.by_ids(services.db, job_ids))
    return erased


def count(db: Database, among: JobFilter) -> dict[str, int]:
    """Count, for each account, the jobs that `erase` would erase."""
    query = select(jobs.c.account, func.count()).where(*_is_chosen(among))
    return dict(db.report(query.group_by(jobs.c.account)))


def _is_chosen(among: JobFilter) -> list[ColumnElement[bool]]:
    """Match the jobs that still have texts. One job brings its retries, which repeat its prompt."""
    conditions = among.conditions()
    if among.id:
        family = select(jobs.c.id).where(*conditions).cte("family", recursive=True)
        family = family.union(select(jobs.c.id).where(jobs.c.retry_of == family.c.id))
        conditions = [jobs.c.id.in_(select(family.c.id))]
    return [*conditions, jobs.c.request.is_not(None)]


def prune(services: Services) -> Iterator[tuple[Literal["deleted", "erased"], int]]:
    """Delete the jobs past `delete_after_days`, and erase those past `retention_days`.

    It yields a count after each batch, and may be left there.
    """
    db, settings = services.db, services.settings
    if settings.delete_after_days:
        before = db.now() - settings.delete_after_days * DAY_S
        for page in deletion.expired(db, before):
            forget(services, page)
            yield "deleted", deletion.delete_jobs(db, page, before, settings.budget.timezone)
        deletion.delete_leftovers(db, before)
    if settings.retention_days:
        for page in queries.outlived(db, db.now() - settings.retention_days * DAY_S):
            yield "erased", _erase_ended(services, page)


def _let_workers_finish(services: Services, job_ids: list[str]) -> None:
    """Cut off these cancelled jobs' calls, and wait until no worker will write their texts."""
    if not services.has_redis:
        return
    held = [job.id for job in queries.by_ids(services.db, job_ids) if job.lease]
    roster.tell(services.redis, roster.CUT_OFF_CHANNEL, held)
    give_up_at = time.monotonic() + WORKERS_FINISH_S
    while time.monotonic() < give_up_at and queries.any_in_hand(services.db, job_ids):
        time.sleep(0.05)


def _erase_ended(services: Services, page: list[JobRow]) -> int:
    forget(services, page)
    db, job_ids = services.db, [job.id for job in page]
    with db.transaction() as connection:
        _withdraw_batches(connection, attempts.c.job_id.in_(job_ids), db.now())
        erase_in_sql(connection, page)
    return len(page)


def erase_in_sql(connection: Connection, page: list[JobRow]) -> None:
    """Erase the texts of finished jobs, and their rows' cells. Names, tokens and costs stay."""
    job_ids = [job.id for job in page]
    its_calls = attempts.c.job_id.in_(job_ids)
    # The error with which a provider refused a batch may quote any of its lines.
    holding = batches.c.id.in_(select(attempts.c.batch).where(its_calls))
    refused = update(batches).where(holding, batches.c.error.is_not(None))
    connection.execute(refused.values(error=finished.ERASED))
    edits.erase_texts(connection, job_ids)
    run_rows.erase(connection, page)
    erased = dict.fromkeys(("request", "response", "error_message"))
    connection.execute(update(attempts).where(its_calls).values(erased))
    prefixes.release(connection, prefix_uses.c.job_id.in_(job_ids))


def _erase_from_histories(db: Database, job_ids: list[str]) -> None:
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
        prefixes.release(connection, prefix_uses.c.job_id.in_(later), prefix_uses.c.is_call)


def _withdraw_batches(connection: Connection, among: ColumnElement[bool], now: float) -> None:
    """Have the workers cancel the open batches with these attempts, and delete their files.

    Call it first in a transaction: workers lock a batch before its jobs.
    """
    holding = batches.c.id.in_(select(attempts.c.batch).where(among))
    running = (batches.c.ended_at.is_(None), batches.c.withdrawn_at.is_(None))
    marking = update(batches).where(holding, *running)
    connection.execute(marking.values(withdrawn_at=now, withdrawn_for="erased"))
