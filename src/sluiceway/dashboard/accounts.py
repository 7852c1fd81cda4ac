"""The list of accounts, and one account's page."""

import heapq

from sluiceway.dashboard.pages import PAGE_SIZE, Dashboard, Page, Query, View
from sluiceway.features.accounts.manage import checked_account


def accounts(dashboard: Dashboard, query: Query) -> Page:
    dashboard.begin_snapshot()
    today, month = (dashboard.activity.spend_by_account(whole) for whole in (False, True))
    (status, reading), settings = dashboard.snapshot_of_jobs(), dashboard.services.settings
    controls, running = reading.controls, reading.running
    waiting = {each.account: each.waiting for each in status.accounts}
    columns = {"waiting": waiting, "today": today, "month": month}
    sort = query["sort"] if query.get("sort") in columns else "waiting"
    search = query.get("search", "")

    known = {*waiting, *running, *month, *controls.paused_accounts, *controls.stored_limits}
    known |= {*settings.accounts, *settings.budget.accounts} - {"*"}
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
    }
    return Page("accounts.html", context)


def account(dashboard: Dashboard, query: Query) -> Page:
    name = checked_account(query.get("name"))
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


PAGES: dict[str, View] = {"/accounts": accounts, "/accounts/one": account}
