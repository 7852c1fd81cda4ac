"""The history of changes to keys, budgets, limits and pauses, with who made each."""

from sluiceway.config.problems import BadValues, checked
from sluiceway.dashboard.pages import PAGE_SIZE, Dashboard, Page, Query, View
from sluiceway.queue import changes
from sluiceway.queue.changes import ChangeFilter
from sluiceway.schemas import Json


def history(dashboard: Dashboard, query: Query) -> Page:
    filters = {name: query[name] for name in ("subject", "actor") if name in query}
    before = query.get("before")
    context: Json = {"filters": filters, "before": before, "changes": [], "has_more": False}
    try:
        among = checked(ChangeFilter, filters | {"before": before, "limit": PAGE_SIZE + 1})
    except BadValues as error:
        return Page("history.html", context | {"problems": error.problems}, 400)
    found = changes.newest(dashboard.services.db, among)
    context |= {"changes": found[:PAGE_SIZE], "has_more": len(found) > PAGE_SIZE}
    return Page("history.html", context)


PAGES: dict[str, View] = {"/history": history}
