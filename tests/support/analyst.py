"""Someone with a folder, a provider and the `sluiceway` command, and no server of any kind."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, chdir, suppress
from pathlib import Path

import psutil
from click.testing import CliRunner

from sluiceway.cli import main
from sluiceway.testing.simulator import Simulator, Usage
from tests.support.stack import KEY, PRICE
from tests.support.waiting import wait_until

PATIENCE = 120


def sluiceway(*arguments, **environment):
    """Run a command to its end in this process, which spares the seconds of importing."""
    words = list(map(str, arguments))
    return CliRunner().invoke(main, words, env=environment, catch_exceptions=False)


def save(path, *rows):
    """A row is its fields, or only its prompt."""
    lines = (json.dumps({"prompt": row} if isinstance(row, str) else row) for row in rows)
    Path(path).write_text("".join(f"{line}\n" for line in lines))
    return path


def parsed(json_lines):
    return [json.loads(line) for line in json_lines.splitlines()]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Command(psutil.Popen):
    """A command in a process group of its own, as a shell starts it."""

    def __init__(self, arguments, log, environment):
        self._log = log
        with log.open("wb") as output:
            super().__init__(
                [sys.executable, "-m", "sluiceway", *map(str, arguments)],
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                # The tests may run in the background, where Ctrl-C is ignored.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait_for(self, condition):
        """Until the log holds this text, or this function is true."""
        holds = condition if callable(condition) else lambda: condition in self.log
        wait_until(lambda: holds() or not is_alive(self), PATIENCE, str(condition))
        assert holds(), self.log

    def part(self, word):
        """The process that it started with this word in its command line."""
        return next(each for each in self.children() if word in " ".join(each.cmdline()))

    def ctrl_c(self):
        os.killpg(self.pid, signal.SIGINT)

    def kill_and_await_the_rest(self):
        """Return the processes that it had started, once all are gone."""
        started = self.children(recursive=True)
        self.kill()
        self.wait()
        wait_until(lambda: not any(map(is_alive, started)), PATIENCE, "its processes to end")
        return started


class Analyst(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.enter_context(chdir(folder))
        self.sim = self.enter_context(Simulator(usage=Usage(10, 20)))
        self._started = 0
        self.configure()

    def configure(self, provider=None, **settings):
        basics = {"kind": "openai", "model": "sim", "base_url": self.sim.url, "api_key": KEY}
        providers = {"main": basics | {"price": PRICE} | (provider or {})}
        file = self.folder / "settings.json"
        file.write_text(json.dumps({"providers": providers} | settings))
        os.environ["SLUICEWAY_CONFIG"] = str(file)

    def start(self, *arguments, **environment):
        self._started += 1
        command = Command(arguments, self.folder / f"{self._started}.log", environment)
        self.callback(self._end, command)
        return command

    def _end(self, command):
        with suppress(psutil.NoSuchProcess):
            command.kill_and_await_the_rest()
        print(command.log[-4000:])  # Shown if the test fails.
