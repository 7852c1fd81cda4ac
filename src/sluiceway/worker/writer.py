"""The worker's one writer to SQL. Slots hand it their changes, and each waits for its commit."""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable, Sequence
from typing import TypeVar

from sluiceway.batching import Batcher
from sluiceway.errors import Unavailable
from sluiceway.gates import queues
from sluiceway.jobs.services import Services
from sluiceway.policy.budgets import BudgetState
from sluiceway.store import leases, ledger, settling
from sluiceway.store.leases import Job, Lease, Untold
from sluiceway.store.ledger import Hold, Verdict
from sluiceway.store.settling import Settlement
from sluiceway.worker.alerts import Alerts

log = logging.getLogger(__name__)
Result = TypeVar("Result")

RETRY_S = 0.25


class Writer:
    """Every write can be repeated safely, so with SQL away it is simply tried until it lands."""

    def __init__(self, services: Services, alerts: Alerts) -> None:
        self._services, self._db, self._alerts = services, services.db, alerts
        self._lease_s = services.settings.worker.lease
        self._budget = services.settings.budget
        self._batcher = Batcher("sluiceway-writer")
        self.give_up_at = float("inf")  # Set at shutdown, which must end even with SQL away.

    def claim(self, job_id: str) -> asyncio.Future[Job | Untold | None]:
        return self._batcher.call(self._claim, job_id)

    def hold(self, hold: Hold) -> asyncio.Future[Verdict | BudgetState]:
        return self._batcher.call(self._hold, hold)

    def settle(self, settlement: Settlement) -> asyncio.Future[bool]:
        return self._batcher.call(self._settle, settlement)

    def let_go(self, lease: Lease) -> None:
        self._batcher.send(self._let_go, lease)

    async def read(self, query: Callable[[], Result]) -> Result:
        return await asyncio.to_thread(self.persist, query)

    def persist(self, work: Callable[[], Result]) -> Result:
        warned = False
        while True:
            try:
                return work()
            except Unavailable as error:
                if time.monotonic() > self.give_up_at:
                    raise
                if not warned:
                    log.warning("%s. Work waits until it is back.", error)
                    warned = True
                time.sleep(RETRY_S)

    def close(self) -> None:
        self._batcher.close()

    def _claim(self, job_ids: list[str]) -> Sequence[Job | Untold | None]:
        token = uuid.uuid4().hex
        return self.persist(lambda: leases.claim(self._db, job_ids, token, self._lease_s))

    def _hold(self, holds: list[Hold]) -> Sequence[Verdict | BudgetState]:
        verdicts, alerts = self.persist(lambda: ledger.hold(self._db, holds, self._budget))
        self._alerts.budgets(alerts)
        return verdicts

    def _settle(self, settlements: list[Settlement]) -> Sequence[bool]:
        scope, warn_at = self._services.scope, self._budget.warn_at
        settled = self.persist(
            lambda: settling.settle(self._db, settlements, scope, self._lease_s, warn_at)
        )
        queues.publish(self._services.redis, settled.notices)
        self._alerts.budgets(settled.alerts)
        return settled.stored

    def _let_go(self, told: list[Lease]) -> Sequence[None]:
        self.persist(lambda: leases.let_go(self._db, told))
        return [None] * len(told)
