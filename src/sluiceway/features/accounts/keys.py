"""The keys of the HTTP API. Only a key's hash is stored."""

import hashlib
import json
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Row, func, insert, select, update

from sluiceway.errors import InvalidRequest
from sluiceway.models.tables import api_keys
from sluiceway.schemas import PRIORITIES, Priority
from sluiceway.sql.database import Database

PREFIX = "sw-"


@dataclass(frozen=True, slots=True)
class ApiKey:
    id: str
    account: str
    name: str | None
    routes: list[str] | None  # Unset: any.
    max_priority: Priority
    created_at: float
    expires_at: float | None
    revoked_at: float | None

    def state(self, now: float) -> str:
        if self.revoked_at is not None:
            return "revoked"
        return "expired" if self.expires_at is not None and self.expires_at <= now else "active"


def digest(secret: str) -> str:
    """A key is 256 random bits, so a salt or a slow hash would add nothing."""
    return hashlib.sha256(secret.encode()).hexdigest()


def create(
    db: Database,
    account: str,
    name: str | None = None,
    routes: list[str] | None = None,
    max_priority: Priority = "medium",
    expires_at: float | None = None,
) -> tuple[ApiKey, str]:
    """Return the new key's record, and the key itself, which cannot be had again."""
    secret = PREFIX + secrets.token_hex(32)
    values = {
        "id": f"key_{secrets.token_hex(6)}",
        "digest": digest(secret),
        "account": account,
        "name": name,
        "routes": None if routes is None else json.dumps(routes),
        "max_priority": PRIORITIES.index(max_priority),
        "created_at": db.now(),
        "expires_at": expires_at,
    }
    with db.transaction() as connection:
        row = connection.execute(insert(api_keys).returning(api_keys), values).one()
    return _key(row), secret


def by_digest(db: Database, digests: Iterable[str]) -> dict[str, ApiKey]:
    query = select(api_keys).where(api_keys.c.digest.in_(set(digests)))
    with db.transaction(read_only=True) as connection:
        return {row.digest: _key(row) for row in connection.execute(query)}


def listed(db: Database, account: str | None = None) -> list[ApiKey]:
    query = select(api_keys).order_by(api_keys.c.created_at)
    if account is not None:
        query = query.where(api_keys.c.account == account)
    with db.transaction(read_only=True, bulk=True) as connection:
        return list(map(_key, connection.execute(query)))


def revoke(db: Database, id_or_secret: str) -> ApiKey:
    """A leaked key may be all that the operator has, so it serves as well as its id."""
    is_secret = id_or_secret.startswith(PREFIX)
    which = (
        api_keys.c.digest == digest(id_or_secret) if is_secret else api_keys.c.id == id_or_secret
    )
    revoked_at = func.coalesce(api_keys.c.revoked_at, db.now())
    statement = update(api_keys).where(which).values(revoked_at=revoked_at).returning(api_keys)
    with db.transaction() as connection:
        row = connection.execute(statement).first()
    if row is None:
        raise InvalidRequest("There is no such key. `sluiceway keys list` shows their ids.")
    return _key(row)


def _key(row: Row[*tuple[Any, ...]]) -> ApiKey:
    routes = None if row.routes is None else json.loads(row.routes)
    times = (row.created_at, row.expires_at, row.revoked_at)
    return ApiKey(row.id, row.account, row.name, routes, PRIORITIES[row.max_priority], *times)
