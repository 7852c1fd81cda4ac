"""What the prompt cache saved is the same figure wherever it is shown."""

import json
from decimal import Decimal

import pytest
from prometheus_client.parser import text_string_to_metric_families

from sluiceway.tasks import periodic
from sluiceway.testing.simulator import Answer, Usage
from tests.jobs.test_prompt_cache import document, start
from tests.observability.test_dashboard_safety import visitor
from tests.support.operator import fetch, free_port, report, sluiceway, start_dashboard
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process

# Input is $0.10 a million: a read saves $0.09 of that, and a write adds $0.025.
WRITES = Answer(usage=Usage(2_000_000, 0, cache_write_tokens=2_000_000))
READS = Answer(usage=Usage(2_000_000, 0, cached_tokens=2_000_000))


def test_the_saving_is_net_of_writes_and_outlives_the_jobs(stack):
    stack.sim.on("Write", WRITES)
    stack.sim.on("Read", READS)
    client = stack.start(delete_after_days=1)
    client.submit("Write").result(30)
    assert client.usage().prompt_cache_saved_usd == Decimal("-0.05")
    assert "saved -$0.05 net of writes" in sluiceway("usage").stdout
    client.submit("Read").result(30)
    usage = client.usage()
    assert (usage.cached_tokens, usage.cache_write_tokens) == (2_000_000, 2_000_000)
    assert Decimal(report("usage")["prompt_cache_saved_usd"]) == Decimal("0.13")
    assert "$0.13" in sluiceway("usage", "--format", "html").stdout
    stack.advance(2 * 86_400)
    periodic.prune()
    assert not stack.sql("SELECT 1 FROM sluiceway_attempts")
    assert client.usage() == usage


def test_a_dry_run_foresees_the_saving_that_the_summary_shows(stack):
    start(stack)
    prompts = [f"{document('rule')}{document(name)}Question {n}" for n in "123" for name in "ab"]
    (file := stack.folder / "in.jsonl").write_text(
        "\n".join(json.dumps({"prompt": each}) for each in prompts)
    )
    run = ("run", file, "--run", "asked", "-o", stack.folder / "out.jsonl")
    likely, summary = report(*run, "--dry-run"), report(*run)
    saved = Decimal(summary["prompt_cache_saved_usd"])
    assert saved > 0
    assert Decimal(likely["prompt_cache_saved_usd"]) == pytest.approx(saved, rel=Decimal("0.02"))
    assert likely["likely_cached_tokens"] == pytest.approx(summary["cached_tokens"], rel=0.02)
    assert f"{summary['cached_tokens']:,}" in sluiceway(*run).output


@pytest.mark.slow
def test_metrics_and_the_dashboard_show_a_loss_too(stack):
    stack.sim.on("Write", WRITES)
    stack.spawn("worker", "--metrics-port", port := free_port())
    stack.client.submit("Write").result(60)

    def scraped():
        families = text_string_to_metric_families(fetch(f"http://127.0.0.1:{port}/metrics")[1])
        return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}

    wait_until(lambda: scraped().get(("sluiceway_prompt_cache_saved_usd", "main")) == -0.05)
    assert scraped()["sluiceway_prompt_cache_tokens_total", "main", "write"] == 2_000_000
    _, link = start_dashboard(stack)
    assert "-$0.05" in visitor(link).get("/spend").text
