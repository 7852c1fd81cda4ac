"""The gate of jobs that wait for the answer to an identical call, which their leader is making."""

import math
from collections.abc import Sequence
from functools import cached_property

from sluiceway.queue.backlog import Backlog
from sluiceway.queue.gate import Explanation, Gate
from sluiceway.queue.scheduler import Capacity
from sluiceway.queue.unfinished import JobGroup
from sluiceway.redis.cache import CallState

# With no leader and no answer, one follower goes, and becomes the leader.
FOLLOWERS_A_ROUND = {"under_way": 0, "leaderless": 1, "answered": math.inf}


def twin_backlog(cache_key: str) -> Backlog:
    return Backlog("twin", cache_key)


class TwinGate(Gate):
    kinds = ("twin",)

    def capacity(self, backlog: Backlog) -> Sequence[Capacity]:
        return [Capacity(FOLLOWERS_A_ROUND[self._calls[backlog.subject]])]

    def explain(self, group: JobGroup) -> Explanation | None:
        if group.backlog.kind not in self.kinds:
            return None
        return Explanation("twin", "an identical call", self._may_have_leaders)

    @cached_property
    def _calls(self) -> dict[str, CallState]:
        return self.services.cache.call_states([backlog.subject for backlog in self.backlogs])

    @cached_property
    def _may_have_leaders(self) -> bool:
        return any(g.is_running or g.backlog.kind not in self.kinds for g in self.snapshot.groups)
