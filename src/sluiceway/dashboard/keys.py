"""The keys of the HTTP API: their list, one key's page, and making, changing and ending them."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from redis import RedisError

from sluiceway.config.problems import BadValues
from sluiceway.dashboard import forms
from sluiceway.dashboard.accounts import BUDGET
from sluiceway.dashboard.forms import Action
from sluiceway.dashboard.pages import PAGE_SIZE, Dashboard, Page, Query, View
from sluiceway.dashboard.submissions import Done
from sluiceway.features.accounts import keys, manage, refusals
from sluiceway.features.accounts.key_options import KeyInfo, NewKey
from sluiceway.features.accounts.refusals import Refusal
from sluiceway.formatting import local_time
from sluiceway.money.budgets import BudgetState, key_scope, periods_of
from sluiceway.queue import changes
from sluiceway.queue.changes import Actor, ChangeFilter
from sluiceway.queue.services import Services
from sluiceway.schemas import PRIORITIES

CHANGES_SHOWN = 10
# A key's options, each with what its field means when it is emptied.
OPTIONS = {"name": "", "routes": "*", "max_priority": "medium", "expires": "never"} | BUDGET


class KeyUse(NamedTuple):
    """A key, with what it has spent and how its requests have fared."""

    key: KeyInfo
    today: BudgetState
    week: BudgetState
    month: BudgetState
    last_used_at: datetime | None
    refusals: list[Refusal] | None  # None if Redis is unavailable.


def key_list(dashboard: Dashboard, query: Query) -> Page:
    services, search = dashboard.services, query.get("search", "")
    count, found = keys.search(services.db, search, PAGE_SIZE)
    context = {"uses": _uses(services, found), "count": count, "search": search}
    return Page("keys.html", context | {"priorities": PRIORITIES})


def one_key(dashboard: Dashboard, query: Query) -> Page:
    services = dashboard.services
    key = keys.one(services.db, query.get("id", ""))
    (use,) = _uses(services, [key])
    among = ChangeFilter.model_validate({"subject": key_scope(key.id), "limit": CHANGES_SHOWN})
    context = {"key": key, "use": use, "changes": changes.newest(services.db, among)}
    return Page("key.html", context | {"subject": among.subject, "priorities": PRIORITIES})


def create(services: Services, given: Query, by: Actor) -> Done:
    options = {field: text for field in OPTIONS if (text := given.get(field, "").strip())}
    account = forms.account_as_meant(services, given.get("account", ""))
    made = keys.create(services, options | {"account": account}, by)
    return _with_secret(made, f"Made {made.id} for {made.account}.")


def update(services: Services, given: Query, by: Actor) -> Done:
    if not (options := forms.changed(given, OPTIONS)):
        return Done("Nothing was changed.")
    if options.get("name") == "":
        raise BadValues({"name": "a name can be changed, but not removed"})
    keys.change(services, given.get("id", ""), options, by)
    return Done("The key is saved.")


def rotate(services: Services, given: Query, by: Actor) -> Done:
    grace = given.get("grace", "").strip() or None
    made, ending = keys.rotate(services, given.get("id", ""), {"grace": grace}, by), "within 5 s"
    if made.grace_ends_at:
        ending = f"at {local_time(made.grace_ends_at, services.settings.budget.timezone)}"
    return _with_secret(made, f"Rotated {made.id}. Its old secret stops working {ending}.")


def revoke(services: Services, given: Query, by: Actor) -> Done:
    key = keys.revoke(services, given.get("id", ""), by)
    return Done(f"Revoked {key.id}. Every server refuses it within 5 s.")


PAGES: dict[str, View] = {"/keys": key_list, "/keys/one": one_key}
ACTIONS: dict[str, Action] = {
    "/keys/create": create,
    "/keys/update": update,
    "/keys/rotate": rotate,
    "/keys/revoke": revoke,
}


def _uses(services: Services, found: Sequence[KeyInfo]) -> list[KeyUse]:
    key_ids, today = [key.id for key in found], services.today()
    periods = [period for key_id in key_ids for period in periods_of(key_scope(key_id), today)]
    budgets = manage.read_budgets(services, periods)
    used_at, refused = keys.last_used(services.db, key_ids), {}
    with suppress(RedisError):  # A leaked key must be revocable all the same.
        refused = refusals.latest(services, key_ids)
    return [
        KeyUse(key, day, week, month, used_at.get(key.id), refused.get(key.id))
        for key, day, week, month in zip(
            found, budgets[::3], budgets[1::3], budgets[2::3], strict=True
        )
    ]


def _with_secret(made: NewKey, message: str) -> Done:
    """Show a new secret. The message is stored and logged, so only the page has the secret."""
    page = Page("secret.html", {"made": made, "what_was_done": message})
    return Done(f"{message} Its secret is shown only once: rotate the key if it is lost.", page)
