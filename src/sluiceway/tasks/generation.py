"""The Celery tasks `generate` and `embed`: they submit jobs, and report outcomes to Celery."""

import logging
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from celery import Task, exceptions
from celery.result import AsyncResult

from sluiceway.errors import InvalidRequest, JobFailed
from sluiceway.queue.broker import EMBED_TASK_NAME, MAY_LINGER, QUEUES, TASK_NAME
from sluiceway.queue.finished import JobResult
from sluiceway.queue.outcomes import Done, ExecutionResult, Failed, Retry
from sluiceway.queue.submit import NewJob, submit
from sluiceway.requests.build import as_json
from sluiceway.schemas import Json
from sluiceway.tasks import canvas
from sluiceway.tasks.celery_app import app

if TYPE_CHECKING:
    from sluiceway.worker.observer import Observer

log = logging.getLogger(__name__)

FOLLOWS = "sluiceway_follows"  # A header: the job whose outcome the message waits for.
FOLLOW_EVERY_S = 5


class JobRunner(Protocol):
    """What the task needs from the worker. `worker.engine.Engine` implements it."""

    observer: "Observer"

    @property
    def id(self) -> str: ...
    @property
    def takes_jobs(self) -> bool: ...

    def linger(self) -> float: ...

    def run(self, job_id: str, is_high: bool, may_linger: bool) -> ExecutionResult | None: ...

    def store(self, job: NewJob) -> str: ...

    def read_result(self, job_id: str) -> JobResult | None: ...

    def acknowledge(self, job_id: str, lease: str) -> None: ...

    def note_delivered(self, job_id: str) -> None: ...

    def drain(self, grace: float | None = None) -> None: ...


class Generate(Task):  # type: ignore[misc]
    """The task behind `generate`. `apply_async` runs in the caller, and `run` in a worker."""

    name = TASK_NAME
    Request = "sluiceway.tasks._compat.request:Request"
    runner: JobRunner | None = None
    max_retries = None  # The pipeline counts attempts.
    throws = (JobFailed,)
    resultrepr_maxsize = 1  # Keeps answers out of Celery's log.
    trail = False
    typing = False

    def apply_async(
        self,
        args: Any = None,
        kwargs: Json | None = None,
        task_id: str | None = None,
        **options: Any,
    ) -> AsyncResult:
        """Validate the request and store it as a job. `.delay()` comes here."""
        if options.get("retries"):  # Celery's own retry of a message, which is not a new job.
            return super().apply_async(args, kwargs, task_id, **options)
        canvas.refuse_misplaced_fields(options)
        services, is_later_step = app.services.open(), bool(self.runner and app.current_worker_task)
        try:
            options["task_id"] = task_id
            job = self._new_job(args or (), kwargs or {}, options)
        except InvalidRequest:
            if not is_later_step:
                raise
            # No caller would see the error, so send a plain message, which fails under its own id.
            return super().apply_async(args, kwargs, **{"queue": QUEUES[1]} | options)
        return self.AsyncResult(submit(services, [job], bounded=not is_later_step)[0])

    def delay_on_commit(self, *args: Any, **fields: Any) -> None:
        self.apply_async_on_commit(args, fields)

    def apply_async_on_commit(
        self, args: Any = None, kwargs: Json | None = None, **options: Any
    ) -> None:
        """Check the request now, and store it when Django's current transaction commits."""
        from django.db import transaction  # type: ignore[import-untyped]

        canvas.refuse_misplaced_fields(options)
        services = app.services.open()
        job = self._new_job(args or (), kwargs or {}, options)
        transaction.on_commit(lambda: submit(services, [job]))

    def signature(
        self, args: Any = None, kwargs: Json | None = None, *more: Any, **named: Any
    ) -> Any:
        """Make a signature of plain JSON: it may be stored, or sent on by the host's worker."""
        fields = as_json(kwargs or {})
        signature = super().signature(args, fields, *more, **named)
        signature.options.setdefault("queue", f"sluiceway.{fields.get('priority', 'medium')}")
        return signature

    def chunks(self, *unused: Any) -> NoReturn:
        raise InvalidRequest(
            "chunks: each request is a job of its own. Use `group` or `Client.map`."
        )

    def run(self, *args: Any, **fields: Any) -> Json:
        """Execute the job that this message names, and return or raise its outcome.

        Our own messages hold only the job's id. One with arguments is stored as a job first.
        """
        if self.runner is None or self.request.called_directly:
            raise InvalidRequest("Use .delay(...): only a Sluiceway worker runs this task")
        context = self.request
        context.has_row, context.acknowledge = False, None
        headers = context.headers or {}
        job_id = headers.get(FOLLOWS, context.id)
        if args or fields:
            job_id = self._store_from_message(self.runner, args, fields)
        if job_id != context.id:
            return self._follow(self.runner, job_id)
        context.has_row = True
        is_high = context.delivery_info.get("routing_key") == QUEUES[0]
        if (ran := self.runner.run(job_id, is_high, bool(headers.get(MAY_LINGER)))) is None:
            if not args and not fields:  # With arguments, it was just stored to run later.
                log.info("Dropped a message for %s, which no job is waiting for", job_id)
            raise exceptions.Ignore

        if isinstance(ran.outcome, Done | Failed):
            canvas.restore(context, ran.canvas)
            if ran.is_transient and canvas.passes_on(context, isinstance(ran.outcome, Done)):
                self.runner.note_delivered(job_id)  # Its texts stay until the lease has ended.
            if ran.lease:
                context.acknowledge = partial(self.runner.acknowledge, job_id, ran.lease)
            if ran.canvas:  # Celery sends the callbacks between here and `after_return`.
                context.sending = ExitStack()
                context.sending.enter_context(self.runner.observer.callbacks(job_id, ran.trace))
        match ran.outcome:
            case Done(reply):
                # Only callbacks get this value, and Celery would walk all of it to log it.
                return reply.as_result() if ran.canvas else {}
            case Failed(error):
                raise error
            case Retry(delay):
                self._retry(delay)
        # A bare Retry sends nothing and runs no callback. The dispatcher publishes the job again.
        raise exceptions.Retry("waiting")

    def after_return(self, state: str, result: Any, job_id: str, *unused: Any) -> None:
        """Release the job's lease, once Celery has sent its callbacks."""
        if sending := getattr(self.request, "sending", None):
            sending.close()
        has_sent_callbacks = state == "SUCCESS" or isinstance(result, JobFailed)
        if has_sent_callbacks and (acknowledge := getattr(self.request, "acknowledge", None)):
            acknowledge()

    def _new_job(self, args: Any, fields: Json, options: Json) -> NewJob:
        return canvas.new_job(args, fields, options, app.services.open())

    def _store_from_message(self, runner: JobRunner, args: Any, fields: Json) -> str:
        """Store the request that another app's `send_task` carries, and return its job's id."""
        context = self.request
        options = context.as_execution_options()
        options |= {"eta": context.eta, "queue": context.delivery_info.get("routing_key")}
        try:
            return runner.store(self._new_job(args, fields, options))
        except InvalidRequest as error:
            log.warning("Job %s came as a message with an invalid request", context.id)
            raise JobFailed(str(error), "bad_request", context.id) from None

    def _follow(self, runner: JobRunner, job_id: str) -> Json:
        """Poll for the result of the earlier job that this message's key names."""
        result = runner.read_result(job_id)
        if result is None:
            delay = min(0.2 * (1 + self.request.retries), FOLLOW_EVERY_S)
            raise self.retry((), {}, countdown=delay, expires=None, headers={FOLLOWS: job_id})
        if isinstance(result, JobFailed):
            raise result
        return result.as_result()

    def _retry(self, delay: float) -> NoReturn:
        """Have Celery deliver the job again after its backoff."""
        with suppress(
            exceptions.Reject
        ):  # Redis is unavailable. Maintenance wakes the job by `due_at`.
            self.retry((), {}, countdown=delay, expires=None, **dict.fromkeys(canvas.CALLBACKS))
        raise exceptions.Retry("waiting")


class Embed(Generate):
    """The same task with texts for its first argument. Once stored, any job runs as `generate`."""

    name = EMBED_TASK_NAME

    def _new_job(self, args: Any, fields: Json, options: Json) -> NewJob:
        return super()._new_job((), canvas.with_texts(args, fields), options)


generate: Generate = app.register_task(Generate())
embed: Embed = app.register_task(Embed())
