"""Beat's tasks. No limit depends on them, so a late, missing or doubled beat does no harm."""

import logging
import time
from collections import Counter
from itertools import chain

from sluiceway.features.retention import erasure, transient
from sluiceway.money import reconciling
from sluiceway.tasks.celery_app import app

log = logging.getLogger(__name__)

OPTIONS = {"shared": False, "ignore_result": True}
PRUNE_S = 5


@app.task(name="sluiceway.reset_budgets", **OPTIONS)  # type: ignore[untyped-decorator]
def reset_budgets() -> None:
    services = app.services.open()
    for key, difference in reconciling.reconcile(services.db, services.today()).items():
        log.warning("Corrected the budget %r (%s) from the ledger: %s", *key, difference)


@app.task(name="sluiceway.prune", **OPTIONS)  # type: ignore[untyped-decorator]
def prune() -> None:
    """Prune for a few seconds and leave the rest to a new task, so that the worker can stop."""
    counts, stop_at = Counter[str](), time.monotonic() + PRUNE_S
    services = app.services.open()
    unmarked = (("expired", count) for count in transient.erase_unmarked(services))
    for action, count in chain(unmarked, erasure.prune(services)):
        counts[action] += count
        if count and time.monotonic() > stop_at:
            prune.delay()
            break
    if counts["expired"]:
        log.info("Erased the texts of %d jobs under keep_texts = false", counts["expired"])
    if counts["deleted"]:
        log.info("Deleted %d jobs past delete_after_days", counts["deleted"])
    if counts["erased"]:
        log.info("Erased the texts of %d jobs past retention_days", counts["erased"])
