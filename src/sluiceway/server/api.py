"""The endpoints. Each translates a request, checks it, and submits or reads an ordinary job."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from pydantic_core import from_json
from starlette.requests import Request as HttpRequest
from starlette.types import ASGIApp

from sluiceway.errors import InvalidRequest, JobFailed, JobNotFound
from sluiceway.jobs import control
from sluiceway.jobs.accounts import budgets_for
from sluiceway.jobs.requests import build_request, check_route
from sluiceway.jobs.submit import NewJob, current_trace, new_id
from sluiceway.openai_format import chat, embeddings, errors, responses
from sluiceway.openai_format.common import an_object
from sluiceway.openai_format.errors import ApiError
from sluiceway.openai_format.streams import ChatStream, ResponseStream
from sluiceway.policy.budgets import account_scope
from sluiceway.schemas import Json, Reply, Request
from sluiceway.server import guards
from sluiceway.server.answers import (
    JOB_HEADER,
    Accepted,
    JsonReply,
    StreamedAnswer,
    WholeAnswer,
    job_headers,
)
from sluiceway.server.backend import Backend
from sluiceway.server.signatures import Conversation
from sluiceway.store import finished, queries
from sluiceway.store.keys import ApiKey

Result = TypeVar("Result")

MAX_VALUES = 1_000_000
SMALL_BODY = 32_000  # Bytes. A larger one is checked in a thread, so that other streams go on.
ASSUMED_DIMENSIONS = 3072  # Until a route has shown its own.
BASE64_BYTES, DECIMAL_BYTES = 6, 22  # For one number of a vector, in a reply.


@dataclass(frozen=True, slots=True)
class Caller:
    """A request whose key is good, and whose body has arrived."""

    key: ApiKey
    http: HttpRequest
    body: bytes
    count_bytes: Callable[[int], None]  # Against the server's limit, until the reply has gone.


@dataclass(frozen=True, slots=True)
class _Translated:
    fields: Json
    background: bool
    include_usage: bool
    encoding_format: str | None


class Api:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._services = backend, backend.services
        self._dimensions: dict[str, int] = {}  # What each route gives by default.

    async def chat(self, caller: Caller) -> ASGIApp:
        asked = await self._translate(caller, lambda body: guards.checked(chat.fields(body)))
        accepted = await self._submit(caller, asked)
        if not asked.fields["stream"]:
            return WholeAnswer(accepted, partial(chat.completion, created=time.time()))
        stream = ChatStream(accepted.job_id, asked.fields, asked.include_usage)
        return StreamedAnswer(accepted, stream)

    async def respond(self, caller: Caller) -> ASGIApp:
        asked = await self._translate(caller, lambda body: guards.checked(responses.fields(body)))
        accepted = await self._submit(caller, asked)
        job_id = accepted.job_id
        response = responses.Response(job_id, asked.fields, time.time(), asked.background)
        if asked.fields["stream"]:
            return StreamedAnswer(accepted, ResponseStream(response), at_once=asked.background)
        if not asked.background:
            return WholeAnswer(accepted, lambda reply: response.answered(reply, time.time()))
        if "key" in asked.fields:  # The job may be an earlier one, which has ended.
            return await asyncio.to_thread(self._stored_response, caller.key, job_id)
        return JsonReply(response.unanswered("queued"), headers={JOB_HEADER: job_id})

    async def embed(self, caller: Caller) -> ASGIApp:
        asked = await self._translate(
            caller, lambda body: guards.checked_embedding(embeddings.fields(body))
        )
        del asked.fields["stream"]
        route, wanted = asked.fields["route"], asked.fields["dimensions"]

        def translate(reply: Reply) -> Json:
            if reply.embedding and not wanted:
                self._dimensions[route] = reply.embedding.dimensions
            return _all_vectors(asked.encoding_format, reply)

        return WholeAnswer(await self._submit(caller, asked), translate)

    async def retrieve(self, caller: Caller) -> ASGIApp:
        if caller.http.query_params.get("stream", "false") != "false":
            raise InvalidRequest("stream: a stream cannot be resumed; poll for the whole response")
        return await asyncio.to_thread(self._stored_response, caller.key, _job_id(caller))

    async def cancel(self, caller: Caller) -> ASGIApp:
        job_id = _job_id(caller)
        await asyncio.to_thread(self._own_job, caller.key, job_id)
        await asyncio.to_thread(control.cancel_by_id, self._services, [job_id])
        return await asyncio.to_thread(self._stored_response, caller.key, job_id)

    async def budget(self, caller: Caller) -> ASGIApp:
        """The overall budget is left out: it tells of other accounts."""
        account = caller.key.account
        found = await asyncio.to_thread(budgets_for, self._services, account, unlimited=True)
        own = [each for each in found if each.scope == account_scope(account)]
        return JsonReply({"object": "list", "account": account, "data": own})

    async def models(self, caller: Caller) -> ASGIApp:
        names = guards.usable_routes(caller.key, self._services.settings)
        return JsonReply({"object": "list", "data": [_model(name, caller.key) for name in names]})

    async def model(self, caller: Caller) -> ASGIApp:
        name = caller.http.path_params["model"]
        guards.route_for(name, caller.key, self._services.settings)
        return JsonReply(_model(name, caller.key))

    async def _translate(self, caller: Caller, to_fields: Callable[[Json], Json]) -> _Translated:
        def translate() -> _Translated:
            body = _parse(caller.body)
            route = guards.route_for(body.get("model"), caller.key, self._services.settings)
            fields = to_fields(body) | {"route": route, "stream": _flag(body, "stream")}
            # OpenAI's clients expect a new answer each time, unless they ask for none.
            fields["cache"] = fields.get("temperature") == 0
            fields |= guards.header_fields(caller.http.headers, caller.key)
            options = an_object("stream_options", body.get("stream_options", {}))
            flags = _flag(body, "background"), _flag(options, "include_usage")
            return _Translated(fields, *flags, body.get("encoding_format"))

        return await _in_thread_if(len(caller.body) > SMALL_BODY, translate)

    async def _submit(self, caller: Caller, asked: _Translated) -> Accepted:
        fields, is_large = asked.fields, len(caller.body) > SMALL_BODY
        conversation = Conversation(self._services, {"messages": []} | fields)
        is_large |= bool(await conversation.restore())
        request = await _in_thread_if(is_large or "schema" in fields, partial(self._build, fields))
        if request.texts:  # Their reply is far larger, and once it is paid for it must be sent.
            size = request.dimensions or self._dimensions.get(request.route, ASSUMED_DIMENSIONS)
            size *= BASE64_BYTES if asked.encoding_format == "base64" else DECIMAL_BYTES
            caller.count_bytes(len(request.texts) * size)
        # With an id of its own, a job that is tried again after its batch failed is stored once.
        job_id = await self._backend.submit(
            NewJob(request, new_id(), trace=current_trace()), is_large
        )
        is_durable = asked.background or request.key is not None
        abandon = (lambda: None) if is_durable else partial(self._backend.abandon, job_id)
        return Accepted(self._services, conversation, job_id, abandon)

    def _build(self, fields: Json) -> Request:
        request = build_request(fields, self._services.templates)
        check_route(request, self._services.settings)
        guards.check_cap(request, self._services.settings)
        return request

    def _own_job(self, key: ApiKey, job_id: str, *texts: str) -> queries.JobRow:
        """Another account's job is as unknown as one that does not exist."""
        row = queries.one(self._services.db, job_id, *texts)
        if row.account != key.account:
            raise JobNotFound(job_id)
        return row

    def _stored_response(self, key: ApiKey, job_id: str) -> JsonReply:
        row = self._own_job(key, job_id, "request", "reply")
        if row.request is None:
            raise ApiError(404, "erased", "The job's texts have been erased.")
        if not (fields := from_json(row.request))["messages"]:  # A job of embeddings.
            raise JobNotFound(job_id)
        # A job from Python may have a system prompt of the operator's, from a template.
        fields["messages"] = []
        response = responses.Response(job_id, fields, row.created_at, background=True)
        if row.finished_at is None:
            body = response.unanswered("in_progress" if row.state == "running" else "queued")
        elif not isinstance(result := finished.result_of(row), JobFailed):
            body = response.answered(result, row.finished_at)
            return JsonReply(body, headers=job_headers(result))
        elif row.state == "cancelled":
            body = response.unanswered("cancelled")
        else:
            body = response.unanswered("failed", errors.in_response(errors.of_failure(result)))
        return JsonReply(body, headers={JOB_HEADER: job_id})


def _all_vectors(encoding_format: str | None, reply: Reply) -> Json:
    """If a text was refused, the error carries the others' vectors, which have been paid for."""
    body = embeddings.vectors(reply, encoding_format)
    if failure := embeddings.failure(reply):
        error = errors.of_failure(failure)
        error.param, error.beside = f"input.{min(reply.refusals())}", {"data": body["data"]}
        raise error
    return body


def _parse(body: bytes) -> Json:
    # Tiny values take thirty times their size once parsed. No model reads a text with this many.
    if sum(map(body.count, (b",", b"[", b"{"))) > MAX_VALUES:
        message = f"The body is over the limit of {MAX_VALUES:,} commas and brackets."
        raise ApiError(413, "request_too_large", message)
    try:  # Windows tools put a byte order mark before what they save.
        parsed = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise InvalidRequest(f"The body is not valid JSON in UTF-8: {error}") from None
    return an_object("body", parsed)


def _flag(members: Json, name: str) -> bool:
    if not isinstance(value := members.get(name, False), bool):
        raise InvalidRequest(f"{name}: must be true or false")
    return value


def _job_id(caller: Caller) -> str:
    """A response's id, a chat completion's, or the job's own from `X-Sluiceway-Job`."""
    given: str = caller.http.path_params["id"]
    return given.removeprefix(responses.ID_PREFIX).removeprefix(chat.completion_id(""))


def _model(name: str, key: ApiKey) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": int(key.created_at), "owned_by": "sluiceway"}


async def _in_thread_if(is_slow: bool, work: Callable[[], Result]) -> Result:
    return await asyncio.to_thread(work) if is_slow else work()
