"""Reading the unfinished jobs: who waits in which backlog, who holds a slot, and what is due.

A job is in a backlog while it has a `position`, and two partial indexes hold such jobs. The
dispatcher's queries compare and sort by all of an index's columns, even those that are constant. No
other index can serve that, so the plan does not depend on statistics, which lag behind a backlog.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Double,
    Executable,
    Select,
    Text,
    bindparam,
    case,
    cast,
    exists,
    func,
    literal_column,
    null,
    select,
    text,
    true,
    tuple_,
    union_all,
)

from sluiceway.models import attempts, jobs
from sluiceway.models.tables import TO_ERASE, UNSTARTED
from sluiceway.queue.backlog import Backlog, Partition
from sluiceway.queue.job import WORKER_ID_LENGTH
from sluiceway.queue.scheduler import WaitingJob
from sluiceway.sql.database import AnyRow, Database
from sluiceway.sql.rows import given_rows, rows

# A running job that has taken no quota this long after it should have is with a dead worker.
LATE_S = 2.0
SCAN_SIZE = 200  # Partitions.

ScanPosition = tuple[str, str, str, int]  # A partition, as the index `sluiceway_turns` sorts it.
SCAN_START: ScanPosition = ("", "", "", -1)


class SlotUsage(NamedTuple):
    """The slots that one partition's jobs hold on one worker, or will take from a queue."""

    partition: Partition
    worker: str | None  # None while they are queued.
    slots: int


class Agenda(NamedTuple):
    """The earliest time in each column that maintenance watches, or infinity if no job has one."""

    due_at: float
    deadline_at: float
    published_at: float
    lease_until: float
    position: float  # Finite if any job is in a backlog.
    # These two are of the transient jobs that still have their texts.
    delivered_at: float
    finished_at: float


class JobGroup(NamedTuple):
    """Unfinished jobs that are alike in all that decides when they run."""

    namespace: str
    backlog: Backlog
    priority: int
    account: str
    route: str
    # "backlog", "queued", "running", "calling" (with a call under way), or why they sleep.
    stage: str
    jobs: int
    oldest: float
    first_due: float | None
    last_due: float | None
    mean_input: float
    most_input: int
    max_tokens: int | None

    @property
    def is_running(self) -> bool:
        return self.stage in ("running", "calling")


_now = bindparam("now", type_=Double)
_namespace = bindparam("in_namespace", type_=Text)
_ours = jobs.c.namespace == _namespace
_POSITION = ("account", "namespace", "backlog", "priority")
# The lease is compared as a range, so that SQLite too uses its index.
IS_RUNNING = (jobs.c.lease_until > 0) & jobs.c.finished_at.is_(None)


def in_backlog(namespace: str, backlog: Backlog) -> tuple[ColumnElement[bool], ...]:
    return (
        jobs.c.position.is_not(None),
        jobs.c.namespace == namespace,
        jobs.c.backlog == str(backlog),
    )


def _ids_from(*position: Any) -> Select[str]:
    """The waiting jobs from this position in the index on."""
    found = jobs.alias()
    in_order = found.c[_POSITION]
    query = select(found.c.id).where(
        found.c.position.is_not(None), tuple_(*in_order) >= tuple_(*position)
    )
    return query.order_by(*in_order, found.c.position).correlate_except(found)


def _first_after(account: Any, namespace: Any, backlog: Any, priority: Any) -> Any:
    return _ids_from(account, namespace, backlog, priority + 1).limit(1).scalar_subquery()


# DISTINCT would read every waiting job. This skips from each partition to the next in the index.
_start = (bindparam(f"after_{name}", type_=jobs.c[name].type) for name in _POSITION)
_skips = select(*jobs.c[_POSITION]).where(jobs.c.id == _first_after(*_start)).cte(recursive=True)
_skips = _skips.union_all(
    select(*jobs.c[_POSITION]).select_from(_skips).join(jobs, jobs.c.id == _first_after(*_skips.c))
)
_SCAN = select(_skips).limit(SCAN_SIZE)

_partition = jobs.c[Partition._fields]
_worker = func.substr(jobs.c.lease, literal_column("1"), literal_column(str(WORKER_ID_LENGTH)))
_SLOT_USAGE = union_all(
    select(*_partition, _worker, func.count())
    .where(jobs.c.lease_until > _now, _ours)
    .group_by(*_partition, _worker),
    select(*_partition, null(), func.count())
    .where(jobs.c.published_at > 0, _ours, jobs.c.finished_at.is_(None))
    .group_by(*_partition),
)
_IN_TRANSIT = select(*jobs.c[WaitingJob._fields]).where(
    jobs.c.released_at > 0,
    _ours,
    (jobs.c.state == "queued") | (jobs.c.released_at > bindparam("since", type_=Double)),
)


def _earliest(column: ColumnElement[Any], *conditions: Any, by: Iterable[Any] = ()) -> Any:
    found = select(column).where(column.is_not(None), _ours, *conditions)
    return found.order_by(*by, column).limit(1).scalar_subquery()


_is_free = jobs.c.lease.is_(None)
_AGENDA = select(
    _earliest(jobs.c.due_at),
    _earliest(jobs.c.deadline_at, _is_free),
    _earliest(jobs.c.published_at),
    _earliest(jobs.c.lease_until),
    _earliest(jobs.c.position, by=jobs.c["namespace", "backlog", "priority"]),
    _earliest(jobs.c.delivered_at, text(TO_ERASE)),
    _earliest(jobs.c.finished_at, text(TO_ERASE)),
)
_OVERDUE = select(jobs.c.id).where(jobs.c.deadline_at <= _now, _ours, _is_free).limit(1000)


def agenda(db: Database, namespace: str) -> Agenda:
    """Learn in one statement whether maintenance has anything to do, and when."""
    (earliest,) = db.execute(_AGENDA, {"in_namespace": namespace})
    return Agenda(*(math.inf if each is None else each for each in earliest))


def overdue(db: Database, namespace: str) -> list[str]:
    """Return some of the jobs whose deadline passed while they waited, less locked ones."""
    unlocked = _OVERDUE.with_for_update(skip_locked=True)
    return [job.id for job in db.execute(unlocked, {"in_namespace": namespace, "now": db.now()})]


def scan(db: Database, namespace: str, after: ScanPosition) -> tuple[list[Partition], ScanPosition]:
    """Return the next few partitions, and where to go on: `SCAN_START` once all were seen."""
    given = {f"after_{name}": value for name, value in zip(_POSITION, after, strict=True)}
    found = db.execute(_SCAN, given)
    ours = [_partition_of(row) for row in found if row.namespace == namespace]
    return ours, tuple(found[-1]) if len(found) == SCAN_SIZE else SCAN_START


def read_slot_usage(
    db: Database, namespace: str, look_ahead: float
) -> tuple[list[SlotUsage], list[WaitingJob]]:
    """Return who holds the slots, and the released jobs that have yet to take their quota."""
    given = {"in_namespace": namespace, "now": db.now(), "since": db.now() - look_ahead - LATE_S}
    usage = [SlotUsage(Partition.parse(*r[:3]), *r[3:]) for r in db.execute(_SLOT_USAGE, given)]
    return usage, list(map(_waiting_job, db.execute(_IN_TRANSIT, given))) if usage else []


def count_running(db: Database, namespace: str) -> dict[str, int]:
    """Count each account's jobs under a lease, over all workers."""
    query = select(jobs.c.account, func.count()).where(jobs.c.lease_until > _now, _ours)
    found = db.execute(query.group_by(jobs.c.account), {"in_namespace": namespace, "now": db.now()})
    return {row.account: row[1] for row in found}


def heads(
    db: Database, namespace: str, wanted: Mapping[Partition, int]
) -> dict[Partition, list[WaitingJob]]:
    """Return the first jobs of these partitions, as many as are wanted of each."""
    by_count = defaultdict(list)
    for partition, count in wanted.items():
        by_count[count].append(dict(zip(Partition._fields, partition.stored(), strict=True)))
    found = defaultdict(list)
    for count, partitions in by_count.items():
        for row in db.execute(
            _heads(db.is_sqlite), rows(partitions, in_namespace=namespace, most=count)
        ):
            found[_partition_of(row)].append(_waiting_job(row))
    return found


@cache
def _heads(is_sqlite: bool) -> Executable:
    given = given_rows(*_partition)
    position = (given.c.account, _namespace, given.c.backlog, given.c.priority)
    firsts = _ids_from(*position).limit(bindparam("most"))
    query = select(*jobs.c[WaitingJob._fields]).select_from(given)
    if is_sqlite:  # It has no LATERAL.
        query = query.join(jobs, jobs.c.id.in_(firsts))
    else:
        lateral = firsts.lateral()
        query = query.join(lateral, true()).join(jobs, jobs.c.id == lateral.c.id)
    # In the index, a short partition's jobs are followed by the next partition's, which this filter
    # drops. `coalesce` keeps the planner from using the filter to choose another index.
    is_own = func.coalesce(tuple_(*jobs.c[_POSITION]) == tuple_(*position), False)
    return query.where(is_own).order_by(jobs.c.position, jobs.c.created_at)


def _partition_of(row: AnyRow) -> Partition:
    return Partition.parse(row.backlog, row.priority, row.account)


def _waiting_job(row: AnyRow) -> WaitingJob:
    return WaitingJob(row.id, Backlog.parse(row.backlog), *row[2:])


def first_in(db: Database, namespace: str, backlog: Backlog, *conditions: Any) -> list[str]:
    """Return the ids of a backlog's next few hundred jobs that meet these conditions."""
    query = select(jobs.c.id).where(*in_backlog(namespace, backlog), *conditions)
    return [
        job.id for job in db.execute(query.order_by(*jobs.c["priority", "position"]).limit(500))
    ]


def count_ahead(db: Database, namespace: str, partition: Partition, position: int) -> int:
    """Estimate how many jobs leave before this one, taking accounts to be served evenly."""
    backlog, priority, account = partition
    is_own = (jobs.c.priority == priority) & (jobs.c.account == account)
    query = select(jobs.c.priority, jobs.c.account, func.count()).where(
        *in_backlog(namespace, backlog),
        jobs.c.priority <= priority,
        ~(is_own & (jobs.c.position >= position)),
    )
    found = db.report(query.group_by(jobs.c.priority, jobs.c.account))
    counts = {(rank, name): count for rank, name, count in found}
    own = counts.get((priority, account), 0)
    return sum(n if rank < priority else min(n, own + 1) for (rank, _), n in counts.items())


def running_groups(db: Database, calls_since: float = 0) -> list[JobGroup]:
    """Group the running jobs. A call that began before `calls_since` is not under way."""
    is_open = (attempts.c.billing == "held") & (attempts.c.started_at > calls_since)
    has_call = exists().where(attempts.c.job_id == jobs.c.id, is_open, attempts.c.batch.is_(None))
    return _groups(db.execute(_grouped(case((has_call, "calling"), else_="running"), IS_RUNNING)))


def waiting_groups(db: Database) -> list[JobGroup]:
    """Group the jobs that have yet to start."""
    stage = case(
        (jobs.c.state == "queued", "queued"),
        (jobs.c.position.is_not(None), "backlog"),
        else_=jobs.c.waiting_for,
    )
    return _groups(db.report(_grouped(stage, text(UNSTARTED))))


def _grouped(stage: ColumnElement[Any], *conditions: Any) -> Executable:
    alike = jobs.c["namespace", "backlog", "priority", "account", "route"]
    return (
        select(
            *alike,
            stage,
            func.count(),
            func.min(jobs.c.created_at),
            func.min(jobs.c.due_at),
            func.max(jobs.c.due_at),
            cast(func.avg(jobs.c.input_estimate), Double),
            func.max(jobs.c.input_estimate),
            func.max(jobs.c.max_tokens),
        )
        .where(*conditions)
        # The account is first because it differs most, which makes the sort short.
        .group_by(jobs.c.account, *alike, literal_column(str(len(alike) + 1)))
    )


def _groups(found: Sequence[AnyRow]) -> list[JobGroup]:
    return [JobGroup(row.namespace, Backlog.parse(row.backlog), *row[2:]) for row in found]
