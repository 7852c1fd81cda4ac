"""Waiting for something that another thread or process does."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_until(condition: Callable[[], T | None], timeout: float = 60, what: str = "") -> T:
    """Poll until `condition` gives a truthy value, and return that value.

    The timeout only ends a test that has failed, so it allows for a very busy machine.
    """
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Waited {timeout} s in vain for {what or condition}.")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return value
