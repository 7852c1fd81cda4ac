"""Opening an input file, and choosing the reader for its format."""

import gzip
import re
import shutil
import sys
import zlib
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO, TextIO, cast

from sluiceway.config import Settings
from sluiceway.errors import InvalidRequest
from sluiceway.extras import require_extra
from sluiceway.runs.checking import Checker
from sluiceway.runs.documents import Documents, names_documents
from sluiceway.runs.objects import JsonArray, Objects, json_lines
from sluiceway.runs.options import RunOptions
from sluiceway.runs.rows import Source, Spool, Wanted
from sluiceway.runs.tables import csv_sheet
from sluiceway.runs.text import ASK_FOR_ENCODING, BOM, lines_of, open_text

STANDARD_STREAM = Path("-")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
PROSE_SUFFIXES = (".txt", ".md")
NOT_A_DOCUMENT = "It was read as rows. For a document, give its folder or a glob in quotes."
OTHER_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers")
DELIMITER_BY_SUFFIX = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
# How a file of each format begins. The last is an .xls file, or an .xlsx with a password.
GZIP, PARQUET, ZIP, ARROW, OLE = b"\x1f\x8b", b"PAR1\x15", b"PK\x03\x04", b"ARROW1", b"\xd0\xcf\x11"


def read_file(
    path: Path, settings: Settings, options: RunOptions, output: Path | None = None
) -> Spool:
    """Read and check a file, documents, or standard input for `-`. Close the result.

    The `output` is no document, even if it is in their folder.
    """
    checker = Checker(settings, options)
    name = "standard input" if path == STANDARD_STREAM else path
    try:
        if path != STANDARD_STREAM and names_documents(path):
            return checker.check(Documents(path, checker.wanted, settings, options, output))
        with ExitStack() as files:
            source, warnings = _source(path, files, settings, options, checker.wanted)
            spool = checker.check(source)
    except InvalidRequest as error:
        may_be_document = path.suffix.lower() in PROSE_SUFFIXES and path.is_file()
        advice = f"\n{NOT_A_DOCUMENT}" if may_be_document else ""
        raise InvalidRequest(f"{name}: {error}{advice}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InvalidRequest(f"{name}: it is damaged or cut short: {error}") from None
    except OSError as error:
        raise InvalidRequest(f"Cannot read {name}: {error.strerror or error}") from None
    spool.warnings[:0] = (f"{name} {warning}" for warning in warnings)
    return spool


def _source(
    path: Path, files: ExitStack, settings: Settings, options: RunOptions, wanted: Wanted
) -> tuple[Source, list[str]]:
    """Open the reader for the file's format, and return it with any warnings.

    A binary format is known by its first bytes, since standard input has no name.
    """
    file = _seekable(path, files)
    if _opening(file).startswith(GZIP):
        file = cast(BinaryIO, files.enter_context(gzip.GzipFile(fileobj=file, mode="rb")))
    opening, suffix = _opening(file), Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in OTHER_WORKBOOKS or opening.startswith(OLE):
        raise InvalidRequest("save this workbook as .xlsx with no password, or as CSV UTF-8")
    if opening.startswith(ARROW):
        raise InvalidRequest("it is an Arrow file: save it as Parquet")
    if opening.startswith(ZIP) or suffix in (".xlsx", ".xlsm"):
        require_extra("tables")
        from sluiceway.runs.workbooks import read_workbook

        return files.enter_context(read_workbook(file, options.sheet, wanted))
    if options.sheet is not None:
        raise InvalidRequest("--sheet is for a workbook, and this is not one")
    if opening.startswith(PARQUET) or suffix == ".parquet":
        require_extra("tables")
        from sluiceway.runs.parquet import read_parquet

        return read_parquet(file, wanted), []
    text = files.enter_context(open_text(file, options.encoding))
    is_guess = text.encoding == "cp1252" and not options.encoding
    warnings = ["is not UTF-8 and was read as Windows-1252."] if is_guess else []
    return _text_source(text, suffix, settings, wanted), warnings


def _text_source(text: TextIO, suffix: str, settings: Settings, wanted: Wanted) -> Source:
    try:
        opening = text.read(4096).removeprefix(BOM).strip()
    except UnicodeError:  # Reading it line by line will say where.
        opening = ""
    text.seek(0)
    if "\0" in opening[:2]:
        raise InvalidRequest(f"it looks like UTF-16 with no mark: {ASK_FOR_ENCODING}")
    looks_like_json = suffix not in DELIMITER_BY_SUFFIX and re.match(r"\{|\[\s*[]{]", opening)
    if suffix not in JSON_SUFFIXES and not looks_like_json:
        return csv_sheet(lines_of(text), DELIMITER_BY_SUFFIX.get(suffix, "\t"), wanted)
    if opening.startswith("["):
        return Objects(JsonArray(text), "item", wanted, settings)
    return Objects(json_lines(lines_of(text)), "line", wanted, settings)


def _seekable(path: Path, files: ExitStack) -> BinaryIO:
    """Open the file. A pipe is copied first, since its start is read more than once."""
    is_stdin = path == STANDARD_STREAM
    file = sys.stdin.buffer if is_stdin else files.enter_context(path.open("rb"))
    if not is_stdin and path.is_file():
        return file
    copy = files.enter_context(TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(file, copy)
    return copy


def _opening(file: BinaryIO) -> bytes:
    file.seek(0)
    opening = file.read(8)
    file.seek(0)
    return opening
