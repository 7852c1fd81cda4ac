"""The faults. Each is a method of `Faults`, and has ended when that returns."""

import random
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import psycopg

from benchmarks.chaos.system import System, Worker
from benchmarks.chaos.traffic import TIMEOUT_S, LiveJobs
from sluiceway import JobFailed
from sluiceway.queue import broker
from sluiceway.queue.backlog import Message
from sluiceway.redis.client import RedisClient
from sluiceway.testing.simulator import Answer
from tests.support.faults import frozen, stopped
from tests.support.relay import Relay
from tests.support.waiting import wait_until

LEASE_S = 6
MAX_STALL_S = 20
MB = 1_000_000
KINDS = (
    *("kill", "freeze", "duplicate", "oversized"),
    *("refuse_sql", "silence_sql", "slow_sql", "refuse_redis", "silence_redis", "slow_redis"),
    *("restart_postgres", "read_only_postgres", "lock"),
    *("restart_redis", "empty_redis", "read_only_redis", "full_redis"),
)


@dataclass(frozen=True)
class Harm:
    """What a fault may cost without failing a check."""

    cuts_off: tuple[str, ...] = ()  # These workers' calls may be bought again.
    stops_calls: bool = False  # No worker can use both servers while it lasts.
    breaks: tuple[str, ...] = ()  # These jobs' streams broke, so they must fail.


OUTAGE = Harm(stops_calls=True)


@dataclass(frozen=True)
class Fault:
    kind: str
    began: float
    ended: float
    harm: Harm


def schedule(dice: random.Random, rounds: int, kinds: Sequence[str]) -> list[str]:
    """Every kind comes once in each round."""
    return [kind for _ in range(rounds) for kind in dice.sample(kinds, len(kinds))]


class Faults:
    def __init__(self, system: System, live: LiveJobs, dice: random.Random) -> None:
        self._system, self._live, self._dice = system, live, dice
        self._spared = system.workers[0]

    def await_progress(self) -> bool:
        """Until work is moving, or has stood for long enough to fail the check of liveness."""
        return self._live.await_progress(MAX_STALL_S + 3)

    # Workers and jobs

    def kill(self) -> Harm:
        worker = self._dice.choice(self._system.workers)
        self._system.replace_worker(worker)
        return Harm(cuts_off=(worker.name,))

    def freeze(self) -> Harm:
        """Until others have taken over its jobs, so that it wakes with answers for them."""
        worker = self._dice.choice(self._system.workers)
        expired = "SELECT 1 FROM sluiceway_jobs WHERE lease_until < extract(epoch FROM now())"
        with frozen(worker.process):
            time.sleep(LEASE_S)
            wait_until(lambda: not self._system.sql(expired), 60, "its jobs to be taken back")
            self.await_progress()
        return Harm(cuts_off=(worker.name,))

    def duplicate(self) -> None:
        """Two more messages for each of the newest jobs, be it waiting, running or done."""
        newest = "SELECT id, priority FROM sluiceway_jobs ORDER BY created_at DESC LIMIT 120"
        messages = [Message(*job, time.time()) for job in self._system.sql(newest)]
        with closing(RedisClient.from_url(self._system.redis_url)) as redis:
            broker.publish(redis, messages * 2)

    def oversized(self) -> None:
        """A request just under the size limit, while each link to SQL carries 4 MB a second."""
        with self._broken(
            self._system.workers, "sql", partial(Relay.slow, bytes_per_second=4 * MB)
        ):
            prompt = f"oversized {len(self._live.accepted)}"
            job_id = self._live.submit(prompt, system="word " * (19 * MB // 5))
            job = self._system.client.job(job_id)
            wait_until(lambda: job.status() in ("succeeded", "failed"), 90, "the oversized job")

    # The links of all workers but one, to one server

    def refuse_sql(self) -> Harm:
        return Harm(cuts_off=self._spare_one("sql", Relay.refuse))

    def silence_sql(self) -> Harm:
        return Harm(cuts_off=self._spare_one("sql", self._silence))

    def slow_sql(self) -> None:
        self._spare_one("sql", self._slow)

    def refuse_redis(self) -> None:
        self._spare_one("redis", Relay.refuse)

    def silence_redis(self) -> None:
        self._spare_one("redis", self._silence)

    def slow_redis(self) -> None:
        self._spare_one("redis", self._slow)

    # PostgreSQL

    def restart_postgres(self) -> Harm:
        with stopped(self._system.postgres_server):
            self._pause(0)
        return OUTAGE

    def read_only_postgres(self) -> Harm:
        """As after a failover, or when a hosted database's disk is full."""
        with self._connect(autocommit=True) as admin:
            admin.execute("SET default_transaction_read_only = off")
            for value in ("on", "off"):
                admin.execute(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
                admin.execute("SELECT pg_reload_conf()")
                if value == "on":
                    self._pause()
        return OUTAGE

    def lock(self) -> Harm:
        """Another client holds the lock that CREATE INDEX takes."""
        with self._connect() as other:
            other.execute("LOCK TABLE sluiceway_jobs IN SHARE MODE")
            self._pause()
        return OUTAGE

    # Redis

    def restart_redis(self) -> Harm:
        with stopped(self._system.redis_server):
            time.sleep(self._dice.uniform(0, 3))
        return OUTAGE

    def empty_redis(self) -> None:
        self._system.redis_server.flush()

    def read_only_redis(self) -> Harm:
        """It is a replica of a primary that never answers."""
        with socket.socket() as primary:
            primary.bind(("127.0.0.1", 0))
            self._system.redis.replicaof(*primary.getsockname())
            self._pause()
            self._system.redis.replicaof("NO", "ONE")
        return OUTAGE

    def full_redis(self) -> None:
        """Large answers fill it, and it evicts nothing."""
        system, number = self._system, len(self._live.accepted)
        system.sim.on("bulky", Answer("word " * 50_000))
        for job_id in [
            self._live.submit(f"bulky {number}.{n}", priority="high") for n in range(12)
        ]:
            with suppress(JobFailed):  # The checks report it.
                system.client.job(job_id).result(TIMEOUT_S)
        system.redis.config_set("maxmemory", system.redis.info("memory")["used_memory"] - MB)
        self._pause()
        self.await_progress()
        system.redis.config_set("maxmemory", 0)

    def _spare_one(self, server: str, damage: Callable[[Relay], None]) -> tuple[str, ...]:
        """Damage the others' links until the one has shown that it can do the work alone.

        The one that was spared last time is likely to lead, so it is never spared again.
        """
        backlog = "SELECT 1 FROM sluiceway_jobs WHERE turn IS NOT NULL OFFSET 10 LIMIT 1"
        wait_until(lambda: self._system.sql(backlog), TIMEOUT_S, "a backlog, which needs a leader")
        workers = self._system.workers
        self._spared = self._dice.choice([each for each in workers if each is not self._spared])
        sick = [each for each in workers if each is not self._spared]
        with self._broken(sick, server, damage):
            self._pause(4)
            self.await_progress()
        return tuple(each.name for each in sick)

    @contextmanager
    def _broken(
        self, workers: list[Worker], server: str, damage: Callable[[Relay], None]
    ) -> Iterator[None]:
        with ExitStack() as afterwards:
            for worker in workers:
                damage(worker.links[server])
                afterwards.callback(worker.links[server].heal)
            yield

    def _silence(self, link: Relay) -> None:
        self._dice.choice([link.silence, link.silence_open])()

    def _slow(self, link: Relay) -> None:
        link.slow(latency=self._dice.uniform(0.03, 0.3))

    def _pause(self, at_least: float = 2) -> None:
        """Some faults outlast a lease, and some do not."""
        time.sleep(self._dice.uniform(at_least, 1.4 * LEASE_S))

    def _connect(self, **options: bool) -> psycopg.Connection:
        return psycopg.connect(self._system.database_url.replace("+psycopg", ""), **options)
