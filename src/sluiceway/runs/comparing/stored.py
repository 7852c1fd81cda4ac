"""Comparing runs that have ended, from the database alone."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from sluiceway.errors import InvalidRequest
from sluiceway.formatting import counted
from sluiceway.runs.cells import as_text
from sluiceway.runs.comparing.comparison import Comparison, compare
from sluiceway.runs.comparing.labels import Truth, check_properties, checked_truth
from sluiceway.runs.comparing.variants import Costs, Outcome, Variant
from sluiceway.runs.results import StoredResults
from sluiceway.runs.rows import digest
from sluiceway.schemas import Json
from sluiceway.sql.database import Database


class EndedRow(NamedTuple):
    key: str | None
    cells: Json
    outcome: Outcome


class EndedRun:
    def __init__(self, db: Database, name: str) -> None:
        stored, costs = StoredResults(db, name), Costs(db, name)
        self.name, self.layout = name, stored.layout
        if self.layout.has_vectors:
            raise InvalidRequest(f"The run {name!r} has vectors, and only answers can be compared")
        self.rows: list[EndedRow] = []
        for row, result in stored:
            outcome = costs.outcome(result)
            if row.sample == 1:  # A row's samples are not independent rows.
                self.rows.append(EndedRow(row.key, self.layout.record(row), outcome))
        self.repaired = costs.other_failures()
        if stored.unfinished:  # Leaving out the slow rows would flatter the run.
            raise InvalidRequest(
                f"The run {name!r} has {counted(stored.unfinished, 'row')} yet to end. Compare it "
                "once it has ended."
            )

    def variant(self, rows: Sequence[EndedRow]) -> Variant:
        """Return the outcomes of these rows, each with its share of the repaired jobs' cost."""
        share = sum(self.repaired) // len(self.rows)
        outcomes = [
            each if each.nano_usd is None else each._replace(nano_usd=each.nano_usd + share)
            for _, _, each in rows
        ]
        return Variant(self.name, self.name, outcomes)

    def by_identity(self, columns: Sequence[str] | None) -> dict[Hashable, EndedRow]:
        """Name each row by these cells, or with None by its key. Equal rows are then numbered."""
        rows: dict[Hashable, EndedRow] = {}
        seen: Counter[Hashable] = Counter()
        for row in self.rows:
            cells = (as_text(row.cells.get(column)) for column in columns or ())
            name = row.key if columns is None else digest(*cells)
            seen[name] += 1
            rows[name, seen[name]] = row
        return rows


def compare_runs(db: Database, names: Sequence[str], truth: Truth) -> Comparison:
    """Compare the rows that all these runs have. A later run's labels replace an earlier one's."""
    if len(names) < 2 or len(set(names)) < len(names):
        raise InvalidRequest("Name two or more different runs")
    runs = [EndedRun(db, name) for name in names]
    truth = checked_truth(truth, list({c: None for run in runs for c in run.layout.columns}))
    for run in runs:
        check_properties(truth, run.name, run.layout.data_fields)

    has_keys = all(row.key for run in runs for row in run.rows)
    columns = None if has_keys else _identifying_columns(runs, truth)
    tables = [run.by_identity(columns) for run in runs]
    shared = [name for name in tables[0] if all(name in table for table in tables)]
    if not shared:
        known_by = "its key" if has_keys else "its cells, or by its key if it has one in every run"
        raise InvalidRequest(f"These runs have no row in common. A row is known by {known_by}.")

    notes = [
        f"Left out: {counted(len(run.rows) - len(shared), 'row')} of {run.name!r} that another run "
        "does not have."
        for run in runs
        if len(run.rows) > len(shared)
    ]
    notes += [
        f"The cost of {run.name!r} includes {counted(len(run.repaired), 'failed job')} of an "
        "earlier prompt or input."
        for run in runs
        if run.repaired
    ]
    if columns == []:
        notes.append("The rows have no keys and no columns in common, so their order paired them.")
    variants = [
        run.variant([table[name] for name in shared])
        for run, table in zip(runs, tables, strict=True)
    ]
    records = [_record([table[name] for table in tables], has_keys) for name in shared]
    return compare(variants, records, truth, notes)


def _identifying_columns(runs: Sequence[EndedRun], truth: Truth) -> list[str]:
    """The columns that every run has, less those that may differ: the prompts and the labels."""
    data = (set(run.layout.columns) - run.layout.request_fields for run in runs)
    return sorted(set.intersection(*data) - set(truth.values()))


def _record(rows: Sequence[EndedRow], has_keys: bool) -> Json:
    cells = {name: cell for row in rows for name, cell in row.cells.items()}
    return cells or ({"key": rows[0].key} if has_keys else {})
