"""Backlogs, in which jobs wait in SQL until the dispatcher releases them.

A backlog is the set of jobs that wait for one thing. Its kind says what that is, and so which gate
lets them go:

    quota:a+b           the quota of any of these providers; with none named, only a slot
    route:NAME          the same for a route's first pool, from a process that lacks that route
    outage:a+b          any of these providers to come back
    budget:SCOPE        calls under way to settle their holds
    twin:KEY            the answer to an identical call
    prefix:NAME         another job to put a prefix that they share into the prompt cache
    isolation:          a worker that runs no other job suspected of crashing workers
    batch:PROVIDER      that provider's next batch
    batch:PROVIDER+ID   the results of the batch that the jobs are in
"""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple, Self

from sluiceway.config import Settings
from sluiceway.config.sections import Pool
from sluiceway.schemas import Request


class Backlog(NamedTuple):
    """What some jobs wait for. SQL and Redis store it as the text that `str` gives."""

    kind: str
    subject: str = ""

    @classmethod
    def of(cls, kind: str, *subjects: str) -> Self:
        return cls(kind, "+".join(subjects))

    @classmethod
    def parse(cls, text: str) -> Self:
        kind, _, subject = text.partition(":")
        return cls(kind, subject)

    def __str__(self) -> str:
        return f"{self.kind}:{self.subject}"

    @property
    def subjects(self) -> list[str]:
        return self.subject.split("+") if self.subject else []

    @property
    def is_for_providers(self) -> bool:
        """Whether its jobs wait to call a provider. There are only a few such backlogs."""
        return self.kind in ("quota", "route", "outage")

    def pool(
        self, route: Callable[[str], Sequence[Pool] | None], providers: Container[str]
    ) -> Pool:
        """Return the providers that its jobs wait for, given the routes and providers in use."""
        if self.kind == "route":
            return (route(self.subject) or [()])[0]
        return tuple(name for name in self.subjects if self.is_for_providers and name in providers)


ANY_SLOT = Backlog("quota")  # For jobs that take no quota before a worker has looked at them.
ISOLATION = Backlog("isolation")


class Partition(NamedTuple):
    """One account's jobs of one priority in one backlog. They leave in order of arrival."""

    backlog: Backlog
    priority: int
    account: str

    @classmethod
    def parse(cls, backlog: str, priority: int, account: str) -> Self:
        return cls(Backlog.parse(backlog), priority, account)

    def stored(self) -> tuple[str, int, str]:
        return str(self.backlog), self.priority, self.account


class Message(NamedTuple):
    """A Celery message to publish for a job whose row has this `published_at`."""

    job_id: str
    priority: int
    published_at: float
    worker: str | None = None  # The id of the one worker that is to get it.
    may_linger: bool = False  # No HTTP caller waits, so a busy worker may claim it with others.


def arrival_position(arrived_at: float) -> int:
    """Return a job's position in its partition, which it keeps if it has to go back there.

    A job that shares a prefix with an earlier one counts as arriving with it, at its `turn_at`.
    """
    return round(arrived_at * 1_000_000)


def first_backlog(request: Request, settings: Settings) -> Backlog:
    """Return the backlog that a new job waits in: that of its route's first pool."""
    if request.replay or request.batch:  # These need no live quota, or not yet.
        return ANY_SLOT
    if route := settings.route(request.route):
        return Backlog.of("quota", *route[0])
    return Backlog("route", request.route)


def quota_backlog(providers: Pool, came_from: Backlog, settings: Settings) -> Backlog:
    """Return the backlog in which a job waits for these providers' quota.

    A job that came from a route's backlog for the same providers returns there, so that it keeps
    its place among its submitter's other jobs.
    """
    is_same_pool = came_from.pool(settings.route, settings.providers) == providers
    return (
        came_from if came_from.kind == "route" and is_same_pool else Backlog.of("quota", *providers)
    )
