"""HTTP to one provider: its address and headers, pooled connections, and replies of bounded size.

No vendor's SDK is used, not even for files and batches. The SDKs read an error's body whole however
large it is, retry on their own, and send keys and headers from the environment to any address.
Guarding against that takes more code than they replace.
"""

import json
import socket
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import cached_property
from ipaddress import ip_address
from typing import Any
from urllib.parse import SplitResult
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx2
from pydantic_core import to_json
from yarl import URL

from sluiceway.calls.call import Fault
from sluiceway.providers.credentials.renewal import Credential
from sluiceway.providers.credentials.token import NoToken, Outgoing
from sluiceway.providers.http.errors import AWS_ERROR_HEADER
from sluiceway.providers.passing import PassedBody, with_betas
from sluiceway.schemas import Json

HEADERS = {
    "accept": "application/json",
    "content-type": "application/json",
    "user-agent": "sluiceway",
}
MAX_REPLY = 20 * 2**20
MAX_ERROR = 2**16
# uvicorn and llama.cpp drop an idle connection after 5 s. A request that met the drop would be
# recorded as uncertain, so we close it first.
MAX_IDLE_S = 4
# A NAT or a balancer forgets a connection that is silent while the model thinks. TCP_KEEPALIVE is
# macOS's name for TCP_KEEPIDLE.
KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}

TRANSPORT_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, NoToken)
CONNECT_ERRORS = (  # After these, the request is known not to have been sent.
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
    aiohttp.InvalidURL,
    NoToken,
)

Exchange = AbstractAsyncContextManager[aiohttp.ClientResponse]


class ReplyTooLarge(Exception):
    pass


class StaleToken(Exception):
    """The provider refused a request's token. The next request gets a new one."""

    def __init__(self, status: int) -> None:
        message = f"HTTP {status}: the token was refused, so the request goes again with a new one"
        super().__init__(message)
        self.fault = Fault("auth", message, blame="request", resend=True)


class Transport:
    def __init__(
        self, url: SplitResult, headers: dict[str, str], credential: Credential | None = None
    ) -> None:
        self._credential = credential
        self._base = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path.rstrip('/')}/"
        self._query = f"?{url.query}" if url.query else ""
        self._proxy = _proxy_for(url)
        # Loading the trust store (the system's, or SSL_CERT_FILE) would hold up the first calls,
        # which would then reach the provider together with the next ones.
        has_tls = url.scheme == "https" or (self._proxy or "").startswith("https:")
        self._tls = httpx2.create_ssl_context() if has_tls else None
        self._headers = HEADERS | headers
        # llama.cpp offers to keep the connection after a stream and then drops it, under the next
        # request. Without TLS a new one costs little.
        closing = {"connection": "close"} if url.scheme == "http" else {}
        self._stream_headers = self._headers | closing

    def request(self, path: str, body: Json | None = None, *, is_free: bool = False) -> Exchange:
        """POST the body, or GET if there is none. The reply's body is left unread."""
        if body is None:
            return self.send("GET", path)
        headers = self._stream_headers if body.get("stream") else self._headers
        if isinstance(body, PassedBody):
            headers = with_betas(headers, body.headers)
        url = f"{self._base}{path}{self._query}"
        return self._exchange("POST", url, headers, may_repeat=is_free, data=_encode(body))

    def send(
        self, method: str, path: str, query: dict[str, str] | None = None, **options: Any
    ) -> Exchange:
        """Any other request, with aiohttp's options. Its `data` names its own content type."""
        url = URL(f"{self._base}{path}{self._query}").extend_query(query)
        headers = {name: each for name, each in self._headers.items() if name != "content-type"}
        return self._exchange(method, url, headers, may_repeat="data" not in options, **options)

    async def close(self) -> None:
        await self._session.close()

    def _exchange(
        self, method: str, url: URL | str, headers: dict[str, str], may_repeat: bool, **options: Any
    ) -> Exchange:
        """Every request goes through here, so that each one carries the credential's token."""
        options |= {"proxy": self._proxy, "allow_redirects": False}
        if self._credential:
            return self._with_token(
                self._credential, method, URL(url), headers, may_repeat, options
            )
        return self._session.request(method, url, headers=headers, **options)

    @asynccontextmanager
    async def _with_token(
        self,
        credential: Credential,
        method: str,
        url: URL,
        headers: dict[str, str],
        may_repeat: bool,
        options: dict[str, Any],
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send a request with a token. If a new token may help after a refusal, send it again.

        A request that may not be repeated raises `StaleToken` then: a paid call has to be in the
        ledger each time, and a batch's file has been read.
        """
        while True:
            token = await credential.token()
            is_last_try = credential.is_on_trial()
            proof = token.headers(Outgoing(method, str(url), headers, options.get("data")))
            async with self._session.request(
                method, url, headers=headers | proof, **options
            ) as reply:
                if is_refused := _refuses_token(reply):
                    credential.discard(token)
                if is_last_try or not is_refused:
                    yield reply
                    return
            if not may_repeat:
                raise StaleToken(reply.status)

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """Made at first use, because it belongs to the running event loop."""
        connector = aiohttp.TCPConnector(
            limit=0,
            keepalive_timeout=MAX_IDLE_S,
            socket_factory=_keepalive_socket,
            ssl=self._tls or True,
        )
        return aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=10),
        )


def _refuses_token(reply: aiohttp.ClientResponse) -> bool:
    """AWS refuses an expired token with a 403. Others' 403s may be about the prompt."""
    return reply.status == 401 or (reply.status == 403 and AWS_ERROR_HEADER in reply.headers)


def headers_of(reply: aiohttp.ClientResponse) -> dict[str, str]:
    return {name.lower(): value for name, value in reply.headers.items()}


async def read(reply: aiohttp.ClientResponse, most: int = MAX_REPLY) -> bytes:
    """The whole body of a success, or as much of an error's as is useful and arrives."""
    if reply.status < 300:
        if (reply.content_length or 0) > most:
            raise ReplyTooLarge
        chunks, size = [], 0
        async for chunk in reply.content.iter_any():  # Decompressed a bounded piece at a time.
            if (size := size + len(chunk)) > most:
                raise ReplyTooLarge
            chunks.append(chunk)
        return b"".join(chunks)
    body = b""
    with suppress(*TRANSPORT_ERRORS):
        while len(body) < MAX_ERROR and (chunk := await reply.content.read(MAX_ERROR - len(body))):
            body += chunk
    return body


def describe(error: BaseException) -> str:
    if isinstance(error, NoToken):
        return str(error)
    # The text of a ClientResponseError holds the URL, whose query may hold a key.
    detail = error.message if isinstance(error, aiohttp.ClientResponseError) else error
    return f"{type(error).__name__}: {detail}"


def _encode(body: Json) -> bytes:
    with suppress(ValueError):
        return to_json(body)  # It makes no copy as text, which may take four times the bytes.
    # A lone surrogate has no UTF-8, and its backslash form happens to be its JSON escape.
    text = json.dumps(body, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")


def _keepalive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in KEEPALIVE.items():
        if hasattr(socket, name):
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made


def _proxy_for(url: SplitResult) -> str | None:
    """The environment's proxy. aiohttp's `trust_env` would also send logins from ~/.netrc."""
    host = url.hostname or ""
    try:
        is_loopback = ip_address(host).is_loopback
    except ValueError:
        is_loopback = host == "localhost"
    if is_loopback or proxy_bypass(url.netloc.rpartition("@")[2]):
        return None
    proxy = getproxies().get(url.scheme) or getproxies().get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
