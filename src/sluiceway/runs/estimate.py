"""A dry run: the tokens, cost and time that the rows would take. Nothing is sent or stored."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal

from sluiceway.calls.call import BucketName
from sluiceway.config import Settings
from sluiceway.config.sections import Pool
from sluiceway.errors import ConfigError
from sluiceway.formatting import counted, dollars, duration
from sluiceway.queue import queries
from sluiceway.runs import store
from sluiceway.runs.cache_forecast import CacheForecast
from sluiceway.runs.embedding import pack
from sluiceway.runs.keeping import keep_answers
from sluiceway.runs.options import RunOptions
from sluiceway.runs.planning import MOST_PLANS, Plan, Planner
from sluiceway.runs.progress import Screen
from sluiceway.runs.resuming import History
from sluiceway.runs.rows import Spool
from sluiceway.schemas import Json, Request
from sluiceway.sql.database import Database
from sluiceway.units import to_usd


@dataclass(frozen=True)
class Estimate:
    """The costs are None if this process knows no provider."""

    rows: int
    to_ask: int
    refused: int  # The rows that would fail with no call. They are not among those to ask.
    calls: int  # Fewer than the rows to ask where texts are embedded together.
    input_tokens: int
    likely_output_tokens: int
    most_output_tokens: int
    likely_usd: Decimal | None  # On the first model of each row's route that takes it.
    likely_basis: str
    most_usd: Decimal | None  # With one call for each row, to the dearest model of its route.
    most_with_retries_usd: Decimal | None
    seconds: float | None  # If every row went live.
    batched: int  # How many of the calls go into batches.
    batch_saved_usd: Decimal  # Of the likely cost, against the live price.
    likely_cached_tokens: int  # Part of the input.
    prompt_cache_saved_usd: Decimal  # Of the likely cost, net of writes.
    warnings: list[str]  # What the run would do that its options do not suggest.

    def as_json(self) -> Json:
        return {
            name: f"{value:f}" if isinstance(value, Decimal) else value
            for name, value in vars(self).items()
        }

    def lines(self) -> Iterator[str]:
        kept = self.rows - self.to_ask - self.refused
        shares = {"have their answers": kept, "would fail": self.refused}
        of_which = " and ".join(f"{count:,} {what}" for what, count in shares.items() if count > 0)
        yield f"Rows    {self.rows:,}" + (f", of which {of_which}" if of_which else "")
        most_out = f" and at most {self.most_output_tokens:,}" if self.most_output_tokens else ""
        yield (
            f"Tokens  about {self.input_tokens:,} in; "
            f"likely {self.likely_output_tokens:,} out{most_out}"
        )
        if self.likely_usd is None or self.most_usd is None or self.most_with_retries_usd is None:
            yield "Cost    unknown: no model is set here"
        elif not self.most_usd:
            yield "Cost    nothing"
        else:
            yield f"Cost    likely {dollars(self.likely_usd)}, {self.likely_basis}"
            yield (
                f"        at most {dollars(self.most_usd)} for {counted(self.calls, 'call')}, "
                f"or {dollars(self.most_with_retries_usd)} if every retry were used and billed"
            )
        if self.likely_cached_tokens:
            yield (
                f"Cached  likely {self.likely_cached_tokens:,} tokens in, which lowers the likely "
                f"cost by {dollars(self.prompt_cache_saved_usd)}"
            )
        if self.batched:
            yield (
                f"Batch   {counted(self.batched, 'call')} at the batch price, likely saving "
                f"{dollars(self.batch_saved_usd)}; the provider may take up to 24 hours"
            )
        elif self.seconds is None:
            yield "Time    unknown: no rpm or tpm is set"
        else:
            yield f"Time    about {duration(self.seconds)} at the limits that are set"


def dry_run(
    spool: Spool, settings: Settings, options: RunOptions, db: Database | None, screen: Screen
) -> Estimate:
    """Estimate the rows that have no answer in `db`, and warn of budgets that may not last."""
    history = billed = None
    if db and (options.only_failed or _has_run(db, options.run)):
        keep_answers(db, settings, spool, options)
        history, billed = History(db, settings, options), store.billed_tokens(db, options.run)
    deadline_at = options.deadline_at(settings.budget.timezone)
    left = deadline_at and deadline_at - time.time()
    with screen.busy("Adding up"):
        jobs = pack(spool, db if history else None) if options.embed else spool
        requests = _unanswered(jobs, history, options.redo)
        found = estimate_requests(settings, len(spool), requests, billed, left)
        if options.embed:
            empty = sum(not row.request.texts[0] for row in spool)
            found = replace(found, refused=found.refused + empty)
    outdated = history.warnings() if history and not options.redo else []
    for warning in (*found.warnings, *outdated):
        screen.warn(warning)
    caps = {"--max-usd": options.max_usd, "The daily budget": settings.budget.daily_usd}
    for budget, cap in caps.items():
        if isinstance(cap, Decimal) and (found.most_usd or 0) > cap:
            how_sure = "is likely to" if (found.likely_usd or 0) > cap else "may"
            screen.warn(f"{budget} is {dollars(cap)}, and {how_sure} stop the run early.")
    return found


def _has_run(db: Database, name: str) -> bool:
    try:
        return queries.run_exists(db, name)
    except ConfigError:  # There is no database yet, and a dry run makes none.
        return False


def _unanswered(spool: Spool, history: History | None, redo: bool) -> Iterator[Request]:
    # A small chunk is quicker to read, but with a history each chunk takes a query.
    for rows in spool.chunks(500 if history else 50):
        earlier = history.earlier(rows) if history else ()
        kept = {e.row.number for e in earlier if e.job.source and not (redo and e.is_outdated)}
        yield from (r.request for r in rows if r.number not in kept and not r.request.replay)


def estimate_requests(
    settings: Settings,
    rows: int,
    requests: Iterable[Request],
    billed: store.Billed | None,
    seconds_left: float | None = None,
) -> Estimate:
    """Estimate the requests that a run of this many rows has yet to send."""
    planner, totals = Planner(settings, billed, seconds_left), Totals()
    for request in requests:
        totals.add(request, planner.plan(request))
    totals.add_up()
    sums = totals.sums
    is_priced = bool(settings.providers) or not sums["calls"]
    return Estimate(
        rows=rows,
        to_ask=min(sums["rows"], rows),
        refused=sums["refused"],
        calls=sums["calls"],
        input_tokens=sums["input"],
        likely_output_tokens=sums["output"],
        most_output_tokens=sums["most_output"],
        likely_usd=to_usd(sums["likely"]) if is_priced else None,
        likely_basis=_basis(billed, totals.longest_answer),
        most_usd=to_usd(sums["most"]) if is_priced else None,
        most_with_retries_usd=to_usd(sums["retries"]) if is_priced else None,
        seconds=_seconds(settings, totals.quota) if sums["calls"] else 0,
        batched=sums["batched"],
        batch_saved_usd=to_usd(sums["saved"]),
        likely_cached_tokens=sums["cached"],
        prompt_cache_saved_usd=to_usd(sums["cache_saved"]),
        warnings=[f"{counted(count, 'row')} {what}." for what, count in totals.surprises.items()],
    )


class Totals:
    """The sums of the requests' plans. Requests that share a plan are counted, and then added."""

    def __init__(self) -> None:
        self.sums: Counter[str] = Counter()
        self.quota: Counter[tuple[Pool, BucketName]] = Counter()
        self.surprises: Counter[str] = Counter()  # How many rows each warning is about.
        self.longest_answer = 0
        self._counts: Counter[Plan] = Counter()
        self._forecast = CacheForecast()

    def add(self, request: Request, plan: Plan) -> None:
        self._counts[plan] += 1
        if len(self._counts) > MOST_PLANS:
            self.add_up()
        if model := plan.live_model:  # A batch's lines run in any order, so no hits are counted.
            for tokens in self._forecast.add(request, model.settings, plan.likely):
                saved = model.prices.prompt_cache_saving(tokens, model.tier(request))
                self.sums.update(cached=tokens.cached, cache_saved=saved, likely=-saved)

    def add_up(self) -> None:
        """Move the plans that have been counted into the sums."""
        for plan, count in self._counts.items():
            self.sums.update({name: count * amount for name, amount in plan.sums.items()})
            self.quota.update({bucket: count * amount for bucket, amount in plan.quota.items()})
            rows = count * (plan.sums["rows"] + plan.sums["refused"])
            self.surprises.update(dict.fromkeys(plan.surprises, rows))
            self.longest_answer = max(self.longest_answer, plan.likely.output)
        self._counts.clear()


def _basis(billed: store.Billed | None, longest: int) -> str:
    if billed:
        answered = counted(billed.jobs, "answered row" if longest else "answered job")
        return f"going by the run's {answered}"
    if not longest:
        return "at four bytes to a token"
    return f"assuming answers of {longest:,} tokens; run a few rows with --limit to find out"


def _seconds(settings: Settings, taken: Counter[tuple[Pool, BucketName]]) -> float | None:
    """The time that the tightest limit allows, if any is set."""
    minutes = (
        amount / sum(getattr(settings.providers[name], bucket) or math.inf for name in pool)
        for (pool, bucket), amount in taken.items()
    )
    return round(60 * max(minutes, default=0), 3) or None
