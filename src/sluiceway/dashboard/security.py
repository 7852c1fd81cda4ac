"""The headers on every page, and the checks that a request passes before it reaches one."""

import logging
import os
import secrets
from urllib.parse import parse_qsl, urlencode

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

log = logging.getLogger("sluiceway.dashboard")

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


def set_cookie(request: Request, response: Response, name: str, value: str, seconds: int) -> None:
    scheme = request.headers.get("x-forwarded-proto", request.url.scheme)
    response.set_cookie(name, value, seconds, httponly=True, secure=scheme == "https")


async def read_form(request: Request) -> dict[str, str]:
    """Read a POST's fields. A browser says if another site's page sent it, and that is refused."""
    if request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
        raise HTTPException(403, "Another site sent this request, so nothing was done.")
    body = b""
    async for piece in request.stream():
        if len(body := body + piece) > MAX_FORM_BYTES:
            raise HTTPException(413, "The form is too large.")
    return dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))


def is_same(given: str, secret: str) -> bool:
    return secrets.compare_digest(os.fsencode(given), os.fsencode(secret))
