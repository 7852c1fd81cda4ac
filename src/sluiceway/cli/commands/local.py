"""What a developer runs on a laptop: the embedded stack, and a provider that costs nothing."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import click

from sluiceway.cli.commands.connect import CLIENTS, KEY_VARIABLE
from sluiceway.cli.commands.processes import concurrency_option, log_options
from sluiceway.cli.signals import sigterm_as_ctrl_c
from sluiceway.config import Settings
from sluiceway.embedded.stack import namespace_lock, open_stack, write_secret
from sluiceway.embedded.worker import EmbeddedWorker, WorkerConfig
from sluiceway.errors import ConfigError, Unavailable
from sluiceway.extras import require_extra
from sluiceway.queue.services import DEV_ADDRESS_FILE, Services

# The address file says that `dev` is up. This copy outlasts it, for apps that hold the address.
LAST_ADDRESS_FILE = DEV_ADDRESS_FILE.with_name("last-redis-url")
WATCH_S = 0.5

say = partial(click.echo, err=True)


@click.command()
@click.option("--port", type=click.IntRange(0, 65_535), help="The API's.  [default: a free one]")
@click.option("--texts", is_flag=True, help="Show prompts and answers in the dashboard.")
@concurrency_option
@log_options
def dev(port: int | None, texts: bool, concurrency: int, log_level: str, log_format: str) -> None:
    """Run a private Redis, a worker, the HTTP API and the dashboard, for apps in this folder."""
    from sluiceway.worker.routes import require_providers

    settings = Settings()
    if settings.redis_url:
        raise ConfigError(
            "A Redis is set, so apps would not look for the embedded one. "
            "Run `sluiceway worker`, or unset REDIS_URL and `redis_url`."
        )
    require_providers(settings)
    earlier = LAST_ADDRESS_FILE.read_text() if LAST_ADDRESS_FILE.exists() else None
    config = WorkerConfig(settings, "", concurrency, log_level, log_format, logs_each_job=True)
    with (
        sigterm_as_ctrl_c(),
        namespace_lock("", "`sluiceway dev` is running in this folder already."),
        EmbeddedWorker(say, leftover=DEV_ADDRESS_FILE) as worker,
        open_stack(worker, config, reuse=earlier) as stack,
    ):
        redis_url = stack.services.redis_url
        if earlier and earlier != redis_url:
            say("The earlier port is taken. Restart any app that is still running.")
        write_secret(LAST_ADDRESS_FILE, redis_url)
        try:
            write_secret(DEV_ADDRESS_FILE, redis_url)
            with stack.working(), _web(stack.services, port, texts):
                say("Sluiceway is ready. Start your app in this folder; Ctrl-C stops.")
                while True:
                    time.sleep(WATCH_S)
                    stack.problem()
        except Unavailable as error:
            raise click.ClickException(f"{error}. No job is lost: start `dev` again.") from None
        finally:
            DEV_ADDRESS_FILE.unlink(missing_ok=True)


@contextmanager
def _web(services: Services, port: int | None, texts: bool) -> Iterator[None]:
    """Serve the HTTP API and the dashboard too, if their extra is installed."""
    try:
        require_extra("server")
    except ConfigError as error:
        say(f"The HTTP API and the dashboard are off. {error}")
        yield
        return
    from sluiceway.dashboard import Login, create_app
    from sluiceway.server import process
    from sluiceway.server.dev import serving_api

    login, listener = Login.from_environment(), process.listen("127.0.0.1", 0)
    dashboard = create_app(services, login, texts=texts)
    with (
        serving_api(services, port) as (url, key),
        process.serving(dashboard, listener, services.settings.server),
    ):
        say(f"The dashboard is at {login.link(process.address(listener))}")
        _say_how_to_connect(url, key)
        yield


def _say_how_to_connect(url: str, key: str) -> None:
    root = url.removesuffix("/v1")
    say(f"For OpenAI's clients: export OPENAI_BASE_URL={url} OPENAI_API_KEY={key}")
    say(f"For Anthropic's clients: export ANTHROPIC_BASE_URL={root} ANTHROPIC_API_KEY={key}")
    say(f"For a coding agent ({', '.join(CLIENTS)}): export {KEY_VARIABLE}={key}")
    say(f"  and then: sluiceway connect AGENT --url {root} --model default")


def _shares(
    context: click.Context, option: click.Parameter, given: tuple[str, ...]
) -> dict[str, float]:
    from sluiceway.testing.simulator import PRESETS

    shares = {}
    for name, _, share in (each.partition("=") for each in given):
        if name not in PRESETS:
            raise click.BadParameter(f"{name!r} is not one of {', '.join(PRESETS)}")
        try:
            shares[name] = float(share)
        except ValueError:
            raise click.BadParameter(f"give a share, such as {name}=0.1") from None
    if not (min(shares.values(), default=0) >= 0 and sum(shares.values()) <= 1 + 1e-9):
        raise click.BadParameter("the shares must be 0 or more, and add up to 1 at most")
    return shares


@click.command()
@click.option("--port", type=click.IntRange(0, 65_535), default=0, help="Default: a free one.")
@click.option("--latency", type=click.FloatRange(0), default=0.0, help="Seconds for each answer.")
@click.option("--rpm", type=click.IntRange(1), help="Answer 429 past these requests a minute.")
@click.option("--tpm", type=click.IntRange(1), help="Answer 429 past these tokens a minute.")
@click.option(
    "--fault",
    "faults",
    metavar="NAME=SHARE",
    multiple=True,
    callback=_shares,
    help="Fail a share of the requests, such as server=0.1. May be repeated.",
)
@click.option(
    "--tool-turns",
    type=click.IntRange(0),
    default=0,  # A coding agent would run a made-up command on the user's machine.
    help="Call an offered tool in this many turns, with made-up arguments. Default: 0.",
)
def simulate(port: int, **options: object) -> None:
    """Serve the provider simulator on loopback, and print its base URL."""
    from sluiceway.testing.simulator import serve

    def announce(url: str) -> None:
        click.echo(url)
        say(f"To use it: export SLUICEWAY_MODEL=compatible:simulated SLUICEWAY_BASE_URL={url}")

    try:
        serve(port, ready=announce, keep_bodies=False, models=("simulated", "*"), **options)
    except OSError as error:
        raise ConfigError(f"Cannot serve port {port}: {os.strerror(error.errno or 0)}") from None
