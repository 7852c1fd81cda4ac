"""OpenAI's batch files: the envelope around a request on each line, and around each result."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from sluiceway.config.problems import unknown
from sluiceway.config.sections import ProviderSettings
from sluiceway.errors import InvalidRequest, JobFailed
from sluiceway.openai_format import chat, embeddings, responses
from sluiceway.openai_format.common import origin, providers_named
from sluiceway.queue.finished import JobResult
from sluiceway.runs.rows import Row
from sluiceway.schemas import Json, Reply, Request

ENVELOPE = frozenset({"custom_id", "method", "url", "body"})
CHAT, RESPONSES, EMBEDDINGS = "/v1/chat/completions", "/v1/responses", "/v1/embeddings"
TRANSLATIONS: dict[str, Callable[[Json], Json]] = {
    CHAT: chat.fields,
    RESPONSES: responses.fields,
    EMBEDDINGS: embeddings.fields,
}
# In a job's metadata, so that its result is written in the form that its line asked for.
URL_NOTE, ENCODING_NOTE = "batch_url", "batch_encoding_format"
MOST_MODELS_NAMED = 5


def is_batch_line(line: Json) -> bool:
    return "custom_id" in line or "body" in line


class BatchLines:
    """Translates input lines, and remembers the models that no provider serves."""

    def __init__(self, providers: Mapping[str, ProviderSettings]) -> None:
        self._providers = providers
        self._unserved: set[str] = set()

    def fields(self, line: Json) -> Json:
        url = _checked_url(line)
        try:
            fields = TRANSLATIONS[url](line["body"])
        except InvalidRequest as error:
            raise InvalidRequest(f"body.{error}") from None
        if url == RESPONSES:
            fields["metadata"][URL_NOTE] = url
        elif url == EMBEDDINGS and (encoding := line["body"].get("encoding_format")):
            fields["metadata"] = {ENCODING_NOTE: encoding}
        return fields | {"key": line["custom_id"], "route": self._route(line["body"].get("model"))}

    def warnings(self) -> list[str]:
        if not self._unserved:
            return []
        models = ", ".join(map(repr, sorted(self._unserved)))
        return [f"No provider has the name or model {models}, so the route decides."]

    def _route(self, model: Any) -> str | None:
        if not model:
            return None
        if not isinstance(model, str):
            raise InvalidRequest("body.model: must be text")
        provider = next(providers_named(model, self._providers), None)
        if provider is None and len(self._unserved) < MOST_MODELS_NAMED:
            self._unserved.add(model)
        return provider


def output_line(row: Row, outcome: JobResult) -> Json:
    line = {"id": f"batch_req_{outcome.job_id}", "custom_id": row.key}
    if isinstance(outcome, Reply):
        outcome = embeddings.failure(outcome) or outcome
    if isinstance(outcome, JobFailed):
        error = {"code": outcome.kind, "message": outcome.message}
        return line | {"response": None, "error": error}
    body = _body(row.request, outcome)
    response = {"status_code": 200, "request_id": outcome.job_id, "body": body}
    return line | {"response": response, "error": None, "sluiceway": origin(outcome)}


def _checked_url(line: Json) -> str:
    if extra := line.keys() - ENVELOPE:
        name = min(extra)
        raise InvalidRequest(f"{name}: {unknown(name, ENVELOPE, 'field of a batch line')}")
    given = line.get("url", CHAT)
    if (url := "/v1" + str(given).removeprefix("/v1")) not in TRANSLATIONS:  # Azure's have no /v1.
        raise InvalidRequest(f"url: {given!r} is not supported, only {', '.join(TRANSLATIONS)}")
    if str(line.get("method", "POST")).upper() != "POST":
        raise InvalidRequest("method: must be POST")
    if not isinstance(line.get("custom_id"), str) or not line["custom_id"]:
        raise InvalidRequest("custom_id: must be given, as text")
    if not isinstance(line.get("body"), dict):
        raise InvalidRequest("body: must be an object")
    return url


def _body(request: Request, reply: Reply) -> Json:
    now, metadata = time.time(), dict(request.metadata)
    if request.texts:
        return embeddings.vectors(reply, metadata.get(ENCODING_NOTE))
    if metadata.pop(URL_NOTE, None) != RESPONSES:
        return chat.completion(reply, now)
    fields = request.stored() | {"metadata": metadata}
    return responses.Response(reply.job_id, fields, now).answered(reply, now)
