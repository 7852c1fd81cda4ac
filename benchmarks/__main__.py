"""`python -m benchmarks`: run scenarios, and exit with 1 if one fails or misses a target."""

import gc
import inspect
import os
import signal
import sys
import time
import traceback
from collections import Counter
from collections.abc import Sequence

import click

from tests.support.servers import PostgresServer
from tests.support.stack import clean_environment

from .harness.bench import SYSTEMS, Bench
from .harness.scoring import MET, MISSED, UNJUDGED, Row, table
from .scenarios import SCENARIOS

FAILED = "FAILED"


def _systems(context: click.Context, option: click.Parameter, value: str) -> list[str]:
    if not set(names := value.split(",")) <= set(SYSTEMS):
        raise click.BadParameter(f"name any of {', '.join(SYSTEMS)}, with commas between")
    return names


@click.command()
@click.argument("scenarios", nargs=-1, type=click.Choice(list(SCENARIOS)))
@click.option("--quick", is_flag=True, help="Tiny sizes, whose figures mean nothing.")
@click.option("--repeats", type=click.IntRange(1), help="Rounds for a median: 3, or 1 if quick.")
@click.option("--only", default=",".join(SYSTEMS), show_default=True, callback=_systems)
def main(scenarios: Sequence[str], quick: bool, repeats: int | None, only: list[str]) -> None:
    """Run these scenarios, or all of them."""
    results: Counter[str] = Counter()
    for name in scenarios or SCENARIOS:
        results += run(name, quick, repeats or (1 if quick else 3), only)
    print(", ".join(f"{results[each]} {each}" for each in (MET, MISSED, UNJUDGED, FAILED)))
    sys.exit(1 if results[MISSED] or results[FAILED] else 0)


def run(name: str, quick: bool, repeats: int, only: Sequence[str]) -> Counter[str]:
    scenario, started = SCENARIOS[name], time.monotonic()
    rows: list[Row] = []
    bench = Bench(PostgresServer(durable=True), quick, repeats, only)
    try:
        with bench.postgres:
            for row in scenario(bench):
                rows.append(row)  # Rows from before a failure are kept.
    except Exception as error:  # noqa: BLE001 - The other scenarios still run.
        traceback.print_exc()
        bench.failures.append(repr(error))
    gc.collect()

    heading = f"## {name} ({time.monotonic() - started:.0f} s{', quick' if quick else ''})"
    failures = [f"{FAILED}: {failure}" for failure in bench.failures]
    shown = table(row for row in rows if row.figures)
    print(heading, inspect.getdoc(scenario), shown, *failures, sep="\n\n", end="\n\n", flush=True)
    return Counter([row.verdict for row in rows] + [FAILED] * len(failures))


if __name__ == "__main__":
    for variable in os.environ.keys() - clean_environment().keys():
        del os.environ[variable]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the workers are ended.
    main()
