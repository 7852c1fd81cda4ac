"""A `map` checks every item before it stores any."""

import pytest

from sluiceway import InvalidRequest
from sluiceway.client.items import build_all
from sluiceway.requests.bounds import MAX_REQUEST_BYTES
from sluiceway.requests.build import build_request
from sluiceway.requests.templates import Templates

pytestmark = pytest.mark.in_process


def build(fields):
    return build_request(fields, Templates([])), None


def test_size_is_counted_in_bytes():
    half = MAX_REQUEST_BYTES // 2
    with pytest.raises(InvalidRequest, match=r"item 'b'.*20 MB"):
        build_all({"a": "x" * (half + 9), "b": "é" * half}, {}, build)


@pytest.mark.on_both_databases
def test_thousands_are_stored_in_order_and_none_if_the_last_is_bad(stack):
    named = {number: f"Question {number}" for number in range(2500)}
    with pytest.raises(InvalidRequest, match="item 'last': prompt: is empty"):
        stack.client.map(named | {"last": " "})
    assert stack.client.jobs() == []

    stack.client.map(named, timeout=0)

    stored = stack.sql("SELECT entity, request, turn FROM sluiceway_jobs ORDER BY created_at")
    assert [entity for entity, _, _ in stored] == list(map(str, named))
    assert all(f'"Question {entity}"' in request for entity, request, _ in stored)
    turns = [turn for _, _, turn in stored]
    assert turns[:20] == [None] * 20  # With no worker, that many are published.
    assert turns[20:] == sorted(set(turns[20:]))
