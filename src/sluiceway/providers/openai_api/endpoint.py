"""HTTP through the openai SDK: one address, its own headers, and replies of bounded size."""

import logging
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from ipaddress import ip_address
from urllib.parse import urlsplit

import aiohttp
import httpx2
import openai

from sluiceway.config.sections import ProviderSettings
from sluiceway.providers.credentials import own_headers

OPENAI_URL = "https://api.openai.com/v1"
HEADERS = {
    "accept": "application/json",
    "content-type": "application/json",
    "user-agent": f"AsyncOpenAI/Python {openai.__version__}",
}
TIMEOUTS = {"timeout": httpx2.Timeout(None, connect=10).as_dict()}
MAX_REPLY = 20 * 2**20
MAX_ERROR = 2**16
# uvicorn and llama.cpp drop an idle connection after 5 s. A request that met the drop would be
# booked as uncertain, so we let go first.
KEEP_ALIVE = 4

# The transport wraps most failures, but not those of a stream, nor a reply that is not HTTP.
TRANSPORT_ERRORS = (
    httpx2.HTTPError,
    aiohttp.ClientError,
    aiohttp.http.HttpProcessingError,
    OSError,
    UnicodeError,
)
CONNECT_ERRORS = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
    aiohttp.InvalidURL,
)

_calling = ContextVar("calling", default=False)
# httpx2 logs each request's whole address, which may hold a key. A host's own requests still show.
logging.getLogger("httpx2").addFilter(lambda _: not _calling.get())


class TooLong(Exception):
    pass


@dataclass
class TurnedDown(Exception):
    """A reply whose status is not a success."""

    status: int
    headers: dict[str, str]
    body: bytes


class Endpoint:
    """On the SDK's HTTP client alone. The layer above it would add nothing but time, and would
    send the key and headers of the OPENAI_* variables to any address."""

    def __init__(self, settings: ProviderSettings) -> None:
        url = urlsplit(settings.base_url or OPENAI_URL)
        self.host = url.hostname or ""
        self._base = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path.rstrip('/')}/"
        self._query = f"?{url.query}" if url.query else ""
        self._http = openai.DefaultAioHttpClient(
            # The transport turns None into aiohttp's limit of 100; 0 is no limit.
            limits=httpx2.Limits(max_connections=0, keepalive_expiry=KEEP_ALIVE),
            follow_redirects=False,
            trust_env=not _is_loopback(self.host),
        )
        self._headers = self._http.headers.copy()
        self._headers.update(HEADERS)
        self._headers.update(own_headers(settings))
        # llama.cpp offers to keep the connection after a stream and then drops it, under the next
        # request. Without TLS a new one costs little.
        self._stream_headers = self._headers.copy()
        if url.scheme == "http":
            self._stream_headers["connection"] = "close"
        self._url = cache(lambda path: httpx2.URL(f"{self._base}{path}{self._query}"))

    async def get(self, path: str) -> httpx2.Response:
        return await self._send("GET", path, self._headers)

    async def post(self, path: str, content: bytes, streamed: bool) -> httpx2.Response:
        headers = self._stream_headers if streamed else self._headers
        return await self._send("POST", path, headers, content)

    async def close(self) -> None:
        await self._http.aclose()

    async def _send(
        self, method: str, path: str, headers: httpx2.Headers, content: bytes | None = None
    ) -> httpx2.Response:
        """The reply with its body unread. The caller closes it."""
        request = httpx2.Request(
            method, self._url(path), headers=headers, content=content, extensions=TIMEOUTS
        )
        with _unlogged():
            reply = await self._http.send(request, stream=True)
        if not reply.is_success:
            raise TurnedDown(reply.status_code, dict(reply.headers.items()), await _error(reply))
        return reply


async def chunks(reply: httpx2.Response) -> AsyncGenerator[bytes, None]:
    """The body, decompressed a bounded piece at a time."""
    declared = reply.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > MAX_REPLY:
        raise TooLong
    size = 0
    async with aclosing(reply.aiter_bytes()) as pieces:
        async for piece in pieces:
            size += len(piece)
            if size > MAX_REPLY:
                raise TooLong
            yield piece


async def read(reply: httpx2.Response) -> bytes:
    return b"".join([chunk async for chunk in chunks(reply)])


def never_left(error: BaseException) -> bool:
    return isinstance(_root_cause(error), CONNECT_ERRORS)


def describe(error: BaseException) -> str:
    cause = _root_cause(error)
    # The whole of a ClientResponseError holds the address, query and all.
    detail = cause.message if isinstance(cause, aiohttp.ClientResponseError) else cause
    return f"{type(cause).__name__}: {detail}"


def _root_cause(error: BaseException) -> BaseException:
    """aiohttp's own error. The SDK calls even a connection lost in mid-call a connect timeout."""
    while error.__cause__ and not isinstance(error, aiohttp.ClientError):
        error = error.__cause__
    return error


async def _error(reply: httpx2.Response) -> bytes:
    body = b""
    with suppress(*TRANSPORT_ERRORS):  # The status has said what matters.
        async with aclosing(reply), aclosing(reply.aiter_bytes()) as pieces:
            async for piece in pieces:
                body += piece
                if len(body) > MAX_ERROR:
                    break
    return body[:MAX_ERROR]


@contextmanager
def _unlogged() -> Iterator[None]:
    token = _calling.set(True)
    try:
        yield
    finally:
        _calling.reset(token)


def _is_loopback(host: str) -> bool:
    """A proxy from the environment could not reach this machine's own server."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
