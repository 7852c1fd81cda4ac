"""Whole replies, tool loops and vendors' bills, through a real worker on strict simulators."""

import asyncio
import itertools
import json
import runpy
import time
from decimal import Decimal

import pytest

from sluiceway import AsyncClient, InvalidRequest, JobFailed, StreamRestarted
from sluiceway.testing.simulator import Answer, Raw, ToolCall, Usage
from tests.support import ROOT
from tests.support.waiting import wait_until

AGENT = runpy.run_path(str(ROOT / "examples" / "agent.py"))
TOOLS = {"tools": AGENT["TOOLS"]}
# For each provider, the vendor that its simulator plays, and its settings.
VENDORS = {
    "openai": ("openai", {"vendor": "openai", "model": "gpt-6-luna"}),
    "azure": ("azure", {"vendor": "azure", "api": "responses"}),
    "anthropic": (None, {"kind": "anthropic"}),
    "gemini": ("gemini", {"kind": "compatible", "vendor": "gemini"}),
    "deepseek": ("deepseek", {"kind": "compatible", "vendor": "deepseek"}),
    "openrouter": ("openrouter", {"kind": "compatible", "vendor": "openrouter"}),
    "xai": ("xai", {"kind": "compatible", "vendor": "xai"}),
    "gemini_unnamed": ("gemini", {"kind": "compatible"}),
    "deepseek_unnamed": ("deepseek", {"kind": "compatible"}),
}
# Tests of these leave something behind in the limiter, so each has its own.
OTHERS = {
    "marked_up": ("openrouter", {"vendor": "openrouter"}),
    "overrunning": ("xai", {"vendor": "xai", "reasoning_allowance": 0}),
    "guarded": (None, {}),
    "forbidden": (None, {}),
    "plain": (None, {"max_outage": 60}),
}
WHOLE = {"text", "tool_calls", "message", "reasoning", "logprobs", "annotations", "cached_tokens"}


@pytest.fixture(scope="module")
def sims(shared_stack):
    played = VENDORS | OTHERS
    sims = {name: shared_stack.simulator(vendor=played[name][0]) for name in played}
    for name in VENDORS:
        sims[name].configure(tool_turns=4, reasoning_tokens=8)
    providers = {name: shared_stack.provider(sims[name], **played[name][1]) for name in played}
    routes = {"claude_first": ["anthropic", "gemini"], "plain_first": ["plain", "gemini"]}
    shared_stack.start(providers=providers, routes=routes)
    return sims


@pytest.fixture
def client(shared_stack, sims):
    for sim in sims.values():
        sim.reset()
    return shared_stack.client


def failure(job):
    with pytest.raises(JobFailed) as failed:
        job.result(30)
    return failed.value


def with_results(messages, reply):
    results = [{"role": "tool", "tool_call_id": c["id"], "content": "7"} for c in reply.tool_calls]
    return [*messages, reply.message, *results]


def joined(events):
    """The whole of each thing that was streamed, in order."""
    groups = itertools.groupby(events, lambda each: (each.type, each.index, each.id, each.name))
    return [(*key, "".join(each.text for each in pieces)) for key, pieces in groups]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("route", VENDORS)
def test_the_agent_finishes_five_turns_and_then_replays(client, sims, capsys, route, stream):
    fields, run = {"route": route, "stream": stream, "cache": False}, f"{route} {stream}"
    answer = AGENT["answer"](client, "Any kettles?", run=run, **fields)
    turns = capsys.readouterr().out
    assert (turns.count(" -> "), "Error" in turns, answer[:9]) == (4, False, "Simulated")
    statuses = [each.status for each in sims[route].requests]
    # That model refuses tools on Chat Completions, which a worker has to be told once.
    assert statuses == [200] * 5 or (route, statuses) == ("openai", [400] + [200] * 5)

    assert AGENT["answer"](client, "Any kettles?", replay=run, **fields) == answer
    assert (capsys.readouterr().out, sims[route].totals.calls) == (turns, len(statuses))


@pytest.mark.parametrize("step", [1, 2, 3, 4, 5, 6])
def test_a_tool_loop_goes_on_at_any_other_vendor(client, step):
    names = list(VENDORS)[:7]  # With seven, these steps take every pair in both orders.
    messages = [{"role": "user", "content": f"Any kettles, by {step}?"}]
    for turn in range(8):
        route, params = names[turn * step % 7], TOOLS | {"tool_choice": "required"}
        reply = client.submit(messages=messages, params=params, route=route).result(30)
        assert (reply.provider, len(reply.tool_calls)) == (route, 1)
        messages = with_results(messages, reply)


def test_a_tool_loop_survives_a_failover_and_the_way_back(client, sims):
    messages, providers = [{"role": "user", "content": "Any lamps?"}], []
    sims["anthropic"].script("ok", *["overloaded"] * 3)
    for _ in range(3):
        reply = client.submit(messages=messages, params=TOOLS, route="claude_first").result(30)
        messages = with_results(messages, reply)
        providers.append(reply.provider)
    assert providers == ["anthropic", "gemini", "anthropic"]
    first_turn = sims["anthropic"].requests[-1].body["messages"][1]["content"]
    assert [block["type"] for block in first_turn] == ["thinking", "tool_use"]


@pytest.mark.parametrize("route", ["azure", "anthropic", "gemini", "deepseek", "openrouter"])
def test_a_reply_is_the_same_whole_streamed_cached_shared_and_replayed(client, sims, route):
    step = Answer(
        "Let me look.",
        tool_calls=(ToolCall("price", '{"item": "lamp"}'), ToolCall("in_stock")),
        reasoning="Prices first, then stock.",
        citations=("https://example.com/lamps",),
        usage=Usage(100, 20, cached_tokens=60),
        delay=0.3,
    )
    sims[route].on("Lamps", step)
    params = TOOLS | ({} if route == "anthropic" else {"logprobs": True})

    def submit(**fields):
        return client.submit("Lamps?", route=route, params=params, **fields)

    first = submit(run=f"lamps {route}")
    wait_until(lambda: sims[route].totals.calls, 30, "the call")
    shared, streamed = submit(), submit(stream=True, cache=False)
    events, whole = list(streamed.events(30)), first.result(30)
    reused = [shared, submit(), submit(replay=f"lamps {route}")]

    kept = WHOLE | {"request_id"}
    for job in reused:
        assert job.result(30).model_dump(include=kept) == whole.model_dump(include=kept)
        assert joined(job.events(30)) == joined(first.events(30))
    assert [job.result(30).source for job in reused][1:] == ["cache", "replay"]
    assert sims[route].totals.calls == 2
    assert streamed.result(30).model_dump(include=WHOLE - {"message"}) == whole.model_dump(
        include=WHOLE - {"message"}
    )
    assert streamed.result(30).message.keys() == whole.message.keys()
    assert joined(events) == joined(first.events(30))

    assert (whole.cached_tokens, whole.message["tool_calls"]) == (60, whole.tool_calls)
    assert whole.request_id == first.attempts()[0].request_id is not None
    assert whole.reasoning == (None if route == "gemini" else step.reasoning)
    assert bool(whole.logprobs) == bool(whole.annotations) == (route != "anthropic")


def test_a_reply_stores_its_texts_once_and_shows_them_everywhere(client, sims, shared_stack):
    sims["deepseek"].script(Answer("The answer", reasoning="The thought"))
    job = client.submit("Once", route="deepseek")
    message = {"role": "assistant", "content": "The answer", "reasoning_content": "The thought"}
    assert job.result(30).message == message

    ((stored,),) = shared_stack.sql("SELECT reply FROM sluiceway_jobs WHERE id = :id", id=job.id)
    assert (stored.count("The answer"), stored.count("The thought")) == (1, 1)
    shown = json.loads(shared_stack.command("show", job.id, "--json", "--texts").stdout)["reply"]
    assert (shown["message"], shown["reasoning"]) == (message, "The thought")


def test_events_come_in_order_while_the_call_runs(client, sims):
    calls = (ToolCall("price", '{"item": "lamp"}'),)
    step = Answer("One two three", tool_calls=calls, reasoning="Hm, well", chunk_delay=0.2)
    sims["deepseek"].script(step)

    async def follow():
        async with AsyncClient() as own:
            job = await own.submit("Slowly", route="deepseek", params=TOOLS, stream=True)
            events = [(event, time.time()) async for event in job.events(30)]
            return events, await job.result(30)

    timed, reply = asyncio.run(follow())
    assert timed[0][1] < sims["deepseek"].requests[0].ended_at
    assert joined(event for event, _ in timed) == [
        ("reasoning", None, None, None, "Hm, well"),
        ("text", None, None, None, "One two three"),
        ("tool_call", 0, reply.tool_calls[0]["id"], "price", '{"item": "lamp"}'),
    ]


def test_reasoning_from_a_failed_call_restarts_events_but_not_text(client, sims):
    thought = json.dumps({"choices": [{"delta": {"reasoning_content": "Hm"}}]})
    broken = Raw(200, f"data: {thought}\n\n", {"content-type": "text/event-stream"})
    sims["plain"].script(broken, Answer("Fine", delay=1))
    job = client.submit("Restart", route="plain", stream=True)
    events, texts = job.events(30), job.stream(30)

    assert next(events).text == "Hm"
    assert "".join(texts) == "Fine"
    with pytest.raises(StreamRestarted):
        next(events)


def test_what_a_provider_cannot_take_is_named_and_goes_to_the_next(client, sims):
    refused = client.submit("Hi", route="anthropic", params={"logprobs": True})
    error = failure(refused)
    assert (error.kind, "`logprobs`" in error.message) == ("bad_request", True)
    assert (refused.attempts(), sims["anthropic"].requests) == ([], [])

    reply = client.submit("Hi", route="claude_first", params={"logprobs": True}).result(30)
    assert (reply.provider, reply.cause) == ("gemini", "bad_request")
    with pytest.raises(InvalidRequest, match="models"):
        client.submit("Hi", route="openrouter", params={"models": ["dearer"]})


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("route", ["openai", "azure", "anthropic", "deepseek"])
def test_a_schema_is_met_at_the_first_try(client, route, stream):
    thing = {"type": "object", "properties": {"kind": {"enum": ["lamp"]}}, "required": ["kind"]}
    for schema in (thing, {"type": "array", "items": thing}):
        job = client.submit("A thing", schema=schema, route=route, stream=stream, cache=False)
        text, reply = "".join(job.stream(30)), job.result(30)
        assert (json.loads(text), reply.attempts) == (reply.data, 1)


def test_properties_in_another_order_are_another_call_but_the_same_key(client, sims):
    def submit(*names, **fields):
        schema = {"type": "object", "properties": {name: {"type": "string"} for name in names}}
        return client.submit(
            "Order", schema=schema | {"required": ["a", "b"]}, route="plain", **fields
        )

    first = submit("a", "b", key="order", run="order")
    assert first.result(30).source == "provider"
    assert [submit(*names).result(30).source for names in ("ba", "ab")] == ["provider", "cache"]
    assert submit("b", "a", key="order", run="order").id == first.id
    assert submit("b", "a", key="order", replay="order").result(30).data == first.result(30).data


def test_a_reported_cost_is_booked_and_raises_later_holds(client, sims):
    sims["marked_up"].configure(default=Answer(usage=Usage(250, 50), cost_usd=0.0015))
    client.set_budget(account="marked", daily_usd="0.02")
    fields = {"route": "marked_up", "account": "marked", "max_tokens": 50}
    first = client.submit("x" * 250, **fields)
    assert first.result(30).cost_usd == Decimal("0.0015") > first.attempts()[0].hold_usd

    replies = client.map({str(n): f"{n} {'x' * 250}" for n in range(30)}, timeout=60, **fields)
    assert {each.kind for each in replies.values() if isinstance(each, JobFailed)} == {"budget"}
    assert Decimal("0.015") <= client.usage(account="marked").cost_usd <= Decimal("0.02")


def test_reasoning_beyond_the_cap_is_held_for(client, sims):
    def attempt(route):
        sims[route].script(Answer(usage=Usage(10, 3020, reasoning_tokens=3000)))
        job = client.submit("Think", route=route, max_tokens=20, cache=False)
        job.result(30)
        return job.attempts()[0]

    allowed, unforeseen, learned = map(attempt, ("xai", "overrunning", "overrunning"))
    assert allowed.cost_usd == learned.cost_usd == Decimal("0.001511")
    assert [each.cost_usd <= each.hold_usd for each in (allowed, unforeseen, learned)] == [
        *(True, False, True)
    ]


def test_a_503_is_not_tried_again_before_the_time_that_it_names(client, sims):
    sims["plain"].script(Raw.error(503, "Busy", headers={"retry-after": "1.5"}))
    assert client.submit("Later", route="plain").result(30).attempts == 2
    refused, served = sims["plain"].requests
    assert served.arrived_at - refused.arrived_at >= 1.5

    sims["plain"].script(Raw.error(503, "Closed", headers={"retry-after": "86400"}))
    assert client.submit("Not today", route="plain_first").result(30).provider == "gemini"
    assert client.submit("Others go on", route="plain").result(30).attempts == 1


def test_vendors_passing_errors_are_tried_again(client, sims):
    in_flight = {"code": 402, "message": "Add credits", "metadata": {}}
    in_flight["metadata"]["reason"] = "in_flight_budget_exhausted"
    sims["plain"].script(
        Raw(402, {"error": in_flight}, {"retry-after": "0.1"}),
        Raw.error(498, "Flex tier capacity exceeded", code="capacity_exceeded"),
        Raw.error(400, "Failed to generate JSON", code="json_validate_failed"),
    )
    job = client.submit("Again", route="plain")
    job.result(30)
    kinds = [each.error for each in job.attempts()]
    assert kinds == ["rate_limit", "rate_limit", "invalid_response", None]


def test_one_accounts_blocked_requests_fail_alone(client, sims):
    blocked = {
        "injection": Raw.error(403, "Request blocked: prompt injection patterns detected"),
        "firewall": Raw(403, "<html>Access denied</html>", {"content-type": "text/html"}),
        "echo": Raw.error(400, "Unrecognized request argument supplied: insufficient_quota"),
        "picture": Raw.error(200, "Could not fetch it", code="invalid_image_url"),
    }
    assert client.submit("First", route="guarded").result(30).attempts == 1
    kinds = {}
    for word, step in blocked.items():
        sims["guarded"].on(word, step)
        jobs = [client.submit(f"{word} {n}", route="guarded", account="a") for n in range(8)]
        kinds[word] = {failure(job).kind for job in jobs}
        assert client.submit(f"Fine {len(kinds)}", route="guarded", account="b").result(30).text
    assert list(kinds.values()) == [{"refusal"}, {"auth"}, {"bad_request"}, {"bad_request"}]
    assert sims["guarded"].totals.calls == 1 + 4 * 9


def test_a_key_that_gets_nothing_but_403s_opens_the_breaker(client, sims):
    sims["forbidden"].configure(default="forbidden")
    kinds = {failure(client.submit(f"Hi {n}", route="forbidden")).kind for n in range(10)}
    assert (kinds, sims["forbidden"].totals.calls) == ({"auth"}, 5)
