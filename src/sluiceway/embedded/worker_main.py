"""A program that is a Celery worker for as long as its own standard input stays open.

Its config comes through that pipe, since it holds keys and any user can read a process's
arguments. It loads its libraries while the parent is still preparing it.
"""

import logging
import os
import pickle
import shutil
import sys
import threading
import warnings
from concurrent.futures import Future
from importlib import import_module
from pathlib import Path


def main(leftovers: list[Path]) -> None:
    pickled: Future[bytes] = Future()
    threading.Thread(target=_follow_parent, args=[pickled, leftovers], daemon=True).start()

    from sluiceway.errors import SluicewayError
    from sluiceway.monitoring.logs import start_logging
    from sluiceway.queue.services import Services
    from sluiceway.tasks.worker import run_worker

    import_module("sluiceway.providers.http.provider")

    config = pickle.loads(pickled.result())
    start_logging(config.log_level, config.log_format)
    # Celery's advice to root names an option that these commands do not have.
    warnings.filterwarnings("ignore", "You're running the worker with superuser")
    if not config.logs_each_job:
        logging.getLogger("sluiceway.monitoring.observer").setLevel(logging.ERROR)
    try:
        # Its settings come from its parent, and not from a file that it could read again.
        run_worker(Services(config.settings, config.namespace), config.concurrency, reloads=False)
    except SluicewayError as error:
        sys.exit(f"Error: {error}")


def _follow_parent(pickled: Future[bytes], leftovers: list[Path]) -> None:
    # Not `sys.stdin`: a daemon thread that holds its lock aborts the interpreter's exit.
    pipe = os.fdopen(sys.stdin.fileno(), "rb", closefd=False)
    if line := pipe.readline():
        pickled.set_result(bytes.fromhex(line.decode()))
        pipe.read()
    # The parent is gone and Redis with it, so there is nothing to drain to.
    try:
        for path in leftovers:
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    finally:
        os._exit(1)


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
