"""Embedding a large corpus: how much of a token quota it uses, and how fast it is with none."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import openai

from benchmarks.harness.bench import Bench, Figures
from benchmarks.harness.ours import Sluiceway, embedder_at
from benchmarks.harness.scoring import OURS, Row, Target
from benchmarks.harness.system import prompts
from benchmarks.scenarios.quota import share_used
from sluiceway.features.embeddings import TEXTS_PER_JOB
from sluiceway.schemas import unpack

BARE = "bare loop"
DIMENSIONS, SLOTS, LATENCY_S = 1536, 16, 0.2


def embed_quota(bench: Bench) -> Iterator[Row]:
    """One `client.embed` of 100,000 texts of 1,536 dimensions, on one worker of 16 slots, with 5
    million tokens a minute enforced per second. The share is what the provider admitted from 3 s
    after its first call, when its first full bucket is gone, until its last call."""
    count, tpm, skip_s = bench.size((100_000, 5_000_000, 3), (1000, 600_000, 1))
    with _started(bench, tpm=tpm) as system:
        _embed(system, prompts(count))
        calls = system.sim.requests
    since, until = min(c.arrived_at for c in calls) + skip_s, max(c.arrived_at for c in calls)
    tokens = sum(call.input_tokens for call in calls if call.usage and call.arrived_at > since)
    used = share_used(tokens, tpm, until - since)
    yield Row(f"Quota used by {count:,} texts", {OURS: used}, "%", Target("at least", 98))
    yield Row("429s", {OURS: sum(call.status == 429 for call in calls)})


def embed_speed(bench: Bench) -> Iterator[Row]:
    """100,000 texts with no quota, beside an asynchronous loop on the openai SDK that stores
    nothing. Both make calls of 256 texts, 16 at once, to a provider of 0.2 s, and are timed once.
    Each turns every vector into a list of floats, as the SDK does by default, and drops it. The
    second row leaves that out on both sides."""
    count = bench.size(100_000, 600)

    def ours() -> Figures:
        texts, started = prompts(count), time.perf_counter()
        rows = _embed(system, texts)
        packed = time.perf_counter() - started
        for row in rows:
            unpack(row)
        return {"packed": packed, "floats": time.perf_counter() - started}

    with _started(bench) as system:
        _embed(system, prompts(10))
        url, seconds = system.sim.url, ours()
        floats = asyncio.run(_bare_loop(url, prompts(count)))
        packed = asyncio.run(_bare_loop(url, prompts(count), encoding_format="base64"))
    rates = {OURS: count / seconds["floats"], BARE: count / floats}
    yield Row("Texts a second", rates, "", Target("at least", 0.5, BARE))
    yield Row("With vectors left packed", {OURS: count / seconds["packed"], BARE: count / packed})


@contextmanager
def _started(bench: Bench, **limits: int) -> Iterator[Sluiceway]:
    with bench.system(OURS, {"latency": LATENCY_S, "dimensions": DIMENSIONS} | limits) as system:
        system.configure(providers={"vectors": embedder_at(system.sim, **limits)})
        system.start_workers(1, SLOTS)
        yield system


def _embed(system: Sluiceway, texts: list[str]) -> list[bytes]:
    rows = system.client.embed(texts, timeout=600).float32
    if sum(map(len, rows)) != 4 * DIMENSIONS * len(texts):
        raise RuntimeError("Not each text has its vector")
    return rows


async def _bare_loop(url: str, texts: list[str], **options: Any) -> float:
    parts = (texts[at : at + TEXTS_PER_JOB] for at in range(0, len(texts), TEXTS_PER_JOB))

    async def caller() -> None:
        for part in parts:
            reply = await sdk.embeddings.create(model="simulated", input=part, **options)
            if len(reply.data) != len(part):
                raise RuntimeError("Not each text has its vector")

    async with openai.AsyncOpenAI(base_url=url, api_key="sk-simulated") as sdk:
        started = time.perf_counter()
        await asyncio.gather(*(caller() for _ in range(SLOTS)))
        return time.perf_counter() - started
