"""Hashes that identify requests, for the cache, idempotency keys and replay."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

from sluiceway.requests.kinds import kind_of
from sluiceway.schemas import USER_PARAMS, Json, Request

_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False)


def fingerprint(request: Request) -> str:
    """Hash the canonical request. Jobs and recordings store the hash, so it must never change."""
    canonical = kind_of(request).canonical(request)
    if request.user:
        canonical["params"] = _without_user(request.params)
    if request.dialect not in (None, "chat"):
        canonical |= {"dialect": request.dialect, "headers": request.headers}
    return digest(canonical)


def _without_user(params: Json) -> Json:
    """Leave out the members that name the end user to a provider. They change no answer."""
    rest = {name: value for name, value in params.items() if name not in USER_PARAMS}
    if isinstance(metadata := rest.get("metadata"), dict) and metadata.keys() == {"user_id"}:
        del rest["metadata"]
    return rest


def cache_key(fingerprint: str, request: Request, history: list[Json], models: list[Any]) -> str:
    """The fingerprint with all else that changes an answer.

    That includes the order of a schema's properties, since a model writes them in that order.
    """
    parts: list[Any] = [fingerprint, request.account, history, models]
    if request.json_schema is not None or request.params:
        parts += _property_orders([request.json_schema, request.params])
    if request.schema_options is not None:
        parts.append(request.schema_options)
    return digest(parts)


def _property_orders(node: Any) -> Iterator[list[str]]:
    if isinstance(node, dict):
        if isinstance(node.get("properties"), dict):
            yield list(node["properties"])
        node = [node[key] for key in sorted(node)]
    for each in node if isinstance(node, list) else ():
        yield from _property_orders(each)


def name_within(account: str, run: str | None, name: str) -> str:
    """Hash a key or an entity together with its account and run.

    The three names could be too long for an index. The hash is stored, so it must never change.
    """
    return _hash("\0".join((account, run or "", name)))  # A name cannot contain NUL.


def may_share(request: Request, provider_params: Iterable[Json] = ()) -> bool:
    """Whether to use the cache, and an identical call in flight.

    A temperature above 0 asks for varied answers, whether the request or a provider sets it.
    """
    if request.cache is not None:
        return request.cache
    own = request.params.get("temperature") if request.temperature is None else request.temperature
    temperatures = [each.get("temperature") for each in provider_params] if own is None else [own]
    return not (request.entity or any(temperatures))


def digest(value: Any) -> str:
    return _hash(_CANONICAL.encode(value))


def _hash(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
