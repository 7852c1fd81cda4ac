"""Settings: arguments over the environment, over the file, over the defaults."""

from sluiceway.config.settings import Settings

__all__ = ["Settings"]
