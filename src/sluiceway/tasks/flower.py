"""Flower, fitted to jobs that live in SQL. Importing this module needs the `flower` extra.

Celery's events alone would mislead it: a job in the backlog has sent none, and a duplicate message
would show a job as started for ever. So its task list and queue lengths come from SQL.
"""

import asyncio
import logging
import os
import signal
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit

from celery import states
from flower import command, urls
from flower.api.tasks import GetQueueLengths, TaskInfo
from flower.app import Flower, rewrite_handler
from flower.events import EventsState
from flower.inspector import Inspector
from flower.views.broker import BrokerView
from flower.views.tasks import TaskView
from kombu.pools import ProducerPool
from tornado.httputil import HTTPServerRequest
from tornado.options import options
from tornado.web import ErrorHandler, HTTPError

from sluiceway.errors import ConfigError, Unavailable
from sluiceway.queue import queries
from sluiceway.queue.broker import QUEUES, TASK_NAME
from sluiceway.queue.queries import JobRow
from sluiceway.queue.services import PerProcess, Services
from sluiceway.schemas import PRIORITIES, Json
from sluiceway.sql.database import Database
from sluiceway.tasks import app

log = logging.getLogger(__name__)


NEWEST_JOBS = 500
REFRESH_S = 1
STATES = {
    "queued": states.RECEIVED,  # Flower offers to revoke these, and not PENDING ones.
    "waiting": states.RECEIVED,
    "running": states.STARTED,
    "succeeded": states.SUCCESS,
    "failed": states.FAILURE,
    "cancelled": states.REVOKED,
}


class TasksFromSql(EventsState):  # type: ignore[misc]
    """Flower's task list, refreshed from SQL. Only Flower's event loop may touch it."""

    async def follow(self, db: Database) -> None:
        while True:
            try:
                self._show(reversed(await asyncio.to_thread(queries.latest, db, NEWEST_JOBS)))
                await self.look_up(db, self._unfinished_ids())
            except Unavailable as error:
                log.debug("Could not refresh Flower's task list: %s", error)
            await asyncio.sleep(REFRESH_S)

    async def look_up(self, db: Database, job_ids: list[str]) -> None:
        self._show(await asyncio.to_thread(queries.by_ids, db, job_ids))

    def _unfinished_ids(self) -> list[str]:
        return [
            task.id
            for task in self.tasks.data.values()
            if task.name == TASK_NAME
            and not (task.ready and task.state == getattr(task, "state_in_sql", None))
        ]

    def _show(self, jobs: Iterable[JobRow]) -> None:
        for job in jobs:
            state = STATES[job.state]
            if job.state == "waiting" and job.waiting_for == "backoff":
                state = states.RETRY
            shown = {
                "name": TASK_NAME,
                "state": state,
                "state_in_sql": state,
                "args": "()",
                "kwargs": "{}",
                "result": _summary(job),
                "received": job.created_at,
                "routing_key": QUEUES[job.priority],
            }
            evicted = self._eviction_candidate(job.id)
            task, _ = self.get_or_create_task(job.id)
            if not shown.items() <= vars(task).items():
                vars(task).update(shown)
                self._index_task(task, evicted)


def _summary(job: JobRow) -> str:
    if job.state == "waiting":
        return f"waiting: {job.waiting_for}"
    if job.state == "succeeded":
        return f"{'degraded' if job.degraded else 'answered'}: {job.source}"
    return f"failed: {job.error}" if job.state == "failed" else str(job.state)


class Backlog:
    """Gives Flower the queue lengths from SQL. The broker holds only the first few waiting jobs."""

    def __init__(self, db: Database) -> None:
        self._db = db

    async def queues(self, names: object) -> list[Json]:
        backlog = await asyncio.to_thread(queries.backlog, self._db)
        return [
            {"name": queue, "messages": backlog.get(priority, (0,))[0]}
            for priority, queue in zip(PRIORITIES, QUEUES, strict=True)
        ]


class SqlHandler:
    application: Any
    current_user: Any
    path_args: list[str]

    def get_broker(self) -> Backlog:
        return Backlog(self.application.db)

    async def prepare(self) -> None:
        """Load the job that the URL names, however old it is."""
        if self.current_user and (job_ids := [i for i in self.path_args if "\x00" not in i]):
            try:
                await self.application.events.state.look_up(self.application.db, job_ids)
            except Unavailable:
                raise HTTPError(503, "The database is unavailable") from None


class QueuesPage(SqlHandler, BrokerView): ...  # type: ignore[misc]


class QueuesApi(SqlHandler, GetQueueLengths): ...  # type: ignore[misc]


class JobPage(SqlHandler, TaskView): ...  # type: ignore[misc]


class JobApi(SqlHandler, TaskInfo): ...  # type: ignore[misc]


REFUSE = (ErrorHandler, {"status_code": 403})
ROUTES = [
    (r"/broker", QueuesPage),
    (r"/api/queues/length", QueuesApi),
    (r"/task/(.+)", JobPage),
    (r"/api/task/info/(.*)", JobApi),
    # These would give out answers, spend money, or overwrite a job's result.
    (r"/api/task/(?:result|apply|async-apply|send-task|abort)/.*", *REFUSE),
    # A worker that was given the host app's queue would throw its messages away.
    (r"/api/worker/queue/.*", *REFUSE),
]


LOOPBACK = ("127.0.0.1", "localhost", "::1", "[::1]")
COLUMNS = "uuid,state,result,routing_key,received,runtime"
MAX_TASKS = 10_000
INSPECTIONS = 1  # At once. Each takes several connections, and hosted plans allow few.
BROADCASTS = 16


class Monitor(Flower):  # type: ignore[misc]
    def __init__(self, services: Services) -> None:
        super().__init__(capp=app, options=options, **urls.settings)
        self.db = services.db
        self.broker_uri = urlsplit(services.redis_url).netloc.rpartition("@")[2]
        self.events.state = TasksFromSql(max_tasks_in_memory=options.max_tasks)
        self.inspector = Inspector(self.io_loop, app, options.inspect_timeout / 1000, INSPECTIONS)
        prefix = options.url_prefix
        prefixed = [(*rewrite_handler(each, prefix), *each[2:]) for each in ROUTES if prefix]
        self.add_handlers(".*", prefixed or ROUTES)

    def find_handler(self, request: HTTPServerRequest, **more: Any) -> Any:
        if not _has_login() and not _is_local(request):
            return self.get_handler_delegate(request, *REFUSE)
        return super().find_handler(request, **more)


def serve(services: Services, address: str | None, port: int | None) -> None:
    _configure(address, port)
    services.db.now()  # Fail early if the database is unavailable or has no tables.
    app.services = PerProcess(lambda: services)
    # A broadcast fails if no producer is free. The pools open only as many as are used at once.
    app.pool = app.connection_for_write().Pool(2 * BROADCASTS)
    app.amqp.producer_pool = ProducerPool(app.pool, limit=BROADCASTS)
    monitor = Monitor(services)
    try:
        port = monitor.start_http_server()
    except OSError as error:
        raise ConfigError(f"Cannot listen on port {options.port}: {error.strerror}") from None
    log.info("Flower is at http://%s:%s", options.address or "0.0.0.0", port)
    monitor.io_loop.add_callback(monitor.events.state.follow, services.db)
    monitor.io_loop.add_callback(monitor.events.on_enable_events)  # Its timer first waits 5 s.
    monitor.io_loop.asyncio_loop.add_signal_handler(signal.SIGTERM, monitor.stop)
    monitor.start()


def _configure(address: str | None, port: int | None) -> None:
    options.tasks_columns, options.max_tasks = COLUMNS, MAX_TASKS
    try:
        command.apply_env_options()
    except ValueError:
        raise ConfigError("A FLOWER_ variable has a value of the wrong type") from None
    options.basic_auth = list(filter(None, options.basic_auth or ()))
    if not all(all(login.partition(":")) for login in options.basic_auth):
        raise ConfigError("FLOWER_BASIC_AUTH must be USER:PASSWORD")
    options.port = options.port if port is None else port
    options.address = address or options.address or ("" if _has_login() else LOOPBACK[0])
    if not _has_login():
        if options.address not in LOOPBACK:
            raise ConfigError("To listen beyond loopback, set FLOWER_BASIC_AUTH=USER:PASSWORD")
        os.environ["FLOWER_UNAUTHENTICATED_API"] = "true"  # The Revoke button needs the API.
    command.extract_settings()
    command.setup_logging()


def _has_login() -> bool:
    return bool(options.basic_auth or options.auth)


def _is_local(request: HTTPServerRequest) -> bool:
    """Check that Flower's own page sent the request: any site can make a browser call loopback."""
    origin = request.headers.get("Origin")
    is_own_page = origin is None or origin.partition("://")[2] == request.host
    return is_own_page and request.host_name in LOOPBACK
