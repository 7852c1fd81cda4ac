"""Sending one call, and stopping it when its time is up."""

import asyncio
import math
import time
from typing import NamedTuple

from sluiceway.calls.call import Fault, Response
from sluiceway.calls.stops import Stops
from sluiceway.calls.tokens import MAX_TOKENS_A_SECOND
from sluiceway.config.sections import ProviderSettings
from sluiceway.limits.limiter import Permit
from sluiceway.providers.http.provider import HttpProvider
from sluiceway.queue.services import Services
from sluiceway.redis.streams import StreamWriter
from sluiceway.schemas import Event, Json
from sluiceway.worker.execution import DEADLINE_PASSED, Execution
from sluiceway.worker.routes import Model

# These stop generating when a stream is closed. Others may finish the answer, and bill all of it.
STOPPING_VENDORS = ("openai", "azure", "anthropic")
STOPS_WITHIN_S = 2
PAUSE_S = 0.5  # In a longer gap between two pieces of an answer, the model may be reasoning.
NO_TOKEN_IN_TIME = Fault("timeout", "The credential gave no token within the provider's `timeout`")


class Sent(NamedTuple):
    response: Response
    most_output: int | None = None  # The tokens that a stream which we closed could have reached.


class OutputMeter:
    """An upper bound on the tokens that a stream has produced, whether it showed them or not.

    While the answer flows, a token covers at least one byte of it. Reasoning is hidden or only
    summarised, so all other time counts at the highest speed.
    """

    def __init__(self) -> None:
        self._tokens, self._latest_at = 0.0, time.monotonic()
        self._is_flowing = False
        self.has_begun = False

    def add(self, event: Event) -> None:
        now, is_answer = time.monotonic(), event.type in ("text", "tool_call")
        if not (is_answer and self._is_flowing and now - self._latest_at < PAUSE_S):
            self._tokens += (now - self._latest_at) * MAX_TOKENS_A_SECOND
        self._tokens += len(event.text.encode()) if is_answer else 0
        self._latest_at, self._is_flowing, self.has_begun = now, is_answer, True

    def most_if_closed(self) -> int:
        unseen_s = time.monotonic() - self._latest_at + STOPS_WITHIN_S
        return math.ceil(self._tokens + unseen_s * MAX_TOKENS_A_SECOND)


async def send(
    services: Services, execution: Execution, model: Model, permit: Permit, body: Json
) -> Sent:
    """Send the call, and cut it off at its timeout, the job's deadline or an interruption.

    A paid call runs on for `cancel_grace` after the deadline, while its job ends without it.
    """
    job, seconds, deadline = execution.job, model.settings.timeout, None
    fault = Fault("timeout", f"no whole answer in {seconds:g} s")
    left = job.deadline_at - services.db.now() if job.deadline_at else math.inf
    if execution.interruption or left <= 0:
        return Sent(Response("unsent", execution.interruption or DEADLINE_PASSED))
    if left < seconds:
        grace = services.settings.worker.cancel_grace if execution.is_paid else 0
        fault, seconds = DEADLINE_PASSED, min(seconds, left + grace)
        if grace:
            loop = asyncio.get_running_loop()
            deadline = loop.call_later(left, execution.pass_deadline, model.name)

    stream, meter = StreamWriter(services.redis, job.id, job.attempts), OutputMeter()
    stops = Stops(model.settings.params | job.request.params, body)

    def on_event(event: Event) -> None:
        if not meter.has_begun:
            execution.plan.reply_began(model)
        meter.add(event)
        if job.request.stream and not execution.interruption:  # Nobody reads a job that has ended.
            for piece in stops.passed(event):
                stream(piece)

    execution.permit, is_sent = permit, False
    try:
        async with asyncio.timeout(seconds) as execution.timer:
            if model.settings.credential and (obstacle := await _wait_for_token(execution, model)):
                return Sent(Response("unsent", obstacle))
            is_sent = True
            response = await model.provider.send(body, on_event)
        if response.billing == "billed" and not meter.has_begun:
            execution.plan.reply_began(model)
        for piece in stops.held_back():
            stream(piece)
        return Sent(stops.applied(response))
    except TimeoutError:
        if not is_sent:
            late = fault if fault is DEADLINE_PASSED else NO_TOKEN_IN_TIME
            return Sent(Response("unsent", execution.interruption or late))
        # Before its first piece, a call may be in some queue that does not notice the close.
        has_stopped = meter.has_begun and _stops_when_closed(model.settings)
        response = Response("uncertain", execution.interruption or fault)
        return Sent(response, meter.most_if_closed() if has_stopped else None)
    finally:
        execution.timer = execution.permit = None
        if deadline:
            deadline.cancel()


async def _wait_for_token(execution: Execution, model: Model) -> Fault | None:
    """Return why the call must not be sent: there is no token, or its job stopped meanwhile."""
    failure = (
        await model.provider.wait_for_token() if isinstance(model.provider, HttpProvider) else None
    )
    return execution.interruption or failure


def _stops_when_closed(settings: ProviderSettings) -> bool:
    """At an address that we do not know, the provider's `kind` says who is behind it."""
    return (settings.kind if settings.vendor == "generic" else settings.vendor) in STOPPING_VENDORS
