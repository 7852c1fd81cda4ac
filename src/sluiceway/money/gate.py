"""Jobs that wait for money.

A job whose hold would fit but for the holds of calls under way waits in that budget's backlog, for
a few seconds as a rule. A job whose budget is spent sleeps until the next period, which may be
weeks away, and is woken early if the budget gains room.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from sqlalchemy import func, select, tuple_

from sluiceway.models import jobs
from sluiceway.money import counters
from sluiceway.money.budgets import OVERALL, BudgetState, Payer, account_scope, periods_of
from sluiceway.queue import edits
from sluiceway.queue.backlog import Backlog
from sluiceway.queue.gate import Explanation, Gate
from sluiceway.queue.scheduler import Capacity, Resources, WaitingJob
from sluiceway.queue.services import Services
from sluiceway.queue.unfinished import JobGroup


def budget_backlog(scope: str) -> Backlog:
    return Backlog("budget", scope)


@dataclass(kw_only=True)
class BudgetCapacity(Capacity):
    """The room in one scope's budgets. A job that can never fit is let through, to fail."""

    budgets: list[BudgetState]
    taken: int = 0

    def fits(self, job: WaitingJob) -> bool:
        if not self._could_ever_fit(job):
            return True
        needed = self.taken + job.hold_needed
        return super().fits(job) and all(budget.fits(needed) for budget in self.budgets)

    def take(self, job: WaitingJob) -> float:
        self.taken += job.hold_needed if self._could_ever_fit(job) else 0
        return super().take(job)

    def _could_ever_fit(self, job: WaitingJob) -> bool:
        return all(budget.could_fit(job.hold_needed) for budget in self.budgets)


class BudgetGate(Gate):
    kinds = ("budget",)

    def capacity(self, backlog: Backlog) -> Sequence[Capacity]:
        return [BudgetCapacity(budgets=self._budgets[backlog.subject])]

    def restrict(self, resources: Resources) -> None:
        """Keep an account's paid jobs back while its budget is full, and hurry those it refuses."""
        spent, is_overdue, is_paid = (
            self.snapshot.spent_budgets,
            resources.will_fail,
            cache(self._is_paid),
        )

        def will_fail(job: WaitingJob) -> bool:
            is_spent = bool(spent) and not spent.isdisjoint(Payer.of(job).scopes)
            return (is_spent and is_paid(job.backlog)) or is_overdue(job)

        resources.will_fail = will_fail
        resources.next_backlog_of = lambda backlog, account: (
            budget_backlog(account_scope(account)) if is_paid(backlog) else None
        )

    def explain(self, group: JobGroup) -> Explanation | None:
        own = budget_backlog(account_scope(group.account))
        is_kept_back = own in self.snapshot.backlogs and self.snapshot.pool_of(group.backlog)
        if group.backlog.kind not in self.kinds and not is_kept_back:
            return None
        return Explanation("holds", "room in the budget", self._has_holds)

    @cached_property
    def _budgets(self) -> dict[str, list[BudgetState]]:
        return self._read([backlog.subject for backlog in self.backlogs])

    @cached_property
    def _has_holds(self) -> bool:
        return any(budget.held for budget in self._read([OVERALL])[OVERALL])

    def _read(self, scopes: list[str]) -> dict[str, list[BudgetState]]:
        day, found = self.services.today(), defaultdict(list)
        keys = [key for scope in scopes for key in periods_of(scope, day)]
        for budget in counters.read(self.services.db, keys, self.services.settings.budget):
            found[budget.scope].append(budget)
        return found

    def _is_paid(self, backlog: Backlog) -> bool:
        pool = self.snapshot.pool_of(backlog)
        return bool(pool) and not any(self.snapshot.fleet.providers[name].is_free for name in pool)


def wake_funded(services: Services) -> None:
    """Wake the jobs that sleep for a spent budget, if their hold would now fit.

    This compares the jobs with the budgets as they stand, so whoever raises a cap or corrects a
    bill has nobody to notify, and no wake-up can be missed.
    """
    db, day, payer_columns = services.db, services.today(), jobs.c[Payer._fields]
    is_asleep = (jobs.c.waiting_for == "budget") & (jobs.c.due_at > db.now())
    query = select(*payer_columns, func.min(jobs.c.hold_needed)).where(is_asleep)
    smallest = {Payer.of(row): row[-1] for row in db.report(query.group_by(*payer_columns))}
    if not (keys := {key for payer in smallest for key in payer.budgets(day)}):
        return
    states = dict(zip(keys, counters.read(db, keys, services.settings.budget), strict=True))
    for payer, hold in smallest.items():
        own = [states[key] for key in payer.budgets(day)]
        room = min((each.cap - each.used for each in own if each.cap is not None), default=2**62)
        if hold <= room:
            is_its_own = tuple_(*payer_columns) == payer
            edits.make_due(db, is_asleep & is_its_own & (jobs.c.hold_needed <= room))
