"""Learning from a provider's 400 what its model does not take, so that the call can be sent again.

What a model takes changes with each release, so no table could list it. A worker remembers each
refusal, and later calls are amended before they are sent. They may be any account's calls, so a
refusal is believed only in a vendor's exact words, which a caller's own text cannot imitate.
"""

import re
from collections.abc import Hashable, Iterator
from typing import Any

from sluiceway.providers import hints
from sluiceway.providers.lenient import as_object, as_objects, as_text
from sluiceway.providers.passing import PassedBody, like
from sluiceway.schemas import Json

MAX_REMEMBERED = 10_000
# Where a hint is in a request's body, in any wire format, and its name in chat form.
# `prompt_cache_options` is not among them, since we add it ourselves after a body is amended.
HINTS = {name: name for name in (*hints.SAMPLING, "prompt_cache_key", "prompt_cache_retention")} | {
    **dict.fromkeys(("verbosity", "text.verbosity"), "verbosity"),
    **dict.fromkeys(("reasoning_effort", "reasoning.effort"), "reasoning_effort"),
    "output_config.effort": "reasoning_effort",
    "reasoning.summary": "reasoning_summary",
    "thinking": "thinking",
    "prediction": "prediction",
    "safety_identifier": "safety_identifier",
    "stop": "stop",  # We then cut the answer ourselves.
}
LABELS = ("seed", "prompt_cache_key", "prediction", "safety_identifier", "stop")
UNSUPPORTED_CODES = ("unsupported_parameter", "unsupported_value")
REFUSED_HINT = re.compile(
    r"Unrecognized request argument supplied: (\w+)$"  # OpenAI's older models
    r"|`(\w+)` is deprecated for this model\.?$"  # Anthropic, as are the next two
    r'|"(thinking)\.type\.\w+" is not supported for this model(?!.*Extra inputs)'
    r"|adaptive (thinking) is not supported on this model\.?$"
    r'|Invalid JSON payload received\. Unknown name "(\w+)": '  # Gemini
    r"|property '(\w+)' is unsupported$",  # Groq
    re.DOTALL,
)
REFUSED_EFFORT = "This model does not support the effort parameter."
REFUSED_PREFILL = re.compile(r"This model does not support assistant message prefill(?!.*Extra)")
REFUSED_THINKING = re.compile(r"bound to a different|Invalid `signature` in `thinking`")
GO_ON = {"role": "user", "content": [{"type": "text", "text": "Go on."}]}
PREFILL = "prefill"


class Refusals:
    """What one provider has refused, as far as this process knows."""

    def __init__(self) -> None:
        self._refused: dict[Hashable, None] = {}  # Oldest first.

    def __bool__(self) -> bool:
        return bool(self._refused)

    def learn(self, request: Json, reply: Any) -> bool:
        """Remember what a 400 refuses. Return whether `amended` would now change the request."""
        error = as_object(as_object((as_objects(reply) or [reply])[0]).get("error"))
        message = as_text(error.get("message"))
        learned: list[Hashable] = []
        if REFUSED_THINKING.search(message) or error.get("code") == "invalid_encrypted_content":
            learned += _signatures(request)
        elif REFUSED_PREFILL.match(message):
            learned += [PREFILL] if _needs_a_new_turn(request) else []
        elif refused := _refused_path(error):
            learned += [key for path, key in _hints_in(request) if path == refused]
        self._refused |= dict.fromkeys(learned)
        while len(self._refused) > MAX_REMEMBERED + len(learned):
            del self._refused[next(iter(self._refused))]
        return bool(learned)

    def amended(self, request: Json) -> Json:
        if not self._refused:
            return request
        while paths := self._paths(request):  # Leaving one out can change the key of another.
            request = _without(request, paths[0])
        if any(signature in self._refused for signature in _signatures(request)):
            request = like(request, request | self._without_stale_reasoning(request))
        if PREFILL in self._refused and _needs_a_new_turn(request):
            request = request | {"messages": [*request["messages"], GO_ON]}
        return request

    def ignored(self, request: Json) -> set[str]:
        """The names of the hints that `amended` leaves out of this request."""
        sent = dict(_hints_in(self.amended(request)))
        return {HINTS[path] for path, _ in _hints_in(request) if path not in sent} - {"stop"}

    def _paths(self, request: Json) -> list[str]:
        return [path for path, key in _hints_in(request) if key in self._refused]

    def _without_stale_reasoning(self, request: Json) -> Json:
        """Reasoning that came after the refusal stays, since it belongs to the amended history."""
        if "input" in request:
            return {"input": list(self._items(request["input"]))}
        return {"messages": list(self._turns(request["messages"]))}

    def _items(self, items: list[Json]) -> Iterator[Json]:
        """An id ties an item to the reasoning before it, so it is left out with that reasoning."""
        is_tied = False
        for item in items:
            if item.get("type") == "reasoning":
                is_tied = _signature(item) in self._refused
                yield from () if is_tied else [item]
            else:
                yield {key: item[key] for key in item if key != "id"} if is_tied else item

    def _turns(self, messages: list[Json]) -> Iterator[Json]:
        for message in messages:
            blocks = as_objects(message.get("content"))
            kept = [block for block in blocks if _signature(block) not in self._refused]
            if len(kept) == len(blocks):
                yield message
            elif kept:
                yield message | {"content": kept}


def _refused_path(error: Json) -> str:
    if error.get("code") in UNSUPPORTED_CODES:
        return as_text(error.get("param"))
    if error.get("message") == REFUSED_EFFORT:
        return "output_config.effort"
    found = REFUSED_HINT.match(as_text(error.get("message")))
    return next(filter(None, found.groups())) if found else ""


def _hints_in(request: Json) -> Iterator[tuple[str, Hashable]]:
    """Each hint's path, and the key under which a refusal of it is remembered.

    A model may take one value and refuse another, or take a hint only while it does not reason,
    or only on one of its two APIs.
    """
    reasons = "none" not in (_at(request, "reasoning_effort"), _at(request, "reasoning.effort"))
    # A reply that passes through cannot be cut at a stop sequence.
    skipped = "stop" if isinstance(request, PassedBody) else None
    for path in HINTS:
        if path != skipped and (value := _at(request, path)) is not None:
            shown = "" if path in LABELS else repr(value)[:200]
            yield path, (path, shown, reasons, "input" in request)


def _at(request: Json, path: str) -> Any:
    outer, _, inner = path.partition(".")
    return as_object(request.get(outer)).get(inner) if inner else request.get(outer)


def _without(request: Json, path: str) -> Json:
    outer, _, inner = path.partition(".")
    if inner and (rest := _without(request[outer], inner)):
        return like(request, request | {outer: rest})
    return like(request, {key: request[key] for key in request if key != outer})


def _signatures(request: Json) -> list[Hashable]:
    """The keys of the signed reasoning, unless the caller has said what to do if it is stale."""
    if "block_binding" in as_object(request.get("thinking")):
        return []
    messages = as_objects(request.get("messages"))
    blocks = (block for message in messages for block in as_objects(message.get("content")))
    return [
        key for each in (*blocks, *as_objects(request.get("input"))) if (key := _signature(each))
    ]


def _signature(block: Json) -> str | None:
    if block.get("type") not in ("thinking", "redacted_thinking", "reasoning"):
        return None
    signed = as_text(block.get("signature") or block.get("data") or block.get("encrypted_content"))
    return hints.opaque(signed) if signed else None


def _needs_a_new_turn(request: Json) -> bool:
    """Whether a translated conversation ends with the assistant, to which OpenAI adds a turn."""
    last = (as_objects(request.get("messages")) or [{}])[-1]
    return last.get("role") == "assistant" and not isinstance(request, PassedBody)
