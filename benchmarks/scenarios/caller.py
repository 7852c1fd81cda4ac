"""What a web app pays to import Sluiceway and to submit jobs."""

import statistics
import subprocess
import sys
from collections.abc import Iterator

from benchmarks.harness.bench import Bench, Figures
from benchmarks.harness.meters import seconds_of
from benchmarks.harness.peer import PLAIN
from benchmarks.harness.scoring import OURS, Row, Target
from benchmarks.harness.system import ROOT, prompts
from sluiceway.client.desk import Desk


def submit(bench: Bench) -> Iterator[Row]:
    """No worker runs, and each round starts on empty servers. It times 150 `.delay()` calls, which
    are published at once, then 1,000 that mostly join the line, then `map` over 10,000 items, up
    to the moment when it has stored them all and would begin to wait."""
    first, more, bulk = bench.size((150, 1000, 10_000), (10, 10, 100))

    def one_round(name: str) -> Figures:
        with bench.system(name, {}) as system:
            for text in prompts(20):
                system.delay(text)
            short = [seconds_of(system.delay, text) for text in prompts(first)]
            long = [seconds_of(system.delay, text) for text in prompts(more)]
            figures = {
                "short": 1000 * statistics.median(short),
                "long": 1000 * statistics.median(long),
                "loop": more / sum(long),
            }
            if name != OURS:
                return figures | {"bulk": figures["loop"]}
            desk = Desk(system.settings)
            system.callback(desk.link.close)
            desk.submit_named(dict(enumerate(prompts(10))), {})
            seconds = seconds_of(desk.submit_named, dict(enumerate(prompts(bulk))), {})
            return figures | {"bulk": bulk / seconds}

    got = bench.compare(lambda name: bench.medians(lambda: one_round(name)), OURS, PLAIN)
    thrice = Target("at most", 3, PLAIN)
    yield Row("`.delay()` itself, median", got["short"], "ms", thrice)
    yield Row("The same behind a backlog", got["long"], "ms", thrice)
    yield Row("A loop of `.delay()`", got["loop"], "jobs/s")
    yield Row("`map`, against the plain loop", got["bulk"], "jobs/s", Target("at least", 10, PLAIN))


def imports(bench: Bench) -> Iterator[Row]:
    """Each import is timed inside a new interpreter, after one that warms the file cache. The bare
    module builds a Celery app, a settings class and one ORM table."""
    modules = {OURS: "sluiceway.tasks", "bare module": "benchmarks.peers.bare_app"}

    def one_round() -> Figures:
        return {name: _import_ms(module) for name, module in modules.items()}

    one_round()
    target = Target("at most", 1.3, "bare module")
    yield Row("Importing `sluiceway.tasks`", bench.medians(one_round), "ms", target)


def _import_ms(module: str) -> float:
    code = f"from time import perf_counter as now; t = now(); import {module}; print(now() - t)"
    return 1000 * float(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT))
