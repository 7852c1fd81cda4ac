"""What provider batches save, and what they must not cost: memory, a deadline or a budget."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal

from benchmarks.harness.bench import Bench
from benchmarks.harness.meters import memory_mb, seconds_of
from benchmarks.harness.ours import Sluiceway, provider_at
from benchmarks.harness.scoring import OURS, Row, Target
from benchmarks.harness.system import billed_usd, prompts
from sluiceway.testing.simulator import Record, SimulatorProcess, Usage

PROVIDER = {"usage": Usage(60, 200)}
LIVE_USD = billed_usd([Record(0, "", usage=PROVIDER["usage"])])
DAY = 24 * 3600


def batch_price(bench: Bench) -> Iterator[Row]:
    """One worker of 100 slots takes 5,000 and then 50,000 jobs with a deadline of a day through
    batches, which the provider holds until it has them all. The worker's memory is sampled, and a
    high live job timed, five times a second. A second simulator answers the live jobs, because the
    first stops for seconds at a time to read and run a batch, as no real provider does."""
    few, many = bench.size((5000, 50_000), (100, 300))
    settings = {"linger": bench.size(20, 0.5), "poll": 0.5}
    with bench.system(OURS, PROVIDER) as system, SimulatorProcess(**PROVIDER) as live:
        providers = {"main": provider_at(system.sim), "live": provider_at(live)}
        routes = {"default": ["live"], "bulk": ["main"]}
        system.configure(batches=settings, providers=providers, routes=routes)
        system.start_workers(1, 100)
        samples = bench.size(50, 3)
        small_mb, _, _ = _work_off(system, few, 0)
        idle = [_high_job(system) for _ in range(samples)]
        large_mb, busy, waiting = _work_off(system, many, samples)
        cost = system.client.usage(account="bulk").cost_usd
        lines = [each for each in system.sim.requests if each.batch]

    yield Row("Lines that the provider ran", {OURS: len(lines)}, "", Target("exactly", few + many))
    share = float(100 * cost / (LIVE_USD * (few + many)))
    yield Row("Cost, of the live price", {OURS: share}, "%", Target("exactly", 50))
    memory = {OURS: large_mb, "a tenth": small_mb}
    yield Row("The worker's peak memory", memory, "MB", Target("at most", 1.25, "a tenth"))
    latency = {OURS: 1000 * statistics.median(waiting), "idle": 1000 * statistics.median(idle)}
    yield Row("High job, while all are in batches", latency, "ms", Target("at most", 1.25, "idle"))
    # The targets of a high job behind live ones.
    while_busy = "High job, while they are packed and read"
    yield Row(
        f"{while_busy}: median", {OURS: statistics.median(busy)}, "s", Target("at most", 0.25)
    )
    yield Row(f"{while_busy}: worst", {OURS: max(busy)}, "s", Target("at most", 1))


def batch_deadline(bench: Bench) -> Iterator[Row]:
    """1,000 jobs with a deadline of 90 s, at 3,000 requests a minute. The provider finishes 60%
    of each batch, and takes 2 s to cancel one. The margin is 20 s."""
    jobs, deadline, margin = bench.size((1000, 90, 20), (20, 12, 6))
    provider = PROVIDER | {"batch_share": 0.6, "batch_cancel_latency": 2, "rpm": 3000}
    settings = {"linger": margin / 2, "poll": 0.5, "margin": margin}
    with bench.system(OURS, provider, rpm=3000, batches=settings) as system:
        system.start_workers(1, 200)
        _high_job(system)  # So that it knows how long a live call takes.
        system.send_all(prompts(jobs), batch=True, deadline=deadline, account="bulk")
        system.wait_for(lambda: system.ended() > jobs, every=0.5)
        in_time = system.jobs_where(
            f"account = 'bulk' AND source = 'provider' AND finished_at < created_at + {deadline}"
        )
        cost = system.client.usage(account="bulk").cost_usd
        bought = Counter(each.prompt for each in system.sim.requests if each.usage)

    yield Row("Jobs answered by their deadline", {OURS: in_time}, "", Target("exactly", jobs))
    twice = sum(count > 1 for count in bought.values())
    yield Row("Jobs bought twice", {OURS: twice}, "", Target("exactly", 0))
    share = round(float(100 * cost / (LIVE_USD * jobs)))
    yield Row("Cost, of the live price", {OURS: share}, "%", Target("exactly", 70))


def batch_budget(bench: Bench) -> Iterator[Row]:
    """On 3 workers, 500 batched and 500 live jobs race for the price of 300 live calls.
    Spend is what the provider billed."""
    workers, jobs, calls = bench.size((3, 500, 300), (1, 20, 10))
    allowed = calls * LIVE_USD
    provider = PROVIDER | {"latency": 0.5, "batch_latency": 1}
    settings = {"batches": {"linger": 0.2, "poll": 0.2}, "budget_usd": allowed}
    with bench.system(OURS, provider, **settings) as system:
        system.start_workers(workers, 10)
        for _ in range(10):
            system.send_all(prompts(jobs // 10), batch=True)
            system.send_all(prompts(jobs // 10))
        system.wait_for(lambda: system.ended() >= 2 * jobs, every=0.5)
        records = system.sim.requests

    spent = float(100 * _bill(records) / allowed)
    yield Row("Budget spent", {OURS: spent}, "%", Target("at most", 100))
    lines = sum(bool(each.batch) for each in records)
    yield Row("Batched lines in the race", {OURS: lines}, "", Target("over", 0))
    yield Row("Live calls in the race", {OURS: len(records) - lines}, "", Target("over", 0))


def _work_off(system: Sluiceway, jobs: int, samples: int) -> tuple[float, list[float], list[float]]:
    """The worker's peak memory, and the times of high jobs: while it is busy, and while not."""
    lines = jobs + sum(batch.size for batch in system.sim.batches)
    unfinished = "SELECT count(*) FROM (SELECT FROM sluiceway_jobs WHERE deadline_at > 0 LIMIT 1) j"
    peak, busy = 0.0, []

    def sample_until(is_over: Callable[[], bool]) -> None:
        def sample() -> bool:
            nonlocal peak
            peak = max(peak, memory_mb(*system.worker_pids))
            busy.append(_high_job(system))
            return is_over()

        system.wait_for(sample, timeout=900, every=0.2)

    system.sim.configure(batch_share=0)
    bulk = {"priority": "low", "account": "bulk", "route": "bulk"}
    system.send_all(prompts(jobs), batch=True, deadline=DAY, **bulk)
    sample_until(lambda: sum(batch.size for batch in system.sim.batches) >= lines)
    waiting = [_high_job(system) for _ in range(samples)]
    system.sim.configure(batch_share=1)
    sample_until(lambda: not system.count(unfinished))
    return peak, busy, waiting


def _high_job(system: Sluiceway) -> float:
    time.sleep(0.02)
    return seconds_of(lambda: system.client.submit(prompts(1)[0], priority="high").result(60))


def _bill(records: Sequence[Record]) -> Decimal:
    return billed_usd(records) - billed_usd(each for each in records if each.batch) / 2
