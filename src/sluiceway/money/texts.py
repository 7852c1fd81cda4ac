"""Storing each text once: the ledger refers to the long strings that the job's row already has.

A reference is a JSON string in the text's place, so the body stays valid JSON. It begins with an
escape that our encoder never writes, so no text of a user's is taken for a reference.
"""

from collections.abc import Mapping
from hashlib import blake2b

from pydantic_core import from_json, to_json

from sluiceway.requests import prefixes
from sluiceway.schemas import Request

LONG = 100
_REFERENCE = rb"\u005bthe job's text "


def shorten(body: bytes, kept: bytes) -> str:
    """Replace each long string of `body` that `kept` also has with a reference. Both are JSON.

    They are bytes because one emoji makes Python keep a whole text at four bytes a character.
    """
    return _replace(body, _references(kept)).decode()


def shorten_call(body: bytes, request: Request) -> prefixes.Split:
    """Shorten a call's body by its job's texts. What is left of a long one is cut into prefixes.

    That is the frame around the texts, which the conversation's later calls will repeat.
    """
    references = _references(request.stored_bytes())
    if len(body) < prefixes.LONG_BYTES or request.kind != "chat":
        return prefixes.Split(_replace(body, references), [])
    return prefixes.split(
        from_json(body), request.account, lambda value: _replace(to_json(value), references)
    )


def restore(body: str, kept: str | None) -> str:
    """Undo `shorten`, exactly."""
    if not kept or _REFERENCE.decode() not in body:
        return body
    texts = {_reference(text): text for text in _long_strings(kept.encode())}
    return _replace(body.encode(), texts).decode()


def _references(kept: bytes) -> dict[bytes, bytes]:
    return {text: _reference(text) for text in _long_strings(kept)}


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
