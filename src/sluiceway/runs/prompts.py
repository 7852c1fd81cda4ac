"""Turning cells into prompts, without passing off a conversation or an image as text."""

import re
from typing import Any

from sluiceway.config.strict_json import parse_json
from sluiceway.errors import InvalidRequest
from sluiceway.runs.cells import as_text, as_variable

# How a list of messages begins once a program has saved it in a text file, as JSON or as Python.
SAVED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
SAVED_ROLE = re.compile(r"""["']role["']\s*:\s*["'](system|developer|user|assistant)["']""")
# Some binary data is valid UTF-8 by chance: a PDF, or anything with a control character.
LOOKS_BINARY = re.compile(r"^%PDF-|[\x00-\x08\x0e-\x1a]")


class Binary:
    """Stands for bytes or an image. A template can test for it, but fails if it prints it."""

    def __init__(self, column: str) -> None:
        self._column = column

    def __repr__(self) -> str:
        raise InvalidRequest(
            f"its {self._column!r} holds binary data, which cannot be sent as text. "
            "To send an image or a PDF, name its column in `attach` and not in the prompt."
        )


class Messages(list[Any]):
    """Chat messages. A template can loop over them, but fails if it prints the list itself."""

    column: str

    def __repr__(self) -> str:
        raise InvalidRequest(
            f"its {self.column!r} is a list of chat messages. To send it as a conversation, name "
            "the column `messages` and use no template. To quote it, loop over it in a template."
        )


def template_value(column: str, cell: Any) -> Any:
    """Return a cell as a template's variable."""
    if isinstance(cell, str):
        return cell
    return guarded(column, cell if isinstance(cell, bytes) else as_variable(cell))


def guarded(column: str, value: Any) -> Any:
    """Wrap the parts of a value that are not text, so that printing them is refused."""
    value = without_binary(column, value)
    if is_conversation(value):
        value = Messages(value)
        value.column = column
    return value


def require_text(value: Any) -> str:
    """Return a `template_value` as text, or raise `InvalidRequest` if it is not text."""
    repr(value)  # The guards raise here, however deep they are.
    return as_text(value)


def is_conversation(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and len(value) > 0
    return is_list and all(map(_is_message, value))


def prompt_text(column: str, cell: Any) -> str:
    """Return a table's `prompt` or `system` cell, which must hold one plain value."""
    if isinstance(cell, list | tuple | dict):
        raise InvalidRequest(f"{column}: must be text, not {type(cell).__name__}")
    text = cell if isinstance(cell, str) else require_text(template_value(column, cell))
    if SAVED_MESSAGES.match(text) and SAVED_ROLE.search(text) and text.rstrip().endswith("]"):
        raise InvalidRequest(
            f"its {column} looks like a list of chat messages. To send it as a conversation, save "
            "it as JSON in a column named `messages`. To send it as text, use a template."
        )
    return text


def messages_of(cell: Any) -> Any:
    """Return a table's `messages` cell. A format that has no lists holds them as JSON text."""
    if not isinstance(cell, str):
        return _without_nulls(cell)
    try:
        return _without_nulls(parse_json(cell))
    except ValueError as error:
        raise InvalidRequest(f"messages: must be a list, or one in JSON: {error}") from None


def _is_message(value: Any) -> bool:
    has_words = isinstance(value, dict) and ("content" in value or "tool_calls" in value)
    return has_words and "role" in value


def without_binary(column: str, value: Any) -> Any:
    if isinstance(value, bytes | bytearray | memoryview):
        return _decoded(column, bytes(value))
    if getattr(value, "ndim", 0) and hasattr(value, "tolist"):
        value = value.tolist()  # A NumPy array would print with its middle left out.
    elif hasattr(value, "tobytes") and not hasattr(value, "ndim"):  # Such as Pillow's images.
        return Binary(column)
    if type(value) is dict:
        return {name: without_binary(column, each) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(without_binary(column, each) for each in value)
    return value


def _decoded(column: str, data: bytes) -> str | Binary:
    """Return the text that these bytes are. Some programs save Parquet's strings as bytes."""
    try:
        text = data.decode()
    except UnicodeDecodeError:
        return Binary(column)
    return Binary(column) if LOOKS_BINARY.search(text) else text


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object in a column the members of all, and fills the gaps with nulls."""
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    is_array = getattr(value, "ndim", 0) > 0  # pandas holds an inner list as a NumPy array.
    return list(map(_without_nulls, value)) if is_array or isinstance(value, list) else value
