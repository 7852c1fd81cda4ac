"""A whole system for one test: Redis, a database, simulated providers and real workers."""

import json
import os
import signal
import subprocess
from contextlib import ExitStack
from functools import cached_property
from unittest import mock

import psycopg
import redis
import sqlalchemy

from sluiceway import Client, Settings
from sluiceway.sql.database import Database
from sluiceway.tasks import app
from sluiceway.testing.simulator import Simulator, Usage
from tests.support.forks import FORKS as FORKS
from tests.support.forks import QUIT, Process
from tests.support.waiting import wait_until

PRICE = {"input": "0.10", "cached_input": "0.01", "output": "0.50"}
PENNY = {"price": {"input": 0, "output": 10}, "max_output_tokens": 1000}
KEY = "sk-test-0123456789abcdef"


def clean_environment():
    """This process's environment, less whatever could point a test at something real."""
    risky = ("SLUICEWAY_", "OPENAI_", "ANTHROPIC_", "CELERY_", "OTEL_")
    risky += ("REDIS_URL", "DATABASE_URL", "PORT")
    return {name: value for name, value in os.environ.items() if not name.startswith(risky)}


class Stack(ExitStack):
    """Call `configure` before `worker`, `client` or `generate`. `start` does the usual three."""

    def __init__(self, folder, redis_url, database_url):
        super().__init__()
        self.folder, self.redis_url, self.database_url = folder, redis_url, database_url
        self.environment = clean_environment() | {"SLUICEWAY_CONFIG": str(folder / "settings.json")}
        self.processes = []
        self.redis = self.enter_context(redis.Redis.from_url(redis_url))
        self.enter_context(mock.patch.dict(os.environ, self.environment, clear=True))
        self.callback(app.services.close)
        self.sim = self.simulator()
        self.configure()

    def simulator(self, **options):
        """Another provider. A good reply uses 10 tokens in and 20 out."""
        return self.enter_context(Simulator(**{"usage": Usage(10, 20)} | options))

    def provider(self, sim=None, **more):
        url = (sim or self.sim).url
        basics = {"kind": "openai", "model": "sim", "base_url": url, "api_key": KEY}
        return basics | {"price": PRICE} | more

    def configure(self, provider=None, **settings):
        """Write the settings. `provider` adds to the one default provider, named `main`."""
        basics = {
            "redis_url": self.redis_url,
            "database_url": self.database_url,
            "providers": {"main": self.provider(**provider or {})},
            "retry": {"base": 0.05, "cap": 0.2},
        }
        settings["worker"] = {"shutdown_grace": 0.2} | settings.get("worker", {})
        (self.folder / "settings.json").write_text(json.dumps(basics | settings, default=str))
        app.services.close()  # `generate` reads them again.
        self.client = self.enter_context(Client())

    def migrate(self):
        database = Database(Settings().database_url)
        database.migrate()
        database.close()

    def start(self, provider=None, **settings):
        self.configure(provider, **settings)
        self.worker()
        return self.client

    def spawn(self, *arguments, alter=None, output=None, **environment):
        """Start `sluiceway ...`. See `Process` for `alter` and `output`."""
        log = self.folder / f"{arguments[0]}-{len(self.processes)}.log"
        environment = self.environment | environment
        process = Process(arguments, environment, self.folder, log, alter, output)
        self.processes.append(process)
        self.callback(self._end, process)
        return process

    def worker(self, *arguments, **environment):
        worker = self.spawn("worker", *arguments, **environment)
        wait_until(lambda: "ready." in worker.log or worker.exit_code is not None, 60, "a worker")
        assert worker.exit_code is None, worker.log
        return worker

    def command(self, *arguments, **environment):
        """Run `sluiceway ...` to its end in another process, as `subprocess.run` would."""
        output = self.folder / f"{arguments[0]}-{len(self.processes)}.out"
        process = self.spawn(*arguments, output=output, **environment)
        assert process.wait(120) is not None, process.log
        return subprocess.CompletedProcess(
            process.arguments, process.exit_code, output.read_text(), process.log
        )

    def sql(self, statement, **parameters):
        with self._engine.begin() as connection:
            result = connection.execute(sqlalchemy.text(statement), parameters)
            return result.all() if result.returns_rows else None

    def connect(self, **options):
        """A PostgreSQL connection of the test's own, such as to hold a lock."""
        return psycopg.connect(self.database_url.replace("+psycopg", ""), **options)

    @property
    def logs(self):
        return "".join(process.log for process in self.processes)

    @cached_property
    def _engine(self):
        """It keeps its connection, since tests poll with `sql` and connecting costs far more."""
        url = Settings(database_url=self.database_url).database_url
        engine = sqlalchemy.create_engine(url, pool_pre_ping=True)
        self.callback(engine.dispose)
        return engine

    def _end(self, process):
        # A worker's orderly stop takes a second, and has tests of its own.
        process.stop(timeout=10, how=QUIT if process.arguments[0] == "worker" else signal.SIGTERM)
        process.kill()
        print(process.log[-8000:])  # Shown if the test fails.
