"""Serves the simulator on loopback: on a background thread, or in the foreground."""

import asyncio
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Self

from aiohttp import web

from . import control
from .books import Record, Totals
from .options import Options
from .provider import Provider
from .steps import Step

_BACKLOG = 4096


class Simulator:
    """A provider on a background thread. It takes the fields of `Options` as keywords."""

    def __init__(self, *, port: int = 0, **options: Any) -> None:
        self._provider = Provider(Options(**options))
        self.port = port

    def __enter__(self) -> Self:
        # The socket listens before the thread starts, so an early caller waits in the backlog.
        listener = socket.create_server(("127.0.0.1", self.port), backlog=_BACKLOG)
        self.port = listener.getsockname()[1]
        self._stop: Future[None] = Future()
        self._thread = threading.Thread(
            target=asyncio.run, args=(self._serve(listener),), name="simulator", daemon=True
        )
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set_result(None)
        self._thread.join()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}/v1"

    @property
    def requests(self) -> list[Record]:
        """Every request seen, oldest first, except those that list the models."""
        return list(self._provider.books.records)

    @property
    def totals(self) -> Totals:
        return replace(self._provider.books.totals)

    def configure(self, **changes: Any) -> None:
        """Change options for the requests to come. A new limit starts with full buckets."""
        self._provider.configure(changes)

    def script(self, *steps: Step) -> None:
        """Play these steps, one for each request that is admitted, ahead of any rule."""
        self._provider.script.extend(steps)

    def on(self, piece: str, *steps: Step) -> None:
        """Play these steps to the requests with `piece` in a message. The last one repeats."""
        self._provider.script.add_rule(piece, steps)

    def reset(self) -> None:
        """Forget the books, the script and the rules, and fill the buckets. Options stay."""
        self._provider.reset()

    async def _serve(self, listener: socket.socket) -> None:
        # Without cancellation, a call that hangs would stay in flight after its client left.
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        await asyncio.wrap_future(self._stop)
        await runner.cleanup()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path.startswith(control.PREFIX):
            return await control.handle(self._provider, request)
        return await self._provider.handle(request)


def serve(port: int = 0, *, ready: Callable[[str], object] = print, **options: Any) -> None:
    """Serve until interrupted. `ready` gets the base URL; a port in use is an `OSError`."""
    with Simulator(port=port, **options) as simulator:
        ready(simulator.url)
        threading.Event().wait()
