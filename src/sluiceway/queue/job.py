"""A job as a worker has it: its lease, what it asks for, and how far it has got."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import ValidationError
from sqlalchemy import case, select

from sluiceway.calls.recovery import RetryState
from sluiceway.models import jobs
from sluiceway.queue import prefixes
from sluiceway.queue.backlog import Backlog
from sluiceway.queue.finished import JobResult
from sluiceway.schemas import PRIORITIES, Reason, Request
from sluiceway.sql.database import AnyRow, Database
from sluiceway.sql.rows import byte_length

MEMBER_BYTES = 100  # What a member of a JSON object takes once parsed, besides its text.
SMALL_BYTES = 100_000  # A larger request is loaded apart, once the worker has room for it.
WORKER_ID_LENGTH = 16  # A lease begins with the id of its worker.


class Lease(NamedTuple):
    """A job's id and the token of one claim on it.

    Every write by a worker names its lease, so a worker that has lost the job changes nothing.
    """

    id: str
    lease: str


@dataclass(slots=True)
class ClaimedJob:
    """A claimed job. The pipeline changes it, and `settle` stores the changes."""

    id: str
    lease: str
    request: Request  # Only priority, account and run while it is unloaded or unreadable.
    canvas: str | None
    fingerprint: str
    occurrence: int | None
    priority: int
    created_at: float
    arrived_at: float  # As far as its place in line goes.
    deadline_at: float | None
    input_estimate: int
    backlog: Backlog  # The one that it came from, and returns to unless it is sent to another.
    waited_for: Reason | None
    executions: int  # Counting this one.
    crashes: int  # How often its worker went silent.
    attempts: int
    cost: int
    retry_state: RetryState
    cache_key: str | None
    trace: str | None = None
    is_released: bool = False  # By the dispatcher, rather than published as it was stored.
    size: int = 0  # Of its request, in bytes.
    unloaded_bytes: int = 0
    chosen_cap: int | None = None  # The least that its next call needs, if we choose its cap.
    is_transient: bool = False  # Its texts are erased once its result is delivered.
    is_readable: bool = True  # False if its request has been erased or is not valid.


@dataclass(frozen=True, slots=True)
class PendingCallbacks:
    """A finished job, claimed so that the task can send its callbacks."""

    id: str
    lease: str
    canvas: str | None
    result: JobResult
    trace: str | None
    is_transient: bool


_is_small = jobs.c.request_size.is_(None) & (byte_length(jobs.c.request) <= SMALL_BYTES)
_CLAIMED = (
    *("id", "lease", "account", "run", "canvas", "fingerprint", "occurrence", "priority"),
    *(
        "created_at",
        "turn_at",
        "deadline_at",
        "input_estimate",
        "backlog",
        "waiting_for",
        "executions",
        "crashes",
    ),
    *("attempts", "cost", "retry_state", "cache_key", "finished_at", "trace", "released_at"),
    "is_transient",
)
CLAIMED_COLUMNS = (
    *jobs.c[_CLAIMED],
    prefixes.REQUEST_SIZE.label("size"),
    case((_is_small, jobs.c.request)).label("request"),
)


def job_of(row: AnyRow) -> ClaimedJob:
    """Build a job from a row of `CLAIMED_COLUMNS`.

    A request that is large, or refers to prefixes, is left to `load_request`.
    """
    is_unloaded = bool(row.size) and row.request is None
    request = None if is_unloaded else _parse(row.request)
    return ClaimedJob(
        id=row.id,
        lease=row.lease,
        request=request or _stand_in(row),
        canvas=row.canvas,
        fingerprint=row.fingerprint,
        occurrence=row.occurrence,
        priority=row.priority,
        created_at=row.created_at,
        arrived_at=row.turn_at or row.created_at,
        deadline_at=row.deadline_at,
        input_estimate=row.input_estimate,
        backlog=Backlog.parse(row.backlog),
        waited_for=row.waiting_for,
        executions=row.executions,
        crashes=row.crashes,
        attempts=row.attempts,
        cost=row.cost,
        retry_state=RetryState(**json.loads(row.retry_state or "{}")),
        cache_key=row.cache_key,
        trace=row.trace,
        is_released=row.released_at is not None,
        size=row.size or 0,
        is_transient=bool(row.is_transient),
        unloaded_bytes=row.size if is_unloaded else 0,
        is_readable=is_unloaded or request is not None,
    )


def load_request(db: Database, job: ClaimedJob) -> int:
    """Read the job's request, and return roughly how much memory it takes once parsed."""
    with db.transaction(read_only=True, size=job.unloaded_bytes) as connection:
        query = select(jobs.c.request).where(jobs.c.id == job.id)
        found = prefixes.read(connection, query, as_bytes=True)
    stored = (found and found[0].request) or b""
    encoded = stored.encode() if isinstance(stored, str) else stored
    del found, stored
    request = _parse(encoded)
    job.request, job.is_readable, job.unloaded_bytes = request or job.request, bool(request), 0
    # Python keeps a text that has an emoji at four bytes a character.
    width = 4 if b"\xf0" in encoded else 1
    return width * len(encoded) + MEMBER_BYTES * encoded.count(b'":')


def _parse(stored: str | bytes | None) -> Request | None:
    try:
        return Request.model_validate_json(stored or "")
    except ValidationError:
        return None


def _stand_in(row: AnyRow) -> Request:
    """What the row itself tells of a request that is unloaded or unreadable."""
    priority = PRIORITIES[row.priority]
    return Request(messages=[], priority=priority, account=row.account, run=row.run or None)
