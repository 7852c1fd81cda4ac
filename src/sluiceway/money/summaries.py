"""Summing up each past day of the ledger once, so that a report need not read all of its calls.

A summary only repeats what the ledger says. A day is summed up when none of its calls is open, and
whatever changes or deletes one of those calls later must `drop` the day's summary in the same
transaction. Both hold the lock named "settle". A report reads the ledger for a day with no summary.
"""

from collections.abc import Iterable, Iterator

from sqlalchemy import Connection, delete, exists, func, insert, literal, select

from sluiceway.models import attempts
from sluiceway.models.tables import summaries
from sluiceway.money.usage import DAY_S, LEDGER, SUMMARY_KINDS, SUMMARY_SUMS, summarized_days
from sluiceway.sql.database import Database

GRACE_S = 3600  # After a day's end, for the calls that began in it to be committed.


def catch_up(db: Database) -> Iterator[int]:
    """Sum up the past days that have calls and no summary. It yields each, and may be stopped."""
    today = int((db.now() - GRACE_S) // DAY_S)
    with db.transaction(read_only=True, bulk=True) as connection:
        done = summarized_days(connection)
    day = -1
    while (day := _next_day_with_calls(db, day, today)) < today:
        if day not in done and _sum_up(db, day):
            yield day


def drop(connection: Connection, started_at: Iterable[float]) -> None:
    """Drop the summaries that cover the calls which began at these times."""
    days = {int(moment // DAY_S) for moment in started_at}
    is_stale = (summaries.c.kind.in_(SUMMARY_KINDS), summaries.c.utc_day.in_(days))
    connection.execute(delete(summaries).where(*is_stale))


def _next_day_with_calls(db: Database, after: int, default: int) -> int:
    started_at = attempts.c.started_at
    ((first,),) = db.execute(select(func.min(started_at)).where(started_at >= (after + 1) * DAY_S))
    return default if first is None else int(first // DAY_S)


def _sum_up(db: Database, day: int) -> bool:
    """Store a day's summaries, unless it has an open call or another worker has just done so."""
    is_its_call = (LEDGER.time >= day * DAY_S, LEDGER.time < (day + 1) * DAY_S)
    is_open = exists().where(*is_its_call, attempts.c.billing == "held")
    with db.transaction(bulk=True) as connection:
        db.lock(connection, "settle")
        if day in summarized_days(connection) or connection.scalar(select(is_open)):
            return False
        made_at = db.now()
        for kind, names in SUMMARY_KINDS.items():
            sums = LEDGER.grouped(names, SUMMARY_SUMS).where(*is_its_call).subquery()
            number = func.row_number().over()
            marked = select(literal(kind), literal(day), number, literal(made_at), *sums.c)
            columns = ("kind", "utc_day", "number", "made_at", *names, *SUMMARY_SUMS)
            connection.execute(insert(summaries).from_select(columns, marked))
    return True
