"""Budgets and reports for API keys and end users. A penny job holds and costs $0.01."""

import csv
import io
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal

import pytest
import sqlalchemy
from alembic import command
from alembic.config import Config

from sluiceway import InvalidRequest, JobFailed
from sluiceway.features.retention import erasure
from sluiceway.money import reconciling
from sluiceway.tasks import app
from sluiceway.testing.simulator import Usage
from tests.support import ROOT
from tests.support.alerts import alert_inbox
from tests.support.api import Server, ServerThread, says
from tests.support.operator import await_state, report, sluiceway
from tests.support.stack import PENNY
from tests.support.waiting import wait_until

CHAT = "/v1/chat/completions"
DAY_S = 86_400
in_process = pytest.mark.in_process


@pytest.fixture(autouse=True)
def _pennies(stack):
    stack.sim.configure(usage=Usage(10, 1000))


def key_with(stack, account, **caps):
    """A new key's id, and its secret."""
    made = stack.client.create_key(account, **caps)
    return made.id, made.key


def outcome(client, **fields):
    try:
        return client.submit("Hello", cache=False, **fields).result(60).source
    except JobFailed as failure:
        return failure.message


def differences():
    services = app.services.open()
    return reconciling.reconcile(services.db, services.today())


@pytest.mark.slow
def test_fifty_callers_race_under_a_keys_a_users_and_an_accounts_budget(stack):
    stack.sim.configure(latency=0.3)
    accounts = {
        "shop": {"weekly_usd": 0.125, "each_user": {"daily_usd": 0.035}},
        "eng": {"weekly_usd": 0.065, "each_user": {"daily_usd": 0.035}},
    }
    client = stack.start(PENNY, budget={"accounts": accounts})
    stack.worker()
    dana_id, dana = key_with(stack, "shop", monthly_usd=0.045)
    shop, eng = (key_with(stack, account, monthly_usd=1)[1] for account in accounts)
    servers = [Server(stack), Server(stack)]
    # Every caller is under all three budgets, and for each group another of them is the tightest.
    groups = {
        "key": [(dana, f"user {n}") for n in range(16)],
        "user": [(shop, "ann")] * 17,
        "account": [(eng, f"user {n}") for n in range(17)],
    }
    callers = [(group, *caller) for group, own in groups.items() for caller in own]

    def call(number):
        group, key, user = callers[number]
        status, body = servers[number % 2].call(CHAT, says(f"{number}", user=user), key=key)
        return group, status, body.get("error", {}).get("message", "").partition(" has ")[0]

    with ThreadPoolExecutor(50) as pool:
        results = Counter(pool.map(call, range(50)))

    assert results == {
        ("key", 200, ""): 4,
        ("key", 429, "This key's monthly budget"): 12,
        ("user", 200, ""): 3,
        ("user", 429, "The end user's daily budget"): 14,
        ("account", 200, ""): 6,
        ("account", 429, "The account's weekly budget"): 11,
    }
    assert stack.sim.totals.calls == 13
    assert client.usage(api_key=dana_id).cost_usd == Decimal("0.04")
    assert client.usage(account="shop", user="ann").cost_usd == Decimal("0.03")


@in_process
@pytest.mark.on_both_databases
def test_each_user_has_an_allowance_and_those_with_no_name_share_one(stack):
    url, alerts = stack.enter_context(alert_inbox())
    budget = {"accounts": {"*": {"each_user": {"daily_usd": 0.015}}}}
    client = stack.start(PENNY, budget=budget, alerts_url=url)

    # The last two would share a scope if an account's slash were not escaped.
    for account, user in (("a", "ann"), ("b", "ann"), ("a", None), ("a", "b/c"), ("a/b", "c")):
        assert outcome(client, account=account, user=user) == "provider"
    assert "the budget user:a/ann (" in outcome(client, account="a", user="ann")
    assert "the budget user:a/ (" in outcome(client, account="a")

    wait_until(lambda: {each["scope"] for each in alerts} == {"user:a/ann", "user:a/"})
    assert client.budgets("a", user="ann")[-1].left_usd == Decimal("0.005")
    assert client.budgets("a", user="new")[-1].left_usd == Decimal("0.015")
    with pytest.raises(InvalidRequest, match="account"):
        client.budgets(user="ann")
    assert "user:" not in sluiceway("status", "--json").stdout

    assert differences() == {}
    stack.sql("UPDATE sluiceway_budgets SET spent = 0 WHERE scope = 'user:a%2Fb/c'")
    assert [key.scope for key in differences()] == ["user:a%2Fb/c"] * 3
    assert "the budget user:a%2Fb/c (" in outcome(client, account="a/b", user="c")


@pytest.mark.slow
@in_process
def test_a_job_waits_for_monday_when_its_week_is_spent(stack):
    client = stack.start(PENNY, budget={"when_spent": "wait"})
    client.set_budget("acme", weekly_usd=0.015)
    stack.advance((7 - datetime.fromtimestamp(stack.now(), UTC).weekday()) * DAY_S)
    assert outcome(client, account="acme") == "provider"

    stack.advance(6 * DAY_S)
    job = client.submit("On Sunday", account="acme")
    wait_until(lambda: (waiting := job.info().waiting) and waiting.reason == "budget")
    assert differences() == {}

    stack.advance(DAY_S)
    assert job.result(60).source == "provider"
    assert report("account", "acme")["week_usd"] == "0.01"


@in_process
def test_how_http_names_the_user_and_that_the_cache_ignores_the_name(stack):
    client = stack.start(PENNY, budget={"accounts": {"acme": {"each_user": {"daily_usd": 1}}}})
    key_id, key = key_with(stack, "acme", weekly_usd=2)
    server = ServerThread(stack, key=key)

    def user_of(path=CHAT, header=None, **more):
        headers = {"X-Sluiceway-User": header.encode()} if header else {}
        assert server.call(path, says("Hi", temperature=0, **more), headers=headers)[0] == 200
        newest = client.jobs(limit=1)[0].info()
        assert newest.api_key == key_id
        return newest.user

    assert user_of() is None
    assert user_of(user="ann") == "ann"
    assert user_of(user="ann", safety_identifier="bob") == "bob"
    assert user_of(user="ann", header="Zoë") == "Zoë"
    assert user_of(user="x" * 300) != user_of(user="x" * 301)
    assert stack.sim.totals.calls == 1
    messages = {"path": "/v1/messages", "max_tokens": 1000}
    assert user_of(**messages, metadata={"user_id": "cy"}) == "cy"
    assert user_of(**messages, metadata={"user_id": '{"session_id": "1"}'}) is None
    assert server.call(CHAT, says("Hi", user="a\0b"))[0] == 400

    for name in ("ann", "bob"):
        answer = server.sdk.responses.create(
            model="default", input="Hi", temperature=0, safety_identifier=name
        )
        assert answer.safety_identifier == name

    listed = server.call("/v1/budget", headers={"X-Sluiceway-User": "cy"})[1]["data"]
    scopes = ["account:acme", "account:acme", f"api_key:{key_id}", "user:acme/cy"]
    assert [each["scope"] for each in listed] == scopes
    with pytest.raises(InvalidRequest, match="api_key"):
        client.submit("Hi", api_key=key_id)


@in_process
@pytest.mark.on_both_databases
def test_spend_jobs_cancelling_and_erasing_go_by_key_and_by_user(stack):
    client = stack.start(PENNY, delete_after_days=1)
    key_id, key = key_with(stack, "acme")
    server = ServerThread(stack, key=key)
    for number, user in enumerate(("ann", "ann", "bob")):
        assert server.call(CHAT, says(f"{number}", user=user))[0] == 200
    assert outcome(client, account="acme") == "provider"

    sluiceway("pause", "--account", "acme")
    ann, bob = (client.submit("Later", account="acme", user=name) for name in ("ann", "bob"))
    assert report("cancel", "--user", "bob") == {"cancelled": 1}
    await_state(bob, "cancelled")
    assert ann.cancel()
    assert len(client.jobs(user="ann")) == len(report("jobs", "--api-key", key_id)) == 3
    assert report("erase", "--account", "acme", "--api-key", key_id, "--user", "ann")["erased"] == 2

    def calls():
        groups = client.usage(by=("api_key", "user"))
        filtered = (client.usage(user="ann").calls, report("usage", "--api-key", key_id)["calls"])
        return {names: usage.calls for names, usage in groups.items()}, filtered

    expected = ({(key_id, "ann"): 2, (key_id, "bob"): 1, (None, None): 1}, (2, 3))
    assert calls() == expected
    stack.advance(DAY_S + 60)

    def is_all_deleted():
        list(erasure.prune(app.services.open()))
        return not client.jobs()

    wait_until(is_all_deleted)
    assert calls() == expected
    assert differences() == {}


@pytest.mark.slow
@in_process
def test_a_users_name_stays_text(stack):
    names = ["'; DROP TABLE sluiceway_jobs; --", "<script>x</script>", "=1+1", "a\nERROR forged"]
    client = stack.start(PENNY, budget={"accounts": {"*": {"each_user": {"daily_usd": 0.01}}}})
    for name in names:
        assert outcome(client, user=name) == "provider"
        assert "\n" not in outcome(client, user=name)
        assert [each["user"] for each in report("jobs", "--user", name)] == [name] * 2

    def usage_as(form):
        return sluiceway("usage", "--by", "user", "--format", form).stdout

    assert {each["user"] for each in report("usage", "--by", "user")} == set(names)
    cells = {row["user"] for row in csv.DictReader(io.StringIO(usage_as("csv")))}
    assert cells == {names[0], names[1], "'=1+1", "a\\nERROR forged"}
    assert "&lt;script&gt;x" in usage_as("html") and "<script>" not in usage_as("html")
    for text in (usage_as("table"), stack.logs):
        assert "a\\nERROR forged" in text and "\nERROR forged" not in text


@pytest.mark.slow
@pytest.mark.on_both_databases
def test_an_upgrade_counts_earlier_spend_in_its_week_and_as_no_users(stack):
    today = datetime.now(UTC)
    day, week, month = f"{today:%F}", f"{today:%G-W%V}", f"{today:%Y-%m}"
    engine = sqlalchemy.create_engine(stack.database_url, poolclass=sqlalchemy.NullPool)
    config = Config()
    config.set_main_option("script_location", str(ROOT / "src/sluiceway/alembic"))
    with engine.begin() as config.attributes["connection"]:
        command.downgrade(config, "0014")
    for period in (day, month):
        row = "(scope, period, spent, held) VALUES ('account:a/b', :period, 7, 2)"
        stack.sql(f"INSERT INTO sluiceway_budgets {row}", period=period)

    sluiceway("migrate")

    counters = stack.sql("SELECT scope, period, spent, held FROM sluiceway_budgets")
    scopes, periods = ("account:a/b", "user:a%2Fb/"), (day, week, month)
    assert set(map(tuple, counters)) == {(s, p, 7, 2) for s in scopes for p in periods}
