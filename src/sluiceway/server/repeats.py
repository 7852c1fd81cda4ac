"""Giving a repeated request the job that it has paid for, and cancelling jobs that nobody wants.

A repeat has the same API key, end user and body as an earlier request. It joins that request's job
if the first caller has gone, and it gets the same failure if the job has failed. Nothing here knows
of a dialect.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import partial
from hashlib import blake2b
from typing import Any, NamedTuple

from pydantic_core import to_json
from redis import RedisError
from starlette.requests import Request as HttpRequest

from sluiceway.client.waiting import call_on
from sluiceway.errors import Kind, Unavailable
from sluiceway.features.accounts.keys import ApiKey
from sluiceway.features.callers.registry import (
    LOST_SERVERS,
    REPEAT_S,
    HttpJob,
    Registry,
    channel,
)
from sluiceway.queue.queries import JobRow
from sluiceway.server.backend import Backend

# These failures say nothing about the request itself, so a repeat gets a new job.
PASSING: frozenset[Kind] = frozenset(
    {"budget", "deadline", "stream_broken", "shed", "cancelled", "erased"}
)
TELLING_HEADERS = ("x-sluiceway-", "anthropic-", "openai-beta")  # How their names begin.
SUBSCRIBE_S = 2  # How long a starting server waits for Redis.
SWEEP_S = 0.5


def digest_of(http: HttpRequest, key: ApiKey, body: bytes | bytearray, entity: str | None) -> str:
    """Hash what a repeat shares. The end user is named in the body, a header of ours or `entity`.

    Betas count too. Other headers are left out, since SDKs number their retries in them.
    """
    ours = sorted(each for each in http.headers.items() if each[0].startswith(TELLING_HEADERS))
    digest = blake2b(to_json([key.id, http.url.path, ours, entity]), digest_size=16)
    digest.update(body)
    return digest.hexdigest()


class Found(NamedTuple):
    """The job for a request. It has no row if it has yet to be stored."""

    job: HttpJob
    row: JobRow | None = None


class Repeats:
    """This server's part of the registry of callers. Used only on the event loop.

    Each job from `find` must later be given to `left`, `failed`, `broke` or `forget`.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend, self._services = backend, backend.services
        self._registry = Registry(self._services)
        self._server = 1 + secrets.randbits(48)
        self._present: set[str] = set()  # The jobs whose callers are here.
        self._gone: dict[HttpJob, float] = {}  # Until when each may be joined.
        self._has_subscribed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Show the other processes that this server is alive, for the length of the block."""
        subscribed = partial(call_on, asyncio.get_running_loop(), self._on_subscribed)
        sweeping = asyncio.create_task(self._sweep())
        with self._services.listener.listening(channel(self._server), lambda _: subscribed()):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_subscribed.wait(), SUBSCRIBE_S)
            yield
            sweeping.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def find(self, new: HttpJob) -> Found:
        """Return an earlier job that answers this request, or else one for the caller to store."""
        while True:
            try:
                job = await self._registry.join(new, self._server)
            except RedisError:
                job = new
            self._present.add(job.id)
            if job == new:
                return Found(new)
            try:
                row = await self._backend.row(job.id)
            except BaseException:
                self.left(job)
                raise
            if row is None or self._answers_a_repeat(row):  # No row: its server died storing it.
                self._backend.wake(job.id)
                return Found(job, row)
            self.forget(job)

    def left(self, job: HttpJob, seconds: float = REPEAT_S) -> None:
        """Record that the caller has gone. The job is cancelled unless a repeat joins in time."""
        self._present.discard(job.id)
        self._start(self._leave(job, self._services.db.now() + seconds))

    async def failed(self, job: HttpJob, kind: Kind) -> None:
        """Record the job's failure. Do it before the caller is told, who may send again at once."""
        if kind in PASSING:
            self.forget(job)
            return
        self._present.discard(job.id)
        with suppress(RedisError):
            await self._registry.keep_failure(job)

    def broke(self, job: HttpJob) -> None:
        """Cancel a job whose stream has started again, since its caller cannot follow that."""
        self._start(self._cancel(job))

    def forget(self, job: HttpJob) -> None:
        """Let the same request have a new job, as when this one's answer has been sent."""
        self._present.discard(job.id)
        self._registry.remove(job)

    def _answers_a_repeat(self, row: JobRow) -> bool:
        if row.finished_at is None:
            return True
        return row.error not in PASSING and self._services.db.now() < row.finished_at + REPEAT_S

    async def _leave(self, job: HttpJob, joinable_until: float) -> None:
        try:
            await self._registry.leave(job, self._server, joinable_until)
        except RedisError:  # No repeat could find the job.
            await self._cancel(job)
        else:
            self._gone[job] = joinable_until

    async def _sweep(self) -> None:
        """Cancel the jobs that no repeat has joined. A worker would notice only before a call."""
        while True:
            await asyncio.sleep(SWEEP_S)
            now = self._services.db.now()
            for job in [job for job, until in self._gone.items() if until <= now]:
                del self._gone[job]
                self._start(self._cancel_unless_joined(job, now))

    async def _cancel_unless_joined(self, job: HttpJob, now: float) -> None:
        with suppress(RedisError):
            caller = await self._registry.caller(job)
            if isinstance(caller, float) and caller <= now:
                await self._cancel(job)

    async def _cancel(self, job: HttpJob) -> None:
        with suppress(Unavailable):  # Then the job stays in the registry, and a worker cancels it.
            await self._backend.cancel(job.id)
            self.forget(job)

    def _on_subscribed(self) -> None:
        """Undo what workers did while this server had no subscription, and so seemed lost."""
        self._has_subscribed.set()
        self._services.redis.send(("HDEL", LOST_SERVERS, self._server))
        for job_id in self._present:
            self._backend.wake(job_id)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)


class Attendance(NamedTuple):
    """One caller's wait for one job, and the ways in which it can end.

    `job` is None if the caller can find the job again by its key or id. Then it always runs on.
    """

    repeats: Repeats
    job: HttpJob | None

    def answered(self) -> None:
        if self.job:
            self.repeats.forget(self.job)

    def left(self, seconds: float = REPEAT_S) -> None:
        if self.job:
            self.repeats.left(self.job, seconds)

    def broke(self) -> None:
        if self.job:
            self.repeats.broke(self.job)

    async def failed(self, kind: Kind) -> None:
        if self.job:
            await self.repeats.failed(self.job, kind)
