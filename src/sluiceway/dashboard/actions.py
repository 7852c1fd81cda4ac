"""What the dashboard's buttons do. An action takes its form's fields, and says what it did."""

from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from typing import NamedTuple

from pydantic import ValidationError
from sqlalchemy import ColumnElement

from sluiceway.dashboard.jobs import filters_of
from sluiceway.dashboard.pages import Dashboard, Page, Query, View
from sluiceway.dashboard.security import url
from sluiceway.errors import ConfigError, InvalidRequest
from sluiceway.features.accounts import manage as accounts
from sluiceway.formatting import counted
from sluiceway.money.budgets import OVERALL
from sluiceway.monitoring import stats
from sluiceway.monitoring.reading import read
from sluiceway.queue import actions, queries
from sluiceway.queue.changes import Actor
from sluiceway.queue.filters import LAST_MOMENT, read_filter
from sluiceway.queue.queries import JobFilter
from sluiceway.queue.services import Services
from sluiceway.runs.estimate import estimate_requests
from sluiceway.schemas import Request

Action = Callable[[Services, Query, Actor], str]

MAX_PRICED, MAX_PRICED_BYTES = 1000, 20_000_000  # Beyond these, a preview is scaled up.


class Preview(NamedTuple):
    jobs: int
    priced: int
    most_usd: Decimal | None = None
    most_with_retries_usd: Decimal | None = None
    seconds: float | None = None


def confirm(verb: str, dashboard: Dashboard, query: Query) -> Page:
    """Say how many jobs a bulk action takes, the most that they can cost, and roughly how long."""
    services, filters = dashboard.services, filters_of(query)
    among = read_filter(services, filters)
    if verb == "Cancel":
        conditions = queries.is_unfinished(among)
    else:
        conditions = queries.is_retriable(among, bool(among.degraded))
    # The times are fixed, so that the action takes no job that was submitted after this count.
    times = {"since": among.since, "until": min(among.until or LAST_MOMENT, services.db.now())}
    fixed = {name: datetime.fromtimestamp(at, UTC).isoformat() for name, at in times.items() if at}
    context = {
        "verb": verb,
        "filters": filters,
        "preview": _preview(services, conditions),
        "action": url(f"/jobs/{verb.lower()}", **filters | fixed),
        "here": url("/jobs", **filters),
    }
    return Page("confirm.html", context)


def cancel(services: Services, given: Query, by: Actor) -> str:
    return f"Cancelled {counted(actions.cancel(services, _chosen(services, given)), 'job')}."


def retry(services: Services, given: Query, by: Actor) -> str:
    among = _chosen(services, given)
    again = actions.retry(services, among, bool(among.degraded))
    if among.id and not again:
        return "This job was not retried: it has been erased, or asked again already."
    new_id = f" The new job is {again[among.id]}." if among.id else ""
    return f"Retried {counted(len(again), 'job')}.{new_id}"


def set_provider_paused(paused: bool, services: Services, given: Query, by: Actor) -> str:
    if (name := given.get("name", "")) not in read(services).providers:
        raise InvalidRequest(f"No provider is named {name!r}")
    actions.set_paused(services, name, paused, by, failover="failover" in given)
    return f"Paused {name}. Calls under way will finish." if paused else f"Resumed {name}."


def set_account_paused(paused: bool, services: Services, given: Query, by: Actor) -> str:
    accounts.set_paused(services, name := given.get("name", ""), paused, by)
    return f"Paused {name}. Its jobs wait, and none fails." if paused else f"Resumed {name}."


def set_budget(services: Services, given: Query, by: Actor) -> str:
    caps = _values(given, "daily_usd", "weekly_usd", "monthly_usd")
    caps = {span: cap.removeprefix("$") for span, cap in caps.items()}
    if "name" in given:
        accounts.configure(services, given["name"], caps, by)
    else:
        accounts.set_budget(services, OVERALL, caps, by)
    return "The budget is set."


def set_limits(services: Services, given: Query, by: Actor) -> str:
    limits = _values(given, "weight", "max_concurrency", "max_depth")
    accounts.configure(services, given.get("name", ""), limits, by)
    return "The limits are set."


def reset_account(services: Services, given: Query, by: Actor) -> str:
    accounts.reset(services, given.get("name", ""), by)
    return "The settings file's budgets and limits apply again."


CONFIRMATIONS: dict[str, View] = {
    "/jobs/cancel": partial(confirm, "Cancel"),
    "/jobs/retry": partial(confirm, "Retry"),
}
ACTIONS: dict[str, Action] = {
    "/jobs/cancel": cancel,
    "/jobs/retry": retry,
    "/providers/pause": partial(set_provider_paused, True),
    "/providers/resume": partial(set_provider_paused, False),
    "/accounts/pause": partial(set_account_paused, True),
    "/accounts/resume": partial(set_account_paused, False),
    "/accounts/limits": set_limits,
    "/accounts/reset": reset_account,
    "/budget": set_budget,
}


def _chosen(services: Services, given: Query) -> JobFilter:
    if not (filters := filters_of(given)):
        raise InvalidRequest("Name a job, or give a filter")
    return read_filter(services, filters)


def _values(given: Query, *names: str) -> dict[str, str]:
    if not (values := {name: given[name].lower() for name in names if name in given}):
        raise InvalidRequest("Fill in at least one field. Nothing was changed.")
    return values


def _preview(services: Services, conditions: list[ColumnElement[bool]]) -> Preview:
    count, texts = queries.sample(services.db, conditions, MAX_PRICED, MAX_PRICED_BYTES)
    if not (priced := len(texts)):
        return Preview(count, count)
    requests = map(Request.model_validate_json, texts)
    try:
        found = estimate_requests(services.settings, priced, requests, None)
    except (ConfigError, ValidationError):  # A price is not known, or a later release stored a job.
        return Preview(count, count)
    calls = sum(each.calls for each in stats.traffic(services.db, services.db.now() - 60).values())
    seconds = found.seconds * count / priced if found.seconds else calls and 60 * count / calls
    most, with_retries = (
        usd and usd * count / priced for usd in (found.most_usd, found.most_with_retries_usd)
    )
    return Preview(count, priced, most, with_retries, seconds or None)
