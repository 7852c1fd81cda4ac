"""What a worker reports, for logs, metrics, traces and alerts. `monitoring` implements it."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Protocol

from sluiceway.calls.call import Fault
from sluiceway.money.budgets import Alert
from sluiceway.money.ledger import AttemptRecord
from sluiceway.queue.job import ClaimedJob
from sluiceway.queue.outcomes import Done, Failed


class Observer(Protocol):
    def attempt_ended(
        self, job: ClaimedJob, provider: str, record: AttemptRecord, hold: int
    ) -> None: ...

    def job_ended(self, job: ClaimedJob, outcome: Done | Failed) -> None: ...

    def callbacks(self, job_id: str, trace: str | None) -> AbstractContextManager[None]: ...

    def breaker_opened(self, provider: str, fault: Fault, account: str | None) -> None: ...

    def budget_alerts(self, alerts: Iterable[Alert]) -> None: ...

    def close(self) -> None: ...
