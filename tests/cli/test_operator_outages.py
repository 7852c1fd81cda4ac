"""The operator's commands with a server unavailable, and with no server at all."""

import os
from contextlib import closing
from pathlib import Path

import pytest

from sluiceway import Client, Settings
from sluiceway.sql.database import Database
from tests.support.faults import stopped
from tests.support.operator import report, sluiceway


def test_with_redis_away(stack, redis_server):
    job = stack.client.submit("Hello")

    with stopped(redis_server):
        status = report("status", "--check", exit_code=1)
        assert status["problems"][0].startswith("Redis is unavailable")
        assert (status["queues"]["medium"]["depth"], status["workers"]) == (1, None)
        assert "unknown" in sluiceway("status").stdout
        assert "fix REDIS_URL" in sluiceway("doctor", exit_code=1).stdout
        assert report("show", job.id)["state"] == "queued"
        assert "Error: Redis is unavailable" in sluiceway("erase", job.id, exit_code=2).stderr

    assert report("erase", job.id) == {"erased": 1}


def test_with_the_database_away(stack, postgres_server):
    with stopped(postgres_server):
        status = report("status", "--check", exit_code=1)
        assert (status["queues"], status["cache"]["entries"]) == (None, 0)
        assert "STUCK: The database is unavailable" in sluiceway("status").stdout
        advice = sluiceway("doctor", exit_code=1).stdout
        assert "fix DATABASE_URL" in advice
        assert "ok       redis" in advice
        for command in (["jobs"], ["usage"], ["cancel", "--all"], ["pause", "main"]):
            (line,) = sluiceway(*command, exit_code=2).stderr.splitlines()
            assert line.startswith("Error: The database is unavailable")


@pytest.mark.parametrize("dev_was_killed", [False, True])
def test_on_the_embedded_file(tmp_path, monkeypatch, redis_server, dev_was_killed):
    monkeypatch.chdir(tmp_path)
    assert report("status", "--check")["ok"]
    url = f"sqlite:///{tmp_path}/.sluiceway/sluiceway.db"
    with Client(Settings(redis_url=redis_server.url, database_url=url)) as client:
        job_id = client.submit("Hello").id
    if dev_was_killed:
        Path(".sluiceway/redis-url").write_text(redis_server.url)

    with stopped(redis_server):
        assert "start `sluiceway dev`" in sluiceway("status", "--check", exit_code=1).stdout
        assert "No model is set" in sluiceway("doctor", exit_code=1).stdout
        assert "could not be checked" in sluiceway("pause", "main").stderr
        assert report("cancel", job_id) == {"cancelled": 1}
        assert "sluiceway dev" in sluiceway("retry", job_id).stderr
        assert [job["state"] for job in report("jobs")] == ["waiting", "cancelled"]
        assert report("erase", "--all") == {"erased": 2}
        assert report("usage")["calls"] == 0


def test_doctor_on_bad_settings_and_on_a_database_with_no_tables(database_url):
    os.environ.update(DATABASE_URL=database_url, SLUICEWAY_MODEL="offline")
    assert "run `sluiceway migrate`" in sluiceway("doctor", exit_code=1).stdout
    with closing(Database(database_url)) as database:
        database.migrate()
    assert report("doctor")["ok"]

    os.environ["SLUICEWAY_CACHE__TTL"] = "soon"
    assert "cache.ttl" in sluiceway("doctor", exit_code=1).stdout
