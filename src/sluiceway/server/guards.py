"""What a caller with a key may ask for. Whatever is not listed here is refused by name.

Providers take many parameters that cost money outside any hold, choose another model, or reach
what is stored under the operator's account. A list of those could never be complete.
"""

import ipaddress
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import durationpy

from sluiceway.config import Settings
from sluiceway.config.sections import ProviderSettings
from sluiceway.errors import InvalidRequest
from sluiceway.features.accounts.keys import ApiKey
from sluiceway.openai_format.common import a_list, an_object, providers_named, reasoning_params
from sluiceway.openai_format.errors import ApiError
from sluiceway.schemas import MAX_NAME, PRIORITIES, Json, Request

HEADERS = {
    "key": "Idempotency-Key",
    **{
        field: f"X-Sluiceway-{field.title()}"
        for field in ("priority", "run", "entity", "deadline", "cache", "batch")
    },
}
SWITCHES = {"true": True, "1": True, "on": True, "false": False, "0": False, "off": False}

PARAMS = frozenset(
    {"tools", "tool_choice", "parallel_tool_calls", "response_format", "prediction", "stop", "seed"}
    | {"top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"}
    | {"logit_bias", "logprobs", "top_logprobs", "verbosity", "service_tier"}
    | {"reasoning_effort", "reasoning_summary", "thinking"}
    | {"user", "safety_identifier", "prompt_cache_key", "prompt_cache_retention", "cache_control"}
    | {"prompt_cache_options", "left_out"}
)
CACHE_MARKS = ("cache_control", "prompt_cache_breakpoint")
MESSAGE_MEMBERS = ("role", "content", "name", "tool_calls", "tool_call_id", "refusal", *CACHE_MARKS)
VENDOR_MEMBERS = ("reasoning_content", "reasoning", "reasoning_details", "extra_content")
REASONING_BLOCKS = ("reasoning", "thinking", "redacted_thinking", None)  # None: text or a call.
OUTPUT_ONLY = ("annotations", "parsed", "parsed_arguments", "index")  # Clients send replies back.
# By the `type` of a tool, a call or a part: what the member of that name may hold, if an object.
TOOLS = {
    "function": ("name", "description", "parameters", "strict"),
    "custom": ("name", "description", "format"),
}
CALLS = {"function": ("name", "arguments"), "custom": ("name", "input")}
PARTS = {
    "text": (),
    "refusal": (),
    "image_url": ("url", "detail"),
    "input_audio": ("data", "format"),
    "file": ("file_data", "filename"),
}
PUBLIC_NAME = re.compile(r"([a-z0-9_-]+\.)+(?!(local|localhost|internal|lan|svc)$)[a-z][a-z0-9-]+")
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


def _own_run(account: str, name: str) -> str:
    """Put a caller's run under its account's name, where no other account's caller can reach it.

    Runs are found by name alone, so a bare name would share its budget and its rows with any other
    run of that name. A slash in the account is escaped, so that no two pairs give the same name.
    """
    prefix = f"@{account.replace('%', '%25').replace('/', '%2F')}/"
    if len(prefix + name) > MAX_NAME:
        raise InvalidRequest(f"run: with {prefix!r} before it, it is over {MAX_NAME} characters")
    return prefix + name


def checked(fields: Json) -> Json:
    """A chat request's fields, less the members that mean nothing to a provider."""
    params = dict(fields["params"])
    params |= reasoning_params(params.pop("reasoning", {}))
    metadata = params.pop("metadata", fields.get("metadata"))
    params.pop("store", None)  # The job is stored here, not under the operator's account there.
    if params.get("modalities") == ["text"]:
        del params["modalities"]
    if params.get("service_tier") == "auto":  # The operator's setting decides.
        del params["service_tier"]
    _only(PARAMS, "", params)
    if params.get("service_tier", "flex") not in ("default", "flex"):
        raise InvalidRequest('service_tier: only "auto", "default" and "flex" are supported')
    if params.get("response_format") not in (None, {"type": "text"}, {"type": "json_object"}):
        raise InvalidRequest("response_format: must be text, json_object or json_schema")
    if tools := a_list("tools", params.pop("tools", [])):
        params["tools"] = [_tagged(TOOLS, name, tool) for name, tool in _each("tools", tools)]
    if "tool_choice" in params:
        _check_tool_choice(params["tool_choice"])
    _only(("name", "description", "strict"), "schema", fields.get("schema_options") or {})
    messages = [_message(name, each) for name, each in _each("messages", fields["messages"])]
    return fields | {"messages": messages, "params": params, "metadata": metadata}


def checked_embedding(fields: Json) -> Json:
    _only(("user",), "", fields["params"])
    return fields


def check_cap(request: Request, settings: Settings) -> None:
    """The quota is charged the whole cap, so a huge one would make every account wait it off."""
    limit = min([MAX_CAP, *(each.tpm for each in _providers(request, settings) if each.tpm)])
    if (request.max_tokens or 0) > limit:
        raise InvalidRequest(f"max_tokens: over the limit of {limit:,.0f} for this model")


def check_images(request: Request, settings: Settings) -> None:
    """Let no model server in a private network fetch an image: any name can point back into it."""
    providers = _providers(request, settings)
    if all(each.kind == "offline" or _is_public(each.url) for each in providers):
        return
    for name, message in _each("messages", request.messages):
        for part in message["content"] if isinstance(message["content"], list) else ():
            if not part.get("image_url", {}).get("url", "data:").startswith("data:"):
                raise InvalidRequest(f"{name}: this model takes an image only as a data: URL")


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


def _check_tool_choice(choice: Any) -> None:
    match choice:
        case {"type": "allowed_tools", "allowed_tools": {"tools": tools} as allowed}:
            _only(("mode", "tools"), "tool_choice.allowed_tools", allowed)
            for name, tool in _each("tool_choice.allowed_tools.tools", tools):
                _tagged(TOOLS, name, tool)
        case _ if choice not in ("auto", "none", "required"):
            _tagged(TOOLS, "tool_choice", choice)


def _message(name: str, given: Any) -> Json:
    message = _only((*MESSAGE_MEMBERS, *VENDOR_MEMBERS), name, _sent(name, given))
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_tagged(CALLS, *c) for c in _each(f"{name}.tool_calls", calls)]
    if isinstance(content := message.setdefault("content", None if calls else ""), list):
        message["content"] = [_part(*part) for part in _each(f"{name}.content", content)]
    if "extra_content" in message:
        extra = an_object(f"{name}.extra_content", message["extra_content"])
        message["extra_content"] = {vendor: _own_blocks(each) for vendor, each in extra.items()}
    return message


def _own_blocks(kept: Any) -> Any:
    """Leave out hosted tools' blocks, which can name an address or a provider's stored item."""
    if isinstance(kept, dict):
        return {name: _own_blocks(value) for name, value in kept.items()}
    if isinstance(kept, list):
        return [b for b in kept if isinstance(b, dict) and b.get("type") in REASONING_BLOCKS]
    return kept


def _part(name: str, given: Any) -> Json:
    part = _tagged(PARTS, name, given)
    match part.get(part["type"]):
        case {"url": url}:
            _check_address(f"{name}.image_url.url", url)
        case {"data": data} | {"file_data": data} if not _is_inline(data):
            raise InvalidRequest(f"{name}: must hold the data itself, in base64")
    return part


def _tagged(kinds: Mapping[str, Collection[str]], name: str, given: Any) -> Json:
    """Check a `{"type": "x", "x": ...}`."""
    tagged = _sent(name, given)
    if not isinstance(kind := tagged.get("type"), str) or kind not in kinds:
        listed = ", ".join(kinds)
        raise InvalidRequest(f"{name}.type: {str(kind)[:40]!r} is not supported, only {listed}")
    beside = ("id", "extra_content") if kinds is CALLS else (*CACHE_MARKS, "namespace")
    _only(("type", kind, *beside), name, tagged)
    inner = f"{name}.{kind}"
    if kinds[kind]:
        tagged[kind] = _only(kinds[kind], inner, _sent(inner, tagged.get(kind)))
    elif not isinstance(tagged.get(kind), str):
        raise InvalidRequest(f"{inner}: must be text")
    return tagged


def _check_address(name: str, url: Any) -> None:
    """We never fetch an image, but a model server does, and it may stand in a private network."""
    if not (isinstance(url, str) and (url.startswith("data:") or _is_public(url))):
        raise InvalidRequest(f"{name}: must be a data: URL, or the http(s) URL of a public host")


def _is_public(url: str) -> bool:
    try:
        parts = urlsplit(url)
        host = parts.hostname or ""
        # Parsers disagree on where the host is if there is a backslash or a user name.
        if parts.scheme not in ("http", "https") or re.search(r"[\\@]", parts.netloc):
            return False
        return bool(PUBLIC_NAME.fullmatch(host)) or ipaddress.ip_address(host).is_global
    except ValueError:
        return False


def _is_inline(data: Any) -> bool:
    """Some vendors take an address in place of the data. Base64 has no colon."""
    return isinstance(data, str) and (data.startswith("data:") or ":" not in data)


def _seconds(text: str) -> float:
    try:
        return durationpy.from_str(f"{text}s" if text[-1].isdigit() else text).total_seconds()
    except (ValueError, OverflowError):
        raise InvalidRequest("deadline: must be seconds, or a span such as 30m or 8h") from None


def _sent(name: str, given: Any) -> Json:
    return {key: value for key, value in an_object(name, given).items() if key not in OUTPUT_ONLY}


def _each(name: str, items: Any) -> Iterator[tuple[str, Any]]:
    return ((f"{name}.{index}", item) for index, item in enumerate(a_list(name, items)))


def _only(allowed: Collection[str], name: str, members: Json) -> Json:
    for member in members:
        if member not in allowed:
            raise InvalidRequest(f"{name}{'.' if name else ''}{member[:60]}: is not supported")
    return members
