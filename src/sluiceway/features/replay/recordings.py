"""Finding the recorded job that a replaying one stands for."""

from sqlalchemy import select

from sluiceway.models import jobs
from sluiceway.queue import prefixes
from sluiceway.queue.finished import RESULT_COLUMNS
from sluiceway.queue.queries import JobRow, identical
from sluiceway.requests.identity import name_within
from sluiceway.sql.database import LARGE, Database

_RECORDED = select(*RESULT_COLUMNS, *jobs.c["request", "fingerprint", "finished_at"])


def by_key(db: Database, run: str, account: str, key: str) -> JobRow | None:
    with db.transaction(read_only=True, size=LARGE) as connection:
        query = _RECORDED.where(jobs.c.live_key == name_within(account, run, key))
        return next(iter(prefixes.read(connection, query)), None)


def by_occurrence(
    db: Database, run: str, fingerprint: str, account: str, entity: str | None, occurrence: int
) -> JobRow | None:
    query = _RECORDED.where(*identical(run, fingerprint, account, entity))
    with db.transaction(read_only=True, size=LARGE) as connection:
        in_order = query.order_by(jobs.c.created_at, jobs.c.id)
        return next(iter(prefixes.read(connection, in_order.offset(occurrence).limit(1))), None)
