"""Writing a run's results, one for each row, to standard output or a file."""

import csv
import io
import json
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, Literal, TextIO

from sluiceway.errors import InvalidRequest, JobFailed, SluicewayError
from sluiceway.extras import require_extra
from sluiceway.formatting import UNPRINTABLE, escape_formula, visible
from sluiceway.queue.finished import JobResult
from sluiceway.runs import openai_batch
from sluiceway.runs.answers import AnswerTable, Results, answer_table
from sluiceway.runs.cells import as_text, normalized, to_json
from sluiceway.runs.columns import VECTOR_STATUS, replaced_columns, unused_name
from sluiceway.runs.reading import OTHER_WORKBOOKS, STANDARD_STREAM
from sluiceway.runs.rows import Layout, state_of
from sluiceway.schemas import Json, Reply

OutputFormat = Literal["jsonl", "openai", "csv", "tsv", "parquet", "xlsx"]
FORMAT_BY_SUFFIX: dict[str, OutputFormat] = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".xlsx": "xlsx",
}
JSON_FORMATS = ("jsonl", "openai")
BINARY_FORMATS = ("parquet", "xlsx")
OTHER_FORMATS = (
    *OTHER_WORKBOOKS,
    *(".xlsm", ".gz", ".bz2", ".xz", ".zst", ".zip", ".tar", ".arrow", ".feather"),
    *(".orc", ".avro", ".h5", ".npy", ".npz", ".pkl", ".pickle", ".db", ".sqlite", ".duckdb"),
    *(".dta", ".sav", ".rds", ".xml", ".yaml", ".yml", ".toml", ".html", ".md", ".pdf", ".docx"),
)
WORKBOOK_ROWS = 1_048_575  # Under the header.
NEGATIVE_NUMBER = re.compile(r"-[0-9][0-9.,]*")


class Output:
    """A file, or standard output. Create it before the run, so a bad path is refused early."""

    def __init__(
        self,
        path: Path | None,
        format: OutputFormat | None = None,
        *,
        inputs: Iterable[Path | None] = (),
    ) -> None:
        self.path = None if path == STANDARD_STREAM else path
        suffix = self.path.suffix.lower() if self.path else ""
        named = FORMAT_BY_SUFFIX.get(suffix)
        self.format = format or named or "jsonl"
        if suffix in OTHER_FORMATS:
            endings = ", ".join([".jsonl", *FORMAT_BY_SUFFIX])
            raise InvalidRequest(f"Cannot write {path}: give it one of the endings {endings}")
        if named and named != self.format and {named, self.format} & {*BINARY_FORMATS}:
            raise InvalidRequest(f"Cannot write {path} as {self.format}: its ending says otherwise")
        if self.path:
            check_destination(self.path, filter(None, inputs))
        elif self.format in BINARY_FORMATS:
            raise InvalidRequest(f"--format {self.format} needs a file: name one with -o")
        if self.format in BINARY_FORMATS:
            require_extra("tables")

    def check(self, layout: Layout, rows: int = 0) -> None:
        """Refuse results that this format cannot hold."""
        if (self.format == "xlsx" and layout.has_vectors) or (
            self.format == "openai" and layout.embeds
        ):
            raise InvalidRequest(
                f"{self.format} cannot hold these vectors: write .parquet or .jsonl"
            )
        if self.format == "xlsx" and rows > WORKBOOK_ROWS:
            raise InvalidRequest(f"A workbook holds {WORKBOOK_ROWS:,} rows: write .parquet or .csv")
        if self.format not in JSON_FORMATS:
            replaced_columns(layout)  # Refuses a column of the user's own with an answer's name.

    def write(self, layout: Layout, results: Results) -> list[str]:
        """Return any warnings. If `results` raises, an existing file stays as it was."""
        self.check(layout)
        if self.format in JSON_FORMATS:
            lines = _openai_lines if self.format == "openai" else _json_lines
            with _open_text(self.path, "utf-8") as text:
                encode = _to_visible_json if text.isatty() else to_json
                text.writelines(encode(line) + "\n" for line in lines(layout, results))
            return []
        with answer_table(layout, results) as table:
            self.check(layout, len(table))
            return self._write_table(table)

    def _write_table(self, table: AnswerTable) -> list[str]:
        if self.format == "xlsx":
            from sluiceway.runs.workbooks import write_workbook

            with _open_bytes(self.path) as file:
                return write_workbook(file, table)
        if self.format == "parquet":
            from sluiceway.runs.parquet import write_parquet

            with _open_bytes(self.path) as file:
                write_parquet(file, table)
        else:
            comma = ";" if table.layout.delimiter == ";" else ","
            # Without a byte order mark, Excel reads UTF-8 as the machine's own code page.
            with _open_text(self.path, "utf-8-sig" if self.path else "utf-8") as text:
                _write_csv(text, table, "\t" if self.format == "tsv" else comma)
        return []


def _json_lines(layout: Layout, results: Results) -> Iterator[Json]:
    """Every line has the same members, so that the file loads as a table."""
    reply = [name for name in Reply.model_fields if name not in ("embedding", "original")]
    reply += ["vectors", "refused"] * layout.has_vectors
    own = ["key", *["sample"] * layout.has_samples, "state", *reply, "error"]
    if layout.embeds:
        own = ["text" if layout.shows_request else "key", "vector", *VECTOR_STATUS]
    taken = set(map(normalized, own))
    carried = {
        at: unused_name(name.strip() or f"column_{at + 1}", "input", taken)
        for at, name in enumerate(layout.columns)
        if name not in layout.request_fields
    }
    for row, outcome in results:
        line = dict.fromkeys(own) | _reply_members(outcome)
        line |= {"key": row.key} | ({"sample": row.sample} if layout.has_samples else {})
        if layout.embeds:
            line |= {"text": row.request.texts[0], "vector": (line.get("vectors") or [None])[0]}
            line = {name: line[name] for name in own}
        cells = dict(enumerate(row.cells))
        yield line | {name: cells.get(at) for at, name in carried.items()}


def _reply_members(outcome: JobResult) -> Json:
    if isinstance(outcome, JobFailed):
        error = {"kind": outcome.kind, "message": outcome.message}
        members: Json = {"job_id": outcome.job_id, "provider": outcome.provider, "error": error}
    else:
        members = outcome.as_result()
    return members | {"state": state_of(outcome)}


def _openai_lines(layout: Layout, results: Results) -> Iterator[Json]:
    for row, outcome in results:
        line = openai_batch.output_line(row, outcome)
        yield line | {"sample": row.sample} if layout.has_samples else line


def _to_visible_json(line: Json) -> str:
    """Also escape the characters that JSON allows but a terminal would obey. No value changes."""
    return UNPRINTABLE.sub(lambda found: json.dumps(found[0])[1:-1], to_json(line))


def _write_csv(file: TextIO, table: AnswerTable, delimiter: str) -> None:
    writer = csv.writer(file, delimiter=delimiter)
    shown = visible if file.isatty() else str  # A terminal would obey control codes.
    writer.writerow(shown(escape_formula(column.name)) for column in table.columns)
    point = "," if delimiter == ";" else "."  # Where Excel saves semicolons, it reads 0,5.
    for values in table:
        cells = zip(table.columns, values, strict=True)
        writer.writerow(shown(_csv_cell(value, point, column.is_input)) for column, value in cells)


def _csv_cell(value: Any, point: str, is_input: bool) -> str:
    text = as_text(value)
    if isinstance(value, int | float | Decimal):
        return text.replace(".", point)
    # The user's own negative numbers stay numbers.
    return text if is_input and NEGATIVE_NUMBER.fullmatch(text) else escape_formula(text)


def check_destination(path: Path, inputs: Iterable[Path]) -> None:
    try:
        if path.is_dir():
            raise InvalidRequest(f"Cannot write {path}: it is a folder")
        if path.exists():
            if any(each.exists() and each.samefile(path) for each in inputs):
                raise InvalidRequest(f"{path} is an input: write the answers to another file")
            if not os.access(path, os.W_OK):
                raise InvalidRequest(f"Cannot write {path}: it is read-only")
        if not _is_device(path):
            TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise InvalidRequest(f"Cannot write {path}: {error.strerror}") from None


@contextmanager
def _open_text(path: Path | None, encoding: str) -> Iterator[TextIO]:
    with _open_bytes(path) as raw:
        # Half a surrogate pair, which a model can send, comes out as JSON's own escape for it.
        text = io.TextIOWrapper(raw, encoding, "backslashreplace", "", line_buffering=path is None)
        try:
            yield text
        finally:
            text.detach()


@contextmanager
def _open_bytes(path: Path | None) -> Iterator[IO[bytes]]:
    if path is None:
        sys.stdout.flush()
        yield sys.stdout.buffer
    elif _is_device(path):
        with path.open("wb") as device:
            yield device
    else:
        target = path.resolve()
        # The draft has no name until it is complete, so kill -9 leaves nothing behind.
        with TemporaryFile(dir=target.parent) as draft:
            yield draft
            _replace(target, draft)


def _replace(target: Path, draft: IO[bytes]) -> None:
    finished = target.with_name(f".sluiceway-{secrets.token_hex(8)}")
    try:
        with finished.open("xb") as file:
            if target.exists():
                shutil.copymode(target, finished)
            draft.seek(0)
            shutil.copyfileobj(draft, file)
            file.flush()
            os.fsync(file.fileno())
        finished.replace(target)
    except OSError as error:
        raise SluicewayError(f"Cannot write {target}: {error.strerror}") from None
    finally:
        finished.unlink(missing_ok=True)


def _is_device(path: Path) -> bool:
    """/dev/null or a named pipe is written to, never replaced."""
    return path.exists() and not path.is_file()
