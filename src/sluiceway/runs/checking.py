"""Checking every row of an input before any is submitted, and reporting all faults at once."""

import sqlite3
from collections import Counter
from collections.abc import Iterator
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
from sluiceway.runs.attachments import has_no_file, with_attachments
from sluiceway.runs.cells import is_empty
from sluiceway.runs.documents import Documents
from sluiceway.runs.options import REQUEST_FIELDS, RunOptions
from sluiceway.runs.prompts import require_text
from sluiceway.runs.rows import BadLine, Entry, Layout, Source, Spool, Wanted
from sluiceway.runs.run_prompt import RunPrompt
from sluiceway.runs.stored_cells import own_fields_hash
from sluiceway.runs.text import UnreadableLine
from sluiceway.schemas import Json, Request

MOST_BAD_LINES = 20
MOST_LINES_NAMED = 10
BLOCK_ENTRIES, BLOCK_BYTES = 64, 250_000
A_GOOD_TEXT = "A row with nothing wrong."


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
                "schema": read_schema(options.schema),
            }
        )
        self._good_route: object = None  # The last that was checked, as most rows share it.
        self._check_options()
        options.deadline_at(settings.budget.timezone)
        is_data = bool(options.embed) or self._prompt.is_given
        variables = {options.embed} if options.embed else self._prompt.columns()
        self.wanted = Wanted(variables, options.key_column, is_data, options.attach)
        self._defaults |= self._prompt.fields

    def check(self, source: Source) -> Spool:
        """Return every row, or raise one `InvalidRequest` for all bad lines. Close the result."""
        if not (has_files := bool(self.wanted.attach) or isinstance(source, Documents)):
            self._require_a_column()
        source.layout.has_samples = self._options.samples is not None
        source.layout.prefix = self._options.prefix or ""
        source.layout.embeds = bool(self._options.embed)
        with ExitStack() as on_failure:
            spool = on_failure.enter_context(Spool(source.layout))
            try:
                gaps = self._fill(spool, source, 1 if has_files else BLOCK_ENTRIES)
            except sqlite3.OperationalError as error:
                raise InvalidRequest(f"its rows cannot be kept under TMPDIR: {error}") from None
            if not spool:
                has_header = bool(source.layout.columns)
                raise InvalidRequest("it has a header and no rows" if has_header else "it is empty")
            if gaps.rows != self._options.limit:  # Else a later row may have a value.
                gaps.refuse_empty_columns(source.layout)
            spool.warnings += [*source.warnings(), *gaps.warnings(source.layout)]
            spool.used = {
                *self.wanted.variables,
                *self.wanted.attach,
                *self._prompt.read_by_function,
            }
            spool.takes_whole_rows = self._prompt.takes_whole_rows
            spool.templates = self._prompt.sources()
            on_failure.pop_all()
        return spool

    def _check_options(self) -> None:
        options, text = self._options, A_GOOD_TEXT
        if options.embed and (self._prompt.is_given or options.attach or options.samples):
            others = "--prompt, --template, --attach or --samples"
            raise InvalidRequest(f"--embed does not go with {others}")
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

    def _fill(self, spool: Spool, source: Source, largest_block: int) -> "Gaps":
        """Check and spool the entries, several at a time while they are small.

        Doing each step for a block of entries is a third faster than doing all steps for each
        entry, since one step's code fits in the processor's caches.
        """
        bad: list[BadLine] = []
        gaps, size = Gaps(), 1
        entries = islice(_readable(source), self._options.limit)
        while len(bad) <= MOST_BAD_LINES and (block := list(islice(entries, size))):
            bytes_before = spool.bytes_added
            bad += (each for each in block if isinstance(each, BadLine))
            bad += self._add(spool, [each for each in block if isinstance(each, Entry)], gaps)
            is_small = 0 < spool.bytes_added - bytes_before < BLOCK_BYTES
            size = min(2 * size, largest_block) if is_small else 1
        if bad:
            raise InvalidRequest(_report(sorted(bad), source.layout.unit))
        return gaps

    def _add(self, spool: Spool, entries: list[Entry], gaps: "Gaps") -> Iterator[BadLine]:
        """Add the good entries to the spool, and yield what is wrong with the others."""
        good = []
        for entry in entries:
            if self.wanted.variables or self.wanted.attach:
                gaps.count(entry, self.wanted)
            try:
                good.append((entry, self._entry_request(entry, spool.layout)))
            except InvalidRequest as error:
                yield BadLine(entry.line, str(error))
        hashes = ["" if self.wanted.is_data else own_fields_hash(each.fields) for each, _ in good]
        for (entry, request), own in zip(good, hashes, strict=True):
            try:
                spool.add(entry, request, self._options.samples or 1, own)
            except InvalidRequest as error:
                yield BadLine(entry.line, str(error))

    def _entry_request(self, entry: Entry, layout: Layout) -> Request:
        fields = entry.fields
        if self._options.embed:
            return self._to_embed(fields)
        if callable(function := self._options.prompt):
            fields = fields | self._prompt.call(function, layout.record(entry), entry.line)
        request = self._request(fields)
        return with_attachments(request, entry.attached) if entry.attached else request

    def _to_embed(self, fields: Json) -> Request:
        """Return the request for a row's one text. If that is empty, the row fails unsent."""
        [cell] = fields["variables"].values()
        own = {"key": fields.get("key"), "cache": False}
        if is_empty(cell):
            return self._request(own | {"texts": [A_GOOD_TEXT]}).model_copy(update={"texts": [""]})
        return self._request(own | {"texts": [require_text(cell)]})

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
        if (route := (request.route, request.kind, request.replay)) != self._good_route:
            check_route(request, self._settings)
            self._good_route = route
        return request

    def _require_a_column(self) -> None:
        """Refuse a template that would ask the same question for every row."""
        if "template" in self._prompt.fields and not self.wanted.variables:
            template = self._options.template
            what = f"template {template}" if template else "prompt"
            raise InvalidRequest(f"The {what} uses no column: write {{{{ name }}}}")


class Gaps:
    """The rows in which a cell that the prompt uses is empty, as in a sheet's row of totals."""

    def __init__(self) -> None:
        self.rows = self._rows_with_gaps = 0
        self._first_lines: list[int] = []
        self._by_column: Counter[str] = Counter()

    def count(self, entry: Entry, wanted: Wanted) -> None:
        self.rows += 1
        empty = {name for name in wanted.variables if is_empty(entry.fields["variables"][name])}
        empty.update(name for name, cell in (entry.attached or {}).items() if has_no_file(cell))
        if empty:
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
        outcome = "left with no vector" if layout.embeds else "sent all the same"
        return [f"{columns} is empty in {counted(count, 'row')}, {outcome}: {where}."]


def _readable(source: Source) -> Iterator[Entry | BadLine]:
    """Yield the source's entries. A line that it cannot read past is the last, as a bad line."""
    try:
        yield from source
    except UnreadableLine as error:
        yield BadLine(error.line, error.problem)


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


def read_schema(given: Any) -> Any:
    """Return the option `schema` as a request takes it, which means reading it if it is a file."""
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
