"""Replies for jobs that were answered without a provider call of their own."""

import json

from sluiceway.errors import Kind
from sluiceway.schemas import Reply, Request, Source
from sluiceway.units import to_usd


def fallback_reply(job_id: str, request: Request, cause: Kind | None = None) -> Reply:
    """Make a degraded reply from the request's `fallback`."""
    is_data = request.json_schema is not None
    return Reply(
        job_id=job_id,
        text=json.dumps(request.fallback, ensure_ascii=False) if is_data else request.fallback,
        data=request.fallback if is_data else None,
        source="fallback",
        degraded=True,
        cause=cause,
    )


def reissue(reply: Reply, source: Source, job_id: str, attempts: int, cost: int) -> Reply:
    """Copy another job's reply, and give it this job's id, source and charges."""
    own = {"job_id": job_id, "source": source, "attempts": attempts, "cost_usd": to_usd(cost)}
    return reply.model_copy(update=own)
