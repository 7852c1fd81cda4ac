"""What each job asks of the servers as workers are added."""

import re
import time
from collections.abc import Callable, Iterator

import sqlalchemy

from benchmarks.harness.bench import Bench, Figures
from benchmarks.harness.meters import cpu_seconds, lock_waits, paced
from benchmarks.harness.scoring import OURS, Row, Target
from benchmarks.harness.system import System, prompts

RPM = 12_000
JOBS_A_WORKER_SECOND = 4
ONE = "1 worker"


def scale(bench: Bench) -> Iterator[Row]:
    """1, 4 and 16 workers share one quota and one budget, and get 4 jobs a second each for 12 s.
    Statements come from pg_stat_statements and commands from Redis's INFO, those inside scripts
    too. Both include the submitting and the workers' maintenance."""
    fleets, seconds = bench.size(((1, 4, 16), 12), ((1, 2), 1))
    with bench.system(OURS, {"rpm": RPM, "latency": 0.2}, rpm=RPM) as system:
        got = {}
        for workers in fleets:
            system.start_workers(workers - len(system.worker_pids), 50)
            system.work_off(prompts(10 * workers))
            got[workers] = _steady_load(system, JOBS_A_WORKER_SECOND * workers * seconds, seconds)
    for workers, figures in got.items():
        commands = {OURS: figures["Redis commands a job"]}
        yield Row(f"Redis commands a job, with {workers}", commands, "", Target("at most", 30))
    flat = Target("at most", 1.5, ONE)
    for measure, unit, target in (
        ("Statements a job", "", flat),
        ("Redis commands a job", "", flat),
        ("Lock waits a job", "ms", None),
        ("PostgreSQL CPU a job", "ms", None),
        ("Redis CPU a job", "ms", None),
    ):
        for workers in fleets[1:]:
            figures = {OURS: got[workers][measure], ONE: got[1][measure]}
            yield Row(f"{measure}, {workers} workers", figures, unit, target)


def statements(bench: Bench) -> Iterator[Row]:
    """One worker and an instant provider. PostgreSQL logs every statement, BEGIN and COMMIT too,
    and those that share a message are counted apart. First 50 jobs go one after another, with the
    worker's maintenance counted against them. Then the worker is idle for 20 s."""
    jobs, idle_s = bench.size((50, 20), (3, 1))
    log = bench.postgres.folder / "server.log"

    def logged_during(work: Callable[[], object]) -> int:
        start = log.stat().st_size
        work()
        entries = re.findall(
            r"LOG:  (?:statement|execute \S+): (.*)", log.read_bytes()[start:].decode()
        )
        return sum(1 + entry.count("; ") for entry in entries)

    with bench.system(OURS, {}, rpm=RPM) as system:
        system.sql(
            f"ALTER DATABASE {system.database_url.rpartition('/')[2]} SET log_statement = 'all'"
        )
        system.services.db.close()  # The setting applies to new connections.
        system.start_workers(1, 100)
        system.delay(*prompts(1)).get(timeout=60)
        for_jobs = logged_during(
            lambda: [system.delay(each).get(timeout=60) for each in prompts(jobs)]
        )
        when_idle = logged_during(lambda: time.sleep(idle_s))
    yield Row("Statements for a lone job", {OURS: for_jobs / jobs}, "", Target("at most", 20))
    yield Row("Statements a second, idle", {OURS: when_idle / idle_s}, "", Target("at most", 10))


def _steady_load(system: System, jobs: int, seconds: float) -> Figures:
    before = _counters(system)
    with lock_waits(system.postgres.url) as waits, system.answering(jobs):
        for _ in paced(jobs, seconds):
            system.delay(*prompts(1))
    used = {name: value - before[name] for name, value in _counters(system).items()}
    used["Lock waits"] = 1000 * waits.seconds
    return {f"{name} a job": value / jobs for name, value in used.items()}


def _counters(system: System) -> Figures:
    # The view is in the server's own database, so asking it adds nothing to the count.
    server = sqlalchemy.create_engine(system.postgres.url, poolclass=sqlalchemy.NullPool)
    query = sqlalchemy.text(
        "SELECT sum(calls) FROM pg_stat_statements JOIN pg_database ON dbid = oid "
        "WHERE datname = :name"
    )
    with server.connect() as connection:
        statements = connection.scalar(query, {"name": system.database_url.rpartition("/")[2]})
    return {
        "Statements": int(statements),
        "Redis commands": system.redis.info("stats")["total_commands_processed"],
        "PostgreSQL CPU": 1000 * cpu_seconds(system.postgres.pid),
        "Redis CPU": 1000 * cpu_seconds(system.redis_server.pid),
    }
