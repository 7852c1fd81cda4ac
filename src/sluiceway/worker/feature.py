"""Where a feature, such as the cache or provider batches, joins a worker's pipeline."""

import asyncio
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sluiceway.limits.limiter import Limiter
from sluiceway.queue.outcomes import Outcome
from sluiceway.queue.services import Services
from sluiceway.queue.unfinished import Agenda
from sluiceway.worker.execution import Execution
from sluiceway.worker.observer import Observer
from sluiceway.worker.routes import Model, Routes

if TYPE_CHECKING:
    from sluiceway.worker.presence import Presence
    from sluiceway.worker.writer import Writer


@dataclass(frozen=True)
class Parts:
    """The parts of one worker that its pipeline, its maintenance and its features share."""

    services: Services
    loop: asyncio.AbstractEventLoop
    routes: Routes
    limiter: Limiter
    presence: "Presence"
    writer: "Writer"
    observer: Observer


class Feature:
    """A feature's part in one worker. A feature overrides only the methods that it needs.

    An outcome that a check returns ends the execution. None lets the job go on.
    """

    def __init__(self, parts: Parts) -> None:
        self.parts, self.services = parts, parts.services

    async def check(self, execution: Execution) -> Outcome | None:
        """Look at a job whose request has been loaded, before its route is."""
        return None

    async def check_call(self, execution: Execution, models: Sequence[Model]) -> Outcome | None:
        """Look at a job each time that it is about to ask for a permit to call one of these."""
        return None

    def ended(self, execution: Execution, outcome: Outcome | None) -> None:
        """Learn an execution's stored outcome. None if it was cancelled or has lost its lease."""

    def renew(self, executions: Collection[Execution]) -> None:
        """Keep alive what these executions hold in Redis. The heartbeat's thread calls this."""

    def do_chores(self, agenda: Agenda) -> bool:
        """Do a bounded piece of work in the leader's tick, and return whether more is due."""
        return False

    def start(self) -> None:
        """Start any work that runs beside the jobs."""

    def use(self, parts: Parts) -> None:
        """Take the routes and the limiter of reloaded settings. This is not on the event loop."""
        self.parts = parts

    def stop(self) -> None:
        """Stop that work."""
