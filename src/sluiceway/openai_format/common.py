"""What the translations of OpenAI's three APIs share."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_core import from_json

from sluiceway.config.sections import ProviderSettings
from sluiceway.errors import InvalidRequest
from sluiceway.schemas import Json, Reply

# By a tool call's type: the member that holds its arguments.
CALL_MEMBERS = {"function": "arguments", "custom": "input"}
PLAIN_MEMBERS = frozenset({"role", "content", "tool_calls", "refusal", "annotations"})
_ORIGIN = {"provider", "source", "degraded", "cause", "cost_usd", "ignored"}


def providers_named(model: str, providers: Mapping[str, ProviderSettings]) -> Iterator[str]:
    """The providers that a request's `model` can mean: its namesake, then those of that model."""
    if model in providers:
        yield model
    yield from (name for name, each in providers.items() if each.model == model)


def without_nulls(members: Json) -> Json:
    """In OpenAI's requests, null means the same as leaving a member out."""
    return {name: value for name, value in members.items() if value is not None}


def an_object(name: str, value: Any) -> Json:
    if not isinstance(value, dict):
        raise InvalidRequest(f"{name}: must be an object")
    return without_nulls(value)


def a_list(name: str, value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise InvalidRequest(f"{name}: must be a list")
    return value


def schema_fields(name: str, json_schema: Json) -> Json:
    """Our fields for OpenAI's `{name, description, strict, schema}`, to be sent as written."""
    options = without_nulls(json_schema)
    if not isinstance(schema := options.pop("schema", None), dict):
        raise InvalidRequest(f"{name}.schema: must be an object")
    return {"schema": schema, "schema_options": options or None}


def reasoning_params(reasoning: Any) -> Json:
    """Our parameters for a `reasoning` object."""
    members = an_object("reasoning", reasoning)
    for name in members.keys() - {"effort", "summary"}:
        raise InvalidRequest(f"reasoning.{name[:60]}: is not supported")
    return {f"reasoning_{name}": value for name, value in members.items()}


def text_of(reply: Reply) -> str:
    """The answer's text. Data that a model put in a code fence or in prose is given bare.

    OpenAI's clients parse the whole text as JSON when they have asked for a schema.
    """
    if reply.data is None or _is_json_of(reply.text, reply.data):
        return reply.text
    return json.dumps(reply.data, ensure_ascii=False)


def refusal_of(reply: Reply) -> str | None:
    """The model's own words, if it refused to answer."""
    return reply.message.get("refusal")


def vendor_members(message: Json) -> tuple[Json, Json]:
    """What a vendor needs back on the next turn: of the message, and of each tool call by id."""
    members = {name: value for name, value in message.items() if name not in PLAIN_MEMBERS}
    by_call = {
        call["id"]: extra
        for call in message.get("tool_calls", ())
        if (extra := {name: call[name] for name in call.keys() - {"id", "type", call["type"]}})
    }
    return members, by_call


def cache_usage(reply: Reply) -> Json:
    return {"cached_tokens": reply.cached_tokens, "cache_write_tokens": reply.cache_write_tokens}


def origin(reply: Reply) -> Json:
    """Where an answer came from. OpenAI's forms have no place to say that it is degraded."""
    return reply.model_dump(mode="json", include=_ORIGIN)


def _is_json_of(text: str, data: Any) -> bool:
    try:
        return bool(from_json(text) == data)
    except ValueError:
        return False
