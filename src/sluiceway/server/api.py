"""The endpoints. Each submits or reads an ordinary job, and chooses the form of its reply."""

import asyncio
import time
from datetime import UTC, datetime
from functools import partial

from pydantic_core import from_json
from starlette.types import ASGIApp

from sluiceway.anthropic_format.replies import shows_thinking
from sluiceway.errors import InvalidRequest, JobFailed, JobNotFound
from sluiceway.features.accounts.keys import ApiKey
from sluiceway.features.accounts.manage import budgets_for
from sluiceway.money.budgets import OVERALL, BudgetKey, account_scope
from sluiceway.openai_format import chat, embeddings, errors, responses
from sluiceway.openai_format.errors import ApiError
from sluiceway.queue import actions, finished, queries
from sluiceway.schemas import Json, Reply, Request
from sluiceway.server import guards, unusable
from sluiceway.server.answers import (
    JOB_HEADER,
    JsonReply,
    StreamedAnswer,
    WholeAnswer,
    is_anthropics,
    job_headers,
)
from sluiceway.server.backend import Backend
from sluiceway.server.chat import reply as chat_reply
from sluiceway.server.chat import request as chat_request
from sluiceway.server.intake import Caller, Intake
from sluiceway.server.messages import reply as messages_reply
from sluiceway.server.messages import request as messages_request
from sluiceway.server.messages.reply import MessageEvents
from sluiceway.server.repeats import Repeats
from sluiceway.server.responses import request as responses_request
from sluiceway.server.responses.reply import ResponseEvents, Writer


class Api:
    def __init__(self, backend: Backend, repeats: Repeats) -> None:
        self._intake, self._services = Intake(backend, repeats), backend.services

    async def chat(self, caller: Caller) -> ASGIApp:
        asked, accepted = await self._intake.accept(caller, chat_request.fields)
        if not asked.fields["stream"]:
            return WholeAnswer(accepted, partial(chat_reply.whole, created=time.time()))
        events = chat_reply.ChatEvents(accepted.job_id, asked.fields, asked.include_usage)
        return StreamedAnswer(accepted, events)

    async def respond(self, caller: Caller) -> ASGIApp:
        asked, accepted = await self._intake.accept(
            caller, responses_request.fields, responses.echoed
        )
        job_id, background = accepted.job_id, asked.background
        writer = Writer.of(job_id, asked.fields, asked.chat_form, time.time(), background)
        if asked.fields["stream"]:
            return StreamedAnswer(accepted, ResponseEvents(writer), at_once=background)
        if not background:
            return WholeAnswer(accepted, writer.whole)
        if "key" in asked.fields:  # The job may be an earlier one, which has ended.
            return await self._fetch(caller, job_id)
        return JsonReply(writer.translation.unanswered("queued"), headers={JOB_HEADER: job_id})

    async def message(self, caller: Caller) -> ASGIApp:
        asked, accepted = await self._intake.accept(caller, messages_request.fields)
        if asked.fields["stream"]:
            return StreamedAnswer(accepted, MessageEvents(accepted.job_id, asked.fields))
        with_thinking = shows_thinking(asked.fields["params"])
        return WholeAnswer(accepted, partial(messages_reply.whole, with_thinking=with_thinking))

    async def count_tokens(self, caller: Caller) -> ASGIApp:
        return JsonReply(await self._intake.read(caller, messages_request.count_tokens))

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
        """The account's day and month, and each other budget of the caller's that has a limit.

        The overall budget is left out: it tells of other accounts.
        """
        account, user = caller.key.account, guards.end_user(caller.http.headers, {}, None)
        found = await asyncio.to_thread(
            budgets_for, self._services, account, unlimited=True, api_key=caller.key.id, user=user
        )
        always = {(account_scope(account), span) for span in ("daily_usd", "monthly_usd")}
        own = [
            each
            for each in found
            if (each.limit_usd is not None and each.scope != OVERALL)
            or (each.scope, BudgetKey(each.scope, each.period).span) in always
        ]
        return JsonReply({"object": "list", "account": account, "data": own})

    async def models(self, caller: Caller) -> ASGIApp:
        names = guards.usable_routes(caller.key, self._services.settings)
        models = [_model(name, caller) for name in names]
        if not is_anthropics(caller.http.scope):
            return JsonReply({"object": "list", "data": models})
        first, last = (names[0], names[-1]) if names else (None, None)
        return JsonReply({"data": models, "has_more": False, "first_id": first, "last_id": last})

    async def model(self, caller: Caller) -> ASGIApp:
        name = caller.http.path_params["model"]
        guards.route_for(name, caller.key, self._services.settings)
        return JsonReply(_model(name, caller))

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
        is_own_dialect = fields.get("dialect") == "responses"
        if is_own_dialect:
            chat_form = responses_request.in_chat_form(fields)
        else:
            chat_form = fields | {"params": {}} if fields.get("dialect") == "messages" else fields
        # A job from Python may have a system prompt of the operator's, from a template.
        writer = Writer.of(job_id, fields, chat_form | {"messages": []}, row.created_at, True)
        response = writer.translation
        if row.is_transient and row.finished_at:
            self._services.watcher.note_delivered(job_id)
        if row.finished_at is None:
            body = response.unanswered("in_progress" if row.state == "running" else "queued")
        elif isinstance(result := self._result_of(row), Reply):
            reply = result if is_own_dialect else result.model_copy(update={"original": None})
            body = writer.whole(reply, row.finished_at)
            return JsonReply(body, headers=job_headers(result))
        elif row.state == "cancelled":
            body = response.unanswered("cancelled")
        else:
            body = response.unanswered("failed", errors.in_response(errors.of_failure(result)))
        return JsonReply(body, headers={JOB_HEADER: job_id})

    def _result_of(self, row: queries.JobRow) -> Reply | JobFailed:
        if isinstance(result := finished.result_of(row), JobFailed):
            request = Request.model_validate_json(row.request or "")
            passing = unusable.Passing.of(request, self._services.settings)
            return unusable.reply_of(self._services, result, passing) or result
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


def _model(name: str, caller: Caller) -> Json:
    created = int(caller.key.created_at)
    if not is_anthropics(caller.http.scope):
        return {"id": name, "object": "model", "created": created, "owned_by": "sluiceway"}
    created_at = datetime.fromtimestamp(created, UTC)
    return {"type": "model", "id": name, "display_name": name, "created_at": created_at}
