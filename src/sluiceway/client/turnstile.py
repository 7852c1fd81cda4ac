"""Spreading a crowd of waits over several turns of an event loop."""

import asyncio
import time

PACE_S = 0.0003  # A few times what it costs to begin one wait.
AT_ONCE = 50


class Turnstile:
    """`gather` starts all its tasks in one turn, and nothing else runs until each has paused."""

    def __init__(self) -> None:
        self._busy_until = 0.0

    async def admit(self, count: int) -> None:
        now = time.monotonic()
        self._busy_until = max(self._busy_until, now) + count * PACE_S
        if (early := self._busy_until - now - AT_ONCE * PACE_S) > 0:
            await asyncio.sleep(early)
