"""Celery's worker, with our engine started and stopped around it."""

import gc
import os
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

from celery.apps.worker import Worker as CeleryWorker
from celery.signals import before_task_publish
from celery.worker import control, state

from sluiceway import wiring
from sluiceway.allocator import return_large_blocks
from sluiceway.errors import ConfigError, Unavailable
from sluiceway.monitoring.observer import Reporter
from sluiceway.queue.broker import QUEUES
from sluiceway.queue.reloading import Reloader
from sluiceway.queue.scheduler import HIGH_ONLY_SLOTS
from sluiceway.queue.services import PerProcess, Services
from sluiceway.schemas import PRIORITIES
from sluiceway.tasks.celery_app import app as app
from sluiceway.tasks.celery_app import keep_our_logging
from sluiceway.tasks.generation import embed, generate
from sluiceway.worker.engine import Engine
from sluiceway.worker.routes import require_providers


class Worker(CeleryWorker):  # type: ignore[misc]
    concurrency: int

    def setup_queues(self, include: Any, exclude: Any = None) -> None:
        # Left open, the selection would grow by each queue of the host's that a callback goes to.
        super().setup_queues(include or list(QUEUES), exclude)

    def on_init_blueprint(self) -> None:
        super().on_init_blueprint()
        if not self.pool_cls.__module__.endswith(".thread"):
            raise ConfigError("A Sluiceway worker needs Celery's threads pool: leave out --pool")
        queues = list(self.app.amqp.queues.consume_from)
        if strangers := set(queues) - set(QUEUES):
            raise ConfigError(f"{strangers.pop()} is not one of our queues: {', '.join(QUEUES)}")
        services = self.app.services.open()
        require_providers(services.settings)
        with suppress(Unavailable):  # The engine waits for a database that is unavailable.
            services.db.now()  # Refuses a schema that is too old.
        reporter = Reporter(services)
        before_task_publish.connect(reporter.add_trace_headers)
        self.engine = Engine(services, reporter, self.hostname, queues, self.concurrency)
        self.reloader = Reloader(services, "worker", self.engine.use)
        if port := self.options.get("metrics_port"):
            reporter.metrics.serve(port, self.options.get("metrics_host"))
        self.concurrency += HIGH_ONLY_SLOTS
        self.options.update(without_gossip=True, without_mingle=True)
        for name in ("revoke", "terminate"):
            control.Panel.data[name] = _cancel

    def on_start(self) -> None:
        return_large_blocks()
        self.engine.start(wiring.GATES, wiring.features())
        if self.options.get("reloads", True):
            self.reloader.start()
        generate.runner = embed.runner = self.engine
        # The collector would walk the imports, and each running job's objects, again and again.
        gc.freeze()
        gc.set_threshold(20_000)
        super().on_start()

    def install_platform_tweaks(self, worker: Any) -> None:
        """Reload on SIGHUP, where Celery would restart. Closing a terminal still ends a worker."""
        super().install_platform_tweaks(worker)
        if self.options.get("reloads", True) and not self._isatty:
            signal.signal(signal.SIGHUP, self.reloader.on_signal)

    def on_close(self) -> None:
        super().on_close()
        self.engine.drain(0 if state.should_terminate is not None else None)

    def on_stopped(self) -> None:
        super().on_stopped()
        self.reloader.stop()
        self.engine.stop()


app.Worker = app.subclass_with_self(Worker, reverse="Worker")


def run_worker(
    services: Services, concurrency: int, priorities: Sequence[str] = PRIORITIES, **options: Any
) -> NoReturn:
    """Run this process as a worker, until it is told to stop."""
    keep_our_logging()
    app.services = PerProcess(lambda: services)
    process = app.Worker(
        hostname=f"sluiceway-{os.getpid()}@{socket.gethostname()}",
        concurrency=concurrency,
        queues=[f"sluiceway.{priority}" for priority in priorities],
        quiet=True,
        redirect_stdouts=False,
        **options,
    )
    process.start()
    sys.exit(process.exitcode)


def _cancel(panel_state: Any, task_id: str | list[str], **unused: Any) -> dict[str, str]:
    """Flower's revoke. Celery's own would drop the message, and leave the job's row open."""
    panel_state.app.control.revoke(task_id)
    return {"ok": "cancelled"}
