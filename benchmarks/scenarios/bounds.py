"""What one account can cost a server and a worker, at and just past each stated limit."""

import itertools
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from benchmarks.harness.bench import Bench
from benchmarks.harness.gateways import serve
from benchmarks.harness.meters import MB, memory_mb
from benchmarks.harness.ours import embedder_at, provider_at
from benchmarks.harness.scoring import OURS, Row, Target
from benchmarks.harness.system import prompts
from sluiceway.requests import bounds as limits
from sluiceway.schemas import MAX_TEXTS, Json
from sluiceway.server.connections import MAX_HEAD_BYTES
from sluiceway.testing.simulator import Answer, SimulatorProcess
from tests.support.api import new_key

CHAT, EMBEDDINGS = "/v1/chat/completions", "/v1/embeddings"
ANSWERED, REFUSED, BUSY = {200}, {400, 413, 431}, 429
ROOM = 500  # For the rest of a body, beside the part that is at its limit.
ANSWERS = {"heavy": "{}", "wordy": "x" * 8_000_000, "slow": f'{{"text": "{"a" * 60_000}"}}'}
CAP_MB = 400


@dataclass(frozen=True)
class Request:
    """`{n}` in the body becomes a new number each time, so that no cache has seen it."""

    body: Json
    expected: set[int]
    path: str = CHAT
    headers: dict[str, str] = field(default_factory=dict)


def bounds(bench: Bench) -> Iterator[Row]:
    """One server and one worker with default settings. For 2 s at each stated limit, up to five
    callers of one account send requests that are at it, and one more sends one that is just past
    it, until each has had an answer. In the last case, 60 answers of 8 MB are left unread.
    Meanwhile another account sends small requests one at a time to an instant provider, and their
    mean time is set beside that of the second before. Memory is the resident peak, with child
    processes, less the size when idle."""
    seconds, unread = bench.size((2, 60), (0.1, 2))
    with ExitStack() as stack:
        # The heavy account has providers of its own, so that the other's stays instant.
        sims = {
            name: stack.enter_context(
                SimulatorProcess(keep_bodies=False, default=Answer(text=text), dimensions=3072)
            )
            for name, text in ANSWERS.items()
        }
        providers = {name: provider_at(sim) for name, sim in sims.items()}
        port, system, pids = _start(
            stack, bench, providers | {"vectors": embedder_at(sims["heavy"])}
        )
        loud, quiet = (_Account(port, new_key(n, system.settings)) for n in ("a", "b"))
        quiet.mean_ms(_for(1))
        idle = {name: memory_mb(pid) for name, pid in pids.items()}
        peaks: dict[str, dict[str, float]] = {name: {} for name in pids}

        loads = {name: partial(loud.repeat, cases) for name, cases in _cases(bench.quick)}
        loads["unread replies"] = partial(loud.leave_unread, unread)
        for case, load in loads.items():
            alone = quiet.mean_ms(_for(seconds / 2))
            with _peaks_mb(pids) as most, ThreadPoolExecutor(1) as pool:
                beside = quiet.mean_ms((running := pool.submit(load, seconds)).done)
                running.result()
            for name in pids:
                peaks[name][case] = most[name] - idle[name]
            memory = ", ".join(f"{name} +{peaks[name][case]:.0f} MB" for name in pids)
            figures = {OURS: beside, "alone": alone}
            yield Row(f"Beside {case} ({memory})", figures, "ms", Target("at most", 3, "alone"))

    for name, by_case in peaks.items():
        most = {OURS: max(by_case.values())}
        yield Row(f"The {name}'s peak above idle", most, "MB", Target("at most", CAP_MB))


def _start(stack: ExitStack, bench: Bench, providers: Json) -> tuple[int, Any, dict[str, int]]:
    system = stack.enter_context(bench.system(OURS, {}))
    system.configure(providers={"main": provider_at(system.sim)} | providers)
    system.start_workers(1, 100)
    port, server = serve(stack, system)
    return port, system, {"server": server, "worker": system.worker_pids[0]}


def _cases(is_quick: bool) -> Iterator[tuple[str, list[Request]]]:
    """Each limit, with a request that is at it and one that is just past it."""

    def around(
        build: Callable[[int], Json], at: int, past: int, callers: int = 5, path: str = CHAT
    ) -> list[Request]:
        accepted = Request(build(min(at, 50) if is_quick else at), ANSWERED, path)
        return [*[accepted] * callers, Request(build(past), REFUSED, path)]

    size, values, containers = limits.MAX_REQUEST_BYTES, limits.MAX_VALUES, limits.MAX_CONTAINERS
    schema, metadata = limits.MAX_SCHEMA_BYTES, limits.MAX_METADATA_BYTES
    yield "deep nesting", around(_nested, limits.MAX_DEPTH - 6, limits.MAX_DEPTH, 1)
    yield "long headers", [_head(MAX_HEAD_BYTES - ROOM, ANSWERED), _head(MAX_HEAD_BYTES, REFUSED)]
    yield "metadata", around(_metadata, metadata - ROOM, metadata, 1)
    yield "large schemas", around(_wide_schema, schema - ROOM, schema + ROOM, 3)
    ascii_only, any_letters = _patterns(r"\w"), _patterns(r"\p{L}")
    yield "patterns", [*[Request(ascii_only, ANSWERED)] * 3, Request(any_letters, REFUSED)]
    # The schema is accepted, and checking its answer runs out of time in the worker.
    slow = _schema({"text": {"pattern": "(?=.*z)a"}}) | {"model": "slow"}
    yield "a pattern that is slow to match", [Request(slow, REFUSED)] * 3
    yield "2,048 vectors of 3,072 floats", around(_texts, MAX_TEXTS, MAX_TEXTS + 1, 2, EMBEDDINGS)
    yield "20 MB of text", around(lambda n: _chat("x" * n), size - ROOM, size)
    # Python keeps a text with one such character at four bytes for each of the others too.
    yield "20 MB with an emoji", around(lambda n: _chat("😀" + "x" * n), size - ROOM, size, 3)
    yield "the most values", around(_values, values // 2 - ROOM, values // 2, 2)
    yield "tiny messages", around(_messages, containers - ROOM, 300_000, 2)


def _chat(text: str, **more: Any) -> Json:
    return {"model": "heavy", "messages": [{"role": "user", "content": text}]} | more


def _head(size: int, expected: set[int]) -> Request:
    return Request(_chat("Hello"), expected, headers={"X-Long": "x" * size})


def _messages(count: int) -> Json:
    return {"model": "heavy", "messages": [{"role": "user", "content": "Hi"}] * count}


def _metadata(size: int) -> Json:
    return _chat("Hello", metadata={"notes": "x" * size})


def _values(count: int) -> Json:
    return _chat("Hello", logit_bias=dict.fromkeys(map(str, range(count)), 1))


def _nested(depth: int) -> Json:
    parameters: Json = {}
    for _ in range(depth):
        parameters = {"items": parameters}
    function = {"name": "deep", "parameters": parameters}
    return _chat("Hello", tools=[{"type": "function", "function": function}])


def _schema(properties: Json) -> Json:
    schema = {"type": "object", "title": "{n}", "properties": properties}
    form = {"type": "json_schema", "json_schema": {"name": "form", "schema": schema}}
    return _chat("Hello", response_format=form)


def _wide_schema(size: int) -> Json:
    each = len('"p00000":{"type":"string"}')
    return _schema({f"p{n:05}": {"type": "string"} for n in range(size // each)})


def _patterns(letters: str) -> Json:
    ending = f"-{{n}}[{letters} .-]{{1,150}}!?$"
    return _schema({f"p{number}": {"pattern": f"^{number}{ending}"} for number in range(50)})


def _texts(count: int) -> Json:
    texts = [f"Text {number} of {{n}}" for number in range(count)]
    return {"model": "vectors", "input": texts, "encoding_format": "float"}


class _Account:
    def __init__(self, port: int, key: str) -> None:
        self._port, self._headers = port, {"Authorization": f"Bearer {key}"}
        self._numbers = itertools.count(100_000)

    def mean_ms(self, is_over: Callable[[], bool]) -> float:
        """Send small requests one at a time, each of which must be answered."""
        seconds: list[float] = []
        while not (seconds and is_over()):
            body = to_json(_chat(prompts(1)[0], model="main"))
            started = time.perf_counter()
            if (status := self._call(CHAT, body, {})) != 200:
                raise RuntimeError(f"The other account got a {status}")
            seconds.append(time.perf_counter() - started)
        return 1000 * statistics.mean(seconds)

    def repeat(self, requests: list[Request], seconds: float) -> None:
        """Each request has a caller, who must get its expected status after any number of 429s."""
        is_over = _for(seconds)

        def caller(request: Request, template: bytes) -> None:
            status = BUSY
            while status == BUSY or not is_over():
                body = template.replace(b"{n}", b"%d" % next(self._numbers))
                if (status := self._call(request.path, body, request.headers)) == BUSY:
                    time.sleep(1)
                elif status not in request.expected:
                    raise RuntimeError(f"{body[:200]!r} got a {status}")

        with ThreadPoolExecutor(len(requests)) as pool:
            list(pool.map(caller, requests, [to_json(each.body) for each in requests]))

    def leave_unread(self, count: int, seconds: float) -> None:
        """Buy one long answer, and ask for it many times over, whole and streamed."""
        once = {"Idempotency-Key": "long"}
        bodies = [to_json(_chat("Hello", model="wordy", stream=each)) for each in (False, True)]
        if (status := self._call(CHAT, bodies[0], once)) != 200:
            raise RuntimeError(f"The long answer got a {status}")
        with ExitStack() as connections:
            for number in range(count):
                connections.enter_context(closing(self._send(CHAT, bodies[number % 2], once)))
            time.sleep(seconds)

    def _send(self, path: str, body: bytes, headers: dict[str, str]) -> HTTPConnection:
        connection = HTTPConnection("127.0.0.1", self._port, timeout=120)
        with suppress(ConnectionError):  # A refusal may come before the whole body has gone.
            connection.request("POST", path, body, self._headers | headers)
        return connection

    def _call(self, path: str, body: bytes, headers: dict[str, str]) -> int:
        with closing(self._send(path, body, headers)) as connection:
            response = connection.getresponse()
            while response.read(MB):
                pass
            return response.status


def _for(seconds: float) -> Callable[[], bool]:
    until = time.monotonic() + seconds
    return lambda: time.monotonic() > until


def _peak_mb(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / MB


@contextmanager
def _peaks_mb(pids: dict[str, int]) -> Iterator[dict[str, float]]:
    """Each process's peak during the block. The children that check schemas are sampled."""
    peaks, is_over = dict.fromkeys(pids, 0.0), threading.Event()

    def sample() -> None:
        while not is_over.wait(0.1):
            peaks.update({name: max(peaks[name], memory_mb(pid)) for name, pid in pids.items()})

    for pid in pids.values():
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the kernel's record of the peak.
    with ThreadPoolExecutor(1) as pool:
        sampling = pool.submit(sample)
        try:
            yield peaks
        finally:
            is_over.set()
    sampling.result()
    peaks.update({name: max(peaks[name], _peak_mb(pid)) for name, pid in pids.items()})
