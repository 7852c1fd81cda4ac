"""The error of a wait that ran out, which callers may catch as Python's or as Celery's."""

from celery.exceptions import TimeoutError as CeleryTimeoutError

from sluiceway.errors import SluicewayError
from sluiceway.queue.finished import JobResult
from sluiceway.queue.watcher import Watch
from sluiceway.redis import results


class WaitTimeout(TimeoutError, CeleryTimeoutError, SluicewayError):  # type: ignore[misc]
    def __init__(self, job_id: str) -> None:
        super().__init__(f"Job {job_id} has not ended yet. It goes on; wait again or cancel it.")


def result_of(watch: Watch) -> JobResult:
    """Return the result of a watched job, or raise `WaitTimeout` if it has not ended."""
    if (outcome := watch.outcome) is None:
        raise WaitTimeout(watch.job_id)
    return results.decode(outcome) if isinstance(outcome, bytes) else outcome


def receive(watch: Watch) -> JobResult:
    """Like `result_of`, for a result that goes to the caller and so counts as delivered."""
    result = result_of(watch)
    watch.note_delivered()
    return result
