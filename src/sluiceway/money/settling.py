"""The end of an execution: one transaction records its call and stores the job's outcome."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import compress

from pydantic_core import to_json
from sqlalchemy import Connection

from sluiceway.calls.call import Fault, Response
from sluiceway.money import ledger
from sluiceway.money.budgets import Alert
from sluiceway.queue import edits, transitions
from sluiceway.queue.backlog import Message, Partition
from sluiceway.queue.job import ClaimedJob
from sluiceway.queue.outcomes import Done, Failed, Outcome, Requeue, Retry, Wait
from sluiceway.queue.transitions import Notify
from sluiceway.schemas import Json, Reply
from sluiceway.sql.database import Database

_UNSENT = Response("unsent", Fault("cancelled", "the job was cancelled before the call"))
_CUT_OFF = Response("uncertain", Fault("worker_lost", "the worker went silent during the call"))


@dataclass(frozen=True, slots=True)
class Settlement:
    """What to store for one job: its latest attempt, if it made one, and its outcome."""

    job: ClaimedJob
    record: ledger.AttemptRecord | None
    outcome: Outcome | None  # None: the job goes on, with another call.
    notify: Notify = Notify.BY_THIS_TASK
    # A job whose call outlasts its deadline is settled twice: its outcome first, then the call.
    call_runs_on: bool = False
    is_late: bool = False

    @property
    def size(self) -> int:
        """Roughly how many bytes it writes."""
        response = self.record and self.record.response
        size = _answer_size(response) + sum(map(len, response.vectors)) if response else 0
        if not isinstance(self.outcome, Done):
            return size + _json_size(self.job.retry_state.parts, self.job.retry_state.correction)
        reply = self.outcome.reply  # It may come from no call, or from many.
        vectors = reply.embedding.float32 if reply.embedding else b""
        return max(size, _answer_size(reply) + len(reply.reasoning or "") + len(vectors))


@dataclass
class Settled:
    stored: list[bool]  # False where the job had been cancelled or given to another worker.
    messages: list[Message] = field(default_factory=list)
    waiting: set[Partition] = field(default_factory=set)  # To announce to the dispatcher.
    alerts: list[Alert] = field(default_factory=list)


def settle(
    db: Database, settlements: Sequence[Settlement], lease_s: float, warn_at: Decimal
) -> Settled:
    """Store these outcomes and close their attempts in the ledger, in one transaction.

    The writer repeats a commit whose confirmation was lost. An answer that the first try stored
    still counts as stored, so that it reaches the cache and the jobs that wait for it.
    """
    with db.transaction() as connection:
        settled = settle_in(connection, db.now(), settlements, lease_s, warn_at)
        for index, each in enumerate(settlements):
            if not settled.stored[index] and isinstance(each.outcome, Done):
                settled.stored[index] = transitions.has_succeeded(connection, each.job)
        return settled


def settle_in(
    connection: Connection,
    now: float,
    settlements: Sequence[Settlement],
    lease_s: float,
    warn_at: Decimal,
) -> Settled:
    """Settle in the caller's transaction.

    An outcome is stored only if the job is unfinished and still under its lease. An attempt is
    closed either way, since its call may have been billed.
    """
    changes = [_change(each, now, lease_s) for each in settlements]
    written = transitions.store(connection, changes)
    settled = Settled([(each.job.id, each.job.executions) in written for each in settlements])
    kept = compress((each.outcome for each in settlements), settled.stored)
    edits.store_vectors(connection, (each.reply for each in kept if isinstance(each, Done)))

    refused: list[Json] = []
    late: list[Json] = []
    for each, row, stored in zip(settlements, changes, settled.stored, strict=True):
        if each.call_runs_on:
            continue
        if not stored:
            (late if each.is_late else refused).append(row)
        elif row.get("published_at"):
            settled.messages.append(Message(each.job.id, each.job.priority, now))
        elif row.get("position"):
            job = each.job
            settled.waiting.add(Partition.parse(row["backlog"], job.priority, job.request.account))
    records = [each.record for each in settlements if each.record]
    transitions.close_late_calls(connection, late)
    for cancelled in transitions.let_go(connection, refused, now):
        settled.messages.append(Message(cancelled.id, cancelled.priority, now))
        # Close any hold whose commit succeeded although the worker saw it fail.
        records.append(ledger.AttemptRecord(cancelled.id, cancelled.attempts + 1, _UNSENT))

    replies = {
        row["id"]: row["reply"] for row in compress(changes, settled.stored) if "reply" in row
    }
    settled.alerts = ledger.close(connection, records, warn_at, replies)
    return settled


def rescue(db: Database, namespace: str, warn_at: Decimal) -> Settled:
    """Take jobs back from silent workers, and record their open calls as uncertain."""
    with db.transaction() as connection:
        rescued = transitions.rescue(connection, namespace, now := db.now())
        records = [ledger.AttemptRecord(job.id, job.attempts, _CUT_OFF) for job in rescued]
        return Settled(
            [True] * len(rescued),
            [Message(job.id, job.priority, now) for job in rescued if job.published_at],
            {
                Partition.parse(job.backlog, job.priority, job.account)
                for job in rescued
                if not job.published_at
            },
            ledger.close(connection, records, warn_at),
        )


def _change(settlement: Settlement, now: float, lease_s: float) -> Json:
    job = settlement.job
    match settlement.outcome:
        case Done() | Failed() as outcome:
            row = transitions.finish(job, outcome, settlement.notify, now, lease_s)
            return row | {"lease_until": now + lease_s} if settlement.call_runs_on else row
        case Wait() as wait:
            return transitions.wait(job, wait)
        case Retry(delay):
            return transitions.back_off(job, now + delay)
        case Requeue():
            return transitions.requeue(job, now)
        case None:
            return transitions.keep_running(job, now + lease_s)


def _answer_size(answer: Response | Reply) -> int:
    return len(answer.text) + _json_size(answer.tool_calls, answer.logprobs)


def _json_size(*values: object) -> int:
    return sum(len(to_json(each)) for each in values if each)
