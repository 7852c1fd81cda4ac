"""Each of an operator's questions is answered by one command, on a live system."""

import csv
import io
import os
from decimal import Decimal
from typing import get_args

import pytest

from sluiceway import JobFailed
from sluiceway.schemas import Grouping
from sluiceway.testing.simulator import Answer
from tests.support.operator import await_state, report, sluiceway
from tests.support.stack import KEY, PENNY
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process


def forget_providers(stack):
    """An operator's shell, which has the two addresses and nothing else."""
    del os.environ["SLUICEWAY_CONFIG"]
    os.environ.update(REDIS_URL=stack.redis_url, DATABASE_URL=stack.database_url)


def test_why_does_this_job_wait(stack):
    client = stack.start({"rpm": 0.1})
    client.submit("The one that gets the quota").result(30)
    first = client.submit("First", metadata={"ticket": 7})
    await_state(first, "waiting")
    second = client.submit("Second")
    await_state(second, "waiting")

    shown = report("show", second.id)
    assert (shown["waiting"]["reason"], shown["waiting"]["ahead"]) == ("rpm", 1)
    assert 600 < shown["waiting"]["seconds"] <= 1200
    text = sluiceway("show", second.id).stdout
    assert "waiting for the request quota of main. It is behind 1 job. About" in text
    assert '{"ticket": 7}' in sluiceway("show", first.id).stdout

    status = wait_until(lambda: (found := report("status"))["workers"] and found)
    assert status["queues"]["medium"]["depth"] == 2
    assert status["providers"]["main"]["rpm"] == 0.1
    assert "Nothing is stuck" in sluiceway("status", "--check").stdout


@pytest.mark.on_both_databases
def test_who_spent_the_money(stack):
    client = stack.start(PENNY, budget={"accounts": {"acme": {"daily_usd": 2}}})
    for prompt, account in [("a", "acme"), ("b", "acme"), ("a", "acme"), ("c", "=[red]\x1b[2J")]:
        client.submit(prompt, account=account, run="night", prompt_version="v1").result(30)
        wait_until(lambda: stack.redis.exists("sluiceway:cache_by_lapse"))

    biggest, other = report("usage", "--by", "account", "--since", "12h")
    assert (biggest["account"], biggest["calls"], biggest["cost_usd"]) == ("acme", 2, "0.0004")
    assert (biggest["saved_usd"], other["calls"]) == ("0.0002", 1)
    for by in get_args(Grouping):
        groups = report("usage", "--by", by.replace("_", "-"))
        assert sum(Decimal(group["cost_usd"]) for group in groups) == Decimal("0.0006")
    assert report("usage", "--since", "2020-01-01", "--account", "acme")["calls"] == 2
    assert report("usage", "--until", "2020-01-01 22:00+02:00")["calls"] == 0

    for command in (["usage", "--by", "account"], ["jobs"]):
        assert r"=[red]\x1b[2J" in sluiceway(*command).stdout
    sheet = sluiceway("usage", "--by", "account", "--format", "csv").stdout
    assert [row["account"][:2] for row in csv.DictReader(io.StringIO(sheet))] == ["ac", "'="]
    assert "acme" in sluiceway("usage", "--format", "html").stdout
    page = sluiceway("usage", "--format", "html", "--account", "acme", "--since", "2020-01-01")
    assert "Account acme, from 2020-01-01 00:00:00 (UTC)" in page.stdout

    assert report("status")["cache"] == {"entries": 3, "hits": 1, "misses": 3, "hit_rate": 0.25}
    assert "a hit rate of 25%" in sluiceway("status").stdout
    forget_providers(stack)
    limits = {each["scope"]: each["limit_usd"] for each in report("status")["budgets"]}
    assert limits["account:acme"] == "2"


def test_is_the_provider_down(stack):
    client = stack.start({"max_attempts": 5})
    client.submit("While it is up").result(30)
    assert report("status")["providers"]["main"]["state"] == "up"

    stack.sim.configure(outage=True)
    await_state(client.submit("While it is down"), "failed", "waiting")

    wait_until(lambda: report("status")["providers"]["main"]["last_minute"]["failures"] >= 5)
    assert "down, breaker open, last call failed (server)" in sluiceway("status").stdout
    forget_providers(stack)
    main = report("status")["providers"]["main"]
    assert (main["state"], main["breaker"], main["cause"]) == ("down", "open", "server")


@pytest.mark.on_both_databases
def test_how_do_i_rerun_last_nights_failures(stack):
    stack.sim.configure(default="bad_request")
    client = stack.start()
    old, failed = client.submit("Last week's"), client.submit("Last night's", key="k")
    degraded = client.submit("With a fallback", fallback="Sorry", key="d")
    for job in (old, failed, degraded):
        await_state(job, "failed", "succeeded")
    stack.sql("UPDATE sluiceway_jobs SET created_at = created_at - 604800 WHERE id = :i", i=old.id)
    # A provider's message may quote the prompt.
    for command in (("show", failed.id), ("show", failed.id, "--json"), ("jobs", "--json")):
        shown = sluiceway(*command).stdout
        assert "bad_request" in shown and "Unsupported parameter" not in shown
    assert "add --texts" in sluiceway("show", failed.id).stdout
    assert "HTTP 400: Unsupported parameter" in sluiceway("show", failed.id, "--texts").stdout
    assert [job["id"] for job in report("jobs", "--degraded")] == [degraded.id]
    assert "degraded (fallback)" in sluiceway("jobs").stdout
    stack.sim.configure(default="ok")

    again = report("retry", "--since", "12h")["jobs"]

    assert list(again) == [failed.id]
    assert "Last night's" in client.job(again[failed.id]).result(30).text
    assert report("show", again[failed.id])["retry_of"] == failed.id
    assert client.submit("Last night's", key="k").id == again[failed.id]
    assert "Retried 0 jobs" in sluiceway("retry", "--since", "12h").stdout
    assert "The new job is" in sluiceway("retry", old.id).stdout

    (better,) = report("retry", "--degraded", "--all")["jobs"].values()
    assert not client.job(better).result(30).degraded
    assert client.submit("With a fallback", fallback="Sorry", key="d").id == better


def test_a_refused_retry_can_be_made_later(stack):
    stack.sim.configure(default="bad_request")
    stack.configure(queues={"medium": {"max_depth": 1}})
    worker = stack.worker()
    assert stack.client.submit("Hello", fallback="Sorry", key="k").result(30).degraded
    worker.close()
    in_the_way = stack.client.submit("Another")

    assert "max_depth" in sluiceway("retry", "--degraded", "--all", exit_code=2).stderr
    in_the_way.cancel()
    assert report("retry", "--degraded", "--all")["retried"] == 1


def test_pause_holds_jobs_until_resume_and_cancel_takes_only_its_filter(stack):
    assert report("pause", "main") == {"provider": "main", "paused": True}
    stack.sim.on("slow", Answer(damage="hang"))
    stack.sim.configure(models=("sim",))
    client = stack.start()
    kept, dropped = client.submit("Keep", run="a"), client.submit("Drop", run="b")
    await_state(kept, "waiting")
    await_state(dropped, "waiting")

    assert "waiting for main to be resumed" in sluiceway("show", kept.id).stdout
    assert report("status")["providers"]["main"]["state"] == "paused"
    assert "sluiceway resume main" in sluiceway("doctor").stdout
    forget_providers(stack)
    assert report("show", dropped.id)["waiting"]["reason"] == "paused"
    assert report("cancel", "--run", "b") == {"cancelled": 1}
    assert stack.sim.requests == []

    assert sluiceway("resume", "main").stdout == "Resumed main.\n"
    assert "Keep" in kept.result(30).text
    assert dropped.status() == "cancelled"
    assert "Keep" not in sluiceway("show", kept.id, "--json").stdout
    assert "Keep" in sluiceway("show", kept.id, "--texts").stdout
    cached = client.submit(report("show", kept.id, "--texts")["request"]["messages"][0]["content"])
    assert cached.result(30).text == report("show", cached.id, "--texts")["reply"]["text"]

    slow = client.submit("slow")
    wait_until(slow.attempts)
    assert "under way" in sluiceway("show", slow.id).stdout
    assert sluiceway("cancel", slow.id).stdout.startswith("Cancelled 1 job. 1 had started")
    with pytest.raises(JobFailed, match="cancelled"):
        slow.result(30)


@pytest.mark.real_workers
@pytest.mark.on_both_databases
def test_check_fails_for_a_queue_with_no_worker_and_for_abandoned_jobs(stack):
    assert report("status", "--check")["ok"]
    job = stack.client.submit("Hello", priority="low")
    stack.worker("--queues", "high")
    wait_until(lambda: report("status")["workers"])

    (problem,) = report("status", "--check", exit_code=1)["problems"]
    assert problem == "The low queue has jobs and no worker: start `sluiceway worker`"
    assert f"STUCK: {problem}" in sluiceway("status").stdout
    assert problem in sluiceway("doctor", exit_code=1).stdout
    assert "No worker is taking low jobs" in sluiceway("show", job.id).stdout

    stack.processes[0].stop()
    stack.sql("UPDATE sluiceway_jobs SET state = 'running', lease = 'dead', lease_until = 1")
    assert "Silent workers still hold 1" in sluiceway("status", "--check", exit_code=1).stdout


def test_jobs_are_paged_newest_first(stack):
    ids = [stack.client.submit(f"Job {n}").id for n in range(3)][::-1]

    assert f"--before {ids[1]}" in sluiceway("jobs", "--limit", 2).stderr
    assert [job["id"] for job in report("jobs", "--before", ids[0])] == ids[1:]
    assert sluiceway("jobs", "--state", "failed").stderr == "No job matches.\n"


def test_bad_input_gets_one_message_and_touches_no_job(stack):
    job = stack.client.submit("Hello")
    mistakes = {
        ("show", "nobody"): "No job has the id",
        ("pause", "mian"): "try main",
        ("usage", "--since", "last night"): "12h",
        ("usage", "--since", "1h", "--until", "2h"): "earlier",
        ("usage", "--json", "--format", "csv"): "either",
        ("jobs", "--run", "\udcff"): "not valid text",
    }
    for command in ("cancel", "retry", "erase"):
        mistakes |= {
            (command,): "--all",
            (command, ""): "empty",
            (command, "--run", ""): "empty",
            (command, "nobody"): "No job has the id",
        }

    for arguments, message in mistakes.items():
        assert message in sluiceway(*arguments, exit_code=2).stderr
    assert "--all" in sluiceway("retry", "--degraded", exit_code=2).stderr
    assert job.status() == "queued"


def test_doctor_names_each_fault_and_spends_nothing(stack):
    stack.sim.configure(models=("sim",), api_key=KEY)
    assert "None is running" in sluiceway("doctor").stdout
    providers = {
        "good": stack.provider(),
        "locked": stack.provider(api_key="sk-wrong-0123456789"),
        "mistyped": stack.provider(model="sin"),
        "unpriced": stack.provider(price=None),
    }
    stack.configure(providers=providers, templates=["missing"], budget={"daily_usd": 0})

    found = {each["subject"]: each for each in report("doctor", exit_code=1)["findings"]}

    assert found["provider good"]["verdict"] == "ok"
    assert "Check `api_key`" in found["provider locked"]["message"]
    assert "Nearest: sim" in found["provider mistyped"]["message"]
    assert "No price is known" in found["provider unpriced"]["message"]
    assert found["settings"]["verdict"] == found["budget"]["verdict"] == "warning"
    assert "sk-wrong" not in str(found)
    assert stack.sim.totals.calls == report("usage")["calls"] == 0
