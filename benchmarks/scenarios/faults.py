"""Whether the books stay exact, and jobs get through, while providers fail."""

import json
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from benchmarks.harness.bench import Bench
from benchmarks.harness.meters import paced
from benchmarks.harness.ours import Sluiceway, provider_at
from benchmarks.harness.scoring import OURS, Row, Target
from benchmarks.harness.system import AMPLE_RPM, billed_usd, prompts
from sluiceway.money.texts import restore
from sluiceway.testing.simulator import PRESETS, Record, SimulatorProcess
from sluiceway.units import to_usd

FAULTS = [name for name in PRESETS if name != "ok"]
# Each of these closes a provider for 30 s, or sends 64 MB, so each is played just once.
RARE = (
    *("auth", "auth_repeats_key", "forbidden", "quota", "quota_402", "quota_400"),
    *("rate_limit_100_hours", "oversized"),
)
BREAKER_FAILURES, BREAKER_S = 5, 30
ON_THE_WAY_S = 2  # Calls that were let through before a breaker opened still arrive.


def faults(bench: Bench) -> Iterator[Row]:
    """10,000 jobs, a quarter streamed, on 2 workers and a pool of 10 providers with a 3 s timeout.
    Every fault of the simulator comes at least once, and most in 0.4% of the calls each. Then the
    ledger is laid beside the provider's books, job by job."""
    texts = prompts(bench.size(10_000, 3 * len(FAULTS)))
    mix = {name: 0.001 if "rate_limit" in name else 0.004 for name in FAULTS if name not in RARE}
    with bench.system(OURS, {"faults": mix, "keep_bodies": True, "latency": 0.05}) as system:
        member = provider_at(system.sim, timeout=3, rpm=AMPLE_RPM)
        pool = {f"key-{number}": member for number in range(10)}
        system.configure(providers=pool, routes={"default": [list(pool)]}, retry={"cap": 2})
        for fault, text in zip(FAULTS, texts[:: len(texts) // len(FAULTS)], strict=False):
            system.sim.on(text, fault, "ok")
        system.start_workers(bench.size(2, 1), 50)
        for number, start in enumerate(range(0, len(texts), 25)):
            system.send_all(texts[start : start + 25], stream=number % 4 == 1)
        system.wait_for(lambda: system.ended() >= len(texts), timeout=600, every=1)
        ledger = system.sql(
            "SELECT attempts.*, jobs.request AS job_request FROM sluiceway_attempts attempts "
            "JOIN sluiceway_jobs jobs ON id = job_id WHERE billing <> 'unsent'"
        )
        records, answered = system.sim.requests, system.answered()

    yield Row("Jobs answered", {OURS: answered})
    played = len({record.fault for record in records} & set(FAULTS))
    yield Row("Kinds of fault played", {OURS: played}, "", Target("exactly", len(FAULTS)))
    yield from audit(ledger, records)


def audit(ledger: Sequence[Any], records: Sequence[Record]) -> Iterator[Row]:
    written = Counter(_job(_sent(row)) for row in ledger)
    seen = Counter(_job(record.body) for record in records)
    booked = Counter(
        (_job(_sent(row)), row.input_tokens, row.output_tokens, to_usd(row.cost))
        for row in ledger
        if row.billing == "billed"
    )
    reported = Counter(
        (_job(record.body), record.input_tokens, record.output_tokens, billed_usd([record]))
        for record in records
        if record.usage_delivered
    )
    none = Target("exactly", 0)
    rows = {OURS: len(ledger), "requests seen": len(records)}
    yield Row("Rows in the ledger", rows, "", Target("exactly", 1, "requests seen"))
    yield Row("Requests with no row", {OURS: (seen - written).total()}, "", none)
    yield Row("Rows with no request", {OURS: (written - seen).total()}, "", none)
    yield Row("Rows whose usage or cost differs", {OURS: (booked - reported).total()}, "", none)

    cost = sum(row.cost for row in ledger)
    most = cost + sum(row.hold for row in ledger if row.billing == "uncertain")
    billed = {"billed": float(billed_usd(records))}
    yield Row("Cost", {OURS: float(to_usd(cost))} | billed, "USD", Target("at most", 1, "billed"))
    figures = {OURS: float(to_usd(most))} | billed
    yield Row("Cost and uncertain", figures, "USD", Target("at least", 1, "billed"))


def outage(bench: Bench) -> Iterator[Row]:
    """Two systems at once, one with a second model. The provider answers, then gives 503s for
    120 s. Of 1,000 jobs half come at once and half spread over the outage. Calls are counted from
    2 s after the fifth failure, and the breaker allows one probe in 30 s."""
    jobs, outage_s = bench.size((1000, 120), (20, 4))
    with (
        SimulatorProcess(keep_bodies=False) as spare,
        bench.system(OURS, {}) as alone,
        bench.system(OURS, {}) as backed,
    ):
        backed.configure(providers={"main": provider_at(backed.sim), "spare": provider_at(spare)})
        _play_outage([alone, backed], jobs, outage_s)
        by_spare = backed.jobs_where("state = 'succeeded' AND provider = 'spare'")
        by_spare = min(by_spare, spare.totals.billed_calls)
        succeeded = alone.jobs_where("account = 'during' AND source = 'provider'")
        probes = Target("at most", math.ceil(outage_s / BREAKER_S))
        for label, system in (("With a second model", backed), ("With none", alone)):
            calls = {OURS: calls_past_breaker(system.sim.requests)}
            yield Row(f"{label}: calls to the dead provider", calls, "", probes)
    yield Row("With a second model: answered by it", {OURS: by_spare}, "", Target("exactly", jobs))
    yield Row("With none: succeeded", {OURS: 100 * succeeded / jobs}, "%", Target("exactly", 100))


def calls_past_breaker(records: Iterable[Record]) -> int:
    failed = sorted(record.arrived_at for record in records if record.status == 503)
    return sum(moment > failed[BREAKER_FAILURES - 1] + ON_THE_WAY_S for moment in failed)


def _play_outage(systems: list[Sluiceway], jobs: int, seconds: float) -> None:
    for system in systems:
        system.start_workers(1, 50)
        system.work_off(prompts(5))
    back_at = time.monotonic() + seconds
    for system in systems:
        system.sim.configure(outage=True)
        system.send_all(prompts(jobs // 2), account="during")
    for _ in paced(jobs // 10, 0.9 * (back_at - time.monotonic())):
        for system in systems:
            system.send_all(prompts(5), account="during")
    time.sleep(max(0, back_at - time.monotonic()))
    for system in systems:
        system.sim.configure(outage=False)
    for system in systems:
        system.wait_for(lambda system=system: system.ended() >= jobs + 5, every=0.5)


def _sent(row: Any) -> Any:
    return json.loads(restore(row.request, row.job_request))


def _job(body: Any) -> str:
    """A job is known by its first message, as asking again adds others."""
    return body["messages"][0]["content"]
