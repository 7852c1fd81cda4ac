"""The servers' URLs, as platforms hand them out and as people mistype them."""

import pytest

from sluiceway import Client, ConfigError, Settings
from tests.conftest import require
from tests.support.servers import RedisServer
from tests.support.stack import Stack

# Even a misreading of these leads to the test's own server, which is at {at}.
BROKEN = [
    ("database_url", "postgresql://me:hunter2@{at}x/db"),
    ("database_url", "postgresql://me:one@{at}/hunter2@{at}/db"),
    ("database_url", "postgresql://me:hunter2@{at}/db?no_such_option=1"),
    ("redis_url", "redis://:hunter2@{at}x/0"),
    ("redis_url", "redis://:one@{at}/hunter2@{at}/0"),
    ("redis_url", "redis://:one@{at}#hunter2@{at}/0"),
    ("redis_url", "redis://:hunter2@[{at}/0"),
    ("redis_url", "redis://:hunter2@{at}/0?no_such_option=1"),
    ("redis_url", "rediss://:hunter2@{at}/0?ssl_cert_reqs=maybe"),
]
COMMANDS = ["worker", "beat", "flower", "status", "jobs", "usage", "doctor"]


@pytest.mark.parametrize(("name", "url"), BROKEN)
def test_a_broken_url_is_named_without_its_password(tmp_path, redis_server, name, url):
    urls = {"redis_url": redis_server.url, "database_url": f"sqlite:///{tmp_path}/test.db"}
    urls[name] = url.format(at=f"127.0.0.1:{redis_server.port}")

    with pytest.raises(ConfigError, match=name) as raised:
        Client(Settings(**urls)).submit("Hello")

    assert "hunter2" not in str(raised.value)
    assert raised.value.__context__ is None or raised.value.__suppress_context__


@pytest.mark.slow
@pytest.mark.parametrize(("name", "url"), [BROKEN[0], BROKEN[3]])
def test_every_command_reports_a_broken_url(stack, redis_server, name, url):
    broken = {f"SLUICEWAY_{name.upper()}": url.format(at=f"127.0.0.1:{redis_server.port}")}
    for command in COMMANDS + ["migrate"] * (name == "database_url"):
        done = stack.command(command, **broken)
        said = done.stdout + done.stderr
        assert done.returncode and f"{name} is not a valid URL" in said, (command, said)
        assert "hunter2" not in said and "Traceback" not in said


def test_celerys_spelling_of_the_tls_option_works(tmp_path, database_url):
    require(RedisServer.available(tls=True), "redis-server or openssl")
    with RedisServer(tls=True) as redis, Stack(tmp_path, redis.url, database_url) as stack:
        stack.migrate()
        url = f"rediss://127.0.0.1:{redis.port}/0?ssl_cert_reqs=CERT_NONE"

        assert stack.start(redis_url=url).submit("Hello").result(30).attempts == 1
