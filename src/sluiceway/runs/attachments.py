"""Attaching images and PDFs to a request, from their bytes or their paths.

Only the runner reads a path, in the user's own process, and only from a column that `attach` names.
The request then holds the file's content. So an edited file makes another request, and no worker
or server ever opens a path.
"""

import base64
import io
import os
import re
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sluiceway.errors import InvalidRequest
from sluiceway.requests.bounds import check_bounds
from sluiceway.runs.cells import is_empty
from sluiceway.schemas import Json, Request

MOST_MEGABYTES = 14  # In base64 a file grows by a third, and a request may have 20 MB.
PDF = "application/pdf"
# How a file of each kind begins. A file's name is not believed, since providers check the content.
OPENINGS = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    PDF: re.compile(rb"(\xef\xbb\xbf)?\s{0,16}%PDF-"),
}
OPENING_BYTES = 24
KINDS = "a PDF or a PNG, JPEG, GIF or WebP image"
ADDRESS = re.compile(r"\w\w+://")
DATA_URL = re.compile(r"data:[^,]{0,200};base64,")
# OpenAI requires a name. The file's own is not sent, since it might give the answer away.
PDF_NAME = "document.pdf"


def media_type(content: bytes) -> str | None:
    """Return the type of an image or a PDF that begins so, and None for any other file."""
    return next((kind for kind, opening in OPENINGS.items() if opening.match(content)), None)


def read_document(path: Path) -> bytes:
    """Read a whole file, or raise `InvalidRequest` with its name if it could not be sent."""
    try:
        found = path.stat()
        if not stat.S_ISREG(found.st_mode):  # Opening a pipe would wait for ever.
            raise InvalidRequest(f"{path} is not a file")
        _check_size(str(path), found.st_size)
        return path.read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InvalidRequest(f"cannot read {str(path)[:200]!r}: {reason}") from None


def with_attachments(request: Request, cells: Json) -> Request:
    """Add the files in these cells to the request's last user message.

    They go after its text, so that the prompt cache can share the text among the rows.
    """
    files = (file for column, cell in cells.items() for file in _files(f"its {column!r}", cell))
    if not (parts := [_part(name, content) for name, content in files]):
        return request
    messages = list(request.messages)
    asked = [at for at, message in enumerate(messages) if message["role"] == "user"]
    if not asked:
        raise InvalidRequest("it has no user message to attach a file to")
    if isinstance(content := messages[asked[-1]]["content"], str):
        content = [{"type": "text", "text": content}]
    messages[asked[-1]] = messages[asked[-1]] | {"content": [*content, *parts]}
    request = request.model_copy(update={"messages": messages})
    check_bounds(request.stored())
    return request


def has_no_file(cell: Any) -> bool:
    if isinstance(cell, Mapping):
        return all(map(has_no_file, cell.values()))
    return all(map(has_no_file, cell)) if isinstance(cell, list | tuple) else is_empty(cell)


def _files(name: str, cell: Any) -> Iterator[tuple[str, bytes]]:
    """Yield the content of each file in a cell, with what an error should call that file."""
    if has_no_file(cell):
        return
    match cell:
        case bytes() | bytearray() | memoryview():
            yield name, bytes(cell)
        case list() | tuple():
            yield from (file for each in cell for file in _files(name, each))
        case {"bytes": content, "path": path}:  # An image or a PDF in a Hugging Face data set.
            yield from _files(name, content or path)
        case str() if found := DATA_URL.match(cell):
            yield name, _from_base64(name, cell[found.end() :])
        case str() if ADDRESS.match(cell.strip()):
            raise InvalidRequest(f"{name} is an address, which is not fetched: download the file")
        case str() | os.PathLike():
            path = Path(os.path.expanduser(cell.strip() if isinstance(cell, str) else cell))  # noqa: PTH111
            yield str(path), read_document(path)
        case _ if hasattr(cell, "getbands"):
            yield name, _from_pillow(name, cell)
        case _:
            raise InvalidRequest(f"{name} must be bytes or a path, not {type(cell).__name__}")


def _part(name: str, content: bytes) -> Json:
    if not (kind := media_type(content)):
        raise InvalidRequest(f"{name} is not {KINDS}")
    _check_size(name, len(content))
    url = f"data:{kind};base64,{base64.b64encode(content).decode()}"
    if kind == PDF:
        return {"type": "file", "file": {"filename": PDF_NAME, "file_data": url}}
    return {"type": "image_url", "image_url": {"url": url}}


def _check_size(name: str, size: int) -> None:
    if size > MOST_MEGABYTES * 1_000_000:
        raise InvalidRequest(f"{name} has {size:,} bytes, and a file may have {MOST_MEGABYTES} MB")


def _from_base64(name: str, text: str) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        raise InvalidRequest(f"{name} is a data URL whose base64 is damaged") from None


def _from_pillow(name: str, image: Any) -> bytes:
    """Save a Pillow image. A JPEG stays one, since as a PNG it would be many times as large."""
    file = io.BytesIO()
    try:
        if image.format == "JPEG":
            image.save(file, "JPEG", quality="keep", exif=image.getexif())
        else:
            image.save(file, "PNG")
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"{name} is an image that cannot be saved: {error}") from None
    return file.getvalue()
