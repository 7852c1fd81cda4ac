"""Celery's three queues.

A message holds only a job's id, so it is written here, in Celery's protocol 2. That lets a
thousand go in one command, and lets a `Client` publish without a Celery app of its own.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable

from pydantic_core import from_json, to_json
from redis import RedisError

from sluiceway.gates.gateway import Gateway
from sluiceway.policy.line import QUEUE_DEPTH, Notice
from sluiceway.schemas import PRIORITIES

log = logging.getLogger(__name__)

TASK_NAME = "sluiceway.generate"
QUEUES = tuple(f"sluiceway.{priority}" for priority in PRIORITIES)


def publish(redis: Gateway, notices: Iterable[Notice]) -> set[str]:
    """Return the queues that took messages and have space for more.

    It never fails: the rows say that a message is due, so upkeep makes up for a lost one.
    """
    messages = defaultdict(list)
    for notice in notices:
        messages[QUEUES[notice.priority]].append(_message(notice))
    try:
        depths = redis.run(*(("LPUSH", queue, *batch) for queue, batch in messages.items()))
    except RedisError as error:
        log.warning("Redis is unavailable (%s). Stored jobs will run when it is back.", error)
        return set()
    return {queue for queue, depth in zip(messages, depths, strict=True) if depth < QUEUE_DEPTH}


def space(redis: Gateway) -> list[int]:
    """How many more messages each queue takes."""
    return [QUEUE_DEPTH - depth for depth in redis.run(*(("LLEN", queue) for queue in QUEUES))]


def passed_until(redis: Gateway, now: float) -> list[float]:
    """For each queue, the time before which everything published has been taken from it."""
    oldest = redis.run(*(("LRANGE", queue, -20, -1) for queue in QUEUES))
    # Others' messages have no stamp. Behind nothing but those, no one can tell.
    return [min(filter(None, map(_stamp, each)), default=0) if each else now for each in oldest]


def _message(notice: Notice) -> bytes:
    return to_json(
        {
            "body": "[[],{},{}]",
            "content-type": "application/json",
            "content-encoding": "utf-8",
            "headers": {
                "lang": "py",
                "task": TASK_NAME,
                "id": notice.job_id,
                "published_at": notice.published_at,
            },
            "properties": {
                "correlation_id": notice.job_id,
                "delivery_tag": notice.job_id,
                "delivery_info": {"exchange": "", "routing_key": QUEUES[notice.priority]},
            },
        }
    )


def _stamp(message: bytes) -> float | None:
    try:
        return float(from_json(message)["headers"]["published_at"])
    except (ValueError, KeyError, TypeError):
        return None
