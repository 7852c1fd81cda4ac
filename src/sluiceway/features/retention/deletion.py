"""Deleting old jobs and their attempts, whose sums are first added to the daily totals."""

from collections.abc import Iterator
from functools import cache

from sqlalchemy import ColumnElement, Executable, delete, exists, select

from sluiceway.models import attempts, batch_lines, batches, jobs
from sluiceway.models.tables import TOTAL_NAMES, TOTAL_SUMS, prefix_uses, run_providers, totals
from sluiceway.money import summaries, usage
from sluiceway.queue import edits, prefixes, queries, run_rows
from sluiceway.queue.queries import HAS_RUN, JobRow
from sluiceway.requests.identity import digest
from sluiceway.sql.database import Database
from sluiceway.sql.rows import insert_rows, rows
from sluiceway.units import day_start


def expired(db: Database, ended_before: float) -> Iterator[list[JobRow]]:
    return queries.pages(db, *_is_expired(ended_before))


def delete_jobs(db: Database, page: list[JobRow], ended_before: float, timezone: str) -> int:
    """Delete those of these jobs that are still expired and not locked, and return how many.

    The budgets' counters are left as they are, so none gets money back.
    """
    job_ids = [job.id for job in page]
    chosen = select(jobs.c.id).where(jobs.c.id.in_(job_ids), *_is_expired(ended_before))
    with db.transaction(bulk=True) as connection:
        db.lock(connection, "settle")  # `settle` must not change a cost that is being added up.
        gone = connection.scalars(chosen.with_for_update(skip_locked=True)).all()
        its_calls, its_job = attempts.c.job_id.in_(gone), jobs.c.id.in_(gone)
        parts = [usage.LEDGER.grouped(TOTAL_NAMES).where(its_calls)]
        parts += [usage.SAVINGS.grouped(TOTAL_NAMES).where(its_job)]
        added = []
        for names, sums in usage.read_sums(connection, parts, TOTAL_NAMES, timezone).items():
            key = {"day_start": day_start(names[0] or "", timezone), "digest": digest(names)}
            amounts = {name: sums[name] for name in TOTAL_SUMS}
            added.append(key | dict(zip(TOTAL_NAMES, names, strict=True)) | amounts)
        connection.execute(_add(connection.dialect.name), rows(added))
        deleted = delete(attempts).where(its_calls).returning(attempts.c.started_at)
        summaries.drop(connection, connection.scalars(deleted))
        edits.remove(connection, gone)
        run_rows.erase(connection, page)
        prefixes.release(connection, prefix_uses.c.job_id.in_(gone))
    return len(gone)


def delete_leftovers(db: Database, ended_before: float) -> None:
    """Delete what is known of old provider batches and runs, once they have no job left."""
    has_calls = exists().where(attempts.c.batch == batches.c.id)
    has_jobs = exists().where(HAS_RUN, jobs.c.run == run_providers.c.run)
    with db.transaction(bulk=True) as connection:
        is_old = (batches.c.created_at < ended_before, batches.c.ended_at < ended_before)
        connection.execute(delete(batches).where(*is_old, ~has_calls))
        is_old_run = run_providers.c.since < ended_before
        connection.execute(delete(run_providers).where(is_old_run, ~has_jobs))
        run_rows.delete_jobless(connection, ended_before)


def _is_expired(ended_before: float) -> list[ColumnElement[bool]]:
    return [jobs.c.created_at < ended_before, jobs.c.finished_at < ended_before, *is_at_rest()]


def is_at_rest() -> list[ColumnElement[bool]]:
    """Match the ended jobs with nothing left to do: no callbacks to send, and no call to record."""
    return [
        jobs.c.lease.is_(None),
        jobs.c.canvas.is_(None) | jobs.c.published_at.is_(None),
        ~exists().where(attempts.c.job_id == jobs.c.id, attempts.c.billing == "held"),
        ~exists().where(batch_lines.c.job_id == jobs.c.id),
    ]


@cache
def _add(dialect: str) -> Executable:
    insertion = insert_rows(dialect, totals, totals.c.keys())
    sums = {name: totals.c[name] + insertion.excluded[name] for name in TOTAL_SUMS}
    return insertion.on_conflict_do_update(index_elements=totals.primary_key, set_=sums)
