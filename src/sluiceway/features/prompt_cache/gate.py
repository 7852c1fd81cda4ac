"""The gate of jobs that wait for their leader to put a prefix into the provider's cache.

Redis has a key for each prefix that a cache holds or is about to. Its value is the name of the
provider that holds it or, until the leader's reply has begun, `LED` and the leader's id.
"""

import math
from collections.abc import Sequence
from functools import cached_property

from sluiceway.queue.backlog import Backlog
from sluiceway.queue.gate import Explanation, Gate
from sluiceway.queue.scheduler import Capacity
from sluiceway.queue.unfinished import JobGroup

LED = b"\0"
MAX_WAIT_S = 30  # The leader's key expires then, which frees the followers of a slow or dead one.


def prefix_backlog(name: bytes) -> Backlog:
    return Backlog("prefix", name.hex())


def entry_key(name: bytes) -> str:
    return f"sluiceway:prefix:{name.hex()}"


class PrefixGate(Gate):
    kinds = ("prefix",)

    def capacity(self, backlog: Backlog) -> Sequence[Capacity]:
        return [Capacity(0 if backlog in self._led else math.inf)]

    def explain(self, group: JobGroup) -> Explanation | None:
        if group.backlog.kind not in self.kinds:
            return None
        is_led = self.snapshot.has_redis and group.backlog in self._led
        return Explanation("prompt_cache", "another job to fill the prompt cache", is_led)

    @cached_property
    def _led(self) -> set[Backlog]:
        keys = [entry_key(bytes.fromhex(backlog.subject)) for backlog in self.backlogs]
        (entries,) = self.services.redis.run(("MGET", *keys)) if keys else ([],)
        pairs = zip(self.backlogs, entries, strict=True)
        return {backlog for backlog, entry in pairs if entry and entry.startswith(LED)}
