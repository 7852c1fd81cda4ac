"""Reading and writing Excel workbooks, a row at a time. This needs the `tables` extra."""

import math
import re
import warnings
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain, islice
from typing import IO, Any, NamedTuple
from xml.parsers import expat
from zipfile import BadZipFile

from openpyxl import Workbook, load_workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.utils import range_boundaries

from sluiceway.errors import InvalidRequest
from sluiceway.formatting import counted
from sluiceway.runs.answers import AnswerTable
from sluiceway.runs.cells import as_text, as_variable, encodable, is_empty, normalized
from sluiceway.runs.rows import Wanted
from sluiceway.runs.tables import HEAD_LINES, Header, Records, Sheet, find_header, missing_columns

LONGEST_CELL = 32_767
DIGITS = 15  # Excel rounds a number that has more.
FIRST_YEAR = 1900  # Of Excel's calendar.
# openpyxl has no error of its own for a damaged file. Its XML parsers raise a SyntaxError.
ZIP_ERRORS, XML_ERRORS = (BadZipFile, zlib.error, EOFError), (SyntaxError, expat.ExpatError)
READ_ERRORS = (*ZIP_ERRORS, *XML_ERRORS, LookupError, TypeError, ValueError)
# Excel writes a character that XML cannot hold as _x000D_, and a literal "_x" as _x005F_x.
ESCAPED = re.compile(r"_x(00[01][0-9A-F]|005F|FFF[EF])_")
TO_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
ZERO_PADDED = re.compile(r"00+")


class Merge(NamedTuple):
    """A cell that is merged with others. The file has its value only in its first row."""

    position: int  # Of its column, from 0.
    first_row: int
    last_row: int


@contextmanager
def read_workbook(
    file: IO[bytes], sheet_name: str | None, wanted: Wanted
) -> Iterator[tuple[Sheet, list[str]]]:
    """Open the sheet that has the rows, and give it with any warning about that choice.

    A formula gives the value that the program which saved the file had worked out.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # About styles and the like.
        with _damage_explained():
            book = load_workbook(file, read_only=True, data_only=True, keep_links=False)
        with closing(book):
            candidates = _candidates(book, sheet_name)
            sheet = _choose_sheet(candidates, wanted)
            choice = f"has several sheets. Only {sheet.title!r} has the columns, and was read."
            yield _read_sheet(sheet, wanted), [choice] if len(candidates) > 1 else []


def _read_sheet(sheet: Any, wanted: Wanted) -> Sheet:
    merges = _merges(sheet)
    records = _filled_down(_records(sheet), merges)
    head = list(islice(records, HEAD_LINES))
    header = find_header(_headers(head), wanted, "row")
    header_end = _header_end(header, merges, wanted)
    rows = (
        (row, [*cells, *[None] * (len(header.columns) - len(cells))])
        for row, cells in chain(head, records)
        if row > header_end
    )
    return Sheet(header, rows, wanted, "row")


def _header_end(header: Header, merges: list[Merge], wanted: Wanted) -> int:
    """Return the header's last row, which is lower than its first if names are merged down.

    The names of the wanted columns decide, since a box of notes beside the table is a merged cell
    too. If they are only merged across, the header is as tall as the shortest cell beside them.
    """
    row = header.last_line
    names = set(map(normalized, wanted.columns("prompt") | wanted.columns("messages")))
    positions = {at for at, name in enumerate(header.columns) if normalized(name) in names}
    in_header = [merge for merge in merges if merge.first_row <= row <= merge.last_row]
    own_ends = [merge.last_row for merge in in_header if merge.position in positions]
    if not own_ends:
        return row
    if max(own_ends) > row:
        return max(own_ends)
    return min((merge.last_row for merge in in_header if merge.last_row > row), default=row)


def _candidates(book: Any, name: str | None) -> list[Any]:
    """List the sheet of this name, or with no name, each visible sheet that is not empty."""
    if name is None:
        found = [s for s in book.worksheets if s.sheet_state == "visible" and _has_content(s)]
        if not found:
            raise InvalidRequest("it is empty")
    else:
        found = [s for s in book.worksheets if s.title.strip().lower() == name.strip().lower()]
        if not found:
            raise InvalidRequest(f"it has no sheet {name!r}. {_ask_for_one(book.worksheets)}")
    return found


def _choose_sheet(sheets: list[Any], wanted: Wanted) -> Any:
    """Choose the only sheet, or the only one of several that has the wanted columns."""
    if len(sheets) == 1:
        return sheets[0]
    fitting = [sheet for sheet in sheets if _has_columns(sheet, wanted)]
    if len(fitting) == 1:
        return fitting[0]
    which = "have" if fitting else "all lack"
    raise InvalidRequest(
        f"it has several sheets that {which} the columns to read. {_ask_for_one(fitting or sheets)}"
    )


def _ask_for_one(sheets: list[Any]) -> str:
    return f"Give --sheet one of: {', '.join(repr(sheet.title) for sheet in sheets)}"


def _has_columns(sheet: Any, wanted: Wanted) -> bool:
    head = islice(_filled_down(_records(sheet), _merges(sheet)), HEAD_LINES)
    return any(not missing_columns(header.columns, wanted) for header in _headers(head))


def _headers(head: Records) -> Iterator[Header]:
    return (Header(list(map(as_text, cells)), row, row) for row, cells in head)


def _merges(sheet: Any) -> list[Merge]:
    """Find the merged cells, in the order of their first rows.

    A sheet lists them after its rows, and openpyxl reads them only if it holds the whole sheet in
    memory. So this makes a pass of its own over the sheet's XML.
    """
    merges = []

    def on_element(name: str, attributes: dict[str, str]) -> None:
        if name.endswith(" mergeCell"):
            column, first_row, _, last_row = range_boundaries(attributes["ref"])
            if column and first_row and last_row:
                merges.append(Merge(column - 1, first_row, last_row))

    parser = expat.ParserCreate(namespace_separator=" ")
    parser.StartElementHandler = on_element
    with _damage_explained(), sheet._get_source() as xml:
        parser.ParseFile(xml)
    return sorted(merges, key=lambda merge: merge.first_row)


def _filled_down(records: Records, merges: list[Merge]) -> Iterator[tuple[int, Sequence[Any]]]:
    """Give a merged cell's value to each row that it covers, as a person reads the sheet.

    A row with no value of its own stays blank, since it only makes the row above it taller.
    """
    to_come = deque(merges)
    values: dict[Merge, Any] = {}  # Of the merged cells that reach down to the present row.
    for row, cells in records:
        if values := {merge: value for merge, value in values.items() if merge.last_row >= row}:
            covered = {merge.position: value for merge, value in values.items()}
            own = {at: cell for at, cell in enumerate(cells) if at not in covered}
            whole = {} if all(map(is_empty, own.values())) else own | covered
            cells = [whole.get(at) for at in range(max(whole, default=-1) + 1)]
        while to_come and to_come[0].first_row == row:
            merge = to_come.popleft()
            values[merge] = cells[merge.position] if merge.position < len(cells) else None
        yield row, cells


def _has_content(sheet: Any) -> bool:
    return any(not all(map(is_empty, cells)) for _, cells in _records(sheet))


def _records(sheet: Any) -> Records:
    sheet.reset_dimensions()  # Some programs state a wrong size, which would hide rows.
    with _damage_explained():
        for number, row in enumerate(sheet.iter_rows(), 1):
            yield number, list(map(_value, row))


def _value(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, str):
        return ESCAPED.sub(lambda found: chr(int(found[1], 16)), value)
    if isinstance(value, float):
        value = float(f"{value:.{DIGITS}g}")  # As Excel shows it: 0.3, not 0.30000000000000004.
        value = int(Decimal(repr(value))) if value.is_integer() else value
    if type(value) is int and ZERO_PADDED.fullmatch(cell.number_format):
        return f"{value:0{len(cell.number_format)}}"  # An id or a postcode, shown as 00123.
    return None if value is None else as_variable(value)


@contextmanager
def _damage_explained() -> Iterator[None]:
    try:
        yield
    except READ_ERRORS as error:
        raise InvalidRequest(f"it cannot be read as an .xlsx workbook: {error}") from None


def write_workbook(file: IO[bytes], table: AnswerTable) -> list[str]:
    """Write the table as one sheet, and return a warning if any text had to be cut."""
    book, cut = Workbook(write_only=True), 0
    sheet = book.create_sheet("Answers")
    sheet.freeze_panes = "A2"
    for values in chain([[column.name for column in table.columns]], table):
        cells = list(map(_storable, values))
        for at, text in enumerate(cells):
            if isinstance(text, str):
                cut += len(text) > LONGEST_CELL
                cells[at] = WriteOnlyCell(sheet, text[:LONGEST_CELL])
                cells[at].data_type = "s"  # Never a formula or an error, whatever it begins with.
        sheet.append(cells)
    book.save(file)
    advice = "Write the same run to another format for the whole text."
    return [f"{counted(cut, 'cell')} had to be cut to Excel's limit. {advice}"] if cut else []


def _storable(value: Any) -> Any:
    """Return what Excel can hold exactly as it is, and anything else as text."""
    if is_empty(value) and not isinstance(value, str):
        return None
    if isinstance(value, date) and value.year < FIRST_YEAR:
        is_exact = False
    elif isinstance(value, datetime | time):
        is_exact = value.tzinfo is None
    elif isinstance(value, int | Decimal):
        is_exact = len(Decimal(value).as_tuple().digits) <= DIGITS
    else:
        is_exact = isinstance(value, date | timedelta) or (
            isinstance(value, float) and math.isfinite(value)
        )
    if is_exact:
        return value
    return TO_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", encodable(as_text(value)))
