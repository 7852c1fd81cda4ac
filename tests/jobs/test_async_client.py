"""`AsyncClient`, against a real worker."""

import asyncio
import threading
from datetime import timedelta
from decimal import Decimal

import pytest
from celery.exceptions import TimeoutError as CeleryTimeoutError
from pydantic import BaseModel

from sluiceway import AsyncClient, InvalidRequest, JobFailed, JobNotFound
from sluiceway.testing.simulator import Answer
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process


class Label(BaseModel):
    name: str


def test_every_method(stack):
    stack.start()
    stack.sim.on("Classify", Answer(data={"name": "bug"}))
    stack.sim.on("story", Answer("Once upon a time", chunk_delay=0.01))
    stack.sim.on("stall", Answer("Once and no more", chunk_delay=600))
    stack.sim.on("bad", "refusal")

    async def answers(client):
        job = await client.submit("Classify", schema=Label, run="r")
        assert (await job.result(30)).data == Label(name="bug")
        assert (await job.status(), (await job.info()).run) == ("succeeded", "r")
        assert [each.billing for each in await job.attempts()] == ["billed"]
        assert (await (await client.job(job.id, Label)).result(0)).data == Label(name="bug")
        assert [repr(each) for each in await client.jobs(run="r")] == [f"<AsyncJob {job.id}>"]

        story = await client.submit("A story", stream=True)
        assert "".join([text async for text in story.stream(30)]) == "Once upon a time"
        replies = await client.map({"a": "A story", "b": "bad"}, progress=True)
        assert (replies["a"].text, replies["b"].kind) == ("Once upon a time", "refusal")
        assert await client.map({}) == {}
        assert (await client.usage()).cost_usd == 4 * Decimal("0.000011")
        assert (await client.usage(by="entity"))["a"].calls == 1

    async def errors(client):
        stalled = await client.submit("stall", stream=True)
        assert await anext(stalled.stream(30)) == "Once"
        with pytest.raises(CeleryTimeoutError):
            await stalled.result(0.01)
        with pytest.raises(TimeoutError):
            [text async for text in stalled.stream(0.05)]
        with pytest.raises(TimeoutError):  # The caller's own cancelling leaves the job alone.
            await asyncio.wait_for(stalled.result(), 0.01)
        assert (await stalled.cancel(), await stalled.cancel()) == (True, False)
        with pytest.raises(JobFailed, match="cancelled"):
            await stalled.result(30)

        await client.set_budget("acme", daily_usd=0)
        with pytest.raises(JobFailed, match="budget"):
            await (await client.submit("Hello", account="acme")).result(30)
        for account, caps in (("acme", {}), ("*", {"daily_usd": 1}), ("", {"daily_usd": 1})):
            with pytest.raises(InvalidRequest):
                await client.set_budget(account, **caps)
        with pytest.raises(JobNotFound):
            await client.job("nothing")

    async def main():
        async with AsyncClient() as client:
            await answers(client)
            await errors(client)

    asyncio.run(main())


@pytest.mark.slow
@pytest.mark.real_workers
def test_hundreds_of_waits_share_a_few_connections_and_threads(stack):
    def in_use():
        ((sql,),) = stack.sql(
            "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
        )
        return {
            "threads": threading.active_count(),
            "sql": sql,
            "redis": len(stack.redis.client_list()),
        }

    def subscriptions():
        return len(stack.redis.pubsub_channels("celery-task-meta-*"))

    async def main():
        before = in_use()
        async with AsyncClient() as client:
            await client.map(dict.fromkeys(range(400), "Hello"), entity=None, timeout=0)
            jobs = await client.jobs(limit=400)
            await asyncio.to_thread(wait_until, lambda: subscriptions() == 0)
            waits = asyncio.gather(*(job.result(150) for job in jobs))
            await asyncio.to_thread(wait_until, lambda: subscriptions() == 400)
            assert max(count - before[name] for name, count in in_use().items()) <= 6

            await asyncio.to_thread(stack.worker)
            assert [reply.job_id for reply in await waits] == [job.id for job in jobs]
            await asyncio.to_thread(wait_until, lambda: subscriptions() == 0)

    asyncio.run(main())


def test_closing_a_client_ends_the_waits_that_have_no_timeout(stack):
    def subscribed(count):
        wait_until(lambda: len(stack.redis.pubsub_channels("celery-task-meta-*")) == count)

    async def main():
        client = AsyncClient()
        jobs = [await client.submit("Hello", stream=True) for _ in range(2)]
        blocking = stack.client.submit("Hello")
        waits = asyncio.gather(
            jobs[0].result(),
            anext(jobs[1].stream()),
            asyncio.to_thread(blocking.result),
            return_exceptions=True,
        )
        await asyncio.to_thread(subscribed, 3)
        await client.close()
        stack.client.close()
        return await waits

    assert [isinstance(ending, TimeoutError) for ending in asyncio.run(main())] == [True] * 3


def test_waits_cancelled_before_they_begin_hold_up_no_other(stack):
    stack.start()

    async def main():
        async with AsyncClient() as client:
            job = await client.submit("Hello")
            waits = [asyncio.create_task(job.result()) for _ in range(300)]
            await asyncio.sleep(0)
            for wait in waits[:-1]:
                wait.cancel()
            return await asyncio.wait_for(waits[-1], 30)

    assert asyncio.run(main()).source == "provider"


@pytest.mark.parametrize("timeout", ["30", timedelta(seconds=30), float("nan")])
def test_a_timeout_that_is_no_number_is_refused_before_anything_is_stored(stack, timeout):
    job = stack.client.submit("Hello")

    async def on_a_loop(call):
        async with AsyncClient() as client:
            await call(client, await client.job(job.id))

    for call in (
        lambda: job.result(timeout),
        lambda: next(job.stream(timeout)),
        lambda: stack.client.map({"a": "Hello"}, timeout=timeout),
        lambda: asyncio.run(on_a_loop(lambda _, job: job.result(timeout))),
        lambda: asyncio.run(on_a_loop(lambda _, job: anext(job.stream(timeout)))),
        lambda: asyncio.run(on_a_loop(lambda client, _: client.map({"a": "Hi"}, timeout=timeout))),
    ):
        with pytest.raises(InvalidRequest, match="timeout: must be a number of seconds"):
            call()
    assert len(stack.client.jobs()) == 1


def test_an_endless_timeout_is_none(stack):
    assert stack.start().submit("Hello").result(float("inf")).source == "provider"
