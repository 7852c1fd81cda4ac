"""A folder or a glob as a run's input: a row for each file of text, image or PDF."""

import glob
import io
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from sluiceway.config import Settings
from sluiceway.config.file import config_path
from sluiceway.errors import InvalidRequest
from sluiceway.formatting import counted
from sluiceway.runs.attachments import KINDS, OPENING_BYTES, media_type, read_document
from sluiceway.runs.cells import normalized
from sluiceway.runs.objects import Objects
from sluiceway.runs.options import RunOptions
from sluiceway.runs.prompts import LOOKS_BINARY
from sluiceway.runs.rows import Entry, Wanted
from sluiceway.runs.text import lines_of, open_text

WILDCARD = re.compile(r"[*?[]")
SYSTEM_FILES = re.compile(r"\..*|~\$.*|thumbs\.db|desktop\.ini|__macosx|__pycache__", re.IGNORECASE)
# A failed download leaves an empty file or a web page under such a name.
MEDIA_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf")
# Whoever names these means their rows, and many tables have a column that is also called `text`.
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".xlsx", ".parquet")


def names_documents(path: Path) -> bool:
    """Whether this is a folder, a glob, or one image or PDF, which a shell may make of a glob."""
    if path.is_file():
        with path.open("rb") as file:
            return media_type(file.read(OPENING_BYTES)) is not None
    return path.is_dir() or (not path.exists() and bool(WILDCARD.search(str(path))))


class Documents(Objects):
    """Each row has its file's `path` and `name`, and either its `text` or the file attached.

    A file is read only when its row is, so memory holds no more than the list of paths.
    """

    def __init__(
        self,
        place: Path,
        wanted: Wanted,
        settings: Settings,
        options: RunOptions,
        output: Path | None = None,
    ) -> None:
        if place.suffix.lower() in TABLE_SUFFIXES and not names_documents(place):
            raise InvalidRequest(
                f"{place} is a table: read it into a frame, or use `sluiceway run`"
            )
        if not wanted.is_data:
            raise InvalidRequest("documents need a prompt, such as 'Summarise this. {{ text }}'")
        if options.sheet is not None:
            raise InvalidRequest("--sheet is for a workbook, and this is not one")
        own = (output, options.template, options.system_template, options.schema, config_path())
        paths = _paths(
            place, {os.path.realpath(each) for each in own if isinstance(each, str | Path)}
        )
        super().__init__(enumerate(paths, 1), "file", wanted, settings)
        self._options = options
        self._uses_text = callable(options.prompt) or "text" in map(normalized, wanted.variables)
        self._guessed: list[Path] = []  # The files that were taken to be Windows-1252.

    def warnings(self) -> list[str]:
        if not self._guessed:
            return []
        files = counted(len(self._guessed), "file")
        return [f"Not UTF-8, and read as Windows-1252: {files}, the first {self._guessed[0]}."]

    def _entry(self, number: int, item: Any) -> Entry:
        path = Path(item)
        if path.suffix.lower() in TABLE_SUFFIXES:
            raise InvalidRequest(
                f"{path} is a table and not a document: run its rows by themselves"
            )
        content, cells = read_document(path), {"path": str(path), "name": path.name}
        if not media_type(content):
            return super()._entry(number, cells | {"text": self._text(path, content)})
        if self._options.embed:
            raise InvalidRequest(f"{path} is not text, and only text can be embedded")
        return super()._entry(number, cells)._replace(attached={"path": content})

    def _text(self, path: Path, content: bytes) -> str:
        if path.suffix.lower() in MEDIA_SUFFIXES:
            raise InvalidRequest(f"{path} is not {KINDS}, though it is named as one")
        try:
            file = open_text(io.BytesIO(content), self._options.encoding)
            text = "".join(lines_of(file))
        except InvalidRequest as error:
            problem = "" if b"\0" in content else f" ({error})"
            raise InvalidRequest(f"{path} is not text, {KINDS}{problem}") from None
        if LOOKS_BINARY.search(text):
            raise InvalidRequest(f"{path} is not text, {KINDS}")
        if not self._uses_text:
            raise InvalidRequest(f"{path} is text, and the prompt has no {{{{ text }}}} to send it")
        if file.encoding == "cp1252" and not self._options.encoding:
            self._guessed.append(path)
        # Editors differ in how they end lines and files, and neither should count as an edit.
        return text.replace("\r\n", "\n").replace("\r", "\n").rstrip()


def _paths(place: Path, left_out: set[str]) -> list[str]:
    """List the files in the order of their paths, without those that are `left_out`."""
    name = os.path.expanduser(place)  # noqa: PTH111
    matches = [name] if os.path.lexists(name) else _matches(name)
    found = {path for match in matches for path in _files_under(match)}
    if not (paths := sorted(path for path in found if os.path.realpath(path) not in left_out)):
        raise InvalidRequest(
            f"no document was found {'in' if matches else 'at'} {str(place)[:200]}"
        )
    return paths


def _matches(pattern: str) -> list[str]:
    matches = glob.iglob(pattern, recursive=True)  # noqa: PTH207
    return [match for match in matches if not SYSTEM_FILES.fullmatch(Path(match).name)]


def _files_under(path: str, above: Iterable[str] = ()) -> Iterator[str]:
    """Yield a file's own path, or each path in a folder and its subfolders.

    Links are followed, except a link back to one of the folders `above`.
    """
    if not Path(path).is_dir():
        yield str(Path(path))
    elif (folder := os.path.realpath(path)) not in above:
        try:
            children = list(Path(path).iterdir())
        except OSError as error:
            raise InvalidRequest(f"cannot read the folder {path}: {error.strerror}") from None
        for child in children:
            if not SYSTEM_FILES.fullmatch(child.name):
                yield from _files_under(str(child), [*above, folder])
