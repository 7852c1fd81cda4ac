"""The endpoints. Each submits or reads an ordinary job, and chooses the form of its reply."""

import asyncio
import time
from functools import partial
from typing import Any

from pydantic_core import from_json
from starlette.types import ASGIApp

from sluiceway.errors import InvalidRequest, JobFailed, JobNotFound
from sluiceway.features.accounts.keys import ApiKey
from sluiceway.features.accounts.manage import budgets_for
from sluiceway.money.budgets import account_scope
from sluiceway.openai_format import chat, embeddings, errors, responses
from sluiceway.openai_format.errors import ApiError
from sluiceway.openai_format.streams import ChatStream, ResponseStream
from sluiceway.queue import actions, finished, queries
from sluiceway.schemas import Json, Reply
from sluiceway.server import guards, unusable
from sluiceway.server.answers import (
    JOB_HEADER,
    JsonReply,
    StreamedAnswer,
    WholeAnswer,
    job_headers,
)
from sluiceway.server.backend import Backend
from sluiceway.server.intake import Caller, Intake
from sluiceway.server.repeats import Repeats


class Api:
    def __init__(self, backend: Backend, repeats: Repeats) -> None:
        self._intake, self._services = Intake(backend, repeats), backend.services

    async def chat(self, caller: Caller) -> ASGIApp:
        asked, accepted = await self._intake.accept(
            caller, lambda body: guards.checked(chat.fields(body))
        )
        if not asked.fields["stream"]:
            return WholeAnswer(accepted, partial(chat.completion, created=time.time()))
        stream = ChatStream(accepted.job_id, asked.fields, asked.include_usage)
        return StreamedAnswer(accepted, stream)

    async def respond(self, caller: Caller) -> ASGIApp:
        asked, accepted = await self._intake.accept(
            caller, lambda body: guards.checked(responses.fields(body)), responses.echoed
        )
        job_id, echoed = accepted.job_id, responses.echoed(asked.fields)
        response = responses.Response(job_id, echoed, time.time(), asked.background)
        if asked.fields["stream"]:
            return StreamedAnswer(accepted, ResponseStream(response), at_once=asked.background)
        if not asked.background:
            return WholeAnswer(accepted, lambda reply: response.answered(reply, time.time()))
        if "key" in asked.fields:  # The job may be an earlier one, which has ended.
            return await self._fetch(caller, job_id)
        return JsonReply(response.unanswered("queued"), headers={JOB_HEADER: job_id})

    async def embed(self, caller: Caller) -> ASGIApp:
        asked, accepted = await self._intake.accept(
            caller, lambda body: guards.checked_embedding(embeddings.fields(body))
        )
        route, wanted = asked.fields["route"], asked.fields["dimensions"]
        encoding_format = asked.encoding_format

        def translate(reply: Reply) -> Json:
            if reply.embedding and not wanted:
                self._intake.dimensions[route] = reply.embedding.dimensions
            return _all_vectors(encoding_format, reply)

        return WholeAnswer(accepted, translate)

    async def retrieve(self, caller: Caller) -> ASGIApp:
        if caller.http.query_params.get("stream", "false") != "false":
            raise InvalidRequest("stream: a stream cannot be resumed; poll for the whole response")
        return await self._fetch(caller, _job_id(caller))

    async def cancel(self, caller: Caller) -> ASGIApp:
        job_id = _job_id(caller)
        await asyncio.to_thread(self._own_job, caller.key, job_id)
        await asyncio.to_thread(actions.cancel_by_id, self._services, [job_id])
        return await self._fetch(caller, job_id)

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

    def _own_job(self, key: ApiKey, job_id: str, *texts: str) -> queries.JobRow:
        """Another account's job is as unknown as one that does not exist."""
        row = queries.one(self._services.db, job_id, *texts)
        if row.account != key.account:
            raise JobNotFound(job_id)
        return row

    async def _fetch(self, caller: Caller, job_id: str) -> JsonReply:
        """It waits for a turn, since the stored request and reply may be large."""
        reply = await caller.share.run(partial(self._stored_response, caller.key, job_id))
        caller.share.take(len(reply.body))
        return reply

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
        elif isinstance(result := self._result_of(row), Reply):
            body = response.answered(result, row.finished_at)
            return JsonReply(body, headers=job_headers(result))
        elif row.state == "cancelled":
            body = response.unanswered("cancelled")
        else:
            body = response.unanswered("failed", errors.in_response(errors.of_failure(result)))
        return JsonReply(body, headers={JOB_HEADER: job_id})

    def _result_of(self, row: queries.JobRow) -> Reply | JobFailed:
        if isinstance(result := finished.result_of(row), JobFailed):
            return unusable.reply_of(self._services, result) or result
        return result


def _all_vectors(encoding_format: str | None, reply: Reply) -> Json:
    """If a text was refused, the error carries the others' vectors, which have been paid for."""
    body = embeddings.vectors(reply, encoding_format, lazily=True)
    if failure := embeddings.failure(reply):
        error = errors.of_failure(failure)
        error.param, error.beside = f"input.{min(reply.refusals())}", {"data": body["data"]}
        raise error
    return body


def _job_id(caller: Caller) -> str:
    """A response's id, a chat completion's, or the job's own from `X-Sluiceway-Job`."""
    given: str = caller.http.path_params["id"]
    return given.removeprefix(responses.ID_PREFIX).removeprefix(chat.completion_id(""))


def _model(name: str, key: ApiKey) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": int(key.created_at), "owned_by": "sluiceway"}
