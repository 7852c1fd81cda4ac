"""The keys of the HTTP API: finding one by its secret, and making, changing and ending them.

Only a secret's hash is stored. A key's id, budget and history outlast any one secret.
"""

import hashlib
import json
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import (
    Connection,
    Double,
    cast,
    func,
    insert,
    literal_column,
    null,
    or_,
    select,
    update,
)

from sluiceway.config.problems import BadValues, checked, unknown
from sluiceway.errors import InvalidRequest
from sluiceway.features.accounts import manage
from sluiceway.features.accounts.key_options import (
    CAPS,
    KeyInfo,
    KeyRequest,
    KeyState,
    KeyUpdate,
    NewKey,
    Rotation,
)
from sluiceway.models.tables import api_keys, jobs, old_secrets
from sluiceway.money.budgets import key_scope
from sluiceway.queue import changes, overrides
from sluiceway.queue.changes import Actor
from sluiceway.queue.filters import Moment, to_seconds
from sluiceway.queue.services import Services
from sluiceway.schemas import PRIORITIES, Json, Priority
from sluiceway.sql.database import Database

KEY_ID = re.compile(r"key_[0-9a-f]{12}")


class KeyNotFound(InvalidRequest):
    def __init__(self) -> None:
        super().__init__("There is no such key. `sluiceway keys list` shows their ids.")


@dataclass(frozen=True, slots=True)
class ApiKey:
    """What a server needs to know about the key that a request came with."""

    id: str
    account: str  # Empty for an admin key.
    name: str | None
    routes: list[str] | None  # Unset: any.
    max_priority: Priority
    created_at: float
    expires_at: float | None
    revoked_at: float | None
    admin: bool = False

    def state(self, now: float) -> KeyState:
        if self.revoked_at is not None:
            return "revoked"
        return "expired" if self.expires_at is not None and self.expires_at <= now else "active"


def digest(secret: str) -> str:
    """A key is 256 random bits, so a salt or a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def by_digest(db: Database, digests: Collection[str]) -> dict[str, ApiKey]:
    """Find keys by their secrets' hashes. Found by an old secret, a key expires with its grace."""
    wanted = set(digests)
    current = select(
        api_keys, api_keys.c.digest.label("found_by"), cast(null(), Double).label("ends_at")
    ).where(api_keys.c.digest.in_(wanted))
    old = select(api_keys, old_secrets.c.digest, old_secrets.c.ends_at).where(
        old_secrets.c.digest.in_(wanted), old_secrets.c.key_id == api_keys.c.id
    )
    with db.transaction(read_only=True) as connection:
        found = connection.execute(current.union_all(old))
        return {row.found_by: _key(row, row.ends_at) for row in found}


def listed(services: Services, account: str | None = None) -> list[KeyInfo]:
    query = select(api_keys).order_by(api_keys.c.created_at)
    if account is not None:
        query = query.where(api_keys.c.account == manage.checked_account(account))
    with services.db.transaction(read_only=True, bulk=True) as connection:
        return _described(services.db, connection, connection.execute(query).all())


def one(db: Database, key_id: str) -> KeyInfo:
    query = select(api_keys).where(api_keys.c.id == key_id)
    with db.transaction(read_only=True) as connection:
        if not (found := KEY_ID.fullmatch(key_id) and connection.execute(query).all()):
            raise KeyNotFound
        return _described(db, connection, found)[0]


def search(db: Database, text: str, limit: int) -> tuple[int, list[KeyInfo]]:
    """Count the keys whose id, name or account holds the text, and describe the first of them.

    The newest come first, and revoked ones last.
    """
    text, columns = text.replace("\x00", ""), api_keys.c["id", "name", "account"]
    matches = or_(*(column.icontains(text, autoescape=True) for column in columns))
    order = (api_keys.c.revoked_at.is_not(None), api_keys.c.created_at.desc())
    with db.transaction(read_only=True, bulk=True) as connection:
        count = connection.execute(select(func.count()).where(matches)).scalar_one()
        first = connection.execute(select(api_keys).where(matches).order_by(*order).limit(limit))
        return count, _described(db, connection, first.all())


def last_used(db: Database, key_ids: Collection[str]) -> dict[str, datetime]:
    """Return when each key's newest job was submitted. A key with no stored job is left out."""
    # The second condition is spelt as the partial index is, so that the index is used.
    own = (jobs.c.api_key == api_keys.c.id, jobs.c.api_key != literal_column("''"))
    newest = select(func.max(jobs.c.created_at)).where(*own).scalar_subquery()
    found = db.report(select(api_keys.c.id, newest).where(api_keys.c.id.in_(key_ids)))
    return {key_id: datetime.fromtimestamp(at, UTC) for key_id, at in found if at}


def create(services: Services, options: Mapping[str, Any], by: Actor) -> NewKey:
    """Make a key with the options of `KeyRequest`."""
    db, asked, secret = services.db, checked(KeyRequest, options), _new_secret()
    _check_purpose(asked.admin, asked)
    account = "" if asked.admin else manage.checked_account(asked.account)
    values = {
        "id": f"key_{secrets.token_hex(6)}",
        "digest": digest(secret),
        "account": account,
        "admin": asked.admin,
        "max_priority": PRIORITIES.index("medium"),
        "created_at": db.now(),
    } | _columns(services, asked)
    warning = None
    if account and manage.is_new_and_unlimited(services, account):
        warning = (
            f"The account {account!r} has never been used and has no budget. "
            "Check its spelling, or give it a budget."
        )
    with db.transaction() as connection:
        row = connection.execute(insert(api_keys).returning(api_keys), values).one()
        manage.store_caps(services, connection, key_scope(row.id), _caps(asked))
        (info,) = _described(db, connection, [row])
        changes.record(db, connection, by, "create", key_scope(row.id), _set_by(asked, info))
    return NewKey(**dict(info), key=secret, warning=warning)


def change(services: Services, which: str, options: Mapping[str, Any], by: Actor) -> KeyInfo:
    """Set some of the options of `KeyUpdate`, and wake the jobs that wait for the key's budget."""
    db, asked = services.db, checked(KeyUpdate, options)
    if not asked.model_dump(exclude_none=True):
        raise InvalidRequest(f"Give at least one of {', '.join(KeyUpdate.model_fields)}")
    columns = _columns(services, asked)
    with db.transaction() as connection:
        row = _locked(connection, which)
        if row.revoked_at is not None:
            raise InvalidRequest("This key is revoked, so it cannot be changed.")
        _check_purpose(row.admin, asked)
        row = _updated(connection, row.id, columns) if columns else row
        manage.store_caps(services, connection, key_scope(row.id), _caps(asked))
        (info,) = _described(db, connection, [row])
        changes.record(db, connection, by, "update", key_scope(row.id), _set_by(asked, info))
    manage.announce(services)
    return info


def rotate(services: Services, which: str, options: Mapping[str, Any], by: Actor) -> NewKey:
    """Give a key a new secret. None of its earlier secrets works for longer than the grace."""
    db, secret = services.db, _new_secret()
    grace = (checked(Rotation, options).grace or timedelta(0)).total_seconds()
    with db.transaction() as connection:
        row, now = _locked(connection, which), db.now()
        if (state := _key(row).state(now)) != "active":
            raise InvalidRequest(f"This key is {state}, so a new secret would not work.")
        # With no grace a secret ends at 0, so that no server whose clock lags accepts it.
        ends = {"ends_at": now + grace if grace else 0}
        longer = (old_secrets.c.key_id == row.id, old_secrets.c.ends_at > ends["ends_at"])
        connection.execute(update(old_secrets).where(*longer).values(ends))
        connection.execute(insert(old_secrets), ends | {"digest": row.digest, "key_id": row.id})
        row = _updated(connection, row.id, {"digest": digest(secret)})
        (info,) = _described(db, connection, [row])
        changes.record(db, connection, by, "rotate", key_scope(row.id), {"grace_s": grace})
    return NewKey(**dict(info), key=secret)


def revoke(services: Services, which: str, by: Actor) -> KeyInfo:
    """End a key for good, with all of its secrets. Doing so again changes nothing."""
    db = services.db
    with db.transaction() as connection:
        if (row := _locked(connection, which)).revoked_at is None:
            row = _updated(connection, row.id, {"revoked_at": db.now()})
            changes.record(db, connection, by, "revoke", key_scope(row.id))
        return _described(db, connection, [row])[0]


def _new_secret() -> str:
    return f"sw-{secrets.token_hex(32)}"


def _locked(connection: Connection, which: str) -> Any:
    """Lock and return the row of the key with this id, or with this present or earlier secret.

    A leaked secret may be all that the operator has. Anything but an id reaches SQL only as a hash.
    """
    if KEY_ID.fullmatch(which := str(which).strip()):
        named = api_keys.c.id == which
    else:
        owner = select(old_secrets.c.key_id).where(old_secrets.c.digest == digest(which))
        named = (api_keys.c.digest == digest(which)) | api_keys.c.id.in_(owner)
    if (row := connection.execute(select(api_keys).where(named).with_for_update()).first()) is None:
        raise KeyNotFound
    return row


def _updated(connection: Connection, key_id: str, columns: Json) -> Any:
    statement = update(api_keys).where(api_keys.c.id == key_id).values(columns)
    return connection.execute(statement.returning(api_keys)).one()


def _check_purpose(is_admin: bool, asked: KeyUpdate) -> None:
    if is_admin and asked.about_calls:
        raise InvalidRequest(f"{asked.about_calls[0]}: an admin key has none, as it calls no model")


def _columns(services: Services, asked: KeyUpdate) -> Json:
    """Turn the options that were given into values for the key's row."""
    columns: Json = {}
    if asked.name is not None:
        columns["name"] = asked.name
    if asked.routes is not None:
        columns["routes"] = None if asked.routes == ["*"] else _routes(services, asked.routes)
    if asked.max_priority is not None:
        columns["max_priority"] = PRIORITIES.index(asked.max_priority)
    if asked.expires is not None:
        columns["expires_at"] = None if asked.expires == "never" else _when(services, asked.expires)
    return columns


def _routes(services: Services, names: list[str]) -> str:
    settings = services.settings
    for name in names:
        if settings.providers and settings.route(name) is None:
            known = [*settings.routes, *settings.providers]
            raise BadValues({"routes": unknown(name, known, f"route {name!r}")})
    return json.dumps(list(dict.fromkeys(names)))


def _when(services: Services, expires: Moment) -> float:
    seconds = to_seconds(services, -expires if isinstance(expires, timedelta) else expires)
    if not seconds or seconds <= services.db.now():
        raise BadValues({"expires": "must be in the future"})
    return seconds


def _caps(asked: KeyUpdate) -> Json:
    return asked.model_dump(include=set(CAPS), exclude_none=True)


def _set_by(asked: KeyUpdate, info: KeyInfo) -> Json:
    """The values that the options gave the key, for the history."""
    given = {"expires_at" if name == "expires" else name for name in _given(asked)}
    return info.model_dump(mode="json", include=given)


def _given(asked: KeyUpdate) -> list[str]:
    return [name for name, value in asked if value is not None and value is not False]


def _key(row: Any, secret_ends_at: float | None = None) -> ApiKey:
    routes = None if row.routes is None else json.loads(row.routes)
    ends = (end for end in (row.expires_at, secret_ends_at) if end is not None)
    times = (row.created_at, min(ends, default=None), row.revoked_at)
    priority = PRIORITIES[row.max_priority]
    return ApiKey(row.id, row.account, row.name, routes, priority, *times, row.admin)


def _described(db: Database, connection: Connection, found: Sequence[Any]) -> list[KeyInfo]:
    """Add each key's budgets, and the end of its grace, to what its row says."""
    now = db.now()
    caps = overrides.read(connection, [key_scope(row.id) for row in found])
    in_grace = select(old_secrets.c.key_id, func.max(old_secrets.c.ends_at))
    in_grace = in_grace.where(old_secrets.c.ends_at > now).group_by(old_secrets.c.key_id)
    graces = {key_id: ends_at for key_id, ends_at in connection.execute(in_grace)}  # noqa: C416

    def describe(key: ApiKey) -> KeyInfo:
        own, state = caps[key_scope(key.id)], key.state(now)
        times = {
            "created_at": key.created_at,
            "expires_at": key.expires_at,
            "revoked_at": key.revoked_at,
            "grace_ends_at": graces.get(key.id) if state == "active" else None,
        }
        return KeyInfo.model_validate(
            {name: getattr(key, name) for name in ("id", "name", "admin", "routes", "max_priority")}
            | {"account": key.account or None, "state": state}
            | {span: None if own.get(span) == "unlimited" else own.get(span) for span in CAPS}
            | {name: at and datetime.fromtimestamp(at, UTC) for name, at in times.items()}
        )

    return [describe(_key(row)) for row in found]
