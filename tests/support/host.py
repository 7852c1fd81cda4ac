"""A host's own Celery app, on the same Redis as ours."""

import json
import os
from pathlib import Path

import redis
from celery import Celery

from tests.support.stack import FORKS
from tests.support.waiting import wait_until

QUEUE = "host"
NOTES = "host:notes"


def host_app(redis_url):
    return Celery("host", broker=redis_url, backend=redis_url, set_as_current=False)


def note(label):
    """A callback of the host's, known to us only by name."""
    from sluiceway.tasks import app

    return app.signature("host.note", kwargs={"label": label}, queue=QUEUE)


class Host:
    """A stock Celery worker, whose one task notes what it was given."""

    def __init__(self, stack):
        self._redis = stack.redis
        self.app = stack.enter_context(host_app(stack.redis_url))
        self._log = stack.folder / "host.log"
        self._log.touch()
        self._process = FORKS.Process(target=_work, args=(stack.redis_url, self._log))
        self._process.start()
        stack.callback(self._process.join)
        stack.callback(self._process.kill)

    def notes(self, label):
        return [json.loads(each) for each in self._redis.lrange(f"{NOTES}:{label}", 0, -1)]

    def wait_for(self, label):
        return wait_until(lambda: self.notes(label), 40, f"the callback {label!r}")


def _work(redis_url, log):
    with Path(log).open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    app, client = host_app(redis_url), redis.Redis.from_url(redis_url)

    @app.task(name="host.note", shared=False)
    def note(given, label):
        client.rpush(f"{NOTES}:{label}", json.dumps(given))
        return given

    options = {"pool": "solo", "without_mingle": True, "without_gossip": True}
    app.Worker(queues=[QUEUE], **options).start()
