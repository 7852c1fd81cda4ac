"""What a coding agent's long conversation costs in storage and in CPU."""

import json
import random
from collections.abc import Iterator
from contextlib import closing
from http.client import HTTPConnection

from benchmarks.harness.bench import Bench
from benchmarks.harness.gateways import Gateway, gateway
from benchmarks.harness.meters import cpu_seconds
from benchmarks.harness.scoring import OURS, Row, Target
from benchmarks.harness.system import MAX_TOKENS, ROOT
from sluiceway.schemas import Json

KB = 1000
RESULT_BYTES = 4 * KB
LAST, SMALLER = "the last turn", "ten turns of a tenth"
_SOURCE = "".join(file.read_text() for file in sorted(ROOT.glob("src/sluiceway/*/*.py")))
_SIZE = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"


class _Agent:
    """It reads passages of our source with a tool, and marks its last message for the cache."""

    def __init__(self, served: Gateway, seed: int) -> None:
        self._served, self._random = served, random.Random(seed)
        self._tools = [self._tool(number) for number in range(10)]
        self._messages: list[Json] = [
            {"role": "system", "content": self._passage(4 * KB)},
            {"role": "user", "content": "Find the fault."},
        ]
        self._size = len(json.dumps([self._tools, self._messages]))

    def grow_to(self, size: int) -> None:
        while (room := size - self._size) > 0:
            call = {"id": f"call_{len(self._messages)}", "type": "function"}
            call["function"] = {"name": "read_0", "arguments": '{"path": "main.py"}'}
            result = [{"type": "text", "text": self._passage(min(room, RESULT_BYTES))}]
            step = [
                {"role": "assistant", "content": self._passage(200), "tool_calls": [call]},
                {"role": "tool", "tool_call_id": call["id"], "content": result},
            ]
            self._messages += step
            self._size += len(json.dumps(step))

    def take_turn(self) -> int:
        """Send the conversation, and return the size of the request."""
        *earlier, last = self._messages
        marked = [last["content"][0] | {"cache_control": {"type": "ephemeral"}}]
        messages = [*earlier, last | {"content": marked}]
        asked = {"model": "main", "max_tokens": MAX_TOKENS, "stream": True}
        body = json.dumps(asked | {"messages": messages, "tools": self._tools})
        headers = {"Authorization": f"Bearer {self._served.key}"}
        with closing(HTTPConnection("127.0.0.1", self._served.port, timeout=120)) as connection:
            connection.request("POST", "/v1/chat/completions", body, headers)
            if b'"finish_reason":"' not in (answer := connection.getresponse().read()):
                raise RuntimeError(f"A turn was not answered: {answer[-300:]!r}")
        return len(body)

    def _tool(self, number: int) -> Json:
        parameters = {"type": "object", "properties": {"path": {"type": "string"}}}
        function = {"name": f"read_{number}", "description": self._passage(400)}
        return {"type": "function", "function": function | {"parameters": parameters}}

    def _passage(self, size: int) -> str:
        start = self._random.randrange(len(_SOURCE) - size)
        return _SOURCE[start : start + size]


def conversation_size(bench: Bench) -> Iterator[Row]:
    """An agent takes 40 turns over HTTP, which grow evenly to 400 KB. The figure is how much all
    tables and indexes grow, with a plain VACUUM after each turn, which stands for autovacuum.
    Another conversation comes first, so that no table's first pages are counted."""
    turns, size = bench.size((40, 400 * KB), (3, 60 * KB))
    with gateway(bench, OURS, {}, slots=10) as served:
        assert served.system
        for seed, count in enumerate((3, turns)):
            agent, before = _Agent(served, seed), served.system.count(_SIZE)
            for turn in range(1, count + 1):
                agent.grow_to(10 * KB + (size - 10 * KB) * turn // turns)
                last = agent.take_turn()
                served.system.sql("VACUUM")
        figures = {OURS: (served.system.count(_SIZE) - before) / KB, LAST: last / KB}
    yield Row(f"Stored for {turns} turns", figures, "KB", Target("at most", 3, LAST))


def conversation_cpu(bench: Bench) -> Iterator[Row]:
    """The CPU of `serve`, a worker and PostgreSQL for a streamed turn that adds 4 KB to a
    conversation: the mean of 40 turns around 500 KB and 8 at 5 MB, after two to warm up. The
    provider answers at once, and what the processes use when idle is included."""
    (small, turns), (large, few) = bench.size(
        ((500 * KB, 40), (5000 * KB, 8)), ((50 * KB, 2), (500 * KB, 1))
    )
    with gateway(bench, OURS, {}, slots=10) as served:
        usual, parts = _cpu_ms(served, small - turns // 2 * RESULT_BYTES, turns)
        yield Row(
            f"A turn of {small // KB} KB ({parts})", {OURS: usual}, "ms", Target("at most", 50)
        )
        most, parts = _cpu_ms(served, large, few)
        figures = {OURS: most, SMALLER: 10 * usual}
        yield Row(
            f"A turn of {large // KB} KB ({parts})", figures, "ms", Target("at most", 1, SMALLER)
        )


def _cpu_ms(served: Gateway, size: int, turns: int) -> tuple[float, str]:
    """The CPU for a turn, and how it is divided."""
    assert served.system
    pids = dict(zip(("serve", "worker"), served.pids, strict=True))
    pids["PostgreSQL"] = served.system.postgres.pid
    agent = _Agent(served, size)
    for turn in range(-2, turns):
        if turn == 0:
            before = {name: cpu_seconds(pid) for name, pid in pids.items()}
        agent.grow_to(size + turn * RESULT_BYTES)
        agent.take_turn()
    ms = {name: 1000 * (cpu_seconds(pid) - before[name]) / turns for name, pid in pids.items()}
    return sum(ms.values()), ", ".join(f"{name} {each:.0f}" for name, each in ms.items())
