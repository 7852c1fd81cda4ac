"""How observers learn that a provider's batch manager is at work.

A worker may be healthy in every other way while its manager hangs, or cannot write a batch's file.
"""

from sluiceway.redis.client import RedisClient

EVERY_S = 2
_KEPT_S = 10


def send(redis: RedisClient, provider: str, is_working: bool) -> None:
    redis.send(("SET", _key(provider), int(is_working), "EX", _KEPT_S))


def has_stopped(redis: RedisClient, provider: str) -> bool:
    """Whether the manager is silent or failing. A new one is silent for its first few seconds."""
    return bool(redis.run(("GET", _key(provider)))[0] != b"1")


def _key(provider: str) -> str:
    return f"sluiceway:batch_manager:{provider}"
