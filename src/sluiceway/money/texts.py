"""Storing each text once: the ledger refers to the long strings that the job's row already has.

A reference is a JSON string in the text's place, so the body stays valid JSON. It begins with an
escape that our encoder never writes, so no text of a user's is taken for a reference.
"""

from collections.abc import Mapping
from hashlib import blake2b

LONG = 100
_REFERENCE = rb"\u005bthe job's text "


def shorten(body: bytes, kept: bytes) -> str:
    """Replace each long string of `body` that `kept` also has with a reference. Both are JSON.

    They are bytes because one emoji makes Python keep a whole text at four bytes a character.
    """
    return _replace(body, {text: _reference(text) for text in _long_strings(kept)}).decode()


def restore(body: str, kept: str | None) -> str:
    """Undo `shorten`, exactly."""
    if not kept or _REFERENCE.decode() not in body:
        return body
    texts = {_reference(text): text for text in _long_strings(kept.encode())}
    return _replace(body.encode(), texts).decode()


def _reference(text: bytes) -> bytes:
    return _REFERENCE + blake2b(text, digest_size=12).hexdigest().encode() + b"]"


def _long_strings(json: bytes) -> set[bytes]:
    return {text for text in _split(json)[1::2] if len(text) >= LONG}


def _replace(json: bytes, changes: Mapping[bytes, bytes]) -> bytes:
    if not changes:
        return json
    pieces = _split(json)
    pieces[1::2] = [changes.get(text, text) for text in pieces[1::2]]
    return b'"'.join(pieces).replace(b"\1", rb"\"").replace(b"\0", rb"\\")


def _split(json: bytes) -> list[bytes]:
    """Split at the quotes, so that every second piece is the inside of a string.

    Escaped backslashes and quotes are first hidden as two control characters, which JSON lacks.
    """
    return json.replace(rb"\\", b"\0").replace(rb"\"", b"\1").split(b'"')
