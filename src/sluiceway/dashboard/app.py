"""The ASGI app: routes, rendering, and the pages for errors."""

import json
import re
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from decimal import ROUND_UP, Decimal
from functools import partial
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from jinja2 import Environment
from markupsafe import Markup, escape
from redis import RedisError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from sluiceway.config.problems import BadValues
from sluiceway.dashboard import (
    accounts,
    actions,
    forms,
    history,
    jobs,
    keys,
    pages,
    security,
    submissions,
)
from sluiceway.dashboard.actions import CONFIRMATIONS
from sluiceway.dashboard.forms import Action
from sluiceway.dashboard.pages import Dashboard, Page, Query, View
from sluiceway.dashboard.security import redirect, url
from sluiceway.dashboard.sessions import (
    PROXY_COOKIE,
    SESSION_S,
    Login,
    Session,
    Sessions,
    SignInProxy,
)
from sluiceway.errors import ConfigError, JobNotFound, SluicewayError, Unavailable
from sluiceway.features.accounts.key_options import SECRET
from sluiceway.features.accounts.keys import KeyNotFound
from sluiceway.formatting import brief_duration, counted, dollars, duration, local_time, visible
from sluiceway.monitoring.charts import budget_bar, environment
from sluiceway.queue.changes import Actor
from sluiceway.queue.services import Services
from sluiceway.schemas import Json
from sluiceway.units import to_usd

Handler = Callable[[Request, Session], Response]

PAGES = pages.PAGES | jobs.PAGES | accounts.PAGES | keys.PAGES | history.PAGES
ACTIONS = actions.ACTIONS | accounts.ACTIONS | keys.ACTIONS
STATIC = {
    "charts.css": ("sluiceway.monitoring", "templates", "text/css"),
    "dashboard.css": (__package__, "static", "text/css"),
    "dashboard.js": (__package__, "static", "text/javascript"),
    "icon.svg": (__package__, "static", "image/svg+xml"),
}
RESULT_COOKIE, RESULT_COOKIE_S = "sluiceway_result", 60  # It names the result that a page shows.
TITLES = {
    400: "That cannot be done",
    403: "Not allowed",
    404: "Not found",
    409: "No result yet",
    503: "A server is unavailable",
}


def create_app(
    services: Services,
    login: Login,
    *,
    read_only: bool = False,
    texts: bool = False,
    proxy: SignInProxy | None = None,
) -> Starlette:
    site = Site(Dashboard(services, texts), Sessions(services, login, proxy), read_only)
    views = PAGES if read_only else PAGES | CONFIRMATIONS
    routes = [
        *(Route(path, site.signed_in(partial(site.show, view))) for path, view in views.items()),
        *(
            Route(path, site.signed_in(partial(site.act, action)), methods=["POST"])
            for path, action in ACTIONS.items()
        ),
        *(Route(f"/static/{name}", _static(name, *STATIC[name])) for name in STATIC),
        Route("/login", site.login, methods=["GET", "POST"]),
        Route("/logout", site.logout, methods=["POST"]),
    ]
    handlers = dict.fromkeys((HTTPException, SluicewayError, RedisError), site.error)
    return Starlette(routes=routes, exception_handlers=handlers)


class Site:
    """Answers each request: it finds the session, runs a view or an action, and renders a page."""

    def __init__(self, dashboard: Dashboard, sessions: Sessions, read_only: bool) -> None:
        self._dashboard, self._sessions, self._read_only = dashboard, sessions, read_only
        self._services, self._jinja = dashboard.services, _environment()

    def signed_in(self, handler: Handler) -> Callable[[Request], Awaitable[Response]]:
        """Let only a visitor with a session through, and a POST only with that session's token."""

        async def endpoint(request: Request) -> Response:
            here, is_post = security.address_of(request, without="token"), request.method == "POST"
            token = request.query_params.get("token")
            if token and self._sessions.login.is_token and not is_post:
                return await self._sessions.sign_in(request, token, here) or redirect("/login")
            request.state.form = form = await security.read_form(request) if is_post else {}
            if (session := await run_in_threadpool(self._sessions.verified, request)) is None:
                then = form.get("next") if is_post else here
                return redirect(url("/login", next=then, lost=is_post and "yes"))
            if is_post and not security.is_same(form.get("csrf", ""), session.csrf):
                problem = "Nothing was done, since the form is from an earlier sign-in. Try again."
                raise HTTPException(403, problem)
            return await run_in_threadpool(handler, request, session)

        return endpoint

    def show(self, view: View, request: Request, session: Session) -> Response:
        page = self._page(view, request.url.path, request.query_params)
        if not isinstance(page, Page):
            page.headers.update(security.HEADERS)
            return page
        # A refresh may still be under way when a button is pressed, and must not take its message.
        if "x-refresh" in request.headers or RESULT_COOKIE not in request.cookies:
            return self._render(request, page)
        message = None
        with suppress(Unavailable):
            message = submissions.result_of(self._services.db, request.cookies[RESULT_COOKIE])
        response = self._render(request, page, message=message)
        response.delete_cookie(RESULT_COOKIE)
        return response

    def act(self, action: Action, request: Request, session: Session) -> Response:
        """Run an action once, and go back to its form's page with the result or the mistakes."""
        if self._read_only:
            raise HTTPException(403, "This dashboard was started with `--read-only`.")
        form, path = request.state.form, request.url.path
        given = {name: form[name] for name in form.keys() - {"csrf", "next", "once"}}
        given |= {name: value for name, value in request.query_params.items() if value}
        by = Actor(session.visitor, "dashboard")
        asked = (by.name, path, SECRET.sub("sw-...", json.dumps(given, sort_keys=True)))

        def run() -> submissions.Done:
            # Logged before it begins too, since a bulk action may be cut short.
            security.log.info("%s asks for %s %s", *asked)
            done = action(self._services, given, by)
            security.log.info("%s did %s %s: %s", *asked, visible(done.message))
            return done

        name = submissions.name_of(form.get("once"), path, given)
        try:
            done = submissions.once(self._services.db, name, run)
        except BadValues as error:
            return self._form_again(request, error)
        finally:
            self._dashboard.memo.clear()
        if done.page:
            return self._render(request, done.page)
        response = redirect(form.get("next", "/"))
        security.set_cookie(request, response, RESULT_COOKIE, name, RESULT_COOKIE_S)
        return response

    async def login(self, request: Request) -> Response:
        is_post = request.method == "POST"
        given = await security.read_form(request) if is_post else request.query_params
        then = given.get("next", "/")
        context = {"next": then, "is_lost": "lost" in given, "is_wrong": is_post}
        if is_post:
            response = await self._sessions.sign_in(request, given.get("password", ""), then)
            return response or self._render(request, Page("login.html", context, 403))
        return self._render(request, Page("login.html", context), session=None)

    async def logout(self, request: Request) -> Response:
        """Sign out. This needs no session's token, so that the button of an older tab works too."""
        await security.read_form(request)  # It refuses a request that another site sent.
        return await run_in_threadpool(self._sessions.sign_out, request)

    async def error(self, request: Request, error: Exception) -> Response:
        match error:
            case HTTPException():
                status, detail = error.status_code, error.detail
            case RedisError():
                status, detail = 503, f"Redis is unavailable: {error}"
            case Unavailable() | ConfigError():
                status, detail = 503, str(error)
            case JobNotFound() | KeyNotFound():
                status, detail = 404, str(error)
            case _:
                status, detail = 400, str(error)
        back = security.own_path(getattr(request.state, "form", {}).get("next", "/"))
        context = {"title": TITLES.get(status, TITLES[400]), "detail": detail, "back": back}
        is_live = status == 503 and request.method == "GET"
        return self._render(request, Page("error.html", context, status, is_live))

    def _page(self, view: View, path: str, query: Query) -> Page | Response:
        return view(self._dashboard, forms.as_meant(self._services, path, query))

    def _form_again(self, request: Request, error: BadValues) -> Response:
        """Show a form's page with what was typed, and each problem beside its field."""
        typed = request.state.form
        here = urlsplit(address := security.own_path(typed.get("next", "")))
        if here.path not in PAGES or not error.problems.keys() <= typed.keys():
            raise error
        page = self._page(PAGES[here.path], here.path, dict(parse_qsl(here.query)))
        if not isinstance(page, Page) or page.is_live:  # Such a page has no form to fill in.
            raise error
        rejected = {"typed": typed, "problems": error.problems, "here": address}
        return self._render(request, replace(page, status=400), **rejected)

    def _render(self, request: Request, page: Page, **more: Any) -> Response:
        session = self._sessions.of(request)
        frame: Json = {
            "session": session,
            "once": secrets.token_hex(16),
            "message": None,
            "typed": {},
            "problems": {},
            "read_only": self._read_only,
            "live": page.is_live,
            "shown_at": datetime.now(UTC),
            "here": security.address_of(request),
            "timezone": self._services.settings.budget.timezone,
        }
        html = self._jinja.get_template(page.template).render(frame | more | page.context)
        response = HTMLResponse(html, page.status, security.HEADERS)
        if session and session.is_by_proxy:
            security.set_cookie(request, response, PROXY_COOKIE, session.id, SESSION_S)
        return response


def _environment() -> Environment:
    jinja = environment(__package__)
    jinja.globals.update(url=url, counted=counted, local_time=local_time)
    jinja.filters.update(
        brief=brief_duration,
        budget_bar=budget_bar,
        duration=duration,
        indented=_indented,
        rounded_up=_rounded_up,
        spaces_shown=_spaces_shown,
        typed_number=_typed_number,
        nano_dollars=lambda nano: dollars(to_usd(nano)),
        usd=to_usd,
        with_code=_with_code,
    )
    return jinja


def _static(
    name: str, package: str, folder: str, media_type: str
) -> Callable[[Request], Awaitable[Response]]:
    content = (files(package) / folder / name).read_bytes()
    headers = security.HEADERS | {"Cache-Control": "max-age=60"}

    async def endpoint(request: Request) -> Response:
        return Response(content, headers=headers, media_type=media_type)

    return endpoint


def _indented(value: Any) -> Markup:
    lines = json.dumps(value, indent=2, ensure_ascii=False).split("\n")
    return Markup("\n").join(map(visible, lines))


def _rounded_up(usd: Decimal) -> Decimal:
    """Round up to the digits that `dollars` shows, so that a ceiling is not shown as less."""
    return usd.quantize(Decimal(10) ** min(-2, usd.adjusted() - 2), ROUND_UP)


def _spaces_shown(name: str) -> str:
    """Mark the spaces of a name if a page would hide some, to tell it from its look-alike."""
    return name if name == " ".join(name.split()) else name.replace(" ", "␣")


def _typed_number(number: Decimal | float | None) -> str:
    """Write a number for a form's field: whole, since the visitor may save it again."""
    return "" if number is None else f"{Decimal(str(number)).normalize():f}"


def _with_code(message: str) -> Markup:
    """Show a message's `commands` as code. It is escaped first."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(visible(message)))))
