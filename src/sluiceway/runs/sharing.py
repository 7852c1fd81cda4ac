"""What a colleague needs to run a run again: the part of its input to export, and that as files."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from sluiceway.errors import InvalidRequest
from sluiceway.features.replay.recorded import RecordedInput, RecordedRow
from sluiceway.queue import run_rows
from sluiceway.queue.run_rows import Description, Recipe, StoredRun
from sluiceway.runs import store
from sluiceway.runs.cells import encodable, normalized, to_json
from sluiceway.runs.columns import unused_name
from sluiceway.runs.inputs import RECIPE_OPTIONS
from sluiceway.runs.results import StoredResults, is_embedding_run
from sluiceway.runs.run_prompt import INLINE
from sluiceway.runs.stored_cells import from_stored
from sluiceway.schemas import Json
from sluiceway.sql.database import Database

# Templates get a folder of their own, since one may have the name of another file that we write.
TEMPLATES_FOLDER = "templates"
INLINE_FILE = "prompt.j2"
# The fields of a stored request that belong to the run that it was in, and not to its row.
OF_THE_RUN = ("run", "replay", "user", "deadline", "batch")

Command = tuple[Path, Json]  # The file to run, and the options to run it with.


def shared_input(db: Database, run: str) -> Iterator[RecordedInput | RecordedRow] | None:
    """Return the run's options, and its rows with only the columns that their prompts used."""
    stored = run_rows.find(db, run)
    return _shared_input(db, run, stored.description) if stored else None


def unpack(db: Database, run: str, folder: Path) -> list[Command]:
    """Write the files that make the same requests again, and return the commands that run them."""
    results = StoredResults(db, run)
    if not (stored := run_rows.find(db, run)):
        raise InvalidRequest(
            f"The run {run!r} has no stored rows: it was not of a file, or is erased"
        )
    if folder.exists() and any(folder.iterdir()):
        raise InvalidRequest(f"{folder} is not empty: name a new folder")
    recipes, rows = stored.description.recipes, folder / "rows.jsonl"
    if columns := _used_columns(stored.description):
        contents = (row.content for page in run_rows.pages(db, run) for row in page)
        cells = (each.cells for each in contents if each.sample == 1)
        _write_lines(
            rows, ({name: from_stored(each.get(name)) for name in columns} for each in cells)
        )
    again = {"run": f"{run[:240]}-again"}
    first, *repairs = (
        _write_recipe(recipe, folder / f"repair-{number}" if number else folder)
        for number, recipe in enumerate(recipes)
    )
    if all(map(_fits_flags, recipes)) and not _has_attachments(db, stored):
        return [
            (rows, first | again),
            *((rows, r | again | {"only_failed": True}) for r in repairs),
        ]
    requests = (row.request.stored() for row, _ in results)
    lines = ({n: v for n, v in each.items() if n not in OF_THE_RUN} for each in requests)
    _write_lines(folder / "requests.jsonl", lines)
    return [(folder / "requests.jsonl", again)]


def _shared_input(
    db: Database, run: str, description: Description
) -> Iterator[RecordedInput | RecordedRow]:
    columns = _used_columns(description)
    hides_cells = any(each.takes_whole_rows for each in description.recipes)
    recipes = [each.model_copy(update={"used": _known_used(each)}) for each in description.recipes]
    shown: Json = {"columns": columns, "request_fields": [], "recipes": recipes}
    shown["shows_request"] = not columns
    yield RecordedInput(input=description.model_copy(update=shown))
    for page in run_rows.pages(db, run):
        jobs = {job.live_key: job for job in store.key_holders(db, {r.live_key for r in page})}
        for row in page:
            # A job that has not ended is exported as a gap, and nothing would erase its row.
            if (job := jobs.get(row.live_key)) and job.finished_at:
                cells = {name: row.content.cells.get(name) for name in columns}
                # Without its cells a row would look like any other, so its request names it.
                own = job.fingerprint if hides_cells else row.content.own
                content = row.content.model_copy(update={"cells": cells, "own": own})
                yield RecordedRow(row=content, account=job.account, key=job.key, state=row.state)


def _used_columns(description: Description) -> list[str]:
    """Return the columns that the prompts name. A name that fits one exactly means no other."""
    recipes, columns = description.recipes, description.columns
    if names := [name for each in recipes for name in _known_used(each)]:
        names += filter(None, (each.options.get("key_column") for each in recipes))
    loose = {normalized(name) for name in names if name not in columns}
    return [name for name in columns if name in names or normalized(name) in loose]


def _known_used(recipe: Recipe) -> list[str]:
    return [] if recipe.takes_whole_rows else recipe.used


def _fits_flags(recipe: Recipe) -> bool:
    """Whether the command's flags can say all that the recipe does.

    `attach` never counts as such, since it would read this machine's files at a recording's paths.
    """
    options = recipe.options
    has_prompt = options.keys() & {"prompt", "template", "embed"}
    are_texts = all(isinstance(each, str) for each in options.get("variables", {}).values())
    return bool(has_prompt) and are_texts and not options.keys() & {"schema_options", "attach"}


def _has_attachments(db: Database, run: StoredRun) -> bool:
    """Whether the rows of a template's run had files, which only their requests hold."""
    rows = (row for page in run_rows.pages(db, run.name) for row in page)
    return not is_embedding_run(run) and any(row.content.own for row in rows)


def _write_recipe(recipe: Recipe, folder: Path) -> Json:
    """Write a recipe's templates, schema and options, and return the options."""
    given = {name: from_stored(each) for name, each in recipe.options.items()}
    options = {
        name: given[name] for name in (*RECIPE_OPTIONS, "fallback", "attach") if name in given
    }
    templates = folder / TEMPLATES_FOLDER
    inline_file = unused_name(INLINE_FILE, "inline", set(map(normalized, recipe.templates)))
    for name, text in recipe.templates.items():
        _write_template(_inside(templates, inline_file if name == INLINE else name), text)
    if "prompt" in given:
        options["template"] = str(templates / inline_file)
    for field in given.keys() & {"template", "system_template"}:
        options[field] = str(_inside(templates, given[field]))
    if recipe.function:
        _write(folder / "prompt.py", recipe.function)
    if "schema" in given:
        options["schema"] = str(folder / "schema.json")
        _write(folder / "schema.json", json.dumps(given["schema"], indent=2) + "\n")
    _write(folder / "options.json", to_json(options) + "\n")
    return options


def _inside(folder: Path, name: str) -> Path:
    """Return the path of a template. Its name may come from someone else's recording."""
    path = folder.joinpath(*str(name).split("/"))
    if "\0" in str(name) or not path.resolve().is_relative_to(folder.resolve()):
        raise InvalidRequest(f"The template {name!r} would be written outside {folder}")
    return path


def _write_template(path: Path, text: str) -> None:
    """Two names may lead to one file, as `A.j2` and `a.j2` do on some systems."""
    if path.is_file() and path.read_bytes() != encodable(text).encode():
        raise InvalidRequest(f"The run has two templates that would both be written to {path}")
    _write(path, text)


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encodable(text).encode())


def _write_lines(path: Path, objects: Iterable[Json]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(to_json(each) + "\n" for each in objects)
