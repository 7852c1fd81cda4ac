"""The simulator as a process of its own, so that it takes no CPU from the caller's."""

import json
import subprocess
import sys
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from typing import Any, Self

from . import control
from .books import Record, Totals
from .options import Options
from .steps import Step, Usage


class SimulatorProcess:
    """The same options and methods as `Simulator`, and a `pid`. What it reports are copies."""

    def __init__(self, *, port: int = 0, **options: Any) -> None:
        Options(**options)  # A bad option fails here, before there is a process to end.
        self._options = options
        self.port = port

    def __enter__(self) -> Self:
        command = [sys.executable, "-m", __package__, str(self.port)]
        with ExitStack() as stack:
            child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(child)
            stack.callback(child.kill)
            port = child.stdout.readline() if child.stdout else b""
            if not port:
                raise RuntimeError("The simulator did not start; see its standard error.")
            self.pid, self.port = child.pid, int(port)
            self.configure(**self._options)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}/v1"

    @property
    def requests(self) -> list[Record]:
        return [
            Record(**{**fields, "usage": fields["usage"] and Usage(**fields["usage"])})
            for fields in self._ask("requests")
        ]

    @property
    def totals(self) -> Totals:
        return Totals(**self._ask("totals"))

    def configure(self, **changes: Any) -> None:
        self._ask("configure", **changes)

    def script(self, *steps: Step) -> None:
        self._ask("script", steps=steps)

    def on(self, piece: str, *steps: Step) -> None:
        self._ask("on", piece=piece, steps=steps)

    def reset(self) -> None:
        self._ask("reset")

    def _ask(self, command: str, **arguments: Any) -> Any:
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request("POST", control.PREFIX + command, control.to_json(arguments))
            response = connection.getresponse()
            if response.status != 200:
                raise ValueError(response.read().decode())
            return json.load(response)
