"""OpenAI's batch and file APIs, and Anthropic's Message Batches.

A batch runs its lines in a shuffled order through the same provider as a live call, so scripts,
rules and the mix of faults apply to them.
"""

import asyncio
import json
import random
import re
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime

from aiohttp import BodyPartReader, web

from . import messages
from .books import BatchRecord, Record
from .delivery import hang_up, withhold
from .options import BatchOperation
from .provider import (
    EMBEDDINGS,
    GATEWAY_ERRORS,
    MALFORMED,
    MESSAGES,
    READERS,
    Provider,
    raw_response,
)
from .steps import Raw, Refused, invalid, resolve
from .vendors import Json

_WINDOW = 24 * 3600
_TICK = 0.02
_LINES_PER_TICK = 2000
_ENDED = ("completed", "failed", "expired", "cancelled")

Handler = Callable[..., Awaitable[Json | str]]


@dataclass
class Batch:
    record: BatchRecord
    waiting: list[tuple[str, Json]]  # The `custom_id` and body of each line that has not run.
    headers: dict[str, str]
    fields: Json = field(default_factory=dict)  # What OpenAI's object says beyond the record.
    results: list[tuple[str, Raw]] = field(default_factory=list)
    tokens: int = 0
    hurried: float = 0.0
    cancelled_at_age: float | None = None
    is_deleted: bool = False

    @property
    def age(self) -> float:
        return time.time() - self.record.created_at + self.hurried

    @property
    def has_ended(self) -> bool:
        return self.record.status in _ENDED

    @property
    def is_anthropic(self) -> bool:
        return self.record.endpoint == MESSAGES


class Batches:
    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._tasks: set[asyncio.Task[None]] = set()
        self._routes: list[tuple[str, BatchOperation, Handler]] = [
            ("POST /v1/files", "upload", self._upload),
            ("GET /v1/files", "list", self._list_files),
            ("GET /v1/files/([^/]+)/content", "results", self._file_content),
            ("DELETE /v1/files/([^/]+)", "delete", self._delete_file),
            ("POST /v1/batches", "create", self._create_openai),
            ("POST /v1/messages/batches", "create", self._create_anthropic),
            ("GET /v1/(?:messages/)?batches", "list", self._list),
            ("GET /v1/(?:messages/)?batches/([^/]+)", "retrieve", self._retrieve),
            ("POST /v1/(?:messages/)?batches/([^/]+)/cancel", "cancel", self._cancel),
            ("GET /v1/messages/batches/([^/]+)/results", "results", self._anthropic_results),
            ("DELETE /v1/messages/batches/([^/]+)", "delete", self._delete_anthropic),
        ]
        self.reset()

    def reset(self) -> None:
        self._batches: dict[str, Batch] = {}
        self._files: dict[str, tuple[Json, str]] = {}

    def advance(self, seconds: float) -> None:
        for batch in list(self._batches.values()):
            batch.hurried += seconds

    def stored(self) -> list[str]:
        """The ids of what holds callers' texts: OpenAI's files and Anthropic's batches."""
        batches = list(self._batches.values())
        kept = [each.record.id for each in batches if each.is_anthropic and not each.is_deleted]
        return [*self._files, *kept]

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse | None:
        """Answer a request, or return None if it is not for a batch API."""
        if not request.path.startswith(("/v1/files", "/v1/batches", "/v1/messages/batches")):
            return None
        for pattern, operation, handler in self._routes:
            if match := re.fullmatch(pattern, f"{request.method} {request.path}"):
                return await self._play(request, operation, handler, match.groups())
        return None

    async def _play(
        self,
        request: web.BaseRequest,
        operation: BatchOperation,
        handler: Handler,
        arguments: tuple[str, ...],
    ) -> web.StreamResponse:
        """Carry out an operation under its step. Damage and delay come after the work is done."""
        provider = self._provider
        step = resolve(
            provider.outage_or_bad_key(request) or provider.script.next_batch_step(operation)
        )
        try:
            if isinstance(step, Raw):
                if provider.options.bill_failures and step.status in GATEWAY_ERRORS:
                    await handler(request, *arguments)
                raise Refused(step)
            result = await handler(request, *arguments)
        except (Refused, *MALFORMED) as error:
            reply = error.reply if isinstance(error, Refused) else Raw.error(400, repr(error))
            is_anthropic = request.path.startswith(MESSAGES)
            return raw_response(messages.translate(reply) if is_anthropic else reply, request)
        finally:
            provider.books.batch_operations.append(operation)
        await asyncio.sleep(step.delay or 0)
        if await withhold(request, step.damage):
            return web.Response()
        body = (result if isinstance(result, str) else json.dumps(result)).encode()
        content_type = "application/octet-stream" if isinstance(result, str) else "application/json"
        if step.damage != "cut":
            return web.Response(body=body, content_type=content_type)
        response = web.StreamResponse(headers={"content-type": content_type})
        await response.prepare(request)
        await response.write(body[: len(body) // 2])
        await asyncio.sleep(0.2)  # A client that gets both together may never see the bytes.
        hang_up(request)
        return response

    # Running a batch

    def _start(
        self,
        request: web.BaseRequest,
        endpoint: str,
        lines: list[tuple[str, Json]],
        **fields: object,
    ) -> Batch:
        prefix = "msgbatch" if endpoint == MESSAGES else "batch"
        record = BatchRecord(f"{prefix}_{uuid.uuid4().hex}", endpoint, time.time(), len(lines))
        random.Random(self._provider.options.seed).shuffle(lines)
        headers = {name.lower(): value for name, value in request.headers.items()}
        batch = self._batches[record.id] = Batch(record, lines, headers, fields)
        self._provider.books.batches.append(record)
        task = asyncio.create_task(self._run(batch))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return batch

    async def _run(self, batch: Batch) -> None:
        record = batch.record
        while not batch.has_ended and record.id in self._batches:
            options, age = self._provider.options, batch.age
            worked = min(age, _WINDOW, batch.cancelled_at_age or age)
            progress = min(worked / options.batch_latency, 1) if options.batch_latency else 1
            due = round(record.size * options.batch_share * progress) - record.ran
            for _ in range(min(due, _LINES_PER_TICK)):
                self._run_line(batch)
            if due > _LINES_PER_TICK:
                await asyncio.sleep(0)
            elif batch.cancelled_at_age is not None:
                if age >= batch.cancelled_at_age + options.batch_cancel_latency:
                    self._end(batch, "cancelled")
            elif not batch.waiting or age >= _WINDOW:
                self._end(batch, "expired" if batch.waiting else "completed")
            await asyncio.sleep(_TICK)

    def _run_line(self, batch: Batch) -> None:
        custom_id, body = batch.waiting.pop()
        record = Record(time.time(), batch.record.endpoint, batch=batch.record.id)
        record.headers = batch.headers if self._provider.options.keep_bodies else {}
        if batch.is_anthropic and body.get("speed") == "fast":
            reply = messages.translate(Raw.error(400, "speed: Extra inputs are not permitted"))
        else:
            reply = self._provider.run_line(record, body, batch.headers.get("anthropic-version"))
        batch.results.append((custom_id, reply))
        batch.record.ran += 1

    def _end(self, batch: Batch, status: str) -> None:
        batch.fields[f"{status}_at"] = int(time.time())
        if not batch.is_anthropic:
            lines: dict[str, list[str]] = {"output_file_id": [], "error_file_id": []}
            for is_good, line in _openai_results(batch, status):
                lines["output_file_id" if is_good else "error_file_id"].append(json.dumps(line))
            for name, each in lines.items():
                if each:
                    content = "\n".join(each) + "\n"
                    batch.fields[name] = self._store("results.jsonl", "batch_output", content)["id"]
        batch.record.status = status

    # What both vendors have

    def _find(self, id_: str) -> Batch:
        if id_ not in self._batches or self._batches[id_].is_deleted:
            raise Refused(Raw.error(404, f"No batch found with id '{id_}'."))
        return self._batches[id_]

    async def _retrieve(self, request: web.BaseRequest, id_: str) -> Json:
        return _describe(self._find(id_), request)

    async def _cancel(self, request: web.BaseRequest, id_: str) -> Json:
        batch = self._find(id_)
        if batch.has_ended:
            message = f"Cannot cancel a batch with status '{batch.record.status}'."
            raise Refused(Raw.error(400 if batch.is_anthropic else 409, message))
        if batch.cancelled_at_age is None:
            batch.cancelled_at_age, batch.record.status = batch.age, "cancelling"
            batch.fields["cancelling_at"] = int(time.time())
        return _describe(batch, request)

    async def _list(self, request: web.BaseRequest) -> Json:
        shown = [
            _describe(batch, request)
            for batch in reversed(self._batches.values())
            if batch.is_anthropic == request.path.startswith(MESSAGES)
            and batch.age >= self._provider.options.batch_list_lag
            and not batch.is_deleted
        ]
        return _page(shown, request)

    # OpenAI

    def _store(self, filename: str, purpose: str, content: str) -> Json:
        file: Json = {
            "id": f"file-{uuid.uuid4().hex}",
            "object": "file",
            "bytes": len(content.encode()),
            "created_at": int(time.time()),
            "filename": filename,
            "purpose": purpose,
            "status": "processed",
        }
        self._files[file["id"]] = file, content
        return file

    def _file(self, id_: str) -> str:
        if id_ not in self._files:
            raise Refused(Raw.error(404, f"No such File object: {id_}", param="id"))
        return self._files[id_][1]

    async def _upload(self, request: web.BaseRequest) -> Json:
        form, filename = {}, ""
        async for part in await request.multipart():
            if isinstance(part, BodyPartReader):
                content = bytearray()
                while not part.at_eof():
                    content += await part.read_chunk(2**20)
                form[part.name], filename = content, part.filename or filename
        if form["purpose"] != b"batch" or not filename.endswith(".jsonl"):
            raise invalid("Invalid file format for Batch API. Must be .jsonl")
        if len(form["file"]) > (self._provider.options.batch_max_bytes or 200_000_000):
            raise Refused(Raw.error(413, "The file is larger than the Batch API allows."))
        return self._store(filename, "batch", form["file"].decode())

    async def _list_files(self, request: web.BaseRequest) -> Json:
        files = [file for file, _ in reversed(self._files.values())]
        purpose = request.query.get("purpose")
        return _page([file for file in files if purpose in (None, file["purpose"])], request)

    async def _file_content(self, request: web.BaseRequest, id_: str) -> str:
        return self._file(id_)

    async def _delete_file(self, request: web.BaseRequest, id_: str) -> Json:
        self._file(id_)
        del self._files[id_]
        return {"id": id_, "object": "file", "deleted": True}

    async def _create_openai(self, request: web.BaseRequest) -> Json:
        body = json.loads(await request.content.read())
        endpoint, file_id = body["endpoint"], body["input_file_id"]
        if endpoint not in READERS.keys() - {MESSAGES} or body["completion_window"] != "24h":
            raise invalid("Invalid value for 'endpoint' or 'completion_window'.")
        lines = [json.loads(line) for line in self._file(file_id).split("\n") if line]
        problem, tokens = self._validate(endpoint, lines)
        batch = self._start(
            request,
            endpoint,
            [(line["custom_id"], line["body"]) for line in lines],
            input_file_id=file_id,
            metadata=body.get("metadata"),
        )
        batch.tokens = tokens
        accepted = _describe(batch, request) | {"status": "validating"}
        if problem:
            # It is accepted all the same, and the caller finds it failed when next it looks.
            error = {"code": problem, "message": problem.replace("_", " ").capitalize() + "."}
            batch.fields["errors"] = {"object": "list", "data": [error]}
            batch.waiting = []
            self._end(batch, "failed")
        return accepted

    def _validate(self, endpoint: str, lines: list[Json]) -> tuple[str | None, int]:
        """The code of what is wrong with an input file, if anything, and its prompt tokens."""
        options = self._provider.options
        bodies = [line["body"] for line in lines]
        count = len(lines)
        if endpoint == EMBEDDINGS:
            count = sum(len(b["input"]) if isinstance(b["input"], list) else 1 for b in bodies)
        tokens = sum(len(json.dumps(body.get("messages") or body["input"])) // 4 for body in bodies)
        enqueued = sum(batch.tokens for batch in self._batches.values() if not batch.has_ended)
        problems = {
            "empty_file": not lines,
            "too_many_tasks": count > (options.batch_max_requests or 50_000),
            "duplicate_custom_id": len({line["custom_id"] for line in lines}) < len(lines),
            "invalid_url": any(
                (each["method"], each["url"]) != ("POST", endpoint) for each in lines
            ),
            "mismatched_model": len({body["model"] for body in bodies}) > 1,
            "token_limit_exceeded": enqueued + tokens > (options.batch_enqueued_tokens or 10**12),
        }
        return next((code for code, is_found in problems.items() if is_found), None), tokens

    # Anthropic

    async def _create_anthropic(self, request: web.BaseRequest) -> Json:
        options, payload = self._provider.options, await request.content.read()
        if len(payload) > (options.batch_max_bytes or 256_000_000):
            raise Refused(Raw.error(413, "Request exceeds the maximum allowed number of bytes."))
        lines = [(each["custom_id"], each["params"]) for each in json.loads(payload)["requests"]]
        ids, most = {id_ for id_, _ in lines}, options.batch_max_requests or 100_000
        if not 1 <= len(lines) <= most:
            raise invalid(f"requests: List should have from 1 to at most {most} items")
        if len(ids) < len(lines) or not all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", i) for i in ids):
            raise invalid("requests: each `custom_id` must be unique and match the pattern")
        return _describe(self._start(request, MESSAGES, lines), request)

    def _ended(self, id_: str) -> Batch:
        batch = self._find(id_)
        if not batch.has_ended:
            raise invalid(f"Batch {id_} is still being processed.")
        return batch

    async def _anthropic_results(self, request: web.BaseRequest, id_: str) -> str:
        return "".join(
            json.dumps({"custom_id": custom_id, "result": result}) + "\n"
            for custom_id, result in _anthropic_results(self._ended(id_))
        )

    async def _delete_anthropic(self, request: web.BaseRequest, id_: str) -> Json:
        self._ended(id_).is_deleted = True
        return {"id": id_, "type": "message_batch_deleted", "message_batch_id": id_}


def _page(items: list[Json], request: web.BaseRequest) -> Json:
    after = request.query.get("after") or request.query.get("after_id")
    start = [item["id"] for item in items].index(after) + 1 if after else 0
    data = items[start : start + int(request.query.get("limit", 20))]
    return {
        "object": "list",
        "data": data,
        "first_id": data[0]["id"] if data else None,
        "last_id": data[-1]["id"] if data else None,
        "has_more": start + len(data) < len(items),
    }


def _describe(batch: Batch, request: web.BaseRequest) -> Json:
    record = batch.record
    if not batch.is_anthropic:
        good = sum(reply.status == 200 for _, reply in batch.results)
        return {
            "id": record.id,
            "object": "batch",
            "endpoint": record.endpoint,
            "completion_window": "24h",
            "status": record.status,
            "created_at": int(record.created_at),
            "expires_at": int(record.created_at) + _WINDOW,
            "request_counts": {
                "total": record.size,
                "completed": good,
                "failed": record.ran - good,
            },
            **batch.fields,
        }
    # Until the batch ends, every line counts as processing.
    counts = dict.fromkeys(("processing", "succeeded", "errored", "canceled", "expired"), 0)
    if batch.has_ended:
        for _, result in _anthropic_results(batch):
            counts[result["type"]] += 1
    else:
        counts["processing"] = record.size
    running = "canceling" if record.status == "cancelling" else "in_progress"
    results_url = f"{request.url.origin()}/v1/messages/batches/{record.id}/results"
    return {
        "id": record.id,
        "type": "message_batch",
        "processing_status": "ended" if batch.has_ended else running,
        "request_counts": counts,
        "created_at": _rfc3339(record.created_at),
        "expires_at": _rfc3339(record.created_at + _WINDOW),
        "ended_at": _rfc3339(batch.fields[f"{record.status}_at"]) if batch.has_ended else None,
        "cancel_initiated_at": _rfc3339(batch.fields.get("cancelling_at")),
        "results_url": results_url if batch.has_ended else None,
    }


def _rfc3339(moment: float | None) -> str | None:
    return (
        None if moment is None else f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
    )


def _openai_results(batch: Batch, status: str) -> Iterator[tuple[bool, Json]]:
    for custom_id, reply in batch.results:
        response = {
            "status_code": reply.status,
            "request_id": f"req_{custom_id}",
            "body": reply.body,
        }
        line = {"id": f"batch_req_{custom_id}", "custom_id": custom_id}
        yield reply.status == 200, {**line, "response": response, "error": None}
    for custom_id, _ in batch.waiting:
        error = {"code": f"batch_{status}", "message": f"The batch {status} before this was run."}
        line = {"id": f"batch_req_{custom_id}", "custom_id": custom_id}
        yield False, {**line, "response": None, "error": error}


def _anthropic_results(batch: Batch) -> Iterator[tuple[str, Json]]:
    for custom_id, reply in batch.results:
        if reply.status == 200:
            yield custom_id, {"type": "succeeded", "message": reply.body}
        else:
            is_shaped = isinstance(reply.body, dict)
            error = reply if is_shaped else messages.translate(Raw.error(500, "Internal error."))
            yield custom_id, {"type": "errored", "error": error.body}
    for custom_id, _ in batch.waiting:
        yield custom_id, {"type": "canceled" if batch.record.status == "cancelled" else "expired"}
