"""Jobs that wait for money.

A job whose hold would fit but for the holds of calls under way waits in that budget's backlog, for
a few seconds as a rule. A job whose budget is spent sleeps until the next period, which may be
weeks away, and is woken early if the budget gains room.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial

from sqlalchemy import func, select, tuple_

from sluiceway.models import attempts, jobs
from sluiceway.money import counters, ledger, turns
from sluiceway.money.budgets import OVERALL, BudgetState, Payer, account_scope, periods_of
from sluiceway.money.turns import budget_backlog
from sluiceway.queue import edits
from sluiceway.queue.backlog import Backlog
from sluiceway.queue.gate import Explanation, Gate
from sluiceway.queue.scheduler import Capacity, Resources, WaitingJob
from sluiceway.queue.services import Services
from sluiceway.queue.unfinished import JobGroup
from sluiceway.units import NANO


@dataclass(kw_only=True)
class BudgetCapacity(Capacity):
    """The room in one scope's budgets. A job that can never fit is let through, to fail."""

    budgets: list[BudgetState]
    held_live: Callable[[], int] = lambda: 0  # The rest of the holds are for batches.
    held_by: Callable[[str], int] = lambda account: 0  # Live, if accounts share this budget.
    taken: int = 0
    over_share: dict[str, int] = field(default_factory=dict)  # Accounts, each with its priority.

    def fits(self, job: WaitingJob) -> bool:
        if not self._could_ever_fit(job):
            return True
        if any(priority < job.priority for priority in self.over_share.values()):
            return False
        needed = self.taken + job.hold_needed
        return super().fits(job) and all(budget.fits(needed) for budget in self.budgets)

    def take(self, job: WaitingJob) -> float:
        """Use up the job's hold, and return it in dollars, by which accounts share the room."""
        hold = job.hold_needed if self._could_ever_fit(job) else 0
        self.taken += hold
        return hold / NANO

    def is_worth_reserving(self, job: WaitingJob) -> bool:
        """Whether room is kept for this job, or others may pass it.

        They may if it waits for a batch's holds, which can take hours. Other accounts of its
        priority also may while its own account has most of the holds.
        """
        live = self.held_live()
        if not all(b.could_fit(job.hold_needed + max(0, b.held - live)) for b in self.budgets):
            return False
        if 2 * self.held_by(job.account) > live:
            self.over_share.setdefault(job.account, job.priority)
            return False
        return True

    def _could_ever_fit(self, job: WaitingJob) -> bool:
        return all(budget.could_fit(job.hold_needed) for budget in self.budgets)


class BudgetGate(Gate):
    kinds = ("budget",)

    def capacity(self, backlog: Backlog) -> Sequence[Capacity]:
        return [self._capacities[backlog.subject]]

    def note_held_back(self, held_back: Mapping[Backlog, int]) -> None:
        waiting = {}
        for scope, capacity in self._capacities.items():
            for account, priority in capacity.over_share.items():
                waiting[turns.of_account(scope, account)] = priority
                waiting.setdefault(scope, priority + 1)  # Lower priorities still yield to it.
            if (highest := held_back.get(budget_backlog(scope))) is not None:
                waiting[scope] = min(highest, waiting.get(scope, highest))
        if waiting:
            turns.announce(self.services, waiting, 2 * self.snapshot.look_ahead)

    def restrict(self, resources: Resources) -> None:
        """Keep an account's paid jobs back while its budget is full, and hurry those it refuses."""
        spent, is_overdue, is_paid = (
            self.snapshot.spent_budgets,
            resources.will_fail,
            cache(self._is_paid),
        )

        def will_fail(job: WaitingJob) -> bool:
            is_spent = bool(spent) and not spent.isdisjoint(Payer(job.account, job.run).scopes)
            # A worker has let a job through if it comes back, so what is left may be enough for it.
            return (is_spent and not job.executions and is_paid(job.backlog)) or is_overdue(job)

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
    def _capacities(self) -> dict[str, BudgetCapacity]:
        held_live = cache(self._held_live)
        capacities = {
            scope: BudgetCapacity(budgets=budgets, held_live=partial(held_live, scope))
            for scope, budgets in self._read([each.subject for each in self.backlogs]).items()
        }
        if OVERALL in capacities:
            capacities[OVERALL].held_by = lambda account: held_live(account_scope(account))
        return capacities

    @cached_property
    def _has_holds(self) -> bool:
        return any(budget.held for budget in self._read([OVERALL])[OVERALL])

    def _read(self, scopes: list[str]) -> dict[str, list[BudgetState]]:
        if not scopes:
            return {}
        day, found = self.services.today(), defaultdict(list)
        keys = [key for scope in scopes for key in periods_of(scope, day)]
        for budget in counters.read(self.services.db, keys, self.services.settings.budget):
            found[budget.scope].append(budget)
        return found

    def _held_live(self, scope: str) -> int:
        """Add up the scope's holds for calls that are under way at a worker."""
        query = (
            select(func.coalesce(func.sum(attempts.c.hold), 0))
            .join_from(jobs, attempts, attempts.c.job_id == jobs.c.id)
            .where(jobs.c.lease_until > 0, attempts.c.billing == "held", attempts.c.batch.is_(None))
        )
        return int(self.services.db.execute(query.where(*ledger.paid_by(scope)))[0][0])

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
