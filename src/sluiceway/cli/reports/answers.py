"""A run's first answers as a short table, for a person at a terminal."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from sluiceway.cli.reports.terminal import say
from sluiceway.errors import JobFailed
from sluiceway.queue.finished import JobResult
from sluiceway.runs.answers import Results
from sluiceway.runs.cells import as_text
from sluiceway.runs.progress import plain
from sluiceway.runs.rows import Layout, Row

LINES = 30  # With the summary, the table then fits a screen of 45 lines.
MOST_CHARACTERS = 10_000  # More than those lines can show, so a huge cell is cut early.
GAP = 2  # The spaces between two columns.


def print_answers(layout: Layout, results: Results) -> None:
    """Print the first results, and count the others. A few rows get several lines each."""
    results = iter(results)
    shown = [
        (_input(layout, row), _answer(outcome), _source(outcome))
        for row, outcome in islice(results, LINES)
    ]
    others = sum(1 for _ in results)
    if not shown:
        return
    console, lines_each = Console(highlight=False), LINES // len(shown)
    widths = _widths(shown, console.width)
    table = Table("Input", "Answer", "Source", box=None, pad_edge=False)
    for cells in shown:
        fitted = zip(cells, widths, strict=True)
        table.add_row(*(_fit(console, cell, width, lines_each) for cell, width in fitted))
    console.print(table)
    if others:
        say(f"… and {others:,} more")


def _input(layout: Layout, row: Row) -> Text:
    """Return the row's cells, since a template's prompts all begin alike, or else its prompt."""
    if layout.shows_request or not row.cells:
        cells: Sequence[Any] = row.request.texts or [row.request.messages[-1].get("content")]
    else:
        cells = row.cells
    texts = (as_text(cell) for cell in cells if not isinstance(cell, bytes))
    return _one_line(", ".join(filter(None, texts)))


def _answer(outcome: JobResult) -> Text:
    if isinstance(outcome, JobFailed):
        return _one_line(str(outcome), "red")
    return _one_line(as_text(outcome.vectors or outcome.text or outcome.tool_calls or None))


def _source(outcome: JobResult) -> Text:
    if isinstance(outcome, JobFailed):
        return plain("failed", "red")
    flaws = ["degraded"] * outcome.degraded + ["cut off"] * (outcome.finish_reason == "length")
    return plain(", ".join([outcome.source, *flaws]), "yellow" if flaws else "dim")


def _one_line(text: str, style: str = "") -> Text:
    return plain(" ".join(text[:MOST_CHARACTERS].split()), style)


def _widths(rows: list[tuple[Text, Text, Text]], screen: int) -> tuple[int, int, int]:
    """Share the screen's width. The input gets two fifths, and more if the answers are short."""
    inputs, answers, sources = (
        max(len("Answer"), *(cell.cell_len for cell in column))
        for column in zip(*rows, strict=True)
    )
    room = max(screen - sources - 2 * GAP, 10)
    inputs = min(inputs, max(room * 2 // 5, room - answers))
    return inputs, room - inputs, sources


def _fit(console: Console, cell: Text, width: int, most_lines: int) -> Text:
    """Wrap a cell to at most that many lines. An ellipsis marks where it was cut."""
    lines = list(cell.wrap(console, width, overflow="fold"))
    if len(lines) > most_lines:
        rest = Text().join(lines[most_lines - 1 :])
        rest.truncate(width, overflow="ellipsis")
        lines[most_lines - 1 :] = [rest]
    return Text("\n").join(lines)
