"""Reading a whole run as a recording, and storing a recording as a run."""

from collections.abc import Callable, Iterable, Iterator
from itertools import count, groupby, islice
from typing import Any

from sqlalchemy import Connection, select

from sluiceway.errors import InvalidRequest, JobFailed
from sluiceway.features.replay.recorded import Failure, Record, Recorded, RecordedInput, RecordedRow
from sluiceway.models import jobs
from sluiceway.queue import edits, queries, run_rows, transitions
from sluiceway.queue.finished import result_of
from sluiceway.queue.queries import HAS_RUN, JobFilter, JobRow
from sluiceway.queue.run_rows import Description, StoredRow, StoredRun
from sluiceway.requests.identity import name_within
from sluiceway.requests.replies import reissue
from sluiceway.schemas import PRIORITIES, Json, Request
from sluiceway.sql.database import Database
from sluiceway.sql.rows import json_text

PAGE = 100
BATCH_BYTES = 1_000_000
_TEXTS = ("request", "reply", "vectors")
_IMPORTED = (
    *("id", "state", "namespace", "priority", "account", "run", "key", "entity", "prompt_version"),
    *("route", "request", "fingerprint", "live_key", "conversation", "created_at", "backlog"),
    *("input_estimate", "finished_at", "reply", "provider", "model", "source", "degraded"),
    *("error", "error_message"),
)


def read(db: Database, run: str) -> Iterator[Recorded]:
    """A run's jobs, oldest first, without those whose key a later job took over."""
    conditions = JobFilter(run=run).conditions()
    is_current = jobs.c.key.is_(None) | jobs.c.live_key.is_not(None) | jobs.c.request.is_(None)
    for page in queries.pages(db, *conditions, is_current, texts=_TEXTS, size=PAGE):
        yield from map(_recorded, page)


def read_one(db: Database, job_id: str) -> Recorded:
    return _recorded(queries.one(db, job_id, *_TEXTS))


def store(db: Database, run: str, records: Iterable[Record], new_id: Callable[[], str]) -> None:
    """Store a recording as finished jobs that cost nothing: all, or none if reading raises."""
    with db.transaction(bulk=True, may_pause=True) as connection:
        db.lock(connection, "import")
        if connection.scalar(select(jobs.c.id).where(HAS_RUN, jobs.c.run == run).limit(1)):
            raise InvalidRequest(f"the run {run!r} exists already: give another name with --run")
        # Dated now, or `retention_days` would erase an old recording as soon as it came in.
        now = db.now()
        times = (now + n * 1e-6 for n in count())
        description = None
        for kind, group in groupby(records, type):
            each: Iterator[Any] = group
            if kind is Recorded:
                _store_jobs(connection, (_row(job, new_id(), run, next(times)) for job in each))
            elif kind is RecordedInput:
                description = next(each).input
            elif description:
                _store_rows(connection, run, description, each, (now, next(times)))


def _store_jobs(connection: Connection, new: Iterable[Json]) -> None:
    for batch in _batches(new):
        embedded = [row.pop("embedded") for row in batch if "embedded" in row]
        if len(transitions.insert(connection, _IMPORTED, batch)) < len(batch):
            raise InvalidRequest("two of its jobs have one key: export the run again")
        edits.store_vectors(connection, embedded)


def _store_rows(
    connection: Connection,
    run: str,
    description: Description,
    recorded: Iterator[RecordedRow],
    times: tuple[float, float],
) -> None:
    stored = (
        StoredRow(number, number, name_within(each.account, run, each.key), each.row, each.state)
        for number, each in enumerate(recorded, 1)
    )
    while page := list(islice(stored, PAGE)):
        run_rows.save(connection, StoredRun(run, page[-1].position, description), page, times)


def _recorded(row: JobRow) -> Recorded:
    fields = {name: getattr(row, name) for name in ("id", "account", "entity", "key")}
    if row.request and row.finished_at:
        fields["request"] = Request.model_validate_json(row.request)
        match result_of(row):
            case JobFailed(kind=kind, message=message, provider=provider):
                fields["error"] = Failure(kind=kind, message=message, provider=provider)
            case reply:
                fields["reply"] = reply
    return Recorded(fingerprint=row.fingerprint, **fields)


def _row(job: Recorded, job_id: str, run: str, at: float) -> Json:
    request = job.request or Request(messages=[])
    row: Json = {
        "id": job_id,
        "namespace": "",
        "priority": PRIORITIES.index(request.priority),
        "account": job.account,
        "run": run,
        "key": job.key,
        "entity": job.entity,
        "prompt_version": request.prompt_version,
        "route": request.route,
        "fingerprint": job.fingerprint,
        "conversation": job.entity and name_within(job.account, run, job.entity),
        "created_at": at,
        "finished_at": at,
        "backlog": "",
        "input_estimate": 0,
        "degraded": False,
    }
    if not job.is_gap:
        row["request"] = json_text(request.stored() | {"run": run})
        row["live_key"] = job.key and name_within(job.account, run, job.key)
    return row | _ending(job, job_id)


def _ending(job: Recorded, job_id: str) -> Json:
    if reply := job.reply:
        free = reissue(reply, reply.source, job_id, attempts=0, cost=0)
        columns = free.model_dump(include={"provider", "model", "source", "degraded"})
        return (
            columns
            | {"state": "succeeded", "reply": free.row_json()}
            | ({"embedded": free} if free.embedding else {})
        )
    error = job.error or Failure(kind="erased", message="the recording has no outcome for it")
    return {
        "state": "cancelled" if error.kind == "cancelled" else "failed",
        "error": error.kind,
        "error_message": error.message,
        "provider": error.provider,
    }


def _batches(new: Iterable[Json]) -> Iterator[list[Json]]:
    batch: list[Json] = []
    size = 0
    for row in new:
        batch.append(row)
        size += sum(len(value) for value in row.values() if isinstance(value, str))
        if size > BATCH_BYTES or "embedded" in row:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
