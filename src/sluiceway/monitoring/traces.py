"""OpenTelemetry spans for jobs. Importing this module needs the `otel` extra.

A job may cross several workers, so none of them can keep its span open. Instead the span's ids are
derived from the job's id. Each worker can then name it as the parent of a wait, an attempt or the
callbacks, and the worker that ends the job sends the span itself. No span holds a user's text.

The GenAI and messaging conventions are not stable yet, so their attributes are written as strings.
"""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.metadata import entry_points
from urllib.parse import urlsplit

from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace import NonRecordingSpan, SpanContext, SpanKind, StatusCode, TraceFlags

from sluiceway.errors import ConfigError
from sluiceway.money.ledger import AttemptRecord
from sluiceway.queue.broker import QUEUES
from sluiceway.queue.job import ClaimedJob
from sluiceway.queue.outcomes import Done, Failed
from sluiceway.queue.services import Services
from sluiceway.schemas import Json
from sluiceway.units import to_usd

OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
# Where the conventions' name for a vendor is not ours.
PROVIDER_NAMES = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "compatible": "openai",
    "gemini": "gcp.gemini",
    "vertex": "gcp.vertex_ai",
    "xai": "x_ai",
}

_next_ids: ContextVar[SpanContext | None] = ContextVar("next_ids", default=None)


class _Ids(RandomIdGenerator):
    """Random ids, except for the span of a job."""

    def generate_trace_id(self) -> int:
        return given.trace_id if (given := _next_ids.get()) else super().generate_trace_id()

    def generate_span_id(self) -> int:
        return given.span_id if (given := _next_ids.get()) else super().generate_span_id()


class Traces:
    """Exports through a provider of its own, which the standard `OTEL_*` variables configure."""

    def __init__(self, services: Services) -> None:
        self._services = services
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "sluiceway"}))
        self._provider = TracerProvider(resource=resource, id_generator=_Ids())
        for exporter in _exporters():
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("sluiceway")

    def inject(self, headers: Json) -> None:
        propagate.inject(headers)

    def attempt_ended(self, job: ClaimedJob, provider: str, record: AttemptRecord) -> None:
        parent, response = self._inside(job.id, job.trace), record.response
        started_at = self._services.db.now() - (record.latency_ms or 0) / 1000
        if record.number == 1:
            self._send("wait", parent, job.created_at, started_at)
        settings, tokens = self._services.settings.providers[provider], response.tokens
        operation = "embeddings" if str(settings.api) == "embeddings" else "chat"
        vendor = settings.kind if settings.vendor == "generic" else settings.vendor
        attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": PROVIDER_NAMES.get(vendor, vendor),
            "gen_ai.request.model": settings.model,
            "gen_ai.request.max_tokens": job.request.max_tokens,
            "gen_ai.response.model": response.model,
            "gen_ai.response.finish_reasons": response.finish_reason and [response.finish_reason],
            "server.address": urlsplit(settings.url or "").hostname,
            "error.type": response.fault and response.fault.kind,
            "sluiceway.provider": provider,
            "sluiceway.attempt": record.number,
            "sluiceway.batch": record.batch,
            "sluiceway.billing": response.billing,
            "sluiceway.cost_usd": f"{to_usd(record.cost):f}",
        }
        if response.billing == "billed":
            attributes |= {
                "gen_ai.usage.input_tokens": tokens.input,
                "gen_ai.usage.output_tokens": tokens.output,
                "gen_ai.usage.cache_read.input_tokens": tokens.cached,
                "gen_ai.usage.cache_write.input_tokens": tokens.cache_write,
                "gen_ai.usage.reasoning.output_tokens": tokens.reasoning,
            }
        name = f"{operation} {settings.model}".strip()
        self._send(name, parent, started_at, kind=SpanKind.CLIENT, attributes=attributes)

    def job_ended(self, job: ClaimedJob, outcome: Done | Failed) -> None:
        inside, queue = self._inside(job.id, job.trace), QUEUES[job.priority]
        if not job.attempts:
            self._send("wait", inside, job.created_at)
        reply = outcome.reply if isinstance(outcome, Done) else None
        attributes = {
            "messaging.system": "sluiceway",
            "messaging.operation.name": "process",
            "messaging.operation.type": "process",
            "messaging.destination.name": queue,
            "messaging.message.id": job.id,
            "error.type": outcome.error.kind if isinstance(outcome, Failed) else None,
            "sluiceway.account": job.request.account,
            "sluiceway.run": job.request.run,
            "sluiceway.route": job.request.route,
            "sluiceway.source": reply and reply.source,
            "sluiceway.degraded": reply and reply.degraded,
            "sluiceway.attempts": job.attempts,
            "sluiceway.cost_usd": f"{to_usd(job.cost):f}",
        }
        token = _next_ids.set(trace.get_current_span(inside).get_span_context())
        try:
            caller, name = _caller(job.trace), f"process {queue}"
            self._send(name, caller, job.created_at, kind=SpanKind.CONSUMER, attributes=attributes)
        finally:
            _next_ids.reset(token)

    @contextmanager
    def callbacks(self, job_id: str, stored: str | None) -> Iterator[None]:
        """Make the tasks and jobs that are sent within the block a part of the job's trace."""
        with self._tracer.start_as_current_span(
            "send callbacks", self._inside(job_id, stored), SpanKind.PRODUCER
        ):
            yield

    @contextmanager
    def request(
        self, method: str, headers: Mapping[str, str]
    ) -> Iterator[Callable[[str, int], None]]:
        """Open an HTTP request's span, under its `traceparent`. Yields a way to note its end."""

        def describe(route: str, status: int) -> None:
            span.update_name(f"{method} {route}")
            span.set_attributes({"http.route": route, "http.response.status_code": status})
            if status >= 500:
                span.set_status(StatusCode.ERROR)

        with self._tracer.start_as_current_span(
            method,
            propagate.extract(headers, Context()),
            SpanKind.SERVER,
            {"http.request.method": method},
            record_exception=False,  # An error's message may quote the request.
            set_status_on_exception=False,
        ) as span:
            yield describe

    def close(self) -> None:
        self._provider.shutdown()

    def _inside(self, job_id: str, stored: str | None) -> Context:
        """The context of the job's span. Every worker works out the same one."""
        caller, digest = _caller(stored), hashlib.sha256(job_id.encode()).digest()
        parent = trace.get_current_span(caller).get_span_context()
        trace_id = parent.trace_id or int.from_bytes(digest[:16])
        decision = self._provider.sampler.should_sample(caller, trace_id, "process").decision
        flags = TraceFlags(
            TraceFlags.SAMPLED if decision is Decision.RECORD_AND_SAMPLE else TraceFlags.DEFAULT
        )
        own = SpanContext(trace_id, int.from_bytes(digest[-8:]), False, flags, parent.trace_state)
        return trace.set_span_in_context(NonRecordingSpan(own), Context())

    def _send(
        self,
        name: str,
        parent: Context,
        start: float,
        end: float | None = None,
        *,
        kind: SpanKind = SpanKind.INTERNAL,
        attributes: Json | None = None,
    ) -> None:
        """Send a span that is over. The times are the database's, and `end` defaults to now."""
        now = self._services.db.now()
        offset, end = time.time() - now, end or now
        known = {key: value for key, value in (attributes or {}).items() if value is not None}
        started_ns = round(1e9 * (offset + min(start, end)))
        span = self._tracer.start_span(name, parent, kind, known, start_time=started_ns)
        if "error.type" in known:
            span.set_status(StatusCode.ERROR)
        span.end(round(1e9 * (offset + end)))


def _caller(stored: str | None) -> Context:
    return propagate.extract(json.loads(stored or "{}"), Context())


def _exporters() -> Iterator[SpanExporter]:
    variables = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    protocol = next(filter(None, map(os.environ.get, variables)), "http/protobuf")
    for given in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").split(","):
        name = OTLP_EXPORTERS.get(protocol, protocol) if given.strip() == "otlp" else given.strip()
        if not (found := entry_points(group="opentelemetry_traces_exporter", name=name)):
            raise ConfigError(f"the exporter {name} is not installed")
        yield next(iter(found)).load()()
