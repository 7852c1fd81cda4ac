"""Cheaper tracebacks, since the task raises an exception for every job that waits or fails."""

from functools import lru_cache
from types import CodeType
from typing import Any

from billiard.einfo import Traceback

_Code = Traceback.Frame.Code


def reuse_copies_of_code() -> None:
    """Have Celery copy each function in a task's traceback once, and not for each exception.

    A copy lists the place in the source of every instruction, and holds the GIL until it is done.
    That was half of the CPU of a job that only goes on to wait, and high jobs queued behind it.
    """
    Traceback.Frame.Code = staticmethod(lambda code: _copy(code, code.co_filename))


@lru_cache(maxsize=64)
def _copy(code: CodeType, file: str) -> Any:
    """The file is part of the key because like functions in two files compare as equal."""
    return _Code(code)
