"""Large requests take other paths to SQL and to the provider, which keep fewer copies of them."""

import pytest

from sluiceway import InvalidRequest
from sluiceway.sql.rows import LARGE_BYTES

pytestmark = pytest.mark.in_process


@pytest.mark.on_both_databases
def test_a_large_text_with_an_emoji_is_sent_and_recorded_as_written(stack):
    text = 'Grüße 😀 "\\ \x00 ' + "x" * LARGE_BYTES
    job = stack.start().submit(text)
    job.result(60)
    assert stack.sim.requests[0].prompt == text
    assert job.attempts()[0].request["messages"][0]["content"] == text


def test_an_objects_keys_count_as_values(stack):
    with pytest.raises(InvalidRequest, match="1,000,000 values"):
        stack.client.submit("Hello", params={"bias": dict.fromkeys(map(str, range(500_000)))})
