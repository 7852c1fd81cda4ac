"""Jobs that go through provider batches, and a kill between each two steps of a batch."""

import itertools
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any, ClassVar

from benchmarks.chaos.checks import Evidence
from benchmarks.chaos.faults import Harm
from benchmarks.chaos.system import System
from benchmarks.chaos.traffic import TIMEOUT_S, Traffic
from tests.support.waiting import wait_until

ACCOUNT = "batched"
OPEN = "SELECT id, state FROM sluiceway_batches WHERE provider = 'main' AND ended_at IS NULL"
USD_PER_TOKEN = Decimal("0.000005")


class BatchedJobs(Traffic):
    faults = tuple(
        f"kill_after_{step}" for step in ("hold", "upload", "create", "results", "delete")
    )
    settings: ClassVar[dict[str, Any]] = {"batches": {"linger": 1.5, "poll": 0.3}}

    def __init__(self, system: System, dice: random.Random) -> None:
        super().__init__(system, dice)
        self._steps = itertools.count()
        self._script_ends: Counter[str] = Counter()  # By operation, after how many requests.
        system.sim.configure(batch_latency=1)

    def step(self) -> None:
        if (number := next(self._steps)) % 2:
            self.submit(f"{ACCOUNT} {number}", batch=True, priority="low")

    def finish(self) -> None:
        """A batch that was cut off as it was created is looked for until its request timed out."""
        unfinished = "SELECT 1 FROM sluiceway_jobs WHERE account = :name AND finished_at IS NULL"
        with suppress(AssertionError):  # The checks say what is left.
            wait_until(
                lambda: not (self.system.sql(unfinished, name=ACCOUNT) or self.system.sql(OPEN)),
                4 * TIMEOUT_S,
            )

    def kill_after_hold(self) -> Harm:
        return self._kill_at("upload", "unavailable", "unavailable", "unavailable")

    def kill_after_upload(self) -> Harm:
        return self._kill_at("upload", "timeout")

    def kill_after_create(self) -> Harm:
        return self._kill_at("create", "timeout")

    def kill_after_results(self) -> Harm:
        return self._kill_at("results", "cut")

    def kill_after_delete(self) -> Harm:
        return self._kill_at("delete", "timeout")

    def problems(self, seen: Evidence) -> Iterator[str]:
        """A fault may cost a live call, but never a batch's line: these books must be exact."""
        system = self.system
        for batch in system.sql(OPEN):
            yield f"the batch {batch.id} is still {batch.state}"
        if left := system.sim.stored:
            yield f"{len(left)} files are left at the provider"
        billed = [each for each in seen.requests if each.usage and each.prompt in self.accepted]
        for prompt, count in Counter(each.prompt for each in billed).items():
            if count > 1:
                yield f"{self.accepted[prompt]} was bought {count} times"
        if live := sum(not each.batch for each in billed):
            yield f"{live} jobs went live"
        bill = sum(each.output_tokens for each in billed) * USD_PER_TOKEN
        usage = system.client.usage(account=ACCOUNT)
        if (usage.cost_usd, usage.uncertain_usd) != (bill, 0):
            yield f"the bill is ${bill}, and ${usage.cost_usd} + ${usage.uncertain_usd} is booked"

    def _kill_at(self, operation: Any, *steps: str) -> Harm:
        """Hold up the next such operation at the provider, and kill the worker that leads."""
        system, sim = self.system, self.system.sim

        def requests() -> int:
            return sim.batch_operations.count(operation)

        wait_until(lambda: requests() >= self._script_ends[operation], TIMEOUT_S, "earlier steps")
        before = requests()
        self._script_ends[operation] = before + len(steps)
        sim.script_batch(operation, *steps)
        wait_until(lambda: requests() > before, TIMEOUT_S, operation)
        name = wait_until(lambda: system.redis.get("sluiceway:role:batches:main"), 10, "a leader")
        leaders = [w for w in system.workers if name.decode().endswith(f":{w.process.pid}")]
        for worker in leaders:
            system.replace_worker(worker)
        return Harm(cuts_off=tuple(worker.name for worker in leaders))
