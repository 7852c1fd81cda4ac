"""Finding jobs."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, get_args

from pydantic import ConfigDict
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Select,
    cast,
    exists,
    func,
    literal_column,
    select,
    text,
    tuple_,
)

from sluiceway.errors import JobNotFound, Kind
from sluiceway.models import attempts, jobs
from sluiceway.models.tables import FAILED, TROUBLED, UNSTARTED, run_rows, runs
from sluiceway.queue import prefixes
from sluiceway.requests.identity import name_within
from sluiceway.schemas import PRIORITIES, JobInfo, Json, Name, Priority, Request, State
from sluiceway.sql.database import LARGE, AnyRow, Database
from sluiceway.sql.rows import byte_length, given_rows, ids
from sluiceway.units import to_usd

JobRow = AnyRow
IS_EMBEDDING = jobs.c.request.startswith('{"messages":[]')
HAS_RUN = jobs.c.run != literal_column("''")  # Spelt as its partial indexes are, so they are used.
# The figures called "waiting" count the unstarted jobs, which are those queued and those waiting.
StateFilter = Literal[State, "unstarted", "unfinished"]

_retry = jobs.alias("retry")
_is_its_retry = _retry.c.retry_of == jobs.c.id
HAS_ROW = exists().where(run_rows.c.live_key == jobs.c.live_key)  # In its run's stored input.
# Its run would have stored a row for it. An answer from before the run stored any is left alone.
_needs_row = exists().where(
    runs.c.name == jobs.c.run,
    runs.c.stored_at >= jobs.c.created_at,
    (runs.c.began_at <= jobs.c.created_at) | jobs.c.error.is_not(None),
)
# No later job has taken this one's place: by a retry, by its key, or by answering its row.
IS_CURRENT = ~exists().where(_is_its_retry) & (
    jobs.c.key.is_(None) | (jobs.c.live_key.is_not(None) & (HAS_ROW | ~_needs_row))
)

_TEXTS = ("request", "canvas", "reply", "vectors", "retry_state")
_SUMMARY = [column for column in jobs.c if column.name not in _TEXTS]
_its_uncertain_calls = (attempts.c.job_id == jobs.c.id, attempts.c.billing == "uncertain")
_INFO = (
    *_SUMMARY,
    select(cast(func.coalesce(func.sum(attempts.c.hold), 0), BigInteger))
    .where(*_its_uncertain_calls)
    .label("uncertain"),
    select(func.min(_retry.c.id)).where(_is_its_retry).label("retried_as"),
)
_AGE = (jobs.c.created_at, jobs.c.id)
_PUBLISHING_S = 0.5  # From storing an outcome to writing it to the cache and Celery's results.
_ids = given_rows(jobs.c.id)
_BY_IDS = select(*_SUMMARY).join(_ids, jobs.c.id == _ids.c.id)


@dataclass(frozen=True)
class JobFilter:
    __pydantic_config__ = ConfigDict(extra="forbid")

    id: str | None = None
    state: StateFilter | None = None
    priority: Priority | None = None
    account: Name | None = None
    api_key: Name | None = None
    user: Name | None = None
    run: Name | None = None
    entity: Name | None = None
    error: Kind | None = None
    degraded: bool | None = None
    since: float | None = None  # Of submission, as is `until`.
    until: float | None = None
    ended_since: float | None = None
    current: bool | None = None  # See `IS_CURRENT`.

    def conditions(self) -> list[ColumnElement[bool]]:
        equal = ("id", "entity", "error", "degraded")
        found = [jobs.c[n] == value for n in equal if (value := getattr(self, n)) is not None]
        found += self.payer_conditions(jobs.c)
        if self.state in get_args(State):
            found.append(jobs.c.state == self.state)
        # Each of these is spelt as a partial index is, so that the index is used.
        if self.state in ("queued", "waiting", "unstarted"):
            found.append(literal_column(UNSTARTED))
        elif self.state == "unfinished":
            found.append(jobs.c.finished_at.is_(None))
            found.append(literal_column(UNSTARTED) | (jobs.c.lease_until > 0))
        elif self.state == "failed" and self.ended_since is not None:
            found.append(literal_column(FAILED))
        elif self.state == "running":
            found.append(jobs.c.lease_until > 0)
        elif self.state in ("failed", "cancelled") or self.error or self.degraded:
            found.append(literal_column(TROUBLED))
        if self.priority:
            found.append(jobs.c.priority == PRIORITIES.index(self.priority))
        if self.since is not None:
            found.append(jobs.c.created_at >= self.since)
        if self.until is not None:
            found.append(jobs.c.created_at < self.until)
        if self.ended_since is not None:
            found.append(jobs.c.finished_at >= self.ended_since)
        if self.current is not None:
            found.append(IS_CURRENT if self.current else ~IS_CURRENT)
        return found

    def payer_conditions(self, columns: Any) -> list[ColumnElement[bool]]:
        """Match the names of who pays, among the columns of jobs, attempts or daily totals."""
        found = [] if self.account is None else [columns["account"] == self.account]
        for name in ("api_key", "user", "run"):
            if (value := getattr(self, name)) is not None:
                # The second follows from the first. It is spelt out for the partial index.
                found += [columns[name] == value, columns[name] != literal_column("''")]
        return found


def one(db: Database, job_id: str, *texts: str, for_info: bool = False) -> JobRow:
    """A job's row, with only those of its large columns that are named."""
    columns = _INFO if for_info else _SUMMARY
    query = select(*columns, *(jobs.c[name] for name in texts)).where(jobs.c.id == job_id)
    with db.transaction(read_only=True, size=LARGE if texts else 0) as connection:
        found = [] if "\x00" in job_id else prefixes.read(connection, query)
    if not found:
        raise JobNotFound(f"No job has the id {job_id!r}")
    return found[0]


def newest(db: Database, among: JobFilter, limit: int, before: str | None = None) -> list[JobInfo]:
    query = select(*_INFO).where(*among.conditions())
    if before:
        query = query.where(tuple_(*_AGE) < (one(db, before).created_at, before))
    return list(map(info, db.report(query.order_by(*(c.desc() for c in _AGE)).limit(limit))))


def pages(
    db: Database, *conditions: ColumnElement[bool], texts: tuple[str, ...] = (), size: int = 500
) -> Iterator[list[JobRow]]:
    """The jobs that exist now and match, oldest first, with no connection held between pages."""
    query = select(*_SUMMARY, *(jobs.c[name] for name in texts)).where(*conditions)
    query = page_query = query.where(jobs.c.created_at <= db.now() + 1).order_by(*_AGE).limit(size)
    while True:
        with db.transaction(read_only=True, bulk=True) as connection:
            page = list(prefixes.read(connection, page_query))
        if page:
            yield page
        if len(page) < size:
            return
        last = page[-1]
        after = tuple_(*_AGE) > (last.created_at, last.id)
        page_query = query.where(jobs.c.created_at >= last.created_at, after)


def is_unfinished(among: JobFilter) -> list[ColumnElement[bool]]:
    in_an_index = literal_column(UNSTARTED) | (jobs.c.lease_until > 0)
    return [*among.conditions(), jobs.c.finished_at.is_(None), in_an_index]


def is_retriable(among: JobFilter, degraded: bool) -> list[ColumnElement[bool]]:
    """Jobs that failed or were degraded, and have not been asked again in any way."""
    went_wrong = jobs.c.state == (among.state if among.state == "cancelled" else "failed")
    if degraded:
        went_wrong = jobs.c.degraded.is_(True)
    elif among.id:
        went_wrong = jobs.c.error.is_not(None)
    return [
        *among.conditions(),
        went_wrong,
        literal_column(TROUBLED),
        jobs.c.request.is_not(None),
        jobs.c.backlog != "",  # An imported recording's jobs were never in a backlog.
        IS_CURRENT,
    ]


def outlived(db: Database, ended_before: float) -> Iterator[list[JobRow]]:
    old = (jobs.c.created_at < ended_before, jobs.c.finished_at < ended_before)
    return pages(db, *old, jobs.c.request.is_not(None))


def embedding_jobs(db: Database, like: Request, run: str) -> Iterator[list[JobRow]]:
    """Page through a run's embedding jobs of this account and route that have not failed."""
    return pages(
        db,
        *JobFilter(account=like.account, run=run).conditions(),
        jobs.c.route == like.route,
        jobs.c.error.is_(None),
        IS_EMBEDDING,
        texts=("request", "reply"),
        size=50,
    )


def by_ids(db: Database, job_ids: Iterable[str]) -> list[JobRow]:
    with db.transaction(read_only=True) as connection:
        return list(connection.execute(_BY_IDS, ids(job_ids)))


def latest(db: Database, limit: int) -> list[JobRow]:
    with db.transaction(read_only=True) as connection:
        query = select(*_SUMMARY).order_by(jobs.c.created_at.desc()).limit(limit)
        return list(connection.execute(query))


def any_in_hand(db: Database, job_ids: list[str]) -> bool:
    """Whether a worker still holds one of these ended jobs, or has yet to send its callbacks."""
    has_callbacks = jobs.c.canvas.is_not(None) & jobs.c.published_at.is_not(None)
    just_ended = (jobs.c.state != "cancelled") & (jobs.c.finished_at > db.now() - _PUBLISHING_S)
    in_hand = jobs.c.lease.is_not(None) | has_callbacks | just_ended
    with db.transaction(read_only=True) as connection:
        return bool(connection.scalar(select(exists().where(jobs.c.id.in_(job_ids), in_hand))))


def info(row: JobRow) -> JobInfo:
    """Describe a job from the row that `one` returns with `for_info`."""
    return JobInfo.model_validate(
        row._asdict()
        | {
            "priority": PRIORITIES[row.priority],
            **{name: getattr(row, name) or None for name in ("api_key", "user", "run")},
            "created_at": datetime.fromtimestamp(row.created_at, UTC),
            "finished_at": row.finished_at and datetime.fromtimestamp(row.finished_at, UTC),
            "cost_usd": to_usd(row.cost),
            "uncertain_usd": to_usd(row.uncertain),
        }
    )


def identical(
    run: str, fingerprint: str, account: str, entity: str | None
) -> list[ColumnElement[bool]]:
    """The jobs of a run that have no key, and differ only in their occurrence."""
    return [
        HAS_RUN,
        jobs.c.run == run,
        jobs.c.fingerprint == fingerprint,
        jobs.c.account == account,
        jobs.c.entity.is_not_distinct_from(entity),
        jobs.c.key.is_(None),
    ]


def run_exists(db: Database, run: str) -> bool:
    with db.transaction(read_only=True) as connection:
        return bool(connection.scalar(select(jobs.c.id).where(HAS_RUN, jobs.c.run == run).limit(1)))


def backlog(db: Database) -> dict[Priority, tuple[int, float]]:
    """How many jobs have yet to start, and when the oldest came."""
    query = select(jobs.c.priority, func.count(), func.min(jobs.c.created_at)).where(
        text(UNSTARTED)
    )
    found = db.report(query.group_by(jobs.c.priority))
    return {PRIORITIES[rank]: (count, oldest) for rank, count, oldest in found}


def counts_by_account(db: Database, only: str | None = None) -> tuple[Counter[str], Counter[str]]:
    """Count each account's jobs that have yet to start, and those that are running."""
    query = select(jobs.c.account, func.count()).group_by(jobs.c.account)
    query = query.where(*JobFilter(account=only).conditions())
    running = query.where(jobs.c.lease_until > 0, jobs.c.finished_at.is_(None))
    with db.transaction(read_only=True, bulk=True) as connection:
        waiting = Counter(dict(connection.execute(query.where(text(UNSTARTED))).all()))
        return waiting, Counter(dict(connection.execute(running).all()))


def history_bytes(db: Database, request: Request, before: float) -> int:
    """How much `history` would load."""
    size = prefixes.REQUEST_SIZE + byte_length(jobs.c.reply)
    with db.transaction(read_only=True) as connection:
        return sum(connection.scalars(_latest_exchanges(request, before, size)))


def _latest_exchanges(request: Request, before: float, *columns: Any) -> Select[*tuple[Any, ...]]:
    conversation = name_within(request.account, request.run, request.entity or "")
    is_good = jobs.c.reply.is_not(None) & jobs.c.error.is_(None) & ~jobs.c.degraded
    earlier = (jobs.c.conversation == conversation, jobs.c.created_at < before, is_good)
    return (
        select(*columns).where(*earlier).order_by(jobs.c.created_at.desc()).limit(request.history)
    )


def history(db: Database, request: Request, before: float) -> list[Json]:
    """The entity's latest good exchanges, as messages, oldest first."""
    query = _latest_exchanges(request, before, jobs.c.request, jobs.c.reply)
    with db.transaction(read_only=True, size=LARGE) as connection:
        exchanges = prefixes.read(connection, query)

    messages = []
    for asked, answered in reversed(exchanges):
        questions = [each for each in json.loads(asked)["messages"] if each["role"] == "user"]
        # Tool calls are left out: providers refuse one that comes without its result.
        if questions and (answer := json.loads(answered)["text"]):
            messages += [questions[-1], {"role": "assistant", "content": answer}]
    return messages
