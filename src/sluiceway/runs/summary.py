"""Reading a run's outcomes in the file's order, and what they add up to."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal

from rich.table import Table

from sluiceway.errors import JobFailed, Kind
from sluiceway.formatting import counted, dollars
from sluiceway.money import usage
from sluiceway.money.budgets import HOLD_TOO_LARGE
from sluiceway.queue import finished
from sluiceway.queue.queries import JobFilter
from sluiceway.queue.services import Services
from sluiceway.runs.answers import Results
from sluiceway.runs.embedding import EMBEDDING_JOBS_AT_ONCE, by_row
from sluiceway.runs.progress import plain
from sluiceway.runs.rows import Layout, Spool
from sluiceway.schemas import FALLBACK_SOURCES, Json, Source, Usage

EXAMPLE_CHARACTERS = 200
ROWS_AT_ONCE = 500


def outcomes(services: Services, spool: Spool) -> Results:
    """Yield each row with its job's result. All the jobs must have ended."""
    if spool.packed:
        yield from by_row(spool, outcomes(services, spool.packed))
        return
    for rows in spool.chunks(EMBEDDING_JOBS_AT_ONCE if spool.layout.has_vectors else ROWS_AT_ONCE):
        found = finished.read_rows(services.db, {row.job_id or "" for row in rows})
        ended = {job.id: (job.cost, finished.result_of(job)) for job in found}
        for row in rows:
            cost, result = ended[row.job_id]
            yield row._replace(cost=cost), result


def spent(services: Services, run: str, since: float | None = None) -> Usage:
    among = JobFilter(run=run, since=since)
    return usage.add_up(services.db, among, None, services.settings.budget.timezone)[None]


@dataclass
class Summary:
    run: str
    whole_run: Usage
    this_time: Usage
    sources: Counter[Source] = field(default_factory=Counter)
    failures: Counter[Kind] = field(default_factory=Counter)
    examples: dict[Kind, str] = field(default_factory=dict)
    ignored: set[str] = field(default_factory=set)
    # The rows that a later model of their route answered, and their cost, by that model.
    other_models: Counter[str] = field(default_factory=Counter)
    other_models_usd: defaultdict[str, Decimal] = field(
        default_factory=lambda: defaultdict(Decimal)
    )
    degraded: int = 0
    cut_off: int = 0
    erased: int = 0  # Jobs whose account keeps no texts.
    hit_budget: bool = False
    hold_too_large: bool = False  # For the whole budget, however little of it was spent.

    def count(self, results: Results, layout: Layout) -> Results:
        """Pass the results on, and add each to the summary as it is read."""
        for row, outcome in results:
            if isinstance(outcome, JobFailed):
                self.failures[outcome.kind] += 1
                example = f"{layout.unit} {row.line}: {outcome.message}"
                self.examples.setdefault(outcome.kind, example)
                self.hit_budget |= outcome.kind == "budget"
                self.hold_too_large |= HOLD_TOO_LARGE in outcome.message
            else:
                is_fallback = outcome.source in FALLBACK_SOURCES
                self.sources[outcome.source] += 1
                self.degraded += outcome.degraded
                if outcome.degraded and not is_fallback and row.request.messages:
                    model = f"{outcome.model} at {outcome.provider}"
                    self.other_models[model] += 1
                    self.other_models_usd[model] += outcome.cost_usd
                self.ignored.update(outcome.ignored)
                self.cut_off += outcome.finish_reason == "length"
                self.hit_budget |= is_fallback and outcome.cause == "budget"
            yield row, outcome

    @property
    def missing(self) -> int:
        """How many rows resuming the run would ask for again."""
        return self.failures.total() + sum(self.sources[source] for source in FALLBACK_SOURCES)

    def warnings(self) -> list[str]:
        names = ", ".join(f"`{name}`" for name in sorted(self.ignored))
        found = [f"The model that answered does not take {names}: left out."] if names else []
        if others := self.other_models.total():
            found.append(
                f"Another model than the route's first answered {counted(others, 'row')}: "
                f"{self._other_models()}. To ask for them again, add --redo. To keep a run to "
                "one model, give its provider's name as the route."
            )
        if self.erased and self.missing:
            found.append(
                "The account keeps no texts, so the answers have been erased. Running it again "
                "pays for every row: give it only those with no answer."
            )
        return found

    def as_json(self) -> Json:
        return {
            "run": self.run,
            "rows": self.sources.total() + self.failures.total(),
            "succeeded": self.sources.total(),
            "failed": self.failures.total(),
            "degraded": self.degraded,
            "other_models": {
                model: {"rows": count, "cost_usd": f"{self.other_models_usd[model]:f}"}
                for model, count in self.other_models.items()
            },
            "cut_off": self.cut_off,
            "ignored": sorted(self.ignored),
            "sources": self.sources,
            "failures": self.failures,
            **self.whole_run.model_dump(mode="json"),
            "this_time": self.this_time.model_dump(mode="json"),
        }

    def as_table(self) -> Table:
        table = Table.grid(padding=(0, 2), pad_edge=True)
        table.add_column(no_wrap=True)
        table.add_column(justify="right", no_wrap=True)
        table.add_column(overflow="fold")
        for label, figure, detail, style in self._lines():
            table.add_row(plain(label, style), plain(figure, f"bold {style}"), plain(detail))
        return table

    def _other_models(self) -> str:
        return "; ".join(
            f"{count:,} by {model}, for {dollars(self.other_models_usd[model])}"
            for model, count in self.other_models.most_common()
        )

    def _lines(self) -> Iterator[tuple[str, str, str, str]]:
        by_source = ", ".join(f"{n:,} {source}" for source, n in self.sources.most_common())
        yield "Answered", f"{self.sources.total():,}", by_source, "green" if self.sources else ""
        if self.degraded:
            fallbacks = self.degraded - self.other_models.total()
            parts = [self._other_models(), f"{fallbacks:,} by a fallback" if fallbacks else ""]
            yield "Degraded", f"{self.degraded:,}", "; ".join(filter(None, parts)), "yellow"
        if self.cut_off:
            yield "Cut off", f"{self.cut_off:,}", "at the cap: raise max_tokens", "yellow"
        for kind, count in self.failures.most_common():
            example = self.examples[kind].partition("\n")[0][:EXAMPLE_CHARACTERS]
            yield "Failed", f"{count:,}", f"{kind}, as on {example}", "red"
        whole = self.whole_run
        tokens = f"{whole.input_tokens:,} tokens in, {whole.output_tokens:,} out"
        yield "Cost", dollars(whole.cost_usd), f"{counted(whole.calls, 'call')}, {tokens}", ""
        if self.this_time.calls != whole.calls:
            calls = counted(self.this_time.calls, "call")
            yield "This time", dollars(self.this_time.cost_usd), calls, ""
        if whole.uncertain_usd:
            why = "at most, for calls that reported no usage"
            yield "Uncertain", dollars(whole.uncertain_usd), why, "yellow"
        if whole.batched_calls:
            saved = f"of the calls, which saved {dollars(whole.batch_saved_usd)} on the live price"
            yield "Batched", f"{whole.batched_calls:,}", saved, ""
        if whole.cached_tokens or whole.cache_write_tokens:
            saved = f"tokens in, which saved {dollars(whole.prompt_cache_saved_usd)} net of writes"
            yield "Cached", f"{whole.cached_tokens:,}", saved, ""
        if whole.saved_usd:
            yield "Saved", dollars(whole.saved_usd), "by answers that were used again", ""
