"""Helpers for users' own tests, and the provider simulator."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sluiceway.testing.faking import fake

__all__ = ["fake"]


def __getattr__(name: str) -> Any:
    # Loaded on demand, so that the simulator runs without the code that it judges.
    if name != "fake":
        raise AttributeError(f"module 'sluiceway.testing' has no attribute {name!r}")
    from sluiceway.testing.faking import fake

    return fake
