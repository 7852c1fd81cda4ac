"""Whether a fault, or a costly habit, stops only whoever it belongs to."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from benchmarks.harness.bench import Bench
from benchmarks.harness.ours import Sluiceway, provider_at
from benchmarks.harness.scoring import OURS, Row, Target
from benchmarks.harness.system import PRICE, billed_usd, prompts
from sluiceway.testing.simulator import Answer, Raw, Record, SimulatorProcess
from sluiceway.testing.simulator.steps import Step
from sluiceway.units import to_usd

HUGE_CAP = 128_000
BUDGET_USD = Decimal("0.625")  # It has room for nine holds of that cap.
QUIET = ("main", "metered", "apart")  # Each is an account, and the provider that it calls.
SPEND = """
    SELECT account, sum(CASE billing WHEN 'uncertain' THEN hold ELSE cost END)
    FROM sluiceway_attempts GROUP BY account
"""
IN_A_SECOND = {"retry-after": "1"}
NO_FLEX = Raw.error(429, "No capacity.", code="resource_unavailable", headers=IN_A_SECOND)
NOT_COMPILED = Raw(
    429,
    {"error": {"details": {"error_code": "schema_compilation_rate_limit_exceeded"}}},
    IN_A_SECOND,
)


@dataclass(frozen=True)
class Trouble:
    """What one account sends, and how the provider treats it."""

    name: str
    jobs: int
    step: Step = "ok"
    fields: dict[str, Any] = field(default_factory=dict)
    quiet_route: str = "main"  # On which the other account is measured.
    then: Callable[[Sluiceway, str], None] = lambda system, account: None


def _hang_up(system: Sluiceway, account: str) -> None:
    time.sleep(1)
    for job in list(system.client.jobs(account=account)):
        job.cancel()


LONG_TURN = Answer(delay=3)
TROUBLES = (
    Trouble("429s for the flex tier", 20, NO_FLEX),
    Trouble("429s for compiling a schema", 20, NOT_COMPILED),
    Trouble("403s", 60, "forbidden"),
    Trouble("500s and a backlog of them", 2000, "server"),
    Trouble(
        "huge caps that never run",
        5,
        "forbidden",
        {"max_tokens": HUGE_CAP, "route": "metered"},
        quiet_route="metered",
    ),
    Trouble("huge caps with a deadline", 11, LONG_TURN, {"max_tokens": HUGE_CAP, "deadline": 2}),
    Trouble("hang-ups", 9, LONG_TURN, {"max_tokens": HUGE_CAP, "stream": True}, then=_hang_up),
    Trouble("streams that break", 3, "cut", {"stream": True}),
    Trouble(
        "a request too dear for what is left", 1, "ok", {"max_tokens": HUGE_CAP, "route": "dear"}
    ),
    Trouble("calls that hang", 30, "timeout"),
    Trouble("holds that fill the budget", 100, "ok", {"max_tokens": HUGE_CAP, "priority": "low"}),
)


def troublemakers(bench: Bench) -> Iterator[Row]:
    """One worker of 100 slots, a provider of 1 s, and one budget for all with room for nine huge
    holds. Three quiet accounts each keep five jobs running from a backlog: one on that provider,
    one under a token quota, and one on a free provider that no trouble meets, which shows how busy
    the machine is. Rates are measured alone, and then for 4 s beside each trouble, which another
    account starts and which stays on. At the end, each troublemaker's cost and uncertain spend are
    set beside what the provider billed for its calls that have ended."""
    window_s = bench.size(4, 0.3)
    with bench.system(OURS, {"latency": 1}) as system:
        main = provider_at(system.sim)
        providers = {
            "main": main,
            "metered": main | {"tpm": 600_000},
            "apart": main | {"price": {"input": 0, "output": 0}},
            # With a huge cap, its hold is just within the whole budget.
            "dear": main | {"price": PRICE | {"output": BUDGET_USD * 999_000 / HUGE_CAP}},
        }
        system.configure(
            budget_usd=BUDGET_USD,
            providers=providers,
            routes={"default": ["main"]},
            accounts={name: {"max_concurrency": 5} for name in QUIET},
        )
        for name in QUIET:
            system.send_all(prompts(500, f"quiet {name}"), account=name, route=name)
        system.start_workers(1, 100)
        system.wait_for(lambda: system.answered() >= 15)

        windows, start = {}, time.time()
        time.sleep(window_s)
        for trouble in TROUBLES:
            system.sim.on(trouble.name, trouble.step)
            windows[trouble.name] = time.time()
            texts = prompts(trouble.jobs, trouble.name)
            system.send_all(texts, account=trouble.name, **trouble.fields)
            trouble.then(system, trouble.name)
            time.sleep(max(0, windows[trouble.name] + window_s - time.time()))
        time.sleep(bench.size(1.5, 0))  # For the last window's calls to end.
        records = [each for each in system.sim.requests if each.ended_at]
        failed = system.jobs_where(f"account IN {QUIET} AND state = 'failed'")
        spent = dict(system.sql(SPEND))

    for trouble in TROUBLES:
        since, name = windows[trouble.name], trouble.quiet_route
        figures = {
            OURS: _rate(records, name, since, window_s),
            "alone": _rate(records, name, start, window_s),
            "apart": _rate(records, "apart", since, window_s),
        }
        yield Row(f"Beside {trouble.name}", figures, "a second", Target("at least", 0.9, "alone"))
    yield Row("The quiet accounts' jobs that failed", {OURS: failed}, "", Target("exactly", 0))
    for name in filter(spent.get, windows):
        billed = billed_usd(each for each in records if f" {name}:" in each.prompt)
        figures = {OURS: float(1000 * to_usd(int(spent[name]))), "billed": float(1000 * billed)}
        yield Row(
            f"Spend on {name}", figures, "thousandths of a USD", Target("at most", 2, "billed")
        )


def _rate(records: Iterable[Record], quiet: str, since: float, seconds: float) -> float:
    """A quiet account's answers a second. A call counts by its share in the window."""
    spans = [
        (each.arrived_at, each.ended_at)
        for each in records
        if each.usage and each.ended_at and f"quiet {quiet}" in each.prompt
    ]
    shares = (
        (min(end, since + seconds) - max(began, since)) / (end - began) for began, end in spans
    )
    return sum(max(0, share) for share in shares) / seconds


def flaky(bench: Bench) -> Iterator[Row]:
    """3,000 jobs on 100 slots, with a second model. The first answers in 0.5 s, and fails 5% of its
    calls at once and at random. Then it fails them all, under a new backlog."""
    jobs = bench.size(3000, 100)
    with (
        SimulatorProcess(keep_bodies=False) as spare,
        bench.system(OURS, {"latency": 0.5, "faults": {"server": 0.05}}) as system,
    ):
        system.configure(providers={"main": provider_at(system.sim), "spare": provider_at(spare)})
        system.send_all(prompts(jobs))
        system.start_workers(1, 100)
        system.wait_for(lambda: system.ended() >= jobs, every=0.5)
        moved = spare.totals.calls
        yield Row("Jobs that went to the second model", {OURS: moved}, "", Target("at most", 5))

        calls = system.sim.totals.calls
        system.send_all(prompts(1000))
        system.wait_for(lambda: system.sim.totals.calls >= calls + 100)
        system.sim.configure(outage=True)
        started = time.monotonic()
        system.wait_for(lambda: spare.totals.calls >= moved + 10)
        seconds = {OURS: time.monotonic() - started}
        yield Row("From an outage until jobs go there", seconds, "s", Target("under", 3))
