"""The prompt that a run's options give its rows: a template, as text or a file, or a function."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sluiceway.config import Settings
from sluiceway.errors import InvalidRequest
from sluiceway.requests.templates import Templates
from sluiceway.runs.options import RunOptions
from sluiceway.schemas import Json

INLINE = "<prompt>"  # The name of the template that `prompt` gives as text.


class RunPrompt:
    def __init__(self, options: RunOptions, settings: Settings) -> None:
        if options.prompt is not None and options.template:
            raise InvalidRequest("prompt: give `prompt` or `template`, not both")
        if options.system is not None and options.system_template:
            raise InvalidRequest("system: give `system` or `system_template`, not both")
        self._options = options
        self.is_given = options.prompt is not None or options.template is not None
        self.read_by_function: set[str] = set()  # The columns that it has looked at, in any row.
        self.takes_whole_rows = False  # Whether the function has looked at all of a row at once.

        given = {"template": options.template, "system_template": options.system_template}
        files = {field: _find(path, settings) for field, path in given.items() if path}
        if len({path.name for path in files.values()}) < len(set(files.values())):
            raise InvalidRequest("system_template: give its file another name than the template's")
        self.fields = {field: path.name for field, path in files.items()}  # For each request.
        texts = {INLINE: options.prompt} if isinstance(options.prompt, str) else {}
        if texts:
            self.fields["template"] = INLINE
        folders = [*(path.parent for path in files.values()), *settings.templates]
        self.templates = Templates(folders, texts)

    def columns(self) -> set[str]:
        """Return the templates' variables that each row has to supply."""
        names = self.fields.values() if self.is_given else ()
        variables = {variable for name in names for variable in self.templates.variables(name)}
        return variables - set(self._options.variables or ())

    def sources(self) -> dict[str, str]:
        """Return the text of every template that is used, by its name."""
        found = (self.templates.sources(name) for name in self.fields.values())
        return {name: text for sources in found for name, text in sources.items()}

    def call(self, function: Callable[[Json], Any], record: Json, line: int) -> Json:
        """Call the prompt's function with a row's cells, and return the request field it makes."""
        row = WatchedRow(record)
        try:
            prompt = function(row)
        except Exception as error:
            error.add_note(f"The prompt's function raised this for row {line}. Nothing was sent.")
            raise
        self.read_by_function |= row.read
        self.takes_whole_rows |= row.is_taken_whole
        if not isinstance(prompt, str | list | tuple):
            kind = type(prompt).__name__
            raise InvalidRequest(f"prompt: its function must return text or messages, not {kind}")
        return {"prompt" if isinstance(prompt, str) else "messages": prompt}


def _reads_all(method: Callable[..., Any]) -> Any:
    def watched(row: "WatchedRow") -> Any:
        row.read.update(dict.keys(row))
        row.is_taken_whole = True
        return method(row)

    return watched


def _reads_one(method: Callable[..., Any]) -> Any:
    def watched(row: "WatchedRow", column: str, *default: Any) -> Any:
        row.read.add(str(column))
        return method(row, column, *default)

    return watched


class WatchedRow(dict[str, Any]):
    """A row's cells, as a dict that notes which of them are read.

    Only an edit in those columns counts for `only_failed`, and only they are exported. A function
    that takes the row whole, as in `text.format(**row)`, does not show which cells it uses. Then
    an edit in any column counts, and none is exported.
    """

    def __init__(self, record: Json) -> None:
        super().__init__(record)
        self.read: set[str] = set()
        self.is_taken_whole = False

    __getitem__ = _reads_one(dict.__getitem__)
    __contains__ = _reads_one(dict.__contains__)
    get = _reads_one(dict.get)
    pop = _reads_one(dict.pop)
    setdefault = _reads_one(dict.setdefault)
    __iter__ = _reads_all(dict.__iter__)
    __repr__ = _reads_all(dict.__repr__)
    keys = _reads_all(dict.keys)
    items = _reads_all(dict.items)
    values = _reads_all(dict.values)


def _find(template: Path, settings: Settings) -> Path:
    with suppress(OSError):  # A prompt's text may be too long for a file's name.
        for path in (template, *(folder / template for folder in settings.templates)):
            if path.is_file():
                return path
    advice = ". A template as text goes in `prompt`" if "{{" in str(template) else ""
    raise InvalidRequest(f"The template {str(template)[:200]} is not a file{advice}")
