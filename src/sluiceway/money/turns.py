"""Keeping a budget's room for the jobs that wait for it.

The dispatcher orders only the jobs in a budget's backlog. A new job goes straight to a worker, and
a stream of small holds would take all the room that a large one waits for. So the dispatcher tells
the workers who is waiting, and they send new jobs to the backlog too.
"""

import json
import time
from collections.abc import Mapping

from sluiceway.money.budgets import Payer
from sluiceway.queue import roster
from sluiceway.queue.backlog import Backlog
from sluiceway.queue.job import ClaimedJob
from sluiceway.queue.services import Services

_CHANNEL = "sluiceway:budget_backlogs"


def budget_backlog(scope: str) -> Backlog:
    return Backlog("budget", scope)


def of_account(scope: str, account: str) -> str:
    """Name the wait for a budget to which only this account's other jobs have to yield."""
    return f"{scope}\0{account}"


def announce(services: Services, waiting: Mapping[str, int], seconds: float) -> None:
    """Tell the workers the highest priority that waits for each scope, valid for `seconds`."""
    roster.tell(services.redis, _CHANNEL, [json.dumps([waiting, seconds])])


class Turns:
    """What one worker has been told of who waits for room in a budget."""

    def __init__(self, services: Services) -> None:
        self._waiting: dict[str, tuple[int, float]] = {}  # Scope -> priority, and until when.
        services.listener.add(_CHANNEL, self._on_message)

    def must_wait_for(self, job: ClaimedJob) -> str | None:
        """The scope of a budget in whose backlog the job has to take its turn, if any."""
        if not (waiting := self._waiting):
            return None
        # A job that has had its turn at one budget yields only to a higher priority at another.
        # Otherwise two full budgets could pass it back and forth.
        has_had_turn = job.waited_for == "holds"
        for scope in Payer.of(job.request).scopes:
            names, now = (scope, of_account(scope, job.request.account)), time.monotonic()
            ahead = [
                waiting[name][0] for name in names if name in waiting and waiting[name][1] > now
            ]
            if not ahead or job.backlog == budget_backlog(scope):
                continue
            priority = min(ahead)
            if priority < job.priority or (priority == job.priority and not has_had_turn):
                return scope
        return None

    def _on_message(self, message: bytes | None) -> None:
        if message:
            (waiting, seconds), now = json.loads(message), time.monotonic()
            valid = {scope: each for scope, each in self._waiting.items() if each[1] > now}
            self._waiting = valid | {scope: (n, now + seconds) for scope, n in waiting.items()}
