"""The ceiling of one PostgreSQL: the store alone, with no Celery, Redis or provider."""

import multiprocessing
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from itertools import pairwise, product
from typing import Any

import psutil

from benchmarks.harness.bench import Bench
from benchmarks.harness.meters import cpu_seconds, lock_waits
from benchmarks.harness.scoring import OURS, Row, Target
from benchmarks.harness.system import prompts
from sluiceway import Reply, Settings
from sluiceway.calls.call import Response, Tokens
from sluiceway.money import ledger, settling
from sluiceway.queue import enqueue, transitions
from sluiceway.queue.job import ClaimedJob, Lease
from sluiceway.queue.outcomes import Done
from sluiceway.queue.services import Services
from sluiceway.queue.submit import NewJob, job_rows
from sluiceway.requests.build import build_request
from sluiceway.worker.writer import MAX_WRITES
from tests.support.relay import Relay

STEPS = ("submit", "claim", "hold", "settle")
HOLD, COST, LEASE_S = 200_000, 100_000, 60
RESPONSE = Response("billed", text="An answer.", tokens=Tokens(60, 200), body={"text": "x" * 400})


def store(bench: Bench) -> Iterator[Row]:
    """1 and then 4 processes submit, claim, hold and settle for 5 s, one job at a time and in
    batches of 50, with durable commits. All of them move money in the same budget rows, which
    must equal the ledger afterwards."""
    fleets, seconds = bench.size(((1, 4), 5), ((2,), 0.3))
    spawn = multiprocessing.get_context("spawn")
    with (
        bench.system(OURS, {}) as system,
        spawn.Manager() as manager,
        ProcessPoolExecutor(max(fleets), spawn) as pool,
    ):
        for processes, batch in ((count, size) for size in (1, 50) for count in fleets):
            start = manager.Barrier(processes + 1, timeout=120)
            given = (system.settings, batch, seconds, start)
            drivers = [pool.submit(_drive, *given) for _ in range(processes)]
            start.wait()
            cpu, started = cpu_seconds(system.postgres.pid), time.perf_counter()
            with lock_waits(system.postgres.url) as waits:
                total = sum((driver.result() for driver in drivers), Counter())
            elapsed, cpu = time.perf_counter() - started, cpu_seconds(system.postgres.pid) - cpu

            label, jobs = f"{processes} x batches of {batch}", total["jobs"]
            yield Row(f"{label}: jobs a second", {OURS: jobs / elapsed})
            spent = {step: total[step] for step in STEPS}
            spent |= {"lock waits": waits.seconds, "PostgreSQL CPU": cpu}
            for part, amount in spent.items():
                yield Row(f"{label}: {part}, a job", {OURS: 1000 * amount / jobs}, "ms")

        days = "scope = 'overall' AND length(period) = 10"
        counted = system.count(f"SELECT sum(spent + held) FROM sluiceway_budgets WHERE {days}")
        booked = system.count("SELECT sum(cost) FROM sluiceway_attempts")
        figures = {OURS: counted / 1e9, "ledger": booked / 1e9}
        yield Row("The shared budget row", figures, "USD", Target("exactly", 1, "ledger"))


def budget_lock(bench: Bench) -> Iterator[Row]:
    """16 processes stand for workers, with a relay that adds to each round trip to PostgreSQL. For
    8 s they take jobs through the store one at a time, which finds how many holds and settlements
    a second can pass through the overall budget's lock. Then they take 300 at a time, the most
    that a worker's writer does."""
    processes, seconds = bench.size((16, 8), (2, 0.3))
    spawn = multiprocessing.get_context("spawn")
    with (
        bench.system(OURS, {}) as system,
        Relay(system.database_url) as link,
        spawn.Manager() as manager,
        ProcessPoolExecutor(processes, spawn) as pool,
    ):
        far = system.settings.model_copy(update={"database_url": link.url})
        for ms, batch in product(bench.size((2, 10), (2,)), (1, MAX_WRITES // 2)):
            link.slow(latency=ms / 1000)
            start = manager.Barrier(processes + 1, timeout=120)
            drivers = [pool.submit(_drive, far, batch, seconds, start) for _ in range(processes)]
            start.wait()
            started = time.perf_counter()
            psutil.cpu_percent()
            jobs = sum(driver.result()["jobs"] for driver in drivers)
            rate, label = jobs / (time.perf_counter() - started), f"At {ms} ms, {batch} at a time"
            yield Row(f"{label}: jobs a second", {OURS: rate})
            yield Row(f"{label}: times that the lock is taken a second", {OURS: 2 * rate / batch})
            yield Row(f"{label}: the machine's CPU in use", {OURS: psutil.cpu_percent()}, "%")


def _drive(settings: Settings, batch: int, seconds: float, start: Any) -> Counter[str]:
    with closing(Services(settings)) as services:
        _one_batch(services, batch)
        start.wait()
        total: Counter[str] = Counter()
        stop_at = time.monotonic() + seconds
        while time.monotonic() < stop_at:
            total.update(_one_batch(services, batch), jobs=batch)
        return total


def _one_batch(services: Services, size: int) -> dict[str, float]:
    """The seconds that each step took."""
    db, budget = services.db, services.settings.budget
    requests = [build_request({"prompt": text}, services.templates) for text in prompts(size)]
    marks = [time.perf_counter()]

    rows = list(job_rows(services, map(NewJob, requests)))
    added = enqueue.add(db, rows, {enqueue.partition_of(rows[0]): size})
    marks.append(time.perf_counter())

    jobs = transitions.claim(db, [Lease(id, uuid.uuid4().hex) for id in added.job_ids], LEASE_S)
    marks.append(time.perf_counter())

    reservations, _ = ledger.hold(db, [_hold(job) for job in jobs], budget)
    marks.append(time.perf_counter())

    settled = settling.settle(db, [_settlement(job) for job in jobs], LEASE_S, budget.warn_at)
    marks.append(time.perf_counter())

    if set(reservations) != {ledger.Reservation.GRANTED} or not all(settled.stored):
        raise RuntimeError("The store refused a job")
    return {step: end - start for step, (start, end) in zip(STEPS, pairwise(marks), strict=True)}


def _hold(job: ClaimedJob) -> ledger.Hold:
    body = {"model": "simulated", "messages": job.request.messages}
    return ledger.Hold(job.id, job.lease, 1, job.request, "main", "simulated", body, HOLD)


def _settlement(job: ClaimedJob) -> settling.Settlement:
    job.attempts, job.cost = 1, COST
    reply = Reply(job_id=job.id, text=RESPONSE.text, source="provider", provider="main")
    return settling.Settlement(job, ledger.AttemptRecord(job.id, 1, RESPONSE, COST), Done(reply))
