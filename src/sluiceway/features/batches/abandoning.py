"""Giving a batch up without its provider: its lines become uncertain, and its jobs go live.

This needs no manager, so it works when no worker has the provider any more. If one does, the
batch's `Tracker` still tries to cancel it and to delete its texts. The risk is that the provider
ran the lines after all, so that their jobs are paid for twice.
"""

import logging
import uuid
from collections.abc import Collection

from sluiceway.features.batches import store
from sluiceway.features.batches.context import AGAIN, PAGE_JOBS, in_pages
from sluiceway.features.batches.results import unanswered
from sluiceway.features.batches.rules import OVERDUE_S
from sluiceway.features.batches.store import Batch
from sluiceway.money.budgets import Alert
from sluiceway.money.ledger import AttemptRecord
from sluiceway.money.settling import Settlement
from sluiceway.queue import broker
from sluiceway.queue.services import Services
from sluiceway.worker.feature import Parts

log = logging.getLogger(__name__)

STRANDED_FOR_S = 600  # Longer than a deploy, during which no worker may have the provider.


def abandon(services: Services, batch_id: str, reason: str) -> list[Alert]:
    """Close the batch's open lines and release its jobs. Return the budget alerts that follow."""
    db, alerts = services.db, []
    while (batch := store.get(db, batch_id)) and not batch.ending:
        sent_at = None if batch.state == "packing" else batch.sent_at  # It may have been refused.
        lost = {"state": "closing", "ending": "lost", "error": reason, "sent_at": sent_at}
        store.change(db, batch.id, batch.state, **lost)
    while batch and (lines := store.open_lines(db, batch.id, None, PAGE_JOBS)):
        for page in in_pages(lines):
            alerts += _close_lines(services, batch, [line.position for line in page])
    if batch and batch.ending != "lost":  # It had ended, and only its texts were still to delete.
        store.end(db, batch.id)
    return alerts


def _close_lines(services: Services, batch: Batch, positions: Collection[int]) -> list[Alert]:
    response, settlements = unanswered(batch, is_known=False), []
    for line in store.read_lines(services.db, batch.id, positions, uuid.uuid4().hex):
        job, record, outcome = line.job, None, None
        if line.number:
            record = AttemptRecord(job.id, line.number, response, batch=batch.id)
        if line.is_waiting and job.backlog == batch.backlog:
            job.retry_state, outcome = job.retry_state.going_live(batch.provider), AGAIN
        settlements.append(Settlement(job, record, outcome))
    warn_at = services.settings.budget.warn_at
    settled = store.settle(services.db, settlements, warn_at, batch.id, positions)
    if settled and services.has_redis and batch.namespace == services.namespace:
        broker.publish(services.redis, settled.messages, settled.waiting)
    return settled.alerts if settled else []


class StrandedBatches:
    """Watches the batches whose provider no worker has. Any number of workers may do so at once."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._stranded_since: dict[str, float] = {}

    def give_up_overdue(self) -> float:
        """Give up those that must have expired. Return the seconds until the next look."""
        parts, services = self._parts, self._parts.services
        open_, now = store.open_in(services.db, services.namespace), services.db.now()
        stranded = [each for each in open_ if not parts.presence.fleet().can_collect(each.provider)]
        since = {each.id: self._stranded_since.get(each.id, now) for each in stranded}
        self._stranded_since = since
        for batch in stranded:
            is_over = batch.ending == "lost" or batch.age(now) > OVERDUE_S
            if is_over and now - since[batch.id] >= STRANDED_FOR_S:
                reason = "no worker has its provider"
                log.warning("Batch %s of %s is given up: %s", batch.id, batch.provider, reason)
                parts.observer.budget_alerts(abandon(services, batch.id, reason))
                store.end(services.db, batch.id)
        return services.settings.batches.poll
