"""Settling a batch's lines. Each is judged, priced and recovered by the code for a live call."""

import copy
import json
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from redis import RedisError

from sluiceway.calls.call import Fault, Response
from sluiceway.calls.caps import GROWTH, is_cut_short
from sluiceway.calls.recovery import TRANSIENT, RetryAction, recover
from sluiceway.calls.stops import Stops
from sluiceway.config.sections import UNINFORMED_CAP
from sluiceway.errors import Kind
from sluiceway.features.batches import store
from sluiceway.features.batches.context import AGAIN, Context, in_pages
from sluiceway.features.batches.store import Batch, Line
from sluiceway.money.ledger import AttemptRecord
from sluiceway.money.settling import Settlement
from sluiceway.providers.adapter import Adapter
from sluiceway.providers.batches import TOO_LARGE, LineResult
from sluiceway.queue.finished import FEW
from sluiceway.queue.job import ClaimedJob
from sluiceway.queue.outcomes import Done, Failed, Outcome
from sluiceway.queue.transitions import Notify
from sluiceway.redis.results import storing
from sluiceway.requests.kinds import kind_of
from sluiceway.requests.replies import reissue
from sluiceway.schemas import Reply
from sluiceway.units import to_nano
from sluiceway.worker import fallback
from sluiceway.worker.attempt import Attempted, charge, reply_of, validate
from sluiceway.worker.capping import larger_cap, resend_if_refused, resend_with
from sluiceway.worker.execution import Execution
from sluiceway.worker.executor import log_bug
from sluiceway.worker.router import Unanswered
from sluiceway.worker.routes import Model

CAP_NAMES = ("max_tokens", "max_completion_tokens", "max_output_tokens")  # In a line's body.
ERASED = Fault("cancelled", "its request was erased while its batch ran")


@dataclass
class _Judged:
    line: Line
    record: AttemptRecord | None
    outcome: Outcome | Unanswered | None  # None leaves the job as it is.


async def settle(context: Context, batch: Batch, results: Mapping[int, LineResult | None]) -> None:
    """Settle the lines at these positions that are still open. None stands for no result."""
    still_open = await context.run(store.open_lines, context.services.db, batch.id, results)
    for page in in_pages(still_open):
        await _settle_page(context, batch, {each.position: results[each.position] for each in page})
        with suppress(RedisError):  # Let Redis catch up, or live jobs would queue behind the lines.
            await context.services.redis.call(("PING",))


async def _settle_page(
    context: Context, batch: Batch, results: Mapping[int, LineResult | None]
) -> None:
    while judged := await context.run(_judge_all, context, batch, results):
        notify = Notify.IF_CALLBACKS if batch.lines > FEW else Notify.BY_MESSAGE
        settlements = [
            Settlement(each.line.job, each.record, await _outcome(context, each), notify)
            for each in judged
        ]
        if await context.run(_store, context, batch, judged, settlements):
            return


async def _outcome(context: Context, judged: _Judged) -> Outcome | None:
    if not isinstance(judged.outcome, Unanswered):
        return judged.outcome
    execution = Execution(judged.line.job)
    if route := context.routes.get(execution.job.request.route):
        return await fallback.decide(context.services, execution, route, judged.outcome)
    return execution.failure()


def _judge_all(
    context: Context, batch: Batch, results: Mapping[int, LineResult | None]
) -> list[_Judged]:
    judged = []
    answers: dict[int, Reply] = {}
    model, adapter = context.as_packed(batch)
    for line in store.read_lines(context.services.db, batch.id, results, uuid.uuid4().hex):
        job, result = line.job, results[line.position]
        record = fault = reply = None
        if line.number:
            attempted = _attempted(model, adapter, batch, line, result)
            record, fault = attempted.record, attempted.record.response.fault
            if not fault and job.is_readable:  # Else it has been erased.
                route = context.routes.get(job.request.route)
                degraded = bool(route and context.provider not in route.pools[0])
                # The line has every text, whatever the job has done in parts since it went live.
                whole = replace(job, retry_state=replace(job.retry_state, parts=None))
                reply = reply_of(whole, attempted, degraded).model_copy(update={"batched": True})
                answers[line.position] = reply
        outcome: Outcome | Unanswered | None = None
        if not line.is_waiting:
            pass
        elif reply:  # Even a job that was sent live takes it, if its live call has not begun.
            outcome = Done(reply)
        elif shared := answers.get(line.position):
            reply = reissue(shared, "shared", job.id, job.attempts, job.cost)
            outcome = Done(reply, saved=to_nano(shared.cost_usd))
        elif job.backlog == batch.backlog:
            response, was_run = record.response if record else None, bool(result and result.status)
            outcome = _recover(context, batch, job, response, was_run)
        judged.append(_Judged(line, record, outcome))
    return judged


def _attempted(
    model: Model, adapter: Adapter, batch: Batch, line: Line, result: LineResult | None
) -> Attempted:
    cost_before = line.job.cost
    try:
        return _judge(model, adapter, batch, line, result)
    except Exception as error:  # noqa: BLE001 - A bug that one line meets must not stop the others.
        response = Response("uncertain", log_bug(line.job, error))
        line.job.cost = cost_before
        record = AttemptRecord(line.job.id, line.number or 0, response, batch=batch.id)
        return Attempted(model, record)


def _judge(
    model: Model, adapter: Adapter, batch: Batch, line: Line, result: LineResult | None
) -> Attempted:
    request = json.loads(line.body or "{}") if result and result.status else {}
    if not result or not result.status:
        response = unanswered(batch, is_known=bool(result))
    elif result.is_too_large:
        response = Response("uncertain", TOO_LARGE)
    elif request:
        headers = {"x-request-id": result.request_id} if result.request_id else {}
        # Reading takes the vectors out of a body, and this one may have to be read again.
        response = adapter.read(request, result.status, copy.copy(result.body), headers)
        response = Stops(model.settings.params | line.job.request.params, request).applied(response)
    else:
        response = adapter.failed(
            "uncertain" if result.status < 300 else "rejected", ERASED, result.body
        )
    record = charge(line.job, model, replace(response, service_tier="batch"), None)
    at_live_price = model.prices.bill(replace(response, service_tier=None))[0] if record.cost else 0
    discount = max(at_live_price - record.cost, 0)
    record = replace(record, number=line.number or 0, batch=batch.id, discount=discount)
    if cap := next(filter(None, map(request.get, CAP_NAMES)), None):
        record = _resend_for_cap(line.job, model, cap, record)
    return Attempted(model, *validate(record, line.job.request.json_schema))


def _resend_for_cap(
    job: ClaimedJob, model: Model, cap: int, record: AttemptRecord
) -> AttemptRecord:
    """Have a line sent again if a cap that we chose was refused, or cut its answer off."""
    model.caps.learn(job.request, job.retry_state, record.response)
    if larger := larger_cap(job, model, cap, record):
        # With the most generous cap, only a few lines would fit in the budget's share at a time.
        return resend_with(job, min(larger, max(GROWTH * cap, UNINFORMED_CAP)), record)
    return resend_if_refused(job, model, cap, record)


def unanswered(batch: Batch, is_known: bool) -> Response:
    """How to record a line that has no reply. `is_known` if the provider named it as never run.

    Unless the batch was sent and then lost, the provider did not run the lines that are still open.
    """
    if batch.ending == "lost" and batch.sent_at and not is_known:
        return Response("uncertain", Fault("unknown", f"its batch was lost: {batch.error}"))
    if batch.ending in ("refused", "too_large"):
        kind: Kind = "too_large" if batch.ending == "too_large" else "bad_request"
        return Response("rejected", Fault(kind, f"its batch was refused: {batch.error}"))
    if batch.withdrawn_for not in (None, "late"):
        return Response("unsent", Fault("cancelled", "its batch was withdrawn before it ran"))
    if batch.ending == "unsent" or not batch.sent_at:
        return Response("unsent", Fault("worker_lost", "its batch never reached the provider"))
    return Response("unsent", Fault("timeout", "its batch ended before it ran"))


def _recover(
    context: Context, batch: Batch, job: ClaimedJob, response: Response | None, was_run: bool
) -> Outcome | Unanswered:
    """What becomes of a job that waited for a line and got no answer from it."""
    fault = response.fault if response else None
    if not response or not fault or fault.kind == "cancelled":
        pass
    elif was_run and fault.kind == "bad_request" and "batch" in fault.message.lower():
        return context.go_live(job)  # It has a parameter that only live calls take.
    elif was_run and (
        state := kind_of(job.request).advance(job.request, job.retry_state, response)
    ):
        job.retry_state = state
    # What befalls a whole batch is not the job's failure. But an expiry has to use up an
    # attempt, or the job could wait for ever.
    elif was_run or fault.kind in TRANSIENT:
        action, job.retry_state = recover(
            job.retry_state,
            fault,
            provider=context.provider,
            pool=context.pool_of(job),
            max_attempts=context.model.settings.max_attempts,
            text=response.text,
        )
        if action is RetryAction.GIVE_UP:
            return Unanswered()
    return context.go_live(job) if batch.sends_jobs_live else AGAIN


def _store(
    context: Context, batch: Batch, judged: list[_Judged], settlements: list[Settlement]
) -> bool:
    """Return False if another worker was quicker with one of the lines."""
    services = context.services
    stored = context.settle(settlements, batch.id, {each.line.position for each in judged})
    if stored is None:
        return False
    for each, settlement, is_stored in zip(judged, settlements, stored, strict=True):
        job, outcome = settlement.job, settlement.outcome if is_stored else None
        if each.record:
            context.observer.attempt_ended(job, context.provider, each.record, each.line.hold)
        if isinstance(outcome, Done | Failed):
            context.observer.job_ended(job, outcome)
            if settlement.notify is Notify.IF_CALLBACKS and not job.canvas:  # No task will.
                ending = outcome.reply if isinstance(outcome, Done) else outcome.error
                limits = services.settings.results
                services.redis.send(storing(job.id, ending, limits, is_transient=job.is_transient))
        if isinstance(outcome, Done) and outcome.reply.source == "provider" and job.cache_key:
            is_whole = not is_cut_short(job.request, outcome.reply.finish_reason)
            services.cache.complete(job.cache_key, job.id, outcome.reply, is_whole)
    return True
