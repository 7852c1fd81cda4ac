"""The web dashboard. Importing this package needs the `server` extra."""

from sluiceway.dashboard.app import create_app
from sluiceway.dashboard.sessions import Login

__all__ = ["Login", "create_app"]
