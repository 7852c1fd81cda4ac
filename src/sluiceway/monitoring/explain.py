"""One job as its caller sees it: its state, and why it waits and for roughly how much longer."""

import json
import shlex
from collections.abc import Sequence
from contextlib import suppress

from redis import RedisError

from sluiceway.calls.recovery import NOT_CALLED
from sluiceway.queue import overrides, queries, roster, unfinished
from sluiceway.queue.backlog import Partition
from sluiceway.queue.fleet import Fleet
from sluiceway.queue.gate import NO_WORKER, Gates, Snapshot
from sluiceway.queue.queries import JobRow
from sluiceway.queue.services import Services, run_namespace
from sluiceway.queue.unfinished import JobGroup
from sluiceway.schemas import PRIORITIES, Attempt, JobInfo, Json, Reply, Waiting
from sluiceway.wiring import GATES

OWN_ERRORS = ("budget", "deadline", "worker_lost", "shed", "cancelled")


def describe(services: Services, job_id: str) -> JobInfo:
    row = queries.one(services.db, job_id, "request", for_info=True)
    metadata = json.loads(row.request or "{}").get("metadata", {})
    waiting = _waiting(services, row) if row.state in ("queued", "waiting") else None
    return queries.info(row).model_copy(update={"metadata": metadata, "waiting": waiting})


def texts(services: Services, job_id: str) -> Json:
    row = queries.one(services.db, job_id, "request", "reply")
    reply = Reply.model_validate_json(row.reply).model_dump(mode="json") if row.reply else None
    return {"request": json.loads(row.request or "null"), "reply": reply}


def without_provider_errors(
    job: JobInfo, attempts: Sequence[Attempt]
) -> tuple[JobInfo, list[Attempt]]:
    """Remove the error messages that we did not write ourselves, since they may quote the texts."""
    calls = [each.model_copy(update={"error_message": _own_error(each)}) for each in attempts]
    ours = [NOT_CALLED.format(cause=job.error), *filter(None, (c.error_message for c in calls))]
    is_ours = job.error in OWN_ERRORS or job.error_message in [f"{job.provider}: {m}" for m in ours]
    return job if is_ours else job.model_copy(update={"error_message": None}), calls


def _own_error(attempt: Attempt) -> str | None:
    """The call's error message if no connection was made, so that it can quote nothing."""
    is_ours = attempt.error == "network" and attempt.billing == "unsent" and not attempt.batch
    return attempt.error_message if is_ours else None


def _waiting(services: Services, row: JobRow) -> Waiting:
    """Ask the gates about this job, taking the jobs ahead of it to be as large as it is."""
    partition, ahead = Partition.parse(row.backlog, row.priority, row.account), None
    stage = "queued" if row.state == "queued" else row.waiting_for
    if row.position is not None:
        stage, ahead = (
            "backlog",
            unfinished.count_ahead(services.db, row.namespace, partition, row.position),
        )
    count, size = (ahead or 0) + 1, (row.input_estimate, row.input_estimate, row.max_tokens)
    group = JobGroup(
        row.namespace,
        *partition,
        row.route,
        stage,
        count,
        row.created_at,
        row.due_at,
        row.due_at,
        *size,
    )
    snapshot = _snapshot(services, group)
    found = Gates(GATES, snapshot).explain(group)

    reason, message = found.reason, f"It is waiting for {found.in_full or found.words}."
    is_elsewhere = row.namespace != services.namespace
    if stage == "backlog" and (found is NO_WORKER or is_elsewhere):
        reason = row.waiting_for  # What it was waiting for when a worker last had it.
    if row.namespace and is_elsewhere:  # Its worker is on a Redis of its own.
        is_a_runs = row.namespace == run_namespace(row.run)
        owner = f"sluiceway run FILE --run {shlex.quote(row.run)}" if is_a_runs else "local()"
        message += f" Only `{owner}` works on it."
    elif not snapshot.workers_for(row.priority, row.route):
        message += f" No worker is taking {PRIORITIES[row.priority]} jobs of its route."
    seconds = count / found.jobs_a_second if found.jobs_a_second else found.seconds
    return Waiting(
        reason=reason, message=message, ahead=ahead, seconds=seconds and round(seconds, 1)
    )


def _snapshot(services: Services, group: JobGroup) -> Snapshot:
    db, fleet = services.db, None
    if services.has_redis:
        with suppress(RedisError):
            fleet = Fleet(roster.alive(services.redis, db.now()))
    running = [
        each for each in unfinished.running_groups(db) if each.namespace == services.namespace
    ]
    return Snapshot(
        services,
        db.now(),
        fleet or Fleet([]),
        overrides.controls(db),
        [group.backlog],
        groups=[group, *running],
        has_redis=fleet is not None,
    )
