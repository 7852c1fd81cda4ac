"""Waiting for a job on a caller's connection, and sending its answer whole or as a stream."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from urllib.parse import quote

from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sluiceway.anthropic_format.replies import error_body
from sluiceway.client.streaming import follow_on_loop
from sluiceway.client.waiting import wait_on_loop
from sluiceway.errors import JobFailed, StreamRestarted, Unavailable
from sluiceway.features.callers.registry import REPEAT_S
from sluiceway.openai_format import errors
from sluiceway.openai_format.errors import ApiError
from sluiceway.queue.services import Services
from sluiceway.schemas import Json, Reply
from sluiceway.server import unusable
from sluiceway.server.events import Events
from sluiceway.server.limits import SMALL, Share
from sluiceway.server.repeats import Attendance
from sluiceway.server.request_log import entry_of
from sluiceway.server.signatures import Conversation
from sluiceway.tasks.timeout import result_of

KEEP_ALIVE_S = 5
# A caller who hangs up in mid-answer has most likely pressed "stop", and the call should end soon.
# A client that only lost its connection sends again within this long.
REJOIN_STREAM_S = 5
PIECE_BYTES = 64_000
TEXT_COPIES = 8  # As read, parsed and written. The end of a Responses stream has a text four times.
EVENT_COPIES = 4
LOGPROB_BYTES = 1000  # For each token and each alternative, parsed and written.
MAX_IGNORED = 40  # In a header, which proxies keep small.
JOB_HEADER = "x-sluiceway-job"
STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-store",
    "x-accel-buffering": "no",  # Or nginx would hold the events back.
}
STATUSES = {"not_found_error": 404, "request_too_large": 413}  # Of Anthropic's types of error.
RESTARTED = "The call failed in mid-answer. Discard what has come, and send the request again."


class JsonReply(Response):
    """A reply that goes out in pieces, so that its request stays open until it has been read."""

    media_type = "application/json"

    def __init__(self, content: Json, status: int = 200, headers: Json | None = None) -> None:
        self._vectors: Iterator[Json] | None = None
        if isinstance(content.get("data"), Iterator):
            self._vectors = content.pop("data")
        super().__init__(to_json(content), status, headers)
        if self._vectors:
            del self.headers["content-length"]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = {"status": self.status_code, "headers": self.raw_headers}
        await send({"type": "http.response.start", **start})
        if self._vectors is None:
            await _send_body(send, bytes(self.body), more=False)
            return
        written = b'{"data":['
        for index, vector in enumerate(self._vectors):
            written += (b"," if index else b"") + to_json(vector)
            if len(written) > PIECE_BYTES:
                await _send_body(send, written, more=True)
                written = b""
        await _send_body(send, written + b"]," + self.body[1:], more=False)


async def _send_body(send: Send, body: bytes, more: bool) -> None:
    """Uvicorn would buffer a body of any size. Given pieces, it waits until each has been sent."""
    for start in range(0, len(body), PIECE_BYTES):
        if start:
            await asyncio.sleep(0)  # A fast reader must not keep the loop to itself.
        piece, is_last = body[start : start + PIECE_BYTES], start + PIECE_BYTES >= len(body)
        await send({"type": "http.response.body", "body": piece, "more_body": more or not is_last})


class ErrorReply(JsonReply):
    """An error in the shape of its caller's dialect. It also goes in the request log."""

    def __init__(self, scope: Scope, error: ApiError, job_id: str | None = None) -> None:
        body = error_body(error) if is_anthropics(scope) else error.body()
        headers = error.headers() | ({JOB_HEADER: job_id} if job_id else {})
        super().__init__(body, error.status, headers)
        entry_of(scope).error = error


def is_anthropics(scope: Scope) -> bool:
    """Whether a request is from one of Anthropic's clients, and so expects its forms."""
    return "/v1/messages" in scope["path"] or "anthropic-version" in Headers(scope=scope)


def job_headers(reply: Reply) -> dict[str, str]:
    # The names of unknown members are the caller's own, and may be anything.
    ignored = ", ".join(quote(name[:60], errors="replace") for name in reply.ignored[:MAX_IGNORED])
    return ({"x-sluiceway-ignored": ignored} if ignored else {}) | {
        JOB_HEADER: reply.job_id,
        "x-sluiceway-source": reply.source,
        "x-sluiceway-degraded": str(reply.degraded).lower(),
        "x-sluiceway-cost-usd": f"{reply.cost_usd:f}",
    }


@dataclass(frozen=True, slots=True)
class Accepted:
    """A stored job, and its caller's wait for it."""

    services: Services
    share: Share
    conversation: Conversation
    job_id: str
    attendance: Attendance
    passing: unusable.Passing
    is_transient: bool

    def note_delivered(self) -> None:
        """Say that the job's outcome has been sent, so that a transient job can be erased."""
        if self.is_transient:
            self.services.watcher.note_delivered(self.job_id)

    async def reply(self) -> Reply:
        """Wait for the job's reply, and count it against the account.

        While the account has too many unread replies, a large one is dropped and read again later.
        """
        reply = await self._result()
        if reply.embedding:  # Its size was estimated and counted beforehand.
            self.share.keep(0)
        if not self.share.must_wait(size := _memory_of(reply)):
            self.share.add(size)
            return reply
        del reply
        await self.share.add_when_free(size)
        return await self._result()

    async def unusable_reply(self, failure: JobFailed) -> Reply:
        """The refusal or the cut-off answer that failed the job. Any other failure is raised."""
        if failure.kind in unusable.ENDINGS:
            with suppress(Unavailable, ApiError):  # The failure still says what happened.
                if reply := await self.share.run(
                    partial(unusable.reply_of, self.services, failure, self.passing)
                ):
                    return reply
        raise failure

    async def error_for(self, failure: JobFailed) -> ApiError:
        """Clients recover by matching a vendor's words, so its own body is passed on."""
        error = errors.of_failure(failure)
        if (
            failure.kind in unusable.ABOUT_THE_REQUEST
            and failure.provider in self.passing.providers
        ):
            with suppress(Unavailable, ApiError):
                read = partial(unusable.error_of, self.services, failure, self.passing)
                error.original = await self.share.run(read)
        if error.original:
            error.status = STATUSES.get(str(error.original["error"].get("type")), error.status)
        return error

    async def _result(self) -> Reply:
        (watch,) = await wait_on_loop(self.services.watcher, [self.job_id], None)
        result = result_of(watch)
        return await self.unusable_reply(result) if isinstance(result, JobFailed) else result


def _memory_of(reply: Reply) -> int:
    """Roughly how many bytes a reply takes while it is being sent."""
    if reply.embedding:
        return 2 * len(reply.embedding.float32)
    tokens = (reply.logprobs or {}).get("content") or ()
    logprobs = sum(1 + len(token.get("top_logprobs") or ()) for token in tokens)
    return TEXT_COPIES * len(to_json(reply.original or reply.message)) + LOGPROB_BYTES * logprobs


@dataclass(frozen=True, slots=True)
class WholeAnswer:
    accepted: Accepted
    translate: Callable[[Reply], Json]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with _while_connected(self.accepted, receive):
                reply = await self.accepted.reply()
                await self.accepted.conversation.note(reply)
                response = JsonReply(self.translate(reply), headers=job_headers(reply))
        except ApiError as error:
            await ErrorReply(scope, error, self.accepted.job_id)(scope, receive, send)
            return
        await response(scope, receive, send)
        self.accepted.attendance.answered()
        self.accepted.note_delivered()


class StreamedAnswer:
    """The status line waits for the first thing to send, so an early failure has its status."""

    def __init__(self, accepted: Accepted, stream: Events, at_once: bool = False) -> None:
        self._accepted, self._stream, self._at_once = accepted, stream, at_once
        self._writing = asyncio.Lock()  # So that no keep-alive lands between an event's pieces.
        self._has_started = False
        self._written_at = float("-inf")
        self._has_sent_answer = False  # Any part of it, as against keep-alives.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job_id, stream = self._accepted.job_id, self._stream
        keep_alive = asyncio.create_task(self._keep_alive(send))
        try:
            async with _while_connected(self._accepted, receive, lambda: self._has_sent_answer):
                reply = await self._relay(send) or await self._accepted.reply()
                await self._accepted.conversation.note(reply)
                last = stream.finish(reply)
        except ApiError as error:
            keep_alive.cancel()
            if not self._has_started:
                await ErrorReply(scope, error, job_id)(scope, receive, send)
                return
            entry_of(scope).error = error
            await self._write(send, stream.fail(error), more=False)
            return
        finally:
            keep_alive.cancel()
        await self._write(send, last, more=False)
        self._accepted.attendance.answered()
        self._accepted.note_delivered()

    async def _relay(self, send: Send) -> Reply | None:
        """Pass the events on, and return the reply unless it is so large that it must be counted.

        If the call fails, a retry takes over only if no event went out.
        """
        accepted, share = self._accepted, self._accepted.share
        has_waited = False
        while True:
            self._stream.begin_answer()
            following = follow_on_loop(
                accepted.services, accepted.job_id, on_failure=accepted.unusable_reply, raw=True
            )
            try:
                async with aclosing(following) as items:
                    async for item in items:
                        if isinstance(item, Reply):
                            return item if _memory_of(item) <= SMALL else None
                        size = len(item.text) * (1 if item.type == "raw" else EVENT_COPIES)
                        if not (self._has_sent_answer or has_waited) and share.must_wait(size):
                            break  # The job has a whole answer already, as after a cache hit.
                        share.add(0 if has_waited else size)
                        if events := self._stream.add(item):
                            self._has_sent_answer = True
                            await self._write(send, events)
            except StreamRestarted:
                if self._has_sent_answer:
                    raise
            else:
                del item
                await share.add_when_free(size)
                has_waited = True

    async def _keep_alive(self, send: Send) -> None:
        await asyncio.sleep(0 if self._at_once else KEEP_ALIVE_S)
        while True:
            if (silence := time.monotonic() - self._written_at) >= KEEP_ALIVE_S:
                await self._write(send, self._stream.keep_alive())
                silence = 0
            await asyncio.sleep(KEEP_ALIVE_S - silence)

    async def _write(self, send: Send, events: bytes, more: bool = True) -> None:
        async with self._writing:
            if not self._has_started:
                self._has_started = True
                headers = Headers(STREAM_HEADERS | {JOB_HEADER: self._accepted.job_id})
                await send({"type": "http.response.start", "status": 200, "headers": headers.raw})
            await _send_body(send, events, more)
            self._written_at = time.monotonic()


@asynccontextmanager
async def _while_connected(
    accepted: Accepted, receive: Receive, is_mid_answer: Callable[[], bool] = lambda: False
) -> AsyncIterator[None]:
    """Stop the block if the caller hangs up. Each way to end with no answer is an `ApiError`."""
    attendance = accepted.attendance
    try:
        async with asyncio.timeout(None) as block:
            watching = asyncio.create_task(_expire_on_hang_up(block, receive))
            try:
                yield
            finally:
                watching.cancel()
    except JobFailed as failure:
        await attendance.failed("stream_broken" if is_mid_answer() else failure.kind)
        error = (
            _restarted() if failure.kind == "stream_broken" else await accepted.error_for(failure)
        )
        accepted.note_delivered()
        raise error from None
    except StreamRestarted:
        attendance.broke()
        raise _restarted() from None
    except TimeoutError:
        attendance.left(REJOIN_STREAM_S if is_mid_answer() else REPEAT_S)
        raise ApiError(499, "hung_up", "The caller closed the connection.") from None
    except asyncio.CancelledError:  # Uvicorn's, when the time to drain is over.
        attendance.left()
        raise ApiError(503, "shutting_down", "The server is stopping.", retry_after=1) from None
    except Exception:  # The reply is an error, as when the provider refused some of the texts.
        await attendance.failed("bad_request")
        accepted.note_delivered()
        raise


def _restarted() -> ApiError:
    return ApiError(502, "stream_restarted", RESTARTED, retry_after=1)


async def _expire_on_hang_up(block: asyncio.Timeout, receive: Receive) -> None:
    await receive()  # The body has been read, so the next message is the disconnect.
    block.reschedule(0)
