"""Embeddings go through the same pipeline as chat. A token costs a micro-dollar here."""

import asyncio
import base64
import json
import os
import pickle
import struct
import subprocess
import sys
from decimal import Decimal

import pytest
from celery import Celery, chain

from sluiceway import AsyncClient, InvalidRequest, JobFailed
from sluiceway.tasks import embed, generate
from sluiceway.testing.simulator import Answer, Raw, vector_for
from tests.support import ROOT
from tests.support.operator import report, sluiceway

pytestmark = pytest.mark.in_process

SIZE = 96


@pytest.fixture(scope="module")
def stack(shared_stack):
    stack = shared_stack
    stack.vectors = stack.simulator(usage=None, dimensions=SIZE)
    stack.vectors.on("REFUSED", "bad_request")
    stack.slow = stack.simulator(usage=None, dimensions=SIZE, tpm=240_000)
    own = {"api": "embeddings", "model": "mini", "price": {"input": 1}}
    providers = {
        "vectors": stack.provider(stack.vectors, **own),
        "main": stack.provider(),
        "slow": stack.provider(stack.slow, **own, tpm=240_000),
    }
    stack.start(providers=providers)
    return stack


@pytest.fixture
def sent(stack):
    """The texts of this test's billed calls."""
    before = len(stack.vectors.requests)
    return lambda: [t for r in stack.vectors.requests[before:] if r.usage for t in r.body["input"]]


def expected(texts, dimensions=SIZE):
    return [vector_for(text, dimensions) for text in texts]


def numbered(topic, count):
    return [f"{topic} number {n}" for n in range(count)]


def test_one_job_is_one_call_in_the_ledger_and_its_vectors_are_stored_once(stack):
    texts = ["a river", "a lake", "nul \0 and 😀"]

    result = embed.delay(texts, account="one")
    reply = result.get(timeout=20)

    assert (reply["vectors"], reply["model"], reply["degraded"]) == (expected(texts), "mini", False)
    job, tokens = stack.client.job(result.id), stack.vectors.requests[-1].input_tokens
    assert job.result().vectors == reply["vectors"]
    [attempt] = job.attempts()
    assert attempt.cost_usd == Decimal(reply["cost_usd"]) == Decimal(tokens) / 10**6 > 0
    assert attempt.hold_usd >= attempt.cost_usd
    assert attempt.request["input"] == texts and "data" not in attempt.response
    [(packed, rest)] = stack.sql(
        "SELECT vectors, reply FROM sluiceway_jobs WHERE id = :id", id=job.id
    )
    assert len(packed) == 3 * SIZE * 4 > len(rest)
    stack.redis.delete(f"celery-task-meta-{job.id}")
    assert embed.AsyncResult(job.id).result == reply


def test_a_large_result_stays_out_of_redis(stack):
    texts = numbered("large", 2048)
    result = embed.delay(texts, cache=False)
    assert result.get(timeout=30)["vectors"] == expected(texts)
    assert stack.redis.strlen(f"celery-task-meta-{result.id}") < 1000


def test_the_cache_and_keys_work_and_dimensions_tell_requests_apart(stack, sent):
    first = embed.delay(["cached"], key="k")
    vectors = first.get(timeout=20)["vectors"]

    assert embed.delay(["cached"], key="k").id == first.id
    again = embed.delay("cached").get(timeout=20)
    assert (again["source"], again["vectors"], again["cost_usd"]) == ("cache", vectors, "0")
    assert embed.delay(["cached"], dimensions=8).get(20)["vectors"] == expected(["cached"], 8)
    assert sent() == ["cached"] * 2


def test_token_arrays_and_vectors_out_of_order(stack):
    stack.vectors.script(Answer(damage="odd_chunks"))
    reply = stack.client.submit(texts=[[1, 2], [3]]).result(20)
    assert reply.vectors == expected(["001 002 ", "003 "])


def test_many_texts_keep_their_order_and_a_repeated_one_is_sent_once(stack, sent):
    texts = numbered("many", 700) * 2

    result = stack.client.embed(iter(texts), account="many", dimensions=16, progress=True)

    assert result.vectors == expected(texts, 16)
    assert sorted(sent()) == sorted(set(texts))
    usage = stack.client.usage(account="many")
    assert (result.model, usage.calls) == ("mini", 3)
    assert (result.input_tokens, result.cost_usd) == (usage.input_tokens, usage.cost_usd)
    assert stack.client.embed([]).vectors == []


def test_the_asynchronous_client(stack):
    async def main():
        async with AsyncClient() as client:
            return await client.embed(numbered("async", 300), timeout=20)

    assert asyncio.run(main()).vectors == expected(numbered("async", 300))


def test_jobs_fit_the_token_bucket(stack):
    texts = [f"{n:03} " + "word " * 40 for n in range(150)]  # Twice the bucket of 4,000.
    assert stack.client.embed(texts, route="slow", timeout=30).vectors == expected(texts)
    billed = [each for each in stack.slow.requests if each.usage]
    assert 4000 / 8 < max(each.input_tokens for each in billed) <= 4000 / 4
    assert sorted(text for each in billed for text in each.body["input"]) == texts


def test_refused_texts_are_named_and_the_same_run_pays_only_for_what_is_missing(stack, sent):
    texts = numbered("mixed", 300)
    texts[0], texts[171], texts[299] = "REFUSED first", "long " * 20_000, "REFUSED last"
    good = [text for text in texts if text.startswith("mixed")]

    with pytest.raises(JobFailed, match="positions 0, 171, 299") as raised:
        stack.client.embed(texts, run="mixed", timeout=60)

    error = pickle.loads(pickle.dumps(raised.value))
    assert (
        [n for n, each in enumerate(error.vectors) if not each] == error.positions == [0, 171, 299]
    )
    assert list(filter(None, error.vectors)) == expected(good)
    assert sorted(sent()) == sorted(good)

    fixed = ["a new first text", *reversed(good)]
    result = stack.client.embed(fixed, run="mixed", timeout=20)
    assert result.vectors == expected(fixed)
    assert sent()[len(good) :] == ["a new first text"]
    assert result.input_tokens == stack.vectors.requests[-1].input_tokens
    assert stack.client.embed(fixed, run="mixed").cost_usd == 0


def test_one_job_with_a_refused_text_is_degraded_and_survives_a_retry_midway(stack, sent):
    texts = ["one", "two", "REFUSED", "four"]
    stack.vectors.script("bad_request", "ok", "server")

    reply = embed.delay(texts).get(timeout=20)

    assert reply["vectors"] == [*expected(texts[:2]), None, *expected(texts[3:])]
    assert (reply["degraded"], reply["cause"], list(reply["refused"])) == (
        True,
        "bad_request",
        ["2"],
    )
    assert sent() == ["one", "two", "four"]


@pytest.mark.parametrize(
    ("texts", "fields", "most_calls"),
    [
        (numbered("wide", 200), {"dimensions": SIZE + 1}, 1),
        (numbered("REFUSED", 200), {}, 16),
        (["REFUSED alone"], {}, 1),
    ],
)
def test_a_fault_of_the_whole_request_fails_after_few_calls(stack, texts, fields, most_calls):
    job = stack.client.submit(texts=texts, **fields)
    with pytest.raises(JobFailed, match="bad_request"):
        job.result(20)
    assert len(job.attempts()) <= most_calls


@pytest.mark.parametrize(
    "data",
    [
        [{"index": 0, "embedding": [1.0]}],
        [{"index": 0, "embedding": [1.0]}, {"index": 0, "embedding": [2.0]}],
        [{"index": 0, "embedding": [1.0]}, {"index": 1, "embedding": [1.0, 2.0]}],
        [{"index": 0, "embedding": [1.0]}, {"index": 1, "embedding": ["1.0"]}],
        [{"index": 0, "embedding": "AAAA"}, {"index": 1, "embedding": "not base64"}],
        "nothing",
    ],
)
def test_a_reply_without_one_good_vector_for_each_text_is_asked_for_again(stack, data):
    stack.vectors.script(Raw(200, {"data": data, "usage": {"prompt_tokens": 2}}))
    job = stack.client.submit(texts=["a", "b"], cache=False)
    assert job.result(20).vectors == expected("ab")
    first = job.attempts()[0]
    assert (first.error, first.billing) == ("invalid_response", "billed")


def reply_with(*vectors):
    data = [{"index": index, "embedding": each} for index, each in enumerate(vectors)]
    return Raw(200, {"data": data, "usage": {"prompt_tokens": 2}})


@pytest.mark.parametrize(
    "bad",
    [
        [1.0, float("nan")],
        [float("-inf"), 1.0],
        [1e39, 1.0],  # Too large for float32.
        [None, None],
        base64.b64encode(struct.pack("<2f", 1, float("nan"))).decode(),
    ],
)
def test_a_text_whose_vector_is_not_finite_fails_alone(stack, bad):
    largest = [2.0**127, -(2.0**127)]
    stack.vectors.script(reply_with(largest, bad, [0.5, 1]))
    with pytest.raises(JobFailed, match=r"^invalid_response: 1 text.*not finite") as raised:
        stack.client.embed(numbered("overflow", 3))
    assert raised.value.vectors == [largest, None, [0.5, 1]]


def test_a_job_with_no_finite_vector_fails_after_one_call(stack):
    stack.vectors.script(reply_with([None], [None]))
    job = stack.client.submit(texts=numbered("none", 2))
    with pytest.raises(JobFailed, match="not finite"):
        job.result(20)
    assert [each.billing for each in job.attempts()] == ["billed"]


def test_a_server_that_sends_floats_works_and_one_that_ignores_dimensions_is_caught(stack):
    stack.vectors.script(*[Raw(200, {"data": [{"index": 0, "embedding": [1, 0.5]}]})] * 2)
    assert stack.client.embed(["floats"]).vectors == [[1.0, 0.5]]
    with pytest.raises(JobFailed, match=r"bad_request.*`dimensions`"):
        stack.client.embed(["floats"], dimensions=8)


@pytest.mark.parametrize(
    ("texts", "fields", "problem"),
    [
        ([*numbered("ok", 300), ""], {}, "texts.300: is empty"),
        (["ok", " \n"], {}, "texts.1: is empty"),
        (["ok", float("nan")], {}, "texts.1: must be text"),
        (["ok", "\ud800"], {}, "texts.1: .*surrogate"),
        (None, {}, "texts: "),
        (["ok"], {"dimensions": 0}, "dimensions: "),
        (["ok"], {"fallback": "x"}, "fallback: "),
        (["ok"], {"max_tokens": 5}, "max_tokens: "),
        (["ok"], {"route": "main"}, "route: "),
    ],
)
def test_a_bad_request_stores_nothing(stack, texts, fields, problem):
    for submit in (stack.client.embed, embed.delay):
        with pytest.raises(InvalidRequest, match=problem):
            submit(texts, run="bad", **fields)
    assert stack.client.jobs(run="bad") == []


def test_the_two_kinds_do_not_cross(stack):
    with pytest.raises(InvalidRequest, match="2,048"):
        embed.delay(numbered("too many", 2049))
    with pytest.raises(InvalidRequest, match=r"^route: "):
        generate.delay("Hello", route="vectors")
    with pytest.raises(InvalidRequest, match=r"^dimensions: "):
        generate.delay("Hello", dimensions=8)
    assert stack.client.submit("Hello").result(20).degraded is False


def test_a_spent_budget_stops_embeddings(stack, sent):
    stack.client.set_budget("broke", daily_usd=0)
    with pytest.raises(JobFailed, match=r"^budget: 2 texts"):
        stack.client.embed(["a", "b"], account="broke")
    assert sent() == []


def test_a_run_replays_also_from_its_export_and_erasing_removes_the_vectors(stack, sent):
    texts = numbered("recorded", 300)
    stack.client.embed(texts[:10], run="recorded")
    vectors = stack.client.embed(texts, run="recorded").vectors
    (file := stack.folder / "recorded.jsonl").write_text(
        sluiceway("replay", "export", "recorded").stdout
    )
    sluiceway("replay", "import", file, "--run", "copy")
    assert report("replay", "diff", "recorded", "copy")["same"]

    for run in ("recorded", "copy"):
        replayed = stack.client.embed(texts, replay=run, timeout=20)
        assert (replayed.vectors, replayed.cost_usd) == (vectors, 0)
    with pytest.raises(JobFailed, match=r"replay_miss.* position 1\b"):
        stack.client.embed([texts[0], "never asked"], replay="recorded", run="other", timeout=20)
    assert len(sent()) == 300

    sluiceway("erase", "--run", "recorded")
    assert stack.sql("SELECT count(vectors) FROM sluiceway_jobs WHERE run = 'recorded'") == [(0,)]


def test_a_run_does_not_mix_the_vectors_of_two_models(stack):
    stack.client.embed(["old"], run="changed")
    stack.sql(
        "UPDATE sluiceway_jobs SET reply = replace(reply, 'mini', 'older') WHERE run = 'changed'"
    )
    stack.redis.delete(f"celery-task-meta-{stack.client.jobs(run='changed')[0].id}")
    with pytest.raises(InvalidRequest, match="mini, older"):
        stack.client.embed(["old", "new"], run="changed")


def test_in_a_chain_and_from_another_celery_app(stack):
    stack.sim.script(Answer("a canal"))
    steps = chain(generate.s("Name a waterway"), embed.s(dimensions=8))()
    assert steps.get(timeout=20)["vectors"] == expected(["a canal"], 8)

    with Celery(
        "shop", broker=stack.redis_url, backend=stack.redis_url, set_as_current=False
    ) as shop:
        foreign = shop.send_task("sluiceway.embed", [["a lock"]], queue="sluiceway.high")
        assert foreign.get(timeout=20)["vectors"] == expected(["a lock"])


@pytest.mark.slow
def test_the_search_example_finds_the_passage_and_embeds_the_folder_once(stack, sent, tmp_path):
    (tmp_path / "locks.md").write_text("Locks lift boats between levels.\n\nGates hold water back.")
    (tmp_path / "bread.md").write_text("Yeast makes dough rise overnight.")
    stack.sim.on("What makes dough rise", Answer("Yeast does."))
    command = [sys.executable, ROOT / "examples/search.py", tmp_path, "What makes dough rise?"]

    for _ in range(2):
        lines = subprocess.check_output(
            [*command, "--top=1"], env=os.environ, text=True
        ).splitlines()

    assert "bread.md: Yeast" in lines[0] and lines[-1] == "Yeast does."
    assert "Yeast makes" in json.dumps(stack.sim.requests[-1].body)
    assert len(sent()) == 3 + 2
