"""From the fields that a caller gives to the request that is stored."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, PydanticUserError, ValidationError

from sluiceway.config import Settings
from sluiceway.config.problems import describe, unknown
from sluiceway.config.sections import RESERVED_PARAMS
from sluiceway.errors import InvalidRequest
from sluiceway.requests.bounds import check_bounds
from sluiceway.requests.structured import check_data
from sluiceway.requests.templates import Templates
from sluiceway.schemas import MAX_TEXTS, Json, Request
from sluiceway.validation import check_schema

TEXT_FIELDS = ("prompt", "system", "template", "system_template")
HTTP_FIELDS = frozenset({"api_key", "dialect", "body_order", "headers", "http_digest"})
STORED_FIELDS = frozenset(
    field.alias or name for name, field in Request.model_fields.items() if not field.exclude
)
FIELDS = STORED_FIELDS.union(TEXT_FIELDS, ["variables"]) - HTTP_FIELDS
CHAT_FIELDS = frozenset(
    {*TEXT_FIELDS, "variables", "messages", "max_tokens", "temperature", "schema", "fallback"}
    | {"schema_options", "history", "stream"}
)
SCHEMA_OPTIONS = {"name", "description", "strict"}
ROLES = ("system", "developer", "user", "assistant", "tool")
ELSEWHERE = {
    "model": "name a `route`, whose providers are in the settings",
    "connection": "`Client.submit` and `Client.map` take it",
} | dict.fromkeys(
    ("countdown", "eta", "expires", "link", "link_error"), "it is an option of `apply_async`"
)


def build_request(
    fields: Mapping[str, Any], templates: Templates, is_http: bool = False
) -> Request:
    """Check the fields and render their templates. Only the server may give `HTTP_FIELDS`."""
    http = {name: fields[name] for name in HTTP_FIELDS if is_http and name in fields}
    given = as_json({name: fields[name] for name in fields if name not in http}) | http
    if "texts" in given:
        given = _embedding(given)
    else:
        given |= {"messages": _messages(given, templates), "is_prompt": "messages" not in given}
    for field in (*TEXT_FIELDS, "variables"):
        given.pop(field, None)
    check_bounds(given)
    try:
        request = Request.model_validate(given)
    except ValidationError as error:
        raise InvalidRequest(describe(error, FIELDS, "field")) from None
    _check_request(request)
    return request


def check_route(request: Request, settings: Settings) -> None:
    """A process that only submits may know no providers. Then the workers judge the route."""
    route, is_replay = request.route, request.replay or settings.replay
    if settings.providers and not is_replay and settings.route(route) is None:
        if route == "embeddings":
            raise InvalidRequest(
                "route: no embedding model is set. Set SLUICEWAY_EMBEDDING_MODEL=openai:NAME, or "
                'give a provider api = "embeddings".'
            )
        known = settings.route_names()
        raise InvalidRequest(f"route: {unknown(route, known, f'route {route!r}')}")
    if not is_replay and (problem := settings.wrong_kind(request)):
        raise InvalidRequest(problem)


def check_texts(texts: Any) -> list[Any]:
    """List the texts to embed, or raise `InvalidRequest` with the position of a bad one."""
    if isinstance(texts, Mapping | bytes) or not isinstance(texts, Iterable):
        raise InvalidRequest("texts: must be a list of texts")
    listed = [texts] if isinstance(texts, str) else list(texts)
    for position, text in enumerate(listed):
        if not isinstance(text, str):
            raise InvalidRequest(f"texts.{position}: must be text, not {type(text).__name__}")
        if not text or text.isspace():
            raise InvalidRequest(f"texts.{position}: is empty")
        if not text.isascii():
            check_bounds({f"texts.{position}": text})
    return [str(text) for text in listed]  # NumPy has a subclass.


def as_json(fields: Mapping[str, Any]) -> Json:
    """The fields that are set, with a Pydantic schema and fallback as plain JSON."""
    for name in fields.keys() - FIELDS:
        if name in ELSEWHERE:
            raise InvalidRequest(f"{name}: unknown field; {ELSEWHERE[name]}")
        raise InvalidRequest(f"{name}: {unknown(str(name), FIELDS, 'field')}")
    given = {name: value for name, value in fields.items() if value is not None}
    if model := model_class(given.get("schema")):
        given["schema"] = _json_schema(model)
        if "fallback" in given:
            given["fallback"] = _as_instance(model, given["fallback"])
    elif not isinstance(given.get("schema", {}), dict):
        raise InvalidRequest("schema: must be a Pydantic model class or a JSON Schema dict")
    if isinstance(fallback := given.get("fallback"), BaseModel):
        given["fallback"] = fallback.model_dump(mode="json", by_alias=True, round_trip=True)
    return given


def model_class(schema: Any) -> type[BaseModel] | None:
    return schema if isinstance(schema, type) and issubclass(schema, BaseModel) else None


@lru_cache(maxsize=256)
def _json_schema(model: type[BaseModel]) -> Json:
    try:
        return model.model_json_schema()
    except PydanticUserError as error:
        raise InvalidRequest(
            f"schema: {model.__name__} has no JSON form: {error.message}"
        ) from None


def _as_instance(model: type[BaseModel], fallback: Any) -> BaseModel:
    try:
        return model.model_validate(fallback)
    except ValidationError as error:
        problem = describe(error, model.model_fields, "field")
        raise InvalidRequest(f"fallback: does not fit the schema: {problem}") from None


def _embedding(given: Json) -> Json:
    for name in CHAT_FIELDS.intersection(given):
        raise InvalidRequest(f"{name}: does not go with texts to embed")
    texts = given["texts"]
    if not (isinstance(texts, list) and all(map(_is_token_ids, texts))):
        texts = check_texts(texts)
    if not 0 < len(texts) <= MAX_TEXTS:
        raise InvalidRequest(f"texts: a job takes 1 to {MAX_TEXTS:,}. `Client.embed` takes more.")
    return {"route": "embeddings", **given, "texts": texts, "messages": []}


def _is_token_ids(text: Any) -> bool:
    return isinstance(text, list) and set(map(type, text)) == {int}


def _messages(given: Json, templates: Templates) -> Any:
    for field in TEXT_FIELDS:
        if field in given and not isinstance(given[field], str):
            raise InvalidRequest(f"{field}: must be text, not {type(given[field]).__name__}")
    if len(given.keys() & {"prompt", "template", "messages"}) != 1:
        raise InvalidRequest("prompt: give exactly one of `prompt`, `template` and `messages`")
    if "system" in given and "system_template" in given:
        raise InvalidRequest("system: give `system` or `system_template`, not both")
    variables = given.get("variables", {})
    if not isinstance(variables, Mapping):
        raise InvalidRequest("variables: must be a dict")
    if variables and "template" not in given and "system_template" not in given:
        raise InvalidRequest("variables: only a `template` or `system_template` can use them")

    def text(field: str, template: str) -> Any:
        return (
            templates.render(given[template], variables) if template in given else given.get(field)
        )

    if (messages := given.get("messages")) is None:
        prompt = text("prompt", "template")
        if not prompt or prompt.isspace():
            raise InvalidRequest("prompt: is empty")
        messages = [{"role": "user", "content": prompt}]
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequest("messages: must be a list of at least one message")
    system = text("system", "system_template")
    return [{"role": "system", "content": system}, *messages] if system else list(messages)


def _check_request(request: Request) -> None:
    if request.dimensions and not request.texts:
        raise InvalidRequest("dimensions: is only for texts to embed")
    for index, message in enumerate(request.messages if request.dialect in (None, "chat") else ()):
        if problem := _message_problem(message):
            raise InvalidRequest(f"messages.{index}: {problem}")
    if reserved := RESERVED_PARAMS.intersection(request.params):
        raise InvalidRequest(
            f"params: may not set {', '.join(sorted(reserved))}. "
            "Use the fields `route`, `max_tokens` and `stream`."
        )
    if "://" in request.route:
        raise InvalidRequest("route: must name a route or a provider in the settings, not a URL")
    if request.batch and request.stream:
        raise InvalidRequest("stream: a job with `batch` cannot stream, since it is answered whole")
    if request.history and not request.entity:
        raise InvalidRequest("history: needs an `entity`, whose exchanges it sends")
    options = request.schema_options
    if options is not None and (request.json_schema is None or options.keys() - SCHEMA_OPTIONS):
        raise InvalidRequest("schema_options: gives a `schema` its name, description or strict")
    if request.json_schema is not None:
        _check_schema(request.json_schema, request.fallback)
    elif not isinstance(request.fallback, str | None):
        raise InvalidRequest("fallback: must be text, unless there is a `schema`")


def _message_problem(message: Json) -> str | None:
    content, tool_calls = message.get("content"), message.get("tool_calls")
    if message.get("role") not in ROLES:
        return f"`role` must be one of {', '.join(ROLES)}"
    if tool_calls and not _is_list_of_dicts(tool_calls):
        return "`tool_calls` must be a list of dicts"
    if isinstance(content, str) or _is_list_of_dicts(content) or (content is None and tool_calls):
        return None
    return "`content` must be text or a list of parts, each a dict"


def _is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)


def _check_schema(schema: Json, fallback: Any) -> None:
    try:
        check_schema(schema)
    except ValueError as error:
        raise InvalidRequest(f"schema: {error}") from None
    try:
        if fallback is not None:
            check_data(fallback, schema)
    except ValueError as error:
        raise InvalidRequest(f"fallback: does not fit the schema: {error}") from None
