"""The ASGI app: routes, rendering, and the pages for errors."""

import json
import re
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files
from typing import Any

from jinja2 import Environment
from markupsafe import Markup, escape
from redis import RedisError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from sluiceway.dashboard import accounts, jobs, pages, security
from sluiceway.dashboard.actions import ACTIONS, CONFIRMATIONS, Action
from sluiceway.dashboard.pages import Dashboard, Page, View
from sluiceway.dashboard.security import Login, Session, Sessions, SignInProxy, redirect, url
from sluiceway.errors import ConfigError, JobNotFound, SluicewayError, Unavailable
from sluiceway.formatting import brief_duration, counted, dollars, duration, local_time, visible
from sluiceway.monitoring.charts import budget_bar, environment
from sluiceway.queue.changes import Actor
from sluiceway.queue.services import Services
from sluiceway.units import to_usd

Handler = Callable[[Request, Session], Awaitable[Response]]

PAGES = pages.PAGES | jobs.PAGES | accounts.PAGES
STATIC = {
    "charts.css": ("sluiceway.monitoring", "templates", "text/css"),
    "dashboard.css": (__package__, "static", "text/css"),
    "dashboard.js": (__package__, "static", "text/javascript"),
    "icon.svg": (__package__, "static", "image/svg+xml"),
}
TITLES = {
    400: "That cannot be done",
    403: "Not allowed",
    404: "Not found",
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
    site = Site(Dashboard(services, texts), Sessions(login), read_only)
    views = PAGES if read_only else PAGES | CONFIRMATIONS
    routes = [
        *(Route(path, site.signed_in(partial(site.show, view))) for path, view in views.items()),
        *(
            Route(path, site.signed_in(partial(site.act, action)), methods=["POST"])
            for path, action in ACTIONS.items()
        ),
        *(Route(f"/static/{name}", _static(name, *STATIC[name])) for name in STATIC),
        Route("/login", site.login, methods=["GET", "POST"]),
        Route("/logout", site.signed_in(site.logout), methods=["POST"]),
    ]
    handlers = dict.fromkeys((HTTPException, SluicewayError, RedisError), site.error)
    app = Starlette(routes=routes, exception_handlers=handlers)
    app.state.proxy = proxy
    return app


class Site:
    def __init__(self, dashboard: Dashboard, sessions: Sessions, read_only: bool) -> None:
        self._dashboard, self._sessions, self._read_only = dashboard, sessions, read_only
        self._jinja = _environment()

    def signed_in(self, handler: Handler) -> Callable[[Request], Awaitable[Response]]:
        """Let only a visitor with a session through, and a POST only with that session's token."""

        async def endpoint(request: Request) -> Response:
            here, is_post = security.address_of(request, without="token"), request.method == "POST"
            token = request.query_params.get("token")
            if token and self._sessions.login.is_token and not is_post:
                return await self._sessions.sign_in(request, token, here) or redirect("/login")
            if (session := self._sessions.of(request)) is None:
                return redirect(url("/login", next=None if is_post else here))
            if is_post:
                request.state.form = form = await security.read_form(request)
                if not security.is_same(form.get("csrf", ""), session.csrf):
                    raise HTTPException(403, "The form is out of date. Load its page again.")
            return await handler(request, session)

        return endpoint

    async def show(self, view: View, request: Request, session: Session) -> Response:
        def respond() -> Response:
            query = {name: value for name, value in request.query_params.items() if value}
            page = view(self._dashboard, query)
            if isinstance(page, Page):
                return self._render(request, page)
            page.headers.update(security.HEADERS)
            return page

        return await run_in_threadpool(respond)

    async def act(self, action: Action, request: Request, session: Session) -> Response:
        if self._read_only:
            raise HTTPException(403, "This dashboard was started with `--read-only`.")
        form = request.state.form
        fields = {name: text.strip() for name, text in form.items() if text.strip()}
        given = {name: fields[name] for name in fields.keys() - {"csrf", "next"}}
        given |= {name: value for name, value in request.query_params.items() if value}
        by = Actor(security.visitor(request), "dashboard")
        asked = (by.name, request.url.path, json.dumps(given, sort_keys=True))
        # Logged before it begins too, since a bulk action may be cut short.
        security.log.info("%s asks for %s %s", *asked)
        try:
            session.message = await run_in_threadpool(action, self._dashboard.services, given, by)
        finally:
            self._dashboard.memo.clear()
        security.log.info("%s did %s %s: %s", *asked, visible(session.message))
        return redirect(form.get("next", "/"))

    async def login(self, request: Request) -> Response:
        if request.method != "POST":
            context = {"next": request.query_params.get("next", "/"), "mistake": None}
            return self._render(request, Page("login.html", context))
        form = await security.read_form(request)
        then = form.get("next", "/")
        refusal = Page("login.html", {"next": then, "mistake": "That is not the password."}, 403)
        signed_in = await self._sessions.sign_in(request, form.get("password", ""), then)
        return signed_in or self._render(request, refusal)

    async def logout(self, request: Request, session: Session) -> Response:
        self._sessions.sign_out(session)
        return redirect("/login")

    async def error(self, request: Request, error: Exception) -> Response:
        match error:
            case HTTPException():
                status, detail = error.status_code, error.detail
            case RedisError():
                status, detail = 503, f"Redis is unavailable: {error}"
            case Unavailable() | ConfigError():
                status, detail = 503, str(error)
            case _:
                status, detail = 404 if isinstance(error, JobNotFound) else 400, str(error)
        back = security.own_path(getattr(request.state, "form", {}).get("next", "/"))
        context = {"title": TITLES.get(status, TITLES[400]), "detail": detail, "back": back}
        is_live = status == 503 and request.method == "GET"
        return self._render(request, Page("error.html", context, status, is_live))

    def _render(self, request: Request, page: Page) -> Response:
        message = None
        # A refresh may still be under way when a button is pressed, and must not take its message.
        if (session := self._sessions.of(request)) and "x-refresh" not in request.headers:
            message, session.message = session.message, None
        frame = {
            "session": session,
            "message": message,
            "read_only": self._read_only,
            "live": page.is_live,
            "here": security.address_of(request),
            "section": "/" + request.url.path.split("/")[1],
            "timezone": self._dashboard.services.settings.budget.timezone,
        }
        html = self._jinja.get_template(page.template).render(frame | page.context)
        return HTMLResponse(html, page.status, security.HEADERS)


def _environment() -> Environment:
    jinja = environment(__package__)
    jinja.globals.update(url=url, counted=counted, local_time=local_time)
    jinja.filters.update(
        brief=brief_duration,
        budget_bar=budget_bar,
        duration=duration,
        indented=_indented,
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


def _with_code(message: str) -> Markup:
    """Show a message's `commands` as code. It is escaped first."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(visible(message)))))
