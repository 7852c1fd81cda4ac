"""Each account's share of a server: open requests, memory, and CPU for slow work."""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from typing import TypeVar

from sluiceway.config.sections import ServerSettings
from sluiceway.openai_format.errors import ApiError

Result = TypeVar("Result")

SMALL = 64_000  # Bytes of memory. A request or a reply of this size holds nobody up.
HUGE = 2_000_000
MAX_WAIT_S = 30  # For a turn.
REST = 4  # Seconds that an account waits for each second that its slow work has taken.
FREE_S = 0.01  # Work this short earns no rest, as when a schema has been seen before.
SHARED_FOR_S = 10  # How long a server counts as shared after a request from a second account.


class OpenRequests:
    """What one server's open requests have taken, by account."""

    def __init__(self, limits: ServerSettings) -> None:
        self._requests = _Capacity(limits.max_requests, "open requests")
        self._bytes = _Capacity(limits.max_bytes, "bytes in open requests and unread replies")
        self._turns = _Turns()
        self.none_left = asyncio.Event()
        self.none_left.set()

    @contextmanager
    def request(self, account: str) -> Iterator["Share"]:
        """Count a request, and all that it takes, until the block ends."""
        self._requests.take(account, 1)
        self._turns.note_request(account)
        self.none_left.clear()
        share = Share(account, self._bytes, self._turns)
        try:
            yield share
        finally:
            share.keep(0)
            self._requests.add(account, -1)
            if not self._requests.taken:
                self.none_left.set()


class Share:
    """One open request's part of its account's memory and CPU."""

    def __init__(self, account: str, memory: "_Capacity", turns: "_Turns") -> None:
        self._account, self._memory, self._turns = account, memory, turns
        self.size, self._has_turn = 0, False

    def take(self, size: int) -> None:
        """Count these bytes, or refuse the request if there is no room for them."""
        self._memory.take(self._account, size)
        self.size += size

    def add(self, size: int) -> None:
        """Count these bytes even past the limit, as for an answer that has been paid for."""
        self._memory.add(self._account, size)
        self.size += size

    def keep(self, size: int) -> None:
        """Give back all but this many bytes."""
        self.add(size - self.size)

    async def exchange_when_free(self, meanwhile: int, size: int) -> None:
        """Wait for room for `size` bytes, and count them in place of all that was counted.

        Until then the request counts as `meanwhile` bytes.
        """
        self.keep(meanwhile)
        await self._memory.wait_for_room(self._account, size, meanwhile)
        self.keep(size)

    def must_wait(self, size: int) -> bool:
        """Whether a reply of this size should wait until the account's others have been read."""
        return size > SMALL and self._memory.is_exceeded(self._account)

    async def add_when_free(self, size: int) -> None:
        """Wait until the account is within its limit, and then count these bytes.

        The wait has an end. Only replies pass the limit, each is read or cut off in time, and a
        request that waits here counts for nothing meanwhile.
        """
        size += self.size
        self.keep(0)
        while self.must_wait(size):
            await self._memory.freed(self._account)
        self.add(size)

    def turn(self, size: int) -> AbstractAsyncContextManager[None]:
        """Keep the account's turn for several steps of work on this many bytes, if that is slow."""
        return self._turn(is_huge=size > HUGE) if size > SMALL else nullcontext()

    async def run(self, work: Callable[[], Result], is_slow: bool = True) -> Result:
        """Do some work. Slow work waits for a turn, runs in a thread, and is charged for."""
        if not is_slow:
            return work()

        def timed() -> Result:
            started = time.monotonic()  # Not CPU time: schemas are compiled in another process.
            try:
                return work()
            finally:
                self._turns.charge(self._account, started)

        async with nullcontext() if self._has_turn else self._turn(is_huge=False):
            return await asyncio.to_thread(timed)

    @asynccontextmanager
    async def _turn(self, is_huge: bool) -> AsyncIterator[None]:
        async with self._turns.turn(self._account, is_huge):
            self._has_turn = True
            try:
                yield
            finally:
                self._has_turn = False


class _Capacity:
    """One account may take half, so that it can never shut out the others."""

    def __init__(self, total: int, what: str) -> None:
        self._total, self._half, self._what = total, (total + 1) // 2, what
        self._by_account: Counter[str] = Counter()
        self._freed: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._lines: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._in_line: Counter[str] = Counter()  # What the requests that wait for room hold.
        self._shrunk = asyncio.Event()
        self.taken = 0  # What an account has beyond its half is left out, and so harms no other.

    def take(self, account: str, amount: int) -> None:
        if self._by_account[account] + amount > self._half:
            message = f"This account is at its limit of {self._half:,} {self._what}."
            raise ApiError(429, "too_many_open_requests", message, retry_after=1)
        if self.taken + amount > self._total:
            message = f"This server is at its limit of {self._total:,} {self._what}."
            raise ApiError(503, "server_overloaded", message, retry_after=1)
        self.add(account, amount)

    async def wait_for_room(self, account: str, amount: int, held: int) -> None:
        """Wait, behind the account's earlier requests, until it has room for `amount`.

        What waiting requests hold is left out of the sums, or they could wait for each other.
        """
        if amount > self._half:
            message = (
                f"The reply would take {amount:,} bytes, and an account's limit is {self._half:,}. "
                "Send fewer texts in each request."
            )
            raise ApiError(413, "request_too_large", message)
        self._in_line[account] += held
        try:
            async with self._lines[account]:
                while not self._has_room(account, amount):
                    self._shrunk.clear()
                    await self._shrunk.wait()
        finally:
            self._in_line[account] -= held

    def _has_room(self, account: str, amount: int) -> bool:
        """A quarter of the account's half is left for the bodies of requests still to come.

        A request that needs more than half of the half counts as that much, so it too gets a turn.
        """
        own = self._by_account[account] - self._in_line[account]
        if own + min(amount, self._half / 2) > self._half * 3 / 4:
            return False
        return self.taken - self._in_line.total() + amount <= self._total

    def add(self, account: str, amount: int) -> None:
        if amount < 0:
            self._shrunk.set()
        before = self._by_account[account]
        self._by_account[account] += amount
        self.taken += min(before + amount, self._half) - min(before, self._half)
        if account in self._freed and not self.is_exceeded(account):
            self._freed.pop(account).set()

    def is_exceeded(self, account: str) -> bool:
        return self._by_account[account] > self._half

    async def freed(self, account: str) -> None:
        await self._freed[account].wait()


class _Turns:
    """Lets each account do one piece of slow work at a time, and makes it rest in between.

    A thread keeps the event loop running, but both need the interpreter's lock, so every other
    request is slower while it works. An account that has the server to itself takes no rest.
    """

    def __init__(self) -> None:
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._huge = asyncio.Lock()  # Checking and storing a request takes many copies of it.
        self._rests_until: defaultdict[str, float] = defaultdict(float)
        self._latest_account: str | None = None
        self._shared_until = -math.inf

    def note_request(self, account: str) -> None:
        if self._latest_account not in (None, account):
            self._shared_until = time.monotonic() + SHARED_FOR_S
        self._latest_account = account

    @asynccontextmanager
    async def turn(self, account: str, is_huge: bool) -> AsyncIterator[None]:
        async with AsyncExitStack() as held:
            try:
                async with asyncio.timeout(MAX_WAIT_S):
                    await held.enter_async_context(self._locks[account])
                    rests_until = min(self._rests_until[account], self._shared_until)
                    await asyncio.sleep(rests_until - time.monotonic())
                    del self._rests_until[account]
                    if is_huge:
                        await held.enter_async_context(self._huge)
            except TimeoutError:
                message = f"The request waited {MAX_WAIT_S} s behind other large ones."
                raise ApiError(429, "too_many_open_requests", message, retry_after=5) from None
            yield

    def charge(self, account: str, started: float) -> None:
        """Lengthen the account's next rest, for slow work that has just ended."""
        seconds = time.monotonic() - started
        rest = REST * max(0, seconds - FREE_S)
        self._rests_until[account] = max(self._rests_until[account], started) + seconds + rest
