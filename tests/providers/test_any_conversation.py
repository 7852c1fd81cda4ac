"""Whatever is valid in one dialect is valid in each other one, by the simulator's rules."""

import copy
import json
import re
from random import Random

import pytest

from sluiceway.calls.recovery import NEW
from sluiceway.config.sections import ProviderSettings
from sluiceway.dialects.table import DIALECTS
from sluiceway.providers.adapter import Adapter
from sluiceway.requests.kinds import kind_of
from sluiceway.schemas import Request
from sluiceway.testing.simulator import messages
from sluiceway.testing.simulator.options import Options
from sluiceway.testing.simulator.provider import READERS
from sluiceway.testing.simulator.steps import Refused
from tests.providers.conversations import IMAGE_URL, PNG, WRITERS

SEEDS = range(120)
PATHS = {"chat": "chat/completions", "responses": "responses", "messages": "messages"}
CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
TARGETS = {
    "openai chat": {"kind": "openai", "vendor": "openai", "api": "chat"},
    "openai responses": {"kind": "openai", "vendor": "openai", "api": "responses"},
    "anthropic": {"kind": "anthropic", "vendor": "anthropic"},
    "deepseek": {"kind": "compatible", "vendor": "deepseek"},
    "gemini": {"kind": "compatible", "vendor": "gemini"},
}
OWN = {"chat": "openai chat", "responses": "openai responses", "messages": "anthropic"}
PAIRS = [(dialect, target) for dialect in OWN for target in TARGETS if target != OWN[dialect]]


def refusal(path, body, vendor):
    """Why the simulator would refuse a body, or None."""
    try:
        if path == "messages":
            messages.check_version("2026-10-21", body)
        READERS[f"/v1/{path}"](body, Options(vendor=None if vendor == "anthropic" else vendor))
    except Refused as refused:
        return refused.reply.body
    return None


def sent(dialect, body, provider):
    """The path and the body that this provider gets."""
    params = {name: value for name, value in body.items() if name not in CAPS}
    conversation = params.pop(DIALECTS[dialect].conversation)
    request = Request(dialect=dialect, messages=conversation, params=params, max_tokens=4096)
    call = kind_of(request).call(request, request.messages, NEW, provider)
    assert call.unsupported is None
    prepared = (adapter := Adapter(provider)).prepare(call)
    return adapter.wire_for(prepared).path, prepared


def words(body):
    text = json.dumps(body)
    return sorted(re.findall(r"Said\d+x", text)), text.count(PNG)


def settings_of(target):
    return ProviderSettings(
        model="m", base_url="http://127.0.0.1:1", api_key="k", **TARGETS[target]
    )


@pytest.mark.parametrize("dialect", WRITERS)
def test_the_conversations_are_valid_in_their_own_dialect(dialect):
    bodies = [WRITERS[dialect](Random(seed)).body() | {"model": "m"} for seed in SEEDS]
    vendor = DIALECTS[dialect].vendor
    assert [refusal(PATHS[dialect], body, vendor) for body in bodies] == [None] * len(SEEDS)
    assert any(IMAGE_URL.partition(",")[2] in json.dumps(body) for body in bodies)


@pytest.mark.parametrize(("dialect", "target"), PAIRS)
def test_a_translation_is_valid_and_loses_no_word_or_image(dialect, target):
    provider = settings_of(target)
    for seed in SEEDS:
        body = WRITERS[dialect](Random(seed)).body()
        untouched = copy.deepcopy(body)
        path, translated = sent(dialect, body, provider)
        assert refusal(path, translated, provider.vendor) is None, seed
        assert words(translated) == words(body), seed
        assert body == untouched, seed


@pytest.mark.parametrize("target", ["anthropic", "deepseek", "openai responses"])
def test_new_turns_change_nothing_that_was_sent_before(target):
    """The provider's prompt cache and Anthropic's signatures both depend on that."""
    provider = settings_of(target)
    more = [
        {"role": "assistant", "content": "Yes"},
        {"role": "system", "content": "From now on, be brief."},
        {"role": "user", "content": "And?"},
    ]
    for seed in SEEDS:
        body = WRITERS["chat"](Random(seed)).body()
        if all(message["role"] != "assistant" for message in body["messages"][-3:]):
            _, before = sent("chat", body, provider)
            _, after = sent("chat", body | {"messages": body["messages"] + more}, provider)
            name = "input" if "input" in before else "messages"
            assert after | {name: after[name][: len(before[name])]} == before, seed
