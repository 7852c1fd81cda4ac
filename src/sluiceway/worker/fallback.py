"""What becomes of a job that no model answered: it waits, takes a fallback, or fails.

A fallback is a stale cache entry, an offline provider's rule, or the request's own `fallback`.
"""

from dataclasses import replace

from sluiceway.calls.call import Fault
from sluiceway.calls.recovery import NO_FALLBACK, outage_may_pass, waits_out_outage
from sluiceway.limits.limiter import CircuitOpen
from sluiceway.money.budgets import period_end
from sluiceway.money.ledger import AttemptRecord
from sluiceway.queue.backlog import Backlog, first_backlog
from sluiceway.queue.job import ClaimedJob
from sluiceway.queue.outcomes import Done, Outcome, Wait
from sluiceway.queue.services import Services
from sluiceway.requests.replies import fallback_reply, reissue
from sluiceway.schemas import Reply
from sluiceway.worker.attempt import validate_on_loop
from sluiceway.worker.execution import Execution
from sluiceway.worker.router import Unanswered
from sluiceway.worker.routes import Model, Route

AWAIT_PROBE_S = 2  # How long a job waits to learn whether a probe under way succeeds.


async def decide(
    services: Services, execution: Execution, route: Route, unanswered: Unanswered
) -> Outcome:
    """Choose between waiting out an outage, a fallback, waiting for budget, and failing."""
    job = execution.job
    if job.retry_state.cause in NO_FALLBACK:
        return execution.failure()
    found = await _find(services, execution, route)
    if waits_out_outage(job.request.priority, has_fallback=bool(found)) and (
        wait := _wait_for_provider(services, job, unanswered)
    ):
        return wait
    if found:
        reply = reissue(found, found.source, job.id, job.attempts, job.cost)
        return Done(reply.model_copy(update={"degraded": True, "cause": job.retry_state.cause}))
    refused = unanswered.over_budget.hold if unanswered.over_budget else 0
    wait = _wait_for_budget(services, job, unanswered)
    return wait or replace(execution.failure(), hold_needed=refused)


async def _find(services: Services, execution: Execution, route: Route) -> Reply | None:
    """Find a fallback answer: a stale one, an offline rule's, or the request's own."""
    job = execution.job
    if job.cache_key and (stale := await services.cache.stale(job.cache_key)):
        return stale.model_copy(update={"source": "stale"})
    for model in route.offline:
        if reply := await _ask_offline(job, model):
            return reply
    return None if job.request.fallback is None else fallback_reply(job.id, job.request)


async def _ask_offline(job: ClaimedJob, model: Model) -> Reply | None:
    body = model.provider.prepare(model.call(job.request, job.request.messages))
    response = await model.provider.send(body, lambda text: None)
    if not (fault := response.fault):
        # With an execution of its own, so that a shutdown does not cost the job its fallback.
        record, data = await validate_on_loop(Execution(job), AttemptRecord(job.id, 0, response))
        if not record.response.fault:
            return Reply(
                job_id="", text=response.text, data=data, provider=model.name, source="offline"
            )
        fault = Fault("invalid_response", "the rule's text does not fit the schema")
    if not job.retry_state.cause:  # The route has only offline providers.
        job.retry_state = job.retry_state.after(fault, model.name)
    return None


def _wait_for_provider(services: Services, job: ClaimedJob, unanswered: Unanswered) -> Wait | None:
    """Wait for the providers whose breakers are open, if any may still come back in time."""
    now = services.db.now()
    since = job.retry_state.outage_since or now

    def wait_until(circuit: CircuitOpen) -> float:
        """Each new outage of a provider gets the whole of its `max_outage`."""
        began = max(since, now - circuit.down_for)
        until = began + services.settings.providers[circuit.provider].max_outage
        if outage_may_pass(circuit.cause, circuit.has_answered, job.request.priority == "low"):
            return until
        return min(until, now + AWAIT_PROBE_S) if circuit.probing else now

    untils = {each.provider: wait_until(each) for each in unanswered.open_circuits}
    if not (providers := [provider for provider, until in untils.items() if until > now]):
        return None
    job.retry_state = replace(job.retry_state, outage_since=since)
    return Wait("outage", Backlog.of("outage", *providers), max(untils.values()))


def _wait_for_budget(services: Services, job: ClaimedJob, unanswered: Unanswered) -> Wait | None:
    """Sleep until the spent budget's next period, if the settings say to wait."""
    settings, refusal = services.settings.budget, unanswered.over_budget
    if not refusal or settings.when_spent != "wait":
        return None
    if refusal.budget.is_too_small(refusal.hold):  # It would not fit in any later period either.
        return None
    job.backlog = first_backlog(job.request, services.settings)
    job.retry_state = job.retry_state.batching_again()
    until = period_end(refusal.budget.period, settings.timezone)
    return Wait("budget", until=until, hold_needed=refusal.hold) if until else None
