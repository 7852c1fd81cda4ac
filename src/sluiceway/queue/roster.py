"""The roster of live workers, the election of leaders, and broadcasts to all workers."""

from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache

from redis import RedisError

from sluiceway.queue.fleet import WorkerInfo
from sluiceway.redis.client import RedisClient, Script

CANCEL_CHANNEL = "sluiceway:cancelled"
CUT_OFF_CHANNEL = "sluiceway:cut_off"  # The same, with no grace for a paid call.
# Any message here makes workers read the operators' controls again.
CONTROLS_CHANNEL = "sluiceway:controls"

MAINTENANCE = "maintenance"  # The role of the worker that dispatches and does the chores.
LEADER_MS = 3000  # A leader that is silent for this long is replaced.
_RESIGN = Script(__package__, "resign")
_ROSTER = "sluiceway:roster"


def stand(redis: RedisClient, name: str, role: str) -> bool:
    """Become the leader if there is none."""
    return bool(redis.run(("SET", _role_key(role), name, "NX", "PX", LEADER_MS))[0])


def stay_leader(redis: RedisClient, name: str, role: str) -> bool:
    """Renew the role for whoever has it, and return whether that is still this worker.

    Two leaders at once do no harm: each change that they make is conditional.
    """
    leader, _ = redis.run(("GET", _role_key(role)), ("PEXPIRE", _role_key(role), LEADER_MS))
    return bool(leader == name.encode())


def has_leader(redis: RedisClient, role: str) -> bool:
    return bool(redis.run(("EXISTS", _role_key(role)))[0])


def resign(redis: RedisClient, name: str, role: str) -> None:
    redis.send(_RESIGN([_role_key(role)], name))


def check_in(redis: RedisClient, worker: WorkerInfo) -> None:
    redis.run(("HSET", _ROSTER, worker.name, worker.model_dump_json()))


def check_out(redis: RedisClient, name: str) -> None:
    redis.send(("HDEL", _ROSTER, name))


def alive(redis: RedisClient, now: float) -> list[WorkerInfo]:
    """Read the roster, and remove the workers that have stopped checking in."""
    (entries,) = redis.run(("HVALS", _ROSTER))
    roster = sorted(map(_parse, entries), key=lambda worker: worker.name)
    if gone := [each.name for each in roster if each.until < now]:
        redis.run(("HDEL", _ROSTER, *gone))
    return [each for each in roster if each.until >= now]


def tell(redis: RedisClient, channel: str, messages: Collection[str]) -> None:
    """Broadcast to all workers. One that misses it learns the same at its next heartbeat."""
    with suppress(RedisError):
        redis.run(*(("PUBLISH", channel, message) for message in messages))


def _role_key(role: str) -> str:
    return f"sluiceway:role:{role}"


@lru_cache(maxsize=256)
def _parse(entry: bytes) -> WorkerInfo:
    return WorkerInfo.model_validate_json(entry)
