"""A provider that is reached over HTTP, in any wire format."""

import asyncio
import re
from dataclasses import replace
from difflib import get_close_matches
from typing import Any
from urllib.parse import urlsplit

from sluiceway.calls.call import Call, Fault, Response, Unsupported
from sluiceway.config.sections import ProviderSettings
from sluiceway.config.vendors import OwnServer
from sluiceway.providers.adapter import Adapter
from sluiceway.providers.base import OnEvent
from sluiceway.providers.credentials.renewal import Credential
from sluiceway.providers.credentials.token import NoToken
from sluiceway.providers.endpoints import endpoint_of
from sluiceway.providers.http import streams, transport
from sluiceway.providers.http.gauges import Gauges
from sluiceway.providers.lenient import as_object, as_objects, as_text
from sluiceway.providers.openai.embeddings import MAX_VECTOR_BYTES, Embeddings
from sluiceway.providers.passing import ANY_MESSAGES, PassedBody
from sluiceway.providers.tools import Rewritten
from sluiceway.schemas import Json

PROBE_TIMEOUT = 15
# It is final, since another call would be paid for in full and most likely be as large.
TOO_LARGE = Fault("invalid_response", "The reply is over 20 MB", is_final=True)


class HttpProvider:
    def __init__(self, settings: ProviderSettings) -> None:
        self._model, self._vendor = settings.model, settings.vendor_rules
        self._is_cloud_claude = settings.is_claude and not self._vendor.lists_models
        self._adapter, self._endpoint = Adapter(settings), endpoint_of(settings)
        self._credential = (
            Credential(settings, self._adapter.redactor) if settings.credential else None
        )
        url, headers = urlsplit(settings.url), self._endpoint.headers()
        self._transport = transport.Transport(url, headers, self._credential)
        self.gauges = Gauges(self._vendor.own_server or OwnServer(), self._transport)
        # Also where `batch` is off, since batches from before that have to be collected.
        self.batches = self._endpoint.batch_api(self._adapter, self._transport, settings.timeout)

    def prepare(self, call: Call) -> Json:
        return self._adapter.prepare(call)

    def ignored(self, call: Call) -> list[str]:
        return self._adapter.ignored(call)

    async def wait_for_token(self) -> Fault | None:
        """Wait until a call could be sent at once. Return the fault if the credential fails.

        `send` would wait too, but a caller that stops it could not tell that nothing was sent.
        """
        try:
            if self._credential:
                await self._credential.token()
        except NoToken as error:
            return Fault("network", str(error))
        return None

    async def send(self, body: Json, on_event: OnEvent) -> Response:
        """Send one request, once. A failure is returned as the response's `fault`."""
        on_event = on_event if body.get("stream") else lambda _: None
        relay = (
            streams.RawRelay(on_event)
            if isinstance(body, PassedBody)
            else streams.Relay(on_event, self._adapter.holds_text(body), Rewritten(body))
        )
        try:
            response = await self._exchange(body, relay)
        except transport.StaleToken as error:
            return self._adapter.failed("rejected", error.fault)
        except transport.ReplyTooLarge:
            return self._adapter.failed("uncertain", TOO_LARGE)
        except transport.TRANSPORT_ERRORS as error:
            unsent = isinstance(error, transport.CONNECT_ERRORS)
            fault = Fault("network", transport.describe(error))
            return self._adapter.failed("unsent" if unsent else "uncertain", fault)
        relay.complete(response)
        if response.fault and relay.has_output and response.billing == "rejected":
            return replace(response, billing="uncertain")  # The work so far may be billed.
        return response

    async def count(self, call: Call, body: Json) -> int | None:
        """Have the provider count a prepared call's prompt, which is free. None if it will not."""
        try:
            async with self._ask_count(call, body) as reply:
                data = await transport.read(reply, transport.MAX_ERROR)
        except (Unsupported, transport.ReplyTooLarge, *transport.TRANSPORT_ERRORS):
            return None
        tokens = as_object(self._adapter.decode(data)).get("input_tokens")
        return tokens if reply.status == 200 and type(tokens) is int and tokens > 0 else None

    async def close(self) -> None:
        if self._credential:
            self._credential.close()
        await self._transport.close()

    async def probe(self) -> Fault | None:
        """Check the address, the key and the model's name, by a request that is free.

        That is the list of models. Claude has none in a cloud, so there it counts a short prompt.
        """
        if self._credential:
            await self._credential.token()
        try:
            async with asyncio.timeout(PROBE_TIMEOUT):
                fault = await (self._probe_count() if self._is_cloud_claude else self._probe_list())
        except transport.ReplyTooLarge:
            fault = self._unlisted(None)
        except TimeoutError:
            fault = Fault("timeout", f"No answer within {PROBE_TIMEOUT} s")
        except transport.TRANSPORT_ERRORS as error:
            fault = Fault("network", transport.describe(error))
        return fault and self._adapter.failed("unsent", fault).fault

    async def _probe_list(self) -> Fault | None:
        async with self._transport.request("models") as reply:
            body = self._adapter.decode(await transport.read(reply))
        if reply.status < 300 or reply.status in (404, 405):
            return self._unlisted(body)
        return self._adapter.read({}, reply.status, body, transport.headers_of(reply)).fault

    async def _probe_count(self) -> Fault | None:
        call = Call(ANY_MESSAGES, max_tokens=1, params={})
        async with self._ask_count(call, self.prepare(call)) as reply:
            body = self._adapter.decode(await transport.read(reply))
        if reply.status < 300:
            return None
        fault = self._adapter.read({}, reply.status, body, transport.headers_of(reply)).fault
        # A cloud may serve a model whose prompts it cannot count, so that refusal proves nothing.
        return replace(fault, kind="unknown") if fault and fault.kind == "bad_request" else fault

    def _ask_count(self, call: Call, body: Json) -> transport.Exchange:
        return self._transport.request(*self._endpoint.counting(call, body), is_free=True)

    async def _exchange(self, body: Json, relay: streams.Relay) -> Response:
        adapter, wire = self._adapter, self._adapter.wire_for(body)
        async with self._transport.request(*self._endpoint.calling(wire.path, body)) as reply:
            status, headers = reply.status, transport.headers_of(reply)
            content_type = headers.get("content-type", "")
            if status >= 300 or not streams.is_stream(content_type, bool(body.get("stream"))):
                texts = len(body["input"]) if isinstance(wire, Embeddings) else 0
                data = await transport.read(reply, transport.MAX_REPLY + texts * MAX_VECTOR_BYTES)
                return adapter.read(body, status, adapter.decode(data), headers)
            parser = wire.stream_parser()
            if problem := await streams.follow(reply, parser, relay):
                fault = Fault("network", f"The stream broke off: {problem}")
                return adapter.failed("uncertain", fault, parser.reply(), headers)
            return adapter.read(body, status, parser.reply(), headers)

    def _unlisted(self, listing: Any) -> Fault | None:
        """Return a fault if the provider's list of models shows that it lacks ours."""
        if isinstance(listing, dict):
            if listing.get("has_more"):
                return None  # It may be on another page.
            listing = listing.get("data")
        if not self._vendor.lists_models:
            return None
        if not isinstance(listing, list):
            return Fault("bad_request", "It has no list of models: should `base_url` end in /v1?")
        models = as_objects(listing)
        if len(models) == 1 and models[0].get("owned_by") == "llamacpp":
            return None  # With one model, it answers to any name.
        names = [as_text(model.get("id")) for model in models]
        names += [re.sub(r"-\d{8}$", "", name) for name in names]  # Anthropic lists no aliases.
        if "*" in names:
            return None  # It answers to any name, as `sluiceway simulate` does.
        if {self._model, f"{self._model}:latest", f"models/{self._model}"}.intersection(names):
            return None
        nearest = ", ".join(get_close_matches(self._model, set(names), cutoff=0)) or "none"
        return Fault("bad_request", f"The model {self._model} is not listed. Nearest: {nearest}")
