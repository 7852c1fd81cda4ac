"""The Redis client: a few connections, and the commands of many callers in one round trip."""

import asyncio
import hashlib
import logging
import threading
import time
from collections.abc import Sequence
from functools import cached_property
from importlib.resources import files
from itertools import groupby
from typing import Any

from redis import Redis, RedisError
from redis.exceptions import NoScriptError
from redis.exceptions import TimeoutError as RedisTimeoutError

from sluiceway.coalescing import Coalescer
from sluiceway.redis.address import Address

log = logging.getLogger(__name__)

Command = tuple[Any, ...]

# The indexes of what may be dropped when Redis is full. See cache_entries.lua and results.lua.
CACHE_KEYS = ("sluiceway:cache_by_score", "sluiceway:cache_by_lapse", "sluiceway:cache_details")
RESULTS_KEY = "sluiceway:results"
FAIL_FAST_S = 0.25


class Script:
    """Lua files from a package's `lua` folder, joined into one script and read at first use."""

    def __init__(self, package: str, *names: str) -> None:
        self._package, self._names = package, names

    def __call__(self, keys: Sequence[str], *args: str | bytes | float) -> Command:
        return (self, len(keys), *keys, *args)

    @cached_property
    def source(self) -> bytes:
        return b"\n".join(map(self._read, self._names))

    @cached_property
    def sha(self) -> str:
        return hashlib.sha1(self.source, usedforsecurity=False).hexdigest()

    def _read(self, name: str) -> bytes:
        return (files(self._package) / "lua" / f"{name}.lua").read_bytes()


class GroupScript(Script):
    """A script whose calls go to Redis as one, if they come in a row and have the same keys.

    A call has one argument. The first file is a frame, which runs the other files once for each
    argument and returns a list of their replies.
    """

    @cached_property
    def source(self) -> bytes:
        frame, *script = map(self._read, self._names)
        return frame.replace(b"-- THE SCRIPT", b"\n".join(script))


_SHED = Script(__package__, "results", "cache_entries", "shed")


class RedisClient:
    def __init__(self, client: Redis) -> None:
        self.client = client
        self._coalescer: Coalescer | None = None
        self._starting = threading.Lock()
        self._sent: set[Script] = set()
        self._has_been_full = False
        self._fail_until = 0.0

    @classmethod
    def from_url(cls, url: str) -> "RedisClient":
        return cls(Redis(connection_pool=Address(url).pool()))

    def run(self, *commands: Command) -> list[Any]:
        """Send these now, in one round trip."""
        results = self._run_each(list(commands))
        for result in results:
            if isinstance(result, RedisError):
                raise result
        return results

    def call(self, command: Command) -> asyncio.Future[Any]:
        """Send this with the next group."""
        return self._started().call(self._run_group, command)

    def send(self, command: Command) -> None:
        """Send this with the next group, in order, and ignore its result or failure."""
        self._started().send(self._run_group, command)

    def close(self) -> None:
        if self._coalescer:
            self._coalescer.close()
        self.client.connection_pool.disconnect()

    def _started(self) -> Coalescer:
        if self._coalescer is None:
            with self._starting:
                self._coalescer = self._coalescer or Coalescer("sluiceway-redis")
        return self._coalescer

    def _run_group(self, commands: list[Command]) -> list[Any]:
        """After a timeout, fail what has queued up meanwhile, or the queue would only grow."""
        if time.monotonic() < self._fail_until:
            return [RedisTimeoutError("Redis is not answering") for _ in commands]
        results = self._run_each(commands)
        if isinstance(results[0], RedisTimeoutError):
            self._fail_until = time.monotonic() + FAIL_FAST_S
        return results

    def _run_each(self, commands: list[Command]) -> list[Any]:
        """Give each command's reply, or its error as a value."""
        groups = [list(group) for _, group in groupby(commands, _group_of)]
        joined = [(*first, *(each[-1] for each in rest)) for first, *rest in groups]
        results: list[Any] = []
        for group, result in zip(groups, self._making_room(joined), strict=True):
            has_one_for_each = isinstance(group[0][0], GroupScript) and isinstance(result, list)
            results += result if has_one_for_each else [result] * len(group)
        return results

    def _making_room(self, commands: list[Command]) -> list[Any]:
        """Run the commands, and again those that a full Redis refused, once it has room."""
        try:
            results = self._with_scripts(commands)
            while (
                full := [i for i, each in enumerate(results) if _is_full(each)]
            ) and self._shed():
                again = self._with_scripts([commands[index] for index in full])
                for index, result in zip(full, again, strict=True):
                    results[index] = result
        except RedisError as error:
            return [type(error)(str(error)) for _ in commands]
        return results

    def _shed(self) -> bool:
        """Drop results and cached answers from a full Redis. False if there are none left."""
        if not self._has_been_full:
            self._has_been_full = True
            log.warning("Redis is full. Results and cached answers are dropped to make room.")
        (dropped,) = self._with_scripts([_SHED([*CACHE_KEYS, RESULTS_KEY])])
        return isinstance(dropped, int) and dropped > 0

    def _with_scripts(self, commands: list[Command]) -> list[Any]:
        results = self._pipelined([self._named(command) for command in commands])
        if unknown := [i for i, each in enumerate(results) if isinstance(each, NoScriptError)]:
            in_full = [("EVAL", commands[i][0].source, *commands[i][1:]) for i in unknown]
            for index, result in zip(unknown, self._pipelined(in_full), strict=True):
                results[index] = result
        return results

    def _pipelined(self, commands: list[Command]) -> list[Any]:
        with self.client.pipeline(transaction=False) as pipeline:
            for command in commands:
                pipeline.execute_command(*command)  # type: ignore[no-untyped-call]
            return pipeline.execute(raise_on_error=False)

    def _named(self, command: Command) -> Command:
        """Name a script by its hash, but send it in full the first time, which keeps the order.

        redis-py's own `Script` would cost each pipeline a second round trip.
        """
        script, *arguments = command
        if not isinstance(script, Script):
            return command
        if script in self._sent:
            return ("EVALSHA", script.sha, *arguments)
        self._sent.add(script)
        return ("EVAL", script.source, *arguments)


def _group_of(command: Command) -> object:
    """Return a value that is equal for the commands that can be joined, and for no others."""
    return command[:-1] if isinstance(command[0], GroupScript) else object()


def _is_full(result: object) -> bool:
    """By its words, since Redis 6 wraps a script's error in another."""
    return isinstance(result, RedisError) and "used memory > 'maxmemory'" in str(result)
