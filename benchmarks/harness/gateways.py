"""Our HTTP API and LiteLLM's proxy as systems under test, and a load of callers for either."""

import asyncio
import json
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from sluiceway.testing.simulator import SimulatorProcess
from tests.support.api import new_key
from tests.support.environments import environment
from tests.support.operator import fetch, free_port
from tests.support.stack import clean_environment
from tests.support.waiting import wait_until

from .bench import Bench
from .ours import COMMAND, Sluiceway
from .peer import LITELLM
from .scoring import OURS
from .system import AMPLE_BUDGET_USD, MAX_TOKENS, PRICE, ROOT

MASTER_KEY = "sk-benchmark-0123456789abcdef"
# What LiteLLM would fetch from the internet, unless it is told to use the copy that it ships.
DOWNLOADS = (
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
)


@dataclass(frozen=True)
class Gateway:
    name: str
    port: int
    key: str
    sim: SimulatorProcess
    pids: list[int]  # The server's, and then the worker's.
    system: Sluiceway | None = None

    @asynccontextmanager
    async def session(self) -> AsyncIterator[aiohttp.ClientSession]:
        async with aiohttp.ClientSession(
            f"http://127.0.0.1:{self.port}",
            headers={"Authorization": f"Bearer {self.key}"},
            connector=aiohttp.TCPConnector(limit=0),
        ) as session:
            yield session

    def ask_all(self, texts: list[str], at_once: int) -> list[tuple[bool, float]]:
        """Whether each was answered at its first try, and in how many seconds."""

        async def run() -> list[tuple[bool, float]]:
            left, results = iter(texts), []

            async def caller() -> None:
                for text in left:
                    started = time.perf_counter()
                    async with post(session, text) as response:
                        is_answered = "Simulated answer" in await response.text()
                    results.append((is_answered, time.perf_counter() - started))

            async with self.session() as session:
                await asyncio.gather(*(caller() for _ in range(at_once)))
            return results

        return asyncio.run(run())


def post(session: aiohttp.ClientSession, text: str, **more: Any) -> Any:
    body = {"model": "main", "messages": [{"role": "user", "content": text}]}
    return session.post("/v1/chat/completions", json=body | {"max_tokens": MAX_TOKENS} | more)


@contextmanager
def gateway(
    bench: Bench, name: str, provider: dict[str, Any], slots: int, rpm: int | None = None
) -> Iterator[Gateway]:
    with ExitStack() as stack:
        if name == OURS:
            yield _ours(stack, bench, provider, slots, rpm)
        else:
            yield _litellm(stack, provider)


def _ours(
    stack: ExitStack, bench: Bench, provider: dict[str, Any], slots: int, rpm: int | None
) -> Gateway:
    caps = {"daily_usd": AMPLE_BUDGET_USD}
    budget = caps | {"accounts": {"acme": caps}}
    system = stack.enter_context(bench.system(OURS, provider, rpm=rpm, budget=budget))
    system.start_workers(1, slots)
    key = new_key("acme", system.settings)
    port, pid = serve(stack, system)
    return Gateway(OURS, port, key, system.sim, [pid, *system.worker_pids], system)


def serve(stack: ExitStack, system: Sluiceway) -> tuple[int, int]:
    """Start our server, and give its port and its process id."""
    port = free_port()
    command = [*COMMAND, "serve", "--port", str(port), "--log-level=warning"]
    return port, _start(stack, command, system.environment, f"http://127.0.0.1:{port}/healthz")


def _litellm(stack: ExitStack, provider: dict[str, Any]) -> Gateway:
    """In its fastest set-up: a master key, with no database, Redis, limits or budgets."""
    requirements = ROOT / "benchmarks" / "peers" / "requirements-litellm-proxy.txt"
    program = environment("litellm-proxy", requirements) / "litellm"
    sim = stack.enter_context(SimulatorProcess(**{"keep_bodies": False} | provider))
    deployment = {"model": "openai/simulated", "api_base": sim.url, "api_key": "sk-simulated"}
    deployment |= {f"{part}_cost_per_token": float(usd) / 1e6 for part, usd in PRICE.items()}
    config = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "config.yaml"
    models = [{"model_name": "main", "litellm_params": deployment}]
    config.write_text(
        json.dumps({"model_list": models, "general_settings": {"master_key": MASTER_KEY}})
    )
    port = free_port()
    command = [program, "--config", config, "--host", "127.0.0.1", "--port", str(port)]
    variables = {f"LITELLM_LOCAL_{name}": "True" for name in DOWNLOADS} | {"LITELLM_LOG": "ERROR"}
    health = f"http://127.0.0.1:{port}/health/liveliness"
    pid = _start(stack, command, clean_environment() | variables, health)
    return Gateway(LITELLM, port, MASTER_KEY, sim, [pid])


def _start(stack: ExitStack, command: list[Any], variables: dict[str, str], health: str) -> int:
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    process = stack.enter_context(subprocess.Popen(command, env=variables, **quiet))
    stack.callback(process.kill)

    def is_up() -> bool:
        if process.poll() is not None:
            raise RuntimeError(f"{command[0]} has ended")
        with suppress(OSError):
            return fetch(health)[0] == 200
        return False

    wait_until(is_up, 300, health)
    return process.pid
