"""What a caller or an operator can do to stored jobs: cancel, reject, retry, and pause."""

from contextlib import suppress

from redis import RedisError

from sluiceway.errors import JobFailed
from sluiceway.models import jobs
from sluiceway.queue import (
    broker,
    changes,
    enqueue,
    finished,
    overrides,
    queries,
    roster,
    transitions,
)
from sluiceway.queue.changes import Actor
from sluiceway.queue.queries import JobFilter, JobRow
from sluiceway.queue.services import Services
from sluiceway.queue.submit import NewJob, job_rows, new_id, submit
from sluiceway.redis import results
from sluiceway.redis.client import Command
from sluiceway.redis.streams import stream_keys
from sluiceway.schemas import Request

CANCELLED = "it was cancelled"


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
        roster.tell(services.redis, roster.CANCEL_CHANNEL, ended.running)
        errors = [JobFailed(CANCELLED, "cancelled", job_id) for job_id in ended.running]
        with suppress(RedisError):  # Notify those who wait now, and not after the call's grace.
            services.redis.run(
                *(results.storing(each.job_id, each, services.settings.results) for each in errors)
            )
        broker.publish(services.redis, ended.messages)
    return ended.count


def reject(services: Services, job_id: str, problem: str) -> None:
    """Fail a job whose answer its submitter has refused, and take that answer out of the cache."""
    with suppress(RedisError):
        forget(services, queries.by_ids(services.db, [job_id]))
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


def set_paused(
    services: Services, provider: str, paused: bool, by: Actor, failover: bool = False
) -> None:
    """Pause or resume a provider. With `failover`, its jobs go on to their route's next model."""
    how = "failover" if failover else "yes"
    db, action = services.db, changes.pause_or_resume(paused)
    with db.transaction() as connection:
        overrides.set_pause(
            connection, overrides.PAUSED_PROVIDER, provider, how if paused else None
        )
        details = {"failover": failover} if paused else None
        changes.record(db, connection, by, action, f"provider:{provider}", details)
    if services.has_redis:
        roster.tell(services.redis, roster.CONTROLS_CHANNEL, [provider])


def _submit(services: Services, new: list[NewJob]) -> list[str]:
    if services.has_redis:
        return submit(services, new)
    return enqueue.add(services.db, list(job_rows(services, new)), slots={}).job_ids


def forget(services: Services, page: list[JobRow]) -> None:
    """Remove these jobs from Redis. Do it first: if that fails, SQL still says what to remove."""
    if services.has_redis and page:
        job_ids = [job.id for job in page]
        services.cache.forget({job.cache_key for job in page if job.cache_key})
        lists = list(map(results.copies_key, job_ids))
        (copies,) = services.redis.run(("SUNION", *lists))
        own = (*map(results.result_key, job_ids), *stream_keys(*job_ids))
        services.redis.run(*(_erasing(each.decode()) for each in copies), ("DEL", *own, *lists))


def _erasing(task_id: str) -> Command:
    """Replace a result that has no row. Without one, its task would seem to be pending for ever."""
    erased = results.encode(task_id, JobFailed(finished.ERASED, "erased", task_id))
    return ("SET", results.result_key(task_id), erased, "XX", "KEEPTTL")
