"""What it costs, and what it gains, to leave the output cap to Sluiceway."""

import time
from collections.abc import Iterator
from typing import Any

from benchmarks.harness.bench import Bench, Figures
from benchmarks.harness.ours import provider_at
from benchmarks.harness.scoring import OURS, Row, Target
from benchmarks.harness.system import billed_usd, prompts
from sluiceway.testing.simulator import Answer

USUAL_TOKENS, LONG_TOKENS, ONE_LONG_IN = 250, 5_000, 50
SHORT_TOKENS, FIXED_CAP = 100, 4_096
OPENAI = {"vendor": "openai"}
# The provider's limits, the daily budget, and what asking again may add to the bill.
MIXES: dict[str, tuple[dict[str, Any], float, Target]] = {
    "Ample": ({}, 1_000, Target("exactly", 0)),
    "Scarce budget": ({}, 0.1, Target("at most", 10)),
    "Scarce quota": ({"tpm": 1_500_000}, 1_000, Target("at most", 10)),
}


def caps(bench: Bench) -> Iterator[Row]:
    """One worker of 20 slots, and no cap named. In the mix, answers have 250 tokens and one in 50
    has 5,000. What asking again adds is the bill for cut-off calls over the bill for whole ones.
    The rate is of 100-token answers under 200,000 tokens a minute that count the cap, over 10 s
    from the tenth call, beside the same with `max_output_tokens = 4096`."""
    for label, (limits, budget_usd, target) in MIXES.items():
        got = _mix(bench, limits, budget_usd)
        yield Row(f"{label}: whole answers", {OURS: got["whole"]}, "%", Target("exactly", 100))
        yield Row(f"{label}: added by asking again", {OURS: got["added"]}, "%", target)
    chosen, fixed = _rate(bench, None, skip=10), _rate(bench, FIXED_CAP, skip=1)
    ratio = chosen["rate"] / fixed["rate"]
    yield Row("Short answers: rate over a fixed cap's", {OURS: ratio}, "x", Target("at least", 5))
    yield Row("Short answers: 429s", {OURS: chosen["429s"]}, "", Target("exactly", 0))


def _mix(bench: Bench, limits: dict[str, Any], budget_usd: float) -> Figures:
    jobs = bench.size(200, 50)
    with bench.system(OURS, limits | OPENAI) as system:
        provider = provider_at(system.sim, max_output_tokens=None, **limits | OPENAI)
        system.configure(budget_usd=budget_usd, providers={"main": provider})
        system.sim.on("a note", Answer(length=USUAL_TOKENS, delay=0.05))
        system.sim.on("an essay", Answer(length=LONG_TOKENS, delay=0.5))
        system.start_workers(1, 20)
        is_long = (n % ONE_LONG_IN == ONE_LONG_IN // 2 for n in range(jobs))
        system.send_all(prompts(1, "an essay" if each else "a note")[0] for each in is_long)
        system.wait_for(lambda: system.ended() == jobs, every=0.5)
        whole = sum(
            job.result(10).finish_reason == "stop" for job in system.client.jobs(limit=jobs)
        )
        records = system.sim.requests
    needed = [each for each in records if each.output_tokens in (USUAL_TOKENS, LONG_TOKENS)]
    added = billed_usd(records) / billed_usd(needed) - 1
    return {"whole": 100 * whole / jobs, "added": 100 * float(added)}


def _rate(bench: Bench, cap: int | None, skip: int) -> Figures:
    limits, window_s = OPENAI | {"tpm": 200_000}, bench.size(10, 3)
    with bench.system(OURS, limits | {"latency": 0.1}) as system:
        provider = provider_at(system.sim, max_output_tokens=cap, **limits)
        system.configure(providers={"main": provider})
        system.sim.on("a note", Answer(length=SHORT_TOKENS))
        system.start_workers(1, 20)
        system.send_all(prompts(200, "a note"))
        system.wait_for(lambda: system.sim.totals.billed_calls >= skip)
        start = system.sim.requests[skip - 1].arrived_at
        time.sleep(max(0, start + window_s - time.time()))
        records = system.sim.requests
    answered = [each.arrived_at for each in records if each.usage and each.arrived_at > start]
    return {
        "rate": len(answered) / (max(answered) - start),
        "429s": sum(each.status == 429 for each in records),
    }
