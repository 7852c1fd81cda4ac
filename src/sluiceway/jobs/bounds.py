"""How large and how deep a request may be."""

import math
from typing import Any

from sluiceway.errors import InvalidRequest

MAX_REQUEST_BYTES = 20_000_000
MAX_METADATA_BYTES = 16_384
MAX_DEPTH = 64


def check_json(field: str, value: Any, max_bytes: int) -> int:
    """Refuse what is not plain JSON within bounds, and return the bytes that are left.

    This counts down as it walks, so a huge or circular value is refused without being copied.
    """
    left = max_bytes

    def walk(node: Any, depth: int) -> None:
        nonlocal left
        left -= 2
        if isinstance(node, str):
            left -= len(node) if node.isascii() or len(node) > left else _utf8_size(field, node)
        elif isinstance(node, dict | list | tuple):
            if depth >= MAX_DEPTH:
                raise InvalidRequest(f"{field}: nested more than {MAX_DEPTH} levels deep")
            if isinstance(node, dict):
                for key, child in node.items():
                    if not isinstance(key, str):
                        raise InvalidRequest(f"{field}: keys must be text")
                    walk(key, depth)
                    walk(child, depth + 1)
            else:
                for child in node:
                    walk(child, depth + 1)
        elif isinstance(node, float) and not math.isfinite(node):
            raise InvalidRequest(f"{field}: JSON has no {node}")
        elif not (node is None or isinstance(node, int | float)):
            raise InvalidRequest(f"{field}: a {type(node).__name__} is not JSON; convert it first")
        if left < 0:
            limit = "16 KB" if max_bytes == MAX_METADATA_BYTES else "20 MB for a request"
            raise InvalidRequest(f"{field}: over the limit of {limit}")

    walk(value, 0)
    return left


def _utf8_size(field: str, text: str) -> int:
    try:
        return len(text.encode())
    except UnicodeEncodeError:
        raise InvalidRequest(
            f"{field}: holds half of a surrogate pair, which is not text"
        ) from None
