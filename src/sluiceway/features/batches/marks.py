"""Marks for the prompt cache in a batch's lines.

A provider runs the lines in any order, many at once, so some of those that share a prefix write it
and only the later ones read it. A mark is therefore placed only where many lines share the prefix.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from redis import RedisError

from sluiceway.providers.marks import marked, may_mark
from sluiceway.queue.job import ClaimedJob
from sluiceway.queue.sightings import SeenQuery
from sluiceway.redis.client import RedisClient
from sluiceway.requests.outline import Cut, Outline, outline
from sluiceway.requests.sharing import Seen
from sluiceway.schemas import Json
from sluiceway.worker.execution import CallPlan
from sluiceway.worker.routes import Model


@dataclass
class LineMarks(CallPlan):
    prompt: Outline
    cuts: list[Cut]

    def rewrite(self, model: Model, body: Json) -> Json:
        return marked(body, model.settings, self.prompt, self.cuts)


def plan_marks(redis: RedisClient, model: Model, jobs: Sequence[ClaimedJob]) -> dict[str, CallPlan]:
    """Return a plan, by job id, for each of these jobs whose marks are ours to place."""
    if not model.settings.prompt_cache_rules.marks:
        return {}
    whole = (job for job in jobs if not job.request.history)
    outlined = ((job, outline(job.request, job.request.messages)) for job in whole)
    prompts = [(job, each) for job, each in outlined if each and may_mark(model.settings, each)]
    if not prompts:
        return {}
    known, seen = SeenQuery(prompt for _, prompt in prompts), Seen()
    with suppress(RedisError):
        seen = known.seen(redis.run(*known.reads))
    for job, prompt in prompts:
        seen.note_if_unknown(prompt, job.id, job.created_at)
    return {
        job.id: LineMarks(prompt, seen.sharing(prompt, job.created_at).widely_shared)
        for job, prompt in prompts
    }
