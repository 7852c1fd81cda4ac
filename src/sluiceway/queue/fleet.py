"""The live workers and what each can run. During a deploy they differ in routes or keys."""

from collections.abc import Sequence
from functools import cached_property

from sluiceway.config.sections import CacheSettings, Pool, ProviderSettings
from sluiceway.schemas import FrozenModel, Json


class ProviderProfile(FrozenModel):
    """A provider as one worker has it, with nothing that is secret."""

    limits: Json
    key_id: str  # Tells one key from another.
    is_free: bool

    @cached_property
    def settings(self) -> ProviderSettings:
        return ProviderSettings.model_construct(**self.limits)


class WorkerInfo(FrozenModel):
    """What a worker tells the others of itself at each heartbeat."""

    id: str  # Begins each of its leases, and names its own queues.
    name: str
    started_at: float  # Or when it last took new settings.
    queues: list[str]
    slots: int
    routes: dict[str, list[Pool]]
    providers: dict[str, ProviderProfile]
    running: int = 0
    until: float = 0  # When it counts as gone, on the database's clock.
    problem: str | None = None  # Why it takes no jobs.


class Fleet:
    """Where workers disagree about a route or a provider, the newest settings are believed."""

    def __init__(self, workers: Sequence[WorkerInfo]) -> None:
        self.workers = workers
        self._oldest_first = sorted(workers, key=lambda worker: worker.started_at)
        self.routes: dict[str, list[Pool]] = {}
        self.providers: dict[str, ProviderProfile] = {}
        for worker in self._oldest_first:
            self.routes |= worker.routes
            self.providers |= worker.providers

    def keys_of(self, provider: str) -> list[ProviderProfile]:
        """The provider under each key that a worker has for it, the newest key first."""
        known = [each.providers.get(provider) for each in self._oldest_first]
        return [*{each.key_id: each for each in known if each}.values()][::-1]

    def has_batches(self, provider: str) -> bool:
        known = (each.providers.get(provider) for each in self._oldest_first)
        return any(each.settings.has_batches for each in known if each)

    def can_collect(self, provider: str) -> bool:
        """Whether any worker would follow this provider's open batches."""
        return any(each.settings.kind != "offline" for each in self.keys_of(provider))

    def is_offline(self, pool: Pool) -> bool:
        return all(self.providers[name].settings.kind == "offline" for name in pool)

    def has_fallback(self, route: str, cache: CacheSettings) -> bool:
        """Whether a job of this route might get a fallback answer without naming one itself."""
        has_rules = any(self.is_offline((name,)) for pool in self.routes[route] for name in pool)
        return has_rules or bool(cache.enabled and cache.stale_ttl)
