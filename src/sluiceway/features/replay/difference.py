"""How two requests differ, for a person to read."""

import difflib
import json
from itertools import islice

from sluiceway.requests.kinds import kind_of
from sluiceway.schemas import Request

MAX_LINES = 30
MAX_COMPARED = 500  # Lines from the first difference on. The comparison is quadratic.
CONTEXT = 80


def difference(old: Request, new: Request) -> str:
    return text_difference(_as_lines(old), _as_lines(new))


def text_difference(old: list[str], new: list[str]) -> str:
    start = _common_start(old, new)
    old, new = (lines[start : start + MAX_COMPARED] for lines in (old, new))
    # In a long line, begin near the difference.
    column = max(0, _common_start(old[0], new[0]) - CONTEXT) if old and new else 0
    if column:
        old[0], new[0] = "..." + old[0][column:], "..." + new[0][column:]
    changed = (line for line in difflib.unified_diff(old, new, n=0) if line[0] in "+-")
    return "\n".join(line[: 3 * CONTEXT] for line in islice(changed, 2, 2 + MAX_LINES))


def _common_start(old: list[str] | str, new: list[str] | str) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(old), len(new)))


def _as_lines(request: Request) -> list[str]:
    parts = kind_of(request).canonical(request)
    lines = [f"text {n}: {json.dumps(text)}" for n, text in enumerate(parts.pop("texts", ()))]
    for message in parts.pop("messages", ()):
        is_plain = message.keys() == {"role", "content"} and isinstance(message["content"], str)
        text = message["content"] if is_plain else json.dumps(message, sort_keys=True)
        lines += [f"{message['role']}: {line}" for line in text.split("\n")]
    return lines + [f"{name}: {json.dumps(value, sort_keys=True)}" for name, value in parts.items()]
