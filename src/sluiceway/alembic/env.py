"""Alembic's entry, for `sluiceway migrate` and for `alembic` run in a checkout."""

from typing import Any

from alembic import context
from sqlalchemy import Connection

from sluiceway.config import Settings
from sluiceway.models import VERSION_TABLE, metadata
from sluiceway.sql.database import Database


def is_ours(name: str | None, kind: str, parents: Any) -> bool:
    return kind != "table" or str(name).startswith("sluiceway_")


def number_revision(migration: Any, revision: Any, directives: Any) -> None:
    """Revisions count up, so a worker can tell a schema that is too old from a newer one."""
    for script in directives:
        script.rev_id = f"{int(context.script.get_current_head() or 0) + 1:04}"


def migrate(connection: Connection) -> None:
    context.configure(
        connection,
        target_metadata=metadata,
        version_table=VERSION_TABLE,
        include_name=is_ours,
        process_revision_directives=number_revision,
        render_as_batch=True,
    )
    context.run_migrations()


if given := context.config.attributes.get("connection"):
    migrate(given)
else:
    with Database(Settings().database_url).migration() as own:
        migrate(own)
