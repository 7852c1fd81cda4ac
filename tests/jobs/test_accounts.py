"""Accounts' limits, budgets and bills, through the client and the commands.

A penny job holds $0.01. Each test has accounts of its own on one shared worker.
"""

import asyncio
import csv
import io
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from sluiceway import AsyncClient, InvalidRequest, JobFailed, QueueFull, Settings
from sluiceway.tasks import generate
from sluiceway.testing.simulator import Answer, Usage
from tests.support.alerts import alert_inbox
from tests.support.operator import await_state, report, sluiceway
from tests.support.stack import PENNY
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process


@pytest.fixture(scope="module")
def stack(shared_stack):
    stack = shared_stack
    url, stack.alerts = stack.enter_context(alert_inbox())
    stack.sim.configure(usage=Usage(10, 1000))
    stack.sim.on("unmetered", "no_usage")
    stack.sim.on("thoughtful", Answer(usage=Usage(10, 100, cached_tokens=4, reasoning_tokens=70)))
    stack.start(
        providers={"main": stack.provider(**PENNY), "other": stack.provider(**PENNY, model="big")},
        accounts={"shallow": {"max_depth": 2}, "filed": {"weight": 2, "max_concurrency": 9}},
        budget={"when_spent": "wait", "accounts": {"filed": {"daily_usd": 3}}},
        alerts_url=url,
    )
    return stack


def later(account):
    """A job that waits for the whole test."""
    return generate.apply_async(["Hello"], {"account": account}, countdown=600)


def ask(stack, account, prompt="Hello", **fields):
    return stack.client.submit(prompt, account=account, cache=False, **fields)


def alerts_of(stack, account):
    return [each["event"] for each in stack.alerts if each["scope"] == f"account:{account}"]


def test_past_its_max_depth_only_that_account_is_refused(stack):
    first, _ = later("shallow"), later("shallow")

    with pytest.raises(QueueFull, match="'shallow' is at its max_depth of 2"):
        later("shallow")
    with pytest.raises(QueueFull, match="shallow"):
        stack.client.map({"a": {"prompt": "x", "account": "shallow"}, "b": "y"}, run="mixed")
    assert stack.client.jobs(run="mixed") == []
    assert ask(stack, "deep").result(20).source == "provider"

    first.revoke()
    later("shallow")
    stack.client.set_limits("shallow", max_depth="unlimited")
    later("shallow")
    stack.client.reset_account("shallow")
    with pytest.raises(QueueFull):
        later("shallow")


def test_racing_submitters_stop_at_a_stored_max_depth(stack):
    stack.client.set_limits("racer", max_depth=5)

    with ThreadPoolExecutor(4) as pool:
        tries = [pool.submit(later, "racer") for _ in range(20)]

    assert sum(each.exception() is None for each in tries) == 5
    assert {type(each.exception()) for each in tries} == {type(None), QueueFull}


def test_the_command_sets_shows_and_resets_an_account(stack):
    def limits(*options):
        shown = report("account", "filed", *options)
        return [shown[name] for name in ("weight", "max_concurrency", "max_depth", "daily_usd")]

    assert limits() == [2, 9, None, "3"]
    assert limits("--weight", "0.5", "--max-depth", 7, "--daily-usd", "1.50") == [0.5, 9, 7, "1.5"]
    assert limits("--max-concurrency", "unlimited") == [0.5, None, 7, "1.5"]
    assert "$0.00 of $1.50" in sluiceway("account", "filed").stdout
    assert limits("--reset") == [2, 9, None, "3"]


def test_the_list_of_accounts_leads_with_the_longest_backlog(stack):
    for _ in range(30):
        later("[bold]flood")
    ask(stack, "spender").result(20)
    sluiceway("pause", "--account", "[bold]flood")

    listed = {each["account"]: each for each in report("account")}

    assert next(iter(listed)) == "[bold]flood"
    assert (listed["[bold]flood"]["waiting"], listed["[bold]flood"]["paused"]) == (30, True)
    assert (listed["spender"]["waiting"], listed["spender"]["today_usd"]) == (0, "0.01")
    assert sluiceway("account").stdout.splitlines()[1].split()[:2] == ["[bold]flood", "30"]
    sluiceway("resume", "--account", "[bold]flood")
    assert not report("account", "[bold]flood")["paused"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("weight", 0),
        ("weight", float("nan")),
        ("weight", "unlimited"),
        ("max_concurrency", 1.5),
        ("max_concurrency", True),
        ("max_depth", -1),
    ],
)
def test_a_bad_limit_is_refused_by_name_and_changes_nothing(stack, name, value):
    before = report("account", "careful")
    with pytest.raises(InvalidRequest, match=f"^{name}: must be"):
        stack.client.set_limits("careful", **{"weight": 5, "max_depth": 5, name: value})
    option = f"--{name.replace('_', '-')}={value}"
    assert name in sluiceway("account", "careful", "--daily-usd", 1, option, exit_code=2).stderr
    assert report("account", "careful") == before


@pytest.mark.parametrize("account", ["", "*", "x" * 256, "a\0b", None, 7])
def test_a_bad_account_name_is_refused(stack, account):
    with pytest.raises(InvalidRequest, match=r"^account: "):
        stack.client.set_limits(account, weight=2)
    with pytest.raises(InvalidRequest, match=r"^account: "):
        stack.client.reset_account(account)


def test_pause_names_failover_and_stores_it(stack):
    assert "--failover" in sluiceway("pause", "main").stdout
    assert report("pause", "main", "--failover") == {
        "provider": "main",
        "paused": True,
        "failover": True,
    }
    sluiceway("resume", "main")
    assert "--failover" not in sluiceway("pause", "other").stdout  # Nothing comes after it.
    sluiceway("resume", "other")
    for wrong in ([], ["main", "--account", "a"], ["--account", "a", "--failover"]):
        sluiceway("pause", *wrong, exit_code=2)


def test_budgets_lists_what_applies_also_to_an_app_without_the_file(stack, monkeypatch):
    stack.client.set_budget("filed", monthly_usd=20)
    ask(stack, "filed").result(20)
    ask(stack, "filed", "unmetered").result(20)

    async def from_a_web_app():
        urls = Settings(redis_url=stack.redis_url, database_url=stack.database_url)
        async with AsyncClient(urls) as client:
            return await client.budgets(account="filed")

    overall, day, month = found = stack.client.budgets(account="filed")
    assert (overall.scope, day.scope, month.period) == ("overall", "account:filed", day.period[:7])
    assert (day.limit_usd, day.left_usd, month.left_usd) == (3, Decimal("2.98"), Decimal("19.98"))
    assert (day.cost_usd, day.uncertain_usd, day.held_usd) == (Decimal("0.01"), Decimal("0.01"), 0)
    assert stack.client.budgets() == [overall]
    monkeypatch.delenv("SLUICEWAY_CONFIG")
    assert asyncio.run(from_a_web_app()) == found


def test_usage_by_several_groupings(stack):
    for account, route in (("=a", "main"), ("=a", "other"), ("=a", "other"), ("b", "main")):
        stack.client.submit("thoughtful", account=account, route=route, run="mix").result(20)

    groups = stack.client.usage(by=("account", "model"), run="mix")

    assert list(groups) == [("=a", "big"), ("=a", "sim"), ("b", "sim")]
    big = groups["=a", "big"]
    assert (big.calls, big.cached_tokens, big.reasoning_tokens) == (1, 4, 70)
    assert big.saved_usd == big.cost_usd == Decimal("0.001")
    [(day, entity)] = stack.client.usage(by=["day", "entity"], run="mix")
    assert (day, entity) == (stack.client.budgets()[0].period, None)
    with pytest.raises(InvalidRequest, match=r"^by: "):
        stack.client.usage(by=("account", "colour"))

    listed = report("usage", "--run", "mix", "--by", "account,model")
    assert {(each["account"], each["model"]) for each in listed} == set(groups)
    assert listed == report("usage", "--run", "mix", "--by", "account", "--by", "model")
    options = ("usage", "--run", "mix", "--by", "account, model")
    row = next(csv.DictReader(io.StringIO(sluiceway(*options, "--format", "csv").stdout)))
    assert (row["account"], row["model"], row["reasoning_tokens"]) == ("'=a", "big", "70")
    assert sluiceway(*options).stdout.splitlines()[2].split()[:2] == ["=a", "big"]
    assert "=a / big" in sluiceway(*options, "--format", "html").stdout


def test_settling_frees_the_budget_and_the_ledger_keeps_both_figures(stack):
    stack.client.set_budget("unsure", daily_usd="0.03")
    small, large = (ask(stack, "unsure", "unmetered", max_tokens=n) for n in (1000, 2000))
    small.result(20), large.result(20)
    await_state(blocked := ask(stack, "unsure"), "waiting")
    for bad in ("-1", "lots", "nan"):
        assert "usd: " in sluiceway("settle", small.id, "--usd", bad, exit_code=2).stderr
    sluiceway("settle", "--account", "unsure", "--provider", "other", "--usd", 1, exit_code=2)

    done = report("settle", "--account", "unsure", "--usd", "0.003")

    assert done == {"settled": 2, "cost_usd": "0.003", "uncertain_usd": "0.03"}
    assert blocked.result(20).source == "provider"
    [attempt] = large.attempts()
    assert (attempt.billing, attempt.cost_usd) == ("billed", Decimal("0.002"))
    assert (attempt.uncertain_usd, attempt.hold_usd) == (0, Decimal("0.02"))
    assert attempt.settled_at > attempt.started_at
    assert large.info().cost_usd == Decimal("0.002")
    usage, budget = stack.client.usage(account="unsure"), stack.client.budgets("unsure")[-1]
    assert usage.cost_usd == budget.cost_usd == Decimal("0.013")
    assert usage.uncertain_usd == budget.uncertain_usd == 0
    assert "nothing was recorded" in sluiceway("settle", large.id, "--usd", 1, exit_code=2).stderr


def test_a_raised_budget_alerts_again_and_an_unchanged_one_does_not(stack):
    stack.client.set_budget("grower", daily_usd="0.01")
    ask(stack, "grower").result(20)
    wait_until(lambda: len(alerts_of(stack, "grower")) == 2)
    await_state(blocked := ask(stack, "grower"), "waiting")

    stack.client.set_budget("grower", daily_usd="0.01")
    assert stack.sql("SELECT 1 FROM sluiceway_budgets WHERE scope = 'account:grower' AND exhausted")
    stack.client.set_budget("grower", daily_usd="0.02")

    blocked.result(20)
    wait_until(lambda: len(alerts_of(stack, "grower")) >= 4)
    assert alerts_of(stack, "grower") == ["budget_warning", "budget_spent"] * 2


def test_a_cap_that_rises_with_no_word_to_the_workers_frees_its_jobs(stack):
    """As when the file is edited, or a hold that read the old cap commits just after a raise."""
    stack.client.set_budget("quiet", daily_usd=0)
    job = ask(stack, "quiet")
    wait_until(lambda: (waiting := job.info().waiting) and waiting.reason == "budget")

    stack.sql("UPDATE sluiceway_overrides SET value = '1' WHERE subject = 'account:quiet'")

    assert job.result(20).source == "provider"


def test_a_hold_larger_than_its_budget_says_so(stack):
    stack.client.set_budget("tiny", daily_usd="0.04")

    with pytest.raises(JobFailed, match=r"hold is too large.* \$0.05.* \$0.04.*`max_tokens`"):
        ask(stack, "tiny", max_tokens=5000).result(20)

    assert ask(stack, "tiny").result(20).source == "provider"
    assert alerts_of(stack, "tiny") == []


@pytest.mark.slow
def test_two_retries_at_once_ask_for_each_job_once(stack):
    stack.sim.on("flaky", *["bad_request"] * 80, "ok")
    items = {n: f"flaky {n}" for n in range(40)}
    assert all(e.kind for e in stack.client.map(items, run="twice", timeout=30).values())

    commands = [stack.spawn("retry", "--run", "twice") for _ in range(3)]

    assert [each.wait(60) for each in commands] == [0] * 3
    retried = [job.info().retry_of for job in stack.client.jobs(run="twice", limit=500)]
    assert len(retried) == 80
    assert len(set(retried) - {None}) == 40


def test_a_retry_that_fails_to_store_leaves_the_key_with_its_job(stack):
    fields = {"key": "k", "fallback": "later", "run": "kept"}
    stack.sim.on("moody", "refusal", "ok")
    first = ask(stack, "keeper", "moody", **fields)
    assert first.result(20).degraded
    stack.sql(
        "CREATE FUNCTION die() RETURNS trigger LANGUAGE plpgsql AS "
        "'BEGIN PERFORM pg_terminate_backend(pg_backend_pid()); RETURN NEW; END';"
        "CREATE TRIGGER die BEFORE INSERT ON sluiceway_jobs FOR EACH ROW "
        "WHEN (NEW.retry_of IS NOT NULL) EXECUTE FUNCTION die()"
    )
    sluiceway("retry", "--degraded", "--run", "kept", exit_code=2)
    stack.sql("DROP TRIGGER die ON sluiceway_jobs")

    assert ask(stack, "keeper", "moody", **fields).id == first.id
    second = report("retry", "--degraded", "--run", "kept")["jobs"][first.id]
    assert ask(stack, "keeper", "moody", **fields).id == second


def test_a_job_runs_if_its_budget_is_raised_between_its_refusal_and_its_sleep(stack):
    stack.client.set_budget("unlucky", daily_usd=0)
    stack.sql(
        "CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS "
        "'BEGIN PERFORM pg_sleep(1); RETURN NEW; END';"
        "CREATE TRIGGER dawdle BEFORE UPDATE ON sluiceway_jobs FOR EACH ROW "
        "WHEN (NEW.account = 'unlucky' AND OLD.state = 'running' AND NEW.state = 'waiting') "
        "EXECUTE FUNCTION dawdle()"
    )
    job = ask(stack, "unlucky")
    wait_until(lambda: stack.sql("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"))

    stack.client.set_budget("unlucky", daily_usd=1)

    assert job.result(20).source == "provider"
