import argparse
import logging
import sys
import time
from collections import Counter

from benchmarks.chaos.checks import CHECKS, Evidence, billed_to_capped, problems
from benchmarks.chaos.faults import KINDS
from benchmarks.chaos.sabotage import SABOTAGES, nothing
from benchmarks.chaos.trial import run_trial


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.chaos", description="Run jobs under faults, then check the books."
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--without", choices=SABOTAGES, help="take this out: a check must fail")
    given = parser.parse_args()
    if not 1 <= given.faults <= given.jobs:
        parser.error("--faults must be from 1 to the number of jobs")

    logging.getLogger("sluiceway").setLevel(logging.ERROR)  # It would warn of every outage.
    began, sabotage = time.monotonic(), SABOTAGES.get(given.without, nothing)
    seen = run_trial(given.seed, given.jobs, given.faults, given.kinds, sabotage)
    print(f"\nSeed {given.seed}, {len(seen.faults)} faults, {time.monotonic() - began:.0f} s")
    describe(seen)
    found = problems(seen)
    for name in (check.__name__ for check in CHECKS):
        print(f"FAIL  {name}: {len(found[name])} cases" if name in found else f"ok    {name}")
        for problem in found.get(name, [])[:3]:
            print(f"        {problem}")
    return 1 if found else 0


def describe(seen: Evidence) -> None:
    billed = Counter(request.prompt for request in seen.requests if request.usage)
    print("Outcomes:", _tally(job.error or job.state for job in seen.jobs.values()))
    print(f"Requests: {len(seen.requests)}, of them {billed.total() - len(billed)} paid repeats")
    print("Ledger:  ", _tally(attempt.billing for attempt in seen.attempts))
    print(f"Capped:   ${billed_to_capped(seen):.2f} billed of ${seen.cap_usd}\n")


def _tally(names) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(names).most_common())


sys.exit(main())
