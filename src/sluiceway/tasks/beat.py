"""Celery's beat, with a sign of life for a health check."""

from pathlib import Path
from typing import Any

from celery.beat import Scheduler

from sluiceway.errors import ConfigError
from sluiceway.tasks.celery_app import app

LONGEST_SLEEP_S = 30


def run_beat(alive_file: Path | None) -> None:
    """Run this process as beat until it is told to stop, and touch `alive_file` at each tick."""

    def touch() -> None:
        try:
            if alive_file:
                alive_file.touch()
        except OSError as error:
            raise ConfigError(f"Cannot write {alive_file}: {error.strerror}") from None

    class Touching(Scheduler):  # type: ignore[misc]
        """Keeps the schedule in memory. A platform's disk would lose Celery's usual file."""

        def tick(self, *args: Any, **kwargs: Any) -> Any:
            touch()
            return super().tick(*args, **kwargs)

    touch()  # So that a bad path is refused before beat starts.
    app.Beat(
        scheduler=Touching, max_interval=LONGEST_SLEEP_S, quiet=True, redirect_stdouts=False
    ).run()
