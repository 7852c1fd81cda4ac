"""Holding a job back, in the worker, if its account is paused or has too many jobs running."""

from sluiceway.queue.outcomes import Wait
from sluiceway.worker.execution import Execution
from sluiceway.worker.feature import Feature


class AccountLimits(Feature):
    async def check(self, execution: Execution) -> Wait | None:
        """Make the test that the gate only estimates, and that a job which skipped it has not met.

        The account's jobs are counted after this job's claim, so of two jobs that race, at least
        one sees the other.
        """
        job, controls = execution.job, await self.parts.presence.current_controls()
        if execution.must_stop(self.services.db.now()):
            return None
        if (account := job.request.account) in controls.paused_accounts:
            return Wait("paused", job.backlog)
        limit = controls.limits(account, self.services.settings).max_concurrency
        if limit and await self.parts.writer.count_running(account) > limit:
            return Wait("max_concurrency", job.backlog)
        return None
