"""The leader's hourly chore of summing up the ledger's past days."""

from sluiceway.money import summaries
from sluiceway.queue.unfinished import Agenda
from sluiceway.worker.feature import Feature, Parts
from sluiceway.worker.periodic import PeriodicTask

FIRST_AFTER_S, EVERY_S = 60, 3600


class LedgerSummaries(Feature):
    """The tick only says when it is time. The work takes seconds, so it has its own thread."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._task = PeriodicTask("summaries", self._catch_up)
        self._due_at: float | None = None
        self._is_due = False

    def start(self) -> None:
        self._task.start()

    def stop(self) -> None:
        self._is_due = False
        self._task.stop()

    def do_chores(self, agenda: Agenda) -> bool:
        if self.services.db.is_sqlite:  # It has one writer, so jobs would wait for the summing.
            return False
        now = self.services.db.now()
        self._due_at = self._due_at or now + FIRST_AFTER_S
        if now >= self._due_at:
            self._due_at, self._is_due = now + EVERY_S, True
            self._task.wake()
        return False

    def _catch_up(self) -> float:
        if self._is_due:
            for _ in summaries.catch_up(self.services.db):
                if not self._is_due:  # The worker is stopping.
                    break
            self._is_due = False
        return EVERY_S
