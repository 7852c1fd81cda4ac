"""`status --check` judges by progress, and says who waits for what."""

import os
import signal
from contextlib import closing

import pytest
import sqlalchemy

from sluiceway import Settings
from sluiceway.monitoring.status import Monitor
from sluiceway.queue.services import Services
from sluiceway.tasks import generate
from tests.support.alerts import alert_inbox
from tests.support.faults import HANG
from tests.support.operator import await_state, report, sluiceway
from tests.support.stack import KEY, PENNY
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process


def age_the_jobs(stack):
    """Spares waiting until they are old enough to be judged."""
    stack.sql("UPDATE sluiceway_jobs SET created_at = created_at - 3600")


def waits():
    return {each["account"]: each["why"] for each in report("status")["accounts"]}


@pytest.mark.on_both_databases
def test_no_rightful_wait_is_stuck_and_each_is_named(stack):
    names = ("slow", "paused", "free")
    providers = {name: stack.provider(**PENNY) for name in names}
    providers |= {"scarce": stack.provider(rpm=0.1), "narrow": stack.provider(max_concurrency=1)}
    budget = {"when_spent": "wait", "accounts": {"spent": {"daily_usd": 0}}}
    stack.configure(providers=providers, budget=budget, accounts={"capped": {"max_concurrency": 1}})
    stack.sim.on("hang", HANG)
    stack.worker()
    client = stack.client
    sluiceway("pause", "paused")
    sluiceway("pause", "--account", "held back")
    client.submit("Takes the quota", route="scarce").result(30)
    for route, account in (("narrow", "one"), ("slow", "capped")):
        wait_until(client.submit(f"hang {route}", route=route, account=account).attempts)
    routes = {"flood": "scarce", "idle": "paused", "second": "narrow"}
    for account in (*routes, "flood", "capped", "spent", "held back"):
        client.submit(os.urandom(4).hex(), account=account, route=routes.get(account, "free"))
    generate.apply_async(["Later"], {"account": "timed", "route": "free"}, countdown=900)
    expected = {
        "flood": "the request quota of scarce",
        "idle": "paused to be resumed",
        "second": "the max_concurrency of narrow",
        "capped": "the account's max_concurrency",
        "spent": "the budget's next period",
        "held back": "the account to be resumed",
        "timed": "a countdown",
    }
    wait_until(lambda: waits() == expected, 30)
    age_the_jobs(stack)

    status = report("status", "--check")

    first = status["accounts"][0]
    assert (first["account"], first["waiting"], first["seconds"]) == ("flood", 2, 1200)
    assert status["providers"]["scarce"]["quota_used"] == 1
    assert "flood" in sluiceway("status").stdout


@pytest.mark.slow
def test_full_slots_are_not_stuck_until_their_calls_outlive_the_timeout(stack):
    stack.configure(worker={"lease": 5})
    stack.sim.configure(default=HANG)
    stack.worker(concurrency=2)
    for number in range(5):
        stack.client.submit(f"Job {number}")
    wait_until(lambda: waits() == {"default": "a free slot"})
    age_the_jobs(stack)
    assert report("status", "--check")["ok"]

    stack.sql("UPDATE sluiceway_attempts SET started_at = started_at - 3600")

    (problem,) = report("status", "--check", exit_code=1)["problems"]
    assert problem.startswith("5 jobs could run, and none has moved. Workers have taken them")


def test_waiting_for_holds_or_isolation_is_not_stuck(stack):
    stack.configure(PENNY, budget={"accounts": {"tight": {"daily_usd": "0.015"}}})
    stack.sim.configure(default=HANG)
    client, change = stack.client, "UPDATE sluiceway_jobs SET {} WHERE account = :account"
    for number, account in enumerate(("suspect", "suspect")):
        client.submit(f"Job {number}", account=account)
    waits_in = "state = 'waiting', published_at = NULL, released_at = NULL, turn = 1, line = '{}'"
    stack.sql(change.format(waits_in.format("isolation:")), account="suspect")
    stack.redis.flushall()
    stack.worker(concurrency=50)
    for number in range(2):
        client.submit(f"Held {number}", account="tight")
    expected = {
        "suspect": "a worker to itself",
        "tight": "room in the budget",
    }
    wait_until(lambda: waits() == expected, 30)
    sluiceway("pause", "--account", "tight")
    for number in range(5):
        client.submit(f"Behind {number}", account="tight")
    sluiceway("resume", "--account", "tight")
    age_the_jobs(stack)

    status = report("status", "--check")

    assert waits() == expected
    assert status["ok"]


def test_a_backlog_that_moves_is_not_stuck(stack):
    stack.sim.configure(latency=0.3)
    client = stack.start({"max_concurrency": 2})
    for number in range(100):
        client.submit(f"Job {number}", account=f"account {number % 7}")
    age_the_jobs(stack)
    assert report("status", "--check")["queues"]["medium"]["depth"] > 0


@pytest.mark.slow
def test_a_stall_is_found_although_every_worker_looks_well(stack):
    stack.redis.set("sluiceway:role:maintenance", "a leader that does nothing")
    client = stack.start()
    sluiceway("pause", "main")
    await_state(job := client.submit("Hello"), "waiting")
    sluiceway("resume", "main")
    age_the_jobs(stack)

    out = sluiceway("status", "--check", exit_code=1).stdout

    assert out.startswith("STUCK: 1 job could run, and none has moved. The dispatching worker")
    stack.redis.delete("sluiceway:role:maintenance")
    job.result(30)
    assert report("status", "--check")["ok"]


@pytest.mark.slow
@pytest.mark.real_workers
def test_a_held_lock_is_named_and_a_monitor_needs_two_looks(stack):
    stack.configure(worker={"lease": 60})
    stack.worker().signal(signal.SIGSTOP)
    stack.client.submit("Hello")
    age_the_jobs(stack)
    engine = sqlalchemy.create_engine(Settings().database_url, poolclass=sqlalchemy.NullPool)
    with engine.begin() as other, closing(Services(Settings())) as services:
        other.exec_driver_sql("LOCK sluiceway_jobs IN SHARE MODE")
        pid = other.exec_driver_sql("SELECT pg_backend_pid()").scalar()
        monitor = Monitor(services)

        assert monitor.look()[0].ok
        (problem,) = wait_until(lambda: monitor.diagnose().problems)

    assert f"PostgreSQL's process {pid} has held a lock on sluiceway_jobs" in problem


def test_it_leads_with_a_dead_key_and_shows_the_limits_that_the_workers_use(stack):
    client = stack.start({"rpm": 600})
    client.submit("While the key works").result(30)
    stack.sim.configure(api_key="sk-another-0123456789")
    for number in range(20):
        client.submit(f"Job {number}", priority="low")
    stack.configure({"rpm": 7})

    def first_line():
        return sluiceway("status").stdout.partition("\n")[0]

    expected = "STUCK: The provider main refuses its key, and 20 jobs must wait"
    wait_until(lambda: first_line().startswith(expected), 30)
    status = report("status", "--check", exit_code=1)
    assert status["providers"]["main"]["rpm"] == 600
    assert KEY not in str(status)


@pytest.mark.real_workers
def test_a_failure_is_logged_with_its_names_and_an_open_breaker_raises_an_alert(stack):
    stack.sim.configure(outage=True)
    with alert_inbox() as (url, alerts):
        stack.configure({"max_attempts": 5, "max_outage": 0}, alerts_url=url)
        worker = stack.worker("--log-format", "json")
        await_state(stack.client.submit("A secret", account="acme"), "failed")

        (alert,) = wait_until(lambda: alerts)

    assert (alert["event"], alert["provider"], alert["kind"]) == ("breaker_open", "main", "server")
    wait_until(lambda: "Failed: server (provider main, account 'acme')" in worker.log)
    assert worker.log.count('"provider": "main", "account": "acme", "kind": "server"') == 6
    assert "A secret" not in worker.log
    out = sluiceway("status", "--check", exit_code=1).stdout
    assert "STUCK: The provider main has failed all of its last 5 calls (server)" in out


def test_it_names_an_embedded_run(stack):
    job = stack.client.submit("Hello", run="triage")
    stack.sql(
        "UPDATE sluiceway_jobs SET scope = 'triage', state = 'running', turn = NULL, "
        "lease = 'its own', lease_until = 1e10 WHERE id = :id",
        id=job.id,
    )
    out = sluiceway("status", "--check").stdout
    assert "The run triage has a worker of its own, with 1 job running." in out
    assert "No worker is running" not in out


def test_doctor_warns_of_a_redis_that_is_nearly_full(stack):
    stack.sim.configure(models=("sim",))
    stack.redis.config_set("maxmemory", int(stack.redis.info("memory")["used_memory"] * 1.08))
    try:
        assert "of its maxmemory" in sluiceway("doctor").stdout
    finally:
        stack.redis.config_set("maxmemory", 0)


def test_doctor_reports_what_it_did_not_expect_and_goes_on(stack):
    stack.sim.configure(models=("sim",))
    stack.sql("DROP TABLE sluiceway_overrides")
    findings = report("doctor", exit_code=1)["findings"]
    assert [each["verdict"] for each in findings] == ["ok"] * 4 + ["problem"]
    assert "sluiceway_overrides" in findings[-1]["message"]

    os.environ["SLUICEWAY_DATABASE_URL"] = f"sqlite:///{stack.folder / 'settings.json'}"
    assert "problem  database" in (out := sluiceway("doctor", exit_code=1).stdout)
    assert "ok       provider main" in out
