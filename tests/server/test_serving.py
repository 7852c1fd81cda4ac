"""The server as a process: keys, limits, outages, and stopping."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import psutil
import pytest

from tests.support import ROOT
from tests.support.api import Server, ServerThread, new_key, says
from tests.support.faults import HANG
from tests.support.forks import close_stdin
from tests.support.operator import report, sluiceway
from tests.support.relay import Relay
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process

CHAT = "/v1/chat/completions"


def status_with(server, key):
    return server.call("/v1/models", key=key)[0]


def head_for(server, *more):
    lines = [f"POST {CHAT} HTTP/1.1", "Host: test", f"Authorization: Bearer {server.key}", *more]
    return "".join(f"{line}\r\n" for line in lines).encode()


def is_listening(server):
    with suppress(ConnectionError), server.socket():
        return True
    return False


def await_jobs(stack, count):
    wait_until(lambda: len(stack.client.jobs(limit=count)) == count, 60, f"{count} jobs")


@pytest.mark.slow
def test_a_key_is_shown_once_and_revoked_on_every_server(stack):
    made = report(
        "keys", "create", "--account", "acme", "--name", "shop", "--routes", "main, default"
    )
    secret, servers = made.pop("key"), [Server(stack), Server(stack)]
    assert secret.startswith("sw-") and made["routes"] == ["main", "default"]
    assert made in report("keys", "list") and "shop" in sluiceway("keys", "list").stdout
    assert secret[3:] not in str(stack.sql("SELECT * FROM sluiceway_api_keys"))
    assert [status_with(server, secret) for server in servers] == [200, 200]
    assert [status_with(servers[0], key) for key in (secret[:-1], made["id"], " ")] == [401] * 3

    assert report("keys", "revoke", made["id"])["state"] == "revoked"
    wait_until(lambda: {status_with(server, secret) for server in servers} == {401})
    assert report("keys", "revoke", secret)["id"] == made["id"]
    assert secret not in stack.logs


@pytest.mark.on_both_databases
def test_a_key_expires(stack):
    server = ServerThread(stack)
    assert status_with(server, server.key) == 200
    key = report("keys", "create", "--account", "acme", "--expires", "1h")["key"]
    assert status_with(server, key) == 200
    stack.advance(3601)
    assert status_with(server, key) == 401
    assert report("keys", "list")[-1]["state"] == "expired"


def test_a_bad_option_makes_no_key(stack):
    for *options, words in [
        ("--routes", "mian", "did you mean `main`"),
        ("--routes", ",", "at least one"),
        ("--expires", "2001-01-01", "future"),
        ("--expires", "soon", "30d"),
        ("--account", "*", "name one account"),
        ("--account", "a" * 256, "255"),
    ]:
        assert words in sluiceway("keys", "create", "--account", "a", *options, exit_code=2).stderr
    assert "no such key" in sluiceway("keys", "revoke", "key_0", exit_code=2).stderr
    assert report("keys", "list") == []


@pytest.mark.slow
def test_slow_and_oversized_requests_are_refused(stack):
    stack.configure(server={"upload_timeout": 1})
    server = ServerThread(stack)

    def answer_to(*pieces):
        with server.socket() as connection, suppress(ConnectionError):
            for piece in pieces:
                connection.sendall(piece)
            return connection.recv(1000)[9:12]

    megabyte = b"f4240\r\n" + b" " * 1_000_000 + b"\r\n"
    assert answer_to(head_for(server, "Content-Length: 20000001", "")) == b"413"
    assert answer_to(head_for(server, "Transfer-Encoding: chunked", ""), *[megabyte] * 21) == b"413"
    assert answer_to(head_for(server, "Content-Length: 100", ""), b"{") == b"408"
    assert answer_to(head_for(server)) == b"408"
    assert answer_to(head_for(server), b"X-Long: " + b"x" * 64_000) == b"431"
    assert answer_to(head_for(server, "X-Long: " + "x" * 64_000, "")) == b"431"
    assert answer_to() == b""
    assert stack.client.jobs() == [] and "Traceback" not in stack.logs


def test_one_account_cannot_take_every_open_request_or_byte(stack):
    stack.configure(server={"max_requests": 4, "max_bytes": 100_000})
    server, globex = ServerThread(stack), new_key("globex")
    status, body = server.call(CHAT, says("x" * 50_000))
    assert (status, "50,000 bytes" in body["error"]["message"]) == (429, True)

    held = [server.send(CHAT, says("Hello")) for _ in range(2)]
    await_jobs(stack, 2)
    assert (status_with(server, server.key), status_with(server, globex)) == (429, 200)
    held += [server.send(CHAT, says("Hello"), key=globex) for _ in range(2)]
    await_jobs(stack, 4)
    assert status_with(server, new_key("initech")) == 503
    assert server.call("/healthz")[0] == 200
    held[0].close()
    wait_until(lambda: status_with(server, server.key) == 200)


def test_the_vectors_that_a_request_awaits_count_as_its_bytes(stack):
    stack.sim.configure(dimensions=100)
    stack.configure({"api": "embeddings"}, server={"max_bytes": 100_000})
    server, path = ServerThread(stack), "/v1/embeddings"

    def texts(count, **more):
        return {"model": "main", "input": ["Hi"] * count, "encoding_format": "base64"} | more

    held = server.send(path, texts(2))  # 49,152 of the account's 50,000 bytes.
    await_jobs(stack, 1)
    assert server.call(CHAT, says("x" * 1000))[0] == 429
    stack.worker()
    assert held.getresponse().status == 200
    wait_until(lambda: server.call(path, texts(60))[0] == 200)  # It knows their size now.
    for large in (texts(70), texts(60, dimensions=200)):
        assert server.call(path, large)[0] == 413
    assert stack.sim.totals.calls == 2


@pytest.mark.slow
def test_streams_wait_for_quota_with_comments_on_a_few_connections(stack):
    stack.sim.configure(rpm=3000)
    stack.configure({"rpm": 3000})
    server = Server(stack)
    streams = [server.send(CHAT, says(f"Ask {n}", stream=True)) for n in range(150)]
    responses = [stream.getresponse() for stream in streams]  # No worker runs yet.
    sockets = psutil.Process(server.process.pid).net_connections()
    assert len([each for each in sockets if each.laddr.port != server.port]) <= 10
    stack.worker()
    for number, response in enumerate(responses):
        lines = response.read().decode().splitlines()
        chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
        assert (text, ": waiting" in lines) == (f"Simulated answer to: Ask {number}", True)


def test_a_refused_request_does_not_fail_those_that_are_stored_with_it(stack):
    stack.start()
    server = ServerThread(stack)

    def ask(number):
        headers = {"Idempotency-Key": "shared"} if number % 4 == 0 else {}
        return server.call(CHAT, says(f"Ask {number}"), headers=headers)[0]

    with ThreadPoolExecutor(40) as pool:
        statuses = list(pool.map(ask, range(40)))
    assert sorted(statuses[::4]) == [200] + [400] * 9
    assert statuses.count(200) == stack.sim.totals.calls == len(stack.client.jobs()) == 31


@pytest.mark.slow
def test_with_sql_away_it_answers_503_and_then_recovers(stack):
    stack.start()
    link = stack.enter_context(Relay(stack.database_url))
    server = Server(stack, SLUICEWAY_DATABASE_URL=link.url)
    assert server.call("/healthz") == (200, {"database": "ok", "redis": "ok"})
    assert server.call(CHAT, says("Before"))[0] == 200

    link.refuse()
    with pytest.raises(openai.InternalServerError) as error:
        server.sdk.chat.completions.create(**says("During"))
    response = error.value.response
    assert (response.status_code, response.headers["x-should-retry"]) == (503, "true")
    assert str(link.port) not in response.text
    assert server.call("/healthz") == (503, {"database": "unavailable", "redis": "ok"})
    link.silence()
    assert server.call("/healthz")[0] == 503

    link.heal()
    wait_until(lambda: server.call("/healthz")[0] == 200)
    assert server.call(CHAT, says("After"))[0] == 200
    assert [each.prompt for each in stack.sim.requests] == ["Before", "After"]


def test_with_its_redis_away_a_request_is_still_answered(stack):
    stack.start()
    link = stack.enter_context(Relay(stack.redis_url))
    link.refuse()
    server = Server(stack, SLUICEWAY_REDIS_URL=link.url)
    assert server.call("/healthz") == (200, {"database": "ok", "redis": "unavailable"})
    chunks = server.sdk.chat.completions.create(**says("Hello"), stream=True)
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == "Simulated answer to: Hello"


def test_a_job_outlives_a_killed_server(stack):
    stack.sim.configure(held=True)
    stack.start()
    first, second = Server(stack), ServerThread(stack)
    once = {"Idempotency-Key": "order-1"}
    first.send(CHAT, says("Hello"), headers=once)
    wait_until(lambda: stack.sim.requests)
    first.process.kill()
    stack.sim.configure(held=False)
    completion = second.sdk.chat.completions.create(**says("Hello"), extra_headers=once)
    assert completion.choices[0].message.content == "Simulated answer to: Hello"
    assert stack.sim.totals.calls == 1


@pytest.mark.slow
def test_sigterm_lets_requests_finish_and_tells_those_that_cannot(stack):
    stack.sim.configure(held=True)
    stack.sim.on("Long", HANG)
    stack.start(server={"shutdown_grace": 4})
    server = Server(stack)
    long = server.send(CHAT, says("Long"))
    durable = server.send(
        "/v1/responses", {"model": "main", "input": "Long", "background": True, "stream": True}
    )
    wait_until(lambda: stack.sim.totals.calls == 2)
    short = server.send(CHAT, says("Short"))
    wait_until(lambda: stack.sim.totals.calls == 3)

    server.process.signal(signal.SIGTERM)
    wait_until(lambda: not is_listening(server))
    stack.sim.configure(held=False)
    assert short.getresponse().status == 200
    assert long.getresponse().status == 503
    assert b"shutting_down" in durable.getresponse().read()
    assert server.process.wait(30) == 0
    states = sorted(job.status() for job in stack.client.jobs())
    assert states == ["running", "running", "succeeded"]  # A repeat may yet join the long one.
    assert "Traceback" not in server.process.log


@pytest.mark.slow
def test_the_procfiles_web_serves_from_several_processes_with_no_provider_key(stack):
    stack.start()
    unset = {"SLUICEWAY_PROVIDERS__MAIN__API_KEY": "${NOT_SET_HERE}"}
    (web,) = re.findall(r"^web: sluiceway serve(.*)", (ROOT / "Procfile").read_text(), re.MULTILINE)
    options = [*web.split(), "--host", "127.0.0.1", "--workers", 2]  # The last host counts.
    server = Server(stack, *options, alter=close_stdin, **unset)
    assert server.call(CHAT, says("Hello"))[0] == 200
    children = psutil.Process(server.process.pid).children()
    taken = stack.command("serve", PORT=str(server.port), **unset)
    assert (taken.returncode, "in use" in taken.stderr) == (2, True)
    assert len(children) >= 2 and server.process.stop() == 0
    assert psutil.wait_procs(children, 10)[1] == []
