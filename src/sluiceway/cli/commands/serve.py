"""The command `serve`, for the HTTP API."""

import logging
import signal
from contextlib import closing, suppress
from functools import partial

import click

from sluiceway.cli.commands.processes import log_options, metrics_options
from sluiceway.errors import Unavailable
from sluiceway.extras import require_extra
from sluiceway.monitoring.logs import start_logging
from sluiceway.queue.session import open_services

log = logging.getLogger(__name__)


@click.command()
@click.option("--port", type=click.IntRange(0, 65_535), envvar="PORT", default=8000)
@click.option("--host", default="127.0.0.1", show_default=True, help="0.0.0.0 is every interface.")
@click.option("--workers", type=click.IntRange(1, 256), default=1, help="Processes.")
@metrics_options
@log_options
def serve(
    port: int,
    host: str,
    workers: int,
    metrics_port: int | None,
    metrics_host: str | None,
    log_level: str,
    log_format: str,
) -> None:
    """Serve the OpenAI-compatible API, on port 8000 or PORT. Start as many as you like."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until there is an app to reload.
    require_extra("server")
    from sluiceway.monitoring.http import MetricsAddress
    from sluiceway.server import process

    start_logging(log_level, log_format)
    with closing(open_services()) as services, suppress(Unavailable):
        services.redis_url  # noqa: B018 - Says so now if no Redis is set.
        services.db.now()  # And if the tables are missing. An outage of the database may pass.
    listener = process.listen(host, port)
    log.info("Serving %s/v1", process.address(listener))
    metrics = MetricsAddress(metrics_host, metrics_port, workers) if metrics_port else None
    process.serve(listener, workers, partial(start_logging, log_level, log_format), metrics)
