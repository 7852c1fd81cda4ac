"""Provider batches as an operator sees them."""

from datetime import UTC, datetime
from typing import Literal

from sluiceway.features.batches import store as batches
from sluiceway.features.batches.rules import Ending
from sluiceway.features.batches.store import Batch
from sluiceway.formatting import dollars
from sluiceway.queue.filters import LAST_MOMENT
from sluiceway.schemas import FrozenModel, Usd
from sluiceway.sql.database import Database
from sluiceway.units import to_usd

State = Literal[
    "packing", "sending", "running", "withdrawing", "closing",
    "ended", "withdrawn", "unsent", "refused", "lost",
]  # fmt: skip
ENDED: dict[Ending | None, State] = {
    "unsent": "unsent",
    "too_large": "refused",
    "refused": "refused",
}


class BatchInfo(FrozenModel):
    id: str
    provider: str
    model: str
    provider_id: str | None
    state: State
    created_at: datetime
    deadline: datetime | None  # The earliest of its jobs'.
    lines: int
    answered: int
    held_usd: Usd
    cost_usd: Usd
    uncertain_usd: Usd
    saved_usd: Usd  # Compared with the live price.
    problem: str | None


def list_batches(db: Database, ended: int = 0) -> list[BatchInfo]:
    """Every open batch, and the latest `ended` ones. The newest come first."""
    return [
        BatchInfo(
            id=batch.id,
            provider=batch.provider,
            model=batch.model,
            provider_id=batch.provider_id,
            state=_state(batch),
            created_at=datetime.fromtimestamp(batch.created_at, UTC),
            deadline=_deadline(batch),
            lines=batch.lines,
            answered=sums["answered"] if batch.ending else max(sums["answered"], batch.done),
            held_usd=to_usd(sums["held"]),
            cost_usd=to_usd(sums["cost"]),
            uncertain_usd=to_usd(sums["uncertain"]),
            saved_usd=to_usd(sums["discount"]),
            problem=_problem(batch, sums["uncertain"]),
        )
        for batch, sums in batches.overview(db, ended)
    ]


def _deadline(batch: Batch) -> datetime | None:
    at = batch.deadline_at
    return datetime.fromtimestamp(min(at, LAST_MOMENT), UTC) if at else None


def _state(batch: Batch) -> State:
    if batch.ending == "lost":  # It may stay open for weeks, until its texts can be deleted.
        return "lost"
    if batch.ended_at:
        return "withdrawn" if batch.withdrawn_at else ENDED.get(batch.ending, "ended")
    return "withdrawing" if batch.withdrawn_at and batch.state == "running" else batch.state


def _problem(batch: Batch, uncertain: int) -> str | None:
    if batch.ending == "lost":
        recorded = f"{dollars(to_usd(uncertain))} is recorded as uncertain"
        return f"it was given up ({batch.error}), so {recorded}"
    return batch.error
