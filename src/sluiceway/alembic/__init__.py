"""The migrations, and how they are applied while apps go on submitting.

Each revision is a short transaction that rewrites no table. It locks tables in the workers' order
(jobs, attempts, budgets), and adds an index to an existing table with `indexes.add_index`.
"""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from sluiceway.alembic.indexes import MissingIndex
from sluiceway.errors import Unavailable
from sluiceway.models import VERSION_TABLE
from sluiceway.sql.database import Database
from sluiceway.sql.postgres import sqlstate

# Writers queue behind a migration that waits for a lock, so it soon gives way. It must wait for
# over a second, because only then does PostgreSQL cancel an autovacuum that has the table.
LOCK_MS = 1500
PAUSES_S = (2, 4, 8, 16, *[30] * 18)
LOCK_ERRORS = ("55P03", "40P01")  # The SQLSTATEs of a lock timeout and a deadlock.
IN_USE = "A long transaction, such as a backup or a report, is using the tables"


class _TablesInUse(Exception):
    pass


def upgrade(db: Database, report: Callable[[str], None]) -> None:
    """Apply the missing revisions. It may be interrupted at any point, or run twice at once."""
    pauses = iter(PAUSES_S)
    while True:
        try:
            if not _advance(db, report):
                return
        except _TablesInUse:
            if (pause := next(pauses, None)) is None:
                raise Unavailable(f"{IN_USE}. Migrate again when it has ended.") from None
            report(f"{IN_USE}. Trying again in about {pause} s.")
            time.sleep(pause * random.uniform(0.8, 1.2))  # So that two do not collide again.


def _advance(db: Database, report: Callable[[str], None]) -> bool:
    """Apply the next revision, or build an index that it needs. Return False if none is left."""
    try:
        with db.migration() as connection, _giving_way():
            return _apply_next(connection, db.is_sqlite)
    except MissingIndex as missing:
        index = missing
    with db.outside_transaction() as connection, _giving_way():
        index.build(connection, report)
    return True


def _apply_next(connection: Connection, is_sqlite: bool) -> bool:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    history = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
    current = history.get_current_revision()
    if is_sqlite or not current:  # SQLite has one lock for all, and a new database has no workers.
        command.upgrade(config, "head")
        return False
    if current >= (ScriptDirectory.from_config(config).get_current_head() or ""):
        return False
    connection.exec_driver_sql(f"SET LOCAL lock_timeout = {LOCK_MS}")
    command.upgrade(config, "+1")
    return True


@contextmanager
def _giving_way() -> Iterator[None]:
    try:
        yield
    except DBAPIError as error:
        if sqlstate(error) in LOCK_ERRORS:
            raise _TablesInUse from None
        raise
