"""One run: keep traffic going, bring on each fault in turn, and collect the evidence."""

import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

from benchmarks.chaos import checks, faults
from benchmarks.chaos.batches import BatchedJobs
from benchmarks.chaos.callers import HttpCallers
from benchmarks.chaos.checks import BROKEN, Evidence
from benchmarks.chaos.faults import LEASE_S, Fault, Faults, Harm, schedule
from benchmarks.chaos.providers import SickProviders
from benchmarks.chaos.sabotage import nothing
from benchmarks.chaos.stock_sdk import StockCallers
from benchmarks.chaos.system import System, private_system
from benchmarks.chaos.traffic import CAPPED, TIMEOUT_S, LiveJobs, Traffic
from sluiceway import Client, JobFailed
from tests.support.stack import PENNY

# Beside the live jobs.
TRAFFIC: tuple[type[Traffic], ...] = (HttpCallers, StockCallers, BatchedJobs, SickProviders)
KINDS = (*faults.KINDS, *(kind for each in TRAFFIC for kind in each.faults))
WORKERS = 3
SLOTS = (8, 25)  # By the seed. With few, the slots are scarce too, and not only the quota.
CALLS_A_SECOND = 12
CAPPED_CALLS_A_FAULT = 10  # About two thirds of what that account asks for.

# A row shows only its last outcome, so the database is made to note each one.
COUNT_ENDINGS = """
CREATE TABLE endings (job_id text);
CREATE FUNCTION note_ending() RETURNS trigger LANGUAGE plpgsql AS
    'BEGIN INSERT INTO endings VALUES (NEW.id); RETURN NULL; END';
CREATE TRIGGER note_ending AFTER UPDATE ON sluiceway_jobs FOR EACH ROW
    WHEN ((OLD.finished_at, OLD.reply, OLD.error)
        IS DISTINCT FROM (NEW.finished_at, NEW.reply, NEW.error))
    EXECUTE FUNCTION note_ending()
"""


def run_trial(
    seed: int,
    kinds: Sequence[str] = KINDS,
    rounds: int = 1,
    sabotage: Callable[[], None] = nothing,
    traffic: Sequence[type[Traffic]] = TRAFFIC,
    logs: Path | None = None,
    say: Callable[[str], object] = print,
) -> tuple[Evidence, dict[str, list[str]]]:
    """Return what was seen, and the problems of each check that failed."""
    plan = schedule(random.Random(seed), rounds, kinds)
    cap_usd = Decimal("0.01") * CAPPED_CALLS_A_FAULT * len(plan)
    with private_system(logs) as system:
        _prepare(system, seed, cap_usd, traffic)
        system.sabotage, system.slots = sabotage, SLOTS[seed % len(SLOTS)]
        for _ in range(WORKERS):
            system.add_worker()
        live, *others = sources = [
            kind(system, random.Random(f"{seed} {kind.__name__}")) for kind in (LiveJobs, *traffic)
        ]
        common = Faults(system, live, random.Random(f"{seed} faults"))
        owners = {kind: each for each in others for kind in each.faults}

        happened, began = [], time.time()
        with _flowing(sources) as senders:
            common.await_progress()
            for kind in plan:
                at = time.time()
                harm = getattr(owners.get(kind, common), kind)() or Harm()
                happened.append(fault := Fault(kind, at, time.time(), harm))
                is_moving = common.await_progress()
                say(_describe(fault, len(live.accepted)))
                has_exited = any(each.process.exit_code is not None for each in system.workers)
                if not is_moving or has_exited or any(sender.done() for sender in senders):
                    break  # The checks will say why.
            ended = time.time()

        seen = _collect(system, sources, cap_usd, happened, (began, ended))
        found = checks.problems(seen)
        found |= {type(each).__name__: more for each in others if (more := [*each.problems(seen)])}
        return seen, found


def _prepare(system: System, seed: int, cap_usd: Decimal, traffic: Sequence[type[Traffic]]) -> None:
    system.sql(COUNT_ENDINGS)
    system.sim.configure(latency=1.2, use_whole_cap=True, faults={"server": 0.02}, seed=seed)
    main = PENNY | {"max_attempts": 10, "timeout": TIMEOUT_S, "rpm": 60 * CALLS_A_SECOND}
    providers, routes = {"main": system.provider(**main)}, {"default": ["main"]}
    for name, settings in (item for each in traffic for item in each.providers.items()):
        system.sims[name] = system.simulator()
        providers[name] = system.provider(system.sims[name], **PENNY | settings)
        routes[f"{name}-first"] = [name, "main"]
    system.configure(
        providers=providers,
        routes=routes,
        budget={"daily_usd": "unlimited", "accounts": {CAPPED: {"monthly_usd": cap_usd}}},
        worker={"lease": LEASE_S},
        **{name: value for each in traffic for name, value in each.settings.items()},
    )


@contextmanager
def _flowing(sources: list[Traffic]) -> Iterator[list[Future]]:
    is_over = threading.Event()

    def send(source: Traffic) -> None:
        while not is_over.wait(0.2):
            source.step()
        source.finish()

    with ThreadPoolExecutor(len(sources)) as threads:
        senders = [threads.submit(send, source) for source in sources]
        try:
            yield senders
        finally:
            is_over.set()
    for sender in senders:
        sender.result()


def _describe(fault: Fault, jobs: int) -> str:
    return (
        f"{time.strftime('%X', time.localtime(fault.began))}  {fault.kind:19}"
        f"{fault.ended - fault.began:5.1f} s, then{time.time() - fault.ended:5.1f} s to get going;"
        f"{jobs:6} jobs"
    )


def _collect(
    system: System,
    sources: list[Traffic],
    cap_usd: Decimal,
    happened: list[Fault],
    span: tuple[float, float],
) -> Evidence:
    accepted = {prompt: job_id for each in sources for prompt, job_id in each.accepted.items()}
    heard = _hear(system.client, list(accepted.values()))
    columns = "id, account, state, error, error_message, deaths AS crashes"
    jobs = system.sql(f"SELECT {columns} FROM sluiceway_jobs")
    return Evidence(
        accepted=accepted,
        heard=heard,
        jobs={job.id: job for job in jobs},
        endings=Counter(job_id for (job_id,) in system.sql("SELECT job_id FROM endings")),
        attempts=system.sql("SELECT job_id, billing FROM sluiceway_attempts"),
        budgets=system.sql("SELECT scope, held FROM sluiceway_budgets"),
        requests=[
            replace(each, prompt=each.prompt + BROKEN) if each.fault == "cut" else each
            for each in system.sim.requests
        ],
        cap_usd=cap_usd,
        faults=happened,
        span=span,
        logs={each.name: each.process.log for each in system.workers},
        exited=[each.name for each in system.workers if each.process.exit_code is not None],
    )


def _hear(client: Client, job_ids: list[str]) -> dict[str, str]:
    heard, give_up_at = {}, time.monotonic() + TIMEOUT_S
    for job_id in job_ids:
        job = client.job(job_id)
        # A wait gives Redis a tenth of a second before it asks SQL, which adds up over thousands.
        has_ended = job.status() in ("succeeded", "failed", "cancelled")
        try:
            job.result(0 if has_ended else max(0, give_up_at - time.monotonic()))
            heard[job_id] = "succeeded"
        except JobFailed as error:
            heard[job_id] = "cancelled" if error.kind == "cancelled" else "failed"
        except TimeoutError:
            heard[job_id] = "nothing"
    return heard
