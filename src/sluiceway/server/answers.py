"""Waiting for a job on a caller's connection, and sending its answer whole or as a stream."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from sluiceway.client.answers import JobRef
from sluiceway.client.streaming import follow_on_loop
from sluiceway.client.waiting import wait_on_loop
from sluiceway.errors import JobFailed, StreamRestarted
from sluiceway.jobs.services import Services
from sluiceway.openai_format import errors
from sluiceway.openai_format.errors import ApiError
from sluiceway.openai_format.streams import Stream
from sluiceway.schemas import Json, Reply
from sluiceway.server.signatures import Conversation

KEEP_ALIVE_S = 5
SMALL_VECTORS = 100_000  # Bytes.
COMMENT = b": waiting\n\n"
JOB_HEADER = "x-sluiceway-job"
STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-store",
    "x-accel-buffering": "no",  # Or nginx would hold the events back.
}
RESTARTED = "The call failed in mid-answer. Discard what has come, and send the request again."


class JsonReply(JSONResponse):
    def render(self, content: Any) -> bytes:
        return to_json(content)


def error_reply(error: ApiError, headers: dict[str, str] | None = None) -> JsonReply:
    return JsonReply(error.body(), error.status, error.headers() | (headers or {}))


def job_headers(reply: Reply) -> dict[str, str]:
    return {
        JOB_HEADER: reply.job_id,
        "x-sluiceway-source": reply.source,
        "x-sluiceway-degraded": str(reply.degraded).lower(),
        "x-sluiceway-cost-usd": f"{reply.cost_usd:f}",
    }


@dataclass(frozen=True, slots=True)
class Accepted:
    """A stored job. `abandon` is called if its caller will never get the answer."""

    services: Services
    conversation: Conversation
    job_id: str
    abandon: Callable[[], None]


@dataclass(frozen=True, slots=True)
class WholeAnswer:
    accepted: Accepted
    translate: Callable[[Reply], Json]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        services, job_id = self.accepted.services, self.accepted.job_id
        try:
            async with _while_connected(self.accepted, receive):
                (watch,) = await wait_on_loop(services.watcher, [job_id], None)
                reply = JobRef(job_id).reply(watch)
                await self.accepted.conversation.note(reply)
                # Writing a megabyte of vectors as JSON would hold up every other request.
                is_large = reply.embedding and len(reply.embedding.float32) > SMALL_VECTORS
                response = (
                    await asyncio.to_thread(self._reply, reply) if is_large else self._reply(reply)
                )
        except ApiError as error:
            response = error_reply(error, {JOB_HEADER: job_id})
        await response(scope, receive, send)

    def _reply(self, reply: Reply) -> JsonReply:
        return JsonReply(self.translate(reply), headers=job_headers(reply))


class StreamedAnswer:
    """The status line waits for the first event or comment, so an early failure has its status."""

    def __init__(self, accepted: Accepted, stream: Stream, at_once: bool = False) -> None:
        self._accepted, self._stream, self._at_once = accepted, stream, at_once
        self._has_started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job_id, stream = self._accepted.job_id, self._stream
        keep_alive = asyncio.create_task(self._keep_alive(send))
        try:
            async with _while_connected(self._accepted, receive):
                reply = await self._relay(send)
                await self._accepted.conversation.note(reply)
                last = stream.finish(reply)
        except ApiError as error:
            if not self._has_started:
                keep_alive.cancel()
                await error_reply(error, {JOB_HEADER: job_id})(scope, receive, send)
                return
            last = stream.fail(error)
        finally:
            keep_alive.cancel()
        await self._write(send, last, more=False)

    async def _relay(self, send: Send) -> Reply:
        """Pass the events on, and return the reply. A retry takes over only if none went out."""
        services, job_id, has_sent = self._accepted.services, self._accepted.job_id, False
        while True:
            self._stream.begin_answer()
            try:
                async with aclosing(follow_on_loop(services, job_id)) as items:
                    async for item in items:
                        if isinstance(item, Reply):
                            return item
                        if events := self._stream.add(item):
                            has_sent = True
                            await self._write(send, events)
            except StreamRestarted:
                if has_sent:
                    raise

    async def _keep_alive(self, send: Send) -> None:
        await asyncio.sleep(0 if self._at_once else KEEP_ALIVE_S)
        while True:
            await self._write(send, COMMENT)
            await asyncio.sleep(KEEP_ALIVE_S)

    async def _write(self, send: Send, events: bytes, more: bool = True) -> None:
        if events and not self._has_started:
            self._has_started = True
            headers = Headers(STREAM_HEADERS | {JOB_HEADER: self._accepted.job_id})
            await send({"type": "http.response.start", "status": 200, "headers": headers.raw})
            events = self._stream.opening + events
        if events:
            await send({"type": "http.response.body", "body": events, "more_body": more})


@asynccontextmanager
async def _while_connected(accepted: Accepted, receive: Receive) -> AsyncIterator[None]:
    """Stop the block if the caller hangs up. Each way to end with no answer is an `ApiError`."""
    try:
        async with asyncio.timeout(None) as block:
            watching = asyncio.create_task(_expire_on_hang_up(block, receive))
            try:
                yield
            finally:
                watching.cancel()
    except JobFailed as failure:
        raise errors.of_failure(failure) from None
    except StreamRestarted:
        accepted.abandon()
        raise ApiError(502, "stream_restarted", RESTARTED, retry_after=1) from None
    except TimeoutError:
        accepted.abandon()
        raise ApiError(499, "hung_up", "The caller closed the connection.") from None
    except asyncio.CancelledError:  # Uvicorn's, when the time to drain is over.
        accepted.abandon()
        raise ApiError(503, "shutting_down", "The server is stopping.", retry_after=1) from None


async def _expire_on_hang_up(block: asyncio.Timeout, receive: Receive) -> None:
    await receive()  # The body has been read, so the next message is the disconnect.
    block.reschedule(0)
