"""A stack whose workers are threads of the test's process, on a clock that the test steps."""

import io
import logging
import time
from functools import partialmethod
from unittest import mock

from sluiceway import Settings
from sluiceway.queue.services import Services
from sluiceway.tasks.in_process import InProcessWorker
from tests.support.stack import Stack
from tests.support.waiting import wait_until


class InProcessStack(Stack):
    """For tests of rules. Redis, the database, the simulator and the engine are the real ones.

    `spawn` and `command` still start processes, and those go by the real time.
    """

    def __init__(self, *servers):
        self.workers, self._running = [], []
        self._skipped, self._log = 0, io.StringIO()
        super().__init__(*servers)
        # Clients and commands open their own services, and all of them must agree on the time.
        on_our_clock = partialmethod(Services.__init__, clock=self.now)
        self.enter_context(mock.patch.object(Services, "__init__", on_our_clock))
        self._capture(logging.getLogger("sluiceway"))

    def now(self):
        """The real time, plus all that `advance` has skipped."""
        return time.time() + self._skipped

    def advance(self, seconds):
        """Skip ahead. The simulator's clock, and the timeouts of running calls, do not move."""
        self._skipped += seconds
        self.tick()

    def advance_until(self, condition, step):
        """Skip `step` seconds at a time until the condition holds, and return its value.

        A step waits until no job is under way, so a slow machine does not make jobs look late.
        """

        def holds_or_step():
            is_idle = self.is_idle()
            return condition() or (is_idle and self.advance(step))

        return wait_until(holds_or_step, 60, what=condition)

    def is_idle(self):
        """Whether every job has ended or is waiting."""
        return not self.sql("SELECT 1 FROM sluiceway_jobs WHERE state IN ('queued', 'running')")

    def tick(self):
        """Have each running worker make one pass of maintenance."""
        for worker in self._running:
            worker.engine.tick()

    def worker(self, concurrency=100, services=None):
        """Start a worker with the present settings. Its `close` stops it."""
        name = f"worker-{len(self.workers)}"
        services = services or Services(Settings())
        worker = self.enter_context(InProcessWorker(services, name, concurrency))
        self.workers.append(worker)
        self._running.append(worker)
        worker.callback(self._running.remove, worker)
        return worker

    @property
    def logs(self):
        return self._log.getvalue() + super().logs

    def _capture(self, logger):
        handler = logging.StreamHandler(self._log)
        handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
        self.callback(logger.setLevel, logger.level)
        self.callback(logger.removeHandler, handler)
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
