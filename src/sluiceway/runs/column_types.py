"""The type of a table's column: the one that a JSON Schema gives it, or that its values share.

A type is a Python class, a `ListOf` or a `Struct`. Four have a special meaning: `str` holds any
value as text, `dict` is an object whose members vary, `array` is a vector, and None is the type of
a column in which no value has been seen yet.
"""

from array import array
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import reduce
from typing import Any

from sluiceway.runs.cells import EXACT_FLOATS, as_text, encodable
from sluiceway.schemas import Json

ColumnType = Any

SCALARS = {"string": str, "boolean": bool, "integer": int, "number": float, "null": None}
MAX_DEPTH = 8  # Of lists and objects in one another. What lies deeper is JSON text.


class LargeInt:
    """The type of a whole number that a float cannot hold, but 64 bits can."""


class ZonedDatetime:
    """The type of a `datetime` that has a time zone."""


@dataclass(frozen=True)
class ListOf:
    item: ColumnType


@dataclass(frozen=True)
class Struct:
    members: dict[str, ColumnType] = field(hash=False)


def properties_of(schema: Json) -> Json:
    """Return a schema's properties. Those of a recursive model are behind a `$ref` at the root."""
    root = schema if "properties" in schema else _referred_to(schema, schema.get("$ref"))
    return root.get("properties", {}) if isinstance(root, dict) else {}


def property_types(schema: Json) -> dict[str, ColumnType]:
    """Return the type of each of a schema's properties, or None where the schema gives none."""

    def read(node: Any, depth: int, references: tuple[str, ...]) -> ColumnType:
        if not isinstance(node, dict):
            return None
        if reference := node.get("$ref"):
            if reference in references:  # No column's type can contain itself.
                return dict
            return read(_referred_to(schema, reference), depth, (*references, reference))
        if "type" not in node:
            if choices := node.get("anyOf") or node.get("oneOf"):
                return reduce(common_type, (read(each, depth, references) for each in choices))
            if len(node.get("allOf", ())) == 1:
                return read(node["allOf"][0], depth, references)
            return reduce(common_type, map(type_of, node.get("enum") or [node.get("const")]))
        if isinstance(names := node["type"], list):
            choices = [node | {"type": name} for name in names]
            return reduce(common_type, (read(each, depth, references) for each in choices))
        if node["type"] in SCALARS:
            return SCALARS[node["type"]]
        if depth >= MAX_DEPTH:
            return str
        if node["type"] == "array":
            parts = [*node.get("prefixItems", ()), node.get("items")]
            items = (read(each, depth + 1, references) for each in parts)
            return ListOf(reduce(common_type, items) or str)
        members = node.get("properties")
        if not members or node.get("additionalProperties") or node.get("patternProperties"):
            return dict
        return Struct({n: read(each, depth + 1, references) or str for n, each in members.items()})

    roots = ("#", schema.get("$ref", "#"))
    return {name: read(node, 0, roots) for name, node in properties_of(schema).items()}


def type_of(value: Any, depth: int = 0) -> ColumnType:
    kind = type(value)
    if value is None:
        return None
    if kind is int and abs(value) > EXACT_FLOATS:
        return LargeInt if abs(value) < 2**63 else str
    if kind is list and depth < MAX_DEPTH:
        return ListOf(reduce(common_type, (type_of(each, depth + 1) for each in value), None))
    if kind is dict and depth < MAX_DEPTH:
        if not value or not all(isinstance(name, str) for name in value):
            return dict
        return Struct({name: type_of(each, depth + 1) for name, each in value.items()})
    if kind is datetime and value.tzinfo:
        return ZonedDatetime
    if kind is Decimal:  # Its column has 19 digits before the point, and 9 after it.
        fits = value.is_finite() and value.adjusted() < 19 and value.as_tuple().exponent >= -9
        return Decimal if fits else str
    return kind if kind in (bool, int, float, date, datetime, time, timedelta, array) else str


def common_type(one: ColumnType, other: ColumnType) -> ColumnType:
    """Return the narrowest type that holds the values of both types exactly."""
    if one is None or other is None or one == other:
        return one or other
    match one, other:
        case ListOf(), ListOf():
            return ListOf(common_type(one.item, other.item))
        case Struct(members), Struct(others) if members.keys() == others.keys():
            return Struct({name: common_type(each, others[name]) for name, each in members.items()})
    if all(each is dict or isinstance(each, Struct) for each in (one, other)):
        return dict
    if int in (one, other) and (wider := other if one is int else one) in (float, LargeInt):
        return wider
    return str


def widened(kind: ColumnType, value: Any) -> ColumnType:
    """Return a schema's type, or a wider one if it cannot hold this value.

    That happens to a number that is too large for 64 bits, to an object with a member that the
    schema does not list, and to an answer that a run has kept from before its schema changed.
    """
    match kind, value:
        case ListOf(item), list():
            return ListOf(reduce(widened, value, item))
        case Struct(members), dict() if value.keys() <= members.keys():
            return Struct({name: widened(each, value.get(name)) for name, each in members.items()})
        case None, dict():
            return dict
    if kind in (int, LargeInt) and isinstance(value, float) and value.is_integer():
        value = int(value)  # JSON Schema counts 3.0 as an integer.
    return common_type(kind, type_of(value))


def converted(kind: ColumnType, value: Any, *, holds_dicts: bool = False) -> Any:
    """Return a value as a column of this type holds it. Only pandas `holds_dicts` of any shape."""
    if value is None or (kind is dict and holds_dicts):
        return value
    match kind:
        case ListOf(item):
            return [converted(item, each, holds_dicts=holds_dicts) for each in value]
        case Struct(members):
            return {
                name: converted(each, value.get(name), holds_dicts=holds_dicts)
                for name, each in members.items()
            }
    if kind is array:
        return value.tolist()
    if kind in (str, dict):
        return encodable(as_text(value))
    if kind is float:
        return float(value)
    return int(value) if kind in (int, LargeInt) else value


def _referred_to(schema: Json, reference: Any) -> Any:
    """Follow a pointer such as `#/$defs/Address`. Any other reference gives None."""
    root, *names = str(reference).split("/")
    node: Any = schema if root == "#" else None
    for name in names:
        node = node.get(name) if isinstance(node, dict) else None
    return node
