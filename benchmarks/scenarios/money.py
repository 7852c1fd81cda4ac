"""Whether a budget is a ceiling."""

from collections.abc import Iterator
from decimal import Decimal

from benchmarks.harness.bench import Bench, Figures
from benchmarks.harness.ours import Sluiceway
from benchmarks.harness.peer import LITELLM, PLAIN
from benchmarks.harness.scoring import OURS, Row, Target
from benchmarks.harness.system import AMPLE_BUDGET_USD, PRICE, System, billed_usd, prompts
from sluiceway.testing.simulator import Usage
from sluiceway.units import to_usd

USAGE = Usage(input_tokens=60, output_tokens=200)
PROVIDER = {"latency": 0.5, "usage": USAGE}
CALL_USD = (USAGE.input_tokens * PRICE["input"] + USAGE.output_tokens * PRICE["output"]) / 10**6
BYSTANDERS = 100


def budget(bench: Bench) -> Iterator[Row]:
    """4 workers of 50 slots race 2,000 jobs for the price of 50 calls: 5 runs on the overall
    budget, raised by that much each time, and 5 on a new account's, beside 100 jobs of another.
    Spend is what the provider billed. The peers run once, on their one budget."""
    workers, jobs, calls, runs = bench.size((4, 2000, 50, 5), (1, 30, 5, 1))
    allowed = calls * CALL_USD

    def peer(name: str) -> Figures:
        with bench.system(name, PROVIDER, budget_usd=float(allowed)) as system:
            system.start_workers(workers, 50)
            system.send_all(prompts(jobs))
            system.wait_for(lambda: system.sim.totals.calls)
            system.wait_for(lambda: system.ended() >= jobs, every=1)
            return {"spent": float(100 * billed_usd(system.sim.requests) / allowed)}

    with bench.system(OURS, PROVIDER) as ours:
        ours.start_workers(workers, 50)
        overall = [_overall_race(ours, jobs, allowed) for _ in range(runs)]
        ours.client.set_budget(daily_usd=AMPLE_BUDGET_USD)
        accounts = [_account_race(ours, f"racer-{n}", jobs, allowed) for n in range(runs)]
    peers = bench.compare(peer, PLAIN, LITELLM)["spent"]

    for label, races, others in (("Overall", overall, peers), ("An account", accounts, {})):
        spent = {OURS: max(race["spent"] for race in races)} | others
        left = {OURS: max(race["left"] for race in races)}
        yield Row(f"{label}: budget spent, worst of {runs}", spent, "%", Target("at most", 100))
        yield Row(f"{label}: left unspent, worst of {runs}", left, "holds", Target("under", 1))
    answered = {OURS: min(race["bystanders"] for race in accounts)}
    yield Row("The other account's jobs answered", answered, "", Target("exactly", BYSTANDERS))


def _overall_race(system: Sluiceway, jobs: int, allowed: Decimal) -> Figures:
    before, ended = billed_usd(system.sim.requests), system.ended()
    system.client.set_budget(daily_usd=before + allowed)
    system.send_all(prompts(jobs))
    system.wait_for(lambda: system.ended() >= ended + jobs, every=0.25)
    return _outcome(system, billed_usd(system.sim.requests) - before, allowed)


def _account_race(system: Sluiceway, account: str, jobs: int, allowed: Decimal) -> Figures:
    ended, other = system.ended(), f"beside-{account}"
    system.client.set_budget(account, daily_usd=allowed)
    texts = prompts(jobs, account)
    system.send_all(texts, account=account)
    system.send_all(prompts(BYSTANDERS), account=other)
    system.wait_for(lambda: system.ended() >= ended + jobs + BYSTANDERS, every=0.25)
    own = set(texts)
    spent = billed_usd(record for record in system.sim.requests if record.prompt in own)
    answered = system.jobs_where(f"account = '{other}' AND source = 'provider'")
    return {**_outcome(system, spent, allowed), "bystanders": answered}


def _outcome(system: System, spent: Decimal, allowed: Decimal) -> Figures:
    hold = to_usd(system.count("SELECT min(hold) FROM sluiceway_attempts"))
    return {"spent": float(100 * spent / allowed), "left": float((allowed - spent) / hold)}
