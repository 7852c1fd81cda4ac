"""Answering a job from a recorded run, with no call."""

from sluiceway.errors import JobFailed, Kind
from sluiceway.features.replay import recordings
from sluiceway.features.replay.difference import difference
from sluiceway.queue import queries
from sluiceway.queue.finished import result_of
from sluiceway.queue.job import ClaimedJob
from sluiceway.queue.outcomes import Done, Failed
from sluiceway.requests.replies import reissue
from sluiceway.schemas import Request
from sluiceway.sql.database import Database
from sluiceway.worker.execution import Execution
from sluiceway.worker.feature import Feature


class Replay(Feature):
    async def check(self, execution: Execution) -> Done | Failed | None:
        job = execution.job
        if not (run := job.request.replay):
            return None
        return await self.parts.writer.in_thread(lambda: _replay(self.services.db, job, run))


def _replay(db: Database, job: ClaimedJob, run: str) -> Done | Failed:
    """Return the outcome that the same request had in a recorded run."""
    request = job.request
    about = f" for {request.entity!r}" if request.entity else ""
    if request.key:
        call = f"the key {request.key!r}{about}"
        recorded = recordings.by_key(db, run, request.account, request.key)
    else:
        occurrence = job.occurrence or 0
        call = f"occurrence {occurrence + 1} of this request{about}"
        same = (run, job.fingerprint, request.account, request.entity)
        recorded = recordings.by_occurrence(db, *same, occurrence)

    def failed(kind: Kind, message: str, provider: str | None = None) -> Failed:
        return Failed(JobFailed(message, kind, job.id, provider))

    if recorded is None and not queries.run_exists(db, run):
        return failed("replay_miss", f"there is no run {run!r}, so no outcome for {call}")
    if recorded is None or not recorded.finished_at or not recorded.request:
        return failed("replay_miss", f"the run {run!r} has no outcome for {call}")
    then = Request.model_validate_json(recorded.request)
    if then.entity != request.entity and (then.history or request.history):
        return failed("replay_mismatch", f"{call} was for another entity in the run {run!r}")
    if recorded.fingerprint != job.fingerprint:
        changes = difference(then, request)
        return failed(
            "replay_mismatch", f"{call} was another request in the run {run!r}:\n{changes}"
        )
    result = result_of(recorded)
    if isinstance(result, JobFailed):
        return failed(result.kind, result.message, result.provider)
    return Done(reissue(result, "replay", job.id, attempts=0, cost=0))
