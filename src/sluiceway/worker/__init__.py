"""The worker: the pipeline that takes a claimed job to its outcome. It knows nothing of Celery."""

from typing import Any


def __getattr__(name: str) -> Any:
    """`celery -A sluiceway.worker worker` looks here for its `app`."""
    if name != "app":
        raise AttributeError(f"module 'sluiceway.worker' has no attribute {name!r}")
    from sluiceway.tasks.worker import app

    return app
