"""A job's trace, from the real SDK in the caller and the workers to an OTLP receiver."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from celery import signature
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from sluiceway.tasks import generate
from sluiceway.testing.simulator import Answer
from tests.support.api import Server, says
from tests.support.operator import await_state
from tests.support.stack import KEY
from tests.support.waiting import wait_until

SECRET = "Rumpelstiltskin"


@pytest.fixture
def receiver():
    """Its `variables` make a process export to it."""
    received = SimpleNamespace(spans=[], raw=b"", services=set())

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.raw += (body := self.rfile.read(int(self.headers["Content-Length"])))
            for group in ExportTraceServiceRequest.FromString(body).resource_spans:
                received.services.add(attributes(group.resource)["service.name"])
                received.spans += [span for scope in group.scope_spans for span in scope.spans]
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        received.variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "OTEL_BSP_SCHEDULE_DELAY": "50",
        }
        yield received
        server.shutdown()


def attributes(span):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}


def children(receiver, parent_id):
    found = [span for span in receiver.spans if span.parent_span_id == parent_id]
    return sorted(found, key=lambda span: span.start_time_unix_nano)


def names(spans):
    return [span.name for span in spans]


def span_of(receiver, job_id):
    def find():
        return [s for s in receiver.spans if attributes(s).get("messaging.message.id") == job_id]

    (span,) = wait_until(find, 30)
    return span


def callers_span(**options):
    return TracerProvider(**options).get_tracer("app").start_as_current_span("checkout")


def test_the_callers_span_leads_to_the_wait_each_attempt_and_the_callbacks(stack, receiver):
    stack.sim.on(SECRET, "server", Answer(f"{SECRET} answers"), "ok")
    stack.worker(**receiver.variables)
    with callers_span() as caller:
        steps = generate.s(SECRET, account="acme") | generate.s()
        last = steps.apply_async(link=signature("shop.notify", queue="shop"))
    last.get(30)

    job, next_job = span_of(receiver, last.parent.id), span_of(receiver, last.id)
    assert job.parent_span_id == caller.context.span_id.to_bytes(8)
    assert {span.trace_id for span in receiver.spans} == {caller.context.trace_id.to_bytes(16)}
    wait_until(lambda: names(receiver.spans).count("send callbacks") == 2)
    wait, failed, answered, callbacks = steps = children(receiver, job.span_id)
    assert names(steps) == ["wait", "chat sim", "chat sim", "send callbacks"]
    assert wait.end_time_unix_nano == pytest.approx(failed.start_time_unix_nano, abs=1e7)
    assert (attributes(failed)["error.type"], failed.status.code) == ("server", 2)
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "sim",
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 20,
        "sluiceway.cost_usd": "0.000011",
    }
    assert {key: attributes(answered)[key] for key in expected} == expected
    assert (job.name, attributes(job)["sluiceway.account"]) == ("process sluiceway.medium", "acme")
    assert next_job.parent_span_id == callbacks.span_id
    to_the_host = json.loads(stack.redis.lindex("shop", 0))["headers"]["traceparent"]
    assert children(receiver, next_job.span_id)[-1].span_id.hex() in to_the_host
    assert SECRET.encode() not in receiver.raw and KEY.encode() not in receiver.raw
    assert receiver.services == {"sluiceway"}


@pytest.mark.slow
def test_a_job_with_no_caller_keeps_one_trace_across_workers(stack, receiver):
    stack.sim.on("Hello", Answer(damage="hang"), "ok")
    first = stack.worker(**receiver.variables)
    job = stack.client.submit("Hello")
    wait_until(lambda: stack.sim.requests)
    assert first.stop() == 0
    stack.worker(**receiver.variables, OTEL_SERVICE_NAME="second")
    job.result(30)

    root = span_of(receiver, job.id)

    assert root.parent_span_id == b""
    assert names(children(receiver, root.span_id)) == ["wait", "chat sim", "chat sim"]
    assert {span.trace_id for span in receiver.spans} == {root.trace_id}
    assert receiver.services == {"sluiceway", "second"}


def test_a_trace_changes_neither_the_request_nor_its_key_and_sampling_is_obeyed(stack, receiver):
    stack.worker(**receiver.variables)
    with callers_span(sampler=ALWAYS_OFF):
        unsampled = stack.client.submit("Hello", key="k")
    await_state(unsampled, "succeeded")
    with callers_span():
        assert stack.client.submit("Hello", key="k").id == unsampled.id
    plain = stack.client.submit("Hello", key="k", account="other")

    root = span_of(receiver, plain.id)

    assert {span.trace_id for span in receiver.spans} == {root.trace_id}
    rows = stack.sql("SELECT fingerprint, request, trace FROM sluiceway_jobs ORDER BY created_at")
    assert rows[0].fingerprint == rows[1].fingerprint
    assert ("traceparent" in rows[0].trace, "traceparent" in rows[0].request) == (True, False)
    assert rows[1].trace is None


def test_an_exporter_that_is_not_installed_stops_no_worker(stack):
    worker = stack.worker(OTEL_TRACES_EXPORTER="zipkin")
    assert stack.client.submit("Hello").result(30).text
    assert "Traces are off: the exporter zipkin is not installed" in worker.log


@pytest.mark.slow
def test_with_traces_off_nothing_of_the_sdk_is_loaded(stack):
    program = """
import sys
from sluiceway import Client, Settings
from sluiceway.queue.services import Services
from sluiceway.monitoring.observer import Reporter
Client().submit("Hello")
Reporter(Services(Settings()))
print([name for name in sys.modules if name.startswith("opentelemetry.sdk.trace")])
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ran.stdout == "[]\n", ran.stderr


@pytest.mark.slow
def test_an_http_requests_traceparent_leads_to_its_job(stack, receiver):
    stack.worker(**receiver.variables)
    server, trace_id, caller_id = Server(stack, **receiver.variables), "ab" * 16, "cd" * 8
    headers = {"traceparent": f"00-{trace_id}-{caller_id}-01"}

    assert server.call("/v1/chat/completions", says(SECRET), headers=headers)[0] == 200

    job = span_of(receiver, stack.client.jobs()[0].id)
    (request,) = wait_until(lambda: children(receiver, bytes.fromhex(caller_id)), 30)
    assert request.name == "POST /v1/chat/completions"
    assert (job.trace_id.hex(), job.parent_span_id) == (trace_id, request.span_id)
    assert SECRET.encode() not in receiver.raw and server.key.encode() not in receiver.raw
