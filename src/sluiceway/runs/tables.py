"""Reading tables: finding the header, and turning each row's cells into request fields.

CSV and TSV are read here. Workbooks, Parquet and frames supply their rows to the same classes.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from sluiceway.errors import InvalidRequest
from sluiceway.runs.cells import as_text, is_empty, normalized
from sluiceway.runs.prompts import is_conversation, messages_of, prompt_text, template_value
from sluiceway.runs.rows import BadLine, Entry, Layout, Wanted
from sluiceway.runs.text import BOM, LONGEST_LINE, UnreadableLine

DELIMITERS = ",;\t|"
HEAD_LINES = 50  # How far down the header may be.
QUOTING = 'put the whole cell in quotes, and write each " inside it as ""'

# Beside a `prompt` column these are request fields. With a template every column is only data,
# since an export's `priority` or `account` has a meaning of its own.
TEXT_FIELDS = ("prompt", "system")
NAME_FIELDS = ("key", "priority", "route", "account", "entity", "prompt_version")
NUMBER_FIELDS = ("max_tokens", "temperature")
THOUSANDS = re.compile(r"\d+[.,]\d{3}")

Records = Iterable[tuple[int, Sequence[Any]]]  # Each row's number and cells.


class Table:
    """Rows of cells under named columns."""

    def __init__(self, layout: Layout, records: Records, wanted: Wanted) -> None:
        self.layout, self._records, self._key_column = layout, records, wanted.key_column
        self._is_data = wanted.is_data
        present = set(map(normalized, layout.columns))
        prompt = "messages" if "messages" in present and "prompt" not in present else "prompt"
        _require(layout.columns, wanted, "It has")
        self._variables = self._locate({name: name for name in wanted.variables})
        self._attached = self._locate({name: name for name in wanted.attach})
        names = () if wanted.is_data else (prompt, *TEXT_FIELDS, *NAME_FIELDS, *NUMBER_FIELDS)
        key = {"key": wanted.key_column} if wanted.key_column else {}
        self._fields = self._locate({name: name for name in names} | key)
        layout.request_fields = {
            layout.columns[at] for name, at in self._fields.items() if name not in key
        }

    def __iter__(self) -> Iterator[Entry | BadLine]:
        for line, cells in self._records:
            try:
                yield self._entry(line, cells)
            except InvalidRequest as error:
                yield BadLine(line, str(error))

    def warnings(self) -> list[str]:
        return []

    def used_positions(self) -> set[int]:
        return {*self._fields.values(), *self._variables.values(), *self._attached.values()}

    def _locate(self, columns: dict[str, str]) -> dict[str, int]:
        """Find the position of each of these columns that the table has."""
        positions = {}
        for name, column in columns.items():
            found = [c for c in self.layout.columns if normalized(c) == normalized(column)]
            if len(found) > 1:
                both = " and ".join(map(repr, found))
                raise InvalidRequest(f"the columns {both} could both be {column!r}: rename one")
            if found:
                positions[name] = self.layout.columns.index(found[0])
        return positions

    def _entry(self, line: int, cells: Sequence[Any]) -> Entry:
        given = {name: cells[at] for name, at in self._fields.items() if not is_empty(cells[at])}
        if is_conversation(given.get("prompt")):
            given["messages"] = given.pop("prompt")
        fields = {name: _field(name, cell) for name, cell in given.items()}
        if self._key_column and "key" not in fields:
            raise InvalidRequest(f"its key, in the column {self._key_column!r}, is empty")
        if self._is_data:
            fields["variables"] = {
                name: template_value(name, cells[at]) for name, at in self._variables.items()
            }
        elif "prompt" not in fields and "messages" not in fields:
            raise InvalidRequest("its prompt is empty")
        return Entry(line, fields, cells, {name: cells[at] for name, at in self._attached.items()})


@dataclass(frozen=True)
class Header:
    """A row near the top of a sheet, which may turn out to be its header."""

    columns: list[str]
    first_line: int
    last_line: int
    delimiter: str = ","


class Sheet(Table):
    """A table that a person laid out, which may have a title, blank rows and ragged ends."""

    def __init__(self, header: Header, records: Records, wanted: Wanted, unit: str) -> None:
        self._header_line = header.first_line
        self._first_short_line: int | None = None
        filled = (record for record in records if not all(map(is_empty, record[1])))
        super().__init__(Layout(header.columns, header.delimiter, unit), filled, wanted)

    def warnings(self) -> list[str]:
        warnings, unit = [], self.layout.unit
        if (line := self._header_line) > 1:
            warnings.append(f"The header is on {unit} {line}; what stands above it was skipped.")
        if short := self._first_short_line:
            warnings.append(f"Line {short} is the first with cells missing; they count as empty.")
        return warnings

    def _entry(self, line: int, cells: Sequence[Any]) -> Entry:
        columns, width = self.layout.columns, len(self.layout.columns)
        if len(cells) > width and not all(map(is_empty, cells[width:])):
            quote = f"put a cell that holds {self.layout.delimiter!r} in quotes"
            advice = quote if self.layout.unit == "line" else "give each column a name"
            raise InvalidRequest(f"it has {len(cells)} cells and the header {width}: {advice}")
        # Files that were joined have a byte order mark each.
        if str(cells[0]).removeprefix(BOM) == columns[0] and list(cells[1:width]) == columns[1:]:
            raise InvalidRequest("it repeats the header: remove it")
        if len(cells) < width:
            if lacking := [name for name, at in self._variables.items() if at >= len(cells)]:
                raise InvalidRequest(f"it ends before the column {min(lacking)!r}")
            self._first_short_line = self._first_short_line or line
        if len(cells) != width:
            cells = [*cells[:width], *[""] * (width - len(cells))]
        return super()._entry(line, cells)


def find_header(candidates: Iterable[Header], wanted: Wanted, unit: str) -> Header:
    """Choose the first row that has every wanted column. Anything above it is taken for a title."""
    headers = []
    for header in candidates:
        while header.columns and is_empty(header.columns[-1]):
            header.columns.pop()
        if header.columns:
            headers.append(header)
    if not headers:
        raise InvalidRequest("it is empty")
    best = min(
        headers,
        key=lambda h: (len(missing_columns(h.columns, wanted)), h.first_line, -len(h.columns)),
    )
    _require(best.columns, wanted, f"{unit.capitalize()} {best.first_line} has")
    counts = Counter(name.strip().casefold() for name in best.columns if name.strip())
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise InvalidRequest(f"{unit} {best.first_line}: two columns are named {repeated[0]!r}")
    return best


def csv_sheet(lines: Iterator[str], usual_delimiter: str, wanted: Wanted) -> Sheet:
    csv.field_size_limit(LONGEST_LINE)  # The module has one limit for the whole process.
    head = list(islice(lines, HEAD_LINES))
    delimiters = dict.fromkeys(usual_delimiter + DELIMITERS)
    header = find_header((h for each in delimiters for h in _headers(head, each)), wanted, "line")
    records = _csv_records(chain(head[header.last_line :], lines), header)
    return Sheet(header, records, wanted, "line")


def _headers(head: Sequence[str], delimiter: str) -> Iterator[Header]:
    reader, line = csv.reader(head, delimiter=delimiter), 1
    with suppress(csv.Error):
        for cells in reader:
            yield Header(cells, line, reader.line_num, delimiter)
            line = reader.line_num + 1


def _csv_records(lines: Iterable[str], header: Header) -> Records:
    # A file typed by hand may have a space after each delimiter.
    is_padded = len(header.columns) > 1 and all(n.startswith(" ") for n in header.columns[1:])
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=is_padded, strict=True)
    line = header.last_line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.last_line + reader.line_num + 1
    except csv.Error as error:
        # After a stray quote there is no telling where the next row begins.
        raise UnreadableLine(line, f"a quote is out of place ({error}): {QUOTING}") from None


def missing_columns(columns: Sequence[str], wanted: Wanted) -> list[str]:
    present = set(map(normalized, columns))
    names = wanted.columns("messages" if "messages" in present else "prompt")
    return sorted(name for name in names if normalized(name) not in present)


def _require(columns: Sequence[str], wanted: Wanted, it_has: str) -> None:
    if missing := missing_columns(columns, wanted):
        advice = "; name the prompts' column so, or give --prompt" if "prompt" in missing else ""
        found = ", ".join(repr(name[:40]) for name in columns[:20])
        raise InvalidRequest(
            f"it has no column {', '.join(map(repr, missing))}{advice}. {it_has}: {found}"
        )


def _field(name: str, cell: Any) -> Any:
    if name == "messages":
        return messages_of(cell)
    if name in TEXT_FIELDS:
        return prompt_text(name, cell)
    text = as_text(cell)
    if name in NAME_FIELDS:
        return text.strip().lower() if name == "priority" else text.strip()
    if name == "max_tokens" and THOUSANDS.fullmatch(text.strip()):
        raise InvalidRequest(f"max_tokens: {text!r} can be read two ways: write only digits")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise InvalidRequest(f"{name}: {text[:40]!r} is not a plain number") from None
