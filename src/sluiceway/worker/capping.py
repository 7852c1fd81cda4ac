"""Fitting a cap that we chose to the job's budgets, and sending again a call that it spoiled."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from sluiceway.calls.call import Overrun
from sluiceway.calls.caps import to_resend
from sluiceway.money import counters
from sluiceway.money.budgets import BudgetState, Payer
from sluiceway.money.ledger import AttemptRecord
from sluiceway.queue.job import ClaimedJob
from sluiceway.worker.execution import Execution
from sluiceway.worker.feature import Parts
from sluiceway.worker.routes import Model

SCARCE_FOR_S = 1  # Remembering a budget's refusal this long saves most jobs a transaction.


class Capping:
    """Says which caps a job's budgets are likely to allow. The ledger has the last word."""

    def __init__(self, parts: Parts) -> None:
        self._services, self._writer = parts.services, parts.writer
        self._scarce: dict[str, BudgetState] = {}  # By scope, as each last refused a generous cap.

    def worth_asking(
        self, execution: Execution, model: Model, caps: Sequence[int]
    ) -> Iterator[int]:
        """Yield these generous caps, but for those that a budget has just shown it cannot spare."""
        request = execution.job.request
        for cap in caps:
            if known := self._scarce.keys() & Payer.of(request).scopes:
                amount = model.prices.hold(model.call(request, execution.messages(), cap=cap))
                if not all(self._scarce[scope].can_spare(amount) for scope in known):
                    continue
            yield cap

    def note_scarce(self, budget: BudgetState) -> None:
        """Remember for a moment that this budget could not spare a generous cap."""
        if not self._scarce:
            asyncio.get_running_loop().call_later(SCARCE_FOR_S, self._scarce.clear)
        self._scarce[budget.scope] = budget

    async def resend_if_cut(
        self, execution: Execution, model: Model, cap: int, overrun: Overrun, record: AttemptRecord
    ) -> AttemptRecord:
        """Have an answer that our own cap cut off asked for again, if the budgets can pay.

        If they cannot pay for twice the cap, the job keeps the answer that it has.
        """
        job, services = execution.job, self._services
        if not (larger := larger_cap(job, model, cap, record)):
            return record
        call = model.call(job.request, execution.messages(), job.retry_state, larger)
        own_hold = model.prices.hold(replace(call, max_tokens=cap), overrun)
        keys = Payer.of(job.request).budgets(services.today())
        read = partial(counters.read, services.db, keys, services.settings.budget)
        affordable = larger
        for budget in await self._writer.in_thread(read):
            if budget.cap is None:
                continue
            room = max(0, budget.cap - budget.used - record.cost)
            if budget.held > own_hold:  # Other jobs go on spending while this one awaits its hold.
                room //= 2
            affordable = min(affordable, model.prices.cap_within(room, call, overrun))
        if affordable < min(larger, 2 * cap):
            return record
        return resend_with(job, affordable, record)


def resend_if_refused(
    job: ClaimedJob, model: Model, cap: int, record: AttemptRecord
) -> AttemptRecord:
    """Have a call sent again with a lower cap, if the model refused ours as too large."""
    response = record.response
    state = model.caps.after_refusal(
        job.request, job.retry_state, job.input_estimate, cap, response
    )
    if not state:
        return record
    job.retry_state = state
    return replace(record, response=to_resend(response))


def larger_cap(job: ClaimedJob, model: Model, cap: int, record: AttemptRecord) -> int | None:
    """The most that the job could ask again with, or None unless our cap cut its answer off."""
    response = record.response
    return model.caps.after_cut(job.request, job.retry_state, job.input_estimate, cap, response)


def resend_with(job: ClaimedJob, cap: int, record: AttemptRecord) -> AttemptRecord:
    """Have a call whose answer was cut off sent again with this larger cap."""
    job.retry_state = replace(job.retry_state, next_cap=cap)
    return replace(record, response=to_resend(record.response))
