"""Callers on OpenAI's stock SDK, which sends a request again with no `Idempotency-Key`."""

import itertools
import random
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import openai

from benchmarks.chaos.checks import BROKEN, Evidence
from benchmarks.chaos.faults import Harm
from benchmarks.chaos.system import System
from benchmarks.chaos.traffic import TIMEOUT_S, Traffic
from sluiceway.testing.simulator import Answer
from tests.support.api import Server, new_key, says
from tests.support.waiting import wait_until

ACCOUNT = "stock"
AT_ONCE = 8
HIGH = {"X-Sluiceway-Priority": "high"}


class StockCallers(Traffic):
    """They call only during their own faults.

    Without a key, a repeat finds its job through Redis, and is rightly a new job if Redis has just
    been emptied. `HttpCallers` are the ones who call through every fault.
    """

    faults = ("kill_server_no_key", "break_stream")

    def __init__(self, system: System, dice: random.Random) -> None:
        super().__init__(system, dice)
        self._server = Server(system, key=new_key(ACCOUNT, max_priority="high"))
        self._sdk = self._server.client(max_retries=10, default_headers=HIGH)
        self._threads = system.enter_context(ThreadPoolExecutor(AT_ONCE))
        self._numbers = itertools.count()
        self._wrong: list[str] = []

    def kill_server_no_key(self) -> None:
        """The server is killed under waiting and running requests, and another takes its port."""
        system, server = self.system, self._server
        prompts = self._prompts(Answer(delay=2))
        query = "SELECT count(*) FROM sluiceway_jobs WHERE account = :name"
        ((before,),) = system.sql(query, name=ACCOUNT)
        answers = self._threads.map(self._ask, prompts)
        wait_until(lambda: system.sql(query, name=ACCOUNT)[0][0] >= before + AT_ONCE, TIMEOUT_S)
        server.process.kill()
        self._server = Server(system, port=server.port, key=server.key)
        self._check(prompts, answers)

    def break_stream(self) -> Harm:
        """The provider hangs up in mid-answer, and each caller sends its request again, as told."""
        prompts = self._prompts(Answer(damage="cut", chunk_delay=0.1), "ok")
        self._check(prompts, self._threads.map(self._stream_twice, prompts))
        return Harm(breaks=tuple(self.accepted[prompt + BROKEN] for prompt in prompts))

    def problems(self, seen: Evidence) -> Iterator[str]:
        """No fault of theirs cuts a worker off, so each of their jobs makes exactly one call."""
        yield from self._wrong
        calls = Counter(request.prompt for request in seen.requests)
        for prompt, job_id in self.accepted.items():
            if calls[prompt] != 1:
                yield f"{job_id} made {calls[prompt]} calls"
        if self._server.process.exit_code is not None or "Traceback" in self._server.process.log:
            yield f"a server failed: {self._server.process.log[-2000:]}"

    def _prompts(self, *steps: Answer | str) -> list[str]:
        """Make new prompts, to each of which the provider plays these steps."""
        prompts = [f"{ACCOUNT} {next(self._numbers)} in a few words." for _ in range(AT_ONCE)]
        for prompt in prompts:
            self.system.sim.on(prompt, *steps)
        return prompts

    def _check(self, prompts: list[str], answers: Iterator[str]) -> None:
        for prompt, answer in zip(prompts, answers, strict=True):
            if answer != f"Simulated answer to: {prompt}":
                self._wrong.append(f"the caller of {prompt!r} got {answer!r}")

    def _ask(self, prompt: str, streams: bool = False) -> str:
        response = self._sdk.chat.completions.with_raw_response.create(
            **says(prompt), stream=streams
        )
        self.accepted[prompt] = response.headers["x-sluiceway-job"]
        if not streams:
            return response.parse().choices[0].message.content
        return "".join(chunk.choices[0].delta.content or "" for chunk in response.parse())

    def _stream_twice(self, prompt: str) -> str:
        try:
            self._wrong.append(f"a broken stream passed for whole: {self._ask(prompt, True)!r}")
        except openai.APIError as error:
            if error.code != "stream_restarted":
                raise
        self.accepted[prompt + BROKEN] = self.accepted[prompt]
        return self._ask(prompt, True)
