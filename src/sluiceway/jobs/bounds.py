"""How large and how deep a request may be."""

import math
from typing import Any

from sluiceway.errors import InvalidRequest

MAX_REQUEST_BYTES = 20_000_000
MAX_METADATA_BYTES = 16_384
MAX_DEPTH = 64
MAX_INTEGER_BITS = 4096  # Python refuses to write out a number that is much longer.
WORTH_REMEMBERING = 256  # Bytes.


def check_json(field: str, value: Any, max_bytes: int) -> int:
    """Refuse what is not plain JSON within bounds, and return the bytes that are left.

    This counts down as it walks, so a huge or circular value is refused without being copied.
    """
    left = max_bytes
    # A small value can name one part millions of times over, so each is walked only once.
    sizes: dict[tuple[int, int], int] = {}

    def spend(size: int) -> None:
        nonlocal left
        if (left := left - size) < 0:
            limit = "16 KB" if max_bytes == MAX_METADATA_BYTES else "20 MB for a request"
            raise InvalidRequest(f"{field}: over the limit of {limit}")

    def walk(node: Any, depth: int) -> None:
        if not isinstance(node, dict | list | tuple):
            spend(_scalar_size(field, node, left))
        elif depth >= MAX_DEPTH:
            raise InvalidRequest(f"{field}: nested more than {MAX_DEPTH} levels deep")
        elif known := sizes.get((id(node), depth)):
            spend(known)
        else:
            before = left
            spend(2 + len(node))
            for child in node:
                if isinstance(node, dict):
                    if not isinstance(child, str):
                        raise InvalidRequest(f"{field}: keys must be text")
                    walk(node[child], depth + 1)
                walk(child, depth + 1)
            if before - left >= WORTH_REMEMBERING:
                sizes[id(node), depth] = before - left

    walk(value, 0)
    return left


def _scalar_size(field: str, value: Any, left: int) -> int:
    match value:
        case str() if value.isascii() or len(value) > left:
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
