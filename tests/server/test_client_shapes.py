"""Requests shaped as agents and SDKs shape them, on routes of their own dialect and of others."""

import json
import re

import anthropic
import openai
import pytest

from sluiceway.testing.simulator import Answer, ToolCall
from tests.support.api import ServerThread, new_key

pytestmark = pytest.mark.in_process

# The vendor that each provider's simulator plays, and the provider's settings.
PROVIDERS = {
    "claude": (None, {"kind": "anthropic", "vendor": "anthropic"}),
    "gpt": ("openai", {"vendor": "openai"}),
    "deepseek": ("deepseek", {"kind": "compatible", "vendor": "deepseek"}),
}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
MARK = {"cache_control": {"type": "ephemeral"}}

each_route = pytest.mark.parametrize("route", PROVIDERS)


@pytest.fixture(scope="module")
def pool(shared_stack):
    sims = {
        name: shared_stack.simulator(vendor=vendor, reasoning_tokens=5)
        for name, (vendor, _) in PROVIDERS.items()
    }
    providers = {name: shared_stack.provider(sims[name], **PROVIDERS[name][1]) for name in sims}
    shared_stack.start(providers=providers)
    return sims, ServerThread(shared_stack)


@pytest.fixture
def sims(pool):
    for sim in pool[0].values():
        sim.reset()
    return pool[0]


@pytest.fixture
def api(pool, sims):
    return pool[1]


def user(text):
    return {"role": "user", "content": text}


def output_of(call, text="Rain"):
    return {"type": f"{call.type}_output", "call_id": call.call_id, "output": text}


def codex_turn(api, route, items, **more):
    """The items that a stream marks as done, which are all that Codex reads."""
    body = {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "t1"}
    body |= {"reasoning": {"effort": "low", "context": "all_turns"}, "text": {"verbosity": "low"}}
    body |= {"extra_body": {"client_metadata": {"thread_id": "t1"}}} | more
    events = api.sdk.responses.create(model=route, input=items, stream=True, **body)
    return [event.item for event in events if event.type == "response.output_item.done"]


@each_route
def test_codex_runs_a_custom_tool_of_a_namespace(api, sims, route):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [{"type": "custom", "name": "run", "format": grammar}, WEATHER]
    namespace = {"type": "namespace", "name": "shell", "description": "", "tools": tools}
    items = [{"type": "additional_tools", "role": "developer", "tools": [namespace]}]
    items += [{"role": "developer", "content": "Be brief."}, user("List the files")]
    translated = ToolCall("shell__run", json.dumps({"input": "ls"}))
    sims[route].script(
        Answer(tool_calls=(ToolCall("run", "ls") if route == "gpt" else translated,))
    )

    *_, call = output = codex_turn(api, route, items)
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "shell", "run")
    assert call.input == "ls"
    items += [*(item.to_dict() for item in output), output_of(call)]
    assert codex_turn(api, route, items)[-1].content[0].text.endswith("List the files")


@pytest.mark.parametrize("route", ["claude", "deepseek"])
def test_what_codex_always_sends_is_named_as_ignored(api, route):
    body = {"tools": [WEATHER, {"type": "web_search"}], "reasoning": {"context": "all_turns"}}
    body["extra_body"] = {"client_metadata": {"thread_id": "t1"}}
    reply = api.sdk.responses.with_raw_response.create(model=route, input="Weather?", **body)
    assert reply.headers["x-sluiceway-ignored"] == "client_metadata, reasoning.context, web_search"


def test_an_open_model_gets_one_system_message(api, sims):
    """Many of their chat templates refuse a second one."""
    rules = [{"role": "developer", "content": text} for text in ("First.", "Second.", "Late.")]
    codex_turn(api, "deepseek", [*rules[:2], user("Hi"), rules[2]])
    system, *others = sims["deepseek"].requests[0].body["messages"]
    assert system == {"role": "system", "content": "First.\n\nSecond."}
    assert [each["role"] for each in others] == ["user", "user"] and "Late." in str(others[1])


@pytest.mark.parametrize(("first", "second"), [("claude", "gpt"), ("gpt", "claude")])
def test_codex_changes_vendor_in_mid_loop(api, first, second):
    *_, call = output = codex_turn(api, first, [user("Weather?")], tools=[WEATHER])
    items = [user("Weather?"), *(item.to_dict() for item in output), output_of(call)]
    assert codex_turn(api, second, items, tools=[WEATHER])[-1].type == "message"


@each_route
def test_items_go_back_as_references(api, route):
    """Vercel's AI SDK does so by default. The simulators want their reasoning back."""
    first = api.sdk.responses.create(model=route, input="Weather?", tools=[WEATHER])
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    items = [user("Weather?"), *references, output_of(first.output[-1])]
    second = api.sdk.responses.create(model=route, input=items, tools=[WEATHER])
    assert second.output_text == "Simulated answer to: Weather?"
    assert [item.type for item in first.output] == ["reasoning", "function_call"]


@each_route
def test_a_response_continues_the_previous_one_without_its_instructions(api, sims, route):
    create, previous = api.sdk.responses.create, {"instructions": "Be brief."}
    for question in ("One", "Two", "Three"):
        previous = {"previous_response_id": create(model=route, input=question, **previous).id}
    sent = json.dumps(sims[route].requests[-1].body)
    said = re.findall(r'"((?:Simulated answer to: )?(?:One|Two|Three))"', sent)
    assert said == ["One", "Simulated answer to: One", "Two", "Simulated answer to: Two", "Three"]
    assert "Be brief." not in sent


@pytest.mark.parametrize("route", ["claude", "gpt"])
def test_another_accounts_response_is_unknown(api, sims, route):
    theirs, other = api.sdk.responses.create(model=route, input="Secret"), api.client(new_key("b"))
    with pytest.raises(openai.BadRequestError, match=r"Previous response .* not found"):
        other.responses.create(model=route, input="And?", previous_response_id=theirs.id)
    with pytest.raises(openai.NotFoundError, match="not found"):
        other.responses.create(model=route, input=[{"id": theirs.output[-1].id}, user("And?")])
    assert len(sims[route].requests) == 1


def test_a_job_from_python_cannot_be_continued(api, shared_stack):
    """Its system prompt may be the operator's own."""
    job = shared_stack.client.submit("Hi", system="Secret", route="gpt", account="acme")
    with pytest.raises(openai.BadRequestError, match=r"Previous response .* not found"):
        api.sdk.responses.create(
            model="gpt", input="So", previous_response_id=job.result(30).job_id
        )


def test_references_cannot_make_a_request_huge(api, sims):
    sims["gpt"].script(Answer("word " * 100_000))
    long = api.sdk.responses.create(model="gpt", input="Hi").output[-1]
    with pytest.raises(openai.APIStatusError, match="413"):
        api.sdk.responses.create(model="gpt", input=[{"id": long.id}] * 500)


@pytest.mark.parametrize("route", ["claude", "deepseek"])
def test_litellms_and_opencodes_own_members_are_left_out(api, route):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    asked = {"model": route, "tools": tools, "temperature": 0.1}
    turn = api.sdk.chat.completions.create(messages=[user("Weather?")], **asked).choices[0].message
    sent_back = turn.to_dict() | {"provider_specific_fields": {"refusal": None}}
    sent_back["tool_calls"][0] |= MARK
    result = {"role": "tool", "tool_call_id": turn.tool_calls[0].id, "content": "Rain"} | MARK
    answer = api.sdk.chat.completions.create(
        messages=[user("Weather?"), sent_back, result], **asked
    )
    assert answer.choices[0].message.content == "Simulated answer to: Weather?"


def test_a_request_long_enough_for_the_prompt_cache_still_passes_through(api, sims):
    asked = {"model": "claude", "max_tokens": 100, "messages": [user("word " * 5000)]}
    _, reply = api.call("/v1/messages", asked, headers={"anthropic-beta": "a-beta"})
    assert sims["claude"].requests[0].headers.get("anthropic-beta") == "a-beta"
    assert [block["type"] for block in reply["content"]] == ["thinking", "text"]


@each_route
def test_claude_code_takes_two_turns(api, route):
    client = anthropic.Anthropic(
        base_url=api.url.removesuffix("/v1"), api_key=api.key, max_retries=0
    )
    effort = {"output_config": {"effort": "medium"}}
    asked = {"model": route, "max_tokens": 32_000, "thinking": {"type": "adaptive"}} | effort
    asked |= {
        "system": [{"type": "text", "text": "Be brief."} | MARK],
        "tools": [{"name": "weather", "input_schema": CITY, "defer_loading": False}],
        "metadata": {"user_id": json.dumps({"device_id": "d" * 64, "session_id": "s"})},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "betas": ["context-management-2025-06-27"],
    }
    messages = [user("Weather?"), {"role": "system", "content": "It is Monday."} | effort]

    def turn():
        with client.beta.messages.stream(messages=messages, **asked) as stream:
            return stream.get_final_message().content

    with client:
        *_, call = blocks = turn()
        result = {
            "type": "tool_result",
            "tool_use_id": call.id,
            "content": "Rain",
            "is_error": False,
        }
        messages += [{"role": "assistant", "content": blocks}, user([result | MARK])]
        assert next(b.text for b in turn() if b.type == "text").startswith("Simulated answer")
