import os
import shutil
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import psutil
import pytest
import redis

from sluiceway.embedded.redis_server import embedded_redis
from sluiceway.errors import Unavailable
from tests.support.analyst import TIMEOUT_S, is_alive
from tests.support.waiting import wait_until

OWNER = """
import signal, sys
from sluiceway.embedded.redis_server import embedded_redis

signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
with embedded_redis() as url:
    print(url, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(params=["redis-server", pytest.param("fakeredis", marks=pytest.mark.slow)])
def back_end(request, monkeypatch, tmp_path):
    if request.param == "fakeredis":
        monkeypatch.setenv("PATH", str(tmp_path))
    elif not shutil.which("redis-server"):
        pytest.skip("redis-server is not installed")


@pytest.fixture
def owner(back_end):
    command, pipe = [sys.executable, "-c", OWNER], subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, text=True, start_new_session=True
    ) as process:
        process.url = process.stdout.readline().strip()
        yield process


def first_reply(url, command):
    with socket.create_connection(("127.0.0.1", urlsplit(url).port), TIMEOUT_S) as connection:
        connection.sendall(command)
        return connection.recv(100)


@pytest.mark.parametrize("protocol", [2, 3])
def test_it_serves_until_the_block_ends(back_end, protocol):
    large = os.urandom(8_000_000)
    with embedded_redis() as url, redis.Redis.from_url(url, protocol=protocol) as client:
        assert client.eval("return ARGV[1] + 1", 0, 41) == 42
        client.set("large", large)
        assert client.get("large") == large
    with pytest.raises(ConnectionRefusedError):
        first_reply(url, b"PING\r\n")


def test_it_wants_its_password(back_end):
    with embedded_redis() as url:
        assert first_reply(url, b"*1\r\n$4\r\nPING\r\n").startswith(b"-NOAUTH")
        assert first_reply(url, b"*2\r\n$4\r\nAUTH\r\n$5\r\nwrong\r\n").startswith(b"-")


def test_it_listens_on_loopback_and_shows_no_password(owner):
    family = psutil.Process(owner.pid).children(recursive=True)
    assert {each.laddr.ip for child in family for each in child.net_connections()} == {"127.0.0.1"}
    for child in family:
        assert urlsplit(owner.url).password not in f"{child.cmdline()} {child.environ()}"


def test_it_outlasts_ctrl_c(owner):
    os.killpg(owner.pid, signal.SIGINT)
    assert owner.stdout.readline() == "interrupted\n"
    with redis.Redis.from_url(owner.url) as client:
        assert client.ping()


def test_nothing_outlasts_a_killed_owner(owner):
    family = psutil.Process(owner.pid).children(recursive=True)
    assert family
    owner.kill()
    wait_until(lambda: not any(map(is_alive, family)), TIMEOUT_S, "its processes to end")


def test_an_earlier_url_is_served_again_and_empty(back_end):
    with embedded_redis() as earlier, redis.Redis.from_url(earlier) as client:
        client.set("left", "over")
    with embedded_redis(earlier) as url, redis.Redis.from_url(url) as client:
        assert url == earlier
        assert client.dbsize() == 0


def test_a_taken_port_is_left_alone(back_end):
    with embedded_redis() as taken, embedded_redis(taken) as url:
        assert urlsplit(url).port != urlsplit(taken).port
        assert urlsplit(url).password != urlsplit(taken).password


def test_a_server_that_cannot_start_says_why(monkeypatch, tmp_path):
    broken = tmp_path / "valkey-server"
    broken.write_text("#!/bin/sh\necho no memory left\n")
    broken.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Unavailable, match="no memory left"), embedded_redis("not a URL"):
        pass
