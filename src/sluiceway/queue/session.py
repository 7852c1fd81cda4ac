"""Opening the services for a command or an embedded stack."""

from contextlib import closing
from functools import cached_property

from redis import RedisError

from sluiceway.config import Settings
from sluiceway.errors import ConfigError
from sluiceway.queue.services import DEV_ADDRESS_FILE, Services
from sluiceway.redis.client import RedisClient


class CommandServices(Services):
    """A `dev` that was killed leaves its address behind, which is the same as having no Redis."""

    @property
    def has_redis(self) -> bool:
        return bool(self._redis or self.settings.redis_url) or self._dev_answers

    @cached_property
    def _dev_answers(self) -> bool:
        try:
            with closing(RedisClient.from_url(DEV_ADDRESS_FILE.read_text().strip())) as redis:
                redis.run(("PING",))
        except (OSError, ConfigError, RedisError):
            return False
        return True


def open_services(settings: Settings | None = None, namespace: str = "") -> Services:
    """The embedded database is created and migrated as needed, and no other is."""
    services = CommandServices(settings or Settings(), namespace)
    if services.db.is_embedded:
        try:
            services.db.now()
        except ConfigError:
            services.db.migrate()
    return services
