"""Storing each text once: the ledger refers to the long strings that the job's row already has.

A reference is a JSON string in the text's place, so the body stays valid JSON. It begins with an
escape that our encoder never writes, so no text of a user's is taken for a reference.
"""

from collections.abc import Mapping
from hashlib import blake2b

LONG = 100
_REFERENCE = r"\u005bthe job's text "


def shorten(body: str, kept: str) -> str:
    """Replace each long string of `body` that `kept` also has with a reference. Both are JSON."""
    return _replace(body, {text: _reference(text) for text in _long_strings(kept)})


def restore(body: str, kept: str | None) -> str:
    """Undo `shorten`, exactly."""
    if not kept or _REFERENCE not in body:
        return body
    return _replace(body, {_reference(text): text for text in _long_strings(kept)})


def _reference(text: str) -> str:
    return f"{_REFERENCE}{blake2b(text.encode(), digest_size=12).hexdigest()}]"


def _long_strings(json: str) -> set[str]:
    return {text for text in _split(json)[1::2] if len(text) >= LONG}


def _replace(json: str, changes: Mapping[str, str]) -> str:
    if not changes:
        return json
    pieces = _split(json)
    pieces[1::2] = [changes.get(text, text) for text in pieces[1::2]]
    return '"'.join(pieces).replace("\1", r"\"").replace("\0", r"\\")


def _split(json: str) -> list[str]:
    """Split at the quotes, so that every second piece is the inside of a string.

    Escaped backslashes and quotes are first hidden as two control characters, which JSON lacks.
    """
    return json.replace(r"\\", "\0").replace(r"\"", "\1").split('"')
