"""Which limits apply to an account, and how a bill is shared among calls."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sluiceway import ConfigError, Settings
from sluiceway.queue.controls import Controls, Limits
from sluiceway.units import apportion

FILE = {"*": {"max_concurrency": 50, "max_depth": 100}, "acme": {"weight": 3}}


def test_an_account_has_its_own_entry_or_else_the_default_one():
    settings = Settings(accounts=FILE)
    assert Controls().limits("acme", settings) == Limits(3, None, None)
    assert Controls().limits("other", settings) == Limits(1, 50, 100)
    assert Controls().limits("other", Settings()) == Limits(1, None, None)


def test_each_stored_limit_overrides_the_files_alone():
    controls = Controls(stored_limits={"other": {"weight": "0.5", "max_depth": "unlimited"}})
    assert controls.limits("other", Settings(accounts=FILE)) == Limits(0.5, 50, None)


@pytest.mark.parametrize("name", ["weight", "max_concurrency", "max_depth"])
@pytest.mark.parametrize("value", [0, -1, True, "many", float("inf"), 10**30])
def test_a_bad_limit_in_the_settings_is_refused_by_name(name, value):
    with pytest.raises(ConfigError, match=f"accounts.acme.{name}: "):
        Settings(accounts={"acme": {name: value}})


@given(st.integers(0, 10**15), st.lists(st.integers(1, 10**12), min_size=1, max_size=8))
def test_shares_add_up_exactly_and_follow_the_weights(amount, weights):
    shares = apportion(amount, weights)
    assert sum(shares) == amount
    for share, weight in zip(shares, weights, strict=True):
        assert abs(share * sum(weights) - amount * weight) < sum(weights)
