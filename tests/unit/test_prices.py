"""Holds, charges, the estimate for the rate limit, and where prices come from."""

from datetime import UTC, datetime
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from sluiceway.calls.call import Call, Overrun, Response, Tokens
from sluiceway.calls.tokens import estimate_input
from sluiceway.config.sections import Price, ProviderSettings
from sluiceway.errors import ConfigError
from sluiceway.money.prices import PriceList
from sluiceway.money.pricing import CurrentPrices, price_list
from sluiceway.units import to_usd

USUAL = {"input": "0.10", "cached_input": "0.01", "output": "0.50"}
LOCAL = "http://127.0.0.1:1/v1"
TOOLS = [{"type": "function", "function": {"name": "lookup", "description": "x" * 400}}]


def prices(**rates):
    return PriceList.of(Price(**rates))


def call(content="Hi", max_tokens=1000, schema=None, **params):
    return Call([{"role": "user", "content": content}], max_tokens, params, schema)


def cost(listed, tokens, tier=None):
    return to_usd(listed.charge(tokens, tier)[0])


def picture(url):
    return [{"type": "image_url", "image_url": {"url": url}}]


def looked_up(**fields):
    return price_list("main", ProviderSettings(**fields))


@pytest.mark.parametrize(
    ("used", "usd"),
    [((200, 50), "0.000175"), ((500, 150), "0.000475"), ((300, 100), "0.0003"), ((0, 0), "0")],
)
def test_a_cost_is_exact(used, usd):
    assert cost(prices(input=0.50, output=1.50), Tokens(*used)) == Decimal(usd)


def test_each_part_has_its_own_rate():
    listed = prices(**USUAL, cache_write="0.125")
    assert cost(listed, Tokens(10_000, 500, cached=8_000, reasoning=300)) == Decimal("0.00053")
    assert cost(listed, Tokens(10_000, 500, 8_000, 1_000, 300)) == Decimal("0.000555")
    assert cost(prices(input=0, output=1, reasoning=3), Tokens(0, 5, reasoning=2)) == Decimal(
        "9e-6"
    )


def test_a_cost_is_rounded_up_once():
    assert prices(input="0.0001", output="0.0001").charge(Tokens(3, 3), None)[0] == 1


def test_the_tier_that_the_reply_names_sets_the_price():
    listed, used = prices(**USUAL), Tokens(10, 20)
    tiers = [None, "default", "unheard_of", "flex", "priority", "fast"]
    assert [listed.charge(used, tier)[0] / 11_000 for tier in tiers] == [1, 1, 1, 0.5, 2, 2]
    assert listed.charge(used, "flex")[1] == {
        "tier": "flex",
        "input": "0.05",
        "cached_input": "0.005",
        "cache_write": "0.05",
        "output": "0.25",
        "reasoning": "0.25",
    }


def test_long_context_rates_apply_to_the_whole_call():
    listed = prices(input=1, output=2, long_context={"above": 1000, "input": 2, "output": 3})
    assert cost(listed, Tokens(1000, 10)) == Decimal("0.00102")
    assert cost(listed, Tokens(1001, 10)) == Decimal("0.002032")


def test_a_penny_job_holds_a_penny():
    assert to_usd(prices(input=0, output=10).hold(call())) == Decimal("0.01")


def test_a_hold_takes_the_dearer_of_the_default_and_the_requested_tier():
    hold = prices(**USUAL).hold
    assert hold(call(service_tier="flex")) >= hold(call())
    assert hold(call(service_tier="priority")) >= 2 * hold(call())
    assert hold(call(service_tier=["not", "a", "name"])) >= hold(call())


def test_a_hold_covers_all_that_is_sent():
    hold = prices(input="0.001", output=0).hold  # One nano-dollar a token.
    assert hold(call("語" * 1000)) > 3000
    assert hold(call(tools=TOOLS)) > hold(call()) + 400
    assert hold(call(schema={"description": "x" * 400})) > hold(call()) + 400
    assert hold(call(picture("https://example.com/a.png"))) > 50_000
    assert hold(call(picture("data:image/png;base64," + "A" * 10**6))) < 51_000


def test_a_prediction_is_held_as_output():
    prediction = {"type": "content", "content": "x" * 5000}
    assert prices(input=0, output="0.001").hold(call(prediction=prediction)) > 6000


rate = st.decimals(0, 100, places=5)
rates = st.fixed_dictionaries(
    {"input": rate, "output": rate},
    optional={"cached_input": rate, "cache_write": rate, "reasoning": rate},
)


@settings(derandomize=True, database=None, deadline=None)
@given(rates, rates, st.text(), st.sampled_from([None, "flex", "priority"]), st.data())
def test_no_charge_passes_its_hold(short, long, prompt, tier, data):
    def up_to(most):
        return data.draw(st.integers(0, most))

    listed = prices(**short, long_context={**long, "above": 1 + up_to(20)})
    asked = call(prompt, 1 + up_to(10**6), service_tier=tier)
    sent, written = up_to(len(prompt.encode()) + 50), up_to(asked.max_tokens)
    used = Tokens(sent, written, up_to(sent), up_to(sent), up_to(written))
    for served in (tier, None):
        assert 0 <= listed.charge(used, served)[0] <= listed.hold(asked)


def test_the_estimate_is_a_quarter_of_the_bytes():
    def estimate(asked):
        return estimate_input(asked.messages, asked.params, asked.schema)

    assert estimate(call("12345", temperature=1)) == 2
    assert estimate(call([{"type": "text", "text": "語語語語"}])) == 3
    assert estimate(call("\ud800")) == 1
    assert estimate(call(tools=TOOLS)) > 100
    assert estimate(call(schema={"description": "x" * 400})) > 100
    assert estimate(call(picture("data:image/png;base64," + "A" * 10**6))) == 1000


@pytest.mark.parametrize(
    "fields",
    [
        {"kind": "offline"},
        {"kind": "compatible", "model": "gpt-4o-mini", "base_url": LOCAL},
        {"kind": "compatible", "model": "m", "base_url": LOCAL, "headers": {"X-Title": "app"}},
        {"kind": "openai", "model": "m", "api_key": "k", "price": "free"},
        {"kind": "openai", "model": "m", "api_key": "k", "price": {"input": 0, "output": 0}},
    ],
)
def test_what_is_free(fields):
    listed = looked_up(**fields)
    assert listed.free
    assert listed.hold(call()) == listed.charge(Tokens(10, 20), "priority")[0] == 0


@pytest.mark.parametrize(
    "fields",
    [
        {"kind": "openai", "model": "unheard-of", "api_key": "k"},
        {"kind": "openai", "model": "text-embedding-3-small", "api_key": "k"},
        {"base_url": LOCAL, "api_key": "k"},
        {"base_url": LOCAL, "headers": {"api-key": "k"}},
        {"base_url": f"{LOCAL}?key=k"},
        {"base_url": "http://me:k@127.0.0.1:1/v1"},
    ],
)
def test_an_unknown_price_is_never_zero(fields):
    with pytest.raises(ConfigError, match=r"\[providers.main\] set `price = "):
        looked_up(**{"kind": "compatible", "model": "gpt-4o-mini"} | fields)


@pytest.mark.parametrize("tier", ["default", "flex", "priority"])
@pytest.mark.parametrize("sent", [10_000, 272_000, 272_001])
def test_published_prices_agree_with_their_source(tier, sent):
    from genai_prices import Usage, calc_price

    listed = looked_up(kind="openai", model="gpt-6-luna", api_key="k")
    usage = Usage(input_tokens=sent, output_tokens=500, cache_read_tokens=8, cache_write_tokens=40)
    source = calc_price(
        usage, "gpt-6-luna", provider_id="openai", price_context={"service_tier": tier}
    )
    assert cost(listed, Tokens(sent, 500, 8, 40), tier) == source.total_price


def test_a_vendor_is_known_by_its_address():
    azure = "https://acme.openai.azure.com/openai/v1"  # Only matched: nothing is sent.
    assert not looked_up(kind="compatible", model="gpt-4o-mini", base_url=azure, api_key="k").free


def test_an_image_is_allowed_for_by_its_detail():
    def held(detail):
        image = {"type": "image_url", "image_url": {"url": "a.png", "detail": detail}}
        return to_usd(prices(input=2, output=0).hold(call([image] * 120)))

    assert (round(held("low"), 2), round(held("high"))) == (Decimal("0.72"), 12)


def test_a_regional_endpoint_costs_a_tenth_more():
    def at(url):
        listed = looked_up(kind="openai", model="gpt-6-luna", api_key="k", base_url=url)
        return cost(listed, Tokens(1000, 1000))

    assert at("https://eu.api.openai.com/v1") == at(None) * Decimal("1.1")


def test_a_published_price_is_looked_up_again_each_day():
    clock = [datetime(2026, 7, 29, 23, 59, tzinfo=UTC).timestamp()]
    provider = ProviderSettings(kind="openai", model="gpt-5.6-luna", api_key="k")
    daily = CurrentPrices("main", provider, lambda: clock[0])
    before = cost(daily.now(), Tokens(1000))
    clock[0] += 120
    assert (before, cost(daily.now(), Tokens(1000))) == (Decimal("0.001"), Decimal("0.0002"))


@pytest.mark.parametrize("price", [None, {"input": 5, "output": 25}])
def test_anthropics_cache_is_priced_by_its_lifetime_and_held_for(price):
    listed = looked_up(kind="anthropic", model="claude-opus-5", api_key="k", price=price)
    parts = [
        {},
        {"cached": 1000},
        {"cache_write": 1000},
        {"cache_write": 1000, "cache_write_long": 1000},
    ]
    assert [cost(listed, Tokens(1000, **part)) * 1000 for part in parts] == [5, 0.5, 6.25, 10]
    assert cost(listed, Tokens(1000), "batch") == Decimal("0.0025")

    for control, used in (({}, parts[2]), ({"ttl": "1h"}, parts[3])):
        asked = call([{"type": "text", "text": "x" * 1000, "cache_control": control}], 1)
        assert 1 < listed.hold(asked) / listed.charge(Tokens(1000, **used), None)[0] < 1.4


def test_a_batch_is_half_price_where_the_catalogue_lists_no_such_rate():
    listed = looked_up(kind="openai", model="text-embedding-3-small", api="embeddings", api_key="k")
    assert cost(listed, Tokens(1000), "batch") == cost(listed, Tokens(1000)) / 2 > 0


def test_fast_and_regional_inference_are_held_for():
    listed = looked_up(kind="anthropic", model="claude-opus-5", api_key="k")
    served = Response(
        "billed", tokens=Tokens(2, 1000), service_tier="fast", surcharge=Decimal("1.1")
    )
    assert to_usd(billed := listed.bill(served)[0]) == Decimal("0.055022")
    assert (
        listed.hold(call(speed="fast"))
        < billed
        < listed.hold(call(speed="fast", inference_geo="us"))
    )


def test_an_overrun_is_measured_but_a_search_fee_is_not_taken_for_one():
    listed = prices(input=0, output=1)
    served = Response("billed", tokens=Tokens(10, 1500), cost=3_000_000)
    assert (overrun := listed.overrun(call(), served)) == Overrun(tokens=500, percent=200)
    assert listed.hold(call(), overrun) == 3_000_000
    assert listed.overrun(call(plugins=[{"id": "web"}]), served).percent == 100


def test_a_price_that_varies_by_the_hour_is_held_at_its_peak_and_recorded_as_it_is():
    provider = ProviderSettings(
        kind="compatible", model="deepseek-chat", base_url="https://api.deepseek.com", api_key="k"
    )  # The address is only matched: nothing is sent.
    hours = [price_list("main", provider, datetime(2025, 6, 2, h, tzinfo=UTC)) for h in (10, 20)]
    by_day, by_night = (cost(each, Tokens(1000, 1000)) for each in hours)
    assert by_night == by_day / 2
    assert hours[0].hold(call()) == hours[1].hold(call())


def test_the_prices_that_an_open_batch_stored_before_audio_and_fees_still_open():
    rates = {"input": "1", "cached_input": "1", "cache_write": "1", "output": "4", "reasoning": "4"}
    stored = {"tiers": {"default": [{"start": 0} | rates]}, "low_detail_tokens": 3000}
    as_json = TypeAdapter(PriceList)
    assert cost(as_json.validate_python(stored), Tokens(1000, 1000)) == Decimal("0.005")

    today = looked_up(kind="openai", model="gpt-audio", api_key="k")
    assert as_json.validate_json(as_json.dump_json(today)) == today
