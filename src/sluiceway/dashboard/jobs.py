"""The list of jobs, and its filters."""

from typing import get_args

from sluiceway.config.problems import BadValues
from sluiceway.dashboard.pages import PAGE_SIZE, Dashboard, Page, Query, View
from sluiceway.errors import InvalidRequest, Kind
from sluiceway.queue import queries
from sluiceway.queue.filters import read_filter
from sluiceway.schemas import PRIORITIES

FILTERS = (
    "state",
    "priority",
    "error",
    "degraded",
    "current",
    "account",
    "api_key",
    "user",
    "run",
    "entity",
    "since",
    "until",
    "ended_since",
    "id",
)
CHOICES = {
    "state": get_args(queries.StateFilter),
    "priority": PRIORITIES,
    "error": get_args(Kind),
    "degraded": ("yes", "no"),
    "current": ("yes", "no"),
}


def jobs(dashboard: Dashboard, query: Query) -> Page:
    filters, before = filters_of(query), query.get("before")
    context = {"filters": filters, "fields": FILTERS, "choices": CHOICES, "before": before}
    try:
        among = read_filter(dashboard.services, filters)
    except BadValues as error:
        return Page("jobs.html", context | {"problems": error.problems}, 400)
    found = queries.newest(dashboard.services.db, among, PAGE_SIZE + 1, before)
    return Page("jobs.html", context | {"jobs": found[:PAGE_SIZE], "has_more": found[PAGE_SIZE:]})


def filters_of(query: Query) -> dict[str, str]:
    """A misspelt filter is refused, since leaving it out would widen an action."""
    if unknown := query.keys() - {*FILTERS, "before"}:
        raise InvalidRequest(f"{min(unknown)!r} is not a filter: try {', '.join(FILTERS)}")
    return {name: query[name] for name in FILTERS if name in query}


PAGES: dict[str, View] = {"/jobs": jobs}
