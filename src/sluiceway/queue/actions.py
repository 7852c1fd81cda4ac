"""What a caller or an operator can do to stored jobs: cancel, reject, retry, and pause.

An operator's cancel or retry has two steps. `to_cancel` or `to_retry` chooses the jobs, and
`cancel` or `retry` acts on exactly those, whatever has come to match the filter meanwhile.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from redis import RedisError
from sqlalchemy import ColumnElement, Select, select

from sluiceway.errors import JobFailed, QueueFull, Unavailable
from sluiceway.formatting import counted
from sluiceway.models import jobs
from sluiceway.queue import (
    broker,
    changes,
    enqueue,
    finished,
    overrides,
    prefixes,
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
from sluiceway.sql.database import Database
from sluiceway.sql.rows import given_rows, ids

Queue = tuple[str, str]  # An account and a priority. A limit that refuses one such job refuses all.

CANCELLED = "it was cancelled"
ASKED_AGAIN = "already asked again"
PAGE = 500  # Jobs in one transaction.
REASONS_SHOWN = 10

_ids = given_rows(jobs.c.id)
_has_gone_wrong = jobs.c.error.is_not(None) | jobs.c.degraded
_TO_RETRY = select(
    jobs.c.id,
    jobs.c.request,
    _has_gone_wrong.label("has_gone_wrong"),
    queries.IS_CURRENT.label("is_current"),
    (jobs.c.backlog == "").label("is_imported"),
).join(_ids, jobs.c.id == _ids.c.id)
_REQUESTS = select(jobs.c.id, jobs.c.request).join(_ids, jobs.c.id == _ids.c.id)


@dataclass
class Result:
    """What came of a cancel or a retry. As text, it is the report for the operator."""

    verb: str  # "Cancelled" or "Retried".
    count: int = 0
    left: Counter[str] = field(default_factory=Counter)  # How many jobs were left, by the reason.
    were_running: int = 0  # Of the cancelled jobs.
    new_ids: dict[str, str] = field(default_factory=dict)  # Of the retries, by the old job's id.
    met_full_queue: bool = False

    def __str__(self) -> str:
        sentences = [f"{self.verb} {counted(self.count, 'job')}."]
        if len(self.new_ids) == 1:
            sentences += [f"The new job is {job_id}." for job_id in self.new_ids.values()]
        if self.were_running:
            sentences.append(
                f"{self.were_running:,} had started, and a call under way is paid for."
            )
        shown = self.left.most_common(REASONS_SHOWN)
        sentences += [f"Left {counted(count, 'job')}: {reason}." for reason, count in shown]
        if others := self.left.total() - sum(count for _, count in shown):
            sentences.append(f"Left {others:,} more, for other reasons.")
        return " ".join(sentences)


def to_cancel(db: Database, among: JobFilter) -> list[str]:
    """Return the ids of the jobs that match and have not ended, oldest first."""
    return _chosen(db, queries.is_unfinished(among))


def to_retry(db: Database, among: JobFilter, degraded: bool = False) -> list[str]:
    """Return the ids of the failed or `degraded` jobs that match and can be retried."""
    return _chosen(db, queries.is_retriable(among, degraded))


def with_requests(db: Database, job_ids: Sequence[str]) -> Iterator[JobRow]:
    """Yield these jobs' ids and requests, in this order. Erased jobs are left out."""
    for page in _pages(job_ids):
        yield from (job for job in _read(db, _REQUESTS, page) if job.request)


def cancel(services: Services, job_ids: Sequence[str]) -> Result:
    """Cancel these jobs, and count those that ended first."""
    with _reporting(Result("Cancelled")) as result:
        for page in _pages(job_ids):
            ended = _end_as_cancelled(services, page)
            result.count += ended.count
            result.were_running += len(ended.running)
            if ended.count < len(page):
                states = Counter(job.state for job in queries.by_ids(services.db, page))
                result.left += Counter(
                    {
                        "already answered": states["succeeded"],
                        "already failed": states["failed"],
                        "already cancelled": states["cancelled"] - ended.count,
                        "deleted": len(page) - states.total(),
                    }
                )
    return result


def cancel_by_id(services: Services, job_ids: Sequence[str]) -> int:
    """Cancel these jobs in one transaction, and return how many had not ended yet."""
    return _end_as_cancelled(services, job_ids).count


def _end_as_cancelled(services: Services, job_ids: Sequence[str]) -> transitions.Ended:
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
    return ended


def reject(services: Services, job_id: str, problem: str) -> None:
    """Fail a job whose answer its submitter has refused, and take that answer out of the cache."""
    with suppress(RedisError):
        forget(services, queries.by_ids(services.db, [job_id]))
    transitions.reject(services.db, job_id, problem)


def retry(services: Services, job_ids: Sequence[str]) -> Result:
    """Submit a new job for each of these. A full queue keeps out only the jobs that are for it."""
    full: dict[Queue, str] = {}  # Why each refuses jobs.
    with _reporting(Result("Retried")) as result:
        for page in _pages(job_ids):
            found = _read(services.db, _TO_RETRY, page)
            result.left += Counter(deleted=len(page) - len(found))
            new = []
            for job in found:
                if reason := _why_not_retried(job):
                    result.left[reason] += 1
                else:
                    request = Request.model_validate_json(job.request)
                    new.append(NewJob(request, new_id(), retry_of=job.id))
            _submit_what_fits(services, new, result, full)
    result.met_full_queue = bool(full)
    return result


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


def _chosen(db: Database, conditions: Sequence[ColumnElement[bool]]) -> list[str]:
    query = select(jobs.c.id).where(*conditions).order_by(jobs.c.created_at, jobs.c.id)
    with db.transaction(read_only=True, bulk=True) as connection:
        return list(connection.scalars(query).all())


def _pages(job_ids: Sequence[str]) -> Iterator[Sequence[str]]:
    return (job_ids[start : start + PAGE] for start in range(0, len(job_ids), PAGE))


def _read(db: Database, query: Select[*tuple[Any, ...]], job_ids: Sequence[str]) -> list[JobRow]:
    """Run a query for the jobs with these ids, and return those that exist, in the ids' order."""
    with db.transaction(read_only=True, bulk=True) as connection:
        found = {job.id: job for job in prefixes.read(connection, query, ids(job_ids))}
    return [found[job_id] for job_id in job_ids if job_id in found]


@contextmanager
def _reporting(result: Result) -> Iterator[Result]:
    """If the database fails halfway, say in its error what has been done."""
    try:
        yield result
    except Unavailable as error:
        if result.count:
            raise Unavailable(f"{result} Then it stopped. {error}") from None
        raise


def _why_not_retried(job: JobRow) -> str | None:
    if not job.request:
        return "erased"
    if not job.is_current:
        return ASKED_AGAIN
    if job.is_imported:
        return "imported from a recording"
    return None if job.has_gone_wrong else "neither failed nor degraded"


def _submit_what_fits(
    services: Services, new: list[NewJob], result: Result, full: dict[Queue, str]
) -> None:
    """Submit these retries, except those for a `full` queue.

    A submit is all or nothing. So one that is refused is tried again in halves, until the single
    job that does not fit shows which queue is full.
    """
    result.left.update(full[_queue_of(job)] for job in new if _queue_of(job) in full)
    if not (new := [job for job in new if _queue_of(job) not in full]):
        return
    try:
        skipped = _record_stored(result, new, _submit(services, new))
        result.left.update(ASKED_AGAIN for _ in skipped)  # Another operator was first.
    except QueueFull as error:
        refused, reason = _record_stored(result, new, error.job_ids), str(error)
        if len(refused) == 1:
            full[_queue_of(refused[0])] = reason[0].lower() + reason[1:]
        middle = len(refused) // 2
        _submit_what_fits(services, refused[:middle], result, full)
        _submit_what_fits(services, refused[middle:], result, full)


def _record_stored(result: Result, new: list[NewJob], stored_ids: Sequence[str]) -> list[NewJob]:
    """Add the retries that were stored to the result, and return the others."""
    stored = set(stored_ids)
    result.new_ids |= {str(job.retry_of): str(job.id) for job in new if job.id in stored}
    result.count = len(result.new_ids)
    return [job for job in new if job.id not in stored]


def _queue_of(job: NewJob) -> Queue:
    return job.request.account, job.request.priority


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
