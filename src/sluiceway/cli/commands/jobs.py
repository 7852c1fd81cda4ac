"""Looking at jobs, and acting on one or on those that match a filter."""

import sys
from collections import Counter
from typing import Any

import click

from sluiceway.cli.filters import job_filter, job_filters, name, together
from sluiceway.cli.reports.jobs import print_job, print_jobs
from sluiceway.cli.reports.terminal import json_option, print_json, say
from sluiceway.cli.session import pass_services
from sluiceway.errors import QueueFull
from sluiceway.features.batches import store as batches
from sluiceway.features.retention import erasure
from sluiceway.formatting import counted
from sluiceway.money import usage
from sluiceway.monitoring import explain
from sluiceway.queue import actions, queries
from sluiceway.queue.filters import whole_id
from sluiceway.queue.queries import JobFilter
from sluiceway.queue.services import Services

ACCOUNTS_SHOWN = 10

target_options = together(
    click.argument("id", type=name, required=False, metavar="[JOB]"),
    job_filters,
    click.option("--all", "everything", is_flag=True, help="Act on every job, with no filter."),
    json_option,
)


@click.command()
@job_filters
@click.option("--degraded", flag_value=True, default=None, help="Only degraded answers.")
@click.option("--limit", type=click.IntRange(1, 1_000_000), default=50, show_default=True)
@click.option("--before", type=name, metavar="JOB", help="Go on after this job.")
@json_option
@pass_services
def jobs(
    services: Services, /, limit: int, before: str | None, as_json: bool, **chosen: Any
) -> None:
    """List jobs, newest first."""
    found = queries.newest(services.db, job_filter(services, **chosen), limit + 1, before)
    page = found[:limit]
    if as_json:
        shown = (explain.without_provider_errors(job, [])[0] for job in page)
        print_json([job.model_dump(mode="json", exclude={"metadata", "waiting"}) for job in shown])
    elif page:
        print_jobs(page, services.settings.budget.timezone)
    else:
        say("No job matches.", err=True)
    if len(found) > limit:
        say(f"There are more: add --before {page[-1].id}", err=True)


@click.command()
@click.argument("job_id", type=name, metavar="JOB")
@click.option("--texts", is_flag=True, help="Add all that was sent and received, in JSON.")
@json_option
@pass_services
def show(services: Services, job_id: str, texts: bool, as_json: bool) -> None:
    """One job's attempts, or why it waits."""
    job_id = whole_id(services.db, job_id)
    job, attempts = explain.describe(services, job_id), usage.attempts_of(services.db, job_id)
    if texts:
        own = explain.texts(services, job_id)
        print_json(job.model_dump(mode="json") | own | {"attempts": attempts})
        return
    shown, calls = explain.without_provider_errors(job, attempts)
    if as_json:
        ledger = [each.model_dump(mode="json", exclude={"request", "response"}) for each in calls]
        print_json(shown.model_dump(mode="json") | {"attempts": ledger})
        return
    print_job(shown, calls, services.settings.budget.timezone)
    if (shown, calls) != (job, attempts):
        say()
        say("Error messages may quote the prompt or the answer. To see them, add --texts.")


@click.command()
@target_options
@pass_services
def cancel(services: Services, /, as_json: bool, **chosen: Any) -> None:
    """Cancel jobs that have not ended. A paid call in flight may run on for `cancel_grace`."""
    job_ids = actions.to_cancel(services.db, chosen_jobs(services, **chosen))
    result = actions.cancel(services, job_ids)
    if as_json:
        print_json({"cancelled": result.count} | _left(result))
    else:
        say(str(result))


@click.command()
@target_options
@click.option("--degraded", is_flag=True, help="Retry degraded answers instead of failures.")
@pass_services
def retry(services: Services, /, degraded: bool, as_json: bool, **chosen: Any) -> None:
    """Submit failed jobs again, as new jobs linked to the old."""
    job_ids = actions.to_retry(services.db, chosen_jobs(services, **chosen), degraded)
    result = actions.retry(services, job_ids)
    if as_json:
        print_json({"retried": result.count, "jobs": result.new_ids} | _left(result))
    elif job_ids:
        say(str(result))
    else:
        wanted = "have a degraded answer" if degraded else "have failed"
        say(f"Retried 0 jobs. A job must {wanted}, and not have been erased or asked again.")
    if result.count and not services.has_redis:
        say("They will run when `sluiceway dev` is started in this folder.", err=True)
    if result.met_full_queue:
        raise QueueFull(
            "A queue is at its max_depth or max_total. Retry the rest when it has room."
        )


@click.command()
@target_options
@click.option("--dry-run", is_flag=True, help="Count the jobs by account, and erase nothing.")
@click.option("--yes", is_flag=True, help="Do not ask before erasing in several accounts.")
@pass_services
def erase(services: Services, /, as_json: bool, dry_run: bool, yes: bool, **chosen: Any) -> None:
    """Remove jobs' prompts and answers for good, and keep the ledger.

    Jobs that have not ended are cancelled first. With JOB, its retries are erased too.
    """
    among = chosen_jobs(services, **chosen)
    by_account = erasure.count(services.db, among)
    if dry_run and as_json:
        print_json({"would_erase": sum(by_account.values()), "accounts": by_account})
        return
    if dry_run:
        say(f"Would erase {_jobs_in(by_account)}.")
        return
    if len(by_account) > 1 and not (yes or chosen["everything"]):
        _confirm(f"This erases {_jobs_in(by_account)}.")
    erased = erasure.erase(services, among)
    if as_json:
        print_json({"erased": erased})
    else:
        say(f"Erased {counted(erased, 'job')}.")
    if count := batches.count_erased(services.db):
        say(
            f"The provider still has erased texts in {count:,} of the batches. A worker withdraws "
            "and deletes them: see `sluiceway batches`. For an embedded run, start it again.",
            err=True,
        )


def _jobs_in(by_account: dict[str, int]) -> str:
    """Say how many jobs there are, and name the accounts that have the most."""
    total = counted(sum(by_account.values()), "job")
    if not by_account:
        return total
    largest = Counter(by_account).most_common(ACCOUNTS_SHOWN)
    names = ", ".join(f"{account!r} ({count:,})" for account, count in largest)
    more = " and more" if len(by_account) > ACCOUNTS_SHOWN else ""
    return f"{total} in {counted(len(by_account), 'account')}: {names}{more}"


def _confirm(warning: str) -> None:
    if not sys.stdin.isatty():
        raise click.UsageError(f"{warning} Name one with --account, or add --yes.")
    say(warning, err=True)
    click.confirm("Go on?", abort=True, err=True)


def chosen_jobs(services: Services, everything: bool, **chosen: Any) -> JobFilter:
    if not everything and all(value is None for value in chosen.values()):
        raise click.UsageError("Name a job, give a filter such as --run NAME, or say --all.")
    if chosen["id"]:
        chosen["id"] = whole_id(services.db, chosen["id"])
        queries.one(services.db, chosen["id"])  # A mistyped id is an error, and not "0 jobs".
    return job_filter(services, **chosen)


def _left(result: actions.Result) -> dict[str, dict[str, int]]:
    return {"left": dict(result.left)} if result.left else {}
