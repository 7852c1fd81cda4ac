"""Budgets, limits and pauses that operators set while the system runs.

They are in SQL because Redis may come back empty. Each is a row of subject, name and value:

    a budget's scope    a span, such as daily_usd              dollars, or "unlimited"
    a limit's name      an account                             a number, or "unlimited"
    "paused"            a provider                             "yes", or "failover"
    "paused_account"    an account                             "yes"

A worker that cannot reach Redis reports that here too, under the subject "cut_off".
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple, get_args

from sqlalchemy import Connection, delete, select

from sluiceway.models import overrides
from sluiceway.queue.controls import Controls, LimitName
from sluiceway.sql.database import Database
from sluiceway.sql.rows import given_rows, insert_rows, rows

PAUSED_PROVIDER, PAUSED_ACCOUNT = "paused", "paused_account"
CUT_OFF = "cut_off"
LIMITS: tuple[LimitName, ...] = get_args(LimitName)

_given = given_rows(overrides.c.subject, overrides.c.name)
_BY_SUBJECT = select(overrides).where(overrides.c.subject == _given.c.subject)
_BY_NAME = _BY_SUBJECT.where(overrides.c.name == _given.c.name)
_CONTROLS = select(overrides).where(
    overrides.c.subject.in_((PAUSED_PROVIDER, PAUSED_ACCOUNT, *LIMITS))
)


class Override(NamedTuple):
    subject: str
    name: str
    value: str


def controls(db: Database) -> Controls:
    """Read all pauses and stored limits, in one statement."""
    stored: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for subject, name, value in db.execute(_CONTROLS):
        stored[subject][name] = value
    limits: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for limit in LIMITS:
        for account, value in stored[limit].items():
            limits[account][limit] = value
    providers = stored[PAUSED_PROVIDER]
    return Controls(
        paused_providers=frozenset(providers),
        failover_providers=frozenset(name for name in providers if providers[name] == "failover"),
        paused_accounts=frozenset(stored[PAUSED_ACCOUNT]),
        stored_limits=dict(limits),
    )


def max_depths(connection: Connection, accounts: Iterable[str]) -> Controls:
    """Read only these accounts' `max_depth`, which is all that a submit needs."""
    wanted = rows({"subject": "max_depth", "name": account} for account in accounts)
    found = connection.execute(_BY_NAME, wanted)
    return Controls(stored_limits={row.name: {row.subject: row.value} for row in found})


def set_pause(connection: Connection, subject: str, name: str, how: str | None) -> None:
    """Store the pause of a provider or an account, or with None end it."""
    if how:
        write(connection, [Override(subject, name, how)])
    else:
        remove(connection, [subject], [name])


def cut_off_workers(db: Database) -> dict[str, str]:
    """The live workers that cannot reach Redis, each with its error."""
    with db.transaction(read_only=True) as connection:
        reports = _cut_off(connection)
    return {name: problem for name, (problem, until) in reports.items() if until > db.now()}


def set_cut_off(db: Database, worker: str, problem: str | None, seconds: float) -> None:
    """Report a worker's problem for this long, or withdraw it. Lapsed reports are dropped."""
    with db.transaction() as connection:
        now = db.now()
        lapsed = [name for name, (_, until) in _cut_off(connection).items() if until < now]
        remove(connection, [CUT_OFF], [worker, *lapsed])
        if problem:
            write(connection, [Override(CUT_OFF, worker, json.dumps([problem, now + seconds]))])


def _cut_off(connection: Connection) -> dict[str, tuple[str, float]]:
    return {name: json.loads(each) for name, each in read(connection, [CUT_OFF])[CUT_OFF].items()}


def read(connection: Connection, subjects: Collection[str]) -> dict[str, dict[str, str]]:
    values: dict[str, dict[str, str]] = {subject: {} for subject in subjects}
    for row in connection.execute(_BY_SUBJECT, rows({"subject": each} for each in values)):
        values[row.subject][row.name] = row.value
    return values


def write(connection: Connection, given: Iterable[Override]) -> None:
    insertion = insert_rows(connection.dialect.name, overrides, Override._fields)
    upsert = insertion.on_conflict_do_update(
        index_elements=overrides.primary_key, set_={"value": insertion.excluded.value}
    )
    connection.execute(upsert, rows(each._asdict() for each in sorted(given)))


def remove(connection: Connection, subjects: Collection[str], names: Collection[str]) -> None:
    among = (overrides.c.subject.in_(subjects), overrides.c.name.in_(names))
    connection.execute(delete(overrides).where(*among))
