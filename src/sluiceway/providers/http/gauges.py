"""Reading how many calls run and wait at a server of one's own."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress

from prometheus_client.parser import text_string_to_metric_families

from sluiceway.calls.concurrency import Load
from sluiceway.config.vendors import OwnServer
from sluiceway.providers.http import transport
from sluiceway.providers.lenient import as_objects, parse

TIMEOUT_S = 2  # This is less than the time for which the worker that asks stays the leader.
ASK_AGAIN_S = 30  # For a page that the server does not have.


class Gauges:
    """Asks /metrics, or else llama.cpp's /slots. Both are beside the API's /v1."""

    def __init__(self, server: OwnServer, http: transport.Transport) -> None:
        self._server, self._transport = server, http
        self._missing_until = {"metrics": 0.0, "slots": 0.0}

    async def read(self, in_flight: int) -> Load | None:
        """Return the server's load while we have `in_flight` calls there, if it shows that now."""
        load, names = None, self._server.gauges
        with suppress(TimeoutError):  # llama.cpp answers only between two steps of its model.
            async with asyncio.timeout(TIMEOUT_S):
                if names:
                    load = await self._ask("metrics", lambda text: _from_metrics(text, names))
                if self._server.lists_slots and load is None:
                    load = await self._ask("slots", lambda text: _from_slots(text, in_flight))
        return load

    async def _ask(self, page: str, read: Callable[[str], Load | None]) -> Load | None:
        if time.monotonic() < self._missing_until[page]:
            return None
        with suppress(transport.ReplyTooLarge, ValueError, *transport.TRANSPORT_ERRORS):
            async with self._transport.send("GET", f"../{page}") as reply:
                text = (await transport.read(reply)).decode(errors="replace")
            if reply.status == 200 and (load := read(text)):
                return load
        self._missing_until[page] = time.monotonic() + ASK_AGAIN_S
        return None


def _from_metrics(text: str, names: tuple[str, str]) -> Load | None:
    """Add up each gauge over its labels, since a server may have several engines."""
    totals = []
    for name in names:
        # The page has thousands of other lines, and parsing them would hold up the event loop.
        lines = [line for line in text.split("\n") if line.startswith((f"{name}{{", f"{name} "))]
        families = text_string_to_metric_families("\n".join(lines))
        values = [sample.value for family in families for sample in family.samples]
        if not values or not all(0 <= value < math.inf for value in values):
            return None
        totals.append(sum(values))
    return Load(*totals)


def _from_slots(text: str, in_flight: int) -> Load | None:
    """The list shows no queue. While every slot is busy, our calls beyond them must be in it."""
    states = [slot.get("is_processing") for slot in as_objects(parse(text))]
    if not states or None in states:
        return None
    return Load(states.count(True), max(0, in_flight - len(states)) if all(states) else 0)
