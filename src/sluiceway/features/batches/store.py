"""Provider batches in SQL: the jobs that wait for one, the batches, and their open lines.

A line is an attempt in the ledger, and its job waits meanwhile with no lease. Each write here
leases jobs for one transaction only, and goes through the ledger and settlement of a live call.
So a crash leaves every job either before a step or after it.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    and_,
    case,
    cast,
    delete,
    exists,
    func,
    insert,
    literal,
    select,
    tuple_,
    update,
)

from sluiceway.config import Settings
from sluiceway.features.batches.rules import (
    SENDS_LIVE,
    BatchState,
    BudgetShare,
    Cohort,
    Ending,
    Fit,
    Withdrawal,
    batch_backlog,
)
from sluiceway.models import attempts, batch_lines, batches, jobs
from sluiceway.money import counters, ledger, settling, texts
from sluiceway.money.budgets import Alert, BudgetKey, Payer
from sluiceway.money.ledger import Hold, Reservation
from sluiceway.money.settling import Settled, Settlement
from sluiceway.queue import edits, overrides, prefixes, transitions
from sluiceway.queue.backlog import Backlog
from sluiceway.queue.job import CLAIMED_COLUMNS, ClaimedJob, job_of, load_request
from sluiceway.queue.queries import HAS_RUN
from sluiceway.queue.unfinished import in_backlog
from sluiceway.sql.database import LARGE, Database
from sluiceway.sql.rows import given_rows, ids, insert_rows, rows
from sluiceway.units import day_of

DAY_S = 86_400


@dataclass(frozen=True)
class Batch:
    """A row of the table `batches`."""

    id: str
    namespace: str
    provider: str
    model: str
    packed_with: str
    state: BatchState
    created_at: float
    deadline_at: float | None
    lines: int
    done: int
    input_tokens: int
    output_tokens: int
    enqueued_tokens: int
    provider_id: str | None
    sent_at: float | None
    withdrawn_at: float | None
    withdrawn_for: Withdrawal | None
    ending: Ending | None
    error: str | None
    error_kind: str | None
    error_since: float | None
    ended_at: float | None

    @property
    def is_one_line_too_large(self) -> bool:
        """Whether it was refused though it could not be smaller, and had the quota to itself."""
        is_alone = self.lines == 1 and self.enqueued_tokens <= self.input_tokens
        return self.ending == "too_large" and is_alone

    @property
    def sends_jobs_live(self) -> bool:
        """Whether its unanswered jobs go live, instead of into the provider's next batch."""
        has_failed = self.ending in ("refused", "lost") or self.is_one_line_too_large
        return has_failed or self.withdrawn_for in SENDS_LIVE

    def age(self, now: float) -> float:
        """Seconds since the provider was asked to create it, or else since it was packed."""
        return now - (self.sent_at or self.created_at)

    def is_unreadable(self, now: float, poll_s: float) -> bool:
        """Whether the provider may have it, and has failed to say how it stands for two polls."""
        is_failing = self.error_since is not None and now - self.error_since >= 2 * poll_s
        return is_failing and self.state in ("sending", "running")

    @property
    def backlog(self) -> Backlog:
        return batch_backlog(self.provider, self.id)


@dataclass(frozen=True)
class Line:
    """A job's place in a batch. Identical jobs share a position, and only the first pays."""

    position: int
    job: ClaimedJob
    number: int | None  # Of the job's attempt, if it has one.
    body: str | None  # As it was sent, unless it has been erased.
    hold: int
    is_waiting: bool  # The job has neither ended nor is with a worker.


_ids = given_rows(jobs.c.id)
_payer = jobs.c[Payer._fields]
_is_idle = jobs.c.lease.is_(None) & jobs.c.finished_at.is_(None)
_LINE = ("batch", "position", "job_id", "number", "size")
_positions = given_rows(batch_lines.c.batch, batch_lines.c.position)
_is_open = batches.c.ended_at.is_(None)
_SIZE = prefixes.REQUEST_SIZE.label("size")
_HAS_BATCH = attempts.c.batch.is_not(None)


# The jobs that wait for a batch


def has_work(db: Database, namespace: str, provider: str) -> bool:
    has_open = exists().where(_is_open, _of(namespace), batches.c.provider == provider)
    waiting = select(jobs.c.id).where(*in_backlog(namespace, batch_backlog(provider)))
    first = waiting.order_by(jobs.c.priority, jobs.c.position).limit(1).scalar_subquery()
    return bool(db.execute(select(has_open | first.is_not(None)))[0][0])


def waiting(db: Database, namespace: str, provider: str, grain: float, cap: int) -> list[Cohort]:
    """The jobs that wait for a batch, in groups whose deadlines lie within `grain` seconds."""
    query = select(
        func.min(jobs.c.deadline_at),
        func.max(jobs.c.deadline_at),
        func.count(),
        _sum(jobs.c.input_estimate),
        _sum(func.coalesce(jobs.c.max_tokens, cap)),
    ).where(*in_backlog(namespace, batch_backlog(provider)))
    found = db.report(query.group_by(func.floor(func.coalesce(jobs.c.deadline_at, 0) / grain)))
    return [Cohort(first or math.inf, last or math.inf, *sums) for first, last, *sums in found]


def in_fair_order(
    db: Database,
    namespace: str,
    provider: str,
    cohort: Cohort,
    weights: Mapping[str, float],
    skipped: Iterable[Payer],
    most: int,
) -> Sequence[Any]:
    """The cohort's jobs by priority, and then going round the accounts by tokens and weight.

    `weights` has "*" for the other accounts. An account of weight 0 is left out, as are the
    jobs of the `skipped` payers.
    """
    weight = case(dict(weights), value=jobs.c.account, else_=literal(weights["*"]))
    tokens_so_far = func.sum(jobs.c.input_estimate + 1).over(
        partition_by=(jobs.c.priority, jobs.c.account), order_by=(jobs.c.position, jobs.c.id)
    )
    deadline = func.coalesce(jobs.c.deadline_at, math.inf)
    query = (
        select(jobs.c.id, *_payer, _SIZE)
        .where(*in_backlog(namespace, batch_backlog(provider)), weight > 0)
        .where(deadline.between(cohort.first, cohort.last))
        .where(tuple_(*_payer).not_in(select(given_rows(*_payer))))
        .order_by(jobs.c.priority, tokens_so_far / weight, jobs.c.position)
    )
    return db.report(query.limit(most), rows(payer._asdict() for payer in skipped))


def due_in(
    db: Database, namespace: str, backlog: Backlog, due_by: float, most: int
) -> Sequence[Any]:
    """Jobs of a backlog whose deadline is no later than `due_by`. No deadline is infinity."""
    query = select(jobs.c.id, _SIZE).where(
        *in_backlog(namespace, backlog), func.coalesce(jobs.c.deadline_at, math.inf) <= due_by
    )
    return db.report(query.order_by(jobs.c.priority, jobs.c.position).limit(most))


def read_jobs(
    db: Database, job_ids: Sequence[str], backlog: Backlog, lease: str
) -> list[ClaimedJob]:
    """Those of these jobs that are still in the backlog, in order, as if claimed with `lease`."""
    query = select(*CLAIMED_COLUMNS, jobs.c.position).join(_ids, jobs.c.id == _ids.c.id)
    with db.transaction(read_only=True, size=LARGE) as connection:
        found = connection.execute(query, ids(job_ids)).all()
    there = {
        row.id: row for row in found if row.position is not None and row.backlog == str(backlog)
    }
    return [_job(db, there[each], lease) for each in job_ids if each in there]


def call_seconds(db: Database, provider: str) -> float | None:
    """How long the provider's latest live calls took, on average."""
    latest = (
        select(attempts.c.latency_ms)
        .where(attempts.c.started_at > db.now() - DAY_S, attempts.c.provider == provider)
        .where(attempts.c.billing == "billed", attempts.c.batch.is_(None))
        .order_by(attempts.c.started_at.desc())
        .limit(100)
    )
    mean = db.report(select(func.avg(latest.subquery().c.latency_ms)))[0][0]
    return None if mean is None else float(mean) / 1000


# Batches


def create(
    db: Database, batch_id: str, namespace: str, provider: str, model: str, packed_with: str
) -> None:
    row = {"id": batch_id, "namespace": namespace, "provider": provider, "model": model}
    row["packed_with"] = packed_with
    with db.transaction() as connection:
        connection.execute(insert(batches).values(**row, state="packing", created_at=db.now()))


def get(db: Database, batch_id: str) -> Batch | None:
    found = _read(db, select(batches).where(batches.c.id == batch_id))
    return found[0] if found else None


def open_batches(db: Database, namespace: str, provider: str) -> list[Batch]:
    return [batch for batch in open_in(db, namespace) if batch.provider == provider]


def recent(db: Database, provider: str) -> list[Batch]:
    """The provider's batches of the last two days, in every namespace, oldest first."""
    query = select(batches).where(
        batches.c.created_at > db.now() - 2 * DAY_S, batches.c.provider == provider
    )
    return _read(db, query.order_by(batches.c.created_at))


def change(db: Database, batch_id: str, was: BatchState, /, **values: Any) -> bool:
    """Change a batch if it is still in that state. Of two workers, only one takes each step."""
    changing = update(batches).where(batches.c.id == batch_id, batches.c.state == was)
    with db.transaction() as connection:
        return connection.execute(changing.values(values)).rowcount > 0


def withdraw(db: Database, batch_id: str, reason: Withdrawal) -> None:
    """Mark a batch for cancelling. A reason that sends its jobs live replaces any other."""
    marking = update(batches).where(batches.c.id == batch_id)
    if reason not in SENDS_LIVE:
        marking = marking.where(batches.c.withdrawn_at.is_(None))
    with db.transaction() as connection:
        connection.execute(marking.values(withdrawn_at=db.now(), withdrawn_for=reason))


def resume_run(db: Database, run: str, namespace: str) -> None:
    """Hand a resumed run's open batches to this namespace, with its jobs' new deadlines.

    A job whose deadline passed in the meantime loses it, or it would fail of it before its answer,
    which may be paid for, could be read.
    """
    lines = exists().where(_HAS_BATCH, attempts.c.batch == batches.c.id)
    with_the_run = (_is_open, lines.where(attempts.c.run == run))
    for batch in _read(db, select(batches).where(*with_the_run)):
        its_jobs, this = in_backlog(namespace, batch.backlog), batches.c.id == batch.id
        with db.transaction(bulk=True) as connection:
            _lock(connection, batch.id)
            lapsed = and_(*its_jobs, jobs.c.run == run, jobs.c.deadline_at <= db.now())
            edits.set_deadline(connection, lapsed, None)
            is_its_own = ~lines.where(attempts.c.run != run)
            connection.execute(update(batches).where(this, is_its_own).values(namespace=namespace))
            earliest = select(func.min(jobs.c.deadline_at)).where(*its_jobs).scalar_subquery()
            connection.execute(
                update(batches).where(this, _of(namespace)).values(deadline_at=earliest)
            )


def open_in(db: Database, namespace: str) -> list[Batch]:
    return _read(db, select(batches).where(_is_open, _of(namespace)))


def has_whole_run(db: Database, run: str) -> bool:
    """Whether the run has unfinished jobs, and each is in a batch that its provider has."""
    running = _read(db, select(batches).where(_is_open, batches.c.state == "running"))
    unfinished = exists().where(HAS_RUN, jobs.c.run == run, jobs.c.finished_at.is_(None))
    elsewhere = unfinished.where(jobs.c.backlog.not_in([str(batch.backlog) for batch in running]))
    return bool(running and db.report(select(unfinished & ~elsewhere))[0][0])


def count_erased(db: Database) -> int:
    """How many batches with an erased text have yet to be deleted at their provider."""
    erased = func.coalesce(attempts.c.request, "null") == "null"
    has_erased = exists().where(_HAS_BATCH, attempts.c.batch == batches.c.id, erased)
    return len(_read(db, select(batches).where(_is_open, has_erased)))


def reason_not_to_send(db: Database, batch: Batch) -> Withdrawal | None:
    """Whether its provider or one of its accounts is paused, or one of its jobs has ended."""
    controls = overrides.controls(db)
    is_paused = jobs.c.account.in_(controls.paused_accounts)
    query = select(func.count().filter(is_paused), func.count(jobs.c.finished_at))
    query = query.where(batch_lines.c.batch == batch.id, jobs.c.id == batch_lines.c.job_id)
    paused, ended = db.report(query)[0]
    if paused or batch.provider in controls.paused_providers:
        return "paused"
    return "cancelled" if ended else None


def first_unsent_at(db: Database, batch: Batch) -> float | None:
    """When its provider first failed to create an earlier batch that held any of these jobs."""
    its_jobs = select(batch_lines.c.job_id).where(batch_lines.c.batch == batch.id)
    earlier = select(attempts.c.batch).where(attempts.c.job_id.in_(its_jobs))
    query = select(func.min(batches.c.sent_at)).where(
        batches.c.id.in_(earlier),
        batches.c.provider == batch.provider,
        batches.c.ending == "unsent",
        batches.c.withdrawn_at.is_(None),
    )
    first: float | None = db.report(query)[0][0]
    return first


def size_of(db: Database, batch_id: str) -> int:
    """The bytes of the requests of its open lines."""
    query = select(_sum(batch_lines.c.size)).where(batch_lines.c.batch == batch_id)
    return int(db.report(query)[0][0])


def restate_costs(db: Database, batch_id: str) -> bool:
    """Give the jobs of billed lines their cost in the ledger. False while one is still running.

    A worker that is making a job's live call just as its line is recorded stores a cost that lacks
    the line's.
    """
    billed = select(attempts.c.job_id).where(attempts.c.batch == batch_id, attempts.c.cost > 0)
    recorded = select(_sum(attempts.c.cost)).where(attempts.c.job_id == jobs.c.id).scalar_subquery()
    among, is_free, is_wrong = (
        jobs.c.id.in_(billed),
        jobs.c.lease.is_(None),
        jobs.c.cost != recorded,
    )
    with db.transaction(bulk=True) as connection:
        edits.set_cost(connection, among & is_free & is_wrong, recorded)
        return not connection.scalar(select(jobs.c.id).where(among, ~is_free | is_wrong).limit(1))


def end(db: Database, batch_id: str) -> None:
    """Note that nothing is left to do. A batch that never had a line is forgotten."""
    with db.transaction() as connection:
        connection.execute(delete(batches).where(batches.c.id == batch_id, batches.c.lines == 0))
        ending = update(batches).where(batches.c.id == batch_id)
        connection.execute(ending.values(state="ended", ended_at=db.now()))


def overview(db: Database, ended: int = 0) -> list[tuple[Batch, dict[str, int]]]:
    """Every open batch and the latest `ended` ones, newest first, each with its ledger's sums."""
    newest = batches.c.created_at.desc()
    latest = select(batches.c.id).where(~_is_open).order_by(newest).limit(ended).subquery()
    # In one statement, or a batch that ended between two would be listed twice.
    wanted = batches.c.id.in_(select(batches.c.id).where(_is_open).union_all(select(latest)))
    found = _read(db, select(batches).where(wanted).order_by(~_is_open, newest))
    sums = {
        "answered": func.count().filter(attempts.c.billing == "billed", attempts.c.error.is_(None)),
        "held": _sum(case((attempts.c.billing == "held", attempts.c.hold))),
        "uncertain": _sum(case((attempts.c.billing == "uncertain", attempts.c.hold))),
        "cost": _sum(attempts.c.cost),
        "discount": _sum(attempts.c.discount),
    }
    query = select(attempts.c.batch, *sums.values()).group_by(attempts.c.batch)
    among = attempts.c.batch.in_([each.id for each in found])
    totals = {row[0]: row[1:] for row in db.report(query.where(_HAS_BATCH, among))}
    return [
        (each, dict(zip(sums, totals[each.id], strict=True))) for each in found if each.id in totals
    ]


# Lines


def add_lines(
    db: Database,
    batch_id: str,
    lines: Sequence[tuple[int, ClaimedJob, Hold | None]],
    default_cap: int,
    settings: Settings,
) -> tuple[list[Fit | None], list[Alert]]:
    """Hold each line's money and move its job into the batch. None for a job that has gone.

    A job with no hold shares the answer of another line at its position.
    """
    with db.transaction(bulk=True) as connection:
        db.lock(connection, "batch shares")  # Another provider's batches draw on the same budgets.
        batch = _lock(connection, batch_id)
        if not batch or batch.state != "packing":
            return [None] * len(lines), []
        ours, now = transitions.borrow(connection, [job for _, job, _ in lines]), db.now()
        holds = [hold for _, job, hold in lines if hold and job.id in ours]
        fits: dict[str, Fit] = dict.fromkeys(ours, "yes")
        fits |= _fit_shares(connection, now, holds, settings)
        holds = [hold for hold in holds if fits[hold.job_id] == "yes"]
        answers, alerts = ledger.hold_in(connection, now, holds, settings.budget)
        for each, answer in zip(holds, answers, strict=True):
            fits[each.job_id] = "yes" if answer is Reservation.GRANTED else "later"

        moves, added, paid, deadlines = [], [], [], [batch.deadline_at]
        for position, job, hold in (line for line in lines if line[1].id in ours):
            moves.append(job)
            if fits[job.id] == "yes":
                moves[-1] = replace(job, backlog=batch.backlog, attempts=job.attempts + bool(hold))
                number, size = (hold.number, hold.size) if hold else (None, 0)
                line = (batch.id, position, job.id, number, size)
                added.append(dict(zip(_LINE, line, strict=True)))
                paid += [job] if hold else []
                deadlines.append(job.deadline_at)
        transitions.give_back(connection, moves)
        connection.execute(insert_rows(connection.dialect.name, batch_lines, _LINE), rows(added))
        connection.execute(
            update(batches)
            .where(batches.c.id == batch.id)
            .values(
                lines=batches.c.lines + len(paid),
                input_tokens=batches.c.input_tokens + sum(job.input_estimate for job in paid),
                output_tokens=batches.c.output_tokens
                + sum(job.request.max_tokens or default_cap for job in paid),
                deadline_at=min(filter(None, deadlines), default=None),
            )
        )
    return [fits.get(job.id) for _, job, _ in lines], alerts


def _fit_shares(
    connection: Connection, now: float, holds: Sequence[Hold], settings: Settings
) -> dict[str, Fit]:
    day = day_of(now, settings.budget.timezone)
    keys = {h.job_id: Payer.of(h.request).budgets(day) for h in holds}
    wanted = list({key for own in keys.values() for key in own})
    states = dict(zip(wanted, counters.read_in(connection, wanted, settings.budget), strict=True))

    def fit(held: Counter[BudgetKey]) -> dict[str, Fit]:
        share = BudgetShare(held, settings.batches.max_share)
        return {h.job_id: share.take([states[k] for k in keys[h.job_id]], h.amount) for h in holds}

    # The counters include live calls. The lines alone are slow to add up, and seldom needed.
    fits = fit(Counter({key: state.held for key, state in states.items()}))
    return fit(_held(connection)) if "later" in fits.values() else fits


def _held(connection: Connection) -> Counter[BudgetKey]:
    """What all batches hold of each budget."""
    names = attempts.c[*Payer._fields, "day"]
    query = select(*names, _sum(attempts.c.hold)).where(_HAS_BATCH, attempts.c.billing == "held")
    query = query.where(attempts.c.batch.in_(select(batches.c.id).where(_is_open)))
    sums: Counter[BudgetKey] = Counter()
    for row in connection.execute(query.group_by(*names)):
        sums.update(dict.fromkeys(Payer.of(row).budgets(row.day), row[-1]))
    return sums


def open_lines(
    db: Database, batch_id: str, among: Collection[int] | None, most: int | None = None
) -> Sequence[Any]:
    """The positions that have not been settled, each with the size of its request."""
    position = batch_lines.c.position
    query = select(position, _sum(batch_lines.c.size).label("size"))
    query = query.where(batch_lines.c.batch == batch_id).group_by(position).order_by(position)
    if among is not None:
        query = query.where(position.in_(list(among)))
    with db.transaction(read_only=True) as connection:
        return connection.execute(query.limit(most)).all()


def read_lines(db: Database, batch_id: str, positions: Collection[int], lease: str) -> list[Line]:
    """The lines at these positions that have not been settled. At each, the payer comes first."""
    is_wanted = (batch_lines.c.batch == _positions.c.batch) & (
        batch_lines.c.position == _positions.c.position
    )
    its_attempt = (attempts.c.job_id == batch_lines.c.job_id) & (
        attempts.c.number == batch_lines.c.number
    )
    query = (
        select(*CLAIMED_COLUMNS, batch_lines.c.position, batch_lines.c.number)
        .add_columns(attempts.c.request.label("body"), attempts.c.hold, _is_idle.label("is_idle"))
        .select_from(_positions)
        .join(batch_lines, is_wanted)
        .join(jobs, jobs.c.id == batch_lines.c.job_id)
        .outerjoin(attempts, its_attempt)
    )
    wanted = rows({"batch": batch_id, "position": each} for each in positions)
    with db.transaction(read_only=True, size=LARGE) as connection:
        found = prefixes.read(connection, query, wanted, ["body"])
    lines = []
    for row in sorted(found, key=lambda row: row.number is None):
        job = _job(db, row, lease)
        body = row.body and texts.restore(row.body, job.request.stored_json())
        lines.append(Line(row.position, job, row.number, body, row.hold or 0, bool(row.is_idle)))
    return lines


def settle(
    db: Database,
    settlements: Sequence[Settlement],
    warn_at: Decimal,
    batch_id: str | None = None,
    positions: Collection[int] = (),
) -> Settled | None:
    """Close the lines at these positions, and store the outcomes of the jobs that still wait.

    A settlement with no outcome only records its line. Return None, and change nothing, if another
    worker has closed one of the lines.
    """
    with db.transaction() as connection:
        if batch_id:
            _lock(connection, batch_id)
            at = (batch_lines.c.batch == batch_id, batch_lines.c.position.in_(positions))
            if connection.scalar(select(func.count()).where(*at)) != len(settlements):
                return None
            connection.execute(delete(batch_lines).where(*at))
        ours = transitions.borrow(connection, [each.job for each in settlements if each.outcome])
        # The line of a job that was cancelled, or went live, is part of its cost all the same.
        late = [each.record for each in settlements if each.record and each.job.id not in ours]
        edits.add_costs(connection, {each.job_id: each.cost for each in late if each.cost})
        return settling.settle_in(connection, db.now(), settlements, 0, warn_at)


def _of(namespace: str) -> ColumnElement[bool]:
    return batches.c.namespace == namespace


def _sum(amount: ColumnElement[Any]) -> ColumnElement[int]:
    return cast(func.coalesce(func.sum(amount), 0), BigInteger)


def _read(db: Database, query: Any) -> list[Batch]:
    return [Batch(*row) for row in db.report(query)]


def _lock(connection: Connection, batch_id: str) -> Batch | None:
    row = connection.execute(
        select(batches).where(batches.c.id == batch_id).with_for_update()
    ).first()
    return Batch(*row) if row else None


def _job(db: Database, row: Any, lease: str) -> ClaimedJob:
    job = job_of(row)
    job.lease = lease
    if job.unloaded_bytes:
        load_request(db, job)
    return job
