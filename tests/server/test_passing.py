"""A caller and a provider of one dialect: what each receives, and how a caller is kept waiting."""

import json
import threading
import uuid
from contextlib import closing
from unittest import mock

import pytest

from sluiceway.server import answers
from tests.support.api import ServerThread, new_key
from tests.support.dialects import Generator
from tests.support.operator import sluiceway
from tests.support.recorder import Recorder, events_in
from tests.support.stack import KEY
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process

PATHS = {"messages": "/v1/messages", "responses": "/v1/responses", "chat": "/v1/chat/completions"}
HEADERS = {
    "messages": {"anthropic-beta": "novel-2031-01-01,other", "anthropic-version": "2023-06-01"},
    "responses": {"x-openai-internal-codex-responses-lite": "true"},
    "chat": {"openai-beta": "novel=v1"},
}
HELLO = [{"role": "user", "content": "Hello"}]
SHORTEST = {
    "messages": {"messages": HELLO, "max_tokens": 99},
    "responses": {"input": HELLO, "store": False},
    "chat": {"messages": HELLO},
}
OWN_TOOLS = {
    "messages": {"name": "f", "input_schema": {}},
    "responses": {"type": "function", "name": "f"},
}
SEARCH = {
    "messages": {"type": "web_search_20250305", "name": "web_search"},
    "responses": {"type": "web_search"},
}
each_dialect = pytest.mark.parametrize("dialect", PATHS)
agents_dialects = pytest.mark.parametrize("dialect", ["messages", "responses"])


@pytest.fixture(scope="module")
def api(shared_stack):
    stack = shared_stack
    recorder = stack.enter_context(Recorder())
    base = stack.provider(base_url=recorder.url, model="theirs", max_output_tokens=500)
    vendors = {
        "messages": base | {"kind": "anthropic"},
        "responses": base | {"vendor": "openai"},
        "chat": base | {"vendor": "openai"},
    }
    others = {
        "messages": base | {"kind": "anthropic", "vendor": "llamacpp"},
        "responses": base | {"kind": "compatible", "vendor": "vllm", "api": "responses"},
    }
    searching = {"hosted_tools": ["web_search"]}
    tuning = {"params": {"reasoning_effort": "low", "stop": "END"}, "tpm": 100_000}
    stack.start(
        providers=vendors
        | {f"other-{name}": each for name, each in others.items()}
        | {f"searching-{name}": vendors[name] | searching for name in others}
        | {"tuned": vendors["messages"] | tuning},
        routes={"default": ["chat"], "both": ["messages", "chat"]},
        budget={"accounts": {"broke": {"daily_usd": 0}}},
    )
    server = ServerThread(stack)
    server.provider = recorder
    yield server
    assert "Traceback" not in stack.logs


@pytest.fixture
def provider(api):
    api.provider.received.clear()
    api.provider.replies.clear()
    return api.provider


@pytest.fixture
def short_silence():
    with mock.patch.object(answers, "KEEP_ALIVE_S", 0.05):
        yield


def post(api, dialect, body, key=None, headers=None):
    """Each request has a run of its own, so that it is no repeat of one that failed."""
    headers = {"X-Sluiceway-Run": uuid.uuid4().hex} | (headers or {})
    return api.send(PATHS[dialect], {"model": dialect} | body, key, headers).getresponse()


def example(dialect):
    return getattr(Generator(2), dialect)()


def text_in(event):
    match event:
        case {"delta": {"text": text} | str(text)} | {"choices": [{"delta": {"content": text}}]}:
            return text
    return ""


def as_passed_on(job_id, theirs):
    """Their reply or event as JSON text, with the one change: an id of OpenAI's names our job."""
    return (
        json.dumps(theirs)
        .replace("resp_theirs", f"resp_{job_id}")
        .replace("chatcmpl-theirs", f"chatcmpl-{job_id}")
    )


@each_dialect
@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 40))]
)
def test_each_side_receives_what_the_other_sent(api, provider, dialect, seed):
    generator = Generator(seed)
    exchange, is_streamed = getattr(generator, dialect)(), seed % 2 == 1
    body = exchange.body | {"model": dialect, "stream": is_streamed}
    if is_streamed and dialect == "chat":
        body["stream_options"] = {"include_usage": True}
    body = generator.mixed(body)
    provider.reply(exchange.events if is_streamed else exchange.whole)

    response = api.send(PATHS[dialect], body, headers=HEADERS[dialect]).getresponse()
    assert response.status == 200, response.read()
    got = list(events_in(response)) if is_streamed else json.load(response)

    (received,) = provider.received
    cap = {"responses": "max_output_tokens", "chat": "max_completion_tokens"}.get(dialect)
    expected = body | {"model": "theirs"} | ({cap: body.get(cap, 500)} if cap else {})
    assert (received.path, received.body) == (PATHS[dialect], expected)
    assert json.dumps(received.body) == json.dumps(expected)  # In the same order, too.
    assert received.headers.items() >= HEADERS[dialect].items()
    assert received.headers["authorization"] == f"Bearer {KEY}"
    assert api.key not in str(received.headers)
    if is_streamed:
        origin = got[-2 if dialect == "chat" else -1].pop("sluiceway")
        assert (origin["source"], origin["ignored"]) == ("provider", [])
    sent = exchange.events if is_streamed else exchange.whole
    assert json.dumps(got) == as_passed_on(response.headers["x-sluiceway-job"], sent)


@agents_dialects
def test_another_server_gets_only_the_members_that_the_dialect_has(api, provider, dialect):
    provider.reply(whole := example(dialect).whole)
    conversation = "input" if dialect == "responses" else "messages"
    known = SHORTEST[dialect] | {"model": f"other-{dialect}", "top_k": 5}
    body = known | {"priority": -9, "plugins": [{"id": "web"}], "é\r\n": 1}
    response = post(api, dialect, body | {conversation: [HELLO[0] | {"prefix": True}]})
    job_id = response.headers["x-sluiceway-job"]
    assert json.dumps(json.load(response)) == as_passed_on(job_id, whole)
    assert response.headers["x-sluiceway-ignored"] == "plugins, prefix, priority, %C3%A9%0D%0A"
    provider.received[0].body.pop("max_output_tokens", None)
    assert provider.received[0].body == known | {"model": "theirs"}


@each_dialect
@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_providers_error_about_the_request_comes_as_it_was(api, provider, dialect, is_streamed):
    message = f"Input tag 'novel' is unknown, see https://example.com:8443/docs ({is_streamed})"
    details = {"type": "invalid_request_error", "message": message, "novel": 1}
    provider.reply(error := {"request_id": "r", "error": details, "type": "error"}, 400)
    response = post(api, dialect, SHORTEST[dialect] | {"stream": is_streamed})
    assert (response.status, json.dumps(json.load(response))) == (400, json.dumps(error))


def test_a_route_fails_over_from_passing_through_to_translating(api, provider):
    provider.reply({"type": "error", "error": {"message": "prompt is too long"}}, 400)
    provider.reply((exchange := example("chat")).events)
    body = SHORTEST["messages"] | {"model": "both", "stream": True, "novel": 1}
    events = list(events_in(post(api, "messages", body, headers=HEADERS["messages"])))
    first, second = provider.received
    assert (first.path, second.path) == (PATHS["messages"], PATHS["chat"])
    assert "novel" in first.body.keys() - second.body.keys()
    assert "anthropic-beta" not in second.headers
    assert "".join(map(text_in, events)) == exchange.whole["choices"][0]["message"]["content"]
    assert events[-1]["sluiceway"].items() >= {"degraded": True, "ignored": ["novel"]}.items()


@each_dialect
def test_a_stream_whose_events_redis_has_lost_goes_on_from_the_reply(
    api, provider, shared_stack, dialect
):
    text, is_lost = "One, two, three", threading.Event()
    theirs = getattr(Generator(2), dialect)(text).events
    first = 1 + next(n for n, event in enumerate(theirs) if text_in(event))
    provider.reply([*theirs[:first], lambda: is_lost.wait(60), *theirs[first:]])
    response = post(api, dialect, SHORTEST[dialect] | {"stream": True})
    events = events_in(response)
    got = [next(events) for _ in range(first)]
    shared_stack.redis.delete(f"sluiceway:events:{response.headers['x-sluiceway-job']}")
    is_lost.set()
    got += events

    assert [piece for piece in map(text_in, got) if piece] == [text[:2], text[2:]]
    for opening in (
        "message_start",
        "content_block_start",
        "response.created",
        "output_item.added",
    ):
        assert json.dumps(got).count(opening) == json.dumps(theirs).count(opening)
    assert dialect != "chat" or json.dumps(got).count("assistant") == 1
    assert "sluiceway" in got[-2 if dialect == "chat" else -1]


def test_an_error_shows_neither_the_operators_key_nor_a_private_address(api, provider):
    details = {"type": "invalid_request_error", "message": f"{KEY} at http://10.0.0.7 in org-a1"}
    provider.reply({"error": details}, 400)
    _, body = api.call("/v1/messages", SHORTEST["messages"] | {"model": "other-messages"})
    assert body == {"error": details | {"message": "[hidden] at [hidden] in [hidden]"}}


@agents_dialects
def test_a_hosted_tool_needs_the_operators_leave(api, provider, shared_stack, dialect):
    own, search = OWN_TOOLS[dialect], SEARCH[dialect]
    forced = {"type": "tool", "name": "web_search"} if dialect == "messages" else search
    for refused in ({"tools": [search]}, {"tools": [own, search], "tool_choice": forced}):
        response = post(api, dialect, SHORTEST[dialect] | refused)
        assert response.status == 400
        assert "hosted_tools" in json.load(response)["error"]["message"]

    holds, ignored = [], []
    for model in (dialect, f"searching-{dialect}"):
        provider.reply(example(dialect).whole | {"stop_reason": "end_turn"})
        response = post(api, dialect, SHORTEST[dialect] | {"model": model, "tools": [own, search]})
        (attempt,) = shared_stack.client.job(response.headers["x-sluiceway-job"]).attempts()
        holds.append(attempt.hold_usd)
        ignored.append(response.headers["x-sluiceway-ignored"])
    without, allowed = (each.body for each in provider.received)
    assert (without["tools"], ignored) == ([own], ["web_search", None])
    assert allowed.get("max_tool_calls", allowed["tools"][1].get("max_uses")) == 5
    assert holds[0] < 0.01 < 5 * 0.01 < holds[1]  # Five searches, at a cent each.


@agents_dialects
def test_a_hold_covers_the_system_prompt_and_an_image_from_a_tool(
    api, provider, shared_stack, dialect
):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
    turn = {"role": "user", "content": [{"type": "tool_result", "content": [image]}]}
    body = {"system": "x" * 100_000, "messages": [turn], "max_tokens": 9}
    if dialect == "responses":
        output = [{"type": "input_image", "image_url": "data:image/png;base64,AA"}]
        items = [{"type": "function_call_output", "call_id": "c", "output": output}]
        body = {"instructions": "x" * 100_000, "input": items}
    provider.reply(example(dialect).whole)
    job_id = post(api, dialect, body).headers["x-sluiceway-job"]
    (attempt,) = shared_stack.client.job(job_id).attempts()
    assert attempt.hold_usd * 10_000_000 > 100_000 + 50_000  # At $0.10 a million tokens.


def test_a_stored_reply_does_not_repeat_the_instructions(api, provider, shared_stack):
    instructions = {"instructions": "Be brief. " * 5000}
    provider.reply(example("responses").whole | instructions)
    response = post(api, "responses", SHORTEST["responses"] | instructions)
    assert json.load(response).items() >= instructions.items()
    job_id = response.headers["x-sluiceway-job"]
    assert shared_stack.sql(
        "SELECT length(reply) FROM sluiceway_jobs WHERE id = :id", id=job_id
    ) < [(5000,)]


def test_a_cap_above_the_quota_is_taken_where_only_used_tokens_count(api, provider):
    provider.reply(example("messages").whole)
    assert (
        post(api, "messages", {"model": "tuned", "messages": HELLO, "max_tokens": 128_000}).status
        == 200
    )


def test_the_operators_params_go_beneath_the_callers_own(api, provider):
    provider.reply(example("messages").whole)
    own = {"model": "tuned", "stop_sequences": ["MINE"], "output_config": {"task_budget": 1}}
    post(api, "messages", SHORTEST["messages"] | own)
    sent = provider.received[0].body
    assert sent["stop_sequences"] == ["MINE"]
    assert sent["output_config"] == {"task_budget": 1, "effort": "low"}


def test_reasoning_that_a_provider_cannot_read_or_would_look_up_is_left_out(api, provider):
    provider.reply(example("responses").whole)
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    items = [
        {"type": "reasoning", "id": "rs_of_another_caller", "summary": []},
        {"type": "web_search_call", "id": "ws_of_another_caller"},
        call | {"id": "fc_1"},
        HELLO[0] | {"id": "msg_1"},
    ]
    post(api, "responses", {"input": items})
    assert provider.received[0].body["input"] == [call, items[-1]]
    assert provider.received[0].body["store"] is False


def test_an_items_id_names_its_job_until_it_goes_back(api, provider):
    provider.reply(whole := example("responses").whole)
    first = json.load(post(api, "responses", {"input": HELLO}))
    assert first["output"][0]["id"].endswith(first["id"].removeprefix("resp_").replace("-", ""))
    assert api.call(f"/v1/responses/{first['id']}")[1]["output"] == first["output"]
    reference = {"type": "item_reference", "id": first["output"][0]["id"]}
    for body in (
        {"input": [*HELLO, *first["output"], *HELLO]},
        {"input": [*HELLO, reference, *HELLO]},
        {"input": HELLO, "previous_response_id": first["id"]},
    ):
        provider.reply(whole)
        assert post(api, "responses", body).status == 200
        assert provider.received[-1].body["input"] == [*HELLO, *whole["output"], *HELLO]
    assert post(api, "responses", body, key=new_key("another")).status == 400


@each_dialect
def test_a_call_that_breaks_before_its_first_text_is_replaced_unnoticed(api, provider, dialect):
    events = example(dialect).events
    provider.reply(events[:1])
    provider.reply(events)
    usage = {"stream_options": {"include_usage": True}} if dialect == "chat" else {}
    response = post(api, dialect, SHORTEST[dialect] | {"stream": True} | usage)
    got = list(events_in(response))
    del got[-2 if dialect == "chat" else -1]["sluiceway"]
    assert json.dumps(got) == as_passed_on(response.headers["x-sluiceway-job"], events)


@each_dialect
def test_events_come_as_they_are_written_and_a_break_is_an_error(api, provider, dialect):
    begun, has_read = example(dialect).events[: -3 if dialect != "chat" else 2], threading.Event()
    provider.reply([*begun, lambda: has_read.wait(60)])
    events = events_in(post(api, dialect, SHORTEST[dialect] | {"stream": True}))
    assert [next(events).get("type") for _ in begun] == [each.get("type") for each in begun]
    has_read.set()
    assert next(events)["error"]["code"] == "stream_restarted"
    assert len(provider.received) == 1


@each_dialect
@pytest.mark.usefixtures("short_silence")
def test_a_waiting_caller_gets_what_its_client_counts_and_then_one_answer(api, provider, dialect):
    theirs, has_waited = example(dialect).events, threading.Event()
    provider.reply([lambda: has_waited.wait(60), *theirs])
    response = post(api, dialect, SHORTEST[dialect] | {"stream": True})
    events = events_in(response)
    if dialect == "chat":
        assert response.readline() == b": waiting\n"
    waiting = [] if dialect == "chat" else [next(events) for _ in range(4)]
    has_waited.set()
    events = [*waiting, *events]

    types = [each.get("type") for each in events if each != "[DONE]"]
    if dialect == "messages":
        assert types[:4] == ["ping"] * 4
        assert next(each for each in types if each != "ping") == "message_start"
    elif dialect == "responses":
        assert types[:4] == ["response.created", *["response.in_progress"] * 3]
        assert (types.count("response.created"), types[-1]) == (1, "response.completed")
        assert [each["sequence_number"] for each in events] == list(range(len(events)))
        assert len({each["response"]["id"] for each in events if "response" in each}) == 1
    else:  # The usage was not asked for, and the role comes once.
        assert [each["choices"] for each in events[:-1]] == [c["choices"] for c in theirs[:-2]]


@each_dialect
def test_a_spent_budget_stops_a_client_before_its_stream_opens(api, provider, dialect):
    response = post(api, dialect, SHORTEST[dialect] | {"stream": True}, key=new_key("broke"))
    assert (response.status, response.headers["x-should-retry"]) == (429, "false")
    body = json.load(response)
    if dialect == "messages":
        assert (body["type"], body["error"]["type"]) == ("error", "rate_limit_error")
    else:
        assert body["error"]["type"] == "insufficient_quota"


@pytest.mark.usefixtures("short_silence")
def test_a_late_failure_has_the_code_at_which_codex_stops(api, provider):
    has_waited = threading.Event()
    error = {"code": "context_length_exceeded", "message": "Your input exceeds the context window"}
    failed = {"type": "response.failed", "response": {"error": error}}
    provider.reply([lambda: has_waited.wait(60), failed])
    response = post(api, "responses", {"input": "Far too long", "stream": True})
    has_waited.set()
    assert list(events_in(response))[-1]["response"]["error"]["code"] == error["code"]


@each_dialect
def test_a_cached_reply_is_streamed_whole_and_erasing_reaches_it(
    api, provider, shared_stack, dialect
):
    whole = example(dialect).whole | ({"stop_reason": "end_turn"} if dialect == "messages" else {})
    provider.reply(whole)
    key, body = new_key(f"erased-{dialect}"), SHORTEST[dialect] | {"temperature": 0}
    job_id = post(api, dialect, body, key=key).headers["x-sluiceway-job"]
    said = shared_stack.client.job(job_id).result().text
    wait_until(lambda: shared_stack.redis.keys("*cache*"))

    events = list(events_in(post(api, dialect, body | {"stream": True}, key=key)))
    assert len(provider.received) == 1
    assert "".join(map(text_in, events)) == said

    provider.reply(example(dialect).events)
    with closing(post(api, dialect, SHORTEST[dialect] | {"stream": True}, key=key)) as response:
        response.read()
        job_id = response.headers["x-sluiceway-job"]
    assert shared_stack.redis.keys(f"sluiceway:events:{job_id}")
    sluiceway("erase", "--account", f"erased-{dialect}")
    assert not shared_stack.redis.keys(f"sluiceway:*:{job_id}")
    stored = "SELECT request, reply FROM sluiceway_jobs WHERE account = :account"
    assert set(shared_stack.sql(stored, account=f"erased-{dialect}")) == {(None, None)}


@pytest.mark.parametrize("header", ["x-claude-code-session-id", "session-id"])
def test_an_agents_session_is_the_jobs_entity(api, provider, shared_stack, header):
    for more, entity in (({}, "s1"), ({"X-Sluiceway-Entity": "mine"}, "mine")):
        provider.reply(example("responses").whole)
        response = post(api, "responses", SHORTEST["responses"], headers={header: "s1"} | more)
        assert shared_stack.client.job(response.headers["x-sluiceway-job"]).info().entity == entity
