"""Background work that is repeated on a thread of its own, whatever one round of it meets."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Protocol

from redis import RedisError

from sluiceway.errors import Unavailable
from sluiceway.queue import roster
from sluiceway.redis.client import RedisClient

log = logging.getLogger(__name__)

RETRY_S = 0.25
STAND_BY_S = 0.5  # How often a worker tries to become the leader.
RENEW_AFTER_S = 1.5  # With a pause of a second after it, still within `roster.LEADER_MS`.


class PeriodicTask:
    """Repeats a step, which returns the seconds until the next time."""

    def __init__(self, name: str, step: Callable[[], float]) -> None:
        self._step = step
        self._woken = threading.Event()
        self._stopped = False
        self._thread = threading.Thread(target=self._repeat, name=f"sluiceway-{name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._stopped = True
        self._woken.set()
        self._thread.join(5)

    def _repeat(self) -> None:
        while not self._stopped:
            self._woken.clear()
            pause = RETRY_S
            try:
                pause = self._step()
            except (Unavailable, RedisError) as error:
                log.debug("%s waits: %s", self._thread.name, error)
            except Exception:  # A bug in one round must not end the task for good.
                log.exception("%s failed", self._thread.name)
                pause = 5
            self._woken.wait(pause)


class Candidate(Protocol):
    name: str

    @property
    def problem(self) -> str | None: ...

    def check_now(self) -> None: ...


class LeaderTask(PeriodicTask):
    """A task that one healthy worker runs for all. A leader whose step fails resigns.

    A leader that hangs loses the role too, since only beginning a step renews it.
    """

    def __init__(
        self, role: str, step: Callable[[], float], redis: RedisClient, worker: Candidate
    ) -> None:
        super().__init__(role, self._step_if_leader)
        self._role, self._leaders_step, self._redis, self._worker = role, step, redis, worker
        self._stand_at = self._renew_at = 0.0
        self.is_leader = False

    def stop(self) -> None:
        super().stop()
        roster.resign(self._redis, self._worker.name, self._role)

    def _step_if_leader(self) -> float:
        try:
            self.is_leader = not self._worker.problem and self._elect()
            return self._leaders_step() if self.is_leader else STAND_BY_S
        except Exception:
            self.is_leader = False
            self._stand_at = time.monotonic() + 2 * STAND_BY_S  # So that another gets there first.
            roster.resign(self._redis, self._worker.name, self._role)
            self._worker.check_now()
            raise

    def _elect(self) -> bool:
        now, name = time.monotonic(), self._worker.name
        if self.is_leader and now < self._renew_at:
            return True
        self._renew_at = now + RENEW_AFTER_S
        if self.is_leader and roster.stay_leader(self._redis, name, self._role):
            return True
        return now >= self._stand_at and roster.stand(self._redis, name, self._role)
