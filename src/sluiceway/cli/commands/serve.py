"""The HTTP API, and the keys that its callers use."""

import logging
from contextlib import closing, suppress
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from functools import partial

import click

from sluiceway.cli import filters
from sluiceway.cli.commands.processes import log_options, metrics_options
from sluiceway.cli.reports.terminal import json_option, print_json, print_rows, say
from sluiceway.cli.session import pass_services
from sluiceway.config.problems import unknown
from sluiceway.errors import InvalidRequest, Unavailable
from sluiceway.extras import require_extra
from sluiceway.features.accounts import keys as stored
from sluiceway.features.accounts.keys import ApiKey
from sluiceway.formatting import local_time
from sluiceway.monitoring.logs import start_logging
from sluiceway.queue.filters import Moment, time, to_seconds
from sluiceway.queue.services import Services
from sluiceway.queue.session import open_services
from sluiceway.schemas import MAX_NAME, PRIORITIES, Json, Priority

log = logging.getLogger(__name__)

TIMES = ("created_at", "expires_at", "revoked_at")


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


@click.group()
def keys() -> None:
    """Create, list and revoke the keys of the HTTP API."""


def _short_name(text: str) -> str:
    if len(filters.name(text)) > MAX_NAME:
        raise ValueError(f"it is longer than {MAX_NAME} characters")
    return text


def _expiry(text: str) -> Moment:
    try:
        return time(text)
    except ValueError:
        raise ValueError("write it like 30d, 12h or 2030-01-31") from None


@keys.command()
@click.option("--account", type=_short_name, required=True, help="Whose budget it spends.")
@click.option("--name", type=_short_name, help="What it is for.")
@click.option(
    "--routes", type=filters.name, metavar="A,B", help="Routes or providers. [default: any]"
)
@click.option("--max-priority", type=click.Choice(PRIORITIES), default="medium", show_default=True)
@click.option("--expires", type=_expiry, metavar="T", help="A span such as 30d, or a time.")
@json_option
@pass_services
def create(
    services: Services,
    account: str,
    name: str | None,
    routes: str | None,
    max_priority: Priority,
    expires: Moment | None,
    as_json: bool,
) -> None:
    """Create a key. It is shown only now."""
    if account == "*":
        raise InvalidRequest('--account: "*" works only in the settings; name one account')
    allowed = None if routes is None else _routes(services, routes)
    expires_at = None if expires is None else _from_now(services, expires)
    key, secret = stored.create(services.db, account, name, allowed, max_priority, expires_at)
    if as_json:
        print_json(_as_json(services, key) | {"key": secret})
    else:
        say(f"Created {key.id} for {account}. Keep the key: it cannot be shown again.", err=True)
        say(secret)


@keys.command("list")
@click.option("--account", type=filters.name)
@json_option
@pass_services
def list_keys(services: Services, account: str | None, as_json: bool) -> None:
    """List the keys, without their secrets."""
    found = [_as_json(services, key) for key in stored.listed(services.db, account)]
    if as_json:
        print_json(found)
    elif not found:
        say("No keys. Create one with `sluiceway keys create --account NAME`.")
    else:
        headings = ("Id", "Account", "Name", "State", "Routes", "Priority", "Created", "Expires")
        print_rows(headings, (_row(key, services.settings.budget.timezone) for key in found))


@keys.command()
@click.argument("key_id", metavar="ID", type=filters.name)
@json_option
@pass_services
def revoke(services: Services, key_id: str, as_json: bool) -> None:
    """Revoke a key, by its id or by the key itself."""
    key = stored.revoke(services.db, key_id)
    if as_json:
        print_json(_as_json(services, key))
    else:
        say(f"Revoked {key.id}. Every server refuses it within 5 s.")


def _routes(services: Services, given: str) -> list[str]:
    settings = services.settings
    if not (names := list(dict.fromkeys(filter(None, map(str.strip, given.split(",")))))):
        raise InvalidRequest("--routes: name at least one")
    for name in names:
        if settings.providers and settings.route(name) is None:
            known = [*settings.routes, *settings.providers]
            raise InvalidRequest(f"--routes: {unknown(name, known, f'route {name!r}')}")
    return names


def _from_now(services: Services, moment: Moment) -> float:
    seconds = to_seconds(services, -moment if isinstance(moment, timedelta) else moment)
    if not seconds or seconds <= services.db.now():
        raise InvalidRequest("--expires: must be in the future")
    return seconds


def _as_json(services: Services, key: ApiKey) -> Json:
    members: Json = asdict(key) | {"state": key.state(services.db.now())}
    return members | {n: members[n] and datetime.fromtimestamp(members[n], UTC) for n in TIMES}


def _row(key: Json, timezone: str) -> list[object]:
    times = (key[name] and local_time(key[name], timezone) for name in TIMES[:2])
    names = [key[name] for name in ("id", "account", "name", "state")]
    return [*names, ", ".join(key["routes"] or ["any"]), key["max_priority"], *times]
