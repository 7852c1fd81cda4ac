"""What it costs when a server dies under its callers."""

import asyncio
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress

import openai

from benchmarks.harness.bench import Bench, Figures
from benchmarks.harness.gateways import Gateway, gateway, serve
from benchmarks.harness.scoring import OURS, Row, Target
from benchmarks.harness.system import MAX_TOKENS, prompts
from tests.support.waiting import wait_until


def killed_server(bench: Bench) -> Iterator[Row]:
    """200 requests of the stock `openai` SDK, with its default two retries and no idempotency key,
    are open on one server: 50 in calls that the provider holds, and the rest waiting for a slot.
    The server gets SIGKILL and the provider answers. New connections go to a second server, as
    they would behind a load balancer."""
    requests, slots = bench.size((200, 50), (8, 2))

    async def run(first: Gateway, second_port: int) -> Figures:
        port, system = first.port, first.system
        assert system

        async def balance(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            from_server, to_server = await asyncio.open_connection("127.0.0.1", port)
            with suppress(asyncio.CancelledError):  # At the end, which asyncio would log.
                await asyncio.gather(_copy(reader, to_server), _copy(from_server, writer))

        async def ask(text: str) -> bool:
            completion = await sdk.chat.completions.create(
                model="main", messages=[{"role": "user", "content": text}], max_tokens=MAX_TOKENS
            )
            return text[:20] in (completion.choices[0].message.content or "")

        def all_are_open() -> bool:
            return system.jobs_where("true") == requests and first.sim.totals.calls == slots

        balancer = await asyncio.start_server(balance, "127.0.0.1", 0, backlog=requests)
        url = f"http://127.0.0.1:{balancer.sockets[0].getsockname()[1]}/v1"
        async with balancer, openai.AsyncOpenAI(base_url=url, api_key=first.key) as sdk:
            asking = asyncio.gather(*map(ask, prompts(requests)), return_exceptions=True)
            await asyncio.to_thread(wait_until, all_are_open, 60)
            port = second_port
            os.kill(first.pids[0], signal.SIGKILL)
            first.sim.configure(held=False)
            answered = (await asking).count(True)
        jobs = system.jobs_where("true")
        return {"answered": answered, "jobs": jobs, "calls": first.sim.totals.calls}

    def measure(name: str) -> Figures:
        with (
            gateway(bench, name, {"held": True, "latency": 1}, slots) as first,
            ExitStack() as held,
        ):
            assert first.system
            second_port, _ = serve(held, first.system)
            return asyncio.run(run(first, second_port))

    got = bench.compare(measure, OURS)
    yield Row("Requests answered", got["answered"], "", Target("exactly", requests))
    yield Row("Jobs stored", got["jobs"], "", Target("exactly", requests))
    yield Row("Calls to the provider", got["calls"], "", Target("exactly", requests))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(ConnectionError):
        while data := await reader.read(65_536):
            writer.write(data)
