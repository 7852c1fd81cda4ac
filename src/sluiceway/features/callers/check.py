"""Making no call for an HTTP job unless somebody can receive its answer."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from redis import RedisError

from sluiceway.calls.call import Fault
from sluiceway.errors import Unavailable
from sluiceway.features.callers.registry import HttpJob, Registry
from sluiceway.queue.outcomes import Outcome, Wait
from sluiceway.redis.streams import stream_keys
from sluiceway.worker.execution import Execution
from sluiceway.worker.feature import Feature, Parts
from sluiceway.worker.routes import Model

CALLER_GONE = Fault("cancelled", "its caller went, and did not send the request again")


class Callers(Feature):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._registry = Registry(self.services)
        self._rechecks: set[asyncio.Task[None]] = set()  # The loop keeps only weak references.

    async def check_call(self, execution: Execution, models: Sequence[Model]) -> Outcome | None:
        """Put a job whose caller has gone to sleep until a repeat joins it, or cancel it.

        Fail a job whose stream broke after text went out, since an HTTP stream cannot start again.
        """
        job = execution.job
        if not (digest := job.request.http_digest):
            return None
        caller = await self._registry.caller(HttpJob(digest, job.id))
        if caller == "unknown":  # It can be found by its key or id, or an operator has retried it.
            return None
        if caller != "present":
            is_joinable = self.services.db.now() < caller
            return Wait("caller", until=caller) if is_joinable else execution.failure(CALLER_GONE)
        is_later_call = job.request.stream and job.attempts
        if is_later_call and await self.services.redis.call(("EXISTS", *stream_keys(job.id))):
            why = job.retry_state.message or "its worker stopped"
            return execution.failure(Fault("stream_broken", f"the call ended in mid-answer: {why}"))
        return None

    def ended(self, execution: Execution, outcome: Outcome | None) -> None:
        job = execution.job
        if isinstance(outcome, Wait) and outcome.reason == "caller" and job.request.http_digest:
            recheck = asyncio.create_task(self._recheck(HttpJob(job.request.http_digest, job.id)))
            self._rechecks.add(recheck)
            recheck.add_done_callback(self._rechecks.discard)

    async def _recheck(self, job: HttpJob) -> None:
        """Wake the job if a repeat joined it before its sleep was stored, and so woke nothing."""
        with suppress(RedisError, Unavailable):
            if await self._registry.caller(job) == "present":
                await self.parts.writer.in_thread(lambda: self._registry.wake([job.id]))
