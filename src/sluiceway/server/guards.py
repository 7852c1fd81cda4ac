"""What a caller's key allows, what its headers set, and whether its route can take its request.

`denials` has what no caller may send at all.
"""

import re
from collections.abc import Mapping
from typing import Any

import durationpy
from starlette.datastructures import Headers

from sluiceway.calls.recovery import NEW
from sluiceway.config import Settings
from sluiceway.config.sections import ProviderSettings
from sluiceway.dialects.table import DIALECTS
from sluiceway.errors import InvalidRequest
from sluiceway.features.accounts.keys import ApiKey
from sluiceway.openai_format.common import providers_named
from sluiceway.openai_format.errors import ApiError
from sluiceway.providers.lenient import as_object, as_text
from sluiceway.requests.identity import digest
from sluiceway.requests.kinds import kind_of
from sluiceway.schemas import MAX_NAME, PRIORITIES, USER_PARAMS, Dialect, Json, Request
from sluiceway.server import denials

HEADERS = {
    "key": "Idempotency-Key",
    **{
        field: f"X-Sluiceway-{field.title()}"
        for field in ("priority", "run", "entity", "deadline", "cache", "batch")
    },
}
USER_HEADER = "X-Sluiceway-User"
SWITCHES = {"true": True, "1": True, "on": True, "false": False, "0": False, "off": False}

# Claude Code, Codex and opencode name their session in these.
SESSION_HEADERS = ("x-claude-code-session-id", "session-id", "x-session-id", "x-session-affinity")
MAX_CAP = 1_000_000
OPENAI_EMBEDDER = re.compile(r"text-embedding-(3|ada)-")


def usable_routes(key: ApiKey, settings: Settings) -> list[str]:
    """A server that knows no providers leaves it to the workers to judge a route."""
    if not (settings.routes or settings.providers):
        return key.routes or ["default"]
    return [name for name in settings.route_names() if key.routes is None or name in key.routes]


def route_for(model: Any, key: ApiKey, settings: Settings) -> str:
    if not model or not isinstance(model, str):
        raise InvalidRequest("model: must be given, as text. /v1/models lists them.")
    namesake = [model] if settings.route(model) or not settings.providers else []
    for route in (*namesake, *providers_named(model, settings.providers)):
        if key.routes is None or route in key.routes:
            return route
    message = f"This key has no model {model[:100]!r}. /v1/models lists those that it has."
    raise ApiError(404, "model_not_found", message, "model")


def header_fields(headers: Mapping[str, str], key: ApiKey) -> Json:
    """The fields that the headers and the key set."""
    given: Json = {field: headers[name] for field, name in HEADERS.items() if headers.get(name)}
    if session := next(filter(None, map(headers.get, SESSION_HEADERS)), None):
        given.setdefault("entity", session[:MAX_NAME])
    for field in given.keys() & {"cache", "batch"}:
        if (switch := SWITCHES.get(given[field].lower())) is None:
            raise InvalidRequest(f"{field}: must be true or false")
        given[field] = switch
    if "deadline" in given:
        given["deadline"] = _seconds(given["deadline"])
    if "run" in given:
        given["run"] = _own_run(key.account, given["run"])
    default = max("medium", key.max_priority, key=PRIORITIES.index)
    if (priority := given.get("priority", default).lower()) not in PRIORITIES:
        raise InvalidRequest("priority: must be high, medium or low")
    if PRIORITIES.index(priority) < PRIORITIES.index(key.max_priority):
        message = f"This key's priority is at most {key.max_priority}."
        raise ApiError(403, "priority_not_allowed", message, HEADERS["priority"])
    return given | {"priority": priority, "account": key.account}


def end_user(headers: Mapping[str, str], body: Json, dialect: Dialect | None) -> str | None:
    """The end user that a request names. A name that is too long ends in its hash."""
    names = [_from_utf8(headers.get(USER_HEADER, "")), *map(body.get, USER_PARAMS)]
    if dialect == "messages":
        user_id = as_text(as_object(body.get("metadata")).get("user_id"))
        # An agent puts JSON there that is new for each session, as its allowance would then be.
        names.append(None if user_id.lstrip().startswith("{") else user_id)
    name = next((each for each in names if each and isinstance(each, str)), None)
    if name and len(name) > MAX_NAME:
        ending = f"~{digest(name)}"
        return name[: MAX_NAME - len(ending)] + ending
    return name


def _from_utf8(header: str) -> str:
    """Headers are read as Latin-1, but a name must be the same there as in a body."""
    try:
        return header.encode("latin-1").decode()
    except UnicodeError:
        return header


def passed_headers(dialect: Dialect, headers: Headers) -> dict[str, str]:
    """The headers that go on to a provider of the same dialect. One may come several times."""
    passed = {name: ",".join(headers.getlist(name)) for name in DIALECTS[dialect].headers}
    for name, value in passed.items():
        if not (value.isascii() and value.isprintable()):
            raise InvalidRequest(f"{name}: must be printable ASCII")
    return {name: value for name, value in passed.items() if value}


def _own_run(account: str, name: str) -> str:
    """Put a caller's run under its account's name, where no other account's caller can reach it.

    Runs are found by name alone, so a bare name would share its budget and its rows with any other
    run of that name. A slash in the account is escaped, so that no two pairs give the same name.
    """
    prefix = f"@{account.replace('%', '%25').replace('/', '%2F')}/"
    if len(prefix + name) > MAX_NAME:
        raise InvalidRequest(f"run: with {prefix!r} before it, it is over {MAX_NAME} characters")
    return prefix + name


def checked_embedding(fields: Json) -> Json:
    for name in fields["params"].keys() - {"user"}:
        raise InvalidRequest(f"{name[:60]}: is not supported")
    return fields


def check_cap(request: Request, settings: Settings) -> None:
    """Where the quota is charged the whole cap, a huge one would make every account wait it off."""
    charging = (p for p in _providers(request, settings) if p.tpm_counts in ("sum", "larger"))
    limit = min([MAX_CAP, *(each.tpm for each in charging if each.tpm)])
    if (request.max_tokens or 0) > limit:
        raise InvalidRequest(f"max_tokens: over the limit of {limit:,.0f} for this model")


def check_images(request: Request, settings: Settings) -> None:
    """Let no model server in a private network fetch an image: any name can point back into it."""
    providers = _providers(request, settings)
    if request.dialect and not all(
        p.kind == "offline" or denials.is_public(p.url) for p in providers
    ):
        for name in denials.image_addresses(
            DIALECTS[request.dialect].conversation, request.messages
        ):
            raise InvalidRequest(f"{name}: this model takes an image only as a data: URL")


def check_some_model_takes(request: Request, settings: Settings) -> None:
    """Refuse at once a request that no provider of its route can take, as for a hosted tool."""
    problems = []
    for provider in _providers(request, settings) if request.dialect else ():
        call = kind_of(request).call(request, request.messages, NEW, provider)
        if not call.unsupported:
            return
        problems.append(call.unsupported)
    if problems:
        raise InvalidRequest(problems[0])


def check_token_arrays(request: Request, settings: Settings) -> None:
    """Let only OpenAI's models have token ids. LangChain sends OpenAI's ids to every model.

    Another model would read them as other words, and return wrong vectors with no error.
    """
    has_ids = any(isinstance(text, list) for text in request.texts)
    if has_ids and not all(map(_has_openai_tokenizer, _providers(request, settings))):
        raise InvalidRequest(
            "texts: this model does not have OpenAI's tokenizer, so send text and not token "
            "arrays. In LangChain, give OpenAIEmbeddings `check_embedding_ctx_length=False`."
        )


def _has_openai_tokenizer(provider: ProviderSettings) -> bool:
    vendor = provider.kind if provider.vendor == "generic" else provider.vendor
    return vendor in ("openai", "azure") or bool(OPENAI_EMBEDDER.search(provider.model))


def _providers(request: Request, settings: Settings) -> list[ProviderSettings]:
    pools = settings.route(request.route) or ()
    return [settings.providers[name] for pool in pools for name in pool]


def _seconds(text: str) -> float:
    try:
        return durationpy.from_str(f"{text}s" if text[-1].isdigit() else text).total_seconds()
    except (ValueError, OverflowError):
        raise InvalidRequest("deadline: must be seconds, or a span such as 30m or 8h") from None
