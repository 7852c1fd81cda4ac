import gc
import os
import sys
from contextlib import closing
from unittest import mock

import pytest
from hypothesis import settings

from sluiceway.sql.database import Database
from tests.support.forks import start_fork_server
from tests.support.in_process import InProcessStack
from tests.support.servers import PostgresServer, RedisServer
from tests.support.stack import Stack, clean_environment

# The tests start many interpreters, and each would compile the same modules again.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Hugging Face's library is used only on data that the tests make up.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

# Left alone, the clouds' libraries would read this machine's sign-in and then probe its metadata
# address. This comes first, because google-auth reads its switch when it is imported.
CLOUD_PREFIXES = ("AWS_", "BOTO_", "GOOGLE_", "GCE_", "CLOUDSDK_", "AZURE_", "IDENTITY_", "MSI_")
for name in [name for name in os.environ if name.startswith(CLOUD_PREFIXES)]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    BOTO_CONFIG=os.devnull,
    NO_GCE_CHECK="true",
    CLOUDSDK_CONFIG=os.devnull,
    AZURE_TOKEN_CREDENTIALS="EnvironmentCredential",  # The only link of its chain to be tried.
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

MARKERS = (
    "in_process: the stack's workers are threads of the test's process, on a clock that it steps",
    "real_workers: the stack's workers are processes, although the module is marked `in_process`",
    "on_both_databases: run on SQLite and on PostgreSQL",
    "server: left out of `make test-quick`",
    "slow: left out of `make test`, and run by `make test-all`",
)
SERVER_FIXTURES = {"_redis_server", "postgres_server", "database_url", "analyst"}


def require(is_there, what):
    """Skip for want of a program, except in CI, which installs them all."""
    if not is_there:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")


@pytest.fixture(autouse=True)
def _no_real_settings(request):
    is_shared = "shared_stack" in request.fixturenames
    kept = request.getfixturevalue("shared_stack").environment if is_shared else clean_environment()
    with mock.patch.dict(os.environ, kept, clear=True):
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


@pytest.fixture(scope="session")
def _migrated_database(postgres_server):
    """Copying it costs a fraction of migrating."""
    url = postgres_server.new_database()
    with closing(Database(url)) as database:
        database.migrate()
    return url


@pytest.fixture
def database_url(request, tmp_path):
    """A new database: PostgreSQL, unless the test is marked `on_both_databases`.

    It is empty, unless the test also asks for `stack`.
    """
    is_for_stack = "stack" in request.fixturenames
    if is_for_stack and _stack_class(request) is Stack:
        start_fork_server()
    if getattr(request, "param", "postgres") == "sqlite":
        yield f"sqlite:///{tmp_path / 'test.db'}"
        return
    server = request.getfixturevalue("postgres_server")
    like = [request.getfixturevalue("_migrated_database")] if is_for_stack else []
    url = server.new_database(*like)
    yield url
    server.drop_database(url)


def _stack_class(request):
    marks = {mark.name for mark in request.node.iter_markers()}
    return InProcessStack if "in_process" in marks and "real_workers" not in marks else Stack


@pytest.fixture
def stack(request, tmp_path, redis_server, database_url):
    with _stack_class(request)(tmp_path, redis_server.url, database_url) as stack:
        if database_url.startswith("sqlite"):
            stack.migrate()
        yield stack


@pytest.fixture(scope="module")
def shared_stack(request, tmp_path_factory, _redis_server, postgres_server, _migrated_database):
    """One stack for all tests of a module that do not disturb each other, on its own Redis.

    Start its worker in a fixture of the module. `generate` keeps the first settings that it
    reads, so do not mix this with `stack` in a module that calls it.
    """
    url = postgres_server.new_database(_migrated_database)
    folder = tmp_path_factory.mktemp("shared")
    with RedisServer() as redis, _stack_class(request)(folder, redis.url, url) as stack:
        yield stack
    postgres_server.drop_database(url)


def pytest_sessionfinish(session):
    """In CI, the only tests that may be skipped are those that need a real model."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") and reporter:
        skipped = [report.nodeid for report in reporter.stats.get("skipped", [])]
        if any("test_real_server" not in name for name in skipped):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SERVER_FIXTURES.intersection(item.fixturenames):
            item.add_marker("server")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk all that the test modules import.


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("on_both_databases"):
        # A whole stack is costly, so `make test` runs it on PostgreSQL alone.
        marks = [pytest.mark.slow] if "stack" in metafunc.fixturenames else []
        databases = [pytest.param("sqlite", marks=marks), "postgres"]
        metafunc.parametrize("database_url", databases, indirect=True)
