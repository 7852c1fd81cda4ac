"""The simulator's own account of what it saw and billed."""

import time
from dataclasses import dataclass, field
from typing import Any

from .steps import Usage


@dataclass(slots=True)
class Record:
    """One request, written on arrival and filled in as it is answered. Times are `time.time()`."""

    arrived_at: float
    path: str
    headers: dict[str, str] = field(default_factory=dict)  # Names are in lower case.
    body: Any = None
    prompt: str = ""  # The last user message.
    status: int | None = None  # None while no status line has been sent.
    fault: str | None = None
    usage: Usage | None = None  # What was billed, if anything.
    service_tier: str | None = None  # The tier that it was billed at.
    usage_delivered: bool = False
    started_at: float | None = None  # When it got one of the server's `slots`.
    first_text_at: float | None = None  # Streams only.
    ended_at: float | None = None
    batch: str | None = None  # The id of the batch, if this is one of its lines that was run.

    @property
    def input_tokens(self) -> int:
        return self.usage.input_tokens if self.usage else 0

    @property
    def output_tokens(self) -> int:
        return self.usage.output_tokens if self.usage else 0


@dataclass
class BatchRecord:
    """One batch that was created. Its lines are among the requests once they have run."""

    id: str
    endpoint: str
    created_at: float
    size: int
    status: str = "in_progress"  # In OpenAI's words, for both vendors.
    ran: int = 0


@dataclass
class Totals:
    calls: int = 0  # Every request seen, refused or not.
    billed_calls: int = 0
    rate_limited: int = 0  # Every 429.
    input_tokens: int = 0
    output_tokens: int = 0
    in_flight: int = 0
    peak_concurrency: int = 0


class Books:
    def __init__(self) -> None:
        self.records: list[Record] = []
        self.totals = Totals()
        self.batches: list[BatchRecord] = []
        self.batch_operations: list[str] = []

    def open(self, record: Record) -> None:
        self.records.append(record)
        self.totals.calls += 1
        self.totals.in_flight += 1
        self.totals.peak_concurrency = max(self.totals.peak_concurrency, self.totals.in_flight)

    def bill(self, record: Record, usage: Usage) -> None:
        record.usage = usage
        self.totals.billed_calls += 1
        self.totals.input_tokens += usage.input_tokens
        self.totals.output_tokens += usage.output_tokens

    def close(self, record: Record) -> None:
        record.ended_at = time.time()
        self.totals.rate_limited += record.status == 429
        self.totals.in_flight -= 1
