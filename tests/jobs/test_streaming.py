"""Text as it comes, from a real worker."""

import subprocess
import sys
from decimal import Decimal
from functools import partial

import pytest

from sluiceway import JobFailed, StreamRestarted
from sluiceway.testing.simulator import Answer, Simulator
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process

# Its second piece never comes, so a test decides what happens in mid-stream.
STALLS = Answer("Wrong beginning and no end", chunk_delay=600)
STORY = "Жили-были 🦀 and " + "so on " * 20
READER = """
import sys, sluiceway
for text in sluiceway.Client().job(sys.argv[1]).stream(60):
    print(text, flush=True)
"""


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_the_pieces_are_the_reply_and_usage_is_exact(stack, api):
    client = stack.start({"api": api})
    stack.sim.on("story", Answer(STORY, chunk_delay=0.01))
    stack.sim.on("bad", "refusal")

    job = client.submit("A story", stream=True)
    assert "".join(job.stream(30)) == STORY

    reply = job.result(0)
    assert (reply.text, reply.input_tokens, reply.output_tokens) == (STORY, 10, 20)
    assert (client.usage().cost_usd, client.usage().uncertain_usd) == (Decimal("0.000011"), 0)
    assert list(client.job(job.id).stream(30)) == [STORY]
    wait_until(lambda: not stack.redis.keys("sluiceway:stream:*"))

    cached = client.submit("A story", stream=True)
    assert (list(cached.stream(30)), cached.result(0).source) == ([STORY], "cache")
    assert list(client.submit("Another story").stream(30)) == [STORY]
    assert list(client.submit("bad", stream=True, fallback="later").stream(30)) == ["later"]
    with pytest.raises(JobFailed, match="refusal"):
        list(client.submit("bad", stream=True).stream(30))


@pytest.mark.slow
def test_readers_join_in_mid_call_from_any_process(stack):
    stack.sim.script(STALLS)
    job = stack.start().submit("Hello", stream=True)
    first, second = job.stream(60), job.stream(60)
    assert next(first) == next(second) == "Wrong"

    command = [sys.executable, "-c", READER, job.id]
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as reader:
        assert reader.stdout.readline() == "Wrong\n"
        assert job.status() == "running"
        job.cancel()
        assert "JobFailed: cancelled" in reader.stderr.read()
    for stream in (first, second):
        with pytest.raises(JobFailed, match="cancelled"):
            next(stream)


def test_another_call_is_never_spliced_onto_the_first(stack):
    shaky, spare = Simulator(), stack.sim
    # The new answers begin as the old one did, and still may not continue it.
    shaky.on("retry", STALLS, Answer("Wrong no more"))
    shaky.on("Stall", STALLS)
    spare.on("switch", Answer("Wrong elsewhere"))
    spare.on("again", Answer("Anew and never done", chunk_delay=600))
    with shaky:
        providers = {
            "retries": stack.provider(shaky, max_attempts=5),
            "once": stack.provider(shaky, max_attempts=1),
            "spare": stack.provider(spare),
        }
        client = stack.start(providers=providers, routes={"switch": ["once", "spare"]})
        submit = partial(client.submit, stream=True)
        jobs = {
            "Wrong no more": submit("retry", route="retries"),
            "Wrong elsewhere": submit("Stall, switch", route="switch"),
            "Wrong, later": submit("Stall", route="once", fallback="Wrong, later"),
            "Anew": submit("Stall again", route="switch"),
        }
        streams = [job.stream(90) for job in jobs.values()]
        assert [next(stream) for stream in streams] == ["Wrong"] * 4
    stack.enter_context(shaky)  # Its restart has broken off all four calls.

    for stream, (text, job) in zip(streams, jobs.items(), strict=True):
        with pytest.raises(StreamRestarted, match=job.id):
            next(stream)
        if text == "Anew":
            assert (next(job.stream(30)), job.status()) == (text, "running")
        else:
            assert "".join(job.stream(30)) == job.result(0).text == text
    first, *_, last = jobs["Wrong no more"].attempts()
    assert (first.billing, last.billing) == ("uncertain", "billed")
    assert jobs["Wrong elsewhere"].result(0).degraded


@pytest.mark.real_workers
def test_the_text_is_whole_though_redis_comes_back_empty_in_mid_stream(stack, redis_server):
    stack.sim.script(Answer(STORY, chunk_delay=0.05))
    job = stack.start().submit("Hello", stream=True)
    stream = job.stream(60)
    beginning = next(stream)

    redis_server.restart()

    assert beginning + "".join(stream) == STORY
    assert stack.sim.totals.calls == 1


def test_a_failed_calls_text_that_was_left_in_redis_restarts_only_one_reader(stack):
    """A worker can neither replace that text nor store the result while Redis is read-only."""
    stack.sim.on("story", "server", Answer(STORY))
    client = stack.start()
    job = client.submit("A story", stream=True)
    assert job.result(30).attempts == 2
    wait_until(lambda: stack.redis.delete(f"celery-task-meta-{job.id}"))
    stack.redis.set(f"sluiceway:stream:{job.id}", "00000001Wrong beginning")

    with pytest.raises(StreamRestarted):
        list(client.job(job.id).stream(30))

    wait_until(lambda: not stack.redis.keys("sluiceway:stream:*"), 10)
    assert list(client.job(job.id).stream(30)) == [STORY]
