"""The jobs of a file's run. Each has a key, which tells them from others under the same label."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Executable,
    and_,
    cast,
    exists,
    func,
    literal,
    literal_column,
    select,
    union_all,
    update,
)

from sluiceway.models.tables import (
    TROUBLED,
    UNSTARTED,
    attempts,
    jobs,
    run_providers,
    run_rows,
    runs,
)
from sluiceway.queue import edits, prefixes, queries, transitions
from sluiceway.queue.edits import Among
from sluiceway.queue.queries import HAS_RUN, JobRow
from sluiceway.queue.unfinished import IS_RUNNING
from sluiceway.schemas import Json
from sluiceway.sql.database import LARGE, Database
from sluiceway.sql.rows import given_rows, rows

_UNFINISHED = jobs.c.finished_at.is_(None)
_TEXTS = ("request", "reply", "vectors")
# Each is spelt as a partial index is. Together they cover all jobs that have not succeeded.
_UNANSWERED: tuple[Among, ...] = (literal_column(UNSTARTED), IS_RUNNING, literal_column(TROUBLED))
_keys = given_rows(jobs.c.live_key)
_KEY_HOLDERS = select(
    *jobs.c["id", "live_key", "fingerprint", "finished_at", "error"],
    *jobs.c["account", "key", "source", "provider", "degraded"],
).join(_keys, jobs.c.live_key == _keys.c.live_key)
CANCEL_AT_ONCE = 1000


class Billed(NamedTuple):
    """The tokens that a run's answered jobs were billed for, retries included."""

    jobs: int
    estimated_input: int
    input: int
    output: int


class Tally(NamedTuple):
    unfinished: int
    running: int
    failed: int
    a_waiting_job: str | None


class RunFigures(NamedTuple):
    """A run's rows by their state. The other five add up to `rows`."""

    rows: int
    answered: int
    failed: int
    cancelled: int
    unfinished: int
    unsubmitted: int


def figures(db: Database, names: Sequence[str]) -> dict[str, RunFigures]:
    """Count the rows of those of these runs that came from a file or a frame.

    Each row counts once, however often it was asked. A row that shares an embedding job with
    others has that job's state.
    """
    totals = db.report(select(runs.c.name, runs.c.total_rows).where(runs.c.name.in_(names)))
    counts = Counter[tuple[str, str]]()
    for run, state, count in db.report(_rows_by_state([name for name, _ in totals])):
        counts[run, state] += count
    found = {}
    for name, total in totals:
        ended = [counts[name, each] for each in ("succeeded", "failed", "cancelled")]
        under_way = sum(counts[name, each] for each in ("queued", "waiting", "running"))
        found[name] = RunFigures._make((total, *ended, under_way, total - sum(ended) - under_way))
    return found


def _rows_by_state(names: Sequence[str]) -> Executable:
    """Select amounts by run and state, which add up to the number of rows in that state.

    Looking up the job of each row would take seconds. So every row first counts as succeeded. It is
    then moved to its own state if it has one, or to its job's if that job has not succeeded.
    """
    succeeded, is_theirs = literal("succeeded"), run_rows.c.run.in_(names)
    stored = select(run_rows.c.run, succeeded, func.count()).where(is_theirs)
    marked = select(*run_rows.c["run", "state"], func.count().label("size"))
    marked = marked.where(is_theirs, run_rows.c.state.is_not(None))
    # `coalesce` keeps the planner from using the index of all of a run's jobs.
    is_chosen = (func.coalesce(jobs.c.run, "").in_(names), jobs.c.state != "succeeded")
    its_rows = select(func.count()).where(
        run_rows.c.live_key == jobs.c.live_key, run_rows.c.state.is_(None)
    )
    others = union_all(
        marked.group_by(*run_rows.c["run", "state"]),
        *(
            select(jobs.c.run, jobs.c.state, its_rows.label("size")).where(among, *is_chosen)
            for among in _UNANSWERED
        ),
    ).cte()
    moved = cast(func.sum(others.c.size), BigInteger)
    return union_all(
        stored.group_by(run_rows.c.run),
        select(others.c.run, others.c.state, moved).group_by(others.c.run, others.c.state),
        select(others.c.run, succeeded, -moved).group_by(others.c.run),
    )


def tally(db: Database, run: str, since: float) -> Tally:
    """Count a run's jobs. A failure before `since` was retried, or its row is gone."""
    has_failed = jobs.c.error.is_not(None) & (jobs.c.finished_at >= since)
    query = select(
        func.count().filter(_UNFINISHED),
        func.count().filter(jobs.c.state == "running"),
        func.count().filter(has_failed, jobs.c.live_key.is_not(None)),
        func.min(jobs.c.id).filter(jobs.c.state == "waiting"),
    )
    return Tally(*db.report(query.where(*_rows_of(run)))[0])


def unfinished(db: Database, run: str) -> Iterator[list[JobRow]]:
    return queries.pages(db, *_rows_of(run), _UNFINISHED)


def current_jobs(db: Database, run: str, size: int, *among: Among) -> Iterator[list[JobRow]]:
    """The run's jobs with their texts, less those that were erased, replaced or asked again."""
    return queries.pages(db, *_is_current(run), *among, texts=_TEXTS, size=size)


def has_current_job(db: Database, run: str, *among: Among) -> bool:
    return bool(db.report(select(exists().where(*_is_current(run), *among)))[0][0])


def _is_current(run: str) -> tuple[Among, ...]:
    return HAS_RUN, jobs.c.run == run, jobs.c.request.is_not(None), queries.IS_CURRENT


def has_key_containing(db: Database, run: str, text: str) -> bool:
    found = exists().where(*_rows_of(run), jobs.c.key.contains(text, autoescape=True))
    return bool(db.report(select(found))[0][0])


def only_embeds(db: Database, run: str, key_prefix: str) -> bool:
    """Whether all the run's jobs are embedding jobs whose keys have this prefix."""
    is_other = ~func.coalesce(jobs.c.key, "").startswith(key_prefix) | ~queries.IS_EMBEDDING
    return not db.report(select(exists().where(HAS_RUN, jobs.c.run == run, is_other)))[0][0]


def key_holders(db: Database, live_keys: Iterable[str]) -> Sequence[JobRow]:
    with db.transaction(read_only=True) as connection:
        return connection.execute(_KEY_HOLDERS, rows({"live_key": k} for k in live_keys)).all()


def key_holders_with_texts(db: Database, live_keys: Iterable[str]) -> dict[str, JobRow]:
    """Return the jobs that hold these keys, with their requests and results, by their keys."""
    query = _KEY_HOLDERS.add_columns(*jobs.c["error_message", "cost", *_TEXTS])
    with db.transaction(read_only=True, size=LARGE) as connection:
        found = prefixes.read(connection, query, rows({"live_key": k} for k in set(live_keys)))
    return {job.live_key: job for job in found if job.request}


def release_keys(db: Database, job_ids: list[str]) -> int:
    """Let the same keys make new jobs, and return how many.

    Their rows are marked as unsubmitted, until they are stored again with their new jobs.
    """
    keys = select(jobs.c.live_key).where(jobs.c.id.in_(job_ids))
    its_rows = update(run_rows).where(run_rows.c.live_key.in_(keys), run_rows.c.state.is_(None))
    with db.transaction() as connection:
        connection.execute(its_rows.values(state="unsubmitted"))
        return edits.free_keys(connection, job_ids)


def set_deadline(db: Database, job_ids: list[str], deadline_at: float) -> None:
    with db.transaction() as connection:
        edits.set_deadline(connection, jobs.c.id.in_(job_ids), deadline_at)


def cancel_unstarted(db: Database, run: str) -> None:
    """Cancel the jobs that have made no call. One that starts meanwhile is spared."""
    unstarted = _UNFINISHED & jobs.c.lease.is_(None) & (jobs.c.attempts == 0)
    for page in queries.pages(db, *_rows_of(run), unstarted, size=CANCEL_AT_ONCE):
        among = unstarted & jobs.c.id.in_([job.id for job in page])
        with db.transaction() as connection:
            transitions.end(connection, among, db.now(), "cancelled", "its run was interrupted")


def billed_tokens(db: Database, run: str) -> Billed | None:
    by_job = (
        select(
            func.max(jobs.c.input_estimate).label("estimated"),
            func.sum(attempts.c.input_tokens).label("input"),
            func.sum(attempts.c.output_tokens).label("output"),
        )
        .join(attempts, attempts.c.job_id == jobs.c.id)
        .where(*_rows_of(run), jobs.c.source == "provider", attempts.c.billing == "billed")
        .where(jobs.c.live_key.is_not(None))
        .group_by(jobs.c.id)
        .subquery()
    )
    (sums,) = db.report(select(func.count(), *map(func.sum, by_job.c)))
    return Billed(*map(int, sums)) if sums[0] else None


def provider_changes(db: Database, run: str) -> list[tuple[float, Json]]:
    """Each change of the providers' settings during a run, with its time, oldest first.

    For calls from before the first record, the ledger knows only the models.
    """
    recorded = select(run_providers.c.since, run_providers.c.providers)
    is_known = run_providers.c.providers != "{}"
    recorded = recorded.where(run_providers.c.run == run, is_known).order_by(run_providers.c.since)
    called = select(attempts.c.provider, attempts.c.model).distinct()
    called = called.where(attempts.c.run != literal_column("''"), attempts.c.run == run)
    with db.transaction(read_only=True, bulk=True) as connection:
        changes = [(since, json.loads(text)) for since, text in connection.execute(recorded)]
        if changes:
            called = called.where(attempts.c.started_at < changes[0][0])
        before = {name: {"model": model} for name, model in connection.execute(called)}
    return [(0, before), *changes] if before else changes


def record_providers(db: Database, run: str, providers: Json) -> None:
    row = {"run": run, "since": db.now(), "providers": json.dumps(providers)}
    with db.transaction() as connection:
        connection.execute(run_providers.insert().values(row))


def unfinished_runs(db: Database, namespace: str) -> Sequence[str]:
    """The runs that the runner started, and that have unfinished jobs in this namespace."""
    has_jobs = exists().where(
        HAS_RUN, jobs.c.run == run_providers.c.run, jobs.c.namespace == namespace, _UNFINISHED
    )
    with db.transaction(read_only=True, bulk=True) as connection:
        return connection.scalars(select(run_providers.c.run).where(has_jobs).distinct()).all()


def adopt(db: Database, run: str, namespace: str) -> None:
    """Hand the run's unfinished jobs to the workers of this namespace."""
    edits.hand_over(db, and_(*_rows_of(run)), namespace)


def namespaces_gone_silent(db: Database) -> Sequence[str]:
    expired = select(jobs.c.namespace).where(jobs.c.lease_until < db.now()).distinct()
    with db.transaction(read_only=True) as connection:
        return connection.scalars(expired).all()


def _rows_of(run: str) -> tuple[ColumnElement[bool], ...]:
    return HAS_RUN, jobs.c.run == run, jobs.c.key.is_not(None)
