"""Servers of one's own: a concurrency that is learned, a full queue, and a prompt that is cut."""

import pytest

from sluiceway import JobFailed
from sluiceway.testing.simulator import Answer, Raw, Usage
from tests.support.operator import report, sluiceway
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process

LONG_PROMPT = "The parcel came a week late and the box was torn. " * 500  # Of 6,250 tokens.


def start(stack, vendor, provider=None, **options):
    stack.sim.configure(vendor=vendor, usage=None, **options)
    return stack.start(
        {"kind": "compatible", "vendor": vendor} | (provider or {}), worker={"cancel_grace": 0}
    )


def backlog(client, count):
    return [client.submit(f"Question {number}", priority="low") for number in range(count)]


def limit():
    main = report("status")["providers"]["main"]
    return main["max_concurrency"], main["concurrency_source"]


def test_the_gauges_keep_the_queue_on_our_side_where_a_high_job_goes_first(stack):
    # With a latency, permits come free one at a time. Jobs that are released together would race.
    client = start(stack, "vllm", slots=1, held=True, latency=1)
    low = backlog(client, 6)
    wait_until(lambda: limit() == (2, "gauges"))
    high = client.submit("Urgent", priority="high")
    wait_until(lambda: high.info().waiting)

    assert "the learned concurrency of main" in high.info().waiting.message
    assert "2 at once (learned from its gauges)" in sluiceway("status").stdout
    stack.sim.configure(held=False)
    wait_until(lambda: len(stack.sim.requests) > 2)
    stack.sim.configure(latency=0)
    assert all(job.result(30).text for job in (high, *low))
    assert stack.sim.requests[2].prompt == "Urgent"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("vendor", "page"),
    [("vllm", "metrics"), ("sglang", "metrics"), ("llamacpp", "metrics"), ("llamacpp", "slots")],
)
def test_two_workers_share_a_limit_that_follows_the_gauges_up_and_down(stack, vendor, page):
    client = start(stack, vendor, slots=8, gauges=(page,), held=True)
    stack.worker()
    backlog(client, 60)
    wait_until(lambda: limit() == (10, "gauges") and stack.sim.totals.in_flight > 8)
    assert stack.sim.totals.peak_concurrency <= 16

    stack.sim.configure(slots=2, held=False, latency=0.3)
    wait_until(lambda: limit() == (3, "gauges"))


@pytest.mark.slow
def test_without_gauges_the_timing_is_followed(stack):
    client = start(stack, "ollama", slots=4, token_seconds=0.004, answer_lengths=(20, 200))
    backlog(client, 150)
    wait_until(lambda: stack.sim.totals.peak_concurrency > 4)
    stack.sim.configure(slots=1)
    wait_until(lambda: limit() == (2, "timing"), 60)


@pytest.mark.slow
def test_the_limit_outlives_its_leader_and_an_empty_redis(stack):
    client = start(stack, "vllm", slots=4, held=True)
    backlog(client, 20)
    wait_until(lambda: limit() == (5, "gauges"))
    stack.redis.flushall()
    wait_until(lambda: limit() == (5, "gauges"))

    stack.worker()
    stack.workers[0].close()
    assert limit()[0] >= 5
    stack.sim.configure(slots=8)
    wait_until(lambda: limit() == (10, "gauges"))


def test_a_limit_in_the_settings_is_kept(stack):
    client = start(stack, "vllm", {"max_concurrency": 5}, slots=1, held=True)
    backlog(client, 6)
    wait_until(lambda: stack.sim.totals.in_flight == 5)
    assert limit() == (5, "settings")


@pytest.mark.parametrize("vendor", ["vllm", "sglang", "ollama"])
def test_a_full_server_is_no_outage_and_uses_up_no_attempt(stack, vendor):
    client = start(stack, vendor, {"max_attempts": 1}, slots=1, max_queue=0)
    stack.sim.script("timeout")
    blocker = client.submit("Take the only slot")
    wait_until(lambda: stack.sim.totals.in_flight)
    job = client.submit("Hello")
    wait_until(lambda: limit() == (1, "refusals"))
    blocker.cancel()

    assert job.result(30).text
    assert stack.sim.requests[1].status == 503


def test_any_other_503_is_still_a_failure(stack):
    client = start(stack, "vllm", {"max_attempts": 1}, default=Raw(503, "no healthy upstream"))
    with pytest.raises(JobFailed, match="server: main: HTTP 503"):
        client.submit("Hello").result(30)


def test_an_answer_to_a_prompt_that_was_cut_is_paid_for_but_not_passed_as_good(stack):
    client = start(stack, "ollama", context=4096)
    stack.sim.on("Why?", Answer(finish_reason="length"))
    for prompt in (LONG_PROMPT, f"{LONG_PROMPT} Why?"):
        job = client.submit(prompt)
        with pytest.raises(JobFailed, match=r"too_large: .* read only 2,050 tokens"):
            job.result(30)
        assert [each.billing for each in job.attempts()] == ["billed"]

    stack.sim.configure(context=8192)
    assert client.submit(LONG_PROMPT).result(30).source == "provider"
    stack.sim.script(Answer(usage=Usage(6250, 5, cached_tokens=6240)))
    assert client.submit(LONG_PROMPT, cache=False).result(30).cached_tokens == 6240


def test_a_prompt_that_was_cut_goes_to_the_next_model(stack):
    stack.sim.configure(vendor="ollama", usage=None, context=4096)
    small = stack.provider(kind="compatible", vendor="ollama")
    providers = {"small": small, "large": stack.provider(stack.simulator())}
    client = stack.start(providers=providers, routes={"default": ["small", "large"]})
    reply = client.submit(LONG_PROMPT).result(30)
    assert (reply.provider, reply.cause) == ("large", "too_large")
