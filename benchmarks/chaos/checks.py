"""What has to be true afterwards. Each check yields what it finds wrong."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise
from typing import Any

from benchmarks.chaos.faults import MAX_STALL_S, Fault
from benchmarks.chaos.traffic import CAPPED, LiveJobs
from sluiceway.testing.simulator import Record

USD_PER_TOKEN = Decimal("0.00001")
# A call is a fault's to cut off until its answer is stored, which an earlier fault can put off.
REACH_S = 20
# A request whose stream broke is a new job when it is sent again. This ends the first job's prompt.
BROKEN = " (broken)"


@dataclass(frozen=True)
class Evidence:
    accepted: dict[str, str]  # Prompt: job id. A prompt begins with its account's name.
    heard: dict[str, str]  # Job id: the state that its submitter was told.
    jobs: dict[str, Any]
    endings: Counter[str]  # How often an outcome was written, as a trigger counted it.
    attempts: list[Any]
    budgets: list[Any]
    requests: list[Record]
    cap_usd: Decimal
    faults: list[Fault]
    span: tuple[float, float]  # From when to when there was work waiting.
    logs: dict[str, str]  # Of the workers that no fault killed.
    exited: list[str]


def one_outcome_each(seen: Evidence) -> Iterator[str]:
    for job_id in seen.jobs.keys() - seen.accepted.values():
        yield f"{job_id} was never accepted"
    for job_id in seen.accepted.values():
        if seen.endings[job_id] != 1:
            yield f"{job_id} has {seen.endings[job_id]} outcomes"
        elif (state := seen.jobs[job_id].state) != seen.heard.get(job_id):
            yield f"{job_id} {state}, but its submitter heard {seen.heard.get(job_id)}"


def no_needless_failure(seen: Evidence) -> Iterator[str]:
    broken = {job_id for fault in seen.faults for job_id in fault.harm.breaks}
    for job in seen.jobs.values():
        if job.id in broken:
            if job.error != "stream_broken":
                yield f"{job.id} ended as {job.error or job.state}, though its stream broke"
            continue
        is_over_budget = job.error == "budget" and job.account == CAPPED
        if (
            job.error
            and not is_over_budget
            and not (job.error == "worker_lost" and job.crashes > 2)
        ):
            yield f"{job.id} failed as {job.error}: {job.error_message}"


def every_request_in_the_ledger(seen: Evidence) -> Iterator[str]:
    booked = Counter(attempt.job_id for attempt in seen.attempts)
    paid = Counter(each.job_id for each in seen.attempts if each.billing in ("billed", "uncertain"))
    for prompt, requests in _by_prompt(seen.requests).items():
        job_id, billed = seen.accepted[prompt], sum(bool(each.usage) for each in requests)
        if len(requests) > booked[job_id]:
            yield f"{job_id} sent {len(requests)} requests, and {booked[job_id]} are booked"
        elif billed > paid[job_id]:
            yield f"{job_id} was billed {billed} times, and {paid[job_id]} count as spent"


def no_budget_passed(seen: Evidence) -> Iterator[str]:
    if (billed := billed_to_capped(seen)) > seen.cap_usd:
        yield f"the provider billed ${billed} against a cap of ${seen.cap_usd}"


def no_hold_left(seen: Evidence) -> Iterator[str]:
    for attempt in seen.attempts:
        if attempt.billing == "held":
            yield f"{attempt.job_id} still has a hold"
    for budget in seen.budgets:
        if budget.held:
            yield f"the budget {budget.scope!r} still holds {budget.held} nano-dollars"


def only_cut_calls_repeated(seen: Evidence) -> Iterator[str]:
    for prompt, requests in _by_prompt(seen.requests).items():
        whole = [each for each in requests if each.usage and not _was_cut(each, seen.faults)]
        if len(whole) > 1:
            yield f"{seen.accepted[prompt]} paid for {len(whole)} calls that no fault cut off"


def no_worker_crashed(seen: Evidence) -> Iterator[str]:
    for name, log in seen.logs.items():
        if name in seen.exited:
            yield f"{name} exited:\n{log[-2000:]}"


def calls_never_stall(seen: Evidence) -> Iterator[str]:
    """While one worker can use both servers, the calls never stop for long."""
    for began, ended in pauses(seen):
        if ended - began > MAX_STALL_S:
            yield f"no call for {describe_pause(seen, began, ended)}"


CHECKS = (
    one_outcome_each,
    no_needless_failure,
    every_request_in_the_ledger,
    no_budget_passed,
    no_hold_left,
    only_cut_calls_repeated,
    no_worker_crashed,
    calls_never_stall,
)


def problems(seen: Evidence) -> dict[str, list[str]]:
    """By the name of the check, for those that failed."""
    return {check.__name__: found for check in CHECKS if (found := list(check(seen)))}


def pauses(seen: Evidence) -> Iterator[tuple[float, float]]:
    """The stretches with no call of a live job, less those in which a server was out of use."""
    outages = [(each.began, each.ended) for each in seen.faults if each.harm.stops_calls]
    calls = [each.arrived_at for each in seen.requests if each.prompt.startswith(LiveJobs.ACCOUNTS)]
    moments = [*calls, *seen.span, *(moment for outage in outages for moment in outage)]
    for began, ended in pairwise(sorted(each for each in moments if each <= seen.span[1])):
        if not any(start <= began < end for start, end in outages):
            yield began, ended


def describe_pause(seen: Evidence, began: float, ended: float) -> str:
    kinds = [each.kind for each in seen.faults if each.began < (began + ended) / 2]
    at = time.strftime("%X", time.localtime(began))
    return f"{ended - began:.1f} s from {at}, after {kinds[-1] if kinds else 'the start'}"


def billed_to_capped(seen: Evidence) -> Decimal:
    tokens = sum(each.output_tokens for each in seen.requests if each.prompt.startswith(CAPPED))
    return tokens * USD_PER_TOKEN


def _by_prompt(requests: list[Record]) -> dict[str, list[Record]]:
    grouped = defaultdict(list)
    for request in requests:
        if request.prompt:  # A worker that is killed as it sends leaves half a request.
            grouped[request.prompt].append(request)
    return grouped


def _was_cut(request: Record, faults: list[Fault]) -> bool:
    # A worker that froze between writing an attempt and sending it sends it on waking.
    worker = request.headers.get("authorization", "").removeprefix("Bearer ")
    return any(
        worker in fault.harm.cuts_off
        and fault.began - REACH_S < request.arrived_at < fault.ended + 2
        for fault in faults
    )
