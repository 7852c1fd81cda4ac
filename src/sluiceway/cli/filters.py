"""The options that choose jobs, and times as an operator types them."""

import re
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, TypeVar, get_args
from zoneinfo import ZoneInfo

import click

from sluiceway.errors import Kind
from sluiceway.jobs.services import Services
from sluiceway.schemas import PRIORITIES, State
from sluiceway.store.queries import JobFilter

Command = TypeVar("Command", bound=Callable[..., Any])
Moment = datetime | timedelta  # A time, or how long ago.

UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def name(text: str) -> str:
    """An unset shell variable gives an empty name, which must not widen the choice."""
    if not text:
        raise ValueError("it is empty")
    if re.search(r"[\x00\ud800-\udfff]", text):
        raise ValueError("it is not valid text")
    return text


def time(text: str) -> Moment:
    if ago := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhdw])", text.strip().lower()):
        return timedelta(**{UNITS[ago[2]]: float(ago[1])})
    try:
        return datetime.fromisoformat(text.strip())
    except ValueError:
        raise ValueError("write it like 2030-01-31, '2030-01-31 22:00' or 12h (ago)") from None


def together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def add_all(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add_all


ledger_filters = together(
    click.option("--account", type=name),
    click.option("--run", type=name),
    click.option("--since", type=time, help="A date, a time, or 30m, 12h or 7d ago."),
    click.option("--until", type=time, help="The same; the moment itself is left out."),
)
job_filters = together(
    click.option("--state", type=click.Choice(get_args(State))),
    click.option("--priority", type=click.Choice(PRIORITIES)),
    click.option("--error", type=click.Choice(get_args(Kind)), metavar="KIND"),
    click.option("--entity", type=name),
    ledger_filters,
)


def job_filter(
    services: Services, since: Moment | None, until: Moment | None, **others: Any
) -> JobFilter:
    among = JobFilter(since=_seconds(services, since), until=_seconds(services, until), **others)
    if among.since is not None and among.until is not None and among.since >= among.until:
        raise click.UsageError("--since must be earlier than --until")
    return among


def _seconds(services: Services, moment: Moment | None) -> float | None:
    """A time with no zone is in the budget's, as are the days that `usage` reports."""
    if moment is None:
        return None
    if isinstance(moment, timedelta):
        seconds = services.db.now() - moment.total_seconds()
    else:
        zone = moment.tzinfo or ZoneInfo(services.settings.budget.timezone)
        seconds = moment.replace(tzinfo=zone).timestamp()
    return min(max(seconds, 0), 1e11)  # Any time zone can show these as a date.
