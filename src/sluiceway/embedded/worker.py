"""A real Celery worker in a process of its own, which lives as long as a `with` block."""

import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sluiceway.config import Settings
from sluiceway.errors import Unavailable

PROGRAM = "sluiceway.embedded.worker_main"
LAST_WRITES_S = 10  # After the grace, for booking the calls that were cut off.


@dataclass(frozen=True)
class WorkerConfig:
    settings: Settings
    namespace: str
    concurrency: int
    log_level: str = "warning"
    log_format: str = "plain"
    logs_each_job: bool = False


class EmbeddedWorker:
    """The worker's process. Enter it early: it takes seconds to load, and is idle until `start`.

    `log` gets each line that it writes. If this process is killed, it removes `leftover`.
    """

    def __init__(self, log: Callable[[str], object], leftover: Path | None = None) -> None:
        self._log, self._leftovers = log, [str(leftover)] if leftover else []
        self._grace = 0.0

    def __enter__(self) -> Self:
        # In a session of its own, it does not get the terminal's Ctrl-C.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", PROGRAM, *self._leftovers],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self._relay = threading.Thread(target=self._relay_log, name="worker-log", daemon=True)
        self._relay.start()
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()
            self._relay.join()

    def start(self, config: WorkerConfig) -> None:
        assert self._process.stdin
        self._grace = config.settings.worker.shutdown_grace
        with suppress(BrokenPipeError):  # `check` reports its death.
            self._process.stdin.write(pickle.dumps(config).hex().encode() + b"\n")
            self._process.stdin.flush()

    def check(self) -> None:
        if (status := self._process.poll()) is not None:
            self._relay.join()
            how = f"signal {-status}" if status < 0 else f"status {status}"
            raise Unavailable(f"The embedded worker ended with {how}")

    def drain(self) -> None:
        """Let the calls under way end, unless another Ctrl-C comes. The process is gone after."""
        try:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(self._grace + LAST_WRITES_S)
        finally:
            self._process.kill()
            self._process.wait()

    def _relay_log(self) -> None:
        assert self._process.stderr
        for line in self._process.stderr:
            with suppress(OSError):  # Keep reading, or a full pipe would block the worker.
                self._log(line.decode(errors="replace").rstrip())
