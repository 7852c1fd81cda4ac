"""Recordings: taking a run to another machine, and finding where two runs diverge."""

import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import click
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from sluiceway.cli.commands.run import run_command
from sluiceway.errors import InvalidRequest
from sluiceway.features.replay import recorded_runs
from sluiceway.features.replay.divergence import Divergence, first_divergence
from sluiceway.features.replay.recorded import Record, Recorded
from sluiceway.formatting import visible
from sluiceway.queue import queries
from sluiceway.queue.session import open_services
from sluiceway.queue.submit import new_id
from sluiceway.runs.recording import read_recording, write_recording
from sluiceway.runs.sharing import shared_input, unpack
from sluiceway.runs.text import lines_of, open_text
from sluiceway.schemas import Name
from sluiceway.sql.database import Database

RUNS_DIVERGE = 1
AnyRecord = TypeVar("AnyRecord", bound=Record)
json_option = click.option("--json", "as_json", is_flag=True, help="Report as JSON.")


@dataclass
class Tally:
    run: str
    jobs: int = 0
    gaps: int = 0

    def counting(self, records: Iterable[AnyRecord]) -> Iterator[AnyRecord]:
        for record in records:
            if isinstance(record, Recorded):
                self.jobs += 1
                self.gaps += record.is_gap
            yield record

    def __str__(self) -> str:
        gaps = f" {self.gaps:,} had not ended or were erased, and will replay as misses."
        return f"the run {self.run!r}: {self.jobs:,} job{'s' * (self.jobs != 1)}." + (
            gaps if self.gaps else ""
        )


@click.group()
def replay() -> None:
    """Export, import, unpack and compare recorded runs."""


@replay.command("export")
@click.argument("run")
def export_run(run: str) -> None:
    """Write a run to standard output, as JSON Lines. It holds the prompts and answers.

    Of a file's run, it also holds the template, the options and the columns that the prompt used.
    """
    tally = Tally(run)
    with closing(open_services()) as services:
        jobs = tally.counting(_read(services.db, run))
        sys.stdout.buffer.writelines(write_recording(run, jobs, shared_input(services.db, run)))
    sys.stdout.buffer.flush()  # A full disk must show before we say that it is done.
    click.echo(f"Exported {tally}", err=True)


@replay.command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--run", metavar="NAME", help="Store it under this name instead of its own.")
@json_option
def import_run(file: Path, run: str | None, as_json: bool) -> None:
    """Store an exported run, so that it can be replayed here. A damaged file is refused whole."""
    try:
        with file.open("rb") as raw, open_text(raw, None) as text:
            own_name, recorded = read_recording(lines_of(text))
            tally = Tally(_name(own_name if run is None else run))
            with closing(open_services()) as services:
                recorded_runs.store(services.db, tally.run, tally.counting(recorded), new_id)
    except InvalidRequest as error:
        raise InvalidRequest(f"{file}: {error}. Nothing was imported.") from None
    click.echo(to_json(asdict(tally)) if as_json else f"Imported {tally}")


@replay.command("unpack")
@click.argument("run")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def unpack_run(run: str, folder: Path) -> None:
    """Write a run's rows, template and schema to a new folder, and print how to run it again."""
    with closing(open_services()) as services:
        commands = unpack(services.db, _name(run), folder)
    click.echo(f"To run it again, or with `--replay {shlex.quote(run)}` at no cost:", err=True)
    for file, options in commands:
        click.echo(visible(run_command(file, options)))


@replay.command()
@click.argument("first", metavar="RUN")
@click.argument("second", metavar="RUN")
@json_option
def diff(first: str, second: str, as_json: bool) -> None:
    """Show the first call at which two runs diverge, and how. Exits with 1 if they do."""
    with closing(open_services()) as services:
        db = services.db
        divergence = first_divergence(
            _read(db, first), _read(db, second), partial(recorded_runs.read_one, db)
        )
    if as_json:
        click.echo(to_json({"same": divergence is None, "parting": divergence}))
    else:
        click.echo(_in_words(divergence, first, second))
    sys.exit(RUNS_DIVERGE if divergence else 0)


def _read(db: Database, run: str) -> Iterator[Recorded]:
    if not queries.run_exists(db, _name(run)):
        raise InvalidRequest(f"No run is named {run!r}")
    return recorded_runs.read(db, run)


def _name(run: str) -> str:
    try:
        return TypeAdapter[str](Name).validate_python(run)
    except ValidationError:
        raise InvalidRequest("a run's name is text of 1 to 255 characters") from None


def _in_words(divergence: Divergence | None, *run_names: str) -> str:
    if divergence is None:
        return "The runs made the same calls, with the same outcomes."
    names = {"key": divergence.key, "entity": divergence.entity, "account": divergence.account}
    about = ", ".join(f"{label} {name!r}" for label, name in names.items() if name)
    sides = zip(("---", "+++"), run_names, divergence.job_ids, strict=True)
    return "\n".join(
        [
            f"The runs part at call {divergence.call} ({about}).",
            *(f"{mark} {run}, job {job_id}" for mark, run, job_id in sides if job_id),
            divergence.difference,
        ]
    )
