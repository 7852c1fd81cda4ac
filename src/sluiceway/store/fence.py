"""The first step of a worker's transaction: lock those of its jobs that are still its own."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from sqlalchemy import select

from sluiceway.models import jobs
from sluiceway.store.batch import batch, rows
from sluiceway.store.prepared import Prepared, Step


class Lease(NamedTuple):
    """Every write by a worker names its lease, so one that lost the job changes nothing."""

    id: str
    lease: str


LEASES = batch(jobs.c.id, jobs.c.lease)
IS_HELD = (jobs.c.id == LEASES.c.id) & (jobs.c.lease == LEASES.c.lease)

_LOCK = Prepared(
    select(*jobs.c["id", "lease", "finished_at", "released_at"])
    .where(IS_HELD)
    .with_for_update(of=jobs)
)


def locking(leases: Iterable[Lease]) -> Step:
    return _LOCK.given(lease_rows(leases))


def lease_rows(leases: Iterable[Lease], **parameters: Any) -> dict[str, Any]:
    """In order, so that two transactions never wait for each other's rows."""
    return rows((each._asdict() for each in sorted(leases)), **parameters)
