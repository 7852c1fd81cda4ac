import json
import math
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from benchmarks.__main__ import main
from benchmarks.harness.scoring import MET, MISSED, OURS, UNJUDGED, Row, Target
from benchmarks.scenarios import SCENARIOS
from benchmarks.scenarios.faults import audit, calls_past_breaker
from benchmarks.scenarios.quota import share_of_429s, share_used
from sluiceway.testing.simulator import Record, Usage
from tests.conftest import require
from tests.support.servers import PostgresServer, RedisServer

BODY = {"messages": [{"role": "user", "content": "Hello"}]}


@pytest.mark.parametrize(
    ("figures", "target", "verdict"),
    [
        ({OURS: 98}, Target("at least", 98), MET),
        ({OURS: 97.9}, Target("at least", 98), MISSED),
        ({OURS: 2}, Target("under", 2), MISSED),
        ({OURS: math.nan}, Target("under", 2), MISSED),
        ({OURS: math.inf}, Target("at least", 2), MISSED),
        ({OURS: 15, "plain": 10}, Target("at most", 1.5, "plain"), MET),
        ({OURS: 16, "plain": 10}, Target("at most", 1.5, "plain"), MISSED),
        ({OURS: 16, "plain": 0}, Target("at least", 1.5, "plain"), MISSED),
        ({OURS: 16}, Target("at most", 1.5, "plain"), UNJUDGED),
    ],
)
def test_a_row_is_judged_by_its_target(figures, target, verdict):
    assert Row("A measure", figures, "ms", target).cells()[-1] == verdict


def ledger_row(**changes):
    good = {"billing": "billed", "input_tokens": 10, "output_tokens": 20, "cost": 11_000}
    sent = {"request": json.dumps(BODY), "job_request": None, "hold": 50_000}
    return SimpleNamespace(**sent | good | changes)


@pytest.mark.parametrize(
    ("ledger", "missed"),
    [
        ([ledger_row()], None),
        ([ledger_row(billing="uncertain", cost=0)], None),
        ([], "Requests with no row"),
        ([ledger_row(), ledger_row(billing="rejected", cost=0)], "Rows with no request"),
        ([ledger_row(output_tokens=19)], "Rows whose usage or cost differs"),
        ([ledger_row(cost=11_001)], "Cost"),
        ([ledger_row(billing="rejected", cost=0)], "Cost and uncertain"),
    ],
)
def test_the_audit_finds_a_wrong_ledger(ledger, missed):
    seen = [Record(0, "/", body=BODY, usage=Usage(10, 20), usage_delivered=True)]
    found = [row.measure for row in audit(ledger, seen) if row.verdict == MISSED]
    assert missed in found if missed else not found


def test_shares_and_probes_are_read_from_the_books():
    assert share_used(300, per_minute=1200, seconds=20) == 75
    assert share_of_429s([Record(0, "/", status=status) for status in (200, 429)]) == 50
    failures = [Record(moment, "/", status=503) for moment in (0, 0, 0, 0, 1, 2, 10, 31)]
    assert calls_past_breaker(failures) == 2


@pytest.mark.slow
def test_a_broken_scenario_fails_the_run_and_the_next_one_still_runs(monkeypatch):
    require(RedisServer.available() and PostgresServer.available(), "Redis or PostgreSQL")

    def broken(bench):
        """It misses a target, and then breaks."""
        yield Row("Too slow", {OURS: 2}, "s", Target("under", 1))
        raise RuntimeError("broken")

    monkeypatch.setitem(SCENARIOS, "imports", broken)
    result = CliRunner().invoke(main, ["imports", "submit", "--quick", "--only", "sluiceway"])
    assert result.exit_code == 1
    assert "| Too slow | 2 s |  |  | under 1 s | MISSED |" in result.stdout
    assert "| `.delay()` itself, median |" in result.stdout
    assert result.stdout.endswith("0 met, 1 MISSED, 1 not judged, 1 FAILED\n")
