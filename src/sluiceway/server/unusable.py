"""Reading a refusal, or an answer that was cut off, from the ledger.

Its job has failed, since a program could not use it. But to a vendor it is an ordinary ending: the
reply is a 200 that says what happened, and the vendor's clients know what to do with that.
"""

import re

from sluiceway.errors import JobFailed
from sluiceway.money.usage import attempts_of
from sluiceway.providers.adapter import Adapter
from sluiceway.queue import queries
from sluiceway.queue.services import Services
from sluiceway.requests.structured import unwrapped
from sluiceway.schemas import Reply

ENDINGS = ("refusal", "incomplete")
TOKENS = {f"{kind}_tokens" for kind in ("input", "cached", "cache_write", "output", "reasoning")}
WRAPPER_START = re.compile(r'\A\s*\{\s*"value"\s*:\s*')


def reply_of(services: Services, failure: JobFailed) -> Reply | None:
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
    if not (said.refusal or said.finish_reason in ("length", "content_filter")):
        return None  # The vendor itself answered with an error.
    if adapter.is_wrapped(last.request):
        said.text = WRAPPER_START.sub("", unwrapped(said.text))
    job = queries.info(queries.one(services.db, failure.job_id))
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
        cost_usd=job.cost_usd,
        **last.model_dump(include=TOKENS),
    )
