"""The gate of an account that is paused, or that has as many jobs running as it may."""

import math
from functools import cache, partial

from sluiceway.queue.gate import Explanation, Gate
from sluiceway.queue.scheduler import Resources
from sluiceway.queue.unfinished import JobGroup


class AccountGate(Gate):
    """It has no backlog of its own: such an account's jobs are passed over wherever they wait."""

    def restrict(self, resources: Resources) -> None:
        controls = self.snapshot.controls
        limits = cache(partial(controls.limits, settings=self.services.settings))
        resources.weight_of = lambda account: limits(account).weight
        resources.max_concurrency_of = lambda account: (
            0
            if account in controls.paused_accounts
            else limits(account).max_concurrency or math.inf
        )

    def explain(self, group: JobGroup) -> Explanation | None:
        account, controls = group.account, self.snapshot.controls
        if account in controls.paused_accounts:
            in_full = f"the account {account} to be resumed"
            return Explanation("paused", "the account to be resumed", in_full=in_full)
        limit = controls.limits(account, self.services.settings).max_concurrency
        if limit and self.snapshot.running[account] >= limit:
            in_full = f"one of the {limit} jobs of the account {account} to end"
            return Explanation("max_concurrency", "the account's max_concurrency", in_full=in_full)
        return None
