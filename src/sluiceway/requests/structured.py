"""Structured output: showing a schema to a model, and reading data that fits it."""

import json
import math
import re
from typing import Any

from sluiceway import validation
from sluiceway.calls.call import Fault
from sluiceway.requests.bounds import MAX_DEPTH
from sluiceway.requests.extraction import candidates
from sluiceway.requests.strict import DEFINITIONS, REFERENCE
from sluiceway.schemas import Json

SURROGATE = re.compile("[\ud800-\udfff]")
CUT_OFF = Fault("incomplete", "The answer was cut off at its limit: raise `max_tokens`")
INSTRUCTION = "Give your final answer as JSON, and nothing else. It must fit this JSON Schema:"
WRAPPER = "The whole answer goes in `value`."
WRAPPED = re.compile(r'\s*\{\s*"value"\s*:(.*)\}', re.DOTALL)


def check_data(data: Any, schema: Json) -> None:
    """Raise ValueError, saying what is wrong and where, unless the data fits the schema."""
    _check_storable(data)
    if validation.first_fit([text := json.dumps(data)], schema) is None:
        raise ValueError(validation.explain(text, schema))


def read_data(text: str, schema: Json) -> Any:
    """The JSON that a model gave as its answer. Of several values that fit, the last wins.

    If none fits, ValueError says what is wrong with the longest. This blocks, so use a thread.
    """
    if not (pieces := candidates(text)[::-1]):
        raise ValueError("the answer holds no JSON")
    parsed, problems = {}, {}
    for piece in pieces:
        try:
            parsed[piece] = _parse(piece)
        except ValueError as error:
            problems[piece] = str(error)
    if parsed and (position := validation.first_fit(list(parsed), schema)) is not None:
        return list(parsed.values())[position]
    longest = max(pieces, key=len)
    raise ValueError(problems.get(longest) or validation.explain(longest, schema))


def with_schema_in_prompt(messages: list[Json], schema: Json) -> list[Json]:
    shown = json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
    return with_instruction(messages, f"{INSTRUCTION}\n{shown}")


def with_instruction(messages: list[Json], text: str) -> list[Json]:
    """Add a text to the system message. Many chat templates take only one."""
    first, *rest = messages
    if first["role"] not in ("system", "developer"):
        return [{"role": "system", "content": text}, *messages]
    if isinstance(content := first["content"], list):
        return [first | {"content": [*content, {"type": "text", "text": text}]}, *rest]
    return [first | {"content": f"{content}\n\n{text}"}, *rest]


def is_object(schema: Json) -> bool:
    """Whether the schema's root is an object. Vendors enforce no other kind."""
    if (found := REFERENCE.fullmatch(str(schema.get("$ref")))) and found[1]:
        schema = schema.get(found[1], {}).get(found[2])
    return isinstance(schema, dict) and schema.get("type") == "object"


def wrapped(schema: Json) -> Json:
    """The schema of an object whose one property, `value`, fits this schema."""
    inner = _repointed(schema)
    outer = {key: inner.pop(key) for key in ("$schema", *DEFINITIONS) if key in inner}
    return {
        "type": "object",
        "description": WRAPPER,
        "properties": {"value": inner},
        "required": ["value"],
        "additionalProperties": False,
        **outer,
    }


def is_wrapper(schema: Json | None) -> bool:
    return schema is not None and schema.get("description") == WRAPPER


def unwrapped(text: str) -> str:
    """The text of `value` as the model wrote it. A server that ignores schemas adds no wrapper."""
    found = WRAPPED.fullmatch(text.rstrip())
    return found[1].strip() if found else text


def _repointed(node: Any) -> Any:
    """A copy whose references to its own root still hold once it lies inside the wrapper."""
    if isinstance(node, list):
        return [_repointed(each) for each in node]
    if not isinstance(node, dict):
        return node
    copy = {key: _repointed(value) for key, value in node.items()}
    if isinstance(reference := node.get("$ref"), str):
        root, _, path = reference.partition("/")
        if root == "#" and path.partition("/")[0] not in DEFINITIONS:
            copy["$ref"] = f"#/properties/value{reference[1:]}"
    return copy


def _parse(text: str) -> Any:
    try:
        data = json.loads(text)
    except RecursionError:
        raise ValueError(f"the data is nested more than {MAX_DEPTH} levels deep") from None
    except ValueError as error:
        raise ValueError(f"the answer is not valid JSON: {error}") from None
    _check_storable(data)
    return data


def _check_storable(value: Any, depth: int = 0) -> None:
    """Refuse what Python's parser accepts but JSON does not allow."""
    match value:
        case str() if SURROGATE.search(value):
            raise ValueError("a string holds a lone surrogate, which is not text")
        case float() if not math.isfinite(value):
            raise ValueError("NaN and infinity are not JSON numbers")
        case list() | dict() if depth >= MAX_DEPTH:
            raise ValueError(f"the data is nested more than {MAX_DEPTH} levels deep")
        case list() | dict():
            for each in [*value, *value.values()] if isinstance(value, dict) else value:
                _check_storable(each, depth + 1)
