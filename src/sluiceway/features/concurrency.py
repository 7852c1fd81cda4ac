"""Learning the concurrency of each server of one's own, on one elected worker for all.

The limiter enforces the limit, and calls/concurrency.py has the rule. This carries what the limiter
and the server's gauges say to that rule, and the rule's limit back.
"""

import asyncio
import time

from sluiceway.calls.concurrency import Learner, Load, is_learned
from sluiceway.providers.http.provider import HttpProvider
from sluiceway.worker.feature import Feature, Parts
from sluiceway.worker.periodic import LeaderTask
from sluiceway.worker.routes import Model

BUSY_LOOK_S, IDLE_LOOK_S = 0.25, 0.5


class LearnedConcurrency(Feature):
    def start(self) -> None:
        """Each provider has an election of its own, since the leader of maintenance may lack it."""
        models = self.parts.routes.models.values()
        self._leaders = [_Leader(self.parts, each) for each in models if is_learned(each.settings)]
        for leader in self._leaders:
            leader.start()

    def use(self, parts: Parts) -> None:
        self.stop()
        super().use(parts)
        self.start()

    def stop(self) -> None:
        for leader in self._leaders:
            leader.stop()


class _Leader(LeaderTask):
    def __init__(self, parts: Parts, model: Model) -> None:
        role = f"concurrency:{model.name}"
        super().__init__(role, self._look, parts.services.redis, parts.presence)
        self._limiter, self._loop, self._model = parts.limiter, parts.loop, model
        self._learner = Learner(model.settings.timeout)

    def _look(self) -> float:
        """Give the rule what has happened, and store its limit. Return the seconds to wait."""
        limit, source, use = self._limiter.take_use(self._model.name)
        is_ours = (limit, source) == (self._learner.limit, self._learner.source)
        if not is_ours and source != "start":  # Another worker has led, and Redis is not empty.
            self._learner = Learner(self._model.settings.timeout, limit, source)
        learner, is_busy = self._learner, any(use)
        if is_busy:
            learner.observe(time.monotonic(), use, self._read_gauges(use.in_flight))
        if (learner.limit, learner.source) != (limit, source):
            self._limiter.set_concurrency(self._model.name, learner.limit, learner.source)
        return BUSY_LOOK_S if is_busy else IDLE_LOOK_S

    def _read_gauges(self, in_flight: int) -> Load | None:
        if not isinstance(provider := self._model.provider, HttpProvider):
            return None
        reading = provider.gauges.read(in_flight)
        return asyncio.run_coroutine_threadsafe(reading, self._loop).result()
