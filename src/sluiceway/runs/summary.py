"""Reading a run's outcomes in the file's order, and what they add up to."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from rich.table import Table

from sluiceway.errors import JobFailed, Kind
from sluiceway.formatting import counted, dollars
from sluiceway.money import usage
from sluiceway.money.budgets import HOLD_TOO_LARGE
from sluiceway.queue import finished
from sluiceway.queue.queries import JobFilter
from sluiceway.queue.services import Services
from sluiceway.runs.answers import Results
from sluiceway.runs.embedding import by_row
from sluiceway.runs.progress import plain
from sluiceway.runs.rows import Layout, Spool
from sluiceway.schemas import FALLBACK_SOURCES, Json, Source, Usage

EXAMPLE_CHARACTERS = 200
ROWS_AT_ONCE, EMBEDDING_JOBS_AT_ONCE = 500, 4  # One job's vectors take megabytes.


def outcomes(services: Services, spool: Spool) -> Results:
    if spool.packed:
        yield from by_row(spool, outcomes(services, spool.packed))
        return
    for rows in spool.chunks(EMBEDDING_JOBS_AT_ONCE if spool.layout.has_vectors else ROWS_AT_ONCE):
        ended = finished.read(services.db, {row.job_id or "" for row in rows})
        yield from ((row, ended[row.job_id or ""]) for row in rows)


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
    degraded: int = 0
    cut_off: int = 0
    erased: int = 0  # Jobs whose account keeps no texts.
    hit_budget: bool = False
    hold_too_large: bool = False  # For the whole budget, however little of it was spent.

    def count(self, results: Results, layout: Layout) -> Results:
        for row, outcome in results:
            if isinstance(outcome, JobFailed):
                self.failures[outcome.kind] += 1
                self.examples.setdefault(
                    outcome.kind, f"{layout.unit} {row.line}: {outcome.message}"
                )
                self.hit_budget |= outcome.kind == "budget"
                self.hold_too_large |= HOLD_TOO_LARGE in outcome.message
            else:
                self.sources[outcome.source] += 1
                self.degraded += outcome.degraded
                self.ignored.update(outcome.ignored)
                self.cut_off += outcome.finish_reason == "length"
                self.hit_budget |= outcome.cause == "budget" and outcome.source in FALLBACK_SOURCES
            yield row, outcome

    @property
    def missing(self) -> int:
        """How many rows resuming the run would ask for again."""
        return self.failures.total() + sum(self.sources[source] for source in FALLBACK_SOURCES)

    def warnings(self) -> list[str]:
        names = ", ".join(f"`{name}`" for name in sorted(self.ignored))
        found = [f"The model that answered does not take {names}: left out."] if names else []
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

    def _lines(self) -> Iterator[tuple[str, str, str, str]]:
        by_source = ", ".join(f"{n:,} {source}" for source, n in self.sources.most_common())
        yield "Answered", f"{self.sources.total():,}", by_source, "green" if self.sources else ""
        if self.degraded:
            yield "Degraded", f"{self.degraded:,}", "from a later model or a fallback", "yellow"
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
