"""What an app feels: a batch, a stream, and many waits on one event loop."""

import asyncio
import statistics
import time
from collections.abc import Iterator

from benchmarks.harness.bench import Bench, Figures
from benchmarks.harness.ours import Sluiceway
from benchmarks.harness.scoring import OURS, Row, Target
from benchmarks.harness.system import prompts
from sluiceway import AsyncClient, Reply

TICK_S = 0.002


def apps(bench: Bench) -> Iterator[Row]:
    """2 workers of 100 slots. They start only once 2,000 `AsyncClient` waits are pending, beside a
    task that ticks every 2 ms until all are answered. Then `map` meets a 1 s provider, and 20
    streams are read, each timed from when the provider wrote its first text."""
    waits, entities, streams = bench.size((2000, 200, 20), (30, 10, 2))
    with bench.system(OURS, {"latency": 0.2, "chunk_delay": 0.01}) as system:
        stall = {OURS: 1000 * asyncio.run(_longest_stall(system, waits, bench.size(2, 1)))}
        yield Row(f"Longest stall of the loop, {waits:,} waits", stall, "ms", Target("under", 100))

        system.sim.configure(latency=1)
        seconds = bench.medians(lambda: _map(system, entities))
        yield Row(f"`map` over {entities} entities", seconds, "s", Target("at most", 2.5))

        system.sim.configure(latency=0.1)
        lags = _first_text_lags(system, streams)
        yield Row("First streamed text, median", {OURS: statistics.median(lags)}, "ms")
        yield Row("First streamed text, worst", {OURS: max(lags)}, "ms", Target("at most", 50))


async def _longest_stall(system: Sluiceway, count: int, workers: int) -> float:
    longest = 0.0

    async def tick() -> None:
        nonlocal longest
        while True:
            before = time.perf_counter()
            await asyncio.sleep(TICK_S)
            longest = max(longest, time.perf_counter() - before - TICK_S)

    async with AsyncClient(system.settings) as client:
        jobs = [await client.submit(text) for text in prompts(count)]
        ticker = asyncio.create_task(tick())
        await asyncio.sleep(TICK_S)
        replies = asyncio.gather(*(job.result(timeout=300) for job in jobs))
        await asyncio.to_thread(system.start_workers, workers, 100)
        await replies
        await asyncio.sleep(2 * TICK_S)
        ticker.cancel()
    return longest


def _map(system: Sluiceway, count: int) -> Figures:
    items = {f"entity-{number}": text for number, text in enumerate(prompts(count))}
    calls, started = system.sim.totals.billed_calls, time.perf_counter()
    entries = system.client.map(items, timeout=60)
    seconds = time.perf_counter() - started
    answers = sum(isinstance(entry, Reply) for entry in entries.values())
    if not answers == system.sim.totals.billed_calls - calls == count:
        raise RuntimeError("map did not get one answer from the provider for each entity")
    return {OURS: seconds}


def _first_text_lags(system: Sluiceway, count: int) -> list[float]:
    read_at: dict[str, float] = {}
    for text in prompts(count):
        for _ in system.client.submit(text, stream=True).stream(timeout=60):
            read_at.setdefault(text, time.time())
    sent_at = {record.prompt: record.first_text_at for record in system.sim.requests}
    return [1000 * (moment - sent_at[text]) for text, moment in read_at.items()]
