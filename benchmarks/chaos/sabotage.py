"""Safeguards taken out of a worker's process, to show that the checks can fail."""

from sqlalchemy import update

from sluiceway.models import jobs
from sluiceway.money.ledger import Reservation
from sluiceway.queue import roster, transitions
from sluiceway.worker.writer import Writer


def nothing() -> None:
    pass


def no_fencing() -> None:
    """A worker stores its outcome whether or not the job is still its own."""
    given = transitions._given
    transitions.renew = _believing(transitions.renew)
    unfenced = (
        update(jobs)
        .where(jobs.c.id == given.c.id)
        .values({name: given.c[name] for name in transitions._CHANGED})
        .values(lease=None, released_at=None)
        .returning(jobs.c.id, jobs.c.executions)
    )
    transitions._STORE = unfenced


def _believing(renew):
    def renew_all(db, held, seconds):
        renew(db, held, seconds)
        return set(held)

    return renew_all


def no_write_before_call() -> None:
    """The attempt is written once the provider has answered."""
    hold, settle, put_off = Writer.hold, Writer.settle, {}

    async def hold_later(writer, wanted):
        put_off[wanted.job_id] = wanted
        return Reservation.GRANTED

    async def hold_and_settle(writer, settlement):
        if wanted := put_off.pop(settlement.job.id, None):
            await hold(writer, wanted)
        return await settle(writer, settlement)

    Writer.hold, Writer.settle = hold_later, hold_and_settle


def no_new_leader() -> None:
    """The first leader keeps its roles, whether or not it can do the work."""
    roster.LEADER_MS = 3_600_000
    roster.resign = lambda *arguments: None


SABOTAGES = {
    "fencing": no_fencing,
    "write-before-call": no_write_before_call,
    "new-leader": no_new_leader,
}
