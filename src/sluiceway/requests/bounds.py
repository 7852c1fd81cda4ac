"""How large and how deep a request may be."""

import math
from collections.abc import Mapping
from typing import Any

from sluiceway.errors import InvalidRequest

MAX_REQUEST_BYTES = 20_000_000
MAX_METADATA_BYTES = 16_384
MAX_SCHEMA_BYTES = 256_000
# Each value costs a worker's event loop some time, however small it is, and a list or dict more.
MAX_VALUES = 1_000_000
MAX_CONTAINERS = 100_000
MAX_DEPTH = 64
MAX_INTEGER_BITS = 4096  # Python refuses to write out a number that is much longer.
CONTAINERS = (dict, list, tuple)


def check_bounds(fields: Mapping[str, Any]) -> None:
    """Refuse what is not plain JSON within the limits."""
    if "metadata" in fields:
        _Walk(MAX_METADATA_BYTES, "16 KB").field("metadata", fields["metadata"])
    if "schema" in fields:
        _Walk(MAX_SCHEMA_BYTES, "256 KB").field("schema", fields["schema"])
    walk = _Walk(MAX_REQUEST_BYTES, "20 MB for a request")
    for name, value in fields.items():
        walk.field(name, value)


class _Walk:
    """Measures a value without copying it, and stops as soon as it is too large or too deep."""

    def __init__(self, max_bytes: int, limit: str) -> None:
        self._left, self._limit = max_bytes, limit
        self._values = self._containers = 0

    def field(self, name: str, value: Any) -> None:
        self._field = name
        self._visit(value, 0)

    def _visit(self, node: Any, depth: int) -> None:
        if isinstance(node, str) and node.isascii():
            self._left -= 2 + len(node)
        elif not isinstance(node, CONTAINERS):
            self._left -= _scalar_size(self._field, node, self._left)
        elif depth >= MAX_DEPTH:
            raise InvalidRequest(f"{self._field}: nested more than {MAX_DEPTH} levels deep")
        else:
            self._enter(node, depth)
        if self._left < 0:
            raise InvalidRequest(f"{self._field}: over the limit of {self._limit}")

    def _enter(self, node: Any, depth: int) -> None:
        # These counts also stop the walk of a small value that names one part millions of times.
        self._values += len(node) * (2 if isinstance(node, dict) else 1)  # A key is a value too.
        self._containers += 1
        if self._values > MAX_VALUES or self._containers > MAX_CONTAINERS:
            limit = f"{MAX_VALUES:,} values or {MAX_CONTAINERS:,} lists and objects"
            raise InvalidRequest(f"{self._field}: over the limit of {limit} for a request")
        self._left -= 2 + len(node)
        for child in node:
            if isinstance(node, dict):
                if not isinstance(child, str):
                    raise InvalidRequest(f"{self._field}: keys must be text")
                self._visit(node[child], depth + 1)
            self._visit(child, depth + 1)


def _scalar_size(field: str, value: Any, left: int) -> int:
    match value:
        case str() if len(value) > left:
            return 2 + len(value)
        case str():
            return 2 + _utf8_size(field, value)
        case float() if not math.isfinite(value):
            raise InvalidRequest(f"{field}: JSON has no {value}")
        case int() if value.bit_length() > MAX_INTEGER_BITS:
            raise InvalidRequest(f"{field}: holds a number that is too long; send it as text")
        case int() | float() | None:
            return len(str(value))
    raise InvalidRequest(f"{field}: a {type(value).__name__} is not JSON; convert it first")


def _utf8_size(field: str, text: str) -> int:
    try:
        return len(text.encode())
    except UnicodeEncodeError:
        raise InvalidRequest(
            f"{field}: holds half of a surrogate pair, which is not text"
        ) from None
