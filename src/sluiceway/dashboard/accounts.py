"""The list of accounts, one account's page, and setting budgets, limits and pauses."""

import heapq
from functools import partial

from sluiceway.dashboard import forms
from sluiceway.dashboard.forms import Action
from sluiceway.dashboard.pages import PAGE_SIZE, Dashboard, Page, Query, View
from sluiceway.dashboard.submissions import Done
from sluiceway.features.accounts import manage
from sluiceway.features.accounts.key_options import CAPS
from sluiceway.money.budgets import OVERALL
from sluiceway.queue.changes import Actor
from sluiceway.queue.services import Services

# The fields of the forms, each with what it means when it is emptied.
BUDGET = dict.fromkeys(CAPS, "unlimited")
LIMITS = {"weight": "1", "max_concurrency": "unlimited", "max_depth": "unlimited"}


def accounts(dashboard: Dashboard, query: Query) -> Page:
    dashboard.begin_snapshot()
    today, month = (dashboard.activity.spend_by_account(whole) for whole in (False, True))
    (status, reading), settings = dashboard.snapshot_of_jobs(), dashboard.services.settings
    controls, running = reading.controls, reading.running
    waiting = {each.account: each.waiting for each in status.accounts}
    columns = {"waiting": waiting, "today": today, "month": month}
    sort = query["sort"] if query.get("sort") in columns else "waiting"
    search = query.get("search", "")

    known = {*waiting, *running, *month, *manage.configured_accounts(dashboard.services)}
    names = [name for name in known if search.casefold() in name.casefold()]
    shown = heapq.nsmallest(
        PAGE_SIZE, names, key=lambda name: (-columns[sort].get(name, 0), -month.get(name, 0), name)
    )
    context = {
        "accounts": dashboard.activity.spenders(shown),
        "count": len(names),
        "backlogs": {each.account: each for each in status.accounts},
        "running": running,
        "paused": controls.paused_accounts,
        "limits_of": lambda name: controls.limits(name, settings),
        "sort": sort,
        "search": search,
        "is_searched_name_shown": search in shown,
    }
    return Page("accounts.html", context)


def account(dashboard: Dashboard, query: Query) -> Page:
    name = manage.checked_account(query.get("name"))
    status, reading = dashboard.snapshot_of_jobs()
    context = {
        "name": name,
        "is_paused": name in reading.controls.paused_accounts,
        "limits": reading.controls.limits(name, dashboard.services.settings),
        "backlog": next((each for each in status.accounts if each.account == name), None),
        "running": reading.running[name],
        "spender": dashboard.activity.spenders([name])[0],
        "chart": dashboard.activity.daily_chart(name),
    }
    return Page("account.html", context)


def set_paused(paused: bool, services: Services, given: Query, by: Actor) -> Done:
    manage.set_paused(services, name := given.get("name", ""), paused, by)
    return Done(f"Paused {name}. Its jobs wait, and none fails." if paused else f"Resumed {name}.")


def save(services: Services, given: Query, by: Actor) -> Done:
    """Set an account's budgets and limits together. With no account, set the overall budgets."""
    if not (values := forms.changed(given, BUDGET | LIMITS if "name" in given else BUDGET)):
        return Done("Nothing was changed.")
    if "name" in given:
        manage.configure(services, given["name"], values, by)
    else:
        manage.set_budget(services, OVERALL, values, by)
    return Done("Saved. It applies at once.")


def reset(services: Services, given: Query, by: Actor) -> Done:
    manage.reset(services, given.get("name", ""), by)
    return Done("The settings file's budgets and limits apply again.")


PAGES: dict[str, View] = {"/accounts": accounts, "/accounts/one": account}
ACTIONS: dict[str, Action] = {
    "/accounts/pause": partial(set_paused, True),
    "/accounts/resume": partial(set_paused, False),
    "/accounts/reset": reset,
    "/budget": save,
}
