"""Waiting for jobs to end, in a thread or on an event loop."""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from queue import Empty, SimpleQueue
from weakref import WeakValueDictionary

from sluiceway.errors import InvalidRequest
from sluiceway.jobs.watcher import Watch, Watcher

AT_ONCE = 50
PAUSE_S = 0.002

Advance = Callable[[], object]


def seconds(timeout: object) -> float | None:
    """A caller's timeout. One too long for a lock to wait is none."""
    if timeout is None:
        return None
    if not isinstance(timeout, Real | Decimal) or math.isnan(timeout):
        raise InvalidRequest("timeout: must be a number of seconds, or None")
    return float(timeout) if float(timeout) < threading.TIMEOUT_MAX else None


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
    watcher: Watcher, job_ids: Sequence[str], timeout: float | None, advance: Advance = lambda: None
) -> list[Watch]:
    waiting = _Waiting(watcher, job_ids, timeout, advance)
    try:
        _line_up(waiting)
        if not await waiting.all_ended:
            await asyncio.to_thread(watcher.ask_sql, waiting.watches)
    finally:
        waiting.close()
    return waiting.watches


def call_on(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    with suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(callback)


class _Waiting:
    """Thousands begin in one turn of the loop, so each makes few objects for the collector."""

    def __init__(
        self, watcher: Watcher, job_ids: Sequence[str], timeout: float | None, advance: Advance
    ) -> None:
        self._watcher, self._job_ids, self._advance = watcher, job_ids, advance
        self._left, self._timeout = len(job_ids), timeout
        self._timer: asyncio.TimerHandle | None = None
        self.loop = asyncio.get_running_loop()
        self.all_ended: asyncio.Future[bool] = self.loop.create_future()
        self.watches: list[Watch] = []

    @property
    def has_more(self) -> bool:
        return len(self.watches) < len(self._job_ids) and not self.all_ended.done()

    def watch_more(self, most: int) -> int:
        """Return how many it began to watch. The time runs from the last of them."""
        some = self._job_ids[len(self.watches) : len(self.watches) + most]
        self.watches += self._watcher.watch(some, self)
        if not self.has_more and self._timeout is not None:
            self._timer = self.loop.call_later(self._timeout, self._end, False)
        return len(some)

    def close(self) -> None:
        self._end(False)
        if self._timer:
            self._timer.cancel()
        self._watcher.forget(self.watches)

    def __call__(self, watch: Watch) -> None:
        call_on(self.loop, self._count_one)

    def _count_one(self) -> None:
        self._left -= 1
        self._advance()
        if not self._left:
            self._end(True)

    def _end(self, have_all_ended: bool) -> None:
        if not self.all_ended.done():
            self.all_ended.set_result(have_all_ended)


# Only its callback keeps a line alive, so that it goes with a loop that is closed.
_LINES: WeakValueDictionary[asyncio.AbstractEventLoop, deque[_Waiting]] = WeakValueDictionary()


def _line_up(waiting: _Waiting) -> None:
    """`gather` starts all its tasks in one turn, and nothing else runs until each has paused."""
    if (line := _LINES.get(waiting.loop)) is None:
        line = _LINES[waiting.loop] = deque()
        waiting.loop.call_soon(_let_some_begin, waiting.loop, line)
    line.append(waiting)


def _let_some_begin(loop: asyncio.AbstractEventLoop, line: deque[_Waiting]) -> None:
    room = AT_ONCE
    while line and room:
        if (waiting := line.popleft()).has_more:
            room -= waiting.watch_more(room)
        if waiting.has_more:  # A large `map` goes to the back, and holds up no other wait.
            line.append(waiting)
    if line:
        loop.call_later(PAUSE_S, _let_some_begin, loop, line)
    else:
        del _LINES[loop]
