"""What one vendor takes and another refuses is answered, through a worker on strict simulators."""

import copy
import json

import pytest

from sluiceway import JobFailed
from sluiceway.testing.simulator import Answer, Raw, ToolCall

pytestmark = pytest.mark.in_process

# The vendor that each provider's simulator plays, and the provider's settings.
PROVIDERS = {
    "claude": (None, {"kind": "anthropic", "vendor": "anthropic", "model": "claude-opus-5-6"}),
    "gpt": ("openai", {"vendor": "openai", "api": "chat"}),
    "responses": ("openai", {"vendor": "openai", "api": "responses"}),
    "reasoner": ("openai", {"vendor": "openai", "model": "gpt-6-luna"}),
    "deepseek": ("deepseek", {"kind": "compatible", "vendor": "deepseek"}),
}
HI = {"role": "user", "content": "Hi"}
PATCH = {
    "name": "patch",
    "format": {"type": "grammar", "grammar": {"syntax": "lark", "definition": "start: /.+/"}},
}
MARK = {"cache_control": {"type": "ephemeral"}}


@pytest.fixture(scope="module")
def sims(shared_stack):
    sims = {
        name: shared_stack.simulator(vendor=vendor, demands_thinking=False)
        for name, (vendor, _) in PROVIDERS.items()
    }
    providers = {name: shared_stack.provider(sims[name], **PROVIDERS[name][1]) for name in sims}
    shared_stack.start(providers=providers, routes={"both": ["claude", "gpt"]})
    return sims


@pytest.fixture
def submit(shared_stack, sims):
    for sim in sims.values():
        sim.reset()

    def submit(route, messages=(HI,), stream=False, **params):
        fields = {"route": route, "params": params, "stream": stream, "cache": False}
        return shared_stack.client.submit(messages=messages, **fields)

    return submit


@pytest.fixture
def ask(submit):
    return lambda *arguments, **params: submit(*arguments, **params).result(30)


def function(name, **more):
    return {"type": "function", "function": {"name": name, **more}}


def result_of(reply, content="Done"):
    return {"role": "tool", "tool_call_id": reply.tool_calls[0]["id"], "content": content}


def statuses(sim):
    return [request.status for request in sim.requests]


def test_claude_answers_without_the_hints_and_names_them(ask, sims):
    hints = {"temperature": 0, "seed": 1, "prompt_cache_key": "a", "verbosity": "low"}
    reply = ask("both", **hints, presence_penalty=0)
    assert (reply.provider, reply.degraded, reply.ignored) == ("claude", False, sorted(hints))
    assert statuses(sims["claude"]) == [200]
    assert ask("both").ignored == ask("gpt", **hints).ignored == []


@pytest.mark.parametrize("route", ["gpt", "responses"])
def test_openai_answers_without_anthropics_hints(ask, route):
    reply = ask(route, top_k=5, thinking={"type": "adaptive"}, **MARK)
    assert reply.ignored == ["cache_control", "thinking", "top_k"]


def test_a_run_warns_once_of_what_was_ignored(shared_stack, sims):
    rows = [{"prompt": "One"}, {"prompt": "Two"}]
    with pytest.warns(UserWarning, match="`temperature`") as warned:
        shared_stack.client.run(rows, name="warned", route="claude", temperature=0.5)
    assert len(warned) == 1


def test_a_hint_that_a_model_refuses_costs_one_free_call(ask, sims):
    assert [ask("reasoner", temperature=0.2).ignored for _ in range(2)] == [["temperature"]] * 2
    assert statuses(sims["reasoner"]) == [400, 200, 200]
    assert ask("reasoner", temperature=0.2, reasoning_effort="none").ignored == []


def test_a_callers_own_words_in_an_error_teach_nothing(ask):
    think, forged = {"thinking": {"type": "adaptive"}}, "`thinking` is deprecated for this model"
    with pytest.raises(JobFailed, match=forged):
        ask("claude", **think, **{forged: 1})
    assert ask("claude", **think).ignored == []


def test_a_refusal_that_leaving_out_cannot_mend_is_not_sent_again(ask, sims):
    sims["gpt"].script(Raw.error(400, "No.", param="top_p", code="unsupported_parameter"))
    with pytest.raises(JobFailed):
        ask("gpt")
    assert statuses(sims["gpt"]) == [400]


@pytest.mark.parametrize("stream", [False, True])
def test_json_mode_goes_in_claudes_prompt_and_gives_bare_json(submit, sims, stream):
    sims["claude"].script(Answer('Here:\n```json\n{"a": 1}\n```'))
    job = submit("claude", stream=stream, response_format={"type": "json_object"})
    assert "".join(job.stream(30)) == job.result(30).text == '{"a": 1}'
    assert job.result(30).ignored == ["response_format"]
    assert "JSON" in sims["claude"].requests[0].body["system"]


def test_a_late_system_message_keeps_the_earlier_thinking_valid(ask, sims):
    first = ask("claude", thinking={"type": "adaptive"})
    ask("claude", [HI, first.message, {"role": "system", "content": "Be brief."}, HI])
    assert statuses(sims["claude"]) == [200, 200]
    _, answered, asked = sims["claude"].requests[1].body["messages"]
    assert (answered["content"][0]["type"], "Be brief." in str(asked)) == ("thinking", True)


def test_stale_thinking_is_left_out_from_then_on_and_new_thinking_stays(ask, sims):
    think = {"thinking": {"type": "adaptive"}, "tools": [function("f")]}
    first = ask("claude", **think)
    edited = [{"role": "user", "content": "Another question"}, first.message, result_of(first)]
    second = ask("claude", edited, **think)
    ask("claude", [*edited, second.message, HI], **think)

    assert statuses(sims["claude"]) == [200, 400, 200, 200]
    turns = sims["claude"].requests[-1].body["messages"][1::2]
    assert [turn["content"][0]["type"] for turn in turns] == ["tool_use", "thinking"]


def test_reasoning_that_openai_cannot_decrypt_is_left_out(ask, sims):
    first = ask("responses", reasoning_effort="low", tools=[function("f")])
    turn = copy.deepcopy(first.message)
    turn["extra_content"]["openai"]["output"][0]["encrypted_content"] = "of another organisation"
    ask("responses", [HI, turn, result_of(first)], tools=[function("f")])

    assert statuses(sims["responses"]) == [200, 400, 200]
    assert not any("id" in item for item in sims["responses"].requests[-1].body["input"])


@pytest.mark.parametrize(
    ("messages", "params"),
    [
        ([{"role": "system", "content": "Tell a joke."}], {}),
        ([HI, {"role": "assistant", "content": "Yes?"}, {"role": "user", "content": " "}], {}),
        ([HI, {"role": "assistant", "content": "So "}], {}),
        ([HI], {"user": "ann@example.com"}),
        ([HI | MARK] * 6, {}),
    ],
    ids=["only system", "blank last", "assistant last", "email", "six marks"],
)
def test_claude_answers_what_openai_would(ask, messages, params):
    assert ask("claude", messages, **params).text


def test_strict_tools_beyond_anthropics_limit_are_still_offered(ask, sims):
    reply = ask("claude", tools=[function(f"f{n}", strict=True) for n in range(21)])
    sent = sims["claude"].requests[0].body["tools"]
    assert [tool.get("strict") for tool in sent] == [True] * 20 + [None]
    assert reply.ignored == ["strict"]


def test_the_blocks_of_an_mcp_call_go_back(ask, sims):
    used = {"type": "mcp_tool_use", "id": "m", "name": "f", "server_name": "s", "input": {}}
    blocks = [used, {"type": "mcp_tool_result", "tool_use_id": "m"}, {"type": "text", "text": "So"}]
    sims["claude"].script(Raw(200, {"content": blocks, "stop_reason": "end_turn"}))
    ask("claude", [HI, ask("claude").message, HI])
    assert sims["claude"].requests[1].body["messages"][1]["content"] == blocks


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "stop"),
    [("claude", "\n\n"), ("responses", "\n\n"), ("gpt", ["1", "2", "3", "4", "\n\n"])],
)
def test_an_answer_ends_at_a_stop_that_could_not_be_sent(submit, sims, route, stop, stream):
    sims[route].script(Answer("One\nline\n\nAnother"), Answer("No stop\n"))
    for expected in ("One\nline", "No stop\n"):
        job = submit(route, stream=stream, stop=stop)
        assert "".join(job.stream(30)) == job.result(30).text == expected


@pytest.mark.parametrize("route", ["claude", "deepseek"])
def test_a_custom_tool_is_a_function_to_the_model_only(submit, ask, sims, route):
    sims[route].script(Answer(tool_calls=(ToolCall("patch", json.dumps({"input": 'a "b"\n'})),)))
    tools = [{"type": "custom", "custom": PATCH}]
    job = submit(route, stream=True, tools=tools)
    pieces = [event.text for event in job.events(30) if event.type == "tool_call"]
    reply = job.result(30)

    assert reply.tool_calls[0]["custom"] == {"name": "patch", "input": "".join(pieces)}
    assert "".join(pieces) == 'a "b"\n'
    assert "start: /.+/" in str(sims[route].requests[0].body["tools"])
    assert ask(route, [HI, reply.message, result_of(reply)], tools=tools).text


@pytest.mark.parametrize("route", ["gpt", "responses"])
def test_a_name_too_long_for_openai_comes_back_whole(submit, route):
    job = submit(route, stream=True, tools=[function(name := "long_" * 20)])
    assert {event.name for event in job.events(30)} == {name}
    assert job.result(30).tool_calls[0]["function"]["name"] == name


@pytest.mark.parametrize("route", ["claude", "gpt", "responses"])
def test_an_empty_turn_after_a_tools_result_is_an_answer(ask, sims, route):
    first = ask(route, tools=[function("f")])
    sims[route].script(Answer(""))
    reply = ask(route, [HI, first.message, result_of(first)], tools=[function("f")])
    assert (reply.text, reply.finish_reason, reply.attempts) == ("", "stop", 1)
