"""`make demo`: `sluiceway dev` on simulated providers, with traffic to watch in the dashboard.

Four accounts send work all the time. In each round of three minutes one of them floods the pool,
another sends a half-price batch, and the main provider has an outage. It needs no key and no
server, calls nothing beyond loopback, and leaves nothing behind.
"""

import itertools
import json
import math
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager, suppress
from pathlib import Path

from sluiceway import Client
from sluiceway.testing.simulator import Simulator, Usage

ROUND_S = 180
# Each account's priority, and its requests a second.
ACCOUNTS = {
    "helpdesk": ("high", 3),
    "search": ("medium", 2),
    "analytics": ("low", 0.5),
    "free-tier": ("medium", 1),
}
QUESTIONS = ("Where is order {}?", "Summarise ticket {}.", "Classify review {}.")

SENDERS, ENDING = ThreadPoolExecutor(2), threading.Event()


def settings(main: Simulator, backup: Simulator) -> dict:
    def provider(sim: Simulator, model: str, rpm: int, usd_in: float, usd_out: float) -> dict:
        address = {"kind": "openai", "base_url": sim.url, "api_key": "simulated", "model": model}
        price = {"input": usd_in, "output": usd_out}
        return address | {"rpm": rpm, "price": price, "max_output_tokens": 500}

    return {
        "providers": {
            "main": provider(main, "large-model", 900, 1.25, 10),
            "backup": provider(backup, "small-model", 480, 0.4, 1.6),
        },
        "accounts": {"helpdesk": {"weight": 3}, "free-tier": {"max_concurrency": 4}},
        "budget": {
            "daily_usd": 5000,
            "accounts": {"free-tier": {"daily_usd": 5}, "helpdesk": {"daily_usd": 2000}},
        },
        "batches": {"linger": 3, "poll": 10},
    }


@contextmanager
def dev(config: dict):
    """Run `sluiceway dev` in a temporary folder, where `Client()` then finds it."""
    for name in list(os.environ):
        if name.startswith("SLUICEWAY_") or name in ("REDIS_URL", "DATABASE_URL", "PORT"):
            del os.environ[name]
    with tempfile.TemporaryDirectory(prefix="sluiceway-demo-") as folder, chdir(folder):
        Path("demo.json").write_text(json.dumps(config))
        os.environ["SLUICEWAY_CONFIG"] = "demo.json"
        command = [sys.executable, "-m", "sluiceway", "dev", "--log-level=error"]
        with subprocess.Popen(command, start_new_session=True) as process:
            try:
                while process.poll() is None and not Path(".sluiceway/redis-url").exists():
                    time.sleep(0.1)
                yield process
            finally:
                process.terminate()


def send_usual_traffic(client: Client, second: int) -> None:
    for phase, (account, (priority, rate)) in enumerate(ACCOUNTS.items()):
        swell = 1 + 0.4 * math.sin(second / 20 + phase)
        for _ in range(int(rate * swell + random.random())):
            prompt = random.choice(QUESTIONS).format(random.randrange(2000))
            client.submit(prompt, account=account, priority=priority, entity=f"user-{second % 40}")


def send_run(client: Client, run: str, rows: int, **fields) -> None:
    """From a thread, so that the usual traffic goes on."""

    def send() -> None:
        for row in range(rows):
            if ENDING.is_set():
                return
            client.submit(f"Label row {row} of {run}.", run=run, **fields)

    SENDERS.submit(send)


@contextmanager
def sending_runs():
    """Stop the senders while the client and its database are still there."""
    with SENDERS:
        try:
            yield
        finally:
            ENDING.set()


def play_events(client: Client, main: Simulator, second: int) -> None:
    number, at = divmod(second, ROUND_S)
    if at == 5:
        print("search sends a batch, at half price.", flush=True)
        send_run(client, f"reindex-{number + 1}", 200, account="search", batch=True)
    elif at == 20:
        print("analytics floods the pool with low jobs.", flush=True)
        send_run(client, f"backfill-{number + 1}", 1000, account="analytics", priority="low")
    elif at in (90, 115):
        print("main goes down." if at == 90 else "main is back.", flush=True)
        main.configure(outage=at == 90)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    usual = {"usage": Usage(900, 240), "keep_bodies": False, "batch_latency": 120}
    with (
        suppress(KeyboardInterrupt),
        Simulator(latency=1.5, faults={"server": 0.01}, **usual) as primary,
        Simulator(latency=0.8, **usual) as backup,
        dev(settings(primary, backup)) as process,
        Client() as client,
        sending_runs(),
    ):
        started = time.monotonic()
        for second in itertools.count():
            if process.poll() is not None:
                sys.exit("`sluiceway dev` has stopped.")
            play_events(client, primary, second)
            send_usual_traffic(client, second)
            time.sleep(max(0, started + second + 1 - time.monotonic()))


if __name__ == "__main__":
    main()
