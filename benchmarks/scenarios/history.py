"""Whether the system slows down as its tables grow."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from benchmarks.harness.bench import Bench, Figures
from benchmarks.harness.filling import fill_history
from benchmarks.harness.meters import seconds_of
from benchmarks.harness.ours import Sluiceway
from benchmarks.harness.scoring import OURS, Row, Target
from benchmarks.harness.system import AMPLE_RPM, prompts

EMPTY = "empty tables"


def history(bench: Bench) -> Iterator[Row]:
    """Two systems, each one worker of 200 slots with an instant provider, take turns at 1,500 jobs.
    One has 1,000,000 finished jobs and attempts, spread over 30 days and 20 accounts; the other has
    only its warm-up. `client.usage` is then timed on the large ledger, a new day each round."""
    total, warm_up, jobs = bench.size((1_000_000, 500, 1500), (2000, 10, 20))
    with (
        bench.system(OURS, {}, rpm=AMPLE_RPM) as full,
        bench.system(OURS, {}, rpm=AMPLE_RPM) as empty,
    ):
        systems = {OURS: full, EMPTY: empty}
        for system in systems.values():
            system.start_workers(1, 200)
            system.work_off(prompts(warm_up))
        fill_history(full, total, days=30)

        def rates() -> Figures:
            return {n: jobs / seconds_of(s.work_off, prompts(jobs)) for n, s in systems.items()}

        label, target = f"Throughput with {total:,} finished jobs", Target("at least", 0.85, EMPTY)
        yield Row(label, bench.medians(rates), "jobs/s", target)

        days_back = iter(range(2, 2 + bench.repeats))
        got = bench.medians(lambda: _usage(full, next(days_back)))
        for label, figure in (("`usage` for one day", "day"), ("The same by account", "grouped")):
            yield Row(label, {OURS: got[figure]}, "s", Target("under", 1))
        yield Row("Attempts in that day", {OURS: got["calls"]})
        yield Row("`usage` for the whole ledger", {OURS: seconds_of(full.client.usage)}, "s")


def _usage(system: Sluiceway, days_back: int) -> Figures:
    since = datetime.now(UTC).date() - timedelta(days=days_back)
    until = since + timedelta(days=1)
    started = time.perf_counter()
    calls = system.client.usage(since, until).calls
    seconds = time.perf_counter() - started
    grouped = seconds_of(system.client.usage, since, until, by="account")
    rows = system.count("SELECT count(*) FROM sluiceway_attempts WHERE day = :day", day=str(since))
    if calls != rows:
        raise RuntimeError(f"usage counted {calls} calls on {since}, and the ledger has {rows}")
    return {"day": seconds, "grouped": grouped, "calls": calls}
