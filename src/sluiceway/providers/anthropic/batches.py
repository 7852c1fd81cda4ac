"""Anthropic's Message Batches. The requests go inline, and a batch has no name of ours."""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from contextlib import aclosing
from dataclasses import replace
from datetime import datetime
from typing import IO, Any, Literal
from urllib.parse import quote

import aiohttp
from pydantic_core import to_json

from sluiceway.calls.call import Fault
from sluiceway.providers.batches import (
    CLOCK_SKEW_S,
    BatchApi,
    LineResult,
    Progress,
    chunks_of,
    counts_of,
    id_of,
)
from sluiceway.providers.lenient import as_object, as_text
from sluiceway.schemas import Json

BATCHES = "messages/batches"
NOT_RUN = ("canceled", "expired")
# A batch within the limit in bytes may still be refused for its size, with a plain 400.
TOO_MANY = re.compile(r"json values|too many values|requests: .*at most", re.IGNORECASE)
# A line's error has a type but no status.
STATUSES = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "overloaded_error": 529,
}


class AnthropicBatches(BatchApi):
    max_lines = 100_000
    max_bytes = 255_000_000  # It allows 256 MB for the whole request.

    def line(self, custom_id: str, path: str, body: bytes) -> bytes:
        return b',{"custom_id":%s,"params":%s}' % (to_json(custom_id), body)

    async def create(self, name: str, path: str, file: IO[bytes], file_id: str) -> str:
        async def body() -> AsyncIterator[bytes]:
            yield b'{"requests":['
            async for chunk in chunks_of(file, start=1):  # Past the first line's comma.
                yield chunk
            yield b"]}"

        payload = aiohttp.AsyncIterablePayload(body(), content_type="application/json")
        return id_of(await self._json("POST", BATCHES, data=payload))

    async def find(
        self, name: str, lines: int, since: float, others: Collection[str]
    ) -> str | Literal[False] | None:
        """Match by time and size, and confirm by a line's id, which shows only at the end.

        Until then a match may be another program's batch, which must not be cancelled.
        """
        is_undecided = False
        async for batch in self._listed(BATCHES, "after_id"):
            if datetime.fromisoformat(batch["created_at"]).timestamp() < since - CLOCK_SKEW_S:
                break
            size = counts_of(batch).total()
            if batch["id"] in others or size not in (lines, 0):
                continue
            seen = 0
            if batch.get("processing_status") == "ended":
                async with aclosing(self.results(batch["id"])) as results:
                    async for line in results:
                        if line.custom_id.startswith(name):
                            return id_of(batch)
                        seen += 1
            is_undecided |= seen < max(size, 1)  # It is running, or its results are late.
        return None if is_undecided else False

    async def progress(self, batch_id: str) -> Progress:
        batch = await self._json("GET", f"{BATCHES}/{quote(batch_id)}")
        status, counts = batch.get("processing_status"), counts_of(batch)
        return Progress(
            has_ended=status == "ended",
            done=counts["succeeded"],
            is_cancelling=status == "canceling",
            not_run=sum(counts[each] for each in NOT_RUN),
        )

    async def cancel(self, batch_id: str) -> None:
        await self._json("POST", f"{BATCHES}/{quote(batch_id)}/cancel")

    async def results(self, batch_id: str) -> AsyncGenerator[LineResult, None]:
        # The batch's own `results_url` is not followed, so the key goes to `base_url` alone.
        async for result in self._download(f"{BATCHES}/{quote(batch_id)}/results"):
            yield result

    async def delete(self, name: str, since: float, batch_id: str | None) -> None:
        if batch_id:
            await self._delete(f"{BATCHES}/{quote(batch_id)}")

    def _result(self, line: Json, size: int) -> LineResult | None:
        custom_id, result = as_text(line.get("custom_id")), as_object(line.get("result"))
        if result.get("type") == "succeeded":
            return LineResult(custom_id, 200, result.get("message"), size=size)
        if result.get("type") == "errored":
            body = as_object(result.get("error"))
            status = STATUSES.get(as_text(as_object(body.get("error")).get("type")), 500)
            return LineResult(custom_id, status, body, as_text(body.get("request_id")), size)
        return LineResult(custom_id, None) if result.get("type") in NOT_RUN else None

    def _fault(self, status: int, body: Any) -> Fault:
        fault = super()._fault(status, body)
        is_too_large = fault.kind == "bad_request" and TOO_MANY.search(fault.message)
        return replace(fault, kind="too_large") if is_too_large else fault
