"""Embedding many texts: cutting them into jobs of a good size, and reusing a run's earlier jobs."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from redis import RedisError

from sluiceway.calls.tokens import estimate_texts
from sluiceway.errors import InvalidRequest
from sluiceway.limits.limiter import Limiter
from sluiceway.queue import queries
from sluiceway.queue.services import Services
from sluiceway.requests.identity import fingerprint
from sluiceway.schemas import Request
from sluiceway.sql.database import Database

# Providers take 2,048, but then one reply can be 33 MB, and a worker runs a hundred at once.
TEXTS_PER_JOB = 256
# OpenAI takes 300,000 tokens a call. An estimate is at least a quarter of the true count.
TOKENS_PER_JOB = 75_000
KEY_PREFIX = "embed:"


class EarlierJob(NamedTuple):
    job: queries.JobRow
    request: Request
    held: list[str]  # The texts that it has a vector for, or may yet get one for.


def split(texts: Iterable[str], most_tokens: float) -> Iterator[list[str]]:
    """Yield the texts in order, in lists of one job each."""
    part: list[str] = []
    tokens = 0
    for text in texts:
        size = estimate_texts([text])
        if part and (len(part) == TEXTS_PER_JOB or tokens + size > most_tokens):
            yield part
            part, tokens = [], 0
        part.append(text)
        tokens += size
    if part:
        yield part


def tokens_per_job(services: Services, route: str) -> float:
    """The tokens for one job: a quarter of the bucket, or more if requests would run out first.

    A job as large as the bucket can start only when the bucket is full, and any delay then wastes
    quota.
    """
    pool = (services.settings.route(route) or [()])[0]
    shares: list[float] = [TOKENS_PER_JOB]
    with suppress(RedisError):  # The worker halves a call that turns out too large.
        for state in Limiter.of(services).peek(pool).values():
            if tokens := state.buckets.get("tpm") or state.buckets.get("input_tpm"):
                requests = state.buckets.get("rpm")
                least = tokens.rate / requests.rate if requests else 0
                shares.append(min(tokens.capacity, max(tokens.capacity / 4, least)))
    return min(shares)


def keyed(request: Request) -> Request:
    """Give the request a key, so that two processes that start the same run share its jobs."""
    return request.model_copy(update={"key": KEY_PREFIX + fingerprint(request)})


def earlier_jobs(db: Database, like: Request, run: str | None) -> Iterator[EarlierJob]:
    """The run's jobs that have not failed, and differ from this request only in their texts."""
    for page in queries.embedding_jobs(db, like, run) if run else ():
        for job in page:
            request = Request.model_validate_json(job.request)
            if (request.dimensions, request.params) == (like.dimensions, like.params):
                refused = json.loads(job.reply)["embedding"].get("refused", {}) if job.reply else {}
                kept = (text for at, text in enumerate(request.texts) if str(at) not in refused)
                yield EarlierJob(job, request, [text for text in kept if isinstance(text, str)])


def check_comparable(models_and_sizes: Collection[tuple[str | None, int]]) -> None:
    if len(models_and_sizes) > 1:
        models = ", ".join(sorted({str(model) for model, _ in models_and_sizes}))
        raise InvalidRequest(
            f"run: the model or its size changed ({models}), "
            "and such vectors cannot be compared. Embed the texts under a new `run`."
        )
