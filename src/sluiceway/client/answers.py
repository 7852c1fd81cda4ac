"""Turning a job's stored result into a typed reply, a fallback or an error."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from sluiceway.client.items import Built
from sluiceway.config.problems import describe
from sluiceway.errors import JobFailed, JobNotFound, Kind, Unavailable
from sluiceway.formatting import visible
from sluiceway.queue import actions, queries
from sluiceway.queue.finished import JobResult
from sluiceway.queue.services import Services
from sluiceway.queue.watcher import Watch
from sluiceway.requests.replies import fallback_reply
from sluiceway.schemas import Reply, Request
from sluiceway.sql.database import Database
from sluiceway.tasks.timeout import WaitTimeout, receive

log = logging.getLogger(__name__)

Key = TypeVar("Key")
Entry = Reply | JobFailed | WaitTimeout


@dataclass(frozen=True, slots=True)
class JobRef:
    """A job's id, and what the client needs to read its result.

    Workers get only the JSON Schema of the caller's Pydantic class, so its validators run here.
    """

    job_id: str
    model: type[BaseModel] | None = None
    request: Request | None = None  # Kept only if it has a fallback.
    has_ended: bool = False  # If so, read the result from SQL without waiting.
    is_provisional: bool = False  # It exists only if the caller's transaction commits.
    # Set for the submitter, whose validators decide whether the job has succeeded.
    services: Callable[[], Services] | None = None

    @classmethod
    def submitted(
        cls,
        job_id: str,
        built: Built,
        services: Callable[[], Services],
        is_provisional: bool = False,
    ) -> Self:
        request, model = built
        kept = None if request.fallback is None else request
        return cls(job_id, model, kept, is_provisional=is_provisional, services=services)

    def require_commit(self, db: Database) -> None:
        """Raise `JobNotFound` for a job that may never exist, rather than wait for it."""
        if self.is_provisional and not queries.by_ids(db, [self.job_id]):
            raise JobNotFound(
                f"Job {self.job_id} does not exist: its transaction has not committed, "
                "or was rolled back"
            )

    def reply(self, watch: Watch) -> Reply:
        """Return the reply, or raise `JobFailed` or `TimeoutError`."""
        return self.validated(receive(watch))

    def validated(self, result: JobResult) -> Reply:
        """Return the reply with its data as the caller's class. Else the fallback, or raise."""
        if isinstance(result, JobFailed):
            # An earlier reading may have refused the answer, and failed the job.
            if result.kind == "invalid_response" and (fallback := self._fallback(result.kind)):
                return fallback
            raise result
        try:
            return self._typed(result)
        except ValidationError as error:
            message = f"the answer is not a valid {error.title}: {describe(error, (), 'field')}"
            if self.services:
                with suppress(Unavailable):  # The next reading of the result tries again.
                    # A validator's words may quote characters that SQL cannot store.
                    actions.reject(self.services(), self.job_id, visible(message))
            if fallback := self._fallback("invalid_response"):
                charges = {"attempts": result.attempts, "cost_usd": result.cost_usd}
                return fallback.model_copy(update=charges)
            raise JobFailed(message, "invalid_response", self.job_id, result.provider) from None

    def entry(self, name: object, watch: Watch) -> Entry:
        """Like `reply`, for `map`: return an error instead of raising it."""
        entry: Entry
        try:
            entry = self.reply(watch)
        except JobFailed as error:
            entry = error
        except WaitTimeout as error:
            entry = self._fallback("timeout") or error
        if self.request and isinstance(entry, Reply) and entry.source == "fallback":
            about = self.request.entity or name
            log.warning("Fallback for %r, job %s: %s", about, self.job_id, entry.cause)
        return entry

    def _fallback(self, cause: Kind) -> Reply | None:
        if self.request is None:
            return None
        return self._typed(fallback_reply(self.job_id, self.request, cause))

    def _typed(self, reply: Reply) -> Reply:
        if self.model is None or reply.tool_calls:
            return reply
        # Validate as JSON: in Python mode, a strict model refuses a date given as text.
        return reply.model_copy(
            update={"data": self.model.model_validate_json(to_json(reply.data))}
        )


def entries(names: Iterable[Key], refs: list[JobRef], watches: list[Watch]) -> dict[Key, Entry]:
    rows = zip(names, refs, watches, strict=True)
    return {name: ref.entry(name, watch) for name, ref, watch in rows}
