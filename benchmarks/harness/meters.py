"""CPU, memory, time and lock waits."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil
import sqlalchemy

MB = 1_000_000


def cpu_seconds(*pids: int) -> float:
    """From the kernel's counters, with the children that live and those that have ended."""
    total = 0.0
    for process in _with_children(pids):
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def memory_mb(*pids: int) -> float:
    """Resident, with children."""
    total = 0
    for process in _with_children(pids):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total / MB


def seconds_of(work: Callable[..., object], *arguments: object, **keywords: object) -> float:
    started = time.perf_counter()
    work(*arguments, **keywords)
    return time.perf_counter() - started


def paced(count: int, seconds: float) -> Iterator[int]:
    """Count at an even pace, whatever each step takes."""
    started = time.monotonic()
    for step in range(count):
        yield step
        time.sleep(max(0, started + seconds * (step + 1) / count - time.monotonic()))


@dataclass
class LockWaits:
    seconds: float = 0  # Summed over all sessions.


@contextmanager
def lock_waits(server_url: str) -> Iterator[LockWaits]:
    """PostgreSQL keeps no sum of them, so the sessions that wait are counted 50 times a second."""
    waits, stop = LockWaits(), threading.Event()
    engine = sqlalchemy.create_engine(server_url, isolation_level="AUTOCOMMIT")
    query = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'"

    def sample() -> None:
        with engine.connect() as connection:
            before = time.monotonic()
            while not stop.wait(0.02):
                waiting, now = connection.exec_driver_sql(query).scalar_one(), time.monotonic()
                waits.seconds += waiting * (now - before)
                before = now

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield waits
    finally:
        stop.set()
        sampler.join()
        engine.dispose()


def _with_children(pids: tuple[int, ...]) -> list[psutil.Process]:
    parents = [psutil.Process(pid) for pid in pids]
    return [each for parent in parents for each in (parent, *parent.children(recursive=True))]
