"""Scaling workers from zero, by the figures of `serve` and the queries of the KEDA recipe."""

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from sluiceway.tasks import generate
from tests.observability.test_metrics import promtool, scrape
from tests.support import ROOT
from tests.support.api import Server, says
from tests.support.operator import free_port
from tests.support.waiting import wait_until


def assert_triggers(folder, metrics, expected):
    """Have Prometheus run the recipe's queries, on these metrics as scraped from two servers."""
    series = [
        {"series": f"{each.name}{{{labels}}}", "values": str(each.value)}
        for family in text_string_to_metric_families(metrics)
        for each in family.samples
        for instance in "ab"
        for labels in [",".join(f'{k}="{v}"' for k, v in (each.labels | {"at": instance}).items())]
    ]
    triggers = yaml.safe_load((ROOT / "examples" / "keda.yaml").read_text())["spec"]["triggers"]
    cases = [
        {"expr": trigger["metadata"]["query"], "exp_samples": [{"labels": "{}", "value": value}]}
        for trigger, value in zip(triggers, expected, strict=True)
    ]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": cases}
    (folder / "cases.yml").write_text(yaml.safe_dump({"tests": [test]}))
    promtool("test", "rules", folder / "cases.yml")


@pytest.mark.slow
def test_with_no_worker_serve_reports_the_jobs_that_need_one(stack):
    server = Server(stack, "--metrics-port", port := free_port())

    def once(line):
        return wait_until(lambda: line in (text := scrape(port)) and text, 30, line)

    assert_triggers(stack.folder, once('sluiceway_workers{state="healthy"} 0'), [0, 0])

    generate.apply_async(["Not yet"], countdown=3600)
    assert_triggers(stack.folder, once('sluiceway_waiting_jobs{reason="countdown"} 1'), [0, 1])

    callers = [server.send("/v1/chat/completions", says(f"Job {number}")) for number in range(3)]
    assert_triggers(stack.folder, once('sluiceway_waiting_jobs{reason="turn"} 3'), [3, 1])

    stack.worker()
    assert [caller.getresponse().status for caller in callers] == [200] * 3
