"""Whether the system slows down as its tables grow."""

import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta

from benchmarks.harness.bench import Bench, Figures, medians
from benchmarks.harness.filling import fill_history
from benchmarks.harness.meters import seconds_of
from benchmarks.harness.ours import Sluiceway
from benchmarks.harness.scoring import OURS, Row, Target
from benchmarks.harness.system import AMPLE_RPM, prompts
from sluiceway.features.retention import erasure
from sluiceway.money import reconciling
from sluiceway.monitoring.reading import read
from sluiceway.queue import actions
from sluiceway.queue.queries import JobFilter
from sluiceway.units import day_of

EMPTY, YOUNG = "empty tables", "a tenth of the history"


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


def upkeep(bench: Bench) -> Iterator[Row]:
    """Two idle systems take turns. Both have 10,000 jobs a day in 20 accounts, erased by
    `retention_days`: one for 5 days, and one for 50. The target allows for noise, where a scan of
    the history would take ten times as long."""
    a_day, seeds = bench.size((10_000, 100), (40, 10))
    settings = {"rpm": AMPLE_RPM, "retention_days": 1, "delete_after_days": 400}
    with bench.system(OURS, {}, **settings) as old, bench.system(OURS, {}, **settings) as young:
        for system, days in ((old, 50), (young, 5)):
            system.start_workers(1, 20)
            system.work_off(prompts(seeds))
            fill_history(system, a_day * days, days, erased=True)
        work = {OURS: _routine_work(old), YOUNG: _routine_work(young)}
        for label in work[OURS]:
            rounds = [
                {name: 1000 * seconds_of(each[label]) for name, each in work.items()}
                for _ in range(5 * bench.repeats)
            ]
            yield Row(label, medians(rounds), "ms", Target("at most", 2, YOUNG))


def _routine_work(system: Sluiceway) -> dict[str, Callable[[], object]]:
    services, client, busy = system.services, system.client, "account-7"
    db, its_jobs = services.db, JobFilter(account=busy)
    day, since = day_of(time.time(), "UTC"), datetime.now(UTC) - timedelta(days=3)
    return {
        "Beat's hourly pruning": lambda: list(erasure.prune(services)),
        "Beat's check of the budgets": lambda: reconciling.reconcile(services.db, day),
        "What `status` reads": lambda: read(services),
        "An account's newest jobs": lambda: client.jobs(account=busy),
        "Its failed jobs": lambda: client.jobs(account=busy, state="failed"),
        "Cancelling its jobs": lambda: actions.cancel(services, actions.to_cancel(db, its_jobs)),
        "Retrying its jobs": lambda: actions.retry(services, actions.to_retry(db, its_jobs)),
        "Its usage in the last three days": lambda: client.usage(since, account=busy),
        "A new account's jobs": lambda: client.jobs(account="default", limit=200),
        "A new account's whole usage": lambda: client.usage(account="default"),
    }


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
