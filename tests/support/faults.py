"""Ways to make a process or a server go wrong."""

import os
import signal
from contextlib import contextmanager, suppress

import psutil
import pytest

from sluiceway.testing.simulator import Answer

HANG = Answer(damage="hang")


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


# It takes several timeouts to find out that a server is frozen.
OUTAGES = [stopped, pytest.param(frozen, marks=pytest.mark.slow)]


def _signal_each(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
