"""An error that comes after a large `map` or `embed` has stored some jobs has their ids."""

import asyncio

import pytest

from sluiceway import AsyncClient, InvalidRequest, QueueFull

pytestmark = pytest.mark.in_process

ITEMS = {number: f"Item {number}" for number in range(1200)}


def stored(stack):
    return stack.sql("SELECT id, entity FROM sluiceway_jobs ORDER BY created_at")


def test_a_full_queue(stack):
    stack.configure(accounts={"*": {"max_depth": 1100}})

    with pytest.raises(QueueFull, match="first 1,000 jobs were stored") as caught:
        stack.client.map(ITEMS)

    assert list(zip(caught.value.job_ids, map(str, ITEMS), strict=False)) == stored(stack)
    with pytest.raises(QueueFull) as caught:
        stack.client.map(ITEMS)
    assert (list(caught.value.job_ids), len(stored(stack))) == ([], 1000)


def test_a_misused_key_on_the_async_client(stack):
    items = ITEMS | {name: {"prompt": name, "key": "same"} for name in ("a", "b")}

    async def main():
        async with AsyncClient() as client:
            await client.map(items)

    with pytest.raises(InvalidRequest, match="names a different request") as caught:
        asyncio.run(main())

    assert caught.value.job_ids == [job.id for job in stored(stack)] != []


def test_texts_to_embed(stack):
    vectors = stack.provider(api="embeddings", price={"input": 1}, tpm=1)  # A job for each text.
    stack.configure(providers={"vectors": vectors}, accounts={"*": {"max_depth": 1100}})

    with pytest.raises(QueueFull) as caught:
        stack.client.embed(ITEMS.values())

    assert caught.value.job_ids == [job.id for job in stored(stack)] != []
