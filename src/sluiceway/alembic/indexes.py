"""Adding an index to a large table without stopping its writers.

PostgreSQL builds an index concurrently only outside a transaction, where a pooler leaves us no
lock and no setting. So the revision that needs one is rolled back, the index is built, and the
revision runs again and finds it there. The index's columns must come from an earlier revision.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

from alembic import context, op
from sqlalchemy import Connection, text

SMALL_BYTES = 1_000_000  # Such a table is indexed in a few milliseconds.
POLL_S = 0.5

_IS_VALID = text("SELECT indisvalid FROM pg_index WHERE indexrelid = to_regclass(:name)")
_SIZE = text("SELECT pg_relation_size(to_regclass(:table))")
_IS_BEING_INDEXED = text("""
    SELECT count(*) > 0 FROM pg_stat_progress_create_index
    WHERE datname = current_database() AND relid = to_regclass(:table)
""")


@dataclass
class MissingIndex(Exception):
    name: str
    table: str
    definition: str

    def build(self, connection: Connection, report: Callable[[str], None]) -> None:
        """Build the index, or wait for a build on its table that is under way."""
        if self._is_being_indexed(connection):
            report(f"Waiting for an index that is being built on {self.table}.")
            while self._is_being_indexed(connection):
                time.sleep(POLL_S)
        elif not connection.scalar(_IS_VALID, {"name": self.name}):
            report(f"Building the index {self.name}. Apps can submit meanwhile.")
            # A build that was interrupted leaves an invalid index.
            connection.exec_driver_sql(f"DROP INDEX CONCURRENTLY IF EXISTS {self.name}")
            connection.exec_driver_sql(f"CREATE INDEX CONCURRENTLY IF NOT EXISTS {self.definition}")

    def _is_being_indexed(self, connection: Connection) -> bool:
        return bool(connection.scalar(_IS_BEING_INDEXED, {"table": self.table}))


def add_index(name: str, table: str, columns: str, where: str | None = None) -> None:
    """Add an index in a revision. Call it before that revision alters the same table."""
    connection = op.get_bind()
    definition = f"{name} ON {table} ({columns})" + (f" WHERE {where}" if where else "")
    if connection.dialect.name == "postgresql":
        is_valid = connection.scalar(_IS_VALID, {"name": name})
        if is_valid:
            return
        is_quick = is_valid is None and connection.scalar(_SIZE, {"table": table}) <= SMALL_BYTES
        if not is_quick and "connection" in context.config.attributes:  # Not under bare `alembic`.
            raise MissingIndex(name, table, definition)
    op.execute(f"CREATE INDEX {definition}")
