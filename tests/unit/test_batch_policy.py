import math
from collections import Counter
from decimal import Decimal

from hypothesis import given
from hypothesis import strategies as st

from sluiceway.config.sections import BatchSettings
from sluiceway.features.batches.rules import (
    BudgetShare,
    Cohort,
    give_up_at,
    merge_cohorts,
    token_limit,
)
from sluiceway.money.budgets import BudgetState

HOUR = 3600
SETTINGS = BatchSettings()


def cohorts(*deadlines):
    return merge_cohorts([Cohort(each, each, 1, 10, 20) for each in deadlines], 0, SETTINGS)


def test_like_deadlines_share_a_batch_and_far_ones_are_as_good_as_none():
    found = cohorts(8 * HOUR, 2 * HOUR, math.inf, 9 * HOUR, 100 * HOUR)
    assert [(each.first, each.jobs) for each in found] == [
        (2 * HOUR, 1),
        (8 * HOUR, 2),
        (100 * HOUR, 2),
    ]


@given(st.lists(st.floats(SETTINGS.margin, 48 * HOUR), max_size=20))
def test_no_job_loses_more_than_a_fifth_of_its_time_to_wait(deadlines):
    found = cohorts(*deadlines)
    assert sum(each.jobs for each in found) == len(deadlines)
    for each in found:
        assert each.first - SETTINGS.margin >= 0.8 * (each.last - SETTINGS.margin)


def test_a_withdrawn_batch_gets_ten_minutes_or_what_time_there_is():
    assert give_up_at(0, live_by=SETTINGS.margin) == 600
    assert give_up_at(100, live_by=50) == 100


def test_the_token_limit_halves_at_a_refusal_and_grows_back():
    assert token_limit(None, None, 0) == math.inf
    assert token_limit(None, 1000, 0) == 500 < token_limit(None, 1000, 1)
    assert token_limit(700, 1000, 50) == 700


@given(st.integers(0, 1000), st.lists(st.integers(1, 600), max_size=20))
def test_holds_never_pass_the_share_of_a_cap(spent, holds):
    share, budget = BudgetShare(Counter(), Decimal("0.5")), BudgetState("a", "b", 1000, spent)
    taken = [hold for hold in holds if share.take([budget], hold) == "yes"]
    assert sum(taken) <= min(500, 1000 - spent)
    assert bool(taken) == any(hold <= min(500, 1000 - spent) for hold in holds)
