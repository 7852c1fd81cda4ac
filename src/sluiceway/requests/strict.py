"""Rewriting a schema into the subset that a vendor enforces.

Strict mode forbids additional properties, and OpenAI's requires all the others. A schema is
rewritten only if that loses no meaning. A rule that the vendor cannot enforce moves into the
description, and the answer is still checked against the original.
"""

import json
import re
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from sluiceway.schemas import Json

DEFINITIONS = ("$defs", "definitions")
LABELS = frozenset({"title", "description"})
NOTES = frozenset(
    {"$schema", "$comment", "default", "examples", "deprecated", "readOnly", "writeOnly"}
)
BOUNDS = frozenset(
    {"minLength", "maxLength", "minItems", "maxItems"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
)
RULES = BOUNDS.union(
    ("type", "enum", "const", "pattern", "format"),
    ("properties", "required", "additionalProperties", "items"),
)
TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
REFERENCE = re.compile(r"#(?:/(\$defs|definitions)/([\w.-]+))?")
UNICODE_CLASS = re.compile(r"\\[pP]")
LOOKAROUND = re.compile(r"\(\?<?[=!]")

MAX_DEPTH = 10
MAX_PROPERTIES = 5_000
MAX_ENUM_VALUES = 1_000
MAX_ENUM_CHARACTERS = 15_000
MAX_CHARACTERS = 120_000


@dataclass(frozen=True)
class Dialect:
    """What one vendor's strict mode takes."""

    described: frozenset[str] = frozenset()  # Rules that it refuses.
    max_optional: int = 0  # With none allowed, optional properties are made required.
    max_unions: int = MAX_PROPERTIES
    takes_recursion: bool = True


OPENAI = Dialect()
ANTHROPIC = Dialect(
    described=BOUNDS | {"pattern"}, max_optional=24, max_unions=16, takes_recursion=False
)


class _Unsupported(Exception):
    pass


def strict_form(schema: Json, dialect: Dialect = OPENAI) -> Json | None:
    """The strict form of a valid schema, or None if it has none."""
    try:
        return _Rewriter(schema, dialect).rewrite()
    except (_Unsupported, CycleError):
        return None


class Size(NamedTuple):
    """How much of a vendor's limits a schema uses. They apply to a request's schemas together."""

    optional: int = 0
    unions: int = 0


def strict_size(schema: Json, dialect: Dialect) -> Size:
    """Measure a schema's strict form. A schema that has none uses nothing."""
    rewriter = _Rewriter({"additionalProperties": False} | schema, dialect)
    try:
        rewriter.rewrite()
    except (_Unsupported, CycleError):
        return Size()
    return rewriter.size()


class _Rewriter:
    def __init__(self, schema: Json, dialect: Dialect) -> None:
        self._schema, self._dialect = schema, dialect
        self._properties = self._enum_values = self._optional = self._unions = 0
        self._references: TopologicalSorter[str] = TopologicalSorter()
        self._within = "#"  # The definition that is being rewritten.

    def size(self) -> Size:
        return Size(self._optional, self._unions)

    def rewrite(self) -> Json:
        root = {key: value for key, value in self._schema.items() if key not in DEFINITIONS}
        if root.keys() - NOTES == {"$ref"}:  # Pydantic writes a recursive model so.
            root = self._target(root["$ref"])
        _require(isinstance(root, dict) and root.get("type") == "object")
        strict = self._node(root, 0)
        for table in DEFINITIONS:
            if table in self._schema:
                strict[table] = {}
                for name, definition in self._schema[table].items():
                    self._within = f"#/{table}/{name}"
                    strict[table][name] = self._node(definition, 0)
        if not self._dialect.takes_recursion:
            self._references.prepare()  # Raises CycleError.
        _require(self._optional <= self._dialect.max_optional)
        _require(self._unions <= self._dialect.max_unions)
        _require(self._properties <= MAX_PROPERTIES and self._enum_values <= MAX_ENUM_VALUES)
        _require(len(json.dumps(strict)) <= MAX_CHARACTERS)
        return strict

    def _node(self, node: Any, depth: int) -> Json:
        _require(isinstance(node, dict) and depth <= MAX_DEPTH)
        labels = _labels(node)
        rules = {key: node[key] for key in node if key not in LABELS and key not in NOTES}
        if rules.keys() == {"$ref"}:
            self._target(rules["$ref"])
            self._references.add(self._within, rules["$ref"])
            self._unions += bool(labels)
            return labels | {"anyOf": [rules]} if labels else rules  # A $ref takes no siblings.
        if rules.keys() == {"anyOf"}:
            self._unions += 1
            return labels | {"anyOf": [self._node(each, depth) for each in rules["anyOf"]]}

        _require(rules.get("format", FORMATS[0]) in FORMATS)
        _require(not LOOKAROUND.search(rules.get("pattern", "")))
        if values := [rules["const"]] if "const" in rules else rules.get("enum"):
            _require(not any(isinstance(value, list | dict) for value in values))
            _require(len(str(values)) <= MAX_ENUM_CHARACTERS)
            self._enum_values += len(values)
            types = sorted({TYPES[type(value)] for value in values})
            rules.setdefault("type", types[0] if len(types) == 1 else types)
        _require("type" in rules and rules.keys() <= RULES)
        self._unions += isinstance(rules["type"], list)
        described = sorted(rules.keys() & self._dialect.described)
        if UNICODE_CLASS.search(rules.get("pattern", "")):  # As in \p{L}, which OpenAI refuses.
            described = sorted({*described, "pattern"})
        for name in described:
            _describe(labels, name, rules.pop(name))
        if _has_type(rules, "array"):
            rules["items"] = self._node(rules.get("items"), depth + 1)
        if _has_type(rules, "object"):
            rules |= self._strict_object(rules, depth)
        return labels | rules

    def _strict_object(self, node: Json, depth: int) -> Json:
        properties, required = node.get("properties", {}), node.get("required", [])
        # A mapping names no properties, or allows others. Strict mode would force it to be empty.
        _require(node.get("additionalProperties", not properties) is False)
        _require(set(required) <= properties.keys())
        if self._dialect.max_optional:
            self._optional += len(properties) - len(required)
        else:
            _require(all(name in required or _can_be_blank(it) for name, it in properties.items()))
            required = list(properties)
        self._properties += len(properties)
        return {
            "properties": {name: self._node(it, depth + 1) for name, it in properties.items()},
            "required": required,
            "additionalProperties": False,
        }

    def _target(self, reference: str) -> Any:
        found = REFERENCE.fullmatch(reference)
        if found is None:
            raise _Unsupported
        return self._schema.get(found[1], {}).get(found[2]) if found[1] else self._schema


def _labels(node: Json) -> Json:
    labels = {key: value for key, value in node.items() if key in LABELS}
    if node.get("default") is not None:  # The model may have to write it, so show it the default.
        _describe(labels, "default", node["default"])
    return labels


def _describe(labels: Json, name: str, value: Any) -> None:
    note = f"({name}: {json.dumps(value, ensure_ascii=False)})"
    labels["description"] = f"{labels.get('description', '')} {note}".lstrip()


def _can_be_blank(node: Any) -> bool:
    """Whether a model that must give this property can do so without making something up."""
    if not isinstance(node, dict):
        return False
    if node.get("default") is not None or _has_type(node, "null"):
        return True
    if _has_type(node, "array"):
        return not node.get("minItems")
    return any(map(_can_be_blank, node.get("anyOf", [])))


def _has_type(node: Json, name: str) -> bool:
    types = node.get("type")
    return name in types if isinstance(types, list) else name == types


def _require(condition: bool) -> None:
    if not condition:
        raise _Unsupported
