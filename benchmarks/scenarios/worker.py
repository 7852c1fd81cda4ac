"""What one worker costs, and how soon it answers."""

import time
from collections.abc import Iterator
from contextlib import suppress

from benchmarks.harness.bench import Bench, Figures
from benchmarks.harness.meters import cpu_seconds, memory_mb, seconds_of
from benchmarks.harness.peer import LITELLM, PLAIN
from benchmarks.harness.scoring import OURS, Row, Target
from benchmarks.harness.system import AMPLE_RPM, System, prompts
from benchmarks.harness.turns import in_turns, median_ms


def cpu(bench: Bench) -> Iterator[Row]:
    """One worker of 1,000 slots and a 1 s provider. After a warm-up, each round sends 1,500 jobs by
    `.delay()` and reads the processes' CPU counters; the servers' share includes the submitting.
    Then one round submits in bulk where the system can, one has task events on, and last the
    provider holds 1,000 calls open for memory."""
    slots, jobs, warm_up = bench.size((1000, 1500, 500), (20, 40, 5))

    def measure(name: str) -> Figures:
        # LiteLLM runs in its fastest set-up, which checks no rate limit.
        rpm = None if name == LITELLM else AMPLE_RPM
        with bench.system(name, {"latency": bench.size(1, 0.1)}, rpm=rpm) as system:
            system.start_workers(1, slots)
            system.work_off(prompts(warm_up))
            figures = bench.medians(lambda: _cpu_round(system, jobs))
            if name != LITELLM:
                at_once = _cpu_round(system, jobs, at_once=True)
                figures |= {"all at once": at_once["worker"], "in bulk": at_once["commands"]}
                _switch_events(system, "enable_events")
                figures["with events"] = _cpu_round(system, jobs)["worker"]
                _switch_events(system, "disable_events")
            return figures | _memory_when_full(system, slots)

    got = bench.compare(measure, OURS, PLAIN, LITELLM)
    rate, total_rate = _per_cpu_second(got["worker"]), _per_cpu_second(got["total"])
    yield Row("Jobs per worker CPU-second", rate, "", Target("at least", 2.5, PLAIN))
    yield Row("The same, against LiteLLM", rate, "", Target("at least", 6, LITELLM))
    yield Row("Counting Redis and PostgreSQL too", total_rate, "", Target("at least", 1.5, PLAIN))
    yield Row("Worker CPU a job", got["worker"], "ms")
    yield Row("Worker CPU a job, with all sent at once", got["all at once"], "ms")
    yield Row("Worker CPU a job, with task events on", got["with events"], "ms")
    yield Row("Redis CPU a job", got["redis"], "ms")
    yield Row("Redis commands a job, those inside scripts too", got["commands"])
    yield Row("The same, with all sent at once", got["in bulk"], "", Target("at most", 18))
    yield Row("PostgreSQL CPU a job", got["postgres"], "ms")
    yield Row("Jobs a second, from first submit to last answer", got["rate"])
    yield Row("Calls in flight", got["in flight"], "", Target("exactly", slots))
    yield Row("Worker memory then", got["memory"], "MB", Target("at most", 1, PLAIN))


def latency(bench: Bench) -> Iterator[Row]:
    """One worker of 100 slots and an instant provider. Each round times 100 jobs, one at a time and
    10 ms apart, with the systems taking turns by tens. Then it reads each worker's CPU over 10 s
    with nothing to do."""
    jobs, idle_s = bench.size((100, 10), (10, 0.3))

    def trip(system: System, text: str) -> float:
        time.sleep(0.01)
        return seconds_of(lambda: system.delay(text).get(timeout=60))

    def idle(system: System) -> float:
        before = cpu_seconds(*system.worker_pids)
        waited = seconds_of(time.sleep, idle_s)
        return 100 * (cpu_seconds(*system.worker_pids) - before) / waited

    with bench.side_by_side((OURS, PLAIN), {}, rpm=AMPLE_RPM) as systems:
        for system in systems:
            system.start_workers(1, 100)
        in_turns(systems, trip, bench.size(20, 10), each=10)
        trips = bench.medians(lambda: median_ms(in_turns(systems, trip, jobs, each=10)))
        idles = bench.medians(lambda: {system.name: idle(system) for system in systems})
    yield Row("`.delay()` to `.get()`, median", trips, "ms", Target("at most", 2.2, PLAIN))
    yield Row("An idle worker, of one core", idles, "%", Target("at most", 1))


def _cpu_round(system: System, jobs: int, at_once: bool = False) -> Figures:
    parts = {
        "worker": system.worker_pids,
        "redis": [system.redis_server.pid],
        "postgres": [system.postgres.pid],
    }
    before = {part: cpu_seconds(*pids) for part, pids in parts.items()}
    commands, started = _commands(system), time.perf_counter()
    with system.answering(jobs):
        if at_once:
            system.send_all(prompts(jobs))
        else:
            for text in prompts(jobs):
                system.delay(text)
    seconds = time.perf_counter() - started
    ms = {part: 1000 * (cpu_seconds(*pids) - before[part]) / jobs for part, pids in parts.items()}
    commands = (_commands(system) - commands) / jobs
    return ms | {"total": sum(ms.values()), "rate": jobs / seconds, "commands": commands}


def _commands(system: System) -> int:
    return system.redis.info("stats")["total_commands_processed"]


def _switch_events(system: System, command: str) -> None:
    """As Flower does."""
    if not system.app.control.broadcast(command, reply=True, limit=1, timeout=20):
        raise RuntimeError(f"The worker of {system.name} did not answer {command}")


def _memory_when_full(system: System, slots: int) -> Figures:
    system.sim.configure(default="timeout")
    system.send_all(prompts(slots))
    with suppress(TimeoutError):  # The table shows how far it came.
        system.wait_for(lambda: system.sim.totals.in_flight >= slots, timeout=40)
    return {"in flight": system.sim.totals.in_flight, "memory": memory_mb(*system.worker_pids)}


def _per_cpu_second(ms_a_job: Figures) -> Figures:
    return {name: 1000 / ms for name, ms in ms_a_job.items()}
