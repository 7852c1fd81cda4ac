"""What no caller may send, in any dialect and to any provider.

Callers share the operator's account at the provider, and are not trusted. So we deny what would
change the price beyond a hold, choose another model, or name something that is stored under that
account. Everything else is allowed, since clients add new members with each release.
"""

import ipaddress
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from sluiceway.calls.tools import is_hosted
from sluiceway.errors import InvalidRequest
from sluiceway.openai_format.common import a_list
from sluiceway.schemas import Json

STORED = "names what is stored under an account that all callers share; send the content itself"
PRICE = "is not supported, since it changes the price or who pays it"
OTHER_MODEL = "is not supported, since it runs another model"

# A caller who writes one of our own fields in a body expects it to have an effect.
OUR_FIELDS = dict.fromkeys(
    {"account", "route", "key", "run", "entity", "history", "cache", "batch", "deadline", "replay"}
    | {"fallback", "template", "system_template", "variables", "params", "schema", "texts"},
    "is not supported in a body; the key and the `X-Sluiceway-` headers set such things",
)
STORED_MEMBERS = frozenset({"file_id", "file_ids", "video_id", "container_id", "skills", "audio"})
STORED_TYPES = ("item_reference", "container_upload", "container_reference")
FILE_ADDRESSES = frozenset({"file_url", "video_url", "audio_url"})
# The members whose values are themselves parts or tools, and not the caller's own data.
NESTED = frozenset(
    {"content", "output", "source", "file", "input_audio", "image_url"}
    | {"tools", "tool", "definition", "container", "environment"}
)
PUBLIC_NAME = re.compile(r"([a-z0-9_-]+\.)+(?!(local|localhost|internal|lan|svc)$)[a-z][a-z0-9-]+")


def check_params(params: Json, denied: Mapping[str, str], tiers: Collection[str]) -> None:
    """Refuse the `denied` members, each for its reason, and any tier but these.

    The tier "auto" is removed from `params`, so that the operator's setting decides.
    """
    for reasons in (denied, OUR_FIELDS):
        for name in params.keys() & reasons.keys():
            raise InvalidRequest(f"{name}: {reasons[name]}")
    if params.get("service_tier") == "auto":
        del params["service_tier"]
    if "service_tier" in params and params["service_tier"] not in tiers:
        raise InvalidRequest(f"service_tier: only auto, {' and '.join(tiers)} are supported")
    for name, part in _parts("tools", objects("tools", params.get("tools", []))):
        _check_part(name, part)
        for inner, tool in _listed_tools(f"{name}.tools", part.get("tools")):  # In a namespace.
            _check_own_tool(inner, tool)


def check_conversation(field: str, messages: Any) -> None:
    for name, part in _parts(field, messages):
        _check_part(name, part)
        # Holds count only the hosted tools in the body's own list. Those of an item
        # `additional_tools` are left out later, as any other that is not allowed.
        if isinstance(part.get("definition"), dict):
            _check_own_tool(f"{name}.definition", part["definition"])
        if part.get("type") == "additional_tools":
            objects(f"{name}.tools", part.get("tools"))
        else:
            for inner, tool in _listed_tools(f"{name}.tools", part.get("tools")):
                _check_own_tool(inner, tool)


def image_addresses(field: str, messages: Any) -> Iterator[str]:
    """The places in a conversation where an image is given by its address."""
    for name, part in _parts(field, messages):
        if (url := _image_url(part)) and not url.startswith("data:"):
            yield name


def objects(name: str, given: Any) -> list[Json]:
    """Check that this is a list of objects."""
    for index, each in enumerate(listed := a_list(name, given)):
        if not isinstance(each, dict):
            raise InvalidRequest(f"{name}.{index}: must be an object")
    return listed


def is_public(url: str) -> bool:
    try:
        parts = urlsplit(url)
        host = parts.hostname or ""
        # Parsers disagree on where the host is if there is a backslash or a user name.
        if parts.scheme not in ("http", "https") or re.search(r"[\\@]", parts.netloc):
            return False
        return bool(PUBLIC_NAME.fullmatch(host)) or ipaddress.ip_address(host).is_global
    except ValueError:
        return False


def _parts(name: str, node: Any) -> Iterator[tuple[str, Json]]:
    """Each message, part or tool at any depth, after its place in the body."""
    if isinstance(node, list):
        for index, each in enumerate(node):
            yield from _parts(f"{name}.{index}", each)
    elif isinstance(node, dict):
        yield name, node
        for member in node.keys() & NESTED:
            yield from _parts(f"{name}.{member}", node[member])


def _check_part(name: str, part: Json) -> None:
    if part.get("type") in STORED_TYPES or isinstance(part.get("container"), str):
        raise InvalidRequest(f"{name}: {STORED}")
    for member in filter(part.get, part.keys() & STORED_MEMBERS):
        raise InvalidRequest(f"{name}.{member}: {STORED}")
    # We never fetch an address, but a model server does, and it may stand in a private network.
    if (url := _image_url(part)) and not (url.startswith("data:") or is_public(url)):
        raise InvalidRequest(f"{name}: must have a data: URL, or the http(s) URL of a public host")
    if _has_file_address(part):
        raise InvalidRequest(f"{name}: must hold the data itself, in base64")


def _image_url(part: Json) -> str | None:
    match part:
        case {"image_url": {"url": url} | url} | {"type": "image", "source": {"url": url}}:
            return None if url is None else str(url)
    return None


def _has_file_address(part: Json) -> bool:
    match part:
        case {"type": "document", "source": {"url": str()}}:
            return True
        case (
            {"file": {"file_data": data}}
            | {"type": "input_file", "file_data": data}
            | {"input_audio": {"data": data}}
        ) if data is not None and not _is_inline(data):
            return True
    return any(map(part.get, part.keys() & FILE_ADDRESSES))


def _is_inline(data: Any) -> bool:
    """Some vendors take an address in place of the data. Base64 has no colon."""
    return isinstance(data, str) and (data.startswith("data:") or ":" not in data)


def _listed_tools(name: str, node: Any) -> Iterator[tuple[str, Json]]:
    """The tools in a list, or in the lists of an object that describes a change of tools."""
    if isinstance(node, list):
        yield from ((f"{name}.{n}", each) for n, each in enumerate(node) if isinstance(each, dict))
    elif isinstance(node, dict):
        for member, value in node.items():
            yield from _listed_tools(f"{name}.{member[:60]}", value)


def _check_own_tool(name: str, tool: Json) -> None:
    if is_hosted(tool):
        raise InvalidRequest(f"{name}: a hosted tool can be offered only in the body's `tools`")
