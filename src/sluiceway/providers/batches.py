"""What every provider's batch API offers, and the HTTP that they share."""

import asyncio
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import IO, Any, Literal

import aiohttp

from sluiceway.calls.call import Fault
from sluiceway.providers.adapter import Adapter
from sluiceway.providers.http import transport
from sluiceway.providers.lenient import as_object, as_objects, as_text
from sluiceway.schemas import Json

MAX_RESULT = 220 * 2**20  # One line of results. A live reply of 2,048 vectors may be as large.
# It is final, since another call would be paid for in full and most likely be as large.
TOO_LARGE = Fault("invalid_response", "The reply is over 220 MB", is_final=True)
KEPT_TAIL = 4096  # Bytes at the end of a line that is too large, where its id may be.
CUSTOM_ID = re.compile(rb'"custom_id"\s*:\s*"([\w-]{1,64})"')
CLOCK_SKEW_S = 600  # Between our database and the provider.
OVERLOADED = 529


class BatchError(Exception):
    def __init__(self, fault: Fault, status: int | None = None, in_doubt: bool = False) -> None:
        super().__init__(fault.message)
        self.fault, self.status, self.in_doubt = fault, status, in_doubt


@dataclass(frozen=True)
class Progress:
    has_ended: bool
    done: int  # Lines that have an answer. Anthropic says 0 until the end.
    is_cancelling: bool = False
    not_run: int = 0  # Lines that the provider counts as never run, once the batch has ended.
    refusal: Fault | None = None  # The provider accepted the batch, and then would not run it.


@dataclass(frozen=True)
class LineResult:
    custom_id: str
    status: int | None  # As a live call would have had. None if the line was never run.
    body: Any = None
    request_id: str = ""
    size: int = 0

    @property
    def is_too_large(self) -> bool:
        """Whether the line passed `MAX_RESULT`, so that only its id was read."""
        return self.size > MAX_RESULT


class BatchApi(ABC):
    """One provider's batches. `name` is our own id for one, and begins each line's `custom_id`.

    Every method raises `BatchError` when the provider fails, and none tries again. The caller sets
    the time limits of `upload` and `create`, which may send hundreds of megabytes.
    """

    max_lines: int  # Each text to embed counts as one.
    max_bytes: int

    def __init__(self, adapter: Adapter, http: transport.Transport, timeout: float) -> None:
        self.adapter, self._transport, self._timeout = adapter, http, timeout

    @abstractmethod
    def line(self, custom_id: str, path: str, body: bytes) -> bytes:
        """One request, as it is written to the file that is sent."""

    async def upload(self, name: str, file: IO[bytes]) -> str:
        """Store the file at the provider if it needs that, and return its id. This buys nothing."""
        return ""

    @abstractmethod
    async def create(self, name: str, path: str, file: IO[bytes], file_id: str) -> str:
        """Start the batch and return the provider's id. Asking twice would buy it twice."""

    @abstractmethod
    async def find(
        self, name: str, lines: int, since: float, others: Collection[str]
    ) -> str | Literal[False] | None:
        """The id of a batch that we may have created, False if there is none, None if too early.

        `others` are the ids that are known to belong to other batches.
        """

    @abstractmethod
    async def progress(self, batch_id: str) -> Progress: ...

    @abstractmethod
    async def cancel(self, batch_id: str) -> None: ...

    @abstractmethod
    def results(self, batch_id: str) -> AsyncGenerator[LineResult, None]:
        """The lines of a batch that has ended, in any order, as they are downloaded.

        A line that does not say what became of its request is left out, as if it were missing.
        """

    @abstractmethod
    async def delete(self, name: str, since: float, batch_id: str | None) -> None:
        """Delete whatever the provider still keeps of the batch's texts."""

    async def is_provider_up(self) -> bool:
        """Whether the provider answers outside its batch API, judged by its free list of models."""
        try:
            await self._json("GET", "models")
        except BatchError as error:
            return error.fault.kind not in ("network", "timeout", "server")
        return True

    @abstractmethod
    def _result(self, line: Json, size: int) -> LineResult | None:
        """Read one line of results. None if it does not say what became of its request."""

    async def _json(self, method: str, path: str, **options: Any) -> Json:
        async with (
            self._errors(),
            asyncio.timeout(None if "data" in options else self._timeout),
            self._transport.send(method, path, **options) as reply,
        ):
            await self._check(reply)
            body = self.adapter.decode(await transport.read(reply))
        if not isinstance(body, dict):
            raise BatchError(Fault("unknown", "The reply is not a JSON object"), in_doubt=True)
        return body

    async def _delete(self, path: str) -> None:
        try:
            await self._json("DELETE", path)
        except BatchError as error:
            if error.status != 404:
                raise

    async def _listed(self, path: str, cursor: str, **query: str) -> AsyncIterator[Json]:
        """The items of a list, newest first. `cursor` names the parameter that turns the page."""
        query["limit"] = "100"
        while True:
            page = await self._json("GET", path, query=query)
            if not isinstance(page.get("data"), list):
                raise BatchError(Fault("unknown", "The reply is not a list"))
            for item in (items := as_objects(page["data"])):
                yield item
            if not page.get("has_more") or not items:
                return
            query[cursor] = str(items[-1].get("id"))

    async def _download(self, path: str) -> AsyncIterator[LineResult]:
        """The results in a JSON Lines file, as they arrive. Only silence times it out."""
        timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=self._timeout)
        async with self._errors(), self._transport.send("GET", path, timeout=timeout) as reply:
            await self._check(reply)
            async for line in _lines(reply.content.iter_any()):
                if len(line) <= MAX_RESULT:
                    if result := self._result(as_object(self.adapter.decode(line)), len(line)):
                        yield result
                elif named := CUSTOM_ID.search(line):
                    yield LineResult(named[1].decode(), 200, size=len(line))

    async def _check(self, reply: aiohttp.ClientResponse) -> None:
        if reply.status >= 300:
            body = self.adapter.decode(await transport.read(reply))
            # Even a 503 may come from a proxy that lost its connection after passing it on.
            in_doubt = reply.status == 408 or (reply.status >= 500 and reply.status != OVERLOADED)
            raise BatchError(self._fault(reply.status, body), reply.status, in_doubt)

    def _fault(self, status: int, body: Any) -> Fault:
        return self.adapter.read({}, status, body, {}).fault or Fault("unknown", f"HTTP {status}")

    @asynccontextmanager
    async def _errors(self) -> AsyncIterator[None]:
        try:
            yield
        except transport.StaleToken as error:
            raise BatchError(error.fault) from None
        except (*transport.TRANSPORT_ERRORS, transport.ReplyTooLarge) as error:
            fault = Fault("network", transport.describe(error))
            raise BatchError(
                self.adapter.failed("unsent", fault).fault or fault,
                in_doubt=not isinstance(error, transport.CONNECT_ERRORS),
            ) from None


async def _lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Split a download into lines. One that is over `MAX_RESULT` loses its middle."""
    pending = bytearray()
    async for chunk in chunks:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            line, pending = b"".join((pending, end)), bytearray()
            yield line
        pending += rest
        del pending[MAX_RESULT:-KEPT_TAIL]
    yield bytes(pending)


def id_of(item: Json) -> str:
    """The provider's id for a batch or a file, if it is fit to store and to put in a URL."""
    if not re.fullmatch(r"[!-~]{1,2000}", given := as_text(item.get("id"))):
        raise BatchError(Fault("unknown", "The reply has no id"), in_doubt=True)
    return given


def counts_of(batch: Json) -> Counter[str]:
    """The batch's `request_counts`. Some servers give none, so a 0 proves nothing."""
    counts = as_object(batch.get("request_counts")).items()
    return Counter({name: count for name, count in counts if isinstance(count, int) and count > 0})


async def chunks_of(file: IO[bytes], start: int = 0) -> AsyncIterator[bytes]:
    """Read a file for sending. aiohttp would close it, and it may have to be sent again."""
    file.seek(start)
    while chunk := await asyncio.to_thread(file.read, 2**18):
        yield chunk
