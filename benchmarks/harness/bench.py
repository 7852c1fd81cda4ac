"""What a scenario is given: the run's options, a PostgreSQL, and a way to start each system."""

import statistics
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tests.support.servers import PostgresServer

from .ours import Sluiceway
from .peer import LITELLM, PLAIN, RETRYING, Peer
from .scoring import OURS
from .system import System

SYSTEMS = (OURS, PLAIN, RETRYING, LITELLM)
Figures = Mapping[str, float]
Size = TypeVar("Size")


@dataclass
class Bench:
    postgres: PostgresServer
    quick: bool
    repeats: int
    only: Sequence[str]
    failures: list[str] = field(default_factory=list)

    def size(self, full: Size, quick: Size) -> Size:
        return quick if self.quick else full

    @contextmanager
    def system(self, name: str, provider: dict[str, Any], **settings: Any) -> Iterator[Any]:
        """`provider` has the simulator's options, and `settings` what the system is told."""
        kind: type[System] = Sluiceway if name == OURS else Peer
        with kind(name, self.postgres, provider) as system:
            system.configure(**settings)
            yield system

    @contextmanager
    def side_by_side(
        self, names: Sequence[str], provider: dict[str, Any], **settings: Any
    ) -> Iterator[list[Any]]:
        """For systems that take turns, so that a slow spell of the machine falls on them alike."""
        with ExitStack() as stack:
            wanted = (name for name in names if name in self.only)
            yield [stack.enter_context(self.system(name, provider, **settings)) for name in wanted]

    def compare(
        self, measure: Callable[[str], Figures], *names: str
    ) -> Mapping[str, dict[str, float]]:
        """Measure each system in turn, and give `{figure: {system: value}}`."""
        by_figure = _ByFigure()
        for name in (name for name in names if name in self.only):
            try:
                for figure, value in measure(name).items():
                    by_figure.setdefault(figure, {})[name] = value
            except Exception as error:  # noqa: BLE001 - The others' figures are still wanted.
                traceback.print_exc()
                self.failures.append(f"{name}: {error!r}")
        return by_figure

    def medians(self, measure: Callable[[], Figures]) -> dict[str, float]:
        return medians([measure() for _ in range(self.repeats)])


def medians(rounds: Sequence[Figures]) -> dict[str, float]:
    return {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}


class _ByFigure(dict[str, dict[str, float]]):
    def __missing__(self, figure: str) -> dict[str, float]:
        return {}
