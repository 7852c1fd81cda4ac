"""How fast the database grows, whether it stops, and what it takes to upgrade a large one."""

import itertools
import random
import string
import subprocess
import time
from collections.abc import Iterator

from benchmarks.harness.bench import Bench
from benchmarks.harness.filling import fill_history
from benchmarks.harness.meters import MB, paced, seconds_of
from benchmarks.harness.ours import COMMAND, Sluiceway
from benchmarks.harness.scoring import OURS, Row, Target
from benchmarks.harness.system import AMPLE_RPM, ROOT
from sluiceway.tasks import periodic
from sluiceway.testing.simulator import Answer
from tests.release import check_out, start_released

KB = 1000
HALFWAY = "halfway"
_SIZE = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
_MANUAL = "".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md")))
PROSE = " ".join(word for word in _MANUAL.split() if word.isascii())
NOISE = "".join(random.Random(0).choices(string.ascii_letters, k=10_000))
_random, _serial = random.Random(0), itertools.count()


def job_size(bench: Bench) -> Iterator[Row]:
    """How much all tables and indexes grow for each of 2,000 jobs, after 1,000 to warm up. Texts
    are passages of our manual, or random letters, which PostgreSQL cannot compress. Jobs come 250
    at a time with a plain VACUUM between, which stands for autovacuum."""
    warm_up, rounds, jobs = bench.size((4, 8, 250), (1, 1, 20))
    with bench.system(OURS, {}, rpm=AMPLE_RPM) as system:
        system.start_workers(1, 100)
        for prompt, answer, text in (
            (2000, 1000, PROSE),
            (1000, 2000, PROSE),
            (2000, 1000, NOISE),
            (200, 100, PROSE),
        ):
            system.sql("TRUNCATE sluiceway_jobs, sluiceway_attempts")
            sizes = []
            for _ in range(warm_up + rounds):
                with system.answering(jobs):
                    _send(system, jobs, prompt, answer, text)
                system.sql("VACUUM")
                sizes.append(system.count(_SIZE))
            each = (sizes[-1] - sizes[warm_up - 1]) / (rounds * jobs * KB)
            kind = "prose" if text is PROSE else "random letters"
            label = f"A job with {prompt:,} bytes of {kind} in and {answer:,} out"
            target = Target("at most", 4.5) if prompt + answer == 3000 else None
            yield Row(label, {OURS: each}, "KB", target)


def steady_size(bench: Bench) -> Iterator[Row]:
    """25 jobs of 3 KB a second for 120 s, with `delete_after_days` at 10 s. Each second's jobs end
    before the next are sent, so no backlog counts as growth. Beat's task is sent every 2 s in place
    of hourly, and autovacuum looks every second in place of every minute."""
    seconds, kept_s, rate = bench.size((120, 10, 25), (8, 1, 5))
    settings = {"rpm": AMPLE_RPM, "delete_after_days": kept_s / 86_400}
    with bench.system(OURS, {}, **settings) as system:
        system.sql("ALTER SYSTEM SET autovacuum_naptime = 1")
        system.sql("SELECT pg_reload_conf()")
        system.start_workers(1, 100)
        sizes = []
        for second in paced(seconds, seconds):
            _send(system, rate, 2000, 1000, PROSE)
            system.wait_for(lambda: not system.jobs_where("finished_at IS NULL"))
            if second % 2:
                periodic.prune.delay()
            sizes.append(system.count(_SIZE) / MB)
        calls = {OURS: system.client.usage().calls, "provider": system.sim.totals.calls}
        left = system.count("SELECT count(*) FROM sluiceway_jobs")

    figures = {OURS: max(sizes), HALFWAY: max(sizes[: seconds // 2])}
    yield Row("The largest size by the end", figures, "MB", Target("at most", 1.1, HALFWAY))
    yield Row("Jobs left", {OURS: left, "sent": seconds * rate})
    yield Row("Calls in `usage`", calls, "", Target("exactly", 1, "provider"))


def migration(bench: Bench) -> Iterator[Row]:
    """`sluiceway migrate` on a database of release 0.1 with 1,000,000 jobs and attempts. All the
    while, a job's row is written every 50 ms, as by an app that goes on submitting."""
    total = bench.size(1_000_000, 3000)
    with Sluiceway(OURS, bench.postgres, {}) as system:
        system.write_settings(rpm=AMPLE_RPM)
        if not (source := check_out("0.1.0", system.folder)):
            raise RuntimeError("This clone's history lacks release 0.1")
        there = {"env": system.environment, "stdout": subprocess.DEVNULL}
        with start_released(source, "sluiceway", "migrate", **there) as old_migration:
            old_migration.wait()
        seeding = ("run", str(ROOT / "examples/requests.jsonl"), "--run", "seeds")
        with (
            start_released(source, "sluiceway", "worker", "--log-level=warning", **there),
            start_released(source, "sluiceway", *seeding, **there) as run,
        ):
            run.wait()
        fill_history(system, total, days=30)
        ((job_id,),) = system.sql("SELECT min(id) FROM sluiceway_jobs")

        waits, began = [], time.perf_counter()
        with subprocess.Popen([*COMMAND, "migrate"], env=system.environment) as migrating:
            while migrating.poll() is None:
                waits.append(
                    seconds_of(
                        system.sql,
                        "UPDATE sluiceway_jobs SET cost = cost WHERE id = :id",
                        id=job_id,
                    )
                )
                time.sleep(0.05)
        if migrating.returncode:
            raise RuntimeError("The migration failed")
        seconds = time.perf_counter() - began

    yield Row(f"Migrating {total:,} jobs", {OURS: seconds}, "s")
    yield Row("The longest that a write took", {OURS: max(waits)}, "s", Target("under", 3))


def _send(system: Sluiceway, jobs: int, prompt: int, answer: int, text: str) -> None:
    system.sim.configure(default=Answer(_passage(text, answer)))
    system.send_all((_passage(text, prompt) for _ in range(jobs)), max_tokens=1000)


def _passage(text: str, length: int) -> str:
    """Numbered, so that no cache answers it."""
    start = _random.randrange(len(text) - length)
    return f"{next(_serial)} {text[start : start + length]}"[:length]
