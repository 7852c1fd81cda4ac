"""Each key's latest refused requests, so that an operator can see why a caller gets errors.

They are kept in Redis, since a caller can cause any number of them and losing them does no harm.
"""

from collections.abc import Sequence
from datetime import datetime

from sluiceway.queue.services import Services
from sluiceway.redis.client import RedisClient
from sluiceway.schemas import FrozenModel

KEPT, KEPT_S = 10, 7 * 86_400


class Refusal(FrozenModel):
    """One error reply. Its message is left out, since that may quote a prompt."""

    at: datetime
    request: str  # The method and the path.
    status: int
    reason: str  # The error's code.
    param: str | None
    job_id: str | None


def record(redis: RedisClient, key_id: str, refusal: Refusal) -> None:
    """Add a refusal to the key's list. This does not wait for Redis, and ignores its failure."""
    redis.send(("LPUSH", _list_of(key_id), refusal.model_dump_json()))
    redis.send(("LTRIM", _list_of(key_id), 0, KEPT - 1))
    redis.send(("EXPIRE", _list_of(key_id), KEPT_S))


def latest(services: Services, key_ids: Sequence[str]) -> dict[str, list[Refusal]]:
    """Return each key's refusals, newest first. With no Redis set, no key's are known."""
    if not (key_ids and services.has_redis):
        return {}
    lists = services.redis.run(*(("LRANGE", _list_of(key_id), 0, -1) for key_id in key_ids))
    return {
        key_id: list(map(Refusal.model_validate_json, texts))
        for key_id, texts in zip(key_ids, lists, strict=True)
    }


def _list_of(key_id: str) -> str:
    return f"sluiceway:refusals:{key_id}"
