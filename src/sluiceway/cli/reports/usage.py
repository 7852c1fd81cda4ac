"""Usage for a terminal, a spreadsheet or a program. `by` goes with groups, not with one `Usage`."""

import csv
import io
import json
from collections.abc import Mapping

from rich import box
from rich.table import Table
from rich.text import Text

from sluiceway.cli.reports import figures
from sluiceway.cli.reports.figures import HEADINGS, Groups
from sluiceway.cli.spreadsheet import as_text
from sluiceway.schemas import Grouping, Json, Usage


def usage_table(usage: Usage | Groups, by: Grouping | None = None) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    if isinstance(usage, Mapping):
        table.add_column(figures.heading(by), overflow="fold", min_width=8)
    for heading in HEADINGS.values():
        table.add_column(heading, justify="right", no_wrap=True)
    if isinstance(usage, Usage):
        table.add_row(*figures.columns([usage])[0])
        return table
    groups = dict(figures.ordered(usage, by))
    *lines, totals = figures.columns([*groups.values(), figures.total(groups.values())])
    for name, line in zip(groups, lines, strict=True):
        table.add_row(Text(figures.label(name)), *line)  # As `Text`, a name is never markup.
    table.add_row("Total", *totals, style="bold")
    return table


def usage_csv(usage: Usage | Groups, by: Grouping | None = None) -> str:
    """There is no line of totals, which would double the sum of a column."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    if isinstance(usage, Usage):
        writer.writerows([HEADINGS, _exact(usage).values()])
    else:
        writer.writerow([by, *HEADINGS])
        for name, group in figures.ordered(usage, by):
            writer.writerow([as_text(figures.visible(name or "")), *_exact(group).values()])
    return text.getvalue()


def usage_json(usage: Usage | Groups, by: Grouping | None = None) -> str:
    """One object, or a list with one for each group. Money is an exact decimal string."""
    if isinstance(usage, Usage):
        return json.dumps(_exact(usage), indent=2)
    groups = [{by or "name": name, **_exact(group)} for name, group in figures.ordered(usage, by)]
    return json.dumps(groups, indent=2)


def _exact(usage: Usage) -> Json:
    figures_by_name = usage.model_dump(mode="json")
    return {name: figures_by_name[name] for name in HEADINGS}
