"""Asking a provider how many tokens a prompt has. Anthropic and OpenAI answer that for free."""

from sluiceway.calls.call import Call, Unsupported
from sluiceway.config.sections import ProviderSettings
from sluiceway.providers.http import transport
from sluiceway.providers.lenient import as_object, parse
from sluiceway.providers.openai.responses import Responses
from sluiceway.providers.passing import like
from sluiceway.schemas import Json

# By `kind`: the endpoint, and the members of a call's body that it takes.
_SHARED = ("model", "tools", "tool_choice")
_ENDPOINTS = {
    "anthropic": (
        "messages/count_tokens",
        (*_SHARED, "messages", "system", "prefill", "thinking", "output_config"),
    ),
    "openai": (
        "responses/input_tokens",
        (*_SHARED, "input", "instructions", "text", "reasoning", "parallel_tool_calls"),
    ),
}


async def count(
    connection: transport.Transport, settings: ProviderSettings, call: Call, body: Json
) -> int | None:
    """Count the prompt of this call, whose body has been prepared. None if the provider won't."""
    if settings.kind not in _ENDPOINTS or call.texts:
        return None
    path, members = _ENDPOINTS[settings.kind]
    try:
        if settings.kind == "openai" and "input" not in body:  # Chat Completions cannot count.
            body = Responses(settings.model, settings.vendor, is_openai=True).request(call)
        asked = like(body, {name: body[name] for name in members if name in body})
        async with connection.request(path, asked) as reply:
            data = await transport.read(reply, transport.MAX_ERROR)
    except (Unsupported, transport.ReplyTooLarge, *transport.TRANSPORT_ERRORS):
        return None
    tokens = as_object(parse(data.decode(errors="replace"))).get("input_tokens")
    return tokens if reply.status == 200 and type(tokens) is int and tokens > 0 else None
