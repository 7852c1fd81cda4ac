"""What the dashboard remembers between requests: quotes, actions' results and sign-outs.

These are in SQL, so that they outlast a restart and every dashboard process sees them. Each entry
expires, and is deleted when a later one is added.
"""

from typing import Literal

from sqlalchemy import ColumnElement, delete, select, update
from sqlalchemy.dialects import postgresql, sqlite

from sluiceway.models.tables import dashboard_entries as entries
from sluiceway.sql.database import LARGE, Database

Kind = Literal["quote", "result", "sign_out"]


def add(db: Database, kind: Kind, name: str, value: str, seconds: float) -> bool:
    """Keep a value for this long. Return False, and change nothing, if the name is taken."""
    insertion = (sqlite if db.is_sqlite else postgresql).insert(entries).on_conflict_do_nothing()
    with db.transaction(size=len(value)) as connection:
        connection.execute(delete(entries).where(entries.c.ends_at <= db.now()))
        entry = {"kind": kind, "name": name, "value": value, "ends_at": db.now() + seconds}
        return connection.execute(insertion.returning(entries.c.name), entry).first() is not None


def get(db: Database, kind: Kind, name: str) -> str | None:
    """Return an entry's value, or None if there is no such entry or it has expired."""
    if not name.isalnum():  # Names come back from the browser, and ours are all hexadecimal.
        return None
    query = select(entries.c.value).where(_is(kind, name), entries.c.ends_at > db.now())
    with db.transaction(read_only=True, size=LARGE if kind == "quote" else 0) as connection:
        value: str | None = connection.scalar(query)
        return value


def names(db: Database, kind: Kind) -> list[str]:
    with db.transaction(read_only=True) as connection:
        return list(connection.scalars(select(entries.c.name).where(entries.c.kind == kind)))


def change(db: Database, kind: Kind, name: str, value: str) -> None:
    with db.transaction() as connection:
        connection.execute(update(entries).where(_is(kind, name)).values(value=value))


def remove(db: Database, kind: Kind, name: str) -> None:
    with db.transaction() as connection:
        connection.execute(delete(entries).where(_is(kind, name)))


def _is(kind: Kind, name: str) -> ColumnElement[bool]:
    return (entries.c.kind == kind) & (entries.c.name == name)
