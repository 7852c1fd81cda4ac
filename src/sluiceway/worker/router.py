"""Trying a route's models in order, until one answers, the job has to wait, or none is left."""

import asyncio
import math
import random
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sluiceway.calls.call import Fault, Response
from sluiceway.calls.recovery import DEAD_KEY, NOT_CALLED, RetryAction, backoff, recover
from sluiceway.config.sections import Pool
from sluiceway.limits.limiter import CircuitOpen, Demand, Permit, Throttled
from sluiceway.money.budgets import Payer
from sluiceway.money.turns import budget_backlog
from sluiceway.queue.backlog import Backlog, quota_backlog
from sluiceway.queue.job import ClaimedJob
from sluiceway.queue.outcomes import Done, Outcome, Requeue, Retry, Wait
from sluiceway.requests.kinds import kind_of
from sluiceway.worker.attempt import Attempted, Attempts, NotSent, reply_of
from sluiceway.worker.execution import Execution
from sluiceway.worker.feature import Feature, Parts
from sluiceway.worker.funds import Funds, OverBudget
from sluiceway.worker.routes import Model, Route

MAX_SLEEP_S = 0.5  # A job sleeps this long for quota in its slot. For longer, it joins the backlog.
POLL_S = 0.02  # Of a job that waits for a call to end at the member that it prefers.

Admission = Permit | Throttled | list[CircuitOpen]


@dataclass(frozen=True, slots=True)
class Unanswered:
    """No model answered. The job's retry state has the latest fault."""

    # What the job could still wait for.
    open_circuits: tuple[CircuitOpen, ...] = ()
    over_budget: OverBudget | None = None


class Router:
    """Chooses the model for each attempt, gets its quota, and applies the retry policy."""

    def __init__(self, parts: Parts, features: Sequence[Feature], funds: Funds) -> None:
        services = parts.services
        self._db, self._limiter, self._settings = services.db, parts.limiter, services.settings
        self._models, self._presence, self._features = parts.routes.models, parts.presence, features
        self._funds = funds
        self._attempts = Attempts(parts, self._funds)
        self._sleeping: Counter[object] = Counter()
        self._polling: defaultdict[object, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def route(self, execution: Execution, route: Route) -> Outcome | Unanswered:
        """Try the route's pools in order, until the job has an outcome or no model is left."""
        job, unanswered = execution.job, Unanswered()
        if execution.must_stop(self._db.now()):
            return unanswered
        for pool in route.pools:
            while models := self._candidates(job, pool, unanswered):
                match await self._try_once(execution, models):
                    case Throttled("paused") if self._fails_over(job, route, pool, models):
                        break
                    case Throttled(reason):
                        return Wait(reason, self._backlog(job, models))
                    case list(circuits):
                        _record_skip(execution, circuits[-1])
                        skipped = (*unanswered.open_circuits, *circuits)
                        unanswered = replace(unanswered, open_circuits=skipped)
                        break
                    case OverBudget(budget, hold) if budget.could_fit(hold):
                        return Wait("holds", budget_backlog(budget.scope), hold_needed=hold)
                    case OverBudget(budget, hold) as refusal:
                        execution.record_fault(Fault("budget", budget.refusal(hold)))
                        unanswered = replace(unanswered, over_budget=refusal)
                    case Attempted() as attempted:
                        fault = _advance(job, attempted.record.response)
                        if not fault and kind_of(job.request).needs_more(
                            job.request, job.retry_state
                        ):
                            continue
                        if not fault:
                            return Done(reply_of(job, attempted, degraded=pool != route.pools[0]))
                        if execution.interruption:
                            return Requeue()
                        if end := self._recover(job, attempted, fault, pool, models):
                            return end
                    case NotSent(name, problem):
                        job.retry_state = job.retry_state.after(problem, name).without(name)
                    case end:
                        return end
        return unanswered

    async def _try_once(
        self, execution: Execution, models: Sequence[Model]
    ) -> Attempted | Throttled | list[CircuitOpen] | OverBudget | NotSent | Unanswered | Outcome:
        """Get a permit from one of these models, and call it."""
        if execution.must_stop(self._db.now()):
            return Unanswered()
        if execution.interruption:
            return Requeue()
        _update_estimate(execution)
        for feature in self._features:
            if outcome := await feature.check_call(execution, models):
                return outcome
        if self._may_be_over_budget(execution.job) and (
            refusal := await self._funds.check(execution, models)
        ):
            return refusal
        models = _in_order(execution, models)
        permit = await self._wait_for_preferred(execution, models[0]) or await self._admit(
            execution.job, models
        )
        if not isinstance(permit, Permit):
            return permit
        if execution.must_stop(self._db.now()):  # The deadline passed while it slept for quota.
            self._limiter.give_back(permit)
            return Unanswered()
        return await self._attempts.make(execution, self._models[permit.provider], permit)

    def _recover(
        self,
        job: ClaimedJob,
        attempted: Attempted,
        fault: Fault,
        pool: Pool,
        models: Sequence[Model],
    ) -> Wait | Retry | Unanswered | None:
        """Apply the retry policy to a failed call. None means to try again at once."""
        model, breaker, now = attempted.model, attempted.breaker, self._db.now()
        if breaker.probe_failed:
            job.retry_state = replace(job.retry_state, probed_at=now)
        # A probe is made for all the jobs that wait, so it uses up an attempt only if it may have
        # cost money. The next try finds the breaker open, and moves on.
        is_free = attempted.record.response.billing in ("rejected", "unsent")
        if breaker.is_key_dead or (breaker.probe_failed and is_free):
            job.retry_state = job.retry_state.after(fault, model.name)
            return None
        is_own_429 = fault.kind == "rate_limit" and fault.blame == "request"
        throttled_too_long = breaker.throttled_too_long
        if is_own_429:
            since = job.retry_state.own_429s_since or now
            job.retry_state = replace(job.retry_state, own_429s_since=since)
            throttled_too_long = now + (fault.retry_after or 0) - since >= model.settings.max_outage
        action, job.retry_state = recover(
            job.retry_state,
            fault,
            provider=model.name,
            pool=pool,
            max_attempts=model.settings.max_attempts,
            max_outage=model.settings.max_outage,
            text=attempted.record.response.text,
            throttled_too_long=throttled_too_long,
        )
        if action is RetryAction.WAIT:
            job.waited_for, job.backlog = "rate_limit", self._backlog(job, models)
            return Wait("rate_limit", job.backlog)
        if action is RetryAction.BACK_OFF:
            job.backlog = self._backlog(job, models)
            state = job.retry_state
            failures = state.own_429s if is_own_429 else state.failures[model.name]
            delay = backoff(job.id, failures, self._settings.retry)
            return Retry(max(delay, fault.retry_after or 0))
        return Unanswered() if action is RetryAction.GIVE_UP else None

    def _candidates(self, job: ClaimedJob, pool: Pool, so_far: Unanswered) -> list[Model]:
        """The pool's models that the job may still try. With a budget spent, only free ones."""
        left = [self._models[name] for name in pool if name not in job.retry_state.dropped]
        return [model for model in left if model.prices.free or not so_far.over_budget]

    def _fails_over(
        self, job: ClaimedJob, route: Route, pool: Pool, models: Sequence[Model]
    ) -> bool:
        """Whether an operator has failed these models over, and a later pool can take the job."""
        later = {name for each in route.pools[route.pools.index(pool) + 1 :] for name in each}
        failover = self._presence.controls.failover_providers
        is_failed_over = all(model.name in failover for model in models)
        return is_failed_over and bool(later - failover - set(job.retry_state.dropped))

    def _may_be_over_budget(self, job: ClaimedJob) -> bool:
        spent = self._presence.spent_budgets
        return bool(spent) and not spent.isdisjoint(Payer.of(job.request).scopes)

    def _has_another_key(self, provider: str, account: str) -> bool:
        """Whether some live worker has a key for this provider that is not known to be dead."""
        keys = [(provider, each) for each in self._presence.fleet().keys_of(provider)]
        return any(each.seen_by(account).probe_in is None for each in self._limiter.peek_as(keys))

    def _backlog(self, job: ClaimedJob, models: Sequence[Model]) -> Backlog:
        return quota_backlog(tuple(model.name for model in models), job.backlog, self._settings)

    async def _wait_for_preferred(self, execution: Execution, model: Model) -> Permit | None:
        """Get a permit from the preferred member, waiting for one of its calls to end if need be.

        None means that any member may take the job. Only the first of the jobs that wait polls.
        """
        job, plan = execution.job, execution.plan
        if not plan.patience or model.name != plan.preferred:
            return None
        give_up_at = time.monotonic() + plan.patience
        async with self._polling["preferred", job.priority, model.name]:
            while time.monotonic() < give_up_at and not execution.interruption:
                answer, _ = await self._ask_limiter(job, [model])
                if not isinstance(answer, Throttled) or answer.reason != "max_concurrency":
                    return answer if isinstance(answer, Permit) else None
                await asyncio.sleep(POLL_S)
        return None

    async def _admit(self, job: ClaimedJob, models: Sequence[Model]) -> Admission:
        """Ask for a permit, and sleep for one that is less than `MAX_SLEEP_S` away.

        Of the jobs that sleep for the same models at one priority, only the first polls. None has
        reserved anything, so a high job can go before them.
        """
        give_up_at = time.monotonic() + MAX_SLEEP_S
        answer, ready_at = await self._ask_limiter(job, models)
        group = (job.priority, *sorted(model.name for model in models))
        if (
            isinstance(answer, Throttled)
            and ready_at + self._sleeping[group] * answer.pace / len(models) <= give_up_at
        ):
            self._sleeping[group] += 1
            try:
                async with self._polling[group]:
                    while ready_at <= give_up_at:
                        await asyncio.sleep(ready_at - time.monotonic())
                        answer, ready_at = await self._ask_limiter(job, models)
            finally:
                self._sleeping[group] -= 1
        if isinstance(answer, Permit) and answer.wait:
            await asyncio.sleep(answer.wait)
        return answer

    async def _ask_limiter(
        self, job: ClaimedJob, models: Sequence[Model]
    ) -> tuple[Admission, float]:
        """Ask for each model in turn. Return the answer, and when it is worth asking again."""
        throttled, open_circuits = [], []
        for model in models:
            if model.name in self._presence.controls.paused_providers:
                throttled.append(Throttled("paused"))
                continue
            caps = model.cap_range(job)
            job.chosen_cap = caps.tight if model.caps.are_ours(job.request) else None
            demand = Demand(
                job.id,
                job.input_estimate,
                caps.tight,
                job.priority,
                released=job.waited_for is not None,
                reserve=MAX_SLEEP_S if job.priority == 0 and len(models) == 1 else 0,
                account=job.request.account,
                generous_cap=caps.generous if caps.generous > caps.tight else None,
                may_owe=caps.is_only_try,
            )
            match await self._limiter.admit(model.name, demand):
                case Permit() as permit:
                    return permit, math.inf
                case Throttled() as answer:
                    throttled.append(answer)
                case CircuitOpen(cause=cause) if cause in DEAD_KEY and (
                    await asyncio.to_thread(self._has_another_key, model.name, demand.account)
                ):
                    throttled.append(Throttled("turn"))  # The dispatcher sends it to that worker.
                case CircuitOpen() as answer:
                    open_circuits.append(answer)
        if not throttled:
            return open_circuits, math.inf
        soonest = min(throttled, key=lambda each: each.wait or math.inf)
        return soonest, time.monotonic() + (soonest.wait or math.inf)


def _in_order(execution: Execution, models: Sequence[Model]) -> list[Model]:
    """Shuffle the models, with the job's preferred one first and those that failed it last."""
    failures, preferred = execution.job.retry_state.failures, execution.plan.preferred
    return sorted(
        models, key=lambda m: (failures.get(m.name, 0), m.name != preferred, random.random())
    )


def _update_estimate(execution: Execution) -> None:
    """Estimate the input tokens again, if history, repair messages or parts change them."""
    job, state = execution.job, execution.job.retry_state
    if execution.history or state.correction or state.parts:
        job.input_estimate = kind_of(job.request).estimate(job.request, execution.messages(), state)


def _advance(job: ClaimedJob, response: Response) -> Fault | None:
    """Record a step of a job that is done in parts. Return a fault that is left to recover from."""
    if state := kind_of(job.request).advance(job.request, job.retry_state, response):
        job.retry_state = state
        return None
    return response.fault


def _record_skip(execution: Execution, circuit: CircuitOpen) -> None:
    """Record that the job passed over a provider because its breaker is open."""
    state = execution.job.retry_state
    message = NOT_CALLED.format(cause=circuit.cause)
    if (state.provider, state.cause) == (circuit.provider, circuit.cause):
        message = state.message  # The job met this failure itself, so it has the details.
    execution.record_fault(Fault(circuit.cause, message), circuit.provider)
