"""Answers that cost nothing: from the cache, or from an identical call in flight.

Identical requests share one call ("single flight"): the first is the leader and makes it, and the
followers wait for its answer.
"""

from collections.abc import Collection, Sequence

from sluiceway.calls.caps import is_cut_short
from sluiceway.features.cache.gate import twin_backlog
from sluiceway.queue.outcomes import Done, Outcome, Wait
from sluiceway.requests.replies import reissue
from sluiceway.units import to_nano
from sluiceway.worker.execution import Execution
from sluiceway.worker.feature import Feature
from sluiceway.worker.routes import Model


class AnswerCache(Feature):
    async def check_call(self, execution: Execution, models: Sequence[Model]) -> Outcome | None:
        """Find a cached answer, or a leader to wait for. With neither, the job leads the call."""
        job = execution.job
        if not job.cache_key or execution.is_leader:
            return None
        found = await self.services.cache.look_up(job.cache_key, job.id, job.waited_for == "twin")
        if found == "lead":
            execution.is_leader = True
            return None
        if found == "follow":
            return Wait("twin", twin_backlog(job.cache_key))
        reply = reissue(found.reply, found.source, job.id, job.attempts, job.cost)
        return Done(reply, saved=to_nano(found.reply.cost_usd))

    def ended(self, execution: Execution, outcome: Outcome | None) -> None:
        """Give a leader's answer to the cache and its followers. With none, a follower leads."""
        if execution.is_leader and execution.job.cache_key:
            execution.is_leader = False
            reply = outcome.reply if isinstance(outcome, Done) else None
            if reply and reply.source != "provider":  # A fallback is this job's own.
                reply = None
            is_whole = not (reply and is_cut_short(execution.job.request, reply.finish_reason))
            self.services.cache.complete(execution.job.cache_key, execution.job.id, reply, is_whole)

    def renew(self, executions: Collection[Execution]) -> None:
        led = [each.job.cache_key for each in executions if each.is_leader]
        self.services.cache.renew_leaders(list(filter(None, led)))
