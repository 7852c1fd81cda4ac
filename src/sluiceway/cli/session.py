"""The services that a command works with."""

from sluiceway.config import Settings
from sluiceway.errors import ConfigError
from sluiceway.jobs.services import Services


def open_services(settings: Settings | None = None, scope: str = "") -> Services:
    """The embedded database is created and migrated as needed, and no other is."""
    services = Services(settings or Settings(), scope)
    if services.db.is_embedded:
        try:
            services.db.now()
        except ConfigError:
            services.db.migrate()
    return services
