"""Storing new jobs: their keys, the limits on queues, and their place in a backlog."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from sqlalchemy import Connection, Select, case, func, select, text

from sluiceway.config import Settings
from sluiceway.config.sections import QueuesSettings
from sluiceway.errors import InvalidRequest, QueueFull
from sluiceway.models import jobs
from sluiceway.models.tables import UNSTARTED
from sluiceway.queue import edits, overrides, prefixes, transitions
from sluiceway.queue.backlog import Message, Partition
from sluiceway.queue.queries import identical
from sluiceway.schemas import FALLBACK_SOURCES, PRIORITIES, Json
from sluiceway.sql.database import Database
from sluiceway.sql.rows import given_rows, rows

_NEW = (
    *(
        "id",
        "state",
        "namespace",
        "priority",
        "account",
        "run",
        "key",
        "entity",
        "route",
        "request",
    ),
    *("canvas", "fingerprint", "live_key", "conversation", "occurrence", "retry_of", "created_at"),
    *(
        "deadline_at",
        "backlog",
        "position",
        "due_at",
        "waiting_for",
        "input_estimate",
        "max_tokens",
    ),
    *("published_at", "prompt_version", "trace", "has_fallback", "request_size", "turn_at"),
    *("api_key", "user", "is_transient"),
)
_LOW = PRIORITIES.index("low")
_keys = given_rows(jobs.c.live_key)
# Only a request with an entity can have a history, so no other is read for it.
_has_history = case(
    (jobs.c.entity.is_not(None), jobs.c.request.contains('"history":')), else_=False
)
_IDENTITY = (*jobs.c["account", "fingerprint", "entity"], _has_history.label("history"))
_KEY_HOLDERS = select(*jobs.c["live_key", "id", "state", "source"], *_IDENTITY).join(
    _keys, jobs.c.live_key == _keys.c.live_key
)

Lock = Callable[[str], None]


@dataclass
class Added:
    """What storing some jobs came to, and what the caller must now publish."""

    job_ids: list[str] = field(default_factory=list)  # A known key gives the earlier job's id.
    messages: list[Message] = field(default_factory=list)
    waiting: set[Partition] = field(default_factory=set)  # To announce to the dispatcher.
    misused_ids: list[str] = field(default_factory=list)  # They name other requests already.


class _KeyTaken(Exception):
    """Another submitter stored the same key first."""


def add(
    db: Database,
    new: Sequence[Json],
    slots: Mapping[Partition, int],
    limits: Settings | None = None,
    replace: bool = False,
) -> Added:
    """Store all of these job rows, which share one namespace, or none of them.

    `slots` says how many of each partition are queued at once; the rest go to the backlog. The rows
    are changed in place.

    With `replace`, a row takes its key over from a different request or a fallback answer.
    """
    while True:
        with suppress(_KeyTaken), db.transaction() as connection:
            added = Added()
            wanted = _without_repeated_retries(db, connection, new)
            fresh, outdated = _resolve_keys(connection, wanted, replace, added)
            added.messages += _free_keys(db, connection, outdated)
            if limits and fresh:
                lock = partial(db.lock, connection)
                excess = _check_limits(connection, fresh, limits, lock)
                added.messages += _shed(
                    db, connection, fresh[0]["namespace"], excess, limits.queues
                )
            if fresh:
                _number_occurrences(connection, fresh, partial(db.lock, connection))
                _set_states(fresh, Counter(slots), db.now())
                _insert(connection, fresh, added)
            return added


def add_within(
    db: Database, connection: Connection, new: Sequence[Json], limits: Settings
) -> Added:
    """Store all of these rows or none, in the backlog, in the caller's transaction.

    That transaction may be long, so this takes none of our locks, and sheds no job. The rows must
    hold their whole requests, since sharing a prefix takes a lock. It uses no savepoint either: on
    SQLite, releasing one that came before any write would commit.
    """
    while True:
        added = Added()
        fresh, outdated = _resolve_keys(connection, new, False, added)
        if not fresh:
            return added
        if _check_limits(connection, fresh, limits, lambda name: None):
            higher = _unstarted(fresh[0]["namespace"]).where(jobs.c.priority < _LOW)
            if _count(connection, higher, most := limits.queues.max_total or 0) + len(fresh) > most:
                raise _full(limits.queues)
        _free_keys(db, connection, outdated)
        _number_occurrences(connection, fresh, lambda name: None)
        _set_states(fresh, Counter(), db.now())
        try:
            _insert(connection, fresh, added)
            return added
        except _KeyTaken:
            edits.remove(connection, (row["id"] for row in fresh))


def _without_repeated_retries(
    db: Database, connection: Connection, new: Sequence[Json]
) -> Sequence[Json]:
    """Leave out the retries of jobs that another command has retried meanwhile."""
    if not (originals := [row["retry_of"] for row in new if row["retry_of"]]):
        return new
    db.lock(connection, "retry")
    done = set(connection.scalars(select(jobs.c.retry_of).where(jobs.c.retry_of.in_(originals))))
    return [row for row in new if row["retry_of"] not in done]


def _resolve_keys(
    connection: Connection, new: Sequence[Json], replace: bool, added: Added
) -> tuple[list[Json], list[str]]:
    """Return the rows whose keys name no job yet, and the jobs that must give up their keys."""
    keyed = [{"live_key": row["live_key"]} for row in new if row["live_key"]]
    if not keyed:
        added.job_ids += [row["id"] for row in new]
        return list(new), []
    found = connection.execute(_KEY_HOLDERS, rows(keyed))
    holders = {holder.live_key: holder._asdict() for holder in found}
    fresh, outdated = [], []
    for row in new:
        holder = holders.get(row["live_key"])
        if holder and not _takes_over_key(holder, row, replace):
            added.job_ids.append(holder["id"])
            continue
        if holder:
            outdated.append(holder["id"])
        if row["live_key"]:
            holders[row["live_key"]] = row | {"state": "queued", "source": None}
        added.job_ids.append(row["id"])
        fresh.append(row)
    return fresh, outdated


def _free_keys(db: Database, connection: Connection, holders: list[str]) -> list[Message]:
    """Take these jobs' keys away, and cancel those that have not ended."""
    if not holders:
        return []
    edits.free_keys(connection, holders)
    among = jobs.c.id.in_(holders)
    return transitions.end(connection, among, db.now(), "cancelled", "its row was edited").messages


def _takes_over_key(holder: Json, row: Json, replace: bool) -> bool:
    """Whether the new row takes the key from the job that holds it.

    Raises `InvalidRequest` if the key names a different request and may not be replaced.
    """
    is_same = _is_same_request(holder, row)
    if holder["id"] == row["id"]:
        return False
    if holder["state"] in ("failed", "cancelled") or holder["id"] == row["retry_of"]:
        return True
    if replace:
        return not is_same or holder["source"] in FALLBACK_SOURCES
    if not is_same:
        other = "another of these items" if "request" in holder else f"job {holder['id']}"
        raise InvalidRequest(
            f"key: {row['key']!r} already names a different request in this account and run "
            f"({other}). Use another key."
        )
    return False


def _is_same_request(earlier: Json, row: Json) -> bool:
    """Whether the earlier job's answer is the row's too. Each entity has a history of its own."""
    has_history = earlier["history"] or row["history"]
    names = ("account", "fingerprint", *(["entity"] if has_history else []))
    return all(earlier[name] == row[name] for name in names)


def _check_limits(connection: Connection, fresh: list[Json], settings: Settings, lock: Lock) -> int:
    """Raise `QueueFull` if the rows do not fit, or return how many low jobs must make room."""
    by_account = Counter(row["account"] for row in fresh)
    controls = overrides.max_depths(connection, by_account)
    for account, count in sorted(by_account.items()):
        if depth := controls.limits(account, settings).max_depth:
            lock(f"account:{account}")
            own = select(jobs.c.account).where(text(UNSTARTED), jobs.c.account == account)
            if _count(connection, own, depth) + count > depth:
                raise QueueFull(f"The account {account!r} is at its max_depth of {depth}")

    limits, unstarted = settings.queues, _unstarted(fresh[0]["namespace"])
    by_rank = Counter(row["priority"] for row in fresh)
    depths = {rank: limits.of(PRIORITIES[rank]).max_depth for rank in by_rank}
    if limits.max_total or any(depths.values()):
        lock("queues")
    for rank, depth in depths.items():
        own = unstarted.where(jobs.c.priority == rank)
        if depth and _count(connection, own, depth) + by_rank[rank] > depth:
            raise QueueFull(f"The {PRIORITIES[rank]} queue is at its max_depth of {depth}")
    if not limits.max_total:
        return 0
    excess = _count(connection, unstarted, limits.max_total) + len(fresh) - limits.max_total
    if excess > len(fresh) - by_rank[_LOW]:
        raise _full(limits)
    return max(0, excess)


def _shed(
    db: Database, connection: Connection, namespace: str, count: int, limits: QueuesSettings
) -> list[Message]:
    """Fail this many of the oldest low jobs, or raise `QueueFull` if there are fewer."""
    if not count:
        return []
    oldest = _unstarted(namespace).where(jobs.c.priority == _LOW).order_by(jobs.c.created_at)
    job_ids = connection.scalars(oldest.limit(count).with_for_update(skip_locked=True)).all()
    among = jobs.c.id.in_(job_ids)
    shed = transitions.end(connection, among, db.now(), "shed", "a higher job took its place")
    if shed.count < count:
        raise _full(limits)
    return shed.messages


def _unstarted(namespace: str) -> Select[str]:
    return select(jobs.c.id).where(text(UNSTARTED), jobs.c.namespace == namespace)


def _count(connection: Connection, query: Select[str], most: int) -> int:
    counted = select(func.count()).select_from(query.limit(most).subquery())
    return connection.execute(counted).scalar_one()


def _full(limits: QueuesSettings) -> QueueFull:
    return QueueFull(f"The queues are at their max_total of {limits.max_total}")


def _number_occurrences(connection: Connection, fresh: list[Json], lock: Lock) -> None:
    """Number the replaying jobs that have no key by how many identical ones came before."""
    numbered: dict[tuple[str, ...], int] = {}
    for row in (row for row in fresh if row["replay"] and not row["key"]):
        if not numbered:
            lock("replay")
        same = (row["run"], row["fingerprint"], row["account"], row["entity"])
        if same not in numbered:
            earlier = select(func.count()).where(*identical(*same))
            numbered[same] = connection.execute(earlier).scalar_one()
        row["occurrence"] = numbered[same]
        numbered[same] += 1


def partition_of(row: Json) -> Partition:
    return Partition.parse(row["backlog"], row["priority"], row["account"])


def _set_states(fresh: list[Json], slots: Counter[Partition], now: float) -> None:
    """Queue as many of each partition's jobs as it has slots for. The others wait."""
    for row in sorted(fresh, key=lambda row: row["turn_at"] or row["created_at"]):
        partition = partition_of(row)
        if has_slot := not row["due_at"] and slots[partition] > 0:
            slots[partition] -= 1
        row |= transitions.first_state(row, has_slot, now)


def _insert(connection: Connection, fresh: list[Json], added: Added) -> None:
    no_columns = {"chains": None, "prompt": None}
    stored = transitions.insert(connection, _NEW, (row | no_columns for row in fresh))
    uses = (prefixes.Use(row["id"], row["account"], row.get("chains", ())) for row in fresh)
    prefixes.store(connection, (use for use in uses if use.job_id in stored))
    for row in fresh:
        if row["id"] not in stored:
            _explain_clash(connection, row, added)
        elif row["published_at"]:
            message = Message(row["id"], row["priority"], row["published_at"])
            added.messages.append(message._replace(may_linger=not row["is_http"]))
        elif row["position"]:
            added.waiting.add(partition_of(row))


def _explain_clash(connection: Connection, row: Json, added: Added) -> None:
    """Find out why a row was not inserted. The same job twice is fine: a callback may repeat."""
    if (
        earlier := connection.execute(select(*_IDENTITY).where(jobs.c.id == row["id"])).first()
    ) is None:
        raise _KeyTaken
    if not _is_same_request(earlier._asdict(), row):
        added.misused_ids.append(row["id"])
