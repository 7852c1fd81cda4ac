"""Checking schemas and answers in child processes, whose CPU time and memory are limited.

A small schema can make any validator take exponential time or memory: through references, nested
`anyOf` or patterns. A compiled validator also holds the GIL and cannot be interrupted. So the
operating system enforces the limits, and a check that passes one ends only its own process.

Each function here blocks, without the GIL, until its child replies. Call it from a thread.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

SECONDS = 0.5  # Of CPU time, for one check.
SECONDS_PER_CHARACTER = 0.000_005
SCHEMA_BYTES = 64_000_000  # For the whole child. Half of the next, which leaves room for answers.
ANSWER_BYTES = 128_000_000
BYTES_PER_CHARACTER = 50
MAX_CHILDREN = 3
TOO_COSTLY = "the schema takes too long to check against, or too much memory"


class CannotCheck(ValueError):
    """The schema is at fault, and not the answer: it is not valid, or a check passed a limit."""


def check_schema(schema: Any) -> None:
    """Raise ValueError unless this is a JSON Schema that needs nothing outside itself."""
    if not isinstance(schema, dict):
        raise ValueError("not a JSON Schema: it must be an object")
    try:
        text = json.dumps(schema, allow_nan=False)
    except TypeError as error:
        raise ValueError(f"not a JSON Schema: {error}") from None
    if problem := _schema_problem(text):
        raise ValueError(problem)


def first_fit(texts: Sequence[str], schema: Any) -> int | None:
    """The position of the first of these JSON texts that fits the schema, or None if none does."""
    position: int | None = _ask("first_fit", json.dumps(schema), texts, ANSWER_BYTES)
    return position


def explain(text: str, schema: Any) -> str:
    """Say where and how this JSON text breaks the schema."""
    try:
        return str(_ask("explain", json.dumps(schema), [text], ANSWER_BYTES))
    except (
        CannotCheck
    ):  # Listing why each branch of a union fails can cost far more than the check.
        return "it does not fit the schema"


def close_idle() -> None:
    """End the children that have no check in hand. A later check starts a new one."""
    _pool.close()


@lru_cache(maxsize=64)
def _schema_problem(schema: str) -> str | None:
    """Remembered, since a run or a web app gives the same schema with each request."""
    try:
        _ask("first_fit", schema, ["{}"], SCHEMA_BYTES)
    except ValueError as error:
        return str(error)
    return None


def _ask(question: str, schema: str, texts: Sequence[str], memory: int) -> Any:
    """Have a child answer one of the questions in `child.py`."""
    size = sum(map(len, texts))
    limits = SECONDS + SECONDS_PER_CHARACTER * size, memory + BYTES_PER_CHARACTER * size
    request = json.dumps([question, schema, texts, *limits]).encode()
    reply = _pool.ask(request)
    if "error" in reply:
        raise CannotCheck(reply["error"])
    return reply["answer"]


class _Pool:
    """The children, which are started when they are needed and leave after a minute's idleness."""

    def __init__(self) -> None:
        self.forget()
        os.register_at_fork(after_in_child=self.forget)  # Two processes must not share a pipe.
        atexit.register(self.close)

    def forget(self) -> None:
        self._idle: list[_Child] = []
        self._turns = threading.Semaphore(MAX_CHILDREN)

    def ask(self, request: bytes) -> dict[str, Any]:
        with self._turns:
            # A used child may have left, or have its memory full of other schemas, so only the
            # end of a new child counts against the request.
            for child in self._used_then_new():
                if reply := child.ask(request):
                    self._idle.append(child)
                    return reply
        raise CannotCheck(TOO_COSTLY)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _used_then_new(self) -> Iterator["_Child"]:
        with suppress(IndexError):
            yield self._idle.pop()
        yield _Child()


class _Child:
    """One process that runs `child.py`."""

    def __init__(self) -> None:
        library = find_spec("jsonschema_rs")  # Only the child imports it.
        if library is None or library.origin is None:
            raise ModuleNotFoundError("jsonschema-rs is not installed")
        script, packages = Path(__file__).with_name("child.py"), Path(library.origin).parents[1]
        self._process = subprocess.Popen(
            [_python(), "-I", "-S", script, packages],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C must not end a check that a draining worker needs.
        )

    def ask(self, request: bytes) -> dict[str, Any] | None:
        """The child's reply, or None if it has ended. Running out of time raises `CannotCheck`."""
        process, line = self._process, b""
        assert process.stdin and process.stdout
        try:
            with suppress(BrokenPipeError):
                process.stdin.write(request + b"\n")
                process.stdin.flush()
                line = process.stdout.readline()
        finally:
            if not line.endswith(b"\n"):  # Also if we were interrupted, and a reply is still due.
                self.close()
        if line.endswith(b"\n"):
            return dict(json.loads(line))
        if process.returncode == -signal.SIGPROF:
            raise CannotCheck(TOO_COSTLY)
        if process.returncode > 0:  # The limits end it by a signal, so this is a broken install.
            raise RuntimeError(f"The process that checks schemas failed: {process.args!r}")
        return None

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process as process:  # Closes the pipes, and waits.
            process.kill()


def _python() -> str | Path:
    """This interpreter's program. Inside uWSGI or Apache, `sys.executable` is the web server."""
    if Path(sys.executable or "").name.lower().startswith(("python", "pypy")):
        return sys.executable
    return Path(sys.base_exec_prefix, "bin", "python{}.{}".format(*sys.version_info))


_pool = _Pool()
