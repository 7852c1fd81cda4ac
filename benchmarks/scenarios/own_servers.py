"""Servers that queue without a word, and whose number of slots is kept from the workers."""

import random
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from benchmarks.harness.bench import Bench
from benchmarks.harness.ours import Sluiceway, provider_at
from benchmarks.harness.scoring import OURS, Row, Target
from benchmarks.harness.system import prompts
from sluiceway.queue import actions
from sluiceway.queue.changes import Actor
from sluiceway.testing.simulator import Record, SimulatorProcess

LENGTHS = (20, 200)  # Of an answer, in tokens.
LONGEST = max(LENGTHS) / statistics.fmean(LENGTHS)  # The longest call, in mean calls.
PHASE, SETTLING = 30, 20  # In calls' time. What follows the settling is measured.
HIGH_EVERY = 3  # The same.


@dataclass
class Server:
    phases: tuple[int, ...]  # Its slots in each.
    has_gauges: bool
    call_s: float  # The mean.
    sim: SimulatorProcess = field(init=False)
    high_sent_at: dict[str, float] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{'gauges' if self.has_gauges else 'timing'}-{self.phases[0]}"

    def measured_periods(self, began: float) -> list[tuple[float, float, int]]:
        """When each phase's measurement begins and ends, and the slots that the server has then."""
        starts = [began + number * PHASE * self.call_s for number in range(len(self.phases))]
        return [
            (start + SETTLING * self.call_s, start + PHASE * self.call_s, slots)
            for start, slots in zip(starts, self.phases, strict=True)
        ]


def small_servers(bench: Bench) -> Iterator[Row]:
    """2 workers, and servers of 1, 4 and 16 slots that double and then halve, each with gauges and
    without. Answers have 20 to 200 tokens. Each server has a backlog, and a high job every 3 calls'
    time. A phase is measured from 20 calls' time after its start until 30. A call times out after 4
    times the longest call's time."""
    shapes = [(slots, 2 * slots, slots) for slots in bench.size((1, 4, 16), (2,))]
    yield from _measure(bench, shapes, worker_slots=100)


def large_servers(bench: Bench) -> Iterator[Row]:
    """The same with servers of 256 slots, which stay as they are and have slower calls."""
    yield from _measure(bench, [bench.size((256,), (8,))], worker_slots=bench.size(500, 20))


def _measure(bench: Bench, shapes: Sequence[tuple[int, ...]], worker_slots: int) -> Iterator[Row]:
    seconds = bench.size(120, 15)
    servers = [
        Server(phases, has_gauges, call_s=seconds / len(phases) / PHASE)
        for has_gauges in (True, False)
        for phases in shapes
    ]
    with bench.system(OURS, {}) as system:
        _prepare(system, servers, seconds)
        system.start_workers(2, worker_slots)
        for server in servers:
            _set_paused(system, server, False)
        began = _drive(system, servers, seconds)
        records = {server.name: server.sim.requests for server in servers}
        timeouts = system.count("SELECT count(*) FROM sluiceway_attempts WHERE error = 'timeout'")

    for has_gauges, label in ((True, "With gauges"), (False, "Without gauges")):
        group = [server for server in servers if server.has_gauges == has_gauges]
        waits = {}
        for server in group:
            periods = server.measured_periods(began)
            shares = [_busy(records[server.name], *each) for each in periods]
            waits[server.name] = _high_waits(server, records[server.name], periods)
            slots = " to ".join(map(str, server.phases))
            busy = {OURS: 100 * min(shares)}
            yield Row(
                f"{label}, {slots} slots: busy, worst phase", busy, "%", Target("at least", 90)
            )
        mean = max(map(statistics.fmean, waits.values()))
        worst = max(map(max, waits.values())) / LONGEST
        two = Target("at most", 2)
        yield Row(f"{label}: high job's mean wait, worst server", {OURS: mean}, "mean calls", two)
        yield Row(f"{label}: high job's longest wait", {OURS: worst}, "longest calls", two)
    yield Row("Calls that timed out", {OURS: timeouts}, "", Target("exactly", 0))


def _prepare(system: Sluiceway, servers: list[Server], seconds: float) -> None:
    """Start the servers, and give each a backlog that is paused and will outlast the run."""
    providers = {}
    for server in servers:
        simulator = SimulatorProcess(
            vendor="sglang",
            slots=server.phases[0],
            gauges=("metrics",) if server.has_gauges else (),
            answer_lengths=LENGTHS,
            token_seconds=server.call_s / statistics.fmean(LENGTHS),
            keep_bodies=False,
        )
        server.sim, timeout = system.enter_context(simulator), 4 * LONGEST * server.call_s
        own = {"kind": "compatible", "vendor": "sglang", "timeout": timeout}
        providers[server.name] = provider_at(server.sim, **own)
    system.configure(providers=providers)
    for server in servers:
        _set_paused(system, server, True)
        most = statistics.fmean(server.phases) * seconds / server.call_s
        system.send_all(prompts(round(1.1 * most) + 50), priority="low", route=server.name)


def _set_paused(system: Sluiceway, server: Server, paused: bool) -> None:
    actions.set_paused(system.services, server.name, paused, Actor.local("command"))


def _drive(system: Sluiceway, servers: list[Server], seconds: float) -> float:
    """Change the servers' slots and send the high jobs, each on time. Return the start."""
    dice, began = random.Random(0), time.time()
    steps: list[tuple[float, Server, int | None]] = []
    for server in servers:
        steps += [(n * PHASE * server.call_s, server, s) for n, s in enumerate(server.phases)]
        moments = range(0, len(server.phases) * PHASE, HIGH_EVERY)
        steps += [((each + dice.random()) * server.call_s, server, None) for each in moments]
    for at, server, slots in sorted(steps, key=lambda step: step[0]):
        time.sleep(max(0, began + at - time.time()))
        if slots:
            server.sim.configure(slots=slots)
        else:
            (text,) = prompts(1)
            server.high_sent_at[text] = time.time()
            system.delay(text, priority="high", route=server.name)
    time.sleep(max(0, began + seconds - time.time()))
    system.wait_for(lambda: not system.jobs_where("priority = 0 AND finished_at IS NULL"), every=1)
    return began


def _busy(records: list[Record], start: float, end: float, slots: int) -> float:
    """The share of the slots' time that calls took, which is that of the server's throughput."""
    spans = ((r.started_at, r.ended_at or end) for r in records if r.started_at)
    return sum(max(0, min(b, end) - max(a, start)) for a, b in spans) / (end - start) / slots


def _high_waits(
    server: Server, records: list[Record], periods: list[tuple[float, float, int]]
) -> list[float]:
    """The calls' time from each measured high job's submission until the server began it."""
    started_at = {record.prompt: record.started_at for record in records}
    return [
        ((started_at.get(text) or float("inf")) - sent_at) / server.call_s
        for text, sent_at in server.high_sent_at.items()
        if any(start <= sent_at < end for start, end, _ in periods)
    ]
