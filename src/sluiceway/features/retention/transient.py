"""Erasing the texts of accounts with `keep_texts = false`, once their results are delivered.

A result that nobody fetches is erased when it expires, `results.ttl` after its job ended.
`queue/deliveries.py` says how a job is marked as transient, and then as delivered.
"""

from collections.abc import Iterator
from contextlib import suppress

from redis import RedisError
from sqlalchemy import ColumnElement, literal_column, select

from sluiceway.errors import Unavailable
from sluiceway.features.retention.deletion import is_at_rest
from sluiceway.features.retention.erasure import erase_in_sql
from sluiceway.models.tables import TO_ERASE, jobs, run_providers
from sluiceway.queue import edits, queries
from sluiceway.queue.actions import forget
from sluiceway.queue.deliveries import keeps_no_texts
from sluiceway.queue.queries import HAS_RUN, JobRow
from sluiceway.queue.services import Services

PAGE = 200  # Jobs in one transaction, and so in one tick of maintenance.
IS_TO_ERASE: ColumnElement[bool] = literal_column(TO_ERASE)


def erase_delivered(services: Services, before: float) -> int:
    """Erase a page of this namespace's jobs that were delivered by then, and return how many."""
    return _erase_first(services, jobs.c.delivered_at, jobs.c.delivered_at <= before)


def erase_expired(services: Services, before: float) -> int:
    """The same for jobs that ended by then, and whose results nobody has fetched."""
    return _erase_first(services, jobs.c.finished_at, *_is_expired(before))


def is_to_be_erased(services: Services, run: str) -> bool:
    """Whether the run has transient jobs, whose answers can be read only once."""
    return any(queries.pages(services.db, *_transient_rows(run)))


def erase_run(services: Services, run: str) -> int:
    """Erase a run's transient jobs, whose answers have been written out, and return how many.

    The runner does this itself, since an embedded worker has stopped by now. If a server is
    unavailable, the run still succeeds, and the jobs are left to maintenance.
    """
    db, count = services.db, 0
    its_rows = _transient_rows(run)
    with suppress(Unavailable, RedisError):
        for page in queries.pages(db, *its_rows):
            edits.note_delivered(db, [job.id for job in page])
            count += len(page)
        delivered = (jobs.c.delivered_at.is_not(None), *is_at_rest())
        for page in queries.pages(db, *its_rows, *delivered) if count else ():
            _erase(services, page)
    return count


def erase_unmarked(services: Services) -> Iterator[int]:
    """Erase the expired jobs that maintenance cannot find, and yield a count after each page.

    They are older than the setting, or ended before any process with the setting saw them, or
    belong to an embedded run that was never finished.
    """
    if (is_theirs := keeps_no_texts(services.settings)) is not None:
        expired = _is_expired(services.db.now() - services.settings.results.ttl)
        has_texts = jobs.c.request.is_not(None)
        for page in queries.pages(services.db, is_theirs, has_texts, *expired, *is_at_rest()):
            yield _erase(services, page)


def _transient_rows(run: str) -> list[ColumnElement[bool]]:
    return [HAS_RUN, jobs.c.run == run, jobs.c.key.is_not(None), IS_TO_ERASE]


def _is_expired(before: float) -> list[ColumnElement[bool]]:
    """A file's run reads its answers only at its end, so they expire with the last of them."""
    is_recent = jobs.c.finished_at.is_(None) | (jobs.c.finished_at > before)
    is_of_a_file = jobs.c.run.in_(select(run_providers.c.run))
    under_way = select(jobs.c.run).where(IS_TO_ERASE, is_recent, is_of_a_file).correlate(None)
    return [jobs.c.finished_at <= before, jobs.c.run.not_in(under_way.distinct())]


def _erase_first(services: Services, by: ColumnElement[float], *due: ColumnElement[bool]) -> int:
    ours = jobs.c.namespace == services.namespace
    names = jobs.c["id", "cache_key", "account", "run", "key", "state"]
    query = select(*names).where(IS_TO_ERASE, ours, *due, *is_at_rest())
    with services.db.transaction(read_only=True) as connection:
        page = list(connection.execute(query.order_by(by).limit(PAGE)))
    return _erase(services, page) if page else 0


def _erase(services: Services, page: list[JobRow]) -> int:
    """No batch is withdrawn, as `erase` would: these jobs' lines have all been settled."""
    forget(services, page)
    with services.db.transaction() as connection:
        erase_in_sql(connection, page)
    return len(page)
