"""Waiting for jobs to end, in a thread or on an event loop."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from sluiceway.jobs.watcher import Watch, Watcher

PACE_S = 0.0003  # A few times what it costs to begin one wait.
AT_ONCE = 50

Advance = Callable[[], object]


def wait(
    watcher: Watcher, job_ids: list[str], timeout: float | None, advance: Advance = lambda: None
) -> list[Watch]:
    over: SimpleQueue[Watch] = SimpleQueue()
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
    watcher: Watcher, job_ids: list[str], timeout: float | None, advance: Advance = lambda: None
) -> list[Watch]:
    countdown = _Countdown(len(job_ids), advance)
    watches: list[Watch] = []
    try:
        while some := job_ids[len(watches) : len(watches) + AT_ONCE]:
            await _TURNSTILE.admit(len(some))
            watches += watcher.watch(some, countdown)
        async with asyncio.timeout(timeout):
            await countdown.at_zero
    except TimeoutError:
        await asyncio.to_thread(watcher.ask_sql, watches)
    finally:
        watcher.forget(watches)
    return watches


def call_on(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    with suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(callback)


class _Countdown:
    def __init__(self, count: int, advance: Advance) -> None:
        self._left, self._advance = count, advance
        self.at_zero: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def __call__(self, watch: Watch) -> None:
        call_on(self.at_zero.get_loop(), self._count_one)

    def _count_one(self) -> None:
        self._left -= 1
        self._advance()
        if not self._left and not self.at_zero.cancelled():
            self.at_zero.set_result(None)


class _Turnstile:
    """`gather` starts all its tasks in one turn, and nothing else runs until each has paused."""

    def __init__(self) -> None:
        self._busy_until = 0.0

    async def admit(self, count: int) -> None:
        now = time.monotonic()
        self._busy_until = max(self._busy_until, now) + count * PACE_S
        if (early := self._busy_until - now - AT_ONCE * PACE_S) > 0:
            await asyncio.sleep(early)


_TURNSTILE = _Turnstile()  # One for all clients, as the time that it shares out is the process's.
