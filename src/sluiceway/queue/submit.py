"""Accepting jobs: store first, then publish."""

import json
import logging
import math
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from redis import RedisError
from uuid_utils import uuid7

from sluiceway.calls.quota import amounts
from sluiceway.calls.recovery import NEW
from sluiceway.config import Settings
from sluiceway.errors import InvalidRequest, SluicewayError
from sluiceway.queue import broker, enqueue, queries
from sluiceway.queue.backlog import Backlog, Partition, first_backlog
from sluiceway.queue.scheduler import HIGH
from sluiceway.queue.services import Services
from sluiceway.queue.sightings import SeenQuery
from sluiceway.requests import prefixes
from sluiceway.requests.bounds import MAX_REQUEST_BYTES
from sluiceway.requests.identity import fingerprint, may_share, name_within
from sluiceway.requests.kinds import kind_of
from sluiceway.requests.outline import MIN_BYTES, Outline, outline
from sluiceway.schemas import PRIORITIES, Json, Request

log = logging.getLogger(__name__)

CHUNK = 1000  # Jobs in one transaction.


class NewJob(NamedTuple):
    """A validated request with its Celery options, not yet stored."""

    request: Request
    id: str | None = None
    canvas: str | None = None
    starts_in: float | None = None
    expires_in: float | None = None
    retry_of: str | None = None
    trace: str | None = None  # From `current_trace`, if another thread will submit the job.


def submit(
    services: Services, new: Iterable[NewJob], *, replace: bool = False, bounded: bool = True
) -> list[str]:
    """Store these jobs, a chunk at a time, and return their ids.

    Those with a free slot are published at once, and the others wait in the backlog. `bounded`
    applies the limits on queues. It is off for a later step of a canvas, where no caller would see
    the refusal. If a later chunk fails, the error's `job_ids` has the jobs that were stored.
    """
    redis, limits = services.redis, services.settings if bounded else None
    job_ids: list[str] = []
    for chunk in _chunks(job_rows(services, new)):
        group_by_prefix(services, chunk)
        slots = take_slots(services, chunk)
        try:
            added = enqueue.add(services.db, chunk, slots, limits, replace)
        except SluicewayError as error:
            if job_ids:
                error.job_ids = job_ids
                error.add_note(f"The first {len(job_ids):,} jobs were stored: see `job_ids`.")
            raise
        broker.publish(redis, added.messages, added.waiting)
        if bounded and added.misused_ids:
            raise InvalidRequest(f"task_id: {added.misused_ids[0]!r} names a different request")
        job_ids += added.job_ids
    return job_ids


def store_delivered(services: Services, job: NewJob) -> str:
    """Store a job whose message a worker holds already."""
    # Its sender can read the result only from Redis. With a canvas, even an empty one, the job is
    # published however it ends, so a task always stores the result there.
    (row,) = job_rows(services, [job._replace(canvas=job.canvas or "{}")])
    return enqueue.add(services.db, [row], {enqueue.partition_of(row): 1}).job_ids[0]


def job_rows(services: Services, new: Iterable[NewJob], *, whole: bool = False) -> Iterator[Json]:
    """Build each job's row. `enqueue.add` fills in its state.

    Unless `whole`, a long conversation is taken out of the row, to be stored as its prefixes.
    """
    settings, created_at = services.settings, 0.0
    deadlines = {priority: settings.queues.of(priority).deadline for priority in PRIORITIES}
    trace = current_trace()
    for job in new:
        request = _with_replay_run(services, job.request)
        account, run, key, entity = request.account, request.run, request.key, request.entity
        created_at = max(services.db.now(), created_at + 1e-6)  # Arrival decides ties.
        lasts = request.deadline or deadlines[request.priority]
        if job.expires_in is not None:
            lasts = min(job.expires_in, lasts or job.expires_in)
        stored = _stored(request, whole)
        is_long = (stored.get("request_size") or len(stored["request"])) >= MIN_BYTES
        yield {
            "id": job.id or new_id(),
            "namespace": services.namespace,
            "priority": PRIORITIES.index(request.priority),
            "account": account,
            "api_key": request.api_key or "",
            "user": request.user or "",
            "run": run or "",
            "key": key,
            "entity": entity,
            "prompt_version": request.prompt_version,
            "route": request.route,
            **stored,
            "canvas": job.canvas,
            "trace": job.trace or trace,
            "fingerprint": fingerprint(request),
            "live_key": key and name_within(account, run, key),
            # An HTTP caller may name any entity, and must not write into that entity's history.
            "conversation": None
            if request.http_digest
            else entity and name_within(account, run, entity),
            "is_http": bool(request.http_digest),
            "replay": request.replay,
            "history": request.history,
            "retry_of": job.retry_of,
            "created_at": created_at,
            "turn_at": None,
            "prompt": _prompt_of(request, settings) if is_long else None,
            "may_share": is_long and settings.cache.enabled and may_share(request),
            # A replay gives what was recorded, however long that takes.
            "deadline_at": None if lasts is None or request.replay else created_at + lasts,
            "due_at": created_at + job.starts_in if job.starts_in and job.starts_in > 0 else None,
            "backlog": str(first_backlog(request, settings)),
            "input_estimate": kind_of(request).estimate(request, request.messages, NEW),
            "max_tokens": request.max_tokens,
            "has_fallback": request.fallback is not None,
            "is_transient": not settings.keeps_texts(account),
        }


def _stored(request: Request, whole: bool) -> Json:
    """The request as its row holds it, with the chains of prefixes that the row refers to."""
    if whole or not prefixes.is_long({"messages": request.messages, "params": request.params}):
        return {"request": request.stored_bytes()}
    others = request.model_dump(by_alias=True, exclude_defaults=True, exclude={"messages"})
    rest, chains = prefixes.split({"messages": request.messages} | others, request.account)
    size = len(rest) + sum(len(prefix.text) for chain in chains for prefix in chain)
    return {"request": rest, "request_size": size if chains else None, "chains": chains}


def current_trace() -> str | None:
    """The caller's OpenTelemetry span, as W3C headers in JSON. Baggage is left out."""
    if "opentelemetry.trace" not in sys.modules:  # Then there is no span, and nothing to import.
        return None
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers: Json = {}
    TraceContextTextMapPropagator().inject(headers)
    return json.dumps(headers) if headers else None


def new_id() -> str:
    """A UUID that begins with the time, so that new rows stay together in the indexes."""
    return str(uuid7())


def group_by_prefix(services: Services, rows: list[Json]) -> None:
    """Note these jobs' prompts, and put each job in line beside those that share its prefix."""
    if not (rows := [row for row in rows if row["prompt"]]):
        return
    known = SeenQuery(row["prompt"] for row in rows)
    with suppress(RedisError):  # The workers then note the prompts, as they come to them.
        seen = known.seen(services.redis.run(*known.reads))
        for row in rows:
            # A resumed row is the same job again, and identical jobs that may share make one call.
            tag = "shared" if row["may_share"] else row["live_key"] or row["id"]
            turn_at = seen.note(row["prompt"], tag, row["created_at"])
            if turn_at < row["created_at"] and row["priority"] != HIGH:
                row["turn_at"] = turn_at
        services.redis.run(*known.writes(seen))


def _prompt_of(request: Request, settings: Settings) -> Outline | None:
    """Outline the request's prompt, if it is whole already and may go to a prompt cache."""
    names = next(iter(settings.route(request.route) or ()), ())
    is_off = bool(names) and all(settings.providers[name].prompt_cache == "off" for name in names)
    is_live = not (request.replay or request.history or request.texts)
    return outline(request, request.messages) if is_live and not is_off else None


def take_slots(services: Services, rows: list[Json]) -> dict[Partition, int]:
    """Take free slots for these jobs, and return how many of each partition skip the backlog."""
    wanted: Counter[Partition] = Counter()
    bursts: dict[Backlog, float] = {}
    for row in (row for row in rows if not row["due_at"]):
        # Publish no more than the providers' burst: workers would send the rest to the backlog.
        backlog = (partition := enqueue.partition_of(row)).backlog
        if backlog not in bursts:
            bursts[backlog] = _burst_size(backlog, row, services.settings)
        if bursts[backlog] > 0:
            bursts[backlog] -= 1
            wanted[partition] += 1
    return broker.take_slots(services.redis, wanted) if wanted else {}


def _burst_size(backlog: Backlog, row: Json, settings: Settings) -> float:
    """How many jobs like this the backlog's providers take at once, as far as the settings tell."""
    total = 0.0
    for name in backlog.pool(settings.route, settings.providers):
        provider = settings.providers[name]
        taken = amounts(provider, row["input_estimate"], row["max_tokens"])
        per_minute = min(
            (getattr(provider, limit) or math.inf) / (n or 1) for limit, n in taken.items()
        )
        total += per_minute / 60 * provider.burst
    return total or math.inf


def _chunks(rows: Iterable[Json]) -> Iterator[list[Json]]:
    chunk: list[Json] = []
    size = 0
    for row in rows:
        chunk.append(row)
        size += row.get("request_size") or len(row["request"])
        if len(chunk) == CHUNK or size > MAX_REQUEST_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _with_replay_run(services: Services, request: Request) -> Request:
    """Put a replaying request in a new run: under the name given, unless that run exists."""
    recorded = request.replay or services.settings.replay
    if not recorded:
        return request
    with services.lock:
        if (run := services.replaying_runs.get((recorded, request.run))) is None:
            run = request.run or recorded
            if run == recorded or queries.run_exists(services.db, run):
                run = f"{run[:230]}-replay-{os.urandom(4).hex()}"
                log.info("Replaying %r as the run %r", recorded, run)
            services.replaying_runs[recorded, request.run] = run
    return request.model_copy(update={"replay": recorded, "run": run})
