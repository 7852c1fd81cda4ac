"""What an operator does to jobs, budgets and providers."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from pydantic import TypeAdapter, ValidationError

from sluiceway.config.sections import Allowance
from sluiceway.errors import InvalidRequest
from sluiceway.gates import queues, workers
from sluiceway.gates.results import result_key
from sluiceway.gates.streams import stream_key
from sluiceway.jobs.services import Services
from sluiceway.jobs.submit import NewJob, submit
from sluiceway.policy.budgets import Span
from sluiceway.schemas import Request
from sluiceway.store import endings, overrides, periods, queries
from sluiceway.store.queries import JobFilter


def cancel(services: Services, among: JobFilter) -> int:
    """Return how many jobs this ended."""
    db, count = services.db, 0
    for page in queries.unfinished(db, among):
        ended = endings.cancel(db, [job.id for job in page])
        count += ended.count
        if services.has_redis:
            workers.tell(services.redis, workers.CANCEL_CHANNEL, ended.running)
            queues.publish(services.redis, ended.notices)
    return count


def retry(services: Services, among: JobFilter, degraded: bool = False) -> dict[str, str]:
    """Submit failed jobs again, or those with a degraded answer. Return old id -> new id."""
    again: dict[str, str] = {}
    for page in queries.retriable(services.db, among, degraded):
        if degraded:
            endings.give_up_keys(services.db, [job.id for job in page])
        new = [NewJob(Request.model_validate_json(job.request), retry_of=job.id) for job in page]
        again.update(zip((job.id for job in page), submit(services, new), strict=True))
    return again


def erase(services: Services, among: JobFilter) -> int:
    """Remove these jobs' texts everywhere, cancelling those that have not ended."""
    cancel(services, among)
    return _erase_ended(services, among, None)


def prune(services: Services) -> int:
    """Erase the jobs that ended more than `retention_days` ago."""
    if (days := services.settings.retention_days) is None:
        return 0
    ended_before = services.db.now() - days * 86_400
    return _erase_ended(services, JobFilter(until=ended_before), ended_before)


def set_budget(services: Services, scope: str, caps: Mapping[Span, Any]) -> None:
    values: dict[str, str] = {}
    for span, cap in caps.items():
        try:
            allowance: Decimal | str = TypeAdapter(Allowance).validate_python(cap)
        except ValidationError:
            raise InvalidRequest(f'{span}: must be dollars, 0 or more, or "unlimited"') from None
        values[span] = str(allowance)
    overrides.write(services.db, scope, values)
    kind, _, name = scope.partition(":")
    periods.wake_waiting(services.db, name if kind == "account" else None)


def set_paused(services: Services, provider: str, paused: bool) -> None:
    (overrides.pause if paused else overrides.resume)(services.db, provider)
    if services.has_redis:
        workers.tell(services.redis, workers.PAUSE_CHANNEL, [provider])


def _erase_ended(services: Services, among: JobFilter, ended_before: float | None) -> int:
    count = 0
    for page in queries.erasable(services.db, among, ended_before):
        job_ids = [job.id for job in page]
        # Redis first: if it is away, the rows still say what there is to remove.
        if services.has_redis:
            services.cache.forget({job.cache_key for job in page if job.cache_key})
            services.redis.run(("DEL", *map(result_key, job_ids), *map(stream_key, job_ids)))
        endings.erase_texts(services.db, job_ids)
        count += len(job_ids)
    return count
