"""Reading the ledger, its summaries, and the daily totals of what has been deleted from it."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import compress
from typing import Any

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Select,
    Text,
    case,
    cast,
    func,
    literal_column,
    null,
    or_,
    select,
    union_all,
)

from sluiceway.models import attempts, jobs
from sluiceway.models.tables import TOTAL_SUMS, summaries, totals
from sluiceway.money import texts
from sluiceway.queue import prefixes
from sluiceway.queue.queries import JobFilter
from sluiceway.schemas import Attempt, Grouping, Usage
from sluiceway.sql.database import LARGE, Database
from sluiceway.units import day_of, to_usd

By = Grouping | tuple[Grouping, ...] | None
Names = tuple[str | None, ...]
Query = Select[*tuple[Any, ...]]

DAY_S = 86_400
# The names that each kind of summary is grouped by, the smallest kind first. One summary by all the
# names together could have nearly as many rows as the ledger.
SUMMARY_KINDS = {
    "model": ("day", "provider", "model", "prompt_version"),
    "account": ("day", "account", "api_key", "provider", "model"),
    "run": ("day", "run", "provider", "model"),
    "user": ("day", "account", "api_key", "user"),
}
SUMMARY_SUMS = tuple(name for name in TOTAL_SUMS if name in summaries.c)

_QUARTER_HOUR = 900  # Every time zone's midnight falls on one.
_SUMS = (*TOTAL_SUMS, "held")  # As `Usage` names them, less the "_usd" of money.
_COUNTS = frozenset(_SUMS).intersection(Usage.model_fields)
_ZERO = literal_column("0", BigInteger)


@dataclass(frozen=True)
class Source:
    """Rows that add to usage. A name that they lack is NULL, and an amount that they lack is 0."""

    time: ColumnElement[float]
    names: Mapping[str, ColumnElement[Any]]
    amounts: Mapping[str, ColumnElement[Any]]
    conditions: tuple[ColumnElement[bool], ...] = ()

    def grouped(self, fields: Sequence[str], sums: Sequence[str] = _SUMS) -> Query:
        names = (self.names.get(field, cast(null(), Text)) for field in fields)
        added = (func.coalesce(func.sum(self.amounts.get(name, _ZERO)), 0) for name in sums)
        query = select(*names, *(cast(each, BigInteger) for each in added)).where(*self.conditions)
        return query.group_by(*(literal_column(str(n + 1)) for n in range(len(fields))))

    def matching(self, among: JobFilter) -> list[ColumnElement[bool]]:
        found = among.payer_conditions(self.names)
        if among.since is not None:
            found.append(self.time >= among.since)
        if among.until is not None:
            found.append(self.time < among.until)
        return found


def _if(condition: ColumnElement[bool], amount: Any = 1) -> ColumnElement[int]:
    return case((condition, amount), else_=0)


WAS_SENT = attempts.c.billing != "unsent"
_TOKENS = (
    *("input_tokens", "cached_tokens", "cache_write_tokens"),
    *("output_tokens", "reasoning_tokens"),
)
LEDGER = Source(
    attempts.c.started_at,
    dict(attempts.c.items()),
    {
        "calls": _if(WAS_SENT),
        **{name: attempts.c[name] for name in (*_TOKENS, "cost", "prompt_cache_saved")},
        **{
            name: _if(attempts.c.billing == name, attempts.c.hold) for name in ("uncertain", "held")
        },
        "batched_calls": _if(attempts.c.batch.is_not(None) & WAS_SENT),
        "batch_saved": attempts.c.discount,
    },
)
# A job's row has no day, so its savings are grouped by the number of their quarter hour.
_quarter = cast(cast(func.floor(jobs.c.finished_at / _QUARTER_HOUR), BigInteger), Text)
SAVINGS = Source(
    jobs.c.finished_at,
    dict(jobs.c.items(), day=_quarter),
    {"saved": jobs.c.saved},
    (jobs.c.saved > _ZERO,),
)
TOTALS = Source(totals.c.day_start, dict(totals.c.items()), dict(totals.c.items()))
SUMMARIES = Source(
    summaries.c.utc_day * DAY_S, dict(summaries.c.items()), dict(summaries.c.items())
)


def add_up(db: Database, among: JobFilter, by: By, timezone: str) -> dict[Any, Usage]:
    """Sum the ledger. Of the filter, only the names of who pays and the times apply.

    The keys have the shape of `by`: a name, a tuple of names, or None for the one total.
    """
    fields = fields_of(by)
    kind = _summary_kind(fields, among)
    others = [each.grouped(fields).where(*each.matching(among)) for each in (SAVINGS, TOTALS)]
    with db.transaction(read_only=True, bulk=True) as connection:
        while True:
            days = summarized_days(connection, among.since, among.until) if kind else {}
            parts = [*_calls(fields, among, kind, days), *others]
            sums = read_sums(connection, parts, fields, timezone)
            # A summary that was dropped meanwhile would be missing from the sums.
            if not days or days.items() <= summarized_days(connection).items():
                break
    groups = sorted(sums, key=lambda names: [name or "" for name in names])
    return {
        names if isinstance(by, tuple) else next(iter(names), None): _usage(sums[names])
        for names in groups
    }


def summarized_days(
    connection: Connection, since: float | None = None, until: float | None = None
) -> dict[int, float]:
    """The whole days between these times that have a summary, and when each was made."""
    query = select(summaries.c.utc_day, summaries.c.made_at)
    found = connection.execute(query.where(summaries.c.kind == "model", summaries.c.number == 1))
    start, end = since or 0, math.inf if until is None else until
    return {day: made_at for day, made_at in found if start <= day * DAY_S <= end - DAY_S}


def _summary_kind(fields: Sequence[str], among: JobFilter) -> str | None:
    """Choose a summary that has the names which a report needs, if there is one."""
    if among.api_key or among.user or among.run:  # An index finds their calls sooner.
        return None
    needed = {*fields, "account"} if among.account else {*fields}
    return next((kind for kind, names in SUMMARY_KINDS.items() if needed.issubset(names)), None)


def _calls(
    fields: Sequence[str], among: JobFilter, kind: str | None, days: Collection[int]
) -> list[Query]:
    """Queries for the calls' sums: from the summaries of these days, and else from the ledger."""
    ledger = LEDGER.grouped(fields).where(*LEDGER.matching(among))
    if not days:
        return [ledger]
    # The gaps around the days are spelt as ranges, so that the ledger's index finds their calls.
    starts = [0, *sorted((day + 1) * DAY_S for day in days if day + 1 not in days)]
    ends = [*sorted(day * DAY_S for day in days if day - 1 not in days), math.inf]
    gaps = ((LEDGER.time >= a) & (LEDGER.time < b) for a, b in zip(starts, ends, strict=True))
    chosen = (summaries.c.kind == kind, summaries.c.utc_day.in_(days))
    summed = SUMMARIES.grouped(fields).where(*chosen, *among.payer_conditions(summaries.c))
    return [ledger.where(or_(*gaps)), summed]


def read_sums(
    connection: Connection, parts: Sequence[Query], fields: Sequence[str], timezone: str
) -> dict[Names, Counter[str]]:
    """Add up these grouped queries, in one statement so that a job being deleted counts once."""

    def name(field: str, value: str | None) -> str | None:
        if field == "day" and value and value.isdigit():
            return day_of(int(value) * _QUARTER_HOUR, timezone)
        return value or None

    sums: defaultdict[Names, Counter[str]] = defaultdict(Counter)
    for row in connection.execute(union_all(*parts)):
        amounts = row[len(fields) :]
        # Most amounts are 0, and a report by user may have 100,000 rows.
        nonzero = dict(compress(zip(_SUMS, amounts, strict=True), amounts))
        sums[tuple(map(name, fields, row))].update(nonzero)
    return sums


def fields_of(by: By) -> tuple[Grouping, ...]:
    return (by,) if isinstance(by, str) else by or ()


def attempts_of(db: Database, job_id: str) -> list[Attempt]:
    kept = select(jobs.c.request, jobs.c.reply).where(jobs.c.id == job_id)
    query = select(attempts).where(attempts.c.job_id == job_id).order_by(attempts.c.number)
    with db.transaction(read_only=True, size=LARGE) as connection:
        found = prefixes.read(connection, query)
        # Read second, since a reply is stored together with the response that refers to it.
        request, reply = next(iter(prefixes.read(connection, kept)), (None, None))

    def body(stored: str | None, kept: str | None) -> Any:
        return json.loads(texts.restore(stored, kept)) if stored and request else None

    return [
        Attempt.model_validate(
            row._asdict()
            | {
                "request": body(row.request, request),
                "response": body(row.response, reply),
                "price": json.loads(row.price or "null"),
                "started_at": datetime.fromtimestamp(row.started_at, UTC),
                "settled_at": row.settled_at and datetime.fromtimestamp(row.settled_at, UTC),
                "cost_usd": to_usd(row.cost),
                "hold_usd": to_usd(row.hold),
                "uncertain_usd": to_usd(row.hold if row.billing == "uncertain" else 0),
            }
        )
        for row in found
    ]


def _usage(sums: Counter[str]) -> Usage:
    counts = {name: amount for name, amount in sums.items() if name in _COUNTS}
    money = {f"{name}_usd": to_usd(amount) for name, amount in sums.items() if name not in _COUNTS}
    return Usage.model_validate(counts | money)
