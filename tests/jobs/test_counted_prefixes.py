"""A turn is held at the count that the provider gave the turn before it, and is never above it."""

from decimal import Decimal

import pytest

from sluiceway.testing.simulator import Answer

pytestmark = pytest.mark.in_process

PRICED = {"price": {"input": 2, "cache_write": 2, "output": 20}, "max_output_tokens": 1000}
MARK = {"cache_control": {"type": "ephemeral"}}
PICTURE = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}


@pytest.fixture(scope="module")
def stack(shared_stack):
    shared_stack.sim.configure(usage=None, default=Answer("Done"))
    providers = {name: shared_stack.provider(**PRICED) for name in ("default", "other")}
    providers["claude"] = shared_stack.provider(kind="anthropic", **PRICED)
    providers["gpt"] = shared_stack.provider(vendor="openai", model="gpt-6-sim", **PRICED)
    shared_stack.start(providers=providers)
    return shared_stack


def turn(topic, count, first=()):
    """A conversation of 10 KB for each turn, whose last message has a cache mark."""
    messages = []
    for number in range(count):
        part = {"type": "text", "text": f"{topic} {number}. " + "abc " * 2500}
        messages += [{"role": "user", "content": [part]}, {"role": "assistant", "content": "Done"}]
    part |= MARK
    messages[0]["content"] += first
    return messages[:-1]


def hold_for(stack, messages, **fields):
    job = stack.client.submit(messages=messages, **fields)
    job.result(30)
    (attempt,) = job.attempts()
    assert attempt.cost_usd <= attempt.hold_usd
    return attempt.hold_usd


@pytest.mark.parametrize("route", ["default", "claude"])
def test_the_fortieth_turn_needs_room_for_little_more_than_it_can_cost(stack, route):
    assert hold_for(stack, turn("Long", 39), route=route) > Decimal("0.79")

    assert Decimal("0.22") < hold_for(stack, turn("Long", 40), route=route) <= Decimal("0.30")


@pytest.mark.parametrize(
    "change",
    [
        {"account": "another"},
        {"route": "other"},
        {"params": {"tools": [{"type": "function", "function": {"name": "look"}}]}},
        {"system": "Be brief."},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_count_serves_only_the_same_prompt_account_and_provider(stack, change):
    hold_for(stack, turn(change, 5))

    assert hold_for(stack, turn(change, 6), **change) > Decimal("0.14")
    assert hold_for(stack, turn(change, 6)) < Decimal("0.08")


def test_a_count_is_not_used_if_it_may_cover_only_a_part_of_the_prompt(stack):
    trimmed = {"params": {"transforms": ["middle-out"]}}
    hold_for(stack, turn("Trimmed", 5), **trimmed)

    assert hold_for(stack, turn("Trimmed", 6), **trimmed) > Decimal("0.14")


def test_a_picture_at_an_address_is_held_whole_on_every_turn(stack):
    hold_for(stack, turn("Picture", 5, [PICTURE]))

    assert Decimal("0.16") < hold_for(stack, turn("Picture", 6, [PICTURE])) < Decimal("0.2")


@pytest.mark.parametrize("route", ["claude", "gpt"])
def test_a_count_serves_the_next_turn_wherever_our_marks_were(stack, route):
    messages = [{"role": "system", "content": "Rules.\n" * 3000}]
    for number in range(4):
        messages.append({"role": "user", "content": f"Part {number}. " + "abc " * 2500})
        hold = hold_for(stack, messages, route=route, account="marked")
        assert not number or hold < Decimal("0.072")
        messages.append({"role": "assistant", "content": "Done"})
