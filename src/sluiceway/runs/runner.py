"""The runner: resume what an earlier start left, submit the rows, and wait until all have ended."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from typing import Protocol

from redis import RedisError

from sluiceway.errors import InvalidRequest, QueueFull, Unavailable
from sluiceway.features.accounts import manage as accounts
from sluiceway.features.batches import store as batches
from sluiceway.features.embeddings import tokens_per_job
from sluiceway.formatting import counted, dollars, duration
from sluiceway.money import counters
from sluiceway.money.budgets import TOTAL, BudgetKey, BudgetState, run_scope
from sluiceway.monitoring import explain
from sluiceway.queue import actions, queries, run_rows
from sluiceway.queue.changes import Actor
from sluiceway.queue.roster import alive
from sluiceway.queue.services import Services, run_namespace
from sluiceway.queue.submit import NewJob, submit
from sluiceway.runs import store
from sluiceway.runs.embedding import pack
from sluiceway.runs.inputs import InputWriter
from sluiceway.runs.keeping import keep_answers
from sluiceway.runs.options import RunOptions
from sluiceway.runs.progress import RunProgress, Screen
from sluiceway.runs.resuming import History
from sluiceway.runs.rows import Row, Spool
from sluiceway.runs.summary import Summary, spent
from sluiceway.schemas import Request
from sluiceway.units import to_usd

POLL_S = 0.2
POLL_FACTOR = 10  # A poll reads the whole run, so wait this many times as long as it took.
BATCHES_END_S = 30  # How long a run that has its answers waits for its batches to be deleted.
ALL_IS_SENT = "The provider has every row. You may stop now: the same --run collects the answers."


class Stopped(Exception):
    """Another thread has asked the runner to stop."""


class Workers(Protocol):
    """The workers that do a run's jobs: those of a shared Redis, or of an embedded stack."""

    services: Services

    def working(self) -> AbstractContextManager[None]:
        """Return a context in which the workers take jobs."""

    def problem(self) -> str | None:
        """Return why no job can run now, or raise `Unavailable` if that will not change."""


class SharedWorkers:
    def __init__(self, services: Services) -> None:
        self.services = services

    def working(self) -> AbstractContextManager[None]:
        return nullcontext()

    def problem(self) -> str | None:
        try:
            found = alive(self.services.redis, self.services.db.now())
        except RedisError:
            return "Redis is not answering. The rows are stored, and run when it is back."
        return None if found else "No worker is running. Start one with `sluiceway worker`."


class RowRunner:
    def __init__(
        self,
        backend: Workers,
        spool: Spool,
        options: RunOptions,
        screen: Screen,
        stop: threading.Event | None = None,
    ) -> None:
        self._backend, self._spool, self._options, self._screen = backend, spool, options, screen
        self._services, self._name = backend.services, options.run
        self._stop = stop or threading.Event()
        self._deadline_at = options.deadline_at(backend.services.settings.budget.timezone)
        self._started_at = self._next_poll = 0.0
        self._said: set[str] = set()
        self._inputs = InputWriter(backend.services.db, spool, options)
        self.submitted = 0

    def run(self) -> Summary:
        """Return when every row has ended. The summary counts results as they are read."""
        with closing(self._inputs):
            self._prepare()
            self._work()
        services, name = self._services, self._name
        whole_run, last_completed_at = spent(services, name), run_rows.complete(services.db, name)
        # A batch is sent at one time and collected at another, and its cost is due at the second.
        since = last_completed_at if whole_run.batched_calls else self._started_at
        return Summary(name, whole_run, spent(services, name, since))

    def cancel_unstarted(self) -> None:
        """Cancel the rows that no call has been made for. Resuming submits them again."""
        store.cancel_unstarted(self._services.db, self._name)

    def budget(self) -> BudgetState:
        key = BudgetKey(run_scope(self._name), TOTAL)
        return counters.read(self._services.db, [key], self._services.settings.budget)[0]

    def _work(self) -> None:
        services, screen = self._services, self._screen
        self._started_at = services.db.now()
        with screen.busy("Starting"), self._backend.working():
            try:
                self._submit_and_wait()
            except KeyboardInterrupt:
                screen.spin("Letting the calls under way end. Ctrl-C again cuts them off.")
                raise
            screen.spin("Finishing")
            self._let_batches_end()

    def _prepare(self) -> None:
        services, say = self._services, self._screen.say
        is_resumed = queries.run_exists(services.db, self._name)
        with self._screen.busy("Looking for earlier answers"):
            kept = self._keep_answers()
        if (max_usd := self._options.max_usd) is not None:
            accounts.set_budget(
                services, run_scope(self._name), {"total_usd": max_usd}, Actor.local("run")
            )
        verb = "Resuming the run" if is_resumed else "Run"
        say(f"{verb} {self._name}: {counted(len(self._spool), 'row')}", "bold")
        if kept:
            say(f"Keeping {counted(kept, 'answer')} from before the prompt or the options changed.")
        if dropped := self._inputs.earlier.dropped:
            say(f"{counted(dropped, 'earlier row')}, edited or left out, will leave its results.")
        if self._options.embed:
            most_tokens = tokens_per_job(services, self._options.route or "embeddings")
            self._spool = pack(self._spool, services.db, most_tokens)
            say(f"Their texts go in {counted(len(self._spool), 'job')}.")
        if (budget := self.budget()).cap is not None:
            used = f", of which {dollars(to_usd(budget.used))} is used" if budget.used else ""
            say(f"Its budget is {dollars(to_usd(budget.cap))}{used}.")
        if self._deadline_at:
            say(f"Its deadline is in {duration(self._deadline_at - time.time())}.")
        history = History(services.db, services.settings, self._options)
        if is_resumed:
            self._cancel_unwanted()
            store.adopt(services.db, self._name, services.namespace)
            if history.may_be_outdated or self._deadline_at:
                self._update_earlier_jobs(history)
            batches.resume_run(services.db, self._name, services.namespace)
            self._warn_of_stranded_batches()
        history.record()
        self._inputs.begin()

    def _keep_answers(self) -> int:
        """Pair the rows with the run's earlier ones, and return how many keep an older request."""
        db, settings, earlier = self._services.db, self._services.settings, self._inputs.earlier
        earlier.match()
        return keep_answers(db, settings, self._spool, self._options, earlier)

    def _embedded_batches(self) -> Sequence[batches.Batch]:
        """Return the open batches of the run's embedded worker. On shared workers it has none."""
        db, namespace = self._services.db, self._services.namespace
        return batches.open_in(db, namespace) if namespace == run_namespace(self._name) else []

    def _warn_of_stranded_batches(self) -> None:
        """Warn of batches that the embedded worker cannot collect, since `status` will not."""
        for batch in self._embedded_batches():
            if batch.provider not in self._services.settings.providers:
                self._screen.warn(
                    f"The batch {batch.id} cannot be collected, and its rows will wait. Put the "
                    f"provider {batch.provider} back in the settings, and start the run again."
                )

    def _update_earlier_jobs(self, history: History) -> None:
        """Give unfinished jobs the new deadline, and redo outdated answers or warn of them."""
        db, redone = self._services.db, 0
        for rows in self._spool.chunks():
            earlier = list(history.earlier(rows))
            if self._deadline_at:
                job_ids = [each.job.id for each in earlier if each.row.request.deadline is None]
                store.set_deadline(db, job_ids, db.now() + self._deadline_at - time.time())
            if self._options.redo:
                redone += store.release_keys(db, [e.job.id for e in earlier if e.is_outdated])
        if redone:
            self._screen.say(
                f"Asking again for {counted(redone, history.unit)} with outdated answers."
            )
        if self._options.redo:
            return
        for warning in history.warnings():
            if self._options.embed:
                raise InvalidRequest(f"The vectors of two models cannot be compared. {warning}")
            self._screen.warn(warning)

    def _cancel_unwanted(self) -> None:
        count, has_job = 0, self._spool.has_job
        for page in store.unfinished(self._services.db, self._name):
            if unwanted := [j.id for j in page if not has_job(j.account, j.key, j.fingerprint)]:
                count += actions.cancel_by_id(self._services, unwanted)
        if count:
            self._screen.say(f"Cancelled {counted(count, 'job')} of rows edited or left out.")

    def _submit_and_wait(self) -> None:
        for obstacle in self._submit_all():
            if obstacle:
                self._say_once(obstacle)
            if obstacle or self._stop.is_set():
                self._sleep()
            if time.monotonic() >= self._next_poll:
                self._poll()
        while not self._poll():
            if self._options.batch:
                self._say_if_all_is_sent()
            self._sleep()

    def _say_if_all_is_sent(self) -> None:
        if ALL_IS_SENT not in self._said:
            with suppress(Unavailable):
                if batches.has_whole_run(self._services.db, self._name):
                    self._say_once(ALL_IS_SENT)

    def _let_batches_end(self) -> None:
        """Keep an embedded worker, which no other replaces, until it has deleted its files."""
        give_up_at = time.monotonic() + BATCHES_END_S
        while still_open := self._embedded_batches():
            if time.monotonic() > give_up_at or self._stop.wait(POLL_S):
                self._screen.warn(
                    f"The provider has yet to end {len(still_open):,} of the run's batches. The "
                    "same --run will record their cost and delete their files."
                )
                return

    def _submit_all(self) -> Iterator[str | None]:
        """Submit the rows in order, as the queues have room. Yield each try's obstacle, if any."""
        for rows in self._spool.chunks():
            size = len(rows)
            while rows:
                try:
                    self._submit(rows[:size])
                except QueueFull as error:
                    if size == 1:
                        yield f"{error}. The other rows follow as there is room."
                    size = max(1, min(size, len(rows)) // 2)
                except Unavailable as error:
                    if not self.submitted:
                        raise
                    yield str(error)
                else:
                    rows, size = rows[size:], 2 * size
                    yield None

    def _submit(self, rows: list[Row]) -> None:
        for replay in {row.request.replay for row in rows}:
            if replay:  # Otherwise `submit` would give the replay a run of its own.
                self._services.replaying_runs[replay, self._name] = self._name
        job_ids = submit(self._services, map(NewJob, map(self._timed, rows)), replace=True)
        self._spool.set_job_ids(zip(rows, job_ids, strict=True))
        self._inputs.add(rows)
        self.submitted += len(rows)

    def _timed(self, row: Row) -> Request:
        """The row's request with the run's deadline, which a job counts from its submission."""
        if self._deadline_at is None or row.request.deadline:
            return row.request
        left = max(0.001, self._deadline_at - time.time())
        return row.request.model_copy(update={"deadline": left})

    def _poll(self) -> bool:
        """Show the progress, and return whether every row has ended."""
        problem, began = self._backend.problem(), time.monotonic()
        try:
            progress = self._progress(problem)
        except Unavailable as error:
            self._say_once(f"{error}. The run goes on when it is back.")
            self._next_poll = time.monotonic() + 1
            return False
        now = time.monotonic()
        self._next_poll = now + max(POLL_S, POLL_FACTOR * (now - began))
        self._screen.show(progress)
        if problem and progress.ended < progress.rows:
            self._say_once(problem)
        return progress.ended == progress.rows

    def _progress(self, problem: str | None) -> RunProgress:
        tally = store.tally(self._services.db, self._name, self._started_at)
        ended = max(0, self.submitted - tally.unfinished)  # A resumed run has jobs from before.
        return RunProgress(
            rows=len(self._spool),
            submitted=self.submitted,
            ended=ended,
            failed=min(tally.failed, ended),
            running=tally.running,
            spent=to_usd(self.budget().spent),
            why_waiting=problem or self._why_waiting(tally.a_waiting_job),
        )

    def _why_waiting(self, job_id: str | None) -> str | None:
        waiting = explain.describe(self._services, job_id).waiting if job_id else None
        return waiting.message.replace("It is waiting", "Waiting", 1) if waiting else None

    def _sleep(self) -> None:
        if self._stop.wait(max(0, self._next_poll - time.monotonic())):
            raise Stopped

    def _say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            self._screen.say(line, "yellow")
