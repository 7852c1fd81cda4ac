"""The simulated provider: what happens to one request, from its arrival to its end."""

import asyncio
import json
import random
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from aiohttp import web

from . import chat, responses
from .books import Books, Record
from .calls import Call, Json, read_chat, read_responses
from .completions import complete
from .delivery import Delivery, Dialect
from .limits import Limits
from .options import Options
from .presets import resolve
from .script import Script
from .steps import Answer, Raw, Step

_APIS: dict[str, tuple[Callable[[Json], Call], Dialect]] = {
    "/v1/chat/completions": (read_chat, chat),
    "/v1/responses": (read_responses, responses),
}
# What reading raises when a request, or the schema in it, is not shaped as the API says.
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class Provider:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.reset()

    def reset(self) -> None:
        self.books = Books()
        self.script = Script()
        self._limits = Limits(self.options)
        self._dice = random.Random(self.options.seed)

    def configure(self, changes: dict[str, Any]) -> None:
        self.options = replace(self.options, **changes)
        if changes.keys() & {"rpm", "tpm", "burst"}:
            self._limits = Limits(self.options)
        if "seed" in changes:
            self._dice = random.Random(self.options.seed)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path == "/v1/models":
            return _raw_response(self._models(request), request, {})
        record = Record(time.time(), request.path)
        payload = await request.content.read()
        # A call that outlives a reset ends in the books that it began in.
        books = self.books
        books.open(record)
        try:
            return await self._answer(request, payload, record)
        finally:
            books.close(record)

    async def _answer(
        self, request: web.BaseRequest, payload: bytes, record: Record
    ) -> web.StreamResponse:
        options = self.options
        if options.keep_bodies:
            record.headers = {name.lower(): value for name, value in request.headers.items()}
        if request.method != "POST" or request.path not in _APIS:
            record.fault = "not_found"
            return await self._send_raw(Raw.error(404, "Unknown address."), request, record)
        read, dialect = _APIS[request.path]
        try:
            body = json.loads(payload)
            record.body = body if options.keep_bodies else None
            call = read(body)
            record.prompt = call.prompt
            record.fault, step = self._choose(request, call)
            if isinstance(step, Raw):
                return await self._send_raw(step, request, record)
            completion = complete(step, call, options, self._dice)
        except _MALFORMED as error:
            record.fault = "malformed"
            return await self._send_raw(Raw.error(400, f"Bad request: {error!r}"), request, record)
        if step.damage != "stream_error":
            self.books.bill(record, completion.usage)
        headers = {"x-request-id": f"req_{completion.id}", **self._limit_headers(), **step.headers}
        chunk_delay = options.chunk_delay if step.chunk_delay is None else step.chunk_delay
        if delay := options.latency if step.delay is None else step.delay:
            await asyncio.sleep(delay)
        delivery = Delivery(request, record, dialect, completion, headers, step.damage, chunk_delay)
        return await delivery.send(stream=call.stream)

    def _choose(self, request: web.BaseRequest, call: Call) -> tuple[str | None, Answer | Raw]:
        """The fault's name and the step. A request that is turned away uses up no scripted step."""
        options = self.options
        if step := self._turn_away(request):
            return _named(step)
        prompt_tokens = options.usage.input_tokens if options.usage else call.prompt_tokens
        tokens = prompt_tokens + (call.cap or 0)
        if rejection := self._limits.admit(tokens, retry_after=options.retry_after):
            return rejection
        return _named(self.script.next_step(call.texts, options, self._dice))

    def _turn_away(self, request: web.BaseRequest) -> Step | None:
        if outage := self.options.outage:
            return "unavailable" if outage is True else outage
        return None if self.options.api_key in (None, _key(request)) else "auth"

    def _models(self, request: web.BaseRequest) -> Raw:
        if step := self._turn_away(request):
            reply = resolve(step)
            return reply if isinstance(reply, Raw) else Raw.error(503, "Unavailable.")
        model = {"object": "model", "created": 0, "owned_by": "simulator"}
        models = [{"id": name, **model} for name in self.options.models]
        return Raw(200, {"object": "list", "data": models})

    async def _send_raw(self, raw: Raw, request: web.BaseRequest, record: Record) -> web.Response:
        if raw.delay:
            await asyncio.sleep(raw.delay)
        record.status = raw.status
        return _raw_response(raw, request, self._limit_headers())

    def _limit_headers(self) -> dict[str, str]:
        return self._limits.headers() if self.options.limit_headers else {}


def _named(step: Step) -> tuple[str | None, Answer | Raw]:
    if isinstance(step, str):
        return None if step == "ok" else step, resolve(step)
    return "raw" if isinstance(step, Raw) else step.damage, step


def _key(request: web.BaseRequest) -> str:
    bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
    return request.headers.get("api-key", bearer)


def _raw_response(raw: Raw, request: web.BaseRequest, headers: dict[str, str]) -> web.Response:
    text = raw.body if isinstance(raw.body, str) else json.dumps(raw.body)
    own_headers = {name.lower(): value for name, value in raw.headers.items()}
    return web.Response(
        status=raw.status,
        body=text.replace("$API_KEY", _key(request)).encode(),
        headers={"content-type": "application/json", **headers, **own_headers},
    )
