"""Ways to make a process or a server go wrong."""

import os
import signal
from contextlib import contextmanager, suppress

import psutil

from sluiceway.testing.simulator import Answer
from tests.support.stack import FORKS, Process, _run_command
from tests.support.waiting import wait_until

HANG = Answer(damage="hang")


def _run_altered(alter, *command):
    alter()
    _run_command(*command)


class AlteredWorker(Process):
    """A worker whose process first calls `alter`, which has to be picklable."""

    def __init__(self, alter, arguments, environment, folder, log):
        self._log = log
        log.touch()
        command = (["worker", *arguments], environment, folder, log)
        self._process = FORKS.Process(target=_run_altered, args=(alter, *command))
        self._process.start()
        self.pid = self._process.pid


def altered_worker(stack, alter, *arguments, **environment):
    log = stack.folder / f"worker-{len(stack.processes)}.log"
    worker = AlteredWorker(alter, arguments, stack.environment | environment, stack.folder, log)
    stack.processes.append(worker)
    stack.callback(stack._end, worker)
    wait_until(lambda: "ready." in worker.log or worker.exit_code is not None, 60, "a worker")
    assert worker.exit_code is None, worker.log
    return worker


@contextmanager
def stopped(server):
    server.stop()
    try:
        yield
    finally:
        server.start()


@contextmanager
def frozen(process):
    """Its sockets stay open, and nothing answers. PostgreSQL's children are frozen with it."""
    os.kill(process.pid, signal.SIGSTOP)
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
    _signal_each(family, signal.SIGSTOP)
    try:
        yield
    finally:
        _signal_each(family, signal.SIGCONT)


def _signal_each(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
