"""The ASGI app: its routes, what every request passes first, and the reply to each error."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from sluiceway.errors import InvalidRequest, JobNotFound, QueueFull, SluicewayError, Unavailable
from sluiceway.features.accounts.keys import ApiKey
from sluiceway.openai_format.errors import ApiError
from sluiceway.queue.services import Services
from sluiceway.requests.bounds import MAX_REQUEST_BYTES
from sluiceway.server import admin, guards
from sluiceway.server.answers import ErrorReply, JsonReply
from sluiceway.server.api import Api
from sluiceway.server.backend import Backend
from sluiceway.server.connections import MAX_HEAD_BYTES, headers_too_large
from sluiceway.server.intake import Caller
from sluiceway.server.limits import OpenRequests, Share
from sluiceway.server.repeats import Repeats
from sluiceway.server.request_log import RequestLog, entry_of

log = logging.getLogger(__name__)

Handler = Callable[[Caller], Awaitable[ASGIApp]]

# Our fields that a caller knows by another name.
PARAM_NAMES = {"schema": "response_format", "route": "model", "texts": "input"}
NAMED_PARAM = re.compile(r"(?:params\.?)?([\w-]*)([\w.-]*): (.*)", re.DOTALL)
LAST_WORDS_S = 2


def create_app(services: Services) -> ASGIApp:
    backend, open_requests = Backend(services), OpenRequests(services.settings.server)
    repeats = Repeats(backend)
    api, checker = Api(backend, repeats), RequestChecker(backend, open_requests)

    async def health(request: Request) -> Response:
        """With only Redis unavailable, requests are still stored, and wait."""
        answers = await backend.health()
        body = {name: "ok" if is_up else "unavailable" for name, is_up in answers.items()}
        return JsonReply(body, 200 if answers["database"] else 503)

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        async with repeats.running():
            yield
            # Requests that were cut off have yet to tell their callers, and to leave their jobs.
            with suppress(TimeoutError):
                await asyncio.wait_for(open_requests.none_left.wait(), LAST_WORDS_S)
        backend.close()

    async def unknown_url(request: Request, error: Exception) -> Response:
        with suppress(ApiError, Unavailable):  # Only so that the log can name the key.
            await checker.authenticate(request)
        return await _reply_to_error(request, error)

    def route(method: str, path: str, handler: Handler) -> Route:
        return Route(path, _Endpoint(checker, handler), methods=[method])

    routes = [
        route("POST", "/v1/chat/completions", api.chat),
        route("POST", "/v1/responses", api.respond),
        route("POST", "/v1/messages", api.message),
        route("POST", "/v1/messages/count_tokens", api.count_tokens),
        route("POST", "/v1/embeddings", api.embed),
        route("GET", "/v1/responses/{id}", api.retrieve),
        route("POST", "/v1/responses/{id}/cancel", api.cancel),
        route("GET", "/v1/models", api.models),
        route("GET", "/v1/models/{model:path}", api.model),
        route("GET", "/v1/budget", api.budget),
        *(
            route(each.method, each.path, partial(admin.answer, backend, each))
            for each in admin.OPERATIONS
        ),
        Route("/healthz", health),
    ]
    handled = (ApiError, SluicewayError, ClientDisconnect, Exception)
    handlers = {HTTPException: unknown_url, **dict.fromkeys(handled, _reply_to_error)}
    app = Starlette(routes=routes, exception_handlers=handlers, lifespan=lifespan)
    return RequestLog(app, services)


class RequestChecker:
    """Checks a request's key and the server's limits, and only then reads its body."""

    def __init__(self, backend: Backend, open_requests: OpenRequests) -> None:
        self._backend, self._open = backend, open_requests

    async def admit(self, request: Request, held: ExitStack) -> Caller:
        # The connection stops only headers that are still arriving.
        if sum(len(name) + len(value) for name, value in request.headers.raw) > MAX_HEAD_BYTES:
            raise headers_too_large()
        key = await self.authenticate(request)
        admin.check_kind(key, request.scope["path"])
        share = held.enter_context(self._open.request(key.account))
        # Counted before it comes, or several large bodies could each be refused halfway.
        _count_body(share, int(request.headers.get("content-length", 0)))
        body = bytearray()
        async for piece in request.stream():
            _count_body(share, len(body) + len(piece))
            body += piece
        return Caller(key, request, body, share)

    async def authenticate(self, request: Request) -> ApiKey:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        given = [bearer * (scheme.lower() == "bearer"), request.headers.get("x-api-key", "")]
        if not (secrets := [each.strip() for each in given if each.strip()]):
            message = "Send a key, as `Authorization: Bearer KEY` or as `x-api-key: KEY`."
            raise ApiError(401, "invalid_api_key", message)
        # Claude Code sends both if it also has a login of its own.
        key = await self._backend.key(secrets[0]) or await self._backend.key(secrets[-1])
        if key:
            entry_of(request.scope).key_id = key.id
        state = key.state(self._backend.services.db.now()) if key else "not known"
        if key is None or state != "active":
            raise ApiError(401, "invalid_api_key", f"This key is {state}.")
        return key


class _Endpoint:
    """A class, so that Starlette leaves the sending to it, and the limits count that time too."""

    def __init__(self, checker: RequestChecker, handler: Handler) -> None:
        self._checker, self._handler = checker, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as held:
            answer = await self._handler(await self._checker.admit(Request(scope, receive), held))
            await answer(scope, receive, send)


def _count_body(share: Share, size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise ApiError(413, "request_too_large", "The body is over the limit of 20 MB.")
    if size > share.size:
        share.take(size - share.size)


async def _reply_to_error(request: Request, error: Exception) -> Response:
    return ErrorReply(request.scope, _translated(request, error))


def _translated(request: Request, error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case InvalidRequest():
            return _bad_request(request, str(error))
        case JobNotFound():
            return ApiError(404, "not_found", "This account has no response with that id.")
        case QueueFull():
            return ApiError(429, "queue_full", "Too many jobs are waiting.", retry_after=5)
        case Unavailable():
            log.warning("%s", error)
            return ApiError(503, "unavailable", "The database is unavailable.", retry_after=2)
        case HTTPException():
            message = f"{request.method} {request.url.path[:100]} is not supported."
            is_ours = request.url.path.startswith(("/v1/", "/admin/"))
            hint = "" if is_ours else " The base URL ends in /v1."
            if request.url.path.startswith("/v1/v1/"):
                hint = " For Anthropic's clients, the base URL does not end in /v1."
            return ApiError(404, "unknown_url", message + hint)
        case ClientDisconnect():
            return ApiError(499, "hung_up", "The caller closed the connection.")
        case SluicewayError():  # Starlette passes any other on to uvicorn, which logs it.
            log.error("%s", error)
    return ApiError(500, "internal_error", "The server failed. Its log says why.")


def _bad_request(request: Request, message: str) -> ApiError:
    if not (named := NAMED_PARAM.fullmatch(message)):
        return ApiError(400, "invalid_request", message)
    sent = {field: name for field, name in guards.HEADERS.items() if name in request.headers}
    param = (PARAM_NAMES | sent).get(named[1], named[1]) + named[2] or None
    return ApiError(400, "invalid_request", f"{param or 'body'}: {named[3]}", param)
