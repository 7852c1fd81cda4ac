"""The admin API's OpenAPI document, made from the models that check its requests."""

import re
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import JsonSchemaMode

from sluiceway.schemas import FrozenModel, Json

PATH_PARAMETER = re.compile(r"\{(\w+)(?::\w+)?\}")
ERRORS = "400: bad input. 401: no usable key. 403: not an admin key. 404: no such key. 503: no SQL."


class Operation(NamedTuple):
    method: str
    path: str  # In Starlette's form.
    handler: Callable[[Any], Any]  # Its name and docstring go in the document.
    takes: type[BaseModel] | None  # The query of a GET, or else the body.
    gives: Any  # The type of the reply.


class Problem(FrozenModel):
    message: str
    type: str
    code: str
    param: str | None


class Error(FrozenModel):
    error: Problem


def document(operations: Sequence[Operation]) -> Json:
    wanted: list[tuple[Any, JsonSchemaMode]] = [(Error, "serialization")]
    wanted += [(each.gives, "serialization") for each in operations]
    wanted += [(each.takes, "validation") for each in operations if _has_body(each)]
    schemas, shared = TypeAdapter.json_schemas(
        [(kind, mode, TypeAdapter(kind)) for kind, mode in wanted],
        ref_template="#/components/schemas/{model}",
    )

    def content(kind: Any, mode: JsonSchemaMode = "serialization") -> Json:
        return {"content": {"application/json": {"schema": schemas[kind, mode]}}}

    paths: dict[str, Json] = {}
    for each in operations:
        described = {
            "operationId": each.handler.__name__,
            "summary": each.handler.__doc__ or "",
            "parameters": _parameters(each),
            "responses": {
                "200": {"description": "Done", **content(each.gives)},
                "default": {"description": ERRORS, **content(Error)},
            },
        }
        if _has_body(each):
            described["requestBody"] = content(each.takes, "validation")
        path = PATH_PARAMETER.sub(r"{\1}", each.path)
        paths.setdefault(path, {})[each.method.lower()] = described
    return {
        "openapi": "3.1.0",
        "info": {"title": "Sluiceway admin API", "version": version("sluiceway")},
        "security": [{"admin_key": []}],
        "paths": paths,
        "components": {
            "schemas": shared["$defs"],
            "securitySchemes": {"admin_key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _has_body(operation: Operation) -> bool:
    return operation.takes is not None and operation.method != "GET"


def _parameters(operation: Operation) -> list[Json]:
    found: list[Json] = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in PATH_PARAMETER.findall(operation.path)
    ]
    if operation.takes and not _has_body(operation):
        fields = operation.takes.model_json_schema()["properties"]
        found += [{"name": name, "in": "query", "schema": fields[name]} for name in fields]
    return found
