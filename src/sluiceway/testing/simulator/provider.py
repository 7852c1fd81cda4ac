"""The simulated provider: what happens to one request, from its arrival to its end."""

import asyncio
import json
import random
import time
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, cast

from aiohttp import web

from . import chat, embeddings, messages, model, responses
from .books import Books, Record
from .delivery import Delivery, WireFormat
from .limits import Limits
from .model import Call, Completion
from .model_server import GAUGE_PATHS, ModelServer, as_read, seconds_for
from .options import Options, Script
from .prompt_cache import PromptCache
from .steps import Answer, Raw, Refused, Step, Usage, resolve
from .vendors import VENDORS, Json, TokenRule

MESSAGES, EMBEDDINGS = "/v1/messages", "/v1/embeddings"
READERS = {
    "/v1/chat/completions": chat.read,
    "/v1/responses": responses.read,
    MESSAGES: messages.read,
    EMBEDDINGS: embeddings.read,
}
# The endpoints that count tokens. Each takes the prompt of a call to another, less its cap.
_COUNTERS = {
    "/v1/messages/count_tokens": (MESSAGES, "max_tokens"),
    "/v1/responses/input_tokens": ("/v1/responses", "max_output_tokens"),
}
_WRITERS: dict[str, WireFormat] = {
    "/v1/chat/completions": chat,
    "/v1/responses": responses,
    MESSAGES: messages,
    # Embeddings are never streamed, so they need no frames.
    EMBEDDINGS: cast(
        WireFormat, SimpleNamespace(body=embeddings.body, failed_body=chat.failed_body)
    ),
}
# What reading raises when a request, or the schema in it, is not shaped as the API says.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
# A gateway sends these when it has lost the server behind it, which may still do the work.
GATEWAY_ERRORS = (502, 504)
_MAX_MESSAGES_BYTES = 32_000_000


class Provider:
    def __init__(self, options: Options) -> None:
        self.options = options
        self._server = ModelServer(lambda: self.options)
        self.reset()

    def reset(self) -> None:
        self.books = Books()
        self.script = Script()
        self._limits = Limits(self.options)
        self._prompt_cache = PromptCache()
        self._rng = random.Random(self.options.seed)

    def configure(self, changes: dict[str, Any]) -> None:
        self.options = replace(self.options, **changes)
        if changes.keys() & {"rpm", "tpm", "input_tpm", "output_tpm", "burst"}:
            self._limits = Limits(self.options)
        if "seed" in changes:
            self._rng = random.Random(self.options.seed)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path == "/v1/models":
            return raw_response(self._models(request), request)
        if request.path in GAUGE_PATHS:
            return raw_response(self._server.page(request.path), request)
        if request.method == "POST" and request.path in _COUNTERS:
            return raw_response(await self._count(request), request)
        record = Record(time.time(), request.path)
        payload = await request.content.read()
        # A call that outlives a reset is closed in the books that it was opened in.
        books = self.books
        books.open(record)
        if self.options.keep_bodies:
            record.headers = {name.lower(): value for name, value in request.headers.items()}
        try:
            return await self._answer(request, payload, record)
        finally:
            books.close(record)

    def run_line(self, record: Record, body: Json, version: str | None) -> Raw:
        """Answer one line of a batch. No limit applies, and a fault in transit is a 500."""
        self.books.open(record)
        try:
            call = self._read(record, body, version)
            step = self._scripted(
                record, self.script.next_step(call.texts, self.options, self._rng)
            )
            if isinstance(step, Raw):
                reply = step
            elif step.damage or call.stream:
                reply = _error(record.path, resolve("bad_request" if call.stream else "server"))
            else:
                step = replace(step, service_tier="batch") if record.path == MESSAGES else step
                completion = self._complete(record.path, step, call)
                reply = Raw(200, _WRITERS[record.path].body(completion))
                self._bill(record, completion)
                completion.write_to_cache()
                record.usage_delivered = completion.reports_usage
        except (Refused, *MALFORMED) as error:
            reply = _refusal(record, error)
        record.status = reply.status
        self.books.close(record)
        return reply

    def outage_or_bad_key(self, request: web.BaseRequest) -> Step | None:
        if outage := self.options.outage:
            return "unavailable" if outage is True else outage
        return None if self.options.api_key in (None, _key(request)) else "auth"

    async def _answer(
        self, request: web.BaseRequest, payload: bytes, record: Record
    ) -> web.StreamResponse:
        options, path = self.options, request.path
        if request.method != "POST" or path not in READERS:
            record.fault = "not_found"
            return await self._send_raw(Raw.error(404, "Unknown address."), request, record)
        try:
            if path == MESSAGES and len(payload) > _MAX_MESSAGES_BYTES:
                raise Refused(
                    Raw.error(413, "Request exceeds the maximum allowed number of bytes.")
                )
            call = self._read(record, json.loads(payload), request.headers.get("anthropic-version"))
            step = self._choose(request, call, record)
            if isinstance(step, Raw):
                if options.bill_failures and step.status in GATEWAY_ERRORS:
                    self._bill(record, self._complete(path, Answer(), call))
                return await self._send_raw(step, request, record)
            completion = self._complete(path, step, call, _key(request))
        except (Refused, *MALFORMED) as error:
            return await self._send_raw(_refusal(record, error), request, record)
        if step.damage != "stream_error" or options.bill_failures:
            self._bill(record, completion)
        id_header = "request-id" if path == MESSAGES else "x-request-id"
        headers = {id_header: f"req_{completion.id}", **self._limit_headers(path), **step.headers}
        chunk_delay = options.chunk_delay if step.chunk_delay is None else step.chunk_delay
        async with self._server.slot():
            record.started_at = time.time()
            usual = options.latency + seconds_for(completion.usage, options)
            await self._wait(usual if step.delay is None else step.delay)
            completion.write_to_cache()
            self._limits.charge_output(completion.usage.output_tokens, self._token_rule(path))
            wire = _WRITERS[path]
            delivery = Delivery(
                request, record, wire, completion, headers, step.damage, chunk_delay
            )
            return await delivery.send(stream=call.stream)

    def _read(self, record: Record, body: Json, version: str | None) -> Call:
        record.body = body if self.options.keep_bodies else None
        if record.path == MESSAGES:
            messages.check_version(version, body)
        if not isinstance(body["model"], str):
            raise TypeError("model must be a string")
        call = READERS[record.path](body, self.options)
        record.prompt = call.prompt
        return call

    def _choose(self, request: web.BaseRequest, call: Call, record: Record) -> Answer | Raw:
        """Choose the step. A request that is not admitted uses up no scripted step."""
        options, path = self.options, record.path
        if step := self.outage_or_bad_key(request):
            return self._scripted(record, step)
        if refusal := self._server.refusal():
            record.fault = "full"
            return _error(path, refusal)
        prompt = options.usage or Usage(call.prompt_tokens, 0)
        if path == MESSAGES and not options.usage:
            prompt = self._prompt_cache.look_up(call, prompt, _key(request), True, options).usage
        rule = self._token_rule(path)
        rejection = self._limits.admit(prompt, call.cap or 0, rule, retry_after=options.retry_after)
        if rejection:
            record.fault, reply = rejection
            return _error(path, reply)
        return self._scripted(record, self.script.next_step(call.texts, options, self._rng))

    def _scripted(self, record: Record, step: Step) -> Answer | Raw:
        """Resolve a step and name it in the record. A preset takes the API's shape of error."""
        if not isinstance(step, str):
            record.fault = "raw" if isinstance(step, Raw) else step.damage
            return step
        record.fault = None if step == "ok" else step
        preset = resolve(step)
        return _error(record.path, preset) if isinstance(preset, Raw) else preset

    def _complete(self, path: str, answer: Answer, call: Call, key: str = "") -> Completion:
        complete = embeddings.complete if path == EMBEDDINGS else model.complete
        completion = complete(answer, call, self.options, self._rng)
        completion = replace(completion, usage=as_read(completion.usage, self.options))
        if answer.usage or self.options.usage or path == EMBEDDINGS:
            return completion
        is_messages, usage = path == MESSAGES, completion.usage
        usage, write = self._prompt_cache.look_up(call, usage, key, is_messages, self.options)
        return replace(completion, usage=usage, write_to_cache=write)

    def _bill(self, record: Record, completion: Completion) -> None:
        if record.path != MESSAGES:
            record.service_tier = completion.service_tier
        elif messages.is_billed(completion):
            record.service_tier = completion.call.body.get("speed", "standard")
        else:
            return
        self.books.bill(record, completion.usage)

    def _token_rule(self, path: str) -> TokenRule:
        usual = "used" if path == MESSAGES else VENDORS[self.options.vendor].tpm_counts
        return self.options.tpm_counts or usual

    async def _count(self, request: web.BaseRequest) -> Raw:
        """Count a prompt's tokens. That is free, and is not in the books."""
        path, cap = _COUNTERS[request.path]
        record = Record(time.time(), path)
        if step := self.outage_or_bad_key(request):
            return _error(path, resolve(step))
        try:
            body = json.loads(await request.content.read())
            if extra := body.keys() & {cap, "stream", "temperature", "metadata", "store"}:
                raise ValueError(f"Extra inputs are not permitted: {sorted(extra)}")
            call = self._read(record, body | {cap: 10**6}, request.headers.get("anthropic-version"))
        except (Refused, *MALFORMED) as error:
            return _refusal(record, error)
        tokens = self.options.usage.input_tokens if self.options.usage else call.prompt_tokens
        kind = {} if path == MESSAGES else {"object": "response.input_tokens"}
        return Raw(200, kind | {"input_tokens": tokens})

    def _models(self, request: web.BaseRequest) -> Raw:
        is_anthropic = "anthropic-version" in request.headers
        if step := self.outage_or_bad_key(request):
            return _error(MESSAGES if is_anthropic else request.path, resolve(step))
        model: Json = {"object": "model", "created": 0, "owned_by": "simulator"}
        if is_anthropic:
            model = {"type": "model", "created_at": "2030-01-02T03:04:05Z", "lifecycle": "active"}
        models = [{"id": name, "display_name": name, **model} for name in self.options.models]
        return Raw(200, {"object": "list", "data": models, "has_more": False})

    async def _send_raw(self, raw: Raw, request: web.BaseRequest, record: Record) -> web.Response:
        await self._wait(raw.delay)
        record.status = raw.status
        return raw_response(raw, request, **self._limit_headers(request.path))

    async def _wait(self, delay: float) -> None:
        if delay:
            await asyncio.sleep(delay)
        while self.options.held:  # noqa: ASYNC110 - Options are plain values.
            await asyncio.sleep(0.005)

    def _limit_headers(self, path: str) -> dict[str, str]:
        if not self.options.limit_headers:
            return {}
        return (
            self._limits.anthropic_headers() if path == MESSAGES else self._limits.openai_headers()
        )


def _error(path: str, step: Answer | Raw) -> Raw:
    reply = step if isinstance(step, Raw) else Raw.error(503, "Unavailable.")
    return messages.translate(reply) if path == MESSAGES else reply


def _refusal(record: Record, error: Exception) -> Raw:
    if isinstance(error, Refused):
        record.fault = "refused"
        return _error(record.path, error.reply)
    record.fault = "malformed"
    return _error(record.path, Raw.error(400, f"Bad request: {error!r}"))


def _key(request: web.BaseRequest) -> str:
    bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
    return request.headers.get("api-key") or request.headers.get("x-api-key") or bearer


def raw_response(raw: Raw, request: web.BaseRequest, **headers: str) -> web.Response:
    text = raw.body if isinstance(raw.body, str) else json.dumps(raw.body)
    own_headers = {name.lower(): value for name, value in raw.headers.items()}
    return web.Response(
        status=raw.status,
        body=text.replace("$API_KEY", _key(request)).encode(),
        headers={"content-type": "application/json", **headers, **own_headers},
    )
