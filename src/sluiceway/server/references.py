"""Putting earlier jobs' items in place of `previous_response_id` and each `item_reference`.

Nothing is stored at a provider, and the next turn may go to another one. So the new job gets the
whole conversation, read from the jobs that the request names. Another account's job is as unknown
as one that does not exist.
"""

import re
import uuid
from typing import Any

from pydantic_core import from_json, to_json

from sluiceway.dialects.history import JOB_SUFFIX, with_job
from sluiceway.errors import InvalidRequest, JobNotFound
from sluiceway.openai_format import responses
from sluiceway.openai_format.errors import ApiError
from sluiceway.queue import queries
from sluiceway.schemas import Json, Reply
from sluiceway.sql.database import Database

OWN_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})\d*")  # As `responses.Response` writes them.
MAX_JOBS = 1000
NOT_STORED = (
    "The request refers to an earlier response whose texts are not kept. Set `store: false` in "
    "your client, and send the whole conversation each time."
)


def has_any(body: Json) -> bool:
    items = body.get("input")
    is_referring = isinstance(items, list) and any(map(_is_reference, items))
    return is_referring or body.get("previous_response_id") is not None


def expanded(db: Database, account: str, body: Json, max_bytes: int) -> Json:
    """Return a body for the Responses API that refers to nothing. This blocks, so use a thread.

    A reference is far shorter than what it names, so at most `max_bytes` may be added.
    """
    if not has_any(body):
        return body
    earlier, given = _EarlierJobs(db, account, max_bytes), body.get("input") or []
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        raise InvalidRequest("input: must be text or a list of items")
    items = [
        earlier.item(f"input.{index}", item.get("id")) if _is_reference(item) else item
        for index, item in enumerate(items)
    ]
    if (previous := body.get("previous_response_id")) is not None:
        items = [*earlier.conversation(previous), *items]
    return {name: body[name] for name in body if name != "previous_response_id"} | {"input": items}


def _is_reference(item: Any) -> bool:
    """The API lets a reference leave out its type."""
    if not isinstance(item, dict):
        return False
    is_bare_id = item.get("type") is None and item.keys() - {"type"} == {"id"}
    return is_bare_id or item.get("type") == "item_reference"


class _EarlierJobs:
    """Reads an account's answered jobs for one request, each of them once."""

    def __init__(self, db: Database, account: str, max_bytes: int) -> None:
        self._db, self._account, self._bytes_left = db, account, max_bytes
        self._outputs: dict[str, list[Json]] = {}

    def conversation(self, response_id: Any) -> list[Json]:
        """A response's input and output. As at OpenAI, its `instructions` do not carry over."""
        job_id = str(response_id).removeprefix(responses.ID_PREFIX)
        request, output = self._request(job_id), self._output(job_id)
        # A job from Python may have a system prompt of the operator's, from a template.
        if request.get("dialect") != "responses" or not output:
            message = f"Previous response with id {str(response_id)[:100]!r} not found."
            raise ApiError(400, "previous_response_not_found", message, "previous_response_id")
        self._spend(request["messages"])
        return [*request["messages"], *output]

    def item(self, name: str, item_id: Any) -> Json:
        found = OWN_ITEM_ID.fullmatch(str(item_id)) or JOB_SUFFIX.search(str(item_id))
        for item in self._output(str(uuid.UUID(found[1]))) if found else ():
            if item.get("id") == item_id:
                self._spend(item)
                return item
        raise ApiError(404, "not_found", f"Item with id {str(item_id)[:100]!r} not found.", name)

    def _output(self, job_id: str) -> list[Json]:
        if job_id not in self._outputs:
            if len(self._outputs) >= MAX_JOBS:
                raise InvalidRequest(f"input: may refer to at most {MAX_JOBS:,} responses")
            self._outputs[job_id] = self._read_output(job_id)
            self._spend(self._outputs[job_id])
        return self._outputs[job_id]

    def _read_output(self, job_id: str) -> list[Json]:
        """The items that the job's caller got. There are none if it failed."""
        if not (stored := self._column(job_id, "reply")):
            return []
        reply = Reply.model_validate_json(stored)
        if reply.original and "output" in reply.original:
            return [
                item | {"id": with_job(item["id"], job_id)} if "id" in item else item
                for item in reply.original["output"]
            ]
        # Only the request's tools tell which part of a called name is a namespace.
        is_namespaced = responses.NAMESPACE_SEPARATOR in str(reply.tool_calls)
        tools = _tools_of(self._request(job_id)) if is_namespaced else []
        return list(responses.Response(job_id, {"params": {"tools": tools}}, 0).items(reply))

    def _request(self, job_id: str) -> Json:
        request: Json = from_json(self._column(job_id, "request") or "{}")
        return request

    def _column(self, job_id: str, name: str) -> str | None:
        try:
            row = queries.one(self._db, job_id, name)
        except JobNotFound:
            return None
        if row.account != self._account:
            return None
        stored: str | None = getattr(row, name)
        # Refused even before it is erased, so that a client does not work only when it is quick.
        if row.is_transient or (stored is None and row.state == "succeeded"):
            raise ApiError(400, "previous_response_not_found", NOT_STORED)
        return stored

    def _spend(self, added: Any) -> None:
        self._bytes_left -= len(to_json(added))
        if self._bytes_left < 0:
            message = "With the items that it refers to, the request is too large."
            raise ApiError(413, "request_too_large", message)


def _tools_of(request: Json) -> list[Json]:
    if request.get("dialect") != "responses":
        return []
    return responses.own_tools(request.get("params", {}), request["messages"])
