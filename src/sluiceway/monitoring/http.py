"""Metrics and spans for the HTTP API, as ASGI middleware."""

import time
from contextlib import nullcontext
from http import HTTPMethod
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sluiceway.monitoring.metrics import PoolGauges, Registry
from sluiceway.monitoring.observer import open_traces
from sluiceway.queue.services import Services

CALLER_LEFT = 499  # Before any answer.
REFUSAL = "sluiceway.refusal"  # Where the app leaves an error's key id and code in the ASGI scope.


class MetricsAddress(NamedTuple):
    host: str | None
    port: int
    processes: int = 1


class Observed:
    """Passes requests straight on, unless metrics are served or traces are exported."""

    def __init__(
        self, app: ASGIApp, services: Services, metrics: MetricsAddress | None = None
    ) -> None:
        self._app, self._traces, registry = app, open_traces(services), Registry()
        self._is_on = bool(metrics or self._traces)
        self._requests = registry.counter("http_requests", "Requests", "route", "status")
        self._refusals = registry.counter("http_refusals", "Error replies", "key", "reason")
        self._seconds = registry.seconds("http_request_seconds", "To the last byte", "route")
        self._open = registry.gauge("http_open_requests", "Being answered")
        if metrics:
            registry.register(PoolGauges(services))  # So that workers can scale from zero.
            registry.serve(*metrics)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._is_on and scope["type"] == "http":
            await self._observe(scope, receive, send)
            return
        await self._app(scope, receive, send)
        if self._traces and scope["type"] == "lifespan":
            self._traces.close()

    async def _observe(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, started = CALLER_LEFT, time.monotonic()

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        # Callers choose the method and the path, so only known ones are recorded.
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "HTTP"
        headers = Headers(scope=scope)
        traced = self._traces.request(method, headers) if self._traces else nullcontext(None)
        with self._open.track_inprogress(), traced as describe:
            try:
                await self._app(scope, receive, note_status)
            finally:
                route = scope["route"].path if "route" in scope else "other"
                self._requests.labels(route, status).inc()
                self._seconds.labels(route).observe(time.monotonic() - started)
                if REFUSAL in scope:
                    self._refusals.labels(*scope[REFUSAL]).inc()
                if describe:
                    describe(route, status)
