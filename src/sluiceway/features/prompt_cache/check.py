"""A call's use of the prompt cache: who goes first, to which member of a pool, with which marks."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from sluiceway.features.prompt_cache.gate import LED, MAX_WAIT_S, entry_key, prefix_backlog
from sluiceway.providers.marks import marked, may_mark
from sluiceway.queue.job import ClaimedJob
from sluiceway.queue.outcomes import Outcome, Wait
from sluiceway.queue.scheduler import HIGH
from sluiceway.queue.sightings import SeenQuery
from sluiceway.redis.client import RedisClient, Script
from sluiceway.requests.outline import MIN_BYTES, Cut, Outline, outline
from sluiceway.requests.sharing import Sharing
from sluiceway.schemas import Json
from sluiceway.worker.execution import CallPlan, Execution
from sluiceway.worker.feature import Feature, Parts
from sluiceway.worker.routes import Model

# A member is full once its calls pass 1.5 times those of the idlest member by this many.
SPARE_CALLS = 16
PATIENCE_S = 10  # How long a job waits for a busy member that has its prefix.
_RESIGN = Script(__package__, "resign")


@dataclass
class CachePlan(CallPlan):
    """Marks an execution's calls, and records which provider has cached their prefixes."""

    redis: RedisClient
    prompt: Outline
    sharing: Sharing
    holders: dict[Cut, str]  # The provider whose cache has each prefix, shortest first.
    leads: Cut | None = None
    kept: list[Cut] = field(default_factory=list)  # What the latest body leaves in the cache.

    def rewrite(self, model: Model, body: Json) -> Json:
        settings, prompt = model.settings, self.prompt
        marks = settings.prompt_cache_rules.marks if may_mark(settings, prompt) else None
        self.kept = self.sharing.to_keep(prompt, self.holders, marks)
        return marked(body, settings, prompt, self.kept) if marks else body

    def reply_began(self, model: Model) -> None:
        """Record that this provider has the prefixes now, which frees their followers."""
        seconds = model.settings.prompt_cache_rules.seconds
        for cut in self.kept if model.settings.prompt_cache == "auto" else ():
            self.redis.send(("SET", entry_key(cut.name), model.name, "EX", seconds))

    def cold_prefix(self) -> Cut | None:
        """Return the shared prefix that is worth a leader, if no cache has it."""
        cut = self.sharing.worth_a_leader
        return None if cut in self.holders else cut

    def has_reason_to_wait(self) -> bool:
        """Whether the preferred member has a prefix that is too dear to write on another."""
        held = (cut for cut, holder in self.holders.items() if holder == self.preferred)
        return any(map(self.sharing.is_worth_waiting_for, held))


class PromptCache(Feature):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._calls: Counter[str | None] = Counter()  # This worker's, by the member that we chose.
        self._turns = itertools.count()

    async def check_call(self, execution: Execution, models: Sequence[Model]) -> Outcome | None:
        """Make the job lead or follow, if its prefix is shared and cold, and choose its member."""
        if execution.job.size < MIN_BYTES and not execution.history:
            return None
        if not (models := [each for each in models if each.settings.prompt_cache == "auto"]):
            return None
        if not isinstance(plan := execution.plan, CachePlan):
            if not (prompt := outline(execution.job.request, execution.messages(corrected=False))):
                return None
            execution.plan = plan = await self._plan(execution, prompt)
            if wait := await self._lead_or_follow(execution, plan, models[0]):
                return wait
        if len(models) > 1:
            self._prefer(plan, self._choose(plan, [model.name for model in models]))
            is_patient = plan.has_reason_to_wait() and self._has_time(execution.job)
            plan.patience = PATIENCE_S if is_patient else 0
        return None

    def ended(self, execution: Execution, outcome: Outcome | None) -> None:
        """Free the followers of a leader that failed. One that waits for quota is still first."""
        if isinstance(plan := execution.plan, CachePlan):
            self._prefer(plan, None)
            if plan.leads and not (isinstance(outcome, Wait) and outcome.until is None):
                self.services.redis.send(_RESIGN([entry_key(plan.leads.name)], _lead(execution)))

    async def _plan(self, execution: Execution, prompt: Outline) -> CachePlan:
        job, redis = execution.job, self.services.redis
        known, keys = SeenQuery([prompt]), [entry_key(cut.name) for cut in prompt.cuts]
        *replies, entries = await asyncio.gather(*map(redis.call, [*known.reads, ("MGET", *keys)]))
        seen = known.seen(replies)
        if seen.note_if_unknown(prompt, job.id, self.services.db.now()):
            for command in known.writes(seen):
                redis.send(command)
        pairs = zip(prompt.cuts, entries, strict=True)
        holders = {cut: name.decode() for cut, name in pairs if name and not name.startswith(LED)}
        return CachePlan(redis, prompt, seen.sharing(prompt, job.created_at), holders)

    async def _lead_or_follow(
        self, execution: Execution, plan: CachePlan, model: Model
    ) -> Wait | None:
        """Let one job fill a cold cache while the others wait, where that is worth their time."""
        rules = model.settings.prompt_cache_rules
        is_kept = may_mark(model.settings, plan.prompt) if rules.marks else rules.is_known
        if not is_kept or not (cut := plan.cold_prefix()):
            return None
        key = entry_key(cut.name)
        claim = [("SET", key, _lead(execution), "NX", "EX", MAX_WAIT_S), ("GET", key)]
        _, entry = await asyncio.gather(*map(self.services.redis.call, claim))
        if entry == _lead(execution):
            plan.leads = cut
        elif entry and not entry.startswith(LED):
            plan.holders[cut] = entry.decode()
        elif entry and self._may_follow(execution.job):
            return Wait("prompt_cache", prefix_backlog(cut.name))
        return None

    def _may_follow(self, job: ClaimedJob) -> bool:
        """A job follows one leader at most."""
        return self._has_time(job) and job.waited_for != "prompt_cache"

    def _has_time(self, job: ClaimedJob) -> bool:
        """A job never waits for the cache if it is high, or its deadline is near."""
        is_near = job.deadline_at and job.deadline_at - self.services.db.now() <= 4 * MAX_WAIT_S
        return job.priority != HIGH and not is_near

    def _choose(self, plan: CachePlan, members: list[str]) -> str:
        """Choose the member that has most of the prompt, unless it is full.

        New conversations and new documents go to each member in turn. They may all open with one
        instruction, and would otherwise stay with whichever member had that first.
        """
        sharing, idlest = plan.sharing, min(self._calls[name] for name in members)
        free = [name for name in members if self._calls[name] <= 1.5 * idlest + SPARE_CALLS]
        is_opening = not sharing.previous and (sharing.may_be_continued or plan.prompt.has_tools)
        holders = [] if is_opening or plan.cold_prefix() else list(plan.holders.values())
        if holders and holders[-1] in free:
            return holders[-1]
        return free[next(self._turns) % len(free)]

    def _prefer(self, plan: CachePlan, member: str | None) -> None:
        self._calls[plan.preferred] -= 1
        self._calls[member] += 1
        plan.preferred = member


def _lead(execution: Execution) -> bytes:
    return LED + execution.job.id.encode()
