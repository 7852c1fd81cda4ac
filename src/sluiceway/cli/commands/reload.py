"""The `reload` command."""

import os
from contextlib import closing, suppress

import click
from redis import RedisError

from sluiceway.cli.reports.terminal import json_option, print_json, say
from sluiceway.config.file import read_file
from sluiceway.errors import ConfigError, Unavailable
from sluiceway.queue.reloading import reload_all
from sluiceway.queue.session import open_services
from sluiceway.redis.client import RedisClient


@click.command()
@click.option(
    "--timeout",
    type=click.FloatRange(0, 600, min_open=True),
    default=30,
    show_default=True,
    help="Seconds to wait for a process to answer.",
)
@json_option
def reload(timeout: float, as_json: bool) -> None:
    """Have every worker, server and dashboard read its settings again.

    Exits with 1 unless each of them now runs with all that its file says.
    """
    try:
        with closing(RedisClient.from_url(_redis_url())) as redis:
            reports = list(reload_all(redis, timeout))
    except RedisError as error:
        raise Unavailable(f"Redis is unavailable: {error}") from None
    if as_json:
        print_json([report.model_dump() for report in reports])
    else:
        for report in reports:
            say(f"{report.role} {report.process}: {report.summary}")
    if not reports:
        say("No `worker`, `serve` or `dashboard` is connected to this Redis.", err=True)
    if not (reports and all(report.is_current for report in reports)):
        raise SystemExit(1)


def _redis_url() -> str:
    """Find the Redis even if the settings here are bad, since each process judges its own."""
    try:
        with closing(open_services()) as services:
            return services.redis_url
    except ConfigError as error:
        in_file = None
        with suppress(ConfigError):
            in_file = read_file().get("redis_url")
        if url := os.environ.get("SLUICEWAY_REDIS_URL") or in_file or os.environ.get("REDIS_URL"):
            return str(url)
        raise ConfigError(f"Nothing was reloaded. {error}") from None
