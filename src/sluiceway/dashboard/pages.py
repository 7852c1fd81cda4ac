"""What each page shows. A view takes the URL's query, and gives a template and its values."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from threading import Thread
from typing import Any, NamedTuple, get_args

from starlette.responses import Response

from sluiceway.errors import InvalidRequest, Unavailable
from sluiceway.features.accounts import keys
from sluiceway.features.accounts.manage import read_budgets
from sluiceway.features.batches.listing import list_batches
from sluiceway.money import usage
from sluiceway.money.budgets import TOTAL, BudgetKey, run_scope
from sluiceway.monitoring import explain, stats
from sluiceway.monitoring import usage as report
from sluiceway.monitoring.activity import RANGES, Activity
from sluiceway.monitoring.reading import Reading
from sluiceway.monitoring.status import Memo, Monitor, Status
from sluiceway.queue.filters import read_filter
from sluiceway.queue.services import Services
from sluiceway.runs import store
from sluiceway.runs.store import RunFigures
from sluiceway.schemas import Attempt, Grouping, JobInfo, Json

Query = Mapping[str, str]

TOP = 6
PAGE_SIZE = 50
RUNS_FRESH_S = 4
ENDED_BATCHES = 10
SPEND_FILTERS = ("account", "api_key", "user", "run")


@dataclass(frozen=True)
class Page:
    template: str
    context: Json
    status: int = 200
    is_live: bool = False


class Dashboard:
    """What all visitors share. Ten of them on one page cost the servers about what one does."""

    def __init__(self, services: Services, shows_texts: bool) -> None:
        self.services, self.shows_texts = services, shows_texts
        self.memo = Memo()
        self.activity = Activity(services, self.memo)
        self._monitor = Monitor(services)

    def snapshot(self) -> tuple[Status, Reading]:
        return self.memo.get("snapshot", self._monitor.look)

    def begin_snapshot(self) -> None:
        """Have the servers work on the snapshot while the caller reads other things."""
        Thread(target=self.snapshot, name="sluiceway-snapshot", daemon=True).start()

    def snapshot_of_jobs(self) -> tuple[Status, Reading]:
        """For a page that would mislead without the database."""
        status, reading = self.snapshot()
        if reading.sql_error:
            raise Unavailable(reading.sql_error)
        return status, reading


View = Callable[[Dashboard, Query], Page | Response]


class Step(NamedTuple):
    """A wait or an attempt on a job's timeline."""

    title: str
    start: datetime
    seconds: float
    bar: dict[str, tuple[float, float]]
    attempt: Attempt | None


def overview(dashboard: Dashboard, query: Query) -> Page:
    activity = dashboard.activity
    chosen = query["range"] if query.get("range") in RANGES else None

    def read() -> Json:
        dashboard.begin_snapshot()
        found: Json = {"activity": None, "ranges": RANGES, "top": TOP}
        with suppress(Unavailable):  # The snapshot says so.
            span = chosen or activity.default_range()
            charted_since, charted_failures = activity.failed_jobs(RANGES[span])
            found |= {
                "range": span,
                "activity": activity.charts(RANGES[span]),
                "charted_failures": charted_failures,
                "charted_since": _written(charted_since),
                "overall": activity.spenders([None])[0],
                "spenders": activity.biggest_spenders(TOP),
            }
        status, reading = dashboard.snapshot()
        found |= {"status": status, "failed_since": _written(reading.failures.since)}
        return found | ({"activity": None} if reading.sql_error else {})

    return Page("overview.html", dashboard.memo.get(("overview", chosen), read), is_live=True)


def job(dashboard: Dashboard, query: Query) -> Page:
    services, job_id = dashboard.services, query.get("id", "")

    def read() -> Json:
        found = explain.describe(services, job_id)
        now = datetime.fromtimestamp(services.db.now(), UTC)
        attempts = usage.attempts_of(services.db, job_id)
        if not dashboard.shows_texts:
            found, attempts = explain.without_provider_errors(found, attempts)
        return {
            "job": found,
            "timeline": _timeline(found, attempts, now),
            "texts": explain.texts(services, job_id) if dashboard.shows_texts else None,
        }

    # Texts may be large, so they are not kept.
    context = read() if dashboard.shows_texts else dashboard.memo.get(("job", job_id), read)
    return Page("job.html", context, is_live=context["job"].finished_at is None)


def providers(dashboard: Dashboard, query: Query) -> Page:
    return Page("providers.html", {"status": dashboard.snapshot()[0]}, is_live=True)


def runs(dashboard: Dashboard, query: Query) -> Page:
    services = dashboard.services

    def read() -> Json:
        found = stats.latest_runs(services.db, PAGE_SIZE)
        budgets = read_budgets(services, [BudgetKey(run_scope(run.name), TOTAL) for run in found])
        return {
            "runs": list(zip(found, _run_figures(services, found), budgets, strict=True)),
            "batches": list_batches(services.db, ENDED_BATCHES),
            "shows_texts": dashboard.shows_texts,
            "now": services.db.now(),
        }

    return Page("runs.html", dashboard.memo.get("runs", read, RUNS_FRESH_S), is_live=True)


def spend(dashboard: Dashboard, query: Query) -> Page:
    filters = _spend_filters(dashboard.services, query)
    context: Json = {"filters": filters, "groupings": get_args(Grouping), "mistake": None}
    context["filterable"] = SPEND_FILTERS
    try:
        by, groups = _spend(dashboard.services, filters)
    except InvalidRequest as error:
        return Page("spend.html", context | {"mistake": str(error)}, 400)
    shown, total = (
        list(report.ordered(groups, by).items())[:PAGE_SIZE],
        report.total(groups.values()),
    )
    headings = report.HEADINGS
    if total.cached_tokens or total.cache_write_tokens:
        headings = headings | {"prompt_cache_saved_usd": "Saved by prompt caches"}
    *figures, totals = report.columns([*(each for _, each in shown), total], headings)
    known_keys = keys.listed(dashboard.services) if "api_key" in by else []
    context |= {
        "by": by,
        "count": len(groups),
        "headings": headings.values(),
        "key_names": {key.id: key.name for key in known_keys},
        "lines": [(names, line) for (names, _), line in zip(shown, figures, strict=True)],
        "total": total,
        "totals": totals,
        "spender": dashboard.activity.spenders([filters.get("account")])[0],
        "chart": dashboard.activity.daily_chart(filters.get("account")),
    }
    return Page("spend.html", context)


def spend_csv(dashboard: Dashboard, query: Query) -> Response:
    by, groups = _spend(dashboard.services, _spend_filters(dashboard.services, query))
    attachment = {"Content-Disposition": f'attachment; filename="spend-by-{"-".join(by)}.csv"'}
    # Without the byte order mark, Excel misreads names that are not ASCII.
    return Response("\ufeff" + report.usage_csv(groups, by), 200, attachment, "text/csv")


PAGES: dict[str, View] = {
    "/": overview,
    "/jobs/one": job,
    "/providers": providers,
    "/runs": runs,
    "/spend": spend,
    "/spend.csv": spend_csv,
}


def _run_figures(services: Services, found: Sequence[stats.RecentRun]) -> list[RunFigures]:
    """The rows of each run of a file or a frame, and else the jobs that share the run's name."""
    names = [run.name for run in found]
    with ThreadPoolExecutor(1) as thread:  # Both read the whole backlog, so they run side by side.
        counting = thread.submit(stats.unanswered, services.db, names)
        figures, counts = store.figures(services.db, names), counting.result()
    for name, submitted, _ in [run for run in found if run.name not in figures]:
        others = [counts[name, each] for each in ("failed", "cancelled", "unfinished")]
        # More jobs may have come between the two counts.
        total = max(submitted - counts[name, "replaced"], sum(others))
        figures[name] = RunFigures._make((total, total - sum(others), *others, 0))
    return [figures[run.name] for run in found]


def _written(seconds: int) -> str:
    """Write a time as a filter takes it."""
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def _timeline(job: JobInfo, attempts: Sequence[Attempt], now: datetime) -> list[Step]:
    end = job.finished_at or now
    spans: list[tuple[str, datetime, datetime, Attempt | None]] = []
    reached = job.created_at
    for attempt in attempts:
        spans.append(("Waited", reached, max(reached, attempt.started_at), None))
        took = attempt.latency_ms
        reached = end if took is None else attempt.started_at + timedelta(milliseconds=took)
        if took is None and attempt is not attempts[-1]:  # Its end is not known.
            reached = attempt.started_at
        spans.append(("", attempt.started_at, reached, attempt))
    is_in_batch = attempts and attempts[-1].batch and attempts[-1].billing == "held"
    if not attempts or (job.waiting and not is_in_batch):
        spans.append(("Waiting" if job.waiting else "Waited", reached, max(reached, end), None))

    whole = max(max(end, reached) - job.created_at, timedelta(milliseconds=1))

    def step(title: str, start: datetime, stop: datetime, attempt: Attempt | None) -> Step:
        colour = "held" if attempt is None else "error0" if attempt.error else "cost"
        width = max(1, 100 * ((stop - start) / whole))
        left = min(100 * ((start - job.created_at) / whole), 100 - width)
        bar = {colour: (round(left, 2), round(width, 2))}
        return Step(title, start, (stop - start).total_seconds(), bar, attempt)

    return [step(*span) for span in spans]


def _spend_filters(services: Services, query: Query) -> dict[str, str]:
    today = services.today()
    names = ("by", "then", "since", "until", *SPEND_FILTERS)
    return {"by": "account", "since": today} | {
        name: query[name] for name in names if name in query
    }


def _spend(services: Services, filters: Query) -> tuple[Any, Any]:
    by: Any = tuple(dict.fromkeys(filters[name] for name in ("by", "then") if name in filters))
    if not set(by) <= set(get_args(Grouping)):
        raise InvalidRequest(f"by: must be one of {', '.join(get_args(Grouping))}")
    among = read_filter(services, {n: v for n, v in filters.items() if n not in ("by", "then")})
    return by, usage.add_up(services.db, among, by, services.settings.budget.timezone)
