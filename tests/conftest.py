import os
from unittest import mock

import pytest
from hypothesis import settings

from tests.support.servers import PostgresServer, RedisServer
from tests.support.stack import Stack, clean_environment

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def require(is_there, what):
    """Skip for want of a program, except in CI, which installs them all."""
    if not is_there:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")


@pytest.fixture(autouse=True)
def _no_real_settings():
    with mock.patch.dict(os.environ, clean_environment(), clear=True):
        yield


@pytest.fixture(scope="session")
def _redis_server():
    require(RedisServer.available(), "redis-server")
    with RedisServer() as server:
        yield server


@pytest.fixture
def redis_server(_redis_server):
    """Empty. A test may stop or restart it, but must leave it running."""
    _redis_server.flush()
    return _redis_server


@pytest.fixture(scope="session")
def postgres_server():
    """A test may stop or restart it, but must leave it running."""
    require(PostgresServer.available(), "PostgreSQL")
    with PostgresServer() as server:
        yield server


@pytest.fixture
def database_url(request, tmp_path):
    """An empty database: PostgreSQL, unless the test is marked `on_both_databases`."""
    if getattr(request, "param", "postgres") == "sqlite":
        yield f"sqlite:///{tmp_path / 'test.db'}"
        return
    server = request.getfixturevalue("postgres_server")
    url = server.new_database()
    yield url
    server.drop_database(url)


@pytest.fixture
def stack(tmp_path, redis_server, database_url):
    with Stack(tmp_path, redis_server.url, database_url) as stack:
        stack.migrate()
        yield stack


def pytest_sessionfinish(session):
    """In CI, the only tests that may be skipped are those that need a real model."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") and reporter:
        skipped = [report.nodeid for report in reporter.stats.get("skipped", [])]
        if any("test_real_server" not in name for name in skipped):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_configure(config):
    config.addinivalue_line("markers", "on_both_databases: run on SQLite and on PostgreSQL")


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("on_both_databases"):
        metafunc.parametrize("database_url", ["sqlite", "postgres"], indirect=True)
