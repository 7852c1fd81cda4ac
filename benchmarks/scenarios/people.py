"""What many API keys and end users cost."""

import random
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial

from benchmarks.harness.bench import Bench, Figures
from benchmarks.harness.filling import fill_people
from benchmarks.harness.meters import cpu_seconds, seconds_of
from benchmarks.harness.ours import Sluiceway
from benchmarks.harness.scoring import OURS, Row, Target
from benchmarks.harness.system import AMPLE_RPM, prompts
from sluiceway.monitoring.reading import read
from sluiceway.queue.submit import NewJob, submit
from sluiceway.requests.build import build_request

NOBODY = "no keys or users"


def people(bench: Bench) -> Iterator[Row]:
    """Two systems, each one worker of 200 slots with an instant provider, take turns at 1,500 jobs
    sent at once. One has 100,000 end users and 5,000 keys, all with budgets, and each job names a
    random pair. `client.usage(by="user")` is then timed on a day when a tenth of the users made a
    call, and on one when all did."""
    users, keys, warm_up, jobs = bench.size((100_000, 5000, 300, 1500), (200, 10, 10, 20))
    budget = {"daily_usd": 1000, "accounts": {"*": {"each_user": {"daily_usd": 5}}}}
    pick = random.Random(0).randrange

    def somebody() -> dict[str, str]:
        return {"user": f"user-{pick(users)}", "api_key": f"key_{pick(keys)}"}

    with (
        bench.system(OURS, {}, rpm=AMPLE_RPM, budget=budget) as many,
        bench.system(OURS, {}, rpm=AMPLE_RPM) as none,
    ):
        systems = {OURS: (many, somebody), NOBODY: (none, dict)}
        for system, _ in systems.values():
            system.start_workers(1, 200)
            system.work_off(prompts(warm_up))
        fill_people(many, users, keys)

        def cpu() -> Figures:
            return {name: _cpu_ms(*each, jobs) for name, each in systems.items()}

        label = "CPU a job in the worker, Redis and PostgreSQL"
        yield Row(label, bench.medians(cpu), "ms", Target("at most", 1.15, NOBODY))

        def status() -> Figures:
            return {n: 1000 * seconds_of(read, s.services) for n, (s, _) in systems.items()}

        yield Row("What `status` reads", bench.medians(status), "ms", Target("at most", 2, NOBODY))
        for days_ago, active in ((2, users // 10), (1, users)):
            seconds = bench.medians(partial(_usage_by_user, many, days_ago, active))
            yield Row(f"`usage` for a day, by {active:,} users", seconds, "s", Target("under", 1))


def _cpu_ms(system: Sluiceway, names: Callable[[], dict[str, str]], jobs: int) -> float:
    services = system.services
    fields = ({"prompt": text, **names()} for text in prompts(jobs))
    new = [NewJob(build_request(each, services.templates, is_http=True)) for each in fields]
    pids = (*system.worker_pids, system.redis_server.pid, system.postgres.pid)
    before = cpu_seconds(*pids)
    with system.answering(jobs):
        submit(services, new)
    return 1000 * (cpu_seconds(*pids) - before) / jobs


def _usage_by_user(system: Sluiceway, days_ago: int, expected: int) -> Figures:
    since = datetime.now(UTC).date() - timedelta(days=days_ago)
    groups = {}
    seconds = seconds_of(
        lambda: groups.update(system.client.usage(since, since + timedelta(days=1), by="user"))
    )
    if len(groups) != expected:
        raise RuntimeError(f"usage found {len(groups)} users on {since}, and not {expected}")
    return {OURS: seconds}
