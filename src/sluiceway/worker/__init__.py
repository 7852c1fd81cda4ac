"""The worker. `celery -A sluiceway.worker worker` finds its app here."""

from sluiceway.tasks import app
from sluiceway.worker.process import Worker

app.Worker = app.subclass_with_self(Worker, reverse="Worker")

__all__ = ["app"]
