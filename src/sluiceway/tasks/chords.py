"""Which tasks make up each of Celery's unfinished chords."""

from sqlalchemy import delete, insert, select

from sluiceway.models.tables import chords
from sluiceway.sql.database import Database

# A chord is left behind if it never ends, or if the last part to end is a task of the host's.
KEEP_S = 90 * 86_400


def add(db: Database, chord_id: str, header: str) -> None:
    """Record a chord, in place of an earlier run of it, and delete those that were left behind."""
    now = db.now()
    with db.transaction(size=len(header)) as connection:
        is_old = chords.c.created_at < now - KEEP_S
        connection.execute(delete(chords).where((chords.c.id == chord_id) | is_old))
        connection.execute(insert(chords).values(id=chord_id, header=header, created_at=now))


def header_of(db: Database, chord_id: str) -> str | None:
    """The recorded header. None for a chord that has ended, or that another app started."""
    query = select(chords.c.header).where(chords.c.id == chord_id)
    with db.transaction(read_only=True) as connection:
        header: str | None = connection.scalar(query)
    return header


def remove(db: Database, chord_id: str) -> None:
    with db.transaction() as connection:
        connection.execute(delete(chords).where(chords.c.id == chord_id))
