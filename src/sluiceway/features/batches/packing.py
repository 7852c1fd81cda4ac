"""Filling batches: take waiting jobs in fair order, hold each line's money, and write it out."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from tempfile import TemporaryFile
from typing import IO, Any

from pydantic_core import to_json

from sluiceway.calls.call import NO_OVERRUN
from sluiceway.calls.caps import SMALLEST_CAP
from sluiceway.config.sections import UNINFORMED_CAP
from sluiceway.features.batches import store
from sluiceway.features.batches.context import PAGE_BYTES, Context, in_pages
from sluiceway.features.batches.marks import plan_marks
from sluiceway.features.batches.rules import Cohort, token_limit
from sluiceway.money import counters
from sluiceway.money.budgets import Payer
from sluiceway.money.ledger import Hold
from sluiceway.queue import overrides, queries
from sluiceway.queue.job import ClaimedJob
from sluiceway.worker.attempt import prepare
from sluiceway.worker.execution import CallPlan, Execution

# A model's refusal of a larger cap would come hours later, and some take no more than this.
LARGEST_FIRST_CAP = 16_384
READ_AT_ONCE = 10_000  # Waiting jobs. Each read sorts them all, and a larger one takes more memory.


@dataclass
class Draft:
    """A batch that is being filled. Its file is lost with the worker, and then it is abandoned."""

    path: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    file: IO[bytes] = field(default_factory=TemporaryFile)
    is_stored: bool = False
    offers: list["_Offer"] = field(default_factory=list)  # Lines that are not yet in the ledger.
    positions: int = 0  # A line that gets no hold leaves a gap.
    inputs: int = 0  # Requests, or texts to embed.
    size: int = 0
    by_cache_key: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class _Offer:
    job: ClaimedJob
    position: int
    hold: Hold | None = None
    line: bytes = b""

    @property
    def inputs(self) -> int:
        return len(self.job.request.texts) or 1


class Packer:
    """Packs one cohort, into one batch for each endpoint that its requests need."""

    def __init__(self, context: Context, drafts: dict[str, Draft]) -> None:
        self._context, self._db = context, context.services.db
        self._settings = context.services.settings
        self._drafts = drafts  # By id. The caller sends them, and closes their files.
        self._by_path: dict[str, Draft] = {}
        self._blocked: set[Payer] = set()  # Those whose share of a budget is used up.
        self._waiting, self._rooms = 1, dict[Payer, int | None]()  # Of the jobs yet to be packed.
        self._tokens_left, self._overrun = 0.0, NO_OVERRUN
        self._is_alone = False  # Whether the provider has no other batch of ours.
        self.is_full = False  # Whether jobs were left for want of room in a batch.

    async def pack(self, cohort: Cohort) -> None:
        run = self._context.run
        await run(self._begin)
        first, self._waiting = None, cohort.jobs
        # A job that comes first twice has not moved, as when the batch was withdrawn meanwhile.
        while (waiting := await run(self._read, cohort)) and waiting[0].id != first:
            first = waiting[0].id
            for page in in_pages(waiting):
                job_ids = [job.id for job in page if Payer.of(job) not in self._blocked]
                if job_ids and not await run(self._pack_page, job_ids):
                    return
            if len(waiting) < READ_AT_ONCE:
                return

    def _begin(self) -> None:
        context, db = self._context, self._db
        recent = store.recent(db, context.provider)
        enqueued = sum(each.input_tokens for each in recent if not each.ending)
        refused, accepted_since = None, 0
        for each in recent:
            if each.ending == "too_large" and not each.is_one_line_too_large:
                refused, accepted_since = max(each.enqueued_tokens, each.input_tokens), 0
            accepted_since += each.ending == "read"
        limit = token_limit(context.model.settings.batch_tokens, refused, accepted_since)
        self._tokens_left, self._is_alone = limit - enqueued, not enqueued
        self._overrun = context.limiter.peek([context.provider])[context.provider].overrun

    def _read(self, cohort: Cohort) -> Sequence[Any]:
        context, db = self._context, self._db
        controls = overrides.controls(db)
        named = {"*", *self._settings.accounts, *controls.stored_limits}
        weights = {name: controls.limits(name, self._settings).weight for name in named}
        weights |= dict.fromkeys(controls.paused_accounts, 0.0)
        namespace = context.services.namespace
        return store.in_fair_order(
            db, namespace, context.provider, cohort, weights, self._blocked, READ_AT_ONCE
        )

    def _pack_page(self, job_ids: list[str]) -> bool:
        """Return whether there is room for more."""
        context = self._context
        jobs = context.read_jobs(job_ids, context.backlog)
        plans = plan_marks(context.services.redis, context.model, jobs)
        seen: set[str | None] = set()
        live, followers, has_room = [], [], True
        for job in jobs:
            if Payer.of(job.request) in self._blocked:
                continue
            if job.cache_key and (job.cache_key in seen or self._draft_with(job.cache_key)):
                followers.append(job)
                continue
            if not (prepared := self._prepare(job, plans.get(job.id, CallPlan()))):
                live.append(job)
                continue
            draft, offer = prepared
            is_large = sum(len(each.line) for each in draft.offers) > PAGE_BYTES  # Long histories.
            if is_large or not self._fits(draft, offer):
                self._add(draft)  # Lines that get no hold give their room back.
                if Payer.of(job.request) in self._blocked:
                    continue
            if not (has_room := self._fits(draft, offer)):
                self.is_full |= offer.job.input_estimate <= self._tokens_left
                break
            draft.offers.append(offer)
            draft.positions += 1
            self._count(draft, offer, 1)
            seen.add(job.cache_key)

        for draft in self._by_path.values():
            self._add(draft)
            at = draft.by_cache_key  # Only now is it known which lines got their holds.
            draft.offers += [_Offer(j, at[j.cache_key]) for j in followers if j.cache_key in at]
            self._add(draft)
        context.send_live(live)
        self._waiting, self._rooms = max(self._waiting - len(jobs), 1), {}
        return has_room

    def _draft_with(self, cache_key: str) -> bool:
        return any(cache_key in draft.by_cache_key for draft in self._by_path.values())

    def _prepare(self, job: ClaimedJob, plan: CallPlan) -> tuple[Draft, _Offer] | None:
        """The job's line, or None if only the live path can deal with it."""
        context = self._context
        if not job.is_readable or job.request.kind != context.model.settings.serves:
            return None
        execution = Execution(job, plan=plan)
        if job.request.history:
            execution.history = queries.history(self._db, job.request, job.created_at)
        try:
            cap = self._choose_cap(execution)
            body, hold = prepare(execution, context.model, cap, self._overrun, "batch")
            encoded = to_json(body)
        except Exception:  # noqa: BLE001 - Live, this job alone fails of it, and says why.
            return None
        path = context.api.adapter.wire_for(body).path
        if not (draft := self._by_path.get(path)):
            draft = self._by_path[path] = Draft(path)
            self._drafts[draft.id] = draft
        line = context.api.line(f"{draft.id}-{draft.positions}", path, encoded)
        hold = replace(hold, batch=draft.id, size=len(encoded))
        return draft, _Offer(job, draft.positions, hold, line)

    def _choose_cap(self, execution: Execution) -> int:
        """Choose a line's cap, so that all the jobs which wait can go at once if possible."""
        job, model = execution.job, self._context.model
        caps = model.caps.range(job.request, job.retry_state, job.input_estimate, SMALLEST_CAP)
        if caps.tight == caps.generous:
            return caps.tight
        highest = min(caps.generous, LARGEST_FIRST_CAP)
        if (room := self._room_for_each(Payer.of(job.request))) is not None:
            call = model.call(job.request, execution.messages(), job.retry_state, highest)
            within = partial(
                model.prices.cap_within, call=call, overrun=self._overrun, tier="batch"
            )
            # A larger cap than usual takes only a part of the room, to leave some to later batches.
            highest = max(min(within(room), UNINFORMED_CAP), within(room // 4))
        return max(caps.tight, highest)

    def _room_for_each(self, payer: Payer) -> int | None:
        """What batches may still hold of a payer's budgets, divided among the jobs that wait."""
        if payer not in self._rooms:
            keys, share = (
                payer.budgets(self._context.services.today()),
                self._settings.batches.max_share,
            )
            budgets = counters.read(self._db, keys, self._settings.budget)
            rooms = [share * (b.cap - b.used) - b.held for b in budgets if b.cap is not None]
            self._rooms[payer] = max(0, int(min(rooms) / self._waiting)) if rooms else None
        return self._rooms[payer]

    def _fits(self, draft: Draft, offer: _Offer) -> bool:
        api = self._context.api
        # One line always goes, so that a refusal can tell if it is too large.
        if self._is_alone and not any(each.inputs for each in self._by_path.values()):
            return True
        return (
            draft.inputs + offer.inputs <= api.max_lines
            and draft.size + len(offer.line) <= api.max_bytes
            and offer.job.input_estimate <= self._tokens_left
        )

    def _count(self, draft: Draft, offer: _Offer, sign: int) -> None:
        draft.inputs += sign * offer.inputs
        draft.size += sign * len(offer.line)
        self._tokens_left -= sign * offer.job.input_estimate

    def _add(self, draft: Draft) -> None:
        """Put the offered lines in the ledger, and only then in the file."""
        offers, draft.offers = draft.offers, []
        if not offers:
            return
        context = self._context
        if not draft.is_stored:
            context.create_batch(draft.id)
            draft.is_stored = True
        lines = [(offer.position, offer.job, offer.hold) for offer in offers]
        fits, alerts = store.add_lines(
            self._db, draft.id, lines, context.default_cap, self._settings
        )
        context.observer.budget_alerts(alerts)
        for offer, fit in zip(offers, fits, strict=True):
            if fit == "later":
                self._blocked.add(Payer.of(offer.job.request))
            if offer.hold and fit != "yes":
                self._count(draft, offer, -1)
            elif offer.hold:
                draft.file.write(offer.line)
                if offer.job.cache_key:
                    draft.by_cache_key[offer.job.cache_key] = offer.position
        # If a budget is spent, the live path says so in the usual way.
        context.send_live([o.job for o, fit in zip(offers, fits, strict=True) if fit == "never"])
