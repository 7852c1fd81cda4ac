"""The leader's check for transient jobs to erase. While there are none, it asks SQL nothing."""

from contextlib import suppress

from redis import RedisError

from sluiceway.errors import Unavailable
from sluiceway.features.retention.transient import PAGE, erase_delivered, erase_expired
from sluiceway.queue.unfinished import Agenda
from sluiceway.worker.feature import Feature

GRACE_S = 2  # For a second reader of the same result, as when a stream is followed by `result()`.
LOOK_AGAIN_S = 5  # Between looks for expired jobs, since a long run's may be overdue for hours.


class TransientTexts(Feature):
    _look_again_at = 0.0

    def do_chores(self, agenda: Agenda) -> bool:
        services, now = self.services, self.services.db.now()
        delivered_before, ended_before = now - GRACE_S, now - services.settings.results.ttl
        delivered = expired = 0
        if agenda.delivered_at <= delivered_before:
            delivered = erase_delivered(services, delivered_before)
        if agenda.finished_at <= ended_before and now >= self._look_again_at:
            expired = erase_expired(services, ended_before)
            self._look_again_at = now if expired == PAGE else now + LOOK_AGAIN_S
        return PAGE in (delivered, expired)

    def stop(self) -> None:
        """Erase what has been delivered, if this is an embedded worker, which no other follows."""
        with suppress(Unavailable, RedisError):
            while self.services.namespace and erase_delivered(
                self.services, self.services.db.now()
            ):
                pass
