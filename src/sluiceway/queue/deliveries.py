"""Recording that a transient job's result has reached its caller.

A job is transient if its account has `keep_texts = false`. Its submitter marks it so, and so does
the worker that claims it, since an app need not share the workers' settings. Callers read its
result from SQL, where they see the mark, and then set `delivered_at`. Sending its callbacks, or
cancelling it, sets that too. `features/retention/transient.py` then erases its texts.
"""

import atexit
from contextlib import suppress

from sqlalchemy import ColumnElement

from sluiceway.config import Settings
from sluiceway.errors import Unavailable
from sluiceway.models import jobs
from sluiceway.queue import edits
from sluiceway.sql.database import Database


def keeps_no_texts(settings: Settings) -> ColumnElement[bool] | None:
    """Match the jobs of the accounts that keep no texts. None if all accounts keep them."""
    usual = settings.keeps_texts("*")
    exceptions = [name for name in settings.accounts if settings.keeps_texts(name) != usual]
    if not usual:
        return jobs.c.account.not_in(exceptions)
    return jobs.c.account.in_(exceptions) if exceptions else None


class Deliveries:
    """The deliveries that this process has yet to record, so that no caller waits for the write."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self.pending: set[str] = set()
        self._records_at_exit = False

    def add(self, job_id: str) -> None:
        self.pending.add(job_id)
        if not self._records_at_exit:  # A script may end as soon as it has its answer.
            self._records_at_exit = True
            atexit.register(self.record)

    def record(self) -> None:
        """Write the pending deliveries. While SQL is unavailable they stay pending."""
        if job_ids := self.pending.copy():
            with suppress(Unavailable):
                edits.note_delivered(self._db, job_ids)
                self.pending -= job_ids

    def close(self) -> None:
        self.record()
        atexit.unregister(self.record)
