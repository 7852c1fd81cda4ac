"""Celery's Redis result backend, changed to read the job's row when Redis has no result."""

import logging
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, Queue
from typing import Any

from celery import states
from celery.exceptions import ChordError
from celery.result import AsyncResult, ResultSet
from kombu.exceptions import EncodeError, SerializerNotInstalled
from pydantic_core import from_json
from redis import Redis, RedisError

from sluiceway.errors import InvalidRequest, JobFailed, JobNotFound
from sluiceway.queue import finished, queries
from sluiceway.queue.watcher import Watch
from sluiceway.redis import results
from sluiceway.schemas import Json, Reply
from sluiceway.tasks._compat.chords import ChordBackend
from sluiceway.tasks.timeout import WaitTimeout, receive

log = logging.getLogger(__name__)

Hook = Callable[..., object] | None
# What Celery raises for a signature that it cannot build or encode. No outage raises these.
MALFORMED_CALLBACK = (EncodeError, SerializerNotInstalled, InvalidRequest, KeyError, TypeError)


class _TransientMeta(dict[str, Any]):
    """A transient job's state and result. Reading `.result` delivers it, and `.state` does not.

    It is false, so that `AsyncResult` does not keep it. A later `.get()` then asks the backend,
    and raises if the texts have been erased.
    """

    def __init__(self, meta: Json, on_read: Callable[[], None]) -> None:
        super().__init__(meta)
        self._on_read = on_read

    def __getitem__(self, name: str) -> Any:
        if name == "result":
            self._on_read()
        return super().__getitem__(name)

    def __bool__(self) -> bool:
        return False


class ResultBackend(ChordBackend):
    @property
    def client(self) -> Redis:
        return self.services.redis.client

    def as_uri(self, include_password: bool = False) -> str:
        return "redis, then SQL"

    # Writing, in the worker.

    def store_result(
        self, task_id: str, result: Any, state: str, *args: Any, request: Any = None, **more: Any
    ) -> Any:
        self._note_copy(task_id, result)
        if not _is_a_job(request):
            return super().store_result(task_id, result, state, *args, request=request, **more)
        # The engine stores the result of a job. This is for a message that never became one.
        if state in states.READY_STATES and not request.has_row:
            limits = self.services.settings.results
            self.services.redis.send(results.storing(task_id, result, limits, has_row=False))
        return result

    def _note_copy(self, task_id: str, result: Any) -> None:
        """Let erasing find a job's outcome that is stored under another task's id.

        Celery fails the rest of a chain, and a chord's body, with the error of the job that failed,
        and a provider's error may quote the prompt.
        """
        if (job_id := _job_behind(result)) and job_id != task_id:
            key, ttl = results.copies_key(job_id), self.services.settings.results.ttl
            self.services.redis.send(("SADD", key, task_id))
            self.services.redis.send(("EXPIRE", key, math.ceil(max(ttl, self.expires or 0))))

    def mark_as_failure(
        self, task_id: str, exc: BaseException, *args: Any, request: Any = None, **more: Any
    ) -> None:
        """Record a job's failure. Any other error is not its outcome, and the job will come again.

        So callbacks are sent again for as long as it takes, unless they can never be sent.
        """
        if isinstance(exc, JobFailed) or not _is_a_job(request):
            super().mark_as_failure(task_id, exc, *args, request=request, **more)
        elif isinstance(exc, MALFORMED_CALLBACK) and request.acknowledge:
            log.error("Gave up on the callbacks of %s, which can never be sent", task_id)
            request.acknowledge()

    # Reading. The stock way subscribes at every publish, and waits for Redis alone.

    def on_task_call(self, producer: Any, task_id: str) -> None:
        pass

    def add_pending_result(self, result: AsyncResult, *args: Any, **more: Any) -> AsyncResult:
        return result

    def remove_pending_result(self, result: AsyncResult) -> AsyncResult:
        return result

    def wait_for_pending(
        self, result: AsyncResult, callback: Hook = None, propagate: bool = True, **options: Any
    ) -> Any:
        """Block until the job ends, and return or raise its result. `.get()` comes here."""
        for _ in self._as_completed([result], **options):
            pass
        return result.maybe_throw(callback=callback, propagate=propagate)

    def iter_native(self, result: ResultSet, **options: Any) -> Iterator[tuple[str, Any]]:
        for node in result.results:
            if isinstance(node, ResultSet):
                yield node.id, node.children
        single = [node for node in result.results if not isinstance(node, ResultSet)]
        for node in self._as_completed(single, **options):
            yield node.id, node._cache

    def decode(self, payload: bytes) -> Any:
        # Kombu would take a `__type__` key in a model's data for one of its own markers.
        plain = from_json(payload)
        is_reply = isinstance(plain, dict) and isinstance(plain.get("result"), dict)
        if not (is_reply and "job_id" in plain["result"]):
            return super().decode(payload)
        if "embedding" in plain["result"]:  # It was read from SQL, and is still packed.
            plain["result"] = Reply.model_validate(plain["result"]).as_result()
        return plain

    def _get_task_meta_for(self, task_id: str) -> Json:
        with suppress(RedisError):
            if stored := self.client.get(results.result_key(task_id)):
                meta = dict(self.decode_result(stored))
                if "is_transient" not in meta:
                    return meta
        try:
            row = queries.one(self.services.db, task_id, "reply", "vectors")
        except JobNotFound:
            return {"status": states.PENDING, "result": None}
        if not row.finished_at:
            return {"status": states.STARTED if row.lease else states.PENDING, "result": None}
        meta = dict(self.decode_result(results.encode(task_id, finished.result_of(row))))
        if not row.is_transient:
            return meta
        if row.state == "succeeded":  # Even once erased, or `.get()` would fail its whole chain.
            meta["status"] = states.SUCCESS
        return _TransientMeta(meta, partial(self.services.watcher.note_delivered, task_id))

    def _as_completed(
        self,
        nodes: Sequence[AsyncResult],
        timeout: float | None = None,
        on_interval: Hook = None,
        on_message: Hook = None,
        **unused: Any,
    ) -> Iterator[AsyncResult]:
        """Yield each result as its job ends, or raise `WaitTimeout`."""
        pending = [node for node in nodes if not node._cache]
        yield from [node for node in nodes if node._cache]
        give_up_at = time.monotonic() + (float("inf") if timeout is None else timeout)
        ended: Queue[Watch] = Queue()
        watcher = self.services.watcher
        with watcher.watching([node.id for node in pending], ended.put) as watches:
            waiting = dict(zip(watches, pending, strict=True))
            while waiting:
                left = give_up_at - time.monotonic()
                try:
                    watch = ended.get(timeout=max(0, min(left, 0.5)))
                except Empty:
                    if on_interval:
                        on_interval()
                    if left <= 0:
                        watcher.ask_sql(waiting)
                        if ended.empty():
                            raise WaitTimeout(next(iter(waiting)).job_id) from None
                    continue
                meta, node = self.decode(_encoded(watch)), waiting.pop(watch)
                if on_message:
                    on_message(meta)
                node._maybe_set_cache(meta)
                yield node


def _encoded(watch: Watch) -> bytes:
    """Return a watch's result as Celery stores it."""
    return (
        watch.outcome
        if isinstance(watch.outcome, bytes)
        else results.encode(watch.job_id, receive(watch))
    )


def _job_behind(result: Any) -> str | None:
    """Return the id of the job whose reply or error this task's result repeats, if any."""
    if isinstance(result, ChordError):
        found = re.match(r"Dependency (\S+) raised JobFailed", str(result))
        return found[1] if found else None
    if isinstance(result, dict):
        return result.get("job_id")
    return result.job_id if isinstance(result, JobFailed) else None


def _is_a_job(request: Any) -> bool:
    """Whether this is a running `generate` storing its own result, and not a later step's."""
    return hasattr(request, "has_row")
