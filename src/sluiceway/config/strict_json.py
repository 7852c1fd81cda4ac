"""JSON that a person wrote, where a repeated key is a mistake and not an override."""

import json
from collections import Counter
from typing import Any


def parse_json(text: str) -> Any:
    """Raises `ValueError`, of which `json.JSONDecodeError` is one."""
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"{repeated!r} is given twice in one object")
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)
