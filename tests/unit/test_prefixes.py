"""Cutting a request into a chain of prefixes, and putting it together again."""

import gc
import json

from hypothesis import given
from hypothesis import strategies as st
from pydantic_core import to_json

from sluiceway.requests.prefixes import STEP_BYTES, join, split

MARK = {"cache_control": {"type": "ephemeral"}}
AWKWARD = st.sampled_from(
    [
        '"',
        "\\",
        "\0",
        ",",
        "🌊",
        "cache_control",
        '"cache_control":{}',
        r'{"\u0070refix":',
        "prefix",
    ]
)
TEXTS = st.builds(str.__mul__, AWKWARD, st.sampled_from([1, STEP_BYTES // 3, STEP_BYTES]))
VALUES = st.recursive(
    TEXTS | st.just({}) | st.just(MARK) | st.floats(allow_nan=False) | st.none(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(AWKWARD, inner, max_size=3),
    max_leaves=10,
)
MEMBERS = st.dictionaries(st.sampled_from(["messages", "tools", "system", "other"]), VALUES)


def names(request, account="acme"):
    return [prefix.name for chain in split(request, account).chains for prefix in chain]


@given(MEMBERS, MEMBERS)
def test_a_request_comes_back_exactly_and_is_json_meanwhile(members, params):
    request = members | {"params": params}

    rest, chains = split(request, "acme")

    stored = {prefix.name: prefix for chain in chains for prefix in chain}
    assert join(rest.decode(), stored) == to_json(request)
    assert json.loads(rest).keys() == request.keys()


def test_a_turn_extends_the_last_wherever_its_marks_are_and_only_in_its_account():
    blocks = [{"type": "text", "text": letter * STEP_BYTES} for letter in "abc"]
    first = {"messages": [blocks[0] | MARK, MARK | blocks[1]]}
    second = {"messages": [*blocks[:2], blocks[2] | MARK]}

    assert names(second)[:2] == names(first)
    assert set(names(first)).isdisjoint(names(first, "other"))
    assert set(names(first)).isdisjoint(names({"messages": blocks[1:]}))


def test_splitting_leaves_nothing_for_the_garbage_collector():
    """A cycle would keep a request of 20 MB in memory long after its job had ended."""
    gc.collect()

    split({"messages": ["a" * STEP_BYTES]}, "acme")

    assert gc.collect() == 0
