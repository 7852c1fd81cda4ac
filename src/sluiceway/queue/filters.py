"""Job filters as an operator types them, in a command or in the dashboard."""

import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import TypeAdapter, ValidationError

from sluiceway.errors import InvalidRequest
from sluiceway.queue.queries import JobFilter
from sluiceway.queue.services import Services

Moment = datetime | timedelta  # A time, or how long ago.

LAST_MOMENT = 1e11  # Any time zone can show the seconds from 0 to this as a date.
UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def read_filter(services: Services, typed: Mapping[str, str]) -> JobFilter:
    """Make a filter from texts, or raise `InvalidRequest` with the name of the bad one."""
    values: dict[str, Any] = dict(typed)
    for name in sorted(typed.keys() & {"since", "until", "ended_since"}):
        try:
            values[name] = to_seconds(services, time(typed[name]))
        except ValueError as error:
            raise InvalidRequest(f"{name}: {error}") from None
    if "\x00" in typed.get("id", ""):
        raise InvalidRequest("id: it is not valid text")
    if values.get("since", -1) >= values.get("until", float("inf")):
        raise InvalidRequest("since: must be earlier than until")
    try:
        return TypeAdapter(JobFilter).validate_python(values)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InvalidRequest(f"{problem['loc'][0]}: {problem['msg']}") from None


def time(text: str) -> Moment:
    if ago := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhdw])", text.strip().lower()):
        return timedelta(**{UNITS[ago[2]]: float(ago[1])})
    try:
        return datetime.fromisoformat(text.strip())
    except ValueError:
        raise ValueError("write it like 2030-01-31, '2030-01-31 22:00' or 12h (ago)") from None


def to_seconds(services: Services, moment: Moment | None) -> float | None:
    """Convert to epoch seconds. A time with no zone is in the budget's, as `usage`'s days are."""
    if moment is None:
        return None
    if isinstance(moment, timedelta):
        seconds = services.db.now() - moment.total_seconds()
    else:
        zone = moment.tzinfo or ZoneInfo(services.settings.budget.timezone)
        seconds = moment.replace(tzinfo=zone).timestamp()
    return min(max(seconds, 0), LAST_MOMENT)
