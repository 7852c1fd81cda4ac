"""From a request's body to a stored job, within its account's share of the server."""

from codecs import BOM_UTF8
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pydantic_core import from_json, to_json
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest

from sluiceway.errors import InvalidRequest, QueueFull
from sluiceway.features.accounts.keys import ApiKey
from sluiceway.features.callers.registry import HttpJob
from sluiceway.openai_format.common import an_object
from sluiceway.openai_format.errors import ApiError
from sluiceway.queue import queries
from sluiceway.queue.submit import NewJob, current_trace, new_id, submit
from sluiceway.requests.bounds import MAX_CONTAINERS, MAX_REQUEST_BYTES, MAX_VALUES, check_bounds
from sluiceway.requests.build import build_request, check_route
from sluiceway.schemas import Json, Request
from sluiceway.server import guards, references
from sluiceway.server.answers import Accepted
from sluiceway.server.backend import Backend
from sluiceway.server.limits import HUGE, SMALL, Share
from sluiceway.server.repeats import Attendance, Repeats, digest_of
from sluiceway.server.request_log import entry_of
from sluiceway.server.responses.request import in_chat_form
from sluiceway.server.signatures import Conversation
from sluiceway.server.unusable import Passing

VALUE_BYTES = 100  # What a value of JSON takes once it is parsed, besides its text.
ASSUMED_DIMENSIONS = 3072  # Until a route has shown its own.
NUMBER_BYTES = 8  # For one number of a vector, while it is read from SQL and sent.


@dataclass(frozen=True, slots=True)
class Caller:
    """A request whose key is good, and whose body has arrived."""

    key: ApiKey
    http: HttpRequest
    body: bytearray  # Emptied once it has been parsed.
    share: Share


@dataclass(frozen=True, slots=True)
class Asked:
    """A request as a job's `fields`, and what it says about the form of its reply."""

    fields: Json
    chat_form: Json  # The same fields, or their translation if they are those of Responses.
    digest: str
    conversation: Conversation
    background: bool
    include_usage: bool
    encoding_format: str | None


class Intake:
    def __init__(self, backend: Backend, repeats: Repeats) -> None:
        self._backend, self._services, self._repeats = backend, backend.services, repeats
        self.dimensions: dict[str, int] = {}  # What each route's vectors have by default.

    async def accept(
        self,
        caller: Caller,
        to_fields: Callable[[Json], Json],
        echoed: Callable[[Json], Json] = lambda fields: {},
    ) -> tuple[Asked, Accepted]:
        """Check a request and store its job. `echoed` picks the fields that its reply repeats.

        Only those stay counted while the job waits, so keep no others. A large request takes one
        turn for all its steps, so that an account has one such request parsed at a time.
        """
        share, size = caller.share, _size_of(caller.body)
        async with share.turn(size):
            body = await share.run(partial(_parse, caller.body), size > SMALL)
            if caller.http.url.path == "/v1/responses" and references.has_any(body):
                body, size = await share.run(partial(self._expanded, caller.key, body))
                share.take(size)
            asked = await share.run(partial(self._translate, caller, body, to_fields), size > SMALL)
            del body
            is_large = size + await asked.conversation.restore() > SMALL
            request, kept = await share.run(
                partial(self._build, asked, echoed), is_large or "schema" in asked.fields
            )
            if not request.texts:
                share.keep(0)
                share.take(kept)
                return asked, await self._job_for(caller, asked, request, is_large)
        # Clients send all of a large set of texts at once, so these requests wait for room.
        await share.exchange_when_free(size, kept)
        if await caller.http.is_disconnected():
            raise ClientDisconnect
        async with share.turn(size):
            return asked, await self._job_for(caller, asked, request, is_large)

    async def read(self, caller: Caller, answer: Callable[[Json], Json]) -> Json:
        """Answer a request that needs no job, in its account's turn."""

        def checked() -> Json:
            body = _parse(caller.body)
            guards.route_for(body.get("model"), caller.key, self._services.settings)
            return answer(body)

        async with caller.share.turn(size := _size_of(caller.body)):
            return await caller.share.run(checked, size > SMALL)

    async def _job_for(
        self, caller: Caller, asked: Asked, request: Request, is_large: bool
    ) -> Accepted:
        """Store the request's job, or find the earlier job that answers it."""
        share, job_id, job, row = caller.share, new_id(), None, None
        if not asked.background and request.key is None:
            job, row = await self._repeats.find(HttpJob(asked.digest, job_id))
            job_id = job.id
        attendance = Attendance(self._repeats, job)
        try:
            found_id = job_id if row else await self._store(share, request, job_id, is_large)
            if found_id != job_id or (row and row.finished_at):
                await self._count_earlier_reply(share, found_id)
        except (InvalidRequest, QueueFull):  # Nothing was stored.
            attendance.answered()
            raise
        except BaseException:  # A commit whose answer was lost may have stored the job.
            attendance.left()
            raise
        entry_of(caller.http.scope).job_id = found_id
        passing = Passing.of(request, self._services.settings)
        is_transient = not self._services.settings.keeps_texts(request.account)
        return Accepted(
            self._services, share, asked.conversation, found_id, attendance, passing, is_transient
        )

    async def _store(self, share: Share, request: Request, job_id: str, is_large: bool) -> str:
        # With an id of its own, a job that is tried again after its batch fails is stored once.
        job = NewJob(request, job_id, trace=current_trace())
        if is_large:  # In a batch, it would hold up the small ones behind it.
            return (await share.run(partial(submit, self._services, [job])))[0]
        return await self._backend.submit(job)

    async def _count_earlier_reply(self, share: Share, job_id: str) -> None:
        """Count the reply that a repeated request may have at once, however large.

        If the account has no room, the request is refused. Sending it again costs nothing.
        """
        async with share.turn(HUGE):  # Its size is not known yet.
            share.take(0)
            row = await share.run(partial(queries.one, self._services.db, job_id, "reply"))
            share.add(len(row.reply or ""))

    def _expanded(self, key: ApiKey, body: Json) -> tuple[Json, int]:
        """Return a body with the items that it refers to, and the memory that it then takes."""
        body = references.expanded(self._services.db, key.account, body, MAX_REQUEST_BYTES)
        return body, _parsed_size(to_json(body))

    def _translate(self, caller: Caller, body: Json, to_fields: Callable[[Json], Json]) -> Asked:
        route = guards.route_for(body.get("model"), caller.key, self._services.settings)
        fields: Json = to_fields(body) | {"route": route}
        is_streamed = _flag(body, "stream")
        if dialect := fields.get("dialect"):
            headers = guards.passed_headers(dialect, caller.http.headers)
            fields |= {"stream": is_streamed, "headers": headers}
        # Vendors' clients expect a new answer each time, unless they ask for none.
        fields["cache"] = dialect is not None and body.get("temperature") == 0
        fields |= guards.header_fields(caller.http.headers, caller.key)
        fields["api_key"] = caller.key.id
        fields["user"] = guards.end_user(caller.http.headers, body, dialect)
        options = an_object("stream_options", body.get("stream_options", {}))
        digest = digest_of(caller.http, caller.key, caller.body, fields.get("entity"))
        caller.body.clear()
        chat_form = in_chat_form(fields) if dialect == "responses" else fields
        return Asked(
            fields,
            chat_form,
            digest,
            self._conversation(fields, chat_form),
            background=_flag(body, "background"),
            include_usage=_flag(options, "include_usage"),
            encoding_format=body.get("encoding_format"),
        )

    def _conversation(self, fields: Json, chat_form: Json) -> Conversation:
        if fields.get("dialect") == "messages":  # Its clients send thinking blocks back.
            return Conversation(self._services, fields | {"messages": []})
        items = fields["messages"] if fields.get("dialect") == "responses" else None
        return Conversation(self._services, chat_form, items)

    def _build(self, asked: Asked, echoed: Callable[[Json], Json]) -> tuple[Request, int]:
        """Return the checked request, and the bytes to count for it while its job waits."""
        fields = asked.fields | {"http_digest": asked.digest}
        request = build_request(fields, self._services.templates, is_http=True)
        check_route(request, self._services.settings)
        guards.check_cap(request, self._services.settings)
        guards.check_images(request, self._services.settings)
        guards.check_some_model_takes(request, self._services.settings)
        guards.check_token_arrays(request, self._services.settings)
        # Vectors are far larger than their texts, and once they are paid for they must be sent.
        numbers = request.dimensions or self.dimensions.get(request.route, ASSUMED_DIMENSIONS)
        vectors = len(request.texts) * numbers * NUMBER_BYTES
        return request, vectors or _parsed_size(to_json(echoed(asked.chat_form)))


def _count_values(json: bytes | bytearray) -> int:
    """An upper bound that needs no parsing. It also counts the commas inside texts."""
    return sum(map(json.count, (b",", b"[", b"{")))


def _parsed_size(json: bytes | bytearray) -> int:
    """Roughly the memory that this JSON takes once it is parsed."""
    return len(json) + VALUE_BYTES * _count_values(json)


def _size_of(body: bytearray) -> int:
    """Counting the values of a huge body would itself be slow work."""
    return _parsed_size(body) if len(body) <= HUGE else len(body)


def _parse(body: bytearray) -> Json:
    # Tiny values take thirty times their size once parsed. No model reads a text with this many.
    if len(body) > MAX_VALUES and _count_values(body) > MAX_VALUES:
        message = f"The body is over the limit of {MAX_VALUES:,} commas and brackets."
        raise ApiError(413, "request_too_large", message)
    if body.startswith(BOM_UTF8):  # Windows tools put a byte order mark before what they save.
        del body[: len(BOM_UTF8)]
    try:
        parsed = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise InvalidRequest(f"The body is not valid JSON in UTF-8: {error}") from None
    members = an_object("body", parsed)
    # The request is checked in any case, but only once it has been translated, which takes longer.
    if len(body) > MAX_CONTAINERS and body.count(b"{") + body.count(b"[") > MAX_CONTAINERS:
        check_bounds(members)
    return members


def _flag(members: Json, name: str) -> bool:
    if not isinstance(value := members.get(name, False), bool):
        raise InvalidRequest(f"{name}: must be true or false")
    return value
