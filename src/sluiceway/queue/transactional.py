"""Storing jobs in the caller's own transaction, so that they exist only if it commits.

They always start in the backlog, where the dispatcher cannot see them before the commit and
cannot miss them after it. Waking the dispatcher only saves the wait for its next look.
"""

import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from sqlalchemy import Connection, Engine, RootTransaction, event, text

from sluiceway.errors import InvalidRequest
from sluiceway.queue import broker, enqueue
from sluiceway.queue.backlog import Partition
from sluiceway.queue.services import Services
from sluiceway.queue.submit import NewJob, job_rows

# SQLAlchemy's event comes just before the COMMIT, and none comes after it. So the dispatcher is
# woken after each of these pauses: the first is enough for a server nearby.
WAKE_AFTER_S = (0.01, 0.06)

# A URL cannot tell, since a pooler has its own. The start time tells a server from a copy of it,
# and the table's id one schema from another. None of these fails on a database that is not ours.
_POSTGRES_IDENTITY = text(
    "SELECT concat_ws(' ', extract(epoch FROM pg_postmaster_start_time()), current_database(), "
    "CAST(to_regclass('sluiceway_jobs') AS oid))"
)

_checked_engines: WeakKeyDictionary[Services, WeakSet[Engine]] = WeakKeyDictionary()
_to_announce: WeakKeyDictionary[RootTransaction, set[Partition]] = WeakKeyDictionary()


class PendingJobs:
    """Jobs that are ready to store. Making this may block; `store` uses only its connection."""

    def __init__(self, services: Services, engine: Engine, new: Iterable[NewJob]) -> None:
        self._services, self._redis = services, services.redis
        self._rows = list(job_rows(services, new, whole=True))
        self._checked = _checked_engines.setdefault(services, WeakSet())
        self._our_database = None
        if engine not in self._checked:
            with services.db.transaction(read_only=True) as connection:
                self._our_database = _identity(connection)

    def store(self, connection: Connection) -> list[str]:
        """Insert the jobs, all or none, and return their ids."""
        if self._our_database and _identity(connection) != self._our_database:
            raise InvalidRequest(
                "connection: it is not on Sluiceway's database, so no worker would see the job. "
                "Use one database for both, or submit after the commit."
            )
        self._checked.add(connection.engine)
        services = self._services
        added = enqueue.add_within(services.db, connection, self._rows, services.settings)
        if transaction := connection.get_transaction():
            if transaction not in _to_announce:
                _to_announce[transaction] = self._announce_at_commit(connection)
            _to_announce[transaction].update(added.waiting)
        return added.job_ids

    def _announce_at_commit(self, connection: Connection) -> set[Partition]:
        """Return a set of partitions for the transaction to add to."""
        redis, waiting = self._redis, set[Partition]()

        def announce() -> None:
            for pause in WAKE_AFTER_S:
                time.sleep(pause)
                broker.publish(redis, waiting=waiting)

        def on_commit(connection: Connection) -> None:
            threading.Thread(target=announce, name="sluiceway-commit", daemon=True).start()

        event.listen(connection, "commit", on_commit, once=True)
        return waiting


def connection_of(given: Any) -> Connection:
    """Return the connection of a synchronous `Session`, or a `Connection` itself."""
    if isinstance(given, Connection):
        return given
    from sqlalchemy.orm import Session, scoped_session  # Slow to import, unless the caller has.

    if isinstance(given, Session | scoped_session):
        return given.connection()
    raise InvalidRequest(
        f"connection: must be SQLAlchemy's Session or Connection, not {type(given).__name__}. "
        "The asynchronous ones need AsyncClient. In Django, use generate.delay_on_commit."
    )


def _identity(connection: Connection) -> str:
    """Return a text that is the same for two connections only if they see the same jobs."""
    if connection.dialect.name == "postgresql":
        return str(connection.scalar(_POSTGRES_IDENTITY))
    if connection.dialect.name == "sqlite":
        return str(Path(connection.execute(text("PRAGMA database_list")).all()[0].file).resolve())
    return connection.dialect.name
