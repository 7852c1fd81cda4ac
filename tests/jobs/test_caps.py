"""When nobody names an output cap, we choose one, and the caller gets the whole answer."""

from decimal import Decimal
from functools import partial

import pytest

from sluiceway.testing.simulator import Answer, Raw
from tests.support import batches
from tests.support.api import Server
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process

PRICE = {"price": {"input": 2, "output": 8}}
OPENAI_TPM = {"tpm": 200_000, "vendor": "openai"}


@pytest.fixture(autouse=True)
def _lengths(stack):
    stack.sim.configure(usage=None, default=Answer(length=20))
    stack.sim.on("essay", Answer(length=9_000))
    stack.sim.on("loop", Answer(length=50_000))


def caps(stack):
    return [each.body["max_completion_tokens"] for each in stack.sim.requests]


def ask_briefly(client, count, **fields):
    return client.map({n: f"job {n}" for n in range(count)}, timeout=60, **fields)


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_answer_is_whole_from_one_call(stack, stream):
    client = stack.start(PRICE)

    reply = client.submit("An essay", stream=stream).result(20)

    assert (reply.output_tokens, reply.finish_reason, reply.attempts) == (9_000, "stop", 1)


def test_a_cap_that_the_caller_or_the_operator_names_is_kept(stack):
    client = stack.start({"max_output_tokens": 500})

    replies = [client.submit("An essay", max_tokens=cap).result(20) for cap in (None, 700)]

    assert [each.finish_reason for each in replies] == ["length", "length"]
    assert caps(stack) == [500, 700]


def test_an_answer_that_reaches_our_bound_says_so_and_is_not_cached(stack):
    client = stack.start(PRICE)

    replies = [client.submit("A loop", temperature=0).result(20) for _ in range(2)]

    assert {(each.finish_reason, each.source) for each in replies} == {("length", "provider")}
    assert caps(stack) == [32_000, 32_000]


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_150_short_jobs_run_side_by_side_under_the_default_budget(stack, stream):
    stack.sim.configure(held=True)
    stack.configure(PRICE)
    stack.worker(concurrency=150)

    jobs = [stack.client.submit(f"job {n}", stream=stream) for n in range(150)]

    wait_until(lambda: stack.sim.totals.peak_concurrency == 150, 30)
    stack.sim.configure(held=False)
    assert {job.result(30).finish_reason for job in jobs} == {"stop"}
    assert (max(caps(stack)), min(caps(stack))) == (32_000, 4_096)


@pytest.mark.on_both_databases
def test_under_a_scarce_budget_a_cut_answer_is_asked_for_again_and_then_cached(stack):
    client = stack.start(PRICE, budget={"daily_usd": 1})
    ask_briefly(client, 5)

    reply = client.submit("An essay", temperature=0).result(20)

    assert (reply.output_tokens, reply.finish_reason, reply.attempts) == (9_000, "stop", 2)
    assert caps(stack)[5:] == [256, 32_000]
    assert reply.cost_usd == (2 * 2 * reply.input_tokens + 8 * 9_256) / Decimal(1_000_000)
    assert client.submit("An essay", temperature=0).result(20).source == "cache"
    assert "Budget spent" not in stack.logs


@pytest.mark.parametrize(("usd", "calls"), [(0.05, 1), (0.105, 2)])
def test_an_answer_that_the_budget_cuts_short_is_given_and_says_so(stack, usd, calls):
    client = stack.start(PRICE, budget={"daily_usd": usd})

    reply = client.submit("An essay").result(20)

    assert (reply.finish_reason, reply.attempts) == ("length", calls)
    assert client.usage().cost_usd <= usd


@pytest.mark.parametrize(
    "fields", [{"stream": True}, {"params": {"web_search_options": {}}}], ids=["stream", "search"]
)
def test_a_stream_or_a_call_with_a_hosted_tool_is_never_asked_again(stack, fields):
    client = stack.start({"price": "free", "tpm": 60_000, "vendor": "openai"})

    reply = client.submit("An essay", **fields).result(20)

    assert (reply.finish_reason, caps(stack)) == ("length", [6_000])


def test_under_a_token_quota_short_answers_get_a_tight_cap_and_a_stream_a_tenth(stack):
    client = stack.start(OPENAI_TPM)
    job = client.submit("An essay", stream=True)
    assert job.result(20).finish_reason == "stop"

    jobs = [client.submit(f"job {n}") for n in range(20)]
    stack.advance_until(lambda: len(stack.sim.requests) == 21, 1)

    assert {job.result(20).finish_reason for job in jobs} == {"stop"}
    assert caps(stack)[:2] == [20_000, 833]
    assert caps(stack)[-10:] == [256] * 10


def test_a_job_that_waits_to_be_asked_again_is_dispatched_by_its_larger_cap(stack):
    job = stack.start({"tpm": 40_000, "vendor": "openai"}).submit("An essay")

    waiting = "SELECT max_tokens FROM sluiceway_jobs WHERE state = 'waiting' AND attempts = 1"
    assert wait_until(lambda: stack.sql(waiting)) == [(32_000,)]
    stack.advance(10)
    assert job.result(20).output_tokens == 9_000


def test_the_cap_leaves_room_for_the_reasoning_that_a_request_asks_for(stack):
    client = stack.start(PRICE | {"kind": "anthropic"}, budget={"daily_usd": 1})
    thinking = {"type": "enabled", "budget_tokens": 10_000}

    assert client.submit("Hello", params={"thinking": thinking}).result(20).attempts == 1


@pytest.mark.parametrize(
    ("status", "message", "lowest", "highest"),
    [
        (400, "max_tokens is too large: 32000. At most 16384 completion tokens.", 16_384, 16_384),
        (400, "max_tokens: 32000 > 8192, the most for claude-3-5-haiku-20241022", 8_192, 8_192),
        (400, "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", 8_192, 8_192),
        (400, "The maximum context length is 2048 tokens. You requested 32009.", 1_900, 2_039),
        (
            429,
            "Request too large on tokens per min (TPM): Limit 30000, Requested 32000",
            29_000,
            30_000,
        ),
    ],
)
def test_a_models_own_limit_lowers_our_cap_and_is_remembered(
    stack, status, message, lowest, highest
):
    stack.sim.script(Raw.error(status, message))
    client = stack.start({"max_attempts": 1, "tpm": 100_000_000})

    assert [client.submit(each).result(20).attempts for each in ("One", "Two")] == [2, 1]
    assert all(lowest <= cap <= highest for cap in caps(stack)[1:])


def test_a_long_prompt_takes_nothing_from_the_cap_where_only_the_larger_counts(stack):
    client = stack.start({"tpm": 30_000, "vendor": "openai"})

    assert client.submit("word " * 22_000).result(20).attempts == 1
    assert caps(stack) == [4_096]


def test_a_refusal_that_quotes_its_request_lowers_no_other_jobs_cap(stack):
    stack.sim.on("trick", Raw.error(400, "Unknown parameter: max_tokens 300"))
    client = stack.start()

    assert client.map({0: "A trick"}, timeout=20)[0].kind == "bad_request"
    assert client.submit("An essay").result(20).attempts == 1


@pytest.mark.parametrize("rows", [pytest.param(1_000, marks=pytest.mark.slow), 40])
def test_short_rows_all_go_in_one_batch_and_a_long_one_is_sent_again(stack, rows):
    stack.sim.on("essay", Answer(length=2_000))
    price = {"price": {"input": 4, "output": 20}}
    batches.start(stack, provider=price, budget={"daily_usd": rows / 100})
    prompts = {n: f"job {n}" for n in range(rows - 1)} | {"long": "An essay"}

    def submit():
        stack.client.map(prompts, batch=True, timeout=0)
        return stack.client.jobs(limit=rows)

    replies = batches.replies(batches.queue_up(stack, submit))

    assert [each.size for each in stack.sim.batches] == [rows, 1]
    assert {(each.finish_reason, each.batched) for each in replies} == {("stop", True)}


def test_over_http_a_long_answer_is_whole_streamed_or_not(stack):
    stack.start(PRICE)
    create = partial(Server(stack).sdk.chat.completions.create, model="main")
    messages = [{"role": "user", "content": "An essay"}]

    whole = create(messages=messages).choices[0].message.content
    chunks = create(messages=messages, stream=True)

    assert whole == "and " * 9_000
    assert "".join(c.delta.content or "" for each in chunks for c in each.choices) == whole
