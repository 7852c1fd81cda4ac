"""The HTTP API beside LiteLLM's proxy."""

import asyncio
import resource
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import takewhile

import aiohttp
import psutil

from benchmarks.harness.bench import Bench, Figures
from benchmarks.harness.gateways import Gateway, gateway, post
from benchmarks.harness.meters import cpu_seconds, memory_mb, paced
from benchmarks.harness.peer import LITELLM
from benchmarks.harness.scoring import OURS, Row, Target
from benchmarks.harness.system import AMPLE_RPM, prompts
from sluiceway.testing.simulator import Answer


def http(bench: Bench) -> Iterator[Row]:
    """One server and one worker, with a key, a rate limit, holds and the ledger, beside one process
    of LiteLLM's proxy with only a master key. They take turns. Each round times 100 lone requests
    to an instant provider, and then reads the CPU counters over 500 requests from 100 callers to
    a provider of 0.2 s."""
    lone, requests, callers = bench.size((100, 500, 100), (10, 40, 10))

    def latencies() -> Figures:
        seconds: dict[str, list[float]] = {each.name: [] for each in gateways}
        for each in gateways * (lone // 10):
            seconds[each.name] += _all_answered(each, 11, 1)[1:]  # The first one connects.
        return {name: 1000 * statistics.median(each) for name, each in seconds.items()}

    def cpu_ms() -> Figures:
        figures = {}
        for each in gateways:
            parts = {each.name: each.pids}
            if system := each.system:
                servers = [system.redis_server.pid, system.postgres.pid]
                parts |= {"server": each.pids[:1], "all": [*each.pids, *servers]}
            before = {part: cpu_seconds(*pids) for part, pids in parts.items()}
            _all_answered(each, requests, callers)
            for part, pids in parts.items():
                figures[part] = 1000 * (cpu_seconds(*pids) - before[part]) / requests
        return figures

    with ExitStack() as stack:
        names = [name for name in (OURS, LITELLM) if name in bench.only]
        gateways = [stack.enter_context(gateway(bench, n, {}, callers, AMPLE_RPM)) for n in names]
        for each in gateways:
            _all_answered(each, 2 * callers, callers)
        latency = bench.medians(latencies)
        for each in gateways:
            each.sim.configure(latency=0.2)
        ms = bench.medians(cpu_ms)
    rate = {name: 1000 / ms[name] for name in names}
    yield Row(
        "Requests per CPU-second of server and worker", rate, "", Target("at least", 1.5, LITELLM)
    )
    if OURS in names:
        yield Row("Counting Redis and PostgreSQL too", rate | {OURS: 1000 / ms["all"]})
        yield Row("The server's own CPU a request", {OURS: ms["server"]}, "ms")
    yield Row("A lone request, median", latency, "ms", Target("at most", 3, LITELLM))


def http_busy(bench: Bench) -> Iterator[Row]:
    """One caller sends 25 requests at the default priority, one at a time, to a provider of 1 s.
    Meanwhile 150 jobs a second keep the one worker busy, so that it gathers their writes. The
    figure is a request's time less the median of 5 on the idle worker."""
    requests, rate, latency = bench.size((25, 150, 1), (2, 20, 0.1))
    with gateway(bench, OURS, {"latency": latency}, 1000, AMPLE_RPM) as server:
        idle = statistics.median(_all_answered(server, 6, 1)[1:])
        with ThreadPoolExecutor(1) as pool:
            asking = pool.submit(_all_answered, server, requests + 3, 1)
            for _ in takewhile(lambda _: not asking.done(), paced(60 * rate, 600)):
                server.system.send_all(prompts(10))
        added = [1000 * (seconds - idle) for seconds in asking.result()[3:]]
    median, worst = {OURS: statistics.median(added)}, {OURS: max(added)}
    yield Row("What a busy worker adds, median", median, "ms", Target("at most", 50))
    yield Row("At worst, which includes waits for a core", worst, "ms")


def http_streams(bench: Bench) -> Iterator[Row]:
    """2,000 streams on one server, each of six pieces over 25 s. Connections and memory are read
    once all have had their first text, and before any has ended."""
    streams, pause = bench.size((2000, 5), (20, 0.5))
    text = "one two three four five six"
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 10_000), hard))

    async def run(server: Gateway) -> Figures:
        figures, begun, ended = {"open": 0.0}, 0, 0

        async def follow(session: aiohttp.ClientSession, prompt: str) -> bool:
            nonlocal begun, ended
            async with post(session, prompt, stream=True) as response:
                body = await response.content.readuntil(b'"one')
                begun += 1
                if begun == streams:
                    figures.update(_footprint(server), open=begun - ended)
                body += await response.read()
            ended += 1
            return all(word.encode() in body for word in (*text.split(), "[DONE]"))

        async with server.session() as session:
            whole = await asyncio.gather(*(follow(session, each) for each in prompts(streams)))
        return figures | {"whole": sum(whole)}

    def measure(name: str) -> Figures:
        provider = {"default": Answer(text=text, chunk_delay=pause)}
        with gateway(bench, name, provider, streams) as server:
            return asyncio.run(run(server))

    got = bench.compare(measure, OURS)
    yield Row("Streams open at once", got["open"], "", Target("exactly", streams))
    yield Row("Streams that came whole", got["whole"], "", Target("exactly", streams))
    yield Row("The server's connections to Redis and SQL", got["links"], "", Target("at most", 10))
    yield Row("The server's memory", got["memory"], "MB")


def http_burst(bench: Bench) -> Iterator[Row]:
    """A provider allows 600 requests a minute, enforced by the second. For 6 s callers come at five
    times that rate, and none tries again. LiteLLM keeps its default retries."""
    rpm, seconds = 600, bench.size(6, 0.4)
    count = round(5 * seconds * rpm / 60)

    async def run(server: Gateway) -> list[bool]:
        async def ask(session: aiohttp.ClientSession, number: int, prompt: str) -> bool:
            await asyncio.sleep(seconds * number / count)
            async with post(session, prompt) as response:
                return "Simulated answer" in await response.text()

        async with server.session() as session:
            return await asyncio.gather(*(ask(session, *n) for n in enumerate(prompts(count))))

    def measure(name: str) -> Figures:
        with gateway(bench, name, {"rpm": rpm, "latency": 0.2}, 100, rpm) as server:
            started = time.perf_counter()
            answered = sum(asyncio.run(run(server)))
            figures = {"answered": 100 * answered / count, "429": server.sim.totals.rate_limited}
            return figures | {"seconds": time.perf_counter() - started}

    got = bench.compare(measure, OURS, LITELLM)
    yield Row("Callers answered with no error", got["answered"], "%", Target("exactly", 100))
    yield Row("429s from the provider", got["429"])
    yield Row("Until the last caller has heard", got["seconds"], "s")


def _all_answered(server: Gateway, requests: int, callers: int) -> list[float]:
    results = server.ask_all(prompts(requests), callers)
    if not all(is_answered for is_answered, _ in results):
        raise RuntimeError(f"{server.name} failed a request")
    return [seconds for _, seconds in results]


def _footprint(server: Gateway) -> Figures:
    sockets = psutil.Process(server.pids[0]).net_connections()
    links = sum(each.laddr.port != server.port for each in sockets)
    return {"links": links, "memory": memory_mb(server.pids[0])}
