"""What each `kind` of provider has around its bodies: its paths, its headers and its batch API."""

from urllib.parse import quote

from sluiceway.calls.call import Call, Unsupported
from sluiceway.config.sections import ProviderSettings
from sluiceway.providers.anthropic.batches import AnthropicBatches
from sluiceway.providers.anthropic.messages import VERSION
from sluiceway.providers.batches import BatchApi
from sluiceway.providers.openai.batches import OpenAIBatches
from sluiceway.providers.openai.responses import Responses
from sluiceway.providers.passing import PassedBody, like
from sluiceway.providers.redaction import api_key, configured_headers
from sluiceway.schemas import Json

Addressed = tuple[str, Json]  # A path under the provider's address, and the body to post there.

VERSION_HEADER = "anthropic-version"
VERTEX_VERSIONS = {"2023-06-01": "vertex-2023-10-16"}  # Where its name for a version differs.


class Endpoint:
    """A server that is compatible with OpenAI. The other kinds say how they differ from it."""

    batch_api: type[BatchApi] = OpenAIBatches

    def __init__(self, settings: ProviderSettings) -> None:
        self._settings = settings

    def headers(self) -> dict[str, str]:
        """The headers of every request. A credential adds its own to each."""
        return configured_headers(self._settings)

    def calling(self, path: str, body: Json) -> Addressed:
        """The request that makes a call, given its wire format's path and its prepared body."""
        return path, body

    def counting(self, call: Call, body: Json) -> Addressed:
        """The free request that counts a call's prompt. Raises `Unsupported` if there is none."""
        raise Unsupported("This provider does not count tokens")


class OpenAIEndpoint(Endpoint):
    def counting(self, call: Call, body: Json) -> Addressed:
        if call.texts:
            return super().counting(call, body)
        if "input" not in body:  # Chat Completions cannot count.
            settings = self._settings
            body = Responses(settings.model, settings.vendor, is_openai=True).request(call)
        members = ("input", "instructions", "text", "reasoning", "parallel_tool_calls")
        return "responses/input_tokens", _prompt_of(body, members)


class AnthropicEndpoint(Endpoint):
    batch_api = AnthropicBatches

    def headers(self) -> dict[str, str]:
        headers, key = {VERSION_HEADER: VERSION}, api_key(self._settings)
        # Anthropic takes a bearer token, but many servers that imitate it know only this header.
        if key and self._settings.vendor_rules.takes_x_api_key:
            headers["x-api-key"] = key
        return headers | super().headers()

    def counting(self, call: Call, body: Json) -> Addressed:
        members = ("messages", "system", "prefill", "thinking", "output_config")
        return "messages/count_tokens", _prompt_of(body, members)


class VertexClaudeEndpoint(AnthropicEndpoint):
    """Vertex takes the model in the path, and the API's version in the body."""

    def headers(self) -> dict[str, str]:
        return _without(super().headers(), VERSION_HEADER)

    def calling(self, path: str, body: Json) -> Addressed:
        method = "streamRawPredict" if body.get("stream") else "rawPredict"
        return self._predicting(body["model"], method, like(body, _without(body, "model")))

    def counting(self, call: Call, body: Json) -> Addressed:
        _, prompt = super().counting(call, body)
        return self._predicting("count-tokens", "rawPredict", prompt)

    def _predicting(self, model: str, method: str, body: Json) -> Addressed:
        callers = dict(body.headers) if isinstance(body, PassedBody) else {}
        version = (super().headers() | callers)[VERSION_HEADER]
        members = body | {"anthropic_version": VERTEX_VERSIONS.get(version, version)}
        path = f"publishers/anthropic/models/{quote(model, safe='@')}:{method}"
        return path, PassedBody(members, _without(callers, VERSION_HEADER))


BY_KIND = {"compatible": Endpoint, "openai": OpenAIEndpoint, "anthropic": AnthropicEndpoint}


def endpoint_of(settings: ProviderSettings) -> Endpoint:
    if settings.is_claude_on_vertex:
        return VertexClaudeEndpoint(settings)
    return BY_KIND[settings.kind](settings)


def _prompt_of(body: Json, members: tuple[str, ...]) -> Json:
    """The body with only what a count takes: these members, and those that every API has."""
    names = ("model", "tools", "tool_choice", *members)
    return like(body, {name: body[name] for name in names if name in body})


def _without(members: Json, name: str) -> Json:
    return {each: value for each, value in members.items() if each != name}
