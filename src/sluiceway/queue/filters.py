"""Job filters as an operator types them, in a command or in the dashboard."""

import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from pydantic import TypeAdapter, ValidationError
from sqlalchemy import exists, select

from sluiceway.config.problems import BadValues
from sluiceway.models import jobs
from sluiceway.queue.queries import JobFilter
from sluiceway.queue.services import Services
from sluiceway.sql.database import Database


class Midnight(NamedTuple):
    """The start of a day that is given by its distance from today."""

    days_ahead: int


Moment = datetime | timedelta  # A time, or how long ago.
Bound = Moment | Midnight  # Where a period starts or ends.

LAST_MOMENT = 1e11  # Any time zone can show the seconds from 0 to this as a date.
UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
DAYS_AHEAD = {"yesterday": -1, "today": 0}
SHORT_ID = 8  # The dashboard's lists show this many characters, from the end of a job's id.


def read_filter(services: Services, typed: Mapping[str, str]) -> JobFilter:
    """Make a filter from texts, or raise `BadValues` with the names of the bad ones."""
    values: dict[str, Any] = dict(typed)
    problems = {}
    for name, read in (("since", start), ("until", end), ("ended_since", start)):
        try:
            values[name] = to_seconds(services, read(typed[name])) if name in typed else None
        except ValueError as error:
            values[name], problems[name] = None, str(error)
    if "\x00" in typed.get("id", ""):
        problems["id"] = "it is not valid text"
    if None not in (values["since"], values["until"]) and values["since"] >= values["until"]:
        problems["since"] = "must be earlier than until"
    try:
        among = TypeAdapter(JobFilter).validate_python(values)
    except ValidationError as error:
        for each in error.errors():
            problems.setdefault(str(each["loc"][0]), each["msg"])
    if problems:
        raise BadValues(problems)
    return among


def whole_id(db: Database, typed: str) -> str:
    """Return the id of the job whose short id this is. Any other text is returned as it is."""
    if len(typed) != SHORT_ID or "\x00" in typed or is_used(db, "id", typed):
        return typed
    found = db.report(select(jobs.c.id).where(jobs.c.id.endswith(typed, autoescape=True)).limit(5))
    if len(found) > 1:
        raise BadValues({"id": f"several jobs end so: {', '.join(job.id for job in found)}"})
    return found[0].id if found else typed


def is_used(db: Database, field: str, value: str) -> bool:
    """Whether some job has exactly this value in a filter's field, such as `run`."""
    given: dict[str, Any] = {field: value}
    query = select(exists().where(*JobFilter(**given).conditions()))
    return "\x00" not in value and bool(db.report(query)[0][0])


def start(text: str) -> Bound:
    """Read the start of a period. "today" and "yesterday" mean the start of that day."""
    days_ahead = DAYS_AHEAD.get(text.strip().lower())
    return time(text) if days_ahead is None else Midnight(days_ahead)


def end(text: str) -> Bound:
    """Read the end of a period. "today" and "yesterday" mean the end of that day."""
    return Midnight(bound.days_ahead + 1) if isinstance(bound := start(text), Midnight) else bound


def time(text: str) -> Moment:
    """Read a date, a time, "now", or a span such as 12h. A day's end is written as 24:00."""
    text = text.strip()
    if text.lower() == "now":
        return timedelta(0)
    if ago := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhdw])(?: ago)?", text.lower()):
        return timedelta(**{UNITS[ago[2]]: float(ago[1])})
    try:
        if day := re.fullmatch(r"(\d{4}-\d\d-\d\d)[ T]24:00", text):
            return datetime.fromisoformat(day[1]) + timedelta(days=1)
        return datetime.fromisoformat(text)
    except (ValueError, OverflowError):
        problem = "write it like 2030-01-31, '2030-01-31 22:00', 12h (ago) or yesterday"
        raise ValueError(problem) from None


def to_seconds(services: Services, moment: Bound | None) -> float | None:
    """Convert to epoch seconds. A time with no zone is in the budget's, as `usage`'s days are."""
    if moment is None:
        return None
    if isinstance(moment, Midnight):
        moment = datetime.fromisoformat(services.today()) + timedelta(days=moment.days_ahead)
    if isinstance(moment, timedelta):
        seconds = services.db.now() - moment.total_seconds()
    else:
        zone = moment.tzinfo or ZoneInfo(services.settings.budget.timezone)
        seconds = moment.replace(tzinfo=zone).timestamp()
    return min(max(seconds, 0), LAST_MOMENT)
