"""Reading from the ledger a refusal, an answer that was cut off, or a provider's own error.

Its job has failed, since a program could not use it. But to a vendor it is an ordinary ending: the
reply is a 200 that says what happened, and the vendor's clients know what to do with that.
"""

import re
from functools import partial
from typing import NamedTuple

from sluiceway.config import Settings
from sluiceway.dialects.table import DIALECTS, passes_through
from sluiceway.errors import JobFailed
from sluiceway.money.usage import attempts_of
from sluiceway.openai_format import errors
from sluiceway.providers.adapter import Adapter
from sluiceway.providers.redaction import storable
from sluiceway.queue import queries
from sluiceway.queue.services import Services
from sluiceway.requests.structured import unwrapped
from sluiceway.schemas import Attempt, Dialect, Json, Reply, Request

ENDINGS = ("refusal", "incomplete")
ABOUT_THE_REQUEST = ("bad_request", "too_large", "refusal")
TOKENS = {f"{kind}_tokens" for kind in ("input", "cached", "cache_write", "output", "reasoning")}
WRAPPER_START = re.compile(r'\A\s*\{\s*"value"\s*:\s*')


class Passing(NamedTuple):
    """The providers that a job's request passes through to."""

    dialect: Dialect | None = None
    providers: frozenset[str] = frozenset()

    @classmethod
    def of(cls, request: Request, settings: Settings) -> "Passing":
        names = (name for pool in settings.route(request.route) or () for name in pool)
        passing = (name for name in names if passes_through(request, settings.providers[name]))
        return cls(request.dialect, frozenset(passing))

    def includes(self, attempt: Attempt) -> bool:
        """A chat request may have been sent to OpenAI as one of Responses after all."""
        if self.dialect is None or attempt.provider not in self.providers:
            return False
        return DIALECTS[self.dialect].conversation in (attempt.request or {})


def error_of(services: Services, failure: JobFailed, passing: Passing) -> Json | None:
    """The body in which the provider refused the request itself, if that passed through to it."""
    attempts = attempts_of(services.db, failure.job_id)
    if not attempts or not passing.includes(last := attempts[-1]):
        return None
    if (last.provider, last.error) != (failure.provider, failure.kind):
        return None
    match last.response:
        case {"error": dict(error)} if last.response.keys() & {"content", "output", "choices"}:
            body = {"type": "error", "error": error}  # It came inside a stream.
        case {"error": dict()}:
            body = last.response
        case _:
            return None
    vendor = services.settings.providers[last.provider].vendor
    is_vendor = passing.dialect is not None and vendor == DIALECTS[passing.dialect].vendor
    cleaned: Json = storable(body, partial(errors.without_private, keep_addresses=is_vendor))
    return cleaned


def reply_of(services: Services, failure: JobFailed, passing: Passing) -> Reply | None:
    """What the model said in the job's last call. None if the job failed in any other way."""
    provider = services.settings.providers.get(failure.provider or "")
    if failure.kind not in ENDINGS or provider is None:
        return None
    attempts = attempts_of(services.db, failure.job_id)
    if not attempts or not isinstance((last := attempts[-1]).response, dict) or not last.request:
        return None  # It was replayed, or has been erased.
    adapter = Adapter(provider)
    said = adapter.wire_for(last.request).read(last.response, last.request)
    if said.finish_reason == "refusal":  # Anthropic's. Any text is the answer until it was stopped.
        said.finish_reason = "content_filter"
        said.refusal = "" if said.refusal == said.text else said.refusal
    is_original = passing.includes(last) and not said.error and not adapter.is_wrapped(last.request)
    if not (is_original or said.refusal or said.finish_reason in ("length", "content_filter")):
        return None  # The vendor itself answered with an error.
    if adapter.is_wrapped(last.request):
        said.text = WRAPPER_START.sub("", unwrapped(said.text))
    job = queries.info(queries.one(services.db, failure.job_id, for_info=True))
    first_pool, *_ = services.settings.route(job.route) or [(last.provider,)]
    return Reply(
        job_id=failure.job_id,
        text=said.text,
        tool_calls=said.tool_calls,
        message=said.members | {"refusal": said.refusal or None},
        logprobs=said.logprobs,
        annotations=said.annotations,
        finish_reason=said.finish_reason,
        provider=last.provider,
        model=last.model,
        source="provider",
        degraded=last.provider not in first_pool,
        attempts=last.number,
        original=last.response if is_original else None,
        cost_usd=job.cost_usd,
        **last.model_dump(include=TOKENS),
    )
