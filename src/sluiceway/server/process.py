"""Running the app under uvicorn: as processes of its own, or in a thread of `sluiceway dev`."""

import gc
import os
import resource
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.supervisors import Multiprocess

from sluiceway.allocator import return_large_blocks
from sluiceway.config import Settings
from sluiceway.config.sections import ServerSettings
from sluiceway.errors import ConfigError
from sluiceway.monitoring.http import MetricsAddress, Observed
from sluiceway.queue.reloading import Reloader
from sluiceway.queue.session import open_services
from sluiceway.server.app import create_app
from sluiceway.server.connections import BoundedProtocol

BACKLOG = 4096
IDLE_CONNECTION_S = 75  # Longer than most load balancers', so that they are the ones to close.


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        cause = os.strerror(number) if (number := error.errno or 0) > 0 else "the host is not known"
        raise ConfigError(f"Cannot serve {host}, port {port}: {cause}") from None


def address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def serve(
    listener: socket.socket,
    workers: int,
    start_logging: Callable[[], None],
    metrics: MetricsAddress | None,
) -> None:
    """Serve until SIGTERM, and drain. Each further process calls `start_logging` for itself."""
    limits = Settings().server
    _allow_open_files(2 * limits.max_requests)
    config = _config(
        partial(_new_app, start_logging, metrics), limits, factory=True, workers=workers
    )
    if workers > 1:
        _Supervisor(config, sockets=[listener]).run()
        return
    # Once it has drained, uvicorn raises the signal again, and the exit code would not be 0.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    uvicorn.Server(config).run(sockets=[listener])


@contextmanager
def serving(app: ASGIApp, listener: socket.socket, limits: ServerSettings) -> Iterator[None]:
    """Serve from a thread for the length of the block."""
    server = uvicorn.Server(_config(app, limits))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


class _Supervisor(Multiprocess):
    def handle_hup(self) -> None:
        """Pass SIGHUP on. uvicorn would replace each process, and so cut its long streams off."""
        for child in self.processes:
            if child.pid and child.is_ready():  # One that is still starting has no handler yet.
                os.kill(child.pid, signal.SIGHUP)


def _new_app(start_logging: Callable[[], None], metrics: MetricsAddress | None) -> ASGIApp:
    start_logging()
    return_large_blocks()
    services = open_services()
    reloader = Reloader(services, "server")
    signal.signal(signal.SIGHUP, reloader.on_signal)
    reloader.start()
    app = Observed(create_app(services), services, metrics)
    # Parsing a long conversation makes many objects, and the collector would walk them repeatedly.
    gc.freeze()
    gc.set_threshold(20_000)
    return app


def _config(app: Any, limits: ServerSettings, **options: Any) -> uvicorn.Config:
    protocol: Any = partial(BoundedProtocol, limits)
    return uvicorn.Config(
        app,
        http=protocol,
        loop="uvloop",
        ws="none",
        backlog=BACKLOG,
        timeout_keep_alive=IDLE_CONNECTION_S,
        timeout_graceful_shutdown=limits.shutdown_grace,
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        **options,
    )


def _allow_open_files(count: int) -> None:
    """The usual limit of 1,024 would refuse callers long before ours."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count if hard == resource.RLIM_INFINITY else min(count, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
