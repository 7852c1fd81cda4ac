"""The places at which a prompt can be cut, for finding the prefix that it shares with others.

A provider's prompt cache keeps prefixes, so two prompts are compared cut by cut. Each cut is named
by the hash of all that precedes it, and of the account, so accounts are never compared.

Templates put what is shared and what is not into one string, so a text is also cut inside, always
at the end of a line. A long prompt has too many lines to name them all. Some cuts are therefore
spaced out by a rule that depends only on what precedes them, which gives two prompts the same cuts
as far as they agree. The rest are near the end, where a row or a question usually begins.
"""

from collections import Counter
from collections.abc import Iterator
from hashlib import sha256
from typing import Any, NamedTuple

from pydantic_core import to_json

from sluiceway.calls.call import INSTRUCTING_ROLES
from sluiceway.requests.prefixes import without_marks
from sluiceway.schemas import Json, Request

MIN_BYTES = 3_200  # No vendor caches fewer than 1,024 tokens, which are seldom fewer bytes.
GROWTH = 1.05  # From one spaced cut to the next.
LAST_LINES = 8
FIRST_BLOCKS = 24  # Before the first answer, at most this many blocks each get a cut.
LAST_BLOCKS = 24  # Enough to reach the end of a conversation's previous turn.

_ASKING_ROLES = ("user", *INSTRUCTING_ROLES)  # Only their texts are marked.
TEXT_TYPES = ("text", "input_text")
MARKS = ("cache_control", "prompt_cache_breakpoint")
CACHE_OPTIONS = ("cache_control", "prompt_cache_options", "prompt_cache_retention")
# A vendor writes these ahead of the messages, or drops its entries when they change.
_LEADING = ("tools", "functions", "tool_choice", "instructions", "thinking", "response_format")
_CONTINUATION = bytes(range(0x80, 0xC0))  # UTF-8's continuation bytes.


class Place(NamedTuple):
    """Where a cut is, in terms that survive the translation to a vendor's form."""

    text: str
    occurrence: int  # How many equal texts precede this one.
    offset: int


class Cut(NamedTuple):
    name: bytes
    size: int  # The bytes that precede it.
    place: Place | None  # None at the end of a block that no text follows.

    @property
    def is_inside_text(self) -> bool:
        return bool(self.place and self.place.offset)


class Outline(NamedTuple):
    cuts: list[Cut]  # Shortest first. The last is the end of the prompt.
    scope: str  # The account and route, within which prompts are compared.
    has_marks: bool  # Whether the caller has placed marks or set cache options.
    has_tools: bool
    is_row: bool  # Whether it came as a file's rows do, and not as a conversation's turns.


def outline(request: Request, messages: list[Json]) -> Outline | None:
    """Cut the prompt that these messages make. None if it is too short for any cache."""
    params, scope = request.params, to_json([request.account, request.route]).decode()
    leading = [params[name] for name in _LEADING if name in params]
    (head,), marks = without_marks([to_json([request.json_schema, leading])])
    blocks = list(_blocks([{"role": "system", "content": params.get("system")}, *messages]))
    cutter, has_marks, is_opening = _Cutter(scope, head), bool(marks), True

    for index, (role, block) in enumerate(blocks):
        is_near_end = index >= len(blocks) - LAST_BLOCKS
        text, is_asking = text_of(block), role in _ASKING_ROLES
        place = cutter.place_of(text) if is_asking and text is not None else None
        if is_near_end or cutter.is_due or (place and is_opening and index < FIRST_BLOCKS):
            cutter.cut(place)
        # Only the opening is cut inside, since later turns differ between conversations anyway.
        is_opening &= is_asking
        cutter.begin(role)
        if text is None:
            (plain,), marks = without_marks([to_json(block)])
            cutter.add(plain)
            has_marks |= bool(marks)
            continue
        if place and (is_near_end or is_opening) and "\n" in text:
            cutter.add_text(place)
        else:
            cutter.add(text.encode())
        has_marks |= not block.keys().isdisjoint(MARKS)
    cutter.cut(None)
    has_marks |= any(name in params for name in CACHE_OPTIONS)
    if not cutter.cuts:
        return None
    is_row = (request.is_prompt or request.run) and not (request.history or request.http_digest)
    return Outline(cutter.cuts, scope, has_marks, "tools" in params, bool(is_row))


def text_of(block: Any) -> str | None:
    is_text = isinstance(block, dict) and block.get("type") in TEXT_TYPES
    return text if is_text and isinstance(text := block.get("text"), str) else None


def _blocks(messages: list[Json]) -> Iterator[tuple[Any, Any]]:
    """Yield each part of each message with its role. A string counts as one part of text."""
    for message in messages:
        role, content = message.get("role"), message.get("content") or []
        for part in content if isinstance(content, list) else [{"type": "text", "text": content}]:
            yield role, part
        if rest := {key: message[key] for key in message if key not in ("role", "content", "type")}:
            yield role, rest


class _Cutter:
    """Hashes a prompt piece by piece, and names the cuts on the way."""

    def __init__(self, scope: str, head: bytes) -> None:
        self.cuts: list[Cut] = []
        self._hash = sha256(scope.encode() + head)
        self._size, self._due_at = len(head), MIN_BYTES
        self._texts: Counter[str] = Counter()

    @property
    def is_due(self) -> bool:
        """Whether the next of the spaced cuts goes here."""
        return self._size >= self._due_at

    def cut(self, place: Place | None) -> None:
        if self.is_due:
            self._due_at = round(self._size * GROWTH)
        if self._size >= MIN_BYTES:
            self.cuts.append(Cut(self._hash.digest()[:10], self._size, place))

    def place_of(self, text: str) -> Place:
        self._texts[text] += 1
        return Place(text, self._texts[text] - 1, 0)

    def begin(self, role: Any) -> None:
        self._hash.update(b"\xff" + to_json(role))  # No UTF-8 has that byte.

    def add(self, data: bytes) -> None:
        self._hash.update(data)
        self._size += len(data)

    def add_text(self, start: Place) -> None:
        """Add a text, and cut it at the ends of some of its lines."""
        data, done, offset = start.text.encode(), 0, 0
        end = len(data.rstrip())  # Vendors refuse a block of nothing but white space.
        tail = end
        for _ in range(LAST_LINES):
            tail = max(0, data.rfind(b"\n", 0, tail))
        while True:
            spaced = done + max(0, self._due_at - self._size - 1)
            if not (line_end := data.find(b"\n", max(done, min(spaced, tail)), end) + 1):
                break
            self.add(piece := data[done:line_end])
            done, offset = line_end, offset + len(piece.translate(None, _CONTINUATION))
            self.cut(start._replace(offset=offset))
        self.add(data[done:])
