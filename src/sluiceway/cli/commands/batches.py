"""The command `batches`."""

from contextlib import closing
from datetime import UTC, datetime

import click

from sluiceway.cli.reports.terminal import json_option, print_json, print_rows, say
from sluiceway.cli.session import pass_services
from sluiceway.features.batches import abandoning
from sluiceway.features.batches.listing import BatchInfo, list_batches
from sluiceway.formatting import dollars, duration
from sluiceway.monitoring.alerts import Alerts
from sluiceway.queue.services import Services

HEADINGS = (
    *("Batch", "Provider", "Its id", "State", "Age"),
    *("Lines", "Answered", "Held", "Cost", "Saved"),
)


@click.command()
@click.option(
    "--limit",
    type=click.IntRange(0, 10_000),
    default=20,
    help="Ended batches to list. Default: 20.",
)
@click.option(
    "--abandon",
    metavar="ID",
    help="First give this open batch up: its lines become uncertain, and its jobs go live.",
)
@json_option
@pass_services
def batches(services: Services, limit: int, abandon: str | None, as_json: bool) -> None:
    """List the open provider batches, and the latest that have ended."""
    if abandon is not None:
        _abandon(services, abandon)
    found = list_batches(services.db, limit)
    if as_json:
        print_json(found)
    elif not found:
        say(
            "There are no batches. A job goes into one if it is submitted with batch=True.",
            err=True,
        )
    else:
        print_rows(HEADINGS, map(_row, found))
        for batch in found:
            if batch.problem:
                say(f"{batch.id}: {batch.problem}")


def _abandon(services: Services, given: str) -> None:
    named = [each for each in list_batches(services.db) if given in (each.id, each.provider_id)]
    if len(named) != 1:
        message = f"{given!r} is not the id of an open batch. `sluiceway batches` lists them."
        raise click.BadParameter(message, param_hint="--abandon")
    with closing(Alerts(services.settings.alerts_url)) as alerts:
        alerts.budgets(abandoning.abandon(services, named[0].id, "an operator abandoned it"))
    say(f"Abandoned the batch {named[0].id}. Its unanswered jobs go live.", err=True)


def _row(batch: BatchInfo) -> tuple[object, ...]:
    return (
        batch.id,
        batch.provider,
        batch.provider_id,
        batch.state,
        duration((datetime.now(UTC) - batch.created_at).total_seconds()),
        f"{batch.lines:,}",
        f"{batch.answered:,}",
        *map(dollars, (batch.held_usd, batch.cost_usd, batch.saved_usd)),
    )
