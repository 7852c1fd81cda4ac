"""`sluiceway compare`: runs of the same rows, side by side."""

import click

from sluiceway.cli import filters
from sluiceway.cli.reports.terminal import json_option
from sluiceway.cli.session import pass_services
from sluiceway.queue.services import Services
from sluiceway.runs.cells import encodable, to_json
from sluiceway.runs.comparing.labels import Truth
from sluiceway.runs.comparing.stored import compare_runs


def _truth(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Truth:
    pairs = [each.partition("=") for each in given]
    if not all(all(pair) for pair in pairs):
        raise click.BadParameter("give a property and its column, such as team=known_team")
    return {field: column for field, _, column in pairs}


@click.command()
@click.argument("runs", type=filters.name, nargs=-1, required=True, metavar="RUN RUN...")
@click.option(
    "--truth",
    multiple=True,
    callback=_truth,
    metavar="PROPERTY=COLUMN",
    help="The input's column of known labels. With no schema, the property is `answer`.",
)
@json_option
@pass_services
def compare(services: Services, runs: tuple[str, ...], truth: Truth, as_json: bool) -> None:
    """Compare runs of the same rows: agreement with known labels, cost and latency."""
    comparison = compare_runs(services.db, runs, truth)
    click.echo(encodable(to_json(comparison.as_json())) if as_json else comparison)
