"""`sluiceway run` and `results`: a file of requests in, a file of answers out."""

import json
import shlex
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, get_args

import click
from pydantic import TypeAdapter, ValidationError

from sluiceway.cli import filters
from sluiceway.cli.reports.answers import print_answers
from sluiceway.cli.session import pass_services
from sluiceway.cli.signals import sigterm_as_ctrl_c
from sluiceway.config import Settings
from sluiceway.config.sections import Allowance
from sluiceway.config.strict_json import parse_json
from sluiceway.embedded import simulation
from sluiceway.embedded.stack import load_worker, open_stack, run_lock
from sluiceway.embedded.worker import WorkerConfig
from sluiceway.errors import SluicewayError
from sluiceway.features.retention import transient
from sluiceway.formatting import counted, duration
from sluiceway.money.budgets import run_scope
from sluiceway.queue.services import Services
from sluiceway.queue.session import open_services
from sluiceway.runs import estimate
from sluiceway.runs.cells import as_text
from sluiceway.runs.options import MOST_SAMPLES, RunOptions, new_name, replay_name
from sluiceway.runs.progress import Screen
from sluiceway.runs.reading import read_file
from sluiceway.runs.results import StoredResults
from sluiceway.runs.rows import Spool
from sluiceway.runs.runner import RowRunner, SharedWorkers, Workers
from sluiceway.runs.summary import Summary, outcomes
from sluiceway.runs.writing import Output, OutputFormat
from sluiceway.schemas import PRIORITIES, Json
from sluiceway.sql.database import Database
from sluiceway.tasks.celery_app import DEFAULT_SLOTS

PATH = click.Path(path_type=Path, readable=False)  # The readers give better errors.
EXAMPLE = Path(__file__).parents[1] / "requests.jsonl"
EMBED_SLOTS = 16  # A call has up to 256 texts, and its reply takes megabytes.
PAIR_FLAGS = {"params": "--param", "variables": "--variable", "metadata": "--metadata"}
SIMULATED = "Simulated: the answers are made up, no provider is called and nothing is kept."

Command = TypeVar("Command", bound=Callable[..., Any])


def _allowance(context: click.Context, option: click.Parameter, value: str | None) -> Any:
    try:
        return None if value is None else TypeAdapter(Allowance).validate_python(value)
    except ValidationError:
        raise click.BadParameter("give dollars, such as 2.50, or unlimited") from None


def _pairs(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
    """Read NAME=VALUE flags. The values are text, but a param's is JSON if it can be read so."""
    pairs = {}
    for name, equals, text in (each.partition("=") for each in given):
        if not (name and equals):
            raise click.BadParameter("give NAME=VALUE, such as seed=7")
        pairs[name] = _json_or_text(text) if option.name == "params" else text
    return pairs or None


def _json_or_text(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        return text


def _pairs_option(name: str, help: str) -> Callable[[Command], Command]:
    flag = PAIR_FLAGS[name]
    return click.option(flag, name, multiple=True, metavar="NAME=VALUE", callback=_pairs, help=help)


output_options = filters.together(
    click.option(
        "-o", "--output", type=PATH, help="Where the answers go. Default: a pipe, or a short table."
    ),
    click.option(
        "--format", type=click.Choice(get_args(OutputFormat)), help="Default: by -o's name."
    ),
)


@click.command(context_settings={"allow_extra_args": True})  # To explain an expanded glob.
@click.argument("file", type=PATH, required=False)
@click.option("--example", is_flag=True, help="Run 30 example requests, in place of a FILE.")
@output_options
@click.option("--run", "name", type=filters.name, help="Name the run. The same name resumes it.")
@click.option("--redo", is_flag=True, help="Ask again for rows that another model answered.")
@click.option("--only-failed", is_flag=True, help="Keep good answers, though the prompt changed.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Take only the first N rows.")
@click.option("--prompt", metavar="TEXT", help="A Jinja2 prompt over each row's columns.")
@click.option("--template", type=PATH, help="The same, from a file.")
@_pairs_option("variables", "A value for the template, the same in every row.")
@click.option("--attach", multiple=True, metavar="COLUMN", help="Send its images or PDFs too.")
@click.option("--embed", metavar="COLUMN", help="Get this column's vectors, in place of answers.")
@click.option("--dimensions", type=click.IntRange(1), metavar="N", help="The length of a vector.")
@click.option("--schema", type=PATH, help="A JSON Schema that the answers must fit.")
@click.option(
    "--samples", type=click.IntRange(1, MOST_SAMPLES), metavar="N", help="Answers for each row."
)
@click.option("--system", metavar="TEXT", help="The system prompt of rows that have none.")
@click.option("--system-template", type=PATH, help="The same, from a Jinja2 file.")
@click.option("--max-tokens", type=click.IntRange(1), metavar="N", help="Of rows that set none.")
@click.option("--temperature", type=click.FloatRange(0), metavar="X", help="Of rows that set none.")
@_pairs_option("params", "A parameter for the provider, such as seed=7.")
@click.option("--cache/--no-cache", default=None, help="Whether answers may be used again.")
@click.option("--fallback", metavar="ANSWER", help="Of rows that fail. With --schema, as JSON.")
@click.option("--prompt-version", metavar="NAME", help="A label for the prompt, as in `usage`.")
@click.option("--account", metavar="NAME", help="Who pays for rows that name no account.")
@click.option("--user", metavar="NAME", help="The end user, within the account.")
@click.option("--entity", metavar="NAME", help="The entity of rows that name none.")
@click.option("--history", type=click.IntRange(0), metavar="N", help="Earlier exchanges to send.")
@_pairs_option("metadata", "A note that is stored with each job.")
@click.option("--route", metavar="NAME", help="The route of rows that name none.")
@click.option("--priority", type=click.Choice(PRIORITIES), help="Of rows with none. Default: low.")
@click.option("--deadline", metavar="T", help="When unanswered rows fail: in 8h, or at 07:00.")
@click.option("--batch", is_flag=True, help="Use the provider's batch API, at half price.")
@click.option("--key-column", metavar="NAME", help="The column that names each row.")
@click.option("--prefix", metavar="TEXT", help="Put this before the answer columns' names.")
@click.option("--sheet", metavar="NAME", help="Which sheet of a workbook to read.")
@click.option("--encoding", metavar="NAME", help="The file's encoding, if it is an unusual one.")
@click.option("--max-usd", metavar="X", callback=_allowance, help="A budget for the whole run.")
@click.option(
    "--replay", type=filters.name, metavar="RUN", help="Answer from a recorded run, at no cost."
)
@click.option(
    "--concurrency",
    type=click.IntRange(1, 10_000),
    help=f"Calls at once on the embedded worker. Default: {DEFAULT_SLOTS}; {EMBED_SLOTS} to embed.",
)
@click.option("--dry-run", is_flag=True, help="Only check the file, and estimate cost and time.")
@click.option("--simulate", is_flag=True, help="Put the simulator in place of every model.")
@click.option("--json", "as_json", is_flag=True, help="Give the summary as JSON.")
def run(file: Path | None, example: bool, name: str | None, dry_run: bool, **flags: Any) -> None:
    """Run a file of requests: JSON, an OpenAI batch file, CSV, a workbook or Parquet.

    FILE may be gzipped, and - is standard input. It may also be a folder of documents, or a glob
    in quotes.
    """
    if others := click.get_current_context().args:
        raise click.UsageError(
            f"Give one FILE, and not also {others[0]!r}. For many documents, give their folder, or "
            "a glob in quotes such as 'scans/*.pdf'. A prompt needs quotes too."
        )
    if example == (file is not None):
        raise click.UsageError("Give either a FILE or --example.")
    command = RunCommand(name, file or EXAMPLE, **flags)
    if dry_run:
        command.dry_run()
    elif command.run().failures:
        raise click.exceptions.Exit(1)


@click.command()
@click.argument("run", type=filters.name)
@output_options
@pass_services
def results(services: Services, run: str, output: Path | None, format: OutputFormat | None) -> None:
    """Write the results that a run has so far, also while it is under way."""
    screen, target, stored = Screen(), Output(output, format), StoredResults(services.db, run)
    if _wants_table(output, format):
        print_answers(stored.layout, stored)
        screen.say("To get every answer in full, add -o FILE.")
    else:
        # A table begins with each row's `key` and `prompt`, and a vector comes with its `text`.
        stored.layout.shows_request |= not (
            stored.layout.embeds and "text" in stored.layout.columns
        )
        for warning in target.write(stored.layout, stored):
            screen.warn(warning)
    unfinished = f", and {stored.unfinished:,} more have yet to end" if stored.unfinished else ""
    screen.say(f"The run {run} has {counted(stored.ended, 'result')}{unfinished}.")


def _wants_table(output: Path | None, format: OutputFormat | None) -> bool:
    """Whether the answers go to a terminal, and nobody has asked for a format."""
    return output is None and format is None and sys.stdout.isatty()


class RunCommand:
    def __init__(
        self,
        name: str | None,
        file: Path,
        output: Path | None,
        format: OutputFormat | None,
        concurrency: int | None,
        simulate: bool,
        as_json: bool,
        **flags: Any,
    ) -> None:
        if flags["schema"] and flags["fallback"]:
            flags["fallback"] = _json_or_text(flags["fallback"])
        options = RunOptions.checked(run=name or new_name(file.stem), **flags)
        if simulate and options.replay:
            raise click.UsageError("--simulate has no recordings, so it cannot go with --replay")
        self.settings = simulation.detached_settings() if simulate else Settings()
        inputs = [file, options.template, options.system_template, options.schema]
        self.output = Output(output, format, inputs=inputs)
        if recorded := options.replay or self.settings.replay:
            with closing(open_services(self.settings)) as services:
                name = replay_name(services.db, recorded, options.run)
            options = replace(options, replay=recorded, run=name)
        self.file, self.options, self.screen = file, options, Screen()
        self.concurrency, self.simulate, self.as_json = concurrency, simulate, as_json
        self.shows_table = _wants_table(output, format) and not as_json
        self.can_resume = not (simulate or options.replay)
        self._own_flags = {"output": output, "format": format, "concurrency": concurrency}

    def dry_run(self) -> None:
        with self._read() as spool, closing(Database(self.settings.database_url)) as db:
            self.output.check(spool.layout, len(spool))
            earlier = db if self.can_resume else None
            found = estimate.dry_run(spool, self.settings, self.options, earlier, self.screen)
        click.echo(json.dumps(found.as_json()) if self.as_json else "\n".join(found.lines()))
        verdict = (
            f"{counted(found.refused, 'row')} would fail" if found.refused else "The file is good"
        )
        self.screen.say(f"{verdict}. This was a dry run: nothing was submitted.")
        if found.refused:
            raise click.exceptions.Exit(1)

    def run(self) -> Summary:
        began = time.monotonic()
        with sigterm_as_ctrl_c(), ExitStack() as resources:
            open_backend = self._choose_backend(resources)
            spool = resources.enter_context(self._read())
            self.output.check(spool.layout, len(spool))
            backend = open_backend()
            runner = RowRunner(backend, spool, self.options, self.screen)
            try:
                summary = runner.run()
                written = self._write(backend.services, spool, summary)
                summary.erased = transient.erase_run(backend.services, self.options.run)
                for warning in (*written, *summary.warnings()):
                    self.screen.warn(warning)
            except KeyboardInterrupt:
                self._say_how_to_resume("Interrupted.")
                raise
            except BrokenPipeError:
                raise  # The reader has seen enough, and click ends quietly.
            except (SluicewayError, OSError) as error:
                if not runner.submitted:
                    raise
                self.screen.say(f"Error: {error}", "red")
                self._say_how_to_resume("The run stopped.")
                raise click.exceptions.Exit(1) from None
            self._report(summary, runner, time.monotonic() - began)
        return summary

    def _choose_backend(self, resources: ExitStack) -> Callable[[], Workers]:
        """Return what opens the backend. An embedded worker loads while the file is checked."""
        settings, enter = self.settings, resources.enter_context
        if settings.redis_url:
            if self.concurrency:
                self.screen.warn("--concurrency has no effect: the Redis's workers have their own.")
            return lambda: SharedWorkers(enter(closing(open_services(settings))))
        if self.simulate:
            self.screen.warn(SIMULATED)
        elif replay := self.options.replay:
            settings = settings.model_copy(update={"replay": replay, "providers": {}, "routes": {}})
        worker, settings = enter(load_worker(settings, self.screen.warn, self.simulate))
        name = self.options.run
        slots = self.concurrency or (EMBED_SLOTS if self.options.embed else DEFAULT_SLOTS)
        config = WorkerConfig(settings, run_scope(name), slots)

        def open_embedded() -> Workers:
            if not self.simulate:
                enter(run_lock(name))
            return enter(open_stack(worker, config))

        return open_embedded

    def _read(self) -> Spool:
        with self.screen.busy(f"Checking {self.file}"):
            spool = read_file(self.file, self.settings, self.options, self.output.path)
        for warning in spool.warnings:
            self.screen.warn(warning)
        return spool

    def _write(self, services: Services, spool: Spool, summary: Summary) -> list[str]:
        """Write the answers, count them in the summary, and return any warnings."""
        answers = summary.count(outcomes(services, spool), spool.layout)
        if self.shows_table and transient.is_to_be_erased(services, self.options.run):
            self.shows_table = False  # What the table left out could never be read.
        if not self.shows_table:
            return self.output.write(spool.layout, answers)
        print_answers(spool.layout, answers)
        return []

    def _report(self, summary: Summary, runner: RowRunner, seconds: float) -> None:
        screen, path = self.screen, self.output.path
        if not self.as_json:
            where = f" The results are in {path}." if path else ""
            screen.say("")
            screen.say(f"Finished in {duration(seconds)}.{where}", "bold")
            screen.console.print(summary.as_table())
            if self.simulate:
                screen.warn(SIMULATED)
            if self.shows_table:
                screen.say(f"To get every answer in full{self._how_to_save()}")
        if summary.missing and self.can_resume and not summary.erased:
            self._say_how_to_retry(summary, has_own_budget=runner.budget().cap is not None)
        if self.as_json:
            report = summary.as_json() | {"simulated": self.simulate, "seconds": round(seconds, 1)}
            click.echo(json.dumps(report), err=path is None)

    def _how_to_save(self) -> str:
        if self.simulate:
            return ", add -o answers.jsonl"
        return f": sluiceway results {shlex.quote(self.options.run)} -o answers.jsonl"

    def _say_how_to_retry(self, summary: Summary, has_own_budget: bool) -> None:
        screen, rows, max_usd = self.screen, counted(summary.missing, "row"), None
        if not summary.hit_budget:
            if not (self.options.only_failed or self.options.embed):
                screen.say("With --only-failed, you can change the prompt and keep good answers.")
            screen.say(f"To ask again for only the {rows} with no model's answer:")
        elif summary.hold_too_large:
            advice = "Lower --max-tokens or raise the budget"
            screen.warn(
                f"One call could cost more than a whole budget. {advice}; then, for {rows}:"
            )
        elif has_own_budget:
            screen.warn(f"A budget is spent. To go on with {rows}, give the run a new total:")
            max_usd = "DOLLARS"
        else:
            screen.warn(f"A budget is spent. Raise it or let it renew; then, for {rows}:")
        screen.say(f"  {self._resume_command(max_usd)}", "bold")

    def _say_how_to_resume(self, what_happened: str) -> None:
        say = self.screen.say
        self.screen.warn(what_happened)
        if self.can_resume:
            say("No answer is lost. To go on, and pay only for what is missing:")
            say(f"  {self._resume_command()}", "bold")
        if self.settings.redis_url:
            say("The workers go on with the rows that were submitted. To stop them:")
            say(f"  sluiceway cancel --run {shlex.quote(self.options.run)}", "bold")

    def _resume_command(self, max_usd: str | None = None) -> str:
        """The run keeps its budget unless it is given another, so that flag is left out."""
        return run_command(self.file, self._own_flags | vars(self.options) | {"max_usd": max_usd})


def run_command(file: Path, options: Json) -> str:
    """Return the shell command that runs this file with these options."""
    words = (word for name, value in options.items() for word in _flag_words(name, value))
    return shlex.join(["sluiceway", "run", str(file), *words])


def _flag_words(name: str, value: Any) -> list[str]:
    flag = PAIR_FLAGS.get(name, f"--{name.replace('_', '-')}")
    if value is None:
        return []
    if isinstance(value, bool):
        return [flag] if value else ["--no-cache"] if name == "cache" else []
    if name in PAIR_FLAGS:
        written = json.dumps if name == "params" else as_text
        value = tuple(f"{member}={written(each)}" for member, each in value.items())
    values = value if isinstance(value, tuple) else [value]
    return [word for each in values for word in (flag, as_text(each))]
