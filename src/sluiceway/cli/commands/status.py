"""The `status` command and its tables."""

import sys
from decimal import Decimal

import click

from sluiceway.cli.reports.terminal import json_option, print_json, print_rows, say
from sluiceway.cli.session import pass_services
from sluiceway.features.batches.listing import BatchInfo
from sluiceway.formatting import counted, dollars, duration
from sluiceway.monitoring.failures import RECENT_S, by_cause
from sluiceway.monitoring.status import (
    AccountBacklog,
    BudgetStatus,
    Monitor,
    ProviderStatus,
    QueueStatus,
    Status,
    WorkerStatus,
)
from sluiceway.queue.services import Services

MAX_ACCOUNTS = 10  # `sluiceway account` lists them all.


@click.command()
@click.option("--check", is_flag=True, help="Exit with 1 if work is stuck.")
@json_option
@pass_services
def status(services: Services, check: bool, as_json: bool) -> None:
    """Workers, queues, whose the backlog is, providers, batches, budgets and the cache."""
    found = Monitor(services).diagnose()
    found = found.model_copy(update={"accounts": found.accounts[:MAX_ACCOUNTS]})
    (print_json if as_json else _print_status)(found)
    if check and not found.ok:
        sys.exit(1)


def _print_status(status: Status) -> None:
    for problem in status.problems:
        say(f"STUCK: {problem}")
    if status.ok:
        say("Nothing is stuck.")
    for warning in status.warnings:
        say(f"Warning: {warning.message}")
    if status.failed_jobs:
        say(f"Failed in the last {duration(RECENT_S)}: {by_cause(status.failed_jobs)}")
    for run, count in status.embedded_runs.items():
        owner = f"The run {run}" if run else "A `sluiceway.local()` client"
        say(f"{owner} has a worker of its own, with {counted(count, 'job')} running.")
    if status.workers == [] and not status.embedded_runs:
        say("No worker is running.")
    tables = {
        ("Worker", "Queues", "Slots in use"): [_worker_row(each) for each in status.workers or []],
        ("Queue", "Waiting", "Oldest", "Running"): [
            _queue_row(*each) for each in (status.queues or {}).items()
        ],
        ("Account", "Waiting", "Oldest", "Clears in", "For"): [
            _account_row(each) for each in status.accounts
        ],
        ("Provider", "State", "Limits", "Last minute"): [
            _provider_row(*each) for each in status.providers.items()
        ],
        ("Open batches of", "Batches", "Lines", "Answered", "Held"): [
            _batches_row(name, batches)
            for name in status.providers
            if (batches := [each for each in status.batches if each.provider == name])
        ],
        ("Budget", "Period", "Cost", "Uncertain", "Held", "Limit"): [
            _budget_row(each) for each in status.budgets or []
        ],
    }
    for headings, rows in tables.items():
        if rows:
            say()
            print_rows(headings, rows)
    if cache := status.cache:
        rate = "" if cache.hit_rate is None else f", a hit rate of {cache.hit_rate:.0%}"
        say()
        say(f"Cache: {cache.entries:,} stored, {counted(cache.hits, 'hit')}{rate}")


def _worker_row(worker: WorkerStatus) -> list[object]:
    return [worker.name, ",".join(worker.queues), f"{worker.running} of {worker.slots}"]


def _queue_row(priority: str, queue: QueueStatus) -> list[object]:
    oldest = None if queue.oldest_seconds is None else duration(queue.oldest_seconds)
    return [priority, f"{queue.depth:,}", oldest, f"{queue.running:,}"]


def _account_row(backlog: AccountBacklog) -> list[object]:
    oldest = duration(backlog.oldest_seconds)
    left = None if backlog.seconds is None else duration(backlog.seconds)
    return [backlog.account, f"{backlog.waiting:,}", oldest, left, backlog.why]


def _provider_row(name: str, provider: ProviderStatus) -> list[object]:
    state: list[str] = [provider.state]
    if provider.failover:
        state.append("with failover")
    if provider.breaker == "open":
        state.append("breaker open")
    if provider.cause:
        state.append(f"last call failed ({provider.cause})")
    if seconds := provider.next_try_seconds:
        state.append(f"next try in {duration(seconds)}")
    use = provider.last_minute
    traffic = use and (
        f"{counted(use.calls, 'call')}, {use.failures:,} failed, {counted(use.tokens, 'token')}"
    )
    return [name, ", ".join(state), provider.limits or "none known", traffic]


def _batches_row(provider: str, batches: list[BatchInfo]) -> list[object]:
    lines, answered = sum(each.lines for each in batches), sum(each.answered for each in batches)
    held = sum((each.held_usd for each in batches), Decimal(0))
    return [provider, len(batches), f"{lines:,}", f"{answered:,}", dollars(held)]


def _budget_row(budget: BudgetStatus) -> list[object]:
    amounts = map(dollars, (budget.cost_usd, budget.uncertain_usd, budget.held_usd))
    limit = "unlimited" if budget.limit_usd is None else dollars(budget.limit_usd)
    return [budget.scope, budget.period, *amounts, limit]
