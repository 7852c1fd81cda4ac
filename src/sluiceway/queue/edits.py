"""The changes to a job's row that leave its state alone. `transitions.py` has all the others."""

from collections.abc import Iterable, Mapping

from sqlalchemy import ColumnElement, Connection, Double, bindparam, delete, update

from sluiceway.models import jobs
from sluiceway.schemas import Reply
from sluiceway.sql.database import Database
from sluiceway.sql.rows import given_rows, ids, rows

Among = ColumnElement[bool]

_TEXTS = ("request", "canvas", "retry_state", "reply", "vectors", "error_message")
_VECTORS = update(jobs).where(jobs.c.id == bindparam("job")).values(vectors=bindparam("float32"))
_costs = given_rows(jobs.c.id, jobs.c.cost)
_ADD_COSTS = update(jobs).where(jobs.c.id == _costs.c.id).values(cost=jobs.c.cost + _costs.c.cost)
_QUOTA_TAKEN = update(jobs).where(jobs.c.id == given_rows(jobs.c.id).c.id).values(released_at=None)
_DELIVERED = (
    update(jobs)
    .where(jobs.c.id == given_rows(jobs.c.id).c.id, jobs.c.finished_at.is_not(None))
    .where(jobs.c.is_transient, jobs.c.delivered_at.is_(None))
    .values(delivered_at=bindparam("now", type_=Double))
    .returning(jobs.c.id)
)


def note_quota_taken(connection: Connection, job_ids: Iterable[str]) -> None:
    """Tell the dispatcher to stop keeping quota for these jobs, which it had released."""
    connection.execute(_QUOTA_TAKEN, ids(job_ids))


def store_vectors(connection: Connection, replies: Iterable[Reply]) -> None:
    """Write these replies' vectors to their jobs' rows, one by one: JSON could not carry bytes."""
    for reply in replies:
        if reply.embedding:
            connection.execute(_VECTORS, {"job": reply.job_id, "float32": reply.embedding.float32})


def add_costs(connection: Connection, costs: Mapping[str, int]) -> None:
    """Add to jobs' costs, for calls that are recorded apart from their job's execution."""
    if costs:
        connection.execute(_ADD_COSTS, rows({"id": id, "cost": costs[id]} for id in sorted(costs)))


def set_cost(connection: Connection, among: Among, cost: ColumnElement[int]) -> None:
    connection.execute(update(jobs).where(among).values(cost=cost))


def set_deadline(connection: Connection, among: Among, deadline_at: float | None) -> None:
    unfinished = update(jobs).where(among, jobs.c.finished_at.is_(None))
    connection.execute(unfinished.values(deadline_at=deadline_at))


def free_keys(connection: Connection, job_ids: list[str]) -> int:
    """Let these jobs' keys name new jobs, and return how many jobs there were."""
    return connection.execute(
        update(jobs).where(jobs.c.id.in_(job_ids)).values(live_key=None)
    ).rowcount


def make_due(db: Database, among: Among) -> None:
    """Cut these sleeping jobs' sleep short, so that the next tick wakes them."""
    with db.transaction(bulk=True) as connection:
        connection.execute(
            update(jobs).where(among, jobs.c.due_at > db.now()).values(due_at=db.now())
        )


def hand_over(db: Database, among: Among, namespace: str) -> None:
    """Give these jobs, unless they have ended, to the workers of this namespace."""
    elsewhere = (among, jobs.c.finished_at.is_(None), jobs.c.namespace != namespace)
    with db.transaction(bulk=True) as connection:
        connection.execute(update(jobs).where(*elsewhere).values(namespace=namespace))


def expire_leases(db: Database, namespace: str) -> None:
    """Expire every lease of a namespace that has no worker, so that its jobs can be rescued."""
    leased = (jobs.c.lease_until.is_not(None), jobs.c.namespace == namespace)
    with db.transaction() as connection:
        connection.execute(update(jobs).where(*leased).values(lease_until=0))


def note_delivered(db: Database, job_ids: Iterable[str]) -> None:
    """Record that these transient jobs' results have reached their callers."""
    db.execute(_DELIVERED, ids(sorted(job_ids), now=db.now()))


def erase_texts(connection: Connection, job_ids: list[str]) -> None:
    """Erase what these finished jobs asked and answered, and the names that lead to that."""
    erased = dict.fromkeys((*_TEXTS, "request_size", "live_key", "cache_key"))
    connection.execute(update(jobs).where(jobs.c.id.in_(job_ids)).values(erased))


def remove(connection: Connection, job_ids: Iterable[str]) -> None:
    connection.execute(delete(jobs).where(jobs.c.id.in_(list(job_ids))))
