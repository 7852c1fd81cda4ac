"""The Procfile's processes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from sluiceway.cli.filters import together
from sluiceway.config import Settings
from sluiceway.monitoring.logs import start_logging
from sluiceway.queue.services import PerProcess
from sluiceway.queue.session import open_services
from sluiceway.schemas import PRIORITIES
from sluiceway.sql.database import Database
from sluiceway.tasks.celery_app import DEFAULT_SLOTS, app, keep_our_logging

Command = TypeVar("Command", bound=Callable[..., Any])

concurrency_option = click.option(
    "--concurrency",
    type=click.IntRange(1, 10_000),
    default=DEFAULT_SLOTS,
    show_default=True,
    help="Calls at once. A few more slots are kept for high jobs.",
)
metrics_options = together(
    click.option(
        "--metrics-port", type=click.IntRange(1, 65_535), help="Serve Prometheus metrics."
    ),
    click.option("--metrics-host", help="The interface for the metrics.  [default: 127.0.0.1]"),
)


def log_options(command: Command) -> Command:
    levels = click.Choice(["debug", "info", "warning", "error"], case_sensitive=False)
    level = click.option("--log-level", type=levels, default="info", show_default=True)
    formats = click.Choice(["plain", "json"])
    return level(click.option("--log-format", type=formats, default="plain")(command))


def _priorities(context: click.Context, option: click.Parameter, value: str) -> list[str]:
    names = [name.strip().lower() for name in value.split(",")]
    if not set(names) <= set(PRIORITIES):
        raise click.BadParameter("name any of high, medium and low, with commas between")
    return names


@click.command()
@concurrency_option
@click.option("--queues", default=",".join(PRIORITIES), show_default=True, callback=_priorities)
@metrics_options
@log_options
def worker(
    concurrency: int, queues: list[str], log_level: str, log_format: str, **metrics: Any
) -> None:
    """Run jobs. Start as many workers as you like."""
    from sluiceway.tasks.worker import run_worker

    start_logging(log_level, log_format)
    run_worker(open_services(), concurrency, queues, **metrics)


@click.command()
@click.option(
    "--alive-file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Touch this file at least every 30 s, for a health check.",
)
@log_options
def beat(alive_file: Path | None, log_level: str, log_format: str) -> None:
    """Send the periodic tasks: check the budgets against the ledger, and prune old jobs."""
    from sluiceway.tasks.beat import run_beat

    start_logging(log_level, log_format)
    keep_our_logging()
    services = open_services()
    app.services = PerProcess(lambda: services)
    app.connection_for_write()  # Says so now if no Redis is set.
    run_beat(alive_file)


@click.command()
def migrate() -> None:
    """Create or upgrade the tables. Safe beside apps, and to run twice, also at once."""
    Database(Settings().database_url).migrate(lambda step: click.echo(step, err=True))
    click.echo("The database is up to date.", err=True)
