"""From a call in its caller's dialect to the call that one provider gets."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from sluiceway.anthropic_format import requests as anthropic
from sluiceway.calls.call import Call, Origin
from sluiceway.calls.tools import is_hosted, name_of
from sluiceway.config.sections import ProviderSettings
from sluiceway.dialects import history
from sluiceway.dialects.table import DIALECTS, Rules, passes_through
from sluiceway.errors import InvalidRequest
from sluiceway.openai_format import responses
from sluiceway.schemas import LEFT_OUT, Dialect, Json, Request

TO_CHAT: dict[Dialect, Callable[[Json], Json]] = {
    "responses": responses.fields,
    "messages": anthropic.fields,
}
# The members whose values are themselves messages, parts or tools, and not the caller's own data.
NESTED = frozenset(
    {"content", "output", "source", "tools", "tool_calls", "function", "custom"}
    | {"image_url", "input_audio", "file"}
)
# These name an earlier reply under the operator's account, only to explain a miss of the cache.
NEVER_SENT = ("diagnostics",)


def for_provider(call: Call, request: Request, provider: ProviderSettings) -> Call:
    """The call as it passes through to this provider, or else its translation into chat form.

    The names of the members that it leaves out are in the parameter `left_out`. It never raises:
    a call that this provider cannot take says why in `unsupported`.
    """
    if request.dialect is None:
        return call
    passes, params = passes_through(request, provider), dict(request.params)
    left_out: list[str] = [*params.pop(LEFT_OUT, ())]
    left_out += [name for name in NEVER_SENT if params.pop(name, None)]
    try:
        allowed = provider.hosted_tools if passes else ()
        messages = leave_out_hosted_tools(params, call.messages, allowed, left_out)
        if passes or request.dialect == "chat":
            rules = DIALECTS[request.dialect]
            messages = history.for_provider(request.dialect, messages, provider)
            if not passes or provider.vendor != rules.vendor:
                params, messages = _KnownOnly(rules, left_out, allowed).body(params, messages)
        else:
            params, messages = _in_chat_form(request.dialect, params, messages, left_out)
            call = replace(call, is_translated=True)
    except InvalidRequest as error:
        return replace(call, params=provider.params, unsupported=str(error))
    if request.temperature is not None:
        params["temperature"] = request.temperature
    origin = Origin(request.dialect, request.body_order, request.headers, frozenset(params))
    if left_out:
        params[LEFT_OUT] = list(dict.fromkeys(left_out))
    return replace(
        call, messages=messages, params=provider.params | params, origin=origin if passes else None
    )


def _in_chat_form(
    dialect: Dialect, params: Json, messages: list[Json], left_out: list[str]
) -> tuple[Json, list[Json]]:
    """Translate a body. The translation refuses the types that it does not know."""
    rules = DIALECTS[dialect]
    params, messages = _KnownOnly(rules, left_out, checks_types=False).body(params, messages)
    fields = TO_CHAT[dialect](params | {rules.conversation: messages})
    params = fields["params"]
    left_out += params.pop(LEFT_OUT, ())
    if fields["temperature"] is not None:
        params["temperature"] = fields["temperature"]
    # Members that came back in a reasoning item or a thinking block are the caller's word too.
    messages = history.only_reasoning(fields["messages"])
    return params, _KnownOnly(DIALECTS["chat"], left_out).parts(rules.conversation, messages)


def leave_out_hosted_tools(
    params: Json, messages: list[Json], allowed: Collection[str], left_out: list[str]
) -> list[Json]:
    """Remove the hosted tools that the operator has not allowed from `params`, in place.

    Return the messages without any hosted tool, since holds count only those in `params`.
    """
    removed: list[Json] = []

    def kept(tools: list[Json], names: Collection[str]) -> list[Json]:
        removed.extend(hosted := [t for t in tools if is_hosted(t) and name_of(t) not in names])
        return [tool for tool in tools if tool not in hosted] if hosted else tools

    if "tools" in params:
        params["tools"] = kept(params["tools"], allowed)
    offered, messages = list(params.get("tools", ())), list(messages)
    for index, item in enumerate(messages):
        if item.get("type") == "additional_tools":
            messages[index] = item | {"tools": kept(item["tools"], ())}
            offered += messages[index]["tools"]
    for tool in removed:
        if _is_forced(tool, params.get("tool_choice")) or all(map(is_hosted, offered)):
            raise InvalidRequest(
                f"tools: the hosted tool {name_of(tool)[:60]!r} is not allowed on this model. It"
                " needs a provider of the same API that lists it in `hosted_tools`."
            )
        left_out.append(name_of(tool))
    return messages


def _is_forced(tool: Json, choice: Any) -> bool:
    match choice:
        case {"type": "tool", "name": name}:
            return bool(name == tool.get("name"))
        case {"type": "allowed_tools", "tools": list(choices)}:
            return any(_is_forced(tool, each) for each in choices)
        case dict():
            return name_of(choice) == name_of(tool)
    return False


class _KnownOnly:
    """Copies a body without the members that its dialect is not known to have."""

    def __init__(
        self,
        rules: Rules,
        left_out: list[str],
        hosted: Collection[str] = (),
        checks_types: bool = True,
    ) -> None:
        self._rules, self._left_out = rules, left_out
        self._hosted, self._checks_types = hosted, checks_types

    def body(self, params: Json, messages: list[Json]) -> tuple[Json, list[Json]]:
        kept = self._only(self._rules.params, params)
        for name in kept.keys() & {"tools", "system"}:
            kept[name] = self.parts(name, kept[name])
        return kept, self.parts(self._rules.conversation, messages)

    def parts(self, field: str, node: Any) -> Any:
        """A message, a part or a tool, or a list of them. An unknown type cannot be left out."""
        if isinstance(node, list):
            return [self.parts(field, each) for each in node]
        if not isinstance(node, dict) or (kind := name_of(node)).startswith((*self._hosted,)):
            return node
        if self._checks_types and kind and kind not in self._rules.types:
            raise InvalidRequest(f"{field}: this model takes nothing of the type {kind[:40]!r}")
        kept = self._only(self._rules.members, node)
        for name in kept.keys() & NESTED:
            kept[name] = self.parts(field, kept[name])
        return kept

    def _only(self, known: frozenset[str], members: Json) -> Json:
        if members.keys() <= known:
            return dict(members)
        self._left_out += [name for name in members if name not in known]
        return {name: value for name, value in members.items() if name in known}
