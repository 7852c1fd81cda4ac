"""The system now."""

import sys

import click

from sluiceway.cli.reports.status import print_status, status_json
from sluiceway.cli.reports.terminal import json_option, print_json
from sluiceway.cli.session import pass_services
from sluiceway.jobs.health import survey
from sluiceway.jobs.services import Services


@click.command()
@click.option("--check", is_flag=True, help="Exit with 1 if work is stuck.")
@json_option
@pass_services
def status(services: Services, check: bool, as_json: bool) -> None:
    """Workers, queues, providers, budgets and the cache."""
    health = survey(services)
    (print_json if as_json else print_status)(status_json(health, services.settings.providers))
    if check and health.problems:
        sys.exit(1)
