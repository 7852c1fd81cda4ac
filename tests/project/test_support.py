import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import redis
import sqlalchemy as sa

from tests.support import ROOT
from tests.support.servers import PostgresServer, RedisServer
from tests.support.waiting import wait_until

needs_redis = pytest.mark.skipif(not RedisServer.available(tls=True), reason="needs redis-server")
needs_postgres = pytest.mark.skipif(not PostgresServer.available(), reason="needs PostgreSQL")

OWNER = """
import sys
from tests.support import servers

with getattr(servers, sys.argv[1])() as server:
    server.restart()
    print(server.pid, server.folder, flush=True)
    sys.stdin.read()
"""


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@needs_redis
@pytest.mark.parametrize("tls", [False, True])
def test_redis_comes_back_empty_at_the_same_address(tls):
    with RedisServer(tls=tls) as server, redis.Redis.from_url(server.url) as client:
        for empty in (server.restart, server.flush):
            client.set("key", "value")
            empty()
            client.connection_pool.disconnect()
            assert client.dbsize() == 0
    assert not server.folder.exists()


@pytest.mark.slow
@needs_postgres
@pytest.mark.parametrize("durable", [False, True])
def test_postgres_keeps_commits_through_a_restart(durable):
    with PostgresServer(durable=durable) as server:
        url = server.new_database()
        engine = sa.create_engine(url, poolclass=sa.NullPool)
        with engine.begin() as connection:
            connection.execute(sa.text("CREATE TABLE kept AS SELECT 7"))
        server.restart()
        with engine.connect() as connection:
            assert connection.scalar(sa.text("SELECT * FROM kept")) == 7
            assert connection.scalar(sa.text("SHOW fsync")) == ("on" if durable else "off")
        server.drop_database(url)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("RedisServer", marks=needs_redis),
        pytest.param("PostgresServer", marks=needs_postgres),
    ],
)
def test_a_server_does_not_outlive_a_killed_owner(name):
    with subprocess.Popen(
        [sys.executable, "-c", OWNER, name],
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as owner:
        pid, folder = owner.stdout.readline().split()
        owner.kill()
    wait_until(lambda: has_ended(int(pid)) and not Path(folder).exists(), what="the clean-up")
