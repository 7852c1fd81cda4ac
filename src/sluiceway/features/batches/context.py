"""What the steps of one provider's batches share."""

import asyncio
import math
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ParamSpec, TypeVar

from sluiceway.features.batches import store
from sluiceway.features.batches.rules import batch_backlog
from sluiceway.features.batches.store import Batch
from sluiceway.limits.limiter import Limiter
from sluiceway.money.prices import PriceList
from sluiceway.money.settling import Settlement
from sluiceway.providers.adapter import Adapter
from sluiceway.providers.batches import BatchApi
from sluiceway.queue import broker
from sluiceway.queue.backlog import ANY_SLOT, Backlog
from sluiceway.queue.job import ClaimedJob
from sluiceway.queue.outcomes import Wait
from sluiceway.queue.services import Services
from sluiceway.schemas import FrozenModel, Json
from sluiceway.worker.observer import Observer
from sluiceway.worker.routes import Model, Routes

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The most for one transaction, which locks budget rows that live calls need too.
PAGE_JOBS, PAGE_BYTES = 200, 4_000_000
# Batches whose results download at once. Each takes about 3 MB of memory, and one thread settles
# them all.
MOST_DOWNLOADS = 4
MOST_MOVED = 50_000  # Jobs, in one tick.
# A job with another try goes through the pipeline again, which chooses the provider and the way.
AGAIN = Wait("turn", ANY_SLOT)
WIRE_SETTINGS = {"kind", "vendor", "api"}


class _PackedWith(FrozenModel):
    """What it takes, besides the model's name, to read and price a batch after a deploy."""

    settings: Json
    prices: PriceList


@dataclass(frozen=True)
class Context:
    services: Services
    routes: Routes
    observer: Observer
    limiter: Limiter
    model: Model
    api: BatchApi
    # SQL, and the work for each line, run on one thread. So they never stall the event loop, and
    # take only one connection from live calls.
    thread: ThreadPoolExecutor
    downloads: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(MOST_DOWNLOADS))

    @property
    def provider(self) -> str:
        return self.model.name

    @property
    def backlog(self) -> Backlog:
        return batch_backlog(self.provider)

    @property
    def tick(self) -> float:
        return self.services.settings.batches.tick

    @property
    def default_cap(self) -> int:
        return self.model.settings.cap_for(None)

    async def run(
        self, work: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self.thread, partial(work, *args, **kwargs))

    def create_batch(self, batch_id: str) -> None:
        db, namespace, settings = self.services.db, self.services.namespace, self.model.settings
        wire = settings.model_dump(include=WIRE_SETTINGS)
        packed_with = _PackedWith(settings=wire, prices=self.model.prices).model_dump_json()
        store.create(db, batch_id, namespace, self.provider, settings.model, packed_with)

    def as_packed(self, batch: Batch) -> tuple[Model, Adapter]:
        """The provider as it was when this batch was packed, for reading and pricing its lines."""
        then = _PackedWith.model_validate_json(batch.packed_with)
        settings = self.model.settings.model_copy(update=then.settings | {"model": batch.model})
        # The provider's own adapter learns from the refusals that it reads.
        adapter = self.api.adapter if settings == self.model.settings else Adapter(settings)
        return replace(self.model, settings=settings, get_prices=lambda: then.prices), adapter

    def read_jobs(self, job_ids: Sequence[str], backlog: Backlog) -> list[ClaimedJob]:
        return store.read_jobs(self.services.db, job_ids, backlog, uuid.uuid4().hex)

    def pool_of(self, job: ClaimedJob) -> tuple[str, ...]:
        route = self.routes.get(job.request.route)
        pools = route.pools if route else []
        return next((pool for pool in pools if self.provider in pool), (self.provider,))

    def go_live(self, job: ClaimedJob) -> Wait:
        job.retry_state = job.retry_state.going_live(self.provider)
        return Wait("turn", Backlog.of("quota", *self.pool_of(job)))

    def send_live(self, jobs: Sequence[ClaimedJob]) -> None:
        """Send waiting jobs to the live backlog. Any line that they have stays open."""
        if jobs:
            self.settle([Settlement(job, None, self.go_live(job)) for job in jobs])

    def send_back(self, jobs: Sequence[ClaimedJob]) -> None:
        """Have the workers choose a provider for these waiting jobs again."""
        if jobs:
            self.settle([Settlement(job, None, AGAIN) for job in jobs])

    async def move(
        self,
        backlog: Backlog,
        send: Callable[[Sequence[ClaimedJob]], None],
        due_by: float = math.inf,
    ) -> None:
        """Give `send` the backlog's jobs whose deadline is no later than `due_by`, in pages."""
        db, namespace = self.services.db, self.services.namespace
        found = await self.run(store.due_in, db, namespace, backlog, due_by, MOST_MOVED)
        for page in in_pages(found):
            job_ids = [job.id for job in page]
            await self.run(send, await self.run(self.read_jobs, job_ids, backlog))

    def settle(
        self,
        settlements: Sequence[Settlement],
        batch_id: str | None = None,
        positions: Collection[int] = (),
    ) -> Sequence[bool] | None:
        """Return which outcomes were stored, or None if another worker closed these lines."""
        services = self.services
        warn_at = services.settings.budget.warn_at
        if settled := store.settle(services.db, settlements, warn_at, batch_id, positions):
            broker.publish(services.redis, settled.messages, settled.waiting)
            self.observer.budget_alerts(settled.alerts)
        return settled.stored if settled else None


def in_pages(rows: Iterable[Any]) -> Iterator[list[Any]]:
    """Cut rows that have a `size` in bytes into pages, each small enough for one transaction."""
    page: list[Any] = []
    size = 0
    for row in rows:
        if len(page) == PAGE_JOBS or (page and size + row.size > PAGE_BYTES):
            yield page
            page, size = [], 0
        page.append(row)
        size += row.size
    if page:
        yield page
