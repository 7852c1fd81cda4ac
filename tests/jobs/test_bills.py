"""Whatever is sent can be priced: it is held beforehand and recorded afterwards, or refused."""

import random
from collections import Counter
from decimal import Decimal

import pytest

from sluiceway import JobFailed
from sluiceway.testing.simulator import Answer, Raw, Usage
from tests.support.alerts import alert_inbox
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process

BY_HAND = {"input": 2, "output": 8}
# For each provider, the vendor that its simulator plays, and its settings.
CLAUDE, GPT = (
    (None, {"kind": "anthropic"}),
    ("openai", {"vendor": "openai", "model": "gpt-6.2-sol"}),
)
PUBLISHED = {"price": None}
PROVIDERS = {
    "audio": ("openai", {"vendor": "openai", "model": "gpt-audio"} | PUBLISHED),
    "chat": ("openai", GPT[1] | {"api": "chat"} | PUBLISHED),
    "responses": ("openai", GPT[1] | {"api": "responses"} | PUBLISHED),
    "opus": (None, CLAUDE[1] | {"model": "claude-opus-5"} | PUBLISHED),
    "gemini": ("gemini", {"vendor": "gemini", "price": BY_HAND | {"audio_input": 6}}),
    "claude": CLAUDE,
    "gpt": ("openai", GPT[1] | {"api": "responses"}),
    "searcher": ("openai", {"vendor": "openai", "model": "gpt-5-search-api"}),
    "priced_searcher": (
        None,
        {"model": "sonar", "price": BY_HAND | {"per_1000_calls": {"web_search": 12}}},
    ),
    # Tests of these leave something behind in the limiter or the alerts, so each has its own.
    "doubled": GPT,
    "ultrafast": GPT,
    "surprising": CLAUDE,
}
CLAUDES_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
PDF = {"type": "document", "source": {"type": "url", "url": "https://example.com/report.pdf"}}


@pytest.fixture(scope="module")
def sims(shared_stack):
    url, shared_stack.alerts = shared_stack.enter_context(alert_inbox())
    sims, providers = {}, {}
    for name, (vendor, settings) in PROVIDERS.items():
        sims[name] = shared_stack.simulator(vendor=vendor, usage=None)
        providers[name] = shared_stack.provider(sims[name], **{"price": BY_HAND} | settings)
    routes = {"default": ["claude"]}
    budget = {"daily_usd": "unlimited"}
    shared_stack.start(providers=providers, routes=routes, budget=budget, alerts_url=url)
    return sims


@pytest.fixture
def client(shared_stack, sims):
    for sim in sims.values():
        sim.reset()
    return shared_stack.client


def ended(job):
    try:
        return job.result(60)
    except JobFailed as failure:
        return failure


def attempt(client, route, content="Hello", **params):
    """The ledger's row for one answered call."""
    job = client.submit(messages=asking(content), route=route, params=params, cache=False)
    job.result(60)
    (row,) = job.attempts()
    return row


def asking(content):
    return [{"role": "user", "content": content}]


def clip(characters=400, format_="wav"):
    return {"type": "input_audio", "input_audio": {"data": "A" * characters, "format": format_}}


def in_a_tool_result(block):
    call = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [block]}
    return [*asking("Read it"), {"role": "assistant", "tool_calls": [call]}, *asking([result])]


def claude_reply(**usage):
    content = [{"type": "text", "text": "Hi"}]
    usage = {"input_tokens": 10, "output_tokens": 20} | usage
    return Raw(200, {"content": content, "stop_reason": "end_turn", "usage": usage})


def test_audio_is_held_and_recorded_at_its_own_rate(client, sims):
    client.set_budget("listener", daily_usd=1)
    sims["audio"].script(*[Answer(usage=Usage(10_020, 10, audio_input_tokens=10_000))] * 30)
    fields = {"messages": asking([clip()]), "route": "audio", "account": "listener", "cache": False}
    outcomes = [ended(job) for job in [client.submit(**fields) for _ in range(30)]]
    costs = [each.cost_usd for each in outcomes if not isinstance(each, JobFailed)]
    assert costs == [Decimal("0.32015")] * 2
    assert sims["audio"].totals.calls == 2


def test_a_long_clip_is_held_by_its_size(client):
    row = attempt(client, "audio", [clip(13_000_000, "mp3")])
    assert Decimal("0.78") <= row.cost_usd <= row.hold_usd


@pytest.mark.parametrize(
    ("route", "params", "searches"),
    [
        ("claude", {"tools": [CLAUDES_SEARCH | {"max_uses": 3}]}, 3),
        ("claude", {"tools": [CLAUDES_SEARCH]}, 5),
        ("gpt", {"tools": [{"type": "web_search"}], "max_tool_calls": 7}, 7),
        ("gpt", {"tools": [{"type": "web_search"}]}, 5),
    ],
)
def test_a_web_search_is_bounded_and_its_fees_and_results_are_held(
    client, sims, route, params, searches
):
    row = attempt(client, route, **params)
    billed = sims[route].requests[0].usage
    for_tokens = Decimal(2 * billed.input_tokens + 8 * billed.output_tokens) / 10**6
    assert billed.web_searches == searches
    assert row.cost_usd == for_tokens + searches * Decimal("0.01") <= row.hold_usd


def test_a_search_that_a_budget_cannot_hold_is_not_sent(client, sims):
    client.set_budget("frugal", daily_usd="0.02")
    params = {"tools": [CLAUDES_SEARCH | {"max_uses": 3}]}
    job = client.submit("News?", route="claude", account="frugal", params=params, max_tokens=100)
    assert (ended(job).kind, sims["claude"].totals.calls) == ("budget", 0)


def test_a_model_that_always_searches_pays_its_fee(client, sims):
    sims["priced_searcher"].script(Answer(usage=Usage(10, 20)))
    assert attempt(client, "priced_searcher").cost_usd == Decimal("0.01218")


def test_a_pdf_in_a_tool_result_is_held_as_at_the_top_level(client):
    job = client.submit(messages=in_a_tool_result(PDF), route="claude")
    job.result(60)
    (nested,), top = job.attempts(), attempt(client, "claude", [PDF])
    assert Decimal("0.06") < nested.cost_usd < top.hold_usd < nested.hold_usd


@pytest.mark.parametrize(("options", "rate"), [({}, "2.5"), ({"ttl": "12h"}, "4")])
def test_cache_writes_cost_more_than_a_hand_set_input_rate(client, sims, options, rate):
    params = {"prompt_cache_options": options}
    written = Usage(
        40_000, 0, cache_write_tokens=40_000, cache_write_12h_tokens=40_000 * len(options)
    )
    sims["gpt"].script(Answer(usage=written))
    job = client.submit("語" * 13_334, route="gpt", params=params, max_tokens=1)
    reply = job.result(60)
    assert reply.cache_write_tokens == 40_000
    assert reply.cost_usd == Decimal(rate) * Decimal("0.04") <= job.attempts()[0].hold_usd


def test_a_compaction_is_held_and_recorded_beside_the_answer(client, sims):
    runs = [
        {"type": "compaction", "input_tokens": 50_000, "output_tokens": 3_000},
        {"type": "message", "input_tokens": 3_000, "output_tokens": 4_000},
    ]
    sims["claude"].script(claude_reply(input_tokens=3_000, output_tokens=4_000, iterations=runs))
    edits = {"edits": [{"type": "compact_20260112"}]}
    row = attempt(client, "claude", "x" * 50_000, context_management=edits)
    assert row.cost_usd == Decimal("0.162") <= row.hold_usd


@pytest.mark.parametrize(
    ("route", "content", "params", "named"),
    [
        ("gpt", "Hi", {"service_tier": "ultrafast"}, "`tiers.ultrafast`"),
        ("gpt", "Hi", {"tools": [{"type": "code_interpreter"}]}, "`per_1000_calls.code_interp"),
        ("gpt", "Hi", {"tools": [{"type": "image_generation"}]}, "`image_generation`"),
        ("gpt", "Hi", {"reasoning": {"mode": "pro"}}, "`reasoning.mode`"),
        ("doubled", [clip()], {}, "`audio_input`"),
        ("gemini", "Hi", {"modalities": ["text", "audio"]}, "`audio_output`"),
        ("searcher", "Hi", {}, "`per_1000_calls.web_search`"),
        ("claude", "Hi", {"fallbacks": "default"}, "`fallbacks`"),
        ("claude", "Hi", {"tools": [{"type": "advisor_20260301"}]}, "`advisor`"),
        ("claude", "Hi", {"thread": {"type": "continue"}}, "`thread`"),
    ],
)
def test_what_has_no_price_is_refused_unsent(client, sims, route, content, params, named):
    failure = ended(client.submit(messages=asking(content), route=route, params=params))
    assert sims[route].totals.calls == 0
    assert (failure.kind, named in str(failure)) == ("bad_request", True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("category", "usd"), [("cyber", "0"), ("bio", "0.08")])
def test_an_early_refusal_costs_what_its_category_does(client, sims, category, usd, stream):
    sims["claude"].script(Answer(refusal="No", refusal_category=category))
    job = client.submit("x" * 160_000, route="claude", stream=stream)
    assert ended(job).kind == "refusal"
    assert [(row.cost_usd, row.uncertain_usd) for row in job.attempts()] == [(Decimal(usd), 0)]


def test_holds_learn_a_dearer_default_tier_but_not_for_a_call_that_names_its_own(client, sims):
    sims["doubled"].configure(default_tier="priority", use_whole_cap=True)
    first, second = attempt(client, "doubled"), attempt(client, "doubled")
    assert first.hold_usd < first.cost_usd == second.cost_usd <= second.hold_usd

    named = attempt(client, "doubled", service_tier="default")
    assert sims["doubled"].requests[-1].body["service_tier"] == "default"
    assert first.cost_usd / 2 == named.cost_usd <= named.hold_usd < first.cost_usd


def test_a_tier_with_no_price_is_uncertain_and_raises_the_holds(client, sims):
    sims["ultrafast"].configure(default_tier="ultrafast")
    first, second = attempt(client, "ultrafast"), attempt(client, "ultrafast")
    assert (first.billing, first.uncertain_usd) == ("uncertain", first.hold_usd)
    assert second.uncertain_usd == 6 * first.hold_usd


def test_a_count_with_no_price_is_uncertain_and_raises_one_alert(shared_stack, client, sims):
    for _ in range(2):
        sims["surprising"].script(claude_reply(server_tool_use={"map_lookup_requests": 2}))
        row = attempt(client, "surprising")
        assert (row.cost_usd, row.uncertain_usd) == (0, row.hold_usd)

    def alerts():
        return [each for each in shared_stack.alerts if each.get("provider") == "surprising"]

    (alert,) = wait_until(alerts)
    assert (alert["event"], alert["missing"]) == ("unpriced", "per_1000_calls.map_lookup")
    assert shared_stack.logs.count("surprising billed for something") == 1


def test_a_paused_turn_is_incomplete_and_is_not_cached(client, sims):
    sims["claude"].script(Answer("Let me search.", finish_reason="pause_turn"))
    paused = client.submit("What is new?", route="claude", cache=True)
    assert (ended(paused).kind, paused.attempts()[0].billing) == ("incomplete", "billed")
    assert client.submit("What is new?", route="claude", cache=True).result(60).source == "provider"


# The vendors' price lists, written out: USD a million for input, a cache read, output and audio.
LISTED = {
    "audio": ("2.5", "2.5", "10", "32"),
    "chat": ("2", "0.1", "10", "2"),
    "responses": ("2", "0.1", "10", "2"),
    "opus": ("5", "0.5", "25", "0"),
    "gemini": ("2", "2", "8", "6"),
}
TIER_FACTORS = {"default": 1, "standard": 1, "flex": Decimal("0.5"), "priority": 2, "fast": 2}


def vendors_bill(route, request):
    """What the simulated vendor charges for a request in its books."""
    if not (used := request.usage):
        return 0
    text, read, output, audio = map(Decimal, LISTED[route])
    kept_long = used.cache_write_1h_tokens + used.cache_write_12h_tokens
    plain = used.input_tokens - used.cached_tokens - used.cache_write_tokens
    per_million = (
        (plain - used.audio_input_tokens) * text
        + used.audio_input_tokens * audio
        + used.cached_tokens * read
        + (used.cache_write_tokens - kept_long) * text * Decimal("1.25")
        + kept_long * text * 2
        + used.output_tokens * output
    )
    region = Decimal("1.1") if request.body.get("inference_geo") == "us" else 1
    for_tokens = per_million * TIER_FACTORS[request.service_tier] * region / 10**6
    return for_tokens + used.web_searches * Decimal("0.01")


KINDS = {  # And the routes that take each.
    "text": list(LISTED),
    "image": ["chat", "responses", "opus", "gemini"],
    "audio": ["audio", "gemini"],
    "file": ["chat", "responses", "opus"],
    "nested file": ["opus"],
    "function": ["responses", "opus", "gemini"],
    "search": ["responses", "opus"],
    "tier": ["chat", "responses", "opus", "gemini"],
    "cache": ["chat", "responses", "opus"],
    "long cache": ["responses", "opus"],
}


def mixed_request(kind, rng):
    """A request of this kind, with some of the others that its route takes mixed in."""
    route = rng.choice(KINDS[kind])
    kinds = {kind} | {each for each in KINDS if route in KINDS[each] and rng.random() < 0.15}
    is_claude, params = route == "opus", {}
    text = {"type": "text", "text": rng.choice(["Hello ", "語"]) * rng.choice([3, 1500, 1700])}
    parts, tools = [text], []
    if "image" in kinds:
        image = {"url": "https://example.com/a.png", "detail": rng.choice(["low", "high"])}
        parts.append({"type": "image_url", "image_url": image})
    if "audio" in kinds:
        parts.append(clip(rng.randrange(400, 400_000, 4), rng.choice(["wav", "mp3"])))
    if "file" in kinds:
        parts.append({"type": "file", "file": {"file_id": "file_1"}})
    if "function" in kinds:
        tools.append({"type": "function", "function": {"name": "read"}})
    if "search" in kinds and is_claude:
        tools.append(CLAUDES_SEARCH | rng.choice([{}, {"max_uses": 1}, {"max_uses": 2}]))
    elif "search" in kinds:
        tools.append({"type": "web_search"})
        params["max_tool_calls"] = rng.choice([1, 2, 3])
    if "tier" in kinds and is_claude:
        params |= rng.choice([{"speed": "fast"}, {"inference_geo": "us"}])
    elif "tier" in kinds:
        params["service_tier"] = rng.choice(["priority", "flex" if route == "gemini" else "fast"])
    if kinds & {"cache", "long cache"}:
        text["text"] = f"Notes {rng.randrange(3)} " * 800
        if is_claude:
            ttl = "1h" if "long cache" in kinds else "5m"
            text["cache_control"] = {"type": "ephemeral", "ttl": ttl}
        elif "long cache" in kinds:
            params["prompt_cache_options"] = {"ttl": "12h"}
    messages = [*(in_a_tool_result(PDF) if "nested file" in kinds else ()), *asking(parts)]
    return {
        "messages": messages,
        "route": route,
        "params": params | ({"tools": tools} if tools else {}),
        "max_tokens": rng.choice([50, 1000, 4000]),
        "stream": rng.random() < 0.3,
        "cache": False,
    }


def billed_by_user(sims):
    """The vendors' bills by `user`, which tells whose call each was."""
    bills = Counter()
    for route in LISTED:
        for request in sims[route].requests:
            user = request.body.get("user") or request.body["metadata"]["user_id"]
            bills[user] += vendors_bill(route, request)
    return bills


@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_vendors_bill_is_within_the_budget_and_the_ledgers_bounds(client, sims, seed):
    rng, account, budget = random.Random(seed), f"mixed {seed}", Decimal(0)
    for route in LISTED:
        faults = {"no_usage": 0.04, "cut": 0.02, "server": 0.02}
        sims[route].configure(use_whole_cap=True, faults=faults, seed=seed)
    answered, refused, jobs = Counter(), 0, {}
    # Each round has one request of each kind, and more room in the budget than the last.
    for room in ("0.05", "0.2", "0.5", "1", "2", "4", "8", "16", "32", "32"):
        used = client.usage(account=account)
        budget = used.cost_usd + used.uncertain_usd + Decimal(room)
        client.set_budget(account, daily_usd=budget)
        submitted = {}
        for kind in KINDS:
            request, user = mixed_request(kind, rng), str(len(jobs))
            request["params"]["user"] = user
            submitted[kind] = jobs[user] = client.submit(**request, account=account)
        for kind, job in submitted.items():
            if isinstance(outcome := ended(job), JobFailed):
                assert outcome.kind == "budget", outcome
                refused += 1
            else:
                answered[kind] += 1
        assert billed_by_user(sims).total() <= budget

    bills = billed_by_user(sims)
    for user, job in jobs.items():
        rows = job.attempts()
        cost, uncertain = (sum(getattr(r, n) for r in rows) for n in ("cost_usd", "uncertain_usd"))
        assert cost <= bills[user] <= cost + uncertain
        assert all(row.cost_usd <= row.hold_usd for row in rows)
    used = client.usage(account=account)
    assert used.cost_usd <= bills.total() <= used.cost_usd + used.uncertain_usd
    # Refusing or doubting everything would satisfy all of that.
    assert min(answered[kind] for kind in KINDS) >= 3, answered
    assert refused >= 10
    assert used.cost_usd >= bills.total() * Decimal("0.7")
