"""The commands `pause` and `resume`, for a provider or an account on all workers."""

import click

from sluiceway.cli.filters import name
from sluiceway.cli.reports.terminal import json_option, print_json, say
from sluiceway.cli.session import pass_services
from sluiceway.config import Settings
from sluiceway.errors import InvalidRequest
from sluiceway.features.accounts import manage as accounts
from sluiceway.queue import actions, overrides
from sluiceway.queue.changes import Actor
from sluiceway.queue.services import Services


@click.command()
@click.argument("provider", type=name, required=False)
@click.option("--account", type=name, help="Pause this account's jobs instead of a provider.")
@click.option("--failover", is_flag=True, help="Send the provider's jobs to their next model.")
@json_option
@pass_services
def pause(
    services: Services, provider: str | None, account: str | None, failover: bool, as_json: bool
) -> None:
    """Start no more calls to a provider, or for an account. The jobs wait until it is resumed."""
    if account and failover:
        raise click.UsageError("--failover is for a provider, not for an account.")
    subject = _set_paused(services, provider, account, True, failover)
    if as_json:
        print_json(subject | {"paused": True} | ({"failover": True} if failover else {}))
        return
    say(f"Paused {provider or account}. Calls in flight will finish.")
    if provider and _has_next_model(services.settings, provider):
        if failover:
            say("Its jobs go on to their route's next model.")
        else:
            say("Its jobs wait. To send them on to their route's next model, add --failover.")
    elif provider and failover and services.settings.providers:
        say("No route has a model after it.", err=True)


@click.command()
@click.argument("provider", type=name, required=False)
@click.option("--account", type=name, help="Resume this account's jobs instead of a provider.")
@json_option
@pass_services
def resume(services: Services, provider: str | None, account: str | None, as_json: bool) -> None:
    """End the pause of a provider or an account."""
    subject = _set_paused(services, provider, account, False)
    if as_json:
        print_json(subject | {"paused": False})
    else:
        say(f"Resumed {provider or account}.")


def _set_paused(
    services: Services,
    provider: str | None,
    account: str | None,
    paused: bool,
    failover: bool = False,
) -> dict[str, object]:
    if account and not provider:
        accounts.set_paused(services, account, paused, Actor.local("command"))
        return {"account": account}
    if account or not provider:
        raise click.UsageError("Name either a provider or --account NAME.")
    configured = services.settings.providers
    if (
        provider not in configured
        and provider not in overrides.controls(services.db).paused_providers
    ):
        if configured:
            raise InvalidRequest(f"No provider is named {provider!r}: try {', '.join(configured)}")
        say("No providers are set here, so the name could not be checked.", err=True)
    actions.set_paused(services, provider, paused, Actor.local("command"), failover)
    return {"provider": provider}


def _has_next_model(settings: Settings, provider: str) -> bool:
    routes = (settings.route(route) or [] for route in ("default", *settings.routes))
    return any(provider in pool for route in routes for pool in route[:-1])
