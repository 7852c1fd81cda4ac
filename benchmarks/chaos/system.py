"""Private servers, a simulator in a process of its own, and workers that can be told apart."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.chaos.sabotage import nothing
from sluiceway.testing.simulator import SimulatorProcess
from tests.support.forks import Process
from tests.support.relay import Relay
from tests.support.servers import PostgresServer, RedisServer
from tests.support.stack import Stack


@dataclass(frozen=True)
class Worker:
    name: str  # It sends this as its API key, so the simulator's books say who called.
    process: Process
    links: dict[str, Relay]  # Its own way to "sql" and to "redis".


class System(Stack):
    def __init__(self, folder: Path, redis: RedisServer, postgres: PostgresServer) -> None:
        self.redis_server, self.postgres_server = redis, postgres
        self.workers: list[Worker] = []
        self.sims: dict[str, SimulatorProcess] = {}  # Of the providers beside `main`.
        self.slots = 25
        self.sabotage: Callable[[], None] = nothing
        super().__init__(folder, redis.url, postgres.new_database())

    def simulator(self, **options) -> SimulatorProcess:
        return self.enter_context(SimulatorProcess(**options))

    def add_worker(self, links: dict[str, Relay] | None = None) -> None:
        name = f"sk-worker-{len(self.processes):04}"
        links = links or {
            "sql": self.enter_context(Relay(self.database_url)),
            "redis": self.enter_context(Relay(self.redis_url)),
        }
        process = self.worker(
            *("--concurrency", self.slots),
            alter=self.sabotage,
            SLUICEWAY_PROVIDERS__MAIN__API_KEY=name,
            SLUICEWAY_DATABASE_URL=links["sql"].url,
            SLUICEWAY_REDIS_URL=links["redis"].url,
        )
        self.workers.append(Worker(name, process, links))

    def replace_worker(self, worker: Worker) -> None:
        """Kill it, and start another."""
        self.workers.remove(worker)
        worker.process.kill()
        self.add_worker(worker.links)

    def _end(self, process: Process) -> None:
        process.kill()


@contextmanager
def private_system(folder: Path | None = None) -> Iterator[System]:
    """The processes' logs go to `folder`, or to one that is removed afterwards."""
    with (
        tempfile.TemporaryDirectory(prefix="sluiceway-trial-") as scratch,
        RedisServer() as redis,
        PostgresServer() as postgres,
        System(folder or Path(scratch), redis, postgres) as system,
    ):
        system.migrate()
        yield system
