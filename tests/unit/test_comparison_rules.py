"""The statistics of `compare` against SciPy's, and when an answer is the same as its label."""

import random

import pytest

from sluiceway.runs.comparing.labels import is_same
from sluiceway.runs.comparing.statistics import holm, largest_lead, mcnemar_p, wilson_interval


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 2, 7, 200, 3000, 500_000])
def test_the_interval_and_the_paired_test_are_scipys(rows):
    from scipy.stats import binomtest

    for right in {0, 1, rows // 3, rows * 499 // 1000, rows // 2, rows - 1, rows}:
        theirs = binomtest(right, rows)
        assert wilson_interval(right, rows) == pytest.approx(theirs.proportion_ci(method="wilson"))
        assert mcnemar_p(right, rows - right) == pytest.approx(theirs.pvalue)


def test_variants_that_never_differ_are_no_finding():
    assert mcnemar_p(0, 0) == 1


def test_more_pairs_need_stronger_evidence():
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])


def test_the_true_lead_is_seldom_above_the_bound():
    """Of 100 rows, 8% are won and 3% lost. One end of a 95% interval may miss 2.5% of the time."""
    draws, missed = random.Random(7), 0
    for _ in range(2000):
        rows = draws.choices(["won", "lost", "tied"], [8, 3, 89], k=100)
        missed += largest_lead(rows.count("won"), rows.count("lost"), 100) < 0.05
    assert 0.005 < missed / 2000 < 0.035


@pytest.mark.parametrize(
    ("value", "same", "different"),
    [
        ("billing", [" Billing "], ["billing.", "", None]),
        ("1.10", ["1.10"], ["1.1", 1.1]),
        ("3", [3, 3.0], ["03"]),
        (3, ["3", 3.0, "3.0"], ["three", 3.5]),
        (2**60 + 1, [str(2**60 + 1)], [str(2**60)]),
        (0.5, ["0.50"], ["nan"]),
        (True, [True, "TRUE", "yes", 1, 1.0], [False, "no", 2]),
        (False, [False, 0, "No"], ["maybe"]),
        (["a", 1], [["A", 1.0], '["a", 1]'], [[1, "a"], ["a"], "a"]),
        ({"a": 1, "b": None}, [{"a": "1"}, '{"a": 1}'], [{}, {"a": 1, "c": 2}]),
        (None, [None], ["none"]),
    ],
)
def test_a_label_is_read_as_the_answers_type(value, same, different):
    assert [label for label in [*same, *different] if is_same(value, label)] == same
