"""Holding back a provider on all workers."""

import click

from sluiceway.cli.filters import name
from sluiceway.cli.reports.terminal import json_option, print_json, say
from sluiceway.cli.session import pass_services
from sluiceway.errors import InvalidRequest
from sluiceway.jobs import control
from sluiceway.jobs.services import Services
from sluiceway.store import overrides


@click.command()
@click.argument("provider", type=name)
@json_option
@pass_services
def pause(services: Services, provider: str, as_json: bool) -> None:
    """Start no more calls to a provider. Its jobs wait until it is resumed."""
    _set_paused(services, provider, True, as_json)


@click.command()
@click.argument("provider", type=name)
@json_option
@pass_services
def resume(services: Services, provider: str, as_json: bool) -> None:
    """Call a paused provider again."""
    _set_paused(services, provider, False, as_json)


def _set_paused(services: Services, provider: str, paused: bool, as_json: bool) -> None:
    configured = services.settings.providers
    if provider not in configured and provider not in overrides.paused(services.db):
        if configured:
            raise InvalidRequest(f"No provider is named {provider!r}: try {', '.join(configured)}")
        say("No providers are set here, so the name could not be checked.", err=True)
    control.set_paused(services, provider, paused)
    if as_json:
        print_json({"provider": provider, "paused": paused})
    else:
        say(
            f"Paused {provider}. Calls under way will finish." if paused else f"Resumed {provider}."
        )
