"""How the vendors that speak OpenAI's formats differ, and the rules that they share.

The simulator is stricter than the real services in two ways, to expose a careless client: it
refuses members of a message that another vendor wrote, and it accepts a placeholder for a
signature or for reasoning only on a tool call that it did not make itself.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from . import schemas
from .steps import invalid

Json = dict[str, Any]
# What counts against a token limit: of the prompt and the cap, their sum or the larger; or the
# prompt at once and the output when it has been produced.
TokenRule = Literal["sum", "larger", "used"]

_OPENAI_PARAMETERS = {
    *("model", "stream", "stream_options", "store", "metadata", "moderation", "service_tier"),
    *("temperature", "top_p", "top_logprobs", "tools", "tool_choice", "parallel_tool_calls"),
    *("user", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}


@dataclass(frozen=True)
class Vendor:
    name: str | None
    tpm_counts: TokenRule = "sum"
    reasons: bool = False  # Whether it reasons without being asked.
    members: tuple[str, ...] = ()  # What it accepts in a message beyond OpenAI's members.
    has_responses: bool = True
    reasons_beyond_cap: bool = False

    @property
    def is_openai(self) -> bool:
        return self.name in ("openai", "azure")


VENDORS = {
    vendor.name: vendor
    for vendor in (
        Vendor(None),
        Vendor("openai", "larger"),
        Vendor("azure", "sum"),
        Vendor("gemini", "used", reasons=True, members=("extra_content",), has_responses=False),
        Vendor(
            "deepseek", "used", reasons=True, members=("reasoning_content",), has_responses=False
        ),
        Vendor("openrouter", "used", members=("reasoning", "reasoning_details")),
        Vendor(
            "xai", "used", reasons=True, members=("reasoning_content",), reasons_beyond_cap=True
        ),
        Vendor("vllm", members=("reasoning", "reasoning_content")),
        Vendor("sglang", members=("reasoning_content",)),
        Vendor("llamacpp", members=("reasoning_content",)),
        Vendor("ollama", members=("reasoning",)),
    )
}


def sign(*parts: Any) -> str:
    """A signature that can be checked later with no stored state."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def check_members(value: Json, known: set[str], where: str) -> None:
    if unknown := sorted(value.keys() - known):
        name = f"{where}.{unknown[0]}"
        raise invalid(f"Unknown parameter: '{name}'.", param=name, code="unknown_parameter")


def check_tool_name(name: str) -> None:
    if not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
        raise invalid("Invalid tool name: it must match '^[a-zA-Z0-9_-]{1,64}$'.")


def check_openai_parameters(body: Json, own: set[str], effort: str | None) -> None:
    """The rules that both of OpenAI's APIs have. `own` are the parameters that only one has."""
    for name in body.keys() - own - _OPENAI_PARAMETERS:
        raise invalid(f"Unknown parameter: '{name}'.", param=name, code="unknown_parameter")
    for name in body.keys() & {"safety_identifier", "prompt_cache_key"}:
        if len(body[name] or "") > 64:
            raise invalid(f"Invalid '{name}': string too long.", param=name)
    if body["model"].startswith("gpt-6") and effort != "none":
        for name in ("temperature", "top_p"):
            if body.get(name) not in (None, 1):
                message = f"Unsupported parameter: '{name}' is not supported with this model."
                raise invalid(message, param=name, code="unsupported_parameter")


def check_format(format_: Json, texts: list[str], vendor: Vendor) -> None:
    """Refuse a request for JSON that the vendor would refuse."""
    if format_.get("type") == "json_object" and not any("json" in text.lower() for text in texts):
        raise invalid("The messages must contain the word 'json' to use 'json_object'.")
    if format_.get("type") != "json_schema":
        return
    if vendor.name == "deepseek":
        raise invalid("This response_format type is unavailable now", code="invalid_request_error")
    if not vendor.is_openai:
        return
    if format_["schema"].get("type") != "object":
        raise invalid("Invalid schema: the root must be of type 'object'.")
    for part in schemas.walk(format_["schema"]) if format_.get("strict") else ():
        if not part.keys() & {"type", "$ref", "anyOf"}:
            raise invalid("Invalid schema: every schema must have a 'type' key.")
        if part.get("type") == "object" and part.get("additionalProperties") is not False:
            raise invalid("Invalid schema: 'additionalProperties' must be supplied and be false.")
        if set(part.get("properties", ())) != set(part.get("required", ())):
            raise invalid("Invalid schema: 'required' must include every key in properties.")
