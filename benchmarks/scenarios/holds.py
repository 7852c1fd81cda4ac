"""Whether holds are tight, and still a ceiling."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from typing import NamedTuple

from benchmarks.harness.bench import Bench
from benchmarks.harness.ours import Sluiceway
from benchmarks.harness.scoring import OURS, Row, Target
from benchmarks.harness.system import MAX_TOKENS, PRICE, billed_usd, prompts
from sluiceway import JobFailed
from sluiceway.testing.simulator.model import count_tokens

PROVIDER = {"latency": 0.2, "use_whole_cap": True, "keep_bodies": False}
TOOL_OUTPUT = "def handle(request):\n    return respond(request.body)\n" * 800  # 11,000 tokens.
CACHE_WRITE = Decimal("1.25")  # Any input token may be billed at this times the input's rate.


class Refusal(NamedTuple):
    """What was left of the budget, and the most that the request could cost."""

    left: Decimal
    by_count: Decimal
    with_margin: Decimal


def tight_holds(bench: Bench) -> Iterator[Row]:
    """On 2 workers, 8 conversations that grow by 11,000 tokens a turn and 8 callers of short jobs
    race for an account's $0.10, each until it is refused. 2 runs. The most that a request could
    cost is its cap and the provider's own count of its prompt, plus the margin that the manual
    gives for a count: 5%, 256 tokens, and 16 a message. What was left at a refusal is the budget
    less the provider's bill for every call begun by then."""
    workers, callers, allowed, runs = bench.size((2, 8, "0.10", 2), (1, 2, "0.005", 1))
    spent, refusals = [], []
    for _ in range(runs):
        with bench.system(OURS, PROVIDER) as system:
            system.start_workers(workers, 20)
            system.client.set_budget("racer", daily_usd=allowed)
            with ThreadPoolExecutor(2 * callers) as threads:
                turns = [TOOL_OUTPUT, None] * callers
                asked = [
                    threads.submit(_ask_until_refused, system, each, allowed) for each in turns
                ]
            refusals += [each.result() for each in asked]
            spent.append(float(100 * billed_usd(system.sim.requests) / Decimal(allowed)))

    fitted = sum(each.with_margin <= each.left for each in refusals)
    bare = sum(each.by_count <= each.left for each in refusals)
    yield Row(f"Budget spent, most of {runs}", {OURS: max(spent)}, "%", Target("at most", 100))
    yield Row(f"Budget spent, least of {runs}", {OURS: min(spent)}, "%")
    label = f"Of {len(refusals)} refusals, those whose most"
    yield Row(f"{label} still fitted", {OURS: fitted}, "", Target("exactly", 0))
    yield Row(f"{label} fitted with no margin on the count", {OURS: bare})


def _ask_until_refused(system: Sluiceway, turn: str | None, allowed: str) -> Refusal:
    """Carry on one conversation with this text in each turn or, with none, send short jobs."""
    messages: list[dict[str, str]] = []
    while True:
        question = {"role": "user", "content": prompts(1)[0] + (turn or "")}
        messages = [*messages, question] if turn else [question]
        job = system.client.submit(messages=messages, account="racer", cache=False)
        try:
            messages.append({"role": "assistant", "content": job.result(120).text})
        except JobFailed as error:
            if error.kind != "budget":
                raise
            break
    ((ended,),) = system.sql("SELECT finished_at FROM sluiceway_jobs WHERE id = :id", id=job.id)
    left = Decimal(allowed) - billed_usd(r for r in system.sim.requests if r.arrived_at <= ended)
    tokens = count_tokens(*(message["content"] for message in messages))
    margin = tokens // 20 + 256 + 16 * len(messages)
    return Refusal(left, _most_usd(tokens), _most_usd(tokens + margin))


def _most_usd(input_tokens: int) -> Decimal:
    return (input_tokens * CACHE_WRITE * PRICE["input"] + MAX_TOKENS * PRICE["output"]) / 10**6
