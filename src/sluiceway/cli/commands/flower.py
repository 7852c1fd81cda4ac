"""The `flower` command."""

from importlib.util import find_spec

import click

from sluiceway.cli.commands.processes import log_options
from sluiceway.errors import ConfigError
from sluiceway.extras import how_to_install
from sluiceway.monitoring.logs import start_logging
from sluiceway.queue.session import open_services


@click.command()
@click.option("--port", type=click.IntRange(0, 65_535), envvar="PORT", help="Else PORT, or 5555.")
@click.option("--address", help="Loopback, or every interface once a login is set.")
@log_options
def flower(port: int | None, address: str | None, log_level: str, log_format: str) -> None:
    """Watch workers, queues and jobs in a browser.

    Set FLOWER_BASIC_AUTH=USER:PASSWORD for a login. Flower's other FLOWER_ variables work too.
    """
    if not find_spec("flower"):
        raise ConfigError(f"Flower needs {how_to_install('flower')}")
    from sluiceway.tasks.flower import serve

    start_logging(log_level, log_format)
    serve(open_services(), address, port)
