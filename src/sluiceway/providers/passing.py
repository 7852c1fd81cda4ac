"""The body of a call that passes through: the caller's own, with our model and our cap."""

from collections.abc import Mapping
from dataclasses import replace

from sluiceway.calls.call import Call, Origin
from sluiceway.calls.tools import TAKES_MAX_USES, is_hosted, most_uses, name_of, offered
from sluiceway.dialects.table import DIALECTS, ECHOED
from sluiceway.providers.wire import WireFormat
from sluiceway.schemas import Json

CHAT_CAPS = ("max_tokens", "max_completion_tokens")
MERGED = (
    "reasoning",
    "text",
    "output_config",
)  # Each gathers several of chat's parameters.
ANY_MESSAGES = [{"role": "user", "content": "Hello"}]


class PassedBody(Json):
    """A request's body whose reply is to reach the caller as it is, and its caller's headers."""

    def __init__(self, members: Json, headers: Mapping[str, str]) -> None:
        super().__init__(members)
        self.headers = headers


def like(body: Json, members: Json) -> Json:
    """Return a body with these members in place of `body`'s. It passes through if that one does."""
    return PassedBody(members, body.headers) if isinstance(body, PassedBody) else members


def passed_body(call: Call, origin: Origin, wire: WireFormat) -> PassedBody:
    """Build the body with its members in the caller's order. Those that we add come last."""
    order = origin.body_order
    if origin.dialect == "chat":  # The job has it in the wire format's own terms already.
        members = wire.request(call)
        cap = next((name for name in CHAT_CAPS if name in members), "")
        order = [cap if name in CHAT_CAPS else name for name in order]
    else:
        members = _members(call, origin, wire)
    if "stream" in order:
        members["stream"] = call.stream
    return PassedBody(_in_order(members, order), origin.headers)


def without_echo(reply: Json, request: Json) -> Json:
    """A reply in the form that is stored. See `ECHOED`."""
    same = (name for name in ECHOED if request.get(name) and request[name] == reply.get(name))
    return reply | dict.fromkeys(same, True)


def with_betas(ours: Mapping[str, str], callers: Mapping[str, str]) -> dict[str, str]:
    """The provider's headers with the caller's over them. The betas of both are kept."""
    headers = {**ours, **callers}
    for name in ours.keys() & callers.keys():
        if name.endswith("-beta"):
            betas = (each.strip() for each in f"{callers[name]},{ours[name]}".split(","))
            headers[name] = ",".join(dict.fromkeys(betas))
    return headers


def operators_part(call: Call, origin: Origin) -> Call:
    """The call with only the provider's own `params`, which are in chat form."""
    params = {name: call.params[name] for name in call.params if name not in origin.params}
    return replace(call, messages=ANY_MESSAGES, params=params, schema=None, origin=None)


def _in_order(members: Json, order: list[str]) -> Json:
    """Sort an object's members. A name with a dot in it gives the place of an inner member."""
    ordered = {name: members[name] for name in order if name in members} | members
    for outer in ordered.keys() & {"response_format", "json_schema"}:
        inner = [name.partition(".")[2] for name in order if name.startswith(f"{outer}.")]
        if inner and isinstance(ordered[outer], dict):
            ordered[outer] = _in_order(ordered[outer], inner)
    return ordered


def _members(call: Call, origin: Origin, wire: WireFormat) -> Json:
    members = wire.request(operators_part(call, origin))
    callers = {name: call.params[name] for name in origin.params - {"store"}}
    for name in MERGED:
        if isinstance(callers.get(name), dict) and name in members:
            callers[name] = callers[name] | members[name] | callers[name]
    members |= callers | {DIALECTS[origin.dialect].conversation: call.messages}
    # The hold covers only so many uses of a hosted tool, so the provider is told that bound.
    hosted = [tool for tool in offered(callers) if is_hosted(tool)]
    if hosted and origin.dialect == "responses":
        members["max_tool_calls"] = min(most_uses(tool, callers) for tool in hosted)
    elif hosted:
        members["tools"] = [_bounded(tool) for tool in callers["tools"]]
    return members


def _bounded(tool: Json) -> Json:
    return tool | {"max_uses": most_uses(tool, {})} if name_of(tool) in TAKES_MAX_USES else tool
