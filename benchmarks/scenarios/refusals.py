"""How long a web app waits to learn that the database is unavailable."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness.bench import Bench
from benchmarks.harness.meters import seconds_of
from benchmarks.harness.scoring import OURS, Row, Target
from benchmarks.harness.system import System, prompts
from sluiceway import Unavailable
from tests.support.faults import frozen, stopped


def refusals(bench: Bench) -> Iterator[Row]:
    """Twelve threads call `.delay()` at once, while PostgreSQL is stopped and while it is frozen.
    The figure is the longest wait for `Unavailable`."""
    for outage in (stopped, frozen):
        with bench.system(OURS, {}) as system:
            system.delay("This opens a connection")
            with outage(bench.postgres), ThreadPoolExecutor(12) as threads:
                waits = [threads.submit(seconds_of, _refused, system, each) for each in prompts(12)]
        longest = {OURS: max(each.result() for each in waits)}
        yield Row(f"PostgreSQL is {outage.__name__}", longest, "s", Target("under", 5))


def _refused(system: System, prompt: str) -> None:
    try:
        system.delay(prompt)
    except Unavailable:
        return
    raise RuntimeError("A job was accepted without a database")
