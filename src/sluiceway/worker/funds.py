"""Finding room in a job's budgets for its next call."""

from collections.abc import Sequence
from dataclasses import dataclass

from sluiceway.money import counters
from sluiceway.money.budgets import BudgetState, Payer, blocker
from sluiceway.money.ledger import Hold, Reservation
from sluiceway.money.turns import Turns, budget_backlog
from sluiceway.queue.outcomes import Requeue, Wait
from sluiceway.schemas import Json
from sluiceway.worker.execution import Execution
from sluiceway.worker.feature import Parts
from sluiceway.worker.routes import Model


@dataclass(frozen=True, slots=True)
class OverBudget:
    """A call that was not made, because this budget had no room for its hold."""

    budget: BudgetState
    hold: int


class Funds:
    """Asks the ledger for holds, and says which budget refuses one."""

    def __init__(self, parts: Parts) -> None:
        self._services, self._writer = parts.services, parts.writer
        self._turns = Turns(parts.services)

    async def reserve(
        self, execution: Execution, model: Model, body: Json, hold: Hold
    ) -> Hold | OverBudget | Wait | Requeue:
        """Return the hold that was granted, if the budgets allow it and the job is still ours."""
        if hold.amount and (scope := self._turns.must_wait_for(execution.job)):
            return Wait("holds", budget_backlog(scope), hold_needed=hold.amount)
        reservation = await self._writer.hold(hold)
        if isinstance(reservation, BudgetState):
            return OverBudget(reservation, hold.amount)
        return hold if reservation is Reservation.GRANTED else Requeue()

    async def check(self, execution: Execution, models: Sequence[Model]) -> OverBudget | None:
        """Find a spent budget that refuses all of these models, without taking their quota."""
        db, settings, job = self._services.db, self._services.settings.budget, execution.job
        hold = min(
            each.prices.hold(
                each.call(
                    job.request, execution.messages(), job.retry_state, each.cap_range(job).tight
                )
            )
            for each in models
        )
        keys = Payer.of(job.request).budgets(self._services.today())
        full = blocker(
            await self._writer.in_thread(lambda: counters.read(db, keys, settings)), hold
        )
        return OverBudget(full, hold) if full and not full.could_fit(hold) else None
