"""The dashboard's login, its defence against forged requests, and its answers to bad input."""

import re

import httpx2
import pytest
from sqlalchemy import Engine, event

from sluiceway.dashboard import Login
from sluiceway.dashboard.app import ACTIONS, CONFIRMATIONS, PAGES
from tests.support.browser import serve_dashboard
from tests.support.operator import listening_on, report, sluiceway, start_dashboard


@pytest.fixture(scope="module")
def dashboard(shared_stack):
    return start_dashboard(shared_stack)


def visitor(link, signs_in=True):
    web = httpx2.Client(base_url=link.partition("/?")[0], trust_env=False, timeout=30)
    if signs_in:
        page = web.get(link, follow_redirects=True)
        assert "token" not in str(page.url)
        web.csrf = re.search(r'name="csrf" value="(.*?)"', page.text)[1]
    return web


def is_paused():
    return report("status")["providers"]["main"]["paused"]


def test_nothing_shows_or_acts_without_a_login(dashboard):
    process, link = dashboard
    web = visitor(link, signs_in=False)

    answers = [web.get(path) for path in (*PAGES, *CONFIRMATIONS, "/?token=wrong")]
    answers += [web.post(path, params={"name": "main"}) for path in ACTIONS]

    assert {(each.status_code, each.text) for each in answers} == {(303, "")}
    assert all(each.headers["location"].startswith("/login") for each in answers)
    assert not is_paused() and not web.cookies
    assert {host for host, _ in listening_on(process.pid)} == {"127.0.0.1"}


def test_an_action_needs_a_post_from_our_own_page(dashboard):
    web, other = visitor(dashboard[1]), visitor(dashboard[1])
    pause = "/providers/pause?name=main"

    assert web.get(f"{pause}&csrf={web.csrf}").status_code == 405
    for form in ({}, {"csrf": "é"}, {"csrf": other.csrf}):
        assert web.post(pause, data=form).status_code == 403
    from_elsewhere = {"Sec-Fetch-Site": "same-site"}
    assert web.post(pause, data={"csrf": web.csrf}, headers=from_elsewhere).status_code == 403
    assert web.post(pause, data={"csrf": web.csrf, "more": "x" * 20_000}).status_code == 413
    assert not is_paused()

    for elsewhere in ("//example.invalid", "/\\example.invalid", "/\t/example.invalid", "http:x"):
        answer = web.post("/providers/resume?name=main", data={"csrf": web.csrf, "next": elsewhere})
        assert answer.headers["location"] == "/"


def test_the_cookie_and_the_policy_are_strict_and_signing_out_ends_the_session(dashboard):
    link = dashboard[1]
    behind_tls = visitor(link, signs_in=False).get(link, headers={"X-Forwarded-Proto": "https"})
    assert re.search("HttpOnly.*SameSite=lax.*Secure", behind_tls.headers["set-cookie"])
    web = visitor(link)
    for path in ("/", "/login", "/spend.csv", "/nowhere"):
        policy = web.get(path).headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy

    copied = dict(web.cookies)
    assert web.post("/logout", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    assert web.get("/").status_code == 200

    web.post("/logout")

    assert not web.cookies
    web.cookies.update(copied)
    assert web.get("/").status_code == 303


def test_a_stranger_who_signs_out_learns_nothing_that_is_made_from_the_password(shared_stack):
    site = serve_dashboard(shared_stack, Login("a password to guess", is_token=False))

    answer = visitor(site.url, signs_in=False).post("/logout")

    assert (answer.status_code, answer.headers.get("set-cookie")) == (303, None)


def test_the_password_alone_cannot_forge_a_cookie(shared_stack, monkeypatch, tmp_path):
    """If it could, forged cookies would be a way to guess at any speed."""
    login = Login("a password to guess", is_token=False)
    site = serve_dashboard(shared_stack, login)
    monkeypatch.setenv("SLUICEWAY_DATABASE_URL", f"sqlite:///{tmp_path}/own.db")
    sluiceway("migrate")
    forger = visitor(serve_dashboard(shared_stack, login).url, signs_in=False)

    forger.post("/login", data={"password": login.secret})

    assert forger.get("/").status_code == 200
    assert forger.get(f"{site.url}/").status_code == 303


def test_a_pasted_secret_finds_its_key_and_never_reaches_sql(shared_stack):
    made, site = report("keys", "create", "--account", "leaky"), serve_dashboard(shared_stack)
    web, sent = visitor(site.login.link(site.url)), []

    def note(connection, cursor, statement, parameters, *unused):
        sent.append(str(parameters))

    event.listen(Engine, "before_cursor_execute", note)
    try:
        found = web.get("/keys", params={"search": made["key"]})
        for path in ("/jobs?api_key=", "/spend?account=", "/history?subject=key:"):
            web.get(path + made["key"])
    finally:
        event.remove(Engine, "before_cursor_execute", note)

    assert sent and made["key"] not in "".join(sent)
    assert f"/keys/one?id={made['id']}" in found.text


def test_read_only_refuses_every_action(shared_stack):
    web = visitor(start_dashboard(shared_stack, "--read-only")[1])
    for path in ACTIONS:
        answer = web.post(path, params={"name": "main"}, data={"csrf": web.csrf})
        assert (answer.status_code, "--read-only" in answer.text) == (403, True)
    assert not is_paused()


def test_bad_input_is_named_and_touches_no_job(dashboard, shared_stack):
    job, web = shared_stack.client.submit("Hello"), visitor(dashboard[1])
    mistakes = {
        "/jobs?since=last+night": "Write it like",
        "/jobs?since=1h&until=2h": "earlier",
        "/jobs?state=asleep": "Input should be",
        "/jobs?account=%00": 'aria-invalid="true"',
        "/jobs?account=%00+&run=+%00": 'aria-invalid="true"',
        "/jobs?id=%00": "not valid text",
        "/jobs?until=9999-12-31": "Write it like",
        "/keys/one?id=%00": "no such key",
        "/history?actor=%00": 'aria-invalid="true"',
        "/jobs?before=nobody": "No job has the id",
        "/jobs/one?id=%00": "No job has the id",
        "/jobs/cancel?acount=acme": "is not a filter",
        "/accounts/one": "account: ",
        "/accounts/one?name=%00": "account: ",
        "/spend?by=colour": "by: must be one of",
        "/spend.csv?until=soon": "until: ",
    }
    for path, message in mistakes.items():
        answer = web.get(path)
        assert (answer.status_code in (400, 404), message in answer.text) == (True, True), path
    refused = ("/jobs/cancel", "/jobs/cancel?acount=acme", "/budget?daily_usd=-1", "/keys/create")
    refused += ("/jobs/cancel?quote=%00", "/jobs/retry?quote=0123", f"/jobs/retry?id={job.id}")
    for path in (*refused, "/providers/pause?name=mian", "/accounts/pause"):
        assert web.post(path, data={"csrf": web.csrf}).status_code == 400, path

    assert job.status() in ("queued", "waiting")
    assert "Traceback" not in dashboard[0].log


def test_a_short_password_is_refused(shared_stack):
    ran = shared_stack.command("dashboard", "--port", 0, SLUICEWAY_DASHBOARD_PASSWORD="secret")
    assert (ran.returncode, "at least 12 characters" in ran.stderr) == (2, True)
