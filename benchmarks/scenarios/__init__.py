"""A scenario takes a `Bench` and yields the rows of its table. Its docstring gives its method."""

from . import caller, worker

SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (worker.cpu, worker.latency, caller.submit, caller.imports)
}
