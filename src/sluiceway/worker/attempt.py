"""One paid call: reserve its money in the ledger, send it, and work out what to settle."""

import asyncio
import time
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from sluiceway.calls.call import NO_OVERRUN, Call, Fault, Overrun, Response, Unsupported
from sluiceway.calls.cut_prompts import cut_prompt
from sluiceway.config.vendors import VENDORS
from sluiceway.limits.limiter import BreakerUpdate, Permit
from sluiceway.money.ledger import AttemptRecord, Hold, Quote
from sluiceway.money.settling import Settlement
from sluiceway.queue.job import ClaimedJob
from sluiceway.queue.outcomes import Requeue, Wait
from sluiceway.requests.kinds import kind_of
from sluiceway.requests.structured import CUT_OFF, read_data
from sluiceway.schemas import Json, Reply
from sluiceway.units import to_usd
from sluiceway.validation import CannotCheck
from sluiceway.worker.capping import Capping, resend_if_refused
from sluiceway.worker.execution import Execution
from sluiceway.worker.feature import Parts
from sluiceway.worker.funds import Funds, OverBudget
from sluiceway.worker.routes import Model
from sluiceway.worker.sending import send

WORKER_FAILED = Response("uncertain", Fault("unknown", "the worker failed during the call"))
BYTES_A_TOKEN = 4  # As `input_estimate` counts them, which covers history and repair messages.
LONG_WAIT_S = 0.5  # For a turn to check an answer. Only slow checks take so long.

# By event loop and account.
_checks: WeakValueDictionary[tuple[object, str], asyncio.Lock] = WeakValueDictionary()


@dataclass(frozen=True, slots=True)
class Attempted:
    """A call that was made, with its answer's data if there is a schema."""

    model: Model
    record: AttemptRecord
    data: Any = None
    breaker: BreakerUpdate = field(default_factory=BreakerUpdate)
    call: Call | None = None  # None for a batch's line, whose call another process may have built.


@dataclass(frozen=True, slots=True)
class NotSent:
    """A call that was not made, because this provider cannot take some part of it."""

    provider: str
    fault: Fault


class Attempts:
    """Makes provider calls, each with its hold written to the ledger first."""

    def __init__(self, parts: Parts, funds: Funds) -> None:
        self._services, self._limiter = parts.services, parts.limiter
        self._writer, self._observer = parts.writer, parts.observer
        self._funds, self._capping = funds, Capping(parts)

    async def make(
        self, execution: Execution, model: Model, permit: Permit
    ) -> Attempted | OverBudget | NotSent | Wait | Requeue:
        """Make one call with this permit, if the budgets allow it and the job is still ours."""
        job, limiter = execution.job, self._limiter
        if execution.unsettled:  # An earlier attempt of this execution.
            await self._writer.settle(Settlement(job, execution.unsettled, None))
            execution.unsettled = None

        try:
            cap, body, hold = await self._reserve(execution, model, permit)
        except Unsupported as error:
            limiter.give_back(permit)
            return NotSent(model.name, Fault("bad_request", str(error)))
        if not isinstance(hold, Hold):
            limiter.give_back(permit)
            return hold
        job.attempts, execution.is_paid = hold.number, hold.amount > 0
        if cap != permit.demand.max_tokens:
            permit = replace(permit, demand=replace(permit.demand, max_tokens=cap))

        # Update `unsettled` after each step, so that the call is settled even if the next raises.
        execution.unsettled = AttemptRecord(job.id, hold.number, WORKER_FAILED)
        started = time.monotonic()
        response, most_output = await send(self._services, execution, model, permit, body)
        latency_ms = round(1000 * (time.monotonic() - started))
        record = charge(job, model, response, latency_ms)
        execution.unsettled = record = replace(record, unreached=hold.unreached(most_output))
        overrun = model.prices.overrun(model.call(job.request, [], cap=cap), response)
        if cut := await _find_cut(execution, model, response):
            record = _with_fault(record, cut)
        else:  # A count of part of a prompt would make later holds too small.
            self._funds.record_count(execution, response)
        model.caps.learn(job.request, job.retry_state, response)
        record = resend_if_refused(job, model, cap, record)
        # The permit goes back first, since checking the answer may take long.
        breaker = await limiter.report(permit, record.response, overrun, latency_ms / 1000)
        if not cut:  # A larger cap would not bring the rest of the prompt back.
            record = await self._capping.resend_if_cut(
                execution, model, cap, permit.overrun, record
            )
        record, data = await validate_on_loop(execution, record)
        execution.unsettled = record

        self._observer.attempt_ended(job, model.name, record, hold.amount - record.unreached)
        if breaker.opened and record.response.fault:
            self._observer.breaker_opened(model.name, record.response.fault, breaker.account)
        return Attempted(model, record, data, breaker, hold.quote.call if hold.quote else None)

    async def _reserve(
        self, execution: Execution, model: Model, permit: Permit
    ) -> tuple[int, Json, Hold | OverBudget | Wait | Requeue]:
        """Ask for a hold with the permit's cap, or with a smaller one if budgets cannot spare it.

        Return the cap, the call's body, and the ledger's answer.
        """
        job, highest = execution.job, permit.demand.max_tokens
        *generous, tight = model.cap_range(job).steps(highest)
        for cap in self._capping.worth_asking(execution, model, generous):
            body, wanted = prepare(execution, model, cap, permit.overrun)
            wanted = replace(wanted, is_optional=True)
            hold = await self._funds.reserve(execution, model, body, wanted)
            if isinstance(hold, Wait):  # It is not this job's turn, so it waits for the tight hold.
                break
            if not isinstance(hold, OverBudget):
                return cap, body, hold
            self._capping.note_scarce(hold.budget)
        body, wanted = prepare(execution, model, tight, permit.overrun)
        return tight, body, await self._funds.reserve(execution, model, body, wanted)


def prepare(
    execution: Execution,
    model: Model,
    cap: int,
    overrun: Overrun = NO_OVERRUN,
    tier: str | None = None,
) -> tuple[Json, Hold]:
    """The body of the job's next call, and the hold that must be granted before it is sent.

    Raises `Unsupported` for a part of the call that the provider cannot take or we cannot price.
    """
    job = execution.job
    call = model.call(job.request, execution.messages(), job.retry_state, cap)
    if call.unsupported:
        raise Unsupported(call.unsupported)
    body = execution.plan.rewrite(model, model.provider.prepare(call))
    model.prices.check(call)
    quote = Quote(call, partial(model.prices.hold, overrun=overrun, tier=tier))
    return body, Hold(
        job.id,
        job.lease,
        job.attempts + 1,
        job.request,
        model.name,
        model.settings.model,
        body=body,
        size=max(job.size, BYTES_A_TOKEN * job.input_estimate),
        is_released=job.is_released,
        amount=quote.price(call),
        quote=quote,
    )


def charge(
    job: ClaimedJob, model: Model, response: Response, latency_ms: int | None
) -> AttemptRecord:
    """Price the response to the job's latest attempt, and add that to the job's cost.

    A response with a count that has no price is uncertain, so its whole hold counts as spent.
    """
    if response.billing != "billed":
        return AttemptRecord(job.id, job.attempts, response, latency_ms=latency_ms)
    if keys := model.prices.unpriced(response):
        response = replace(response, billing="uncertain")
        return AttemptRecord(job.id, job.attempts, response, 0, {"unpriced": keys}, latency_ms)
    cost, price = model.prices.bill(response)
    job.cost += cost
    saved = sum(
        model.prices.prompt_cache_saving(tokens, response.service_tier, response.surcharge)
        for tokens in (response.tokens, *response.compactions)
    )
    return AttemptRecord(
        job.id, job.attempts, response, cost, price, latency_ms, prompt_cache_saved=saved
    )


async def _find_cut(execution: Execution, model: Model, response: Response) -> Fault | None:
    """Check that a server which cuts long prompts short has read the whole of this one."""
    server, job = VENDORS[model.settings.vendor].own_server, execution.job
    if not (server and server.cuts_prompts):
        return None
    call = model.call(job.request, execution.messages(), job.retry_state)
    return await asyncio.to_thread(cut_prompt, call, response)


async def validate_on_loop(
    execution: Execution, record: AttemptRecord
) -> tuple[AttemptRecord, Any]:
    """Run `validate` in a thread. An account has one check at a time, so it delays only itself."""
    request, asked_at = execution.job.request, time.monotonic()
    if request.json_schema is None:
        return record, None
    async with _checks.setdefault((asyncio.get_running_loop(), request.account), asyncio.Lock()):
        # A paid answer is worth keeping, but a cancel or a shutdown must not wait for slow checks.
        if execution.interruption and time.monotonic() - asked_at > LONG_WAIT_S:
            return _with_fault(record, execution.interruption), None
        return await asyncio.to_thread(validate, record, request.json_schema)


def validate(record: AttemptRecord, schema: Json | None) -> tuple[AttemptRecord, Any]:
    """Read the answer's data. An answer that breaks the schema becomes a fault."""
    response = record.response
    if schema is None or response.fault or response.tool_calls:
        return record, None
    if response.finish_reason == "length":
        return _with_fault(record, CUT_OFF), None
    try:
        return record, read_data(response.text, schema)
    except CannotCheck as error:
        return _with_fault(record, Fault("bad_request", str(error), is_final=True)), None
    except ValueError as error:
        return _with_fault(record, Fault("invalid_response", str(error).replace("\0", ""))), None


def _with_fault(record: AttemptRecord, fault: Fault) -> AttemptRecord:
    return replace(record, response=replace(record.response, fault=fault))


def reply_of(job: ClaimedJob, attempted: Attempted, degraded: bool) -> Reply:
    """Build the job's reply from its successful attempt."""
    model, response = attempted.model, attempted.record.response
    call = attempted.call or model.call(job.request, job.request.messages)
    fields = {
        "job_id": job.id,
        "data": attempted.data,
        "provider": model.name,
        "source": "provider",
        "degraded": degraded,
        "cause": job.retry_state.detour if degraded else None,
        "ignored": model.provider.ignored(call),
        "input_tokens": response.tokens.input,
        "cached_tokens": response.tokens.cached,
        "cache_write_tokens": response.tokens.cache_write,
        "output_tokens": response.tokens.output,
        "reasoning_tokens": response.tokens.reasoning,
        "request_id": response.request_id,
        "latency_ms": attempted.record.latency_ms or 0,
        "attempts": job.attempts,
        "cost_usd": to_usd(job.cost),
    }
    return Reply(**fields | kind_of(job.request).answer(job.retry_state, response, model.settings))
