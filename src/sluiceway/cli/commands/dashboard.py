"""The `dashboard` command."""

import gc
import signal
from contextlib import closing, suppress
from ipaddress import IPv4Network, IPv6Network, ip_network

import click

from sluiceway.cli.commands.processes import log_options
from sluiceway.errors import Unavailable
from sluiceway.extras import require_extra
from sluiceway.monitoring.logs import start_logging
from sluiceway.queue.reloading import Reloader
from sluiceway.queue.session import open_services


@click.command()
@click.option("--port", type=click.IntRange(0, 65_535), envvar="PORT", default=8050)
@click.option("--host", default="127.0.0.1", show_default=True, help="0.0.0.0 is every interface.")
@click.option("--read-only", is_flag=True, help="Refuse every action.")
@click.option("--texts", is_flag=True, help="Show prompts and answers too.")
@click.option("--user-header", metavar="NAME", help="Sign in whom a proxy names in this header.")
@click.option(
    "--trusted-proxy",
    type=ip_network,
    multiple=True,
    metavar="ADDRESS",
    help="That proxy's address or network. One or more.",
)
@log_options
def dashboard(
    port: int,
    host: str,
    read_only: bool,
    texts: bool,
    user_header: str | None,
    trusted_proxy: tuple[IPv4Network | IPv6Network, ...],
    log_level: str,
    log_format: str,
) -> None:
    """Watch and steer the pool in a browser, on port 8050 or PORT.

    Its password is SLUICEWAY_DASHBOARD_PASSWORD. If that is not set, open the link that it prints.
    """
    require_extra("server")
    from sluiceway.dashboard import Login, create_app
    from sluiceway.dashboard.sessions import SignInProxy
    from sluiceway.server import process

    if bool(user_header) != bool(trusted_proxy):
        raise click.UsageError("Give --user-header and --trusted-proxy together.")
    proxy = SignInProxy(user_header, trusted_proxy) if user_header else None
    login = Login.from_environment()
    start_logging(log_level, log_format)
    with closing(open_services()) as services:
        with suppress(Unavailable):  # The pages say so, until it is back.
            services.db.now()  # Fail early if there are no tables.
        app = create_app(services, login, read_only=read_only, texts=texts, proxy=proxy)
        gc.freeze()  # Or a page of many accounts would pay for a walk over all that is imported.
        listener = process.listen(host, port)
        signals = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        reloader = Reloader(services, "dashboard")
        reloader.start()
        with process.serving(app, listener, services.settings.server):
            click.echo(f"The dashboard is at {login.link(process.address(listener))}")
            while signal.sigwait(signals) == signal.SIGHUP:
                reloader.on_signal()
