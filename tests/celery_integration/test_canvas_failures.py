"""Canvases that fail, jobs that end before they run, and messages from other apps."""

import time

import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError

from sluiceway import InvalidRequest, JobFailed
from sluiceway.tasks import app, generate
from sluiceway.testing.simulator import Answer
from tests.support.faults import HANG, stopped
from tests.support.host import QUEUE, Host, host_app, note
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process


@pytest.fixture
def send(stack):
    other = stack.enter_context(host_app(stack.redis_url))

    def send(prompt, options=None, **fields):
        options = {"queue": "sluiceway.medium"} | (options or {})
        return other.send_task("sluiceway.generate", [prompt], fields, **options)

    return send


def kind_of(result):
    with pytest.raises(JobFailed) as caught:
        result.get(timeout=30)
    return caught.value.kind


def test_what_celery_allows_and_we_cannot_is_refused_in_the_caller(stack):
    refused = {
        "priority": lambda: generate.apply_async(["Hi"], priority=9),
        "account: as an option": lambda: generate.apply_async(["Hi"], account="acme"),
        "option of `apply_async`": lambda: generate.delay("Hi", countdown=3),
        "chunks": lambda: generate.chunks([("Hi",)], 1),
        "countdown": lambda: generate.apply_async(["Hi"], countdown="soon"),
        "give it once": lambda: generate.delay("Hi", "there"),
        "only a Sluiceway worker": lambda: generate("Hi"),
        "must be JSON": lambda: generate.apply_async(["Hi"], link=note(object())),
        "key: a step": group(generate.s("Hi", key="k")),
        "cannot have one": chain(generate.s("Hi"), generate.s(key="k")),
    }
    for words, attempt in refused.items():
        with pytest.raises(InvalidRequest, match=words):
            attempt()

    assert stack.client.jobs() == []


def test_a_job_that_ends_while_it_waits_makes_no_call_and_its_errback_runs(stack):
    host = Host(stack)
    stack.start()
    revoked = generate.apply_async(["Hi"], countdown=600, link_error=note("revoked"))
    expired = generate.apply_async(["Hi"], countdown=600, expires=60, link_error=note("expired"))

    revoked.revoke()
    stack.advance(61)

    assert (kind_of(revoked), kind_of(expired)) == ("cancelled", "deadline")
    assert (host.wait_for("revoked"), host.wait_for("expired")) == ([revoked.id], [expired.id])
    assert stack.sim.totals.calls == 0


@pytest.mark.real_workers
def test_a_revoke_broadcast_to_the_workers_cancels_too(stack):
    stack.start()
    result = generate.apply_async(["Hi"], countdown=600)
    wait_until(lambda: app.control.ping(timeout=0.5, limit=1))

    app.control.broadcast("revoke", {"task_id": result.id})

    assert kind_of(result) == "cancelled"


@pytest.mark.real_workers
def test_a_failed_step_fails_what_depends_on_it(stack):
    stack.sim.on("Bad", "bad_request")
    stack.start()

    steps = chain(generate.s("Bad"), generate.s(), generate.s())()
    joined = chord([generate.s("Bad"), generate.s("Good")])(generate.s())
    both = group(generate.s("Bad"), generate.s("Good"))()
    invalid = chain(generate.s("Good"), generate.s(max_tokens=-1))()

    assert kind_of(steps) == kind_of(invalid) == "bad_request"
    with pytest.raises(ChordError):  # Following its parents, Celery might meet theirs first.
        joined.get(timeout=30, follow_parents=False)
    bad, good = both.get(timeout=30, propagate=False)
    assert (bad.kind, good["degraded"]) == ("bad_request", False)
    assert {request.prompt for request in stack.sim.requests} == {"Bad", "Good"}


def test_a_template_gets_the_previous_reply(stack):
    (stack.folder / "next.j2").write_text("{{ verb }} {{ previous.text }}")
    stack.sim.script(Answer("this"))
    stack.start(templates=[stack.folder])

    second = generate.s(template="next.j2", variables={"verb": "Translate"})
    (generate.s("Hi") | second | generate.si("Unrelated"))().get(timeout=30)

    assert [each.prompt for each in stack.sim.requests] == ["Hi", "Translate this", "Unrelated"]


def test_a_wait_that_times_out_leaves_the_job(stack):
    result = generate.delay("Hi")

    with pytest.raises(TimeoutError):
        result.get(timeout=0.1)

    assert (result.state, app.AsyncResult("unknown").state) == ("PENDING", "PENDING")
    assert stack.client.job(result.id).status() == "queued"


@pytest.mark.slow
@pytest.mark.real_workers
def test_callbacks_that_could_not_be_sent_go_when_redis_is_back(stack, redis_server):
    stack.sim.script(Answer(delay=1))
    stack.start(worker={"lease": 2})
    result = generate.apply_async(["Hi"], link=note("link"), link_error=note("error"))
    wait_until(lambda: stack.sim.requests)

    with stopped(redis_server):
        wait_until(lambda: "raised unexpected" in stack.logs, 40, "the sending to fail")
    host = Host(stack)

    assert host.wait_for("link") == [result.get(timeout=30)]
    assert (host.notes("error"), stack.sim.totals.calls) == ([], 1)


def test_a_callback_that_can_never_be_sent_is_given_up(stack):
    stack.start()
    broken = app.signature("host.note", queue=QUEUE, serializer="no such thing")

    result = generate.apply_async(["Hi"], link=broken)

    wait_until(lambda: f"Gave up on the callbacks of {result.id}" in stack.logs, 60)
    wait_until(lambda: stack.sql("SELECT 1 FROM sluiceway_jobs WHERE canvas IS NULL"))
    assert stack.sql("SELECT 1 FROM sluiceway_jobs WHERE deaths > 0") == []
    assert result.get(timeout=30)["job_id"] == result.id


@pytest.mark.slow
@pytest.mark.real_workers
def test_send_task_keeps_its_countdown_and_expiry_in_the_row(stack, send):
    stack.start()
    began = time.time()
    late, never = send("Late", {"countdown": 2}), send("Never", {"countdown": 600, "expires": 1})
    wait_until(lambda: len(stack.client.jobs()) == 2)

    stack.processes[0].stop()
    stack.redis.delete("sluiceway.medium")
    stack.worker()

    assert (late.get(timeout=30)["attempts"], kind_of(never)) == (1, "deadline")
    assert [each.arrived_at > began + 1.95 for each in stack.sim.requests] == [True]


@pytest.mark.real_workers
def test_send_task_with_a_known_key_gives_the_earlier_jobs_outcome(stack, send):
    stack.sim.script(Answer(delay=1.5))
    first = stack.start().submit("Hi", key="k")

    meanwhile = send("Hi", key="k").get(timeout=30)
    afterwards = send("Hi", key="k").get(timeout=30)

    assert meanwhile == afterwards == first.result().model_dump(mode="json")
    assert kind_of(send("Something else", key="k")) == "bad_request"
    assert stack.sim.totals.calls == len(stack.client.jobs()) == 1


@pytest.mark.real_workers
def test_send_task_with_a_known_key_shares_a_failure_too(stack, send):
    stack.sim.script(HANG)
    first = stack.start().submit("Hi", key="k")
    events = stack.enter_context(stack.redis.monitor())
    second = send("Hi", key="k")
    wait_until(lambda: "sluiceway_follows" in events.next_command()["command"])

    first.cancel()

    assert kind_of(second) == "cancelled"


def test_what_is_no_id_harms_no_other_job_and_no_later_wait(stack):
    revoked, kept = generate.delay("One"), generate.delay("Two")
    app.control.revoke([revoked.id, None, "a\x00b"])
    assert (revoked.state, kept.state) == ("REVOKED", "PENDING")

    with pytest.raises(TimeoutError):
        generate.AsyncResult("a\x00b").get(timeout=0.3)
    with pytest.raises(JobFailed, match="cancelled"):
        revoked.get()  # With no worker, only the watcher's look at SQL can end this.


def test_an_id_never_gives_another_requests_answer(stack):
    for _ in range(2):
        assert generate.apply_async(["One"], task_id="mine").id == "mine"

    for args, fields in ((["Two"], {}), (["One"], {"account": "acme"})):
        with pytest.raises(InvalidRequest, match="task_id: 'mine'"):
            generate.apply_async(args, fields, task_id="mine")
