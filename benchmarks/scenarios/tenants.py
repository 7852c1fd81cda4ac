"""What one account or provider can do to another."""

import time
from collections.abc import Iterator
from contextlib import suppress

from celery.exceptions import TimeoutError as ResultTimeout

from benchmarks.harness.bench import SYSTEMS, Bench, Figures
from benchmarks.harness.meters import memory_mb
from benchmarks.harness.ours import Sluiceway, provider_at
from benchmarks.harness.scoring import OURS, Row, Target
from benchmarks.harness.system import AMPLE_BUDGET_USD, prompts
from sluiceway.queue.submit import NewJob, submit
from sluiceway.requests.build import build_request
from sluiceway.testing.simulator import SimulatorProcess

from .quota import PROVIDER, RPM


def slots(bench: Bench) -> Iterator[Row]:
    """One worker of 20 slots, all taken by one account's 300 calls of 4 s. Just after they start,
    another account sends one job. Its start is given up after 10 s."""
    latency, timeout_s = bench.size((4, 10), (0.5, 2))

    def measure(name: str) -> Figures:
        with bench.system(name, {"latency": latency}) as system:
            system.start_workers(1, 20)
            system.send_all(prompts(300), account="first")
            system.wait_for(lambda: system.sim.totals.in_flight >= 20)
            (text,), sent_at = prompts(1), time.time()
            system.delay(text, account="second")

            def starts() -> list[float]:
                return [each.arrived_at for each in system.sim.requests if each.prompt == text]

            with suppress(TimeoutError):
                system.wait_for(starts, timeout_s, every=0.2)
            return {"wait": min(starts(), default=float("inf")) - sent_at}

    got = bench.compare(measure, *SYSTEMS)
    yield Row("The other's job starts", got["wait"], "s", Target("at most", latency + 1))


def shares(bench: Bench) -> Iterator[Row]:
    """2 workers of 50 slots and 600,000 tokens a minute. One account's jobs are 20 times the size
    of the other's. Shares are of the tokens that the provider counted in 15 s, after the first 3
    seconds."""
    tpm, skip_s, window_s = bench.size((600_000, 3, 15), (600_000, 0.5, 2))
    caps = {"large": 4000 - 60, "small": 200 - 60}  # A prompt is about 60 tokens.

    for weight in (1, 3):
        accounts = {"large": {"weight": weight}}
        with bench.system(OURS, {"tpm": tpm, "latency": 0.2}, tpm=tpm, accounts=accounts) as system:
            system.start_workers(bench.size(2, 1), 50)
            system.send_all(prompts(100, "large"), account="large", max_tokens=caps["large"])
            system.send_all(prompts(1000, "small"), account="small", max_tokens=caps["small"])
            start = time.time() + skip_s
            time.sleep(skip_s + window_s)
            used = dict.fromkeys(caps, 0)
            for each in system.sim.requests:
                if each.usage and start <= each.arrived_at < start + window_s:
                    account = "large" if "large" in each.prompt else "small"
                    used[account] += each.input_tokens + caps[account]
        share, due = 100 * used["large"] / (sum(used.values()) or 1), 100 * weight / (weight + 1)
        label = f"Weights {weight} to 1: the large jobs' share"
        yield Row(label, {OURS: share, "by weight": due}, "%")
        yield Row(f"{label}, off by", {OURS: abs(share - due)}, "points", Target("at most", 5))


def neighbours(bench: Bench) -> Iterator[Row]:
    """2 workers of 50 slots, and a healthy account with a backlog at 1,200 requests a minute. Its
    rate is measured for 10 s alone, and then for 10 s beside each trouble, which stays on. From the
    moment they are sent: 20,000 jobs for a second provider that has just gone down, and 3,000 high
    jobs of an account with no budget. Then 1,000 accounts with five jobs each, whose budgets are
    full of holds, from when each has had a job refused: until then they have a right to a share."""
    down, spent, holding, window_s = bench.size((20_000, 3000, 1000, 10), (300, 50, 20, 1))
    with bench.system(OURS, PROVIDER) as system, SimulatorProcess(keep_bodies=False) as second:
        budgets = {"healthy": {}, "down": {}, "spent": {"daily_usd": 0}, "*": {"daily_usd": 1}}
        system.configure(
            providers={"main": provider_at(system.sim, rpm=RPM), "second": provider_at(second)},
            routes={"default": ["main"]},
            budget={"daily_usd": AMPLE_BUDGET_USD, "accounts": budgets},
        )
        system.start_workers(bench.size(2, 1), 50)
        system.client.submit("It has answered once", route="second", account="down").result(60)
        _fill_with_holds(system, holding)
        system.send_all(prompts(3000, "healthy"), account="healthy")
        time.sleep(bench.size(3, 0.5))

        def rate(start: float) -> float:
            time.sleep(max(0, start + window_s - time.time()))
            end, records = time.time(), system.sim.requests
            return sum(bool(r.usage) and start <= r.arrived_at < end for r in records) / (
                end - start
            )

        alone = rate(time.time())
        second.configure(outage=True)

        def beside(trouble: str, start: float) -> Row:
            figures = {OURS: rate(start), "alone": alone}
            return Row(f"Beside {trouble}", figures, "a second", Target("at least", 0.95, "alone"))

        start = time.time()
        system.send_all(prompts(down), route="second", account="down")
        yield beside(f"{down:,} jobs in an outage", start)

        start = time.time()
        system.send_all(prompts(spent), account="spent", priority="high")
        yield beside(f"{spent:,} high jobs of a spent account", start)

        start = time.time()
        _send_to_each(system, holding)
        refused = "SELECT count(DISTINCT account) FROM sluiceway_jobs WHERE line LIKE 'budget:%'"
        system.wait_for(lambda: system.count(refused) == holding, every=0.5)
        yield Row(
            "Until each of those accounts has had a job refused", {OURS: time.time() - start}, "s"
        )
        yield beside(f"{holding:,} accounts that wait for holds", time.time())


def large_jobs(bench: Bench) -> Iterator[Row]:
    """One worker of 100 slots, a 1 s provider and 120 low prompts of 3 MB. While they run, small
    high jobs go one at a time."""
    count, size = bench.size((120, 3_000_000), (4, 200_000))
    with bench.system(OURS, {"latency": 1}) as system:
        system.send_all((f"{n} " + "word " * (size // 5) for n in range(count)), priority="low")
        system.start_workers(1, 100)
        waits, memory = [], []
        while not waits or system.jobs_where("priority = 2 AND finished_at IS NULL"):
            started = time.monotonic()
            with suppress(ResultTimeout):
                system.delay(prompts(1)[0], priority="high").get(timeout=30)
            waits.append(time.monotonic() - started - 1)
            memory.append(memory_mb(*system.worker_pids))
    yield Row("High job less the provider, worst", {OURS: max(waits)}, "s", Target("under", 2))
    yield Row("Worker memory, the most seen", {OURS: max(memory)}, "MB")


def _fill_with_holds(system: Sluiceway, accounts: int) -> None:
    """Fill each account's budget with holds, as long calls or a batch would."""
    system.sql(
        "INSERT INTO sluiceway_budgets (period, scope, held) SELECT to_char(now() AT TIME ZONE "
        f"'UTC', 'YYYY-MM-DD'), 'account:holding-' || n, 1e9 FROM generate_series(1, {accounts}) n"
    )


def _send_to_each(system: Sluiceway, accounts: int) -> None:
    services = system.app.services.open()
    fields = (
        {"prompt": text, "account": f"holding-{n + 1}"}
        for n in range(accounts)
        for text in prompts(5)
    )
    submit(services, (NewJob(build_request(each, services.templates)) for each in fields))
