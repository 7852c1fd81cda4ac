"""`Client.embed`: from any number of texts to jobs, and from their replies to one result."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Any

from sluiceway.errors import InvalidRequest, JobFailed
from sluiceway.features import embeddings
from sluiceway.formatting import counted
from sluiceway.queue.services import Services
from sluiceway.queue.submit import NewJob, submit
from sluiceway.queue.watcher import Watch
from sluiceway.requests.build import build_request, check_route, check_texts
from sluiceway.schemas import Reply, Request, unpack
from sluiceway.tasks.timeout import receive

WAIT_FOR = 16  # Jobs at a time, so that few replies are in memory twice, encoded and decoded.
POSITIONS_SHOWN = 50


@dataclass(frozen=True)
class Embedded:
    """The vectors of `Client.embed`. The tokens and cost leave out what its run had before."""

    model: str | None
    input_tokens: int
    cost_usd: Decimal
    float32: list[bytes] = field(repr=False)  # Each vector packed, in an eighth of the memory.

    @cached_property
    def vectors(self) -> list[list[float]]:
        return [unpack(row) for row in self.float32]


class TextsFailed(JobFailed):
    """Some texts have no vector. `vectors` has the others', with None at `positions`."""

    positions: list[int]
    vectors: list[list[float] | None]


class Embedding:
    """One call of `embed`. Making it submits the jobs; the client then waits, and adds replies."""

    def __init__(self, services: Services, texts: Iterable[str], fields: Mapping[str, Any]) -> None:
        if name := min(fields.keys() & {"key", "cache"}, default=None):
            raise InvalidRequest(f"{name}: only a single job takes it. Use `run` to pay only once.")

        def build(part: list[Any]) -> Request:
            return build_request({**fields, "texts": part, "cache": False}, services.templates)

        self._texts = check_texts(texts)
        pattern = build(["-"])
        check_route(pattern, services.settings)
        replayed = pattern.replay or services.settings.replay

        missing = dict.fromkeys(self._texts)
        earlier = _earlier_jobs(services, pattern, replayed or pattern.run, missing)
        # Each part is built like any request, which checks its size, before one is stored.
        parts = embeddings.split(missing, embeddings.tokens_per_job(services, pattern.route))
        new = list(map(build, parts))
        if pattern.run:
            new = list(map(embeddings.keyed, new))
        if replayed:  # Ask exactly as the recorded run did, however it cut the texts up.
            asked = [
                each.model_dump(include={"texts", "key", "entity"}) for each in earlier.values()
            ]
            new, earlier = [*(pattern.model_copy(update=each) for each in asked), *new], {}

        self._paid_for = dict(zip(submit(services, map(NewJob, new)), new, strict=True))
        self._requests = earlier | self._paid_for
        self._rows: dict[object, bytes] = {}
        self._errors: dict[object, JobFailed] = {}
        self._models: set[tuple[str | None, int]] = set()
        self._input_tokens, self._cost_usd = 0, Decimal(0)

    def __len__(self) -> int:
        return len(self._requests)

    def waits(self, timeout: float | None) -> Iterator[tuple[list[str], float | None]]:
        """Yield each group of jobs to wait for, with what is then left of the timeout."""
        job_ids, began = list(self._requests), time.monotonic()
        for start in range(0, len(job_ids), WAIT_FOR):
            left = None if timeout is None else max(0, began + timeout - time.monotonic())
            yield job_ids[start : start + WAIT_FOR], left

    def add(self, watches: Iterable[Watch]) -> None:
        for watch in watches:
            self._add(watch.job_id, receive(watch))

    def _add(self, job_id: str, result: Reply | JobFailed) -> None:
        texts = self._requests[job_id].texts
        if isinstance(result, JobFailed):
            self._errors |= dict.fromkeys(texts, result)
            return
        assert result.embedding is not None
        self._rows |= {t: row for t, row in zip(texts, result.embedding.rows(), strict=True) if row}
        self._errors |= {texts[at]: error for at, error in result.refusals().items()}
        self._models.add((result.model, result.embedding.dimensions))
        if job_id in self._paid_for:
            self._input_tokens += result.input_tokens
            self._cost_usd += result.cost_usd

    def result(self) -> Embedded:
        embeddings.check_comparable(self._models)
        if failed := [n for n, text in enumerate(self._texts) if text not in self._rows]:
            raise self._failure(failed)
        rows = [self._rows[text] for text in self._texts]
        model = next((model for model, _ in self._models), None)
        return Embedded(model, self._input_tokens, self._cost_usd, rows)

    def _failure(self, positions: list[int]) -> TextsFailed:
        first = self._errors[self._texts[positions[0]]]
        shown = ", ".join(map(str, positions[:POSITIONS_SHOWN]))
        more = " and more" if len(positions) > POSITIONS_SHOWN else ""
        message = (
            f"{counted(len(positions), 'text')} got no vector, at "
            f"position{'s' if positions[1:] else ''} {shown}{more}. The first: {first.message}"
        )
        error = TextsFailed(message, first.kind, first.job_id, first.provider)
        error.positions = positions
        error.vectors = [unpack(row) if (row := self._rows.get(t)) else None for t in self._texts]
        return error


def _earlier_jobs(
    services: Services, pattern: Request, run: str | None, missing: dict[Any, None]
) -> dict[str, Request]:
    """Find the run's jobs that have or will have some of these texts, and take those off."""
    found: dict[str, Request] = {}
    for earlier in embeddings.earlier_jobs(services.db, pattern, run):
        for text in missing.keys() & earlier.held:
            del missing[text]
            found[earlier.job.id] = earlier.request
    return found
