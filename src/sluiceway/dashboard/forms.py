"""Reading what a visitor typed as they meant it."""

import re
from collections.abc import Callable, Mapping

from sluiceway.dashboard.pages import Query
from sluiceway.dashboard.submissions import Done
from sluiceway.features.accounts import keys, manage
from sluiceway.features.accounts.key_options import SECRET
from sluiceway.queue import filters
from sluiceway.queue.changes import Actor
from sluiceway.queue.services import Services

# An action takes its form's fields, and says what it did.
Action = Callable[[Services, Query, Actor], Done]

NAMES = ("api_key", "user", "run", "entity")


def as_meant(services: Services, path: str, query: Query) -> dict[str, str]:
    """Correct a page's query. The page's form then shows the values that were used.

    A stray space is dropped, a job's short id becomes its whole id, a key's secret becomes the
    key's id, and a period that goes until a date includes that day.
    """
    account_field = "name" if path == "/accounts/one" else "account"
    meant = {}
    for field, typed in query.items():
        text = SECRET.sub(lambda secret: _key_id(services, secret[0]), typed)
        if field == account_field:
            meant[field] = account_as_meant(services, text)
        elif field in NAMES and text != text.strip() and filters.is_used(services.db, field, text):
            meant[field] = text
        else:
            meant[field] = text.strip()
    if re.fullmatch(r"\d{4}-\d\d-\d\d", meant.get("until", "")):
        meant["until"] += " 24:00"
    if path.startswith("/jobs") and meant.get("id"):
        meant["id"] = filters.whole_id(services.db, meant["id"])
    return {field: text for field, text in meant.items() if text}


def account_as_meant(services: Services, name: str) -> str:
    """Drop the spaces around a name, unless an account really has them in its name."""
    return name if name != name.strip() and manage.is_known(services, name) else name.strip()


def changed(given: Query, blanks: Mapping[str, str]) -> dict[str, str]:
    """Return the fields of a settings form that the visitor changed, of those named in `blanks`.

    `blanks` says what an emptied field means. A field that still has the value that it was shown
    with is left out, so that saving neither undoes another operator's change nor stores a value
    that came from the settings file.
    """
    return {
        field: given[field].strip() or blank
        for field, blank in blanks.items()
        if field in given and given[field] != given.get(f"was_{field}")
    }


def _key_id(services: Services, secret: str) -> str:
    """Return the id of the key with this secret. Only the secret's hash reaches SQL."""
    found = keys.by_digest(services.db, [keys.digest(secret)])
    return next((key.id for key in found.values()), "sw-...")
