"""`client.run`: the runner of `sluiceway run`, for rows that are in memory."""

import asyncio
import re
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from sluiceway.client.answers import JobRef
from sluiceway.errors import InvalidRequest, JobFailed
from sluiceway.features.retention import transient
from sluiceway.formatting import counted
from sluiceway.queue.services import Services
from sluiceway.requests.build import model_class
from sluiceway.runs.answers import Results, answer_table
from sluiceway.runs.checking import Checker
from sluiceway.runs.columns import replaced_columns
from sluiceway.runs.frames import Dicts, Frame, open_rows
from sluiceway.runs.options import RunOptions, new_name, replay_name
from sluiceway.runs.progress import Screen
from sluiceway.runs.rows import Layout
from sluiceway.runs.runner import RowRunner, SharedWorkers, Stopped, Workers
from sluiceway.runs.summary import Summary, outcomes

ONLY_FOR_FILES = ("sheet", "encoding")


class CallerScreen(Screen):
    """Warnings about the rows are Python's, so a program can filter them or make them errors."""

    def warn(self, line: str) -> None:
        # Unlike `warn`, this does not hide a warning that an earlier run gave too.
        warnings.warn_explicit(line.replace("--redo", "redo=True"), UserWarning, "sluiceway", 0)


def run_rows(
    backend: Workers,
    rows: Any,
    stop: threading.Event | None = None,
    reserve: Callable[[str], AbstractContextManager[object]] = nullcontext,
    /,
    *,
    name: str | None = None,
    dry_run: bool = False,
    progress: bool = True,
    **given: Any,
) -> Any:
    """`reserve` is entered with the run's name while the run is under way."""
    services, screen = backend.services, CallerScreen(quiet=not progress)
    options = _options(backend, name, given)
    checker = Checker(services.settings, options)
    with screen.busy("Checking the rows"):
        source = open_rows(rows, checker.wanted, services.settings)
        spool = checker.check(source)
    with spool:
        layout = _checked_layout(source)
        for warning in spool.warnings:
            screen.warn(warning)
        if dry_run:
            from sluiceway.runs import estimate  # Prices take the providers' libraries to load.

            return estimate.dry_run(
                spool, services.settings, options, services.db, screen
            ).as_json()
        with reserve(options.run):
            summary = _run(RowRunner(backend, spool, options, screen, stop), options.run, screen)
        results = _validated(services, outcomes(services, spool), source, options)
        with answer_table(layout, summary.count(results, spool.layout)) as table:
            answered = source.with_answers(table, [row.line for row in spool])
    summary.erased = transient.erase_run(services, options.run)
    screen.console.print(summary.as_table())
    for warning in summary.warnings():
        screen.warn(warning)
    if summary.missing and not summary.erased:
        screen.warn(
            f"No model answered {counted(summary.missing, 'row')}: see the columns `state`, "
            f"`error` and `source`. Running again with name={options.run!r} asks for only those."
        )
    return answered


async def run_rows_in_thread(services: Services, rows: Any, /, **options: Any) -> Any:
    """Cancelling the task stops the run as an interrupt would, and waits until it has."""
    stop = threading.Event()
    run = asyncio.ensure_future(
        asyncio.to_thread(run_rows, SharedWorkers(services), rows, stop, **options)
    )
    try:
        return await asyncio.shield(run)
    except asyncio.CancelledError:
        stop.set()
        await asyncio.gather(run, return_exceptions=True)
        raise


def _options(backend: Workers, name: str | None, given: dict[str, Any]) -> RunOptions:
    if "run" in given:
        raise InvalidRequest("run: unknown option, did you mean `name`?")
    if misplaced := [option for option in ONLY_FOR_FILES if option in given]:
        raise InvalidRequest(f"{misplaced[0]}: it is an option for files")
    options = RunOptions.checked(run=new_name("rows") if name is None else name, **given)
    if recorded := options.replay or backend.services.settings.replay:
        name = replay_name(backend.services.db, recorded, options.run)
        return replace(options, replay=recorded, run=name)
    return options


def _checked_layout(source: Dicts | Frame) -> Layout:
    """Return the layout of the answers, or refuse a column that is in their way."""
    layout = source.answer_layout()
    try:
        replaced_columns(layout)
    except InvalidRequest as error:
        raise InvalidRequest(re.sub(r"--prefix (.+)$", r"prefix='\1'", str(error))) from None
    return layout


def _validated(
    services: Services, results: Results, source: Dicts | Frame, options: RunOptions
) -> Results:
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
        else:  # Columns hold the answer's JSON values, and not the class's objects.
            is_fallback = reply.source == "fallback"
            yield (
                row,
                reply.model_copy(update={"data": row.request.fallback}) if is_fallback else outcome,
            )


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
