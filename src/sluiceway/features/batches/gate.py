"""The gate of jobs that wait for a provider's next batch, or for the results of their own."""

from functools import cached_property

from sluiceway.features.batches import heartbeat
from sluiceway.queue.backlog import ANY_SLOT, Backlog
from sluiceway.queue.gate import Explanation, Gate, Move
from sluiceway.queue.unfinished import JobGroup, first_in

STOPPED_MANAGER = Explanation("batch", "the batch manager", holds_back=False)


class BatchGate(Gate):
    """The batch manager, not the dispatcher, takes these jobs: in thousands, and with no slot."""

    kinds = ("batch",)
    is_dispatched = False

    def redirect(self, backlog: Backlog) -> list[Move] | None:
        """Have workers route jobs again if, since a deploy, no worker would pack them."""
        provider, *batch_id = backlog.subjects
        if batch_id or self.snapshot.fleet.has_batches(provider):
            return None
        return [Move(first_in(self.services.db, self.services.namespace, backlog), ANY_SLOT)]

    def explain(self, group: JobGroup) -> Explanation | None:
        if group.backlog.kind not in self.kinds:
            return None
        (provider, *batch_id), controls = group.backlog.subjects, self.snapshot.controls
        if batch_id:
            in_full = f"the results of the batch {batch_id[0]}"
        elif group.account in controls.paused_accounts:
            return None  # The account's gate says so.
        elif provider in controls.paused_providers:
            return Explanation("paused", f"{provider} to be resumed")
        else:
            in_full = f"the next batch of {provider}"
        if provider in self._stopped:
            return STOPPED_MANAGER
        return Explanation("batch", "a provider batch", in_full=in_full)

    @cached_property
    def _stopped(self) -> set[str]:
        """The providers that some worker has, and whose manager does not work."""
        fleet, names = self.snapshot.fleet, {backlog.subjects[0] for backlog in self.backlogs}
        managed = filter(fleet.can_collect, names) if self.snapshot.has_redis else ()
        return {name for name in managed if heartbeat.has_stopped(self.services.redis, name)}
