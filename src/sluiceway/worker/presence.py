"""This worker's heartbeat: it renews the leases, reads the operators' controls, and checks in.

The heartbeat also judges the worker's health. While it cannot reach SQL or Redis, the worker takes
no jobs and leads nothing, and says so through whichever server it can still reach.
"""

import asyncio
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from redis import RedisError

from sluiceway.calls.call import Fault
from sluiceway.errors import Unavailable
from sluiceway.money import counters
from sluiceway.queue import overrides, roster, transitions
from sluiceway.queue.controls import Controls
from sluiceway.queue.fleet import Fleet, WorkerInfo
from sluiceway.queue.job import WORKER_ID_LENGTH
from sluiceway.queue.services import Services
from sluiceway.worker.execution import Executions
from sluiceway.worker.feature import Feature, Parts
from sluiceway.worker.periodic import PeriodicTask

log = logging.getLogger(__name__)

RECHECK_S = 0.25
CONTROLS_WAIT_S = 2
TAKEN_AWAY = Fault("cancelled", "the job was cancelled, or given to another worker")


class Presence:
    """This worker's heartbeat, and what it last read: controls, spent budgets, health.

    Leases are renewed on a second thread, since on a slow link they would run out while the
    heartbeat's other work was waiting.
    """

    def __init__(
        self,
        services: Services,
        loop: asyncio.AbstractEventLoop,
        executions: Executions,
        name: str,
    ) -> None:
        self.name, self.id = name, secrets.token_hex(WORKER_ID_LENGTH // 2)
        self.controls = Controls()
        self.spent_budgets: frozenset[str] = frozenset()  # Their scopes.
        self._lease_problem: str | None = None
        self._controls_problem: str | None = None
        self._redis_problem: str | None = None
        self._has_logged_problem = False
        self._changes_announced = self._changes_read = 0
        self._services, self._db, self._redis = services, services.db, services.redis
        self._loop, self._executions = loop, executions
        self._lease_s = services.settings.worker.lease
        self._grace = services.settings.worker.cancel_grace
        self._reaching_sql_since = self._reached_sql_at = 0.0  # On the database's clock.
        self._beating = PeriodicTask("heartbeat", self._beat)
        self._renewing = PeriodicTask("leases", self._renew)

    @property
    def sql_problem(self) -> str | None:
        return self._lease_problem or self._controls_problem

    @property
    def problem(self) -> str | None:
        """Why this worker takes no jobs."""
        return self.sql_problem or self._redis_problem

    def start(
        self, queues: list[str], slots: int, parts: Parts, features: Sequence[Feature]
    ) -> None:
        """Register this worker and start its heartbeat.

        Raises `Unavailable` rather than start without the operators' controls.
        """
        self._read_controls()
        self._features = features
        self._info = WorkerInfo(
            id=self.id,
            name=self.name,
            started_at=self._db.now(),
            queues=queues,
            slots=slots,
            routes={},
            providers={},
        )
        self.use(parts)
        listener = self._services.listener
        listener.add(roster.CANCEL_CHANNEL, lambda job_id: self._on_cancel(job_id, self._grace))
        listener.add(roster.CUT_OFF_CHANNEL, lambda job_id: self._on_cancel(job_id, 0))
        listener.add(roster.CONTROLS_CHANNEL, self._on_controls_changed)
        self._beating.start()
        self._renewing.start()

    def use(self, parts: Parts) -> None:
        """Tell the other workers which routes and providers this one has from now on."""
        offered = {
            "routes": parts.routes.pools_by_name,
            "providers": {name: model.profile for name, model in parts.routes.models.items()},
            "started_at": self._db.now(),
        }
        self._limiter, self._info = parts.limiter, self._info.model_copy(update=offered)
        with suppress(RedisError):  # The next heartbeat says so.
            self._check_in()

    def stop(self) -> None:
        self._renewing.stop()
        self._beating.stop()
        roster.check_out(self._redis, self.name)

    def beat_now(self) -> None:
        """Renew the leases and check in, in the calling thread."""
        self._renew_leases()
        self._beat()

    def check_now(self) -> None:
        self._renewing.wake()
        self._beating.wake()

    def log_problem(self, problem: object) -> None:
        """Log that the worker has stopped taking jobs, or has started again, once each time."""
        if problem and not self._has_logged_problem:
            log.warning("%s. This worker takes no jobs until it is back.", str(problem).rstrip("."))
        elif self._has_logged_problem and not problem:
            log.info("Both servers answer again, so this worker takes jobs again")
        self._has_logged_problem = bool(problem)

    async def current_controls(self) -> Controls:
        """Return the controls, first waiting for the heartbeat to read any announced change.

        Otherwise a job that was submitted just after a pause could overtake it.
        """
        give_up_at = time.monotonic() + CONTROLS_WAIT_S
        while self._changes_read < self._changes_announced:  # Other threads count these.
            if time.monotonic() > give_up_at:
                break
            await asyncio.sleep(0.01)
        return self.controls

    def fleet(self) -> Fleet:
        """Read the live workers from Redis. This one is always among them."""
        alive = roster.alive(self._redis, self._db.now())
        if all(each.name != self.name for each in alive):  # Redis has come back empty.
            roster.tell(self._redis, roster.CONTROLS_CHANNEL, [""])
            alive.append(self._heartbeat())
        return Fleet(alive)

    def can_judge_leases(self) -> bool:
        """Whether SQL has been up for a whole lease. During an outage, nobody could renew one."""
        has_been_up_for = self._db.now() - self._reaching_sql_since
        return not self._has_lost_sql() and has_been_up_for > self._lease_s

    def _beat(self) -> float:
        self._renew_in_redis()
        try:
            self._read_controls()
            self._controls_problem = None
        except Unavailable as error:
            self._controls_problem = str(error)
        try:
            self._check_in()
            self._set_redis_problem(None)
        except RedisError as error:
            self._set_redis_problem(f"Redis is unavailable: {error}")
        self.log_problem(self.problem)
        return RECHECK_S if self.problem else self._lease_s / 5

    def _renew(self) -> float:
        """Renew five times in a lease, since a row that is locked just then misses its turn."""
        next_at, earlier = time.monotonic() + self._lease_s / 5, self._lease_problem
        try:
            self._renew_leases()
            self._lease_problem = None
        except Unavailable as error:
            self._lease_problem, next_at = str(error), 0
        if self._lease_problem != earlier:
            self._beating.wake()  # It tells the log and the other workers.
        return max(RECHECK_S, next_at - time.monotonic())

    def _renew_in_redis(self) -> None:
        running = self._executions.snapshot().values()
        in_flight = defaultdict(list)
        for execution in running:
            if permit := execution.permit:
                in_flight[permit.provider].append(execution.job.id)
        for provider, job_ids in in_flight.items():
            self._limiter.renew_permits(provider, job_ids)
        for feature in self._features:
            feature.renew(running)

    def _renew_leases(self) -> None:
        """Renew the running jobs' leases, and stop any job that was cancelled or lost its own.

        It runs with no leases too, to learn whether the other workers can renew theirs.
        """
        running = self._executions.snapshot()
        for lease in running.keys() - transitions.renew(self._db, running, self._lease_s):
            self._loop.call_soon_threadsafe(self._stop_job, lease.id, self._grace, lease.lease)
        if self._has_lost_sql():
            self._reaching_sql_since = self._db.now()
        self._reached_sql_at = self._db.now()

    def _read_controls(self) -> None:
        announced = self._changes_announced
        self.controls, self._changes_read = overrides.controls(self._db), announced
        today = self._services.today()
        self.spent_budgets = counters.spent_scopes(self._db, today)

    def _check_in(self) -> None:
        roster.check_in(self._redis, self._heartbeat())

    def _heartbeat(self) -> WorkerInfo:
        running, until = len(self._executions.snapshot()), self._db.now() + self._lease_s
        now = {"running": running, "until": until, "problem": self.sql_problem}
        return self._info.model_copy(update=now)

    def _set_redis_problem(self, problem: str | None) -> None:
        """Record an outage of Redis, in SQL too, since the heartbeat in Redis cannot tell of it."""
        is_news, self._redis_problem = problem or self._redis_problem, problem
        if is_news and not self.sql_problem and not self._services.namespace:
            with suppress(Unavailable):
                overrides.set_cut_off(self._db, self.name, problem, self._lease_s)

    def _has_lost_sql(self) -> bool:
        return self._db.now() - self._reached_sql_at > self._lease_s / 2

    def _on_controls_changed(self, message: bytes | None) -> None:
        self._changes_announced += 1
        self._beating.wake()

    def _on_cancel(self, job_id: bytes | None, grace: float) -> None:
        if job_id:
            self._loop.call_soon_threadsafe(self._stop_job, job_id.decode(), grace)

    def _stop_job(self, job_id: str, grace: float, lease: str | None = None) -> None:
        """Stop a job that was cancelled, or that has lost this lease. Runs on the event loop."""
        for held, execution in self._executions.snapshot().items():
            if held.id == job_id and lease in (None, held.lease):
                execution.interrupt(TAKEN_AWAY, grace)
                if execution.is_settling:  # Its own commit may be what ended the lease.
                    continue
                # Now, so that no other job waits out the grace for an answer that nobody will keep.
                for feature in self._features:
                    feature.ended(execution, None)
