"""Waiting for jobs to end, in a thread or on an event loop."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from queue import Empty, Queue

from sluiceway.errors import InvalidRequest
from sluiceway.queue.watcher import Watch, Watcher

Advance = Callable[[], object]


def seconds(timeout: object) -> float | None:
    """Check a caller's timeout. One that is too long for a lock to wait counts as no timeout."""
    if timeout is None:
        return None
    if not isinstance(timeout, Real | Decimal) or math.isnan(timeout):
        raise InvalidRequest("timeout: must be a number of seconds, or None")
    return float(timeout) if float(timeout) < threading.TIMEOUT_MAX else None


def wait(
    watcher: Watcher, job_ids: list[str], timeout: float | None, advance: Advance = lambda: None
) -> list[Watch]:
    over: Queue[Watch] = Queue()
    began = time.monotonic()
    with watcher.watching(job_ids, over.put) as watches:
        try:
            for _ in watches:
                left = None if timeout is None else max(0, began + timeout - time.monotonic())
                over.get(timeout=left)
                advance()
        except Empty:  # However short the wait, a job that has ended is found.
            watcher.ask_sql(watches)
    return watches


async def wait_on_loop(
    watcher: Watcher, job_ids: Sequence[str], timeout: float | None, advance: Advance = lambda: None
) -> list[Watch]:
    over = asyncio.Semaphore(0)
    loop = asyncio.get_running_loop()
    with watcher.watching(job_ids, lambda watch: call_on(loop, over.release)) as watches:
        try:
            async with asyncio.timeout(timeout):
                for _ in watches:
                    await over.acquire()
                    advance()
        except TimeoutError:
            await asyncio.to_thread(watcher.ask_sql, watches)
    return watches


def call_on(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    with suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(callback)
