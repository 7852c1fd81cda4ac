"""The parameters that a call can do without, and what stands in for them.

A hint tunes an answer, its speed or its price, but not its form. A model that does not take a hint
still answers, and the reply's `ignored` names the hint.
"""

import hashlib
from dataclasses import replace

from sluiceway.calls.call import Call
from sluiceway.providers.lenient import as_object, text_of
from sluiceway.requests.structured import with_instruction
from sluiceway.schemas import LEFT_OUT, Json

OPEN_MODELS_SAMPLING = frozenset({"top_k", "min_p", "repetition_penalty"})
PENALTIES = frozenset({"presence_penalty", "frequency_penalty"})
OPENAI_CACHE = frozenset({"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"})
NOT_OPENAIS = OPEN_MODELS_SAMPLING | {"thinking"}
SAMPLING = frozenset({"temperature", "top_p", "seed", *PENALTIES, *OPEN_MODELS_SAMPLING})
ZERO_MATTERS = frozenset({"temperature", "top_p", "seed"})

JSON_MODE = "Give your final answer as one JSON object, and nothing else."
MAX_LABEL = 64  # OpenAI's limit on a user's id and on a cache key.


def without(call: Call, left_out: set[str]) -> Call:
    """Take these hints out of a call. JSON mode becomes a line of the system message."""
    if not left_out and LEFT_OUT not in call.params:
        return call
    params = {k: v for k, v in call.params.items() if k not in left_out and k != LEFT_OUT}
    if "response_format" in left_out and call.schema is None and call.origin is None:
        return replace(call, messages=with_instruction(call.messages, JSON_MODE), params=params)
    return replace(call, params=params)


def is_json_mode(params: Json) -> bool:
    return as_object(params.get("response_format")).get("type") == "json_object"


def asks_for_json(request: Json) -> bool:
    """Whether `without` put JSON mode in the prompt of this body for the Messages API."""
    return JSON_MODE in text_of(request.get("system") or "")


def left_out_earlier(params: Json) -> list[str]:
    names = params.get(LEFT_OUT)
    return [str(name) for name in names] if isinstance(names, list) else []


def named(left_out: set[str], params: Json) -> set[str]:
    """The hints that are worth naming. A penalty of 0, say, asks for what happens anyway."""
    given = {name for name in left_out if params.get(name, True) is not None}
    return {name for name in given if params.get(name, True) or name in ZERO_MATTERS}


def opaque(label: str) -> str:
    """Return a stable stand-in for an id that a vendor would refuse for its length or its form."""
    return hashlib.blake2b(label.encode(errors="replace"), digest_size=12).hexdigest()


def only_anthropics(params: Json) -> set[str]:
    """The hints in a form that only the Messages API has. `for_openai` translates the others."""
    output = as_object(params.get("output_config")).keys() - {"effort", "format"}
    names = {f"output_config.{name}" for name in output}
    if as_object(params.get("thinking")).get("type") == "adaptive":
        names.add("thinking")
    if isinstance(params.get("context_management"), dict):
        names.add("context_management")
    return names


def for_openai(params: Json) -> Json:
    """Give hints the form that OpenAI's APIs take, and drop tool settings that have no tools."""
    params = dict(params)
    if (output := as_object(params.get("output_config"))) and "format" not in output:
        del params["output_config"]
        if "effort" in output:
            params.setdefault("reasoning_effort", output["effort"])
    if as_object(params.get("metadata")).keys() == {"user_id"} and not params.get("store"):
        params.setdefault("user", params.pop("metadata")["user_id"])
    for name in ("user", "safety_identifier", "prompt_cache_key"):
        if isinstance(label := params.get(name), str) and len(label) > MAX_LABEL:
            params[name] = opaque(label)
    if not params.get("tools") and params.get("tool_choice") in (None, "auto", "none"):
        for name in ("tools", "tool_choice", "parallel_tool_calls"):
            params.pop(name, None)
    return params
