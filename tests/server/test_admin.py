"""The admin API, and the same chores through `Client`, the commands and the dashboard."""

import asyncio
import csv
import getpass
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from urllib.parse import quote

import httpx2
import jsonschema
import pytest
from sqlalchemy import Engine, event
from sqlalchemy.exc import DBAPIError

from sluiceway import AsyncClient, InvalidRequest, Settings
from sluiceway.queue.services import Services
from sluiceway.server.app import create_app
from tests.support.api import ServerThread, new_key, says
from tests.support.operator import report, sluiceway, start_dashboard

pytestmark = [pytest.mark.in_process, pytest.mark.filterwarnings("ignore:The account")]

CHAT = "/v1/chat/completions"
LOCAL_USER = f"{getpass.getuser()}@{socket.gethostname()}"
AWKWARD_NAMES = [
    "x'); DROP TABLE sluiceway_api_keys; --",
    "<script>alert(1)</script>",
    '=HYPERLINK("a", "b")',
    "eng\n",
    "one\r\nERROR forged/é%2F[bold]\x1b[2J",
]


class Portal:
    """A program with an admin key. Each of its requests is held to the OpenAPI document."""

    def __init__(self, stack):
        self.server = ServerThread(stack)
        made = report("keys", "create", "--admin", "--name", "portal")
        self.id, self.key = made["id"], made["key"]
        self._web = stack.enter_context(
            httpx2.Client(base_url=self.server.url.removesuffix("/v1"), trust_env=False, timeout=60)
        )
        self.document = self.send("GET", "/admin/openapi.json").json()

    def send(self, method, path, key=None, **options):
        key = self.key if key is None else key
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return self._web.request(method, path, headers=headers, **options)

    def __call__(self, method, route, target="", status=200, **given):
        path = re.sub(r"\{\w+\}", lambda _: quote(target, safe=""), route)
        where = "params" if method == "GET" else "json"
        reply = self.send(method, f"/admin/{path}", **{where: given or None})
        assert reply.status_code == status, reply.text
        operation = self.document["paths"][f"/admin/{route}"][method.lower()]
        self._check(reply.json(), operation["responses"]["200" if status == 200 else "default"])
        if status == 200 and method == "GET":
            assert given.keys() <= {each["name"] for each in operation["parameters"]}
        elif status == 200 and given:
            self._check(given, operation["requestBody"])
        return reply.json()

    def status_with(self, key):
        return self.send("GET", "/v1/models", key).status_code

    def _check(self, value, described):
        schema = described["content"]["application/json"]["schema"]
        jsonschema.Draft202012Validator(schema | self.document).validate(value)


@pytest.fixture
def portal(stack, monkeypatch):
    monkeypatch.setattr("sluiceway.server.backend.KEY_CACHE_S", 0)  # It goes by the real time.
    return Portal(stack)


def history(*filters):
    """Oldest first."""
    fields = ("actor", "via", "action", "subject", "details")
    return [tuple(map(each.get, fields)) for each in reversed(report("changes", *filters))]


def test_who_may_use_each_route(stack, portal):
    stack.worker()
    client, target = stack.client, stack.client.create_key("acme")
    keys = {"no": "", "unknown": "sw-" + "0" * 64, "admin": portal.key, "caller": new_key()}
    for kind, options in {"admin": {"admin": True}, "caller": {"account": "acme"}}.items():
        keys[f"revoked {kind}"] = client.create_key(**options).key
        client.revoke_key(keys[f"revoked {kind}"])
        keys[f"replaced {kind}"] = client.create_key(**options).key
        client.rotate_key(keys[f"replaced {kind}"])
        keys[f"in grace {kind}"] = client.create_key(**options).key
        client.rotate_key(keys[f"in grace {kind}"], "1h")
        keys[f"expired {kind}"] = client.create_key(**options, expires="1m").key
    stack.advance(61)
    with closing(Services(Settings())) as services:
        routes = create_app(services)._app.routes
    asked = [
        (method, route.path_format.format(id=target.id, name="acme", model="default"))
        for route in routes
        for method in route.methods - {"HEAD"}
        if route.path != "/healthz"
    ]
    for_admins = [each for each in asked if each[1].startswith("/admin/")]
    assert len(for_admins) == sum(map(len, portal.document["paths"].values())) >= 12
    before = history()

    for kind, key in keys.items():
        state, _, role = kind.rpartition(" ")
        is_usable = role in ("admin", "caller") and state in ("", "in grace")
        for method, path in asked:
            if not is_usable or (role == "admin") != path.startswith("/admin/"):
                body = says("Hi") | {"account": "acme"} if method != "GET" else None
                status = portal.send(method, path, key, json=body).status_code
                assert status == (403 if is_usable else 401), (kind, method, path)
    assert history() == before and client.jobs() == []

    for kind in ("admin", "caller", "in grace admin", "in grace caller"):
        for method, path in asked:
            if kind.endswith("admin") == path.startswith("/admin/"):
                status = portal.send(method, path, keys[kind]).status_code
                assert status in (200, 400, 404), (kind, method, path)


@pytest.mark.on_both_databases
def test_a_rotated_key_keeps_its_id_budget_and_history(stack, portal):
    stack.worker()
    made = portal("POST", "keys", account="eng", name="dana", monthly_usd=50, routes=["default"])
    key_id, first = made["id"], made["key"]
    assert portal.send("POST", CHAT, first, json=says("One")).status_code == 200

    second = portal("POST", "keys/{id}/rotate", key_id, grace="1h")
    assert [second[name] for name in ("id", "monthly_usd", "routes")] == [key_id, "50", ["default"]]
    third = portal("POST", "keys/{id}/rotate", key_id, grace=7200)["key"]  # As a retry would.
    secrets = (first, second["key"], third)
    for number, secret in enumerate(secrets):
        assert portal.send("POST", CHAT, secret, json=says(f"{number}")).status_code == 200
    (spent,) = portal("GET", "usage", by="api_key,account", since="1h")
    assert (spent["api_key"], spent["account"], spent["calls"]) == (key_id, "eng", 4)
    assert portal("GET", "usage", api_key=key_id) == report("usage")

    assert portal("PATCH", "keys/{id}", key_id, monthly_usd=spent["cost_usd"])["name"] == "dana"
    for secret in secrets:
        refusal = portal.send("POST", CHAT, secret, json=says("Over")).json()["error"]
        assert refusal["code"] == "insufficient_quota"

    stack.advance(3601)
    assert list(map(portal.status_with, secrets)) == [401, 200, 200]
    fourth = portal("POST", "keys/{id}/rotate", key_id)
    assert fourth["grace_ends_at"] is None
    assert list(map(portal.status_with, (*secrets, fourth["key"]))) == [401, 401, 401, 200]

    fifth = stack.client.rotate_key(key_id, timedelta(hours=1)).key
    assert report("keys", "revoke", first)["id"] == key_id
    assert list(map(portal.status_with, (fourth["key"], fifth))) == [401, 401]
    portal("POST", "keys/{id}/rotate", key_id, status=400)
    portal("PATCH", "keys/{id}", key_id, status=400, expires="never")
    actions = [each[2] for each in history("--subject", f"api_key:{key_id}")]
    assert actions == ["create", "rotate", "rotate", "update", "rotate", "rotate", "revoke"]


@pytest.mark.slow
def test_rotations_that_race_lose_no_secret(stack, portal):
    made = stack.client.create_key("eng")
    with ThreadPoolExecutor(8) as pool:
        rotated = list(pool.map(lambda _: stack.client.rotate_key(made.id, "1h"), range(8)))
    assert {portal.status_with(each.key) for each in (made, *rotated)} == {200}
    stack.advance(3601)
    assert [portal.status_with(each.key) for each in (made, *rotated)].count(200) == 1


def test_a_revoked_admin_key_stops_at_once(stack):
    portal = Portal(stack)
    assert portal("DELETE", "keys/{id}", portal.id)["state"] == "revoked"
    portal("POST", "keys", status=401, admin=True)


def test_every_way_in_makes_the_same_key_and_names_its_actor(stack, portal):
    options = {"name": "dana", "routes": "main", "max_priority": "low", "weekly_usd": "0.1"}
    update = {"routes": "*", "weekly_usd": "unlimited", "daily_usd": "0", "expires": "2099-01-01"}

    def flags(values):
        return [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]

    by_api = portal("POST", "keys", account="eng", **options | {"routes": ["main"]})["id"]
    portal("PATCH", "keys/{id}", by_api, **update | {"routes": ["*"]})
    portal("POST", "keys/{id}/rotate", by_api, grace="1m")
    portal("DELETE", "keys/{id}", by_api)

    by_command = report("keys", "create", "--account", "eng", *flags(options))["id"]
    assert "$0.00 a day" in sluiceway("keys", "update", by_command, *flags(update)).stdout
    assert sluiceway("keys", "rotate", by_command, "--grace", "1m").stdout.startswith("sw-")
    for _ in range(2):
        sluiceway("keys", "revoke", by_command)

    by_client = stack.client.create_key("eng", **options).id
    assert stack.client.update_key(by_client, **update).daily_usd == Decimal(0)
    stack.client.rotate_key(by_client, grace=60)
    stack.client.revoke_key(by_client)

    async def on_a_loop():
        async with AsyncClient() as client:
            made = await client.create_key(account="eng", **options)
            await client.update_key(made.id, **update)
            await client.rotate_key(made.id, "60s")
            await client.revoke_key(made.id)
            return made.id, await client.keys("eng")

    by_async, listed = asyncio.run(on_a_loop())

    assert listed == stack.client.keys("eng") and len(listed) == 4
    assert portal("GET", "keys", account="eng") == report("keys", "list", "--account", "eng")
    own = {"id", "created_at", "revoked_at"}
    assert len({key.model_dump_json(exclude=own) for key in listed}) == 1
    ends = "2099-01-01T00:00:00Z"
    steps = [
        ("create", options | {"account": "eng", "routes": ["main"]}),
        ("update", {"routes": None, "weekly_usd": None, "daily_usd": "0", "expires_at": ends}),
        ("rotate", {"grace_s": 60}),
        ("revoke", {}),
    ]
    for key_id, *who in [
        (by_api, portal.id, "api"),
        (by_command, LOCAL_USER, "command"),
        (by_client, LOCAL_USER, "client"),
        (by_async, LOCAL_USER, "client"),
    ]:
        subject = f"api_key:{key_id}"
        assert history("--subject", subject) == [(*who, did, subject, to) for did, to in steps]


@pytest.mark.slow
def test_budgets_limits_and_pauses_are_in_the_history(stack, portal):
    start = len(history())
    shown = portal("PATCH", "accounts/{name}", "eng", monthly_usd=9.1, max_depth=5, paused=True)
    assert (shown["monthly_usd"], shown["max_depth"], shown["paused"]) == ("9.1", 5, True)
    assert shown == portal("GET", "accounts/{name}", "eng") == report("account", "eng")
    assert portal("GET", "accounts") == report("account")
    assert portal("POST", "accounts/{name}/reset", "eng")["max_depth"] is None
    sluiceway("resume", "--account", "eng")
    sluiceway("pause", "main", "--failover")
    sluiceway("account", "eng", "--weight", 2)
    stack.advance(86_400)
    stack.client.set_budget(daily_usd=20)

    assert history()[start:] == [
        (portal.id, "api", "pause", "account:eng", {}),
        (portal.id, "api", "update", "account:eng", {"monthly_usd": "9.1", "max_depth": 5}),
        (portal.id, "api", "reset", "account:eng", {}),
        (LOCAL_USER, "command", "resume", "account:eng", {}),
        (LOCAL_USER, "command", "pause", "provider:main", {"failover": True}),
        (LOCAL_USER, "command", "update", "account:eng", {"weight": 2}),
        (LOCAL_USER, "client", "update", "overall", {"daily_usd": "20"}),
    ]
    last, earlier = portal("GET", "changes", limit=2)
    assert last["at"][:10] == f"{datetime.fromtimestamp(stack.now(), UTC):%F}" != earlier["at"][:10]
    assert portal("GET", "changes", before=last["id"], limit=1) == [earlier]
    assert len(portal("GET", "changes", actor=portal.id)) == 3


@pytest.mark.slow
def test_a_change_that_cannot_be_recorded_is_not_made(stack):
    client = stack.client
    key = client.create_key("eng")
    stack.sql("ALTER TABLE sluiceway_changes ADD CHECK (false) NOT VALID")
    tables = ("sluiceway_api_keys", "sluiceway_old_secrets", "sluiceway_overrides")
    before = [stack.sql(f"SELECT * FROM {table}") for table in tables]
    for change in (
        lambda: client.create_key("eng"),
        lambda: client.update_key(key.id, name="new", daily_usd=1),
        lambda: client.rotate_key(key.id),
        lambda: client.revoke_key(key.id),
        lambda: client.set_budget("eng", daily_usd=1),
        lambda: client.set_limits("eng", weight=2),
        lambda: sluiceway("pause", "main"),
    ):
        with pytest.raises(DBAPIError):
            change()
    assert [stack.sql(f"SELECT * FROM {table}") for table in tables] == before


def test_bad_input_is_named_and_changes_nothing(stack, portal):
    key_id = portal("POST", "keys", account="eng")["id"]
    before = history(), report("keys", "list")
    for method, route, target, given, words in [
        ("POST", "keys", "", {}, "account: name one"),
        ("POST", "keys", "", {"account": "a\0"}, "account"),
        ("POST", "keys", "", {"account": "a", "montly_usd": 5}, "did you mean `monthly_usd`"),
        ("POST", "keys", "", {"account": "a", "daily_usd": -1}, "daily_usd"),
        ("POST", "keys", "", {"account": "a", "daily_usd": True}, "daily_usd"),
        ("POST", "keys", "", {"account": "a", "routes": []}, "at least one"),
        ("POST", "keys", "", {"account": "a", "expires": 5}, "30d"),
        ("POST", "keys", "", {"account": "a", "admin": True}, "an admin key has none"),
        ("POST", "keys", "", {"admin": "yes"}, "admin"),
        ("PATCH", "keys/{id}", key_id, {"admin": True}, "unknown option"),
        ("PATCH", "keys/{id}", key_id, {"account": "other"}, "unknown option"),
        ("PATCH", "keys/{id}", key_id, {"daily_usd": None}, "at least one"),
        ("PATCH", "keys/{id}", key_id, {"daily_usd": 1, "routes": ["mian"]}, "`main`"),
        ("PATCH", "keys/{id}", portal.id, {"daily_usd": 1}, "an admin key has none"),
        ("POST", "keys/{id}/rotate", key_id, {"grace": -1}, "grace"),
        ("POST", "keys/{id}/rotate", key_id, {"grace": "91d"}, "90d"),
        ("DELETE", "keys/{id}", key_id, {"dry_run": True}, "no options"),
        ("PATCH", "accounts/{name}", "eng", {"paused": True, "weight": 0}, "weight"),
        ("PATCH", "accounts/{name}", "eng", {"paused": "no"}, "true or false"),
        ("PATCH", "accounts/{name}", "eng", {"total_usd": 1}, "unknown option"),
        ("PATCH", "accounts/{name}", "*", {"weight": 2}, "name one account"),
        ("GET", "accounts/{name}", "a\0", {}, "account"),
        ("GET", "usage", "", {"by": "colour"}, "api_key"),
        ("GET", "usage", "", {"since": "soon"}, "since"),
        ("GET", "usage", "", {"acount": "eng"}, "did you mean `account`"),
        ("GET", "changes", "", {"limit": 0}, "limit"),
    ]:
        assert words in portal(method, route, target, 400, **given)["error"]["message"], given
    for body in (b"[]", b"{", b'{"account": "\\ud800"}', b'{"account": "a", "daily_usd": NaN}'):
        assert portal.send("POST", "/admin/keys", content=body).status_code == 400
    assert portal.send("POST", "/admin/keys", content=b" " * 70_000).status_code == 413
    assert portal.send("POST", f"/admin/keys/{key_id}/rotate?grace=1h").status_code == 400
    assert portal.send("GET", "/admin/usage?by=day&by=user").status_code == 400
    for missing in ("key_000000000000", "a\0"):
        portal("DELETE", "keys/{id}", missing, 404)
    assert (history(), report("keys", "list")) == before


def test_a_key_for_an_unknown_account_without_a_budget_gives_a_warning(stack):
    stack.configure(accounts={"listed": {"weight": 2}})
    client = stack.client
    client.submit("Hi", account="busy")
    client.set_budget("funded", daily_usd=5)
    client.set_limits("limited", max_depth=5)
    for account in ("listed", "busy", "funded", "limited"):
        assert client.create_key(account).warning is None

    with pytest.warns(UserWarning, match="'egn' has never been used and has no budget"):
        client.revoke_key(client.create_key("egn", monthly_usd=5).id)
    assert "Warning: The account 'egn'" in sluiceway("keys", "create", "--account", "egn").stderr
    assert client.create_key("egn").warning is None
    assert "'other'" in Portal(stack)("POST", "keys", account="other")["warning"]

    stack.configure(budget={"accounts": {"*": {"daily_usd": 1}}})
    assert stack.client.create_key("anyone").warning is None


def test_names_stay_text(stack, portal):
    stack.worker()
    for name in AWKWARD_NAMES:
        made = portal("POST", "keys", account=name, name=name)
        assert portal.send("POST", CHAT, made["key"], json=says("Hi")).status_code == 200
        assert portal("PATCH", "accounts/{name}", name, weight=3)["account"] == name
        portal("PATCH", "accounts/{name}", name, 400, weight=0)
        (key,) = portal("GET", "keys", account=name)
        assert key["name"] == key["account"] == stack.client.keys(name)[0].name == name
        assert portal("GET", "usage", by="account", account=name)[0]["account"] == name
        assert len(portal("GET", "changes", subject=f"account:{name}")) == 1
        assert (
            portal("GET", "changes", subject=f"api_key:{key['id']}")[0]["details"]["name"] == name
        )
    assert portal("GET", "accounts/{name}", "eng")["weight"] == 1

    for command in (("keys", "list"), ("changes",)):
        table = sluiceway(*command).stdout
        assert len(table.splitlines()) == 1 + len(report(*command))
        assert "\x1b" not in table and "[bold]" in table and AWKWARD_NAMES[0] in table
    sheet = sluiceway("usage", "--by", "account", "--format", "csv").stdout
    assert f"'{AWKWARD_NAMES[2]}" in [row[0] for row in csv.reader(sheet.splitlines())]
    assert "<script>" not in sluiceway("usage", "--by", "account", "--format", "html").stdout
    assert "\nERROR forged" not in stack.logs


def test_no_secret_reaches_sql_the_log_or_the_history(stack, portal):
    sent = []

    def note(connection, cursor, statement, parameters, *unused):
        sent.append(f"{statement} {parameters}")

    event.listen(Engine, "before_cursor_execute", note)
    stack.callback(event.remove, Engine, "before_cursor_execute", note)
    made = stack.client.create_key("eng")
    rotated = portal("POST", "keys/{id}/rotate", made.key, grace="1h")
    # A secret in the wrong place is still a secret.
    portal("POST", "keys", status=400, account=made.key)
    portal("PATCH", "keys/{id}", made.key, 400, name=f"was {made.key}")
    portal("PATCH", "accounts/{name}", made.key, 400, weight=2)
    portal("DELETE", "keys/{id}", f"Bearer{made.key}", 404)
    with pytest.raises(InvalidRequest) as refused:
        stack.client.update_key(made.id, expires=made.key)
    portal("DELETE", "keys/{id}", rotated["key"])

    tables = ("sluiceway_api_keys", "sluiceway_old_secrets", "sluiceway_changes")
    stored = [stack.sql(f"SELECT * FROM {table}") for table in tables]
    shown = json.dumps([portal("GET", "keys"), portal("GET", "changes")])
    assert made.id in str(sent) and "Refused PATCH /admin/keys/sw-..." in stack.logs
    for secret in (made.key, rotated["key"], portal.key):
        for place in (sent, stored, shown, stack.logs, repr(made), refused.value):
            assert secret[3:] not in str(place)
    assert portal.send("GET", "/admin/keys").headers["cache-control"] == "no-store"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("proxy", "actor"), [("127.0.0.0/8", "<b>ann</b>@example.com"), ("192.0.2.1", "127.0.0.1")]
)
def test_the_dashboard_names_its_visitor_as_a_trusted_proxy_does(stack, proxy, actor):
    _, link = start_dashboard(stack, "--user-header", "X-Email", "--trusted-proxy", proxy)
    headers = [("X-Email", "forged"), ("X-Email", "<b>ann</b>@example.com")]
    with httpx2.Client(base_url=link.partition("/?")[0], trust_env=False, headers=headers) as web:
        if actor == "127.0.0.1":  # The header signs nobody in from this address.
            assert web.get("/").headers["location"].startswith("/login")
            web.get(link)
        csrf = re.search(r'name="csrf" value="(.*?)"', web.get("/").text)[1]
        steps = [
            ("/budget", {"daily_usd": "7"}, "update", "overall"),
            ("/budget?name=eng", {"daily_usd": "5"}, "update", "account:eng"),
            ("/budget?name=eng", {"max_depth": "5"}, "update", "account:eng"),
            ("/accounts/pause?name=eng", {}, "pause", "account:eng"),
            ("/accounts/resume?name=eng", {}, "resume", "account:eng"),
            ("/accounts/reset?name=eng", {}, "reset", "account:eng"),
            ("/providers/pause?name=main", {}, "pause", "provider:main"),
            ("/providers/resume?name=main", {}, "resume", "provider:main"),
        ]
        for path, form, *_ in steps:
            assert web.post(path, data=form | {"csrf": csrf}).status_code == 303
    assert [each[:4] for each in history()] == [(actor, "dashboard", *step[2:]) for step in steps]
    assert "together" in sluiceway("dashboard", "--user-header", "X-Email", exit_code=2).stderr
