"""The options that choose jobs."""

import re
from collections.abc import Callable
from typing import Any, TypeVar, get_args

import click

from sluiceway.errors import Kind
from sluiceway.queue.filters import Bound, end, start, to_seconds
from sluiceway.queue.queries import JobFilter, StateFilter
from sluiceway.queue.services import Services
from sluiceway.schemas import PRIORITIES

Command = TypeVar("Command", bound=Callable[..., Any])


def name(text: str) -> str:
    """An unset shell variable gives an empty name, which must not widen the choice."""
    if not text:
        raise ValueError("it is empty")
    if re.search(r"[\x00\ud800-\udfff]", text):
        raise ValueError("it is not valid text")
    return text


def together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def add_all(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add_all


ledger_filters = together(
    click.option("--account", type=name),
    click.option("--api-key", type=name, metavar="ID", help="A key's id, as in `keys list`."),
    click.option("--user", type=name, help="An end user."),
    click.option("--run", type=name),
    click.option("--since", type=start, help="A date, a time, yesterday, or 30m, 12h or 7d ago."),
    click.option("--until", type=end, help="The same. A date's own day is left out: add 24:00."),
)
job_filters = together(
    click.option("--state", type=click.Choice(get_args(StateFilter))),
    click.option("--priority", type=click.Choice(PRIORITIES)),
    click.option("--error", type=click.Choice(get_args(Kind)), metavar="KIND"),
    click.option("--entity", type=name),
    click.option("--ended-since", type=start, help="Like --since, but of the job's end."),
    click.option(
        "--current", flag_value=True, default=None, help="Leave out jobs that were asked again."
    ),
    ledger_filters,
)


def job_filter(
    services: Services,
    since: Bound | None,
    until: Bound | None,
    ended_since: Bound | None = None,
    **others: Any,
) -> JobFilter:
    among = JobFilter(
        since=to_seconds(services, since),
        until=to_seconds(services, until),
        ended_since=to_seconds(services, ended_since),
        **others,
    )
    if among.since is not None and among.until is not None and among.since >= among.until:
        raise click.UsageError("--since must be earlier than --until")
    return among
