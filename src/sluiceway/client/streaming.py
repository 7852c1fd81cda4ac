"""Following a job's answer while it is written."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from redis import RedisError

from sluiceway.client.waiting import call_on
from sluiceway.errors import JobFailed, StreamRestarted
from sluiceway.queue.services import Services
from sluiceway.queue.watcher import Watch
from sluiceway.redis import streams
from sluiceway.schemas import Event, Reply
from sluiceway.tasks.timeout import WaitTimeout, receive, result_of


class Cursor:
    """Yields a job's events from Redis while it runs, and the rest from its reply."""

    def __init__(
        self, services: Services, watch: Watch, timeout: float | None, types: Collection[str]
    ) -> None:
        self._services, self._watch, self._types = services, watch, types
        self._give_up_at = None if timeout is None else time.monotonic() + timeout
        self._reader = streams.StreamReader(watch.job_id)
        self._seen: defaultdict[tuple[str, int | None], list[str]] = defaultdict(list)
        self.reply: Reply | None = None  # Set once there are no more events.

    def advance(self) -> list[Event]:
        """The events that have come since the last time."""
        if self._watch.is_over:
            return self._end_with(self._result())
        try:
            return self._from_redis(*self._services.redis.run(self._reader.command()))
        except RedisError:
            return []

    async def advance_on_loop(self) -> list[Event]:
        """The same, sharing a round trip with the loop's other readers."""
        if self._watch.is_over:
            return await self.end_on_loop(self._result())
        try:
            return self._from_redis(await self._services.redis.call(self._reader.command()))
        except RedisError:
            return []

    def time_left(self) -> float | None:
        if self._give_up_at is None:
            return None
        # A reader that was slow itself still gets the rest of a job that has ended.
        if (left := self._give_up_at - time.monotonic()) <= 0 and not self._watch.is_over:
            raise WaitTimeout(self._watch.job_id)
        return max(left, 0)

    def _noted(self, events: list[Event]) -> list[Event]:
        """Return the events of the wanted types, and remember that the reader has had them."""
        events = [event for event in events if event.type in self._types]
        for event in events:
            # Raw events are large, and no reply is compared with them.
            self._seen[event.type, event.index].append("" if event.type == "raw" else event.text)
        return events

    def _from_redis(self, read: tuple[int, bytes, bytes]) -> list[Event]:
        attempt = self._reader.attempt
        events = self._reader.take(read)
        if self._seen and self._reader.attempt != attempt:
            raise self._restarted()
        return self._noted(events)

    def _result(self) -> Reply:
        # The server, which alone reads raw events, notes the delivery once it has sent the answer.
        read = result_of if "raw" in self._types else receive
        if isinstance(result := read(self._watch), JobFailed):
            raise result
        return result

    async def end_on_loop(self, reply: Reply) -> list[Event]:
        """Take this as the job's reply, and return the events of it that have yet to be seen.

        The rest of a provider's own events can come only from Redis. If it lacks some, they end
        without the last one, and the reader makes the others from `reply.original`.
        """
        if "raw" not in self._types or reply.original is None:
            return self._end_with(reply)
        has_seen, events = bool(self._seen), []
        if reply.source == "provider":
            with suppress(RedisError):
                events = self._from_redis(await self._services.redis.call(self._reader.command()))
        if has_seen and not self._has_followed(reply):
            raise self._superseded()
        self.reply = reply
        return events if self._has_followed(reply) else []

    def _has_followed(self, reply: Reply) -> bool:
        """Whether the events so far are from the call that made this reply."""
        return (reply.source, reply.attempts) == ("provider", self._reader.attempt)

    def _end_with(self, reply: Reply) -> list[Event]:
        if self._seen and not self._has_followed(reply):
            raise self._superseded()
        rest = []
        for whole in _events_of(reply):
            pieces = self._seen.get((whole.type, whole.index))
            seen = "".join(pieces or ())
            if not whole.text.startswith(seen):
                if whole.type != "reasoning":  # A vendor may word that otherwise at the end.
                    raise self._restarted()
            elif whole.text != seen or (whole.type == "tool_call" and not pieces):
                rest.append(replace(whole, text=whole.text[len(seen) :]))
        self.reply = reply
        return self._noted(rest)

    def _superseded(self) -> StreamRestarted:
        """Delete the failed call's text, which a worker leaves behind if Redis is unavailable.

        Otherwise each later reader would be given that text first, and be restarted in its turn.
        """
        self._services.redis.send(("DEL", *streams.stream_keys(self._watch.job_id)))
        return self._restarted()

    def _restarted(self) -> StreamRestarted:
        return StreamRestarted(
            f"The call that job {self._watch.job_id} was streaming failed. Discard the text so "
            "far, and call stream() again for the answer that took its place."
        )


def _events_of(reply: Reply) -> Iterator[Event]:
    yield Event("reasoning", reply.reasoning or "")
    yield Event("text", reply.text)
    for index, call in enumerate(reply.tool_calls):
        tool = call[call["type"]]
        arguments = tool.get("arguments", tool.get("input"))
        yield Event("tool_call", arguments, index, call["id"], tool["name"])


@contextmanager
def following(
    services: Services,
    job_id: str,
    timeout: float | None,
    wake: Callable[[], object],
    text_only: bool,
    raw: bool = False,
) -> Iterator[Cursor]:
    """Open a cursor on a job. Another thread calls `wake` whenever there may be more to read."""
    types = ["text"] if text_only else ["text", "reasoning", "tool_call"]
    with (
        services.watcher.watching([job_id], lambda watch: wake()) as (watch,),
        services.listener.listening(streams.channel(job_id), lambda message: wake()),
    ):
        yield Cursor(services, watch, timeout, [*types, "raw"] if raw else types)


async def follow_on_loop(
    services: Services,
    job_id: str,
    timeout: float | None = None,
    text_only: bool = False,
    on_failure: Callable[[JobFailed], Awaitable[Reply]] | None = None,
    raw: bool = False,
) -> AsyncGenerator[Event | Reply, None]:
    """Yield a job's events, and last its reply. `on_failure` may find a reply for a failed job."""
    woken = asyncio.Event()
    wake = partial(call_on, asyncio.get_running_loop(), woken.set)
    with following(services, job_id, timeout, wake, text_only, raw) as cursor:
        while cursor.reply is None:
            left = cursor.time_left()
            with suppress(TimeoutError):
                async with asyncio.timeout(left):
                    await woken.wait()
            woken.clear()
            try:
                events = await cursor.advance_on_loop()
            except JobFailed as failure:
                if on_failure is None:
                    raise
                events = await cursor.end_on_loop(await on_failure(failure))
            for event in events:
                yield event
    yield cursor.reply
