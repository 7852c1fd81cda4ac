"""The work that goes on while the faults come."""

import itertools
import random
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar

from sqlalchemy.exc import OperationalError

from benchmarks.chaos.system import System
from sluiceway import Unavailable
from tests.support.waiting import wait_until

if TYPE_CHECKING:
    from benchmarks.chaos.checks import Evidence

TIMEOUT_S = 60
CAPPED = "capped"


class Traffic:
    """One way of sending work. To add one, list it in `trial.TRAFFIC`.

    Each job has a prompt of its own that begins with its account's name, and is put in `accepted`.
    The common checks then cover it: its outcome, its requests in the ledger, its holds.
    """

    # Faults of its own, by the names of its methods. Each may return a `Harm`.
    faults: ClassVar[tuple[str, ...]] = ()
    # Top-level settings that it needs.
    settings: ClassVar[dict[str, Any]] = {}
    # Providers of its own, with their settings. Each has a simulator in `system.sims`, and a route
    # NAME-first that goes on to the main provider.
    providers: ClassVar[dict[str, dict[str, Any]]] = {}

    def __init__(self, system: System, dice: random.Random) -> None:
        """The settings are written and the workers run. Start any other processes here."""
        self.system, self.dice = system, dice
        self.accepted: dict[str, str] = {}  # Prompt: job id.

    def step(self) -> None:
        """Send a little more. A thread of its own calls this five times a second."""

    def finish(self) -> None:
        """Called after the last step. Its jobs must then end with no more help."""

    def problems(self, seen: "Evidence") -> Iterable[str]:
        """What it finds wrong, beyond the common checks. The system is still up."""
        return ()

    def submit(self, prompt: str, **fields: Any) -> str:
        """Ask until it is accepted. The key makes that safe for a job that may have been stored."""

        def job_id() -> str | None:
            with suppress(Unavailable):
                account = prompt.split()[0]
                return self.system.client.submit(prompt, key=prompt, account=account, **fields).id

        self.accepted[prompt] = wait_until(job_id, TIMEOUT_S, "the database")
        return self.accepted[prompt]


class LiveJobs(Traffic):
    """Keeps a fixed number of jobs unfinished, so that there is always a backlog.

    A new job comes only when another has ended. If any part of the pool stalls, the jobs gather
    there and the calls stop, where a steady stream of new high jobs would hide it.
    """

    ACCOUNTS = (CAPPED, "acme", "globex", "initech")
    PRIORITIES = ("high", "low", "medium", "low")
    UNFINISHED = 60

    def __init__(self, system: System, dice: random.Random) -> None:
        super().__init__(system, dice)
        self._unfinished: list[str] = []
        self._numbers = itertools.count()
        # On a busy machine, one thread would not submit as fast as the jobs end.
        self._threads = system.enter_context(ThreadPoolExecutor(4))

    def step(self) -> None:
        query = "SELECT id FROM sluiceway_jobs WHERE id = ANY(:ids) AND finished_at IS NULL"
        with suppress(OperationalError):
            self._unfinished = [id for (id,) in self.system.sql(query, ids=self._unfinished)]
        numbers = [next(self._numbers) for _ in range(self.UNFINISHED - len(self._unfinished))]
        accounts = [self.dice.choice(self.ACCOUNTS) for _ in numbers]
        self._unfinished += self._threads.map(self._submit_one, accounts, numbers)

    def _submit_one(self, account: str, number: int) -> str:
        priority = self.PRIORITIES[number % len(self.PRIORITIES)]
        return self.submit(f"{account} {number}", priority=priority)

    def await_progress(self, stall_s: float, jobs: int = 12) -> bool:
        """Until this many more jobs have ended, or none has for `stall_s`."""
        count, moved_at = len(self.accepted), time.monotonic()
        goal = max(count, self.UNFINISHED) + jobs
        while count < goal and time.monotonic() - moved_at < stall_s:
            time.sleep(0.1)
            if len(self.accepted) > count:
                count, moved_at = len(self.accepted), time.monotonic()
        return count >= goal
