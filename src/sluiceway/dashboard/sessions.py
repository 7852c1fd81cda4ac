"""Who is signed in: with the password, or through a company's sign-in proxy.

A session is a cookie that is signed with a key made from the password. So it outlasts a restart,
holds in every process with that password and database, and works while Redis and SQL are
unavailable. Only a sign-out is stored.
"""

import asyncio
import hashlib
import hmac
import os
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network, ip_address
from typing import Self

from starlette.requests import Request
from starlette.responses import Response

from sluiceway.dashboard import store
from sluiceway.dashboard.security import is_same, log, redirect, set_cookie
from sluiceway.errors import ConfigError, Unavailable
from sluiceway.formatting import visible
from sluiceway.queue.services import Services
from sluiceway.schemas import MAX_NAME

PASSWORD_VARIABLE = "SLUICEWAY_DASHBOARD_PASSWORD"
MIN_PASSWORD = 12
SESSION_S = 12 * 3600
WRONG_PASSWORD_S = 0.5
SIGN_OUTS_FRESH_S = 2  # For a page's own refreshes. Any other request reads the sign-outs anew.
SQL_REST_S = 10  # While SQL is unavailable, pages wait for the sign-outs only this often.
PROXY_COOKIE = "sluiceway_visitor"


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

    def signing_key(self, database_url: str) -> bytes:
        """Make the key that signs cookies. A slow hash keeps a cookie from betraying a password.

        The salt is the database's URL, which a stranger does not know. With a known salt, each
        forged cookie would be a guess at the password, and nothing slows such guesses down.
        """
        if self.is_token:
            return self.secret.encode()
        salt = os.fsencode(f"sluiceway:{database_url}")
        return hashlib.scrypt(os.fsencode(self.secret), salt=salt, n=2**14, r=8, p=1)


@dataclass(frozen=True)
class SignInProxy:
    """A proxy that names each visitor in a header. From any other address the header is ignored."""

    header: str
    networks: tuple[IPv4Network | IPv6Network, ...]

    def name_in(self, request: Request) -> str | None:
        try:
            peer = ip_address(_address(request))
        except ValueError:
            return None
        peer = getattr(peer, "ipv4_mapped", None) or peer
        names = request.headers.getlist(self.header)
        if not names or not any(peer in network for network in self.networks):
            return None
        # A proxy that adds its header to the visitor's own puts it last. Starlette reads Latin-1.
        return visible(names[-1].encode("latin-1").decode(errors="replace"))[:MAX_NAME]


@dataclass(frozen=True)
class Session:
    id: str = field(repr=False)
    visitor: str  # The name that the proxy gave, or else the visitor's address.
    is_by_proxy: bool = False

    @property
    def csrf(self) -> str:
        """The token that this session's forms carry. Another site cannot read the cookie for it."""
        return hashlib.sha256(f"csrf:{self.id}".encode()).hexdigest()


class Sessions:
    """Starts, recognises and ends sessions."""

    def __init__(self, services: Services, login: Login, proxy: SignInProxy | None) -> None:
        self.login, self._db, self._proxy = login, services.db, proxy
        self._key = login.signing_key(services.settings.database_url or "")
        self._signed_out: set[str] = set()
        self._read_at = self._failed_at = float("-inf")
        self._one_guess = asyncio.Lock()

    def of(self, request: Request) -> Session | None:
        """Return the request's session, unless it has none or this process knows it has ended."""
        if self._proxy and (name := self._proxy.name_in(request)):
            # The header is what signs this visitor in. The cookie only gives forms their token.
            return Session(request.cookies.get(PROXY_COOKIE) or secrets.token_hex(), name, True)
        signed, _, signature = request.cookies.get(self.cookie_name(request), "").rpartition(".")
        if not is_same(signature, self._signature(signed)):
            return None
        session_id, ends_at = signed.split(".")
        is_open = int(ends_at) > time.time() and session_id not in self._signed_out
        return Session(session_id, _address(request)) if is_open else None

    def verified(self, request: Request) -> Session | None:
        """Return the request's session, unless any process has signed it out. This reads SQL."""
        if (session := self.of(request)) is None or session.is_by_proxy:
            return session
        now = time.monotonic()
        is_fresh = "x-refresh" in request.headers and now < self._read_at + SIGN_OUTS_FRESH_S
        if request.method == "POST" or not (is_fresh or now < self._failed_at + SQL_REST_S):
            self._read_at = now
            try:
                self._signed_out.update(store.names(self._db, "sign_out"))
            except Unavailable:  # The pages must still open, to say that it is unavailable.
                self._failed_at = time.monotonic()
        return self.of(request)

    async def sign_in(self, request: Request, secret: str, then: str) -> Response | None:
        """Redirect to `then` with a session, or return None if the secret is wrong."""
        async with self._one_guess:  # All visitors together get two guesses a second.
            if not is_same(secret, self.login.secret):
                log.warning("A wrong password came from %s", _address(request))
                await asyncio.sleep(WRONG_PASSWORD_S)
                return None
        response = redirect(then)
        # A browser that is signed in keeps its session, since its other tabs' forms belong to it.
        if not await asyncio.to_thread(self.verified, request):
            log.info("%s signed in", _address(request))
            signed = f"{secrets.token_hex(16)}.{int(time.time()) + SESSION_S}"
            cookie = f"{signed}.{self._signature(signed)}"
            set_cookie(request, response, self.cookie_name(request), cookie, SESSION_S)
        return response

    def sign_out(self, request: Request) -> Response:
        """End the request's session in every process, so that a copy of its cookie is useless."""
        response = redirect("/login?signed_out=yes")
        if (session := self.of(request)) and not session.is_by_proxy:
            # A stranger must not see the cookie's name, since it would confirm a guessed password.
            response.delete_cookie(self.cookie_name(request))
            self._signed_out.add(session.id)
            with suppress(Unavailable):  # The browser still forgets the cookie.
                store.add(self._db, "sign_out", session.id, "", SESSION_S)
        return response

    def cookie_name(self, request: Request) -> str:
        """Name the cookie apart from another dashboard's, since a host's ports share cookies.

        Processes with one password share the name, whatever their ports. A token is new at each
        start, so it goes by the port, or old cookies would pile up.
        """
        _, port = request.scope.get("server") or (None, None)
        return f"sluiceway_{port if self.login.is_token else self._signature('name')[:8]}"

    def _signature(self, text: str) -> str:
        return hmac.new(self._key, text.encode(), "sha256").hexdigest()


def _address(request: Request) -> str:
    return request.client.host if request.client else "an unknown address"
