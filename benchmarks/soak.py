"""A steady mix of jobs on one worker, which must leave no trace in its memory or in Redis."""

import argparse
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from statistics import median
from typing import NamedTuple

import psutil
from celery import chord
from celery.exceptions import ChordError
from redis import Redis

from benchmarks.chaos.system import System, private_system
from sluiceway import JobFailed
from sluiceway.tasks import generate

SAMPLES = 30
JOB_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
READERS = {
    b"string": ("GET",),
    b"hash": ("HGETALL",),
    b"set": ("SMEMBERS",),
    b"list": ("LRANGE", 0, -1),
    b"zset": ("ZRANGE", 0, -1),
    b"stream": ("XRANGE", "-", "+"),
}


class Sample(NamedTuple):
    memory_mb: float
    open_files: float  # Connections to the provider come and go with the calls.
    threads: float
    redis_connections: float
    sql_connections: float


ALLOWED_GROWTH = Sample(
    memory_mb=5, open_files=15, threads=5, redis_connections=2, sql_connections=2
)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--rate", type=float, default=30, help="submissions a second")
    given = parser.parse_args()

    with private_system() as system:
        system.sim.configure(latency=0.2, faults={"server": 0.02}, keep_bodies=False)
        system.sim.on("refused", "bad_request")
        system.configure(budget={"daily_usd": "unlimited"})
        # Few slots, since the pool starts a thread for each only when the load first needs it.
        worker = psutil.Process(system.worker("--concurrency", 20).pid)
        samples = [sample(system, worker) for _ in load(system, given.seconds, given.rate)]
        ((jobs,),) = system.sql("SELECT count(*) FROM sluiceway_jobs")
        for_ever = dict(keys_that_never_expire(system.redis))

    print(f"{jobs} jobs in {given.seconds:g} s\n{'':18}{'warm':>8}{'end':>8}")
    problems = [f"{key} names a job" for key, text in for_ever.items() if JOB_ID.search(key + text)]
    warm, end = middle(samples[SAMPLES // 5 :][:5]), middle(samples[-5:])
    for name, before, after, allowed in zip(Sample._fields, warm, end, ALLOWED_GROWTH, strict=True):
        print(f"{name:18}{before:8.1f}{after:8.1f}")
        if after - before > allowed:
            problems.append(f"{name} grew by more than {allowed}")
    print("Memory, sample by sample:", *(round(each.memory_mb) for each in samples))
    print("Keys that never expire:", ", ".join(sorted(for_ever)) or "none")
    print("\n".join(f"FAIL  {problem}" for problem in problems) or "ok")
    return 1 if problems else 0


def load(system: System, seconds: float, rate: float) -> Iterator[None]:
    """Yields whenever a sample is due, and ends once every job has."""
    waits: deque[Callable[..., object]] = deque()
    numbers, began = count(), time.monotonic()
    for part in range(1, SAMPLES + 1):
        while time.monotonic() < began + seconds * part / SAMPLES:
            number = next(numbers)
            time.sleep(max(0, began + number / rate - time.monotonic()))
            waits.append(submit(system, number))
            finish(waits, leaving=int(2 * rate))
        yield
    finish(waits, leaving=0)


def submit(system: System, number: int) -> Callable[..., object]:
    prompt, client = f"Question {number}", system.client
    match number % 10:
        case 0:
            return client.submit(prompt, stream=True).result
        case 1:
            return client.submit(f"A repeated question {number // 50}").result
        case 2:
            return client.submit(f"{prompt} is refused").result
        case 3:
            job = client.submit(prompt, account=f"account {number}")
            job.cancel()
            return job.result
        case 4:
            return (generate.s(prompt) | generate.s())().get
        case 5:
            return chord([generate.s(prompt), generate.s(f"{prompt} again")])(generate.s()).get
        case 6:
            return generate.apply_async([prompt], countdown=0.5).get
    return generate.delay(prompt, account=f"account {number}").get


def finish(waits: deque[Callable[..., object]], leaving: int) -> None:
    while len(waits) > leaving:
        with suppress(JobFailed, ChordError):
            waits.popleft()(timeout=60)


def sample(system: System, worker: psutil.Process) -> Sample:
    ports = [each.raddr.port for each in worker.net_connections() if each.raddr]
    return Sample(
        worker.memory_info().rss / 2**20,
        worker.num_fds(),
        worker.num_threads(),
        ports.count(system.redis_server.port),
        ports.count(system.postgres_server.port),
    )


def middle(samples: list[Sample]) -> Sample:
    return Sample(*map(median, zip(*samples, strict=True)))


def keys_that_never_expire(redis: Redis) -> Iterator[tuple[str, str]]:
    """Each with its contents."""
    for key in redis.scan_iter(count=1000):
        if redis.ttl(key) == -1:
            command, *arguments = READERS[redis.type(key)]
            yield key.decode(), str(redis.execute_command(command, key, *arguments))


if __name__ == "__main__":
    sys.exit(main())
