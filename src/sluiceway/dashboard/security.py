"""The login, and the checks that every request passes before it reaches a page."""

import asyncio
import logging
import os
import secrets
import time
from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network, ip_address
from typing import Self
from urllib.parse import parse_qsl, urlencode

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from sluiceway.errors import ConfigError
from sluiceway.formatting import visible
from sluiceway.schemas import MAX_NAME

log = logging.getLogger("sluiceway.dashboard")

PASSWORD_VARIABLE = "SLUICEWAY_DASHBOARD_PASSWORD"
MIN_PASSWORD = 12
SESSION_S = 12 * 3600
MAX_SESSIONS = 1000
WRONG_PASSWORD_S = 0.5
MAX_FORM_BYTES = 16_384

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class Login:
    """The secret that signs a visitor in: the operator's password, or else a random token."""

    secret: str = field(repr=False)
    is_token: bool

    @classmethod
    def from_environment(cls) -> Self:
        if not (password := os.environ.get(PASSWORD_VARIABLE)):
            return cls(secrets.token_urlsafe(24), is_token=True)
        if len(password) < MIN_PASSWORD:
            raise ConfigError(f"{PASSWORD_VARIABLE} must have at least {MIN_PASSWORD} characters")
        return cls(password, is_token=False)

    def link(self, address: str) -> str:
        return f"{address}/?token={self.secret}" if self.is_token else f"{address}/"


@dataclass(frozen=True)
class SignInProxy:
    """A proxy that names each visitor in a header. From any other address that is not believed."""

    header: str
    networks: tuple[IPv4Network | IPv6Network, ...]

    def name_in(self, request: Request, address: str) -> str | None:
        try:
            peer = ip_address(address)
        except ValueError:
            return None
        peer = getattr(peer, "ipv4_mapped", None) or peer
        names = request.headers.getlist(self.header)
        if not names or not any(peer in network for network in self.networks):
            return None
        # A proxy that adds its header to the visitor's own puts it last. Starlette reads Latin-1.
        return visible(names[-1].encode("latin-1").decode(errors="replace"))[:MAX_NAME]


@dataclass
class Session:
    id: str = field(default_factory=lambda: secrets.token_urlsafe(32), repr=False)
    csrf: str = field(default_factory=lambda: secrets.token_urlsafe(32), repr=False)
    ends_at: float = field(default_factory=lambda: time.time() + SESSION_S)
    message: str | None = None  # What its last action did, to show on its next page.


class Sessions:
    """Sessions are kept in memory, so signing out or a restart really ends them."""

    def __init__(self, login: Login) -> None:
        self.login = login
        self._by_id: dict[str, Session] = {}
        self._one_guess = asyncio.Lock()

    def of(self, request: Request) -> Session | None:
        session = self._by_id.get(request.cookies.get(_cookie_name(request), ""))
        return session if session and session.ends_at > time.time() else None

    async def sign_in(self, request: Request, secret: str, then: str) -> Response | None:
        """Start a session and redirect to `then`, or return None if the secret is wrong."""
        async with self._one_guess:  # All visitors together get two guesses a second.
            if not is_same(secret, self.login.secret):
                log.warning("A wrong password came from %s", visitor(request))
                await asyncio.sleep(WRONG_PASSWORD_S)
                return None
        session = Session()
        self._by_id[session.id] = session
        if len(self._by_id) > MAX_SESSIONS:
            del self._by_id[next(iter(self._by_id))]
        log.info("%s signed in", visitor(request))
        response = redirect(then)
        scheme = request.headers.get("x-forwarded-proto", request.url.scheme)
        response.set_cookie(
            _cookie_name(request), session.id, SESSION_S, httponly=True, secure=scheme == "https"
        )
        return response

    def sign_out(self, session: Session) -> None:
        self._by_id.pop(session.id, None)


def redirect(path: str) -> Response:
    return RedirectResponse(own_path(path), 303)


def own_path(path: str) -> str:
    """Return the path if it leads to one of our pages, and otherwise that of the overview."""
    is_own = path.startswith("/") and not path.startswith(("//", "/\\")) and path.isprintable()
    return path if is_own else "/"


def url(path: str, /, **query: object) -> str:
    given = urlencode({name: value for name, value in query.items() if value})
    return f"{path}?{given}" if given else path


def address_of(request: Request, without: str = "") -> str:
    kept = {name: value for name, value in request.query_params.items() if name != without}
    return url(request.url.path, **kept)


def visitor(request: Request) -> str:
    """The name that a trusted sign-in proxy gives the visitor, or else their address."""
    address = request.client.host if request.client else "an unknown address"
    proxy: SignInProxy | None = request.app.state.proxy
    return (proxy and proxy.name_in(request, address)) or address


async def read_form(request: Request) -> dict[str, str]:
    """Read a POST's fields. A browser says if another site's page sent it, and that is refused."""
    if request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
        raise HTTPException(403, "Another site sent this request, so nothing was done.")
    body = b""
    async for piece in request.stream():
        if len(body := body + piece) > MAX_FORM_BYTES:
            raise HTTPException(413, "The form is too large.")
    return dict(parse_qsl(body.decode(errors="replace")))


def is_same(given: str, secret: str) -> bool:
    return secrets.compare_digest(os.fsencode(given), os.fsencode(secret))


def _cookie_name(request: Request) -> str:
    """Browsers share cookies among a host's ports, where another dashboard may be."""
    _, port = request.scope.get("server") or (None, None)
    return f"sluiceway_{port}"
