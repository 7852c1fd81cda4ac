"""Translating a caller's request, and what the HTTP API refuses in it."""

import base64
import json

import pytest

from sluiceway import InvalidRequest, Reply, Settings
from sluiceway.openai_format import chat, responses
from sluiceway.openai_format.streams import ChatStream, ResponseStream
from sluiceway.requests.build import build_request
from sluiceway.requests.templates import Templates
from sluiceway.schemas import Event
from sluiceway.server import guards

HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "look", "parameters": {}}}
CALL = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
CUSTOM_CALL = {"id": "c2", "type": "custom", "custom": {"name": "sql", "input": "SELECT 1"}}
FULL_CHAT = {
    "messages": [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]},
        {"role": "assistant", "content": None, "tool_calls": [CALL], "extra_content": {}},
        {"role": "tool", "tool_call_id": "c1", "content": "Rain"},
    ],
    "tools": [TOOL],
    "tool_choice": {"type": "function", "function": {"name": "look"}},
    "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": {}}},
    "service_tier": "flex",
}
FULL_RESPONSES = {
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [{"type": "input_file", "file_data": "AA=="}]},
        {"type": "reasoning", "encrypted_content": "x"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
        {"type": "function_call", "call_id": "c1", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c1", "output": "Rain"},
    ],
    "tools": [{"type": "function", "name": "look"}],
    "tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "look"}]},
    "text": {"format": {"type": "json_object"}, "verbosity": "low"},
    "reasoning": {"effort": "low"},
    "include": [],
}


def accepted(form, body):
    return build_request(guards.checked(form.fields(body)), Templates([]))


def part(**members):
    return {"messages": [{"role": "user", "content": [members]}]}


def schema(**members):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": members}}}


def state(members, by_call):
    text = base64.b64encode(json.dumps([members, by_call]).encode()).decode()
    return {"input": [{"type": "reasoning", "encrypted_content": f"sluiceway:{text}"}]}


@pytest.mark.parametrize(
    "name",
    [
        *("account", "priority", "route", "key", "run", "entity", "history", "cache", "fallback"),
        *("template", "system_template", "replay", "params", "schema", "texts", "batch"),
        *("models", "provider", "plugins", "best_of", "web_search_options", "audio"),
        *("api_base", "base_url", "chat_template", "n_predict", "functions", "modalities"),
    ],
)
def test_our_own_fields_and_unlisted_parameters_are_refused_by_name(name):
    for form, body in ((chat, {"messages": HELLO}), (responses, {"input": "Hello"})):
        with pytest.raises(InvalidRequest, match=f"^{name}: "):
            accepted(form, body | {name: "x"})


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"n": 2}, "n"),
        ({"service_tier": "priority"}, "service_tier"),
        ({"tools": [TOOL, {"type": "web_search"}]}, "tools.1.type"),
        ({"tools": [TOOL | {"google_search": {}}]}, "tools.0.google_search"),
        ({"tools": [{"type": "function", "function": {"type": "mcp"}}]}, "tools.0.function.type"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"response_format": {"type": "regex"}}, "response_format"),
        ({"messages": [HELLO[0] | {"audio": {"id": "a"}}]}, "messages.0.audio"),
        (part(type="file", file={"file_id": "file-1"}), "file_id"),
        (part(type="file", file={"file_data": "https://example.com/a.pdf"}), "base64"),
        (part(type="video_url", video_url={"url": "data:,"}), "video_url"),
        (schema(enum=["x" * 256_000]), "256 KB"),
    ],
)
def test_what_a_hold_cannot_bound_or_could_stall_a_worker_is_refused(body, named):
    with pytest.raises(InvalidRequest, match=named):
        accepted(chat, {"messages": HELLO} | body)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file", "file_url": "x"}]}]},
            "file_url",
        ),
        (state({"role": "system"}, {}), "damaged"),
        (state({"audio": {"id": "a"}}, {}), "audio"),
    ],
)
def test_what_responses_keeps_at_the_provider_is_refused(body, named):
    with pytest.raises(InvalidRequest, match=named):
        accepted(responses, {"input": "Hello"} | body)


def test_an_image_is_inline_or_on_a_public_host():
    def image(url):  # Only checked: nothing is sent anywhere.
        return accepted(chat, part(type="image_url", image_url={"url": url}))

    for url in ("data:image/png;base64,AA==", "https://Example.com:8443/a.png?x=@"):
        assert image(url).messages[0]["content"][0]["image_url"]["url"] == url
    hosts = ("localhost", "127.0.0.1", "10.0.0.1", "[::1]", "2130706433", "0x7f.1", "127.0.0.0x1")
    names = ("redis", "db.internal", "a.localhost", "localhost.", r"127.0.0.1\@example.com", "[")
    for url in ("file:///a.png", "/a.png", *(f"http://{host}/a" for host in (*hosts, *names))):
        with pytest.raises(InvalidRequest, match="public host"):
            image(url)


def test_a_model_server_in_a_private_network_is_given_no_address_to_fetch():
    def check(url, base_url):  # Only checked: nothing is sent anywhere.
        provider = {"kind": "compatible", "model": "m", "base_url": base_url}
        request = accepted(chat, part(type="image_url", image_url={"url": url}))
        guards.check_images(request, Settings(providers={"main": provider}))

    check("https://example.com/a.png", "https://models.example.com/v1")
    check("data:image/png;base64,AA==", "http://127.0.0.1:1/v1")
    with pytest.raises(InvalidRequest, match="only as a data: URL"):
        check("https://example.com/a.png", "http://127.0.0.1:1/v1")


def test_a_responses_request_becomes_the_same_request_in_chat_form():
    request = accepted(responses, FULL_RESPONSES)
    assert request.messages == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "file", "file": {"file_data": "AA=="}}]},
        {"role": "assistant", "content": "Looking.", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "Rain"},
    ]
    named = {"type": "function", "function": {"name": "look"}}
    assert request.params == {
        "tools": [named],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": [named]}},
        "response_format": {"type": "json_object"},
        "verbosity": "low",
        "reasoning_effort": "low",
    }


@pytest.mark.parametrize("order", [list, reversed])
def test_a_turn_comes_back_from_responses_items_as_it_was(order):
    calls = [CALL | {"extra_content": {"google": {"thought_signature": "s"}}}, CUSTOM_CALL]
    turn = {"role": "assistant", "content": "Hm.", "tool_calls": calls, "reasoning_content": "So"}
    reply = Reply(job_id="j", text="Hm.", tool_calls=calls, message=turn, source="provider")
    reasoning, *others = responses.Response("j", {}, 0).items(reply)
    items = [item for some in order([[reasoning], others]) for item in some]
    assert accepted(responses, {"input": [*HELLO, *items]}).messages == [*HELLO, turn]


def test_turns_whose_calls_have_one_id_each_keep_their_own_signature():
    items, turns = [], []
    for signature in ("first", "second"):
        calls = [CALL | {"extra_content": {"google": {"thought_signature": signature}}}]
        reply = Reply(job_id="j", text="", tool_calls=calls, source="provider")
        items += [*HELLO, *responses.Response("j", {}, 0).items(reply)]
        turns += [*HELLO, reply.message]
    assert accepted(responses, {"input": items}).messages == turns


def test_only_reasoning_goes_back_to_a_vendor_in_its_own_form():
    own = [{"type": "thinking", "thinking": "So", "signature": "s"}, {"text_length": 3}]
    hosted = {"type": "web_fetch_tool_result", "content": {"url": "https://example.com"}}
    turn = {
        "role": "assistant",
        "content": "Hm.",
        "extra_content": {"a": {"content": [hosted, *own]}},
    }
    (sent,) = accepted(chat, {"messages": [turn]}).messages
    assert sent["extra_content"] == {"a": {"content": own}}


def test_a_custom_tools_call_streams_as_one():
    fields = {
        "messages": HELLO,
        "route": "main",
        "params": {"tools": [{"type": "custom", "custom": {"name": "sql"}}]},
    }
    event = Event(type="tool_call", text="SELECT", index=0, id="c2", name="sql")
    assert b'"custom":{"input":"SELECT","name":"sql"}' in ChatStream("j", fields, False).add(event)
    events = ResponseStream(responses.Response("j", fields, 0)).add(event)
    assert b"response.custom_tool_call_input.delta" in events


def places(node):
    if isinstance(node, dict | list):
        for name in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, name
            yield from places(node[name])


def can_be_answered(form, body):
    try:
        fields = {"route": "main", "params": {}} | accepted(form, body).stored()
    except InvalidRequest:
        return False
    streams = ChatStream("j", fields, False), ResponseStream(responses.Response("j", fields, 0))
    return all(stream.opening for stream in streams)


@pytest.mark.parametrize(
    "wrong", [None, 0, True, "", "function", [], [1], [{}], {}, {"type": []}, {"tools": 1}], ids=str
)
def test_a_wrong_value_anywhere_is_refused_or_harmless(wrong):
    for form, body in ((chat, FULL_CHAT), (responses, FULL_RESPONSES)):
        assert can_be_answered(form, body)
        outcomes = set()
        for node, name in places(body):
            right, node[name] = node[name], wrong
            try:
                outcomes.add(can_be_answered(form, body))
            finally:
                node[name] = right
        assert outcomes == {True, False}
