"""A request as a chain of prefixes, each named by its hash within its account.

Each turn of a conversation repeats all the turns before it. Cut at the same places, two turns give
the same chain as far as they agree, so what is known of a prefix, its text or its count of tokens,
need be kept only once. The account is part of every name, so accounts share nothing.

Texts are JSON in bytes, because one emoji makes Python keep a string at four bytes a character.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from hashlib import sha256
from itertools import accumulate
from typing import Any, NamedTuple

from pydantic_core import to_json

from sluiceway.schemas import Json

LONG_BYTES = 16_000  # A shorter request is not worth the statements or commands that a chain takes.
STEP_BYTES = 2_000  # Short messages are taken together, until they are worth a row of their own.
# The members that one turn repeats from the last, in any dialect. Each has a chain of its own, so
# that a change of tools does not make the messages new.
REPEATED = ("tools", "functions", "system", "instructions", "messages", "input")

# Agents move these marks for the provider's prompt cache on each turn, so no prefix includes them.
_MARK = re.compile(rb'"(?:cache_control|prompt_cache_breakpoint)":\{[^{}]*\}')
# A reference begins with an escape that our encoder never writes, so users' JSON cannot hold one.
_REFERENCE = r'{"\u0070refix":'

Mark = tuple[int, str]  # Its offset in the text that lacks the marks, and its JSON.


class Prefix(NamedTuple):
    name: str
    parent: str | None  # The name of the prefix that this one extends.
    text: bytes  # What it adds to its parent: one or more items, with commas between.


class Split(NamedTuple):
    """A request's JSON, with a reference in place of each long member, and the members' chains."""

    rest: bytes
    chains: list[list[Prefix]]


def is_long(request: Json) -> bool:
    """Whether a request or a body is worth a chain. It is read no further than is needed."""
    lists = (each if isinstance(each, list) else [each] for each in request.values())
    sizes = (len(to_json(item)) for items in lists for item in items)
    return any(size >= LONG_BYTES for size in accumulate(sizes))


def chain(owner: str, items: Iterable[bytes]) -> list[Prefix]:
    """Return the prefixes of these items, shortest first. All but the last add `STEP_BYTES`."""
    prefixes: list[Prefix] = []
    parent = None
    for text in _in_steps(items):
        hashed = sha256(to_json([owner, parent]))
        hashed.update(text)
        prefixes.append(Prefix(name := hashed.hexdigest()[:32], parent, text))
        parent = name
    return prefixes


def without_marks(items: Iterable[bytes]) -> tuple[list[bytes], list[Mark]]:
    """Take the cache marks out of these items. Offsets count a comma after each item."""
    plain, marks, offset = [], list[Mark](), 0
    for item in items:
        kept, position = [], 0
        for found in _MARK.finditer(item):
            start, end = found.span()
            if start > position and item.startswith(b",", start - 1):
                start -= 1
            elif item.startswith(b",", end):
                end += 1
            kept.append(item[position:start])
            offset, position = offset + start - position, end
            marks.append((offset, item[start:end].decode()))
        plain.append(b"".join([*kept, item[position:]]) if kept else item)
        offset += len(item) - position + 1
    return plain, marks


def split(request: Json, account: str, encode: Callable[[Any], bytes] = to_json) -> Split:
    """Cut a stored request, or a call's body, into its chains and the rest. `join` undoes it."""
    splitter = _Splitter(account, encode)
    return Split(splitter.write_object(request), splitter.chains)


class _Splitter:
    """Writes a request's JSON, and collects the chains that it leaves out.

    As nested functions these methods would form a cycle, which would keep a large request in memory
    until the next full garbage collection.
    """

    def __init__(self, account: str, encode: Callable[[Any], bytes]) -> None:
        self._account, self._encode = account, encode
        self.chains: list[list[Prefix]] = []

    def write_object(self, members: Json) -> bytes:
        written = (to_json(name) + b":" + self._write(name, each) for name, each in members.items())
        return b"{%b}" % b",".join(written)

    def _write(self, name: str, value: Any) -> bytes:
        if name == "params" and isinstance(value, dict):
            return self.write_object(value)
        if name not in REPEATED:
            return self._encode(value)
        if isinstance(value, list):
            return b"[%b]" % self._write_items([self._encode(item) for item in value])
        return self._write_items([self._encode(value)])

    def _write_items(self, items: list[bytes]) -> bytes:
        if sum(map(len, items)) < STEP_BYTES:
            return b",".join(items)
        plain, marks = without_marks(items)
        self.chains.append(prefixes := chain(self._account, plain))
        name = prefixes[-1].name.encode()
        return b'%b"%b","marks":%b}' % (_REFERENCE.encode(), name, to_json(marks))


def references(rest: str) -> list[str]:
    """The names of the prefixes that `join` needs, not counting their ancestors."""
    return [reference["prefix"] for reference, _ in _cut(rest)[1]]


def join(rest: str, prefixes: Mapping[str, Prefix]) -> bytes:
    """Return the whole JSON, exactly. `prefixes` has those referred to, and their ancestors."""
    start, parts = _cut(rest)
    whole = [start.encode()]
    for reference, following in parts:
        text, position = _text_of(reference["prefix"], prefixes), 0
        for offset, mark in reference["marks"]:
            whole += [text[position:offset], mark.encode()]
            position = offset
        whole += [text[position:], following.encode()]
    return b"".join(whole)


def _in_steps(items: Iterable[bytes]) -> Iterator[bytes]:
    taken, size = [], 0
    for item in items:
        taken.append(item)
        if (size := size + len(item)) >= STEP_BYTES:
            yield b",".join(taken)
            taken, size = [], 0
    if taken:
        yield b",".join(taken)


def _cut(rest: str) -> tuple[str, list[tuple[Json, str]]]:
    """Return the text before the first reference, and each reference with the text after it."""
    start, *others = rest.split(_REFERENCE)
    parts = []
    for text in (_REFERENCE + each for each in others):
        reference, end = json.JSONDecoder().raw_decode(text)
        parts.append((reference, text[end:]))
    return start, parts


def _text_of(name: str | None, prefixes: Mapping[str, Prefix]) -> bytes:
    texts = []
    while name:
        _, name, text = prefixes[name]
        texts.append(text)
    return b",".join(reversed(texts))
