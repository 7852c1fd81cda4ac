"""The settings of embedding routes, and the search for refused texts."""

import struct
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sluiceway import ConfigError, Settings
from sluiceway.calls.call import Fault, Response, Tokens
from sluiceway.calls.recovery import RetryState
from sluiceway.money.pricing import price_list
from sluiceway.requests.embeddings import NOT_FINITE
from sluiceway.requests.kinds import kind_of
from sluiceway.schemas import Request
from sluiceway.units import to_usd

CHAT = {"kind": "openai", "model": "chat"}
SMALL = {"kind": "openai", "model": "small", "api": "embeddings"}
PROVIDERS = {"a": SMALL, "chat": CHAT, "b": SMALL, "large": SMALL | {"model": "large"}}


def test_each_kind_has_its_default_route():
    settings = Settings(providers=PROVIDERS)
    assert (settings.route("default"), settings.route("embeddings")) == ([("chat",)], [("a",)])
    assert Settings(providers={"a": SMALL}).route("default") is None
    assert Settings(providers={"chat": CHAT}).route("embeddings") is None
    assert Settings(providers=PROVIDERS, routes={"embeddings": [["a", "b"]]}).route("embeddings")


@pytest.mark.parametrize("route", [["a", "large"], [["a", "large"]], ["a", "chat"], ["a", "rules"]])
def test_a_route_never_mixes_an_embedding_model_with_another(route):
    with pytest.raises(ConfigError, match=r"routes\.mixed: "):
        Settings(providers=PROVIDERS | {"rules": {"kind": "offline"}}, routes={"mixed": route})


def test_the_variables_alone_set_both_models(monkeypatch):
    monkeypatch.setenv("SLUICEWAY_MODEL", "openai:chat")
    monkeypatch.setenv("SLUICEWAY_EMBEDDING_MODEL", "compatible:small")
    monkeypatch.setenv("SLUICEWAY_EMBEDDING_BASE_URL", "http://127.0.0.1:1/v1")

    chat, vectors = Settings().providers.values()

    assert (chat.model, chat.base_url) == ("chat", None)
    assert (vectors.model, vectors.api, vectors.api_key) == ("small", "embeddings", None)


def test_only_an_embedding_price_may_leave_out_the_output():
    Settings(providers={"a": SMALL | {"price": {"input": 1}}})
    with pytest.raises(ConfigError, match="output"):
        Settings(providers={"chat": CHAT | {"price": {"input": 1}}})


FATES = st.sampled_from(["good", "refused", "not finite"])


@given(st.lists(FATES, min_size=1, max_size=30).filter(lambda fates: "good" in fates))
def test_each_text_is_bought_at_most_once_and_each_bad_one_is_named(fates):
    is_good = [fate == "good" for fate in fates]
    request = Request(messages=[], texts=[str(n) for n in range(len(is_good))])
    kind, provider = kind_of(request), Settings(providers={"a": SMALL}).providers["a"]
    state, bought, calls = RetryState(), [], 0

    while not calls or kind.needs_more(request, state):
        part, calls = (
            [int(text) for text in kind.call(request, [], state, provider).texts],
            calls + 1,
        )
        response = Response("rejected", Fault("too_large", "too long"))
        if all(fates[n] != "refused" for n in part):
            rows = [struct.pack("<f", n) if is_good[n] else b"" for n in part]
            response = (
                Response("billed", vectors=rows) if any(rows) else Response("billed", NOT_FINITE)
            )
            bought += part
        state = kind.advance(request, state, response) or state

    vectors = kind.answer(state, response, provider)["embedding"].tolist()
    assert vectors == [[n] if good else None for n, good in enumerate(is_good)]
    assert bought == [n for n, fate in enumerate(fates) if fate != "refused"]
    assert calls <= 3 * len(is_good)


def test_a_published_embedding_price_is_found_although_it_lists_no_output():
    hosted = SMALL | {"model": "text-embedding-3-small", "api_key": "k"}
    prices = price_list("a", Settings(providers={"a": hosted}).providers["a"])
    assert to_usd(prices.charge(Tokens(input=1_000_000), None)[0]) == Decimal("0.02")
