"""A worker on threads of this process, which runs the real tasks through Celery's own tracer."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Self

from celery.app.trace import build_tracer
from kombu import Connection, Message
from kombu.transport.virtual import Base64

from sluiceway import wiring
from sluiceway.limits.limiter import Limiter
from sluiceway.monitoring.observer import Reporter
from sluiceway.providers import registry
from sluiceway.queue.broker import QUEUES, own_queue
from sluiceway.queue.services import Services
from sluiceway.schemas import Json
from sluiceway.tasks.celery_app import app
from sluiceway.tasks.generation import embed, generate
from sluiceway.worker.engine import Engine
from sluiceway.worker.routes import OpenProvider

POLL_S = 1  # Below the time for which the Redis client waits for a reply.


def in_memory_broker() -> Any:
    """Return a connection whose messages go nowhere."""
    return Connection("memory://")


class InProcessWorker(ExitStack):
    """Runs jobs for as long as a `with` block lasts.

    The engine is the real one. Only Celery's consumer is replaced, by a loop that takes a message
    whenever a slot is free. That loop keeps no slots for high jobs, and ends if Redis fails.
    """

    def __init__(
        self,
        services: Services,
        name: str,
        slots: int,
        open_provider: OpenProvider = registry.open_provider,
        limiter: Limiter | None = None,
    ) -> None:
        super().__init__()
        self.engine = Engine(services, Reporter(services), name, list(QUEUES), slots)
        self._redis, self._open_provider = services.redis.client, open_provider
        self._limiter = limiter
        self._free_slots, self._stopped = threading.Semaphore(slots), threading.Event()
        self._threads = ThreadPoolExecutor(1 + slots)
        self._queues = [key for each in QUEUES for key in (own_queue(each, self.engine.id), each)]
        # Each worker has its own instances of these tasks, so that one process can have several.
        self._tasks = dict(app.tasks)
        for task in (type(generate)(), type(embed)()):
            task.runner = self.engine
            self._tasks[task.name] = task

    def __enter__(self) -> Self:
        self.engine.start(wiring.GATES, wiring.features(), self._open_provider, self._limiter)
        self.callback(self.engine.stop)
        self.enter_context(self._threads)
        self.callback(self._threads.submit(self._consume).result)
        self.callback(self._stop)
        return self

    def _stop(self) -> None:
        self._stopped.set()
        self.engine.drain(0)
        self._redis.lpush(self._queues[0], "")  # Wakes the consumer.

    def _consume(self) -> None:
        while self._free_slots.acquire() and not self._stopped.is_set():
            popped = self._redis.brpop(self._queues, timeout=POLL_S)
            if popped and popped[1]:
                running = self._threads.submit(self._run, json.loads(popped[1]))
                running.add_done_callback(lambda _: self._free_slots.release())
            else:
                self._free_slots.release()

    def _run(self, message: Json) -> None:
        headers, properties, body = message["headers"], message["properties"], message["body"]
        if properties.get("body_encoding"):
            body = Base64().decode(body)
        args, kwargs, canvas = Message(body, content_type=message["content-type"]).decode()
        # An eager task does not publish its retry, so the loop below makes the retry itself.
        request = (
            headers | canvas | {"is_eager": True, "delivery_info": properties["delivery_info"]}
        )
        trace = build_tracer(headers["task"], self._tasks[headers["task"]], app=app)
        while failure := trace(headers["id"], args, kwargs, request).info:
            delay = getattr(failure.retval, "when", None)
            if not delay or self._stopped.wait(delay):
                return
