"""Translating a caller's request, and what the HTTP API refuses in it."""

import base64
import json
from contextlib import suppress

import pytest

from sluiceway import InvalidRequest, Reply, Settings
from sluiceway.anthropic_format.streams import MessageStream
from sluiceway.calls.call import Unsupported
from sluiceway.calls.recovery import NEW
from sluiceway.config.sections import ProviderSettings
from sluiceway.openai_format.responses import Response
from sluiceway.openai_format.streams import ChatStream, ResponseStream
from sluiceway.providers.adapter import Adapter
from sluiceway.requests.build import build_request
from sluiceway.requests.kinds import kind_of
from sluiceway.requests.templates import Templates
from sluiceway.schemas import Event
from sluiceway.server import guards
from sluiceway.server.chat import request as chat
from sluiceway.server.messages import request as messages
from sluiceway.server.responses import request as responses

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
FULL_MESSAGES = {
    "max_tokens": 100,
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "messages": [
        {
            "role": "user",
            "content": [
                {"type": "image", "source": {"type": "base64", "media_type": "a/b", "data": "AA"}},
                {"type": "document", "source": {"type": "text", "data": "Notes"}, "title": "A"},
            ],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "So", "signature": "sluiceway:"},
                {"type": "tool_use", "id": "c1", "name": "look", "input": {}},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "Rain"}],
        },
    ],
    "tools": [{"name": "look", "input_schema": {}}],
    "tool_choice": {"type": "tool", "name": "look", "disable_parallel_tool_use": True},
    "stop_sequences": ["END"],
    "output_config": {"effort": "low"},
    "service_tier": "standard_only",
}
ON_LOOPBACK = {"model": "m", "base_url": "http://127.0.0.1:1/v1"}  # Nothing is sent to it.
OTHER_SERVER = ProviderSettings(kind="compatible", **ON_LOOPBACK)
EVERY_WIRE = [
    OTHER_SERVER,
    ProviderSettings(kind="openai", vendor="openai", **ON_LOOPBACK),
    ProviderSettings(kind="compatible", api="responses", **ON_LOOPBACK),
    ProviderSettings(kind="anthropic", **ON_LOOPBACK),
]
SHORTEST = [
    (chat, {"messages": HELLO}),
    (responses, {"input": "Hello"}),
    (messages, {"messages": HELLO, "max_tokens": 9}),
]


def accepted(form, body):
    return build_request(form.fields(body), Templates([]), is_http=True)


def call_for(provider, request):
    return kind_of(request).call(request, request.messages, NEW, provider)


def in_chat_form(form, body):
    """The call that a server of Chat Completions gets."""
    call = call_for(OTHER_SERVER, accepted(form, body))
    if call.unsupported:
        raise InvalidRequest(call.unsupported)
    return call


def block(**members):
    return part(**members) | {"max_tokens": 9}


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
        *("account", "route", "key", "run", "entity", "history", "cache", "fallback", "template"),
        *("system_template", "replay", "params", "schema", "texts", "batch"),
        *("models", "best_of", "n_predict", "conversation", "prompt"),
    ],
)
def test_our_own_fields_and_those_that_a_hold_needs_are_refused_by_name(name):
    for form, body in SHORTEST:
        with pytest.raises(InvalidRequest, match=f"^{name}: |may not set {name}"):
            accepted(form, body | {name: "x"})


@pytest.mark.parametrize("name", ["priority", "provider", "plugins", "base_url", "chat_template"])
def test_another_servers_own_parameters_never_reach_it(name):
    for form, body in SHORTEST:
        call = in_chat_form(form, body | {name: "x", "left_out": ["stop"]})
        assert call.params == {"left_out": [name]}


def test_nor_do_the_members_of_a_message_a_part_or_a_tool_that_it_might_act_on():
    content = [{"type": "text", "text": "Hello", "uuid": "x"}]
    turn = {"role": "user", "content": content, "prefix": True}
    call = in_chat_form(chat, {"messages": [turn], "tools": [TOOL | {"google_search": {}}]})
    assert call.messages == [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    assert call.params == {"tools": [TOOL], "left_out": ["google_search", "prefix", "uuid"]}
    call = in_chat_form(responses, state({"audio": {"id": "a"}}, {}))
    assert (call.messages, call.params["left_out"]) == (
        [{"role": "assistant", "content": ""}],
        ["audio"],
    )


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"n": 2}, "n"),
        ({"service_tier": "priority"}, "service_tier"),
        *(
            ({name: "x"}, name)
            for name in ("web_search_options", "audio", "functions", "modalities")
        ),
        ({"tools": [{"type": "web_search"}]}, "hosted tool 'web_search'"),
        (part(type="image_embeds", image_embeds="AA=="), "image_embeds"),
        ({"tools": [{"type": "function", "function": {"type": "mcp"}}]}, "tools.0.function.type"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"response_format": {"type": "regex"}}, "response_format"),
        ({"messages": [HELLO[0] | {"audio": {"id": "a"}}]}, "messages.0.audio"),
        (part(type="file", file={"file_id": "file-1"}), "file_id"),
        (part(type="file", file={"file_data": "https://example.com/a.pdf"}), "base64"),
        (part(type="video_url", video_url={"url": "data:,"}), "content.0"),
        (schema(enum=["x" * 256_000]), "256 KB"),
    ],
)
def test_what_a_hold_cannot_bound_or_could_stall_a_worker_is_refused(body, named):
    with pytest.raises(InvalidRequest, match=named):
        in_chat_form(chat, {"messages": HELLO} | body)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input.0: names what is stored"),
        ({"input": [{"id": "msg_1"}]}, "input.0: names what is stored"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"input": [{"type": "configuration_update", "reasoning": {"mode": "pro"}}]}, "mode"),
        ({"input": [{"type": "tool_search_output", "tools": [{"type": "mcp"}]}]}, "hosted"),
        ({"tools": [{"type": "namespace", "tools": [{"type": "web_search"}]}]}, "hosted"),
        ({"tools": [{"type": "code_interpreter", "container": "cntr_1"}]}, "stored"),
        ({"input": [{"type": "function_call_output", "output": [{"file_id": "f"}]}]}, "file_id"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file", "file_url": "x"}]}]},
            "the data itself",
        ),
        (state({"role": "system"}, {}), "damaged"),
    ],
)
def test_what_responses_keeps_at_the_provider_is_refused(body, named):
    with pytest.raises(InvalidRequest, match=named):
        in_chat_form(responses, {"input": "Hello"} | body)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        *(({name: "x"}, name) for name in ("container", "mcp_servers", "fallbacks", "thread")),
        ({"speed": "fast"}, "speed"),
        ({"service_tier": "priority"}, "service_tier"),
        ({"max_tokens": None}, "max_tokens"),
        (block(type="document", source={"type": "file", "file_id": "f"}), "file_id"),
        (block(type="document", source={"type": "url", "url": "https://example.com"}), "itself"),
        (block(type="container_upload"), "stored"),
        (block(type="tool_addition", tool={"definition": {"type": "web_search"}}), "hosted"),
        (
            block(type="tool_result", content=[{"type": "image", "source": {"url": "file:///a"}}]),
            "public host",
        ),
    ],
)
def test_what_messages_keeps_at_the_provider_or_bills_apart_is_refused(body, named):
    with pytest.raises(InvalidRequest, match=named):
        accepted(messages, {"messages": HELLO, "max_tokens": 9} | body)


def test_a_messages_request_becomes_the_same_request_in_chat_form():
    call = in_chat_form(messages, FULL_MESSAGES)
    image = {"type": "image_url", "image_url": {"url": "data:a/b;base64,AA"}}
    notes = [{"type": "text", "text": text} for text in ("A", "Notes")]
    assert call.messages == [
        {"role": "system", "content": FULL_MESSAGES["system"]},
        {"role": "user", "content": [image, *notes]},
        {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning_content": "So"},
        {"role": "tool", "tool_call_id": "c1", "content": "Rain"},
    ]
    assert (call.max_tokens, call.params) == (
        100,
        {
            "tools": [TOOL],
            "tool_choice": {"type": "function", "function": {"name": "look"}},
            "parallel_tool_calls": False,
            "stop": ["END"],
            "output_config": {"effort": "low"},
            "service_tier": "default",
        },
    )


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
    request = in_chat_form(responses, FULL_RESPONSES)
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
    reasoning, *others = Response("j", {}, 0).items(reply)
    items = [item for some in order([[reasoning], others]) for item in some]
    assert in_chat_form(responses, {"input": [*HELLO, *items]}).messages == [*HELLO, turn]


def test_turns_whose_calls_have_one_id_each_keep_their_own_signature():
    items, turns = [], []
    for signature in ("first", "second"):
        calls = [CALL | {"extra_content": {"google": {"thought_signature": signature}}}]
        reply = Reply(job_id="j", text="", tool_calls=calls, source="provider")
        items += [*HELLO, *Response("j", {}, 0).items(reply)]
        turns += [*HELLO, reply.message]
    assert in_chat_form(responses, {"input": items}).messages == turns


def test_only_reasoning_goes_back_to_a_vendor_in_its_own_form():
    own = [{"type": "thinking", "thinking": "So", "signature": "s"}, {"text_length": 3}]
    hosted = {"type": "web_fetch_tool_result", "content": {"url": "https://example.com"}}
    turn = {
        "role": "assistant",
        "content": "Hm.",
        "extra_content": {"a": {"content": [hosted, *own]}},
    }
    (sent,) = in_chat_form(chat, {"messages": [turn]}).messages
    assert sent["extra_content"] == {"a": {"content": own}}


def test_a_custom_tools_call_streams_as_one():
    fields = {
        "messages": HELLO,
        "route": "main",
        "params": {"tools": [{"type": "custom", "custom": {"name": "sql"}}]},
    }
    event = Event(type="tool_call", text="SELECT", index=0, id="c2", name="sql")
    assert b'"custom":{"input":"SELECT","name":"sql"}' in ChatStream("j", fields, False).add(event)
    events = ResponseStream(Response("j", fields, 0)).add(event)
    assert b"response.custom_tool_call_input.delta" in events


def places(node):
    if isinstance(node, dict | list):
        for name in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, name
            yield from places(node[name])


def can_be_answered(form, body):
    """Whether the request is accepted. If so, no wire format and no stream may stumble on it."""
    try:
        request = accepted(form, body)
    except InvalidRequest:
        return False
    for provider in EVERY_WIRE:
        if not (call := call_for(provider, request)).unsupported:
            with suppress(Unsupported):
                Adapter(provider).prepare(call)
    fields = {"route": "main", "params": {}} | request.stored()
    if form is messages:
        return bool(MessageStream("j", fields).opening)
    fields = responses.in_chat_form(fields) if form is responses else fields
    streams = ChatStream("j", fields, False), ResponseStream(Response("j", fields, 0))
    return all(stream.opening for stream in streams)


@pytest.mark.parametrize(
    "wrong", [None, 0, True, "", "function", [], [1], [{}], {}, {"type": []}, {"tools": 1}], ids=str
)
def test_a_wrong_value_anywhere_is_refused_or_harmless(wrong):
    for form, body in ((chat, FULL_CHAT), (responses, FULL_RESPONSES), (messages, FULL_MESSAGES)):
        assert can_be_answered(form, body)
        outcomes = set()
        for node, name in places(body):
            right, node[name] = node[name], wrong
            try:
                outcomes.add(can_be_answered(form, body))
            finally:
                node[name] = right
        assert outcomes == {True, False}
