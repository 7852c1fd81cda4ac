"""A check that Celery leaves out when it reads a message."""

from typing import Any

from celery.exceptions import InvalidTaskError

from sluiceway.tasks.discretion import Request


class CheckedRequest(Request):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        # The pool would fail on this silently, and the message would keep its slot for ever.
        if not isinstance(self._payload[2], dict | None):
            raise InvalidTaskError("the third part of its body is not an object")
