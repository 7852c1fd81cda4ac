"""What programs written on the anthropic SDK do, on a model of any vendor."""

from decimal import Decimal

import anthropic
import pydantic
import pytest

from sluiceway.testing.simulator import Answer, Raw, Usage
from tests.support.api import ServerThread

pytestmark = pytest.mark.in_process

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's weather.", "input_schema": CITY}
VENDORS = ("main", "gemini", "deepseek", "claude", "responses")


class Label(pydantic.BaseModel):
    topic: str
    urgent: bool


@pytest.fixture(scope="module")
def api(shared_stack):
    stack = shared_stack
    thinking = {"tool_turns": 2, "reasoning_tokens": 5}
    gemini, deepseek, strict = (
        stack.simulator(vendor=name, **thinking) for name in ("gemini", "deepseek", "openai")
    )
    stack.sim.configure(tool_turns=2)
    stack.start(
        providers={
            "main": stack.provider(),
            "gemini": stack.provider(gemini, kind="compatible", vendor="gemini"),
            "deepseek": stack.provider(deepseek, kind="compatible", vendor="deepseek"),
            "claude": stack.provider(kind="anthropic", base_url=strict.root),
            "responses": stack.provider(strict, api="responses"),
        },
        routes={"default": ["main"]},
    )
    yield ServerThread(stack)
    assert "Traceback" not in stack.logs


@pytest.fixture(scope="module")
def sdk(api):
    with anthropic.Anthropic(base_url=api.url[:-3], api_key=api.key, max_retries=0) as client:
        yield client


def ask(sdk, is_streamed, text=None, **request):
    request = {"model": "main", "max_tokens": 2000} | request
    request.setdefault("messages", [{"role": "user", "content": text}])
    if not is_streamed:
        return sdk.messages.create(**request)
    with sdk.messages.stream(**request) as stream:
        return stream.get_final_message()


both_ways = pytest.mark.parametrize("is_streamed", [False, True], ids=["whole", "streamed"])


@both_ways
def test_a_message_is_an_ordinary_job(sdk, shared_stack, is_streamed):
    shared_stack.sim.script(Answer("Hello there", usage=Usage(100, 20, cached_tokens=60)))
    message = ask(sdk, is_streamed, "Greet me", system="Be brief.")
    assert [(block.type, block.text) for block in message.content] == [("text", "Hello there")]
    usage = message.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (40, 60, 20)
    assert message.stop_reason == "end_turn"
    info = shared_stack.client.job(message.id.removeprefix("msg_")).info()
    assert (info.account, info.state, info.cost_usd) == ("acme", "succeeded", Decimal("0.0000146"))


@both_ways
@pytest.mark.parametrize("thinks", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize(
    "models", [[name] * 3 for name in VENDORS] + [VENDORS[1:4], VENDORS[:1:-1]]
)
def test_a_tool_loop_runs_on_any_vendor_and_across_them(sdk, models, thinks, is_streamed):
    messages = [{"role": "user", "content": "The weather in Oslo?"}]
    options = {"tools": [WEATHER]} | ({"thinking": {"type": "adaptive"}} if thinks else {})
    reasons = []
    for model in models:
        message = ask(sdk, is_streamed, model=model, messages=messages, **options)
        reasons.append(message.stop_reason)
        calls = [block for block in message.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": "Rain"} for c in calls]
        assert all(call.name == "weather" and "city" in call.input for call in calls)
        messages += [
            {"role": "assistant", "content": message.content},
            {"role": "user", "content": results},
        ]
    assert reasons == ["tool_use", "tool_use", "end_turn"]
    assert message.content[-1].text


@pytest.mark.parametrize("model", VENDORS)
def test_a_typed_answer_comes_from_any_vendor(sdk, model):
    messages = [{"role": "user", "content": "Label this ticket"}]
    message = sdk.messages.parse(
        model=model, max_tokens=999, messages=messages, output_format=Label
    )
    assert isinstance(message.parsed_output, Label)


def test_a_model_that_numbers_its_calls_sees_its_own_ids_and_the_caller_distinct_ones(
    sdk, shared_stack
):
    messages, ids = [{"role": "user", "content": "Twice, please"}], set()
    for _ in range(2):
        call = {"id": "weather:0", "type": "function", "function": {"name": "weather"}}
        shared_stack.sim.script(Raw(200, {"choices": [{"message": {"tool_calls": [call]}}]}))
        (block,) = ask(sdk, False, messages=messages, tools=[WEATHER]).content
        ids.add(block.id)
        result = {"type": "tool_result", "tool_use_id": block.id, "content": "Rain"}
        messages += [
            {"role": "assistant", "content": [block]},
            {"role": "user", "content": [result]},
        ]
    assert len(ids) == 2
    assert all(each.replace("-", "_").isidentifier() for each in ids)
    assert shared_stack.sim.requests[-1].body["messages"][-1]["tool_call_id"] == "weather:0"


@both_ways
def test_a_refusal_and_an_answer_that_is_cut_off_say_so(sdk, shared_stack, is_streamed):
    shared_stack.sim.script(Answer("Once upon", finish_reason="length"), Answer(refusal="No."))
    cut, refused = (ask(sdk, is_streamed, f"{n} {is_streamed}") for n in ("Tell", "Harm"))
    assert (cut.stop_reason, cut.content[0].text) == ("max_tokens", "Once upon")
    assert (refused.stop_reason, refused.content[0].text) == ("refusal", "No.")


def test_errors_have_anthropics_shape(sdk):
    cases = [
        (sdk.with_options(api_key="sw-wrong"), {}, 401, "authentication_error"),
        (sdk, {"model": "unknown"}, 404, "not_found_error"),
        (sdk, {"messages": []}, 400, "invalid_request_error"),
        (sdk, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, 400, "invalid_request_error"),
    ]
    for client, request, status, kind in cases:
        with pytest.raises(anthropic.APIStatusError) as caught:
            ask(client, False, "Hello", **request)
        error = caught.value
        assert (error.status_code, error.body["type"], error.type) == (status, "error", kind)
        assert error.request_id


def test_a_prompt_that_is_too_long_is_said_in_the_words_that_claude_code_knows(sdk, shared_stack):
    shared_stack.sim.script(Raw.error(400, "Too many tokens", code="context_length_exceeded"))
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        ask(sdk, True, "A long history")


def test_the_key_may_come_as_x_api_key_also_beside_another_login(api):
    for authorization in ("", "Bearer sk-ant-of-the-users-own"):
        headers = {"Authorization": authorization, "x-api-key": api.key}
        assert api.call("/v1/models", headers=headers)[0] == 200


def test_tokens_are_counted_without_a_job_and_models_are_listed(sdk, shared_stack):
    def count(**more):
        messages = [{"role": "user", "content": "word " * 80}]
        return sdk.messages.count_tokens(model="claude", messages=messages, **more).input_tokens

    jobs = shared_stack.sql("SELECT count(*) FROM sluiceway_jobs")
    assert (count(), count(system="word " * 80)) == (100, 200)
    assert count(tools=[WEATHER]) > 130
    assert shared_stack.sql("SELECT count(*) FROM sluiceway_jobs") == jobs
    assert {model.id for model in sdk.models.list()} == {"default", *VENDORS}
    assert sdk.models.retrieve("claude").created_at.year > 2000
