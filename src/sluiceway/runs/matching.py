"""Pairing an input's rows with those that its run has stored, though the prompt may have changed.

A row is known by its own key. With none, it is known by the cells that the prompts use, and rows
that are alike in those are told apart by their other cells, or else by their order. A row whose
used cells were edited is still known if its other cells, such as an id, fit only one stored row.
Rows of two accounts are never paired.
"""

import math
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from sluiceway.errors import InvalidRequest
from sluiceway.queue import run_rows
from sluiceway.queue.run_rows import Content, StoredRun
from sluiceway.runs.cells import normalized
from sluiceway.runs.columns import replaced_columns
from sluiceway.runs.rows import Row, Spool, digest
from sluiceway.runs.stored_cells import comparable, stored_hash, to_stored
from sluiceway.schemas import Json, Request
from sluiceway.sql.database import Database

SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE earlier (
        id INTEGER, position INTEGER, live_key TEXT,
        name BLOB, used BLOB, others BLOB,  -- See `Hashes`.
        number INTEGER,                     -- Of the input's row that it is paired with.
        is_edited INTEGER
    );
    CREATE INDEX by_name ON earlier (name) WHERE number IS NULL;
    CREATE INDEX by_used ON earlier (used, name) WHERE number IS NULL;
    CREATE INDEX by_others ON earlier (others, used, name) WHERE number IS NULL;
    CREATE INDEX by_number ON earlier (number) WHERE number IS NOT NULL;
    CREATE TABLE unpaired (number INTEGER, name BLOB, used BLOB, others BLOB);
"""
ADD_EARLIER = "INSERT INTO earlier VALUES (?, ?, ?, ?, ?, ?, NULL, NULL)"
ADD_UNPAIRED = "INSERT INTO unpaired VALUES (?, ?, ?, ?)"
PAIR = "UPDATE earlier SET number = :number, is_edited = used IS NOT :used WHERE rowid = ({})"
# These select the stored row that fits an input's row. Two keys that differ name two rows, however
# alike their cells are.
UNPAIRED = "SELECT rowid AS found FROM earlier WHERE number IS NULL"
SAME_KEY = f"{UNPAIRED} AND name = :name"
SAME_CELLS = f"{UNPAIRED} AND others = :others AND used = :used"
SAME_USED_CELLS = f"{UNPAIRED} AND used = :used"
ONLY_ONE_WITH_SAME_OTHER_CELLS = f"""
    SELECT CASE count(*) WHEN 1 THEN min(found) END FROM ({UNPAIRED} AND others = :others LIMIT 2)
"""
HAS_NO_KEY = " AND name IS NULL"
MATCH = "SELECT id, position, live_key, is_edited FROM earlier WHERE number = ?"
LEFT_OUT = "FROM earlier WHERE number IS NULL"
UNEDITED = "FROM earlier WHERE NOT is_edited"
MAY_BE_EDITED = f"{LEFT_OUT} AND name IS NULL AND position <= ?"

_normalized = lru_cache(maxsize=4096)(normalized)


class Match(NamedTuple):
    """The stored row that an input's row stands for."""

    id: int
    position: int
    live_key: str
    is_edited: bool


class Hashes(NamedTuple):
    name: bytes | None  # Of a row's own key, if it has one.
    used: bytes | None  # Of all that the prompts take from it.
    others: bytes | None  # Of its other cells, if it has any.


class Contents:
    """Gives the rows of a spool in the form in which they are stored."""

    def __init__(self, spool: Spool) -> None:
        self._layout, used = spool.layout, set(map(normalized, spool.used))
        self.columns: list[str] = []
        for name in spool.layout.columns:  # A sheet may have several columns with no name.
            while name in self.columns:
                name += " "
            self.columns.append(name)
        try:
            replaced = {self.columns[at] for at in replaced_columns(spool.layout)}
        except InvalidRequest:  # Only a table of answers has no room for such a column.
            replaced = set()
        self._left_out = {name for name in replaced if normalized(name) not in used}

    def of(self, row: Row) -> Content:
        record_at = self._layout.record_at
        named = (
            record_at(row.line).items() if record_at else zip(self.columns, row.cells, strict=False)
        )
        cells = {name: to_stored(cell) for name, cell in named if name not in self._left_out}
        own = own_hash(row.request, row.own)
        return Content.model_construct(
            account=row.request.account, key=row.key, sample=row.sample, own=own, cells=cells
        )


class EarlierRows:
    """A run's stored rows, each paired with a row of the input if it has one. Close it after use.

    The stored rows that the input leaves out stay in the run. But if the input has new rows, those
    with no key of their own are `dropped`, since nothing tells them from rows that were edited.
    An input that was read only up to a `limit` says nothing of the rows beyond it, which all stay.
    """

    def __init__(self, db: Database, run: str, spool: Spool, limit: int | None) -> None:
        self._db, self.name, self._spool = db, run, spool
        self.contents = Contents(spool)
        self.run: StoredRun | None = None
        self.size = len(spool)
        self._last_position = len(spool) if limit else math.inf
        self.new = len(spool)  # The input's rows that have no match.
        self.staying = self.dropped = self.unedited = 0
        self.shares_an_account = False  # Whether any stored row is of an account of the input's.
        self._compared: list[str] = []
        self._others: list[str] = []
        self._compares_own = False
        self._scratch = sqlite3.connect("", check_same_thread=False)

    def close(self) -> None:
        self._scratch.close()

    def match(self) -> None:
        """Read the stored rows, and pair the input's with them."""
        self._scratch.executescript(SCHEMA)
        self.run = run_rows.find(self._db, self.name)
        if not self.run:
            return
        self._load(self.run)
        if self.missing_columns():  # What is left of the cells might pair rows that differ.
            self._scratch.execute("UPDATE earlier SET used = NULL")
        self._pair_all()
        self.dropped = self._count(MAY_BE_EDITED, self._last_position) if self.new else 0
        self.staying = self._count(LEFT_OUT) - self.dropped
        self.unedited = self._count(UNEDITED)

    def of(self, row: Row) -> Match | None:
        found = self._scratch.execute(MATCH, [row.number]).fetchone() if self.run else None
        return Match(*found) if found else None

    def missing_columns(self) -> list[str]:
        """Return the columns that an earlier prompt used, and that the input lacks."""
        return sorted(set(self._compared) - set(map(normalized, self.contents.columns)))

    def dropped_ids(self) -> Iterator[list[int]]:
        found = self._scratch.execute(f"SELECT id {MAY_BE_EDITED}", [self._last_position])
        while self.dropped and (page := found.fetchmany(500)):
            yield [id for (id,) in page]

    def _count(self, rows: str, *parameters: float) -> int:
        return int(self._scratch.execute(f"SELECT count(*) {rows}", parameters).fetchone()[0])

    def _load(self, run: StoredRun) -> None:
        """Hash each stored row. A column that is new to the run cannot show an edit."""
        description = run.description
        used = {*self._spool.used, *(name for each in description.recipes for name in each.used)}
        stored = set(map(normalized, description.columns))
        self._compared = sorted(set(map(normalized, used)) & stored)
        given = set(map(normalized, self.contents.columns))
        self._others = sorted((stored & given) - set(self._compared))
        for page in run_rows.pages(self._db, self.name):
            ours = [row.content for row in page if row.content.account in self._spool.accounts]
            self.shares_an_account |= bool(ours)
            self._compares_own |= any(content.own for content in ours)
            values = ((*row[:3], *self._hashes(row.content)) for row in page)
            self._scratch.executemany(ADD_EARLIER, values)

    def _pair_all(self) -> None:
        """Pair the rows that have not changed, and only then those that fit less well.

        A stored row's key must go to the row that has it now. If a row with no key kept that job
        instead, the other row's request would replace it, and both would get the new answer.
        """
        for row in self._spool:
            content = self.contents.of(row)
            if not self._compares_own:  # An attachment that is new to the run is no edit either.
                content = content.model_copy(update={"own": ""})
            hashes = self._hashes(content)
            tests = [SAME_KEY] * bool(hashes.name) + [SAME_CELLS + HAS_NO_KEY]
            if not self._pair(row.number, hashes, tests):
                self._scratch.execute(ADD_UNPAIRED, (row.number, *hashes))
        for number, *columns in self._scratch.execute("SELECT * FROM unpaired"):
            hashes = Hashes(*columns)
            if hashes.name:
                self._pair(number, hashes, [SAME_USED_CELLS + HAS_NO_KEY])
            else:
                tests = [SAME_CELLS, SAME_USED_CELLS, ONLY_ONE_WITH_SAME_OTHER_CELLS]
                self._pair(number, hashes, tests)

    def _pair(self, number: int, hashes: Hashes, tests: list[str]) -> bool:
        """Pair a row with the first stored one that passes a test, and return whether any does."""
        given = {"number": number, **hashes._asdict()}
        is_paired = any(self._scratch.execute(PAIR.format(test), given).rowcount for test in tests)
        self.new -= is_paired
        return is_paired

    def _hashes(self, content: Content) -> Hashes:
        if content.account not in self._spool.accounts:  # It stays, as a row with a key does.
            return Hashes(name=digest(content.account), used=None, others=None)
        cells = defaultdict(list)  # Columns such as `C` and `C++` have one normalized name.
        for name, cell in sorted(content.cells.items()):
            cells[_normalized(name)].append(comparable(cell))
        used, others = (
            [cells[name] if any(cells[name]) else [] for name in names]
            for names in (self._compared, self._others)
        )
        whose = (content.account, content.sample)
        return Hashes(
            name=digest(whose, content.key) if content.key else None,
            used=digest(whose, content.own, used),
            others=digest(whose, others) if any(others) else None,
        )


def own_hash(request: Request, own_fields: str = "") -> str:
    """Hash a row's own request fields, attachments and text to embed. With none, return ""."""
    given = [own_fields, request.texts, *_attachments(request)]
    return stored_hash(given) if any(given) else ""


def _attachments(request: Request) -> list[Json]:
    """Return the parts of a request's messages that are not text."""
    contents = (message.get("content") for message in request.messages)
    parts = (part for each in contents if isinstance(each, list) for part in each)
    return [part for part in parts if part.get("type") != "text"]
