"""The input's bill, as a share of its price with no prompt cache."""

import gzip
import json
import os
import random
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.harness.bench import Bench, Figures
from benchmarks.harness.meters import cpu_seconds
from benchmarks.harness.ours import provider_at
from benchmarks.harness.peer import LITELLM
from benchmarks.harness.scoring import OURS, Row, Target
from benchmarks.harness.system import prompts
from sluiceway.schemas import Json
from sluiceway.testing.simulator import Record
from sluiceway.testing.simulator import prompt_cache as simulated_cache
from tests.support.in_process import InProcessStack
from tests.support.servers import RedisServer

VENDORS: dict[str, Json] = {
    "Anthropic": {"kind": "anthropic", "vendor": "anthropic", "model": "claude-sim"},
    "OpenAI": {"vendor": "openai", "model": "gpt-6-sim"},
}
LIFETIMES_S = {"Anthropic": 300, "OpenAI": 1_800}
READ, WRITE = 0.1, 1.25  # Times the price of input.
LINE_TOKENS, SHORT_LIFE_S = 16, 5
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]
# Redis goes by the real time, so its keys are aged by hand when the clock skips.
AGE = """for _, key in ipairs(redis.call('KEYS', 'sluiceway:prefix:*')) do
    redis.call('PEXPIRE', key, redis.call('PTTL', key) - ARGV[1])
end"""


class Load(NamedTuple):
    label: str
    prompts: list[str]
    most: float  # The target for its bill.


class Turn(NamedTuple):
    """A request of a trace. Blocks with one name have the same text, and the same before them."""

    at: float
    blocks: tuple[str, ...]


def prompt_cache(bench: Bench) -> Iterator[Row]:
    """Two workers of 50 slots, calls of 0.5 s, and shuffled rows. An instruction or a document has
    4,000 tokens and shares one string with its row. There are 300 rows under one instruction, 8
    questions on each of 40 documents, or 100 rows that share nothing. A read costs a tenth, and a
    write a quarter more. LiteLLM has its marks and its `prompt_caching` check on. Its caller knows
    what is shared, and gives it that part alone as a marked system message."""
    rule = _text("rule", 4_000)
    rows = [rule + f"Row {n} ".ljust(256, ".") for n in range(bench.size(300, 20))]
    unrelated = [_text(f"alone {n}", 4_000) for n in range(bench.size(100, 5))]
    loads = {  # By the number of members in the pool.
        1: [
            Load("rows under one instruction", rows, 0.15),
            Load("questions on documents", _questions(bench), 0.28),
            Load("nothing shared", unrelated, 1),
        ],
        4: [Load("questions on documents, on a pool of four", _questions(bench), 0.28)],
    }
    for vendor, members in product(VENDORS, loads):
        bills = bench.compare(
            partial(_bills, bench, vendor, loads[members], members), OURS, LITELLM
        )
        for label, _, most in loads[members]:
            yield Row(f"{vendor}: {label}", bills[label], "x", Target("at most", most))


def prompt_cache_expiry(bench: Bench) -> Iterator[Row]:
    """The same questions on documents, with entries that live 5 s and a run of three times that or
    more. It is drawn out by a limit on the calls at once, or on the calls a minute."""
    slow = {"10 calls at once": {"max_concurrency": 10}, "1,200 a minute": {"rpm": 1_200}}
    for vendor, seconds in LIFETIMES_S.items():
        for label, limits in slow.items():
            load = Load(label, _questions(bench), 0.28)
            bills = _bills(bench, vendor, [load], 1, OURS, SHORT_LIFE_S / seconds, **limits)
            yield Row(f"{vendor}, {label}", {OURS: bills[label]}, "x", Target("at most", load.most))


def prompt_cache_cpu(bench: Bench) -> Iterator[Row]:
    """Two systems with one worker of 200 slots each, one of them with `prompt_cache = "off"`. They
    take 15 turns each at 400 prompts of 250 bytes, and the workers' CPU is added up."""
    turns, jobs = bench.size((15, 400), (1, 20))
    with ExitStack() as stack:
        systems = {}
        for name, mode in ((OURS, "auto"), ("off", "off")):
            systems[name] = system = stack.enter_context(bench.system(OURS, {"latency": 0.2}))
            system.configure(providers={"main": provider_at(system.sim, prompt_cache=mode)})
            system.start_workers(1, 200)
            system.work_off(prompts(jobs))
        ms = dict.fromkeys(systems, 0.0)
        for _, (name, system) in product(range(turns), systems.items()):
            before = cpu_seconds(*system.worker_pids)
            system.work_off(prompts(jobs))
            ms[name] += 1000 * (cpu_seconds(*system.worker_pids) - before) / (turns * jobs)
    yield Row("Worker CPU for a short prompt", ms, "ms", Target("at most", 1.05, "off"))


def prompt_cache_agents(bench: Bench) -> Iterator[Row]:
    """Agents' sessions under Anthropic's rules, on four members with a cache each and on one. They
    are made up, unless AGENT_TRACE is the path of a gzipped trace of kv-cache-tester, a session a
    line. The first 12 turns of each session are taken, with a quarter of their tokens, and sessions
    start 20 s apart. Calls are made one at a time, and every clock skips the time between them."""
    turns = _agent_trace(os.environ.get("AGENT_TRACE"))[: bench.size(None, 20)]
    pool, one = (_replay(bench, "Anthropic", turns, 16, members=n, tools=TOOLS) for n in (4, 1))
    hits = {OURS: pool["hits"], "one member": one["hits"]}
    yield Row("Input read from the cache", hits, "%", Target("at least", 0.95, "one member"))
    yield Row("The busiest member's calls", {OURS: pool["busiest"]}, "%", Target("at most", 45))


def prompt_cache_chat(bench: Bench) -> Iterator[Row]:
    """A chat service's hour, beside `prompt_cache = "off"`. It is made up, unless CHAT_TRACE is the
    path of Mooncake's gzipped conversation trace, of which one conversation in 30 is taken. Calls
    are made one at a time, and every clock skips the time between them."""
    turns = _chat_trace(os.environ.get("CHAT_TRACE"))[: bench.size(None, 20)]
    for vendor in VENDORS:
        ours, off = (_replay(bench, vendor, turns, 512, mode=each) for each in ("auto", "off"))
        bills = {OURS: ours["bill"], "off": off["bill"]}
        yield Row(f"{vendor}: {len(turns)} requests", bills, "x", Target("at most", 1, "off"))


def _text(name: str, tokens: int) -> str:
    lines = (f"{name}, line {n} ".ljust(63, ".") + "\n" for n in range(tokens // LINE_TOKENS))
    return "".join(lines)


def _questions(bench: Bench) -> list[str]:
    documents = [_text(f"document {n}", 4_000) for n in range(bench.size(40, 3))]
    return [f"{each}What does part {n} say?" for each in documents for n in range(8)]


def _bill(records: Iterable[Record]) -> float:
    used = [record.usage for record in records if record.usage]
    saved = sum((1 - READ) * u.cached_tokens - (WRITE - 1) * u.cache_write_tokens for u in used)
    return 1 - saved / sum(each.input_tokens for each in used)


def _bills(
    bench: Bench,
    vendor: str,
    loads: Sequence[Load],
    members: int,
    name: str,
    lifetime: float = 1,
    **limits: Any,
) -> Figures:
    """Have the system of this name work off each load in turn, and return each load's bill."""
    options = {"vendor": "openai", "latency": 0.5, "prompt_cache_lifetime": lifetime}
    with bench.system(name, options) as system:
        if name == OURS:
            system.configure(**_pool(system.sim, vendor, members, **limits))
        else:
            model = VENDORS[vendor]["model"]
            system.configure(vendor=vendor.lower(), model=model, members=members, prompt_cache=True)
        system.start_workers(2, 50)
        bills = {}
        for label, texts, _ in loads:
            earlier = len(system.sim.requests)
            system.work_off(random.Random(1).sample(texts, len(texts)))
            bills[label] = _bill(system.sim.requests[earlier:])
    return bills


def _pool(sim: Any, vendor: str, members: int, **more: Any) -> Json:
    """The settings of a pool whose members each have a key, and so a cache, of their own."""
    names = [f"member-{n}" for n in range(members)]
    providers = {name: provider_at(sim, **VENDORS[vendor], api_key=name, **more) for name in names}
    return {"providers": providers, "routes": {"default": [names]}}


def _read(path: str) -> list[Json]:
    with gzip.open(path) as lines:
        return [json.loads(line) for line in lines]


def _agent_trace(path: str | None) -> list[Turn]:
    if not path:
        return _made_up(conversations=16, opening=250, step=30, goes_on=0.9, pause_s=40)
    return sorted(
        Turn(20 * number + each["t"], tuple(f"{number}/{block}" for block in each["hash_ids"]))
        for number, session in enumerate(_read(path))
        for each in [each for each in session["requests"] if each.get("hash_ids")][:12]
    )


def _chat_trace(path: str | None) -> list[Turn]:
    if not path:
        return _made_up(conversations=120, opening=12, step=2, goes_on=0.35, pause_s=200)
    # All begin with one block, so the second names the conversation. The last is not whole.
    return [
        Turn(each["timestamp"] / 1000, tuple(map(str, each["hash_ids"][:-1])))
        for each in _read(path)
        if random.Random(each["hash_ids"][:2][-1]).random() < 1 / 30
    ]


def _made_up(
    conversations: int, opening: int, step: int, goes_on: float, pause_s: float
) -> list[Turn]:
    """Conversations that open with about `opening` blocks, and add up to `step` in each turn."""
    rng, turns = random.Random(1), []
    for number in range(conversations):
        at, length = 20.0 * number, rng.randint(opening // 2, 2 * opening)
        while True:
            turns.append(Turn(at, tuple(f"{number}/{block}" for block in range(length))))
            at, length = at + rng.expovariate(1 / pause_s), length + rng.randint(1, step)
            if rng.random() > goes_on:
                break
    return sorted(turns)


def _conversations(turns: Sequence[Turn], block_tokens: int) -> Iterator[list[Json]]:
    """Yield each turn's messages. It continues the longest earlier turn that it begins with."""
    earlier: dict[str, list[Json]] = {}  # By the last of its blocks.
    for number, (_, blocks) in enumerate(turns):
        known = next((n for n in range(len(blocks) - 1, 1, -1) if blocks[n - 1] in earlier), 0)
        answered = {"role": "assistant", "content": "Noted."}
        past = [*earlier[blocks[known - 1]], answered] if known else []
        text = "".join(_text(block, block_tokens) for block in blocks[known:])
        messages = [*past, {"role": "user", "content": f"{text}Request {number}"}]
        earlier.update(dict.fromkeys(blocks[-1:], messages))
        yield messages


def _replay(
    bench: Bench,
    vendor: str,
    turns: Sequence[Turn],
    block_tokens: int,
    members: int = 1,
    mode: str = "auto",
    **params: Any,
) -> Figures:
    with ExitStack() as exits:
        folder = Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="sluiceway-")))
        redis, database = exits.enter_context(RedisServer()), bench.postgres.new_database()
        exits.callback(bench.postgres.drop_database, database)
        stack = exits.enter_context(InProcessStack(folder, redis.url, database))
        clock = SimpleNamespace(monotonic=stack.now)
        exits.enter_context(mock.patch.object(simulated_cache, "time", clock))
        stack.sim.configure(vendor="openai", usage=None, keep_bodies=False)
        stack.configure(**_pool(stack.sim, vendor, members, prompt_cache=mode))
        stack.migrate()
        stack.worker()
        start, calls = stack.now(), Counter[str]()
        for turn, messages in zip(turns, _conversations(turns, block_tokens), strict=True):
            if (seconds := start + turn.at - stack.now()) > 0:
                stack.redis.eval(AGE, 0, round(1000 * seconds))
                stack.advance(seconds)
            calls[stack.client.submit(messages=messages, params=params).result(60).provider] += 1
        usage = stack.client.usage()
        return {
            "bill": _bill(stack.sim.requests),
            "hits": 100 * usage.cached_tokens / usage.input_tokens,
            "busiest": 100 * max(calls.values()) / len(turns),
        }
