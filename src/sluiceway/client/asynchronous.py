"""The asyncio client. SQL runs in a thread, but waiting for a result does not use one."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping, Sequence
from contextlib import aclosing
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any, Self, overload

from pydantic import BaseModel

from sluiceway.client.answers import Entry, JobRef, Key, entries
from sluiceway.client.base import BaseClient, Moment, refuse_waiting
from sluiceway.client.blocking import Dollars, Grace, Job, Limit
from sluiceway.client.embedding import Embedded, Embedding
from sluiceway.client.items import Item, named
from sluiceway.client.progress import progress_bar
from sluiceway.client.streaming import follow_on_loop
from sluiceway.client.waiting import seconds, wait_on_loop
from sluiceway.config import Settings
from sluiceway.features.accounts.key_options import KeyInfo, NewKey
from sluiceway.queue.services import PerProcess
from sluiceway.schemas import Attempt, Budget, Event, Grouping, JobInfo, Reply, State, Usage

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session

    from sluiceway.client.blocking import SyncConnection

    AnyConnection = AsyncConnection | AsyncSession | async_scoped_session[Any] | SyncConnection


class AsyncJob:
    """The same as `Job`, with awaitable methods."""

    def __init__(self, services: PerProcess, ref: JobRef) -> None:
        self.id = ref.job_id
        self._services, self._ref, self._blocking = services, ref, Job(services, ref)

    def __repr__(self) -> str:
        return f"<AsyncJob {self.id}>"

    async def status(self) -> State:
        return await asyncio.to_thread(self._blocking.status)

    async def info(self) -> JobInfo:
        return await asyncio.to_thread(self._blocking.info)

    async def attempts(self) -> list[Attempt]:
        return await asyncio.to_thread(self._blocking.attempts)

    async def cancel(self) -> bool:
        return await asyncio.to_thread(self._blocking.cancel)

    async def result(self, timeout: float | None = None) -> Reply:
        timeout = 0 if self._ref.has_ended else seconds(timeout)
        await self._require_commit()
        (watch,) = await wait_on_loop(self._services.open().watcher, (self.id,), timeout)
        if self._ref.model:  # If its validators refuse the answer, that is recorded in SQL.
            return await asyncio.to_thread(self._ref.reply, watch)
        return self._ref.reply(watch)

    async def stream(self, timeout: float | None = None) -> AsyncIterator[str]:
        async with aclosing(self._follow(timeout, text_only=True)) as events:
            async for event in events:
                yield event.text

    def events(self, timeout: float | None = None) -> AsyncIterator[Event]:
        return self._follow(timeout, text_only=False)

    async def _follow(self, timeout: float | None, text_only: bool) -> AsyncGenerator[Event, None]:
        await self._require_commit()
        items = follow_on_loop(self._services.open(), self.id, seconds(timeout), text_only)
        async with aclosing(items):
            async for item in items:
                if isinstance(item, Event):
                    yield item

    async def _require_commit(self) -> None:
        if self._ref.is_provisional:
            await asyncio.to_thread(self._ref.require_commit, self._services.open().db)


class AsyncClient:
    """The same as `Client`, with awaitable methods."""

    def __init__(self, settings: Settings | None = None) -> None:
        self._base = BaseClient(settings)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def submit(
        self, prompt: str | None = None, *, connection: AnyConnection | None = None, **fields: Any
    ) -> AsyncJob:
        fields = {"prompt": prompt, **fields}
        if connection is None:
            ref = await asyncio.to_thread(self._base.submit, fields)
        else:
            (ref,) = await self._submit_within(connection, None, fields)
        return AsyncJob(self._base.services, ref)

    @overload
    async def map(
        self,
        items: Mapping[Key, Item],
        *,
        connection: None = None,
        timeout: float | None = None,
        progress: bool = False,
        **fields: Any,
    ) -> dict[Key, Entry]: ...

    @overload
    async def map(
        self, items: Mapping[Key, Item], *, connection: AnyConnection, **fields: Any
    ) -> dict[Key, AsyncJob]: ...

    async def map(
        self,
        items: Mapping[Key, Item],
        *,
        connection: AnyConnection | None = None,
        timeout: float | None = None,
        progress: bool = False,
        **fields: Any,
    ) -> dict[Key, Entry] | dict[Key, AsyncJob]:
        timeout = seconds(timeout)
        if not (items := named(items)):
            return {}
        if connection is not None:
            refuse_waiting(timeout, progress)
            refs = await self._submit_within(connection, items, fields)
            services = self._base.services
            return {name: AsyncJob(services, ref) for name, ref in zip(items, refs, strict=True)}
        refs = await asyncio.to_thread(self._base.submit_named, items, fields)
        with progress_bar(len(items), progress) as advance:
            job_ids = [ref.job_id for ref in refs]
            watches = await wait_on_loop(
                self._base.services.open().watcher, job_ids, timeout, advance
            )
        return await asyncio.to_thread(entries, items, refs, watches)

    async def embed(
        self,
        texts: Iterable[str],
        *,
        timeout: float | None = None,
        progress: bool = False,
        **fields: Any,
    ) -> Embedded:
        timeout, services = seconds(timeout), self._base.services.open()
        embedding = await asyncio.to_thread(Embedding, services, texts, fields)
        with progress_bar(len(embedding), progress) as advance:
            for job_ids, left in embedding.waits(timeout):
                watches = await wait_on_loop(services.watcher, job_ids, left, advance)
                await asyncio.to_thread(embedding.add, watches)
        return await asyncio.to_thread(embedding.result)

    async def run(self, rows: Any, *, name: str | None = None, **options: Any) -> Any:
        from sluiceway.client.running import in_thread, run_rows

        return await in_thread(run_rows, self._base.services.open(), rows, name=name, **options)

    async def results(self, name: str, *, into: str | None = None) -> Any:
        from sluiceway.client.running import read_results

        return await asyncio.to_thread(read_results, self._base.services.open(), name, into)

    async def compare(
        self, rows: Any, variants: Mapping[str, Mapping[str, Any]], **options: Any
    ) -> Any:
        from sluiceway.client.comparing import compare_rows
        from sluiceway.client.running import in_thread

        services = self._base.services.open()
        return await in_thread(compare_rows, services, rows, variants=variants, **options)

    async def job(self, job_id: str, schema: type[BaseModel] | None = None) -> AsyncJob:
        return AsyncJob(
            self._base.services, await asyncio.to_thread(self._base.find, job_id, schema)
        )

    async def jobs(
        self, *, limit: int = 100, before: str | None = None, **filters: Any
    ) -> list[AsyncJob]:
        found = await asyncio.to_thread(self._base.newest, limit, before, filters)
        return [AsyncJob(self._base.services, each) for each in found]

    @overload
    async def usage(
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
    async def usage(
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
    async def usage(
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

    async def usage(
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
        return await asyncio.to_thread(
            self._base.usage, since, until, by, account=account, run=run, api_key=api_key, user=user
        )

    async def set_budget(
        self,
        account: str | None = None,
        *,
        daily_usd: Dollars = None,
        weekly_usd: Dollars = None,
        monthly_usd: Dollars = None,
    ) -> None:
        await asyncio.to_thread(
            self._base.set_budget,
            account,
            daily_usd=daily_usd,
            weekly_usd=weekly_usd,
            monthly_usd=monthly_usd,
        )

    async def set_limits(
        self,
        account: str,
        *,
        weight: float | None = None,
        max_concurrency: Limit = None,
        max_depth: Limit = None,
    ) -> None:
        limits = {"weight": weight, "max_concurrency": max_concurrency, "max_depth": max_depth}
        await asyncio.to_thread(self._base.set_limits, account, **limits)

    async def reset_account(self, account: str) -> None:
        await asyncio.to_thread(self._base.reset_account, account)

    async def budgets(
        self,
        account: str | None = None,
        run: str | None = None,
        *,
        api_key: str | None = None,
        user: str | None = None,
    ) -> list[Budget]:
        return await asyncio.to_thread(self._base.budgets, account, run, api_key, user)

    async def create_key(self, account: str | None = None, **options: Any) -> NewKey:
        return await asyncio.to_thread(self._base.create_key, {"account": account, **options})

    async def keys(self, account: str | None = None) -> list[KeyInfo]:
        return await asyncio.to_thread(self._base.keys, account)

    async def update_key(self, key_id: str, /, **options: Any) -> KeyInfo:
        return await asyncio.to_thread(self._base.update_key, key_id, options)

    async def rotate_key(self, key_id: str, /, grace: Grace = None) -> NewKey:
        return await asyncio.to_thread(self._base.rotate_key, key_id, grace)

    async def revoke_key(self, key_id: str, /) -> KeyInfo:
        return await asyncio.to_thread(self._base.revoke_key, key_id)

    async def close(self) -> None:
        await asyncio.to_thread(self._base.services.close)

    async def _submit_within(
        self, given: Any, items: Mapping[Key, Item] | None, fields: Mapping[str, Any]
    ) -> list[JobRef]:
        # Told apart by their methods, since SQLAlchemy's asyncio classes need greenlet to import.
        if iscoroutinefunction(getattr(type(given), "connection", None)):
            given = await given.connection()
        if not hasattr(given, "run_sync"):
            return await asyncio.to_thread(self._base.submit_within, given, items, fields)
        store = await asyncio.to_thread(self._base.prepare, given.sync_connection, items, fields)
        return list(await given.run_sync(store))
