"""What programs written on the openai SDK do, with only the URL and the key changed."""

import json
from decimal import Decimal

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from sluiceway.testing.simulator import Answer, Raw, ToolCall, Usage, vector_for
from tests.support.analyst import save, sluiceway
from tests.support.api import Server, new_key, says
from tests.support.faults import HANG
from tests.support.stack import KEY
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process

CHAT = "/v1/chat/completions"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's weather.", "parameters": CITY}
PIXEL = "data:image/png;base64,iVBORw0KGgo="
VENDORS = ("main", "gemini", "deepseek", "claude", "responses")
STREAM_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


class Label(pydantic.BaseModel):
    """A ticket's topic."""

    topic: str
    urgent: bool


@pytest.fixture(scope="module")
def api(shared_stack):
    stack = shared_stack
    thinking = {"tool_turns": 2, "reasoning_tokens": 5}
    gemini, deepseek = (stack.simulator(vendor=name, **thinking) for name in ("gemini", "deepseek"))
    strict = stack.simulator(vendor="openai", **thinking)
    stack.sim.configure(tool_turns=2)
    providers = {
        "main": stack.provider(max_attempts=2),
        "small": stack.provider(tpm=1000, model="small"),
        "generic": stack.provider(kind="compatible", model="numbering"),
        "gemini": stack.provider(gemini, kind="compatible", vendor="gemini", model="flash"),
        "deepseek": stack.provider(deepseek, kind="compatible", vendor="deepseek"),
        "claude": stack.provider(kind="anthropic", base_url=strict.root),
        "responses": stack.provider(strict, api="responses"),
        "vectors": stack.provider(api="embeddings", model="mini"),
        "rules": {"kind": "offline", "default": "Back soon."},
    }
    stack.start(
        providers=providers,
        routes={"default": ["main"], "safe": ["main", "rules"]},
        budget={"accounts": {"broke": {"daily_usd": 0}, "acme": {"daily_usd": 5}}},
    )
    server = Server(stack)
    server.strict = strict  # The simulator behind `claude` and `responses`.
    yield server
    assert "Traceback" not in stack.logs


@pytest.fixture
def sim(shared_stack):
    return shared_stack.sim


def sent(sim, prompt):
    return [each for each in sim.requests if each.prompt == prompt]


def test_a_chat_is_an_ordinary_job_of_the_keys_account(api, shared_stack):
    headers = {
        "X-Sluiceway-Run": "launch",
        "X-Sluiceway-Entity": "ann",
        "X-Sluiceway-Priority": "low",
    }
    raw = api.sdk.chat.completions.with_raw_response.create(
        **says("Hello"), metadata={"page": "home"}, store=True, extra_headers=headers
    )
    completion = ChatCompletion.model_validate_json(raw.text)
    assert completion.choices[0].message.content == "Simulated answer to: Hello"
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (10, 20)
    job = shared_stack.client.job(raw.headers["x-sluiceway-job"]).info()
    assert (job.account, job.run, job.entity, job.priority) == (
        "acme",
        "@acme/launch",
        "ann",
        "low",
    )
    assert job.metadata == {"page": "home"}
    assert raw.headers["x-sluiceway-source"] == "provider"
    assert raw.headers["x-sluiceway-degraded"] == "false"
    assert Decimal(raw.headers["x-sluiceway-cost-usd"]) == job.cost_usd == Decimal("0.000011")
    assert not sent(shared_stack.sim, "Hello")[0].body.keys() & {"store", "metadata"}


def test_a_callers_run_is_its_accounts_own(api, shared_stack, tmp_path):
    for account, run in (("acme", "nightly"), ("globex", "nightly"), ("a", "b/c"), ("a/b", "c")):
        headers = {"X-Sluiceway-Run": run, "Idempotency-Key": "row-1"}
        assert api.call(CHAT, says("Me too"), key=new_key(account), headers=headers)[0] == 200
    rows = save(tmp_path / "in.jsonl", "A row")
    assert sluiceway("run", rows, "--run", "nightly").exit_code == 0

    runs = ("nightly", "@acme/nightly", "@globex/nightly", "@a/b/c")
    accounts = [[job.info().account for job in shared_stack.client.jobs(run=run)] for run in runs]
    assert accounts == [["default"], ["acme"], ["globex"], ["a"]]
    status, body = api.call(CHAT, says("Me too"), headers={"X-Sluiceway-Run": "n" * 250})
    assert (status, body["error"]["param"]) == (400, "X-Sluiceway-Run")


@pytest.mark.parametrize(("asked", "told"), [("default", "default"), ("auto", None)])
def test_a_callers_choice_of_tier_is_sent(api, sim, asked, told):
    api.sdk.chat.completions.create(**says(f"Tier {asked}"), service_tier=asked)
    assert sent(sim, f"Tier {asked}")[0].body.get("service_tier") == told


def test_a_chat_stream_has_reasoning_text_usage_and_its_origin(api, sim):
    sim.on(
        "Ponder", Answer(text="It is four.", reasoning="Two and two.", usage=Usage(9, 8, 4, 2, 3))
    )
    body = says("Ponder", stream=True, stream_options={"include_usage": True})
    lines = api.send("/v1/chat/completions", body).getresponse().read().decode().splitlines()
    *events, done = (line.removeprefix("data: ") for line in lines if line.startswith("data: "))
    chunks = [ChatCompletionChunk.model_validate_json(event) for event in events]
    deltas = [chunk.choices[0].delta.to_dict() for chunk in chunks[:-1]]
    assert "".join(delta.get("content", "") for delta in deltas) == "It is four."
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "Two and two."
    assert (chunks[-2].choices[0].finish_reason, done) == ("stop", "[DONE]")
    usage, origin = chunks[-1].usage, chunks[-1].sluiceway
    assert (usage.total_tokens, usage.prompt_tokens_details.cached_tokens) == (17, 4)
    assert usage.prompt_tokens_details.cache_write_tokens == 2
    assert usage.completion_tokens_details.reasoning_tokens == 3
    assert (origin["source"], origin["degraded"]) == ("provider", False)
    assert Decimal(origin["cost_usd"]) > 0


def test_text_arrives_while_the_provider_still_writes(api, sim):
    sim.on("Slowly", Answer(text="one " * 1000, chunk_delay=0.3))
    with api.sdk.chat.completions.create(**says("Slowly"), stream=True) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
        assert sent(sim, "Slowly")[0].ended_at is None


def test_a_response_and_its_stream_have_the_sdks_shapes(api, sim):
    sim.on("Muse", Answer(text="It is four.", reasoning="Two and two."))
    content = [{"type": "input_text", "text": "Muse"}, {"type": "input_image", "image_url": PIXEL}]
    asked = {
        "model": "sim",
        "instructions": "Be brief.",
        "input": [{"role": "user", "content": content}],
    }
    whole = Response.model_validate_json(api.sdk.responses.with_raw_response.create(**asked).text)
    assert (whole.output_text, whole.status) == ("It is four.", "completed")
    assert (whole.instructions, whole.output[0].summary[0].text) == ("Be brief.", "Two and two.")
    system, user = sim.requests[-1].body["messages"]
    assert system == {"role": "system", "content": "Be brief."}
    assert user["content"][1] == {"type": "image_url", "image_url": {"url": PIXEL}}

    stream = api.sdk.responses.create(**asked, stream=True)
    events = [STREAM_EVENT.validate_python(event.to_dict()) for event in stream]
    assert [event.sequence_number for event in events] == list(range(len(events)))

    assert deltas_of(events, "output_text") == "It is four."
    assert deltas_of(events, "reasoning_summary_text") == "Two and two."
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    assert events[-1].sluiceway["source"] == "provider"
    assert api.sdk.responses.retrieve(events[0].response.id).output == events[-1].response.output


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("model", VENDORS)
def test_a_tool_loop_over_chat_gives_each_vendor_back_what_it_needs(api, model, streamed):
    asked = says("Weather?", model=model, tools=[{"type": "function", "function": WEATHER}])
    for _ in range(3):
        if streamed:
            with api.sdk.chat.completions.stream(**asked) as stream:
                message = stream.get_final_completion().choices[0].message
        else:
            message = api.sdk.chat.completions.create(**asked).choices[0].message
        asked["messages"].append(message)
        for call in message.tool_calls or ():
            assert "city" in json.loads(call.function.arguments)
            asked["messages"].append({"role": "tool", "tool_call_id": call.id, "content": "Rain"})
    assert len(asked["messages"]) == 6 and message.content


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("model", VENDORS)
def test_a_tool_loop_over_responses_gives_each_vendor_back_what_it_needs(api, model, streamed):
    items = [{"role": "user", "content": "Weather?"}]
    asked = {"model": model, "input": items, "tools": [{"type": "function", **WEATHER}]}
    calls = []
    for _ in range(3):
        if streamed:
            with api.sdk.responses.stream(**asked) as stream:
                response = stream.get_final_response()
        else:
            response = api.sdk.responses.create(**asked)
        items += response.output
        for call in (item for item in response.output if item.type == "function_call"):
            calls.append(json.loads(call.arguments))
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
            )
    assert len(calls) == 2 and "city" in calls[0] and response.output_text


@pytest.mark.parametrize("model", ["gemini", "deepseek", "claude"])
def test_what_a_client_drops_from_a_turn_is_put_back_for_its_own_account(api, shared_stack, model):
    asked = says("Weather?", model=model, tools=[{"type": "function", "function": WEATHER}])
    with api.sdk.chat.completions.stream(**asked) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    bare = {"id": call.id, "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    asked["messages"] += [
        {"role": "assistant", "tool_calls": [bare]},
        {"role": "tool", "tool_call_id": call.id, "content": "Rain"},
    ]

    def upstream(key):
        response = api.send("/v1/chat/completions", asked, key).getresponse()
        job = shared_stack.client.job(response.headers["x-sluiceway-job"])
        return response.status, job.attempts()[0].request["messages"][1]

    (status, mine), (_, theirs) = upstream(api.key), upstream(new_key("globex"))
    assert status == 200 and mine != theirs


class EndUser:
    """One conversation with a model that gives every tool call the same id."""

    def __init__(self, api, sim, question, reasoning, **headers):
        self._api, self._sim, self._headers = api, sim, headers
        self._call = {"id": "weather:0", "type": "function"}
        self._call["function"] = {"name": "weather", "arguments": "{}"}
        self._body = says(
            question, model="generic", tools=[{"type": "function", "function": WEATHER}]
        )
        turn = {"role": "assistant", "tool_calls": [self._call], "reasoning_content": reasoning}
        sim.script(Raw(200, {"choices": [{"message": turn, "finish_reason": "tool_calls"}]}))
        assert api.call(CHAT, self._body, headers=headers)[0] == 200

    def reasoning_sent_next(self, **members):
        question = {"type": "text", "text": self._body["messages"][0]["content"]}
        messages = [
            {"role": "user", "content": [question | {"cache_control": {"type": "ephemeral"}}]},
            {"role": "assistant", "tool_calls": [self._call], **members},
            {"role": "tool", "tool_call_id": "weather:0", "content": "Rain"},
        ]
        self._api.call(CHAT, self._body | {"messages": messages}, headers=self._headers)
        return self._sim.requests[-1].body["messages"][1].get("reasoning_content")


def test_end_users_whose_tool_calls_have_one_id_each_keep_their_own_reasoning(api, sim):
    ann, bob = EndUser(api, sim, "In Oslo?", "Ann's"), EndUser(api, sim, "In Lima?", "Bob's")
    assert (ann.reasoning_sent_next(), bob.reasoning_sent_next()) == ("Ann's", "Bob's")
    assert ann.reasoning_sent_next(reasoning_content="As she sent it") == "As she sent it"


def test_identical_conversations_get_reasoning_back_only_if_they_can_be_told_apart(api, sim):
    unnamed = [EndUser(api, sim, "And here?", name) for name in ("Ann's", "Bob's")]
    named = [EndUser(api, sim, "And here?", n, **{"X-Sluiceway-Entity": n}) for n in ("cy", "di")]
    assert [each.reasoning_sent_next() for each in unnamed + named] == [None, None, "cy", "di"]


def test_parallel_calls_and_text_keep_apart_in_a_stream(api, sim):
    calls = (ToolCall("weather", '{"city": "Oslo"}'), ToolCall("weather", '{"city": "Lima"}'))
    sim.on("Both", Answer(text="Looking.", tool_calls=calls))
    with api.sdk.chat.completions.stream(**says("Both")) as stream:
        message = stream.get_final_completion().choices[0].message
    assert message.content == "Looking."
    assert [call.function.arguments for call in message.tool_calls] == [c.arguments for c in calls]


@pytest.mark.parametrize("fence", ["", "```"])
def test_a_typed_answer_parses_even_if_the_model_fenced_it(api, sim, fence):
    prompt, label = f"Label {len(fence)}", Label(topic="tax", urgent=True)
    sim.on(prompt, Answer(text=f"{fence}\n{label.model_dump_json()}\n{fence}"))
    chat, responses = api.sdk.chat.completions, api.sdk.responses
    assert chat.parse(**says(prompt), response_format=Label).choices[0].message.parsed == label
    assert responses.parse(model="main", input=prompt, text_format=Label).output_parsed == label
    with chat.stream(**says(prompt), response_format=Label) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == label
    with responses.stream(model="main", input=prompt, text_format=Label) as stream:
        assert stream.get_final_response().output_parsed == label
    forms = [each.body["response_format"]["json_schema"] for each in sent(sim, prompt)]
    assert [(form["name"], form["strict"]) for form in forms] == [("Label", True)] * 4


def test_logprobs_come_back_in_both_forms(api):
    choice = api.sdk.chat.completions.create(**says("Odds"), logprobs=True).choices[0]
    assert "".join(each.token for each in choice.logprobs.content) == choice.message.content
    include = ["message.output_text.logprobs"]
    part = (
        api.sdk.responses.create(model="main", input="Odds", include=include).output[0].content[0]
    )
    assert "".join(each.token for each in part.logprobs) == part.text


@pytest.mark.parametrize(
    ("given", "options", "texts"),
    [
        ("a river", {}, ["a river"]),  # Unless told otherwise, the SDK asks for base64.
        (["a river", "a lake"] * 20, {"encoding_format": "float"}, ["a river", "a lake"] * 20),
        ([1, 2], {"dimensions": 8}, ["001 002 "]),
        ([[1, 2], [3]], {"user": "ann"}, ["001 002 ", "003 "]),
    ],
)
def test_embeddings_of_texts_and_of_tokens(api, shared_stack, given, options, texts):
    raw = api.sdk.embeddings.with_raw_response.create(model="mini", input=given, **options)

    reply, size = raw.parse(), options.get("dimensions", 1536)
    assert [each.embedding for each in reply.data] == [vector_for(text, size) for text in texts]
    is_base64 = isinstance(json.loads(raw.text)["data"][0]["embedding"], str)
    assert is_base64 == ("encoding_format" not in options)
    job = shared_stack.client.job(raw.headers["x-sluiceway-job"])
    [attempt] = job.attempts()
    assert (reply.model, reply.usage.total_tokens) == ("mini", attempt.input_tokens)
    assert Decimal(raw.headers["x-sluiceway-cost-usd"]) == attempt.cost_usd > 0


def test_a_refused_text_is_named_in_an_error_that_has_the_other_vectors(api, sim):
    sim.on("Unembeddable", "bad_request")
    body = {"model": "embeddings", "input": ["a", "Unembeddable", "c"], "dimensions": 4}
    status, reply = api.call("/v1/embeddings", body)
    assert (status, reply["error"]["param"]) == (400, "input.1")
    vectors = {each["index"]: each["embedding"] for each in reply["data"]}
    assert vectors == {0: vector_for("a", 4), 2: vector_for("c", 4)}


def test_an_answer_cut_off_at_its_cap_says_so(api):
    completion = api.sdk.chat.completions.create(**says("Go on and on"), max_tokens=2)
    response = api.sdk.responses.create(model="main", input="Go on and on", max_output_tokens=2)
    assert completion.choices[0].finish_reason == "length"
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )


def three_ways(api, **asked):
    """The same response whole, at the end of its stream, and fetched later. And the events."""
    whole = Response.model_validate(api.sdk.responses.create(**asked).to_dict())
    stream = api.sdk.responses.create(**asked, stream=True)
    events = [STREAM_EVENT.validate_python(event.to_dict()) for event in stream]
    return [whole, events[-1].response, api.sdk.responses.retrieve(whole.id)], events


def deltas_of(events, kind):
    return "".join(event.delta for event in events if event.type == f"response.{kind}.delta")


def chat_stream(api, **asked):
    """The pieces of a chat's stream, and its finish reason."""
    choices = [chunk.choices[0] for chunk in api.sdk.chat.completions.create(**asked, stream=True)]
    return [choice.delta for choice in choices], choices[-1].finish_reason


@pytest.fixture
def scripted(shared_stack, api):
    """Has each wire format's simulator give one answer to a prompt."""
    return lambda prompt, answer: [sim.on(prompt, answer) for sim in (shared_stack.sim, api.strict)]


@pytest.mark.parametrize("model", ["main", "claude", "responses"])
def test_a_refusal_is_a_200_that_says_so_and_a_failed_job(api, shared_stack, scripted, model):
    words = "I cannot. " * 60 + "Sorry."  # Longer than a failure's message may be.
    scripted("Forbidden", Answer(refusal=words))
    raw = api.sdk.chat.completions.with_raw_response.create(**says("Forbidden", model=model))
    choice = ChatCompletion.model_validate_json(raw.text).choices[0]
    assert (choice.message.refusal, choice.message.content) == (words, None)
    job = shared_stack.client.job(raw.headers["x-sluiceway-job"]).info()
    assert (job.state, job.error, job.attempts) == ("failed", "refusal", 1)
    assert Decimal(raw.headers["x-sluiceway-cost-usd"]) == job.cost_usd > 0
    assert raw.headers["x-sluiceway-degraded"] == "false"

    deltas, finish_reason = chat_stream(api, **says("Forbidden", model=model))
    assert "".join(delta.refusal or "" for delta in deltas) == words
    assert finish_reason == choice.finish_reason
    responses, events = three_ways(api, model=model, input="Forbidden")
    for response in responses:
        assert [part.refusal for part in response.output[-1].content] == [words]
    assert deltas_of(events, "refusal") == words
    with api.sdk.responses.stream(model=model, input="Forbidden") as stream:
        assert [each.refusal for each in stream if each.type == "response.refusal.done"] == [words]


@pytest.mark.parametrize("model", ["main", "claude", "responses"])
@pytest.mark.parametrize(
    ("finish_reason", "reason"), [("length", "max_output_tokens"), ("content_filter",) * 2]
)
def test_json_that_was_cut_off_is_a_200_that_says_so(api, scripted, model, finish_reason, reason):
    prompt, start = f"Cut by {reason}", '{"city": "Llanfair pwll'
    scripted(prompt, Answer(text=start, finish_reason=finish_reason))
    form = {"name": "place", "schema": CITY}
    asked = says(prompt, model=model, response_format={"type": "json_schema", "json_schema": form})
    completion = api.sdk.chat.completions.create(**asked)
    (choice,) = completion.choices
    assert (choice.message.content, choice.finish_reason) == (start, finish_reason)
    assert completion.usage.completion_tokens > 0
    deltas, last = chat_stream(api, **asked)
    assert ("".join(delta.content or "" for delta in deltas), last) == (start, finish_reason)

    text = {"format": {"type": "json_schema", **form}}
    responses, events = three_ways(api, model=model, input=prompt, text=text)
    endings = [(r.status, r.incomplete_details.reason, r.output_text) for r in responses]
    assert endings == [("incomplete", reason, start)] * 3
    assert (deltas_of(events, "output_text"), events[-1].type) == (start, "response.incomplete")


@pytest.mark.parametrize("model", ["main", "responses"])
def test_a_tool_call_that_was_cut_off_is_a_200_that_says_so(api, scripted, model):
    start = '{"city": "Llan'
    scripted("Half", Answer(tool_calls=(ToolCall("weather", start),), finish_reason="length"))
    (choice,) = api.sdk.chat.completions.create(**says("Half", model=model)).choices
    assert (choice.message.tool_calls[0].function.arguments, choice.finish_reason) == (
        start,
        "length",
    )
    deltas, last = chat_stream(api, **says("Half", model=model))
    pieces = [call.function.arguments for delta in deltas for call in delta.tool_calls or ()]
    assert ("".join(pieces), last) == (start, "length")

    responses, events = three_ways(api, model=model, input="Half")
    for response in responses:
        (call,) = (item for item in response.output if item.type == "function_call")
        assert (response.status, call.status, call.arguments) == ("incomplete", "incomplete", start)
    assert deltas_of(events, "function_call_arguments") == start


@pytest.mark.slow
def test_a_retry_in_mid_answer_ends_the_stream_and_splices_nothing(api, sim):
    broken = Answer(text="first " * 8, damage="cut", chunk_delay=0.2)
    sim.on("Splice", broken, Answer(text="second"), broken, Answer(text="second"))
    text = []
    with pytest.raises(openai.APIError, match="mid-answer"):
        for chunk in api.sdk.chat.completions.create(**says("Splice"), stream=True):
            text.append(chunk.choices[0].delta.content)
    assert set("".join(text).split()) == {"first"}

    sim.on("Again", broken, Answer(text="second"))
    with pytest.raises(openai.APIError, match="mid-answer"):
        list(api.sdk.responses.create(model="main", input="Again", stream=True))


def test_a_degraded_answer_says_so(api, sim):
    sim.on("Anyone", "bad_request")
    raw = api.sdk.chat.completions.with_raw_response.create(**says("Anyone?", model="safe"))
    assert raw.parse().choices[0].message.content == "Back soon."
    assert (raw.headers["x-sluiceway-source"], raw.headers["x-sluiceway-degraded"]) == (
        "offline",
        "true",
    )
    *_, last = api.sdk.chat.completions.create(**says("Anyone?", model="safe"), stream=True)
    assert (last.sluiceway["source"], last.sluiceway["degraded"]) == ("offline", True)


@pytest.mark.parametrize(
    ("options", "second"),
    [
        ({}, "provider"),
        ({"temperature": 0}, "cache"),
        ({"extra_headers": {"X-Sluiceway-Cache": "true"}}, "cache"),
        ({"temperature": 0, "extra_headers": {"X-Sluiceway-Cache": "false"}}, "provider"),
    ],
)
def test_the_cache_is_off_unless_asked_for_and_never_another_accounts(api, options, second):
    def source(sdk):
        raw = sdk.chat.completions.with_raw_response.create(**says(f"Twice {options}"), **options)
        return raw.headers["x-sluiceway-source"].replace("shared", "cache")

    assert [source(api.sdk), source(api.sdk)] == ["provider", second]
    assert source(api.client(new_key("globex"))) == "provider"


def test_an_idempotency_key_buys_one_answer(api, sim):
    create, once = (
        api.sdk.chat.completions.create,
        {"extra_headers": {"Idempotency-Key": "order-1"}},
    )
    first = create(**says("Once"), **once)
    assert create(**says("Once"), **once).id == first.id
    chunks = create(**says("Once"), **once, stream=True)
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == "Simulated answer to: Once"
    assert len(sent(sim, "Once")) == 1
    with pytest.raises(openai.BadRequestError) as error:
        create(**says("Another"), **once)
    assert error.value.param == "Idempotency-Key"


def test_a_background_response_is_polled_and_only_its_account_sees_or_cancels_it(api, sim):
    sim.on("Forever", HANG)
    mine, theirs = api.sdk.responses, api.client(new_key("globex")).responses
    quick, slow = (mine.create(model="main", input=t, background=True) for t in ("Soon", "Forever"))
    assert (quick.status, quick.output) == ("queued", [])
    wait_until(lambda: mine.retrieve(quick.id).status == "completed")
    assert mine.retrieve(quick.id).output_text == "Simulated answer to: Soon"
    wait_until(lambda: mine.retrieve(slow.id).status == "in_progress")

    refusals = []
    for act, name in [
        (theirs.retrieve, quick.id),
        (theirs.cancel, slow.id),
        (mine.cancel, "resp_x"),
    ]:
        with pytest.raises(openai.NotFoundError) as error:
            act(name)
        refusals.append(error.value.body)
    assert refusals[0] == refusals[1] == refusals[2]
    assert mine.retrieve(slow.id).status == "in_progress"
    assert [mine.cancel(slow.id).status for _ in range(2)] == ["cancelled"] * 2
    assert mine.cancel(quick.id).status == "completed"


def test_a_job_from_python_is_read_without_its_system_prompt(api, shared_stack):
    job = shared_stack.client.submit("Hello", system="House rules", account="acme")
    text = job.result(60).text
    response = api.sdk.responses.retrieve(job.id)
    assert response.output_text == text and "House rules" not in response.to_json()


def test_a_failed_background_response_says_why(api):
    responses = api.client(new_key("broke")).responses
    job = responses.create(model="main", input="Hello", background=True)
    wait_until(lambda: responses.retrieve(job.id).status == "failed")
    failed = Response.model_validate(responses.retrieve(job.id).to_dict())
    assert failed.error.type == "insufficient_quota"


@pytest.mark.parametrize("stream", [False, True])
def test_a_spent_budget_is_a_429_that_the_sdk_does_not_send_again(api, shared_stack, stream):
    sdk, entity = api.client(new_key("broke"), max_retries=2), f"spent {stream}"
    with pytest.raises(openai.RateLimitError) as error:
        sdk.chat.completions.create(
            **says("Hello"), stream=stream, extra_headers={"X-Sluiceway-Entity": entity}
        )
    assert (error.value.code, error.value.type) == ("insufficient_quota", "insufficient_quota")
    assert len(shared_stack.client.jobs(entity=entity)) == 1


@pytest.mark.parametrize(
    ("step", "status", "words", "calls"),
    [
        (Raw.error(500, "db-7.corp fell over"), 502, "The provider failed.", 2),
        (
            Raw.error(400, "Bad seed at http://10.1.2.3:81/v1, gpu-4:8000, $API_KEY"),
            400,
            "Bad seed",
            1,
        ),
        (Raw.error(400, "Filtered.", code="content_filter"), 400, "Filtered.", 1),
    ],
)
def test_a_failure_is_not_bought_again_and_shows_no_secret(api, sim, step, status, words, calls):
    sim.on(prompt := f"Fail: {words}", step)
    with pytest.raises(openai.APIStatusError) as error:
        api.client(max_retries=2).chat.completions.create(**says(prompt))
    response = error.value.response
    assert (response.status_code, len(sent(sim, prompt))) == (status, calls)
    assert words in error.value.body["message"] and response.headers["x-sluiceway-job"]
    assert not [each for each in ("db-7", "10.1.2.3", "gpu-4", KEY) if each in response.text]


def test_the_budget_is_the_accounts_own(api):
    api.sdk.chat.completions.create(**says("Hello"))
    status, body = api.call("/v1/budget")
    day, month = body["data"]
    assert (status, body["account"], day["limit_usd"], month["limit_usd"]) == (
        200,
        "acme",
        "5",
        None,
    )
    assert 0 < Decimal(day["cost_usd"]) <= 5 - Decimal(day["left_usd"])
    others = api.call("/v1/budget", key=new_key("umbrella"))[1]["data"]
    assert [(each["scope"], each["cost_usd"]) for each in others] == [("account:umbrella", "0")] * 2


def test_a_deadline_is_kept(api, sim):
    sim.on("Hurry", HANG)
    status, body = api.call(
        "/v1/chat/completions", says("Hurry"), headers={"X-Sluiceway-Deadline": "0.5"}
    )
    assert (status, body["error"]["code"]) == (504, "deadline")


def test_a_key_uses_only_its_routes_and_priorities(api, shared_stack):
    assert {"default", "safe", "main"} <= {model.id for model in api.sdk.models.list()}
    sdk = api.client(new_key("initech", routes=["gemini"], max_priority="low"))
    assert [model.id for model in sdk.models.list()] == [sdk.models.retrieve("gemini").id]
    sdk.chat.completions.create(**says("Hello", model="flash"))
    assert [job.info().priority for job in shared_stack.client.jobs(account="initech")] == ["low"]
    for model in ("default", "main", "sim", "nothing"):
        with pytest.raises(openai.NotFoundError, match="has no model"):
            sdk.chat.completions.create(**says("Hello", model=model))
    for client, priority in ((sdk, "medium"), (api.sdk, "high")):
        with pytest.raises(openai.PermissionDeniedError, match="priority"):
            headers = {"X-Sluiceway-Priority": priority}
            client.chat.completions.create(**says("Hello", model="gemini"), extra_headers=headers)


def test_no_worker_fetches_an_image(api, shared_stack):
    listener = shared_stack.simulator()
    image = {"type": "image_url", "image_url": {"url": f"{listener.url}/cat.png"}}
    with pytest.raises(openai.BadRequestError, match="public host"):
        api.sdk.chat.completions.create(**says([image]))
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"$ref": listener.url}}}
    with pytest.raises(openai.BadRequestError, match="not local"):
        api.sdk.chat.completions.create(**says("Hello"), response_format=form)
    assert listener.requests == []


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        ("/v1/chat/completions", b"{", 400, None),
        ("/v1/chat/completions", b"[" * 100_000, 400, None),
        ("/v1/chat/completions", b'{"model": "\\ud800"}', 400, None),
        ("/v1/chat/completions", b"[" + b"[]," * 500_000 + b"0]", 413, None),
        ("/v1/chat/completions", b"[]", 400, "body"),
        ("/v1/chat/completions", says("Hello", model=None), 400, "model"),
        ("/v1/chat/completions", says("Hello", account="globex"), 400, "account"),
        ("/v1/chat/completions", says("Hello", temperature="hot"), 400, "temperature"),
        ("/v1/chat/completions", says("Hello", model="small", max_tokens=1001), 400, "max_tokens"),
        ("/v1/chat/completions", says("Hello", stream="yes"), 400, "stream"),
        ("/v1/chat/completions", says("Hello", metadata={"a": "x" * 40_000}), 400, "metadata"),
        (
            "/v1/responses",
            {"model": "main", "input": "Hi", "tools": [{"type": "mcp"}]},
            400,
            "tools",
        ),
        ("/v1/chat/completions", says("Hello", model="mini"), 400, "model"),
        ("/v1/embeddings", {"model": "main", "input": "Hi"}, 400, "model"),
        ("/v1/embeddings", {"model": "mini", "input": []}, 400, "input"),
        ("/v1/embeddings", {"model": "mini", "input": ["Hi", ""]}, 400, "input.1"),
        ("/v1/embeddings", {"model": "mini", "input": [1, "Hi"]}, 400, "input.0"),
        ("/v1/embeddings", {"model": "mini", "input": ["Hi"] * 2049}, 400, "input"),
        ("/v1/embeddings", {"model": "mini", "input": "Hi", "dimensions": "8"}, 400, "dimensions"),
        ("/v1/embeddings", {"model": "mini", "input": "Hi", "stream": True}, 400, "stream"),
        ("/v1/responses/%00", None, 404, None),
        ("/v1/completions", {}, 404, None),
        ("/v1/chat/completions", None, 404, None),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_request_gets_openais_error(api, path, body, status, param):
    got, reply = api.call(path, body)
    assert (got, reply["error"]["param"]) == (status, param)
    assert reply["error"].keys() == {"message", "type", "param", "code"}


def test_a_body_saved_on_windows_and_any_text_in_it_arrive_as_written(api, sim):
    text = 'Grüße {{ 7 * 7 }} "\\ \x00 \u2028 😀' + "!" * 40_000
    body = b"\xef\xbb\xbf" + json.dumps(says(text), indent=2).replace("\n", "\r\n").encode()
    assert api.call("/v1/chat/completions", body)[0] == 200
    assert len(sent(sim, text)) == 1
