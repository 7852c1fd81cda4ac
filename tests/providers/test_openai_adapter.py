"""The providers, against the simulator on loopback."""

import asyncio
import json
import logging
import os
import socket
import subprocess
import sys
import time
import tracemalloc
import zlib
from contextlib import asynccontextmanager, contextmanager
from dataclasses import asdict, replace
from urllib.parse import urlsplit

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sluiceway.calls.call import Call, Tokens
from sluiceway.config.sections import ProviderSettings
from sluiceway.errors import ConfigError
from sluiceway.providers.http.limits import delay
from sluiceway.providers.registry import check_provider, open_provider, probe
from sluiceway.providers.usage import read_usage
from sluiceway.testing.simulator import Answer, Raw, Simulator, ToolCall, Usage

KEY = "sk-test-0123456789abcdef"
HELLO = Call([{"role": "user", "content": "A private question"}], 100, {})
STREAMED = replace(HELLO, stream=True)
KM = {"type": "object", "properties": {"km": {"type": "integer"}}, "required": ["km"]}
USAGE = {"prompt_tokens": 10, "completion_tokens": 20}

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=30)
both_apis = pytest.mark.parametrize("api", ["chat", "responses"])
all_apis = pytest.mark.parametrize("api", ["chat", "responses", "messages"])
both_ways = pytest.mark.parametrize("call", [HELLO, STREAMED], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def running():
    with Simulator(usage=Usage(10, 20)) as simulator:
        yield simulator


@pytest.fixture
def server(running):
    running.reset()
    return running


def provider_at(url, **fields):
    usual = {"kind": "openai", "model": "simulated", "base_url": url, "api_key": KEY}
    if fields.get("api") == "messages":
        fields |= {"kind": "anthropic", "api": None}
    return ProviderSettings(**usual | fields)


@asynccontextmanager
async def opened(config):
    provider = open_provider("main", config)
    try:
        yield provider
    finally:
        await provider.close()


async def send(provider, call=HELLO):
    """Also checks what holds for every response."""
    pieces = []
    response = await provider.send(provider.prepare(call), pieces.append)
    text = "".join(piece.text for piece in pieces if piece.type == "text")
    assert response.fault or text == (response.text if call.stream else "")
    stored = json.dumps(asdict(response), default=str, allow_nan=False, ensure_ascii=False).encode()
    assert KEY.encode() not in stored
    message = response.fault and response.fault.message
    for label in (response.model, response.finish_reason, response.service_tier, message):
        assert label is None or ("\0" not in label and len(label) <= 500)
    return response


def call_once(config, call=HELLO):
    async def once():
        async with opened(config) as provider:
            return await send(provider, call)

    return asyncio.run(once())


def ask(server, step="ok", call=HELLO, **fields):
    server.script(step)
    return call_once(provider_at(server.url, **fields), call)


def ask_bytes(reply, call=HELLO):
    """For replies that no well-behaved HTTP server would send."""

    async def answer(reader, writer):
        await reader.readuntil(b"}")
        writer.write(reply)
        writer.close()

    async def once():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as listener:
            url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/v1"
            async with opened(provider_at(url)) as provider:
                return await send(provider, call)

    return asyncio.run(once())


@contextmanager
def dead_address():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}/v1"


def chat_reply(message, **fields):
    choice = {"message": message, "finish_reason": "stop"}
    return Raw(200, {"choices": [choice], "usage": USAGE} | fields)


def stream_of(*events):
    lines = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    return Raw(200, lines, {"content-type": "text/event-stream"})


def delta(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}


def outcome(response):
    return response.fault and response.fault.kind, response.billing


@both_apis
@both_ways
def test_an_answer(server, api, call):
    usage = Usage(10_000, 500, cached_tokens=8_000, cache_write_tokens=1_000, reasoning_tokens=300)
    step = Answer("Привіт, \0 world 😀 again", usage=usage, service_tier="flex", model="m-2026")
    response = ask(server, step, call, api=api)
    assert outcome(response) == (None, "billed")
    assert (response.text, response.finish_reason) == (step.text, "stop")
    assert (response.model, response.service_tier) == ("m-2026", "flex")
    assert response.tokens == Tokens(10_000, 500, 8_000, 1_000, 300)


@all_apis
@both_ways
def test_tool_calls_with_no_text_are_an_answer(server, api, call):
    step = Answer(tool_calls=(ToolCall("weather", '{"city": "Oslo"}'), ToolCall("time")))
    response = ask(server, step, call, api=api)
    assert (response.fault, response.text, response.finish_reason) == (None, "", "tool_calls")
    assert len({each.pop("id") for each in response.tool_calls}) == 2
    assert response.tool_calls == [
        {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}},
        {"type": "function", "function": {"name": "time", "arguments": "{}"}},
    ]


OUTCOMES = {
    "odd_chunks": (None, "billed"),
    "length": (None, "billed"),
    "no_usage": (None, "uncertain"),
    "refusal": ("refusal", "billed"),
    "content_filter": ("refusal", "billed"),
    "incomplete": ("incomplete", "billed"),
    "invalid_response": ("invalid_response", "billed"),
    "null_choices": ("invalid_response", "uncertain"),
    "oversized": ("invalid_response", "uncertain"),
    "html": ("unknown", "uncertain"),
    "request_timeout": ("timeout", "rejected"),
    **dict.fromkeys(["network", "cut", "no_finish"], ("network", "uncertain")),
    **dict.fromkeys(["rate_limit", "rate_limit_no_delay"], ("rate_limit", "rejected")),
    **dict.fromkeys(["server", "overloaded", "error_in_200"], ("server", "rejected")),
    "bad_gateway": ("server", "uncertain"),
    **dict.fromkeys(["auth", "auth_repeats_key", "forbidden"], ("auth", "rejected")),
    **dict.fromkeys(["quota", "quota_400", "quota_402"], ("quota", "rejected")),
    "rate_limit_100_hours": ("quota", "rejected"),
    **dict.fromkeys(["too_large", "request_too_large"], ("too_large", "rejected")),
    **dict.fromkeys(["bad_request", "not_found"], ("bad_request", "rejected")),
}


@all_apis
@both_ways
def test_each_kind_of_reply(server, api, call):
    async def play():
        async with opened(provider_at(server.url, api=api)) as provider:
            return {preset: outcome(await send(provider, call)) for preset in OUTCOMES}

    server.script(*OUTCOMES)
    assert asyncio.run(play()) == OUTCOMES
    assert server.totals.calls == len(OUTCOMES)


@all_apis
def test_an_error_after_streamed_text_may_have_been_billed(server, api):
    assert outcome(ask(server, "stream_error", STREAMED, api=api)) == ("server", "uncertain")


@all_apis
def test_broken_json_is_never_an_answer(server, api):
    assert outcome(ask(server, "broken_json", api=api)) == ("unknown", "uncertain")
    assert outcome(ask(server, "broken_json", STREAMED, api=api)) == ("network", "uncertain")


@all_apis
@both_ways
def test_cut_off_with_a_schema_is_incomplete(server, api, call):
    step = Answer('{"km": 1', finish_reason="length")
    assert outcome(ask(server, step, replace(call, schema=KM), api=api)) == ("incomplete", "billed")
    assert ask(server, step, call, api=api).finish_reason == "length"


def test_a_response_that_stops_at_the_cap_without_saying_so_is_cut_off(server):
    output = [{"type": "message", "content": [{"type": "output_text", "text": "Once upon"}]}]
    usage = {"input_tokens": 9, "output_tokens": HELLO.max_tokens}
    step = Raw(200, {"status": "completed", "output": output, "usage": usage})
    assert ask(server, step, api="responses").finish_reason == "length"


OVER_QUOTA = "You exceeded your current quota, please check your plan and billing details."
SPEND_CAP = {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}}
BY_THE_MINUTE = {"message": OVER_QUOTA, "details": [{"retryDelay": "7s"}]}
THROTTLED = "Rate limit reached. Please try again in 1m2.5s. Add a card at /account/billing."


@pytest.mark.parametrize(
    ("status", "body", "kind", "wait"),
    [
        (429, {"error": {"code": "credit_balance_exhausted"}}, "quota", None),
        (429, {"error": {"type": "project_spend_limit_exceeded"}}, "quota", None),
        (429, {"error": {"code": "organization_usage_limit_exceeded"}}, "quota", None),
        (429, {"error": SPEND_CAP}, "quota", None),
        (400, {"error": {"message": "Your credit balance is too low."}}, "quota", None),
        (200, {"error": {"code": 402, "message": "Insufficient credits"}}, "quota", None),
        (429, {"error": {"message": OVER_QUOTA}}, "quota", None),
        (429, {"error": {"message": "Please retry after 86400 seconds."}}, "quota", 86_400),
        (429, {"error": {"message": THROTTLED}}, "rate_limit", 62.5),
        (429, {"error": "Try again in 250ms"}, "rate_limit", 0.25),
        (429, [{"error": BY_THE_MINUTE}], "rate_limit", 7),
        (200, {"error": {"code": "rate_limit_exceeded"}}, "rate_limit", None),
        (400, {"error": {"type": "exceed_context_size_error"}}, "too_large", None),
        (400, {"object": "error", "message": "maximum context length"}, "too_large", None),
        (400, {"error": "the input length exceeds the context length"}, "too_large", None),
        (413, "<html>Too big</html>", "too_large", None),
        (500, {"error": {"message": "Context size has been exceeded."}}, "server", None),
        (400, {"error": {"code": "content_filter", "status": 400}}, "refusal", None),
        (400, {"error": {"message": "API key not valid."}}, "auth", None),
        (400, {"message": "Bad field: {'input': 'insufficient funds'}"}, "bad_request", None),
        (422, {"detail": [{"msg": "Field required"}]}, "bad_request", None),
    ],
)
def test_vendors_errors(server, status, body, kind, wait):
    fault = ask(server, Raw(status, body)).fault
    assert (fault.kind, fault.retry_after) == (kind, wait)


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"retry-after-ms": "250", "retry-after": "1"}, 0.25),
        ({"retry-after-ms": "nan", "retry-after": "7"}, 7),
        ({"retry-after": "-1", "x-ratelimit-reset-tokens": "0"}, None),
        ({"x-ratelimit-reset-requests": "1m2.5s"}, 62.5),
        (
            {
                "x-ratelimit-remaining-requests": "9",
                "x-ratelimit-reset-requests": "23h",
                "x-ratelimit-remaining-tokens": "0",
                "x-ratelimit-reset-tokens": "2s",
            },
            2,
        ),
    ],
)
def test_when_to_come_back(server, headers, wait):
    fault = ask(server, Raw(429, "Slow down", headers)).fault
    assert (fault.kind, fault.retry_after) == ("rate_limit", wait)


def test_the_forms_of_a_delay():
    now = 1_700_000_000
    times = ["2023-11-14T22:13:27Z", "Tue, 14 Nov 2023 22:13:27 GMT", "1700000007", "1700000007000"]
    assert {delay(text, now) for text in ["7", "7s", "7000ms", *times]} == {7}
    assert {delay(text, now) for text in ["", "soon", "inf", "0s", "2001-01-01T00:00Z"]} == {None}


def test_limits_are_read_from_answers_and_errors(server):
    headers = {
        "x-ratelimit-limit-requests": "500",
        "x-ratelimit-limit-tokens": "200000",
        "x-ratelimit-limit-project-tokens": "60000",
    }
    for step in (Answer(headers=headers), Raw(429, "", headers)):
        response = ask(server, step)
        assert response.limits == {"rpm": 500, "tpm": 60_000}
    for period, rpm in [("10", 3000), ("86400", None)]:
        step = Answer(headers=headers | {"x-ratelimit-renewalperiod-requests": period})
        assert ask(server, step).limits.get("rpm") == rpm
    for nonsense in ("-1", "0", "lots", "nan", "1e999"):
        response = ask(server, Answer(headers=dict.fromkeys(headers, nonsense)))
        assert response.limits == {}


@pytest.mark.parametrize(
    ("usage", "tokens"),
    [
        (USAGE | {"prompt_cache_hit_tokens": 4}, Tokens(10, 20, cached=4)),
        (USAGE | {"total_tokens": 35}, Tokens(10, 25, reasoning=5)),
        (USAGE | {"prompt_tokens_details": {"cached_tokens": -1}}, Tokens(10, 20)),
        ({"input_tokens": 9, "output_tokens": 2, "cache_read_input_tokens": 5}, Tokens(14, 2, 5)),
        ({"prompt_tokens": "10", "completion_tokens": 20.0}, Tokens(10, 20)),
        ({"prompt_tokens": 0, "completion_tokens": 0}, None),
        ({"prompt_tokens": 10}, None),
        *[(USAGE | {"prompt_tokens": bad}, None) for bad in (-1, True, 10**30, float("nan"), "x")],
    ],
)
def test_vendors_usage(usage, tokens):
    assert read_usage(usage) == tokens


def test_vendors_shapes_of_an_answer(server):
    parts = [{"type": "thinking", "text": "Hm"}, {"type": "text", "text": "Hi"}]
    assert ask(server, chat_reply({"content": parts})).text == "Hi"
    assert ask(server, chat_reply({"content": "Hi"}), STREAMED).text == "Hi"
    assert ask(server, chat_reply({"reasoning_content": "Hm"})).fault.kind == "invalid_response"
    parsed = {"name": "f", "arguments": {"a": 1}}
    for message in ({"function_call": parsed}, {"tool_calls": [{"function": parsed}]}):
        [call] = ask(server, chat_reply(message)).tool_calls
        assert call["id"]
        assert call["function"] == {"name": "f", "arguments": '{"a": 1}'}


def test_streamed_calls_that_share_an_index_stay_apart(server):
    pieces = [{"index": 0, "id": name, "function": {"name": name}} for name in "ab"]
    step = stream_of(*(delta(tool_calls=[piece]) for piece in pieces), delta("stop"))
    assert [call["id"] for call in ask(server, step, STREAMED).tool_calls] == ["a", "b"]


def test_a_running_count_in_a_cut_stream_is_not_the_bill(server):
    step = stream_of(delta(content="Hi") | {"usage": USAGE})
    assert outcome(ask(server, step, STREAMED)) == ("network", "uncertain")


def test_a_character_cut_between_events_is_joined(server):
    step = stream_of(delta(content="a\ud83d"), delta(content="\ude00\ud83d"), delta("stop"))
    assert ask(server, step, STREAMED).text == "a😀\ufffd"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_stream_may_have_any_line_ending_a_bom_and_no_last_blank_line(server, newline):
    first, last = json.dumps(delta(content="a")), json.dumps(delta("stop", content="b"))
    lines = f"\ufeffdata:{first}\n\n: ping\n\nevent: x\ndata: {last}".replace("\n", newline)
    response = ask(server, Raw(200, lines, {"content-type": "text/plain"}), STREAMED)
    assert (response.fault, response.text) == (None, "ab")


def test_hostile_values_are_made_safe(server):
    nasty, deep = "a\0\ud800" * 1000, json.loads("[" * 200 + "]" * 200)
    step = chat_reply({"content": "a\0\ud800"}, model=nasty, x={nasty: float("nan")}, y=deep)
    assert ask(server, step).text == "a\0\ufffd"
    assert ask(server, Raw.error(500, nasty)).fault.kind == "server"
    ask(server, call=replace(HELLO, messages=[{"role": "user", "content": "a\0\ud800"}]))
    assert server.requests[-1].prompt == "a\0\ud800"


FIELDS = """choices message delta content text tool_calls function name arguments index id usage
    type error code details finish_reason output status response item refusal incomplete_details"""
WORDS = "message function_call error stop length response.completed response.output_text.delta"
fields = st.sampled_from(FIELDS.split())
anything = st.recursive(
    st.none() | st.integers() | st.floats() | st.sampled_from(["", "\ud800", *WORDS.split()]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(fields, inner, max_size=4),
    max_leaves=12,
)


@both_apis
@seeded
@given(anything)
def test_no_reply_raises(running, api, value):
    choices = {"choices": [{"message": value, "delta": value}], "output": [value]}
    last = {"type": "response.completed", "response": value}
    steps = [Raw(status, json.dumps(body)) for status in (200, 400) for body in (value, choices)]
    steps.append(stream_of(value, choices, delta("stop", tool_calls=[value]), last))

    async def play():
        async with opened(provider_at(running.url, api=api)) as provider:
            for _ in steps:
                await send(provider, STREAMED)

    running.script(*steps)
    asyncio.run(play())


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (b"SSH-2.0\r\n\r\n", ("network", "uncertain")),
        (b"HTTP/1.1 200 \xff\r\n\r\n", ("unknown", "uncertain")),
        (b"HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\n\r\nplain", ("network", "uncertain")),
        (b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\nzz\r\n", ("network", "uncertain")),
        (b"HTTP/1.1 200 OK\r\ncontent-length: 99999999\r\n\r\n", ("invalid_response", "uncertain")),
        (b"HTTP/1.1 503 No\r\ncontent-length: 99\r\n\r\nhalf", ("server", "rejected")),
    ],
)
def test_broken_http(reply, expected):
    assert outcome(ask_bytes(reply)) == expected


@pytest.mark.parametrize(
    ("head", "kind"),
    [
        (b"200 OK", "invalid_response"),
        (b"200 OK\r\ncontent-type: text/event-stream", "invalid_response"),
        (b"500 No", "server"),
    ],
)
def test_a_compressed_flood_is_not_held_in_memory(head, kind):
    packer = zlib.compressobj(1, wbits=31)
    flood = b"".join(packer.compress(b" " * 2**20) for _ in range(100)) + packer.flush()
    tracemalloc.start()
    try:
        response = ask_bytes(b"HTTP/1.1 %b\r\ncontent-encoding: gzip\r\n\r\n%b" % (head, flood))
        assert tracemalloc.get_traced_memory()[1] < 40 * 2**20
    finally:
        tracemalloc.stop()
    assert response.fault.kind == kind


def test_a_call_that_never_left_is_unsent():
    with dead_address() as url:
        assert outcome(call_once(provider_at(url))) == ("network", "unsent")


@both_ways
@pytest.mark.parametrize("preset", ["timeout", "drip"])
def test_cancelling_closes_the_connection(server, call, preset):
    async def cancel():
        async with opened(provider_at(server.url)) as provider:
            sending = asyncio.create_task(send(provider, call))
            await in_flight(server, 1)
            await asyncio.sleep(0.05)
            sending.cancel()
            await in_flight(server, 0)
            assert sending.cancelled()

    server.script(preset)
    asyncio.run(cancel())


def test_connections_are_not_limited(server):
    async def crowd():
        async with opened(provider_at(server.url)) as provider:
            calls = asyncio.gather(*(send(provider) for _ in range(150)), return_exceptions=True)
            await in_flight(server, 150)
            calls.cancel()
            await in_flight(server, 0)

    server.script(*["timeout"] * 150)
    asyncio.run(crowd())


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems name the options otherwise")
def test_a_silent_call_is_probed_within_a_minute(server):
    async def options():
        async with opened(provider_at(server.url)) as provider:
            sending = asyncio.create_task(send(provider))
            await in_flight(server, 1)
            port = urlsplit(server.url).port
            found = psutil.Process().net_connections("tcp")
            (own,) = [each for each in found if each.raddr[1:] == (port,)]
            with socket.socket(fileno=os.dup(own.fd)) as copy:
                sending.cancel()
                is_on = copy.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
                return is_on, copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) < 60

    server.script("timeout")
    assert asyncio.run(options()) == (1, True)


async def in_flight(server, count):
    give_up = time.monotonic() + 20
    while server.totals.in_flight != count:
        assert time.monotonic() < give_up
        await asyncio.sleep(0.01)


def test_a_provider_gets_only_its_own_key_and_headers(server, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "foreign")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Other: foreign\nAuthorization: foreign")
    with dead_address() as elsewhere:
        monkeypatch.setenv("OPENAI_BASE_URL", elsewhere)
        monkeypatch.setenv("http_proxy", elsewhere)
        monkeypatch.setenv("no_proxy", "")
        ask(server, api_key=f"{KEY}\n")
        ask(server, kind="compatible", api_key=None, headers={"Api-Key": "own"})
    keyed, keyless = (request.headers for request in server.requests)
    assert keyed["authorization"] == f"Bearer {KEY}"
    assert ("authorization" in keyless, keyless["api-key"]) == (False, "own")
    assert "foreign" not in f"{keyed} {keyless}"


def test_a_redirect_is_not_followed(server):
    with Simulator() as elsewhere:
        response = ask(server, Raw.redirect(f"{elsewhere.url}/chat/completions"))
        assert elsewhere.requests == []
    assert outcome(response) == ("bad_request", "rejected")


def test_no_secret_or_prompt_is_kept_or_logged(server, caplog):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "openai")
    fields = {
        "base_url": server.url.replace("//", "//me:login-secret@") + "?key=query-secret",
        "headers": {"X-Gateway": "header-secret", "X-Token": "Bearer token-secret"},
    }
    echo = f"{'x' * 475} {KEY} header-secret token-secret query-secret login-secret"
    steps = ["ok", Raw.error(401, echo), Raw(200, echo), chat_reply({"content": "Hi"}, model=echo)]
    responses = [ask(server, step, **fields) for step in steps]
    assert responses[0].fault is None
    for secret in ("-secret", KEY[:8]):
        assert secret not in f"{responses} {caplog.text}"
    assert "private question" not in caplog.text


def test_the_chat_request(server):
    ask(server, call=replace(STREAMED, params={"seed": 1}, schema=KM))
    ask(server, call=replace(HELLO, schema={"type": "object"}), kind="compatible")
    hosted, local = (request.body for request in server.requests)
    assert hosted.pop("response_format")["json_schema"]["strict"] is True
    assert hosted == {
        "model": "simulated",
        "messages": HELLO.messages,
        "seed": 1,
        "max_completion_tokens": 100,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    assert local.keys() == {"model", "messages", "max_tokens", "response_format"}
    assert local["response_format"]["json_schema"]["strict"] is False


def test_the_responses_request(server):
    function = {"name": "weather", "arguments": "{}"}
    tool_call = {"id": "c", "type": "function", "function": function}
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Where?"}, picture]},
        {"role": "assistant", "tool_calls": [tool_call]},
        {"role": "tool", "tool_call_id": "c", "content": "Sunny"},
        {"role": "assistant", "content": [{"type": "text", "text": "Oslo"}]},
    ]
    params = {
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": KM}}],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "reasoning_effort": "low",
        "verbosity": "low",
    }
    assert ask(server, call=Call(messages, 100, params, KM), api="responses").fault is None
    parts = [
        {"type": "input_text", "text": "Where?"},
        {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "auto"},
    ]
    form = {"name": "answer", "strict": True, "schema": KM | {"additionalProperties": False}}
    assert server.requests[0].body == {
        "model": "simulated",
        "input": [
            {"type": "message", "role": "system", "content": "Be brief."},
            {"type": "message", "role": "user", "content": parts},
            {"type": "function_call", "call_id": "c", **function},
            {"type": "function_call_output", "call_id": "c", "output": "Sunny"},
            {"type": "message", "role": "assistant", "content": "Oslo"},
        ],
        "tools": [{"type": "function", "name": "weather", "parameters": KM, "strict": False}],
        "tool_choice": {"type": "function", "name": "weather"},
        "reasoning": {"effort": "low"},
        "text": {"format": {"type": "json_schema", **form}, "verbosity": "low"},
        "store": False,
        "max_output_tokens": 100,
    }


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"api_key": None}, "providers.main.api_key is missing"),
        ({"api_key": "${SOME_KEY}"}, "SOME_KEY"),
        ({"base_url": "${SOME_URL}"}, "SOME_URL"),
        ({"headers": {"X-Key": "${SOME_KEY}"}}, "SOME_KEY"),
        ({"api_key": "top\nsecret"}, "HTTP cannot carry"),
        ({"headers": {"X-Key": "“secret”"}}, "HTTP cannot carry"),
        ({"headers": {"X-Key: secret": ""}}, "cannot be set"),
        ({"base_url": "http://127.0.0.1:secret/v1"}, "not an address"),
        ({"base_url": "http://127.0.0.999/v1"}, "not an address"),
    ],
)
def test_settings_that_cannot_work(fields, problem):
    with pytest.raises(ConfigError, match=problem) as raised:
        check_provider("main", provider_at("http://127.0.0.1:1/v1", **fields))
    assert "secret" not in str(raised.value)


def test_checking_and_pricing_load_nothing_heavy():
    code = """
import sys, sluiceway.requests.structured, sluiceway.money.pricing, sluiceway.providers.registry
assert not {"openai", "aiohttp", "genai_prices", "jsonschema"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_probe_finds_what_is_wrong_and_spends_nothing():
    def probed(url, **fields):
        return asyncio.run(probe("main", provider_at(url, **fields)))

    with Simulator(api_key=KEY, models=("simulated", "llama:latest")) as server:
        assert probed(server.url) is None
        assert probed(server.url, model="llama") is None
        assert probed(server.url, api_key="wrong").kind == "auth"
        assert "Nearest: simulated" in probed(server.url, model="simulatd").message
        assert probed(server.root, api="messages") is None
        assert probed(server.root, api="messages", api_key="wrong").kind == "auth"
        assert server.totals.calls == 0
    with dead_address() as url:
        assert probed(url).kind == "network"


@both_ways
def test_offline_rules(call):
    def answer(*prompts, default=None):
        rules = [
            {"keywords": ["Refund", "straße"], "text": "Billing"},
            {"keywords": ["help"], "text": "Support"},
        ]
        messages = [{"role": "user", "content": prompt} for prompt in prompts]
        config = ProviderSettings(kind="offline", rules=rules, default=default)
        response = call_once(config, replace(call, messages=messages))
        assert response.billing == "unsent"
        return response.fault.kind if response.fault else response.text

    assert answer("Help with a REFUND") == "Billing"
    assert answer([{"type": "text", "text": "STRASSE"}]) == "Billing"
    assert answer("refund", "help") == "Support"
    assert answer("Hello", default="Later") == "Later"
    assert answer("Hello") == "bad_request"
