"""Cancelling, retrying, erasing and deleting jobs, and pausing providers."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from redis import RedisError

from sluiceway.errors import JobFailed
from sluiceway.jobs.services import Services
from sluiceway.jobs.submit import NewJob, job_rows, new_id, submit
from sluiceway.models import jobs
from sluiceway.redis import queues, results, workers
from sluiceway.redis.streams import stream_keys
from sluiceway.schemas import Request
from sluiceway.store import deletion, enqueue, erasure, finished, overrides, queries, transitions
from sluiceway.store.queries import JobFilter, JobRow

WORKERS_FINISH_S = 5
CANCELLED = "it was cancelled"
DAY_S = 86_400


def cancel(services: Services, among: JobFilter) -> int:
    """Cancel the jobs that match, and return how many had not ended yet."""
    pages = queries.unfinished(services.db, among)
    return sum(cancel_by_id(services, [job.id for job in page]) for page in pages)


def cancel_by_id(services: Services, job_ids: list[str]) -> int:
    db, among = services.db, jobs.c.id.in_(finished.possible_ids(job_ids))
    with db.transaction() as connection:
        in_bulk = len(job_ids) > finished.FEW
        ended = transitions.end(connection, among, db.now(), "cancelled", CANCELLED, in_bulk)
    if services.has_redis:
        workers.tell(services.redis, workers.CANCEL_CHANNEL, ended.running)
        errors = [JobFailed(CANCELLED, "cancelled", job_id) for job_id in ended.running]
        with suppress(RedisError):  # Notify those who wait now, and not after the call's grace.
            services.redis.run(
                *(results.storing(each.job_id, each, services.settings.results) for each in errors)
            )
        queues.publish(services.redis, ended.messages)
    return ended.count


def reject(services: Services, job_id: str, problem: str) -> None:
    """Fail a job whose answer its submitter has refused, and take that answer out of the cache."""
    with suppress(RedisError):
        _forget(services, queries.by_ids(services.db, [job_id]))
    transitions.reject(services.db, job_id, problem)


def retry(services: Services, among: JobFilter, degraded: bool = False) -> dict[str, str]:
    """Submit failed jobs again, or those with a degraded answer. Return old id -> new id."""
    again: dict[str, str] = {}
    made: set[str] = set()  # One of these may fail soon enough to turn up on a later page.
    for page in queries.retriable(services.db, among, degraded):
        old = {new_id(): job for job in page if job.id not in made}
        new = [
            NewJob(Request.model_validate_json(job.request), job_id, retry_of=job.id)
            for job_id, job in old.items()
        ]
        # Storing a retry also moves the key, and skips a job that has been retried meanwhile.
        stored = [job_id for job_id in _submit(services, new) if job_id in old]
        again |= {old[job_id].id: job_id for job_id in stored}
        made.update(stored)
    return again


def erase(services: Services, among: JobFilter) -> int:
    """Remove these jobs' texts everywhere, cancelling those that have not ended."""
    count = 0
    for page in queries.erasable(services.db, among):
        job_ids = [job.id for job in page]
        cancel_by_id(services, job_ids)
        _let_workers_finish(services, job_ids)
        erasure.erase_from_histories(services.db, job_ids)
        count += _erase_ended(services, queries.by_ids(services.db, job_ids))
    return count


def prune(services: Services) -> Iterator[tuple[Literal["deleted", "erased"], int]]:
    """Delete the jobs past `delete_after_days`, and erase those past `retention_days`.

    It yields a count after each batch, and may be left there.
    """
    db, settings = services.db, services.settings
    if settings.delete_after_days:
        before = db.now() - settings.delete_after_days * DAY_S
        for page in deletion.expired(db, before):
            _forget(services, page)
            job_ids = [job.id for job in page]
            yield "deleted", deletion.delete_jobs(db, job_ids, before, settings.budget.timezone)
        deletion.delete_leftovers(db, before)
    if settings.retention_days:
        for page in queries.outlived(db, db.now() - settings.retention_days * DAY_S):
            yield "erased", _erase_ended(services, page)


def set_paused(services: Services, provider: str, paused: bool, failover: bool = False) -> None:
    """Pause or resume a provider. With `failover`, its jobs go on to their route's next model."""
    how = "failover" if failover else "yes"
    overrides.set_pause(services.db, overrides.PAUSED_PROVIDER, provider, how if paused else None)
    if services.has_redis:
        workers.tell(services.redis, workers.CONTROLS_CHANNEL, [provider])


def _submit(services: Services, new: list[NewJob]) -> list[str]:
    if services.has_redis:
        return submit(services, new)
    return enqueue.add(services.db, list(job_rows(services, new)), slots={}).job_ids


def _let_workers_finish(services: Services, job_ids: list[str]) -> None:
    """Cut off these cancelled jobs' calls, and wait until no worker will write their texts."""
    if not services.has_redis:
        return
    held = [job.id for job in queries.by_ids(services.db, job_ids) if job.lease]
    workers.tell(services.redis, workers.CUT_OFF_CHANNEL, held)
    give_up_at = time.monotonic() + WORKERS_FINISH_S
    while time.monotonic() < give_up_at and queries.any_in_hand(services.db, job_ids):
        time.sleep(0.05)


def _erase_ended(services: Services, page: list[JobRow]) -> int:
    _forget(services, page)
    erasure.erase_texts(services.db, [job.id for job in page])
    return len(page)


def _forget(services: Services, page: list[JobRow]) -> None:
    """Remove these jobs from Redis. Do it first: if that fails, SQL still says what to remove."""
    if services.has_redis:
        job_ids = [job.id for job in page]
        services.cache.forget({job.cache_key for job in page if job.cache_key})
        services.redis.run(("DEL", *map(results.result_key, job_ids), *stream_keys(*job_ids)))
