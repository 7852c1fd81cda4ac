"""What a resumed run has already, and whether its answers came from the models now in use."""

import json
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from sluiceway.config import Settings
from sluiceway.formatting import counted
from sluiceway.queue.queries import JobRow
from sluiceway.requests.identity import fingerprint, name_within
from sluiceway.runs import store
from sluiceway.runs.options import RunOptions
from sluiceway.runs.rows import Row
from sluiceway.schemas import FALLBACK_SOURCES, Json, Request
from sluiceway.sql.database import Database

Providers = dict[str, Json]  # Each provider's `model` and `params`, by its name.


class Earlier(NamedTuple):
    """The job that a row would keep: a model has answered it, or it is unfinished."""

    row: Row
    job: JobRow
    is_outdated: bool  # Whether `redo` asks for it again. See `History.is_outdated`.


class History:
    """A run's earlier jobs, and the providers' settings as they were when each was answered."""

    def __init__(self, db: Database, settings: Settings, options: RunOptions) -> None:
        self._db, self._settings, self._run = db, settings, options.run
        self._redoes_degraded = options.redo and not options.embed
        self.unit = "job" if options.embed else "row"
        self._now = {
            name: each.model_dump(mode="json", include={"model", "params"})
            for name, each in settings.providers.items()
        }
        self._changes = store.provider_changes(db, options.run)
        self._outdated: Counter[tuple[str, str]] = Counter()

    @property
    def may_be_outdated(self) -> bool:
        has_changed = bool(self._now) and any(then != self._now for _, then in self._changes)
        return has_changed or self._redoes_degraded

    def record(self) -> None:
        """Note the settings that answers come under from now on.

        If this process knows none, the empty record still marks the run as the runner's.
        """
        if not self._changes or self._changes[-1][1] != self._now:
            store.record_providers(self._db, self._run, self._now)

    def earlier(self, rows: list[Row]) -> Iterator[Earlier]:
        by_key = {name_within(r.request.account, self._run, r.request.key or ""): r for r in rows}
        for job in store.key_holders(self._db, by_key):
            row = by_key[job.live_key]
            is_usable = not job.error and job.source not in FALLBACK_SOURCES
            if is_usable and job.fingerprint == fingerprint(row.request):
                yield Earlier(row, job, self.is_outdated(row.request, job))

    def warnings(self) -> list[str]:
        """Describe the outdated answers that `earlier` has come across."""
        return [
            f"{counted(count, self.unit)} kept from before {'was' if count == 1 else 'were'} "
            f"answered by {then}, and the route now has {now}. To ask again, add --redo."
            for (then, now), count in self._outdated.items()
        ]

    def is_outdated(self, request: Request, job: JobRow) -> bool:
        """Whether the job was answered under a model or params that the route no longer has.

        With `redo`, an answer from a later model of the route counts too.
        """
        if not job.finished_at or job.source == "replay":
            return False
        if job.degraded and self._redoes_degraded:
            return True
        changes_before = bisect_right(self._changes, job.finished_at, key=lambda each: each[0])
        then = changes_before and self._changes[changes_before - 1][1].get(job.provider)
        route = self._settings.route(request.route) or []
        now = [self._now[name] for pool in route for name in pool]
        if not then or not now or any(then.items() <= each.items() for each in now):
            return False
        shows_params = any(then["model"] == each["model"] for each in now)
        models = " or ".join(_describe(each, shows_params) for each in now if each["model"])
        self._outdated[_describe(then, shows_params), models or "no model"] += 1
        return True


def _describe(provider: Json, shows_params: bool) -> str:
    params = f" with the params {json.dumps(provider.get('params'))}" if shows_params else ""
    return f"{provider['model']}{params}"
