"""Storing a run's input as its rows are submitted, so that any process can read the run back."""

import ast
import inspect
import sqlite3
from collections.abc import Callable
from functools import cached_property
from typing import Any

from sluiceway.queue import run_rows
from sluiceway.queue.run_rows import Description, Recipe, StoredRow, StoredRun
from sluiceway.requests.build import as_json
from sluiceway.requests.identity import name_within
from sluiceway.runs.checking import read_schema
from sluiceway.runs.matching import EarlierRows
from sluiceway.runs.options import RunOptions
from sluiceway.runs.rows import Row, Spool, digest
from sluiceway.runs.stored_cells import to_stored
from sluiceway.sql.database import Database

# The options that someone else needs to get the same answers in the same columns.
RECIPE_OPTIONS = (
    *("variables", "system", "max_tokens", "temperature", "params", "schema_options", "route"),
    *("cache", "prompt_version", "account", "entity", "history", "samples", "key_column"),
    *("prefix", "embed", "dimensions"),
)


class InputWriter:
    """Call `earlier.match` and `begin`, then `add` for each chunk of jobs, and last `close`."""

    def __init__(self, db: Database, spool: Spool, options: RunOptions) -> None:
        self._db, self._spool, self._options = db, spool, options
        self.earlier = EarlierRows(db, options.run, spool, options.limit)
        self._began_at = 0.0
        self._has_saved = False
        self._last_id = self._rows_saved = 0
        self._holders = sqlite3.connect("", check_same_thread=False)

    def close(self) -> None:
        self.earlier.close()
        self._holders.close()

    def begin(self) -> None:
        """Call this once the rows have their last requests, and before any is submitted."""
        self._began_at = self._db.now()
        self._last_id = run_rows.last_id(self._db, self._options.run)
        if self._spool.packed:
            self._holders.execute("CREATE TABLE jobs (text BLOB PRIMARY KEY, number, live_key)")
            for job in self._spool.packed:
                own = (job.number, self._live_key(job))
                held = ((digest(text), *own) for text in job.request.texts)
                self._holders.executemany("REPLACE INTO jobs VALUES (?, ?, ?)", held)

    def add(self, jobs: list[Row]) -> None:
        """Store the rows of these jobs, which were just submitted. It is safe to try again."""
        if not self._spool.packed:
            self._save([self._stored(row, self._live_key(row)) for row in jobs])
            return
        while rows := self._packed_rows(jobs[-1]):
            self._save(rows)
            self._rows_saved += len(rows)

    def _packed_rows(self, last_job: Row) -> list[StoredRow]:
        """Return the next rows to embed, as far as the jobs up to this one hold their texts."""
        found = []
        for row in next(self._spool.chunks(after=self._rows_saved), []):
            query, text = "SELECT number, live_key FROM jobs WHERE text = ?", row.request.texts[0]
            holder = self._holders.execute(query, [digest(text)]).fetchone()
            if holder is None:  # An empty text is in no job. It is erased along with this one.
                found.append(self._stored(row, self._live_key(last_job))._replace(state="failed"))
            elif holder[0] <= last_job.number:
                found.append(self._stored(row, holder[1]))
            else:
                break
        return found

    def _save(self, rows: list[StoredRow]) -> None:
        db, times = self._db, (self._began_at, self._db.now())
        with db.transaction(bulk=True, may_pause=True) as connection:
            if not self._has_saved:
                run_rows.remove(connection, self._options.run, self.earlier.dropped_ids())
            run_rows.save(connection, self._run, rows, times)
        self._has_saved = True

    def _stored(self, row: Row, live_key: str) -> StoredRow:
        """Return the row as it is stored.

        It takes its position from the input, unless earlier rows stay in the run. Then a row that
        was there before keeps its position, and a new one goes at the end.
        """
        match, new_id = self.earlier.of(row), self._last_id + row.number
        position = (match.position if match else new_id) if self.earlier.staying else row.number
        return StoredRow(
            match.id if match else new_id, position, live_key, self.earlier.contents.of(row)
        )

    def _live_key(self, job: Row) -> str:
        return name_within(job.request.account, self._options.run, job.request.key or "")

    @cached_property
    def _run(self) -> StoredRun:
        earlier, layout, recipes = self.earlier, self._spool.layout, [self._recipe()]
        columns = earlier.contents.columns
        if earlier.run and earlier.staying:
            columns = list(dict.fromkeys([*earlier.run.description.columns, *columns]))
        if earlier.run and (earlier.staying or self._options.only_failed):
            before = earlier.run.description.recipes
            recipes = before if recipes[0] == before[-1] else before + recipes
        description = Description(
            columns=columns,
            request_fields=sorted(layout.request_fields),
            shows_request=layout.shows_request,
            delimiter=layout.delimiter,
            prefix=layout.prefix,
            recipes=recipes,
        )
        return StoredRun(self._options.run, len(self._spool) + earlier.staying, description)

    def _recipe(self) -> Recipe:
        options, prompt = self._options, self._options.prompt
        given = {name: getattr(options, name) for name in RECIPE_OPTIONS}
        given |= as_json({"schema": read_schema(options.schema), "fallback": options.fallback})
        given |= {
            "attach": options.attach or None,
            "prompt": prompt if isinstance(prompt, str) else None,
            "template": options.template and options.template.name,
            "system_template": options.system_template and options.system_template.name,
        }
        return Recipe(
            options={name: to_stored(each) for name, each in given.items() if each is not None},
            templates=self._spool.templates,
            function=_source_of(prompt) if callable(prompt) else None,
            used=sorted(self._spool.used),
            takes_whole_rows=self._spool.takes_whole_rows,
        )


def _source_of(function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", "the function")
    try:
        return _lambda_source(function) if name == "<lambda>" else inspect.getsource(function)
    except (OSError, TypeError, ValueError, SyntaxError):  # As when it was typed at a prompt.
        return f"# The source of {name} is not known.\n"


def _lambda_source(function: Callable[..., Any]) -> str:
    """Return a lambda alone. `inspect` gives its whole line, which may hold rows or a key."""
    source = "".join(inspect.findsource(function)[0])
    lambdas = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Lambda))
    [only] = (node for node in lambdas if node.lineno == function.__code__.co_firstlineno)
    return f"{ast.get_source_segment(source, only)}\n"
