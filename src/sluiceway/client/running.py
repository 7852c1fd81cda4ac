"""`client.run`: the runner of `sluiceway run`, for rows that are in memory."""

import asyncio
import re
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from os import PathLike
from typing import Any, TypeVar

from sluiceway.client.answers import JobRef
from sluiceway.errors import InvalidRequest, JobFailed
from sluiceway.features.retention import transient
from sluiceway.formatting import counted
from sluiceway.queue.services import Services
from sluiceway.requests.build import model_class
from sluiceway.runs.answers import Results, answer_table
from sluiceway.runs.checking import Checker
from sluiceway.runs.columns import replaced_columns
from sluiceway.runs.frames import Rows, new_frame, open_rows
from sluiceway.runs.options import RunOptions, new_name, replay_name
from sluiceway.runs.progress import Screen
from sluiceway.runs.results import StoredResults
from sluiceway.runs.rows import Layout
from sluiceway.runs.runner import RowRunner, SharedWorkers, Stopped, Workers
from sluiceway.runs.summary import Summary, outcomes
from sluiceway.schemas import Json

T = TypeVar("T")
# Gives a context, for a run's name, that is open while the run is under way.
Reserve = Callable[[str], AbstractContextManager[object]]

ONLY_FOR_FILES = ("sheet", "encoding")


class CallerScreen(Screen):
    """Warnings about the rows are Python's, so a program can filter them or make them errors."""

    def warn(self, line: str) -> None:
        # Unlike `warn`, this does not hide a warning that an earlier run gave too.
        warnings.warn_explicit(line.replace("--redo", "redo=True"), UserWarning, "sluiceway", 0)


class RowsRun:
    """A run of rows that are in memory. Creating it checks them all and sends nothing."""

    def __init__(
        self,
        backend: Workers,
        rows: Any,
        /,
        *,
        name: str | None = None,
        progress: bool = True,
        **given: Any,
    ) -> None:
        self._backend, self._services = backend, backend.services
        self._screen = CallerScreen(quiet=not progress)
        if not isinstance(rows, str | PathLike) and (misplaced := given.keys() & ONLY_FOR_FILES):
            raise InvalidRequest(f"{min(misplaced)}: it is an option for files")
        self.options = _options(backend, name, given)
        self.comparison: str | None = None  # The name of the comparison that it is a variant of.
        checker = Checker(self._services.settings, self.options)
        with self._screen.busy("Checking the rows"):
            self.source = open_rows(rows, checker.wanted, self._services.settings, self.options)
            self.spool = checker.check(self.source)
        try:
            self.layout = self.spool.layout = _checked_layout(self.source)
            for warning in self.spool.warnings:
                self._screen.warn(warning)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.spool.close()

    def estimate(self) -> Json:
        from sluiceway.runs import estimate  # Prices take the providers' libraries to load.

        settings, db = self._services.settings, self._services.db
        return estimate.dry_run(self.spool, settings, self.options, db, self._screen).as_json()

    def run(
        self, read: Callable[[Results], T], stop: threading.Event | None, reserve: Reserve
    ) -> T:
        """Run the rows, and return what `read` makes of their results. It must read them all."""
        services, screen, spool, options = self._services, self._screen, self.spool, self.options
        with reserve(options.run):
            runner = RowRunner(self._backend, spool, options, screen, stop)
            summary = _run(runner, self.comparison or options.run, screen)
        results = _validated(services, outcomes(services, spool), self.source, options)
        answered = read(summary.count(results, spool.layout))
        summary.erased = transient.erase_run(services, options.run)
        screen.console.print(summary.as_table())
        for warning in summary.warnings():
            screen.warn(warning)
        if summary.missing and not summary.erased and not self.comparison:
            screen.warn(
                f"No model answered {counted(summary.missing, 'row')}: see the columns `state`, "
                f"`error` and `source`. Running again with name={options.run!r} asks for only "
                "those. With another prompt or other options, add only_failed=True."
            )
        return answered

    def with_answers(self, results: Results) -> Any:
        with answer_table(self.layout, results) as table:
            return self.source.with_answers(table, [row.line for row in self.spool])


def run_rows(
    backend: Workers,
    rows: Any,
    stop: threading.Event | None = None,
    reserve: Reserve = nullcontext,
    /,
    *,
    dry_run: bool = False,
    **options: Any,
) -> Any:
    with closing(RowsRun(backend, rows, **options)) as run:
        return run.estimate() if dry_run else run.run(run.with_answers, stop, reserve)


async def in_thread(
    function: Callable[..., T], services: Services, rows: Any, /, **options: Any
) -> T:
    """Call `run_rows`, or a function with the same arguments, without blocking the event loop.

    Cancelling the task stops the run as an interrupt would, and waits until it has.
    """
    stop = threading.Event()
    run = asyncio.ensure_future(
        asyncio.to_thread(function, SharedWorkers(services), rows, stop, **options)
    )
    try:
        return await asyncio.shield(run)
    except asyncio.CancelledError:
        stop.set()
        await asyncio.gather(run, return_exceptions=True)
        raise


def read_results(services: Services, name: str, into: str | None) -> Any:
    """`client.results`: the rows of a run that have ended, as the table that `run` returns."""
    if not isinstance(name, str) or "\0" in name:
        raise InvalidRequest("name: give the name of a run")
    stored = StoredResults(services.db, name)
    with answer_table(stored.layout, stored) as table:
        answered = new_frame(table, into)
    if stored.unfinished:
        left = counted(stored.unfinished, "more row")
        CallerScreen().warn(f"The run has {left} with no result yet. These are the others.")
    return answered


def _options(backend: Workers, name: str | None, given: dict[str, Any]) -> RunOptions:
    if "run" in given:
        raise InvalidRequest("run: unknown option, did you mean `name`?")
    options = RunOptions.checked(run=new_name("rows") if name is None else name, **given)
    if recorded := options.replay or backend.services.settings.replay:
        name = replay_name(backend.services.db, recorded, options.run)
        return replace(options, replay=recorded, run=name)
    return options


def _checked_layout(source: Rows) -> Layout:
    """Return the layout of the answers, or refuse a column that is in their way."""
    layout = source.answer_layout()
    try:
        replaced_columns(layout)
    except InvalidRequest as error:
        raise InvalidRequest(re.sub(r"--prefix (.+)$", r"prefix='\1'", str(error))) from None
    return layout


def _validated(services: Services, results: Results, source: Rows, options: RunOptions) -> Results:
    """Put each answer through its Pydantic class's own validators, as `submit` and `map` do."""
    for row, outcome in results:
        own = source.own_schema(row.line)
        model = model_class(own if isinstance(own, dict | type) else options.schema)
        if model is None:
            yield row, outcome
            continue
        ref = JobRef.submitted(outcome.job_id, (row.request, model), lambda: services)
        try:
            reply = ref.validated(outcome)
        except JobFailed as error:
            yield row, error
            continue
        # Columns hold the answer's JSON values, and not the class's objects.
        if reply.source == "fallback":
            yield row, reply.model_copy(update={"data": row.request.fallback})
        else:
            yield row, outcome


def _run(runner: RowRunner, name: str, screen: Screen) -> Summary:
    try:
        return runner.run()
    except (KeyboardInterrupt, Stopped):
        # The workers outlive this call, and would go on spending.
        runner.cancel_unstarted()
        screen.say(
            f"Interrupted. No answer is lost: to go on, run again with name={name!r}.", "yellow"
        )
        raise
