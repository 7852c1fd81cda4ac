"""The intervals and tests that tell a difference between two variants from chance."""

from collections.abc import Sequence
from math import exp, fsum, lgamma, log, sqrt
from statistics import NormalDist

SIGNIFICANCE = 0.05
Z = NormalDist().inv_cdf(1 - SIGNIFICANCE / 2)


def wilson_interval(right: int, rows: int) -> tuple[float, float]:
    """Return the 95% interval of a share. Unlike the usual formula, it holds near 0% and 100%."""
    centre = (right + Z**2 / 2) / (rows + Z**2)
    margin = Z * sqrt(right * (rows - right) / rows + Z**2 / 4) / (rows + Z**2)
    return (centre - margin if right else 0.0), (centre + margin if right < rows else 1.0)


def mcnemar_p(wins: int, losses: int) -> float:
    """Return the chance of so uneven a split between two equally good variants.

    This is McNemar's exact test, two-sided. `wins` and `losses` count the rows that only the one or
    only the other got right. A row that both got right, or both wrong, favours neither.
    """
    rows = wins + losses
    # In logarithms, since the binomial coefficients of a large run overflow a float.
    chances = (
        exp(lgamma(rows + 1) - lgamma(k + 1) - lgamma(rows - k + 1) - rows * log(2))
        for k in range(min(wins, losses) + 1)
    )
    return min(1.0, 2 * fsum(chances))


def holm(p_values: Sequence[float]) -> list[float]:
    """Raise p-values so that trying many pairs does not turn up a difference by luck."""
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, at in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = adjusted[at] = max(highest, min(1.0, p_values[at] * (len(p_values) - rank)))
    return adjusted


def largest_lead(wins: int, losses: int, rows: int) -> float:
    """Return the most by which one variant's true agreement may exceed the other's.

    This is the upper end of Bonett and Price's 95% interval for a difference of paired shares.
    """
    won, lost = (wins + 1) / (rows + 2), (losses + 1) / (rows + 2)
    return min(1.0, won - lost + Z * sqrt((won + lost - (won - lost) ** 2) / (rows + 2)))
