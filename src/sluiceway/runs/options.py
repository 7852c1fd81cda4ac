"""The options of a run: what they may be, its name and its deadline."""

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from pathlib import Path
from typing import Annotated, Any
from zoneinfo import ZoneInfo

import durationpy
from pydantic import Field, TypeAdapter, ValidationError

from sluiceway.config.problems import describe, unknown
from sluiceway.config.sections import Allowance, Count
from sluiceway.errors import InvalidRequest
from sluiceway.queue import queries
from sluiceway.schemas import Json, Name, Priority
from sluiceway.sql.database import Database

MOST_SAMPLES = 1000
# The options that go into each row's request as they are.
REQUEST_FIELDS = (
    *("route", "system", "max_tokens", "temperature", "params", "dimensions", "schema_options"),
    *("fallback", "cache", "prompt_version", "account", "user", "entity", "history", "metadata"),
)


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Named after the command's flags. A row's own request fields win over these."""

    prompt: str | Callable[[Json], Any] | None = None  # A template's text, or a function of a row.
    template: Path | None = None
    system_template: Path | None = None
    variables: Json | None = None
    schema: Any = None  # A file, a JSON Schema or a Pydantic class.
    attach: tuple[str, ...] = ()  # The columns that hold images or PDFs, or their paths.
    embed: str | None = None
    dimensions: Count | None = None
    key_column: str | None = None
    prefix: Name | None = None
    sheet: str | None = None
    encoding: str | None = None
    limit: Count | None = None
    samples: Annotated[int, Field(ge=1, le=MOST_SAMPLES)] | None = None
    system: str | None = None
    max_tokens: Count | None = None
    temperature: float | None = None
    params: Json | None = None
    schema_options: Json | None = None
    fallback: Any = None
    cache: bool | None = None
    prompt_version: Name | None = None
    account: Name | None = None
    user: Name | None = None
    entity: Name | None = None
    history: int | None = None
    metadata: Json | None = None
    route: str | None = None
    priority: Priority | None = None
    deadline: Any = None  # See `deadline_at`.
    replay: Name | None = None
    batch: bool = False
    redo: bool = False
    only_failed: bool = False
    run: Name
    max_usd: Allowance | None = None

    @classmethod
    def checked(cls, **given: Any) -> "RunOptions":
        if extra := given.keys() - cls.__annotations__:
            name = min(extra)
            raise InvalidRequest(f"{name}: {unknown(name, cls.__annotations__, 'option')}")
        if not (callable(prompt := given.get("prompt")) or isinstance(prompt, str | None)):
            raise InvalidRequest("prompt: give a template as text, or a function of the row")
        if isinstance(attach := given.get("attach"), str | None):
            given["attach"] = () if attach is None else (attach,)
        try:
            return TypeAdapter(cls).validate_python(given)
        except ValidationError as error:
            raise InvalidRequest(describe(error, (), "option")) from None

    def deadline_at(self, timezone: str) -> float | None:
        """When the deadline falls, counting a span from now. A time with no zone is in this one."""
        if self.deadline is None:
            return None
        now = datetime.now(ZoneInfo(timezone))
        try:
            moment = _moment(self.deadline, now)
        except (ValueError, OverflowError):
            forms = "a span such as 8h or 90m, or a time such as 07:00 or '2030-01-31 07:00'"
            raise InvalidRequest(f"deadline: give {forms}") from None
        if moment <= now:
            raise InvalidRequest(f"deadline: {moment:%Y-%m-%d %H:%M %Z} has passed")
        return moment.timestamp()


def _moment(deadline: object, now: datetime) -> datetime:
    text = str(deadline).strip()
    if re.fullmatch(r"[\d.]+", text):
        deadline = timedelta(seconds=float(text))
    elif re.fullmatch(r"([\d.]+ ?[smhdw] ?)+", text.lower()):
        deadline = durationpy.from_str(text.lower().replace(" ", ""))
    if isinstance(deadline, timedelta):
        return now.astimezone(UTC) + deadline
    if re.fullmatch(r"\d?\d:\d\d", text):
        today = datetime.combine(now, time.fromisoformat(text.zfill(5)), now.tzinfo)
        return today if today > now else today + timedelta(days=1)
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or now.tzinfo)


def new_name(stem: str) -> str:
    stem = "".join(c if c.isalnum() else "-" for c in stem[:40]).strip("-") or "run"
    return f"{stem}-{datetime.now():%Y%m%d-%H%M}-{secrets.token_hex(3)}"


def replay_name(db: Database, recorded: str, wanted: str) -> str:
    """Name a replay. It is always a new run, or rows would keep the answers that they have."""
    if not queries.run_exists(db, recorded):
        raise InvalidRequest(f"No run named {recorded!r} is recorded in this database")
    is_taken = queries.run_exists(db, wanted)
    return f"{wanted[:230]}-replay-{secrets.token_hex(4)}" if is_taken else wanted
