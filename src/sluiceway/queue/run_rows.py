"""The stored input of a run of a file or a frame: what describes the run, and each row's cells.

Cells are texts, so they last no longer than the row's job keeps its own. A row is stored only
after its job, and is erased in the transaction that erases or deletes that job. The run's
description, which has its template, goes with the last row. `save` and `erase` take one lock, so
no row is stored for a job that is being erased.
"""

import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from pydantic import Field
from sqlalchemy import Connection, Executable, delete, exists, func, select, tuple_, update

from sluiceway.models.tables import jobs, run_rows, runs
from sluiceway.queue.queries import HAS_RUN, JobRow
from sluiceway.requests.identity import name_within
from sluiceway.schemas import FrozenModel, Json, Name
from sluiceway.sql.database import Database
from sluiceway.sql.rows import given_rows, insert, insert_rows, rows

PAGE = 100
_LOCK = zlib.crc32(b"sluiceway:run_rows")
_HAS_CONTENT = run_rows.c.content.is_not(None)
_ORDER = (run_rows.c.position, run_rows.c.id)
_ended = given_rows(run_rows.c.live_key, run_rows.c.state)
_ERASE = (
    update(run_rows)
    .where(run_rows.c.live_key == _ended.c.live_key)
    .where(~exists().where(jobs.c.live_key == run_rows.c.live_key))  # A retry has the row now.
    .values(content=None, live_key=None, state=func.coalesce(run_rows.c.state, _ended.c.state))
)
_keys = given_rows(jobs.c.live_key)
_HELD = select(jobs.c.live_key).join(_keys, jobs.c.live_key == _keys.c.live_key)


class Recipe(FrozenModel):
    """How a run's rows were made into requests."""

    options: Json  # Those that change an answer, by their names in `client.run`.
    templates: dict[str, str] = Field(default_factory=dict)  # Each one's text, by its name.
    function: str | None = None  # The source of a prompt that was a function, or else its name.
    used: list[str] = Field(default_factory=list)  # The columns that the prompt used.
    takes_whole_rows: bool = False  # Whether its function did, so that `used` has every column.


class Description(FrozenModel):
    """What the output needs to know of a run's input, as in `Layout`, and how it was asked."""

    columns: list[str]
    request_fields: list[str] = Field(default_factory=list)
    shows_request: bool = False
    delimiter: str = ","
    prefix: str = ""
    recipes: list[Recipe] = Field(min_length=1)  # The first, and then those of its repairs.


class Content(FrozenModel):
    """One row of the input."""

    account: Name = "default"
    key: Name | None = None  # Its own, if it has one.
    sample: int = 1
    # A hash of the row's own request fields and attachments, or of its text to embed. It shows
    # an edit that the cells of the template's variables would not.
    own: str = ""
    cells: Json = Field(default_factory=dict)  # As runs/stored_cells.py writes them.


class StoredRun(NamedTuple):
    name: str
    total_rows: int
    description: Description


class StoredRow(NamedTuple):
    id: int
    position: int
    live_key: str
    content: Content
    state: str | None = None


def find(db: Database, name: str) -> StoredRun | None:
    """Return None for a run that has no stored rows, or none that are not erased."""
    query = select(runs.c.total_rows, runs.c.description).where(runs.c.name == name)
    for total, text in db.report(query.where(runs.c.description.is_not(None))):
        return StoredRun(name, total, Description(**json.loads(text)))
    return None


def pages(db: Database, run: str) -> Iterator[list[StoredRow]]:
    """Yield the rows that are not erased, in order, with no connection held between pages."""
    query = select(*run_rows.c[StoredRow._fields]).where(run_rows.c.run == run, _HAS_CONTENT)
    query = page_query = query.order_by(*_ORDER).limit(PAGE)
    while page := db.report(page_query):
        yield [
            StoredRow(id, position, live_key, Content(**json.loads(text)), state)
            for id, position, live_key, text, state in page
        ]
        page_query = query.where(tuple_(*_ORDER) > (page[-1].position, page[-1].id))


def last_id(db: Database, run: str) -> int:
    return db.report(select(func.max(run_rows.c.id)).where(run_rows.c.run == run))[0][0] or 0


def save(
    connection: Connection, run: StoredRun, new: Sequence[StoredRow], times: tuple[float, float]
) -> None:
    """Store or replace the run and these of its rows. A row whose job is erased is left out.

    `times` are a start and an end: every job that the run made between them has its row stored.
    """
    _lock(connection)
    held = set(connection.scalars(_HELD, rows({"live_key": k} for k in {r.live_key for r in new})))
    values = [
        row._asdict() | {"run": run.name, "content": _text(row.content)}
        for row in new
        if row.live_key in held
    ]
    if not values:
        return
    connection.execute(_upsert(connection.dialect.name), rows(values))
    changes = {
        "total_rows": run.total_rows,
        "stored_at": times[1],
        "description": _text(run.description),
    }
    insertion = insert(connection.dialect.name, runs)
    insertion = insertion.values(name=run.name, began_at=times[0], **changes)
    connection.execute(insertion.on_conflict_do_update(index_elements=[runs.c.name], set_=changes))


def remove(connection: Connection, run: str, ids: Iterable[list[int]]) -> None:
    """Delete the run's rows that are erased, and those with these ids, which come in pages."""
    _lock(connection)
    its_rows = delete(run_rows).where(run_rows.c.run == run)
    connection.execute(its_rows.where(~_HAS_CONTENT))
    for page in ids:
        connection.execute(its_rows.where(run_rows.c.id.in_(page)))


def complete(db: Database, run: str) -> float | None:
    """Note that every row of the run has ended, and return when that was last so."""
    with db.transaction() as connection:
        before: float | None = connection.scalar(
            select(runs.c.completed_at).where(runs.c.name == run)
        )
        connection.execute(update(runs).where(runs.c.name == run).values(completed_at=db.now()))
    return before


def erase(connection: Connection, erased: Iterable[JobRow]) -> None:
    """Erase the rows of these jobs, which this transaction has just erased or deleted."""
    if not (keyed := [job for job in erased if job.run and job.key]):
        return
    _lock(connection)
    states = {name_within(job.account, job.run, job.key): job.state for job in keyed}
    connection.execute(_ERASE, rows({"live_key": k, "state": s} for k, s in states.items()))
    has_rows = exists().where(run_rows.c.run == runs.c.name, _HAS_CONTENT)
    emptied = update(runs).where(runs.c.name.in_({job.run for job in keyed}), ~has_rows)
    connection.execute(emptied.values(description=None))


def delete_jobless(connection: Connection, stored_before: float) -> None:
    """Delete the old runs whose jobs have all been deleted."""
    has_jobs = exists().where(HAS_RUN, jobs.c.run == runs.c.name)
    is_over = (runs.c.stored_at < stored_before, ~has_jobs)
    _lock(connection)
    names = select(runs.c.name).where(*is_over)
    connection.execute(delete(run_rows).where(run_rows.c.run.in_(names)))
    connection.execute(delete(runs).where(*is_over))


def _text(model: FrozenModel) -> str:
    """Write JSON that keeps any text. A cell may hold a lone surrogate, which UTF-8 cannot."""
    members: Any = model.model_dump(exclude_defaults=True)
    return json.dumps(members, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _lock(connection: Connection) -> None:
    """Lock both tables until the transaction ends. SQLite has one writer anyway."""
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(_LOCK)))


@cache
def _upsert(dialect: str) -> Executable:
    insertion = insert_rows(dialect, run_rows, run_rows.c.keys())
    changes = {name: insertion.excluded[name] for name in StoredRow._fields[1:]}
    return insertion.on_conflict_do_update(index_elements=run_rows.primary_key, set_=changes)
