"""Acting once on a form that arrives twice, as after a double click or a reload.

Each page gives its forms a random token. The first submission with that token records that it has
begun, and later its result. A repeat finds the record, waits for the result, and reports that.
"""

import hashlib
import json
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from starlette.exceptions import HTTPException

from sluiceway.dashboard import store
from sluiceway.dashboard.pages import Page
from sluiceway.dashboard.sessions import SESSION_S
from sluiceway.errors import Unavailable
from sluiceway.sql.database import Database

UNDER_WAY = ""  # In place of a result.
REPEAT_WAIT_S, POLL_S = 30, 0.05


class Done(NamedTuple):
    """What an action did."""

    message: str
    page: Page | None = None  # To show now and never again. It is not stored.


def name_of(token: str | None, *contents: object) -> str:
    """Name a submission by its page's token and what it asks. With no token it is like no other."""
    text = json.dumps([token or secrets.token_hex(), *contents], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def once(db: Database, name: str, act: Callable[[], Done]) -> Done:
    """Act, unless the submission of this name has been acted on. One that fails may be sent again.

    The result is kept for as long as the session of its form can last.
    """
    give_up_at = time.monotonic() + REPEAT_WAIT_S
    while not store.add(db, "result", name, UNDER_WAY, SESSION_S):
        if message := result_of(db, name):
            return Done(message)
        if time.monotonic() > give_up_at:
            raise HTTPException(
                409,
                "This form was sent before, and its action has not reported yet. "
                "It is still at work, or a restart cut it short.",
            )
        time.sleep(POLL_S)
    try:
        done = act()
    except Exception:
        with suppress(Unavailable):
            store.remove(db, "result", name)
        raise
    with suppress(Unavailable):  # The action is done, and a page with a secret must still be shown.
        store.change(db, "result", name, done.message)
    return done


def result_of(db: Database, name: str) -> str | None:
    return store.get(db, "result", name) or None
