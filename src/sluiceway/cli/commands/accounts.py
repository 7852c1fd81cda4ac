"""The commands `account` and `settle`."""

from decimal import Decimal
from typing import Any

import click

from sluiceway.cli.commands.jobs import chosen_jobs, target_options
from sluiceway.cli.filters import name
from sluiceway.cli.reports.terminal import json_option, print_json, print_rows, say
from sluiceway.cli.session import pass_services
from sluiceway.features.accounts import manage as accounts
from sluiceway.features.accounts.manage import AccountInfo
from sluiceway.formatting import counted, dollars
from sluiceway.queue.changes import Actor
from sluiceway.queue.services import Services
from sluiceway.units import to_usd

HEADINGS = (
    *("Account", "Waiting", "Running", "Today", "This month"),
    *("Weight", "Max concurrency", "Max depth", ""),
)


@click.command()
@click.argument("account", type=name, required=False, metavar="[NAME]")
@click.option("--daily-usd", metavar="X", help='Its budget for a day, or "unlimited".')
@click.option("--weekly-usd", metavar="X", help='Its budget for a week, or "unlimited".')
@click.option("--monthly-usd", metavar="X", help='Its budget for a month, or "unlimited".')
@click.option("--weight", metavar="N", help="Its share of what is scarce. The default is 1.")
@click.option("--max-concurrency", metavar="N", help='Its jobs running at once, or "unlimited".')
@click.option("--max-depth", metavar="N", help='Its jobs waiting at once, or "unlimited".')
@click.option("--reset", is_flag=True, help="Drop what was set here, so that the file applies.")
@json_option
@pass_services
def account(
    services: Services, /, account: str | None, reset: bool, as_json: bool, **options: str | None
) -> None:
    """Show or set an account's budget and limits. With no name, list the accounts."""
    values = {option: value for option, value in options.items() if value is not None}
    if (values or reset) and account is None:
        raise click.UsageError("Name the account to change.")
    if values and reset:
        raise click.UsageError("Use --reset by itself, and then set the new values.")
    if account and reset:
        accounts.reset(services, account, Actor.local("command"))
    elif account and values:
        accounts.configure(services, account, values, Actor.local("command"))

    if as_json and account:
        print_json(accounts.details(services, account))
    elif as_json:
        print_json(accounts.overview(services))
    elif found := accounts.overview(services, account):
        print_rows(HEADINGS, map(_row, found))
    else:
        say("No account has jobs, spend this month or settings of its own.", err=True)


@click.command()
@target_options
@click.option("--provider", type=name, help="Only the calls to this provider.")
@click.option("--usd", required=True, metavar="X", help="What the bill showed for them together.")
@pass_services
def settle(
    services: Services, /, provider: str | None, usd: str, as_json: bool, **chosen: Any
) -> None:
    """Record what the bill showed in place of jobs' uncertain spend."""
    done = accounts.settle(services, chosen_jobs(services, **chosen), usd, provider)
    cost, uncertain = to_usd(done.cost), to_usd(done.uncertain)
    if as_json:
        print_json(
            {"settled": done.calls, "cost_usd": f"{cost:f}", "uncertain_usd": f"{uncertain:f}"}
        )
    else:
        calls = counted(done.calls, "call")
        say(f"Recorded {dollars(cost)} for {calls}, in place of an uncertain {dollars(uncertain)}.")


def _row(each: AccountInfo) -> tuple[object, ...]:
    return (
        each.account,
        f"{each.waiting:,}",
        f"{each.running:,}",
        _spend(each.today_usd, each.today_uncertain_usd, each.daily_usd),
        _spend(each.month_usd, each.month_uncertain_usd, each.monthly_usd),
        f"{each.weight:g}",
        each.max_concurrency,
        each.max_depth,
        "paused" if each.paused else "",
    )


def _spend(used: Decimal, uncertain: Decimal, cap: Decimal | None) -> str:
    text = dollars(used - uncertain) + (f" + {dollars(uncertain)} uncertain" if uncertain else "")
    return text if cap is None else f"{text} of {dollars(cap)}"
