"""How one execution of a job ends."""

from dataclasses import dataclass

from sluiceway.errors import JobFailed
from sluiceway.queue.backlog import Backlog
from sluiceway.schemas import Reason, Reply


@dataclass(frozen=True, slots=True)
class Done:
    reply: Reply
    saved: int = 0  # What the answer cost the job that first got it.


@dataclass(frozen=True, slots=True)
class Failed:
    error: JobFailed
    hold_needed: int = 0  # The hold that a budget refused, if that is why the job failed.


@dataclass(frozen=True, slots=True)
class Wait:
    """The job waits: in a backlog, asleep `until` a time, or in a backlog until then."""

    reason: Reason
    backlog: Backlog | None = None
    until: float | None = None
    hold_needed: int = 0


@dataclass(frozen=True, slots=True)
class Retry:
    """The job backs off for `delay` seconds, by a Celery retry."""

    delay: float


@dataclass(frozen=True, slots=True)
class Requeue:
    """This worker is done with the job, and another may start it at once."""


Outcome = Done | Failed | Wait | Retry | Requeue


@dataclass(frozen=True, slots=True)
class ExecutionResult:
    """An outcome, with what the Celery task needs to send the job's callbacks."""

    outcome: Outcome
    canvas: str | None = None
    lease: str | None = None  # Set if the job is leased until its callbacks have been sent.
    trace: str | None = None  # The submitter's trace, which the callbacks join.
    is_transient: bool = False
