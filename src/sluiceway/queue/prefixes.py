"""Storing a conversation once. `requests/prefixes.py` cuts a long request into its prefixes.

The `request` of a job or an attempt may therefore refer to prefixes, and must be read with `read`.
A prefix stays while a job uses it or another prefix extends it, and `release` deletes it in the
transaction that ends its last use. `store` and `release` take their account's lock, so a prefix
is never deleted between the moment that a new job finds it and that job's commit.
"""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import (
    CTE,
    ColumnElement,
    Connection,
    Executable,
    Table,
    delete,
    exists,
    func,
    select,
)

from sluiceway.models.tables import jobs, prefix_uses, prefixes
from sluiceway.requests.prefixes import Prefix, join, references
from sluiceway.sql.database import AnyRow
from sluiceway.sql.rows import byte_length, given_rows, insert_rows, rows

# The size of a job's whole request, in bytes.
REQUEST_SIZE = func.coalesce(jobs.c.request_size, byte_length(jobs.c.request))


class Use(NamedTuple):
    """The chains that a job's request, or the body of one of its calls, refers to."""

    job_id: str
    account: str
    chains: Sequence[Sequence[Prefix]]
    is_call: bool = False


def _with_ancestors(start: Any, name: str) -> CTE:
    """The names that `start` selects, and those of all the prefixes that they extend."""
    found: CTE = start.cte(name, recursive=True)
    # A subquery, since PostgreSQL might read the whole table for a join, at each step.
    parent = select(prefixes.c.parent).where(prefixes.c.name == found.c.name).scalar_subquery()
    return found.union(select(parent).select_from(found).where(found.c.name.is_not(None)))


_given = given_rows(prefixes.c.name)
_STORED = select(prefixes.c.name).join(_given, prefixes.c.name == _given.c.name)
_chains = _with_ancestors(select(_given.c.name), "chains")
_READ = select(prefixes).join(_chains, prefixes.c.name == _chains.c.name)

_child, _in_chains = (
    prefixes.alias("child"),
    select(_chains.c.name).where(_chains.c.name.is_not(None)),
)
_is_used = exists().where(prefix_uses.c.name == _chains.c.name)
_has_other_child = exists().where(
    _child.c.parent == _chains.c.name, _child.c.name.not_in(_in_chains.correlate(None))
)
_needed = _with_ancestors(select(_chains.c.name).where(_is_used | _has_other_child), "needed")
_DELETE_UNNEEDED = delete(prefixes).where(
    prefixes.c.name.in_(select(_chains.c.name).except_(select(_needed.c.name)))
)


def store(connection: Connection, uses: Iterable[Use]) -> None:
    """Record these uses, and store those of their prefixes that are new.

    Call it once the transaction has locked its jobs and attempts, and before it locks a budget.
    """
    if not (uses := [use for use in uses if use.chains]):
        return
    ends = (
        {"job_id": job_id, "is_call": is_call, "name": chain[-1].name, "account": account}
        for job_id, account, chains, is_call in uses
        for chain in chains
    )
    # Before the lock: this may wait for a `release` of the same use, which then wants the lock.
    connection.execute(_insertion(connection.dialect.name, prefix_uses), rows(ends))
    _lock(connection, {use.account for use in uses}, shared=True)
    wanted = {prefix.name: prefix for use in uses for chain in use.chains for prefix in chain}
    new = wanted.keys() - connection.scalars(_STORED, _names(wanted)).all()
    if new:  # Sorted, so that two jobs that bring the same prefixes never wait for each other.
        added = rows(wanted[name]._asdict() for name in sorted(new))
        connection.execute(_insertion(connection.dialect.name, prefixes), added)


def read(
    connection: Connection,
    query: Executable,
    given: Mapping[str, Any] | None = None,
    columns: Sequence[str] = ("request",),
    as_bytes: bool = False,
) -> Sequence[AnyRow]:
    """Run a query, and return its rows with the whole request in each of these columns.

    With `as_bytes`, a request that was put together from prefixes is left in UTF-8.
    """
    missed: set[str] = set()
    while True:
        found = connection.execute(query, given).all()
        texts = (getattr(row, column, None) for row in found for column in columns)
        if not (names := {name for text in texts if text for name in references(text)}):
            return found
        stored = {
            name: Prefix(name, parent, text.encode())
            for name, parent, text in connection.execute(_READ, _names(names))
        }
        # A prefix is missing if its job was erased between the two statements. The rows are then
        # read again, so that each is either whole or erased in all its columns.
        if (missing := names - stored.keys()) <= missed:
            return [_joined(row, columns, stored, as_bytes) for row in found]
        missed |= missing


def release(connection: Connection, *among: ColumnElement[bool]) -> None:
    """End the uses that match, and delete the prefixes that nothing else needs.

    Call it last in a transaction: the accounts' long requests cannot be stored until the commit.
    """
    ending = delete(prefix_uses).where(*among).returning(prefix_uses.c.account, prefix_uses.c.name)
    if ended := connection.execute(ending).all():
        _lock(connection, {use.account for use in ended}, shared=False)
        connection.execute(_DELETE_UNNEEDED, _names({use.name for use in ended}))


def _joined(
    row: AnyRow, columns: Sequence[str], stored: Mapping[str, Prefix], as_bytes: bool
) -> Any:
    whole = {
        column: join(rest, stored) if all(name in stored for name in references(rest)) else None
        for column in columns
        if (rest := getattr(row, column, None))
    }
    if as_bytes:
        return _ChangedRow(row, whole)
    return _ChangedRow(row, {column: text and text.decode() for column, text in whole.items()})


class _ChangedRow:
    """A row with some of its values replaced, which SQLAlchemy's own does not allow."""

    def __init__(self, row: AnyRow, changes: Mapping[str, Any]) -> None:
        self._row, self._changes = row, changes

    def __getattr__(self, name: str) -> Any:
        return self._changes[name] if name in self._changes else getattr(self._row, name)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._asdict().values())

    def _asdict(self) -> dict[str, Any]:
        return {**self._row._asdict(), **self._changes}


def _lock(connection: Connection, accounts: Iterable[str], shared: bool) -> None:
    """Lock these accounts' prefixes until the transaction ends. SQLite has one writer anyway."""
    if connection.dialect.name == "postgresql":
        take = func.pg_advisory_xact_lock_shared if shared else func.pg_advisory_xact_lock
        for key in sorted(zlib.crc32(f"sluiceway:prefixes:{each}".encode()) for each in accounts):
            connection.execute(select(take(key)))


def _names(names: Iterable[str]) -> dict[str, Any]:
    return rows({"name": name} for name in names)


@cache
def _insertion(dialect: str, table: Table) -> Executable:
    return insert_rows(dialect, table, table.c.keys()).on_conflict_do_nothing()
