"""Finding room in a job's budgets for its next call."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sluiceway.calls.call import Response
from sluiceway.calls.tokens import has_file
from sluiceway.money import counters
from sluiceway.money.budgets import BudgetState, Payer, blocker
from sluiceway.money.ledger import Hold, Reservation
from sluiceway.money.turns import Turns, budget_backlog
from sluiceway.providers.http.provider import HttpProvider
from sluiceway.queue.job import ClaimedJob
from sluiceway.queue.outcomes import Requeue, Wait
from sluiceway.requests.prefixes import LONG_BYTES
from sluiceway.schemas import Json
from sluiceway.worker.counts import Counts
from sluiceway.worker.execution import Execution
from sluiceway.worker.feature import Parts
from sluiceway.worker.routes import Model

COUNT_TIMEOUT_S = 10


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
        self._counts = Counts(parts.services.redis)

    async def reserve(
        self, execution: Execution, model: Model, body: Json, hold: Hold
    ) -> Hold | OverBudget | Wait | Requeue:
        """Return the hold that was granted, if the budgets allow it and the job is still ours.

        The provider is asked to count the prompt if it has a file, which would otherwise be held at
        the model's whole context, and before a call that might fit is refused for good.
        """
        hold = await self._by_earlier_count(execution, model, body, hold)
        call = hold.quote and hold.quote.call
        if hold.amount and call and call.counted is None and has_file(call):
            hold = await self._counted(execution, model, body, hold)
        answer = await self._ask(execution, hold)
        if isinstance(answer, OverBudget) and not hold.is_optional:
            least = hold.with_call(counted=_fewest_tokens(execution.job))
            if _count_may_help(answer.budget, least.amount, hold.amount):
                tight = await self._counted(execution, model, body, hold)
                if tight.amount < hold.amount:
                    return await self._ask(execution, tight)
        return answer

    def record_count(self, execution: Execution, response: Response) -> None:
        """Keep the tokens that the provider counted for the call that `reserve` last granted."""
        if execution.prompt:
            self._counts.record(execution.job, execution.prompt, response)

    async def check(self, execution: Execution, models: Sequence[Model]) -> OverBudget | None:
        """Find a spent budget that refuses all of these models, without taking their quota."""
        db, settings, job = self._services.db, self._services.settings.budget, execution.job

        def cheapest(counted: int | None) -> int:
            asked = (job.request, execution.messages(), job.retry_state)
            calls = ((each, each.call(*asked, each.cap_range(job).tight)) for each in models)
            return min(each.prices.hold(replace(call, counted=counted)) for each, call in calls)

        keys, hold = Payer.of(job.request).budgets(self._services.today()), cheapest(None)
        budgets = await self._writer.in_thread(lambda: counters.read(db, keys, settings))
        if not (full := blocker(budgets, hold)) or full.could_fit(hold):
            return None
        may_fit = _count_may_help(full, cheapest(_fewest_tokens(job)), hold)
        return None if may_fit else OverBudget(full, hold)

    async def _ask(self, execution: Execution, hold: Hold) -> Hold | OverBudget | Wait | Requeue:
        if hold.amount and (scope := self._turns.must_wait_for(execution.job)):
            return Wait("holds", budget_backlog(scope), hold_needed=hold.amount)
        reservation = await self._writer.hold(hold)
        if isinstance(reservation, BudgetState):
            return OverBudget(reservation, hold.amount)
        return hold if reservation is Reservation.GRANTED else Requeue()

    async def _by_earlier_count(
        self, execution: Execution, model: Model, body: Json, hold: Hold
    ) -> Hold:
        """Price a long prompt's hold by what the provider counted for an earlier turn."""
        job, execution.prompt = execution.job, None
        if hold.amount and hold.size >= LONG_BYTES and job.request.kind == "chat":
            execution.prompt = await self._counts.look_up(job, model, body)
        if not (tokens := execution.prompt and execution.prompt.tokens):
            return hold
        return min(hold, hold.with_call(counted=tokens), key=lambda each: each.amount)

    async def _counted(self, execution: Execution, model: Model, body: Json, hold: Hold) -> Hold:
        """Price the hold by the provider's count of its prompt, if that comes in time."""
        key, counts = (model.name, hold.number), execution.counts
        if key not in counts and hold.quote and isinstance(model.provider, HttpProvider):
            counts[key] = None
            left = (execution.job.deadline_at or math.inf) - self._services.db.now()
            try:
                async with asyncio.timeout(min(left, COUNT_TIMEOUT_S)) as execution.timer:
                    counts[key] = await model.provider.count(hold.quote.call, body)
            except TimeoutError:
                pass
            finally:
                execution.timer = None
        return hold.with_call(counted=counts[key]) if counts.get(key) else hold


def _fewest_tokens(job: ClaimedJob) -> int:
    """Fewer tokens than any likely count of the prompt: one for every sixteen bytes."""
    return job.input_estimate // 4


def _count_may_help(budget: BudgetState, least: int, hold: int) -> bool:
    """Whether the least hold would fit where this one never will, now or in a later period."""
    if budget.is_too_small(hold):
        return not budget.is_too_small(least)
    return budget.could_fit(least) and not budget.could_fit(hold)
