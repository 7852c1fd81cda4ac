"""Celery's queues, and what submitters and the dispatcher tell each other about them.

A message holds only a job's id, so it is written here, in Celery's protocol 2. That lets a
thousand go in one command, and lets a `Client` publish without a Celery app of its own.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from pydantic_core import from_json, to_json
from redis import RedisError

from sluiceway.queue.backlog import Backlog, Message, Partition
from sluiceway.redis.client import Command, RedisClient, Script
from sluiceway.schemas import PRIORITIES

log = logging.getLogger(__name__)

TASK_NAME, EMBED_TASK_NAME = "sluiceway.generate", "sluiceway.embed"
QUEUES = tuple(f"sluiceway.{priority}" for priority in PRIORITIES)
MAY_LINGER = "sluiceway_may_linger"  # A header: see `Message`.
ARRIVALS = "sluiceway:arrivals"  # A set of partitions, and the channel that wakes the dispatcher.

DEPTH_WITHOUT_DISPATCHER = 20
OFFER_MS = 2500
_OFFER = "sluiceway:offer"  # The free slots, as the dispatcher last counted them.
_TAKE_SLOTS, _OFFER_SLOTS = Script(__package__, "take_slots"), Script(__package__, "offer_slots")
_ANNOUNCE, _TAKE_MESSAGES = Script(__package__, "announce"), Script(__package__, "take_messages")


class QueueState(NamedTuple):
    depth: int  # Of all the queues together.
    consumed_until: list[float]  # For each, all that was published before then has been taken.


def own_queue(queue: str, worker_id: str) -> str:
    """The queue for jobs that go to one worker, because not all of them can run those jobs."""
    return f"{queue}@{worker_id}"


def publish(
    redis: RedisClient, messages: Iterable[Message] = (), waiting: Collection[Partition] = ()
) -> None:
    """Publish messages, and tell the dispatcher of partitions that have gained a waiting job.

    A Redis error is only logged: maintenance publishes lost messages again from the jobs' rows.
    """
    by_queue = defaultdict(list)
    for message in messages:
        queue = QUEUES[message.priority]
        by_queue[own_queue(queue, message.worker) if message.worker else queue].append(message)
    commands: list[Command] = [("LPUSH", q, *map(_encode, each)) for q, each in by_queue.items()]
    commands += [("EXPIRE", queue, 60) for queue in by_queue if queue not in QUEUES]
    if waiting:
        commands.append(_ANNOUNCE([ARRIVALS], *{to_json(each.stored()) for each in waiting}))
    try:
        redis.run(*commands)
    except RedisError as error:
        _warn(error)


def take_messages(redis: RedisClient, keys: Sequence[str], most: int) -> list[tuple[str, bytes]]:
    """Take up to this many messages from these queues in order, each with its queue's name."""
    (taken,) = redis.run(_TAKE_MESSAGES(keys, most))
    return [(queue.decode(), message) for queue, message in taken]


def take_slots(redis: RedisClient, wanted: Mapping[Partition, int]) -> dict[Partition, int]:
    """Take free slots for new jobs, and return how many each partition got."""
    arguments: list[tuple[str | int, ...]] = [
        (str(each.backlog), each.priority, _account_field(each.account), n)
        for each, n in wanted.items()
    ]
    command = _TAKE_SLOTS([_OFFER, *QUEUES], DEPTH_WITHOUT_DISPATCHER, *chain(*arguments))
    try:
        return dict(zip(wanted, redis.run(command)[0], strict=True))
    except RedisError as error:
        _warn(error)
        return {}


def offer_slots(
    redis: RedisClient, free: Sequence[int], waiting: Mapping[Backlog, int], held: Iterable[str]
) -> None:
    """Tell submitters of the free slots, and which backlogs and accounts may not take them."""
    fields: list[tuple[str | int, int]] = [*enumerate(free)]
    fields += [(str(backlog), priority) for backlog, priority in waiting.items()]
    fields += [(_account_field(account), 0) for account in held]
    redis.run(_OFFER_SLOTS([_OFFER], OFFER_MS, *chain(*fields)))


def arrivals(redis: RedisClient) -> list[Partition]:
    """Take the partitions that have gained a job since the last time."""
    return [Partition.parse(*from_json(each)) for each in redis.run(("SPOP", ARRIVALS, 1000))[0]]


def read(redis: RedisClient, now: float) -> QueueState:
    if not redis.run(("EXISTS", *QUEUES))[0]:
        return QueueState(0, [now] * len(QUEUES))
    depth = sum(redis.run(*(("LLEN", queue) for queue in QUEUES)))
    oldest = redis.run(*(("LRANGE", queue, -20, -1) for queue in QUEUES))
    # Other apps' messages have no `published_at`. With only those at the front, the time is 0.
    times = [min(filter(None, map(_stamp, each)), default=0) if each else now for each in oldest]
    return QueueState(depth, times)


def _encode(message: Message) -> bytes:
    return to_json(
        {
            "body": "[[],{},{}]",
            "content-type": "application/json",
            "content-encoding": "utf-8",
            "headers": {
                "lang": "py",
                "task": TASK_NAME,
                "id": message.job_id,
                "published_at": message.published_at,
                MAY_LINGER: message.may_linger,
            },
            "properties": {
                "correlation_id": message.job_id,
                "delivery_tag": message.job_id,
                "delivery_info": {"exchange": "", "routing_key": QUEUES[message.priority]},
            },
        }
    )


def _stamp(encoded: bytes) -> float | None:
    try:
        return float(from_json(encoded)["headers"]["published_at"])
    except (ValueError, KeyError, TypeError):
        return None


def _account_field(account: str) -> str:
    return f"account:{account}"


def _warn(error: RedisError) -> None:
    log.warning("Redis is unavailable (%s). Stored jobs will run when it is back.", error)
