"""Reading how jobs ended."""

from collections.abc import Iterable, Sequence

from sqlalchemy import select

from sluiceway.errors import JobFailed
from sluiceway.models import jobs
from sluiceway.schemas import Reply
from sluiceway.sql.database import LARGE, AnyRow, Database
from sluiceway.sql.rows import given_rows, ids

JobResult = Reply | JobFailed
RESULT_COLUMNS = tuple(jobs.c["id", "reply", "vectors", "error", "error_message", "provider"])
# Up to this many jobs that end together each get a message at once, so that a task notifies Celery.
# Of more, only those with callbacks get one, a few at a time. Readers ask SQL anyway.
FEW = 100
ERASED = "its texts have been erased"

_ids = given_rows(jobs.c.id)
_RESULTS = (
    select(*RESULT_COLUMNS, jobs.c.is_transient, jobs.c.cost)
    .join(_ids, jobs.c.id == _ids.c.id)
    .where(jobs.c.finished_at.is_not(None))
)


def read(db: Database, job_ids: Iterable[str]) -> dict[str, JobResult]:
    """Return the results of those of these jobs that have ended."""
    return {row.id: result_of(row) for row in read_rows(db, job_ids)}


def read_rows(db: Database, job_ids: Iterable[str]) -> Sequence[AnyRow]:
    with db.transaction(read_only=True, size=LARGE) as connection:
        return connection.execute(_RESULTS, ids(possible_ids(job_ids))).all()


def possible_ids(job_ids: Iterable[str]) -> list[str]:
    """Drop ids with a NUL, which a caller may send and which would fail the whole statement."""
    return [each for each in map(str, job_ids) if "\x00" not in each]


def result_of(row: AnyRow) -> JobResult:
    """Return the reply or the error that a finished job's row holds."""
    if row.error or not row.reply:
        return JobFailed(row.error_message or ERASED, row.error or "erased", row.id, row.provider)
    reply = Reply.model_validate_json(row.reply)
    if reply.embedding:
        embedding = reply.embedding.model_copy(update={"float32": row.vectors})
        return reply.model_copy(update={"embedding": embedding})
    return reply
