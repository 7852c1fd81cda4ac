"""What a provider's batch API will not take, or gives back too large."""

import pytest

from sluiceway import JobFailed
from sluiceway.providers import batches as batch_api
from sluiceway.testing.simulator import Answer, Raw
from tests.support.batches import await_batches, both_vendors, queue_up, replies, start, submit

pytestmark = pytest.mark.in_process


@pytest.fixture(scope="module")
def stack(shared_stack):
    providers = {
        kind: shared_stack.provider(kind=kind, max_outage=0) for kind in ("openai", "anthropic")
    }
    price = {"input": 1, "output": 1, "tiers": {"fast": 6}}
    providers["claude"] = shared_stack.provider(kind="anthropic", price=price)
    start(shared_stack, providers=providers, cache={"enabled": False})
    return shared_stack


@pytest.fixture(autouse=True)
def reset(stack):
    stack.sim.reset()
    yield
    await_batches(stack)


@pytest.mark.parametrize(
    ("params", "is_batched"),
    [({"speed": "fast"}, False), ({"service_tier": "standard_only"}, True)],
)
def test_only_the_standard_tier_and_speed_are_batched(stack, params, is_batched):
    (reply,) = replies(submit(stack, 1, route="claude", params=params))
    assert (reply.batched, reply.attempts) == (is_batched, 1)


def test_a_line_that_is_refused_for_being_in_a_batch_goes_live(stack):
    stack.sim.script(Raw.error(400, "This parameter is not supported in batch requests."))
    assert not replies(submit(stack, 1, route="claude"))[0].batched


@both_vendors
def test_a_line_over_the_size_limit_is_bought_once(stack, monkeypatch, kind):
    monkeypatch.setattr(batch_api, "MAX_RESULT", 5000)
    stack.sim.on("Long", Answer("word" * 200_000))
    long, short = queue_up(
        stack,
        lambda: submit(stack, 1, "Long", route=kind) + submit(stack, 1, route=kind),
        [kind],
    )
    with pytest.raises(JobFailed, match="The reply is over"):
        long.result(60)
    assert [each.billing for each in long.attempts()] == ["uncertain"]
    assert short.result(60).batched
    assert len(stack.sim.requests) == 2


def test_a_batch_with_too_many_json_values_is_halved(stack):
    stack.sim.script_batch("create", Raw.error(400, "The request has too many JSON values."))
    jobs = queue_up(stack, lambda: submit(stack, 4, route="anthropic"), ["anthropic"])
    assert all(each.batched for each in replies(jobs))
    assert stack.sim.batches[0].size == 2
