"""A short form of `make chaos`, and proof that its checks can fail."""

import pytest

from benchmarks.chaos.sabotage import SABOTAGES
from benchmarks.chaos.trial import run_trial

# The fixtures skip these tests if a server is not installed.
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("redis_server", "postgres_server")]


def test_nothing_is_lost_under_a_few_faults():
    kinds = {"kill", "duplicate", "restart_redis", "restart_postgres"}

    seen, problems = run_trial(seed=1, kinds=sorted(kinds))

    assert problems == {}
    assert {fault.kind for fault in seen.faults} == kinds


@pytest.mark.parametrize(
    ("without", "fault", "check", "finding"),
    [
        ("fencing", "freeze", "one_outcome_each", "has 2 outcomes"),
        ("write-before-call", "kill", "every_request_in_the_ledger", "2 requests, and 1 are"),
        ("new-leader", "refuse_sql", "calls_never_stall", "after refuse_sql"),
    ],
)
def test_the_checks_fail_without_a_safeguard(without, fault, check, finding):
    _, problems = run_trial(seed=1, kinds=[fault], sabotage=SABOTAGES[without], traffic=())

    assert any(finding in problem for problem in problems[check])
