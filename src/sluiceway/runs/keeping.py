"""Keeping a run's good answers although the requests of their rows have changed.

Such a row is given back the request and the key of the job that answered it. To the runner, a dry
run and a replay it is then a row like any other, whose job exists already.
"""

from collections.abc import Iterator
from contextlib import closing

from sluiceway.config import Settings
from sluiceway.errors import InvalidRequest
from sluiceway.models import jobs
from sluiceway.queue import finished, queries
from sluiceway.queue.queries import HAS_ROW, JobRow
from sluiceway.requests.identity import fingerprint, name_within
from sluiceway.requests.structured import check_data
from sluiceway.runs import store
from sluiceway.runs.matching import EarlierRows
from sluiceway.runs.options import RunOptions
from sluiceway.runs.resuming import History
from sluiceway.runs.rows import Row, Spool
from sluiceway.schemas import FALLBACK_SOURCES, Reply, Request
from sluiceway.sql.database import Database


def keep_answers(
    db: Database,
    settings: Settings,
    spool: Spool,
    options: RunOptions,
    earlier: EarlierRows | None = None,
) -> int:
    """Let rows keep their complete answers, and return how many are to an older request.

    With `only_failed`, every row keeps its answer unless it was edited. Without it, a row keeps
    its answer if nothing but `max_tokens` has changed. Pass `earlier` if it is matched already.
    """
    run = options.replay or options.run
    if options.embed:  # Its rows keep their vectors by their texts.
        return 0
    if earlier is None or earlier.name != run:
        with closing(EarlierRows(db, run, spool, options.limit)) as matched:
            matched.match()
            return keep_answers(db, settings, spool, options, matched)
    if options.only_failed:
        _check_comparable(db, earlier)
    if not earlier.run:
        return 0
    history, count = History(db, settings, options), 0
    for row, job in _changed_rows(db, spool, earlier):
        then, reply = Request.model_validate_json(job.request), finished.result_of(job)
        if not isinstance(reply, Reply) or reply.finish_reason == "length":
            continue
        is_good = _fits_schema if options.only_failed else _differs_only_in_cap
        is_redone = options.redo and history.is_outdated(then, job)
        if is_good(then, reply, row.request) and not is_redone:
            in_this_run = {"run": options.run, "replay": row.request.replay}
            spool.keep_job(row, then.model_copy(update=in_this_run))
            count += job.fingerprint != fingerprint(row.request)
    spool.renumber_duplicates()
    return count


def _changed_rows(db: Database, spool: Spool, earlier: EarlierRows) -> Iterator[tuple[Row, JobRow]]:
    """Yield each row that was not edited, but whose answered job has another request or key."""
    for rows in spool.chunks(100):
        matches = ((row, earlier.of(row)) for row in rows)
        pairs = [(row, each.live_key) for row, each in matches if each and not each.is_edited]
        answered = {
            job.live_key: job.fingerprint
            for job in store.key_holders(db, (key for _, key in pairs))
            if job.source and not job.error and job.source not in FALLBACK_SOURCES
        }
        changed = [
            (row, key)
            for row, key in pairs
            if key in answered and (key, answered[key]) != _job_asked_for(row.request, earlier.name)
        ]
        found = store.key_holders_with_texts(db, (key for _, key in changed)) if changed else {}
        yield from ((row, found[key]) for row, key in changed if key in found)


def _job_asked_for(request: Request, run: str) -> tuple[str, str]:
    """Return the live key and the fingerprint that the request's job would have in this run."""
    return name_within(request.account, run, request.key or ""), fingerprint(request)


def _differs_only_in_cap(then: Request, reply: Reply, now: Request) -> bool:
    """Whether the new request would have had this answer too, which was not cut off."""
    names = ("account", "entity", "history")
    if any(getattr(then, name) != getattr(now, name) for name in names):
        return False
    uncapped = now.model_copy(update={"max_tokens": then.max_tokens})
    has_room = now.max_tokens is None or reply.output_tokens <= now.max_tokens
    return has_room and fingerprint(uncapped) == fingerprint(then)


def _fits_schema(then: Request, reply: Reply, now: Request) -> bool:
    if now.json_schema is not None and now.json_schema != then.json_schema:
        try:
            check_data(reply.data, now.json_schema)
        except ValueError:
            return False
    return True


def _check_comparable(db: Database, earlier: EarlierRows) -> None:
    """Refuse an `only_failed` that would pay again for most of the rows that have answers."""
    if not queries.run_exists(db, earlier.name):
        raise InvalidRequest(f"only_failed: no run named {earlier.name!r} is in this database")
    rowless = (~HAS_ROW, jobs.c.key.is_not(None))
    is_mostly_new = 2 * earlier.new > earlier.size
    if not earlier.run or (is_mostly_new and store.has_current_job(db, earlier.name, *rowless)):
        raise InvalidRequest(
            f"only_failed: the rows of the run {earlier.name!r} were erased, or were never "
            "stored. If an earlier release made it, resume it once with the prompt that it had."
        )
    if not earlier.shares_an_account:
        raise InvalidRequest(
            f"only_failed: the answers of the run {earlier.name!r} belong to another account. "
            "Give the account that it had."
        )
    if missing := earlier.missing_columns():
        raise InvalidRequest(
            f"only_failed: the run's earlier prompt used the column {missing[0]!r}. Give the rows "
            "that column too, since it tells which of them were answered."
        )
    replaces_rows = earlier.dropped or not earlier.staying
    if earlier.dropped > earlier.size or (replaces_rows and not earlier.unedited):
        raise InvalidRequest(
            f"only_failed: most rows of the run {earlier.name!r} are not among these, or were "
            "edited, so their answers would not be kept. Give all of its rows, or a new name."
        )
