"""Sending one call, and stopping it when its time is up."""

import asyncio

from sluiceway.calls.call import Fault, Response
from sluiceway.limits.limiter import Permit
from sluiceway.queue.services import Services
from sluiceway.redis.streams import StreamWriter
from sluiceway.schemas import Event, Json
from sluiceway.worker.execution import DEADLINE_PASSED, Execution
from sluiceway.worker.routes import Model


async def send(
    services: Services, execution: Execution, model: Model, permit: Permit, body: Json
) -> Response:
    """Send the call, and cut it off at its timeout, the job's deadline or an interruption."""
    job, seconds = execution.job, model.settings.timeout
    fault = Fault("timeout", f"no whole answer in {seconds:g} s")
    if job.deadline_at and (left := job.deadline_at - services.db.now()) < seconds:
        fault, seconds = DEADLINE_PASSED, left
    if execution.interruption or seconds <= 0:
        return Response("unsent", execution.interruption or fault)

    stream = StreamWriter(services.redis, job.id, job.attempts)

    def on_event(event: Event) -> None:
        if job.request.stream and not execution.interruption:  # Nobody reads a cancelled job.
            stream(event)

    execution.permit = permit
    try:
        async with asyncio.timeout(seconds) as execution.timer:
            return await model.provider.send(body, on_event)
    except TimeoutError:
        return Response("uncertain", execution.interruption or fault)
    finally:
        execution.timer = execution.permit = None
