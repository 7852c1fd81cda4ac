"""Bodies that are built and replies that are judged, with no connection."""

import base64
import json
from collections import Counter
from dataclasses import replace
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sluiceway import ConfigError, Reply, Settings
from sluiceway.calls.call import Call, Tokens, Unsupported
from sluiceway.calls.quota import amounts
from sluiceway.config.sections import ProviderSettings
from sluiceway.providers.adapter import Adapter
from sluiceway.providers.endpoints import endpoint_of

HI = [{"role": "user", "content": "Hi"}]
KM = {"type": "object", "properties": {"km": {"type": "integer"}}, "required": ["km"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": KM}}
CACHED = {"cache_control": {"type": "ephemeral"}}
LOOPBACK = "http://127.0.0.1:1/v1"


def provider(kind="compatible", **fields):
    url = {"base_url": LOOPBACK} if kind == "compatible" else {}
    return ProviderSettings(**{"kind": kind, "model": "m", "api_key": "k"} | url | fields)


def adapter(kind="compatible", **fields):
    return Adapter(provider(kind, **fields))


def call(messages=HI, schema=None, **params):
    return Call(messages, 100, params, schema)


def read(reader, body, status=200, headers=None):
    return reader.read(reader.prepare(call()), status, body, headers or {})


def streamed(reader, events):
    """The pieces of a stream, and its response."""
    request = reader.prepare(replace(call(), stream=True))
    parser = reader.wire_for(request).stream_parser()
    pieces = [piece for event in events for piece in parser.add(event)]
    return pieces, reader.read(request, 200, parser.reply(), {})


def reply_of(response):
    fields = {"text": response.text, "tool_calls": response.tool_calls, "message": response.members}
    return Reply(job_id="", source="provider", **fields)


def tool_call(call_id, name="weather", arguments="{}"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"kind": "openai"}, ("openai", "larger", "native", 0)),
        ({"base_url": "https://eu.api.openai.com/v1"}, ("openai", "larger", "native", 0)),
        ({"base_url": "https://acme.openai.azure.com/v1"}, ("azure", "sum", "native", 0)),
        ({"base_url": "https://api.deepseek.com"}, ("deepseek", "sum", "json", 0)),
        ({"base_url": "https://api.x.ai/v1"}, ("xai", "used", "native", 16_384)),
        ({"base_url": "https://api.anthropic.com/v1"}, ("anthropic", "used", "prompt", 0)),
        ({"kind": "anthropic"}, ("anthropic", "used", "native", 0)),
        ({"kind": "anthropic", "vendor": "llamacpp"}, ("llamacpp", "sum", "prompt", 0)),
        ({"base_url": "https://api.x.ai.example.com/v1"}, ("generic", "sum", "native", 0)),
        (
            {"vendor": "xai", "tpm_counts": "sum", "reasoning_allowance": 0},
            ("xai", "sum", "native", 0),
        ),
    ],
)
def test_a_vendor_is_known_by_its_host_and_gives_the_defaults(fields, expected):
    found = provider(**fields)
    assert (
        found.vendor,
        found.tpm_counts,
        found.schema_mode,
        found.reasoning_allowance,
    ) == expected


def test_anthropic_in_the_settings(monkeypatch):
    monkeypatch.setenv("SLUICEWAY_MODEL", "anthropic:claude")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "secret")
    found = Settings().providers["anthropic"]
    assert found.url == "https://api.anthropic.com/v1"
    assert endpoint_of(found).headers()["authorization"] == "Bearer secret"
    assert provider("anthropic", base_url="http://127.0.0.1:1/").url == LOOPBACK
    for wrong, named in (({"vendor": "acme"}, "openrouter"), ({"api": "chat"}, "`api`")):
        with pytest.raises(ConfigError, match=named):
            Settings(providers={"p": {"kind": "anthropic", "model": "m", **wrong}})


def test_openai_counts_the_larger_where_azure_counts_the_sum():
    def calls_a_minute(vendor):
        return 240_000 / amounts(provider(vendor=vendor), 1000, 1000)["tpm"]

    assert (calls_a_minute("openai"), calls_a_minute("azure")) == (240, 120)


def test_stated_limits_by_vendor():
    units = {"requests": 50, "tokens": 9000, "input-tokens": 30_000, "output-tokens": 8000}
    headers = {f"anthropic-ratelimit-{unit}-limit": str(limit) for unit, limit in units.items()}
    limits = read(adapter("anthropic"), {}, 429, headers).limits
    assert limits == {"rpm": 50, "input_tpm": 30_000, "output_tpm": 8000}
    by_the_day = {"x-ratelimit-limit-requests": "14400", "x-ratelimit-limit-tokens": "6000"}
    assert read(adapter(vendor="groq"), {}, 429, by_the_day).limits == {"tpm": 6000}


def error(message="No", **fields):
    return {"error": {"message": message, **fields}}


@pytest.mark.parametrize(
    ("status", "body", "kind", "suspected", "billing"),
    [
        (401, "<html>", "auth", False, "rejected"),
        (402, error(), "quota", False, "rejected"),
        (429, error(code="insufficient_quota"), "quota", False, "rejected"),
        (403, error(code="account_deactivated"), "auth", False, "rejected"),
        (400, error(details=[{"reason": "API_KEY_INVALID"}]), "auth", False, "rejected"),
        (200, error(type="authentication_error"), "auth", False, "rejected"),
        (403, "<html>Denied</html>", "auth", True, "rejected"),
        (400, error("Your credit balance is too low"), "quota", True, "rejected"),
        (400, error("Unknown argument: invalid api key"), "auth", True, "rejected"),
        (400, error("Unknown: insufficient_quota"), "bad_request", False, "rejected"),
        (400, error("Unknown: try again in 5 hours"), "bad_request", False, "rejected"),
        (200, error(code="invalid_image_url"), "bad_request", False, "rejected"),
        (200, error(code="failed_to_download_image"), "bad_request", False, "rejected"),
        (402, error(code="in_flight_budget_exhausted"), "rate_limit", False, "rejected"),
        (402, error(metadata={"reason": "weight_exceeds_budget"}), "too_large", False, "rejected"),
        (500, error("input (602 tokens) is too large to process."), "too_large", False, "rejected"),
        (502, "<html>", "server", False, "uncertain"),
        (504, "<html>", "server", False, "uncertain"),
        (503, "<html>", "server", False, "rejected"),
    ],
)
def test_only_a_status_or_a_code_proves_a_dead_key(status, body, kind, suspected, billing):
    response = read(adapter(), body, status)
    assert (response.fault.kind, response.fault.blame == "account", response.billing) == (
        *(kind, suspected, billing),
    )


@pytest.mark.parametrize(
    ("vendor", "usage", "cost"),
    [
        ("openrouter", {"cost": 0.0015}, 1_500_000),
        ("openrouter", {"cost": 0}, 0),
        (
            "openrouter",
            {"cost": 1e-4, "is_byok": True, "cost_details": {"upstream_inference_cost": 2e-3}},
            2_100_000,
        ),
        *[("openrouter", {"cost": bad}, None) for bad in (-1, "1", True, 1e99, float("nan"), {})],
        ("generic", {"cost": 0.0015}, None),
    ],
)
def test_a_reported_cost(vendor, usage, cost):
    assert read(adapter(vendor=vendor), {"usage": usage}).cost == cost


def piece(arguments=None, name=None, **fields):
    function = {"name": name, "arguments": arguments}
    return {"choices": [{"delta": {"tool_calls": [{"function": function, **fields}]}}]}


A, B = '{"a": 1}', '{"b": 2}'
END = {"choices": [{"delta": {}, "finish_reason": "tool_calls"}]}
LOOSE_STREAMS = {
    "no index": ([piece(A, "f", id="1"), piece(B, "f", id="2")], ["f", "f"]),
    "one index and no ids": ([piece(A, "f", index=0), piece(B, "g", index=0)], ["f", "g"]),
    "one index, name and no ids": ([piece(A, "f", index=0), piece(B, "f", index=0)], ["f", "f"]),
    "one id": ([piece(A, "f", index=0, id="1"), piece(B, "f", index=1, id="1")], ["f", "f"]),
    "one index and id": (
        [piece(A, "f", index=0, id="1"), piece(B, "g", index=0, id="1")],
        ["f", "g"],
    ),
    "interleaved by id": (
        [
            piece(A[:4], "f", id="1"),
            piece(B[:4], "g", id="2"),
            piece(A[4:], id="1"),
            piece(B[4:], id="2"),
        ],
        ["f", "g"],
    ),
    "the name in each piece": ([piece(A[:4], "f", index=0), piece(A[4:], "f", index=0)], ["f"]),
    "a new id in each piece": ([piece(A[:4], "f", id="1"), piece(A[4:], "f", id="2")], ["f"]),
    "the name comes late": ([piece(A, index=0), piece(None, "f", index=0, id="1")], ["f"]),
    "glued with no sign": ([piece(A, "f", index=0), piece(B, index=0)], None),
    "half of one": ([piece(A[:4], "f", index=0)], None),
    "no name": ([piece(A, "f", index=0), piece(B, index=1)], None),
    "a name in two pieces": ([piece(None, "get_", index=0), piece(A, "time", index=0)], None),
}


@pytest.mark.parametrize("case", LOOSE_STREAMS)
def test_loosely_streamed_calls_are_each_whole_or_no_answer(case):
    events, names = LOOSE_STREAMS[case]
    pieces, response = streamed(adapter(), [*events, END])
    if names is None:
        assert response.fault.kind == "invalid_response"
        return
    assert response.fault is None
    functions = [tuple(each["function"].values()) for each in response.tool_calls]
    assert functions == list(zip(names, [A, B], strict=False))
    assert len({each["id"] for each in response.tool_calls}) == len(names)
    for index, whole in enumerate(response.tool_calls):
        own = [each for each in pieces if each.index == index]
        assert {each.id for each in own} == {whole["id"]}
        assert "".join(each.text for each in own) == whole["function"]["arguments"]


def test_a_vendor_gets_only_the_members_that_it_knows():
    signature = {"extra_content": {"google": {"thought_signature": "s"}}}
    turn = {
        "role": "assistant",
        "content": [{"type": "text", "text": "Hm", **CACHED}],
        "name": "Ada",
        "reasoning_content": "Well",
        "extra_content": {"anthropic": {"content": []}},
        "tool_calls": [tool_call("1") | signature],
    }
    before = json.dumps(turn)
    plain = {"role": "assistant", "content": [{"type": "text", "text": "Hm"}], "name": "Ada"}

    def sent(vendor):
        return adapter(vendor=vendor).prepare(call([turn]))["messages"][0]

    assert sent("openai") == plain | {"tool_calls": [tool_call("1")]}
    assert sent("gemini") == plain | {"tool_calls": turn["tool_calls"]}
    assert sent("deepseek") == sent("openai") | {"reasoning_content": "Well"}
    assert sent("generic") == {key: turn[key] for key in turn if key != "extra_content"}
    assert json.dumps(turn) == before


def said(text, phase, item_id):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    fields = {"type": "message", "role": "assistant", "status": "completed"}
    return fields | {"id": item_id, "phase": phase, "content": content}


def test_commentary_is_no_part_of_the_text_and_goes_back_in_its_place():
    summary = [{"type": "summary_text", "text": "Hm"}]
    items = [
        {"type": "reasoning", "id": "rs", "summary": summary, "encrypted_content": "sealed"},
        said("I will check the evidence.", "commentary", "m1"),
        said("spam", "final_answer", "m2"),
    ]
    events = []
    for item in items[1:]:
        events.append({"type": "response.output_item.added", "item": item | {"content": []}})
        events.append({"type": "response.output_text.delta", "delta": item["content"][0]["text"]})
    events.append({"type": "response.completed", "response": {"output": items}})
    openai = adapter("openai", api="responses")
    pieces, response = streamed(openai, events)
    reply = reply_of(response)

    assert (reply.text, [each.text for each in pieces], reply.reasoning) == ("spam", ["spam"], "Hm")
    assert openai.prepare(call([reply.message]))["input"] == items
    elsewhere = adapter(vendor="xai", api="responses").prepare(call([reply.message]))
    assert elsewhere["input"] == [{"type": "message", "role": "assistant", "content": "spam"}]


def test_nothing_but_reasoning_comes_out_of_extra_content():
    picture = {"type": "image", "source": {"type": "url", "url": LOOPBACK}}
    stored = [{"type": "item_reference", "id": "other"}, {"type": "reasoning", "id": "other"}]
    extra = {"anthropic": {"content": [picture]}, "openai": {"output": stored}}
    turn = {"role": "assistant", "content": "Hi", "extra_content": extra}
    for wire in (adapter("anthropic"), adapter("openai", api="responses")):
        body = json.dumps(wire.prepare(call([turn])))
        assert (LOOPBACK in body, "other" in body) == (False, False)


def test_tools_go_through_responses_only_once_chat_has_refused_them():
    refusal = error("Not supported in /v1/chat/completions. To use tools, use /v1/responses.")

    def path(reader, **params):
        return reader.wire_for(reader.prepare(call(**params))).path

    for fields, switches in (({}, True), ({"api": "chat"}, False)):
        openai = adapter("openai", **fields)
        assert path(openai, tools=[WEATHER]) == "chat/completions"
        fault = openai.read(openai.prepare(call(tools=[WEATHER])), 400, refusal, {}).fault
        assert fault.resend == (path(openai, tools=[WEATHER]) == "responses") == switches
        assert path(openai) == path(openai, tools=[WEATHER], reasoning_effort="none") != "responses"


def test_each_schema_mode():
    system = [{"role": "system", "content": "Be brief."}, *HI]
    forms = {}
    for mode in ("native", "json", "prompt"):
        body = adapter(schema_mode=mode).prepare(call(system, KM))
        first = body["messages"][0]["content"]
        assert (first.startswith("Be brief."), len(body["messages"])) == (True, 2)
        forms[mode] = (body.get("response_format", {}).get("type"), '"km"' in first)
    assert list(forms.values()) == [("json_schema", False), ("json_object", True), (None, True)]


def test_a_schema_with_options_is_sent_as_written():
    options = {"name": "trip", "description": "A trip", "strict": False}
    body = adapter().prepare(replace(call(schema=KM), schema_options=options))
    assert body["response_format"]["json_schema"] == options | {"schema": KM}


def test_a_list_is_wrapped_and_unwrapped():
    openai = adapter("openai")
    request = openai.prepare(call(schema={"type": "array", "items": {"type": "number"}}))
    form = request["response_format"]["json_schema"]
    assert (form["strict"], form["schema"]["type"]) == (True, "object")
    for written in ('{"value": [1.10, 2]}\n', "[1.10, 2]"):
        body = {"choices": [{"message": {"content": written}, "finish_reason": "stop"}]}
        assert openai.read(request, 200, body, {}).text == "[1.10, 2]"


def test_the_messages_request():
    text_file = f"data:text/plain;base64,{base64.b64encode('Grüße'.encode()).decode()}"
    parts = [
        {"type": "text", "text": "Where?", **CACHED},
        {"type": "text", "text": " "},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA", "detail": "low"}},
        {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}},
        {"type": "file", "file": {"filename": "a", "file_data": "data:application/pdf;base64,AA"}},
        {"type": "file", "file": {"file_data": text_file}},
    ]
    calls = [tool_call("functions.weather:0", arguments='{"km": 1}'), tool_call("b", arguments="[")]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "Be kind.", **CACHED},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": "", "tool_calls": calls, "reasoning_content": "Hm"},
        {"role": "tool", "tool_call_id": "functions.weather:0", "content": "Sunny"},
        {"role": "user", "content": "Hurry."},
        {"role": "tool", "tool_call_id": "b", "content": [{"type": "text", "text": "Wet"}]},
    ]
    params = {
        "tools": [WEATHER | CACHED],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "stop": "END",
        "user": "ada",
        "reasoning_effort": "low",
        "thinking": {"type": "adaptive"},
        "logprobs": False,
    }
    body = adapter("anthropic").prepare(call(messages, KM, **params))
    renamed = body["messages"][1]["content"][0]["id"]
    assert renamed.replace("_", "").isalnum()
    png = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    pdf = {"type": "base64", "media_type": "application/pdf", "data": "AA"}
    asked = [
        {"type": "text", "text": "Where?", **CACHED},
        {"type": "image", "source": png},
        {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}},
        {"type": "document", "source": pdf, "title": "a"},
        {
            "type": "document",
            "source": {"type": "text", "media_type": "text/plain", "data": "Grüße"},
        },
    ]
    used = [
        {"type": "tool_use", "id": renamed, "name": "weather", "input": {"km": 1}},
        {"type": "tool_use", "id": "b", "name": "weather", "input": {"arguments": "["}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": renamed, "content": "Sunny"},
        {"type": "tool_result", "tool_use_id": "b", "content": [{"type": "text", "text": "Wet"}]},
        {"type": "text", "text": "Hurry."},
    ]
    form = {"type": "json_schema", "schema": KM | {"additionalProperties": False}}
    assert body == {
        "model": "m",
        "max_tokens": 100,
        "system": [
            {"type": "text", "text": "Be brief."},
            {"type": "text", "text": "Be kind.", **CACHED},
        ],
        "messages": [
            {"role": "user", "content": asked},
            {"role": "assistant", "content": used},
            {"role": "user", "content": results},
        ],
        "tools": [{"name": "weather", "input_schema": KM, **CACHED}],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        "stop_sequences": ["END"],
        "metadata": {"user_id": "ada"},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "low", "format": form},
    }


AUDIO = [{"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": "AA"}}]}]


@pytest.mark.parametrize(
    ("fields", "asked", "named"),
    [
        ({}, call(logprobs=True), "logprobs"),
        ({}, call(logit_bias={"7": 100}), "logit_bias"),
        ({}, call(tools=[WEATHER], tool_choice="sometimes"), "tool_choice"),
        ({}, call(tools=WEATHER), "tools"),
        ({}, call(AUDIO), "input_audio"),
        ({"kind": "openai", "api": "responses"}, call(AUDIO), "input_audio"),
    ],
)
def test_what_cannot_be_sent_is_named(fields, asked, named):
    with pytest.raises(Unsupported, match=f"`{named}`"):
        adapter(**{"kind": "anthropic"} | fields).prepare(asked)


def test_an_older_version_of_messages_takes_a_temperature():
    older = adapter("anthropic", headers={"Anthropic-Version": "2023-06-01"})
    assert older.prepare(call(temperature=0.5))["temperature"] == 0.5


def test_anthropic_is_told_in_words_what_it_cannot_enforce():
    bounded = {"type": "object", "properties": {"km": {"type": "integer", "minimum": 1}}}
    form = adapter("anthropic").prepare(call(schema=bounded))["output_config"]["format"]
    assert form["schema"]["properties"] == {
        "km": {"type": "integer", "description": "(minimum: 1)"}
    }

    tree = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}}
    body = adapter("anthropic").prepare(call(schema=tree))
    assert ("output_config" in body, '"kids"' in body["system"]) == (False, True)


BLOCKS = [
    {"type": "thinking", "thinking": "", "signature": "one"},
    {"type": "text", "text": "First "},
    {"type": "tool_use", "id": "a", "name": "weather", "input": {"km": 1}},
    {"type": "redacted_thinking", "data": "sealed"},
    {"type": "thinking", "thinking": "Hm", "signature": "two"},
    {"type": "text", "text": "then"},
    {"type": "tool_use", "id": "b", "name": "weather", "input": {}},
]


@settings(max_examples=30)
@given(st.permutations(BLOCKS))
def test_thinking_goes_back_unchanged_and_in_its_place(blocks):
    claude = adapter("anthropic")
    reply = reply_of(read(claude, {"content": blocks, "stop_reason": "tool_use"}))
    reply = Reply.model_validate_json(reply.stored_json())
    assert (reply.reasoning, len(reply.text)) == ("Hm", 10)
    assert claude.prepare(call([*HI, reply.message, *HI]))["messages"][1]["content"] == blocks


def test_anthropics_usage_and_endings():
    usage = {
        "input_tokens": 10,
        "output_tokens": 20,
        "cache_creation_input_tokens": 5,
        "cache_creation": {"ephemeral_5m_input_tokens": 2, "ephemeral_1h_input_tokens": 3},
        "output_tokens_details": {"thinking_tokens": 7},
        "inference_geo": "us",
        "speed": "fast",
    }

    def ended(reason):
        body = {"content": [{"type": "text", "text": "Hi"}], "stop_reason": reason, "usage": usage}
        return read(adapter("anthropic"), body, headers={"request-id": "req_1"})

    response = ended("end_turn")
    assert response.tokens == Tokens(15, 20, cache_write=5, reasoning=7, cache_write_long=3)
    assert (response.service_tier, response.surcharge) == ("fast", Decimal("1.1"))
    assert (response.finish_reason, response.request_id) == ("stop", "req_1")
    assert ended("model_context_window_exceeded").finish_reason == "length"
    assert ended("refusal").fault.kind == "refusal"
    assert ended("schema_enforcement_failed").fault.kind == "invalid_response"


WORDS = """type text thinking tool_use content index delta content_block input id name message usage
    stop_reason partial_json citations citation role tool_calls function arguments output
    anthropic generic text_length tool_call_id image_url url file file_data reasoning_details tools
    tool_choice strict parameters response_format json_schema schema logprobs item phase summary
    extra_content"""
words = st.sampled_from(WORDS.split())
anything = st.recursive(
    st.none() | st.integers(-1, 2) | words,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=4),
    max_leaves=10,
)
objects = st.dictionaries(words, anything, max_size=4)


def test_no_call_and_no_reply_raises_anything_else():
    wires, prepared = (adapter("anthropic"), adapter(), adapter(api="responses")), Counter()

    @settings(max_examples=40)
    @given(objects, objects)
    def check(first, second):
        kinds = ["content_block_start", "content_block_delta", "content_block_stop"]
        parts = {"content_block": first, "delta": second}
        events = [parts | {"type": kind} for kind in ["message_start", *kinds]]
        events += [{"choices": [{"delta": first, "logprobs": second}]}, first]
        turn = first | {"role": "assistant", "content": [second], "tool_calls": [second]}
        call_ = second | {"function": first}  # Anthropic takes no other kind.
        for wire in wires:
            reply_of(streamed(wire, events)[1])
            reply_of(read(wire, {"content": [first, second], "output": [first, second]}))
            read(wire, {"usage": first, "tool_usage": second})
            for each in (turn, turn | {"tool_calls": [call_]}):
                try:
                    json.dumps(wire.prepare(Call([each, each | {"role": "user"}], 1, second)))
                    prepared[wire] += 1
                except Unsupported as refused:
                    assert "`" in str(refused)

    check()
    assert min(prepared[wire] for wire in wires) >= 20
