"""Running somebody else's program in a network that has only loopback, and one server on it.

These programs call their makers by default, for updates, prices and telemetry. Each gets a network
namespace of its own. A socket listens there on the server's port, and the test's process relays
its connections to the real server.
"""

import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


class Sealed:
    """A running program that can reach `port` on 127.0.0.1, and nothing else."""

    def __init__(self, port, command, environment, folder=None):
        self._out, self._err = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                inside = [sys.executable, "-I", __file__, str(theirs.fileno()), str(port)]
                self._process = subprocess.Popen(
                    [*unshare, *inside, *command],
                    env=environment,
                    cwd=folder,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                    stdin=subprocess.DEVNULL,
                    stdout=self._out,
                    stderr=self._err,
                )
            descriptors = socket.recv_fds(ours, 1, 1)[1]
        assert descriptors, f"No network namespace could be made: {_text(self._err)}"
        self._listener = socket.socket(fileno=descriptors[0])
        _in_thread(self._relay, port)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._listener.shutdown(socket.SHUT_RDWR)
        for each in (self._listener, self._out, self._err):
            each.close()

    @property
    def is_running(self):
        return self._process.poll() is None

    @property
    def log(self):
        return _text(self._out) + _text(self._err)

    def output(self, timeout=300):
        """Wait for the program to end, and return what it printed."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        assert not self.is_running and _text(self._out), self.log
        return _text(self._out)

    def _relay(self, port):
        with suppress(OSError):  # The listener has been shut down.
            while True:
                _in_thread(_connect, self._listener.accept()[0], port)


def _connect(client, port):
    with client, suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
        sending = _in_thread(_copy, client, server)
        _copy(server, client)
        sending.join()


def _copy(source, target):
    with suppress(OSError):
        while data := source.recv(65_536):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def _in_thread(function, *arguments):
    (thread := threading.Thread(target=function, args=arguments, daemon=True)).start()
    return thread


def _text(file):
    return os.pread(file.fileno(), 10**7, 0).decode(errors="replace")


def _enter(channel, port, *command):
    """Inside the namespace: start loopback, hand the listener out, and become the program."""
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", IFF_UP))
    with (
        socket.create_server(("127.0.0.1", int(port))) as listener,
        socket.socket(fileno=int(channel)) as outside,
    ):
        socket.send_fds(outside, [b"."], [listener.fileno()])
    os.execvp(command[0], command)


if __name__ == "__main__":
    _enter(*sys.argv[1:])
