"""With `keep_texts = false`, neither server holds a text once the result has been delivered."""

import asyncio
import json

import pytest
from celery import chord

from sluiceway import AsyncClient, JobFailed
from sluiceway.models.tables import metadata
from sluiceway.tasks import app, generate
from sluiceway.testing.simulator import Answer, Raw
from tests.jobs.test_erasure import READERS, SECRET
from tests.support import batches
from tests.support.api import ServerThread, new_key, says
from tests.support.operator import await_state, report, sluiceway
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process

LEGAL = {"legal": {"keep_texts": False}}
TTL = 3600


def holders(stack):
    """Every table and Redis key that holds the secret."""
    dump = {name: list(map(tuple, stack.sql(f"SELECT * FROM {name}"))) for name in metadata.tables}
    for key in stack.redis.scan_iter():
        command, *more = READERS.get(stack.redis.type(key), ("EXISTS",))
        dump[key.decode()] = stack.redis.execute_command(command, key, *more)
    return {name for name, content in dump.items() if SECRET in str(content)}


def await_erasure(stack):
    """Wait until the secret has gone, long before any result could expire."""
    began = stack.now()
    wait_until(lambda: stack.advance(1) or not holders(stack), 20, "the texts to be erased")
    assert stack.now() - began < TTL / 2


@pytest.fixture
def legal(stack):
    stack.sim.configure(default=Answer(f"Dear {SECRET}"))
    stack.sim.on("wrong", Raw.error(400, f"Cannot parse {SECRET}"))
    return stack.start(accounts=LEGAL)


@pytest.mark.on_both_databases
def test_each_way_of_reading_delivers(stack, legal):
    async def ask():
        async with AsyncClient() as client:
            return await (await client.submit(SECRET, account="legal")).result(30)

    turns = [{"role": role, "content": f"{SECRET} " * 500} for role in ("user", "assistant") * 8]
    long = legal.submit(messages=[*turns, turns[0]], account="legal")
    assert "sluiceway_prefixes" in holders(stack)
    polled = generate.delay(SECRET, account="legal")
    wait_until(polled.ready)

    texts = [
        long.result(30).text,
        polled.result["text"],
        generate.delay(SECRET, account="legal").get(30)["text"],
        "".join(legal.submit(SECRET, account="legal", stream=True).stream()),
        legal.map({"one": SECRET}, account="legal")["one"].text,
        asyncio.run(ask()).text,
    ]
    with pytest.raises(JobFailed, match=SECRET):
        legal.submit(f"wrong {SECRET}", account="legal").result(30)
    waiting = generate.apply_async([SECRET], {"account": "legal"}, countdown=TTL)
    assert legal.job(waiting.id).cancel()

    assert texts == [f"Dear {SECRET}"] * 6
    await_erasure(stack)
    assert legal.usage(account="legal").cost_usd == 6 * batches.LIVE_USD  # None came from a cache.
    with pytest.raises(JobFailed, match="erased"):
        polled.get(30)


@pytest.mark.on_both_databases
def test_an_unfetched_result_stays_until_it_expires_and_others_stay_for_good(stack, legal):
    stack.configure()  # This app does not have the workers' setting.
    kept, late, never = (
        stack.client.submit(SECRET, account=account) for account in ("shop", "legal", "legal")
    )
    for job in (kept, late, never):
        await_state(job, "succeeded")
    assert generate.AsyncResult(never.id).state == "SUCCESS"

    stack.advance(TTL - 60)
    assert SECRET in late.result().text
    assert SECRET in str(never.attempts()[0].request)
    stack.advance(60)

    for job in (late, never):
        with pytest.raises(JobFailed, match="erased"):
            job.result()
    assert SECRET in kept.result().text


@pytest.mark.slow
def test_a_job_cancelled_in_mid_stream_is_recorded_and_erased(stack, legal):
    stack.sim.configure(default=Answer(f"{SECRET} " * 20, chunk_delay=0.02))
    job = legal.submit(SECRET, account="legal", stream=True)
    next(iter(job.stream()))
    job.cancel()
    await_erasure(stack)
    assert legal.usage().held_usd == 0


@pytest.mark.slow
def test_steps_pass_their_answers_on(stack, legal):
    step = generate.s(account="legal")
    chained = (generate.s(SECRET, account="legal") | step).delay()
    joined = chord([generate.s(SECRET, account="legal") for _ in "12"], step.clone()).delay()
    with_texts = "SELECT count(*) FROM sluiceway_jobs WHERE request IS NOT NULL"
    stack.advance_until(lambda: len(legal.jobs()) == 5 and stack.sql(with_texts) == [(2,)], 1)

    assert chained.get(30)["text"] == joined.get(30)["text"] == f"Dear {SECRET}"
    await_erasure(stack)


def test_http_answers_and_errors(stack, legal):
    server = ServerThread(stack, key=new_key("legal"))
    answer = server.sdk.responses.create(model="default", input=SECRET)
    chunks = server.sdk.chat.completions.create(**says(SECRET, stream=True))
    assert SECRET in "".join(each.choices[0].delta.content or "" for each in chunks if each.choices)
    assert server.call("/v1/chat/completions", says(f"wrong {SECRET}"))[0] == 400
    later = server.sdk.responses.create(model="default", input=SECRET, background=True)
    wait_until(lambda: SECRET in server.sdk.responses.retrieve(later.id).output_text)

    await_erasure(stack)

    reference = {"type": "item_reference", "id": answer.output[0].id}
    for refers in ({"input": "More", "previous_response_id": answer.id}, {"input": [reference]}):
        status, body = server.call("/v1/responses", {"model": "default"} | refers)
        assert status == 400
        assert "store: false" in body["error"]["message"]


@pytest.mark.slow
def test_batched_jobs(stack):
    stack.sim.configure(default=Answer(SECRET))
    batches.start(stack, accounts=LEGAL)
    replies = batches.replies(batches.submit(stack, 2, SECRET, account="legal"))
    assert all(each.batched and each.text == SECRET for each in replies)
    await_erasure(stack)
    batches.check_books(stack)


@pytest.mark.slow
def test_a_long_run_keeps_its_answers_until_it_has_written_them(stack, legal, tmp_path):
    rows, output = tmp_path / "rows.jsonl", tmp_path / "out.jsonl"
    rows.write_text(
        "".join(
            json.dumps({"prompt": f"{SECRET} {n}", "account": "legal"}) + "\n" for n in range(2)
        )
    )
    sluiceway("run", rows, "-o", output, "--run", "long")
    assert [json.loads(row)["text"] for row in output.read_text().splitlines()] == [
        f"Dear {SECRET}"
    ] * 2
    assert holders(stack) == set()

    first = legal.submit(SECRET, account="legal", run="long", key="first")
    await_state(first, "succeeded")
    generate.apply_async([SECRET], {"account": "legal", "run": "long"}, countdown=9 * TTL)
    stack.advance(2 * TTL)
    assert SECRET in first.result().text


@pytest.mark.slow
def test_pruning_erases_jobs_from_before_the_setting(stack):
    client = stack.start()
    kept = client.submit("Kept")
    client.submit(SECRET, account="legal").result(30)
    stack.configure(accounts={"*": {"keep_texts": False}, "default": {"keep_texts": True}})
    kept.result(30)
    stack.advance(TTL + 1)
    app.tasks["sluiceway.prune"].run()
    assert holders(stack) == set()
    assert "Kept" in str(kept.attempts()[0].request)


def test_erase_counts_first_and_asks_before_it_crosses_accounts(stack):
    stack.configure()
    for account in ("shop", "shop", "legal"):
        stack.client.submit(SECRET, account=account, entity="ann")

    counted = {"would_erase": 3, "accounts": {"legal": 1, "shop": 2}}
    assert report("erase", "--entity", "ann", "--dry-run") == counted
    assert "2 accounts: 'shop' (2)" in sluiceway("erase", "--entity", "ann", exit_code=2).stderr
    assert {job.status() for job in stack.client.jobs()} <= {"queued", "waiting"}
    assert report("erase", "--entity", "ann", "--yes") == {"erased": 3}


@pytest.mark.slow
@pytest.mark.on_both_databases
def test_erase_follows_retries_and_the_copies_of_an_error(stack):
    stack.sim.configure(default=Raw.error(400, f"Cannot parse {SECRET}"))
    client = stack.start()
    chained = (generate.s(SECRET) | generate.s()).delay()
    joined = chord([generate.s(SECRET), generate.s(SECRET)], generate.s()).delay()
    wait_until(lambda: {f"celery-task-meta-{r.id}" for r in (chained, joined)} <= holders(stack))
    originals = client.jobs()
    for _ in "12":
        assert report("retry", "--all")["retried"] == 3
        wait_until(lambda: {job.status() for job in client.jobs()} == {"failed"})

    assert [report("erase", job.id) for job in originals] == [{"erased": 3}] * 3

    assert holders(stack) == set()
    assert chained.state == "FAILURE"
