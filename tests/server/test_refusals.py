"""What is refused and what waits, and what an operator can see of a refusal."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.api import Server, ServerThread, says
from tests.support.operator import fetch, free_port, report
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process

CHAT, EMBED = "/v1/chat/completions", "/v1/embeddings"


def test_each_refusal_is_logged_and_counted_by_key_and_reason(stack):
    stack.sim.on("Secret plan", "bad_request")
    stack.start()
    port = free_port()
    server = Server(stack, "--metrics-port", port)
    revoked = report("keys", "create", "--account", "acme")
    report("keys", "revoke", revoked["id"])
    (good,) = {key["id"] for key in report("keys", "list")} - {revoked["id"]}
    asked = says("Secret plan")
    for path, body, secret, key, reason in [
        (CHAT, asked, "sw-wrong", "unknown", "invalid_api_key"),
        (CHAT, asked, revoked["key"], revoked["id"], "invalid_api_key"),
        (CHAT, asked | {"cache": True}, None, good, "invalid_request param=cache"),
        (CHAT, asked | {"model": "Secret plan"}, None, good, "model_not_found param=model"),
        ("/v1/moderations", asked, None, good, "unknown_url"),
        (CHAT, asked, None, good, "bad_request"),
    ]:
        response = server.send(path, body, key=secret).getresponse()
        line = f"Refused POST {path}: status={response.status} reason={reason} key={key}"
        line += f" request={response.headers['x-request-id']}"
        wait_until(lambda line=line: line in server.process.log, 20, line)
        counted = f'http_refusals_total{{key="{key}",reason="{reason.split()[0]}"}} 1.0'
        wait_until(lambda at=counted: at in fetch(f"http://127.0.0.1:{port}/metrics")[1], 20)
    for private in ("Secret", "sw-wrong", revoked["key"], server.key):
        assert private not in server.process.log


def test_every_reply_has_an_id_of_its_own(stack):
    stack.start()
    server = ServerThread(stack)
    asked = [(CHAT, says("Hi")), (CHAT, says("Hi", stream=True)), ("/healthz",), ("/nowhere",)]
    ids = {server.send(*each).getresponse().headers["x-request-id"] for each in asked}
    assert len(ids - {None}) == 4
    for sent in (b"Not HTTP\r\n\r\n", b"GET / HTTP/1.1\r\nX-Long: " + b"x" * 64_000):
        with server.socket() as connection:
            connection.sendall(sent)
            assert b"x-request-id: req_" in connection.recv(1000)


def test_many_texts_sent_at_once_wait_for_room(stack):
    """Five requests, as Vercel's `embedMany` makes of 10,000 texts. One alone takes over half."""
    stack.sim.configure(dimensions=8)
    stack.configure({"api": "embeddings"}, server={"max_bytes": 2_000_000})
    server = ServerThread(stack)

    def embed(part):
        texts = [f"Text {part}.{number}" for number in range(21)]
        return server.sdk.embeddings.create(model="main", input=texts).data

    with ThreadPoolExecutor(5) as pool:
        parts = pool.map(embed, range(5))
        wait_until(stack.client.jobs)
        assert server.call("/v1/models")[0] == 200 and len(stack.client.jobs()) == 1
        stack.worker()
        assert [len(each) for each in parts] == [21] * 5


def test_token_arrays_go_only_to_a_model_with_openais_tokenizer(stack):
    models = {"local": "nomic-embed-text", "gateway": "openai/text-embedding-3-small"}
    providers = {
        name: stack.provider(kind="compatible", api="embeddings", model=model)
        for name, model in models.items()
    }
    stack.start(providers=providers)
    server = ServerThread(stack)
    status, body = server.call(EMBED, {"model": "local", "input": [[9906, 1917]]})
    assert (status, body["error"]["param"], stack.sim.totals.calls) == (400, "input", 0)
    assert "check_embedding_ctx_length=False" in body["error"]["message"]
    assert server.call(EMBED, {"model": "local", "input": ["Hello world"]})[0] == 200
    assert server.call(EMBED, {"model": "gateway", "input": [[9906, 1917]]})[0] == 200
