"""OpenAI's batch API, which Azure and others follow: a file goes up, and files come back."""

from collections.abc import AsyncGenerator, AsyncIterator, Collection
from dataclasses import replace
from typing import IO, Any, Literal
from urllib.parse import quote

import aiohttp
from pydantic_core import to_json

from sluiceway.calls.call import Fault
from sluiceway.config.vendors import BATCH_WINDOW_S
from sluiceway.providers.batches import (
    CLOCK_SKEW_S,
    BatchApi,
    LineResult,
    Progress,
    chunks_of,
    counts_of,
    id_of,
)
from sluiceway.providers.lenient import as_object, as_objects, as_text
from sluiceway.schemas import Json

ENDED = ("completed", "failed", "expired", "cancelled")
NOT_RUN = ("batch_expired", "batch_cancelled")
TOO_LARGE = ("token_limit_exceeded", "too_many_tasks")
# In case nobody ever comes back to delete a file. Azure allows no shorter time.
FILE_EXPIRY_S = 14 * 24 * 3600


class OpenAIBatches(BatchApi):
    max_lines = 50_000
    max_bytes = 200_000_000

    def line(self, custom_id: str, path: str, body: bytes) -> bytes:
        head = to_json({"custom_id": custom_id, "method": "POST", "url": f"/v1/{path}"})
        return b'%s,"body":%s}\n' % (head[:-1], body)

    async def upload(self, name: str, file: IO[bytes]) -> str:
        form = aiohttp.FormData({"purpose": "batch", "expires_after[anchor]": "created_at"}, False)
        form.add_field("expires_after[seconds]", str(FILE_EXPIRY_S))
        form.add_field("file", chunks_of(file), filename=_filename(name))
        return id_of(await self._json("POST", "files", data=form()))

    async def create(self, name: str, path: str, file: IO[bytes], file_id: str) -> str:
        body = {
            "input_file_id": file_id,
            "endpoint": f"/v1/{path}",
            "completion_window": "24h",
            "metadata": {"sluiceway": name},
        }
        return id_of(await self._json("POST", "batches", data=aiohttp.JsonPayload(body)))

    async def find(
        self, name: str, lines: int, since: float, others: Collection[str]
    ) -> str | Literal[False]:
        """Match by our metadata or, since some servers drop that, by the file that we uploaded."""
        uploads = await self._uploads(name, since - BATCH_WINDOW_S)
        async for batch in self._recent("batches", since):
            is_named = as_object(batch.get("metadata")).get("sluiceway") == name
            if is_named or batch.get("input_file_id") in uploads:
                return id_of(batch)
        return False

    async def progress(self, batch_id: str) -> Progress:
        batch = await self._json("GET", f"batches/{quote(batch_id)}")
        status, counts = batch.get("status"), counts_of(batch)
        has_begun = (
            counts["completed"] or batch.get("in_progress_at") or batch.get("output_file_id")
        )
        refusal = None
        if status == "failed" and not has_begun:
            errors = as_objects(as_object(batch.get("errors")).get("data"))
            refusal = self._fault(400, {"error": errors[0] if errors else "the batch failed"})
        left = counts["total"] - counts["completed"] - counts["failed"]
        return Progress(
            has_ended=status in ENDED,
            done=counts["completed"],
            is_cancelling=status in ("cancelling", "finalizing"),
            not_run=0 if status == "completed" else left,
            refusal=refusal,
        )

    async def cancel(self, batch_id: str) -> None:
        await self._json("POST", f"batches/{quote(batch_id)}/cancel")

    async def results(self, batch_id: str) -> AsyncGenerator[LineResult, None]:
        for file_id in await self._result_files(batch_id):
            async for result in self._download(f"files/{quote(file_id)}/content"):
                yield result

    async def delete(self, name: str, since: float, batch_id: str | None) -> None:
        uploads = await self._uploads(name, since)
        for file_id in (*uploads, *(await self._result_files(batch_id) if batch_id else ())):
            await self._delete(f"files/{quote(file_id)}")

    def _result(self, line: Json, size: int) -> LineResult | None:
        response, error = as_object(line.get("response")), as_object(line.get("error"))
        status, body = response.get("status_code"), response.get("body")
        if not (isinstance(status, int) and 200 <= status < 600):
            if body or not error:
                return None
            status, body = None if error.get("code") in NOT_RUN else 500, {"error": error}
        request_id = as_text(response.get("request_id"))
        return LineResult(as_text(line.get("custom_id")), status, body, request_id, size)

    async def _uploads(self, name: str, since: float) -> list[str]:
        """Find the batch's input files by name, since a crash or a lost reply loses their ids."""
        files = self._recent("files", since, purpose="batch")
        return [id_of(each) async for each in files if each.get("filename") == _filename(name)]

    async def _result_files(self, batch_id: str) -> list[str]:
        batch = await self._json("GET", f"batches/{quote(batch_id)}")
        files = (as_text(batch.get(key)) for key in ("output_file_id", "error_file_id"))
        return list(filter(None, files))

    async def _recent(self, path: str, since: float, **query: str) -> AsyncIterator[Json]:
        async for item in self._listed(path, "after", **query):
            if isinstance(at := item.get("created_at"), int) and at < since - CLOCK_SKEW_S:
                return
            yield item

    def _fault(self, status: int, body: Any) -> Fault:
        fault = super()._fault(status, body)
        code = as_object(as_object(body).get("error")).get("code")
        return replace(fault, kind="too_large") if code in TOO_LARGE else fault


def _filename(name: str) -> str:
    return f"sluiceway-{name}.jsonl"
