"""From `.delay()` through real workers to a stored answer and its cost."""

from decimal import Decimal

import pytest
from celery.result import AsyncResult

from sluiceway import JobFailed
from sluiceway.tasks import generate

pytestmark = pytest.mark.on_both_databases


def test_delay_gives_a_reply_and_its_cost(stack):
    client = stack.start()

    result = generate.delay("Summarise: the cat sat", priority="high", account="acme")
    reply = result.get(timeout=20)

    assert isinstance(result, AsyncResult)
    assert "the cat sat" in reply["text"]
    assert (reply["job_id"], reply["source"], reply["degraded"]) == (result.id, "provider", False)
    assert (reply["input_tokens"], reply["output_tokens"], reply["attempts"]) == (10, 20, 1)
    assert reply["cost_usd"] == "0.000011"
    assert client.job(result.id).status() == "succeeded"


def test_every_request_is_an_attempt_with_its_texts_and_price(stack):
    stack.sim.script("server")
    job = stack.start().submit("Hello", prompt_version="v7")

    assert job.result(20).attempts == 2
    failed, answered = job.attempts()

    assert (failed.error, failed.billing, failed.cost_usd) == ("server", "rejected", 0)
    assert (answered.provider, answered.model, answered.prompt_version) == ("main", "sim", "v7")
    assert answered.request == stack.sim.requests[1].body
    assert answered.response["choices"][0]["message"]["content"] == job.result().text
    assert (answered.input_tokens, answered.output_tokens) == (10, 20)
    assert answered.cost_usd == Decimal("0.000011")
    assert Decimal(answered.price["output"]) == Decimal("0.5")
    assert answered.latency_ms is not None


def test_delay_and_the_client_both_raise_job_failed(stack):
    stack.sim.configure(default="bad_request")
    client = stack.start()
    result = generate.delay("Hello")

    for wait in (result.get, client.job(result.id).result):
        with pytest.raises(JobFailed) as caught:
            wait(timeout=20)
        error = caught.value
        assert (error.kind, error.job_id, error.provider) == ("bad_request", result.id, "main")
    assert result.state == "FAILURE"


@pytest.mark.slow
def test_two_workers_answer_hundreds_and_the_books_agree(stack):
    stack.sim.configure(usage=None)
    stack.start()
    stack.worker()

    results = [generate.delay(f"Question {'very ' * (n % 40)}{n}") for n in range(300)]
    replies = [result.get(timeout=120) for result in results]

    usage, books = stack.client.usage(), stack.sim.totals
    billed = (books.input_tokens * Decimal("0.10") + books.output_tokens * Decimal("0.50")) / 10**6
    assert usage.calls == books.calls == 300
    assert (usage.input_tokens, usage.output_tokens) == (books.input_tokens, books.output_tokens)
    assert usage.cost_usd == billed == sum(Decimal(reply["cost_usd"]) for reply in replies)
    assert usage.held_usd == usage.uncertain_usd == 0
