"""An asyncio app that waits for many jobs at once, and prints how long its loop stood still.

It is a program of its own because a garbage collection takes time in proportion to the heap,
which must not hold the benchmark's harness.
"""

import asyncio
import gc
import json
import sys
import time

from sluiceway import AsyncClient

TICK_S = 0.002


async def main(count: int, freeze: bool, collect: bool) -> None:
    stalls, collections = [0.0], []

    async def tick() -> None:
        while True:
            before = time.perf_counter()
            await asyncio.sleep(TICK_S)
            stalls.append(time.perf_counter() - before - TICK_S)

    async with AsyncClient() as client:
        if freeze:
            gc.freeze()
        jobs = [await client.submit(f"Question {number}") for number in range(count)]
        gc.callbacks.append(lambda phase, info: collections.append(time.perf_counter()))
        ticker = asyncio.create_task(tick())
        await asyncio.sleep(TICK_S)
        if collect:  # By then all are pending, and no worker has started yet.
            asyncio.get_running_loop().call_later(1, gc.collect)
        await asyncio.gather(*(job.result(timeout=300) for job in jobs))
        await asyncio.sleep(2 * TICK_S)
        ticker.cancel()
        gc.callbacks.pop()
    pauses = [end - start for start, end in zip(collections[::2], collections[1::2], strict=True)]
    print(json.dumps({"stall": 1000 * max(stalls), "collection": 1000 * max(pauses, default=0)}))


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), "--freeze" in sys.argv, "--collect" in sys.argv))
