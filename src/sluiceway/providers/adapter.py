"""From a call to a request body, and from a reply to a `Response`, with no I/O.

Live calls and the lines of a provider's batch both go through here.
"""

import time
from dataclasses import replace
from typing import Any

from sluiceway.calls.call import Call, Fault, Origin, Response, Tokens
from sluiceway.config.sections import ProviderSettings
from sluiceway.config.vendors import VENDORS
from sluiceway.providers import hints, history, usage
from sluiceway.providers.anthropic.messages import VERSION, Messages
from sluiceway.providers.http import limits
from sluiceway.providers.http.errors import translate
from sluiceway.providers.lenient import as_object, as_objects, as_text, parse
from sluiceway.providers.openai.chat import Chat
from sluiceway.providers.openai.embeddings import Embeddings
from sluiceway.providers.openai.responses import Responses
from sluiceway.providers.passing import PassedBody, operators_part, passed_body, without_echo
from sluiceway.providers.redaction import Redactor, configured_headers, storable
from sluiceway.providers.refusals import Refusals
from sluiceway.providers.tools import Rewritten
from sluiceway.providers.wire import ParsedReply, WireFormat
from sluiceway.requests import structured
from sluiceway.requests.extraction import candidates
from sluiceway.schemas import Billing, Json

MAX_MESSAGE = 500
MAX_LABEL = 200
MAX_PAGE = 2_000  # How much of a reply that is not JSON goes into the ledger.
REQUEST_ID_HEADERS = ("x-request-id", "request-id", "apim-request-id", "x-amzn-requestid")
# A proxy lost its connection to the model, which may have done the work all the same.
GATEWAY_STATUSES = (502, 504, 520, 524)
EMPTY = Fault("invalid_response", "The reply holds no text and no tool call")


class Adapter:
    def __init__(self, settings: ProviderSettings) -> None:
        self._settings, self._vendor = settings, settings.vendor_rules
        self.redactor = Redactor(settings)
        self._wire = _wire_format(settings)
        self._responses = Responses(settings.model, settings.vendor, _is_openai(settings))
        self._refusals = Refusals()
        # Some of OpenAI's models take tools only on Responses. Their first refusal tells which.
        self._may_switch = settings.kind == "openai" and settings.api is None
        self._tools_need_responses = False

    def prepare(self, call: Call) -> Json:
        """Build the request's body. Raises `Unsupported` for what the provider cannot take."""
        # Every body is amended, or a call that `read` asks to resend would be refused for ever.
        return self._refusals.amended(self._body(call))

    def ignored(self, call: Call) -> list[str]:
        """The names of the hints that `prepare` leaves out."""
        names = hints.named(self._left_out(call), call.params)
        names.update(hints.left_out_earlier(call.params))
        if self._refusals:
            names |= self._refusals.ignored(self._body(call))
        return sorted(names)

    def wire_for(self, request: Json) -> WireFormat:
        """The wire format of a prepared request. Its `path` says where to send it."""
        return self._responses if self._may_switch and "input" in request else self._wire

    def is_wrapped(self, request: Json) -> bool:
        """Whether the model writes its answer inside an object, which `read` takes off."""
        return structured.is_wrapper(self.wire_for(request).schema_of(request))

    def holds_text(self, request: Json) -> bool:
        """Whether `read` may cut the text down to its JSON, so that it cannot be streamed."""
        return self.is_wrapped(request) or hints.asks_for_json(request)

    def decode(self, data: bytes) -> Any:
        """A reply's JSON, or the start of its text if it is something else."""
        value = parse(text := data.decode(errors="replace"))
        return value if isinstance(value, dict | list) else self.redactor.line(text, MAX_PAGE)

    def read(self, request: Json, status: int, body: Any, headers: limits.Headers) -> Response:
        """Judge a whole reply: the answer or the fault in it, and how it is billed."""
        if status >= 300:
            fault = translate(status, body, headers, time.time(), self._vendor)
            if status == 400 and self._refused_tools(request, fault):
                self._tools_need_responses, fault = True, replace(fault, resend=True)
            elif status == 400 and self._refusals.learn(request, body):
                fault = replace(fault, resend=True)
            billing: Billing = "uncertain" if status in GATEWAY_STATUSES else "rejected"
            return self.failed(billing, fault, body, headers)
        if not isinstance(body, dict):
            fault = Fault("unknown", f"The reply is not a JSON object: {as_text(body)}")
            return self.failed("uncertain", fault, body, headers)
        wire = self.wire_for(request)
        parsed = wire.read(body, request)
        if parsed.error is not None:
            fault = translate(status, parsed.error, headers, time.time(), self._vendor)
            has_worked = parsed.text or parsed.tool_calls or parsed.members
            billing = "uncertain" if has_worked else "rejected"
            return self._response(billing, fault, parsed, request, body, headers)
        if parsed.tool_calls and parsed.finish_reason in ("", "stop"):
            parsed.finish_reason = "tool_calls"
        if structured.is_wrapper(schema := wire.schema_of(request)):
            parsed.text = structured.unwrapped(parsed.text)
        elif hints.asks_for_json(request):
            parsed.text = next(reversed(candidates(parsed.text)), parsed.text)
        if parsed.tool_calls:
            parsed.tool_calls = list(map(Rewritten(request).call, parsed.tool_calls))
        unusable = _unusable(parsed, request, has_schema=schema is not None)
        response = self._response("uncertain", unusable, parsed, request, body, headers)
        if not isinstance(request, PassedBody):
            return response
        # A dialect has replies with neither text nor calls, and its clients know them.
        if unusable is EMPTY and parsed.finish_reason:
            response = replace(response, fault=None)
        return replace(
            response, original=storable(without_echo(body, request), self.redactor.answer)
        )

    def failed(
        self,
        billing: Billing,
        fault: Fault,
        body: Any = None,
        headers: limits.Headers | None = None,
    ) -> Response:
        """A call that gave no answer. It is billed after all if `body` reports usage."""
        parsed = ParsedReply(tokens=usage.read_usage(as_object(body).get("usage")))
        return self._response(billing, fault, parsed, {}, body, headers or {})

    def _passing(self, call: Call) -> tuple[Origin, WireFormat] | None:
        """How the caller wrote a call that passes through, and the wire format of its dialect."""
        if (origin := call.origin) is None:
            return None
        if origin.dialect != "chat":
            return origin, self._responses if origin.dialect == "responses" else self._wire
        is_as_written = not call.schema or call.schema_options is not None
        return (origin, self._wire) if is_as_written and not self._needs_responses(call) else None

    def _body(self, call: Call) -> Json:
        if passing := self._passing(call):
            return passed_body(hints.without(call, self._left_out(call)), *passing)
        wire = self._wire_of(call)
        if call.is_translated and not _is_openai(self._settings) and not isinstance(wire, Messages):
            call = replace(call, messages=history.with_one_system_message(call.messages))
        call = self._with_schema_placed(replace(call, origin=None), wire)
        return wire.request(hints.without(call, wire.left_out(call.params)))

    def _left_out(self, call: Call) -> set[str]:
        """The call's hints that its wire format leaves out. It reads only those in chat form."""
        if (passing := self._passing(call)) and passing[0].dialect != "chat":
            return passing[1].left_out(operators_part(call, passing[0]).params)
        return self._wire_of(call).left_out(call.params)

    def _with_schema_placed(self, call: Call, wire: WireFormat) -> Call:
        """Leave the call its schema if the API can enforce it, or else put it in the prompt."""
        if call.schema is None:
            return call
        mode, is_object = self._settings.schema_mode, structured.is_object(call.schema)
        is_as_written = call.schema_options is not None and not isinstance(wire, Messages)
        schema = call.schema if is_object or is_as_written else structured.wrapped(call.schema)
        if mode == "native" and wire.takes_schema(schema):
            return replace(call, schema=schema)
        params = call.params
        if mode == "json" and is_object:  # JSON mode writes nothing but objects.
            params = params | {"response_format": {"type": "json_object"}}
        messages = structured.with_schema_in_prompt(call.messages, call.schema)
        return replace(call, messages=messages, params=params, schema=None)

    def _wire_of(self, call: Call) -> WireFormat:
        return self._responses if self._needs_responses(call) else self._wire

    def _needs_responses(self, call: Call) -> bool:
        if not self._may_switch or not call.params.get("tools"):
            return False
        if self._tools_need_responses:
            return call.params.get("reasoning_effort") != "none"  # Chat takes tools then.
        # Another worker has found it out, if this conversation came through Responses.
        extras = (as_object(message.get("extra_content")) for message in call.messages)
        return any(self._settings.vendor in extra for extra in extras)

    def _refused_tools(self, request: Json, fault: Fault) -> bool:
        was_chat = self._may_switch and "messages" in request and bool(request.get("tools"))
        has_effort = request.get("reasoning_effort") != "none"
        return was_chat and has_effort and "use /v1/responses" in fault.message.lower()

    def _response(
        self,
        unless_billed: Billing,
        fault: Fault | None,
        parsed: ParsedReply,
        request: Json,
        body: Any,
        headers: limits.Headers,
    ) -> Response:
        fields = as_object(body)
        request_id = next(filter(None, map(headers.get, REQUEST_ID_HEADERS)), fields.get("id"))
        cost, counts = usage.read_cost(fields, self._vendor), usage.read_counts(fields, request)
        tokens = parsed.tokens or Tokens()
        if as_object(request.get("prompt_cache_options")).get("ttl") == "12h":
            # That lifetime applies to every write, also if the usage does not split them.
            tokens = replace(tokens, cache_write_long=tokens.cache_write_long or tokens.cache_write)
        clean = self.redactor.answer
        return Response(
            billing="billed" if parsed.tokens or cost else unless_billed,
            fault=fault and replace(fault, message=self.redactor.line(fault.message, MAX_MESSAGE)),
            text=storable(parsed.text, clean),
            tool_calls=storable(parsed.tool_calls, clean),
            members=storable(parsed.members, clean),
            logprobs=storable(parsed.logprobs, clean),
            annotations=storable(parsed.annotations, clean),
            vectors=parsed.vectors,
            finish_reason=self._label(parsed.finish_reason),
            model=self._label(fields.get("model")),
            request_id=self._label(request_id),
            tokens=tokens,
            compactions=usage.read_compactions(fields),
            counts={self._label(name) or "unnamed": count for name, count in counts.items()},
            service_tier=self._label(usage.read_tier(fields)),
            surcharge=usage.read_surcharge(fields),
            cost=cost,
            limits=limits.stated(headers, self._vendor),
            body=storable(body, self.redactor.text),
        )

    def _label(self, value: Any) -> str | None:
        return self.redactor.line(as_text(value), MAX_LABEL) or None


def _wire_format(settings: ProviderSettings) -> WireFormat:
    vendor = settings.vendor_rules
    if settings.kind == "anthropic":
        version = configured_headers(settings).get("anthropic-version", VERSION)
        is_current = settings.is_claude and version >= VERSION
        return Messages(settings.model, settings.vendor, takes_sampling=not is_current)
    if settings.api == "embeddings":
        return Embeddings(settings.model)
    if settings.api == "responses":
        return Responses(settings.model, settings.vendor, _is_openai(settings))
    # OpenAI's reasoning models refuse `max_tokens`, and Ollama ignores the newer name.
    cap_name = VENDORS["openai"].cap_name if _is_openai(settings) else vendor.cap_name
    return Chat(settings.model, vendor, cap_name, _is_openai(settings))


def _is_openai(settings: ProviderSettings) -> bool:
    """Whether OpenAI itself answers, perhaps behind a gateway. Others take less of its API."""
    is_gateway = settings.kind == "openai" and settings.vendor == "generic"
    return is_gateway or settings.vendor in ("openai", "azure")


def _unusable(parsed: ParsedReply, request: Json, has_schema: bool) -> Fault | None:
    """Why a reply that reports no error is still no answer."""
    if parsed.vectors:
        return None
    has_text = bool(parsed.text.strip())
    if parsed.refusal:
        return Fault("refusal", f"The model refused: {parsed.refusal}")
    if parsed.finish_reason == "content_filter":
        return Fault("refusal", "The provider's content filter stopped the answer")
    if parsed.finish_reason == "length" and (has_schema or parsed.tool_calls or not has_text):
        return structured.CUT_OFF
    # A model that has said everything before its last tool call ends the turn with nothing.
    is_done = parsed.finish_reason == "stop" and not has_schema and _ends_with_result(request)
    if not (has_text or parsed.tool_calls or parsed.fault or is_done):
        return EMPTY
    return parsed.fault


def _ends_with_result(request: Json) -> bool:
    """Whether the conversation in a body of any wire format ends with a tool's result."""
    last = (as_objects(request.get("messages") or request.get("input")) or [{}])[-1]
    kinds = [as_text(each.get("type")) for each in (last, *as_objects(last.get("content")))]
    return last.get("role") == "tool" or any(k.endswith(("tool_result", "_output")) for k in kinds)
