"""The history of changes to keys, budgets, limits and pauses: who made each, and when.

A change is recorded in the transaction that makes it, so there is never one without the other.
"""

import getpass
import json
import os
import socket
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field
from pydantic_core import to_json
from sqlalchemy import Connection, insert, select

from sluiceway.models.tables import changes
from sluiceway.schemas import FrozenModel, Json, Name
from sluiceway.sql.database import Database

Via = Literal["api", "client", "command", "dashboard", "run"]
Action = Literal["create", "update", "rotate", "revoke", "reset", "pause", "resume"]


class Actor(NamedTuple):
    """Who makes a change: an admin key's id, a dashboard's visitor, or `user@host`."""

    name: str
    via: Via

    @classmethod
    def local(cls, via: Via) -> Self:
        """Name the operating system's user who runs this process."""
        try:
            user = getpass.getuser()
        except (KeyError, OSError):  # A container's user may have no name.
            user = str(os.getuid())
        return cls(f"{user}@{socket.gethostname()}", via)


class Change(FrozenModel):
    """One change to a key, a budget, a limit or a pause."""

    id: int
    at: datetime
    actor: str
    via: Via
    action: Action
    subject: str = Field(description="Such as overall, account:NAME, api_key:ID or provider:NAME")
    details: Json = Field(description="The values that were set")


class ChangeFilter(FrozenModel, extra="forbid"):
    subject: str | None = Field(None, min_length=1, max_length=1000, pattern=r"^[^\x00]*$")
    actor: Name | None = None
    before: int | None = Field(None, ge=1, lt=2**63, description="The last id of the page before")
    limit: int = Field(100, ge=1, le=10_000)


def pause_or_resume(paused: bool) -> Action:
    return "pause" if paused else "resume"


def record(
    db: Database,
    connection: Connection,
    by: Actor,
    action: Action,
    subject: str,
    details: Mapping[str, Any] | None = None,
) -> None:
    """Add a change to the history, in the transaction of `connection`."""
    who = {"actor": by.name, "via": by.via, "at": db.now()}
    what = {"action": action, "subject": subject, "details": to_json(details or {}).decode()}
    connection.execute(insert(changes), who | what)


def newest(db: Database, among: ChangeFilter) -> list[Change]:
    query = select(changes).order_by(changes.c.id.desc()).limit(among.limit)
    if among.subject:
        query = query.where(changes.c.subject == among.subject)
    if among.actor:
        query = query.where(changes.c.actor == among.actor)
    if among.before:
        query = query.where(changes.c.id < among.before)
    with db.transaction(read_only=True, bulk=True) as connection:
        found = connection.execute(query).all()
    return [
        Change.model_validate(
            row._asdict()
            | {"at": datetime.fromtimestamp(row.at, UTC), "details": json.loads(row.details)}
        )
        for row in found
    ]
