"""The metrics that on-call needs, and the manual's alert rules for them."""

import re
import shutil
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.conftest import require
from tests.support import ROOT, batches
from tests.support.api import Server, says
from tests.support.operator import fetch, free_port, report, sluiceway
from tests.support.stack import PENNY
from tests.support.waiting import wait_until

RULES = ROOT / "examples" / "alerts.yml"


def promtool(*arguments, given=None):
    require(program := shutil.which("promtool"), "promtool")
    ran = subprocess.run([program, *arguments], input=given, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr


def scrape(port):
    return fetch(f"http://127.0.0.1:{port}/metrics")[1]


def values(text):
    """By the metric's short name, and then its labels' values."""
    samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return {
        (each.name.removeprefix("sluiceway_"), *each.labels.values()): each.value
        for each in samples
    }


@pytest.mark.slow
def test_queues_budgets_and_the_api_are_measured_with_no_label_that_users_choose(stack):
    budget = {"daily_usd": 2, "accounts": {"acme": {"daily_usd": "0.02"}}}
    stack.configure(PENNY, budget=budget)
    stack.worker("--metrics-port", pool_port := free_port())
    server = Server(stack, "--metrics-port", api_port := free_port())
    assert server.call("/v1/chat/completions", says("Hello"))[0] == 200
    for path in ("/v1/responses/resp_acme", "/acme"):
        assert server.call(path)[0] == 404
    sluiceway("pause", "--account", "acme")
    for number in range(3):
        stack.client.submit(f"Job {number}", account="acme", run="acme", priority="low")
    stack.sql("UPDATE sluiceway_jobs SET created_at = created_at - 3600")

    wait_until(lambda: values(scrape(pool_port))["waiting_jobs", "paused"] == 3)

    texts = [scrape(api_port), scrape(pool_port)]
    found = values(texts[0]) | values(texts[1])
    expected = {
        ("stuck",): 0,
        ("workers", "healthy"): 1,
        ("queue_depth", "low"): 3,
        ("queue_depth", "high"): 0,
        ("budget_limit_usd", "day"): 2,
        ("budget_used_usd", "day"): 0.0002,
        ("account_budget_max_ratio", "day"): 0.01,
        ("http_requests_total", "/v1/chat/completions", "200"): 1,
        ("http_requests_total", "other", "404"): 1,
        ("http_open_requests",): 0,
    }
    assert {key: found.get(key) for key in expected} == expected
    assert 3600 < found["queue_oldest_seconds", "low"] < 2 * 3600
    for text in texts:
        assert "acme" not in text
        promtool("check", "metrics", given=text)
    in_rules = set(re.findall(r"sluiceway_(\w+)", RULES.read_text()))
    assert in_rules <= {name for name, *_ in found}


@pytest.mark.slow
def test_jobs_in_a_batch_are_counted_and_are_neither_stuck_nor_late(stack):
    stack.sim.configure(batch_latency=3600)
    batches.configure(stack, provider=PENNY)
    stack.worker("--metrics-port", port := free_port())
    batches.submit(stack, 3, priority="high")
    stack.sql("UPDATE sluiceway_jobs SET created_at = created_at - 3600")

    wait_until(lambda: values(scrape(port))["batch_lines", "main"] == 3, 30)

    found, status = values(scrape(port)), report("status", "--check")
    assert found["batch_held_usd", "main"] == pytest.approx(0.015)
    assert found["batches_open", "main"] == len(status["batches"]) > 0
    assert (found["waiting_jobs", "batch"], found["queue_oldest_seconds", "high"]) == (3, 0)
    assert status["accounts"][0]["why"] == "a provider batch"
    assert status["providers"]["main"]["last_minute"]["calls"] == 0
    assert re.search(r"main +\d +3 +0 +\$0.015", sluiceway("status").stdout)


def test_each_alert_rule_is_quiet_on_a_good_day_and_fires_on_a_bad_one():
    promtool("check", "rules", RULES)
    cases = ROOT / "tests" / "observability" / "alert_cases.yml"
    promtool("test", "rules", cases)
    assert all(name in cases.read_text() for name in re.findall(r"alert: (\w+)", RULES.read_text()))
