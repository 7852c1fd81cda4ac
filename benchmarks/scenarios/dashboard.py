"""The dashboard on a large database."""

import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import httpx2
import psutil

from benchmarks.harness.bench import Bench
from benchmarks.harness.filling import fill_accounts
from benchmarks.harness.meters import seconds_of
from benchmarks.harness.ours import COMMAND, Sluiceway
from benchmarks.harness.scoring import OURS, Row, Target
from benchmarks.harness.system import AMPLE_RPM, prompts
from sluiceway.money import summaries
from sluiceway.sql.database import Database

ONE = "one dashboard"
PAGES = {
    "Overview": "/",
    "Overview of 6 hours": "/?range=6h",
    "Jobs": "/jobs",
    "Jobs of one account": "/jobs?account=account-77",
    "Failed jobs": "/jobs?state=failed",
    "Running jobs": "/jobs?state=running",
    "A finished job": "/jobs/one?id={finished}",
    "The last waiting job": "/jobs/one?id={waiting}",
    "Asking to cancel the backlog": "/jobs/cancel",
    "Asking to retry the failures": "/jobs/retry",
    "Keys": "/keys",
    "History": "/history",
    "Accounts": "/accounts",
    "An account": "/accounts/one?name=account-77",
    "Providers": "/providers",
    "Runs": "/runs",
    "Spend": "/spend",
    "Spend of the whole ledger": "/spend?since=40d",
    "Spend of the whole ledger by run": "/spend?since=40d&by=run",
    "Spend of the whole ledger by key and user": "/spend?since=40d&by=api_key&then=user",
}
REFRESH_S = 2


def dashboard(bench: Bench) -> Iterator[Row]:
    """1,000,000 jobs of 5,000 accounts and 100 runs: 950,000 finished over the last 30 days, each
    with an attempt, and 50,000 waiting. Each page is timed as the first load after an action, when
    the dashboard has kept nothing. Then one visitor, and then ten, refresh the overview every 2 s
    for 12 s, while the CPU time of PostgreSQL's processes is measured. No worker runs, so the past
    days are first summed up as the leader does each hour."""
    finished, waiting, accounts, seconds = bench.size(
        (950_000, 50_000, 5000, 12), (2000, 200, 100, 4)
    )
    with bench.system(OURS, {}, rpm=AMPLE_RPM) as system:
        system.start_workers(1, 50)
        system.work_off(prompts(100))
        system.stop_workers()
        system.send_all(prompts(100), priority="low")
        fill_accounts(system, finished, waiting, accounts)
        yield Row("Summing up the past days", {OURS: seconds_of(lambda: _sum_up(system))}, "s")
        newest = "SELECT max(id) FROM sluiceway_jobs WHERE state = :state"
        ids = {
            name: system.sql(newest, state=state)[0][0]
            for name, state in (("finished", "succeeded"), ("waiting", "waiting"))
        }
        with _serving(system) as link:
            web = _visitor(link)
            csrf = web.get("/").text.split('name="csrf" value="')[1].partition('"')[0]

            def load(path: str) -> dict[str, float]:
                web.post("/providers/resume?name=main", data={"csrf": csrf})
                return {OURS: seconds_of(lambda: web.get(path).raise_for_status())}

            for name, path in PAGES.items():
                took = bench.medians(lambda path=path: load(path.format_map(ids)))
                yield Row(name, took, "s", Target("under", 0.5))

            costs = {name: _watch(system, link, n, seconds) for name, n in ((ONE, 1), (OURS, 10))}
            yield Row("PostgreSQL's CPU for ten dashboards", costs, "s", Target("at most", 2, ONE))


def _sum_up(system: Sluiceway) -> None:
    with closing(Database(system.database_url)) as db:
        list(summaries.catch_up(db))
    system.sql("ANALYZE sluiceway_summaries")


@contextmanager
def _serving(system: Sluiceway) -> Iterator[str]:
    command = [*COMMAND, "dashboard", "--port=0", "--log-level=warning"]
    with subprocess.Popen(
        command, env=system.environment, stdout=subprocess.PIPE, text=True
    ) as run:
        try:
            yield run.stdout.readline().split()[-1]
        finally:
            run.terminate()


def _visitor(link: str) -> httpx2.Client:
    web = httpx2.Client(base_url=link.partition("/?")[0], trust_env=False, timeout=60)
    web.get(link)
    return web


def _watch(system: Sluiceway, link: str, visitors: int, seconds: float) -> float:
    def keep_open(number: int) -> None:
        web, until = _visitor(link), time.monotonic() + seconds
        time.sleep(REFRESH_S * number / visitors)
        while time.monotonic() < until:
            web.get("/").raise_for_status()
            time.sleep(REFRESH_S)

    before = _cpu_seconds(system.postgres.pid)
    with ThreadPoolExecutor(visitors) as pool:
        list(pool.map(keep_open, range(visitors)))
    return _cpu_seconds(system.postgres.pid) - before


def _cpu_seconds(pid: int) -> float:
    """Of a process and its children, including those that have ended."""
    parent = psutil.Process(pid)
    total = sum(parent.cpu_times()[:4])
    for child in parent.children():
        with suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:2])
    return total
