"""The command `batches`."""

from datetime import UTC, datetime

import click

from sluiceway.cli.reports.terminal import json_option, print_json, print_rows, say
from sluiceway.cli.session import pass_services
from sluiceway.features.batches.listing import BatchInfo, list_batches
from sluiceway.formatting import dollars, duration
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
@json_option
@pass_services
def batches(services: Services, limit: int, as_json: bool) -> None:
    """List the open provider batches, and the latest that have ended."""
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
