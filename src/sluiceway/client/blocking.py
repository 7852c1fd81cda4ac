"""The synchronous client."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Literal, Self, overload

from pydantic import BaseModel

from sluiceway.client.answers import Entry, JobRef, Key, entries
from sluiceway.client.base import BaseClient, Moment, refuse_waiting
from sluiceway.client.embedding import Embedded, Embedding
from sluiceway.client.items import Item, named
from sluiceway.client.progress import progress_bar
from sluiceway.client.streaming import following
from sluiceway.client.waiting import seconds, wait
from sluiceway.config import Settings
from sluiceway.features.accounts.key_options import KeyInfo, NewKey
from sluiceway.money import usage
from sluiceway.monitoring import explain
from sluiceway.queue import actions, queries
from sluiceway.queue.services import PerProcess
from sluiceway.schemas import Attempt, Budget, Event, Grouping, JobInfo, Reply, State, Usage

if TYPE_CHECKING:
    from sqlalchemy import Connection
    from sqlalchemy.orm import Session, scoped_session

    SyncConnection = Connection | Session | scoped_session[Any]

Dollars = Decimal | float | str | None
Limit = int | Literal["unlimited"] | None
Grace = timedelta | float | str | None


class Job:
    """A handle on one submitted job."""

    def __init__(self, services: PerProcess, ref: JobRef) -> None:
        self.id = ref.job_id
        self._services, self._ref = services, ref

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    def status(self) -> State:
        state: State = queries.one(self._services.open().db, self.id).state
        return state

    def info(self) -> JobInfo:
        """Return the job's current state and, if it is waiting, the reason."""
        return explain.describe(self._services.open(), self.id)

    def attempts(self) -> list[Attempt]:
        return usage.attempts_of(self._services.open().db, self.id)

    def cancel(self) -> bool:
        """Stop the job, and its call if one is under way. False if it had ended already."""
        return actions.cancel_by_id(self._services.open(), [self.id]) > 0

    def result(self, timeout: float | None = None) -> Reply:
        """Wait for the reply, or raise `JobFailed`. A timeout leaves the job running."""
        timeout = 0 if self._ref.has_ended else seconds(timeout)
        self._ref.require_commit(self._services.open().db)
        (watch,) = wait(self._services.open().watcher, [self.id], timeout)
        return self._ref.reply(watch)

    def stream(self, timeout: float | None = None) -> Iterator[str]:
        """Yield the text from its start. Raises `StreamRestarted` if another attempt takes over."""
        return (event.text for event in self._follow(timeout, text_only=True))

    def events(self, timeout: float | None = None) -> Iterator[Event]:
        """Like `stream`, with the pieces of reasoning and tool calls too."""
        return self._follow(timeout, text_only=False)

    def _follow(self, timeout: float | None, text_only: bool) -> Iterator[Event]:
        self._ref.require_commit(self._services.open().db)
        woken = threading.Event()
        with following(
            self._services.open(), self.id, seconds(timeout), woken.set, text_only
        ) as cursor:
            while cursor.reply is None:
                if woken.wait(cursor.time_left()):
                    woken.clear()
                    yield from cursor.advance()


class Client:
    """Submits and reads jobs. Thread-safe and fork-safe. It connects at first use."""

    def __init__(self, settings: Settings | None = None) -> None:
        self._base = BaseClient(settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def submit(
        self, prompt: str | None = None, *, connection: SyncConnection | None = None, **fields: Any
    ) -> Job:
        """Store a job and return without waiting for its answer.

        With a SQLAlchemy session or connection, the job exists only if its transaction commits.
        """
        base, fields = self._base, {"prompt": prompt, **fields}
        if connection is None:
            return Job(base.services, base.submit(fields))
        return Job(base.services, base.submit_within(connection, None, fields)[0])

    @overload
    def map(
        self,
        items: Mapping[Key, Item],
        *,
        connection: None = None,
        timeout: float | None = None,
        progress: bool = False,
        **fields: Any,
    ) -> dict[Key, Entry]: ...

    @overload
    def map(
        self, items: Mapping[Key, Item], *, connection: SyncConnection, **fields: Any
    ) -> dict[Key, Job]: ...

    def map(
        self,
        items: Mapping[Key, Item],
        *,
        connection: SyncConnection | None = None,
        timeout: float | None = None,
        progress: bool = False,
        **fields: Any,
    ) -> dict[Key, Entry] | dict[Key, Job]:
        """Submit all items and wait. Each name gets its reply, fallback or error as a value.

        With `connection` nothing can run before the commit, so each name gets its `Job` at once.
        """
        timeout = seconds(timeout)
        if not (items := named(items)):
            return {}
        if connection is not None:
            refuse_waiting(timeout, progress)
            refs = self._base.submit_within(connection, items, fields)
            return {n: Job(self._base.services, ref) for n, ref in zip(items, refs, strict=True)}
        refs = self._base.submit_named(items, fields)
        with progress_bar(len(items), progress) as advance:
            job_ids = [ref.job_id for ref in refs]
            watches = wait(self._base.services.open().watcher, job_ids, timeout, advance)
        return entries(items, refs, watches)

    def embed(
        self,
        texts: Iterable[str],
        *,
        timeout: float | None = None,
        progress: bool = False,
        **fields: Any,
    ) -> Embedded:
        """Embed any number of texts. The same `run` again pays only for those that it lacks.

        Raises `JobFailed`, with `positions` and the other `vectors`, if some texts get no vector.
        """
        timeout, services = seconds(timeout), self._base.services.open()
        embedding = Embedding(services, texts, fields)
        with progress_bar(len(embedding), progress) as advance:
            for job_ids, left in embedding.waits(timeout):
                embedding.add(wait(services.watcher, job_ids, left, advance))
        return embedding.result()

    def run(self, rows: Any, *, name: str | None = None, **options: Any) -> Any:
        """`sluiceway run` for a list of dicts, or a pandas, Polars or Arrow table.

        Returns the same type with the answer columns added. The same `name` again asks only for
        what is missing. The options are the command's, such as `prompt`, `schema` and `max_usd`.
        """
        from sluiceway.client.running import run_rows  # A web app need not load these.
        from sluiceway.runs.runner import SharedWorkers

        return run_rows(SharedWorkers(self._base.services.open()), rows, name=name, **options)

    def results(self, name: str, *, into: str | None = None) -> Any:
        """Read what a run has so far, from any process: its input's columns, and the answers.

        Returns a list of dicts, unless `into` is "pandas", "polars", "arrow" or "datasets".
        """
        from sluiceway.client.running import read_results

        return read_results(self._base.services.open(), name, into)

    def compare(self, rows: Any, variants: Mapping[str, Mapping[str, Any]], **options: Any) -> Any:
        """Run the same rows once for each variant, and compare their agreement, cost and latency.

        A variant is a name and its own options of `run`. `options` are those that all share, and
        `truth`, which names the columns of known labels: `truth={"team": "known_team"}`.
        """
        from sluiceway.client.comparing import compare_rows
        from sluiceway.runs.runner import SharedWorkers

        workers = SharedWorkers(self._base.services.open())
        return compare_rows(workers, rows, variants=variants, **options)

    def job(self, job_id: str, schema: type[BaseModel] | None = None) -> Job:
        """Find a job that any process submitted. With `schema`, its data is of that class."""
        return Job(self._base.services, self._base.find(job_id, schema))

    def jobs(self, *, limit: int = 100, before: str | None = None, **filters: Any) -> list[Job]:
        """List jobs, newest first. For the next page, pass the last one's id as `before`.

        Filters: state, priority, account, api_key, user, run, entity, error, degraded,
        current, since, until and ended_since.
        """
        return [
            Job(self._base.services, each) for each in self._base.newest(limit, before, filters)
        ]

    @overload
    def usage(
        self,
        since: Moment | None = None,
        until: Moment | None = None,
        by: None = None,
        account: str | None = None,
        run: str | None = None,
        *,
        api_key: str | None = None,
        user: str | None = None,
    ) -> Usage: ...

    @overload
    def usage(
        self,
        since: Moment | None = None,
        until: Moment | None = None,
        *,
        by: Grouping,
        account: str | None = None,
        run: str | None = None,
        api_key: str | None = None,
        user: str | None = None,
    ) -> dict[str | None, Usage]: ...

    @overload
    def usage(
        self,
        since: Moment | None = None,
        until: Moment | None = None,
        *,
        by: tuple[Grouping, ...] | list[Grouping],
        account: str | None = None,
        run: str | None = None,
        api_key: str | None = None,
        user: str | None = None,
    ) -> dict[tuple[str | None, ...], Usage]: ...

    def usage(
        self,
        since: Moment | None = None,
        until: Moment | None = None,
        by: Grouping | Sequence[Grouping] | None = None,
        account: str | None = None,
        run: str | None = None,
        *,
        api_key: str | None = None,
        user: str | None = None,
    ) -> Usage | dict[Any, Usage]:
        """Sum the ledger from `since` up to `until`: in total, or for each value of `by`.

        Several groupings give a dict whose keys are tuples.
        """
        return self._base.usage(
            since, until, by, account=account, run=run, api_key=api_key, user=user
        )

    def set_budget(
        self,
        account: str | None = None,
        *,
        daily_usd: Dollars = None,
        weekly_usd: Dollars = None,
        monthly_usd: Dollars = None,
    ) -> None:
        """Store an account's budget, or with no account the overall one. It overrides the file."""
        self._base.set_budget(
            account, daily_usd=daily_usd, weekly_usd=weekly_usd, monthly_usd=monthly_usd
        )

    def set_limits(
        self,
        account: str,
        *,
        weight: float | None = None,
        max_concurrency: Limit = None,
        max_depth: Limit = None,
    ) -> None:
        """Store an account's limits, which override the file's. Those not given stay as is."""
        self._base.set_limits(
            account, weight=weight, max_concurrency=max_concurrency, max_depth=max_depth
        )

    def reset_account(self, account: str) -> None:
        """Drop an account's stored budget and limits, so that the file's apply again."""
        self._base.reset_account(account)

    def budgets(
        self,
        account: str | None = None,
        run: str | None = None,
        *,
        api_key: str | None = None,
        user: str | None = None,
    ) -> list[Budget]:
        """List the budgets with a limit that a job with these names counts against."""
        return self._base.budgets(account, run, api_key, user)

    def create_key(self, account: str | None = None, **options: Any) -> NewKey:
        """Make a key of the HTTP API. Its secret is the result's `key`, and is not stored.

        Options: name, routes, max_priority, expires, daily_usd, weekly_usd, monthly_usd and admin.
        """
        return self._base.create_key({"account": account, **options})

    def keys(self, account: str | None = None) -> list[KeyInfo]:
        """List the keys, oldest first, without their secrets."""
        return self._base.keys(account)

    def update_key(self, key_id: str, /, **options: Any) -> KeyInfo:
        """Change any of `create_key`'s options but `admin`. Those not given stay as they are."""
        return self._base.update_key(key_id, options)

    def rotate_key(self, key_id: str, /, grace: Grace = None) -> NewKey:
        """Give a key a new secret. The old one works for `grace`: seconds, or a span like "1h"."""
        return self._base.rotate_key(key_id, grace)

    def revoke_key(self, key_id: str, /) -> KeyInfo:
        """End a key for good, by its id or by its secret."""
        return self._base.revoke_key(key_id)

    def close(self) -> None:
        """Close the connections. Any wait in progress ends as if it had timed out."""
        self._base.services.close()
