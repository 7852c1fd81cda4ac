"""What the event loop needs from SQL. Requests that arrive together share a statement."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import wraps
from typing import TypeVar

from redis import RedisError

from sluiceway.coalescing import Coalescer
from sluiceway.errors import Unavailable
from sluiceway.features.accounts import keys
from sluiceway.features.accounts.keys import ApiKey
from sluiceway.features.callers.registry import Registry
from sluiceway.queue import actions, queries
from sluiceway.queue.services import Services
from sluiceway.queue.submit import NewJob, submit

Item = TypeVar("Item")
Result = TypeVar("Result")

KEY_CACHE_S = 3  # So a revoked key stops working within this long.
HEALTH_TIMEOUT_S = 3


class Backend:
    def __init__(self, services: Services) -> None:
        self.services = services
        self._reads, self._writes = Coalescer("sluiceway-reads"), Coalescer("sluiceway-writes")
        self._find = _failing_together(self._find_keys)
        self._store = _failing_together(self._store_jobs)
        self._cancel = _failing_together(self._cancel_jobs)
        self._read = _failing_together(self._read_rows)
        self._wake = _failing_together(self._wake_jobs)
        self._keys: dict[str, tuple[ApiKey, float]] = {}

    async def key(self, secret: str) -> ApiKey | None:
        """The key's record, be it active or not.

        Unknown keys are not cached, since a caller could send any number of them and fill memory.
        Nor are admin keys, so that a revoked one has no time left in which to make another.
        """
        digest, now = keys.digest(secret), time.monotonic()
        if (cached := self._keys.get(digest)) and now < cached[1]:
            return cached[0]
        found = await self._reads.call(self._find, digest)
        if found and not found.admin:
            self._keys[digest] = found, now + KEY_CACHE_S
        return found

    async def submit(self, job: NewJob) -> str:
        """Return the job's id, which is an earlier job's if the two have the same `key`."""
        return await self._writes.call(self._store, job)

    async def row(self, job_id: str) -> queries.JobRow | None:
        """The job's row without its texts, unless there is no such job."""
        return await self._reads.call(self._read, job_id)

    def wake(self, job_id: str) -> None:
        """Wake the job if it sleeps for a caller. If that fails, it wakes within a minute."""
        self._writes.send(self._wake, job_id)

    async def cancel(self, job_id: str) -> None:
        await self._writes.call(self._cancel, job_id)

    async def health(self) -> dict[str, bool]:
        """Whether each server answers."""
        database = self._reads.call(self._find, "")
        redis = self.services.redis.call(("PING",))
        answers = await asyncio.gather(_answers(database), _answers(redis))
        return dict(zip(("database", "redis"), answers, strict=True))

    def close(self) -> None:
        self._reads.close()
        self._writes.close()

    def _find_keys(self, digests: list[str]) -> list[ApiKey | None]:
        return list(map(keys.by_digest(self.services.db, digests).get, digests))

    def _read_rows(self, job_ids: list[str]) -> list[queries.JobRow | None]:
        found = {row.id: row for row in queries.by_ids(self.services.db, job_ids)}
        return list(map(found.get, job_ids))

    def _wake_jobs(self, job_ids: list[str]) -> list[None]:
        Registry(self.services).wake(job_ids)
        return [None] * len(job_ids)

    def _store_jobs(self, new: list[NewJob]) -> list[str]:
        return submit(self.services, new)

    def _cancel_jobs(self, job_ids: list[str]) -> list[None]:
        actions.cancel_by_id(self.services, job_ids)
        return [None] * len(job_ids)


def _failing_together(
    operation: Callable[[list[Item]], Sequence[Result]],
) -> Callable[[list[Item]], Sequence[Result | Exception]]:
    """Fail a whole batch if SQL is unavailable. Row by row, each would wait out its own timeout."""

    @wraps(operation)
    def run(items: list[Item]) -> Sequence[Result | Exception]:
        try:
            return operation(items)
        except Unavailable as error:
            return [Unavailable(str(error)) for _ in items]

    return run


async def _answers(probe: asyncio.Future[Result]) -> bool:
    try:
        await asyncio.wait_for(probe, HEALTH_TIMEOUT_S)
    except (Unavailable, RedisError, TimeoutError):
        return False
    return True
