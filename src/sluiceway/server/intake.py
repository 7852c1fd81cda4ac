"""From a request's body to a stored job, within its account's share of the server."""

from codecs import BOM_UTF8
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pydantic_core import from_json, to_json
from starlette.requests import Request as HttpRequest

from sluiceway.errors import InvalidRequest
from sluiceway.features.accounts.keys import ApiKey
from sluiceway.openai_format.common import an_object
from sluiceway.openai_format.errors import ApiError
from sluiceway.queue import queries
from sluiceway.queue.submit import NewJob, current_trace, new_id, submit
from sluiceway.requests.bounds import MAX_VALUES
from sluiceway.requests.build import build_request, check_route
from sluiceway.schemas import Json, Request
from sluiceway.server import guards
from sluiceway.server.answers import Accepted
from sluiceway.server.backend import Backend
from sluiceway.server.limits import HUGE, SMALL, Share
from sluiceway.server.signatures import Conversation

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
    conversation: Conversation
    background: bool
    include_usage: bool
    encoding_format: str | None


class Intake:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._services = backend, backend.services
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
        share, size = caller.share, len(caller.body)
        if size <= HUGE:  # Counting the values of a longer body would itself be slow work.
            size = _parsed_size(caller.body)
        async with share.turn(size):
            asked = await share.run(partial(self._translate, caller, to_fields), size > SMALL)
            is_large = size + await asked.conversation.restore() > SMALL
            request, kept = await share.run(
                partial(self._build, asked.fields, echoed), is_large or "schema" in asked.fields
            )
            share.keep(0)
            share.take(kept)
            # With an id of its own, a job that is tried again after its batch fails is stored once.
            job = NewJob(request, new_id(), trace=current_trace())
            if is_large:  # In a batch, it would hold up the small ones behind it.
                (job_id,) = await share.run(partial(submit, self._services, [job]))
            else:
                job_id = await self._backend.submit(job)
        if job_id != job.id:
            await self._count_earlier_reply(share, job_id)
        is_durable = asked.background or request.key is not None
        abandon = (lambda: None) if is_durable else partial(self._backend.abandon, job_id)
        return asked, Accepted(self._services, share, asked.conversation, job_id, abandon)

    async def _count_earlier_reply(self, share: Share, job_id: str) -> None:
        """Count the reply that a repeated `Idempotency-Key` may have at once, however large.

        If the account has no room, the request is refused. Sending it again costs nothing.
        """
        async with share.turn(HUGE):  # Its size is not known yet.
            share.take(0)
            row = await share.run(partial(queries.one, self._services.db, job_id, "reply"))
            share.add(len(row.reply or ""))

    def _translate(self, caller: Caller, to_fields: Callable[[Json], Json]) -> Asked:
        body = _parse(caller.body)
        route = guards.route_for(body.get("model"), caller.key, self._services.settings)
        fields, is_streamed = to_fields(body) | {"route": route}, _flag(body, "stream")
        if "messages" in fields:
            fields["stream"] = is_streamed
        # OpenAI's clients expect a new answer each time, unless they ask for none.
        fields["cache"] = fields.get("temperature") == 0
        fields |= guards.header_fields(caller.http.headers, caller.key)
        options = an_object("stream_options", body.get("stream_options", {}))
        return Asked(
            fields,
            Conversation(self._services, fields),
            background=_flag(body, "background"),
            include_usage=_flag(options, "include_usage"),
            encoding_format=body.get("encoding_format"),
        )

    def _build(self, fields: Json, echoed: Callable[[Json], Json]) -> tuple[Request, int]:
        """Return the checked request, and the bytes to count for it while its job waits."""
        request = build_request(fields, self._services.templates)
        check_route(request, self._services.settings)
        guards.check_cap(request, self._services.settings)
        guards.check_images(request, self._services.settings)
        # Vectors are far larger than their texts, and once they are paid for they must be sent.
        numbers = request.dimensions or self.dimensions.get(request.route, ASSUMED_DIMENSIONS)
        vectors = len(request.texts) * numbers * NUMBER_BYTES
        return request, vectors or _parsed_size(to_json(echoed(fields)))


def _count_values(json: bytes | bytearray) -> int:
    """An upper bound that needs no parsing. It also counts the commas inside texts."""
    return sum(map(json.count, (b",", b"[", b"{")))


def _parsed_size(json: bytes | bytearray) -> int:
    """Roughly the memory that this JSON takes once it is parsed."""
    return len(json) + VALUE_BYTES * _count_values(json)


def _parse(body: bytearray) -> Json:
    # Tiny values take thirty times their size once parsed. No model reads a text with this many.
    if _count_values(body) > MAX_VALUES:
        message = f"The body is over the limit of {MAX_VALUES:,} commas and brackets."
        raise ApiError(413, "request_too_large", message)
    if body.startswith(BOM_UTF8):  # Windows tools put a byte order mark before what they save.
        del body[: len(BOM_UTF8)]
    try:
        parsed = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise InvalidRequest(f"The body is not valid JSON in UTF-8: {error}") from None
    body.clear()
    return an_object("body", parsed)


def _flag(members: Json, name: str) -> bool:
    if not isinstance(value := members.get(name, False), bool):
        raise InvalidRequest(f"{name}: must be true or false")
    return value
