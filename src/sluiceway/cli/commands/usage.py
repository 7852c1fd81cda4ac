"""The `usage` command: who spent what."""

from datetime import UTC, datetime
from typing import Any, get_args

import click
from rich import box
from rich.table import Table
from rich.text import Text

from sluiceway.cli.filters import job_filter, ledger_filters
from sluiceway.cli.reports.terminal import json_option, print_table, say
from sluiceway.cli.session import pass_services
from sluiceway.formatting import counted, dollars, local_time
from sluiceway.money import counters
from sluiceway.money.budgets import (
    OVERALL,
    account_scope,
    key_scope,
    periods_of,
    run_scope,
    user_scope,
)
from sluiceway.money.usage import By, add_up, fields_of
from sluiceway.monitoring.reading import fullest_budgets
from sluiceway.monitoring.usage import (
    HEADINGS,
    Groups,
    columns,
    heading,
    label,
    names,
    ordered,
    total,
    usage_csv,
    usage_json,
    usage_page,
)
from sluiceway.queue.queries import JobFilter
from sluiceway.queue.services import Services
from sluiceway.schemas import Grouping, Usage
from sluiceway.units import to_usd


class Groupings(click.Choice[Any]):
    """One of the choices, or several with commas between them."""

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> list[str]:
        fields = [each.strip().lower().replace("-", "_") for each in value.split(",")]
        if not set(fields) <= set(self.choices):
            self.fail(f"choose from {', '.join(self.choices)}", param, ctx)
        return fields


@click.command()
@click.option(
    "--by", "given", type=Groupings(get_args(Grouping)), multiple=True, help="One or more."
)
@ledger_filters
@click.option("--format", type=click.Choice(["table", "csv", "html", "json"]))
@json_option
@pass_services
def usage(
    services: Services,
    /,
    given: list[list[Grouping]],
    format: str | None,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Calls, tokens and dollars, from the ledger."""
    if as_json and format not in (None, "json"):
        raise click.UsageError(f"Choose either --json or --format {format}.")
    by = tuple(dict.fromkeys(field for each in given for field in each)) or None
    among = job_filter(services, **chosen)
    groups = add_up(services.db, among, by, services.settings.budget.timezone)
    found = groups if by else groups[None]
    if as_json or format == "json":
        click.echo(usage_json(found, by))
    elif format == "csv":
        click.echo(usage_csv(found, by), nl=False)
    elif format == "html":
        click.echo(_page(services, among, found, by))
    else:
        print_table(usage_table(found, by))
        if (whole := total(groups.values())).batched_calls:
            calls, saved = counted(whole.batched_calls, "call"), dollars(whole.batch_saved_usd)
            say(f"{calls} went through batches, which saved {saved} on the live price.")
        if whole.cached_tokens or whole.cache_write_tokens:
            read, saved = (
                counted(whole.cached_tokens, "token"),
                dollars(whole.prompt_cache_saved_usd),
            )
            say(f"Prompt caches gave {read}, and saved {saved} net of writes.")


def usage_table(usage: Usage | Groups, by: By = None) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for field in fields_of(by):
        table.add_column(heading(field), overflow="fold", min_width=8)
    for title in HEADINGS.values():
        table.add_column(title, justify="right", no_wrap=True)
    if isinstance(usage, Usage):
        table.add_row(*columns([usage])[0])
        return table
    groups = ordered(usage, by)
    *lines, totals = columns([*groups.values(), total(groups.values())])
    for key, line in zip(groups, lines, strict=True):
        table.add_row(*(Text(label(name)) for name in names(key)), *line)  # `Text` is never markup.
    table.add_row("Total", *[""] * (len(fields_of(by)) - 1), *totals, style="bold")
    return table


def _page(services: Services, among: JobFilter, found: Usage | Groups, by: By) -> str:
    db, settings = services.db, services.settings.budget
    scope = account_scope(among.account) if among.account else OVERALL
    scope = key_scope(among.api_key) if among.api_key else scope
    scope = user_scope(among.account, among.user) if among.account and among.user else scope
    scope = run_scope(among.run) if among.run else scope
    today = services.today()
    own = counters.read(db, periods_of(scope, today), settings)
    daily_cap = next((budget.cap for budget in own if budget.period == today), None)
    return usage_page(
        found,
        by,
        days=add_up(db, among, "day", settings.timezone),
        daily_budget=None if daily_cap is None else to_usd(daily_cap),
        budgets=fullest_budgets(services) if scope == OVERALL else own,
        caption=_caption(among, settings.timezone),
    )


def _caption(among: JobFilter, timezone: str) -> str:
    parts = [
        f"Account {among.account}" if among.account else "All accounts",
        among.api_key and f"key {among.api_key}",
        among.user and f"user {among.user}",
        among.run and f"run {among.run}",
    ]
    for word, seconds in (("from", among.since), ("until", among.until)):
        if seconds is not None:
            parts.append(f"{word} {local_time(datetime.fromtimestamp(seconds, UTC), timezone)}")
    return f"{', '.join(filter(None, parts))} ({timezone})"
