"""A dry run: the tokens, cost and time that the rows would take. Nothing is sent or stored."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal

from sluiceway.calls import quota
from sluiceway.calls.call import BucketName, Call, Tokens
from sluiceway.calls.caps import GENEROUS_CAP, SMALLEST_CAP
from sluiceway.calls.recovery import NEW
from sluiceway.config import Settings
from sluiceway.config.sections import Pool, ProviderSettings
from sluiceway.errors import ConfigError
from sluiceway.features.batches.rules import has_time, may_batch
from sluiceway.features.embeddings import KEY_PREFIX
from sluiceway.formatting import counted, dollars, duration
from sluiceway.money.pricing import price_list
from sluiceway.queue import queries
from sluiceway.requests.kinds import kind_of
from sluiceway.runs import store
from sluiceway.runs.cache_forecast import CacheForecast
from sluiceway.runs.embedding import pack
from sluiceway.runs.options import RunOptions
from sluiceway.runs.progress import Screen
from sluiceway.runs.resuming import History
from sluiceway.runs.rows import Spool
from sluiceway.schemas import Json, Request
from sluiceway.sql.database import Database
from sluiceway.units import to_usd

# The length of an answer, in tokens, where the run has none to go by.
ASSUMED_TEXT, ASSUMED_TYPED = 200, 50


@dataclass(frozen=True)
class Estimate:
    """The costs are None if this process knows no provider."""

    rows: int
    to_ask: int
    calls: int  # Fewer than that where texts are embedded together.
    input_tokens: int
    likely_output_tokens: int
    most_output_tokens: int
    likely_usd: Decimal | None  # On the first model of each row's route.
    likely_basis: str
    most_usd: Decimal | None  # With one call for each row, to the dearest model of its route.
    most_with_retries_usd: Decimal | None
    seconds: float | None  # If every row went live.
    batched: int  # How many of the calls go into batches.
    batch_saved_usd: Decimal  # Of the likely cost, against the live price.
    likely_cached_tokens: int  # Part of the input.
    prompt_cache_saved_usd: Decimal  # Of the likely cost, net of writes.

    def as_json(self) -> Json:
        return {
            name: f"{value:f}" if isinstance(value, Decimal) else value
            for name, value in vars(self).items()
        }

    def lines(self) -> Iterator[str]:
        kept = self.rows - self.to_ask
        yield f"Rows    {self.rows:,}" + (f", of which {kept:,} have their answers" if kept else "")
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
    if db and _has_run(db, options.run):
        history, billed = History(db, settings, options), store.billed_tokens(db, options.run)
    deadline_at = options.deadline_at(settings.budget.timezone)
    left = deadline_at and deadline_at - time.time()
    with screen.busy("Adding up"):
        jobs = pack(spool, db if history else None) if options.embed else spool
        requests = _unanswered(jobs, history, options.redo)
        found = estimate_requests(settings, len(spool), requests, billed, left)
    for warning in history.warnings() if history and not options.redo else ():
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
    for rows in spool.chunks():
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
    providers = settings.providers
    prices = {name: price_list(name, each) for name, each in providers.items()}
    sums: Counter[str] = Counter()
    taken: Counter[tuple[Pool, BucketName]] = Counter()
    assumed, forecast = set(), CacheForecast()
    for request in requests:
        route = settings.route(request.route) or []
        names = [name for pool in route for name in pool]
        cap = (
            providers[names[0]].cap_for(request.max_tokens, GENEROUS_CAP)
            if names
            else request.max_tokens
        )
        cap = 0 if request.texts else cap
        estimated = kind_of(request).estimate(request, request.messages, NEW)
        sums["rows"] += len(request.texts) if (request.key or "").startswith(KEY_PREFIX) else 1
        likely = _likely_tokens(request, estimated, cap, billed)
        assumed.add(likely.output)
        sums.update(calls=1, input=likely.input, output=likely.output, most_output=cap or 0)
        if names:
            holds = {name: prices[name].hold(_call(providers[name], request)) for name in names}
            sums["retries"] += sum(providers[name].max_attempts * holds[name] for name in holds)
            if not request.max_tokens and providers[names[0]].max_output_tokens is None:
                sums["retries"] += max(holds.values())  # A call that a chosen cap cut off.
            tier = (providers[names[0]].params | request.params).get("service_tier")
            first, cost = names[0], prices[names[0]].charge(likely, tier)[0]
            left = request.deadline or seconds_left or settings.queues.of(request.priority).deadline
            if has_time(left, settings.batches) and may_batch(
                request, NEW, first, providers[first]
            ):
                saved = cost - prices[first].charge(likely, "batch")[0]
                sums.update(batched=1, saved=saved, likely=-saved)
                if not left:  # With a deadline, any row may have to go live.
                    holds[first] = prices[first].hold(
                        _call(providers[first], request), tier="batch"
                    )
            else:  # A batch's lines run in any order, so their hits are not counted on.
                for tokens in forecast.add(request, providers[first], likely):
                    saved = prices[first].prompt_cache_saving(tokens, tier)
                    sums.update(cached=tokens.cached, cache_saved=saved, likely=-saved)
            sums.update(likely=cost, most=max(holds.values()))
            tight = max(SMALLEST_CAP, 2 * likely.output)
            amounts = quota.amounts(
                providers[first], estimated, request.max_tokens, likely.output, tight
            )
            taken.update({(route[0], bucket): amount for bucket, amount in amounts.items()})
    is_priced = bool(providers) or not sums["calls"]
    return Estimate(
        rows=rows,
        to_ask=min(sums["rows"], rows),
        calls=sums["calls"],
        input_tokens=sums["input"],
        likely_output_tokens=sums["output"],
        most_output_tokens=sums["most_output"],
        likely_usd=to_usd(sums["likely"]) if is_priced else None,
        likely_basis=_basis(billed, max(assumed, default=0)),
        most_usd=to_usd(sums["most"]) if is_priced else None,
        most_with_retries_usd=to_usd(sums["retries"]) if is_priced else None,
        seconds=_seconds(settings, taken) if sums["calls"] else 0,
        batched=sums["batched"],
        batch_saved_usd=to_usd(sums["saved"]),
        likely_cached_tokens=sums["cached"],
        prompt_cache_saved_usd=to_usd(sums["cache_saved"]),
    )


def _likely_tokens(
    request: Request, estimated_input: int, cap: int | None, billed: store.Billed | None
) -> Tokens:
    if billed:
        input_tokens = round(estimated_input * billed.input / max(1, billed.estimated_input))
        output = round(billed.output / billed.jobs)
    else:
        input_tokens = estimated_input
        output = ASSUMED_TYPED if request.json_schema else ASSUMED_TEXT
    return Tokens(input_tokens, output if cap is None else min(output, cap))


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


def _call(provider: ProviderSettings, request: Request) -> Call:
    """The request's call, with the largest cap that it could be given."""
    call = kind_of(request).call(request, request.messages, NEW, provider)
    return replace(call, max_tokens=provider.cap_for(request.max_tokens, GENEROUS_CAP))
