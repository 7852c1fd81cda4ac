"""Providers that hang or die, each on a route that goes on to the healthy provider."""

import itertools
import json
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, ClassVar

from benchmarks.chaos.batches import OPEN
from benchmarks.chaos.checks import Evidence
from benchmarks.chaos.system import System
from benchmarks.chaos.traffic import TIMEOUT_S, Traffic
from tests.support.waiting import wait_until

ACCOUNT = "unlucky"
JOBS = 6
UNCERTAIN = "SELECT job_id FROM sluiceway_attempts WHERE billing = 'uncertain' AND provider = :name"


class SickProviders(Traffic):
    faults = ("hang_provider", "kill_batch_provider")
    providers: ClassVar[dict[str, dict[str, Any]]] = {
        "hung": {"timeout": 3, "max_attempts": 1},
        "doomed": {"max_attempts": 1},
    }

    def __init__(self, system: System, dice: random.Random) -> None:
        super().__init__(system, dice)
        self._numbers = itertools.count()
        self._abandoned: list[str] = []
        self._wrong: list[str] = []

    def finish(self) -> None:
        """Their jobs go on under the later faults, so wait for them, and for their last batch."""
        with suppress(AssertionError):  # The checks say what is left.
            wait_until(lambda: self._have_ended() and not self.system.sql(OPEN), 4 * TIMEOUT_S)

    def hang_provider(self) -> None:
        """It takes calls and never answers, so they hold their slots until they time out."""
        sim = self.system.sims["hung"]
        sim.configure(default="timeout")
        self._submit_some("hung")
        wait_until(lambda: sim.totals.in_flight or self._have_ended(), TIMEOUT_S, "a hung call")

    def kill_batch_provider(self) -> None:
        """It dies with a batch running, which `status` must name and an operator then abandons."""
        system, sim = self.system, self.system.sims["doomed"]
        sim.reset()  # After an earlier round, it comes back with no memory of that round's batch.
        sim.configure(outage=False, batch_share=0)
        job_ids = self._submit_some("doomed", batch=True)
        query = "SELECT id, lines FROM sluiceway_batches WHERE provider = :name AND state = :state"

        def running() -> list[str]:
            found = system.sql(query, name="doomed", state="running")
            return [each.id for each in found] if sum(each.lines for each in found) >= JOBS else []

        batch_ids = wait_until(running, TIMEOUT_S, "the doomed batches")
        sim.configure(outage=self.dice.choice(["network", "auth", "server"]))
        for batch_id in batch_ids:
            self._await_status(f"--abandon {batch_id}")
            if (abandoning := system.command("batches", "--abandon", batch_id)).returncode:
                self._wrong.append(f"abandoning {batch_id} failed: {abandoning.stderr}")
        self._abandoned += job_ids

    def problems(self, seen: Evidence) -> Iterator[str]:
        """Whatever a sick provider was sent, it may have billed, so it must be uncertain."""
        yield from self._wrong
        system = self.system
        hung = Counter(self.accepted[each.prompt] for each in system.sims["hung"].requests)
        if any(fault.kind == "hang_provider" for fault in seen.faults) and not hung:
            yield "the hung provider was never called"
        for name, sent in (("hung", hung), ("doomed", Counter(self._abandoned))):
            for job_id in sent - Counter(each.job_id for each in system.sql(UNCERTAIN, name=name)):
                yield f"{job_id} was sent to {name}, and that is not recorded as uncertain"

    def _submit_some(self, provider: str, **fields: Any) -> list[str]:
        prompts = [f"{ACCOUNT} {next(self._numbers)}" for _ in range(JOBS)]
        route = f"{provider}-first"
        return [self.submit(each, route=route, priority="high", **fields) for each in prompts]

    def _await_status(self, words: str) -> None:
        def says_so() -> bool:
            checked = self.system.command("status", "--check", "--json")
            return checked.returncode == 1 and words in str(json.loads(checked.stdout)["problems"])

        try:
            wait_until(says_so, TIMEOUT_S)
        except AssertionError:
            self._wrong.append(f"`status --check` never said {words!r}")

    def _have_ended(self) -> bool:
        query = "SELECT id FROM sluiceway_jobs WHERE account = :name AND finished_at IS NULL"
        return not self.system.sql(query, name=ACCOUNT)
