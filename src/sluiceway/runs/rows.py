"""A run's checked rows, kept on disk so that memory does not grow with the input."""

import hashlib
import json
import pickle
import re
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

from sluiceway.errors import InvalidRequest
from sluiceway.queue.finished import JobResult
from sluiceway.requests.identity import fingerprint
from sluiceway.runs.column_types import properties_of
from sluiceway.schemas import MAX_NAME, Json, Reply, Request, State

CHUNK_BYTES = 4_000_000
MOST_DATA_FIELDS = 200
MADE_UP_KEY = re.compile(r"row-[0-9a-f]{32}-\d+")
SAMPLE_MARK = "#sample-"  # The first sample has the row's own key, so more can be added later.

SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE rows (number INTEGER PRIMARY KEY, content BLOB NOT NULL);
    CREATE TABLE asked (call BLOB PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE jobs (number INTEGER PRIMARY KEY, job_id TEXT NOT NULL);
    CREATE TABLE kept (key TEXT, number INTEGER, PRIMARY KEY (key, number)) WITHOUT ROWID;
    CREATE TABLE seen (identity BLOB PRIMARY KEY, first_line INTEGER, times INTEGER) WITHOUT ROWID;
"""
SEE_FIRST = "INSERT OR IGNORE INTO seen VALUES (?, ?, 1)"
SEE_AGAIN = "UPDATE seen SET times = times + 1 WHERE identity = ? RETURNING first_line, times"
IS_KEPT_BY_ANOTHER = "SELECT max(number = ?) = 0 FROM kept WHERE key = ?"
ROWS_AFTER = """
    SELECT number, content, job_id FROM rows LEFT JOIN jobs USING (number)
    WHERE number > ? ORDER BY number LIMIT ?
"""


class Entry(NamedTuple):
    """A line of the input as it was read, before its fields are checked."""

    line: int
    fields: Json
    cells: Sequence[Any] = ()
    attached: Json | None = None  # The cells that hold files to attach, by their columns.


class BadLine(NamedTuple):
    line: int
    problem: str


class Row(NamedTuple):
    """One answer to get. `key` is the line's own, if any; `request.key` is always set."""

    line: int
    key: str | None
    request: Request
    cells: Sequence[Any] = ()  # In the order of `Layout.columns`, but there may be fewer.
    job_id: str | None = None
    sample: int = 1
    number: int = 0  # Its place in the spool.
    own: str = ""  # A hash of the request fields that the row sets, if it has its own prompt.
    cost: int = 0  # Of its job, in nano-dollars, once that has ended. A failure may have one too.


@dataclass
class Layout:
    """What the output needs to know of the input. It is complete once every row has been read."""

    columns: list[str] = field(default_factory=list)
    delimiter: str = ","
    unit: str = "line"  # What messages call a row: a line, a row or an item.
    request_fields: set[str] = field(default_factory=set)  # The columns that are not just data.
    shows_request: bool = False  # Whether a table of answers begins with `key` and `prompt`.
    # Whether an input column that is named like an answer column is renamed, and not refused.
    renames_input: bool = False
    arrow_schema: Any = None  # A Parquet input's types.
    data_fields: list[str] = field(default_factory=list)
    prefix: str = ""  # Before the name of each answer column.
    has_samples: bool = False
    embeds: bool = False  # Whether each row is one text, whose answer is its vector.
    has_vectors: bool = False  # Whether any row is an embedding job.
    # Rows that are in memory have no `cells`. This gives the cells of one of them, by its line.
    record_at: Callable[[int], Json] | None = None

    def record(self, row: Entry | Row) -> Json:
        """Return all of a row's cells, by the names of their columns."""
        if self.record_at:
            return self.record_at(row.line)
        return dict(zip(self.columns, row.cells, strict=False))

    def add_data_fields(self, request: Request) -> None:
        self.has_vectors |= bool(request.texts)
        if request.json_schema:
            known = self.data_fields
            new = [name for name in properties_of(request.json_schema) if name not in known]
            known += new[: MOST_DATA_FIELDS - len(known)]


class Wanted(NamedTuple):
    """The columns that the options name."""

    variables: set[str]  # The template's, or the one to embed.
    key_column: str | None
    is_data: bool = False  # Whether the options make the prompts. If not, each row has its own.
    attach: tuple[str, ...] = ()

    def columns(self, prompt: str) -> set[str]:
        for_prompt = self.variables if self.is_data else [prompt]
        return {*for_prompt, *self.attach, *filter(None, [self.key_column])}


class Source(Protocol):
    """An input of any format."""

    layout: Layout

    def __iter__(self) -> Iterator[Entry | BadLine]: ...

    def warnings(self) -> list[str]:
        """What was odd about the lines read so far."""


def state_of(outcome: JobResult) -> State:
    if isinstance(outcome, Reply):
        return "succeeded"
    return "cancelled" if outcome.kind == "cancelled" else "failed"


class Spool:
    """Rows in input order, which can be read any number of times."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.warnings: list[str] = []
        self.used: set[str] = set()  # The columns that the options make the prompts from.
        self.takes_whole_rows = False  # Whether a prompt's function did, and so used them all.
        self.accounts: set[str] = set()
        self.templates: dict[str, str] = {}  # The text of each template that they use, by its name.
        self.packed: Spool | None = None  # The jobs, where several rows share each.
        self.bytes_added = 0
        self._length = 0
        self._knows_calls = False  # Whether the table `asked` is up to date.
        # With no name, SQLite uses a private file that is deleted at exit, even by kill -9.
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(SCHEMA)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Row]:
        for chunk in self.chunks():
            yield from chunk

    def chunks(self, size: int = 500, after: int = 0) -> Iterator[list[Row]]:
        """Yield the rows after this number: `size` at a time, and fewer when they are large."""
        while chunk := self._chunk(after, size):
            after = chunk[-1].number
            yield chunk

    def set_job_ids(self, jobs: Iterable[tuple[Row, str]]) -> None:
        """Record each row's job, for later passes over the rows."""
        pairs = ((row.number, job_id) for row, job_id in jobs)
        self._db.executemany("REPLACE INTO jobs VALUES (?, ?)", pairs)

    def keep_job(self, row: Row, request: Request) -> None:
        """Give a row the request and the key of an earlier job. Call `renumber_duplicates` last."""
        self._set_request(row, request)
        self._db.execute("INSERT INTO kept VALUES (?, ?)", (request.key, row.number))
        self.layout.add_data_fields(request)

    def renumber_duplicates(self) -> None:
        """Give a new key to each row whose made-up key names a job that another row has kept.

        Identical rows are numbered in the input's order, which may not be the order they had.
        """
        if not self._db.execute("SELECT 1 FROM kept LIMIT 1").fetchone():
            return
        for row in self:
            key = row.request.key
            while not row.key and self._is_kept_by_another(row, key):
                key = self._job_key(row.line, row.request.model_copy(update={"key": None}))
                key += f"{SAMPLE_MARK}{row.sample}" if row.sample > 1 else ""
            if key != row.request.key:
                self._set_request(row, row.request.model_copy(update={"key": key}))

    def has_job(self, account: str, key: str, request_fingerprint: str) -> bool:
        """Whether a row still asks for the job with this key and request."""
        if not self._knows_calls:
            self._list_calls()
        call = digest(account, key, request_fingerprint)
        return bool(self._db.execute("SELECT 1 FROM asked WHERE call = ?", (call,)).fetchone())

    def add(self, entry: Entry, request: Request, samples: int, own: str = "") -> None:
        """Add a row for each sample. Raise `InvalidRequest` if its key is already used."""
        first_key, stored = self._job_key(entry.line, request), request.stored()
        for sample in range(1, samples + 1):
            stored["key"] = self._sample_key(entry.line, request, first_key, sample)
            content = pickle.dumps((entry.line, request.key, stored, entry.cells, sample, own))
            self._db.execute("INSERT INTO rows (content) VALUES (?)", (content,))
            self.bytes_added += len(content)
        self._knows_calls = False
        self._length += samples
        self.accounts.add(request.account)
        self.layout.add_data_fields(request)

    def close(self) -> None:
        if self.packed:
            self.packed.close()
        self._db.close()

    def _is_kept_by_another(self, row: Row, key: str | None) -> bool:
        return bool(self._db.execute(IS_KEPT_BY_ANOTHER, (row.number, key)).fetchone()[0])

    def _set_request(self, row: Row, request: Request) -> None:
        content = pickle.dumps(
            (row.line, row.key, request.stored(), row.cells, row.sample, row.own)
        )
        self._db.execute("UPDATE rows SET content = ? WHERE number = ?", (content, row.number))
        self._knows_calls = False

    def _list_calls(self) -> None:
        """Index the rows by key and request. Only a run with unfinished jobs needs this."""
        self._db.execute("DELETE FROM asked")
        for rows in self.chunks():
            requests = (row.request for row in rows)
            calls = [(digest(each.account, each.key, fingerprint(each)),) for each in requests]
            self._db.executemany("REPLACE INTO asked VALUES (?)", calls)
        self._knows_calls = True

    def _job_key(self, line: int, request: Request) -> str:
        """Make a missing key from the request and its occurrence, so other edits don't move it."""
        if request.key is not None:
            return self._claim(line, request.account, request.key)
        identity = digest(request.account, request.entity, fingerprint(request))
        _, occurrence = self._see(identity, line)
        return f"row-{identity.hex()}-{occurrence}"

    def _sample_key(self, line: int, request: Request, first_key: str, sample: int) -> str:
        if sample == 1:
            return first_key
        if len(key := f"{first_key}{SAMPLE_MARK}{sample}") > MAX_NAME:
            raise InvalidRequest("key: it is too long to have a sample's number added")
        return self._claim(line, request.account, key)

    def _claim(self, line: int, account: str, key: str) -> str:
        first_line, times = self._see(f"{account}\0{key}".encode(), line)  # No name has a NUL.
        if times > 1:
            unit = self.layout.unit
            raise InvalidRequest(f"the key {key!r} is already used on {unit} {first_line}")
        return key

    def _see(self, identity: bytes, line: int) -> tuple[int, int]:
        """Count a key or a request. Return the first line that had it, and how many now have."""
        if self._db.execute(SEE_FIRST, (identity, line)).rowcount:
            return line, 1
        first_line, times = self._db.execute(SEE_AGAIN, (identity,)).fetchone()
        return first_line, times

    def _chunk(self, after: int, size: int) -> list[Row]:
        chunk, total = [], 0
        for number, content, job_id in self._db.execute(ROWS_AFTER, (after, size)):
            line, key, stored, cells, sample, own = pickle.loads(content)
            request = Request.model_validate(stored)
            chunk.append(Row(line, key, request, cells, job_id, sample, number, own))
            if (total := total + len(content)) > CHUNK_BYTES:
                break
        return chunk


def digest(*parts: object) -> bytes:
    return hashlib.blake2b(json.dumps(parts).encode(), digest_size=16).digest()
