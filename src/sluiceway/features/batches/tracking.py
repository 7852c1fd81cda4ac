"""One batch's life: send it once, find it again after a crash, poll it, read it and delete it.

    packing -> sending -> running -> closing -> ended

Each step is stored before the next begins, so any worker can take over at any point.
"""

import asyncio
import logging
import math
import re
import time
from collections.abc import Awaitable
from contextlib import aclosing, nullcontext
from typing import Any

from redis import RedisError

from sluiceway.calls.call import Fault
from sluiceway.calls.recovery import TRANSIENT
from sluiceway.config.vendors import BATCH_WINDOW_S
from sluiceway.errors import Unavailable
from sluiceway.features.batches import results, store
from sluiceway.features.batches.context import PAGE_BYTES, PAGE_JOBS, Context
from sluiceway.features.batches.packing import Draft
from sluiceway.features.batches.rules import OVERDUE_S, SENDS_LIVE, Ending
from sluiceway.features.batches.store import Batch
from sluiceway.providers.batches import BatchError, LineResult, Progress

log = logging.getLogger(__name__)

SLOWEST_CANCEL_S = 3600
RESULTS_KEPT_S = 30 * BATCH_WINDOW_S
# Failures in a row before an overdue batch is given up. The time alone is not enough: a laptop that
# wakes days later, with no network yet, must not throw away results that are paid for.
FAILURES_TO_GIVE_UP = 20
OUTAGE_KINDS = {"network", "timeout", "server", "auth", "quota"}  # One outage may show as several.
SLOWEST_UPLOAD = 250_000  # Bytes a second.
NO_ERROR = dict.fromkeys(("error", "error_kind", "error_since"))


class Tracker:
    def __init__(self, context: Context, batch_id: str) -> None:
        self._context, self._id = context, batch_id
        self._db, self._api = context.services.db, context.api
        self._poll_s = context.services.settings.batches.poll
        self._provider = context.model.settings
        self.is_busy = False  # Whether it is creating the batch, or reading and deleting it.
        self._failures = 0  # In a row.

    async def run(self, draft: Draft | None = None) -> None:
        """See the batch through to its end. Only the worker that packed it has its `draft`."""
        if draft:
            with draft.file:
                await self._send(draft)
        asked_at = -math.inf
        while (batch := await self._read()) and not batch.ended_at:
            is_urgent = batch.withdrawn_at and not batch.error
            if is_urgent or time.monotonic() - asked_at >= self._poll_s:
                try:
                    has_moved, self._failures = await self._try_step(batch), 0
                    if has_moved:
                        continue
                    await self._note(batch, None)
                except BatchError as error:
                    await self._failed(batch, error)
                asked_at = time.monotonic()
            await asyncio.sleep(self._context.tick)

    async def _try_step(self, batch: Batch) -> bool:
        """Take a step. A bug counts as a failure of the batch, so that `status` names it."""
        try:
            return await self._step(batch)
        except (BatchError, Unavailable, RedisError):
            raise
        except Exception as error:
            log.exception("A step of the batch %s failed", batch.id)
            message = f"the worker met an unexpected {type(error).__name__}"
            raise BatchError(Fault("unknown", message)) from error

    async def _step(self, batch: Batch) -> bool:
        """Return whether the batch has moved on."""
        match batch.state:
            case "packing":
                return await self._close(batch, "unsent")
            case "sending":
                return await self._find(batch)
            case "running":
                return await self._poll(batch)
        return await self._finish(batch)

    async def _send(self, draft: Draft) -> None:
        """Ask for the batch, and again only while the provider is known to have refused.

        Packing has just checked for pauses and cancels, so the first request does not. After a
        refusal there may be new ones. Then the batch is withdrawn, and its other jobs are repacked.
        """
        run, file_id, was_refused = self._context.run, None, False
        while (batch := await self._read()) and batch.state == "packing":
            if batch.withdrawn_at or not batch.lines:
                return
            if was_refused and (reason := await run(store.reason_not_to_send, self._db, batch)):
                await run(store.withdraw, self._db, batch.id, reason)
                return
            try:
                if file_id is None:
                    seconds = await self._time_to_send()
                    file_id = await _within(seconds, self._api.upload(batch.id, draft.file))
                else:
                    await self._create(batch, draft, file_id)
            except BatchError as error:
                if not (batch := await self._read()) or batch.state not in ("packing", "sending"):
                    return
                await self._note(batch, error.fault)
                if batch.state == "sending" and error.in_doubt:
                    return
                if ending := await self._ending_after(batch, error.fault):
                    await self._close(batch, ending)
                    return
                await self._change(batch, state="packing")
                was_refused = True
                await asyncio.sleep(self._poll_s)

    async def _create(self, batch: Batch, draft: Draft, file_id: str) -> None:
        run, db = self._context.run, self._db
        recent = await run(store.recent, db, batch.provider)
        enqueued = sum(e.input_tokens for e in recent if e.provider_id and not e.ending)
        # Counted from before the stamp, so that a worker that freezes here does not send late.
        give_up_at = time.monotonic() + await self._time_to_send()
        stamp = {"sent_at": db.now(), "enqueued_tokens": enqueued + batch.input_tokens}
        if await self._change(batch, state="sending", **stamp):
            self.is_busy = True
            creating = self._api.create(batch.id, draft.path, draft.file, file_id)
            try:
                provider_id = await _within(give_up_at - time.monotonic(), creating)
            finally:
                self.is_busy = False
            running = {"state": "running", "provider_id": provider_id, **NO_ERROR}
            await run(store.change, db, batch.id, "sending", **running)

    async def _time_to_send(self) -> float:
        size = await self._context.run(store.size_of, self._db, self._id)
        return self._provider.timeout + size / SLOWEST_UPLOAD

    async def _ending_after(self, batch: Batch, fault: Fault) -> Ending | None:
        """How a refusal ends the batch. None if it is worth asking again."""
        if fault.kind == "too_large":
            return "too_large"
        if self._is_hopeless(batch):
            return "refused"
        # After a 429, room may come only when other batches end, which can take a day.
        if fault.kind == "rate_limit" or not self._has_lasted(batch, fault):
            return None
        # While the whole provider is down, going live would gain nothing and lose the discount.
        is_all_down = fault.kind in TRANSIENT and not await self._api.is_provider_up()
        return None if is_all_down else "refused"

    async def _find(self, batch: Batch) -> bool:
        """Learn whether the provider created the batch, when its answer was never stored."""
        age = batch.age(self._db.now())
        # By then the request has timed out, and the provider's list has caught up.
        is_settled = age > await self._time_to_send() + 2 * self._poll_s
        found = await self._look_for(batch)
        if found is False and is_settled:
            # With its file gone, a request that is still on its way can only fail.
            await self._api.delete(batch.id, batch.created_at, None)
            found = await self._look_for(batch)
        if found:
            return await self._change(batch, state="running", provider_id=found)
        if found is False and is_settled:
            since = await self._context.run(store.first_unsent_at, self._db, batch)
            if since and self._db.now() - since >= self._provider.max_outage:
                return await self._close(batch, "refused", "creating it keeps failing")
            return await self._close(batch, "unsent")
        return age > OVERDUE_S and await self._close(batch, "lost", "it could not be found")

    async def _look_for(self, batch: Batch) -> str | bool | None:
        recent = await self._context.run(store.recent, self._db, batch.provider)
        others = {each.provider_id for each in recent if each.provider_id}
        return await self._api.find(batch.id, batch.lines, batch.sent_at or 0, others)

    async def _poll(self, batch: Batch) -> bool:
        context, provider_id = self._context, batch.provider_id or ""
        progress = await self._api.progress(provider_id)
        if (refusal := progress.refusal) and not batch.done:
            ending: Ending = "too_large" if refusal.kind == "too_large" else "refused"
            return await self._close(batch, ending, refusal.message)
        if (done := min(progress.done, batch.lines)) > batch.done:
            await self._change(batch, done=done)
        if progress.has_ended:
            return await self._collect(batch, progress)

        is_overdue = batch.age(now := self._db.now()) > OVERDUE_S
        if batch.withdrawn_at:
            if not progress.is_cancelling:
                await self._api.cancel(provider_id)
            if is_overdue and now - batch.withdrawn_at > SLOWEST_CANCEL_S:
                raise BatchError(Fault("timeout", "it is overdue, and does not end when cancelled"))
        elif is_overdue:
            await context.run(store.withdraw, self._db, batch.id, "late")
        elif not await context.run(
            store.due_in, self._db, batch.namespace, batch.backlog, math.inf, 1
        ):
            await context.run(store.withdraw, self._db, batch.id, "cancelled")
        return False

    async def _collect(self, batch: Batch, progress: Progress) -> bool:
        """Settle an ended batch's results, and close it once every line is accounted for.

        A line with no result is free only if the provider says that it never ran, by naming it or
        by counting it. Otherwise it may have been billed, so we download the results again for
        `max_outage`, and then record the line as uncertain.
        """
        context = self._context
        self.is_busy = True
        # A withdrawn batch does not wait its turn, since a deadline may be near.
        async with nullcontext() if batch.withdrawn_at else context.downloads:
            not_run = await self._download(batch)
        still_open = await context.run(store.open_lines, self._db, batch.id, None)
        missing = sum(line.position not in not_run for line in still_open)
        if not missing or len(still_open) == progress.not_run:
            return await self._close(batch, "read")
        fault = Fault("unknown", f"its results lack {missing:,} of its {batch.lines:,} lines")
        if not self._has_lasted(batch, fault):
            raise BatchError(fault)
        named = [line.position for line in still_open if line.position in not_run]
        for page in (named[at : at + PAGE_JOBS] for at in range(0, len(named), PAGE_JOBS)):
            await self._settle(batch, dict.fromkeys(page, LineResult("", None)))
        return await self._close(batch, "lost", fault.message)

    async def _download(self, batch: Batch) -> set[int]:
        """Settle the lines that ran as they arrive, and return the positions that never ran.

        A download that breaks off starts again from the top, and skips the lines that are settled.
        """
        # Nine digits fit the position's column. A line with any other id is not ours.
        our_id = re.compile(rf"{batch.id}-(0|[1-9][0-9]{{0,8}})")
        page: dict[int, LineResult] = {}
        not_run, size = set(), 0
        async with aclosing(self._api.results(batch.provider_id or "")) as lines:
            async for line in lines:
                if not (match := our_id.fullmatch(line.custom_id)):
                    continue
                position = int(match[1])
                if line.status is None:
                    not_run.add(position)
                elif position not in page or line.status == 200:  # An answer beats a failure.
                    page[position] = line
                    size += line.size
                if len(page) >= PAGE_JOBS or size > PAGE_BYTES:
                    await self._settle(batch, page)
                    page, size = {}, 0
        await self._settle(batch, page)
        return not_run

    async def _settle(self, batch: Batch, page: dict[int, LineResult]) -> None:
        # The batch is read again, since it may have been withdrawn during the download.
        await results.settle(self._context, await self._read() or batch, page)

    async def _finish(self, batch: Batch) -> bool:
        """Settle the lines that got no result, and delete the batch's texts at the provider."""
        run = self._context.run
        self.is_busy = True
        while lines := await run(store.open_lines, self._db, batch.id, None, PAGE_JOBS):
            await results.settle(self._context, batch, {line.position: None for line in lines})
        went_live = batch.withdrawn_for in SENDS_LIVE
        if went_live and not await run(store.restate_costs, self._db, batch.id):
            return False
        try:
            if batch.ending == "lost" and not await self._stop_at_provider(batch):
                return False
            if batch.lines:
                await self._api.delete(batch.id, batch.created_at, batch.provider_id)
        except BatchError as error:
            if self._may_still_delete(batch, error):
                raise
        await run(store.end, self._db, batch.id)
        return True

    async def _stop_at_provider(self, batch: Batch) -> bool:
        """Cancel a batch that was given up, in case it still runs. Return whether it has ended."""
        if not batch.provider_id or batch.age(self._db.now()) > RESULTS_KEPT_S:
            return True
        progress = await self._api.progress(batch.provider_id)
        if not progress.has_ended and not progress.is_cancelling:
            await self._api.cancel(batch.provider_id)
        return progress.has_ended

    def _may_still_delete(self, batch: Batch, error: BatchError) -> bool:
        """Whether the provider may have texts of this batch that a later try could delete."""
        if error.status == 404 or batch.age(self._db.now()) > RESULTS_KEPT_S:
            return False
        if not batch.provider_id and self._is_hopeless(batch):  # An upload expires by itself.
            return False
        return bool(batch.sent_at) or error.fault.kind in TRANSIENT

    async def _failed(self, batch: Batch, error: BatchError) -> None:
        """Record a failed step. If the failure has lasted, stop the jobs from waiting for ever."""
        await self._note(batch, error.fault)
        if batch.ending or not self._has_lasted(batch, error.fault):
            return
        if self._is_hopeless(batch) or (batch.state == "running" and error.status == 404):
            await self._close(batch, "lost")
        elif batch.state == "sending" and await self._api.is_provider_up():
            # The lines stay open, since the provider may yet tell us that it never had them.
            context = self._context
            if not batch.sends_jobs_live:
                await context.run(store.withdraw, self._db, batch.id, "outage")
            await context.move(batch.backlog, context.send_live)

    def _is_hopeless(self, batch: Batch) -> bool:
        """Whether the batch is overdue, and this worker has tried in vain for some time."""
        return self._failures >= FAILURES_TO_GIVE_UP and batch.age(self._db.now()) > OVERDUE_S

    def _has_lasted(self, batch: Batch, fault: Fault) -> bool:
        """Whether the provider has failed like this for its `max_outage`."""
        since = _failing_since(batch, fault)
        return since is not None and self._db.now() - since >= self._provider.max_outage

    async def _note(self, batch: Batch, fault: Fault | None) -> None:
        """Keep the provider's latest failure for `sluiceway batches`, until it answers again."""
        self._failures += bool(fault)
        if batch.ending == "lost":  # Its error says why it was given up.
            return
        if fault and fault.kind != batch.error_kind:
            log.warning("Batch %s of %s met a failure: %s", batch.id, batch.provider, fault.kind)
            since = _failing_since(batch, fault) or self._db.now()
            await self._change(batch, error=fault.message, error_kind=fault.kind, error_since=since)
        elif batch.error and not fault:
            await self._change(batch, **NO_ERROR)

    async def _close(self, batch: Batch, ending: Ending, error: str | None = None) -> bool:
        why = {"error": error} if error or ending == "read" else {}
        closed = await self._change(batch, state="closing", ending=ending, **why)
        if closed and ending in _WARNINGS:
            log.warning("Batch %s of %s %s", batch.id, batch.provider, _WARNINGS[ending])
        return True

    async def _read(self) -> Batch | None:
        return await self._context.run(store.get, self._db, self._id)

    async def _change(self, batch: Batch, **values: Any) -> bool:
        return await self._context.run(store.change, self._db, batch.id, batch.state, **values)


def _failing_since(batch: Batch, fault: Fault) -> float | None:
    """When the failure that this fault continues began. None if the fault is a new one."""
    kinds = {batch.error_kind, fault.kind}
    return batch.error_since if len(kinds) == 1 or kinds <= OUTAGE_KINDS else None


async def _within(seconds: float, sending: Awaitable[str]) -> str:
    try:
        return await asyncio.wait_for(sending, seconds)
    except TimeoutError:
        raise BatchError(Fault("timeout", "no answer in time"), in_doubt=True) from None


_WARNINGS = {
    "too_large": "was refused as too large. Its jobs go into smaller ones.",
    "refused": "was refused. Its jobs go live, at the full price.",
    "lost": "cannot be accounted for. Its open lines are recorded as uncertain, and go live.",
}
