"""Checking every row of an input before any is submitted, and reporting all faults at once."""

import sqlite3
from collections import Counter
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

from sluiceway.config import Settings
from sluiceway.config.strict_json import parse_json
from sluiceway.config.text import decode
from sluiceway.errors import InvalidRequest
from sluiceway.formatting import counted
from sluiceway.requests.build import build_request, check_route
from sluiceway.runs.cells import is_empty
from sluiceway.runs.options import REQUEST_FIELDS, RunOptions
from sluiceway.runs.prompts import require_text
from sluiceway.runs.rows import BadLine, Entry, Layout, Source, Spool, Wanted
from sluiceway.runs.run_prompt import RunPrompt
from sluiceway.runs.stored_cells import own_fields_hash
from sluiceway.runs.text import UnreadableLine
from sluiceway.schemas import Json, Request

MOST_BAD_LINES = 20
MOST_LINES_NAMED = 10


class Checker:
    """Turns entries into requests. It checks the options first, so no line is blamed for them."""

    def __init__(self, settings: Settings, options: RunOptions) -> None:
        self._settings, self._options = settings, options
        self._prompt = RunPrompt(options, settings)
        self._defaults = _given(
            {
                **{name: getattr(options, name) for name in REQUEST_FIELDS},
                "run": options.run,
                "priority": options.priority or "low",
                "replay": options.replay or settings.replay,
                "batch": options.batch or None,
                "schema": _schema(options.schema),
            }
        )
        self._check_options()
        options.deadline_at(settings.budget.timezone)
        is_data = bool(options.embed) or self._prompt.is_given
        self.wanted = Wanted(self._columns(), options.key_column, is_data)
        self._defaults |= self._prompt.fields

    def check(self, source: Source) -> Spool:
        """Return every row, or raise one `InvalidRequest` for all bad lines. Close the result."""
        source.layout.has_samples = self._options.samples is not None
        source.layout.prefix = self._options.prefix or ""
        source.layout.embeds = bool(self._options.embed)
        with ExitStack() as on_failure:
            spool = on_failure.enter_context(Spool(source.layout))
            try:
                gaps = self._fill(spool, source)
            except sqlite3.OperationalError as error:
                raise InvalidRequest(f"its rows cannot be kept under TMPDIR: {error}") from None
            if not spool:
                has_header = bool(source.layout.columns)
                raise InvalidRequest("it has a header and no rows" if has_header else "it is empty")
            if gaps.rows != self._options.limit:  # Else a later row may have a value.
                gaps.refuse_empty_columns(source.layout)
            spool.warnings += [*source.warnings(), *gaps.warnings(source.layout)]
            spool.used = self.wanted.variables | self._prompt.read_by_function
            spool.templates = self._prompt.sources()
            on_failure.pop_all()
        return spool

    def _check_options(self) -> None:
        options, text = self._options, "A row with nothing wrong."
        if options.embed and (self._prompt.is_given or options.samples):
            raise InvalidRequest("--embed does not go with --prompt, --template or --samples")
        if options.embed:
            self._request({"texts": [text]})
            return
        try:
            self._request({"prompt": text})
        except InvalidRequest as error:
            try:  # The rows may all be batch lines for embeddings.
                self._request({"texts": [text]})
            except InvalidRequest:
                raise error from None

    def _fill(self, spool: Spool, source: Source) -> "Gaps":
        bad: list[BadLine] = []
        gaps = Gaps()
        try:
            for entry in islice(source, self._options.limit):
                if isinstance(entry, Entry) and self.wanted.variables:
                    gaps.count(entry)
                if problem := entry if isinstance(entry, BadLine) else self._add(spool, entry):
                    bad.append(problem)
                if len(bad) > MOST_BAD_LINES:
                    break
        except UnreadableLine as error:
            bad.append(BadLine(error.line, error.problem))
        if bad:
            raise InvalidRequest(_report(bad, source.layout.unit))
        return gaps

    def _add(self, spool: Spool, entry: Entry) -> BadLine | None:
        try:
            fields = _to_embed(entry.fields) if self._options.embed else entry.fields
            if callable(function := self._options.prompt):
                fields = fields | self._prompt.call(
                    function, spool.layout.record(entry), entry.line
                )
            request = self._request(fields)
            own = "" if self.wanted.is_data else own_fields_hash(fields)
            spool.add(entry, request, self._options.samples or 1, own)
        except InvalidRequest as error:
            return BadLine(entry.line, str(error))
        return None

    def _request(self, own: Json) -> Request:
        fields = self._defaults | _given(own)
        for name in _set_another_way(own):
            fields[name] = own.get(name)
        for name in ("params", "metadata"):
            if name in self._defaults:
                fields[name] = _merged(self._defaults[name], fields[name])
        if self._options.variables and (fields.get("template") or fields.get("system_template")):
            fields["variables"] = _merged(self._options.variables, own.get("variables") or {})
        if isinstance(cap := fields.get("max_tokens"), float) and cap.is_integer():
            fields["max_tokens"] = int(cap)  # pandas writes 100.0 in a column that has gaps.
        if self._options.samples:
            fields["cache"] = False
        request = build_request(fields, self._prompt.templates)
        if request.run != self._options.run:
            raise InvalidRequest("run: a file is one run, named with --run")
        check_route(request, self._settings)
        return request

    def _columns(self) -> set[str]:
        """Return the columns that every row needs for its prompt, or for its text to embed."""
        options, columns = self._options, self._prompt.columns()
        if "template" in self._prompt.fields and not columns:
            what = f"template {options.template}" if options.template else "prompt"
            raise InvalidRequest(f"The {what} uses no column: write {{{{ name }}}}")
        return {options.embed} if options.embed else columns


class Gaps:
    """The rows in which a cell that the prompt uses is empty, as in a sheet's row of totals."""

    def __init__(self) -> None:
        self.rows = self._rows_with_gaps = 0
        self._first_lines: list[int] = []
        self._by_column: Counter[str] = Counter()

    def count(self, entry: Entry) -> None:
        self.rows += 1
        if empty := [name for name, cell in entry.fields["variables"].items() if is_empty(cell)]:
            self._by_column.update(empty)
            self._rows_with_gaps += 1
            if len(self._first_lines) < MOST_LINES_NAMED:
                self._first_lines.append(entry.line)

    def refuse_empty_columns(self, layout: Layout) -> None:
        if empty := sorted(name for name, gaps in self._by_column.items() if gaps == self.rows):
            found = ", ".join(repr(name[:40]) for name in layout.columns[:20])
            raise InvalidRequest(
                f"the column {empty[0]!r}, which the prompt uses, is empty or missing in every "
                f"row. The columns are: {found}"
            )

    def warnings(self, layout: Layout) -> list[str]:
        if not (count := self._rows_with_gaps):
            return []
        columns = " or ".join(map(repr, sorted(self._by_column)))
        lines = ", ".join(map(str, self._first_lines))
        more = " and others" if count > MOST_LINES_NAMED else ""
        where = f"{layout.unit}{'s' * (count > 1)} {lines}{more}"
        return [f"{columns} is empty in {counted(count, 'row')}, sent all the same: {where}."]


def _to_embed(fields: Json) -> Json:
    [(column, cell)] = fields["variables"].items()
    if is_empty(cell):
        raise InvalidRequest(f"its {column!r} is empty, and an empty text has no vector")
    return {"texts": [require_text(cell)], "key": fields.get("key"), "cache": False}


def _given(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _merged(shared: Json, own: Any) -> Any:
    """Lay a row's own members over the run's. If they are no dict, the request will say so."""
    return shared | own if isinstance(own, dict) else own


def _set_another_way(own: Json) -> list[str]:
    """The fields that a row sets by other means, so that the options must not add them."""
    names = []
    match own:
        case {"system_template": str()} | {"messages": [{"role": "system" | "developer"}, *_]}:
            names += ["system", "system_template"]
        case {"system": str()}:
            names.append("system_template")
    match own:
        case {"params": {"temperature": _}}:
            names.append("temperature")
    return names


def _schema(given: Any) -> Any:
    if not isinstance(given, str | Path):
        return given
    try:
        schema = parse_json(decode(Path(given).read_bytes()))
    except OSError as error:
        raise InvalidRequest(f"Cannot read the schema {given}: {error.strerror}") from None
    except ValueError as error:
        raise InvalidRequest(f"Cannot read the schema {given} as JSON: {error}") from None
    if not isinstance(schema, dict):
        raise InvalidRequest(f"The schema {given} must hold one JSON object")
    return schema


def _report(bad: list[BadLine], unit: str) -> str:
    lines = [f"{unit} {line}: {problem}" for line, problem in bad[:MOST_BAD_LINES]]
    if len(bad) == 1:
        return lines[0]
    count = f"more than {MOST_BAD_LINES}" if len(bad) > MOST_BAD_LINES else len(bad)
    return "\n  ".join([f"{count} {unit}s are bad", *lines])
