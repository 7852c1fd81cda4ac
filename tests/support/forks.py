"""Runs `sluiceway` commands in forked processes, since a new interpreter takes seconds to load."""

import multiprocessing
import os
import signal
import sys
import tempfile
from contextlib import chdir
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from signal import SIGTERM

from tests.support import ROOT

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.support.preload"])
QUIT = signal.SIGUSR2  # Ends a process at once, but lets coverage save its data.


@cache
def start_fork_server():
    """It finds `tests` in its working folder. It loads while the caller goes on."""
    with chdir(ROOT):
        forkserver.ensure_running()


class Process:
    """A `sluiceway` command. Its process first calls `alter`, which has to be picklable.

    Its errors go to `log`, and so does its output unless `output` names another file.
    """

    def __init__(self, arguments, environment, folder, log, alter=None, output=None):
        self.arguments = list(map(str, arguments))
        self._log = log
        log.touch()
        start_fork_server()
        command = (self.arguments, dict(environment), folder, output or log, log, alter)
        self._process = FORKS.Process(target=_run_command, args=command)
        self._process.start()
        self.pid = self._process.pid

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def exit_code(self):
        return self._process.exitcode

    def signal(self, number):
        if self.exit_code is None:
            os.kill(self.pid, number)

    def wait(self, timeout=None):
        """The exit code, or None if it still runs."""
        self._process.join(timeout)
        return self.exit_code

    def kill(self):
        self.signal(signal.SIGKILL)
        self.wait()

    def stop(self, timeout=30, how=SIGTERM):
        """Send the signal, and return the exit code."""
        self.signal(signal.SIGCONT)
        self.signal(how)
        return self.wait(timeout)


def close_stdin():
    """A forked test's is on a descriptor that uvicorn's processes would not inherit."""
    sys.stdin = None


def _run_command(arguments, environment, folder, output, log, alter):
    from sluiceway.cli import main

    signal.signal(QUIT, lambda *_: os._exit(0))
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    for number, path in ((1, output), (2, log)):
        with Path(path).open("ab") as file:
            os.dup2(file.fileno(), number)
    if alter:
        alter()
    sys.argv = ["sluiceway", *arguments]
    main()
