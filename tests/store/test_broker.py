"""Taking many of Celery's messages in one round trip."""

import json
from contextlib import closing

from sluiceway.queue import broker
from sluiceway.queue.backlog import Message
from sluiceway.redis.client import RedisClient


def test_messages_are_taken_once_each_by_priority_and_then_oldest_first(redis_server):
    def take(most):
        taken = broker.take_messages(redis, broker.QUEUES, most)
        return "".join(json.loads(message)["headers"]["id"] for _, message in taken)

    with closing(RedisClient.from_url(redis_server.url)) as redis:
        priorities = {"e": 2, "a": 0, "f": 2, "b": 0, "c": 1, "g": 2, "d": 1}
        broker.publish(redis, [Message(name, rank, 1.0) for name, rank in priorities.items()])

        assert [take(most) for most in (1, 1, 3, 100, 1)] == ["a", "b", "cde", "fg", ""]
