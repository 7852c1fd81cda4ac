"""The models of a recording: its jobs, and the input of a run of a file or a frame."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from sluiceway.errors import Kind
from sluiceway.queue.run_rows import Content, Description
from sluiceway.schemas import FrozenModel, Json, Name, Reply, Request


class Failure(FrozenModel):
    kind: Kind
    message: Annotated[str, Field(pattern=r"^[^\x00]*$")]
    provider: Name | None = None


class Recorded(FrozenModel):
    """One recorded job.

    A job that was erased, or had not ended, is a gap: it has no request and no outcome. Replay
    matches identical requests by their order, so dropping a gap would shift those after it.
    """

    model_config = ConfigDict(extra="forbid")

    id: str
    account: Name
    entity: Name | None = None
    key: Name | None = None
    fingerprint: Name
    request: Request | None = None
    reply: Reply | None = None
    error: Failure | None = None

    @property
    def is_gap(self) -> bool:
        return self.request is None

    def stored(self) -> Json:
        repeated = {"reply": self.reply.repeated_parts()} if self.reply else None
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude=repeated)

    @model_validator(mode="after")
    def _has_one_outcome(self) -> Self:
        if bool(self.reply) + bool(self.error) != bool(self.request):
            raise ValueError("a request goes with exactly one of `reply` and `error`")
        return self


class RecordedInput(FrozenModel):
    """What describes a run's input. It comes after the jobs, and before the rows."""

    input: Description


class RecordedRow(FrozenModel):
    """A row of the input, with the account and the key of its job."""

    row: Content
    account: Name
    key: Name
    state: Literal["failed"] | None = None  # Of a row that was never sent.


Record = Recorded | RecordedInput | RecordedRow
