"""Storing each text once: the ledger refers to the long strings that the job's row already has.

A reference is a JSON string in the text's place, so the body stays valid JSON. It begins with an
escape that our encoder never writes, so no text of a user's is taken for a reference.
"""

import json
import re
import secrets
from hashlib import blake2b, sha256
from typing import Any

from pydantic_core import from_json, to_json

from sluiceway.requests import prefixes
from sluiceway.schemas import Json, Request

LONG = 100
_OPENING = r"\u005bthe job's text "
_REFERENCE = re.compile(rf'"{re.escape(_OPENING)}(\w+)\]"')
# The encoder cannot be asked for that escape, so it is given this stand-in, which nobody can guess.
_STAND_IN = secrets.token_hex(16)


def shorten(body: Any, kept: str) -> bytes:
    """Write `body` as JSON, with a reference for each long string that the JSON `kept` has too."""
    return _encode(body, _long_strings(_parse(kept), set()))


def shorten_call(body: Json, request: Request) -> prefixes.Split:
    """Shorten a call's body by its job's texts. What is left of a long one is cut into prefixes.

    That is the frame around the texts, which the conversation's later calls will repeat.
    """
    asked = [request.messages, request.params, request.json_schema, request.texts]
    kept = _long_strings(asked, set())
    if request.kind != "chat" or not prefixes.is_long(body):
        return prefixes.Split(_encode(body, kept), [])
    return prefixes.split(body, request.account, lambda value: _encode(value, kept))


def restore(body: str, kept: str | None) -> str:
    """Undo `shorten`, exactly. Both are JSON."""
    if not kept or not (wanted := set(_REFERENCE.findall(body))):
        return body
    texts = {_name(text): to_json(text) for text in _long_strings(_parse(kept), set())}
    if not wanted <= texts.keys():
        texts |= _by_earlier_names(kept)
    return _REFERENCE.sub(lambda found: texts.get(found[1], b"").decode() or found[0], body)


def _parse(text: str) -> Any:
    try:
        return from_json(text)
    except ValueError:  # It reads fewer levels of nesting than `to_json` writes.
        return json.loads(text)


def _encode(value: Any, kept: set[str]) -> bytes:
    encoded = to_json(_with_stand_ins(value, kept) if kept else value)
    return encoded.replace(_STAND_IN.encode(), _OPENING.encode())


def _with_stand_ins(value: Any, kept: set[str]) -> Any:
    if isinstance(value, str):
        return f"{_STAND_IN}{_name(value)}]" if value in kept else value
    if isinstance(value, dict):
        return {key: _with_stand_ins(member, kept) for key, member in value.items()}
    return [_with_stand_ins(each, kept) for each in value] if isinstance(value, list) else value


def _long_strings(value: Any, found: set[str]) -> set[str]:
    if isinstance(value, str):
        if len(value) >= LONG:
            found.add(value)
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            _long_strings(each, found)
    return found


def _name(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:24]


def _by_earlier_names(kept: str) -> dict[str, bytes]:
    """The strings of this JSON, by the names that rows from release 0.2 give them.

    It hashed a string as it was written, with two control characters for two of the escapes.
    """
    strings = kept.encode().replace(rb"\\", b"\0").replace(rb"\"", b"\1").split(b'"')[1::2]
    return {
        blake2b(each, digest_size=12).hexdigest(): (
            b'"%b"' % each.replace(b"\1", rb"\"").replace(b"\0", rb"\\")
        )
        for each in strings
        if len(each) >= LONG
    }
