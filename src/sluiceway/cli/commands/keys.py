"""The commands `keys`, for the keys of the HTTP API, and `changes`, for who changed what."""

import json
from typing import Any

import click

from sluiceway.cli import filters
from sluiceway.cli.reports.terminal import json_option, print_json, print_rows, say
from sluiceway.cli.session import pass_services
from sluiceway.config.problems import checked
from sluiceway.features.accounts import keys as stored
from sluiceway.features.accounts.key_options import KeyInfo, NewKey
from sluiceway.formatting import dollars, local_time
from sluiceway.queue.changes import Actor, ChangeFilter, newest
from sluiceway.queue.services import Services
from sluiceway.schemas import PRIORITIES

HEADINGS = ("Id", "Account", "Name", "State", "Routes", "Priority", "Budget", "Created", "Expires")

key_argument = click.argument("which", metavar="ID", type=filters.name)
key_options = filters.together(
    click.option("--name", type=filters.name, help="Who or what it is for."),
    click.option("--routes", metavar="A,B", help='Routes or providers, or "*". A new key has any.'),
    click.option("--max-priority", type=click.Choice(PRIORITIES), help="A new key has medium."),
    click.option("--expires", metavar="T", help='A span such as 30d, a time, or "never".'),
    click.option("--daily-usd", metavar="X", help='Its budget for a day, or "unlimited".'),
    click.option("--weekly-usd", metavar="X", help='Its budget for a week, or "unlimited".'),
    click.option("--monthly-usd", metavar="X", help='Its budget for a month, or "unlimited".'),
)


@click.group()
def keys() -> None:
    """Create, list, change, rotate and revoke the keys of the HTTP API."""


@keys.command()
@click.option("--account", type=filters.name, help="Whose budget it spends.")
@click.option("--admin", is_flag=True, help="Make a key for /admin, which cannot call a model.")
@key_options
@json_option
@pass_services
def create(services: Services, /, as_json: bool, **options: Any) -> None:
    """Create a key. It is shown only now."""
    made = stored.create(services, options, Actor.local("command"))
    if made.warning:
        say(f"Warning: {made.warning}", err=True)
    _show_secret(made, f"Created {made.id} for {made.account or 'the admin API'}.", as_json)


@keys.command("list")
@click.option("--account", type=filters.name)
@json_option
@pass_services
def list_keys(services: Services, account: str | None, as_json: bool) -> None:
    """List the keys, without their secrets."""
    found = stored.listed(services, account)
    if as_json:
        print_json(found)
    elif not found:
        say("No keys. Create one with `sluiceway keys create --account NAME`.")
    else:
        print_rows(HEADINGS, (_row(key, services.settings.budget.timezone) for key in found))


@keys.command()
@key_argument
@key_options
@json_option
@pass_services
def update(services: Services, /, which: str, as_json: bool, **options: Any) -> None:
    """Change a key's name, budget or rights. What is not given stays as it is."""
    key = stored.change(services, which, options, Actor.local("command"))
    if as_json:
        print_json(key)
    else:
        print_rows(HEADINGS, [_row(key, services.settings.budget.timezone)])


@keys.command()
@key_argument
@click.option("--grace", metavar="T", help="How long the old secret still works, such as 1h.")
@json_option
@pass_services
def rotate(services: Services, which: str, grace: str | None, as_json: bool) -> None:
    """Give a key a new secret. It keeps its id, budget and history."""
    made = stored.rotate(services, which, {"grace": grace}, Actor.local("command"))
    ending = "within 5 s"
    if made.grace_ends_at:
        ending = f"at {local_time(made.grace_ends_at, services.settings.budget.timezone)}"
    _show_secret(made, f"Rotated {made.id}. Its old secret stops working {ending}.", as_json)


@keys.command()
@key_argument
@json_option
@pass_services
def revoke(services: Services, which: str, as_json: bool) -> None:
    """Revoke a key, by its id or by the key itself."""
    key = stored.revoke(services, which, Actor.local("command"))
    if as_json:
        print_json(key)
    else:
        say(f"Revoked {key.id}. Every server refuses it within 5 s.")


@click.command()
@click.option("--subject", type=filters.name, help="Such as account:eng or api_key:ID.")
@click.option("--actor", type=filters.name, help="Only the changes that this actor made.")
@click.option("--before", type=int, metavar="ID", help="For the next page: the last id shown.")
@click.option("--limit", type=int, default=100, show_default=True)
@json_option
@pass_services
def changes(services: Services, /, as_json: bool, **among: Any) -> None:
    """List who changed keys, budgets, limits and pauses, newest first."""
    found = newest(services.db, checked(ChangeFilter, among))
    if as_json:
        print_json(found)
    elif not found:
        say("No change matches.", err=True)
    else:
        timezone = services.settings.budget.timezone
        lines = (
            (
                *(each.id, local_time(each.at, timezone), each.actor, each.via),
                *(each.action, each.subject, json.dumps(each.details, ensure_ascii=False)),
            )
            for each in found
        )
        print_rows(("Id", "When", "Actor", "Via", "Action", "Subject", "Details"), lines)


def _show_secret(made: NewKey, message: str, as_json: bool) -> None:
    if as_json:
        print_json(made.model_dump(mode="json", exclude={"warning"}))
    else:
        say(f"{message} Keep the key: it cannot be shown again.", err=True)
        say(made.key)


def _row(key: KeyInfo, timezone: str) -> list[object]:
    times = [at and local_time(at, timezone) for at in (key.created_at, key.expires_at)]
    if key.admin:
        return [key.id, None, key.name, key.state, "/admin", None, None, *times]
    caps = {"day": key.daily_usd, "week": key.weekly_usd, "month": key.monthly_usd}
    budget = ", ".join(f"{dollars(usd)} a {span}" for span, usd in caps.items() if usd is not None)
    rights = [", ".join(key.routes or ["any"]), key.max_priority, budget or None]
    return [key.id, key.account, key.name, key.state, *rights, *times]
