"""Cancelling and retrying jobs, and pausing a provider."""

from functools import partial

from starlette.responses import Response

from sluiceway.config.problems import BadValues
from sluiceway.dashboard import quotes
from sluiceway.dashboard.forms import Action
from sluiceway.dashboard.jobs import filters_of
from sluiceway.dashboard.pages import Dashboard, Page, Query, View
from sluiceway.dashboard.quotes import Cost, Quote, Verb
from sluiceway.dashboard.security import redirect, url
from sluiceway.dashboard.submissions import Done
from sluiceway.errors import InvalidRequest
from sluiceway.formatting import dollars
from sluiceway.monitoring.diagnosis import pause_effect
from sluiceway.monitoring.reading import read
from sluiceway.queue import actions, queries
from sluiceway.queue.changes import Actor
from sluiceway.queue.filters import read_filter
from sluiceway.queue.services import Services
from sluiceway.schemas import Json

# A cancel costs nothing and may be urgent, so what its jobs would have cost is only sampled.
CANCEL_SAMPLE = 500


def confirm(verb: Verb, dashboard: Dashboard, query: Query) -> Page | Response:
    """Choose the jobs that match, and say how many they are, their cost and roughly their time."""
    services, filters = dashboard.services, filters_of(query)
    try:
        among = read_filter(services, filters)
    except BadValues:
        return redirect(url("/jobs", **filters))  # The list shows each problem beside its field.
    if verb == "cancel":
        job_ids = actions.to_cancel(services.db, among)
        priced = job_ids[:: len(job_ids) // CANCEL_SAMPLE + 1]
    else:
        priced = job_ids = actions.to_retry(services.db, among, bool(among.degraded))
    context: Json = {"verb": verb, "filters": filters, "count": len(job_ids), "priced": len(priced)}
    if job_ids:
        cost = quotes.cost_of(services, priced)
        name = quotes.keep(services.db, Quote(verb=verb, job_ids=job_ids, most_usd=cost.most_usd))
        scaled = Cost._make(each and each * len(job_ids) / len(priced) for each in cost)
        context |= {"cost": scaled, "action": url(f"/jobs/{verb}", quote=name)}
    back = url("/jobs/one", id=among.id) if among.id and job_ids else url("/jobs", **filters)
    return Page("confirm.html", context | {"here": back})


def cancel(services: Services, given: Query, by: Actor) -> Done:
    """Cancel the jobs of a quote, or the one job whose page has the button."""
    if "id" in given:
        job_ids = [queries.one(services.db, given["id"]).id]
    else:
        job_ids = _quote(services, "cancel", given).job_ids
    return Done(str(actions.cancel(services, job_ids)))


def retry(services: Services, given: Query, by: Actor) -> Done:
    quote = _quote(services, "retry", given)
    if quote.most_usd is not None:
        # A reload may have changed a price or a route, or a conversation may have grown.
        most_usd = quotes.cost_of(services, quote.job_ids).most_usd
        if most_usd is None or most_usd > quote.most_usd:
            raise InvalidRequest(
                "Nothing was retried, since these jobs could now cost more than the "
                f"{dollars(quote.most_usd)} that was shown. Ask again for the new figure."
            )
    return Done(str(actions.retry(services, quote.job_ids)))


def set_provider_paused(paused: bool, services: Services, given: Query, by: Actor) -> Done:
    if (name := given.get("name", "")) not in read(services).providers:
        raise InvalidRequest(f"No provider is named {name!r}")
    actions.set_paused(services, name, paused, by, failover="failover" in given)
    if not paused:
        return Done(f"Resumed {name}.")
    return Done(f"Paused {name}. Calls under way will finish. {pause_effect(read(services), name)}")


CONFIRMATIONS: dict[str, View] = {
    "/jobs/cancel": partial(confirm, "cancel"),
    "/jobs/retry": partial(confirm, "retry"),
}
ACTIONS: dict[str, Action] = {
    "/jobs/cancel": cancel,
    "/jobs/retry": retry,
    "/providers/pause": partial(set_provider_paused, True),
    "/providers/resume": partial(set_provider_paused, False),
}


def _quote(services: Services, verb: Verb, given: Query) -> Quote:
    if "quote" not in given:
        raise InvalidRequest("Choose the jobs from their list first")
    return quotes.kept(services.db, verb, given["quote"])
