"""Each of Celery's habits, also when the job waited in its backlog or was retried."""

import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest
from celery import chain, chord, group

from sluiceway import JobFailed
from sluiceway.tasks import app, generate
from sluiceway.testing.simulator import Answer, Raw
from tests.support.faults import HANG
from tests.support.host import Host, note
from tests.support.in_process import InProcessStack
from tests.support.waiting import wait_until

THROTTLED = Raw.error(429, "Rate limit reached", headers={"retry-after-ms": "200"})
FIRST_REPLIES = {"direct": [], "line": [THROTTLED], "retried": ["server"], "recovered": [HANG]}


@pytest.fixture(scope="module")
def stack_kind():
    """The class of the stack, and its workers' lease."""
    return InProcessStack, 30


@pytest.fixture(scope="module")
def stack(stack_kind, tmp_path_factory, _redis_server, postgres_server):
    """Not `shared_stack`: Celery goes on publishing to the first Redis that this process used."""
    stack_class, lease = stack_kind
    _redis_server.flush()
    folder, url = tmp_path_factory.mktemp("habits"), postgres_server.new_database()
    with stack_class(folder, _redis_server.url, url) as stack:
        stack.migrate()
        stack.start(worker={"lease": lease, "cancel_grace": 0.2}, cache={"enabled": False})
        app.services.open()  # Before each test's environment is cleaned.
        yield stack


@pytest.fixture(scope="module")
def host(stack):
    return Host(stack)


class Setback:
    """What happens to the job that asks "Question", before the provider does `then`."""

    def __init__(self, stack, name):
        self._stack, self._name = stack, name
        self.calls = 1 + len(FIRST_REPLIES[name])

    @contextmanager
    def __call__(self, then=Answer("Answer"), unless=lambda: False):  # noqa: B008 - It is frozen.
        self._stack.sim.on("Question", *FIRST_REPLIES[self._name], then)
        yield
        wait_until(lambda: self.requests or unless(), 30, "the first call")
        if self._name == "recovered":
            self._stack.processes[-1].kill()
            self._stack.worker()

    @property
    def requests(self):
        return [each for each in self._stack.sim.requests if each.prompt == "Question"]


@pytest.fixture(params=["direct", "line", "retried"])
def setback_name(request):
    return request.param


@pytest.fixture
def setback(setback_name, stack):
    stack.sim.reset()
    stack.redis.delete("-", *stack.redis.keys("host:notes:*"))
    stack.client.submit("A good call, so that no test's failures add up").result(30)
    return Setback(stack, setback_name)


def failure_of(result):
    with pytest.raises(JobFailed) as caught:
        result.get(timeout=40)
    return caught.value


def test_countdown_and_link(setback, host):
    began = time.time()
    with setback():
        result = generate.apply_async(["Question"], countdown=0.3, link=note("link"))

    reply = result.get(timeout=40)

    assert (reply["text"], reply["attempts"]) == ("Answer", setback.calls)
    assert setback.requests[0].arrived_at > began + 0.25
    assert host.wait_for("link") == [reply]


def test_eta_and_link_error(setback, host):
    eta = datetime.now(UTC) + timedelta(seconds=0.3)
    with setback(then="bad_request"):
        callbacks = {"link": note("link"), "link_error": note("error")}
        result = generate.apply_async(["Question"], eta=eta, **callbacks)

    assert failure_of(result).kind == "bad_request"
    assert setback.requests[0].arrived_at > eta.timestamp() - 0.05
    assert (host.wait_for("error"), host.notes("link")) == ([result.id], [])


def test_expires(setback, host):
    # On a slow machine the job may expire before its first call.
    with setback(then=HANG, unless=lambda: host.notes("error")):
        result = generate.apply_async(["Question"], expires=1.5, link_error=note("error"))

    assert failure_of(result).kind == "deadline"
    assert host.wait_for("error") == [result.id]


def test_revoke(stack, setback, host):
    with setback(then=HANG):
        result = generate.apply_async(["Question"], link_error=note("error"))
    wait_until(lambda: len(setback.requests) == setback.calls, 40)

    result.revoke()

    assert (failure_of(result).kind, result.state) == ("cancelled", "REVOKED")
    assert host.wait_for("error") == [result.id]
    wait_until(lambda: stack.sim.totals.in_flight == 0, what="the call to be cut off")


def test_group(stack, setback):
    stack.sim.on("Other", Answer("Another"))
    with setback():
        result = group(generate.s("Question"), generate.s("Other", priority="low"))()

    assert [reply["text"] for reply in result.get(timeout=40)] == ["Answer", "Another"]
    assert result.successful()


def test_chain(stack, setback, host):
    stack.sim.on("First", Answer("Question"))
    stack.sim.on("Answer", Answer("Last"))
    with setback():
        result = chain(generate.s("First"), generate.s(), generate.s(), note("end"))()

    assert result.get(timeout=40)["text"] == "Last"
    assert result.parent.parent.get(timeout=5)["attempts"] == setback.calls
    assert len(host.notes("end")) == 1


def test_chord(stack, setback):
    stack.sim.on("Answer\n\nAnother", Answer("Both"))
    stack.sim.on("Other", Answer("Another"))
    with setback():
        result = chord([generate.s("Question"), generate.s("Other")])(generate.s())

    assert result.get(timeout=40)["text"] == "Both"
    assert len(setback.requests) == setback.calls


def test_send_task(stack, setback, host):
    with setback():
        result = host.app.send_task(
            "sluiceway.generate",
            kwargs={"prompt": "Question", "account": "acme"},
            queue="sluiceway.high",
            link=note("link"),
        )

    reply = result.get(timeout=40)

    assert (reply["job_id"], reply["attempts"]) == (result.id, setback.calls)
    assert host.wait_for("link") == [reply]
    assert stack.client.job(result.id).info().priority == "high"
