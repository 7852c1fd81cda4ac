"""The errors that callers see, and the kinds of failure that a job can end in."""

from collections.abc import Sequence
from typing import Literal

Kind = Literal[
    "rate_limit",
    "network",
    "timeout",
    "server",
    "unknown",
    "invalid_response",
    "auth",
    "quota",
    "too_large",
    "bad_request",
    "refusal",
    "incomplete",
    "budget",
    "deadline",
    "worker_lost",
    "stream_broken",
    "shed",
    "cancelled",
    "replay_miss",
    "replay_mismatch",
    "erased",
]


class SluicewayError(Exception):
    """The base of every error that Sluiceway raises."""

    # The first jobs of a large `map` or `embed`, in order, if they were stored before the error.
    job_ids: Sequence[str] = ()


class ConfigError(SluicewayError):
    """A setting is wrong or missing."""


class InvalidRequest(SluicewayError):
    """The request is wrong. Nothing was stored, except any `job_ids`."""


class QueueFull(SluicewayError):
    """Too many jobs are waiting. Nothing was stored, except any `job_ids`."""


class Unavailable(SluicewayError):
    """The database cannot be reached."""


class JobNotFound(SluicewayError):
    """No job has this id."""


class StreamRestarted(SluicewayError):
    """The text streamed so far is void: discard it, and call `stream()` again."""


class JobFailed(SluicewayError):
    """The job ended with no answer."""

    def __init__(self, message: str, kind: Kind, job_id: str, provider: str | None = None) -> None:
        # Celery and pickle rebuild an exception from its `args`, so they hold every field.
        super().__init__(message, kind, job_id, provider)
        self.message = message
        self.kind = kind
        self.job_id = job_id
        self.provider = provider

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"

    def __repr__(self) -> str:
        # Celery logs this and sends it to Flower, and a message may quote a prompt or an answer.
        return f"JobFailed(kind={self.kind!r}, job_id={self.job_id!r})"
