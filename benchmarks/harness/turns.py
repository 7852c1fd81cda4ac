"""Timing short calls on several systems in turn, since the machine's speed drifts."""

import statistics
from collections.abc import Callable, Mapping, Sequence

from .system import System, prompts


def in_turns(
    systems: Sequence[System], timed: Callable[[System, str], float], count: int, each: int
) -> dict[str, list[float]]:
    """The seconds of `count` calls on each system, which makes `each` of them at a turn."""
    seconds: dict[str, list[float]] = {system.name: [] for system in systems}
    for _ in range(count // each):
        for system in systems:
            seconds[system.name] += [timed(system, text) for text in prompts(each)]
    return seconds


def median_ms(seconds: Mapping[str, list[float]]) -> dict[str, float]:
    return {name: 1000 * statistics.median(each) for name, each in seconds.items()}
