"""Figures, the targets that judge them, and the table that shows both."""

import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

OURS = "sluiceway"
MET, MISSED, UNJUDGED = "met", "MISSED", "not judged"

COMPARISONS = {
    "at least": operator.ge,
    "at most": operator.le,
    "over": operator.gt,
    "under": operator.lt,
    "exactly": operator.eq,
}


@dataclass(frozen=True)
class Target:
    """A bound on our figure or, with `times`, on its ratio to the figure of that name."""

    comparison: str
    bound: float
    times: str | None = None


@dataclass(frozen=True)
class Row:
    measure: str
    figures: Mapping[str, float]  # Ours, and the peers' or a baseline's. Infinity is a timeout.
    unit: str = ""
    target: Target | None = None

    @property
    def verdict(self) -> str:
        if self.target is None:
            return ""
        base = self.target.times
        if OURS not in self.figures or (base and base not in self.figures):
            return UNJUDGED
        judged = self.ratio(base) if base else self.figures[OURS]
        holds = COMPARISONS[self.target.comparison](judged, self.target.bound)
        return MET if holds and math.isfinite(judged) else MISSED

    def ratio(self, name: str) -> float:
        ours, theirs = self.figures[OURS], self.figures[name]
        return ours / theirs if theirs and math.isfinite(theirs) else math.nan

    def cells(self) -> list[str]:
        others = [name for name in self.figures if name != OURS]
        has_ours = OURS in self.figures
        return [
            self.measure,
            self._amount(self.figures[OURS]) if has_ours else "",
            "; ".join(f"{name}: {self._amount(self.figures[name])}" for name in others),
            "; ".join(_number(self.ratio(name)) for name in others if has_ours),
            self._target_text(),
            self.verdict,
        ]

    def _amount(self, value: float) -> str:
        return "timed out" if math.isinf(value) else f"{_number(value)} {self.unit}".strip()

    def _target_text(self) -> str:
        if (target := self.target) is None:
            return ""
        if target.times:
            return f"{target.comparison} {target.bound:g} x {target.times}"
        return f"{target.comparison} {self._amount(target.bound)}"


def table(rows: Iterable[Row]) -> str:
    header = ["Measure", "Sluiceway", "Compared with", "Ratio", "Target", "Result"]
    lines = [header, ["---"] * len(header), *(row.cells() for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _number(value: float) -> str:
    if math.isnan(value):
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
