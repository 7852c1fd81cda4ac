"""Adding up the variants' outcomes, and saying in words which differences are real."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import combinations
from math import inf
from statistics import median
from typing import Any

from sluiceway.formatting import counted
from sluiceway.runs.cells import normalized
from sluiceway.runs.columns import unused_name
from sluiceway.runs.comparing import report
from sluiceway.runs.comparing.labels import Truth, agrees, known_labels
from sluiceway.runs.comparing.statistics import (
    SIGNIFICANCE,
    holm,
    largest_lead,
    mcnemar_p,
    wilson_interval,
)
from sluiceway.runs.comparing.variants import Outcome, Variant
from sluiceway.schemas import Json
from sluiceway.units import to_usd

# For each labelled row: whether a variant's answer agrees, or None if it gave none.
Marks = list[bool | None]

# How each kind of unusual row was counted.
NOTES: dict[str, Callable[[Outcome], bool]] = {
    "Failed, and counted as wrong": lambda row: row.ending == "failed",
    "Answered by a later model or a fallback, and counted as wrong": (
        lambda row: row.ending == "degraded"
    ),
    "Asked again after failing, and counted at the cost of every try": (
        lambda row: row.failed_before
    ),
    "From the cache, and counted at the cost and latency of the original call": (
        lambda row: row.ending == "reused" and row.nano_usd is not None
    ),
    "From a recording, and left out of the cost": lambda row: row.nano_usd is None,
}


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. Printed, or as a cell's last value, it shows as a report.

    `variants`, `pairs` and `differences` are lists of dicts, which any data frame can be made from.
    """

    variants: list[Json]  # The figures of each variant.
    pairs: list[Json]  # The paired test of every two variants.
    findings: list[str]  # What the tests mean, and what to know when reading the figures.
    differences: list[Json]  # Each row on which they differ: its cells, then each one's answer.
    truth: Truth

    def as_json(self) -> Json:
        return dict(vars(self))

    def __repr__(self) -> str:
        return report.as_text(self.variants, self.findings, self.differences, self.truth)

    def _repr_html_(self) -> str:
        return report.as_html(self.variants, self.findings, self.differences, self.truth)


@dataclass
class Pair:
    """Two variants on the labelled rows. The first agrees at least as often as the second."""

    first: str
    second: str
    only_first: int  # The rows that it got right, and the second did not.
    only_second: int
    unanswered: int  # Of the rows that only the first got right, those the second did not answer.
    largest_lead: float
    p_value: float
    is_significant: bool = False


def compare(
    variants: Sequence[Variant], rows: Sequence[Json], truth: Truth, notes: Sequence[str] = ()
) -> Comparison:
    """Compare variants that each have one outcome for every row, in the rows' order."""
    known = known_labels(truth, rows)
    marks = {
        variant.name: [
            None if outcome.answer is None else agrees(outcome.answer, labels)
            for outcome, labels in zip(variant.outcomes, known, strict=True)
            if labels
        ]
        for variant in variants
    }
    pairs = _pairs(marks) if truth else []
    findings = [*_verdicts(pairs, marks), *_notes(variants), *notes]
    return Comparison(
        variants=[_figures(each, marks[each.name]) for each in variants],
        pairs=list(map(asdict, pairs)),
        findings=findings,
        differences=list(_differences(variants, rows, truth)),
        truth=truth,
    )


def _figures(variant: Variant, marks: Marks) -> Json:
    outcomes, right = variant.outcomes, marks.count(True)
    endings = Counter(each.ending for each in outcomes)
    low, high = wilson_interval(right, len(marks)) if marks else (None, None)
    return {
        "variant": variant.name,
        "run": variant.run,
        "rows": len(outcomes),
        "answered": endings["called"] + endings["reused"],
        "failed": endings["failed"],
        "degraded": endings["degraded"],
        "reused": endings["reused"],
        "labelled": len(marks),
        "agreed": right,
        "agreement": right / len(marks) if marks else None,
        "agreement_low": low,
        "agreement_high": high,
        "usd_per_1000": _usd_per_1000(outcomes),
        "latency_s": _median_latency(outcomes),
    }


def _usd_per_1000(outcomes: Sequence[Outcome]) -> float | None:
    """Divide all that was spent by the answers, so that failing early never looks cheap."""
    priced = [each for each in outcomes if each.nano_usd is not None]
    answers = sum(each.answer is not None for each in priced)
    spent = to_usd(sum(each.nano_usd or 0 for each in priced))
    return float(1000 * spent / answers) if answers else None


def _median_latency(outcomes: Sequence[Outcome]) -> float | None:
    """A row with no answer counts as slower than any other, so a timeout never looks quick."""
    times = [inf if each.answer is None else each.latency_ms for each in outcomes]
    middle = median([each for each in times if each is not None] or [inf])
    return None if middle == inf else middle / 1000


def _pairs(marks: dict[str, Marks]) -> list[Pair]:
    """Test every two variants, beginning with the pairs of the one that agrees most often."""
    pairs = []
    ranked = sorted(marks, key=lambda name: -marks[name].count(True))
    for first, second in combinations(ranked, 2):
        rows = Counter(zip(marks[first], marks[second], strict=True))
        unanswered = rows[True, None]
        wins, losses = rows[True, False] + unanswered, rows[False, True] + rows[None, True]
        lead = largest_lead(wins, losses, rows.total())
        pairs.append(Pair(first, second, wins, losses, unanswered, lead, mcnemar_p(wins, losses)))
    # The leader was picked after the fact, so the adjustment counts all pairs and not only its own.
    for pair, p_value in zip(pairs, holm([each.p_value for each in pairs]), strict=True):
        pair.p_value, pair.is_significant = p_value, p_value < SIGNIFICANCE
    return pairs


def _verdicts(pairs: Sequence[Pair], marks: dict[str, Marks]) -> Iterator[str]:
    if not pairs:
        yield "With no known labels (`truth`), nothing here says which variant is right more often."
    elif not any(True in each for each in marks.values()):
        yield "No answer agrees with its label. Check that both are written in the same way."
    else:
        yield from (_verdict(pair) for pair in pairs if pair.first == pairs[0].first)


def _verdict(pair: Pair) -> str:
    first, second = repr(pair.first), repr(pair.second)
    p_value = "p < 0.001" if pair.p_value < 0.001 else f"p = {pair.p_value:.3f}"
    evidence = (
        f"only {first} was right on {counted(pair.only_first, 'row')}, and only {second} on "
        f"{pair.only_second:,} (paired test, {p_value})"
    )
    if not pair.is_significant:
        return (
            f"The difference between {first} and {second} is within the noise: {evidence}. "
            f"{second} could still be up to {100 * pair.largest_lead:.1f} points behind; more "
            "labelled rows would narrow that."
        )
    verdict = f"{first} agrees more often than {second}, beyond the noise: {evidence}."
    if pair.unanswered:
        verdict += f" {second} gave no answer to {pair.unanswered:,} of those {pair.only_first:,}."
    return verdict


def _notes(variants: Sequence[Variant]) -> Iterator[str]:
    for note, applies in NOTES.items():
        counts = {each.name: sum(map(applies, each.outcomes)) for each in variants}
        if found := [f"{counted(n, 'row')} of {name!r}" for name, n in counts.items() if n]:
            yield f"{note}: {', '.join(found)}."


def _differences(variants: Sequence[Variant], rows: Sequence[Json], truth: Truth) -> Iterator[Json]:
    """Find the rows whose answers differ. With `truth`, only its properties count."""
    taken = {normalized(name) for name in {name for row in rows for name in row}}
    position_name = unused_name("row", "compared", taken)
    names = [unused_name(each.name, "variant", taken) for each in variants]
    for position, row in enumerate(rows):
        answers = [_compared_part(each.outcomes[position].answer, truth) for each in variants]
        if not all(_are_alike(answers[0], other) for other in answers[1:]):
            shown = dict(zip(names, map(_unwrapped, answers), strict=True))
            yield {position_name: position, **row, **shown}


def _compared_part(answer: Json | None, truth: Truth) -> Json | None:
    return {field: answer.get(field) for field in truth} if truth and answer is not None else answer


def _are_alike(one: Json | None, other: Json | None) -> bool:
    if one is None or other is None:
        return one is other
    return agrees(one, other) and agrees(other, one)


def _unwrapped(answer: Json | None) -> Any:
    return next(iter(answer.values())) if answer and len(answer) == 1 else answer
