"""A learned concurrency on a real llama.cpp with two slots, against limits that are set by hand.

It compares speeds, so run it on a quiet machine, with `-s` to see its table.
"""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from tests.interop import models
from tests.support.operator import report

LOW_JOBS, HIGH_JOBS, HIGH_EVERY_S = 24, 5, 2
TIMEOUT_S = 300


class Figures(NamedTuple):
    tokens_a_second: float
    median_first_text_s: float
    worst_first_text_s: float


def measure(client, route):
    """Work off the same backlog each time, with a streamed high job every few seconds."""
    dice = random.Random(0)

    def submit(number, length, **fields):
        fields |= {"route": route, "cache": False, "params": {"ignore_eos": True}}
        return client.submit(f"{number}. Tell a story.", max_tokens=length, **fields)

    def high_job(number):
        time.sleep(number * HIGH_EVERY_S)
        sent_at, job = time.monotonic(), submit(number, 4, priority="high", stream=True)
        next(iter(job.stream(TIMEOUT_S)))
        return time.monotonic() - sent_at, job

    began = time.monotonic()
    with ThreadPoolExecutor(HIGH_JOBS) as threads:
        high = threads.map(high_job, range(1, HIGH_JOBS + 1))
        low = [submit(100 + n, dice.randint(3, 30), priority="low") for n in range(LOW_JOBS)]
        waits, jobs = zip(*high, strict=True)
    tokens = sum(job.result(TIMEOUT_S).output_tokens for job in (*low, *jobs))
    return Figures(tokens / (time.monotonic() - began), statistics.median(waits), max(waits))


@pytest.mark.timeout(900)
def test_a_learned_limit_is_as_good_as_the_best_one_set_by_hand(stack, llama_server, downloads):
    flags = (models.smol(downloads), "--ctx-size", "1024", "--parallel", "2")
    plain, with_metrics = llama_server(*flags), llama_server(*flags, "--metrics")
    limits = {
        "set-2": {"max_concurrency": 2},
        "from-metrics": {"base_url": with_metrics},
        "set-3": {"max_concurrency": 3},
        "from-slots": {},
        "none": {"max_concurrency": 1000},
        "from-timing": {"vendor": "sglang"},  # Its gauges are not there to be found.
    }
    usual = {"kind": "compatible", "vendor": "llamacpp", "base_url": plain, "model": "smol"}
    client = stack.start(providers={name: usual | own for name, own in limits.items()})
    for name in ("set-2", "from-metrics"):  # Each server loads its weights.
        client.submit("Hello", route=name, max_tokens=1).result(TIMEOUT_S)

    got = {name: measure(client, name) for name in limits}

    providers = report("status")["providers"]
    print("\nLimit         At the end  Tokens a second  First text: median, worst")
    for name, (speed, median, worst) in got.items():
        at_once = providers[name]["max_concurrency"]
        print(f"{name:13} {at_once:10} {speed:16.1f} {median:17.2f} s {worst:5.2f} s")
    best = max(got["set-2"], got["set-3"])
    sources = {"from-metrics": "gauges", "from-slots": "gauges", "from-timing": "timing"}
    for name, source in sources.items():
        assert providers[name]["concurrency_source"] == source
        assert got[name].tokens_a_second >= 0.9 * best.tokens_a_second
        assert got[name].median_first_text_s <= got["none"].median_first_text_s / 2
