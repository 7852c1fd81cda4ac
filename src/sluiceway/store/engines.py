"""Engines, by URL."""

from typing import Any

from sqlalchemy import URL, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError

from sluiceway.errors import ConfigError

POOL: dict[str, Any] = {
    "isolation_level": "AUTOCOMMIT",  # Transactions are begun by hand, where they are needed.
    "hide_parameters": True,  # They hold prompts.
    "pool_size": 5,
    "max_overflow": 0,
    "pool_use_lifo": True,
}


def open_engine(url: str) -> Engine:
    try:
        parsed = make_url(url)
    except (ArgumentError, ValueError):
        raise ConfigError("database_url is not a valid URL") from None
    if parsed.get_backend_name() == "sqlite":
        return _sqlite(parsed)
    try:
        from sluiceway.store.postgres import open_postgres
    except ImportError:
        raise ConfigError("PostgreSQL needs its driver: install sluiceway[postgres]") from None
    return open_postgres(parsed, **POOL)


def _sqlite(url: URL) -> Engine:
    if url.database in (None, "", ":memory:"):
        raise ConfigError("database_url must name a file, which the workers open too")
    engine = create_engine(url, connect_args={"timeout": 4}, **POOL)

    @event.listens_for(engine, "connect")
    def configure(connection: Any, record: Any) -> None:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA secure_delete = ON")

    return engine
