"""The memory and the CPU that a caller takes count against its own account, for a limited time."""

import asyncio
import json
import threading
import time
from http.client import IncompleteRead

import pytest

from sluiceway.config.sections import ServerSettings
from sluiceway.openai_format.errors import ApiError
from sluiceway.server import limits
from sluiceway.server.limits import FREE_S, HUGE, REST, OpenRequests
from sluiceway.testing.simulator import Answer
from tests.support.api import ServerThread, new_key, says
from tests.support.waiting import wait_until

pytestmark = pytest.mark.in_process

CHAT = "/v1/chat/completions"
LONG = "x" * 8_000_000  # More than the sockets' buffers take.
ONCE = {"Idempotency-Key": "long"}


def has_room(server, key=None):
    """Whether the server reads a body from this key. It is not JSON, so no job comes of it."""
    return {400: True, 429: False}[server.call(CHAT, b"{", key=key)[0]]


def text_of(response):
    body = response.read().decode()
    if not body.startswith("data: "):
        return json.loads(body)["choices"][0]["message"]["content"]
    chunks = [json.loads(line[6:]) for line in body.splitlines() if line.startswith("data: {")]
    return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)


def server_with_a_long_answer(stack, **settings):
    stack.sim.on("Long", Answer(text=LONG))
    stack.start(server={"max_bytes": 10_000_000} | settings)
    server = ServerThread(stack)
    assert server.call(CHAT, says("Long"), headers=ONCE)[0] == 200
    wait_until(lambda: has_room(server))
    return server


@pytest.mark.parametrize("stream", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_unread_replies_count_against_their_account_and_none_is_lost(stack, stream):
    server = server_with_a_long_answer(stack)
    stack.sim.configure(held=True)
    waiting = server.send(CHAT, says("Long", stream=stream))
    wait_until(lambda: len(stack.client.jobs()) == 2)

    unread = server.send(CHAT, says("Long", stream=stream), headers=ONCE).getresponse()
    assert not has_room(server) and has_room(server, new_key("globex"))
    stack.sim.configure(held=False)
    stack.client.jobs()[0].result(60)
    assert text_of(unread) == text_of(waiting.getresponse()) == LONG
    wait_until(lambda: has_room(server))


def test_a_reply_that_is_never_read_is_cut_off(stack):
    server = server_with_a_long_answer(stack, send_timeout=1)
    unread = server.send(CHAT, says("Long"), headers=ONCE).getresponse()
    wait_until(lambda: has_room(server))
    with pytest.raises((IncompleteRead, ConnectionError)):
        unread.read()
    assert "Traceback" not in stack.logs


def test_a_waiting_request_counts_only_what_its_reply_repeats(stack):
    stack.configure(server={"max_bytes": 200_000})
    server, text = ServerThread(stack), "x" * 60_000
    for count in (1, 2, 3):
        server.send(CHAT, says(text))
        wait_until(lambda count=count: len(stack.client.jobs()) == count)
    body = {"model": "main", "input": "Hello", "instructions": text}
    server.send("/v1/responses", body)
    wait_until(lambda: len(stack.client.jobs()) == 4)
    assert server.call("/v1/responses", body)[0] == 429


async def work_for(server, account, work, size=HUGE):
    with server.request(account) as share:
        async with share.turn(size):
            return await share.run(work)


@pytest.mark.parametrize(("size", "others"), [(HUGE, "done"), (HUGE + 1, 429)])
def test_slow_work_waits_for_its_own_accounts_and_huge_work_for_all(monkeypatch, size, others):
    server, begun, may_end = OpenRequests(ServerSettings()), threading.Event(), threading.Event()

    async def outcome(account):
        try:
            return await work_for(server, account, lambda: "done", size)
        except ApiError as error:
            return error.status

    async def run():
        first = asyncio.create_task(
            work_for(server, "acme", lambda: begun.set() or may_end.wait(60), size)
        )
        await asyncio.to_thread(begun.wait)
        monkeypatch.setattr(limits, "MAX_WAIT_S", 0.1)
        outcomes = [await outcome("acme"), await outcome("globex")]
        may_end.set()
        await first
        return outcomes

    assert asyncio.run(run()) == [429, others]


def test_on_a_shared_server_an_account_rests_after_slow_work():
    server, seconds = OpenRequests(ServerSettings()), 0.05

    def spin():
        began, until = time.monotonic(), time.thread_time() + seconds
        while time.thread_time() < until:
            pass
        return began

    async def run():
        await work_for(server, "globex", time.monotonic)
        return [await work_for(server, "acme", spin) for _ in range(2)]

    first, second = asyncio.run(run())
    assert second - first >= REST * (seconds - FREE_S)
