"""The form in which a row's cells are kept in the database: JSON that remembers their types.

A value that JSON lacks is an object with one member, such as `{"$date": "2030-01-31"}`. Binary
data is replaced by its hash, since an attachment is stored with its job already. What a release
has written in this form must open in every later one.
"""

import hashlib
import json
import math
import re
import reprlib
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from sluiceway.requests.bounds import MAX_DEPTH
from sluiceway.runs.cells import as_text, is_empty
from sluiceway.runs.prompts import Binary, without_binary
from sluiceway.schemas import Json

# A data URL, or chat messages as JSON text with one inside.
_HOLDS_FILE = re.compile(r'data:[^,\s]*;base64,|\s*\[\s*\{.*"data:[^,\s]*;base64,', re.DOTALL)
_BINARY_HASH = re.compile(r'"\$binary": "(\w+)"')
_SORTED = json.JSONEncoder(sort_keys=True, check_circular=False)
_READERS: dict[str, Callable[[Any], Any]] = {
    "$datetime": datetime.fromisoformat,
    "$date": date.fromisoformat,
    "$time": time.fromisoformat,
    "$seconds": lambda seconds: timedelta(seconds=seconds),
    "$decimal": Decimal,
    "$float": float,
    "$binary": lambda _: None,
    "$object": dict,  # The user's own object, which would look like one of the above.
}


def to_stored(value: Any, depth: int = 0) -> Any:
    """Return any value in its stored form. An object of an unknown class becomes its text."""
    if depth > MAX_DEPTH:  # It may well contain itself.
        return reprlib.repr(value)
    match value:
        case str():
            is_file = ";base64," in value and _HOLDS_FILE.match(value)
            return {"$binary": _hash(value.encode(errors="replace"))} if is_file else str(value)
        case None | bool() | int():
            return value
        case float():
            return None if is_empty(value) else _number(value)
        case {"data": str(audio), "format": "wav" | "mp3"}:
            return {"$binary": _hash(audio.encode(errors="replace"))}
        case Mapping():
            members = {str(name): to_stored(each, depth + 1) for name, each in value.items()}
            return {"$object": list(map(list, members.items()))} if _is_tag(members) else members
        case list() | tuple():
            return [to_stored(each, depth + 1) for each in value]
        case _:
            return _tagged(value)


def from_stored(value: Any) -> Any:
    """Return the value that `to_stored` was given, with None in place of binary data."""
    if isinstance(value, list):
        return list(map(from_stored, value))
    if not isinstance(value, dict):
        return value
    if _is_tag(value):
        [(tag, content)] = value.items()
        return _READERS[tag](from_stored(content))
    return {name: from_stored(each) for name, each in value.items()}


def comparable(stored: Any) -> str:
    """Return a stored cell as a prompt would print it, so that 7 and 7.0 and "7" are alike."""
    text = as_text(from_stored(stored))
    is_nested = isinstance(stored, list | dict)
    return text + "".join(_BINARY_HASH.findall(json.dumps(stored))) if is_nested else text


def stored_hash(value: Any) -> str:
    return _hash(_SORTED.encode(to_stored(value)).encode())


def own_fields_hash(fields: Json) -> str:
    """Hash the request fields that a row sets. A higher cap is no edit, and nor is a new key."""
    return stored_hash({n: v for n, v in fields.items() if n not in ("max_tokens", "key")})


def _number(value: float) -> Any:
    return {"$float": str(value)} if math.isinf(value) else float(value)


def _tagged(value: Any) -> Any:
    match value:
        case datetime() | date() | time():
            kind = next(each for each in (datetime, date, time) if isinstance(value, each))
            text = value.isoformat()
            return None if text == "NaT" else {f"${kind.__name__}": text}
        case timedelta():
            return {"$seconds": value.total_seconds()}
        case Decimal():
            return {"$decimal": str(value)}
        case Binary():
            return {"$binary": ""}
        case bytes() | bytearray() | memoryview():
            text = without_binary("", value)
            return to_stored(text) if isinstance(text, str) else {"$binary": _hash(value)}
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers.
        return to_stored(value.tolist())
    if hasattr(value, "tobytes"):  # Pillow's images.
        return {"$binary": _hash(value.tobytes())}
    return str(value)


def _is_tag(members: Json) -> bool:
    return len(members) == 1 and next(iter(members)) in _READERS


def _hash(data: bytes | bytearray | memoryview) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()
