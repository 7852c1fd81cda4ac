"""What one variant did for each row: its answer, and what that took in money and time.

Nothing here may flatter a variant. An answer from another model is no answer, a failed call still
costs money, and an answer from the cache has the cost and the latency of the call that made it.
"""

from collections import defaultdict
from typing import Literal, NamedTuple

from sqlalchemy import case, func, select

from sluiceway.errors import JobFailed
from sluiceway.models.tables import attempts, jobs
from sluiceway.queue.finished import JobResult
from sluiceway.queue.queries import HAS_RUN
from sluiceway.runs.comparing.labels import WHOLE_ANSWER
from sluiceway.schemas import Json, Reply
from sluiceway.sql.database import Database


class Outcome(NamedTuple):
    ending: Literal["called", "reused", "degraded", "failed"]
    answer: Json | None  # By property. None unless the variant's own model gave it.
    nano_usd: int | None  # None if the ledger has no record, as for a replay.
    latency_ms: int | None
    failed_before: bool  # An earlier time of the run asked for this row in vain.


class Variant(NamedTuple):
    name: str
    run: str
    outcomes: list[Outcome]


class JobCost(NamedTuple):
    calls: int = 0
    nano_usd: int = 0
    latency_ms: int = 0
    saved: int = 0  # What the call that made a cached answer cost.
    asked: tuple[str, ...] = ()  # The same for all the jobs of one row and request.


class Costs:
    """What each of a run's jobs took. Create it once the run has ended."""

    def __init__(self, db: Database, run: str) -> None:
        by_later_model = (
            jobs.c.degraded
            & (jobs.c.source == "provider")
            & (attempts.c.provider == jobs.c.provider)
        )
        cost = case((attempts.c.billing == "uncertain", attempts.c.hold), else_=attempts.c.cost)
        query = (
            select(
                *jobs.c["id", "account", "key", "fingerprint", "state", "degraded", "saved"],
                func.count(attempts.c.number).label("calls"),
                func.coalesce(func.sum(cost), 0).label("nano_usd"),
                func.coalesce(func.sum(attempts.c.latency_ms), 0).label("latency_ms"),
            )
            .outerjoin(attempts, (attempts.c.job_id == jobs.c.id) & ~by_later_model)
            .where(HAS_RUN, jobs.c.run == run)
            .group_by(jobs.c.id)
        )
        self._jobs: dict[str, JobCost] = {}
        # What each job that gave its row no answer cost, by what it asked and then by its id.
        self._in_vain: defaultdict[tuple[str, ...], dict[str, int]] = defaultdict(dict)
        for job in db.report(query):
            asked, spent = (job.account, job.key or job.id, job.fingerprint), int(job.nano_usd)
            self._jobs[job.id] = JobCost(job.calls, spent, int(job.latency_ms), job.saved, asked)
            if job.calls and (job.state == "failed" or job.degraded):
                self._in_vain[asked][job.id] = spent

    def other_failures(self) -> list[int]:
        """Return the cost of each failed job that `outcome` has not counted."""
        return [spent for tries in self._in_vain.values() for spent in tries.values()]

    def outcome(self, result: JobResult) -> Outcome:
        """Return a row's outcome, with the cost of its earlier jobs. Call it once a row."""
        job = self._jobs.get(result.job_id, JobCost())
        earlier = self._in_vain.pop(job.asked, {})
        earlier.pop(result.job_id, None)
        spent, failed_before = job.nano_usd + sum(earlier.values()), bool(earlier)
        if isinstance(result, JobFailed):  # A validator may have refused a cached answer.
            return Outcome("failed", None, spent + job.saved, None, failed_before)
        if result.degraded:
            return Outcome("degraded", None, spent, None, failed_before)
        answer, was_called = _properties(result), result.source == "provider" and job.calls > 0
        is_priced = was_called or result.source in ("cache", "shared")
        latency_ms = job.latency_ms + (0 if was_called else result.latency_ms)
        return Outcome(
            "called" if was_called else "reused",
            answer,
            spent + job.saved if is_priced else None,
            None if result.batched else latency_ms,
            failed_before,
        )


def _properties(reply: Reply) -> Json:
    if isinstance(reply.data, dict):
        return reply.data
    calls = [call.get("function") for call in reply.tool_calls]  # Their ids always differ.
    return {WHOLE_ANSWER: (calls or reply.text) if reply.data is None else reply.data}
