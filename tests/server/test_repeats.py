"""A request is paid for once, however often its caller has to send it."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

from sluiceway import Settings
from sluiceway.features.callers.registry import REPEAT_S
from sluiceway.queue.services import Services
from sluiceway.testing.simulator import Answer
from tests.support.api import Server, ServerThread, new_key, says
from tests.support.faults import HANG
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process

CHAT = "/v1/chat/completions"
WORDS = "one two three four five six seven eight"
BREAKS = Answer(text=WORDS, damage="cut", chunk_delay=0.03)


@pytest.fixture
def callers(stack):
    """Counts the callers that the servers take to be present, and those that have gone."""

    def count():
        with closing(Services(Settings())) as services:
            redis = services.redis.client
            keys = redis.keys("sluiceway:callers:*")
            signs = ((0, "+inf"), ("-inf", 0))
            return tuple(sum(redis.zcount(key, *sign) for key in keys) for sign in signs)

    return count


def new_job(stack, server, body, **options):
    """Send a request, and wait until it has a job of its own."""
    before = len(stack.client.jobs())
    connection = server.send(CHAT, body, **options)
    wait_until(lambda: len(stack.client.jobs()) > before)
    return connection, stack.client.jobs()[0]


def give_up(stack, server, callers, body):
    connection, job = new_job(stack, server, body)
    gone = callers()[1]
    connection.close()
    wait_until(lambda: callers()[1] > gone)
    return job


def job_of(connection, status=200):
    response = connection.getresponse()
    body = response.read()
    assert response.status == status, body
    return response.headers["x-sluiceway-job"]


def sleeps_for_its_caller(job):
    return (waiting := job.info().waiting) and waiting.reason == "caller"


def text_of(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


@pytest.mark.parametrize("stream", [False, True])
def test_a_repeat_on_another_server_joins_the_job_and_keeps_its_place(stack, callers, stream):
    stack.configure()
    first = ServerThread(stack)
    second = ServerThread(stack, key=first.key)
    job = give_up(stack, first, callers, says("Early", stream=stream))
    later, _ = new_job(stack, first, says("Later"))
    again = second.send(CHAT, says("Early", stream=stream))
    wait_until(lambda: callers() == (2, 0))
    stack.advance(REPEAT_S + 1)  # The first server must not cancel what has been joined.
    stack.worker(concurrency=1)
    assert job_of(again) == job.id != job_of(later)
    assert [each.prompt for each in stack.sim.requests] == ["Early", "Later"]


def test_only_the_same_key_user_and_body_join_and_only_once(stack, callers):
    stack.configure()
    server, body = ServerThread(stack), says("Hello", user="ann")
    job = give_up(stack, server, callers, body)
    others = [
        new_job(stack, server, body, key=new_key()),
        new_job(stack, server, body | {"user": "bo"}),
        new_job(stack, server, body, headers={"X-Sluiceway-Entity": "bo"}),
        new_job(stack, server, body | {"seed": 1}),
    ]
    twins = [server.send(CHAT, body) for _ in range(2)]
    wait_until(lambda: callers() == (6, 0))
    stack.worker()
    assert all(job_of(connection) == own.id for connection, own in others)
    answered = {job_of(each) for each in twins}
    assert job.id in answered and len(answered) == 2
    assert job_of(server.send(CHAT, body)) not in answered  # Those answers were received.
    assert stack.sim.totals.calls == 7
    wait_until(lambda: callers() == (0, 0))


def test_a_job_makes_no_call_while_its_caller_is_gone(stack, callers):
    stack.configure()
    server = ServerThread(stack)
    back, never = (give_up(stack, server, callers, says(text)) for text in ("Back", "Never"))
    stack.worker()
    wait_until(lambda: sleeps_for_its_caller(back) and sleeps_for_its_caller(never))
    assert stack.sim.totals.calls == 0
    assert job_of(server.send(CHAT, says("Back"))) == back.id
    stack.advance(REPEAT_S + 1)
    wait_until(lambda: never.status() == "cancelled")
    assert job_of(server.send(CHAT, says("Never"))) != never.id
    assert stack.sim.totals.calls == 2


def test_a_job_that_can_be_found_by_its_key_or_id_needs_no_caller(stack, callers):
    stack.configure()
    server = ServerThread(stack)
    keyed = server.send(CHAT, says("Keyed"), headers={"Idempotency-Key": "k"})
    background = {"model": "main", "input": "Background", "stream": True, "background": True}
    polled = server.send("/v1/responses", background)
    wait_until(lambda: len(stack.client.jobs()) == 2)
    jobs = stack.client.jobs()
    keyed.close()
    polled.close()
    later = give_up(stack, server, callers, says("Later"))
    stack.advance(REPEAT_S + 1)
    wait_until(lambda: later.status() == "cancelled")
    stack.worker()
    assert all(job.result(30).text for job in jobs)


def test_an_answer_waits_a_minute_for_a_repeat(stack, callers):
    stack.sim.configure(held=True)
    stack.start()
    server, jobs = ServerThread(stack), []
    for text in ("Soon", "Late"):
        connection, job = new_job(stack, server, says(text))
        jobs.append(job)
        wait_until(lambda: stack.sim.totals.calls == len(jobs))
        connection.close()
    wait_until(lambda: callers() == (0, 2))
    stack.sim.configure(held=False)
    soon, late = (job.result(30).job_id for job in jobs)
    assert job_of(server.send(CHAT, says("Soon"))) == soon
    stack.advance(REPEAT_S + 1)
    assert job_of(server.send(CHAT, says("Late"))) != late


def test_hanging_up_in_mid_answer_cancels_within_seconds(stack, callers):
    stack.sim.on("Stop", Answer(text="word " * 1000, chunk_delay=0.1))
    stack.start(worker={"cancel_grace": 0})
    with ServerThread(stack).sdk.chat.completions.create(**says("Stop"), stream=True) as chunks:
        next(chunk for chunk in chunks if chunk.choices[0].delta.content)
    wait_until(lambda: callers() == (0, 1))
    stack.advance(6)
    wait_until(lambda: stack.client.jobs()[0].status() == "cancelled", 20)


def test_a_killed_servers_jobs_are_joined_at_once_or_never_called(stack):
    stack.configure()
    killed = Server(stack)
    other = ServerThread(stack, key=killed.key)
    (_, back), (_, never) = (new_job(stack, killed, says(text)) for text in ("Back", "Never"))
    killed.process.kill()
    killed.process.wait(30)
    again = other.send(CHAT, says("Back"))
    stack.worker()
    assert job_of(again) == back.id
    wait_until(lambda: sleeps_for_its_caller(never))
    stack.advance(REPEAT_S + 1)
    wait_until(lambda: never.status() == "cancelled")
    assert stack.sim.totals.calls == 1


def test_a_broken_stream_is_called_again_only_for_those_who_can_receive_it(stack):
    for prompt in ("HTTP", "Keyed", "Python"):
        stack.sim.on(prompt, BREAKS, Answer(text=WORDS))
    stack.start()
    create = ServerThread(stack).sdk.chat.completions.create
    for prompt, headers in (("HTTP", {}), ("Keyed", {"Idempotency-Key": "k"})):
        with pytest.raises(openai.APIError) as error:
            text_of(create(**says(prompt), stream=True, extra_headers=headers))
        assert error.value.code == "stream_restarted"
        assert text_of(create(**says(prompt), stream=True, extra_headers=headers)) == WORDS
    assert stack.client.submit("Python", stream=True).result(30).text == WORDS
    assert stack.sim.totals.calls == 6
    assert [job.info().error for job in stack.client.jobs()] == [None] * 3 + ["stream_broken"]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_stream_whose_worker_stops_is_not_called_again(stack, number):
    stack.sim.on("Long", Answer(text="word " * 1000, chunk_delay=0.1), Answer(text=WORDS))
    stack.configure(worker={"shutdown_grace": 0, "cancel_grace": 0})
    worker = stack.spawn("worker")
    create = ServerThread(stack).sdk.chat.completions.create
    chunks = create(**says("Long"), stream=True)
    next(chunk for chunk in chunks if chunk.choices[0].delta.content)
    worker.signal(number)
    worker.wait(30)
    stack.worker()
    with pytest.raises(openai.APIError, match="mid-answer"):
        text_of(chunks)
    assert text_of(create(**says("Long"), stream=True)) == WORDS
    assert stack.sim.totals.calls == 2


@pytest.mark.parametrize(("fault", "status"), [("server", 502), ("bad_request", 400)])
def test_a_repeat_of_a_failed_job_gets_its_failure_for_a_minute(stack, fault, status):
    stack.sim.on("Fails", fault, Answer())
    stack.start({"max_attempts": 1})
    server = ServerThread(stack)

    def ask(_=None):
        return job_of(server.send(CHAT, says("Fails")), status)

    failed = ask()
    with ThreadPoolExecutor(5) as pool:
        assert set(pool.map(ask, range(10))) == {failed}
    stack.advance(REPEAT_S - 20)
    assert (ask(), stack.sim.totals.calls) == (failed, 1)
    stack.advance(21)  # Repeats do not make the minute longer.
    assert job_of(server.send(CHAT, says("Fails"))) != failed


def test_a_repeat_is_tried_again_after_a_spent_budget_or_a_deadline(stack):
    stack.sim.on("Hurry", HANG)
    stack.start(budget={"accounts": {"acme": {"daily_usd": 0}}}, worker={"cancel_grace": 0})
    server = ServerThread(stack)
    job_of(server.send(CHAT, says("Hello")), 429)
    stack.client.set_budget("acme", daily_usd=5)
    wait_until(lambda: server.call(CHAT, says("Hello"))[0] == 200, 20)
    soon = {"X-Sluiceway-Deadline": "0.2"}
    assert len({job_of(server.send(CHAT, says("Hurry"), headers=soon), 504) for _ in "12"}) == 2


def test_an_http_callers_entity_adds_nothing_to_a_history(stack):
    stack.start()
    ann = {"account": "acme", "entity": "42", "history": 5}
    stack.client.submit("Ann's question", **ann).result(30)
    headers = {"X-Sluiceway-Entity": "42"}
    job_of(ServerThread(stack).send(CHAT, says("Bo's secret"), headers=headers))
    job = stack.client.submit("And then?", **ann)
    job.result(30)
    sent = json.dumps(job.attempts()[0].request)
    assert "Ann's question" in sent and "Bo's secret" not in sent
