"""A comparison as text for a terminal, and as HTML for a notebook."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

from rich.cells import cell_len

from sluiceway.formatting import brief_duration, counted, dollars, visible
from sluiceway.monitoring import charts
from sluiceway.runs import cells
from sluiceway.runs.comparing.labels import Truth
from sluiceway.schemas import Json

HEADINGS = ("Variant", "Answered", "Agreement", "95% interval", "Cost for 1,000", "Median latency")
ROWS_SHOWN, OWN_COLUMNS_SHOWN, CHARACTERS_SHOWN = 10, 3, 60

Lines = list[list[str]]  # A table, whose first line has the headings.


def as_text(
    variants: list[Json], findings: list[str], differences: list[Json], truth: Truth
) -> str:
    parts = [
        _aligned(_figures(variants)),
        map(visible, findings),
        [_caption(differences, variants), *_aligned(_examples(differences, variants, truth))],
    ]
    return "\n\n".join(filter(None, map("\n".join, parts)))


def as_html(
    variants: list[Json], findings: list[str], differences: list[Json], truth: Truth
) -> str:
    estimates = [
        charts.Estimate(
            each["variant"],
            _exact(each["usd_per_1000"]),
            *(each[name] for name in ("agreement", "agreement_low", "agreement_high")),
        )
        for each in variants
        if None not in (each["usd_per_1000"], each["agreement"])
    ]
    template = charts.environment(__package__).get_template("comparison.html")
    return template.render(
        figures=_figures(variants),
        chart=charts.scatter(estimates, dollars) if estimates else None,
        findings=findings,
        caption=_caption(differences, variants),
        examples=_examples(differences, variants, truth),
    )


def _figures(variants: list[Json]) -> Lines:
    """The variants stay in the order given, since sorting them would suggest a ranking."""
    lines = [list(HEADINGS)]
    for each in variants:
        cost, latency, is_labelled = each["usd_per_1000"], each["latency_s"], each["labelled"]
        lines.append(
            [
                visible(each["variant"]),
                f"{each['answered']:,} of {each['rows']:,}",
                f"{each['agreement']:.1%} of {each['labelled']:,}" if is_labelled else "-",
                f"{each['agreement_low']:.1%} to {each['agreement_high']:.1%}"
                if is_labelled
                else "-",
                "-" if cost is None else dollars(_exact(cost)),
                "-" if latency is None else brief_duration(latency),
            ]
        )
    return lines


def _caption(differences: list[Json], variants: list[Json]) -> str:
    found = f"They differ on {len(differences):,} of {counted(variants[0]['rows'], 'row')}"
    if len(differences) > ROWS_SHOWN:
        return f"{found}. The first {ROWS_SHOWN}:"
    return f"{found}{':' if differences else '.'}"


def _examples(differences: list[Json], variants: list[Json], truth: Truth) -> Lines:
    """The first rows that differ, with a few of their own columns, the labels and the answers."""
    if not differences:
        return []
    position, *names = differences[0]
    own, answers = names[: -len(variants)], names[-len(variants) :]
    labels = list(dict.fromkeys(truth.values()))
    others = [name for name in own if name not in labels]
    shown = [position, *others[:OWN_COLUMNS_SHOWN], *labels, *answers]
    rows = ([_brief(row.get(name)) for name in shown] for row in differences[:ROWS_SHOWN])
    return [list(map(_brief, shown)), *rows]


def _brief(cell: Any) -> str:
    if cells.is_empty(cell):
        return "-"
    text = "(binary)" if isinstance(cell, bytes) else " ".join(cells.as_text(cell).split())
    return visible(text if len(text) <= CHARACTERS_SHOWN else f"{text[: CHARACTERS_SHOWN - 3]}...")


def _aligned(lines: Sequence[Sequence[str]]) -> Iterable[str]:
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        padded = (text + " " * (n - cell_len(text)) for text, n in zip(line, widths, strict=True))
        yield "  ".join(padded).rstrip()


def _exact(usd: float) -> Decimal:
    return Decimal(repr(usd))
